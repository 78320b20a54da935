"""Tables as text. CleverCSV finds the delimiter and pandas parses the rows; this finds the header among the titles."""

import csv
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import clevercsv
import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca._inputs.ids import is_id_name
from jaxcca._inputs.spelling import NO_LABEL, is_number, is_word
from jaxcca._inputs.suspects import may_be_headings
from jaxcca.data.lines import Opener, decoded
from jaxcca.data.numerals import decimal_mark

MOST_COLUMNS = 1_000_000
_EMPTY = [own for word in NO_LABEL for own in (word, word.upper(), word.title())] + ["NaN"]
_WITH_COMMA = {",": r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?", ".": r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"}
_CSV, _ZEROS = re.compile(r"(?i)\.[ct]sv(\.gz)?$"), str.maketrans("123456789", "0" * 9)
_WHOLE_CELLS = re.compile(r"(?!-0,)[-+]?\d+(,(0|[1-9]\d*))*")


class Format(NamedTuple):
    """What the user says of the files, for those that do not show it. `read_table` describes each."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    na: Sequence[str] = ()
    drop_rows: Sequence[str] = ()


class Row(NamedTuple):
    number: int  # from 0, as pandas counts them
    line: int
    cells: list[str]


class Text:
    """`names` is the header, if there is one, and `types` QIIME's row below it. The rows follow line `start`."""

    def __init__(self, path: str, source: Opener, said: Format, key: str | None) -> None:
        self.path, self.source, self.said, self.start, self.width = path, source, said, 0, 0
        with decoded(source, path, said.encoding) as file:
            while re.match(r"!\w+_|\s*$", first := file.readline(32 * MOST_COLUMNS)) and first and self.start < 1000:
                self.start += 1  # GEO's description can run to megabytes
            head = [first] + [file.readline(32 * MOST_COLUMNS) for _ in range(9)] + file.readlines(2**14)
        if any("\0" in line for line in head):
            raise InputError(f"{path} is binary, or in another --encoding; check the path")
        self.delimiter = _delimiter([line.strip() for line in head if line.strip()], said, path)
        if max(line.count(self.delimiter) for line in head) >= MOST_COLUMNS:
            raise InputError(f"{path} has over {MOST_COLUMNS:,} columns; keep fewer, or save it as .npy")
        self.is_padded = any(f"{self.delimiter} " in line for line in head)  # allowing for that slows pandas
        rows = [row for row in self._rows(head) if any(row.cells)]
        self.width = max(sizes := [len(row.cells) for row in rows[::-1][:9]] or [0], key=sizes.count)
        self.types = next((row.cells for row in rows if row.cells[0].lower() == "#q2:types"), [])
        rows = [row for row in rows if not self._is_comment(row.cells)]
        self.names: list[str] = []
        while len(rows) > 1 and _is_title([row.cells for row in rows[:10]], rows[-1].cells, self.width):
            self.start, self.names = (title := rows.pop(0)).line, title.cells[0].split()  # as if typed with spaces
        self.names *= len(self.names) == self.width > 1
        if rows and _has_header([row.cells[:100] for row in rows], said.header and not self.names, key, path):
            _, self.start, self.names = rows.pop(0)
        if not rows:
            raise InputError(f"{path} has no rows of numbers; check the path, or for sentences use --text")
        if self.names and len(self.names) == len(rows[0].cells) - 1:
            self.names.insert(0, "")  # R leaves out the heading of its row names
        self.width, self.first = len(self.names or rows[0].cells), rows[0].cells
        self.require_whole(rows[:1])
        columns = zip(*(row.cells[:100] for row in rows[: 5 + 500 // self.width]), strict=False)
        self.decimal = decimal_mark(list(columns), self.delimiter, said.decimal, path)

    def parse(self, **options: Any) -> pd.DataFrame:
        """Where no cell has shown the decimal mark yet, those that have one stay text."""
        is_tall = self.width < 1000  # pandas works in chunks of rows, at a cost for each column of each
        options |= {"names": range(self.width), "skipinitialspace": self.is_padded, "skip_blank_lines": self.width > 1}
        options |= {"sep": self.delimiter.replace(" ", r"\s+"), "keep_default_na": False, "na_values": _EMPTY}
        options |= {"header": None, "decimal": self.decimal or "\a", "low_memory": is_tall}
        with decoded(self.source, self.path, self.said.encoding) as file, warnings.catch_warnings(action="ignore"):
            list(itertools.islice(file, self.start))
            try:
                return pd.read_csv(file, **options).copy(deep=not is_tall)  # which joins its columns
            except (pd.errors.ParserError, UnicodeError) as error:
                self.require_whole(self.rows())
                raise InputError(f"{self.path} cannot be read ({error}); check it for a stray quote") from error

    def rows(self, numbers: Collection[int] | None = None) -> Iterator[Row]:
        """All or some, as they are written."""
        with decoded(self.source, self.path, self.said.encoding) as file:
            yield from self._rows(itertools.islice(file, self.start, None), numbers)

    def _rows(self, text: Iterable[str], numbers: Collection[int] | None = None) -> Iterator[Row]:
        lines, line, number = (own.strip(" \n") + "\n" for own in text), self.start, 0
        for first in lines:
            line += 1
            if self.width != 1 and not first.strip("\n" + "\t" * (self.delimiter != "\t")):
                continue  # a blank line is a row only in a table of one column
            if (is_wanted := numbers is None or number in numbers) or '"' in first:
                reader = csv.reader(itertools.chain([first], lines), delimiter=self.delimiter, skipinitialspace=True)
                try:
                    cells, line = next(reader) or [""], line + reader.line_num - 1
                except csv.Error:
                    raise InputError(f"{self.path}, line {line}: a quote is never closed, or a cell is huge") from None
                yield from [Row(number, line, list(map(str.strip, cells)))] if is_wanted else ()
            number += 1

    def require_whole(self, rows: Iterable[Row]) -> None:
        """pandas would pad a short row with gaps."""
        for _, line, cells in rows:
            if any(cells) and len(cells) != self.width and not self._is_comment(cells):
                raise InputError(
                    f"{self.path}, line {line}: expected {self.width} cells, found {len(cells)}; give every row the "
                    "same columns, check for a stray quote, --delimiter and --decimal, or for sentences use --text"
                )

    def blanks_and_comments(self, frame: pd.DataFrame) -> tuple[list[int], list[int]]:
        """The numbers of such rows of the frame. They end in a gap, but for QIIME's at the top."""
        doubtful = frame.iloc[:, -1].isna().to_numpy() | (np.arange(len(frame)) < 10 * bool(self.types))
        self.require_whole(rows := list(self.rows(set(np.flatnonzero(doubtful).tolist()))) if doubtful.any() else [])
        if len(rows) < doubtful.sum():
            raise InputError(f"{self.path} has a stray quote or control character; remove it")
        return [r.number for r in rows if not any(r.cells)], [r.number for r in rows if self._is_comment(r.cells)]

    def _is_comment(self, cells: list[str]) -> bool:
        """A line with a cell for each column is the header or a sample, whatever it starts with."""
        is_marked = cells[0].startswith(("#", "!", "sep=")) and cells[0].lower() not in NO_LABEL
        is_whole = len(cells) == self.width and (any(cells[1:]) or self.width == 1) and cells[0][1:2] != " "
        return is_marked and (not is_whole or cells[0].lower().startswith("#q2:"))


def _delimiter(lines: list[str], said: Format, path: str) -> str:
    """From the last lines, since the first may be titles."""
    lines = [line[:2048] for line in lines[:10] + lines[10:][-10:] if not re.match(r"[#!]\s|!|sep=", line)] or [""]
    if said.delimiter and said.delimiter in lines[-1]:
        return said.delimiter
    may_be_spaced = not _CSV.search(path) or any(2 * sum(map(is_number, c)) > len(c) for c in map(str.split, lines))
    marks = ["\t", ";", "|", *"," * _commas_split(lines, said.decimal, path), *" " * may_be_spaced]
    sample = "\n".join(lines[-min(10, 2048 // max(1, len(lines[-1]))) :])
    dialect = clevercsv.Detector().detect(sample + "\n", marks)
    return dialect.delimiter if dialect and dialect.delimiter else "\t"


def _commas_split(lines: list[str], decimal: str | None, path: str) -> bool:
    """Whether they may be between cells. No library can tell 1,5 from 1 and 5."""
    words = [word for line in lines for word in line.replace(";", " ").split(None, 99)[:99] if "," in word]
    marks = [mark for mark, form in _WITH_COMMA.items() if words and all(re.fullmatch(form, own) for own in words)]
    if not marks or re.search(r"[\s;]", lines[-1]):
        return not marks or (bool(re.fullmatch(r"[^\t;]+,[^\t;]+", lines[0])) and is_word(lines[0].split()[0]))
    if not decimal and not ("," in lines[0] and all(map(_WHOLE_CELLS.fullmatch, lines))):
        raise InputError(f"{path} may be one column or more; say --decimal , or --decimal . or --delimiter ,")
    return decimal not in marks


def _mostly_words(cells: list[str]) -> bool:
    return 2 * sum(map(is_word, cells[:100])) >= max(1, sum(map(bool, cells[:100])))


def _heads(cells: list[str], below: list[str]) -> bool:
    """Whether it has words above the numbers. R's header has no cell for the row names."""
    pairs = zip(cells[:100], below[len(cells) == len(below) - 1 :], strict=False)
    return len(cells) >= len(below) - 1 and _mostly_words([own for own, other in pairs if is_number(other)])


def _is_title(rows: list[list[str]], last: list[str], width: int) -> bool:
    """A short row is one if a header comes before the numbers. With no header, it must not pass for a sample."""
    cells, filled = rows[0], sum(map(bool, rows[0]))
    above = itertools.takewhile(lambda row: len(row) != width or _heads(row, last) or not all(row[1:]), rows[1:])
    if (filled < max(width, 2) or cells[0] == "#") and any(_heads(row, last) and all(row[1:]) for row in above):
        return is_word(cells[0]) or filled < width - 1
    if filled >= width - (filled > 1) or not is_word(next(filter(None, cells))):
        return False
    return width > 2 or (bool(cells[0]) and is_word(last[0]) == is_word(last[-1]))


def _has_header(rows: list[list[str]], said: Any, key: str | None, path: str) -> bool:
    first, columns = rows[0], list(zip(*rows[1:], strict=False))
    if _heads(first, rows[-1]) or (key or "\n").casefold() in map(str.casefold, first):
        return True
    if len(first) < len(rows[-1]):
        return _mostly_words(first) or is_word(rows[-1][0])
    if said is not None:
        return bool(said)
    if _mostly_words(first):  # unless it is a row of data, whose labels come again further down, but for digits
        pairs = [(cell, column) for cell, column in zip(first, columns, strict=False) if is_word(cell)]
        return not pairs or not all(cell.translate(_ZEROS) in {c.translate(_ZEROS) for c in own} for cell, own in pairs)
    names = first[not first[0] :]
    if names == list(map(str, range(len(names)))):  # as pandas heads columns; but a short run could be data
        return len(names) > 3 or not first[0] or all("." in cell for column in columns for cell in column)
    if columns and (all(map(is_word, columns[0])) if not first[0] else is_id_name(first[0])):
        return True
    cells = [cell.replace(",", ".") for row in rows if len(row) == len(first) for cell in row]
    if len(rows) > 5 and may_be_headings(pd.to_numeric(cells, errors="coerce").reshape(-1, len(first))):
        raise InputError(f"the first row of {path} may be headings or data; say which with --header or --no-header")
    return False
