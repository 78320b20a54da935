"""Tables as text. CleverCSV finds the delimiter and pandas parses the rows; this finds where the rows begin."""

import collections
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
from jaxcca.data.files.lines import Opener, binary, decoded
from jaxcca.data.files.numerals import decimal_mark
from jaxcca.data.files.suspects import may_be_headings
from jaxcca.data.ids import is_id_name
from jaxcca.data.spelling import NO_LABEL, is_number, is_word

MOST_COLUMNS = 1_000_000
_LONGEST_LINE = 32 * MOST_COLUMNS
_EMPTY = [spelled for word in NO_LABEL for spelled in (word, word.upper(), word.title())] + ["NaN"]
_WITH_COMMA = {",": r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?", ".": r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"}
_WHOLE_CELLS = re.compile(r"(?!-0,)[-+]?\d+(,(0|[1-9]\d*))*")
_GCT = re.compile(r'"?#1\.[23]\W*\n\W*(\d+)\W+(\d+)(?:\W+(\d+)\W+(\d+))?\W*')
_QIIME_ID = re.compile(r"(?i)#?(id|(sample|feature|otu)[ _-]?(id|name))")
_ZEROS = str.maketrans("123456789", "0" * 9)


class Format(NamedTuple):
    """What the user says of a file that does not show it. `read_table` describes each field."""

    ids: Sequence[str] = ()
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    na: Sequence[str] = ()
    drop_rows: Sequence[str] = ()

    def among(self, headings: list[str]) -> list[str]:
        """Return the headings that `ids` names. One file's "id" is often another's "ID"."""
        found: list[str] = []
        for name in filter(None, dict.fromkeys(self.ids)):
            found += [name] if name in headings else [own for own in headings if own.casefold() == name.casefold()][:1]
        return list(dict.fromkeys(found))


class Row(NamedTuple):
    number: int  # from 0, as pandas counts them
    line: int
    cells: list[str]


class Text:
    """The layout of a delimited file, as its first lines show it.

    Attributes:
        start: The number of lines above the rows.
        header: The headings, if there are any.
        names: A name for each column, which is its heading or else its number from 1.
        types: QIIME's type for each column, if the file has them.
        gct: The counts that a GCT file states: of rows, samples and annotating columns.
    """

    def __init__(self, path: str, source: Opener, said: Format) -> None:
        self.path, self.source, self.said, self.start, self.width = path, source, said, 0, 0
        head = self._head()
        self.delimiter = _delimiter([line.strip() for line in head if line.strip()], said, path)
        if max(line.count(self.delimiter) for line in head) >= MOST_COLUMNS:
            raise InputError(f"{path} has over {MOST_COLUMNS:,} columns; keep fewer, or save it as .npy")
        self.is_padded = any(f"{self.delimiter} " in line for line in head)  # allowing for that slows pandas
        rows = [row for row in self._split(head) if any(row.cells)]
        self.types = next((row.cells for row in rows if row.cells[0].lower() == "#q2:types"), [])
        self.header: list[str] = []
        self.gct: list[int] = []
        if (stated := _GCT.fullmatch("".join(head[:2]))) and len(rows) > 2:
            *self.gct, notes = int(stated[1]), int(stated[2]), int(stated[3] or 1), int(stated[4] or 0)
            self.header, self.start = rows[2].cells, rows[2].line + notes
            rows = list(itertools.islice(self.rows(), 10))
        else:
            rows = self._below_header(rows)
        if not rows:
            raise InputError(f"{path} has no rows of numbers; check the path, or for sentences use --text")
        self.first = rows[0].cells
        if self.header and len(self.header) == len(self.first) - 1:
            self.header.insert(0, "")  # R leaves out the heading of its row names
        self.has_row_labels = len(self.header) > 1 and not self.header[0]
        self.names = named(self.header or [""] * len(self.first), path, self.has_row_labels)
        self.width = len(self.names)
        self.require_whole(rows[:1])
        columns = zip(*(row.cells[:100] for row in rows[: 5 + 500 // self.width]), strict=False)
        self.decimal = decimal_mark(list(columns), self.delimiter, said.decimal, path)

    def _head(self) -> list[str]:
        """Return the first lines, after those with which GEO describes a series. They can run to megabytes."""
        with decoded(self.source, self.path, self.said.encoding) as file:
            while re.match(r"!\w+_|\s+$", first := file.readline(_LONGEST_LINE)) and self.start < 1000:
                self.start += 1
            head = [first] + [file.readline(_LONGEST_LINE) for _ in range(9)] + file.readlines(2**14)
        if any("\0" in line for line in head):
            raise binary(self.path)
        return head

    def _below_header(self, rows: list[Row]) -> list[Row]:
        """Pass over any comments, titles and header, and return the rest."""
        sizes = [len(row.cells) for row in rows[:-10:-1]]
        self.width = max(sizes, key=sizes.count, default=0)
        rows = [row for row in rows if not self._is_comment(row.cells)]
        while len(rows) > 1 and _is_title([row.cells for row in rows[:10]], rows[-1].cells, self.width):
            _, self.start, title = rows.pop(0)
            words = title[0].split()  # which are the headings, if those were typed with spaces between
            self.header = words if len(words) == self.width > 1 else []
        said = self.said._replace(header=False) if self.header and self.said.header else self.said
        if rows and _has_header([row.cells[:100] for row in rows], said, self.path):
            _, self.start, self.header = rows.pop(0)
        return rows

    def parse(self, **options: Any) -> pd.DataFrame:
        """Read all the rows. If no cell has shown the decimal mark yet, those that have one stay text."""
        is_tall = self.width < 1000  # pandas works in chunks of rows, at a cost for each column of each
        options |= {
            "names": self.names,
            "header": None,
            "sep": self.delimiter.replace(" ", r"\s+"),
            "decimal": self.decimal or "\a",
            "na_values": _EMPTY,
            "keep_default_na": False,
            "skipinitialspace": self.is_padded,
            "skip_blank_lines": self.width > 1,
            "low_memory": is_tall,
        }
        with decoded(self.source, self.path, self.said.encoding) as file, warnings.catch_warnings(action="ignore"):
            list(itertools.islice(file, self.start))
            try:
                return pd.read_csv(file, **options).copy(deep=not is_tall)  # which joins its columns
            except (pd.errors.ParserError, UnicodeError) as error:
                self.require_whole(self.rows())
                raise InputError(f"{self.path} cannot be read ({error}); check it for a stray quote") from error

    def rows(self, numbers: Collection[int] | None = None) -> Iterator[Row]:
        """Yield all or some of the rows, as they are written."""
        with decoded(self.source, self.path, self.said.encoding) as file:
            yield from self._split(itertools.islice(file, self.start, None), numbers)

    def _split(self, text: Iterable[str], numbers: Collection[int] | None = None) -> Iterator[Row]:
        tab = " " if self.delimiter == " " else "\t"
        lines = (written.replace("\t", tab).strip(" \n") + "\n" for written in text)
        line, number = self.start, 0
        for first in lines:
            line += 1
            if self.width != 1 and first.isspace() and self.delimiter not in first:
                continue  # a blank line is a row only in a table of one column
            is_wanted = numbers is None or number in numbers
            if is_wanted or '"' in first:  # a quoted cell may go on over several lines
                reader = csv.reader(itertools.chain([first], lines), delimiter=self.delimiter, skipinitialspace=True)
                try:
                    cells = next(reader) or [""]
                except csv.Error:
                    raise InputError(f"{self.path}, line {line}: a quote is never closed, or a cell is huge") from None
                line += reader.line_num - 1
            if is_wanted:
                yield Row(number, line, list(map(str.strip, cells)))
            number += 1

    def require_whole(self, rows: Iterable[Row]) -> None:
        """Refuse a short row, which pandas would pad with gaps."""
        for _, line, cells in rows:
            if any(cells) and len(cells) != self.width and not self._is_comment(cells):
                raise InputError(
                    f"{self.path}, line {line}: expected {self.width} cells, found {len(cells)}; give every row the "
                    "same columns, check for a stray quote, --delimiter and --decimal, or for sentences use --text"
                )

    def blanks_and_comments(self, frame: pd.DataFrame) -> tuple[list[int], list[int]]:
        """Return the numbers of such rows. Only those that start with # or end in a gap need a second look."""
        starts = frame.iloc[:, 0]
        is_marked = np.asarray(starts.dtype.kind == "O" and starts.astype(str).str.startswith("#", na=False), bool)
        doubtful = set(np.flatnonzero(frame.iloc[:, -1].isna() | is_marked).tolist())
        rows = list(self.rows(doubtful)) if doubtful else []
        self.require_whole(rows)
        if len(rows) < len(doubtful):
            raise InputError(f"{self.path} has a stray quote or control character; remove it")
        # In QIIME's metadata, # also comments out a whole sample. Elsewhere it may start an id.
        is_qiime = _QIIME_ID.fullmatch(self.names[0]) and (self.delimiter == "\t" or self.names[0][0] == "#")
        marks = ("#",) if (is_qiime or self.types) and not is_marked.all() else ()
        comments = [row.number for row in rows if self._is_comment(row.cells) or row.cells[0].startswith(marks)]
        return [row.number for row in rows if not any(row.cells)], comments

    def _is_comment(self, cells: list[str]) -> bool:
        """A line with a cell for each column is the header or a sample, whatever it starts with."""
        is_marked = cells[0].startswith(("#", "!", "sep=")) and cells[0].lower() not in NO_LABEL
        is_whole = len(cells) == self.width and (any(cells[1:]) or self.width == 1) and cells[0][1:2] != " "
        return is_marked and (not is_whole or cells[0].lower().startswith("#q2:"))


def named(headings: Iterable[Any], path: str, has_row_labels: bool = False) -> list[str]:
    """Give each column its heading as a name, or its number from 1 if it has none. Row labels get no name."""
    names = [str(heading) or str(j + 1) for j, heading in enumerate(headings)]
    names[:has_row_labels] = [""] * has_row_labels
    if len(set(names)) < len(names):
        twice = collections.Counter(names).most_common(1)[0][0]
        raise InputError(f"{path} repeats the name {twice!r}; give each column its own, or use --text")
    return names


def _delimiter(lines: list[str], said: Format, path: str) -> str:
    """Find it from the last of these lines, since the first may be titles. A space stands for any white space."""
    lines = [line[:2048] for line in lines[:10] + lines[10:][-10:] if not re.match(r"[#!]\s|!|sep=", line)] or [""]
    if said.delimiter and said.delimiter in lines[-1]:
        return said.delimiter
    # Where only spaces part two numbers, tabs are white space like any other.
    cells = (cell.strip() for line in lines[1:] for cell in line.split("\t"))
    if any(is_word(cell) and all(map(is_number, cell.split())) for cell in cells):
        lines = [" ".join(line.split()) for line in lines]
    has_numbers = any(2 * sum(map(is_number, words)) > len(words) for words in map(str.split, lines))
    marks = ["\t", ";", "|"]
    if _commas_split(lines, said.decimal, path):
        marks.append(",")
    if has_numbers or not re.search(r"(?i)\.[ct]sv(\.gz)?$", path):
        marks.append(" ")
    sample = "\n".join(lines[-min(10, 2048 // max(1, len(lines[-1]))) :])
    dialect = clevercsv.Detector().detect(sample + "\n", marks)
    return dialect.delimiter if dialect and dialect.delimiter else "\t"


def _commas_split(lines: list[str], decimal: str | None, path: str) -> bool:
    """Say whether commas may be between the cells. No library can tell 1,5 from 1 and 5."""
    words = [word for line in lines for word in line.replace(";", " ").split(None, 99)[:99] if "," in word]
    marks = [mark for mark, form in _WITH_COMMA.items() if words and all(re.fullmatch(form, word) for word in words)]
    if not marks:
        return True
    if re.search(r"[\s;]", lines[-1]):
        return bool(re.fullmatch(r"[^\t;]+,[^\t;]+", lines[0])) and is_word(lines[0].split()[0])
    if not decimal and not ("," in lines[0] and all(map(_WHOLE_CELLS.fullmatch, lines))):
        raise InputError(f"{path} may be one column or more; say --decimal , or --decimal . or --delimiter ,")
    return decimal not in marks


def _mostly_words(cells: list[str]) -> bool:
    return 2 * sum(map(is_word, cells[:100])) >= max(1, sum(map(bool, cells[:100])))


def _heads(cells: list[str], below: list[str]) -> bool:
    """Say whether a row has words above the numbers of another. R's header has no cell for the row names."""
    pairs = zip(cells[:100], below[len(cells) == len(below) - 1 :], strict=False)
    return len(cells) >= len(below) - 1 and _mostly_words([cell for cell, lower in pairs if is_number(lower)])


def _is_title(rows: list[list[str]], last: list[str], width: int) -> bool:
    """A short first row is a title if a header comes before the numbers, or else if it cannot pass for a sample."""
    cells, filled = rows[0], sum(map(bool, rows[0]))
    above = itertools.takewhile(lambda row: len(row) != width or _heads(row, last) or not all(row[1:]), rows[1:])
    if (filled < max(width, 2) or cells[0] == "#") and any(_heads(row, last) and all(row[1:]) for row in above):
        return is_word(cells[0]) or filled < width - 1
    if filled >= width - (filled > 1) or not is_word(next(filter(None, cells))):
        return False
    return width > 2 or (bool(cells[0]) and is_word(last[0]) == is_word(last[-1]))


def _has_header(rows: list[list[str]], said: Format, path: str) -> bool:
    first, columns = rows[0], list(zip(*rows[1:], strict=False))
    if _heads(first, rows[-1]) or said.among(first):
        return True
    if len(first) < len(rows[-1]):
        return _mostly_words(first) or is_word(rows[-1][0])
    if said.header is not None:
        return said.header
    if _mostly_words(first):  # unless it is a row of data, whose labels come again further down, but for digits
        pairs = [(cell, column) for cell, column in zip(first, columns, strict=False) if is_word(cell)]
        return not pairs or not all(cell.translate(_ZEROS) in {c.translate(_ZEROS) for c in own} for cell, own in pairs)
    names = first[not first[0] :]
    if names == list(map(str, range(len(names)))):  # as pandas heads columns; but a short run could be data
        return len(names) > 3 or not first[0] or all("." in cell for column in columns for cell in column)
    if columns and (is_id_name(first[0]) if first[0] else all(map(is_word, columns[0]))):
        return True
    cells = [cell.replace(",", ".") for row in rows if len(row) == len(first) for cell in row]
    if len(rows) > 5 and may_be_headings(pd.to_numeric(cells, errors="coerce").reshape(-1, len(first))):
        raise InputError(f"the first row of {path} may be headings or data; say which with --header or --no-header")
    return False
