"""Columns that name a table's rows, and pairing tables by them. Everything here takes pandas' frames and indexes."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, warn
from jaxcca._inputs.spelling import are_numbers

_ID = re.compile(
    r"(?i:(^|[\W_])id$|^(#|no\.|nr\.?|seqn|id_ref|unnamed: 0"
    r"|#?(sample|subject|patient|participant|gene)[\W_]?(id|name|no\.?|number)?)$)|[a-z]I[Dd]$"
)
_TIME = re.compile(r"(?i)(^|[\W_])(t|time|year|month|week|day|hour|age)s?([\W_]|$)")
_MANY = 10  # with fewer values, two columns may have the same ones by chance


def is_id_name(name: Any) -> bool:
    return bool(_ID.search(str(name)))


def as_text(labels: Any) -> Any:
    """Of an index, so that a sheet's 7.0 matches a text file's 7."""
    if labels.nlevels > 1:
        return labels.set_levels([as_text(level) for level in labels.levels])
    is_whole = labels.dtype.kind == "f" and (labels.dropna() % 1 == 0).all() and not (abs(labels) > 2**62).any()
    return (labels.astype("Int64") if is_whole else labels).astype("string")


def _plain(labels: Any) -> Any:
    """Without what typing may change: case, punctuation and leading zeros."""
    return labels.str.casefold().str.replace(r"[\W_]0$|[\W_]|^0+", "", regex=True)


def _is_whole(column: Any) -> bool:
    return column.dtype.kind in "iuf" and column.notna().any() and not (column.dropna() % 1).any()


def _label_columns(frame: Any) -> Iterator[tuple[int, Any, Any]]:
    """The position, name and text of each column that could name rows. Whole numbers must lead, or be called ids."""
    import pandas as pd  # slow to import

    for j, (name, dtype) in enumerate(frame.dtypes.items() if frame.shape[1] > 1 else ()):
        if dtype.kind in "OM" or ((not j or is_id_name(name)) and _is_whole(frame.iloc[:, j])):
            yield j, name, as_text(pd.Index(frame.iloc[:, j])).rename(name)


def _keys(frame: Any) -> list[tuple[Any, Any, bool]]:
    """Each column of ids, and any index but the default: its name or None, its text, and whether that is numbers."""
    found = []
    for j, name, labels in _label_columns(frame):
        if labels.is_unique and not labels.hasnans and (is_id_name(name) or not (j or are_numbers(labels[:20]))):
            found.append((name, labels))
    if frame.index.nlevels == 1 and (frame.index.dtype.kind == "O" or frame.index.name):
        found.append((None, as_text(frame.index)))
    return sorted(((name, labels, are_numbers(labels[:20])) for name, labels in found), key=lambda key: key[2])


def shared_ids(frames: Mapping[Any, Any]) -> dict[Any, Any]:
    """For each frame that has one, the column of ids that another has too, as a column or as its index.

    Any two tables may count their rows from 1, so numbers must also have the same heading.
    """
    if len(frames) < 2:
        return {}
    keys = {title: _keys(frame) for title, frame in frames.items()}

    def is_same(ours: Any, theirs: Any, is_numeric: bool) -> bool:
        if str(ours.name).casefold() == str(theirs.name).casefold() and ours.name is not None:
            return is_id_name(ours.name) or _overlap(ours, theirs)
        return not is_numeric and _overlap(ours, theirs)

    columns = [key for own in keys.values() for key in own if key[0] is not None]
    for _, ids, is_numeric in sorted(columns, key=lambda key: key[2]):
        matches = {
            title: [name for name, theirs, _ in own if is_same(ids, theirs, is_numeric)] for title, own in keys.items()
        }
        if sum(map(bool, matches.values())) > 1:
            return {title: names[0] for title, names in matches.items() if names and names[0] is not None}
    return {}


def without_shared_ids(frames: Mapping[str, Any]) -> dict[str, Any]:
    """Those that have such a column. It becomes their index, unless it and the index both match already."""
    keyed = {title: frames[title].set_index(name) for title, name in shared_ids(frames).items()}
    each = [
        keyed.get(title, frame).index
        for title, frame in frames.items()
        if title in keyed or frame.index.dtype.kind == "O"
    ]
    if all(as_text(own).equals(as_text(each[0])) for own in each):
        return {title: frame.set_axis(frames[title].index) for title, frame in keyed.items()}
    return keyed


def _overlap(ours: Any, theirs: Any) -> bool:
    half = min(len(ours), len(theirs)) / 2
    return ours.isin(theirs).sum() > half or _plain(ours).isin(_plain(theirs)).sum() > half


def require_same_order(frames: Mapping[str, Any]) -> None:
    """Of frames that are about to be paired row by row: none may have another's labels in another order."""
    if len(frames) < 2:
        return
    labels = {title: {str(name).casefold(): own for _, name, own in _label_columns(x)} for title, x in frames.items()}
    for a, b in itertools.combinations(frames, 2):
        for ours, theirs in ((own, labels[b][name]) for name, own in labels[a].items() if name in labels[b]):
            if ours.nunique() < min(_MANY, len(ours)) or ours.equals(theirs):
                continue
            is_shuffled = ours.sort_values().equals(theirs.sort_values())
            if are_numbers(ours[:20]) and not is_id_name(ours.name):  # ranks are shuffled in every column
                is_shuffled &= not np.array_equal(*(frames[t].iloc[:, 1].sort_values() for t in (a, b)))
            else:
                is_shuffled |= 2 * ours.nunique() > len(ours) and _overlap(ours, theirs)
            if is_shuffled:
                raise InputError(
                    f"{a} and {b} have the column {ours.name!r} in different orders, so their rows may not match; "
                    "join them on their ids with set_index (--id), or if the rows do match, rename it in one"
                )


def require_no_id(frame: Any, name: str) -> None:
    """Among the columns of a view."""
    for j, heading, labels in _label_columns(frame) if len(frame) > 4 else ():
        column = frame.iloc[:, j]
        counts = not j and column.dtype.kind in "iuf" and (np.diff(column) == 1).all()
        if (counts and not _TIME.search(str(heading))) or (is_id_name(heading) and labels.is_unique):
            raise InputError(
                f"column {heading!r} of {name} looks like an id; make it the index with set_index (--id), or leave it "
                "out (--columns-a, --columns-b); if it is a variable, rename it and put it after another"
            )


def aligned(indexes: list[Any], drops: bool = False, hint: str = "") -> tuple[Any, list[np.ndarray]]:
    """The labels that all have, in the order of the first; and where each has them. Others stop, unless it `drops`."""
    if not all(own.is_unique and own.nlevels == indexes[0].nlevels for own in indexes):
        raise InputError(f"the row labels differ and cannot be aligned; {hint}give each table the same unique labels")
    first, *others = indexes if len({own.dtype for own in indexes}) == 1 else map(as_text, indexes)
    common = first[np.all([own.get_indexer(first) >= 0 for own in others], axis=0)]
    if len(lost := first.append(others).difference(common, sort=False)):
        plain, name = _plain(as_text(lost.to_flat_index().map(str))), first.name or "the row label"
        if len(alike := lost[plain == plain[plain.duplicated().argmax()]].tolist()) > 1:
            raise InputError(f"the ids {alike[0]!r} and {alike[1]!r} differ only in spelling; write them alike")
        if not drops or common.empty:
            raise InputError(
                f"{name} {lost.tolist()[0]!r} is not in every table; {hint}correct it, or drop it (--missing drop)"
            )
        warn(f"{len(lost)} row(s) were dropped as {name} is not in every table, first {lost.tolist()[0]!r}")
    places = [own.get_indexer(common) for own in (first, *others)]
    return indexes[0][places[0]], places
