"""Opening a file of any kind as a `Table`, which keeps each cell's place in the file so that errors can name it."""

import dataclasses
import io
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.types import Matrix, RowNumbers, StrPath
from jaxcca.data.files import formats
from jaxcca.data.files.codes import column_blocks
from jaxcca.data.files.delimited import DelimitedFile, GctCounts, column_names
from jaxcca.data.files.layout import FileOptions
from jaxcca.data.files.lines import file_and_part, opener
from jaxcca.data.files.numerals import decimal_mark, parse_numbers
from jaxcca.data.tables.forms import is_annotated
from jaxcca.data.tables.ids import as_text, is_id_name
from jaxcca.data.tables.spelling import NO_LABEL, NO_NUMBER, are_numbers, is_number, is_word

_TEXT = pd.StringDtype(na_value=np.nan)
_DELIMITER_NAMES = {None: "", "tab": "\t", r"\t": "\t", "space": " "}
_GENE_POSITION = ["Chr", "Start", "End", "Strand", "Length"]  # featureCounts puts these after an id or two
_QUOTED_CHARACTERS = 80  # of a cell in a message


@dataclasses.dataclass
class Table:
    """The cells of a file, and where each of them stands in it."""

    path: str
    frame: pd.DataFrame  # its index is the rows' ids as text, or else their positions
    row_numbers: RowNumbers  # of each row in the file, from 0
    options: FileOptions
    has_header: bool
    text: DelimitedFile | None = None
    blank_rows: Sequence[int] = ()  # the numbers of those that have only empty cells
    keys: Sequence[str] = ()  # columns that name or describe the rows, and so are no variables
    matrix: sparse.csr_array | None = None  # in place of the frame's columns, for a sparse file

    @property
    def n_rows(self) -> int:
        return len(self.row_numbers)

    @property
    def has_ids(self) -> bool:
        return self.frame.index.dtype.kind == "O"

    @property
    def columns(self) -> list[str]:
        return self.frame.columns.tolist()

    @property
    def variables(self) -> list[str]:
        """The columns that are no keys."""
        return [name for name in self.columns if name not in self.keys]

    @property
    def filled(self) -> RowNumbers:
        """The positions of the rows that are not blank."""
        return np.flatnonzero(~np.isin(self.row_numbers, self.blank_rows))

    def replace(self, **fields: Any) -> "Table":
        return dataclasses.replace(self, **fields)

    def take(self, positions: RowNumbers) -> "Table":
        """Return the rows at these rising positions."""
        if len(positions) == self.n_rows:
            return self
        return self.replace(frame=self.frame.iloc[positions], row_numbers=self.row_numbers[positions])

    def without_blanks(self) -> "Table":
        return self.take(self.filled)

    def without_rows(self, labels: Sequence[str]) -> "Table":
        """Drop the rows that start with one of these labels, in any letter case."""
        starts = self.frame.index.get_level_values(0) if self.has_ids else self.labels(self.columns[0])
        is_dropped = starts.str.casefold().isin([label.strip().casefold() for label in labels])
        return self.take(np.flatnonzero(~is_dropped))

    def with_ids(self, keys: Sequence[str]) -> "Table":
        """Label the rows by these columns. Blank rows go, since no row is then paired by its position."""
        frame = self.frame.set_index([self.labels(name) for name in keys])
        return self.replace(frame=frame, keys=[*self.keys, *keys]).without_blanks()

    def with_row_names(self) -> "Table":
        """Take a first column of names as the ids, if there are none yet."""
        if not self.has_ids and self.variables:
            first = self.variables[0]
            if is_id_name(first) or self.is_words(first):
                return self.with_ids([first])
        return self.without_blanks()

    def _as_written(self, names: list[str]) -> list[pd.Series]:
        """Return columns as the text that stands in the file, so that 007 stays as it is."""
        columns = [self.frame[name] for name in names]
        if all(column.dtype == _TEXT for column in columns):
            return columns
        if self.text:
            frame = self.text.parse(usecols=names, dtype=_TEXT)
            frame = frame.loc[self.row_numbers].set_axis(self.frame.index)
            return [frame[name] for name in names]
        return [as_text(pd.Index(column)).to_series(self.frame.index).astype(_TEXT) for column in columns]

    def labels(self, name: str, na: Sequence[str] = ()) -> pd.Series:
        """Return a column as text, with NaN in its gaps and for the words `na`."""
        cells = self._as_written([name])[0].str.strip()
        return cells.mask(cells.str.lower().isin(NO_LABEL.union(na)))

    def is_words(self, name: str) -> bool:
        """Say whether a column holds words, as against numbers with a few mistakes among them."""
        cells = self.frame[name]
        return cells.dtype.kind == "O" and not are_numbers(cells.dropna().unique(), NO_NUMBER.union(self.options.na))

    def numbers(self, names: list[str]) -> pd.DataFrame:
        """Return columns as floats, with NaN in the gaps. Any other cell that is no number is an error."""
        frame = self.frame[names]
        unparsed = [name for name, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]
        if unparsed:
            frame = pd.concat([frame.drop(columns=unparsed), self._parse(unparsed)], axis=1)[names]
        frame = frame.astype(float)  # which copies only the columns that are not floats yet
        for start, values in column_blocks(frame):
            if np.isinf(values).any():
                row, column = np.argwhere(np.isinf(values))[0]
                name = names[start + column]
                if self.is_words(name):
                    fix = "leave it out with --columns-a or -b, or join on it with --id; or say --categorical or --text"
                else:
                    fix = "correct it, or say --na, --categorical, or for a thousands separator or a comma --decimal"
                raise self.cell_error(row, name, f"is not a finite number; {fix}")
        codes = [float(code) for code in self.options.na if re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", code)]
        if not codes:
            return frame
        return frame.mask(frame.isin([*codes, *np.array(codes, np.float32)]))  # the file may have stored float32

    def _parse(self, names: list[str]) -> pd.DataFrame:
        """Read the columns that pandas left as text. A cell that is no number becomes infinite."""
        cells = np.column_stack([column.to_numpy(object, na_value="") for column in self._as_written(names)])
        mark = self.text.decimal if self.text else "."
        if self.text and mark is None:  # the first rows did not show it
            mark = decimal_mark(cells.T.tolist(), self.text.delimiter, self.options.decimal, self.path)
        is_stated = mark == self.options.decimal
        values = parse_numbers(cells, mark if mark else ".", is_stated, NO_NUMBER.union(self.options.na))
        return pd.DataFrame(values, self.frame.index, names)

    def locate(self, row: int) -> tuple[str, dict[str, object]]:
        """Return where a row stands in the file, and its cells as they are written there."""
        number = self.row_numbers[row]
        if not self.text:
            return f"{self.path}, row {number + 1}", self.frame.iloc[row].to_dict()
        _, line, cells = next(self.text.rows({number}))
        return f"{self.path}, line {line}", dict(itertools.zip_longest(self.text.names, cells, fillvalue=""))

    def row_error(self, row: int, message: str) -> InputError:
        """Return an error that starts with the place of a row."""
        place, _ = self.locate(row)
        return InputError(f"{place}: {message}")

    def cell_error(self, row: int, name: str, message: str) -> InputError:
        """Return an error that starts with the place and the value of a cell."""
        place, cells = self.locate(row)
        number = list(cells).index(name) + 1
        heading = f" ({name})" if self.has_header else ""
        return InputError(f"{place}, column {number}{heading}: {str(cells[name])[:_QUOTED_CHARACTERS]!r} {message}")

    def sample_columns(self, chosen: list[str]) -> list[str]:
        """Return the chosen columns that a transpose would make rows of.

        Those with no number describe the rows, as a taxonomy does.
        """
        annotations = {*self.with_row_names().keys, "Description"}
        for name, cells in self.frame.select_dtypes(exclude=["number", "bool"]).items():
            if not any(is_number(str(cell)) for cell in cells):
                annotations.add(name)
        return [name for name in chosen if name not in annotations]

    def transposed(self, chosen: list[str]) -> "Table":
        """Return the table whose rows are the samples among the chosen columns."""
        path = f"{self.path} (transposed)"
        options = self.options._replace(drop_rows=())
        if self.matrix is not None:
            return table_of_array(path, self.matrix.T, options)
        samples = self.sample_columns(chosen)
        if not samples:
            raise InputError(f"{self.path} has no columns of numbers to transpose; choose some")
        table = self.with_row_names()
        frame = table.numbers(samples).T
        if not self.has_header:
            frame = frame.reset_index(drop=True)
        return _table_of_frame(path, frame, options, has_header=table.has_ids)

    def __str__(self) -> str:
        width = len(self.variables) if self.matrix is None else self.matrix.shape[1]
        header = "a header" if self.has_header else "no header"
        id_names = ", ".join(filter(None, self.frame.index.names))
        if not self.has_ids:
            ids = "no ids"
        elif id_names:
            ids = f"ids from {id_names}"
        else:
            ids = "ids from the row labels"
        return f"{self.path}: {len(self.filled):,} rows, {width:,} columns, {header}, {ids}"


def is_table(path: StrPath) -> bool:
    """Say whether a path has the suffix of a table, as against one of sentences."""
    file, _ = file_and_part(path)
    return formats.suffix(file) in (".csv", ".tsv", ".gct", *formats.READERS)


def open_table(path: StrPath, options: FileOptions) -> Table:
    """Read a file, or the sheet, array, layer or object of it that FILE:NAME picks."""
    require_choice("decimal", options.decimal, (None, ".", ","))
    delimiter = _DELIMITER_NAMES.get(options.delimiter, str(options.delimiter))
    if not re.fullmatch(r'[^\w"\r\n]?', delimiter) or not delimiter.isascii():
        raise InputError(f"delimiter={delimiter!r} is not valid; give one mark of punctuation, tab or space")
    options = options._replace(delimiter=delimiter, na=[code.strip().lower() for code in options.na])

    table = _read_cells(str(path), options)
    keys = options.ids_among(table.columns)
    if keys:
        table = table.with_ids(keys)
    if set(_GENE_POSITION).issubset(table.columns[: 2 + len(_GENE_POSITION)]):
        table.keys = [*table.keys, *_GENE_POSITION]
    if options.drop_rows and table.matrix is None:
        table = table.without_rows(options.drop_rows)
    return table


def _read_cells(path: str, options: FileOptions) -> Table:
    """Read a file by the reader of its format."""
    file, part = file_and_part(path)
    source = opener(file)
    kind = formats.recognise(file, source)
    if not kind:
        return _table_of_text(DelimitedFile(path, source, options))
    contents = formats.read(source, file, kind, part)
    if kind in (".xlsx", ".xls"):  # a sheet may have titles and blank rows, as text may
        cells = contents.to_csv(header=False, index=False).encode()
        options = options._replace(delimiter=",", encoding=None)
        return _table_of_text(DelimitedFile(path, lambda: io.BytesIO(cells), options))
    if isinstance(contents, pd.DataFrame):
        return _table_of_frame(path, contents, options)
    return table_of_array(path, contents, options)


def _table_of_text(text: DelimitedFile) -> Table:
    """Parse the rows, leave out the comments, and take any row labels as the ids."""
    # Numeric ids are kept as text at once, to save reading the file again.
    ids = {*text.options.ids_among(text.header), ""}
    first_row = zip(text.names, text.first_row, strict=False)
    frame = text.parse(converters={name: str for name, cell in first_row if name in ids and not is_word(cell)})
    blanks, comments = text.blanks_and_comments(frame)
    row_numbers = np.delete(frame.index, comments)
    if comments:
        frame = frame.drop(comments).reset_index(drop=True)
    table = Table(text.path, frame, row_numbers, text.options, bool(text.header), text, blanks)

    for name, kind in zip(text.names, text.qiime_types, strict=False):
        if kind.lower() == "categorical":
            frame[name] = table.labels(name).astype("category")
    # A separator at either end of each line leaves a column with no heading and no cells.
    for name, heading, cell in itertools.zip_longest(text.names, text.header, text.first_row):
        if not heading and not cell and frame[name].replace("", None).isna().all():
            del frame[name]
    if text.gct:
        return _as_gct(table.with_ids(text.names[:1]), text.gct)
    if "" in frame:
        table = table.with_ids([""])
        table.frame = table.frame.drop(columns="").rename_axis(None)
    return table


def _as_gct(table: Table, counts: GctCounts) -> Table:
    """Check the size that a GCT file states, and set its annotating columns aside."""
    n_keys = 1 + counts.annotating_columns
    if table.frame.shape != (counts.rows, n_keys + counts.samples):
        raise InputError(
            f"{table.path} does not have the {counts.rows:,} rows of {counts.samples:,} samples that its line 2 "
            "states; it may be cut short, so copy it again, or correct that line"
        )
    return table.replace(keys=table.columns[:n_keys])


def _table_of_frame(path: str, frame: pd.DataFrame, options: FileOptions, has_header: bool = True) -> Table:
    """Return the table of a data frame. Any index but the default one labels the rows."""
    if isinstance(frame.columns, pd.RangeIndex):
        has_header = False
    headings = frame.columns.to_flat_index().fillna("") if has_header else [""] * frame.shape[1]
    frame = frame.set_axis(column_names(headings, path), axis=1)
    if frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame))):
        frame = frame.set_axis(as_text(frame.index))
    return Table(path, frame, np.arange(len(frame)), options, has_header)


def table_of_array(path: str, x: Matrix, options: FileOptions) -> Table:
    """Return the table of an array. A sparse one stays as it is, beside a frame that has only its ids."""
    if not sparse.issparse(x):
        return _table_of_frame(path, pd.DataFrame(x), options)
    if is_annotated(x):
        index = x.index
    else:
        x = sparse.csr_array(x)
        index = range(x.shape[0])
    return _table_of_frame(path, pd.DataFrame(index=index), options).replace(matrix=x)
