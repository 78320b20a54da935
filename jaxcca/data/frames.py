"""From tables to the rows of a fit: choosing columns, pairing the rows, and missing values."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, require_choice, warn
from jaxcca._core.types import StrPath
from jaxcca._inputs.cells import Missing
from jaxcca.data.delimited import Dialect
from jaxcca.data.tables import Table, open_table


class Choice(NamedTuple):
    """A table and the columns to take, by default all. Any `means` fill gaps, in place of the table's own.

    Those named as `categorical` are labels. So are "any" columns of `words`, or those whose words are "repeated".
    """

    table: Table
    columns: Sequence[str] | None = None
    words: str | None = None
    categorical: Sequence[str] = ()
    means: Mapping[str, float] | None = None
    is_given: bool = False  # then a mean in a gap would leave its effect in the views

    def read(self) -> pd.DataFrame:
        """Every row, with NaN in the gaps."""
        table, labels = self.table, {}
        names = [own for own in self.columns or table.columns if table.ids is None or own != table.ids.name]
        if not names and table.matrix is None:
            raise InputError(f"{table.path} has no columns to use; choose some")
        texts = {j for j, dtype in table.frame.dtypes.items() if dtype.kind == "O" and self.words}
        for name, j in ((own, table.columns[own]) for own in names):
            if name in self.categorical or (j in texts and table.is_words(j)):
                own = table.labels(j)
                if name in self.categorical or self.words == "any" or 2 * own.nunique() <= own.count():
                    stays_text = self.words == "any" and name not in self.categorical
                    labels[name] = own if stays_text else own.astype("category")
        numeric = [own for own in names if own not in labels]
        frame = table.numbers([table.columns[own] for own in numeric]).set_axis(numeric, axis=1)
        _check_for_total(table, frame.iloc[: table.rows[-1] + 1])
        return pd.concat([frame, pd.DataFrame(labels)], axis=1)[names] if labels else frame


def read_table(
    path: StrPath,
    *,
    id: str | None = None,
    categorical: Sequence[str] = (),
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    transpose: bool = False,
) -> Any:
    """Read a table as the command line does.

    Args:
        path: Delimited text, .xlsx, .parquet, .npy, .npz, .mat or .mtx. FILE:NAME picks a sheet or an array.
        id: The column that labels the rows. A first column with no heading does so anyway.
        categorical: Columns whose numbers are labels. Columns of words are labels anyway.
        header: Whether a first row of numbers is headings.
        delimiter: For a file that has several.
        decimal: "." or ",", for a file that does not show which.
        transpose: The samples are in the columns.

    Returns:
        A data frame, with the ids as its index and NaN in any gaps; or a SciPy array for a sparse file.
    """
    table = open_table(path, id, Dialect(header, delimiter, decimal))
    table = table.transposed() if transpose else table
    frame = Choice(table, None, "any", [name for own in categorical for name in expand(table, own)]).read()
    if table.ids is not None or id:
        return (frame.iloc[table.rows] if np.any(table.blank) else frame).set_axis(pd.Index(_ids(table, id)))
    return frame.iloc[: table.rows[-1] + 1] if table.matrix is None else table.matrix


def expand(table: Table, selection: str) -> list[str]:
    """Names or numbers from 1, with commas between. FIRST:LAST is a range. ! leaves one out; or all, if it is first."""
    names = list(table.columns)

    def position(item: str) -> int:
        if item not in names and not (item.isdecimal() and 1 <= int(item) <= len(names)):
            raise InputError(f"{table.path} has no column {item!r}; it has {', '.join(names[:20])}")
        return names.index(item) if item in names else int(item) - 1

    chosen: list[str] = []
    excluded: set[str] = set()
    for item in [selection] if selection in names else map(str.strip, selection.split(",")):
        plain = item if item in names else item.removeprefix("!")
        ends = sorted(map(position, [plain] if plain in names else plain.split(":", 1)))
        span = names[ends[0] : ends[-1] + 1]
        excluded.update(span) if plain != item or (excluded and not chosen) else chosen.extend(span)
    if not (left := [name for name in dict.fromkeys(chosen or names) if name not in excluded]):
        raise InputError(f"{selection} leaves no column of {table.path}; choose some")
    return left


def lie_across(table: Table, other: Table) -> int:
    """How sure it is that the `table` has a column for each of the `other`'s rows: 2 by name, and 1 by count."""
    if table.named and other.ids is not None:
        return 2 * int(2 * other.ids.isin(table.columns).sum() > other.ids.count())
    return int(0 <= table.width - len(other.rows) <= table.named and len(table.rows) != len(other.rows))


def assemble(choices: Sequence[Choice], key: str | None = None, missing: Missing = "error") -> list[Any]:
    """A data frame for each choice, with their rows matched; or an array, for a file with no names at all."""
    require_choice("missing", missing, ("error", "drop", "mean"))
    frames = [own.read() for own in choices]
    for choice, frame in zip(choices, frames, strict=True):
        _gaps(choice, frame, choice.table.rows, missing)
    index, rows = _paired([own.table for own in choices], key, missing)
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
        if choice.table.matrix is not None:
            return choice.table.matrix[part[~gaps | (missing != "drop")]]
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


def _ids(table: Table, key: str | None) -> pd.Series:
    if table.ids is None:
        raise InputError(f"{table.path} has no column {key!r}; it has {', '.join(list(table.columns)[:20])}")
    ids = table.ids.iloc[table.rows]
    for row in ids.index[ids.duplicated() | ids.isna()][: bool(key)]:
        raise table.complaint(row, table.columns.get(ids.name, 0), "is missing or repeated; give each row its own id")
    return ids


def _paired(tables: list[Table], key: str | None, missing: Missing) -> tuple[pd.Index, list[np.ndarray]]:
    """The rows' labels, and where each table has them."""
    rows, across = [own.rows for own in tables], [t.path for t in tables if any(lie_across(t, own) for own in tables)]
    hint = f"if the samples of {across[0]} are in its columns, pass --transpose; otherwise " if across else ""
    if hint and key and any(own.ids is None for own in tables):
        raise InputError(f"not every file has the column {key!r}; {hint}add it")
    ids = [pd.Index(_ids(own, key), name=key) for own in tables if key or own.ids is not None]
    if any(not own.equals(ids[0]) for own in ids):
        if len(ids) < len(tables) or not all(own.is_unique for own in ids):
            raise InputError(
                f"the files' row labels differ and cannot be aligned; {hint}give each the same unique labels"
            )
        common = functools.reduce(lambda a, b: a.intersection(b, sort=False), ids)
        lost = pd.Index(np.concatenate([own.difference(common) for own in ids])).unique()
        plain = lost.str.casefold().str.replace(r"[\W_]0$|[\W_]|^0+", "", regex=True)
        if len(alike := lost[plain == plain[plain.duplicated().argmax()]] if len(lost) else lost) > 1:
            raise InputError(
                f"the ids {alike[0]!r} and {alike[1]!r} differ only in spelling; write them alike in every file"
            )
        if len(lost) and (missing != "drop" or common.empty):
            raise InputError(
                f"{key or 'the row label'} {lost[0]!r} is not in every file; {hint}correct it, or use --missing drop"
            )
        if len(lost):
            warn(f"{len(lost)} row(s) were dropped as their {key or 'label'} is not in every file, first {lost[0]!r}")
        return common, [part[own.get_indexer(common)] for part, own in zip(rows, ids, strict=True)]
    # A row of empty cells keeps its place, unless the counts show that it has none.
    if not ids and min(len(own.frame) for own in tables) > max(part[-1] for part in rows):
        rows = [functools.reduce(np.union1d, rows)] * len(rows)
    if len(set(map(len, rows))) > 1:
        counts = ", ".join(f"{own.path} has {len(part)}" for own, part in zip(tables, rows, strict=True))
        raise InputError(
            f"the row counts differ: {counts}; {hint}match the rows, join them with --id, or check --header"
        )
    return ids[0] if ids else pd.Index(rows[0]), rows


def _check_for_total(table: Table, values: pd.DataFrame) -> None:
    """A real row can equal the sum of the others, so only its label makes sure."""
    last, total = np.nan_to_num(values.iloc[-1].to_numpy(float)), values.sum().to_numpy(float)
    if len(values) > 4 and last.any() and np.allclose(total - last, last, 1e-4, 0):
        if table.ids is not None and str(table.ids.dropna().iloc[-1]).lower().startswith(("total", "sum")):
            raise InputError(f"the last row of {table.path} is the total of the others; remove it")
        warn(f"the last row of {table.path} equals the sum of the others; if it is a total, remove it")
