"""Numbers that stand for a missing value, such as -8 among answers from 1 to 7."""

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

NO_CODES = {"na": "none"}  # in a frame's `attrs`, this says that every number is a true value
TELLING_SHARE = 0.05  # of a column's variance. Rows with less change its correlations by under 2.5%

_MOST_CODES = 4  # in one column: refused, does not know, was not asked and so on
_MOST_COLUMNS = 50  # of a block that are searched, those with the widest gaps first
_CHANCE = 2e-3  # below which a value is not taken for a true one
_TAIL = 1.5  # the exponent of a Pareto tail, which is heavier than that of any quantity with a finite variance
_NEGATIVE = 1 / 200  # the chance that a true value is far below zero, if no other is below it at all
_WHOLE = 10  # how much likelier a code is to be a whole number than a measurement with decimals is
_LEADING_REPEATS = re.compile(r"([7-9])(\1*)|")  # of a high digit, as in 999. Each has a chance of a tenth


class Outsider(NamedTuple):
    """A value that a wide gap parts from the rest of its column."""

    column: int
    rows: np.ndarray
    share: float  # of the column's variance, in those rows
    chance: float  # that a true value lies so far out, and is spelled so
    places: float  # the number of values in the gap, which true outliers would take as often as this one


def column_blocks(frame: Any) -> Iterator[tuple[int, np.ndarray]]:
    """Yield a few columns at a time, after the position of the first. Those of a tall frame need no copy."""
    if len(frame) > 10_000:
        yield from enumerate(column.to_numpy(float, na_value=np.nan)[:, None] for _, column in frame.items())
    elif len(frame):
        for start in range(0, frame.shape[1], step := 2**21 // len(frame)):
            yield start, frame.iloc[:, start : start + step].astype(float).to_numpy()


def first_code(frame: Any, least_share: float = TELLING_SHARE) -> tuple[int, int] | None:
    """Return the row and column of a value that is too far out to be true, and whose rows change the correlations.

    True outliers scatter. A code is one and the same number wherever it stands, so each further cell tells.
    """
    found = collections.defaultdict(list)
    for start, block in column_blocks(frame):
        for j in _with_a_gap(block):
            for value, is_scale, outsider in _outsiders(block[:, j], start + j):
                found[value, is_scale].append(outsider)
    # Skewed columns have many outlying values, and some of those agree by chance.
    counts = collections.Counter(is_scale for _, is_scale in found)
    for (_, is_scale), outsiders in found.items():
        tries = max(1, counts[is_scale] - _MOST_CODES + 1)
        agreements = [min(1, tries / outsider.places) for outsider in outsiders for _ in outsider.rows]
        chance = tries * max(1, len(found) - _MOST_CODES + 1)
        chance *= min(outsider.chance for outsider in outsiders) * np.prod(sorted(agreements)[1:])
        if chance < _CHANCE and sum(outsider.share for outsider in outsiders) > least_share:
            return int(outsiders[0].rows[0]), outsiders[0].column
    return None


def _with_a_gap(block: np.ndarray) -> list[int]:
    """Pick the columns that most likely have a code at one end. A gap in a column is also one among its first rows."""
    low, high = np.fmin.reduce(block), np.fmax.reduce(block)
    gaps = np.fmax.reduce(np.diff(np.sort(np.vstack([block[:256], low, high]), axis=0), axis=0))
    is_typed = (low.round(2) == low) | (high.round(2) == high)
    picked = np.flatnonzero(is_typed & (gaps > 1) & (4 * gaps >= high - low))
    widest = np.argsort(-gaps[picked] / (high - low)[picked])[:_MOST_COLUMNS]
    return sorted(picked[widest].tolist())


def _run(column: np.ndarray) -> np.ndarray:
    """Return the distinct values, less any few that a gap of half their range parts from them."""
    values, counts = np.unique(column[~np.isnan(column)], return_counts=True)
    run, rest = values, np.arange(len(values))
    while len(rest) > 2:
        gaps = np.diff(values[rest])
        rest = max(np.split(rest, [gaps.argmax() + 1]), key=lambda part: (len(part), counts[part].sum()))
        if gaps.max() <= 1 or len(values) - len(rest) > _MOST_CODES:
            break
        # One skipped value is no gap, unless it is 0 and only negative values lie beyond.
        if 2 * gaps.max() >= np.ptp(values[rest]) and (gaps.max() > 2 or values[0] < 0 < values[rest[0]]):
            run = values[rest]
    return run


def _outsiders(column: np.ndarray, position: int) -> Iterator[tuple[float, bool, Outsider]]:
    """Yield each value that stands apart, whether the rest is a scale, and the evidence that the value is a code.

    A scale is an unbroken run of whole numbers. In any other column, only a value that is spelled as a code can be one.
    """
    run = _run(column)
    span, outside = np.ptp(run), column[(column < run[0]) | (column > run[-1])]
    # The doses 0, 1 and 10 are no scale and a code. Their run is short, and the last is as common as the others.
    is_scale = span == len(run) - 1 and (len(run) >= 5 or 5 * len(outside) < len(column))
    for value in set(outside[outside.round(2) == outside].tolist()) - {0}:
        repeats = len(_LEADING_REPEATS.findall(f"{abs(value):f}".replace(".", ""))[0][1])
        is_negative = value < 0 <= run[0] and span > 1
        rows, end = np.flatnonzero(column == value), np.clip(value, run[0], run[-1])
        gap, step = abs(value - end), span / (len(run) - 1)
        places = gap / step - 1
        chance = ((span + step) / (span + gap)) ** _TAIL / 10**repeats
        if is_negative:
            chance, places = chance * _NEGATIVE, places + 10
        elif is_scale and (len(run) > 3 or run[0]):  # a true tail thins out before it ends, unless counts are rare
            chance, places = chance / (column == end).sum(), 2 * places
        if value % 1:
            chance *= _WHOLE
        elif (run % 1).any():
            chance /= _WHOLE
        if not (is_scale or repeats or is_negative):
            chance, places = 1, 1
        share = len(rows) * (value - np.nanmean(column)) ** 2 / (len(column) * np.nanvar(column))
        yield value, is_scale, Outsider(position, rows, share, chance, max(places, 1))
