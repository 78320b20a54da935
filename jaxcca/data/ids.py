"""Columns that name a table's rows, and joining tables on them. All here takes pandas' frames and indexes."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, warn
from jaxcca.data.spelling import are_numbers

_ID = re.compile(
    r"(?i:(^|[\W_])id$|^(#|no\.|nr\.?|seqn|id_ref|unnamed: 0"
    r"|#?(sample|subject|patient|participant|gene)[\W_]?(id|name|no\.?|number)?)$)|[a-z]I[Dd]$"
)
_TIME = re.compile(r"(?i)(^|[\W_])(t|time|year|month|week|day|hour|age)s?([\W_]|$)")


def is_id_name(name: Any) -> bool:
    return bool(_ID.search(str(name)))


def has_labels(frame: Any) -> bool:
    """Say whether the index names the rows, and does not merely number them."""
    return frame.index.dtype.kind == "O" or frame.index.name is not None


def as_text(labels: Any) -> Any:
    """Spell an index as text, so that a sheet's 7.0 matches a text file's 7."""
    if labels.nlevels > 1:
        return labels.set_levels([as_text(level) for level in labels.levels])
    is_whole = labels.dtype.kind == "f" and (labels.dropna() % 1 == 0).all() and not (abs(labels) > 2**62).any()
    return (labels.astype("Int64") if is_whole else labels).astype("string")


def _comparable(indexes: list[Any]) -> list[Any]:
    """Return them as numbers if no two labels then merge, since a spreadsheet saves 007 as 7; or else as text."""
    import pandas as pd  # slow to import

    texts = list(map(as_text, indexes))
    with contextlib.suppress(ValueError, TypeError):
        numbers = [pd.to_numeric(labels.astype(object)) for labels in texts]
        if [labels.nunique() for labels in numbers] == [labels.nunique() for labels in texts]:
            return numbers
    return texts


def _plain(labels: Any) -> Any:
    """Remove what typing may change: case, punctuation and leading zeros."""
    return labels.astype(str).str.casefold().str.replace(r"[\W_]0$|[\W_]|^0+", "", regex=True)


def _keys(frame: Any) -> Iterator[tuple[Any, Any]]:
    """Yield the name and the labels of each column that plainly holds ids. An index of labels has the name None."""
    import pandas as pd  # slow to import

    for j, (name, dtype) in enumerate(frame.dtypes.items() if frame.shape[1] > 1 else ()):
        if dtype.kind in "OM" or is_id_name(name):
            labels = pd.Index(frame.iloc[:, j])
            count = labels.nunique()
            # Under a heading that says so, an id may be missing or mistyped.
            if 2 * count > len(labels) if is_id_name(name) else count == len(labels) and not are_numbers(labels[:20]):
                yield name, labels
    if has_labels(frame) and frame.index.nlevels == 1:
        yield None, frame.index


def _are_same_ids(ours: Any, theirs: Any) -> bool:
    if is_id_name(ours.name) and str(ours.name).casefold() == str(theirs.name).casefold():
        return True
    ours, theirs = _comparable([ours, theirs])
    if ours.isin(range(2 * len(ours))).all():  # any two tables may count their rows
        return False
    return max(ours.isin(theirs).sum(), _plain(ours).isin(_plain(theirs)).sum()) > min(len(ours), len(theirs)) / 2


def shared_ids(frames: Mapping[Any, Any]) -> dict[Any, Any]:
    """Name, for each frame that has one, the column of ids that another frame has too, as a column or as its index."""
    keys = [(title, *key) for title, frame in frames.items() if len(frames) > 1 for key in _keys(frame)]
    for _, _, ids in sorted(keys, key=lambda key: are_numbers(key[2][:20])):  # words are better evidence
        matches = {title: name for title, name, labels in keys[::-1] if labels is ids or _are_same_ids(ids, labels)}
        columns = {title: name for title, name in matches.items() if name is not None}
        if len(matches) > 1 and columns:
            return columns
    return {}


def without_shared_ids(frames: Mapping[str, Any]) -> dict[str, Any]:
    """Return the frames that have such a column. It becomes their index, unless the rows are in one order already."""
    keyed = {title: frames[title].set_index(name) for title, name in shared_ids(frames).items()}
    each = [as_text(keyed.get(title, x).index) for title, x in frames.items() if title in keyed or has_labels(x)]
    if keyed and all(map(each[0].equals, each)):
        return {title: frame.set_axis(frames[title].index) for title, frame in keyed.items()}
    return keyed


def require_no_id(frame: Any, name: str) -> None:
    """Refuse an id among the columns of a view: one that is headed so, or a first column that counts the rows."""
    for j, heading in enumerate(frame.columns.tolist() if len(frame) > 4 and frame.shape[1] > 1 else ()):
        if j and not is_id_name(heading):
            continue
        column = frame.iloc[:, j]
        is_whole = column.dtype.kind in "iuf" and not (column.dropna() % 1).any()
        is_counter = is_whole and (np.diff(column) == 1).all() and not _TIME.search(str(heading))
        if is_counter or (is_id_name(heading) and column.is_unique and (is_whole or column.dtype.kind == "O")):
            raise InputError(
                f"column {heading!r} of {name} looks like an id; make it the index with set_index (--id), or leave "
                "it out (--columns-a, --columns-b); if it is a variable, rename it and put it after another"
            )


def aligned(indexes: list[Any], drops: bool = False, hint: str = "") -> tuple[Any, list[np.ndarray]]:
    """Return the labels that all have, in the order of the first, and where each index has them.

    Any other label is an error, unless the caller `drops` it.
    """
    if not all(labels.is_unique and labels.nlevels == indexes[0].nlevels for labels in indexes):
        raise InputError(f"the row labels differ and cannot be aligned; {hint}give each table the same unique labels")
    levels = [_comparable([labels.get_level_values(k) for labels in indexes]) for k in range(indexes[0].nlevels)]
    first, *others = levels[0] if len(levels) == 1 else map(indexes[0].from_arrays, zip(*levels, strict=True))
    common = first[np.all([labels.get_indexer(first) >= 0 for labels in others], axis=0)]
    if len(lost := first.append(others).difference(common, sort=False)):
        plain, name = _plain(lost.to_flat_index().map(str)), indexes[0].name or "the row label"
        if len(alike := lost[plain == plain[plain.duplicated().argmax()]].tolist()) > 1:
            raise InputError(f"the ids {alike[0]!r} and {alike[1]!r} differ only in spelling; write them alike")
        if not drops or common.empty:
            raise InputError(
                f"{name} {lost.tolist()[0]!r} is not in every table; {hint}correct it, or drop it (--missing drop)"
            )
        warn(f"{len(lost)} row(s) were dropped as {name} is not in every table, first {lost.tolist()[0]!r}")
    places = [labels.get_indexer(common) for labels in (first, *others)]
    return indexes[0][places[0]], places
