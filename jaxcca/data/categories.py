"""Labels, such as a site or a diet, as one indicator column for each level."""

import re
from decimal import Decimal
from typing import Any

import numpy as np

from jaxcca._core.arrays import on_device
from jaxcca._core.errors import InputError, warn
from jaxcca._core.memory import require_memory
from jaxcca.data import spelling
from jaxcca.data.words import count_words, normalize

Levels = list[list[str] | None]

MOST_LEVELS = 10_000
_MOST_CLASSES = 50  # a view with more different strings than this is seldom a label
_NUMERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d{1,3})?")  # with no sign in its exponent, 2E1 is a name
_TRUTH_VALUES = {"true": "1", "false": "0"}


def learn(z: Any, name: str, partial: bool = False, names: bool = False) -> Levels | None:
    """Each column's levels, or None if it holds numbers. None for all if there are no labels, or Z is sentences.

    If z is only `partial`, a categorical column has all the levels that it declares. With `names`, strings of
    a word or two are never sentences.
    """
    if hasattr(z, "tocsr") or getattr(getattr(z, "dtype", None), "kind", "O") not in "OUT":
        return None
    frame = _frame(z)
    levels: Levels = []
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        is_category = column.dtype.name == "category"
        if not is_category and (column.dtype.kind not in "OUT" or not any(isinstance(cell, str) for cell in column)):
            levels.append(None)
            continue
        present = column.cat.categories if is_category and partial else column.dropna().unique()
        levels.append(found := sorted(set(map(str, present))))
        if len({label.casefold().strip(". ") for label in found}) < len(found) <= len(frame) / 2:
            warn(f"{name} has labels that differ only in case or punctuation, and count as different: {found[:10]}")
        lone, repeated = frame.shape[1] == 1 and not hasattr(z, "columns"), 2 * len(found) <= len(frame)
        are_names = names and np.median([count_words(label) for label in found]) <= 2 and not all(map(is_number, found))
        if not is_category:
            _require_no_word(column, name)
        if lone and not is_category and not are_names and _are_sentences(found, repeated):
            return None
        if not is_category and not repeated:
            raise InputError(
                f"{name}, column {frame.columns[position]!r}, has {len(found)} different labels in {len(frame)} rows; "
                "leave it out if it is an id (--id, --columns-z), convert it to numbers, "
                'or confirm it with .astype("category") (--categorical)'
            )
    return levels if any(levels) else None


def of_view(x: Any, name: str, lists: bool) -> Levels | None:
    """A frame's columns of categories or of repeated words are labels. With `lists`, so are a few short strings."""
    is_frame, is_category = hasattr(x, "columns"), getattr(getattr(x, "dtype", None), "name", "") == "category"
    if is_frame:
        if not hasattr(x, "iloc") or all(dtype.kind not in "OUT" for dtype in x.dtypes):
            return None
    elif not is_category and not (lists and getattr(x, "ndim", 1) == 1 and _starts_with_text(x)):
        return None

    def levels(column: Any) -> list[str] | None:
        if column.dtype.kind not in "OUT":
            return None
        found, declared = sorted(set(map(str, column.dropna().unique()))), column.dtype.name == "category"
        if all(map(is_number, found)):
            return found if declared and not column.cat.ordered else None
        if not declared:
            _require_no_word(column, name)
        repeated = 2 < 2 * len(found) <= len(column)
        if is_frame:
            return found if declared or repeated else None
        short = len(found) <= _MOST_CLASSES and all(count_words(own) <= 2 for own in found)
        return found if lists and (declared or short) and repeated else None

    each = [levels(column) for _, column in _frame(x).items()]
    return each if any(each) else None


def _require_no_word(column: Any, name: str) -> None:
    """Among numbers, each of which would otherwise become a label."""
    distinct = column.dropna().unique()
    if any(spelling.is_number(str(own)) for own in distinct[:1000]) and spelling.are_numbers(distinct):
        for word in [own for own in distinct if not is_number(own) and not spelling.is_number(str(own))][:1]:
            raise InputError(
                f"{name} holds {word!r} among numbers, in row {(column == word).argmax()}, column {column.name!r}; "
                'replace it with a number or NaN (--na), or confirm labels with .astype("category") (--categorical)'
            )


def _starts_with_text(x: Any) -> bool:
    return not hasattr(x, "tocsr") and not on_device(x) and isinstance(next(iter(x)), str)


def _are_sentences(found: list[str], repeated: bool) -> bool:
    """Labels repeat, and are short. Those that do not repeat may be words; but with digits they are ids."""
    if repeated:
        return len(found) > 1000 and bool(np.median([max(len(own) / 40, count_words(own) / 5) for own in found]) > 1)
    ids = sum(count_words(own) <= 2 and " " not in own and any(map(str.isdigit, own)) for own in found)
    return 2 * ids <= len(found) or all(map(is_number, found))  # numbers as text get a message of their own


def is_number(item: Any) -> bool:
    try:
        float(item)
    except (TypeError, ValueError):
        return False
    return True


def encode(z: Any, levels: Levels, name: str, allows_new: bool = False) -> np.ndarray:
    """A new label, if it is allowed, has no indicator."""
    frame, columns = _frame(z), []
    if frame.shape[1] != len(levels):
        raise InputError(f"{name} has {frame.shape[1]} columns, but had {len(levels)} in fit; pass the same columns")
    count = sum(len(own or "1") for own in levels)
    if (most := max(len(own or "") for own in levels)) > MOST_LEVELS:
        raise InputError(f"{name} has {most:,} different labels, and the limit is {MOST_LEVELS:,}; merge the rarest")
    require_memory(20 * len(frame) * count, f"the {count:,} indicators of {name}", "merge its rarest labels")
    for position, known in enumerate(levels):
        column = frame.iloc[:, position]
        if known is None:
            columns.append(column.to_numpy(float if column.dtype.kind in "biuf" else object, na_value=np.nan)[:, None])
            continue
        numbers = {label: number for number, label in enumerate(known)}
        codes = np.array([numbers.get(label, -1) for label in as_levels(column, known, name)])
        columns.append(codes[:, None] == np.arange(len(known)))
        if not (seen := (columns[-1].any(1) | allows_new) & column.notna().to_numpy()).all():
            raise InputError(
                f"{name} holds {column.iloc[seen.argmin()]!r} in row {seen.argmin()}, column "
                f"{frame.columns[position]!r}, which is missing or was not seen in fit; use one of {known[:10]}"
            )
    return np.hstack(columns)


def new_levels(z: Any, levels: Levels) -> dict[str, np.ndarray]:
    """Each label that is not among the levels, with its column; and a mask of its rows."""
    masks: dict[str, np.ndarray] = {}
    for (name, column), known in zip(_frame(z).items(), levels, strict=True):
        labels = np.array(as_levels(column, known, "Z") if known else [], object)
        new = sorted(set(labels) - set(known or ()))
        require_memory(40 * len(labels) * len(new), f"the {len(new):,} new labels of Z", "check the column")
        masks |= {f"{label!r} in column {name!r}": labels == label for label in new}
    return masks


def as_levels(column: Any, known: list[str], name: str) -> list[str]:
    """Spell each label of a series as the known level that it stands for. Any other label stays as it is."""
    labels = list(map(str, column))
    unknown = sorted(set(labels) - set(known))
    if not unknown:
        return labels
    by_meaning: dict[str | Decimal, list[str]] = {}
    for level in known:
        by_meaning.setdefault(_meaning(level), []).append(level)
    respelled = {}
    for label in unknown:
        matches = by_meaning.get(_meaning(label), [label])
        if len(matches) > 1:
            raise InputError(
                f"{name} holds {label!r} in row {labels.index(label)}, column {column.name!r}, which could be any of "
                f"the levels {matches[:10]}; spell it exactly as one of them, or merge them and fit again"
            )
        respelled[label] = matches[0]
    return [respelled.get(label, label) for label in labels]


def _meaning(label: str) -> str | Decimal:
    """Reduce a label to what its spellings share: words without case, spacing or a last stop, or an exact number."""
    words = " ".join(normalize(label).split()).rstrip(". ")
    words = _TRUTH_VALUES.get(words, words)
    return Decimal(words) if _NUMERAL.fullmatch(words) else words


def declared(z: Any, levels: Levels) -> Any:
    """Z with its labels marked as such, so that any subset is read alike."""
    frame = _frame(z).copy()
    for position in np.flatnonzero(list(map(bool, levels))):
        frame.isetitem(position, frame.iloc[:, position].astype("category"))
    return frame


def _frame(z: Any) -> Any:
    import pandas as pd  # slow to import

    return pd.DataFrame(z)
