"""Finding numbers that stand for a missing value, such as -8 among answers from 1 to 7.

A code lies far from the rest of its column, is often spelled like 99 or -1, and recurs. Each of these signs lowers the
chance that the value is a true one. The chances are rough bounds, which err towards believing the data.
"""

import collections
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcca._core.types import RowNumbers

if TYPE_CHECKING:  # pandas is slow to import, and a fit of arrays does not need it
    import pandas as pd

Column = Float[np.ndarray, " rows"]
Block = Float[np.ndarray, "rows columns"]

NO_CODES = {"na": "none"}  # in a frame's `attrs`, this says that every number is a true value
TELLING_SHARE = 0.05  # of a column's variance. Rows with less change its correlations by under 2.5%

_TALL = 10_000  # rows, above which single columns need no copy. That halves the time for 500,000 × 20
_BLOCK_CELLS = 2**21  # 16 MB of floats
_SCREENED_ROWS = 256  # enough to show a gap, and quick to sort
_LEAST_GAP = 1 / 4  # of a column's range. Narrower gaps are common among true values
_MOST_CODES = 4  # in one column: refused, does not know, was not asked and so on
_MOST_COLUMNS = 50  # of a block that are searched, those with the widest gaps first
_CODE_DECIMALS = 2  # people type codes, such as 99.99, with no more
_SCALE_POINTS = 5  # a shorter run of whole numbers may be the low doses of an experiment
_LEAST_CHANCE = 2e-3  # below which a value is not taken for a true one
_TAIL = 1.5  # the exponent of a Pareto tail, which is heavier than that of any quantity with a finite variance
_NEGATIVE_CHANCE = 1 / 200  # that a true value is far below zero, if no other is below it at all
_NEGATIVE_RIVALS = 10  # the values near -1 that a true negative outlier could as well have taken
_WHOLE_ODDS = 10  # how much likelier a code is to be a whole number than a measurement with decimals is
_DIGIT_CHANCE = 1 / 10  # that a digit repeats the one before it, as in 999


class Outlier(NamedTuple):
    """A value that a wide gap parts from the rest of its column."""

    column: int
    rows: RowNumbers
    share: float  # of the column's variance, in those rows
    chance: float  # that a true value lies so far out, and is spelled so
    rivals: float  # the number of values in the gap, which true outliers would take as often as this one


def column_blocks(frame: "pd.DataFrame") -> Iterator[tuple[int, Block]]:
    """Yield a few columns at a time as floats, each block after the position of its first column."""
    if len(frame) > _TALL:
        for position, (_, column) in enumerate(frame.items()):
            yield position, column.to_numpy(float, na_value=np.nan)[:, None]
    elif len(frame):
        width = _BLOCK_CELLS // len(frame)
        for start in range(0, frame.shape[1], width):
            yield start, frame.iloc[:, start : start + width].astype(float).to_numpy()


def first_code(frame: "pd.DataFrame", least_share: float = TELLING_SHARE) -> tuple[int, int] | None:
    """Return the row and column of the first value that is taken for a code, or None.

    A value counts only if its rows hold `least_share` of a column's variance, so that it changes the correlations.
    """
    candidates = collections.defaultdict(list)
    for start, block in column_blocks(frame):
        for j in _columns_with_a_gap(block):
            for value, is_scale, outlier in _outliers(block[:, j], start + j):
                candidates[value, is_scale].append(outlier)

    # Skewed columns have many outlying values, and some of those agree by chance.
    counts = collections.Counter(is_scale for _, is_scale in candidates)
    all_tries = max(1, len(candidates) - _MOST_CODES + 1)
    for (_, is_scale), outliers in candidates.items():
        tries = max(1, counts[is_scale] - _MOST_CODES + 1)
        # True outliers scatter. A code is the same number wherever it stands, so each cell after the first tells.
        agreements = [min(1, tries / outlier.rivals) for outlier in outliers for _ in outlier.rows]
        chance = min(outlier.chance for outlier in outliers) * np.prod(sorted(agreements)[1:])
        share = sum(outlier.share for outlier in outliers)
        if chance * tries * all_tries < _LEAST_CHANCE and share > least_share:
            return int(outliers[0].rows[0]), outliers[0].column
    return None


def _could_be_typed(values: np.ndarray) -> np.ndarray:
    return values.round(_CODE_DECIMALS) == values


def _columns_with_a_gap(block: Block) -> list[int]:
    """Return the columns that most likely have a code at one end. A gap in a column is also one in its first rows."""
    low = np.fmin.reduce(block)
    high = np.fmax.reduce(block)
    ordered = np.sort(np.vstack([block[:_SCREENED_ROWS], low, high]), axis=0)
    gaps = np.fmax.reduce(np.diff(ordered, axis=0))
    spans = high - low
    is_typed = _could_be_typed(low) | _could_be_typed(high)
    likely = np.flatnonzero(is_typed & (gaps > 1) & (gaps >= _LEAST_GAP * spans))
    widest = np.argsort(-gaps[likely] / spans[likely])[:_MOST_COLUMNS]
    return sorted(likely[widest].tolist())


def _main_values(column: Column) -> np.ndarray:
    """Return the sorted distinct values, less any few that a gap of half their range parts from the rest."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    main = values
    kept = np.arange(len(values))
    while len(kept) > 2:
        gaps = np.diff(values[kept])
        widest = gaps.max()
        sides = np.split(kept, [gaps.argmax() + 1])
        kept = max(sides, key=lambda side: (len(side), counts[side].sum()))
        if widest <= 1 or len(values) - len(kept) > _MOST_CODES:
            break
        # One skipped value is no gap, unless it is 0 and only negative values lie beyond.
        is_gap = widest > 2 or values[0] < 0 < values[kept[0]]
        if is_gap and widest >= np.ptp(values[kept]) / 2:
            main = values[kept]
    return main


def _outliers(column: Column, position: int) -> Iterator[tuple[float, bool, Outlier]]:
    """Yield each value that stands apart, whether the rest is a rating scale, and the evidence that it is a code."""
    main = _main_values(column)
    outside = column[(column < main[0]) | (column > main[-1])]
    is_unbroken = np.ptp(main) == len(main) - 1
    # The doses 0, 1 and 10 are no scale and a code. Their run is short, and the last is as common as the others.
    is_scale = is_unbroken and (len(main) >= _SCALE_POINTS or _SCALE_POINTS * len(outside) < len(column))
    for value in set(outside[_could_be_typed(outside)].tolist()) - {0}:
        rows = np.flatnonzero(column == value)
        share = len(rows) * (value - np.nanmean(column)) ** 2 / (len(column) * np.nanvar(column))
        chance, rivals = _chance_and_rivals(value, column, main, is_scale)
        yield value, is_scale, Outlier(position, rows, share, chance, max(rivals, 1))


def _chance_and_rivals(value: float, column: Column, main: np.ndarray, is_scale: bool) -> tuple[float, float]:
    """Return those two fields of an `Outlier`, for a value that lies beyond the `main` values of its column."""
    span = np.ptp(main)
    digits = f"{abs(value):f}".replace(".", "")
    high_digits = re.match(r"([7-9])\1+", digits)
    repeats = len(high_digits[0]) - 1 if high_digits else 0
    is_negative = value < 0 <= main[0] and span > 1
    if not (is_scale or repeats or is_negative):  # beside measurements, only what is spelled as a code can be one
        return 1, 1

    nearest = np.clip(value, main[0], main[-1])
    gap = abs(value - nearest)
    step = span / (len(main) - 1)
    rivals = gap / step - 1
    chance = ((span + step) / (span + gap)) ** _TAIL * _DIGIT_CHANCE**repeats
    is_rare_count = main[0] == 0 and len(main) <= 3
    if is_negative:
        chance *= _NEGATIVE_CHANCE
        rivals += _NEGATIVE_RIVALS
    elif is_scale and not is_rare_count:  # a true tail thins out before it ends
        chance /= (column == nearest).sum()
        rivals *= 2
    if value % 1:
        chance *= _WHOLE_ODDS
    elif (main % 1).any():
        chance /= _WHOLE_ODDS
    return chance, rivals
