"""Gene expression against open chromatin in 10,309 cells of mouse cortex, given batch. Needs the extra `peers`.

python -m benchmarks cells

Each method gets raw counts of 8,000 cells, and is scored on the others. Times are the median of five rounds.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.neighbors import KNeighborsClassifier

import jaxcca
from benchmarks.common import data_folder, print_table, seconds

COMPONENTS, ROUNDS = 10, 5


class Cells(NamedTuple):
    genes: sparse.csr_array
    peaks: sparse.csr_array
    batch: np.ndarray
    kind: np.ndarray


def split(folder: Path, seed: int = 0) -> list[Cells]:
    table = pd.read_csv(folder / "cells.csv.gz")
    views = [sparse.csr_array(sparse.load_npz(folder / f"{name}.npz")) for name in ("rna", "atac")]
    parts = [*views, table["batch"].to_numpy(str), table["type"].to_numpy(str)]
    order = np.random.default_rng(seed).permutation(len(table))
    return [Cells(*(part[rows] for part in parts)) for rows in np.split(order, [8000])]


def quality(transform: Callable, seen: Cells, new: Cells) -> tuple[float, float]:
    """The sum of the held-out correlations, and the share of new cells whose type their chromatin tells."""
    f, g = transform(new.genes, 0, new.batch), transform(new.peaks, 1, new.batch)
    neighbours = KNeighborsClassifier(30).fit(transform(seen.genes, 0, seen.batch), seen.kind)
    return np.corrcoef(f.T, g.T).diagonal(COMPONENTS).sum(), neighbours.score(g, new.kind)


def usual_way(seen: Cells) -> Callable:
    """Reduce each view to 100 singular vectors, take each batch's mean off, and call cca-zoo."""
    from cca_zoo.linear import CCA

    totals, levels = [np.median(x.sum(1)) for x in seen[:2]], np.unique(seen.batch)

    def logs(x: sparse.csr_array, view: int) -> sparse.csr_array:
        return (sparse.diags_array(totals[view] / x.sum(1)) @ x).astype(np.float32).log1p()

    reductions = [TruncatedSVD(100, random_state=0) for _ in totals]
    reduced = [reductions[view].fit_transform(logs(x, view)) for view, x in enumerate(seen[:2])]
    means = [np.array([x[seen.batch == level].mean(0) for level in levels]) for x in reduced]
    rests = [x - own[levels.searchsorted(seen.batch)] for x, own in zip(reduced, means, strict=True)]
    weights = CCA(COMPONENTS).fit(rests).weights_

    def transform(x: sparse.csr_array, view: int, batch: np.ndarray) -> np.ndarray:
        return (reductions[view].transform(logs(x, view)) - means[view][levels.searchsorted(batch)]) @ weights[view]

    return transform


def main() -> None:
    import cca_zoo.linear  # noqa: F401  (imports are timed for no library)

    (seen, new), fit = split(data_folder("snare_cortex")), jaxcca.fit

    def ours(**settings) -> Callable:
        return fit(jaxcca.PCCA(COMPONENTS, **settings), seen[:2], seen.batch, prepare="counts").transform

    methods = {
        "PCCA, ridges of 1 and 10": lambda: ours(ridge=(1.0, 10.0)),
        "PCCA, default": ours,
        "100 singular vectors, then cca-zoo": lambda: usual_way(seen),
    }
    times = np.array([[seconds(method) for method in methods.values()] for _ in range(ROUNDS)])
    first, usual = times[0], np.median(times, 0)
    print_table(
        ["method", "first call, s", "median, s", "× the usual way", "held-out sum", "cell types"],
        (
            [
                name,
                *(f"{figure:.2f}" for figure in (first[i], usual[i], usual[-1] / usual[i])),
                *(f"{figure:.2f}" for figure in quality(method(), seen, new)),
            ]
            for i, (name, method) in enumerate(methods.items())
        ),
    )


if __name__ == "__main__":
    main()
