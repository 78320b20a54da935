"""Which rows each fold holds out, and the correlations of their scores."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.batch import MIN_NEW_ROWS, MIN_PAIRED, Rows
from jaxcca._core.errors import InputError, brief, require_choice, require_count
from jaxcca._core.types import Pair, RowNumbers
from jaxcca._formulas.moments import inverse_sqrt, nonzero
from jaxcca._resampling.dependence import Dependence
from jaxcca._runtime.arrays import namespace

MARKED = 64  # rows whose scores tell a component's sign


class Held(NamedTuple):
    """Sums over held-out rows, with first axes for the folds and the models where there are several."""

    sums: Any  # pairs × (1, f, g, f², g², fg) × components
    marks: Any  # some rows × components
    ranks: Any

    @classmethod
    def stack(cls, each: Iterable["Held"]) -> "Held":
        return cls(*map(np.stack, zip(*each, strict=True)))

    def correlations(self) -> np.ndarray:
        """Means over the pairs of views that have rows enough."""
        size, *rest = np.moveaxis(self.sums, -2, 0)
        f, g, ff, gg, fg = (total / nonzero(size) for total in rest)
        rho = (fg - f * g) * inverse_sqrt(ff - f * f, 1e-12 * ff) * inverse_sqrt(gg - g * g, 1e-12 * gg)
        return (rho.clip(-1, 1) * (size > 0)).sum(-2) / nonzero((size > 0).sum(-2))

    def pooled(self) -> "Held":
        """Of all the folds' rows together, with each component turned to agree with the first fold's."""
        signs = np.where((self.marks * self.marks[0]).sum(-2) < 0, -1, 1)[..., None, None, :]
        return Held((self.sums * signs ** np.array([0, 1, 1, 0, 0, 0])[:, None]).sum(0), self.marks[0], self.ranks[0])

    def by_fold(self, folds: "Folds") -> np.ndarray:
        """The correlations; or if the folds are too small for any, one row of those of them all."""
        return self.pooled().correlations()[None] if folds.are_small else self.correlations()


def sums_of(scores: Rows, pairs: Sequence[Pair]) -> Any:
    xp = namespace(scores)

    def of_pair(i: int, j: int) -> Any:
        f, g, weights = scores.views[i], scores.views[j], scores.pair_weights(i, j)
        terms = xp.stack([xp.ones_like(f), f, g, f * f, g * g, f * g])
        return terms.sum(1) if weights is None else weights @ terms

    return xp.stack([of_pair(i, j) for i, j in pairs])


class Folds(NamedTuple):
    """For each fold, the rows that its fit leaves out, and those of them that it scores."""

    n_rows: int
    left_out: list[RowNumbers]
    scored: list[RowNumbers]
    unscored: int = 0  # rows with a label in Z that is rare, and that their fold's fit has not seen

    @classmethod
    def of(cls, dependence: Dependence, count: Any = 5, seed: int = 0) -> "Folds":
        """Groups stay whole, blocks are spread over the folds, and a series is cut into runs with a gap round each."""
        dependence = dependence if dependence.sites is None else dependence._replace(groups=dependence.sites)
        size, units = dependence.size, np.arange(dependence.size) if dependence.series else dependence.units
        if isinstance(count, str):
            require_choice("folds", count, ["loo"])
        else:
            require_count("folds", count, 2)
        if not units.max():
            raise InputError("groups has one group only, so nothing can be held out; give each thing its own label")
        count = units.max() + 1 if isinstance(count, str) else min(count, units.max() + 1)
        if dependence.series:
            runs, gap = np.array_split(units, count), int(min(2 * dependence.series.inflation, size / 40))
            return cls(size, [units[max(run[0] - gap, 0) : run[-1] + 1 + gap] for run in runs], runs)
        places = np.random.default_rng(seed).permutation(units.max() + 1)[units]
        if dependence.groups is None and dependence.blocks is not None:
            places[np.lexsort((places, dependence.blocks))] = np.arange(size)
        parts = np.split(np.argsort(places % count, kind="stable"), np.cumsum(np.bincount(places % count))[:-1])
        return cls(size, parts, parts)

    @classmethod
    def listed(cls, splits: Iterable[Any], size: int, kept: RowNumbers | None = None) -> "Folds":
        """From (training, held-out) pairs, or held-out rows alone. Their numbers count rows that were not `kept`."""

        def numbers(rows: Any) -> RowNumbers:
            rows = np.asarray(rows)
            rows = np.flatnonzero(rows) if rows.dtype == bool and rows.ndim == 1 else rows
            if rows.ndim != 1 or rows.dtype.kind not in "iu" or rows.min() < 0 or (kept is None and rows.max() >= size):
                raise InputError(f"folds holds {brief(rows)}; give each fold's row numbers, from 0 to {size - 1}")
            return np.unique(rows) if kept is None else np.flatnonzero(np.isin(kept, rows))

        left_out, scored = [], []
        for split in splits:
            is_pair = isinstance(split, tuple | list) and len(split) == 2 and np.ndim(split[0]) == 1
            scored.append(numbers(split[1] if is_pair else split))
            left_out.append(np.setdiff1d(np.arange(size), numbers(split[0])) if is_pair else scored[-1])
            if not np.isin(scored[-1], left_out[-1]).all():
                raise InputError(f"fold {len(scored) - 1} trains on rows that it holds out; make the two parts differ")
        if not scored:
            raise InputError("folds is empty; give a number, a splitter of scikit-learn, or lists of rows")
        return cls(size, left_out, scored)

    def scorable(self, codes: Sequence[np.ndarray]) -> "Folds":
        """`codes` are Z's labels. A level that a fold's fit lacks needs rows enough to give its own offset."""
        if self.n_rows - max(map(len, self.left_out)) < MIN_PAIRED:
            raise InputError(
                f"{self.n_rows} rows are too few to hold some out and fit the rest; use more rows or folds"
            )
        scored, wanted = self.scored, sum(map(len, self.scored))
        for levels in codes:
            counts = np.bincount(levels)
            each = zip(
                scored, (np.bincount(levels[rows], minlength=len(counts)) for rows in self.left_out), strict=True
            )
            scored = [rows[((absent < counts) | (absent >= MIN_NEW_ROWS))[levels[rows]]] for rows, absent in each]
        if (known := sum(map(len, scored))) < max(wanted / 2, MIN_PAIRED):
            raise InputError(
                f"the rows of a fold have labels in Z that no other fold has, and under {MIN_NEW_ROWS} of each, so "
                "their effect cannot be removed; leave the labels that you group by out of Z"
            )
        return self._replace(scored=scored, unscored=wanted - known)

    @property
    def size(self) -> int:
        return len(self.scored)

    @property
    def are_small(self) -> bool:
        """Then only the pooled rows have a correlation."""
        return min(map(len, self.scored)) < MIN_PAIRED

    def masks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Of the rows to fit, and of those to score."""
        for left_out, scored in zip(self.left_out, self.scored, strict=True):
            yield np.bincount(left_out, minlength=self.n_rows) == 0, np.bincount(scored, minlength=self.n_rows) > 0
