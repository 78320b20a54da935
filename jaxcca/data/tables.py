"""A table from a file of any kind: its row labels, and its columns as numbers or as labels."""

import dataclasses
import io
import itertools
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.types import StrPath
from jaxcca.data import cells, containers
from jaxcca.data.delimited import Dialect, Text
from jaxcca.data.lines import opener

_PART = re.compile(r"(?i)(.*\.(?:xlsx|npz|mat)):(.+)")


@dataclasses.dataclass
class Table:
    """`frame` numbers its rows and columns from 0. `columns` names those that hold values, and `ids` is the rows'."""

    path: str
    frame: pd.DataFrame
    columns: dict[str, int]
    named: bool
    ids: pd.Series | None = None
    text: Text | None = None
    blank: Any = False  # whether each row has only empty cells
    matrix: Any = None  # a sparse one, in place of columns

    @classmethod
    def of(cls, path: str, frame: pd.DataFrame, names: Any, key: str | None = None, **fields: Any) -> "Table":
        """A first column with no heading labels the rows, as does the one named `key`."""
        named, names = len(names) > 0, [str(own) for own in names] or [""] * frame.shape[1]
        table = cls(path, frame.set_axis(range(len(names)), axis=1), {}, named, **fields)
        # One file's "id" is often another's "ID". A separator at the end of each line leaves an empty column.
        found = [j for j, name in enumerate(names) if name == key]
        found = found or [j for j, name in enumerate(names) if name.casefold() == (key or "\n").casefold()]
        unnamed = [0] if named and not names[0] and len(names) > 1 and table.labels(0).notna().any() else []
        if table.text:
            used = [j for j, name in enumerate(names) if name or ((j or not named) and table.frame[j].notna().any())]
        else:
            used = [j for j, name in enumerate(names) if name or j not in unnamed]
        table.columns = {names[j] or str(j + 1): j for j in used}
        if len(table.columns) < len(used):
            twice = next(names[j] for j in used if table.columns[names[j] or str(j + 1)] != j)
            raise InputError(
                f"{path} repeats the name {twice!r}; give each column its own, or for sentences use --text"
            )
        if found or unnamed:
            ids = table.labels(j := (found or unnamed)[0]).rename(names[j] or None)
            table.ids = ids.str.removesuffix(".0") if ids.dropna().str.endswith(".0").all() else ids
        return table

    def written(self, columns: list[int]) -> pd.DataFrame:
        """As text. A spreadsheet's 7.0 must match a text file's 7."""
        frame = self.frame[columns]
        if self.text and not all(pd.api.types.is_string_dtype(own.dropna()) for _, own in frame.items()):
            return self.text.parse(usecols=columns, dtype=str)[columns]
        if self.text:
            return frame
        return frame.astype(object).map(lambda x: str(int(x) if isinstance(x, float) and x % 1 == 0 else x), "ignore")

    def labels(self, column: int) -> pd.Series:
        found = self.written([column])[column].fillna("").astype(str).str.strip()
        return found.where(~found.str.lower().isin(cells.NO_LABEL))

    def is_words(self, column: int) -> bool:
        """A stray word among numbers is a mistake, not a category."""
        values = self.frame[column].dropna()[:1000] if self.frame[column].dtype.kind == "O" else ()
        return 2 * sum(not cells.is_number(str(value).strip()) for value in values) > len(values)

    def numbers(self, columns: list[int]) -> pd.DataFrame:
        """NaN where a cell is missing."""
        frame = self.frame if columns == list(self.frame) else self.frame[columns]
        if texts := [j for j, dtype in frame.dtypes.items() if dtype.kind not in "fiub"]:
            flat = pd.Series(self.written(texts).fillna("").to_numpy().ravel(), dtype="string").str.strip()
            mark, said = (self.text.decimal, self.text.said) if self.text else (".", None)
            found, shape = cells.numbers(flat, mark, mark == said).to_numpy(), (-1, len(texts))
            is_cell = (~flat.str.lower().isin(cells.NO_NUMBER)).to_numpy(bool).reshape(shape)
            is_percent = flat.str.endswith("%").to_numpy(bool).reshape(shape)
            mixed = is_percent & (is_percent.sum(0) < is_cell.sum(0))
            found = np.where((np.isnan(found.reshape(shape)) & is_cell) | mixed, np.inf, found.reshape(shape))
            frame = pd.concat([frame.drop(columns=texts), pd.DataFrame(found, frame.index, texts)], axis=1)[columns]
        values = frame.astype(float)  # which copies only the columns that are not floats yet
        for row, j in np.argwhere(np.isinf(values.to_numpy()))[:1] if not np.isfinite(values.sum()).all() else ():
            fix = "correct it, or choose other columns; for a decimal comma or a thousands separator, say --decimal"
            if self.is_words(columns[j]):
                fix = "name a column of ids with --id, one of labels with --categorical, or for sentences use --text"
            raise self.complaint(row, columns[j], f"is not a finite number; {fix}")
        return values

    def complaint(self, row: int, column: int, message: str) -> InputError:
        line, own = next(itertools.islice(self.text.records(), row, None)) if self.text else (row + 1, [])
        cell = own[column] if column < len(own) else "" if self.text else str(self.frame[column].iloc[row])
        name = "".join(f" ({name})" for name, j in self.columns.items() if j == column and self.named)
        return InputError(f"{self.path}, line {line}, column {column + 1}{name}: {cell[:80]!r} {message}")

    def transposed(self) -> "Table":
        """Its headings label the rows. Its row labels, or a first column of words, head the columns."""
        path = f"{self.path} (transposed)"
        if self.matrix is not None:
            return _of_array(path, self.matrix.T)
        columns = {name: j for name, j in self.columns.items() if self.ids is None or name != self.ids.name}
        first, rows = next(iter(columns)), self.rows
        names = self.labels(columns.pop(first)) if self.ids is None and self.is_words(columns[first]) else self.ids
        frame = pd.DataFrame(self.numbers(list(columns.values())).to_numpy()[rows].T)
        ids = pd.Series(list(columns), dtype=object)
        return Table.of(path, frame, () if names is None else names.iloc[rows], ids=ids if self.named else None)

    @property
    def rows(self) -> np.ndarray:
        """Those that are not blank."""
        return np.flatnonzero(~np.broadcast_to(self.blank, len(self.frame)))

    @property
    def width(self) -> int:
        return (
            len(self.columns.keys() - {getattr(self.ids, "name", "")}) if self.matrix is None else self.matrix.shape[1]
        )

    def __str__(self) -> str:
        ids = "no ids" if self.ids is None else f"ids from {self.ids.name or 'the row labels'}"
        return (
            f"{self.path}: {len(self.rows):,} rows, {self.width:,} columns, {'a' if self.named else 'no'} header, {ids}"
        )


def is_table(path: StrPath) -> bool:
    return _suffix(path) in (".csv", ".tsv", *containers.SUFFIXES) or bool(_PART.fullmatch(str(path)))


def open_table(path: StrPath, key: str | None = None, dialect: Dialect = Dialect()) -> Table:  # noqa: B008
    """FILE:NAME picks a sheet of an .xlsx, or an array of an .npz or .mat."""
    require_choice("decimal", dialect.decimal, (None, ".", ","))
    spelled = {"tab": "\t", r"\t": "\t", "space": " "}
    dialect = dialect._replace(delimiter=spelled.get(dialect.delimiter or "", dialect.delimiter or ""))
    if not re.fullmatch(r'[^\w"\r\n]?', dialect.delimiter or "") or not str(dialect.delimiter).isascii():
        raise InputError(f"delimiter={dialect.delimiter!r} is not valid; give one mark of punctuation, tab or space")
    found = None if Path(path).exists() else _PART.fullmatch(str(path))
    (file, part), path = found.groups() if found else (str(path), None), str(path)
    if _suffix(file) not in containers.SUFFIXES:
        text = Text(path, opener(file), dialect, key)
    elif not isinstance(x := containers.read(file, _suffix(file), part), pd.DataFrame):
        return _of_array(path, x)
    elif _suffix(file) == ".parquet":
        has_ids = not isinstance(x.index, pd.RangeIndex) or x.index.name is not None
        x = x.reset_index(names=[own or "" for own in x.index.names], allow_duplicates=True) if has_ids else x
        return Table.of(path, x, x.columns, key or (str(x.columns[0]) if has_ids else None))
    else:
        raw = x.to_csv(header=False, index=False).encode()
        text = Text(path, lambda: io.BytesIO(raw), dialect._replace(delimiter=","), key)
    ids = [j for j, name in enumerate(text.names) if name.casefold() == (key or "\n").casefold() or not (j or name)]
    frame = text.parse(converters=dict.fromkeys(ids, str))
    blank = np.array(text.blank_rows(text.records())) if frame.iloc[:, -1].isna().any() else False
    if np.ndim(blank) and np.size(blank) != len(frame):
        raise InputError(f"{path} has a stray quote or control character; remove it")
    return Table.of(path, frame, text.names, key, text=text, blank=blank)


def _of_array(path: str, x: Any) -> Table:
    if sparse.issparse(x):
        return Table(path, pd.DataFrame(index=range(x.shape[0])), {}, False, matrix=sparse.csr_array(x))
    return Table.of(path, pd.DataFrame(x), ())


def _suffix(path: StrPath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix
