"""Reading tables beside pandas, each in a process of its own.

python -m benchmarks reading
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.common import measure, print_table

# The memory is what the read adds to the process's peak, so the imports do not count.
READ = """
import contextlib, sys, time, pandas
from jaxcca.data import read_table
read = {"jaxcca": lambda path: read_table(path, id="id"), "pandas": lambda path: pandas.read_csv(path, index_col="id")}
before, begun = int(open("/proc/self/statm").read().split()[1]) * 4096, time.perf_counter()
with contextlib.suppress(*[ValueError] * ("quote" in sys.argv[2])):
    read[sys.argv[1]](sys.argv[2])
peak = int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
print(time.perf_counter() - begun, (peak - before) / 1e6)
"""


def best(file: Path) -> np.ndarray:
    """The readers take turns, so that a slow spell of the machine meets both."""
    command = [sys.executable, "-c", READ]
    runs = [[measure([reader, file], command)[2].split() for reader in ("jaxcca", "pandas")] for _ in range(7)]
    return np.array(runs, float).min(0)


def main() -> None:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for shape in ((60, 2000), (60, 20_000), (20_000, 50), (200_000, 50)):
            table = pd.DataFrame(np.random.default_rng(0).normal(size=shape)).add_prefix("gene").rename("s{}".format)
            text = table.to_csv(index_label="id", float_format="%.6f")
            for name, own in (("clean", text), ("stray quote", text.replace("\ns40,", '\ns40,"', 1))):
                (file := Path(folder, f"{name}.csv")).write_text(own)
                ours, theirs = best(file)
                figures = [
                    f"{ours[0]:.2f}",
                    f"{ours[0] / theirs[0]:.2f}",
                    f"{ours[1]:.0f}",
                    f"{ours[1] / theirs[1]:.2f}",
                ]
                rows.append([f"{shape[0]:,} × {shape[1]:,}, {name}", *figures])
    print_table(["table", "seconds", "× pandas", "MB", "× pandas"], rows)


if __name__ == "__main__":
    main()
