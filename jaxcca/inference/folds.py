"""Which rows each fold of a cross-validation holds out. `cross_fitting.py` then fits and scores the folds."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool
from numpy.typing import ArrayLike

from jaxcca._core.batch import MIN_NEW_ROWS, MIN_PAIRED
from jaxcca._core.errors import InputError, brief, require_choice, require_count
from jaxcca._core.types import RowNumbers
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.inference.dependence import Codes, Dependence

# The rows next to a held-out run of a series resemble it, so the fold's fit leaves them out too.
_GAPS_IN_A_SERIES = 40  # the gap on each side is this part of the series
_LONGEST_GAP = 200  # in rows or groups. Hardly any series remembers further back


class Folds(NamedTuple):
    """The folds of one cross-validation.

    Attributes:
        n_rows: The number of rows in all.
        left_out: For each fold, the rows that its fit does not see.
        scored: For each fold, those of them that it scores. The others are a gap, or have a rare label in Z.
        unscored: How many rows are not scored because their label in Z is rare, and their fold's fit has not seen it.
    """

    n_rows: int
    left_out: list[RowNumbers]
    scored: list[RowNumbers]
    unscored: int = 0

    @property
    def size(self) -> int:
        """The number of folds."""
        return len(self.scored)

    @property
    def are_small(self) -> bool:
        """Whether some fold has too few rows for a correlation, so that the folds must be pooled."""
        return min(map(len, self.scored)) < MIN_PAIRED

    @property
    def least_seen(self) -> int:
        """The fewest rows that any fold is fitted to."""
        return self.n_rows - max(map(len, self.left_out))

    def only(self, fold: int) -> "Folds":
        """Return one of these folds, without the others."""
        return Folds(self.n_rows, [self.left_out[fold]], [self.scored[fold]])

    def mask(self, rows: RowNumbers) -> Bool[np.ndarray, " rows"]:
        """Return a mark on each of these rows, among all."""
        return np.bincount(rows, minlength=self.n_rows) > 0

    def splits(self) -> Iterator[tuple[RowNumbers, RowNumbers]]:
        """Yield each fold's rows to fit, and its rows to score."""
        for left_out, scored in zip(self.left_out, self.scored, strict=True):
            yield np.flatnonzero(~self.mask(left_out)), scored


def make_folds(inputs: Inputs, dependence: Dependence, seed: int = 0, folds: Any = 5) -> Folds:
    """Return the folds that `folds` asks for: a number, "loo", a splitter of scikit-learn, or lists of rows."""
    labels = inputs.label_codes()
    if hasattr(folds, "get_n_splits"):
        split = _from_splitter(folds, inputs)
    elif isinstance(folds, Iterable) and not isinstance(folds, str):
        split = _from_lists(folds, inputs.rows.size, inputs.kept)
    else:
        split = _from_count(folds, dependence, seed, labels, inputs.view_labels())
    if split.least_seen < MIN_PAIRED:
        raise InputError(f"{split.n_rows} rows are too few to hold some out and fit the rest; use more rows or folds")
    return _without_rare_labels(split, labels)


def _from_count(
    count: int | str, dependence: Dependence, seed: int, labels: Sequence[Codes], classes: Sequence[Codes]
) -> Folds:
    """Return folds that keep groups whole. A map is cut into regions, and a series into runs with a gap round each.

    `labels` are the columns of labels in Z, and `classes` are the views of labels.
    """
    if isinstance(count, str):
        require_choice("folds", count, ["loo"])
    else:
        require_count("folds", count, 2)
    if any(_gives_groups_offsets(levels, dependence.groups) for levels in labels):
        dependence = dependence._replace(groups=None, places=None, is_series=False)
    members = dependence.members
    n_groups = members.max() + 1
    if n_groups == 1:
        raise InputError("groups has one group only, so nothing can be held out; give each thing its own label")
    count = n_groups if isinstance(count, str) else min(count, n_groups)

    if dependence.is_ordered:
        fold_of_row = dependence.stretches(count)
    else:
        fold_of_row = _deal_groups(count, dependence, seed, labels, classes)
    ends = np.cumsum(np.bincount(fold_of_row))
    scored = np.split(np.argsort(fold_of_row, kind="stable"), ends[:-1])
    if not dependence.is_series:
        return Folds(dependence.size, scored, scored)

    gap = min(n_groups // _GAPS_IN_A_SERIES, _LONGEST_GAP)
    left_out = []
    for run in scored:
        first = members[run].min() - gap
        last = members[run].max() + gap
        left_out.append(np.flatnonzero((first <= members) & (members <= last)))
    return Folds(dependence.size, left_out, scored)


def _gives_groups_offsets(levels: Codes, groups: Codes | None) -> bool:
    """Say whether these labels of Z give each group an offset, which it has too few rows to find if held out whole."""
    if groups is None:
        return False
    n_combinations = len(np.unique(levels * len(groups) + groups))
    if n_combinations > len(np.unique(levels)):  # some level is in several groups
        return False
    return bool(np.median(np.bincount(levels)[levels]) < MIN_NEW_ROWS)


def _deal_groups(
    count: int, dependence: Dependence, seed: int, labels: Sequence[Codes], classes: Sequence[Codes]
) -> Codes:
    """Return each row's fold. Groups are dealt out like cards, sorted so as to spread the blocks and all labels."""
    _, first_rows = np.unique(dependence.members, return_index=True)
    # Neither the order of Z's columns nor the spelling of a label may change the folds.
    keys = [renumbered(levels[first_rows]) for levels in labels]
    keys.sort(key=lambda levels: (levels.max(), levels.tolist()))
    keys.append(dependence.strata)
    keys += [renumbered(levels[first_rows]) for levels in classes]
    shuffle = np.random.default_rng(seed).permutation(len(first_rows))
    order = np.lexsort((shuffle, *keys))
    return (np.argsort(order) % count)[dependence.members]


def _from_splitter(splitter: Any, inputs: Inputs) -> Folds:
    """Return the folds of a splitter of scikit-learn. One that stratifies gets a view of labels, blocks, or Z's."""
    size = inputs.rows.size
    candidates = [*inputs.view_labels(), inputs.blocks, *inputs.label_codes()]
    labels = next((levels for levels in candidates if levels is not None), None)
    try:
        return _from_lists(splitter.split(np.zeros((size, 1)), labels, inputs.units), size)
    except (TypeError, ValueError) as error:
        way_out = "pass groups= if it needs them, or list(splitter.split(...))"
        raise InputError(f"{type(splitter).__name__} cannot split these rows ({error}); {way_out}") from error


def _from_lists(splits: Iterable[Any], size: int, kept: RowNumbers | None = None) -> Folds:
    """Return the user's folds, each a pair of training and held-out rows, or the held-out rows alone."""
    left_out = []
    scored = []
    for fold, split in enumerate(splits):
        is_pair = isinstance(split, tuple | list) and len(split) == 2 and np.ndim(split[0]) == 1
        held = _read_row_numbers(split[1] if is_pair else split, size, kept)
        unseen = np.setdiff1d(np.arange(size), _read_row_numbers(split[0], size, kept)) if is_pair else held
        if not np.isin(held, unseen).all():
            raise InputError(f"fold {fold} trains on rows that it holds out; make the two parts differ")
        left_out.append(unseen)
        scored.append(held)
    if not scored:
        raise InputError("folds is empty; give a number, a splitter of scikit-learn, or lists of rows")
    return Folds(size, left_out, scored)


def _read_row_numbers(values: ArrayLike, size: int, kept: RowNumbers | None) -> RowNumbers:
    """Return the user's row numbers, or mask, as sorted numbers among the rows that were `kept`."""
    rows = np.asarray(values)
    if rows.dtype == bool and rows.ndim == 1:
        rows = np.flatnonzero(rows)
    are_numbers = rows.ndim == 1 and rows.dtype.kind in "iu"
    if not are_numbers or rows.min() < 0 or (kept is None and rows.max() >= size):
        raise InputError(f"folds holds {brief(rows)}; give each fold's row numbers, from 0 to {size - 1}")
    return np.unique(rows) if kept is None else np.flatnonzero(np.isin(kept, rows))


def _without_rare_labels(folds: Folds, labels: Sequence[Codes]) -> Folds:
    """Stop scoring the rows of a level of Z that their fold's fit lacks, unless they are enough to give its offset."""
    scored = list(folds.scored)
    for levels in labels:
        counts = np.bincount(levels)
        for fold, left_out in enumerate(folds.left_out):
            absent = np.bincount(levels[left_out], minlength=len(counts))
            has_offset = (absent < counts) | (absent >= MIN_NEW_ROWS)
            rows = scored[fold]
            scored[fold] = rows[has_offset[levels[rows]]]
    before = sum(map(len, folds.scored))
    after = sum(map(len, scored))
    if after < max(before / 2, MIN_PAIRED):
        raise InputError(
            f"the rows of a fold have labels in Z that no other fold has, and under {MIN_NEW_ROWS} of each, so "
            "their effect cannot be removed; leave the labels that you group by out of Z"
        )
    return folds._replace(scored=scored, unscored=before - after)
