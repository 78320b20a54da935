"""From a table to a data frame: choosing its columns, and reading each as numbers or as labels."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files import codes, suspects
from jaxcca.data.files.delimited import Format
from jaxcca.data.files.tables import Table, open_table

Words = Literal["any", "repeated"] | None  # which columns of words are labels

_WAYS_OUT = {
    suspects.SUMMARY: "remove the row (--drop-rows), or if it is a sample, rename it and move it in among the others",
    suspects.HEADINGS: "remove the row (--drop-rows), or if it is a sample, move it down",
    suspects.CODE: "declare it with --na {:.12g}, or if it is a true value, say --na none",
}


def variables(
    table: Table,
    names: Sequence[str],
    words: Words = None,
    categorical: Sequence[str] = (),
    least_share: float = codes.TELLING_SHARE,
) -> pd.DataFrame:
    """Read columns as labels if they are `categorical` or such `words`, and otherwise as numbers with NaN in gaps."""
    names = [name for name in names if name not in table.keys or name in categorical]
    if not names and table.matrix is None:
        raise InputError(f"{table.path} has no columns to use; choose some")
    texts = table.frame.select_dtypes(exclude=["number", "bool"]).dtypes
    labels = {}
    for name in {*categorical, *(texts.index if words else ())}.intersection(names):
        is_category = isinstance(texts.get(name), pd.CategoricalDtype) and (words == "any" or not texts[name].ordered)
        is_declared = is_category or name in categorical
        if is_declared or table.is_words(name):
            cells = table.labels(name, table.said.na)
            if is_declared or (words == "repeated" and 2 * cells.nunique() <= cells.count()):
                labels[name] = cells.astype("category")
            elif words == "any":
                labels[name] = cells
    frame = table.numbers([name for name in names if name not in labels])
    has_codes = "none" not in table.said.na
    if suspect := suspects.first_suspect(frame, suspects.row_names(table.frame), least_share if has_codes else None):
        row, column, cause = suspect
        way_out = _WAYS_OUT[cause].format(frame.iloc[row, column])
        raise table.complaint(row, frame.columns[column], f"{cause}; {way_out}")
    frame = pd.concat([frame, *labels.values()], axis=1)[names] if labels else frame
    frame.attrs = {} if has_codes else dict(codes.NO_CODES)
    return frame


def read_table(
    path: StrPath,
    *,
    id: str | Sequence[str] = (),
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
        path: Delimited text, a workbook, or a file of Stata, SAS, SPSS, R, MATLAB, NumPy, Parquet, Matrix Market or
            AnnData. FILE:NAME picks a part of the file.
        id: The column or columns that label the rows. A first column with no heading does so anyway.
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
    said = Format(listed(id), header, delimiter, decimal, encoding, _each(na), _each(drop_rows))
    try:
        table, names = selected(open_table(path, said), columns, transpose)
        require_ids(table)
        labels = expand(table.frame.columns.tolist(), categorical, table.path)
        # A column may never be used, so only a code that swamps it stops here. `fit` checks those that it gets.
        frame = variables(table, names, "any", labels, least_share=0.5)
    except InputError as error:
        if "--" not in str(error):  # a flag of the command
            raise
        raise InputError(f'{error}. In Python a flag is an argument: for --na none, pass na="none"') from None
    if table.matrix is not None:
        return table.matrix
    return frame.iloc[: table.filled[-1] + 1] if len(frame) else frame


def _each(values: Any) -> list[str]:
    return [] if values is None else list(map(str, [values] if np.isscalar(values) else values))


def listed(names: Any) -> list[str]:
    """Split lists that have commas between. A name may have a comma of its own, so each list is kept whole too."""
    return [name.strip() for text in _each(names) for name in (*text.split(","), text)]


def selected(table: Table, selection: Any, transpose: bool) -> tuple[Table, list[str]]:
    """Return the table with its samples in rows, and its chosen columns, which are the file's if they can be."""
    try:
        names = expand(table.frame.columns.tolist(), selection, table.path) or table.variables
    except InputError:
        if not transpose:
            raise
        return selected(table.transposed(), selection, False)
    return selected(table.transposed(names), None, False) if transpose else (table, names)


def expand(names: list[str], selections: Any, path: str) -> list[str]:
    """Return the names that one or several selections pick.

    A selection lists names or numbers from 1, with commas between. FIRST:LAST is a range. ! leaves an item out, or
    the whole list if it comes first.
    """

    def position(item: str) -> int:
        if item not in names and not (item.isdecimal() and 1 <= int(item) <= len(names)):
            raise InputError(f"{path} has no column {item!r}; it has {', '.join(names[:20])}")
        return names.index(item) if item in names else int(item) - 1

    picked = []
    for selection in _each(selections):
        chosen: list[str] = []
        excluded: set[str] = set()
        for item in [selection] if selection in names else map(str.strip, selection.split(",")):
            plain = item if item in names else item.removeprefix("!")
            ends = sorted(map(position, [plain] if plain in names else plain.split(":", 1)))
            span = names[ends[0] : ends[-1] + 1]
            if plain != item or (excluded and not chosen):
                excluded.update(span)
            else:
                chosen += span
        picked += [name for name in chosen or names if name not in excluded]
        if not picked:
            raise InputError(f"{selection} leaves no column of {path}; choose some")
    return list(dict.fromkeys(picked))


def require_ids(table: Table) -> None:
    """Require an id of its own for each row, if the user has named the ids."""
    ids = table.frame.index
    if not table.said.ids:
        return
    if not table.has_ids:
        raise InputError(f"{table.path} has no column {table.said.ids[0]!r}; it has {', '.join(table.variables[:20])}")
    is_wrong = ids.get_level_values(0).isna()
    if is_wrong.any() or len(ids.to_flat_index().array.unique()) < len(ids):
        is_wrong |= ids.duplicated()
        raise InputError(
            f"{table.place(is_wrong.argmax())[0]}: the id {ids[is_wrong][0]!r} is missing or "
            "repeated; give each row its own, or name several columns, as in --id subject,visit"
        )
