"""Finding cells that look like observations, and are not: totals, headings, codes and correlations.

The same checks run on a file as it is read, and on a data frame that is passed to `fit`.
"""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca.data.files import codes
from jaxcca.data.files.codes import Block, Column

if TYPE_CHECKING:  # pandas is slow to import, and a fit of arrays does not need it
    import pandas as pd

SUMMARY = "is in a row that summarises the others, as a total or a mean does"
HEADINGS = "is in a row that looks like headings"
CODE = "looks like a code for a missing value"

_ADVICE = {
    SUMMARY: "drop the row, or if it is a sample, rename it and move it in among the others",
    HEADINGS: "drop the row, or if it is a sample, move it down",
    CODE: 'replace it with NaN, or if it is a true value, set frame.attrs["na"] = "none"',
}
_TOTAL = r"(.*\W)?(sub)?totals?(\W.*)?|sums?|means?|averages?"
_STATISTIC = (
    rf"{_TOTAL}|(.*\W)?(mean|average|sum)(\W.*)?|all|overall|avg|median|min(imum)?|max(imum)?|count|n|var(iance)?"
    r"|s\.?[de]\.?m?|st(an)?d(ard)?\W*(dev\w*|err\w*)?"
)
_FEWEST_ROWS = 5  # among fewer, none stands out
_JUDGED_COLUMNS = 24  # enough to judge a row by
_JUDGED_ROWS = 500  # enough to show the range of a column
_JUDGED_LABELS = 50  # enough to show the pattern of the ids
_MOST_VARIABLES = 10_000  # of a matrix of correlations that is looked for, which bounds the memory

_LAST_ROWS = 3  # where a total, a mean and a standard deviation may stand
_MOST_NAMED_ROWS = 20  # that are checked, since each takes a pass over the columns
_UNNAMED_CHANCE = 1e-5  # below which a row's agreement with the statistics of its columns is no coincidence
_NAMED_CHANCE = 1e-2  # the same, for a row whose name is evidence too
_MOST_DECIMALS = 12  # beyond which digits are noise
_HALF_A_DIGIT = 0.5001  # the most that rounding changes a number by, with room for a tie
_RELATIVE_ERROR = 1e-6  # of a statistic that was computed in single precision

_MOST = 0.8  # of a row's cells, which lets a few be exceptions
_FAR = 3  # ranges from the middle of a column, where no sample lies
_OFTEN_WHOLE = 0.3  # a column with a larger share of whole numbers makes one more no surprise
_WHOLE_CHANCE = 1e-4  # below which a row of whole numbers is no sample
_WHOLE_CHANCE_IF_UNLIKE = 0.02  # the same, if its label is also unlike the ids


class Suspect(NamedTuple):
    """A cell by its position, and the rest of a sentence that begins with its value."""

    row: int
    column: int
    cause: str


def require_measurements(frame: "pd.DataFrame | pd.Series", name: str, is_whole: bool = True) -> None:
    """Refuse a data frame or a series that has a suspect cell. A batch that is not whole is only searched for codes."""
    has_no_codes = codes.NO_CODES.items() <= frame.attrs.items()
    least_share = None if has_no_codes else codes.TELLING_SHARE
    if frame.ndim == 1:
        frame = frame.to_frame()
    if is_whole:
        require_no_matrix(frame, name)
    numeric = frame.select_dtypes("number", exclude=["complex", "timedelta"])
    suspect = first_suspect(numeric, row_names(frame), least_share, is_whole)
    if suspect:
        row, column, cause = suspect
        label = frame.index.tolist()[row]
        raise InputError(
            f"{name}, row {label!r}, column {numeric.columns[column]!r}: "
            f"{numeric.iloc[row, column]:g} {cause}; {_ADVICE[cause]}"
        )


def _text_columns(frame: "pd.DataFrame") -> Iterator["pd.Series"]:
    """Yield the index if it holds text, and then each column that does."""
    if frame.index.dtype.kind == "O":
        yield frame.index.get_level_values(0).to_series()
    for j, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            yield frame.iloc[:, j]


def row_names(frame: "pd.DataFrame") -> "pd.Series | None":
    """Return the index or the first column that holds text, if there is any."""
    labels = next(_text_columns(frame), None)
    return None if labels is None else labels.astype(str).fillna("")


def require_no_matrix(frame: "pd.DataFrame", name: str) -> None:
    """Refuse correlations or covariances, whose columns name rows too, and are symmetric across those."""
    numeric = frame.select_dtypes("number")
    headings = list(map(str, numeric.columns.tolist()))
    if len(set(headings)) < len(headings) or not 2 <= len(headings) <= len(frame) <= _MOST_VARIABLES:
        return
    squares = []  # each lists a row for every heading
    if len(frame) == len(headings):
        squares.append(list(range(len(frame))))
    for labels in _text_columns(frame):
        row_of = {label: row for row, label in enumerate(labels.tolist())}
        if row_of.keys() >= set(headings):
            squares.append([row_of[heading] for heading in headings])
    for rows in squares:
        block = numeric.iloc[rows].to_numpy(float, na_value=np.nan)
        is_mirrored = np.isclose(block, block.T) | np.isnan(block + block.T)  # only one triangle may be filled in
        if is_mirrored.all() and (block.diagonal() > 0).all():
            raise InputError(
                f"{name} is a matrix of correlations or covariances, and its rows are no samples; use the "
                "observations that it came from, or if it is a kernel of the samples, rename its columns"
            )


def first_suspect(
    frame: "pd.DataFrame", labels: "pd.Series | None", least_share: float | None, is_whole: bool = True
) -> Suspect | None:
    """Return the first suspect cell in a frame of numbers, whose rows may have `labels`.

    `least_share` is that of `codes.first_code`. Without it, no number is a code.
    """
    if len(frame) < _FEWEST_ROWS or frame.empty:
        return None
    with np.errstate(all="ignore"):
        if is_whole:
            blocks = codes.column_blocks(frame.iloc[:, :_JUDGED_COLUMNS])
            columns = [column for _, block in blocks for column in block.T]
            for row, cause in _suspect_rows(columns, labels):
                is_gap = np.isnan([column[row] for column in columns])
                return Suspect(row, int(is_gap.argmin()), cause)
        cell = codes.first_code(frame, least_share) if least_share else None
    return Suspect(*cell, CODE) if cell else None


def _suspect_rows(columns: list[Column], labels: "pd.Series | None") -> Iterator[tuple[int, str]]:
    """Yield each row that is no sample, and the cause."""
    if labels is not None:
        for row in _named_summaries(columns, labels):
            yield row, SUMMARY
    size = len(columns[0])
    last_rows = range(max(_FEWEST_ROWS - 1, size - _LAST_ROWS), size)
    for row in (0, *last_rows):
        if _is_unnamed_summary(columns, row):
            yield row, SUMMARY
    if _is_second_header(np.column_stack([column[:_JUDGED_ROWS] for column in columns]), labels):
        yield 0, HEADINGS


def _is_unnamed_summary(columns: list[Column], row: int) -> bool:
    """Say whether every cell is a statistic of the rows above it, or for the first row, of those below."""
    others = slice(row) if row else slice(1, None)
    chance = 1.0
    for cell_chance in _chances_of_agreement(columns, row, others, is_named=False):
        if cell_chance == np.inf:
            return False
        chance *= cell_chance
    return chance < _UNNAMED_CHANCE


def _named_summaries(columns: list[Column], labels: "pd.Series") -> Iterator[int]:
    """Yield the rows that are named as statistics, and are.

    A sample may be called Max or SD, so most of the numbers must agree. A total at either end needs no such proof.
    """
    is_named = labels.str.fullmatch(rf"\W*(?:{_STATISTIC})\W*", case=False).to_numpy(bool)
    named = np.flatnonzero(is_named).tolist()
    with_previous = list(zip(named, [-1, *named], strict=False))
    for row, previous in with_previous[-_MOST_NAMED_ROWS:]:
        is_at_an_end = is_named[:row].all() or is_named[row:].all()
        is_total = re.fullmatch(rf"(?i)\W*({_TOTAL})\W*", labels.iloc[row])
        if is_at_an_end and is_total and 2 * labels.nunique() > len(labels):
            yield row
        for others in (~is_named, slice(previous + 1, row)):  # a subtotal is of the rows just above it
            chances = np.array(list(_chances_of_agreement(columns, row, others, is_named=True)))
            agreeing = chances[np.isfinite(chances)]
            if 2 * len(agreeing) >= len(chances) and agreeing.prod() < _NAMED_CHANCE:
                yield row


def _chances_of_agreement(
    columns: list[Column], row: int, others: slice | np.ndarray, is_named: bool
) -> Iterator[float]:
    """Yield for each cell of the row how likely a sample's is to equal a statistic of the `others` in its column.

    A cell that equals no statistic gives infinity.
    """
    for column in columns:
        cell = column[row]
        rest = column[others]
        rest = rest[~np.isnan(rest)]
        if not np.isfinite(cell) or len(rest) < 2:
            continue
        spread = rest.std(ddof=1)
        if not spread > 0:
            continue
        count = len(rest)
        mean = rest.mean()
        statistics = [mean * count, mean, spread, spread * np.sqrt(1 - 1 / count)]
        if is_named:
            statistics += [count, spread**2, spread / np.sqrt(count), *np.quantile(rest, [0, 0.5, 1])]
        decimals = next((n for n in range(_MOST_DECIMALS) if round(cell, n) == cell), _MOST_DECIMALS)
        rounding = _HALF_A_DIGIT * 10.0**-decimals + _RELATIVE_ERROR * abs(cell)
        if not abs(np.subtract(statistics, cell)).min() <= rounding:
            yield np.inf
        elif not is_named and (rest == cell).any():  # as among counts and indicators
            yield 1.0
        else:  # a density with Cauchy's tails, times a generous width of the interval that rounds to the cell
            density = 1 / spread / (1 + ((cell - mean) / spread) ** 2)
            yield min(1.0, 4 * rounding * density)


class _FirstRow(NamedTuple):
    """How a first row of numbers, such as days or wavelengths, differs from the rows below it."""

    whole_chance: float  # that a sample's cells are all whole; or 1 if this row's are not
    distances: np.ndarray  # of each cell from the middle of its column, in ranges of the column
    steps: np.ndarray  # from each cell to the next

    @classmethod
    def of(cls, values: Block) -> "_FirstRow":
        """Measure the first row, in the columns where the first two have no gap."""
        values = values[:, ~np.isnan(values[:2]).any(0)]
        first, rest = values[0], values[1:]
        low = np.fmin.reduce(rest)
        high = np.fmax.reduce(rest)
        whole_shares = ((rest % 1 == 0).sum(0) + 1) / ((~np.isnan(rest)).sum(0) + 1)
        with np.errstate(all="ignore"):
            whole_chance = 1.0 if (first % 1).any() else whole_shares.prod()
            return cls(whole_chance, abs(first - (low + high) / 2) / (high - low), np.diff(first))

    def is_ordered(self, fewest_steps: int) -> bool:
        """Say whether the cells all rise or all fall, in at least this many steps."""
        return bool(abs(np.sign(self.steps).sum()) == len(self.steps) >= fewest_steps)


def may_be_headings(values: Block) -> bool:
    """Say whether the first row of a file with no other header may be one. The user can say, so doubt is enough."""
    first = _FirstRow.of(values)
    if not len(first.distances):
        return False
    steps = first.steps
    if len(steps) > 3 and steps[0] != 0 and np.mean(steps == steps[0]) > _MOST:
        return True
    is_whole = bool(first.whole_chance < _OFTEN_WHOLE ** len(first.distances))
    if np.mean(first.distances > _FAR) > _MOST:
        return is_whole or first.is_ordered(1)
    return is_whole and first.is_ordered(2)


def _is_second_header(values: Block, labels: "pd.Series | None") -> bool:
    """Say whether the first row below the header holds more headings, such as days."""
    first = _FirstRow.of(values)
    if not first.steps.any():  # a series may start at zero
        return False
    is_outside = bool(np.mean(first.distances > 0.5) > 0.5)
    if labels is None or not _is_first_unlike_the_ids(labels):
        return is_outside and first.whole_chance < _WHOLE_CHANCE
    if first.whole_chance < _WHOLE_CHANCE_IF_UNLIKE:
        return True
    is_next_ordered_alike = (np.diff(values[1]) * first.steps[0] > 0).all()
    return is_outside and first.is_ordered(2) and not is_next_ordered_alike


def _is_first_unlike_the_ids(labels: "pd.Series") -> bool:
    """Say whether all labels but the first follow one pattern with a number in it, as S1, S2 and so on do."""
    first, *rest = (re.sub(r"\d+", "0", label) for label in labels.array[:_JUDGED_LABELS])
    return len(set(rest)) == 1 and first != rest[0] and "0" in rest[0]
