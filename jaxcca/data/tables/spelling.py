"""What a cell of text is: a number, a word, or a way to write that there is no value."""

import itertools
import re
import string
from collections.abc import Collection, Iterable

_EXCEL_ERRORS = ["#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"]
_STATA_AND_SAS = [f".{letter}" for letter in ["", "_", *string.ascii_lowercase]]
# The ways to write a gap, in lower case. In a column of labels, "none" and "-" may be labels.
NO_LABEL = frozenset(["", "na", "n/a", "<na>", "nan", "null", r"\n", "?", *_EXCEL_ERRORS, *_STATA_AND_SAS])
NO_NUMBER = NO_LABEL | {"none", "-"}

JUDGED_CELLS = 1000  # distinct values of a column, which is enough to tell what it holds

_NUMBER = re.compile(
    r"(?i)[-+−]?((\d{1,3}(\s\d{3})+([.,]\d+)?|[.,]?\d[\d.,]*)(e[-+]?\d+)?\s?%?|inf(inity)?)|true|false"
)
# A column holds quantities if one value in this many is a number. Labels may be whole numbers, but seldom fractions.
_VALUES_PER_NUMBER = 2
_VALUES_PER_FRACTION = 10


def is_number(cell: str) -> bool:
    """Say whether a cell is a number in any country's style, a percentage, or a truth value."""
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    """Say whether a cell is neither a number nor a gap."""
    return not is_number(cell) and cell.lower() not in NO_NUMBER


def are_numbers(distinct: Iterable[object], gaps: Collection[str] = NO_NUMBER) -> bool:
    """Say whether a column with these values holds quantities, so that any word in it is a mistake and not a label.

    Each value counts once: "n.d." may fill most of a column of concentrations.
    """
    cells = [str(value).strip() for value in itertools.islice(distinct, JUDGED_CELLS)]
    cells = [cell for cell in cells if cell.lower() not in gaps]
    numbers = list(filter(is_number, cells))
    has_fraction = any("." in cell or "," in cell for cell in numbers)
    values_per_number = _VALUES_PER_FRACTION if has_fraction else _VALUES_PER_NUMBER
    return values_per_number * len(numbers) >= len(cells)
