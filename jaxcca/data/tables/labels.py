"""Labels, such as a site or a diet: telling them from numbers and sentences, and coding them as indicator columns.

A level is one of the different labels that a column has. Levels are kept as text, in sorted order.
"""

import re
from decimal import Decimal
from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, warn
from jaxcca._core.memory import require_memory
from jaxcca.data.tables import spelling
from jaxcca.data.tables.forms import TEXT_KINDS, Frame, Series, converts_to_float, may_hold_labels
from jaxcca.data.text.words import count_words, normalize

Levels = list[list[str] | None]  # for each column its levels, or None if it holds numbers

MOST_LEVELS = 10_000  # indicators are dense, and so is their covariance
BYTES_PER_INDICATOR = 20  # of each row, with the copies that a fit makes

_MOST_CLASSES = 50  # a view with more different strings than this is seldom a label
_MOST_NAME_WORDS = 2  # as in "New York"
# Strings that repeat are sentences only if there are more different ones than this, and most are longer than this.
_MOST_LONG_LABELS = 1000
_LABEL_CHARACTERS = 40
_LABEL_WORDS = 5

_NUMERAL = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]\d{1,3})?")  # with no sign in its exponent, 2E1 is a name
_TRUTH_VALUES = {"true": "1", "false": "0"}


def levels_of_given(z: Any, name: str, partial: bool = False, names: bool = False) -> Levels | None:
    """Return the levels of Z's columns; or None if it has no labels, or is sentences.

    Args:
        z: Z, as the user passed it.
        name: What errors call it.
        partial: Whether more rows are to come. A categorical column then has all the levels that it declares.
        names: Whether strings of a word or two are always labels, and never sentences.
    """
    if not may_hold_labels(z):
        return None
    frame = _frame(z)
    may_be_sentences = frame.shape[1] == 1 and not hasattr(z, "columns")
    all_levels: Levels = []
    for _, column in frame.items():
        is_declared = _is_categorical(column)
        if not is_declared and not _has_strings(column):
            all_levels.append(None)
            continue
        levels = sorted(set(map(str, column.cat.categories))) if is_declared and partial else _distinct(column)
        all_levels.append(levels)
        repeats = _repeat(levels, column)
        if repeats and len({level.casefold().strip(". ") for level in levels}) < len(levels):
            warn(f"{name} has labels that differ only in case or punctuation, and count as different: {levels[:10]}")
        if is_declared:
            continue
        _require_no_word_among_numbers(column, name)
        if may_be_sentences and not (names and _are_names(levels)) and _are_sentences(levels, repeats):
            return None
        if not repeats:
            raise InputError(
                f"{name}, column {column.name!r}, has {len(levels)} different labels in {len(frame)} rows; "
                "leave it out if it is an id (--id, --columns-z), convert it to numbers, "
                'or confirm it with .astype("category") (--categorical)'
            )
    return all_levels if any(all_levels) else None


def levels_of_view(x: Any, name: str, prefers_labels: bool) -> Levels | None:
    """Return the levels of a view's columns, or None if it has no labels.

    In a data frame, categories and words that repeat are labels. A list or a series of strings is sentences, unless
    the caller `prefers_labels` and it has a few short strings, or categories, that repeat.
    """
    is_frame = hasattr(x, "columns")
    if is_frame:
        has_strings = hasattr(x, "iloc") and any(dtype.kind in TEXT_KINDS for dtype in x.dtypes)
    else:
        has_strings = _is_categorical(x) or (prefers_labels and _starts_with_string(x))
    if not has_strings:
        return None
    all_levels = [_levels_in_view(column, name, is_frame, prefers_labels) for _, column in _frame(x).items()]
    return all_levels if any(all_levels) else None


def _levels_in_view(column: Series, name: str, is_in_frame: bool, prefers_labels: bool) -> list[str] | None:
    """Return the levels of one column of a view, or None if it does not hold labels."""
    if column.dtype.kind not in TEXT_KINDS:
        return None
    levels = _distinct(column)
    is_declared = _is_categorical(column)
    if all(map(converts_to_float, levels)):  # ordered categories of numbers, such as ratings, stay numbers
        return levels if is_declared and not column.cat.ordered else None
    if not is_declared:
        _require_no_word_among_numbers(column, name)
    repeats = len(levels) > 1 and _repeat(levels, column)
    if is_in_frame:
        return levels if is_declared or repeats else None
    are_short = len(levels) <= _MOST_CLASSES and all(count_words(level) <= _MOST_NAME_WORDS for level in levels)
    return levels if prefers_labels and repeats and (is_declared or are_short) else None


def _is_categorical(column: Any) -> bool:
    return getattr(getattr(column, "dtype", None), "name", "") == "category"


def _has_strings(column: Series) -> bool:
    return column.dtype.kind in TEXT_KINDS and any(isinstance(cell, str) for cell in column)


def _starts_with_string(x: Any) -> bool:
    return getattr(x, "ndim", 1) == 1 and isinstance(next(iter(x)), str)


def _distinct(column: Series) -> list[str]:
    return sorted(set(map(str, column.dropna().unique())))


def _repeat(levels: list[str], column: Series) -> bool:
    """Say whether a level has two rows or more, on average."""
    return 2 * len(levels) <= len(column)


def _are_names(strings: list[str]) -> bool:
    """Say whether most of the strings are a word or two, and not all are numbers."""
    words = np.median([count_words(string) for string in strings])
    return words <= _MOST_NAME_WORDS and not all(map(converts_to_float, strings))


def _are_sentences(strings: list[str], repeats: bool) -> bool:
    """Say whether a column's distinct strings are text, and neither labels nor ids.

    Labels repeat, and are short. Strings that do not repeat may be single words; but with digits they are ids.
    """
    if not repeats:
        n_ids = sum(map(_looks_like_id, strings))
        return 2 * n_ids <= len(strings) or all(map(converts_to_float, strings))  # the latter get their own error
    if len(strings) <= _MOST_LONG_LABELS:
        return False
    lengths = [max(len(string) / _LABEL_CHARACTERS, count_words(string) / _LABEL_WORDS) for string in strings]
    return bool(np.median(lengths) > 1)


def _looks_like_id(string: str) -> bool:
    return count_words(string) <= _MOST_NAME_WORDS and " " not in string and any(map(str.isdigit, string))


def _require_no_word_among_numbers(column: Series, name: str) -> None:
    """Stop at a stray word in a column of numbers, each of which would otherwise become a label."""
    cells = column.dropna().unique()
    has_number = any(spelling.is_number(str(cell)) for cell in cells[: spelling.JUDGED_CELLS])
    if not has_number or not spelling.are_numbers(cells):
        return
    for cell in cells:
        if not converts_to_float(cell) and not spelling.is_number(str(cell)):
            raise InputError(
                f"{name} holds {cell!r} among numbers, in row {(column == cell).argmax()}, column {column.name!r}; "
                'replace it with a number or NaN (--na), or confirm labels with .astype("category") (--categorical)'
            )


def as_indicators(z: Any, levels: Levels, name: str, allows_new: bool = False) -> np.ndarray:
    """Return the input with each column of labels replaced by an indicator column for each of its levels.

    A label that is not among the levels is an error. With `allows_new` it is not, and all its indicators are 0.
    """
    frame = _frame(z)
    if frame.shape[1] != len(levels):
        raise InputError(f"{name} has {frame.shape[1]} columns, but had {len(levels)} in fit; pass the same columns")
    widths = [len(known) if known else 1 for known in levels]
    most = max(widths)
    if most > MOST_LEVELS:
        raise InputError(f"{name} has {most:,} different labels, and the limit is {MOST_LEVELS:,}; merge the rarest")
    width = sum(widths)
    size = BYTES_PER_INDICATOR * len(frame) * width
    require_memory(size, f"the {width:,} indicators of {name}", "merge its rarest labels")
    blocks = []
    for (_, column), known in zip(frame.items(), levels, strict=True):
        if known is None:
            dtype = float if column.dtype.kind in "biuf" else object  # stray text is left for `as_floats` to name
            blocks.append(column.to_numpy(dtype, na_value=np.nan)[:, None])
        else:
            blocks.append(_indicators(column, known, name, allows_new))
    return np.hstack(blocks)


def _indicators(column: Series, known: list[str], name: str, allows_new: bool) -> np.ndarray:
    """Return rows × levels, and true where the row has the level."""
    numbers = {level: number for number, level in enumerate(known)}
    codes = np.array([numbers.get(label, -1) for label in as_levels(column, known, name)])
    is_usable = ((codes >= 0) | allows_new) & column.notna().to_numpy()
    if not is_usable.all():
        row = is_usable.argmin()
        raise InputError(
            f"{name} holds {column.iloc[row]!r} in row {row}, column {column.name!r}, which is missing or was not "
            f"seen in fit; use one of {known[:10]}"
        )
    return codes[:, None] == np.arange(len(known))


def new_levels(z: Any, levels: Levels) -> dict[str, np.ndarray]:
    """Return a phrase for each label of Z that is not among the levels, with a mask of its rows."""
    masks = {}
    for (heading, column), known in zip(_frame(z).items(), levels, strict=True):
        if not known:
            continue
        labels = np.array(as_levels(column, known, "Z"), object)
        new = sorted(set(labels) - set(known))
        size = 2 * BYTES_PER_INDICATOR * len(labels) * len(new)
        require_memory(size, f"the {len(new):,} new labels of Z", "check the column")
        for label in new:
            masks[f"{label!r} in column {heading!r}"] = labels == label
    return masks


def as_levels(column: Series, known: list[str], name: str) -> list[str]:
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


def as_categorical(z: Any, levels: Levels) -> Frame:
    """Return a frame in which the columns that have levels are categorical, so that any subset is read alike."""
    frame = _frame(z).copy()
    for position, known in enumerate(levels):
        if known:
            frame.isetitem(position, frame.iloc[:, position].astype("category"))
    return frame


def _frame(x: Any) -> Frame:
    import pandas as pd  # slow to import

    return pd.DataFrame(x)
