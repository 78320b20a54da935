"""From a table to a data frame: choosing its columns, and reading each as numbers or as labels."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca._inputs.suspects import NO_CODES, first_suspect
from jaxcca.data.delimited import Format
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
        table = self.table
        names = [name for name in self.columns or table.columns if name not in table.keys or name in self.categorical]
        if not names and table.matrix is None:
            raise InputError(f"{table.path} has no columns to use; choose some")
        types = table.text.types if table.text else ()
        declared = {j for j, kind in enumerate(types) if kind.lower() == "categorical" and self.words}
        dtypes, labels, is_any = table.frame.dtypes.to_numpy(), {}, self.words == "any"
        for name, j in ((name, table.columns[name]) for name in names):
            is_category = self.words and isinstance(dtypes[j], pd.CategoricalDtype)
            if name in self.categorical or j in declared or (is_category and (is_any or not dtypes[j].ordered)):
                labels[name] = table.labels(j).astype("category")
            elif self.words and dtypes[j].kind == "O" and table.is_words(j):
                words = table.labels(j)
                if is_any or 2 * words.nunique() <= words.count():
                    labels[name] = words if is_any else words.astype("category")
        numeric = [name for name in names if name not in labels]
        frame = table.numbers(columns := [table.columns[name] for name in numeric]).set_axis(numeric, axis=1)
        first = next((j for j in table.columns.values() if dtypes[j].kind == "O"), None)
        row_names = table.ids if table.ids is not None or first is None else table.frame[first]
        samples = frame if row_names is None else frame.set_axis(row_names)
        if suspect := first_suspect(samples.iloc[table.rows] if table.blank else samples, "none" not in table.said.na):
            raise table.complaint(table.rows[suspect.row], columns[suspect.column], suspect.complaint)
        frame = pd.concat([frame, pd.DataFrame(labels)], axis=1)[names] if labels else frame
        frame.attrs |= {NO_CODES: True} if "none" in table.said.na else {}
        return frame.reset_index(drop=True)


def read_table(
    path: StrPath,
    *,
    id: str | None = None,
    columns: str | Sequence[str] | None = None,
    categorical: Sequence[str] = (),
    header: bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    na: str | float | Sequence[str | float] = (),
    drop_rows: str | Sequence[str] = (),
    transpose: bool = False,
) -> Any:
    """Read a table as the command line does.

    Args:
        path: Delimited text, .xlsx, .parquet, .npy, .npz, .mat, .mtx or .h5ad. FILE:NAME picks a part of the file.
        id: The column that labels the rows. A first column with no heading does so anyway.
        columns: Those to take, as in "age,sex", "Read:Science" or "!notes". They are chosen before any transpose.
        categorical: Columns whose numbers are labels. Columns of words are labels anyway.
        header: Whether a first row of numbers is headings.
        delimiter: For a file that has several.
        decimal: "." or ",", for a file that does not show which.
        encoding: For text that is not Unicode, such as "cp1251".
        na: Words or numbers that stand for a missing value. "none" says that no number does.
        drop_rows: Labels of rows to leave out, such as "Total".
        transpose: The samples are in the columns.

    Returns:
        A data frame, with the ids as its index and NaN in any gaps; or a SciPy array for a sparse file.
    """
    lists: Any = (na, drop_rows, columns or (), categorical)
    codes, dropped, selections, categorical = ([str(own)] if np.isscalar(own) else list(own) for own in lists)
    table = open_table(path, id, Format(header, delimiter, decimal, encoding, codes, dropped))
    table, names = selected(table, selections, transpose)
    frame = Choice(table, names, "any", [name for own in categorical for name in expand(table, own)]).read()
    if table.ids is not None or id:
        return (frame.iloc[table.rows] if table.blank else frame).set_axis(row_labels(table, id))
    return frame.iloc[: table.rows[-1] + 1] if table.matrix is None else table.matrix


def selected(table: Table, selections: Sequence[str], transpose: bool) -> tuple[Table, list[str] | None]:
    """The table with its samples in rows, and its chosen columns. A choice is of the file's columns, if it can be."""
    try:
        names = [name for selection in selections for name in expand(table, selection)] or None
    except InputError:
        if not transpose:
            raise
        return selected(table.transposed(), selections, False)
    return (table.transposed(names), None) if transpose else (table, names)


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


def row_labels(table: Table, key: str | None) -> pd.Index:
    """Of the rows that are not blank. Those that the user names as the `key` must be unique."""
    if table.ids is None:
        raise InputError(f"{table.path} has no column {key!r}; it has {', '.join(list(table.columns)[:20])}")
    ids = table.ids[table.rows] if table.blank else table.ids
    if key and ids.nlevels == 1 and (ids.hasnans or len(ids.array.unique()) < len(ids)):
        row, column = table.rows[(ids.duplicated() | ids.isna()).argmax()], table.columns.get(ids.name, 0)
        raise table.complaint(row, column, "is missing or repeated; give each row its own id")
    return ids
