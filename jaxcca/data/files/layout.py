"""Finding the layout of a table of text from its first lines: the delimiter, any titles, and the header.

CleverCSV chooses among the delimiters that are possible. Where the lines cannot tell, the user is asked to.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import clevercsv
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca.data.files.suspects import may_be_headings
from jaxcca.data.tables.ids import is_id_name
from jaxcca.data.tables.spelling import is_number, is_word

Cells = list[str]  # of one row

JUDGED_ROWS = 10  # enough to get past any titles
JUDGED_CELLS = 100  # enough of a row to tell words from numbers
_JUDGED_CHARACTERS = 2048  # CleverCSV's time grows with the length of its sample
_FEWEST_ROWS = 6  # among fewer, a first row of numbers cannot stand out
_SHORT_RUN = 3  # the numbers 0, 1, 2 could as well be data as headings
_NUMBER_WITH_A_COMMA = {  # by the decimal mark
    ",": r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?",
    ".": r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?",
}
_WHOLE_CELLS = re.compile(r"(?!-0,)[-+]?\d+(,(0|[1-9]\d*))*")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class FileOptions(NamedTuple):
    """What the user states about a file that does not show it. `read_table` describes each field."""

    ids: Sequence[str] = ()
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    na: Sequence[str] = ()
    drop_rows: Sequence[str] = ()

    def ids_among(self, headings: list[str]) -> list[str]:
        """Return the headings that `ids` names. One file's "id" is often another's "ID"."""
        matches = []
        for name in filter(None, self.ids):
            alike = [heading for heading in headings if heading.casefold() == name.casefold()]
            matches += [name] if name in alike else alike[:1]
        return list(dict.fromkeys(matches))


def find_delimiter(head: list[str], options: FileOptions, path: str) -> str:
    """Return the delimiter of a file that starts with these lines. A space stands for any white space.

    The later lines count most, since the first may be titles.
    """
    lines = [line.strip() for line in head if line.strip()]
    lines = lines[:JUDGED_ROWS] + lines[JUDGED_ROWS:][-JUDGED_ROWS:]
    lines = [line[:_JUDGED_CHARACTERS] for line in lines if not re.match(r"[#!]\s|!|sep=", line)]
    if not lines:
        lines = [""]
    if options.delimiter and options.delimiter in lines[-1]:
        return options.delimiter

    # Where only spaces part two numbers, tabs are white space like any other.
    cells = (cell.strip() for line in lines[1:] for cell in line.split("\t"))
    if any(is_word(cell) and all(map(is_number, cell.split())) for cell in cells):
        lines = [" ".join(line.split()) for line in lines]

    candidates = ["\t", ";", "|"]
    if _may_commas_delimit(lines, options.decimal, path):
        candidates.append(",")
    has_spaced_numbers = any(2 * sum(map(is_number, words)) > len(words) for words in map(str.split, lines))
    if has_spaced_numbers or not re.search(r"(?i)\.[ct]sv(\.gz)?$", path):
        candidates.append(" ")
    count = min(JUDGED_ROWS, _JUDGED_CHARACTERS // max(1, len(lines[-1])))
    dialect = clevercsv.Detector().detect("\n".join(lines[-count:]) + "\n", candidates)
    return dialect.delimiter if dialect and dialect.delimiter else "\t"


def _may_commas_delimit(lines: list[str], decimal: str | None, path: str) -> bool:
    """Say whether commas may be between the cells. No library can tell 1,5 from 1 and 5."""
    words = [word for line in lines for word in line.replace(";", " ").split()[:JUDGED_CELLS] if "," in word]
    marks = [mark for mark, form in _NUMBER_WITH_A_COMMA.items() if all(re.fullmatch(form, word) for word in words)]
    if not words or not marks:
        return True
    # Every comma could be inside a number. If something else parts the cells, only a header can show otherwise.
    if re.search(r"[\s;]", lines[-1]):
        return bool(re.fullmatch(r"[^\t;]+,[^\t;]+", lines[0])) and is_word(lines[0].split()[0])
    are_whole_numbers = "," in lines[0] and all(map(_WHOLE_CELLS.fullmatch, lines))
    if not decimal and not are_whole_numbers:
        raise InputError(f"{path} may be one column or more; say --decimal , or --decimal . or --delimiter ,")
    return decimal not in marks


def _are_mostly_words(cells: Cells) -> bool:
    """Say whether words are at least half of the cells that are filled in."""
    cells = cells[:JUDGED_CELLS]
    return 2 * sum(map(is_word, cells)) >= max(1, sum(map(bool, cells)))


def _has_words_over_numbers(cells: Cells, below: Cells) -> bool:
    """Say whether a row has words where the row `below` has numbers."""
    if len(cells) == len(below) - 1:  # R's header has no cell for the row names
        below = below[1:]
    pairs = zip(cells[:JUDGED_CELLS], below, strict=False)
    return len(cells) >= len(below) and _are_mostly_words([cell for cell, lower in pairs if is_number(lower)])


def _does_a_header_come_first(rows: list[Cells], last: Cells, width: int) -> bool:
    """Say whether these rows have a header before they have a complete sample."""
    for cells in rows:
        if not all(cells[1:]):
            continue
        if _has_words_over_numbers(cells, last):
            return True
        if len(cells) == width:
            break
    return False


def is_title(rows: list[Cells], last: Cells, width: int) -> bool:
    """Say whether the first of the rows is a title, in a table of this width whose row `last` is a sample.

    A short row is a title if a header follows it, or else if it cannot pass for a sample.
    """
    first = rows[0]
    filled = [cell for cell in first if cell]
    is_short = len(filled) < max(width, 2) or first[0] == "#"
    if is_short and _does_a_header_come_first(rows[1:], last, width):
        return is_word(first[0]) or len(filled) < width - 1
    lacks_only_one = len(filled) > 1 and len(filled) == width - 1
    if len(filled) >= width or lacks_only_one or not is_word(filled[0]):
        return False
    # With two columns, a lone word may be a sample's name beside a gap.
    return width > 2 or (first[0] != "" and is_word(last[0]) == is_word(last[-1]))


def has_header(rows: list[Cells], options: FileOptions, path: str) -> bool:
    """Say whether the first of the rows holds the headings. Stop if only the user can tell."""
    rows = [cells[:JUDGED_CELLS] for cells in rows]
    first, last = rows[0], rows[-1]
    if _has_words_over_numbers(first, last) or options.ids_among(first):
        return True
    if len(first) < len(last):
        return _are_mostly_words(first) or is_word(last[0])
    if options.header is not None:
        return options.header

    columns = list(zip(*rows[1:], strict=False))
    if _are_mostly_words(first):
        return not _do_labels_recur(first, columns)
    has_corner = first[0] == ""
    names = first[1:] if has_corner else first
    if names == list(map(str, range(len(names)))):  # as pandas heads columns
        return len(names) > _SHORT_RUN or has_corner or all("." in cell for column in columns for cell in column)
    if columns and (is_id_name(first[0]) or (has_corner and all(map(is_word, columns[0])))):
        return True

    alike = [row for row in rows if len(row) == len(first)]
    if len(rows) >= _FEWEST_ROWS and len(alike) > 1:
        cells = [cell.replace(",", ".") for row in alike for cell in row]
        if may_be_headings(pd.to_numeric(cells, errors="coerce").reshape(-1, len(first))):
            raise InputError(f"the first row of {path} may be headings or data; say which with --header or --no-header")
    return False


def _do_labels_recur(first: Cells, columns: list[tuple[str, ...]]) -> bool:
    """Say whether each word of the first row comes again in its column, but for digits, as a sample's labels do."""
    recurs = [
        cell.translate(_DIGITS_TO_ZERO) in {lower.translate(_DIGITS_TO_ZERO) for lower in column}
        for cell, column in zip(first, columns, strict=False)
        if is_word(cell)
    ]
    return bool(recurs) and all(recurs)
