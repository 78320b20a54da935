"""Columns that name a table's rows, and joining tables on them. All here takes pandas' frames and indexes."""

import contextlib
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import RowNumbers
from jaxcca.data.tables.forms import Frame, Index
from jaxcca.data.tables.spelling import are_numbers

_ID = re.compile(
    r"(?i:(^|[\W_])id$|^(#|no\.|nr\.?|seqn|id_ref|unnamed: 0"
    r"|#?(sample|subject|patient|participant|gene)[\W_]?(id|name|no\.?|number)?)$)|[a-z]I[Dd]$"
)
_TIME = re.compile(r"(?i)(^|[\W_])(t|time|year|month|week|day|hour|age)s?([\W_]|$)")

_LARGEST_WHOLE = 2**62  # a larger float may not fit in Int64
_JUDGED_IDS = 20  # the first few tell whether ids are numbers or words
_LEAST_ROWS = 5  # in fewer, a variable may count the rows by chance


class _Key(NamedTuple):
    """The `ids` of one `table`, and the `heading` of their column, which is None if they are its index."""

    table: Hashable
    heading: Hashable
    ids: Index


def is_id_name(name: Any) -> bool:
    """Say whether a heading says that its column holds ids, as "subject_id" and "sampleID" do."""
    return bool(_ID.search(str(name)))


def has_labels(frame: Frame) -> bool:
    """Say whether the index names the rows, and does not merely number them."""
    return frame.index.dtype.kind == "O" or frame.index.name is not None


def as_text(labels: Index) -> Index:
    """Spell an index as text, so that a sheet's 7.0 matches a text file's 7."""
    if labels.nlevels > 1:
        return labels.set_levels([as_text(level) for level in labels.levels])
    if labels.dtype.kind == "f" and (labels.dropna() % 1 == 0).all() and not (abs(labels) > _LARGEST_WHOLE).any():
        labels = labels.astype("Int64")
    return labels.astype("string")


def _comparable(indexes: list[Index]) -> list[Index]:
    """Return indexes as numbers if no two labels then merge, since a spreadsheet saves 007 as 7; or else as text."""
    import pandas as pd  # slow to import

    texts = list(map(as_text, indexes))
    with contextlib.suppress(ValueError, TypeError):
        numbers = [pd.to_numeric(labels.astype(object)) for labels in texts]
        if [labels.nunique() for labels in numbers] == [labels.nunique() for labels in texts]:
            return numbers
    return texts


def _plain(labels: Index) -> Index:
    """Remove what typing may change: case, punctuation and leading zeros."""
    return labels.astype(str).str.casefold().str.replace(r"[\W_]0$|[\W_]|^0+", "", regex=True)


def _keys(table: Hashable, frame: Frame) -> Iterator[_Key]:
    """Yield each column that plainly holds ids, and then the index if it has labels. A frame's only column is data."""
    import pandas as pd  # slow to import

    for position, (heading, dtype) in enumerate(frame.dtypes.items()):
        if frame.shape[1] == 1 or not (dtype.kind in "OM" or is_id_name(heading)):
            continue
        ids = pd.Index(frame.iloc[:, position])
        if is_id_name(heading):  # under a heading that says so, an id may be missing or mistyped
            are_ids = ids.nunique() > len(ids) / 2
        else:
            are_ids = ids.nunique() == len(ids) and not are_numbers(ids[:_JUDGED_IDS])
        if are_ids:
            yield _Key(table, heading, ids)
    if has_labels(frame) and frame.index.nlevels == 1:
        yield _Key(table, None, frame.index)


def _are_same_ids(first: Index, second: Index) -> bool:
    """Say whether two sets of ids have the same telling heading, or share most of their values."""
    if is_id_name(first.name) and str(first.name).casefold() == str(second.name).casefold():
        return True
    first, second = _comparable([first, second])
    if first.isin(range(2 * len(first))).all():  # any two tables may count their rows
        return False
    n_shared = max(first.isin(second).sum(), _plain(first).isin(_plain(second)).sum())
    return n_shared > min(len(first), len(second)) / 2


def shared_ids(frames: Mapping[Any, Frame]) -> dict[Any, Any]:
    """Name, for each frame that has one, the column of ids that another frame has too, as a column or as its index."""
    if len(frames) < 2:
        return {}
    keys = [key for table, frame in frames.items() for key in _keys(table, frame)]
    words_first = sorted(keys, key=lambda key: are_numbers(key.ids[:_JUDGED_IDS]))  # words are better evidence
    for candidate in words_first:
        # In reverse, so that each table's first match is the one that stays.
        matches = [key for key in reversed(keys) if key.ids is candidate.ids or _are_same_ids(candidate.ids, key.ids)]
        headings = {key.table: key.heading for key in matches}
        columns = {table: heading for table, heading in headings.items() if heading is not None}
        if len(headings) > 1 and columns:
            return columns
    return {}


def without_shared_ids(frames: Mapping[str, Frame]) -> dict[str, Frame]:
    """Return the frames that have a column of `shared_ids`, without it.

    It becomes their index, unless the rows of all are in one order already.
    """
    keyed = {table: frames[table].set_index(heading) for table, heading in shared_ids(frames).items()}
    if not keyed:
        return {}
    labelled = {table: frame for table, frame in frames.items() if has_labels(frame)} | keyed
    first, *others = (as_text(frame.index) for frame in labelled.values())
    if all(map(first.equals, others)):
        return {table: frame.set_axis(frames[table].index) for table, frame in keyed.items()}
    return keyed


def require_no_id(frame: Frame, name: str) -> None:
    """Refuse an id among the columns of a view: one that is headed so, or a first column that counts the rows."""
    if len(frame) < _LEAST_ROWS or frame.shape[1] < 2:
        return
    for position, heading in enumerate(frame.columns.tolist()):
        if position > 0 and not is_id_name(heading):
            continue
        column = frame.iloc[:, position]
        is_whole = column.dtype.kind in "iuf" and not (column.dropna() % 1).any()
        counts_rows = is_whole and (np.diff(column) == 1).all() and not _TIME.search(str(heading))
        names_rows = is_id_name(heading) and column.is_unique and (is_whole or column.dtype.kind == "O")
        if counts_rows or names_rows:
            raise InputError(
                f"column {heading!r} of {name} looks like an id; make it the index with set_index (--id), or leave "
                "it out (--columns-a, --columns-b); if it is a variable, rename it and put it after another"
            )


def aligned(indexes: list[Index], drops: bool = False, hint: str = "") -> tuple[Index, list[RowNumbers]]:
    """Return the labels that all the indexes have, in the order of the first, and where each index has them.

    Any other label is an error, unless the caller `drops` it. The `hint` is a way out that errors offer first.
    """
    depth = indexes[0].nlevels
    if not all(labels.is_unique and labels.nlevels == depth for labels in indexes):
        raise InputError(f"the row labels differ and cannot be aligned; {hint}give each table the same unique labels")
    by_level = [_comparable([labels.get_level_values(level) for labels in indexes]) for level in range(depth)]
    if depth == 1:
        first, *others = by_level[0]
    else:
        first, *others = map(indexes[0].from_arrays, zip(*by_level, strict=True))
    is_in_all = np.all([labels.get_indexer(first) >= 0 for labels in others], axis=0)
    common = first[is_in_all]
    lost = first.append(others).difference(common, sort=False)
    if len(lost):
        _require_no_misspelling(lost)
        name = indexes[0].name or "the row label"
        example = lost.tolist()[0]
        if not drops or common.empty:
            raise InputError(f"{name} {example!r} is not in every table; {hint}correct it, or drop it (--missing drop)")
        warn(f"{len(lost)} row(s) were dropped as {name} is not in every table, first {example!r}")
    places = [labels.get_indexer(common) for labels in (first, *others)]
    return indexes[0][places[0]], places


def _require_no_misspelling(lost: Index) -> None:
    """Stop if two of the ids that some table lacks are one id, typed in two ways."""
    plain = _plain(lost.to_flat_index().map(str))
    is_repeat = plain.duplicated()
    if is_repeat.any():
        alike = lost[plain == plain[is_repeat.argmax()]].tolist()
        raise InputError(f"the ids {alike[0]!r} and {alike[1]!r} differ only in spelling; write them alike")
