"""From several tables to the rows of a fit: which way they lie, which rows match, and missing values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, warn
from jaxcca.data import annotated, ids
from jaxcca.data.cells import Missing
from jaxcca.data.files.frames import Words, require_ids, variables
from jaxcca.data.files.suspects import require_no_matrix
from jaxcca.data.files.tables import Table
from jaxcca.data.order import require_same_order


class Choice(NamedTuple):
    """A table, the columns to take from it, and which of them are labels."""

    table: Table
    columns: Sequence[str]
    words: Words = None
    categorical: Sequence[str] = ()
    can_fill: bool = False  # whether a mean may stand in a gap. In Z, it would leave its effect in the views
    means: Mapping[str, float] | None = None  # to fill gaps with, in place of the table's own


def lie_across(table: Table, other: Table) -> int:
    """Say how sure it is that the `table` has a column for each of the `other`'s rows: 2 by name, and 1 by count."""
    named = other.with_row_names()
    labels = named.frame.index if named.has_ids or named.frame.empty else pd.Index(named.frame.iloc[:, 0])
    if table.has_header and ids.as_text(labels.get_level_values(0)).isin(table.frame.columns).mean() > 0.5:
        return 2
    if table.has_header and named.has_ids:
        return 0
    width = len(table.samples()) if table.matrix is None else table.matrix.shape[1]
    return int(0 <= width - len(other.filled) <= table.has_header and len(table.filled) != len(other.filled))


def joined(tables: Sequence[Table], by_position: bool) -> list[Table]:
    """Label the rows of each table by any ids that it shares with another, and drop the blank rows that pair none."""
    files = {table.path: table for table in tables}
    frames = {path: table.take(table.filled).frame for path, table in files.items() if table.has_header}
    for path, name in ids.shared_ids(frames).items():
        if not (files[path].said.ids and files[path].has_ids):
            keyed = files[path].keyed([name])
            tables = [keyed if table.path == path else table for table in tables]
    if by_position:
        return [table.replace(frame=table.frame.reset_index(drop=True)) for table in tables]
    # A row of empty cells keeps its place, unless the counts show that it has none.
    filled = np.unique(np.concatenate([table.filled for table in tables]))
    if all(not table.has_ids and len(table.rows) > filled[-1] for table in tables):
        return [table.take(filled) for table in tables]
    return [table.take(table.filled) for table in tables]


def assemble(choices: Sequence[Choice], missing: Missing = "error", by_position: bool = False) -> list[Any]:
    """Return a data frame for each choice, with their rows matched; or an array, for a file with no names at all."""
    tables = [choice.table for choice in choices]
    for table in tables:
        require_no_matrix(table.frame, table.path)
    frames = [variables(*choice[:4]) for choice in choices]
    gaps = [_gaps(choice, frame, missing) for choice, frame in zip(choices, frames, strict=True)]
    index, places = _matched(tables, missing)
    if not by_position and not tables[0].said.ids:
        parts = zip(tables, places, strict=True)
        require_same_order({table.path: _in_order(table.frame, rows) for table, rows in parts})
    has_gap = np.any([is_gap[rows] for is_gap, rows in zip(gaps, places, strict=True)], axis=0)
    if has_gap.any():
        fate = "dropped" if missing == "drop" else "filled with their column's mean"
        warn(f"{has_gap.sum()} of {len(has_gap)} rows have missing values, and were {fate}")
    kept = ~has_gap | (missing != "drop")

    def finished(choice: Choice, frame: pd.DataFrame, rows: np.ndarray) -> Any:
        table = choice.table
        # A named index tells `fit` that the rows have been paired.
        names = frame.index.names if table.has_ids else index.names
        frame = _in_order(frame, rows[kept]).set_axis(index[kept].set_names([name or "row" for name in names]))
        if table.matrix is not None:
            picked = table.matrix[rows[kept]]
            is_named = annotated.is_annotated(table.matrix)
            return annotated.Labelled.of(picked, frame.index, table.matrix.columns) if is_named else picked
        if has_gap[kept].any():
            frame = frame.fillna(choice.means or frame.mean(numeric_only=True))
        is_plain = all(dtype.kind == "f" for dtype in frame.dtypes) and frame.index.equals(pd.RangeIndex(len(frame)))
        return frame if table.has_header or choice.words == "any" or not is_plain else frame.to_numpy()

    return list(map(finished, choices, frames, places))


def _in_order(frame: pd.DataFrame, rows: np.ndarray) -> pd.DataFrame:
    return frame if np.array_equal(rows, np.arange(len(frame))) else frame.iloc[rows]


def _gaps(choice: Choice, frame: pd.DataFrame, missing: Missing) -> np.ndarray:
    """Say which rows have any. A column with no values does not count, since `fit` leaves it out."""
    is_gap, has_mean = frame.isna().to_numpy(bool), np.array([dtype.kind == "f" for dtype in frame.dtypes], bool)
    is_used = frame.columns.isin(choice.means) if choice.means else ~(is_gap.all(0) & has_mean) | is_gap.all()
    can_fill = has_mean & choice.can_fill
    is_fault = is_used & ((missing == "error") | ((missing == "mean") & ~can_fill))
    for row, j in np.argwhere(is_gap & is_fault)[:1]:
        cause = "a mean would leave Z's effect in" if has_mean[j] else "it has no mean"
        fix = "or use --missing drop or mean" if can_fill[j] else f"as {cause}, or use --missing drop"
        raise choice.table.complaint(row, frame.columns[j], f"is missing; fill it in, {fix}")
    return (is_gap & is_used).any(1)


def _matched(tables: list[Table], missing: Missing) -> tuple[pd.Index, list[np.ndarray]]:
    """Return the labels of the rows, and where each table has them."""
    for table in tables:
        require_ids(table)
    labels = [table.frame.index for table in tables if table.has_ids]
    if labels and _are_shuffled_positions(labels[0]):
        # A sorted frame keeps its row numbers. Only Parquet tells that a file without any was in their order.
        labels = [table.frame.index for table in tables if table.has_ids or table.path.lower().endswith(".parquet")]
    elif all(labels[0].equals(index) for index in labels):
        if len({len(table.rows) for table in tables}) > 1:
            counts = ", ".join(f"{table.path} has {len(table.rows)}" for table in tables)
            raise InputError(f"the row counts differ: {counts}; match the rows, join them with --id, or check --header")
        return (labels or [tables[0].frame.index])[0], [np.arange(len(tables[0].rows))] * len(tables)
    if len(labels) < len(tables):
        raise InputError("the row labels differ, and not every file has them; name the ids with --id, or say --id none")
    return ids.aligned(labels, missing == "drop")


def _are_shuffled_positions(labels: pd.Index) -> bool:
    """Say whether these are the numbers of the rows, as pandas or R counts them, in another order."""
    if labels.nlevels > 1 or labels.name or not labels.is_unique:
        return False
    positions = pd.RangeIndex(len(labels) + 1).astype(str)
    return labels.isin(positions).all() and not labels.astype(int).is_monotonic_increasing
