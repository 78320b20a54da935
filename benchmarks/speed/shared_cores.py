"""The CPU time of a fit alone, and while other processes keep every core busy, as on a cluster.

python -m benchmarks shared-cores
"""

import os
import subprocess
import sys

from benchmarks.common import measure, print_table

FIT = """
import sys, time, jaxcca
from benchmarks.quality import confounded
seen = confounded.nhanes(0, int(sys.argv[2]))[0]
model, fit = getattr(jaxcca, sys.argv[1])(4), jaxcca.fit
begun = time.process_time()
fit(model, seen[:2], seen.z)
print(time.process_time() - begun)
"""


def cpu_seconds(model: str, rows: int, busy: int) -> float:
    others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
    try:
        return float(measure([model, str(rows)], [sys.executable, "-c", FIT])[2])
    finally:
        for other in others:
            other.kill()
            other.wait()


def row(model: str, rows: int) -> list[str]:
    alone, shared = (cpu_seconds(model, rows, busy) for busy in (0, os.cpu_count()))
    return [f"`{model}(4)`", f"{rows:,}", f"{alone:.2f}", f"{shared:.2f}", f"{shared / alone:.2f}"]


if __name__ == "__main__":
    fits = ("PCCA", 3657), ("PCCA", 30_000), ("DPCCA", 16_000)
    print_table(["model", "rows", "CPU s, alone", "CPU s, sharing", "ratio"], (row(*fit) for fit in fits))
