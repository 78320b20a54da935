"""The cost of a first DPCCA fit in a new process, with nothing compiled. Other checkouts are timed in turn.

python -m benchmarks first-call [-- CHECKOUT ...]
"""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[2]
ROUNDS = 5
SIGNALS = "linear", "curved"


def count_programs(signal: str) -> int:
    """Of a default fit of JAX arrays, 5,000 × (64 + 64) with three columns of Z. Networks win on a "curved" signal."""
    import jax

    import jaxcca

    rng = np.random.default_rng(0)
    z, shared = rng.normal(size=(5000, 3)), rng.normal(size=(5000, 4))
    x, y = (
        np.c_[part, np.cos(z), np.zeros((5000, 57))] + 0.5 * rng.normal(size=(5000, 64))
        for part in (shared, shared**2 if signal == "curved" else shared)
    )
    x, y, z = jax.device_put([part.astype(np.float32) for part in (x, y, z)])
    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(lambda event, *_, **__: events.append(event))
    jaxcca.fit(jaxcca.DPCCA(4), (x, y), given=z)
    return sum(event.endswith("/backend_compile_duration") for event in events)


def run(code: str, checkout: Path) -> tuple[float, str]:
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    begun = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", code], cwd=checkout, env=environment, text=True)
    return time.perf_counter() - begun, output


def main() -> None:
    from benchmarks.common import print_table

    checkouts = [ROOT, *map(Path, sys.argv[1:])]
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.DOTALL)[0]
    times = np.array([[run(example, checkout)[0] for checkout in checkouts] for _ in range(ROUNDS + 1)])[1:]
    counting = f"import runpy; print(runpy.run_path({__file__!r})['count_programs']({{!r}}))"
    rows = [
        [f"{np.median(seconds):.1f}", *(run(counting.format(signal), checkout)[1].strip() for signal in SIGNALS)]
        for checkout, seconds in zip(checkouts, times.T, strict=True)
    ]
    print_table(["README example, s", *(f"programs, {signal} signal" for signal in SIGNALS)], rows)


if __name__ == "__main__":
    main()
