"""Table files: where the header and the rows are, and what each cell means."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca.data import containers
from jaxcca.data.lines import StrPath, read_lines

Row = tuple[int, list[str]]  # the line number, and its cells

# "1,234" may be a little over one, or over a thousand.
_MAYBE_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_MISSING = {"", "nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "."}


_BINARY = (".npy", ".npz", ".mat", ".parquet")
_PART = re.compile(r"(.*\.(?:xlsx|npz|mat)):(.+)", re.IGNORECASE)


class Table(NamedTuple):
    """A file's cells, as numbers or as written. `lines` are the rows' numbers in it; `named` says it has a header."""

    path: str
    frame: pd.DataFrame
    lines: Sequence[int]
    named: bool

    def is_words(self, name: str) -> bool:
        """A stray word among numbers is a mistake, not a category."""
        cells = self.labels(name).dropna()
        return 2 * sum(_number(cell) is None for cell in cells) > len(cells)

    def labels(self, name: str) -> pd.Series:
        cells = self.frame[name].astype(object).map(lambda cell: "" if pd.isna(cell) else _text(cell))
        return cells.where(~cells.str.lower().isin(["", "na", "n/a", "#n/a", "nan"]))

    def numbers(self, name: str) -> pd.Series:
        """NaN where a cell is missing."""
        column = self.frame[name]
        if column.dtype.kind in "fiub":
            values, missing = column.astype(float), column.isna()
        else:
            cells = self.labels(name).fillna("")
            values, missing = cells.map(_number).astype(float), cells.str.lower().isin(_MISSING)
            self._require_plain_commas(name, cells)
        if (bad := ~np.isfinite(values) & ~missing).any():
            fix = "correct it, or choose other columns"
            if self.is_words(name):
                fix = "name a column of ids with --id, put labels in --given, or for sentences use --text"
            raise self.complaint(name, bad.argmax(), f"is not a finite number; {fix}")
        return values

    def require_no_total(self, columns: list[pd.Series]) -> None:
        values = np.array([column for column in columns if column.dtype.kind == "f"], float).T
        if len(values) > 4 and values[-1].any() and np.allclose(np.nansum(values[:-1], 0), values[-1], 1e-4, 0):
            raise InputError(f"{self.path}, line {self.lines[-1]}: this row is the total of the others; remove it")

    def complaint(self, name: str, row: int, text: str) -> InputError:
        place = f"column {self.frame.columns.get_loc(name) + 1}{f' ({name})' * self.named}"
        return InputError(f"{self.path}, line {self.lines[row]}, {place}: {_text(self.frame[name].iloc[row])!r} {text}")

    def _require_plain_commas(self, name: str, cells: pd.Series) -> None:
        """A comma is a decimal mark only if the table has no points, and some cell can mean nothing else."""
        if not (commas := cells.str.contains(",") & cells.map(_number).notna()).any():
            return
        if "commas" not in self.frame.attrs:
            numbers = [c for c in self.frame.to_numpy().ravel() if isinstance(c, str) and _number(c) is not None]
            grouped = all(_MAYBE_GROUPED.fullmatch(c) for c in numbers if "," in c)
            self.frame.attrs["commas"] = not grouped and not any("." in c for c in numbers)
        if not self.frame.attrs["commas"]:
            fix = "write numbers with a decimal point and no separators"
            raise self.complaint(name, commas.argmax(), f"may have a decimal comma or a thousands separator; {fix}")


def is_table(path: StrPath) -> bool:
    return _suffix(path) in (".csv", ".tsv", ".xlsx", *_BINARY) or bool(_PART.fullmatch(str(path)))


def open_table(path: StrPath) -> Table:
    """FILE:NAME picks a sheet of an .xlsx, or an array of an .npz or .mat.

    A first column with no name labels the rows.
    """
    found = None if Path(path).exists() else _PART.fullmatch(str(path))
    file, part = found.groups() if found else (str(path), None)
    if _suffix(file) in _BINARY:
        frame = containers.read_frame(file, _suffix(file), part)
        named = _suffix(file) == ".parquet"
        return Table(
            str(path), frame.rename(columns=str if named else lambda j: str(j + 1)), range(1, len(frame) + 1), named
        )
    if _suffix(file) != ".xlsx":
        return _from_rows(str(path), _split(file))
    rows = [(n, [_ungrouped(_text(c)) for c in cells]) for n, cells in enumerate(containers.read_sheet(file, part), 1)]
    used = [j for j in range(max((len(c) for _, c in rows), default=0)) if any(cells[j] for _, cells in rows)]
    return _from_rows(str(path), [(n, [cells[j] for j in used]) for n, cells in rows if any(cells)])


def _from_rows(path: str, rows: list[Row]) -> Table:
    if not rows:
        raise InputError(f"{path} has no rows; check the path")
    width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0]
    while len(rows) > 1 and _is_title(rows, width):
        del rows[0]
    header = rows.pop(0)[1] if _is_header(rows) else None
    if not rows:
        raise InputError(f"{path} has no rows of numbers; for sentences, use --text")
    if header and len(header) == len(rows[0][1]) - 1:
        header = ["", *header]  # R leaves out the heading of its row names
    width = len(header or rows[0][1])
    for line, cells in rows:
        if len(cells) != width:
            raise InputError(
                f"{path}, line {line}: expected {width} cells, found {len(cells)}; "
                "give every row the same columns, or for sentences use --text"
            )
    if width == 1 and (gaps := [a + 1 for (a, _), (b, _) in itertools.pairwise(rows) if b > a + 1]):
        raise InputError(f"{path}, line {gaps[0]}: the only column has no value; fill it in, or remove the line")
    names, (lines, body) = header or [""] * width, zip(*rows, strict=True)
    # A separator at the end of each line leaves a column with nothing in it.
    used = [j for j in range(width) if names[j] or any(cells[j] for cells in body)]
    index = [cells[0] for cells in body] if header and used[0] == 0 and not names[0] and len(used) > 1 else None
    used = used[index is not None :]
    frame = (
        pd.DataFrame(body, index, dtype=object).iloc[:, used].set_axis([names[j] or str(j + 1) for j in used], axis=1)
    )
    return Table(path, frame, lines, header is not None)


def _suffix(path: StrPath) -> str:
    return Path(str(path).lower().removesuffix(".gz")).suffix


def _text(cell: Any) -> str:
    """A spreadsheet's id 7.0 must match a text file's 7."""
    return (
        "" if cell is None else str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell).strip()
    )


def _ungrouped(cell: str) -> str:
    """Take out thousands separators, where they can be nothing else."""
    if cell.isascii() and "," not in cell and " " not in cell:
        return cell
    plain = unicodedata.normalize("NFKC", cell).replace("−", "-")
    for mark, ending in ((",", r"(\.\d+|,\d{3}(\.\d+)?)"), (".", r",\d+"), (" ", r"([.,]\d+)?")):
        if re.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+{ending}", plain):
            return plain.replace(mark, "")
    return plain if re.fullmatch(r"[-+\d.,eE]+", plain) else cell


def _whole_records(lines: list[str]) -> list[tuple[int, str]]:
    """Numbered lines, with those joined that a quoted cell runs across."""
    records: list[tuple[int, str]] = []
    is_open = False
    for number, line in enumerate(lines, 1):
        records.append((records[-1][0], f"{records.pop()[1]} {line}") if is_open else (number, line))
        is_open = bool(records[-1][1].count('"') % 2 and re.search(r'(^|[\t;|, ])"([^"]|"")*$', records[-1][1]))
    return list(enumerate(lines, 1)) if is_open else records


def _split(path: StrPath) -> list[Row]:
    lines = [(n, line) for n, line in _whole_records(read_lines(path)) if line.strip(' \t,;|"')]
    lines = list(itertools.dropwhile(lambda numbered: re.match(r"#(?!N/A)|sep=", numbered[1]), lines))
    if not lines:
        raise InputError(f"{path} has no rows; check the path")
    # The last lines are data, where the first may be titles.
    sample = [re.sub(r'"[^"]*"', "", line).strip(" ") for _, line in lines[-20:]]
    separator = next((s for s in "\t;|, " if 2 * sum(s in line for line in sample) > len(sample)), "\t")
    if separator == " " and _suffix(path) in (".csv", ".tsv") and all(_mostly_words(line.split()) for line in sample):
        separator = "\t"  # one column of labels with spaces in them
    if separator == " ":
        lines = [(n, line.strip()) for n, line in lines]
    try:
        rows = [(n, next(csv.reader([line], delimiter=separator, skipinitialspace=True))) for n, line in lines]
    except csv.Error as error:
        raise InputError(f"{path} is not a table ({error}); for sentences, use --text") from error
    return [(n, [_ungrouped(cell.strip()) for cell in cells]) for n, cells in rows]


def _number(cell: str) -> float | None:
    try:
        return float(cell.replace(",", ".").replace("−", "-")) if "_" not in cell else None
    except ValueError:
        return None


def _is_word(cell: str) -> bool:
    return _number(cell) is None and cell.lower() not in _MISSING


def _is_title(rows: list[Row], width: int) -> bool:
    """A few words above a header, or a lone cell of words above a wider table."""
    cells, following = rows[0][1], rows[1][1]
    if width == 1 and len(cells) == 1 and _number(rows[-1][1][0]) is None:
        return False  # a column of labels
    filled = [cell for cell in cells if cell]
    if not _is_word(filled[0]):
        return False
    if width > 1 and len(filled) >= width - (len(filled) > 1):
        return False
    return width > 2 or _mostly_words(following) or (width == 2 and not _is_word(following[0]))


def _mostly_words(cells: list[str]) -> bool:
    return 2 * sum(map(_is_word, cells)) >= max(1, sum(map(bool, cells)))


def _is_header(rows: list[Row]) -> bool:
    first = rows[0][1]
    if _mostly_words(first):
        # Unless it is a row of data, whose labels come again further down.
        below = list(zip(*(cells for _, cells in rows[1:]), strict=False))
        words = [(cell, column) for cell, column in zip(first, below, strict=False) if _is_word(cell)]
        return not words or not all(cell in column for cell, column in words)
    # pandas heads unnamed columns 0, 1, 2. A short run like that could be data, if data looks like it.
    names = first[1:] if not first[0] else first
    if names != [str(j) for j in range(len(names))]:
        return False
    return len(names) > 3 or not first[0] or all("." in cell for _, cells in rows[1:] for cell in cells)
