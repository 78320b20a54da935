"""Making the rows of several tables correspond: which way each lies, which rows match, and what fills the gaps."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool

from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import Matrix, RowNumbers
from jaxcca.data.files.frames import Words, read_columns, require_ids
from jaxcca.data.files.suspects import require_no_matrix
from jaxcca.data.files.tables import Table
from jaxcca.data.tables.forms import Labelled, is_annotated
from jaxcca.data.tables.ids import aligned, as_text, shared_ids
from jaxcca.data.tables.order import require_same_order


class Selection(NamedTuple):
    """A table, the columns to take from it, and which of them are labels."""

    table: Table
    columns: Sequence[str]
    words: Words = None
    categorical: Sequence[str] = ()
    can_fill: bool = False  # whether a mean may stand in a gap. In Z, it would leave its effect in the views
    means: Mapping[str, float] | None = None  # to fill gaps with, in place of the table's own


class Evidence(enum.IntEnum):
    """What shows that one table's columns are another's rows, from the weakest to the strongest."""

    NONE = 0
    COUNT = 1
    NAMES = 2


def evidence_of_transpose(table: Table, other: Table) -> Evidence:
    """Return what shows that the `table` has a column for each of the `other`'s rows."""
    named = other.with_row_names()
    if table.has_header:
        has_first_column = not named.has_ids and not named.frame.empty
        labels = pd.Index(named.frame.iloc[:, 0]) if has_first_column else named.frame.index
        if as_text(labels.get_level_values(0)).isin(table.columns).mean() > 0.5:
            return Evidence.NAMES
        if named.has_ids:
            return Evidence.NONE
    width = len(table.sample_columns(table.variables)) if table.matrix is None else table.matrix.shape[1]
    count = len(other.filled)
    # With a header, one more column may hold the variables' numeric ids.
    is_as_wide = width == count or (table.has_header and width == count + 1)
    return Evidence.COUNT if is_as_wide and len(table.filled) != count else Evidence.NONE


def with_shared_ids(tables: Sequence[Table], by_position: bool) -> list[Table]:
    """Label the rows of each table by any ids that it shares with another, and drop the blank rows that pair none."""
    by_path = {table.path: table for table in tables}
    frames = {path: table.without_blanks().frame for path, table in by_path.items() if table.has_header}
    for path, name in shared_ids(frames).items():
        has_stated_ids = by_path[path].options.ids and by_path[path].has_ids
        if not has_stated_ids:
            labelled = by_path[path].with_ids([name])
            tables = [labelled if table.path == path else table for table in tables]
    if by_position:
        return [table.replace(frame=table.frame.reset_index(drop=True)) for table in tables]
    # A row of empty cells keeps its place, unless the counts show that it has none.
    filled = np.unique(np.concatenate([table.filled for table in tables]))
    if all(not table.has_ids and table.n_rows > filled[-1] for table in tables):
        return [table.take(filled) for table in tables]
    return [table.without_blanks() for table in tables]


def paired_inputs(selections: Sequence[Selection], missing: str, by_position: bool) -> list[pd.DataFrame | Matrix]:
    """Return a data frame for each selection, with their rows matched; or an array, for a file with no names at all.

    `missing` is "error", "drop" or "mean".
    """
    tables = [selection.table for selection in selections]
    for table in tables:
        require_no_matrix(table.frame, table.path)
    frames = [read_columns(table, columns, words, categorical) for table, columns, words, categorical, *_ in selections]
    gaps = [_rows_with_gaps(selection, frame, missing) for selection, frame in zip(selections, frames, strict=True)]

    index, positions = _match_rows(tables, missing)
    if not by_position and not tables[0].options.ids:
        matched = zip(tables, positions, strict=True)
        require_same_order({table.path: _take_rows(table.frame, rows) for table, rows in matched})

    has_gap = np.any([in_table[rows] for in_table, rows in zip(gaps, positions, strict=True)], axis=0)
    if has_gap.any():
        fate = "dropped" if missing == "drop" else "filled with their column's mean"
        warn(f"{has_gap.sum()} of {len(has_gap)} rows have missing values, and were {fate}")
    kept = ~has_gap if missing == "drop" else np.ones_like(has_gap)
    return [
        _as_input(selection, frame, rows[kept], index[kept], fills=has_gap[kept].any())
        for selection, frame, rows in zip(selections, frames, positions, strict=True)
    ]


def _as_input(
    selection: Selection, frame: pd.DataFrame, rows: RowNumbers, index: pd.Index, fills: bool
) -> pd.DataFrame | Matrix:
    """Return these rows of a selection's frame, under the shared `index`, in the form that `fit` takes."""
    table = selection.table
    # A named index tells `fit` that the rows have been paired.
    names = frame.index.names if table.has_ids else index.names
    index = index.set_names([name if name else "row" for name in names])
    if table.matrix is not None:
        matrix = table.matrix[rows]
        return Labelled.of(matrix, index, table.matrix.columns) if is_annotated(table.matrix) else matrix
    frame = _take_rows(frame, rows).set_axis(index)
    if fills:
        frame = frame.fillna(selection.means if selection.means else frame.mean(numeric_only=True))
    if table.has_header or selection.words == "any":
        return frame
    is_plain = all(dtype.kind == "f" for dtype in frame.dtypes) and index.equals(pd.RangeIndex(len(frame)))
    return frame.to_numpy() if is_plain else frame


def _take_rows(frame: pd.DataFrame, rows: RowNumbers) -> pd.DataFrame:
    """Return these rows, with no copy if they are all the rows in their order."""
    return frame if np.array_equal(rows, np.arange(len(frame))) else frame.iloc[rows]


def _rows_with_gaps(selection: Selection, frame: pd.DataFrame, missing: str) -> Bool[np.ndarray, " rows"]:
    """Say which rows have a gap, and stop at one that `missing` does not provide for."""
    is_gap = frame.isna().to_numpy(bool)
    has_mean = np.array([dtype.kind == "f" for dtype in frame.dtypes], bool)
    # A column with no values does not count, since `fit` leaves it out.
    if selection.means:
        is_gap = is_gap & frame.columns.isin(selection.means)
    elif not is_gap.all():
        is_gap = is_gap & ~(is_gap.all(0) & has_mean)

    can_fill = has_mean & selection.can_fill
    is_refused = is_gap & ~can_fill if missing == "mean" else is_gap
    if missing != "drop" and is_refused.any():
        row, column = np.argwhere(is_refused)[0]
        if can_fill[column]:
            fix = "or use --missing drop or mean"
        elif has_mean[column]:
            fix = "as a mean would leave Z's effect in, or use --missing drop"
        else:
            fix = "as it has no mean, or use --missing drop"
        raise selection.table.cell_error(row, frame.columns[column], f"is missing; fill it in, {fix}")
    return is_gap.any(1)


def _match_rows(tables: list[Table], missing: str) -> tuple[pd.Index, list[RowNumbers]]:
    """Return the labels of the matched rows, and where each table has them."""
    for table in tables:
        require_ids(table)
    labels = [table.frame.index for table in tables if table.has_ids]
    if labels and _are_shuffled_positions(labels[0]):
        # A sorted frame keeps its row numbers. Only Parquet tells that a file without any was in their order.
        labels = [table.frame.index for table in tables if table.has_ids or table.path.lower().endswith(".parquet")]
    elif all(labels[0].equals(index) for index in labels):
        if len({table.n_rows for table in tables}) > 1:
            counts = ", ".join(f"{table.path} has {table.n_rows}" for table in tables)
            raise InputError(f"the row counts differ: {counts}; match the rows, join them with --id, or check --header")
        index = labels[0] if labels else tables[0].frame.index
        return index, [np.arange(len(index))] * len(tables)
    if len(labels) < len(tables):
        raise InputError("the row labels differ, and not every file has them; name the ids with --id, or say --id none")
    return aligned(labels, missing == "drop")


def _are_shuffled_positions(labels: pd.Index) -> bool:
    """Say whether these are the numbers of the rows, as pandas or R counts them, in another order."""
    if labels.nlevels > 1 or labels.name or not labels.is_unique:
        return False
    positions = pd.RangeIndex(len(labels) + 1).astype(str)
    return labels.isin(positions).all() and not labels.astype(int).is_monotonic_increasing
