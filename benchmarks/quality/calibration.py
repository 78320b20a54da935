"""How often the permutation test rejects a true null and a false one, and how often intervals hold the truth.

python -m benchmarks calibration -- [--draws 1000] [DESIGN ...]
"""

import argparse
from typing import NamedTuple

import numpy as np

import jaxcca
from benchmarks.common import print_table
from jaxcca import CCA, GCCA, PCCA, PLS, SGCCA, SparseCCA, inference
from jaxcca.inference.validation import RIDGES

STAR = [[0, 0, 1], [0, 0, 1], [1, 1, 0]]


class Design(NamedTuple):
    """A factor of this `signal` loads on the first three columns of each view. Z and the blocks move every column."""

    model: object
    rows: int = 60
    widths: tuple = (5, 4)
    signal: float = 0.5
    confounds: int = 0
    blocks: object = None
    exchange: object = "within"
    grid: object = None
    uneven: bool = False  # heavy tails, and blocks of different variance
    earlier: float = 0.0  # a stronger factor, so that the second component is the one tested
    linked: bool = False  # all but the last view share a factor even under the null

    def draw(self, seed, signal, rows=None):
        rng, rows = np.random.default_rng(seed), rows or self.rows
        z, (shared, strong, nuisance) = rng.normal(size=(rows, self.confounds)), rng.normal(size=(3, rows, 1))
        levels = [] if self.blocks is None else np.reshape(self.blocks, (self.rows, -1)).T
        levels = [np.concatenate([own + k * self.rows for k in range(rows // self.rows)]) for own in levels]
        spread = np.exp(rng.normal(0, 0.5, rows))[levels[0], None] if self.uneven and len(levels) else 1
        views = []
        for i, width in enumerate(self.widths):
            x = spread * (rng.standard_t(5, (rows, width)) if self.uneven else rng.normal(size=(rows, width)))
            x[:, :3] += signal * shared + self.linked * (i < len(self.widths) - 1) * nuisance
            x[:, 3:] += self.earlier * strong
            offset = 2 if self.exchange == "within" else 1
            x += sum(offset * rng.normal(size=(rows, width))[own] for own in levels)
            views.append(x + z @ rng.normal(size=(self.confounds, width)))
        return views, z if self.confounds else None

    def p(self, seed, signal):
        (views, z), model = self.draw(seed, signal), self.model
        if self.grid:
            model = inference.tune(model, views, z, grid=self.grid, seed=seed)[0]
        options = {"blocks": self.blocks, "exchange": self.exchange, "seed": seed}
        return inference.permutation_test(model, views, z, permutations=199, **options).table["p"].iloc[-1]

    def truth(self, signal):
        """The model's correlations in a population of 60,000."""
        return jaxcca.fit(self.model, *self.draw(10**6, signal, 60_000 // self.rows * self.rows)).correlations[-1] * (
            signal > 0
        )

    def interval(self, seed, signal):
        groups = self.blocks if self.exchange == "whole" else None
        found = inference.bootstrap(self.model, *self.draw(seed, signal), draws=2, groups=groups, seed=seed)
        return found.correlations.iloc[-1][["low", "high"]].to_numpy()


def equal(count, size):
    return np.repeat(np.arange(count), size)


WIDE = {"widths": (500, 30), "signal": 2.0}
TESTS = {
    "plain": Design(CCA(1)),
    "confounds": Design(PCCA(1), confounds=12),
    "blocks": Design(PCCA(1), confounds=3, blocks=equal(4, 15)),
    "blocks, uneven": Design(
        PCCA(1), confounds=3, blocks=np.repeat(range(4), [6, 10, 14, 30]), uneven=True, signal=0.8
    ),
    "whole blocks": Design(PCCA(1), confounds=3, blocks=equal(20, 3), exchange="whole", signal=1.0),
    "whole blocks of three sizes": Design(
        PCCA(1), 90, confounds=3, blocks=np.repeat(range(45), [1, 2, 3] * 15), exchange="whole", signal=1.0
    ),
    "whole blocks within blocks": Design(
        PLS(1), 96, confounds=3, blocks=np.c_[equal(4, 24), equal(32, 3)], exchange=("within", "whole"), signal=0.8
    ),
    "pairs": Design(PCCA(1), confounds=3, blocks=equal(30, 2), signal=0.8),
    "ridge": Design(PCCA(1, (10.0, 1.0)), confounds=3, **WIDE),
    "ridge, blocks": Design(PCCA(1, 1.0), widths=(100, 30), confounds=3, blocks=equal(4, 15), signal=2.0),
    "tuned": Design(CCA(1), grid={"ridge": RIDGES}, widths=(100, 30), signal=1.5),
    "sparse": Design(SparseCCA(1, keep=5), widths=(100, 30), confounds=3, signal=1.2),
    "sparse, tuned": Design(SparseCCA(1), widths=(100, 30), grid={"bound": [0.2, 0.4, 0.7]}, signal=1.2),
    "several blocks": Design(GCCA(1, 0.1, partial=True), widths=(10, 8, 6), confounds=3, signal=0.6),
    "several blocks, a design": Design(SGCCA(1, STAR, keep=5), widths=(40, 30, 6), linked=True, signal=0.7),
    "second component": Design(PCCA(2), widths=(6, 6), confounds=3, earlier=2.0, signal=0.6),
    "second component, PLS": Design(PLS(2), widths=(100, 30), earlier=1.0, signal=2.0),
}
# Each with the signals to try. A signal of 0.577 on three columns gives a correlation of 0.5.
INTERVALS = {
    "plain": (Design(CCA(1), 200, (10, 10)), (0, 0.35, 0.577, 1.2)),
    "plain, 2,000 rows": (Design(CCA(1), 2000, (10, 10)), (0.577,)),
    "heavy tails": (Design(CCA(1), 200, (10, 10), uneven=True), (0.75,)),
    "confounds": (Design(PCCA(1), 100, confounds=5), (0.7,)),
    "whole blocks": (Design(CCA(1), 150, blocks=equal(50, 3), exchange="whole"), (1.0,)),
    "second component": (Design(CCA(2), 200, (6, 6), earlier=1.0), (0.577,)),
    "ridge": (Design(CCA(1, 1.0), widths=(100, 30)), (2.0,)),
    "sparse": (Design(SparseCCA(1, keep=5), widths=(100, 30)), (1.5,)),
    "several blocks": (Design(GCCA(1), 100, (6, 5, 4)), (0.7,)),
}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("designs", nargs="*", help='names from the tables, or "tests" or "intervals"')
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    seeds, wanted = range(options.draws), options.designs or ["tests", "intervals"]
    print(f"{options.draws:,} draws, and a fifth as many for the power\n")

    rows = []
    for name, own in TESTS.items():
        if name in wanted or "tests" in wanted:
            false = np.mean([own.p(seed, 0) <= 0.05 for seed in seeds])
            power = np.mean([own.p(seed, own.signal) <= 0.05 for seed in seeds[: len(seeds) // 5]])
            rows.append([name, f"{own.rows} × {' + '.join(map(str, own.widths))}", f"{false:.1%}", f"{power:.0%}"])
    print_table(["design", "rows × columns", "true nulls rejected", "power"], rows)

    rows = []
    for name, (own, signals) in INTERVALS.items():
        for signal in signals if name in wanted or "intervals" in wanted else ():
            (low, high), truth = np.transpose([own.interval(seed, signal) for seed in seeds]), own.truth(signal)
            covered = np.mean((low <= truth) & (truth <= high))
            rows.append([name, f"{truth:.2f}", f"{covered:.1%}", f"{low.mean():.2f} to {high.mean():.2f}"])
    print_table(["design", "true correlation", "covered by the 95% interval", "mean interval"], rows, "intervals")


if __name__ == "__main__":
    main()
