"""Cells of a table that look like measurements, and are not: totals, headings and codes for missing values."""

import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError

NO_CODES = "no_missing_codes"  # in a frame's `attrs`: its reader was told that every number is a value

_TOTAL = r"(.*\W)?(sub)?totals?(\W.*)?|sums?|means?|averages?"
_STATISTIC = (
    rf"{_TOTAL}|(.*\W)?(mean|average|sum)(\W.*)?|all|overall|avg|median|min(imum)?|max(imum)?|count|n|var(iance)?"
    r"|s\.?[de]\.?m?|st(an)?d(ard)?\W*(dev\w*|err\w*)?"
)
_NINES = [float("9" * whole + "." + "9" * places) for whole in range(2, 10) for places in range(3)]
_LARGE_CODES = [*_NINES, 777, 888, 997, 998, 7777, 8888, 9997, 9998, 77777, 88888, 99998]
_CODES = np.array([*_LARGE_CODES, *np.negative(_LARGE_CODES), -1, -9, -9.99, -77, -88, -98, -999.25, -32768])
_COLUMNS = 24  # enough to judge a row by


class Suspect(NamedTuple):
    """A cell by its position, and the rest of a sentence that begins with its value."""

    row: int
    column: int
    complaint: str


def require_measurements(frame: Any, name: str, is_whole: bool = True) -> None:
    """Of a data frame or a series. A batch that is only part of a table is only searched for plain codes."""
    has_codes, frame = not frame.attrs.get(NO_CODES), frame if frame.ndim == 2 else frame.to_frame()
    kinds = np.array([dtype.kind for dtype in frame.dtypes])
    numeric = frame.iloc[:, np.isin(kinds, list("fiu"))]
    if frame.index.dtype.kind != "O" and "O" in kinds:
        numeric = numeric.set_axis(frame.iloc[:, (kinds == "O").argmax()])
    if suspect := first_suspect(numeric, has_codes) if is_whole else has_codes and _code(numeric, 0.002):
        row, column, complaint = suspect
        raise InputError(
            f"{name}, row {frame.index[row : row + 1].tolist()[0]!r}, column {numeric.columns[column]!r}: "
            f"{numeric.iloc[row, column]:g} {complaint}"
        )


def first_suspect(frame: Any, has_codes: bool = True) -> Suspect | None:
    """In a frame of numbers, whose index may name the rows."""
    if len(frame) < 5 or frame.empty:
        return None
    labels = frame.index.get_level_values(0)
    labels = labels.astype(str).fillna("") if labels.dtype.kind == "O" else None
    leading = [column for _, values in column_blocks(frame.iloc[:, :_COLUMNS]) for column in values.T]
    with np.errstate(all="ignore"):
        odd_row = _summary_row(leading, labels) or _heading_row(np.column_stack([x[:500] for x in leading]), labels)
        return odd_row or (_code(frame, 0.02) if has_codes else None)


def column_blocks(frame: Any) -> Iterator[tuple[int, np.ndarray]]:
    """A few columns at a time, after the position of the first. A tall frame's need no copy."""
    if len(frame) > 10_000:
        yield from enumerate(column.to_numpy(float, na_value=np.nan)[:, None] for _, column in frame.items())
    elif len(frame):
        for start in range(0, frame.shape[1], step := 2**21 // len(frame)):
            yield start, frame.iloc[:, start : start + step].astype(float).to_numpy()


def _summary_row(columns: list[np.ndarray], labels: Any) -> Suspect | None:
    for row in itertools.chain(_labelled_summaries(columns, labels), _unlabelled_summaries(columns)):
        return Suspect(
            row,
            int(np.isnan([column[row] for column in columns]).argmin()),
            "is in a row that summarises the others, as a total or a mean does; remove the row (--drop-rows), or if "
            "it is a sample, rename it and move it in among the others",
        )
    return None


def _labelled_summaries(columns: list[np.ndarray], labels: Any) -> Iterator[int]:
    """A sample may be called Max or SD, so the numbers must agree. A total at either end needs no such proof."""
    if labels is None:
        return
    is_named = np.asarray(labels.str.fullmatch(rf"\W*(?:{_STATISTIC})\W*", case=False), bool)
    named = np.flatnonzero(is_named).tolist()
    for row, above in list(zip(named, [-1, *named], strict=False))[-20:]:
        is_outer = is_named[:row].all() or is_named[row:].all()
        are_ids = is_outer and 2 * labels.nunique() > len(labels)
        if are_ids and re.fullmatch(rf"(?i)\W*(?:{_TOTAL})\W*", labels[row]):
            yield row
        for others in (~is_named, slice(above + 1, row)):  # a subtotal is of the rows just above it
            chances = np.array(list(_chances(columns, row, others, is_named=True)))
            if len(chances) and np.mean(chances <= 1) >= 0.5 and chances.clip(max=1).prod() < 1e-2:
                yield row


def _unlabelled_summaries(columns: list[np.ndarray]) -> Iterator[int]:
    """The first row or one of the last, if each of its cells is a statistic of the others, beyond coincidence."""
    size = len(columns[0])
    for row, others in [(0, slice(1, None)), *((row, slice(row)) for row in range(max(4, size - 3), size))]:
        chance = 1.0
        for own in _chances(columns, row, others, is_named=False):
            if (chance := chance * own) == np.inf:
                break
        if chance < 1e-5:
            yield row


def _chances(columns: list[np.ndarray], row: int, others: Any, is_named: bool) -> Iterator[float]:
    """For each cell, how likely a sample's is to equal a statistic of its column; infinite if it equals none."""
    for cell, column in ((column[row], column[others]) for column in columns):
        column = column[~np.isnan(column)]
        if not np.isfinite(cell) or len(column) < 2 or not (spread := column.std(ddof=1)) > 0:
            continue
        count, mean = len(column), column.mean()
        statistics = [mean * count, mean, spread, spread * (1 - 1 / count) ** 0.5]
        if is_named:
            statistics += [count, spread**2, spread / count**0.5, *np.quantile(column, [0, 0.5, 1])]
        places = next((places for places in range(12) if round(cell, places) == cell), 12)
        rounding = 0.5001 * 10.0**-places + 1e-6 * abs(cell)
        if not abs(np.subtract(statistics, cell)).min() <= rounding:
            yield np.inf
        elif not is_named and (column == cell).any():  # as among counts and indicators
            yield 1.0
        else:
            yield min(1.0, 4 * rounding / spread / (1 + ((cell - mean) / spread) ** 2))


class HeadingSigns(NamedTuple):
    """How a first row of numbers, such as days or wavelengths, differs from the rows below it."""

    whole: float  # the chance that a sample's cells are all whole; 1 if this row's are not
    distance: np.ndarray  # of each cell from its column's middle, in ranges of the column
    steps: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "HeadingSigns":
        values = values[:, ~np.isnan(values[:2]).any(0)]
        first, rest = values[0], values[1:]
        low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
        shares = ((rest % 1 == 0).sum(0) + 1) / ((~np.isnan(rest)).sum(0) + 1)
        with np.errstate(all="ignore"):
            distance = abs(first - (low + high) / 2) / (high - low)
        return cls(1.0 if (first % 1).any() else shares.prod(), distance, np.diff(first))

    @property
    def is_ordered(self) -> bool:
        return len(self.steps) > 0 and bool((self.steps > 0).all() or (self.steps < 0).all())


def may_be_headings(values: np.ndarray) -> bool:
    """Of the first row of a file that shows no other header. The user can say, so a slight doubt is enough."""
    signs = HeadingSigns.of(values)
    steps, is_whole = signs.steps, signs.whole < 0.3 ** len(signs.distance)
    is_far = len(signs.distance) > 0 and np.mean(signs.distance > 3) > 0.8
    is_even = len(steps) > 3 and steps[0] != 0 and (steps == steps[0]).mean() > 0.8
    return bool(
        is_even or (is_far and (is_whole or signs.is_ordered)) or (is_whole and signs.is_ordered and len(steps) > 1)
    )


def _heading_row(values: np.ndarray, labels: Any) -> Suspect | None:
    signs = HeadingSigns.of(values)
    if not signs.steps.any():  # a series may start at zero
        return None
    shapes = [] if labels is None else [re.sub(r"\d+", "0", label) for label in labels.array[:50]]
    is_unlike = len(set(shapes)) == 2 == len(set(shapes[:2])) and shapes[0] not in shapes[1:] and "0" in shapes[1]
    is_outside = np.mean(signs.distance > 0.5) > 0.5
    rises = signs.is_ordered and len(signs.steps) > 1 and not (np.diff(values[1]) * signs.steps[0] > 0).all()
    is_whole = signs.whole < (0.02 if is_unlike else 1e-4)
    if (is_whole and (is_unlike or is_outside)) or (rises and is_outside and is_unlike):
        return Suspect(
            0,
            int(np.isnan(values[0]).argmin()),
            "is in a row that looks like headings; remove the row (--drop-rows), or if it is a sample, move it down",
        )
    return None


def _code(frame: Any, doubt: float) -> Suspect | None:
    """A number such as -999 that lies apart from the rest of its column."""
    count_skewed = functools.cache(lambda: sum(_count_skewed(values) for _, values in column_blocks(frame)))
    for start, values in column_blocks(frame):
        for extremes in (np.fmin.reduce(values), np.fmax.reduce(values)):
            for j in np.flatnonzero(np.isin(extremes, _CODES)):
                chance, code = _chance_of_extreme(values[:, j], extremes[j]), extremes[j]
                # Among many columns of skewed counts, some end at 99 by chance.
                if chance < doubt and (1 + count_skewed()) * chance < doubt:
                    return Suspect(
                        int((values[:, j] == code).argmax()),
                        start + int(j),
                        f"looks like a code for a missing value; declare it (--na {code:.12g}) or replace it with NaN, "
                        "or if it is a true value, say --na none or pass an array",
                    )
    return None


def _chance_of_extreme(column: np.ndarray, code: float) -> float:
    """Roughly, that a true value is this one. It is 1 unless a gap parts it from the rest."""
    rest, count = column[~np.isin(column, _CODES) & ~np.isnan(column)], (column == code).sum()
    if len(rest) < 4 or (low := rest.min()) == (high := rest.max()):
        return 1.0
    gap, is_whole = (code - high if code > 0 else low - code) / (high - low), not (rest % 1).any()
    if code < 0 <= low:  # the only negative value
        return float(code > -77 and (gap < 1.5 or len(rest) < 10))
    is_skewed = is_whole and count == 1 and code * (np.median(rest) + 1) < high**2 and low >= 0
    is_apart = gap > (0.2 if abs(code) >= 777 and (count > 1 or not is_whole) else 1.5)
    return (
        (1 / abs(code) / (1 if is_whole else 100)) ** count if is_apart and abs(code) >= 77 and not is_skewed else 1.0
    )


def _count_skewed(values: np.ndarray) -> int:
    """The columns whose greatest value is far from the rest, and is no code."""
    low, high = np.fmin.reduce(values), np.fmax.reduce(values)
    second = np.max(values, 0, where=values < high, initial=-np.inf)
    return int(((high - second > 1.5 * (second - low)) & (second > low) & ~np.isin(high, _CODES)).sum())
