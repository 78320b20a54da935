"""Tables as text. pandas parses them; this finds the header, and refuses what could mean two things."""

import csv
import io
import re
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca.data.cells import NO_LABEL, decimal_mark, is_number, is_word
from jaxcca.data.lines import Opener, encoding_of

MOST_COLUMNS = 1_000_000
_EMPTY = [own for word in NO_LABEL for own in (word, word.upper(), word.title())] + ["NaN"]
_DECIMAL = r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?"
_THOUSANDS = r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"
_PLAIN_CELLS = re.compile(r"\s*(?!-0,)[-+]?\d+(,(0|[1-9]\d*))*\s*")

Row = tuple[int, list[str]]  # the number of its last line, and its cells


class Dialect(NamedTuple):
    """What the user says of the files, for those that do not show it."""

    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None


class Text:
    """`names` is the header, if there is one. The rows follow line `start`."""

    def __init__(self, path: str, source: Opener, dialect: Dialect, key: str | None) -> None:
        with source() as file:
            self.path, self.source, self.encoding, self.start = path, source, encoding_of(file, path), 0
        with self._open() as file:
            head = [file.readline(32 * MOST_COLUMNS) for _ in range(10)] + file.readlines(2**16)
        self.delimiter = _delimiter(head, dialect, path)
        if max(line.count(self.delimiter) for line in head) >= MOST_COLUMNS:
            raise InputError(f"{path} has over {MOST_COLUMNS:,} columns; keep fewer, or save it as .npy")
        rows = [row for row in self.records(head) if any(row[1])]
        self.width = max(sizes := [len(cells) for _, cells in rows[::-1][:9]] or [0], key=sizes.count)
        while len(rows) > 1 and _is_title([cells for _, cells in rows[:10]], rows[-1][1], self.width):
            self.start = rows.pop(0)[0]
        self.names: list[str] = []
        if rows and _has_header([cells[:100] for _, cells in rows], dialect.header, key, path):
            self.start, self.names = rows.pop(0)
        if not rows:
            raise InputError(f"{path} has no rows of numbers; check the path, or for sentences use --text")
        if self.names and len(self.names) == len(rows[0][1]) - 1:
            self.names.insert(0, "")  # R leaves out the heading of its row names
        self.width, self.said = len(self.names or rows[0][1]), dialect.decimal
        self.blank_rows(rows[:1])
        self.decimal = decimal_mark([cells[:100] for _, cells in rows[:500]], self.delimiter, self.said, path)

    def parse(self, **options: Any) -> pd.DataFrame:
        is_tall = self.width < 1000  # pandas works in chunks of rows, at a cost for each column of each
        layout = {"names": range(self.width), "skipinitialspace": True, "skip_blank_lines": self.width > 1}
        layout |= {"sep": self.delimiter.replace(" ", r"\s+"), "keep_default_na": False, "na_values": _EMPTY}
        try:
            with self._open() as file, warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
                frame = pd.read_csv(file, header=None, decimal=self.decimal, low_memory=is_tall, **layout, **options)
            return frame if is_tall else frame.copy()  # which joins the columns into blocks
        except (pd.errors.ParserError, UnicodeError) as error:
            self.blank_rows(self.records())
            raise InputError(f"{self.path} cannot be read ({error}); check it for a stray quote") from error

    def records(self, lines: Iterable[str] | None = None) -> Iterator[Row]:
        """The rows as they are written. A blank line is one only in a table of one column."""
        with self._open() as file:
            stripped = (line.strip(" \n") for line in lines or file)
            reader = csv.reader((f"{line}\n" for line in stripped), delimiter=self.delimiter, skipinitialspace=True)
            last = 0
            try:
                for cells in reader:
                    if (last := reader.line_num) and (cells or (not lines and self.width == 1)):
                        yield self.start + last, [cell.strip() for cell in cells or [""]]
            except (csv.Error, UnicodeError) as error:
                is_quote = isinstance(error, csv.Error)
                cause = "a quote is never closed, or a cell is huge" if is_quote else "the text is damaged"
                raise InputError(f"{self.path}, after line {self.start + last}: {cause}; correct it") from error

    def blank_rows(self, rows: Iterable[Row]) -> list[bool]:
        """pandas would pad a short row with gaps."""
        blank = []
        for line, cells in rows:
            if any(cells) and len(cells) != self.width:
                raise InputError(
                    f"{self.path}, line {line}: expected {self.width} cells, found {len(cells)}; give every row the "
                    "same columns, check for a stray quote, --delimiter and --decimal, or for sentences use --text"
                )
            blank.append(not any(cells))
        return blank

    def _open(self) -> io.TextIOWrapper:
        file = io.TextIOWrapper(self.source(), self.encoding)
        for _ in range(self.start):
            file.readline()
        return file


def _delimiter(head: list[str], dialect: Dialect, path: str) -> str:
    """The first that most rows have. The last lines are data, where the first may be titles."""
    lines = [re.sub(r'"[^"]*"', "0", line).strip(" \n") for line in head if line.strip()][-20:]
    commas = [cell for line in head for cell in re.sub(r'"[^"]*"', "0", line).split(None, 99)[:99] if "," in cell]
    forms = {form for form in (_DECIMAL, _THOUSANDS) if commas and all(re.fullmatch(form, own) for own in commas)}
    splits = not forms  # otherwise each comma could be inside a number
    if forms and (dialect.delimiter == "," or not any(mark in lines[-1] for mark in "\t;|")):
        if " " in lines[-1]:
            splits = dialect.delimiter == "," or ("," in head[0] and is_word(head[0].split()[0]))
        elif dialect.decimal or dialect.delimiter == ",":
            splits = dialect.delimiter == "," or {".": _THOUSANDS, ",": _DECIMAL}[dialect.decimal or "."] not in forms
        elif not (splits := "," in head[0] and all(map(_PLAIN_CELLS.fullmatch, head))):
            raise InputError(f"{path} may be one column or more; say --decimal , or --decimal . or --delimiter ,")
    marks = [*(dialect.delimiter or ""), *"\t;|", *"," * splits]
    words = re.search(r"(?i)\.[ct]sv(\.gz)?$", path) and all(_mostly_words(line.split()[:100]) for line in lines)
    return next(
        (own for own in marks + [" "] * (not words) if 2 * sum(own in line for line in lines) > len(lines)), "\t"
    )


def _mostly_words(cells: list[str]) -> bool:
    return 2 * sum(map(is_word, cells)) >= max(1, sum(map(bool, cells)))


def _heads(cells: list[str], below: list[str]) -> bool:
    """Whether it has words above the numbers."""
    return _mostly_words([own for own, other in zip(cells[:100], below, strict=False) if is_number(other)])


def _is_title(rows: list[list[str]], last: list[str], width: int) -> bool:
    cells, filled = rows[0], sum(map(bool, rows[0]))
    if re.match(r"#(?!N/A)|sep=", cells[0]):  # but #SampleID heads a column
        return len(cells) != width or not re.match(r"#\w", cells[0]) or rows[1][0][:1] == "#" or _heads(rows[1], last)
    if filled < max(width, 2) and any(_heads(row, last) and all(row[1:]) and len(row) == width for row in rows[1:]):
        return is_word(cells[0]) and (width > 1 or is_word(rows[1][0]))
    if filled >= width - (filled > 1) or not is_word(next(filter(None, cells))):
        return False
    return width > 2 or (bool(cells[0]) and is_word(last[0]) == is_word(last[-1]))


def _has_header(rows: list[list[str]], said: bool | None, key: str | None, path: str) -> bool:
    first, columns = rows[0], list(zip(*rows[1:], strict=False))
    if _heads(first, rows[-1]) or (key or "\n").casefold() in map(str.casefold, first):
        return True
    if len(first) < len(rows[-1]):
        return _mostly_words(first) or is_word(rows[-1][0])
    if said is not None:
        return said
    if _mostly_words(first):  # unless it is a row of data, whose labels come again further down, but for digits
        pairs = [(cell, column) for cell, column in zip(first, columns, strict=False) if is_word(cell)]
        return not pairs or not all(
            re.sub(r"\d", "0", cell) in {re.sub(r"\d", "0", c) for c in own} for cell, own in pairs
        )
    names = first[not first[0] :]
    if names == list(map(str, range(len(names)))):  # as pandas heads columns; but a short run could be data
        return len(names) > 3 or not first[0] or all("." in cell for column in columns for cell in column)
    if not first[0] and columns and all(map(is_word, columns[0])):
        return True
    if len(rows) > 5 and _stands_out([own for own in rows if len(own) == len(first)]):
        raise InputError(f"the first row of {path} may be headings or data; say which with --header or --no-header")
    return False


def _stands_out(rows: list[list[str]]) -> bool:
    """Headings such as wavelengths or years are far from the values, whole above fractions, or evenly spaced."""
    values = pd.DataFrame(rows).apply(lambda own: pd.to_numeric(own.str.replace(",", "."), errors="coerce"))
    if len(rows) < 2 or (values := values.dropna(axis=1, subset=[0, 1])).empty:
        return False
    first, rest, steps = values.iloc[0], values.iloc[1:], np.diff(values.iloc[0])
    far = ((first - rest.median()).abs() > 3 * (rest.max() - rest.min())).mean() > 0.8
    whole = (first % 1 == 0).all() and (rest % 1 != 0).mean(axis=None) > 0.7
    even = len(steps) > 3 and steps[0] != 0 and (steps == steps[0]).mean() > 0.8
    ordered = len(steps) > 0 and ((steps > 0).all() or (steps < 0).all())
    return bool(even or (far and (whole or ordered)) or (whole and ordered and len(steps) > 1))
