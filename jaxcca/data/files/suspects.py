"""Cells of a table that look like observations, and are not: totals, headings, codes and correlations."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca.data.files import codes

SUMMARY = "is in a row that summarises the others, as a total or a mean does"
HEADINGS = "is in a row that looks like headings"
CODE = "looks like a code for a missing value"

_WAYS_OUT = {
    SUMMARY: "drop the row, or if it is a sample, rename it and move it in among the others",
    HEADINGS: "drop the row, or if it is a sample, move it down",
    CODE: 'replace it with NaN, or if it is a true value, set frame.attrs["na"] = "none"',
}
_TOTAL = r"(.*\W)?(sub)?totals?(\W.*)?|sums?|means?|averages?"
_STATISTIC = (
    rf"{_TOTAL}|(.*\W)?(mean|average|sum)(\W.*)?|all|overall|avg|median|min(imum)?|max(imum)?|count|n|var(iance)?"
    r"|s\.?[de]\.?m?|st(an)?d(ard)?\W*(dev\w*|err\w*)?"
)
_COLUMNS = 24  # enough to judge a row by
_MOST_VARIABLES = 10_000  # of a matrix of correlations that is looked for


class Suspect(NamedTuple):
    """A cell by its position, and the rest of a sentence that begins with its value."""

    row: int
    column: int
    cause: str


def require_measurements(frame: Any, name: str, is_whole: bool = True) -> None:
    """Check a data frame or a series. A batch that is only part of a table is only searched for codes."""
    least_share = None if codes.NO_CODES.items() <= frame.attrs.items() else codes.TELLING_SHARE
    frame = frame if frame.ndim == 2 else frame.to_frame()
    numeric = frame.select_dtypes("number", exclude=["complex", "timedelta"])
    if is_whole:
        require_no_matrix(frame, name)
    if suspect := first_suspect(numeric, row_names(frame), least_share, is_whole):
        row, column, cause = suspect
        raise InputError(
            f"{name}, row {frame.index[row : row + 1].tolist()[0]!r}, column {numeric.columns[column]!r}: "
            f"{numeric.iloc[row, column]:g} {cause}; {_WAYS_OUT[cause]}"
        )


def _texts(frame: Any) -> Iterator[Any]:
    """Yield the index and the columns that hold text."""
    if frame.index.dtype.kind == "O":
        yield frame.index.get_level_values(0).to_series()
    yield from (frame.iloc[:, j] for j, dtype in enumerate(frame.dtypes) if dtype.kind == "O")


def row_names(frame: Any) -> Any:
    """Return the index or the first column that holds text, as a series; or None."""
    return next((labels.astype(str).fillna("") for labels in _texts(frame)), None)


def require_no_matrix(frame: Any, name: str) -> None:
    """Refuse correlations or covariances, whose columns name rows too, and are symmetric across those."""
    numeric = frame.select_dtypes("number")
    headings = list(map(str, numeric.columns.tolist()))
    if not 2 <= len(set(headings)) == len(headings) <= len(frame) <= _MOST_VARIABLES:
        return
    places = [list(range(len(frame)))] if len(frame) == len(headings) else []
    for labels in _texts(frame):
        position = {label: row for row, label in enumerate(labels.tolist())}
        if position.keys() >= set(headings):
            places.append([position[heading] for heading in headings])
    for rows in places:
        block = numeric.iloc[rows].to_numpy(float, na_value=np.nan)
        is_mirrored = np.isclose(block, block.T) | np.isnan(block + block.T)  # only one triangle may be filled in
        if is_mirrored.all() and (block.diagonal() > 0).all():
            raise InputError(
                f"{name} is a matrix of correlations or covariances, and its rows are no samples; use the "
                "observations that it came from, or if it is a kernel of the samples, rename its columns"
            )


def first_suspect(frame: Any, labels: Any, least_share: float | None, is_whole: bool = True) -> Suspect | None:
    """Search a frame of numbers, whose rows may have `labels`. With no `least_share`, no number is a code."""
    if len(frame) < 5 or frame.empty:
        return None
    with np.errstate(all="ignore"):
        if is_whole:
            columns = [column for _, block in codes.column_blocks(frame.iloc[:, :_COLUMNS]) for column in block.T]
            for row, cause in _odd_rows(columns, labels):
                return Suspect(row, int(np.isnan([column[row] for column in columns]).argmin()), cause)
        cell = codes.first_code(frame, least_share) if least_share else None
    return cell and Suspect(*cell, CODE)


def _odd_rows(columns: list[np.ndarray], labels: Any) -> Iterator[tuple[int, str]]:
    if labels is not None:
        yield from ((row, SUMMARY) for row in _named_summaries(columns, labels))
    # With no name to go by, each cell of the first row or one of the last must be a statistic, beyond coincidence.
    size = len(columns[0])
    for row in (0, *range(max(4, size - 3), size)):
        chance = 1.0
        for of_cell in _chances(columns, row, slice(row) if row else slice(1, None), is_named=False):
            if (chance := chance * of_cell) == np.inf:
                break
        if chance < 1e-5:
            yield row, SUMMARY
    if _is_second_header(np.column_stack([column[:500] for column in columns]), labels):
        yield 0, HEADINGS


def _named_summaries(columns: list[np.ndarray], labels: Any) -> Iterator[int]:
    """A sample may be called Max or SD, so the numbers must agree. A total at either end needs no such proof."""
    is_named = labels.str.fullmatch(rf"\W*(?:{_STATISTIC})\W*", case=False).to_numpy(bool)
    named = np.flatnonzero(is_named).tolist()
    for row, above in list(zip(named, [-1, *named], strict=False))[-20:]:
        is_outer = is_named[:row].all() or is_named[row:].all()
        if is_outer and 2 * labels.nunique() > len(labels) and re.fullmatch(rf"(?i)\W*({_TOTAL})\W*", labels.iloc[row]):
            yield row
        for others in (~is_named, slice(above + 1, row)):  # a subtotal is of the rows just above it
            chances = np.array(list(_chances(columns, row, others, is_named=True)))
            if len(chances) and np.mean(chances <= 1) >= 0.5 and chances.clip(max=1).prod() < 1e-2:
                yield row


def _chances(columns: list[np.ndarray], row: int, others: Any, is_named: bool) -> Iterator[float]:
    """Yield for each cell how likely a sample's is to equal a statistic of its column; infinity if it equals none."""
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


def _heading_signs(values: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
    """Say how a first row of numbers, such as days or wavelengths, differs from the rows below it.

    Returns:
        The chance that a sample's cells are all whole, or 1 if this row's are not; each cell's distance from the
        middle of its column, in ranges of the column; and the steps from each cell to the next.
    """
    values = values[:, ~np.isnan(values[:2]).any(0)]
    first, rest = values[0], values[1:]
    low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
    shares = ((rest % 1 == 0).sum(0) + 1) / ((~np.isnan(rest)).sum(0) + 1)
    with np.errstate(all="ignore"):
        return 1.0 if (first % 1).any() else shares.prod(), abs(first - (low + high) / 2) / (high - low), np.diff(first)


def may_be_headings(values: np.ndarray) -> bool:
    """Judge the first row of a file that shows no other header. The user can say, so a slight doubt is enough."""
    whole, distance, steps = _heading_signs(values)
    if not len(distance):
        return False
    is_whole, is_far = whole < 0.3 ** len(distance), np.mean(distance > 3) > 0.8
    is_ordered = abs(np.sign(steps).sum()) == len(steps) > 0
    is_even = len(steps) > 3 and steps[0] != 0 and (steps == steps[0]).mean() > 0.8
    return bool(is_even or (is_far and (is_whole or is_ordered)) or (is_whole and is_ordered and len(steps) > 1))


def _is_second_header(values: np.ndarray, labels: Any) -> bool:
    whole, distance, steps = _heading_signs(values)
    if not steps.any():  # a series may start at zero
        return False
    shapes = [] if labels is None else [re.sub(r"\d+", "0", label) for label in labels.array[:50]]
    is_unlike = len(set(shapes[1:])) == 1 and shapes[0] != shapes[1] and "0" in shapes[1]
    is_outside = np.mean(distance > 0.5) > 0.5
    rises = abs(np.sign(steps).sum()) == len(steps) > 1 and not (np.diff(values[1]) * steps[0] > 0).all()
    is_whole = whole < (0.02 if is_unlike else 1e-4)
    return bool((is_whole and (is_unlike or is_outside)) or (rises and is_outside and is_unlike))
