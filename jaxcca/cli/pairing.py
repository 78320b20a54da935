"""From several tables to the rows of a fit: which way they lie, which rows match, and missing values."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, require_choice, warn
from jaxcca._inputs import annotated, ids
from jaxcca._inputs.cells import Missing
from jaxcca.data.frames import Choice, row_labels
from jaxcca.data.tables import Table


def lie_across(table: Table, other: Table) -> int:
    """How sure it is that the `table` has a column for each of the `other`'s rows: 2 by name, and 1 by count."""
    if table.named and (other.ids is not None or (other.columns and other.is_words(0))):
        labels = other.labels(0) if other.ids is None else other.ids.get_level_values(0)
        return 2 * int(2 * labels.isin(table.columns).sum() > labels.notna().sum())
    width = len(table.samples()) if table.matrix is None else table.matrix.shape[1]
    return int(0 <= width - len(other.rows) <= table.named and len(table.rows) != len(other.rows))


def joined(tables: Mapping[Any, Table], key: str | None) -> dict[Any, Table]:
    """Each with any column of ids that it shares with another as its row labels, unless it has the `key`."""
    keys = ids.shared_ids({name: _named_frame(table, table.rows) for name, table in tables.items() if table.named})
    keys = {name: column for name, column in keys.items() if not key or tables[name].ids is None}
    return {name: table.keyed([keys[name]]) if name in keys else table for name, table in tables.items()}


def _named_frame(table: Table, rows: np.ndarray) -> pd.DataFrame:
    """The columns that may be ids. The first two are always there, since their places count."""
    dtypes, columns = table.frame.dtypes.to_numpy(), {name: table.columns[name] for name in table.variables}
    names = [
        name for i, (name, j) in enumerate(columns.items()) if i < 2 or dtypes[j].kind == "O" or ids.is_id_name(name)
    ]
    frame = table.frame[[columns[name] for name in names]].set_axis(names, axis=1)
    return (frame if table.ids is None else frame.set_axis(table.ids)).iloc[rows]


def assemble(choices: Sequence[Choice], key: str | None = None, missing: Missing = "error") -> list[Any]:
    """A data frame for each choice, with their rows matched; or an array, for a file with no names at all."""
    require_choice("missing", missing, ("error", "drop", "mean"))
    tables = [own.table for own in choices]
    try:
        return _assembled(choices, key, missing)
    except InputError as error:
        for table in [table for table in tables if any(lie_across(table, other) for other in tables)][:1]:
            error.add_note(f"If the samples of {table.path} are in its columns, pass --transpose.")
        raise


def _assembled(choices: Sequence[Choice], key: str | None, missing: Missing) -> list[Any]:
    frames = [own.read() for own in choices]
    for choice, frame in zip(choices, frames, strict=True):
        _gaps(choice, frame, choice.table.rows, missing)
    index, rows = _paired(tables := [own.table for own in choices], key, missing)
    if not key:
        named = [(table, part) for table, part in zip(tables, rows, strict=True) if table.named]
        ids.require_same_order({table.path: _named_frame(table, part) for table, part in named})
    gaps = np.any([_gaps(*each, missing) for each in zip(choices, frames, rows, strict=True)], axis=0)
    frames = [frame.iloc[own].set_axis(index) for frame, own in zip(frames, rows, strict=True)]
    if gaps.any():
        fate = "dropped" if missing == "drop" else "filled with their column's mean"
        warn(f"{gaps.sum()} of {len(gaps)} rows have missing values, and were {fate}")
        frames = [
            f[~gaps] if missing == "drop" else f.fillna(c.means or f.mean(numeric_only=True))
            for f, c in zip(frames, choices, strict=True)
        ]

    def finished(frame: pd.DataFrame, choice: Choice, part: np.ndarray) -> Any:
        if (matrix := choice.table.matrix) is not None:
            picked = matrix[part[~gaps | (missing != "drop")]]
            return (
                annotated.Labelled.of(picked, frame.index, matrix.columns) if annotated.is_annotated(matrix) else picked
            )
        is_plain = all(dtype.kind == "f" for dtype in frame.dtypes) and frame.index.equals(pd.RangeIndex(len(frame)))
        return frame if choice.table.named or choice.words == "any" or not is_plain else frame.to_numpy()

    return list(map(finished, frames, choices, rows))


def _gaps(choice: Choice, frame: pd.DataFrame, rows: np.ndarray, missing: Missing) -> np.ndarray:
    """Which of the rows have any. A column with no values does not count, since `fit` leaves it out."""
    is_gap, has_mean = frame.isna().to_numpy(bool)[rows], np.array([own.kind == "f" for own in frame.dtypes], bool)
    is_gap &= frame.columns.isin(choice.means) if choice.means else ~(is_gap.all(0) & has_mean) | is_gap.all()
    can_fill = has_mean & (not choice.is_given)
    for row, j in np.argwhere(is_gap & (missing == "error" or (missing == "mean") & ~can_fill))[:1]:
        cause = "a mean would leave Z's effect in" if has_mean[j] else "it has no mean"
        fix = "or use --missing drop or mean" if can_fill[j] else f"as {cause}, or use --missing drop"
        raise choice.table.complaint(
            rows[row], choice.table.columns[frame.columns[j]], f"is missing; fill it in, {fix}"
        )
    return is_gap.any(1)


def _are_shuffled_positions(labels: pd.Index) -> bool:
    positions = pd.RangeIndex(len(labels)).astype(str)
    return labels.nlevels == 1 and labels.is_unique and labels.isin(positions).all() and (labels != positions).any()


def _paired(tables: list[Table], key: str | None, missing: Missing) -> tuple[pd.Index, list[np.ndarray]]:
    """The rows' labels, and where each table has them."""
    rows = [own.rows for own in tables]
    labels = [row_labels(own, key) if key or own.ids is not None else None for own in tables]
    known = [own.rename(key) if key and own.nlevels == 1 else own for own in labels if own is not None]
    if known and not any(own.name for own in known) and _are_shuffled_positions(known[0]):
        # A sorted frame keeps its row numbers. Only Parquet tells that a file without any was in their order.
        in_order = known[0][np.argsort(known[0].astype(int))]
        is_parquet = [table.path.lower().endswith(".parquet") and len(table.rows) == len(in_order) for table in tables]
        known = [in_order if own is None and is_so else own for own, is_so in zip(labels, is_parquet, strict=True)]
    if any(own is None or not own.equals(known[0]) for own in known):
        if len(known) < len(tables) or any(own is None for own in known):
            raise InputError("the row labels differ, and not every file has them; give each the same labels")
        common, places = ids.aligned(known, missing == "drop")
        return common, [part[own] for part, own in zip(rows, places, strict=True)]
    # A row of empty cells keeps its place, unless the counts show that it has none.
    if not known and min(len(own.frame) for own in tables) > max(part[-1] for part in rows):
        rows = [np.unique(np.concatenate(rows))] * len(rows)
    if len(set(map(len, rows))) > 1:
        counts = ", ".join(f"{own.path} has {len(part)}" for own, part in zip(tables, rows, strict=True))
        raise InputError(f"the row counts differ: {counts}; match the rows, join them with --id, or check --header")
    return known[0] if known else pd.Index(rows[0]), rows
