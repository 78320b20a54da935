"""Signs that data frames which are about to be paired row by row have their rows in different orders.

The sign is a column that holds the same values in two frames, but in another order. Columns are compared by their
digests: the sum of the hashes of their cells, which no reordering changes.
"""

import collections
import contextlib
import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca.data.files.codes import column_blocks
from jaxcca.data.tables.forms import Frame
from jaxcca.data.tables.ids import has_labels

_MANY = 8  # with fewer distinct values, two columns may hold the same ones by chance
_MOST_HEADINGS = 20  # that are tried in pairs as the two parts of a key


class _Table(NamedTuple):
    """A frame whose headings are unique and in lower case, and the digest of each column by its heading."""

    frame: Frame
    digests: dict[Hashable, int]


def require_same_order(frames: Mapping[str, Frame]) -> None:
    """Stop if one frame has another's ids in another order. Ids that the user has stated for all need no check."""
    are_labelled = all(has_labels(x) and x.index.is_unique for x in frames.values())
    are_stated = are_labelled and all(None not in x.index.names for x in frames.values())
    if len(frames) < 2 or are_stated:
        return
    # If the labels are what pairs the rows, they are no evidence of anything.
    tables = {name: _as_table(x, with_index=has_labels(x) and not are_labelled) for name, x in frames.items()}
    for first, second in itertools.combinations(tables, 2):
        for headings in _reordered_columns(tables[first], tables[second]):
            listing = " and ".join(map(repr, dict.fromkeys(headings)))
            raise InputError(
                f"{first} and {second} have {listing} in different orders, so their rows may not match; join them on "
                'their ids with set_index (--id), or if the rows do match, say so with rename_axis("row") on each '
                "(--id none)"
            )


def _as_table(frame: Frame, with_index: bool) -> _Table:
    """Return the frame with plain, distinct, lower-case headings, and the digests by which columns are compared."""
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1)
    if with_index:
        frame = frame.reset_index(allow_duplicates=True)
    frame = frame.rename(columns=lambda name: name.casefold() if isinstance(name, str) else name)
    frame = frame.loc[:, ~frame.columns.duplicated()]
    return _Table(frame, _digests(frame))


def _hashes(cells: Any) -> np.ndarray:
    """Hash each cell. Equal numbers get equal hashes, however they are stored."""
    import pandas as pd  # slow to import

    with contextlib.suppress(ValueError, TypeError):
        return pd.util.hash_array(np.ravel(cells).astype(float)).reshape(cells.shape)
    return pd.util.hash_array(np.asarray(cells.astype(str), object))


def _digests(frame: Frame) -> dict[Hashable, int]:
    """Return each column's digest. Columns of numbers are hashed in blocks, which is far quicker in a wide frame."""
    numbers = frame.select_dtypes("number")
    sums = []
    for _, block in column_blocks(numbers):
        sums += _hashes(block.T).sum(1).tolist()
    digests = dict(zip(numbers.columns.tolist(), sums, strict=True))
    for heading in frame.columns.tolist():
        if heading not in digests:
            digests[heading] = int(_hashes(frame[heading]).sum())
    return digests


def _digests_of_ranks(table: _Table) -> set[int]:
    """Return the digests of values that fill several columns in different orders, as ranks and quantiles do.

    A frame's only column could be such values too.
    """
    frame, digests = table
    of_first_half = _digests(frame.iloc[: len(frame) // 2])
    orders = {(digests[heading], of_first_half[heading]) for heading in digests}
    n_orders = collections.Counter(digest for digest, _ in orders)
    return {digest for digest, count in n_orders.items() if count > 1 or frame.shape[1] == 1}


def _reordered_columns(x: _Table, y: _Table) -> Iterator[Sequence[Hashable]]:
    """Yield the headings of columns that hold the same values in both tables, in another order."""
    if set(x.digests.values()).isdisjoint(y.digests.values()):
        return
    ranks = _digests_of_ranks(x) & _digests_of_ranks(y)
    yield from _reordered_ids(x, y, ranks)
    yield from _reordered_keys(x, y, ranks)


def _reordered_ids(x: _Table, y: _Table, ranks: set[int]) -> Iterator[Sequence[Hashable]]:
    """Yield the two headings of each reordered column of distinct values. Those name the rows under any headings."""
    if len(x.frame) < _MANY:
        return
    x_headings = {digest: heading for heading, digest in x.digests.items()}
    y_headings = {digest: heading for heading, digest in y.digests.items()}
    for digest, heading in x_headings.items():
        if digest not in y_headings or digest in ranks or not x.frame[heading].is_unique:
            continue
        twin = y_headings[digest]
        if (_hashes(x.frame[heading]) != _hashes(y.frame[twin])).any():
            yield heading, twin


def _reordered_keys(x: _Table, y: _Table, ranks: set[int]) -> Iterator[Sequence[Hashable]]:
    """Yield each reordered key: a heading that both tables have, or two of them such as subject and visit."""
    shared = [heading for heading in x.digests if isinstance(heading, str) and heading in y.digests]
    alike = [heading for heading in shared if x.digests[heading] == y.digests[heading]]
    repeating = [heading for heading in alike[:_MOST_HEADINGS] if not x.frame[heading].is_unique]
    keys: list[Sequence[str]] = [[heading] for heading in alike if x.digests[heading] not in ranks]
    keys += itertools.combinations(repeating, 2)
    for key in keys:
        in_x = _key_hashes(x.frame, key)
        in_y = _key_hashes(y.frame, key)
        # Among many shared headings, as of a test and a retest, some items have the same counts by chance.
        is_telling = len(np.unique(in_x)) >= _MANY or alike == shared
        if is_telling and in_x.sum() == in_y.sum() and (in_x != in_y).any():
            yield key


def _key_hashes(frame: Frame, key: Sequence[str]) -> np.ndarray:
    """Hash each row's values in one or two columns. Halving the first keeps (a, b) apart from (b, a)."""
    return _hashes(_hashes(frame[key[0]]) / 2 + _hashes(frame[key[-1]]))
