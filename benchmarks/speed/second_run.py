"""What a command still compiles when it runs again, in a new process. It needs Abstract Scenes.

python -m benchmarks second-run
"""

import atexit
import sys
import tempfile
from pathlib import Path

import numpy as np

from jaxcca import cli


def counted(arguments: list[str]) -> None:
    """Run a command. Then print how many programs it needed, how many the cache had, and the seconds to get them."""
    cli._keep_compiled_code()
    import jax.monitoring

    hits, durations = [], []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("/cache_hits")))
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: durations.extend([seconds] * event.endswith("/backend_compile_duration"))
    )
    atexit.register(lambda: print(f"\n{len(durations)} {sum(hits)} {sum(durations)}"))
    cli.main(arguments)


def main() -> None:
    from benchmarks.common import data_folder, measure, print_table
    from jaxcca.data import digit_halves

    scenes, rows = data_folder("abstract_scenes"), []
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{name}.npy") for name in "xyz"]
        for file, x in zip(files, digit_halves(), strict=True):
            np.save(file, x)
        Path(scratch, "ids").write_text("\n".join(map(str, range(32))))
        measure(["caption", "train", scenes, "--ids", "train", "--out", Path(scratch, "captioner")])
        commands = {
            "`fit --model dpcca`": ["fit", *files[:2], "--given", files[2], "--model", "dpcca", "--epochs", "20"],
            "`caption decode`": ["caption", "decode", Path(scratch, "captioner"), scenes, "--ids", f"{scratch}/ids"],
        }
        for name, arguments in commands.items():
            for run in ("first", "second"):
                seconds, _, output = measure(arguments, [sys.executable, "-m", __spec__.name], Path(scratch, name))
                needed, found, spent = map(float, output.split()[-3:])
                rows.append([name, run, f"{needed - found:.0f} of {needed:.0f}", f"{spent:.1f}", f"{seconds:.1f}"])
    print_table(["command", "run", "programs compiled", "compiling or loading, s", "whole command, s"], rows)


if __name__ == "__main__":
    counted(sys.argv[1:]) if sys.argv[1:] else main()
