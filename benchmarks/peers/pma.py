"""Tuning and 1,000 permutations of sparse CCA on liver_toxicity, beside R's PMA. Needs Rscript with that package.

python -m benchmarks pma

Both try ten bounds, and refit every one in every permutation. jaxcca also cross-validates them.
"""

import sys

from benchmarks.common import data_folder, measure, print_table

OURS = """
import sys, time, numpy as np, jaxcca
from jaxcca import inference
views = [jaxcca.data.read_table(path, id="rat") for path in sys.argv[1:]]
for _ in range(2):
    begun = time.perf_counter()
    model, _ = inference.tune(jaxcca.SparseCCA(1), views, grid={"bound": np.linspace(0.1, 0.7, 10).tolist()})
    test = inference.permutation_test(model, views, permutations=1000)
    print(time.perf_counter() - begun, model.bound, *test.table.iloc[0])
"""
THEIRS = """
views <- lapply(commandArgs(TRUE), function(path) as.matrix(read.csv(path, row.names = "rat")))
bounds <- seq(0.1, 0.7, length.out = 10)
time <- system.time(found <- PMA::CCA.permute(
    views[[1]], views[[2]], penaltyxs = bounds, penaltyzs = bounds, nperms = 1000, trace = FALSE))
best <- which.max(found$zstats)
cat(time[["elapsed"]], bounds[best], found$cors[best], found$pvals[best])
"""


def main() -> None:
    files = [data_folder("liver_toxicity") / name for name in ("gene.csv.gz", "clinic.csv")]
    _, our_peak, ours = measure(files, [sys.executable, "-c", OURS])
    _, their_peak, theirs = measure(files, ["Rscript", "-e", THEIRS.strip()])
    found = [list(map(float, line.split())) for line in (*ours.splitlines(), theirs)]
    names, peaks = ("jaxcca, first call", "jaxcca, compiled", "PMA"), (our_peak, our_peak, their_peak)
    print_table(
        ["library", "seconds", "× PMA", "peak, GB", "bound", "correlation", "p"],
        [
            [name, f"{time:.1f}", f"{found[-1][0] / time:.0f}", f"{peak:.2f}", *(f"{x:.3f}" for x in rest)]
            for name, peak, (time, *rest) in zip(names, peaks, found, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
