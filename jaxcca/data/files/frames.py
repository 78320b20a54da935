"""Making a data frame of a `Table`: choosing its columns, and reading each as numbers or as labels."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files import codes, suspects
from jaxcca.data.files.layout import FileOptions
from jaxcca.data.files.tables import Table, open_table

Words = Literal["any", "repeated"] | None  # which columns of words are labels
Values = str | float | Sequence[str | float] | None  # of an option that takes one, several or none

_ADVICE = {
    suspects.SUMMARY: "remove the row (--drop-rows), or if it is a sample, rename it and move it in among the others",
    suspects.HEADINGS: "remove the row (--drop-rows), or if it is a sample, move it down",
    suspects.CODE: "declare it with --na {:.12g}, or if it is a true value, say --na none",
}
# `read_table` cannot know which columns will be used, so only a code that swamps one stops it. `fit` checks again.
_SWAMPING_SHARE = 0.5
_LISTED_COLUMNS = 20  # in a message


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
    options = FileOptions(
        split_names(id), header, delimiter, decimal, encoding, _as_strings(na), _as_strings(drop_rows)
    )
    try:
        table, names = orient_and_select(open_table(path, options), columns, transpose)
        require_ids(table)
        labels = select_columns(table.columns, categorical, table.path)
        frame = read_columns(table, names, "any", labels, _SWAMPING_SHARE)
    except InputError as error:
        if "--" not in str(error):  # a flag of the command
            raise
        raise InputError(f'{error}. In Python a flag is an argument: for --na none, pass na="none"') from None
    if table.matrix is not None:
        return table.matrix
    if not len(frame):
        return frame
    return frame.iloc[: table.filled[-1] + 1]  # without the blank rows at the end


def read_columns(
    table: Table,
    names: Sequence[str],
    words: Words = None,
    categorical: Sequence[str] = (),
    least_share: float = codes.TELLING_SHARE,
) -> pd.DataFrame:
    """Return these columns as a data frame, and stop at any cell that is no measurement.

    A column holds labels if it is `categorical` or has such `words`. Any other holds numbers, with NaN in its gaps.
    """
    names = [name for name in names if name not in table.keys or name in categorical]
    if not names and table.matrix is None:
        raise InputError(f"{table.path} has no columns to use; choose some")
    labels = _read_labels(table, names, words, categorical)
    frame = table.numbers([name for name in names if name not in labels])

    may_have_codes = "none" not in table.options.na
    suspect = suspects.first_suspect(frame, suspects.row_names(table.frame), least_share if may_have_codes else None)
    if suspect:
        row, column, cause = suspect
        advice = _ADVICE[cause].format(frame.iloc[row, column])
        raise table.cell_error(row, frame.columns[column], f"{cause}; {advice}")
    if labels:
        frame = pd.concat([frame, *labels.values()], axis=1)[names]
    frame.attrs = {} if may_have_codes else dict(codes.NO_CODES)
    return frame


def _read_labels(table: Table, names: list[str], words: Words, categorical: Sequence[str]) -> dict[str, pd.Series]:
    """Return the columns among `names` that hold labels."""
    declared = set(categorical)
    candidates = set(categorical)
    if words:
        for name, dtype in table.frame.select_dtypes(exclude=["number", "bool"]).dtypes.items():
            candidates.add(name)
            # In a view, an ordered category may be a rating, whose numbers are meant.
            if isinstance(dtype, pd.CategoricalDtype) and (words == "any" or not dtype.ordered):
                declared.add(name)
    labels = {}
    for name in candidates.intersection(names):
        if name not in declared and not table.is_words(name):
            continue
        cells = table.labels(name, table.options.na)
        if name in declared or (words == "repeated" and 2 * cells.nunique() <= cells.count()):
            labels[name] = cells.astype("category")
        elif words == "any":
            labels[name] = cells
    return labels


def _as_strings(values: Any) -> list[str]:
    """Return `Values` as a list."""
    if values is None:
        return []
    return [str(values)] if np.isscalar(values) else list(map(str, values))


def split_names(lists: Values) -> list[str]:
    """Split lists that have commas between. A name may have a comma of its own, so each list is kept whole too."""
    return [name.strip() for text in _as_strings(lists) for name in (*text.split(","), text)]


def orient_and_select(table: Table, selections: Values, transpose: bool) -> tuple[Table, list[str]]:
    """Return the table with its samples in rows, and the names of its chosen columns.

    The selections name the file's own columns if they can, and otherwise those that the transpose makes.
    """
    try:
        names = select_columns(table.columns, selections, table.path)
    except InputError:
        if not transpose:
            raise
        table = table.transposed(table.variables)
        return table, select_columns(table.columns, selections, table.path)
    if not names:
        names = table.variables
    if transpose:
        table = table.transposed(names)
        names = table.variables
    return table, names


def select_columns(names: list[str], selections: Values, path: str) -> list[str]:
    """Return the names that one or several selections pick.

    A selection lists names or numbers from 1, with commas between. FIRST:LAST is a range. ! leaves an item out, or
    the whole list if it comes first. A name that has one of these marks in it is taken as it stands.
    """
    picked = []
    for selection in _as_strings(selections):
        items = [selection] if selection in names else [item.strip() for item in selection.split(",")]
        chosen: list[str] = []
        excluded: set[str] = set()
        for item in items:
            if item.startswith("!") and item not in names:
                excluded.update(_columns_in_range(names, item[1:], path))
            elif excluded and not chosen:
                excluded.update(_columns_in_range(names, item, path))
            else:
                chosen += _columns_in_range(names, item, path)
        if not chosen:
            chosen = names
        picked += [name for name in chosen if name not in excluded]
        if not picked:
            raise InputError(f"{selection} leaves no column of {path}; choose some")
    return list(dict.fromkeys(picked))


def _columns_in_range(names: list[str], item: str, path: str) -> list[str]:
    """Return the columns that a name, a number from 1 or FIRST:LAST stands for."""
    if item in names:
        return [item]
    positions = []
    for end in item.split(":", 1):
        if end in names:
            positions.append(names.index(end))
        elif end.isdecimal() and 1 <= int(end) <= len(names):
            positions.append(int(end) - 1)
        else:
            raise _no_column_error(path, end, names)
    return names[min(positions) : max(positions) + 1]


def _no_column_error(path: str, name: str, names: list[str]) -> InputError:
    return InputError(f"{path} has no column {name!r}; it has {', '.join(names[:_LISTED_COLUMNS])}")


def require_ids(table: Table) -> None:
    """Require an id of its own for each row, if the user has named the ids."""
    if not table.options.ids:
        return
    if not table.has_ids:
        raise _no_column_error(table.path, table.options.ids[0], table.variables)
    ids = table.frame.index
    is_missing = ids.get_level_values(0).isna()
    # This takes 0.05 s for 500,000 ids, and `duplicated` takes 0.12 s.
    has_repeats = len(ids.to_flat_index().array.unique()) < len(ids)
    if is_missing.any() or has_repeats:
        row = (is_missing | ids.duplicated()).argmax()
        raise table.row_error(
            row,
            f"the id {ids[row]!r} is missing or repeated; give each row its own, or name several columns, "
            "as in --id subject,visit",
        )
