"""A table from a file of any kind: its row labels, and its columns as numbers or as labels."""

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
from jaxcca._core.types import StrPath
from jaxcca.data.annotated import is_annotated
from jaxcca.data.files import formats, numerals
from jaxcca.data.files.codes import column_blocks
from jaxcca.data.files.delimited import Format, Text, named
from jaxcca.data.files.lines import file_and_part, opener
from jaxcca.data.ids import as_text, is_id_name
from jaxcca.data.spelling import NO_LABEL, NO_NUMBER, are_numbers, is_number, is_word

_TEXT = pd.StringDtype(na_value=np.nan)
_GENE_POSITION = ["Chr", "Start", "End", "Strand", "Length"]  # featureCounts puts these before the samples


@dataclasses.dataclass
class Table:
    """The cells of a file, and where each of them stands in it."""

    path: str
    frame: pd.DataFrame  # its index is the rows' ids as text, or else their positions
    rows: np.ndarray  # the number of each row in the file, from 0
    said: Format
    has_header: bool
    text: Text | None = None
    blank: Sequence[int] = ()  # the numbers of the rows that have only empty cells
    keys: Sequence[str] = ()  # columns that name or describe the rows, and so are no variables
    matrix: Any = None  # a sparse one, in place of columns

    @property
    def has_ids(self) -> bool:
        return self.frame.index.dtype.kind == "O"

    @property
    def variables(self) -> list[str]:
        return [name for name in self.frame.columns.tolist() if name not in self.keys]

    @property
    def filled(self) -> np.ndarray:
        """The positions of the rows that are not blank."""
        return np.flatnonzero(~np.isin(self.rows, self.blank))

    def replace(self, **fields: Any) -> "Table":
        return dataclasses.replace(self, **fields)

    def take(self, positions: np.ndarray) -> "Table":
        if len(positions) == len(self.rows):
            return self
        return self.replace(frame=self.frame.iloc[positions], rows=self.rows[positions])

    def keyed(self, keys: Sequence[str]) -> "Table":
        """Label the rows by these columns. Blank rows go, since no row is then paired by its position."""
        ids = [self.labels(name) for name in keys]
        return self.replace(frame=self.frame.set_index(ids), keys=[*self.keys, *keys]).take(self.filled)

    def without(self, labels: Sequence[str]) -> "Table":
        """Drop the rows that start with one of these labels, in any letter case."""
        starts = self.frame.index.get_level_values(0) if self.has_ids else self.labels(self.frame.columns[0])
        is_dropped = starts.str.casefold().isin([label.strip().casefold() for label in labels])
        return self.take(np.flatnonzero(~is_dropped))

    def written(self, names: list[str]) -> list[pd.Series]:
        """Return columns as the text that stands in the file, so that 007 stays as it is."""
        columns = [self.frame[name] for name in names]
        if all(column.dtype == _TEXT for column in columns):
            return columns
        if self.text:
            frame = self.text.parse(usecols=names, dtype=_TEXT).loc[self.rows].set_axis(self.frame.index)
            return [frame[name] for name in names]
        return [as_text(pd.Index(column)).to_series(self.frame.index).astype(_TEXT) for column in columns]

    def labels(self, name: str, na: Sequence[str] = ()) -> pd.Series:
        cells = self.written([name])[0].str.strip()
        return cells.mask(cells.str.lower().isin(NO_LABEL.union(na)))

    def is_words(self, name: str) -> bool:
        cells = self.frame[name]
        return cells.dtype.kind == "O" and not are_numbers(cells.dropna().unique(), NO_NUMBER.union(self.said.na))

    def numbers(self, names: list[str]) -> pd.DataFrame:
        """Return columns as floats, with NaN in the gaps. Any other cell that is no number is an error."""
        frame = self.frame[names]
        if texts := [name for name, dtype in zip(names, frame.dtypes, strict=True) if dtype.kind not in "fiub"]:
            frame = pd.concat([frame.drop(columns=texts), self._spelled(texts)], axis=1)[names]
        frame = frame.astype(float)  # which copies only the columns that are not floats yet
        for start, values in column_blocks(frame):
            if np.isinf(values).any():
                row, column = np.argwhere(np.isinf(values))[0]
                fix = "correct it, or say --na, --categorical, or for a thousands separator or a comma --decimal"
                if self.is_words(name := names[start + column]):
                    fix = "leave it out with --columns-a or -b, or join on it with --id; or say --categorical or --text"
                raise self.complaint(row, name, f"is not a finite number; {fix}")
        codes = [float(code) for code in self.said.na if re.fullmatch(r"[-+]?\d*\.?\d+(e[-+]?\d+)?", code)]
        return frame.mask(frame.isin([*codes, *np.array(codes, np.float32)])) if codes else frame

    def _spelled(self, names: list[str]) -> pd.DataFrame:
        cells = np.column_stack([column.to_numpy(object, na_value="") for column in self.written(names)])
        mark: str | None = "."
        if self.text:
            mark = self.text.decimal or numerals.decimal_mark(
                cells.T.tolist(), self.text.delimiter, self.said.decimal, self.path
            )
        values = numerals.numbers(cells, mark or ".", mark == self.said.decimal, NO_NUMBER.union(self.said.na))
        return pd.DataFrame(values, self.frame.index, names)

    def place(self, row: int) -> tuple[str, dict[str, Any]]:
        """Return where a row stands in the file, and its cells as they are written there."""
        if not self.text:
            return f"{self.path}, row {self.rows[row] + 1}", self.frame.iloc[row].to_dict()
        _, line, cells = next(self.text.rows({self.rows[row]}))
        return f"{self.path}, line {line}", dict(itertools.zip_longest(self.text.names, cells, fillvalue=""))

    def complaint(self, row: int, name: str, message: str) -> InputError:
        place, cells = self.place(row)
        heading = f" ({name})" if self.has_header else ""
        return InputError(
            f"{place}, column {list(cells).index(name) + 1}{heading}: {str(cells[name])[:80]!r} {message}"
        )

    def with_row_names(self) -> "Table":
        """Take a first column of names as the ids, if there are none yet."""
        for name in () if self.has_ids else self.variables[:1]:
            if is_id_name(name) or self.is_words(name):
                return self.keyed([name])
        return self.take(self.filled)

    def samples(self, chosen: Sequence[str] | None = None) -> list[str]:
        """Return the columns that would become rows. Those with no number describe the rows, as a taxonomy does."""
        others = {*self.with_row_names().keys, "Description"}
        spelled = self.frame.select_dtypes(exclude=["number", "bool"])
        others |= {name for name, cells in spelled.items() if not any(is_number(str(cell)) for cell in cells)}
        return [name for name in chosen or self.variables if name not in others]

    def transposed(self, chosen: Sequence[str] | None = None) -> "Table":
        path, said = f"{self.path} (transposed)", self.said._replace(drop_rows=())
        if self.matrix is not None:
            return of_array(path, self.matrix.T, said)
        table, samples = self.with_row_names(), self.samples(chosen)
        if not samples:
            raise InputError(f"{self.path} has no columns of numbers to transpose; choose some")
        frame = table.numbers(samples).T
        frame = frame if self.has_header else frame.reset_index(drop=True)
        return _of_frame(path, frame, said, table.has_ids)

    def __str__(self) -> str:
        ids = f"ids from {', '.join(filter(None, self.frame.index.names)) or 'the row labels'}"
        width = len(self.variables) if self.matrix is None else self.matrix.shape[1]
        header = "a header" if self.has_header else "no header"
        return (
            f"{self.path}: {len(self.filled):,} rows, {width:,} columns, {header}, {ids if self.has_ids else 'no ids'}"
        )


def is_table(path: StrPath) -> bool:
    return formats.suffix(file_and_part(path)[0]) in (".csv", ".tsv", ".gct", *formats.READERS)


def open_table(path: StrPath, said: Format = Format()) -> Table:  # noqa: B008
    """Read a file, or the sheet, array, layer or object of it that FILE:NAME picks."""
    require_choice("decimal", said.decimal, (None, ".", ","))
    delimiter = {"tab": "\t", r"\t": "\t", "space": " "}.get(said.delimiter or "", said.delimiter or "")
    if not re.fullmatch(r'[^\w"\r\n]?', delimiter) or not delimiter.isascii():
        raise InputError(f"delimiter={delimiter!r} is not valid; give one mark of punctuation, tab or space")
    said = said._replace(delimiter=delimiter, na=[code.strip().lower() for code in said.na])
    table = _opened(str(path), said)
    if keys := said.among(table.frame.columns.tolist()):
        table = table.keyed(keys)
    if set(_GENE_POSITION).issubset(table.frame.columns[:7]):
        table.keys = [*table.keys, *_GENE_POSITION]
    return table.without(said.drop_rows) if said.drop_rows and table.matrix is None else table


def _opened(path: str, said: Format) -> Table:
    file, part = file_and_part(path)
    source = opener(file)
    if not (kind := formats.recognised(file, source)):
        return _of_text(Text(path, source, said))
    x = formats.read(source, file, kind, part)
    if kind in (".xlsx", ".xls"):  # a sheet may have titles and blank rows, as text may
        cells = x.to_csv(header=False, index=False).encode()
        return _of_text(Text(path, lambda: io.BytesIO(cells), said._replace(delimiter=",", encoding=None)))
    return _of_frame(path, x, said) if isinstance(x, pd.DataFrame) else of_array(path, x, said)


def _of_text(text: Text) -> Table:
    # Numeric ids are kept as text at once, to save reading the file again.
    ids = [name for name in (*text.said.among(text.header), "") if name in text.names]
    frame = text.parse(converters={name: str for name in ids if not is_word(text.first[text.names.index(name)])})
    blank, comments = text.blanks_and_comments(frame)
    rows = np.delete(frame.index, comments)
    frame = frame.drop(comments).reset_index(drop=True) if comments else frame
    table = Table(text.path, frame, rows, text.said, bool(text.header), text, blank)
    for name, kind in zip(text.names, text.types, strict=False):
        if kind.lower() == "categorical":
            table.frame[name] = table.labels(name).astype("category")
    # A separator at either end of each line leaves a column with no heading and no cells.
    for name, heading, cell in itertools.zip_longest(text.names, text.header, text.first):
        if not heading and not cell and table.frame[name].replace("", None).isna().all():
            del table.frame[name]
    if text.gct:
        return _as_gct(table.keyed(text.names[:1]), *text.gct)
    if "" in table.frame:
        table = table.keyed([""])
        table.frame = table.frame.drop(columns="").rename_axis(None)
    return table


def _as_gct(table: Table, rows: int, samples: int, annotations: int) -> Table:
    if table.frame.shape != (rows, 1 + annotations + samples):
        raise InputError(
            f"{table.path} does not have the {rows:,} rows of {samples:,} samples that its line 2 states; it may be "
            "cut short, so copy it again, or correct that line"
        )
    return table.replace(keys=table.frame.columns[: 1 + annotations].tolist())


def _of_frame(path: str, frame: pd.DataFrame, said: Format, has_header: bool = True) -> Table:
    """Any index but the default one labels the rows."""
    has_header = has_header and not isinstance(frame.columns, pd.RangeIndex)
    headings = frame.columns.to_flat_index().fillna("") if has_header else [""] * frame.shape[1]
    frame = frame.set_axis(named(headings, path), axis=1)
    is_default = frame.index.name is None and frame.index.equals(pd.RangeIndex(len(frame)))
    frame = frame if is_default else frame.set_axis(as_text(frame.index))
    return Table(path, frame, np.arange(len(frame)), said, has_header)


def of_array(path: str, x: Any, said: Format) -> Table:
    if not sparse.issparse(x):
        return _of_frame(path, pd.DataFrame(x), said)
    table = _of_frame(path, pd.DataFrame(index=x.index if is_annotated(x) else range(x.shape[0])), said)
    return table.replace(matrix=x if is_annotated(x) else sparse.csr_array(x))
