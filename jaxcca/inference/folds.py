"""Which rows each fold holds out, and the correlations of their scores."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.arrays import namespace
from jaxcca._core.batch import MIN_NEW_ROWS, MIN_PAIRED, Rows
from jaxcca._core.errors import InputError, brief, require_choice, require_count
from jaxcca._core.types import Pair, RowNumbers
from jaxcca.data.inputs import renumbered
from jaxcca.inference.dependence import Dependence
from jaxcca.stats.sums import inverse_sqrt, nonzero

MARKED = 64  # rows whose scores tell a component's sign
_GAPS, _LONGEST_GAP = 40, 200  # the gap round a held-out run is this part of the series, up to this many rows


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
    def of(
        cls,
        dependence: Dependence,
        count: Any = 5,
        seed: int = 0,
        labels: Sequence[np.ndarray] = (),
        classes: Sequence[np.ndarray] = (),
    ) -> "Folds":
        """Keep groups whole, and spread the blocks, Z's `labels` and a view's `classes` over the folds.

        A map is cut into regions, and a series into runs with a gap round each.
        """
        if isinstance(count, str):
            require_choice("folds", count, ["loo"])
        else:
            require_count("folds", count, 2)
        if any(_has_own_offsets(dependence.groups, levels) for levels in labels):
            dependence = dependence._replace(groups=None, places=None, is_series=False)
        members = dependence.members
        size = members.max() + 1
        if size == 1:
            raise InputError("groups has one group only, so nothing can be held out; give each thing its own label")
        count = size if isinstance(count, str) else min(count, size)
        if dependence.is_ordered:
            folds = dependence.stretches(count)
        else:
            firsts = np.unique(members, return_index=True)[1]
            # Neither the order of Z's columns nor the spelling of a label may change the folds.
            strata = sorted(
                (renumbered(levels[firsts]) for levels in labels), key=lambda own: (own.max(), own.tolist())
            )
            strata += [dependence.strata, *(renumbered(levels[firsts]) for levels in classes)]
            order = np.lexsort((np.random.default_rng(seed).permutation(size), *strata))
            folds = (np.argsort(order) % count)[members]
        scored = np.split(np.argsort(folds, kind="stable"), np.cumsum(np.bincount(folds))[:-1])
        if not dependence.is_series:
            return cls(dependence.size, scored, scored)
        gap = min(size // _GAPS, _LONGEST_GAP)
        spans = ((members[run].min() - gap, members[run].max() + gap) for run in scored)
        return cls(
            dependence.size, [np.flatnonzero((low <= members) & (members <= high)) for low, high in spans], scored
        )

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


def _has_own_offsets(groups: np.ndarray | None, levels: np.ndarray) -> bool:
    """Whether Z gives each group an offset, which a group that was held out whole would have too few rows to find."""
    if groups is None or len(np.unique(levels * len(groups) + groups)) > len(np.unique(levels)):
        return False
    return bool(np.median(np.bincount(levels)[levels]) < MIN_NEW_ROWS)
