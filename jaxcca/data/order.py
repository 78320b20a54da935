"""Signs that data frames which are about to be paired row by row have their rows in different orders."""

import collections
import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca.data.files.codes import column_blocks
from jaxcca.data.ids import has_labels

_MANY = 8  # with fewer distinct values, two columns may hold the same ones by chance
_MOST_HEADINGS = 20  # that are tried as parts of a key


def require_same_order(frames: Mapping[str, Any]) -> None:
    """Stop if one frame has another's ids in another order. Ids that the user has stated for all need no check."""
    are_labelled = all(has_labels(x) and x.index.is_unique for x in frames.values())
    if len(frames) < 2 or (are_labelled and all(None not in x.index.names for x in frames.values())):
        return
    # Labels that pair the rows are no evidence of anything.
    tables = {title: _by_heading(x, has_labels(x) and not are_labelled) for title, x in frames.items()}
    digests = {title: _digests(x) for title, x in tables.items()}
    for a, b in itertools.combinations(tables, 2):
        for names in _reordered(tables[a], tables[b], digests[a], digests[b]):
            raise InputError(
                f"{a} and {b} have {' and '.join(map(repr, dict.fromkeys(names)))} in different orders, so their rows "
                "may not match; join them on their ids with set_index (--id), or if the rows do match, say so with "
                'rename_axis("row") on each (--id none)'
            )


def _by_heading(frame: Any, with_labels: bool) -> Any:
    frame = frame.set_axis(frame.columns.to_flat_index(), axis=1)
    frame = frame.reset_index(allow_duplicates=True) if with_labels else frame
    frame = frame.rename(columns=lambda name: name.casefold() if isinstance(name, str) else name)
    return frame.loc[:, ~frame.columns.duplicated()]


def _hashes(cells: Any) -> np.ndarray:
    """Hash each cell. Equal numbers get equal hashes, however they are stored."""
    import pandas as pd  # slow to import

    with contextlib.suppress(ValueError, TypeError):
        return pd.util.hash_array(np.ravel(cells).astype(float)).reshape(cells.shape)
    return pd.util.hash_array(np.asarray(cells.astype(str), object))


def _digests(frame: Any) -> dict[Any, int]:
    """Give each column a number, which columns with the same values in any order share."""
    numbers = frame.select_dtypes("number")
    sums = (_hashes(block.T).sum(1).tolist() for _, block in column_blocks(numbers))
    digests = dict(zip(numbers.columns.tolist(), itertools.chain(*sums), strict=True))
    return digests | {name: int(_hashes(frame[name]).sum()) for name in frame.columns.tolist() if name not in digests}


def _ranks(frame: Any, digests: dict[Any, int]) -> set[int]:
    """Return the digests of values that fill several columns in different orders, as ranks and quantiles do."""
    starts = _digests(frame.iloc[: len(frame) // 2])
    orders = collections.Counter(digest for digest, _ in {(digests[name], starts[name]) for name in digests})
    return {digest for digest, count in orders.items() if count > 1 or frame.shape[1] == 1}


def _reordered(x: Any, y: Any, ours: dict[Any, int], theirs: dict[Any, int]) -> Iterator[Sequence[Any]]:
    """Yield the headings of columns that hold the same values in both frames, in another order."""
    twins = {digest: name for name, digest in theirs.items()}
    if twins.keys().isdisjoint(ours.values()):
        return
    ranks = _ranks(x, ours) & _ranks(y, theirs)
    # Distinct values name the rows under any headings.
    for digest, name in {digest: name for name, digest in ours.items()}.items():
        are_ids = digest in twins and digest not in ranks and len(x) >= _MANY and x[name].is_unique
        if are_ids and (_hashes(x[name]) != _hashes(y[twins[digest]])).any():
            yield name, twins[digest]
    # Repeated values do so under one heading: alone, or in a pair such as subject and visit.
    shared = [name for name in ours if isinstance(name, str) and name in theirs]
    alike = [name for name in shared if ours[name] == theirs[name]]
    keys: list[Sequence[str]] = [[name] for name in alike if ours[name] not in ranks]
    keys += itertools.combinations([name for name in alike[:_MOST_HEADINGS] if not x[name].is_unique], 2)
    for key in keys:
        first, second = (_hashes(_hashes(frame[key[0]]) / 2 + _hashes(frame[key[-1]])) for frame in (x, y))
        # Among many shared headings, as of a test and a retest, some items have the same counts by chance.
        is_telling = len(np.unique(first)) >= _MANY or alike == shared
        if is_telling and first.sum() == second.sum() and (first != second).any():
            yield key
