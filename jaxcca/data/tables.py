"""A table from a file of any kind: its row labels, and its columns as numbers or as labels."""

import dataclasses
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.types import StrPath
from jaxcca._inputs.annotated import is_annotated
from jaxcca._inputs.ids import as_text, is_id_name
from jaxcca._inputs.spelling import NO_LABEL, NO_NUMBER, are_numbers, is_number, is_word
from jaxcca._inputs.suspects import column_blocks
from jaxcca.data import containers, numerals
from jaxcca.data.delimited import Format, Text
from jaxcca.data.lines import file_and_part, opener

_TEXT = pd.StringDtype(na_value=np.nan)
_GENE_POSITION = {"Chr", "Start", "End", "Strand", "Length"}  # featureCounts puts these before the samples


@dataclasses.dataclass
class Table:
    """`frame` numbers its columns and the file's rows from 0. `columns` names them, and the `keys` label the rows."""

    path: str
    frame: pd.DataFrame
    columns: dict[str, int]
    named: bool
    said: Format = Format()  # noqa: RUF009
    text: Text | None = None
    ids: pd.Index | None = None
    keys: Sequence[str] = ()
    blank: Sequence[int] = ()  # rows that have only empty cells
    matrix: Any = None  # a sparse one, in place of columns

    @classmethod
    def of(cls, path: str, frame: pd.DataFrame, names: Any, key: str | None = None, **fields: Any) -> "Table":
        """A first column with no heading labels the rows, as does the one named `key`."""
        named, names = len(names) > 0, list(map(str, names)) or [""] * frame.shape[1]
        table = cls(path, frame.set_axis(range(len(names)), axis=1), {}, named, **fields)
        if named and not names[0] and len(names) > 1 and table.labels(0, ()).notna().any():
            table.ids = pd.Index(table.labels(0, ())).rename(None)
        # A separator at the end of each line leaves an empty column.
        used = [j for j, name in enumerate(names) if name or not table.text or table.frame[j].notna().any()]
        table.columns = {names[j] or str(j + 1): j for j in used if j or names[0] or not named or len(names) == 1}
        if twice := [names[j] for j in used if table.columns.get(names[j], j) != j]:
            raise InputError(f"{path} repeats the name {twice[0]!r}; give each column its own, or use --text")
        # One file's "id" is often another's "ID".
        found = [name for name in table.columns if name.casefold() == (key or "\n").casefold()]
        table = table.keyed([key if key in found else found[0]]) if key and found else table
        return table.without(table.said.drop_rows) if table.said.drop_rows else table

    def keyed(self, keys: Sequence[str]) -> "Table":
        each = [self.labels(self.columns[name], ()).rename(name) for name in keys]
        each = [own.str.removesuffix(".0") if own[:99].dropna().str.endswith(".0").all() else own for own in each]
        ids = pd.MultiIndex.from_arrays(each) if len(keys) > 1 else pd.Index(each[0])
        return dataclasses.replace(self, ids=ids, keys=[*self.keys, *keys])

    def without(self, labels: Sequence[str]) -> "Table":
        """The rows that start with one of these go, in any letter case."""
        names = self.labels(0, ()) if self.ids is None else self.ids.get_level_values(0)
        kept = ~np.asarray(names.str.casefold().isin([label.strip().casefold() for label in labels]))
        return dataclasses.replace(self, frame=self.frame[kept], ids=None if self.ids is None else self.ids[kept])

    def written(self, columns: list[int]) -> pd.DataFrame:
        frame = self.frame[columns]
        if all(pd.api.types.infer_dtype(own) == "string" for _, own in frame.items()):
            return frame.astype(_TEXT)
        if self.text:
            return self.text.parse(usecols=columns, dtype=_TEXT).loc[frame.index, columns]
        return pd.DataFrame({j: as_text(pd.Index(own)).astype(_TEXT) for j, own in frame.items()}, frame.index)

    def labels(self, column: int, na: Sequence[str] | None = None) -> pd.Series:
        cells, gaps = self.written([column])[column].str.strip(), NO_LABEL.union(self.said.na if na is None else na)
        return cells.mask(cells.str.fullmatch(f"(?:{'|'.join(map(re.escape, gaps))})", case=False, na=False))

    def is_words(self, column: int) -> bool:
        cells = self.frame[column]
        return cells.dtype.kind == "O" and not are_numbers(cells.dropna().unique(), NO_NUMBER.union(self.said.na))

    def numbers(self, columns: list[int]) -> pd.DataFrame:
        """NaN where a cell is missing."""
        frame = self.frame[columns]
        if texts := [j for j, dtype in zip(columns, frame.dtypes, strict=True) if dtype.kind not in "fiub"]:
            frame = pd.concat([frame.drop(columns=texts), self._spelled(texts)], axis=1)[columns]
        frame = frame.astype(float)  # which copies only the columns that are not floats yet
        for start, values in column_blocks(frame):
            for row, j in np.argwhere(np.isinf(values))[:1] if np.isinf(values).any() else ():
                fix = "correct it, or say --na, --categorical, or for a thousands separator or a comma --decimal"
                if self.is_words(columns[start + j]):
                    fix = "leave it out with --columns-a or -b, or join on it with --id; or say --categorical or --text"
                raise self.complaint(row, columns[start + j], f"is not a finite number; {fix}")
        codes = pd.to_numeric(np.array(self.said.na, object), errors="coerce").astype(float)
        return frame.mask(frame.isin([*codes, *codes.astype(np.float32)])) if len(codes) else frame

    def _spelled(self, columns: list[int]) -> pd.DataFrame:
        """Infinite where a cell is no number."""
        cells, mark = self.written(columns).fillna("").to_numpy(object), self.text.decimal if self.text else "."
        if self.text and not mark:
            mark = numerals.decimal_mark(cells.T, self.text.delimiter, self.said.decimal, self.path)
        flat, owners = pd.Series(cells.ravel(), dtype="string").str.strip(), np.tile(columns, len(cells))
        values = numerals.numbers(flat, owners, mark or ".", mark == self.said.decimal).reshape(cells.shape)
        is_cell = ~flat.str.lower().isin(NO_NUMBER.union(self.said.na)).to_numpy(bool).reshape(cells.shape)
        is_percent = flat.str.endswith("%").to_numpy(bool).reshape(cells.shape)
        is_odd = np.isnan(values) | (is_percent & (is_percent.sum(0) < is_cell.sum(0)))
        return pd.DataFrame(np.where(is_cell, np.where(is_odd, np.inf, values), np.nan), self.frame.index, columns)

    def complaint(self, row: int, column: int, message: str) -> InputError:
        number, cell = self.frame.index[row], str(self.frame[column].iloc[row])
        place, name = f"row {number + 1}", next((f" ({n})" for n, j in self.columns.items() if j == column), "")
        for _, line, cells in self.text.rows({number}) if self.text else ():
            place, cell = f"line {line}", "".join(cells[column : column + 1])
        return InputError(f"{self.path}, {place}, column {column + 1}{name * self.named}: {cell[:80]!r} {message}")

    def transposed(self, chosen: Sequence[str] | None = None) -> "Table":
        """Its headings label the rows. Its row labels, or a first column of names, head the columns."""
        path, table, rows = f"{self.path} (transposed)", self._with_row_names(), self.rows
        if self.matrix is not None:
            return _of_array(path, self.matrix.T, self.said)
        if not (samples := self.samples(chosen)):
            raise InputError(f"{self.path} has no columns of numbers to transpose; choose some")
        frame = pd.DataFrame(self.numbers([self.columns[name] for name in samples]).to_numpy()[rows].T)
        names = () if table.ids is None else table.ids.to_flat_index()[rows].fillna("")
        ids = pd.Index(samples, dtype=_TEXT) if self.named else None
        return Table.of(path, frame, names, said=self.said._replace(drop_rows=()), ids=ids)

    def _with_row_names(self) -> "Table":
        first = next(iter(self.columns), "") if self.ids is None else ""
        return self.keyed([first]) if first and (is_id_name(first) or first == "Name" or self.is_words(0)) else self

    def samples(self, chosen: Sequence[str] | None = None) -> list[str]:
        """The columns that become rows. Those that describe the variables do not, such as a taxonomy."""
        others = {*self._with_row_names().keys, "Description"}
        others |= _GENE_POSITION if self.columns.keys() >= _GENE_POSITION else set()
        spelled = self.frame.select_dtypes(exclude=["number", "bool"])
        texts = {j for j, cells in spelled.items() if not any(is_number(str(cell)) for cell in cells)}
        return [name for name in chosen or self.columns if name not in others and self.columns[name] not in texts]

    @property
    def variables(self) -> list[str]:
        return [name for name in self.columns if name not in self.keys]

    @property
    def rows(self) -> np.ndarray:
        """The positions of those that are not blank."""
        return np.flatnonzero(~self.frame.index.isin(self.blank))

    def __str__(self) -> str:
        ids = "no ids" if self.ids is None else f"ids from {', '.join(self.keys) or 'the row labels'}"
        width = len(self.variables) if self.matrix is None else self.matrix.shape[1]
        return f"{self.path}: {len(self.rows):,} rows, {width:,} columns, {'a' if self.named else 'no'} header, {ids}"


def is_table(path: StrPath) -> bool:
    return _suffix(path) in (".csv", ".tsv", *containers.SUFFIXES) or file_and_part(path)[1] is not None


def open_table(path: StrPath, key: str | None = None, said: Format = Format()) -> Table:  # noqa: B008
    """FILE:NAME picks a sheet of an .xlsx, an array of an .npz or .mat, or a layer of an .h5ad."""
    require_choice("decimal", said.decimal, (None, ".", ","))
    delimiter = {"tab": "\t", r"\t": "\t", "space": " "}.get(said.delimiter or "", said.delimiter or "")
    if not re.fullmatch(r'[^\w"\r\n]?', delimiter) or not delimiter.isascii():
        raise InputError(f"delimiter={delimiter!r} is not valid; give one mark of punctuation, tab or space")
    said = said._replace(delimiter=delimiter, na=[str(code).strip().lower() for code in said.na])
    file, part = file_and_part(path)
    path = str(path)
    if _suffix(file) not in containers.SUFFIXES:
        text = Text(path, opener(file), said, key)
    elif not isinstance(x := containers.read(file, _suffix(file), part), pd.DataFrame):
        return _of_array(path, x, said)
    elif _suffix(file) in (".parquet", ".h5ad"):
        names, keys = x.index.names, [str(own or f"level {i}") for i, own in enumerate(x.index.names)]
        keys *= not x.index.equals(pd.RangeIndex(len(x))) or x.index.name is not None
        x = x.reset_index(names=keys, allow_duplicates=True) if keys else x
        table = Table.of(path, x, x.columns, key, said=said)
        ids = cast(Any, table.keyed(keys).ids).set_names(names) if keys and not table.keys else table.ids
        return dataclasses.replace(table, ids=ids, keys=[*table.keys, *keys])
    else:
        raw = x.to_csv(header=False, index=False).encode()
        text = Text(path, lambda: io.BytesIO(raw), said._replace(delimiter=",", encoding=None), key)
    ids = [j for j, name in enumerate(text.names) if name.casefold() == (key or "\n").casefold() or not (j or name)]
    frame = text.parse(converters={j: str for j in ids if not is_word(text.first[j])})
    blank, comments = text.blanks_and_comments(frame)
    frame = frame.drop(comments) if comments else frame
    return Table.of(path, frame, text.names, key, said=said, text=text, blank=blank)


def _of_array(path: str, x: Any, said: Format) -> Table:
    if is_annotated(x):
        return Table(path, pd.DataFrame(index=range(x.shape[0])), {}, False, ids=x.index.astype(_TEXT), matrix=x)
    if sparse.issparse(x):
        return Table(path, pd.DataFrame(index=range(x.shape[0])), {}, False, matrix=sparse.csr_array(x))
    return Table.of(path, pd.DataFrame(x), (), said=said._replace(drop_rows=()))


def _suffix(path: StrPath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix
