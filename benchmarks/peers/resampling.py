"""Folds, ridges, bootstrap draws and early stopping, beside cca-zoo's search. Needs the extra `peers`.

python -m benchmarks resampling
"""

import numpy as np
from cca_zoo import linear
from cca_zoo.model_selection import GridSearchCV

import jaxcca
from benchmarks.common import print_table, seconds
from jaxcca import inference

RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0)


def views(rows: int, width: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    signal = rng.normal(size=(rows, 10)) * np.geomspace(0.2, 0.04, 10)
    return [(signal @ rng.normal(size=(10, width)) + rng.normal(size=(rows, width))).astype(np.float32) for _ in "xy"]


def timed(call) -> tuple[float, float]:
    """The first call, and the median of three more."""
    return seconds(call), float(np.median([seconds(call) for _ in range(3)]))


def main() -> None:
    large, model = views(29_000, 500), jaxcca.CCA(10)

    def search(ridges: tuple) -> float:
        grid = {"shrinkage": [ridge / (1 + ridge) for ridge in ridges]}
        return seconds(GridSearchCV(linear.RidgeCCA(10), grid, cv=5, refit=False).fit, large)

    jobs = {
        "five folds": (lambda: inference.cross_validate(model, large), (0.0,)),
        "eight ridges in five folds": (lambda: inference.choose_ridge(model, large, ridges=RIDGES), RIDGES),
    }
    times = ((name, *timed(call), search(ridges)) for name, (call, ridges) in jobs.items())
    rows = (
        [name, f"{first:.2f}", f"{later:.2f}", f"{peer:.1f}", f"{peer / first:.0f}"]
        for name, first, later, peer in times
    )
    print_table(["job", "first call, s", "later calls, s", "cca-zoo, s", "× jaxcca's first"], rows)

    tall, z = views(20_000, 100), np.random.default_rng(1).normal(size=(20_000, 3))
    noise, textbook = list(np.random.default_rng(0).normal(size=(2, 1000, 50))), jaxcca.PCCA(10, splines=())
    fit = timed(lambda: jaxcca.fit(textbook, tall, z))[1]
    costs = {
        "a fit with `splines=()`": fit,
        "a default fit, which checks that Z has gone": timed(lambda: jaxcca.fit(jaxcca.PCCA(10), tall, z))[1],
        "the same, and its held-out correlations": timed(
            lambda: jaxcca.fit(jaxcca.PCCA(10), tall, z).summary().held_out
        )[1],
        "a draw, in a bootstrap of 200": seconds(lambda: inference.bootstrap(textbook, tall, z, draws=200)) / 200,
    }
    print_table(
        ["job", "seconds", "fits"], ([name, f"{t:.3f}", f"{t / fit:.1f}"] for name, t in costs.items()), "costs"
    )

    def test(early_stop: bool) -> float:
        return timed(
            lambda: inference.permutation_test(jaxcca.CCA(5), noise, permutations=9999, early_stop=early_stop)
        )[1]

    print_table(
        ["9,999 permutations of noise, s", "with `early_stop`, s"],
        [[f"{test(False):.2f}", f"{test(True):.2f}"]],
        "stopping",
    )


if __name__ == "__main__":
    main()
