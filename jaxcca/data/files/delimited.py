"""Reading a table of text. `layout` finds where the rows begin, and pandas parses them.

pandas does not say which line a row came from, so the few rows that need a second look are split again with `csv`.
"""

import collections
import csv
import itertools
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca.data.files import layout
from jaxcca.data.files.layout import JUDGED_CELLS, JUDGED_ROWS, Cells, FileOptions
from jaxcca.data.files.lines import Opener, binary_file_error, decoded
from jaxcca.data.files.numerals import decimal_mark
from jaxcca.data.tables.spelling import NO_LABEL

MOST_COLUMNS = 1_000_000  # pandas takes time and memory for each, however few the rows
_LONGEST_LINE = 32 * MOST_COLUMNS
_LONGEST_PREAMBLE = 1000  # lines with which GEO describes a series
_HEAD_CHARACTERS = 2**14  # that are read after the first lines, to show the layout
_DECIMAL_ROWS, _DECIMAL_CELLS = 5, 500  # together enough to show the decimal mark of most files
_WIDE = 1000  # columns, from which pandas must not work in chunks of rows: 300 × 8,000 takes 0.4 s, for 1.0 s
_NO_MARK = "\a"  # a decimal mark that no file has
_GAPS = [spelled for word in NO_LABEL for spelled in (word, word.upper(), word.title())] + ["NaN"]
_GCT_COUNTS = re.compile(r'"?#1\.[23]\W*\n\W*(\d+)\W+(\d+)(?:\W+(\d+)\W+(\d+))?\W*')
_QIIME_ID = re.compile(r"(?i)#?(id|(sample|feature|otu)[ _-]?(id|name))")


class Row(NamedTuple):
    """A row as it is written in the file."""

    number: int  # from 0, as pandas counts them
    line: int  # from 1
    cells: Cells


class GctCounts(NamedTuple):
    """The counts on the second line of a GCT file. Version 1.2 leaves out the last two."""

    rows: int
    samples: int
    annotating_columns: int = 1
    annotating_rows: int = 0


class DelimitedFile:
    """A table of text, with the layout that its first lines show.

    Attributes:
        start: The number of lines above the rows.
        header: The headings, if there are any.
        names: A name for each column, which is its heading or else its number from 1.
        first_row: The cells of the first sample.
        decimal: The decimal mark, if the first rows show it or the user states it.
        qiime_types: QIIME's type for each column, if the file has them.
        gct: The counts that a GCT file states.
    """

    def __init__(self, path: str, source: Opener, options: FileOptions) -> None:
        self.path = path
        self.source = source
        self.options = options
        self.start = 0
        self.width = 0
        self.header: Cells = []
        self.gct: GctCounts | None = None

        head = self._read_head()
        self.delimiter = layout.find_delimiter(head, options, path)
        if max(line.count(self.delimiter) for line in head) >= MOST_COLUMNS:
            raise InputError(f"{path} has over {MOST_COLUMNS:,} columns; keep fewer, or save it as .npy")
        self.is_padded = any(f"{self.delimiter} " in line for line in head)  # allowing for that slows pandas
        rows = [row for row in self._split(head) if any(row.cells)]
        self.qiime_types = next((row.cells for row in rows if row.cells[0].lower() == "#q2:types"), [])

        counts = _GCT_COUNTS.fullmatch("".join(head[:2]))
        if counts and len(rows) > 2:
            self.gct = GctCounts(*(int(count) for count in counts.groups() if count))
            self.header = rows[2].cells
            self.start = rows[2].line + self.gct.annotating_rows
            rows = list(itertools.islice(self.rows(), JUDGED_ROWS))
        else:
            rows = self._skip_to_samples(rows)
        if not rows:
            raise InputError(f"{path} has no rows of numbers; check the path, or for sentences use --text")

        self.first_row = rows[0].cells
        self.names = self._name_columns()
        self.width = len(self.names)
        self._require_complete(rows[:1])
        sample = [row.cells[:JUDGED_CELLS] for row in rows[: _DECIMAL_ROWS + _DECIMAL_CELLS // self.width]]
        self.decimal = decimal_mark(list(zip(*sample, strict=False)), self.delimiter, options.decimal, path)

    def _read_head(self) -> list[str]:
        """Return the first lines. Those with which GEO describes a series can run to megabytes, and are skipped."""
        with decoded(self.source, self.path, self.options.encoding) as file:
            first = file.readline(_LONGEST_LINE)
            while re.match(r"!\w+_|\s+$", first) and self.start < _LONGEST_PREAMBLE:
                self.start += 1
                first = file.readline(_LONGEST_LINE)
            head = [first] + [file.readline(_LONGEST_LINE) for _ in range(JUDGED_ROWS - 1)]
            head += file.readlines(_HEAD_CHARACTERS)
        if any("\0" in line for line in head):
            raise binary_file_error(self.path)
        return head

    def _skip_to_samples(self, rows: list[Row]) -> list[Row]:
        """Move `start` past any titles and header, and return the rows below them that are no comments."""
        last_widths = [len(row.cells) for row in rows[:-JUDGED_ROWS:-1]]
        self.width = max(last_widths, key=last_widths.count, default=0)
        rows = [row for row in rows if not self._is_comment(row.cells)]
        while len(rows) > 1 and layout.is_title([row.cells for row in rows[:JUDGED_ROWS]], rows[-1].cells, self.width):
            _, self.start, title = rows.pop(0)
            words = title[0].split()  # which are the headings, if those were typed with spaces between
            self.header = words if len(words) == self.width > 1 else []
        options = self.options
        if self.header and options.header:  # the header that the user means has been found
            options = options._replace(header=False)
        if rows and layout.has_header([row.cells for row in rows], options, self.path):
            _, self.start, self.header = rows.pop(0)
        return rows

    def _name_columns(self) -> list[str]:
        """Return a name for each column. That of a first column of row labels is empty."""
        if not self.header:
            return column_names([""] * len(self.first_row), self.path)
        if len(self.header) == len(self.first_row) - 1:
            self.header.insert(0, "")  # R leaves out the heading of its row names
        has_row_labels = len(self.header) > 1 and not self.header[0]
        return column_names(self.header, self.path, has_row_labels)

    def parse(self, **read_csv_options: Any) -> pd.DataFrame:
        """Read all the rows. If no cell has shown the decimal mark yet, those that have one stay text."""
        is_wide = self.width >= _WIDE
        with decoded(self.source, self.path, self.options.encoding) as file, warnings.catch_warnings(action="ignore"):
            for _ in range(self.start):
                if not file.readline():
                    break
            try:
                frame = pd.read_csv(
                    file,
                    names=self.names,
                    header=None,
                    sep=self.delimiter.replace(" ", r"\s+"),
                    decimal=_NO_MARK if self.decimal is None else self.decimal,
                    na_values=_GAPS,
                    keep_default_na=False,
                    skipinitialspace=self.is_padded,
                    skip_blank_lines=self.width > 1,
                    low_memory=not is_wide,
                    **read_csv_options,
                )
            except (pd.errors.ParserError, UnicodeError) as error:
                self._require_complete(self.rows())
                raise InputError(f"{self.path} cannot be read ({error}); check it for a stray quote") from error
        return frame.copy(deep=is_wide)  # which joins its many columns into one block

    def rows(self, numbers: Collection[int] | None = None) -> Iterator[Row]:
        """Yield the rows that have these numbers, or all."""
        with decoded(self.source, self.path, self.options.encoding) as file:
            yield from self._split(itertools.islice(file, self.start, None), numbers)

    def _split(self, text: Iterable[str], numbers: Collection[int] | None = None) -> Iterator[Row]:
        """Yield those rows from lines that begin at `start`, and count them as pandas does."""
        if self.delimiter == " ":
            text = (line.replace("\t", " ") for line in text)
        lines = (line.strip(" \n") + "\n" for line in text)
        line_number = self.start
        row_number = 0
        for line in lines:
            line_number += 1
            if self.width != 1 and line.isspace() and self.delimiter not in line:
                continue  # a blank line is a row only in a table of one column
            is_wanted = numbers is None or row_number in numbers
            if is_wanted or '"' in line:  # a quoted cell may go on over several lines
                reader = csv.reader(itertools.chain([line], lines), delimiter=self.delimiter, skipinitialspace=True)
                try:
                    cells = [cell.strip() for cell in next(reader)]
                except csv.Error:
                    raise InputError(
                        f"{self.path}, line {line_number}: a quote is never closed, or a cell is huge"
                    ) from None
                line_number += reader.line_num - 1
            if is_wanted:
                yield Row(row_number, line_number, cells if cells else [""])
            row_number += 1

    def _require_complete(self, rows: Iterable[Row]) -> None:
        """Refuse a row with too many cells or too few. pandas would pad a short one with gaps."""
        for _, line, cells in rows:
            if any(cells) and len(cells) != self.width and not self._is_comment(cells):
                raise InputError(
                    f"{self.path}, line {line}: expected {self.width} cells, found {len(cells)}; give every row the "
                    "same columns, check for a stray quote, --delimiter and --decimal, or for sentences use --text"
                )

    def blanks_and_comments(self, frame: pd.DataFrame) -> tuple[list[int], list[int]]:
        """Return the numbers of the blank rows of the parsed `frame`, and those of its comments."""
        # Only the rows that start with # or end in a gap need a second look.
        first_cells = frame.iloc[:, 0]
        has_hash = np.zeros(len(frame), bool)
        if first_cells.dtype.kind == "O":
            has_hash = first_cells.astype(str).str.startswith("#", na=False).to_numpy(bool)
        doubtful = set(np.flatnonzero(frame.iloc[:, -1].isna() | has_hash).tolist())
        rows = list(self.rows(doubtful)) if doubtful else []
        self._require_complete(rows)
        if len(rows) < len(doubtful):
            raise InputError(f"{self.path} has a stray quote or control character; remove it")

        # In QIIME's metadata, # also comments out a whole sample. Elsewhere it may start an id.
        hash_hides_samples = self._is_qiime() and not has_hash.all()
        blanks = [row.number for row in rows if not any(row.cells)]
        comments = [
            number
            for number, _, cells in rows
            if self._is_comment(cells) or (hash_hides_samples and cells[0].startswith("#"))
        ]
        return blanks, comments

    def _is_qiime(self) -> bool:
        """Say whether this is QIIME's table of metadata."""
        name = self.names[0]
        if _QIIME_ID.fullmatch(name) and (self.delimiter == "\t" or name.startswith("#")):
            return True
        return bool(self.qiime_types)

    def _is_comment(self, cells: Cells) -> bool:
        """Say whether a row is a comment. One with a cell for each column is not, whatever it starts with."""
        first = cells[0]
        if not first.startswith(("#", "!", "sep=")) or first.lower() in NO_LABEL:
            return False
        is_complete = len(cells) == self.width and (any(cells[1:]) or self.width == 1)
        return not is_complete or first[1:2] == " " or first.lower().startswith("#q2:")


def column_names(headings: Iterable[object], path: str, has_row_labels: bool = False) -> list[str]:
    """Return each column's heading, or its number from 1 if it has none. Row labels get no name."""
    names = [heading if heading else str(number) for number, heading in enumerate(map(str, headings), 1)]
    if has_row_labels:
        names[0] = ""
    if len(set(names)) < len(names):
        repeated, _ = collections.Counter(names).most_common(1)[0]
        raise InputError(f"{path} repeats the name {repeated!r}; give each column its own, or use --text")
    return names
