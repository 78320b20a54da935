"""Linear models at sizes that are drawn from a seed, each beside the fastest peer. Needs the extra `peers`.

python -m benchmarks sizes -- [--seed N] [--draws N] [--only fits|jobs]

Rows are from 100 to a million, and each view's columns from 5 to 20,000, evenly on a log scale. A draw is kept if the
views have at most 40 million numbers, and a peer's eigenproblem at most 4,000 columns. A third of the draws have over
1,000 columns in each view. Where correlations of 1 would be forced, every library gets a ridge.
"""

import argparse
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from cca_zoo import linear
from sklearn.cross_decomposition import PLSSVD
from sklearn.model_selection import KFold
from statsmodels.multivariate.cancorr import CanCorr

import jaxcca
from benchmarks.common import measure, print_table, seconds
from jaxcca import fit, inference
from jaxcca.estimators import LinearCCA

SEED, DRAWS = 34, 18
MOST_NUMBERS, MOST_SIDES, WIDE = 4e7, 4000, 1000
NOTICEABLE = 0.02  # seconds of the peer's
RESAMPLES = 100

PEER_COMMAND = """
import sys, numpy, cca_zoo.linear
views = [numpy.load(path) for path in sys.argv[1:3]]
print(cca_zoo.linear.CCA(int(sys.argv[3])).fit(views).score(views))
"""


class Size(NamedTuple):
    rows: int
    p: int
    q: int
    count: int

    def __str__(self) -> str:
        return f"{self.rows:,} × ({self.p:,} + {self.q:,}), {self.count}"

    @property
    def needs_ridge(self) -> bool:
        return self.p + self.q >= self.rows - 1

    def views(self, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Five shared factors, whatever the components, in noise whose neighbouring columns are correlated."""
        signal = rng.normal(size=(self.rows, 5)) * np.geomspace(0.4, 0.1, 5)

        def view(width: int) -> np.ndarray:
            noise = rng.normal(size=(self.rows, width + 1))
            return signal @ rng.normal(size=(5, width)) + noise[:, 1:] + 0.5 * noise[:, :-1]

        return view(self.p), view(self.q)


def drawn(rng: np.random.Generator, least_columns: int = 5, wanted: Callable = lambda size: True) -> Size:
    while True:
        rows, p, q = np.exp(rng.uniform(np.log([100, *[least_columns] * 2]), np.log([1e6, 2e4, 2e4]))).astype(int)
        size = Size(int(rows), int(p), int(q), min(int(rng.integers(1, 11)), int(p), int(q)))
        if rows * (p + q) <= MOST_NUMBERS and min(p, rows) + min(q, rows) <= MOST_SIDES and wanted(size):
            return size


def timed(job: Callable) -> float:
    """The first call; or of a quick job, the median of that and two more."""
    first = seconds(job)
    return first if first > 0.3 else float(np.median([first, _plain_seconds(job), _plain_seconds(job)]))


def _plain_seconds(job: Callable) -> float:
    begun = time.perf_counter()
    job()
    return time.perf_counter() - begun


def fastest(peers: dict[str, Callable]) -> tuple[float, str]:
    return min((timed(job), name) for name, job in peers.items())


def peers_of(name: str, size: Size, x: np.ndarray, y: np.ndarray) -> dict[str, Callable]:
    """Those that would form a matrix of over 4,000 columns are far slower, and are left out."""
    count, is_narrow = size.count, size.p + size.q <= MOST_SIDES
    if name == "PLS":
        peers = {"cca-zoo": lambda: linear.PLS(count).fit([x, y])}
        is_small = size.p * size.q * min(size.p, size.q) <= 2000**3
        return peers | ({"scikit-learn": lambda: PLSSVD(count).fit(x, y)} if is_small else {})
    shrinkage = 0.5 * size.needs_ridge
    peers = {"cca-zoo": lambda: linear.RidgeCCA(count, shrinkage=shrinkage).fit([x, y])}
    if is_narrow:
        peers["cca-zoo's MCCA"] = lambda: linear.MCCA(count, shrinkage=shrinkage, pca=False).fit([x, y])
    if not size.needs_ridge and size.p + size.q <= 200:
        peers["statsmodels"] = lambda: CanCorr(x, y)
    return peers


def fits(rng: np.random.Generator, draws: int) -> None:
    sizes = sorted(drawn(rng, WIDE + 1 if number % 3 == 0 else 5) for number in range(draws))
    ratios: dict[str, list[float]] = {}

    def rows() -> Iterator[list[str]]:
        for size in sizes:
            views, cells = size.views(rng), [str(size)]
            models = {"CCA": jaxcca.CCA(size.count, 1.0 if size.needs_ridge else None), "PLS": jaxcca.PLS(size.count)}
            for name, model in models.items():
                ours = timed(lambda model=model, views=views: fit(model, views))
                theirs, peer = fastest(peers_of(name, size, *views))
                cells += [f"{ours:.3f}", f"{theirs / ours:.1f} ({peer})"]
                if theirs > NOTICEABLE:
                    ratios.setdefault(f"{name}, where the peer takes over 20 ms", []).append(theirs / ours)
                if min(size.p, size.q) > WIDE:
                    ratios.setdefault(f"{name}, over 1,000 columns in each view", []).append(theirs / ours)
            narrow = [x.astype(np.float32) for x in views]
            each = (narrow, jax.block_until_ready(jax.device_put(narrow)))
            of_numpy, of_jax = (timed(lambda own=own, model=models["CCA"]: fit(model, own)) for own in each)
            ratios.setdefault("CCA of JAX arrays, against NumPy's", []).append(of_numpy / of_jax)
            yield cells

    print_table(["size, components", "`CCA`, s", "× the peer", "`PLS`, s", "× the peer"], rows())
    print_table(
        ["", "sizes", "median ×", "worst ×"],
        ([name, str(len(own)), f"{np.median(own):.1f}", f"{min(own):.2f}"] for name, own in sorted(ratios.items())),
        "summary",
    )


def jobs_of(size: Size, rng: np.random.Generator, folder: Path) -> dict[str, tuple[Callable, Callable]]:
    """Ours and cca-zoo's. Where it has no such function, it is refitted in a loop."""
    (x, y), count = size.views(rng), size.count
    z, third = rng.normal(size=(size.rows, 3)), size.views(rng)[1]
    model, peer = jaxcca.CCA(count), linear.CCA(count).fit([x, y])
    fitted, paths = fit(model, (x, y)), [folder / "x.npy", folder / "y.npy"]
    list(map(np.save, paths, (x, y)))

    def refit(rows: np.ndarray, others: np.ndarray) -> linear.CCA:
        return linear.CCA(count).fit([x[rows], y[others]])

    def folds() -> list:
        return [refit(seen, seen).score([x[new], y[new]]) for seen, new in KFold(5).split(x)]

    everyone, resamples = np.arange(size.rows), range(RESAMPLES)
    return {
        "`PCCA`": (
            lambda: fit(jaxcca.PCCA(count), (x, y), z),
            lambda: linear.PartialCCA(count).fit([x, y], partials=z),
        ),
        "`GCCA`": (
            lambda: fit(jaxcca.GCCA(count), (x, y, third)),
            lambda: linear.MCCA(count, pca=False).fit([x, y, third]),
        ),
        "estimator": (lambda: LinearCCA(count).fit(x, y), lambda: refit(slice(None), slice(None))),
        "`transform`": (lambda: (fitted.transform(x), fitted.transform(y, 1)), lambda: peer.transform([x, y])),
        "fit and `summary`": (lambda: str(fit(model, (x, y)).summary()), lambda: (refit(everyone, everyone), folds())),
        "five folds": (lambda: inference.cross_validate(model, (x, y)), folds),
        "test, 100 draws": (
            lambda: inference.permutation_test(model, (x, y), permutations=RESAMPLES),
            lambda: [refit(slice(None), rng.permutation(size.rows)) for _ in resamples],
        ),
        "bootstrap, 100 draws": (
            lambda: inference.bootstrap(model, (x, y), draws=RESAMPLES),
            lambda: [refit(*[rng.choice(everyone, size.rows)] * 2) for _ in resamples],
        ),
        "command, against a script": (
            lambda: measure(["fit", *paths, "--components", str(count)]),
            lambda: measure([*paths, str(count)], [sys.executable, "-c", PEER_COMMAND]),
        ),
    }


def jobs(rng: np.random.Generator) -> None:
    def is_moderate(size: Size) -> bool:
        width = size.p + size.q
        return 4 * width < size.rows and size.rows * width * (width + 200) < 2e9

    sizes, columns = sorted(drawn(rng, wanted=is_moderate) for _ in range(4)), []
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            each = {name: list(map(timed, pair)) for name, pair in jobs_of(size, rng, Path(folder)).items()}
        columns.append({name: f"{theirs / ours:.1f} ({ours:.3f} s)" for name, (ours, theirs) in each.items()})
    print_table(["job", *map(str, sizes)], ([name, *(own[name] for own in columns)] for name in columns[0]), "jobs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--draws", type=int, default=DRAWS)
    parser.add_argument("--only", choices=["fits", "jobs"])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    if options.only != "jobs":
        fits(np.random.default_rng(options.seed), options.draws)
    if options.only != "fits":
        jobs(np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
