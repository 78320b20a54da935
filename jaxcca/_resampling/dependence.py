"""How rows depend on each other. It is found or stated once, and folds, draws and tests all take it."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, special

from jaxcca._core.batch import MIN_NEW_ROWS
from jaxcca._core.types import Matrix
from jaxcca._formulas.affine import dense
from jaxcca._formulas.moments import nonzero
from jaxcca._inputs.copies import originals
from jaxcca._inputs.inputs import Inputs
from jaxcca._inputs.schema import Schema
from jaxcca._resampling import serial
from jaxcca._resampling.sample import Sample
from jaxcca._runtime.arrays import to_host

_LEAST_BLOCK = 5  # rows that can show a spread of their own
_CHANCE = 0.01  # that a view's spread seems to vary when it does not


class Dependence(NamedTuple):
    """With no field set but `size`, the rows are independent and alike.

    Attributes:
        groups: A number for each row. Those with one number describe one subject, and go everywhere together.
        series: How far each row repeats the one before, if it does so in both views.
        blocks: A number for each row, from Z's labels. Rows are alike only within a block.
        spread: Each row's, if Z sets it in both views.
        sites: Groups whose offsets Z removes, if they are large enough to be scored as new. Only folds keep them whole.
    """

    size: int
    groups: np.ndarray | None = None
    series: serial.Series | None = None
    blocks: np.ndarray | None = None
    spread: np.ndarray | None = None
    sites: np.ndarray | None = None

    @classmethod
    def of(cls, inputs: Inputs, sample: Sample | None = None, blocks: np.ndarray | None = None) -> "Dependence":
        """From what the user stated, or else from the index, Z and the views. Stated `blocks` replace Z's."""
        size, groups = inputs.rows.size, inputs.units
        if inputs.on_disk or (inputs.dependence == "independent" and blocks is None):
            return cls(size, groups)
        if groups is None and inputs.dependence is None and inputs.is_dense and inputs.rows.present is None:
            groups = originals(inputs.rows.views[:2])
        z, schema = to_host(inputs.rows.given), inputs.schemas.given
        z = None if schema is None or schema.vocabulary or schema.shape or not inputs.is_dense else z
        may_be_series = blocks is None and groups is None
        sample = sample or Sample.of(inputs)
        if blocks is None and z is not None and schema:
            blocks = _blocks(z, schema, sample)
        sites = None
        if groups is not None and blocks is not None and _crossed(blocks, groups).max() == blocks.max():
            # Each has an offset of its own in Z, and its rows are a block.
            sites = groups if np.mean(np.bincount(groups)[groups] >= MIN_NEW_ROWS) > 0.5 else None
            groups = None
        if inputs.rows.present is not None:  # what fills the gaps would pass for a series
            return cls(size, groups, serial.Series(0.0, 1.0) if inputs.dependence == "series" else None, blocks)
        spread = _spread(sample, z, blocks)
        series = serial.find(sample, inputs.dependence == "series", spread) if may_be_series else None
        return cls(size, groups, series, blocks, spread, sites)

    @property
    def units(self) -> np.ndarray:
        """A number for each row, from 0. Rows with different ones are nearly independent."""
        if self.series:
            return np.arange(self.size) // int(np.clip(4 * self.series.inflation, 2, max(self.size // 8, 2)))
        return np.arange(self.size) if self.groups is None else self.groups

    def drawn(self, rng: np.random.Generator) -> np.ndarray:
        """How often each row comes up when the units are drawn again. A block keeps its size, unless some are small."""
        units = self.units
        if self.is_by_row and self.blocks is not None and (sizes := np.bincount(self.blocks)).min() >= 4 * _LEAST_BLOCK:
            places = (np.cumsum(sizes) - sizes)[self.blocks] + rng.integers(sizes[self.blocks])
            return np.bincount(np.argsort(self.blocks, kind="stable")[places], minlength=self.size)
        return np.bincount(rng.integers(count := units.max() + 1, size=count), minlength=count)[units]

    def half(self, rng: np.random.Generator) -> np.ndarray:
        """Marks the rows of half of the units."""
        return (rng.permutation(count := self.units.max() + 1) < count / 2)[self.units]

    @property
    def effective_size(self) -> float:
        return self.size / self.series.inflation if self.series else self.units.max() + 1.0

    def describe(self) -> str:
        if self.series:
            return f"the rows are a series, with an autocorrelation of {self.series.persistence:.2f}"
        if self.groups is not None:
            return f"the rows are in {self.groups.max() + 1:,} groups"
        if self.blocks is not None:
            sites = "" if self.sites is None else f", within {self.sites.max() + 1:,} groups that folds keep whole"
            uneven = " of unequal spread" * (self.spread is not None)
            return f"the rows are in {self.blocks.max() + 1:,} blocks{uneven}{sites}"
        return "the rows are independent" + ", with a spread that depends on Z" * (self.spread is not None)

    @property
    def is_by_row(self) -> bool:
        """Whether each row is a unit of its own."""
        return self.groups is None and self.series is None

    def evened(self, x: np.ndarray, rows: Any = slice(None)) -> np.ndarray:
        """These `rows` with one spread, and less what each repeats of the one before (Prais and Winsten 1954)."""
        x = x if self.spread is None else x / self.spread[rows, None]
        if not self.series:
            return x
        persistence = np.clip(self.series.persistence, -0.99, 0.99)
        return np.vstack([x[:1] * np.sqrt(1 - persistence**2), x[1:] - persistence * x[:-1]])

    def inflation(self, basis: np.ndarray, scores: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How many times its usual share of each score an orthonormal `basis` explains by chance, on these `rows`."""
        scores = scores / nonzero(np.linalg.norm(scores, axis=0))
        if self.series:
            both = (basis[1:] * basis[:-1]).sum() / basis.shape[1] * (scores[1:] * scores[:-1]).sum(0)
            return (1 + both.clip(0, 0.99)) / (1 - both.clip(0, 0.99))
        if self.groups is None:
            return np.ones(scores.shape[1])
        sums = indicators(self.groups[rows]).T
        within = (np.square(sums @ scores).sum(0) - 1) / nonzero(np.square(sums.sum(1)).sum() / len(rows) - 1)
        return np.maximum(1 + within.clip(0, 1) * (np.square(sums @ basis).sum() / basis.shape[1] - 1), 1)


def indicators(codes: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(codes)), (np.arange(len(codes)), codes)))


def label_codes(z: Matrix, schema: Schema | None) -> list[np.ndarray]:
    """For each of Z's columns of labels, each row's level."""
    spans = zip(schema.spans, schema.levels, strict=True) if schema and schema.levels else ()
    return [np.asarray(z[:, span.start : span.stop]).argmax(1) for span, levels in spans if levels]


def _crossed(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.unique(first * (second.max() + 1) + second, return_inverse=True)[1]


def _blocks(z: Matrix, schema: Schema, sample: Sample) -> np.ndarray | None:
    """The cells of Z's labels, indicators and codes, as far as their means cost a tenth of the rows beyond Z's own."""
    size, numbers = z.shape[0], dense(z)[:, list(schema.numbers())]
    factors = sorted(((codes, codes.max()) for codes in label_codes(z, schema)), key=lambda pair: -pair[1])
    low, high = numbers.min(0), numbers.max(0)
    is_binary = ((numbers == low) | (numbers == high)).all(0)
    if is_binary.any():
        bits = np.packbits(numbers[:, is_binary] > low[is_binary], axis=1)
        factors.append((np.unique(bits, axis=0, return_inverse=True)[1].ravel(), is_binary.sum()))
    for column in numbers[:, ~(numbers[:100] % 1).any(0)].T[:50]:
        codes = np.unique(column, return_inverse=True)[1]
        arbitrary = np.cos(codes[sample.rows] ** 2.0)
        if 1 < codes.max() <= size / 4 and np.square(sample.basis.T @ arbitrary).sum() > 0.999 * arbitrary @ arbitrary:
            factors.insert(0, (codes, codes.max()))  # each level has been given an offset
        elif codes.max() < 20:
            factors.append((codes, 1))
    blocks, allowed = np.zeros(size, int), size // 10
    for codes, in_z in factors:
        if (cost := (cells := _crossed(blocks, codes)).max() - blocks.max() - in_z) <= allowed:
            blocks, allowed = cells, allowed - max(cost, 0)
    return blocks if blocks.any() else None


def _spread(sample: Sample, z: Matrix, blocks: np.ndarray | None) -> np.ndarray | None:
    """A regression of each view's row sizes on the blocks, and on Z's numbers. Either counts if both views show it."""
    if len(sample.views) < 2 or (z is None and blocks is None) or len(sample.rows) <= 2 * _LEAST_BLOCK:
        return None
    designs = []
    if blocks is not None:
        is_large = np.bincount(blocks[sample.rows], minlength=blocks.max() + 1) >= _LEAST_BLOCK
        sample, designs = (
            sample.given(indicators(blocks[sample.rows])),
            [indicators(np.where(is_large[blocks], blocks + 1, 0))],
        )
    if z is not None and z.shape[1] <= 50 and (blocks is None or blocks.max() < 50):
        numbers = dense(z)[:, [len(np.unique(column)) > 2 for column in dense(z)[sample.rows[:1000]].T]]
        numbers = ((numbers - numbers.mean(0)) / numbers.std(0)).clip(-2.5, 2.5)
        designs.append(sparse.csr_array(np.c_[np.ones(len(numbers)), numbers, numbers**2]))
    left = 1 - np.square(sample.basis).sum(1)
    rows, spread = sample.rows[left > 0.3], None
    sizes = np.column_stack([np.square(x).mean(1) for x in sample.residuals()])[left > 0.3] / left[left > 0.3, None]
    sizes = np.log(sizes / nonzero(sizes.mean(0)) + 0.05) / 2
    for design in designs if len(rows) > 2 * _LEAST_BLOCK else ():
        sizes = sizes - sizes.mean(0)
        slopes, _, rank, _ = np.linalg.lstsq((design[rows].T @ design[rows]).toarray(), design[rows].T @ sizes, 1e-10)
        explained = design[rows] @ slopes
        ratio = explained.var(0) / max(rank - 1, 1) / nonzero((sizes - explained).var(0) / max(len(rows) - rank, 1))
        second_p = np.sort(special.fdtrc(max(rank - 1, 1), max(len(rows) - rank, 1), ratio))[1]
        shared = (np.square(explained.sum(1)) - np.square(explained).sum(1)).mean() / (
            sizes.shape[1] ** 2 - sizes.shape[1]
        )
        if second_p < _CHANCE and 4 * shared > 0.02:  # a covariance then varies 2% more than a test supposes
            logs = (design @ slopes.mean(1)).clip(explained.min(), explained.max())
            spread, sizes = np.exp(logs) * (1 if spread is None else spread), sizes - explained
    return spread
