"""What a cell of text is: a number, a word, or a way to write that there is no value."""

import itertools
import re
import string
from collections.abc import Collection, Iterable
from typing import Any

_EXCEL_ERRORS = ["#n/a", "#null!", "#div/0!", "#value!", "#ref!", "#name?", "#num!"]
_STATA_AND_SAS = [f".{letter}" for letter in ["", "_", *string.ascii_lowercase]]
NO_LABEL = frozenset(["", "na", "n/a", "<na>", "nan", "null", r"\n", "?", *_EXCEL_ERRORS, *_STATA_AND_SAS])
NO_NUMBER = NO_LABEL | {"none", "-"}  # which may be labels

_NUMBER = re.compile(
    r"(?i)[-+−]?((\d{1,3}(\s\d{3})+([.,]\d+)?|[.,]?\d[\d.,]*)(e[-+]?\d+)?\s?%?|inf(inity)?)|true|false"
)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def is_word(cell: str) -> bool:
    return not is_number(cell) and cell.lower() not in NO_NUMBER


def are_numbers(distinct: Iterable[Any], gaps: Collection[str] = NO_NUMBER) -> bool:
    """Whether a column with these values holds quantities, so that any word in it is a mistake and not a label.

    Each value counts once: "n.d." may fill most of a column of concentrations.
    """
    cells = [cell for value in itertools.islice(distinct, 1000) if (cell := str(value).strip()).lower() not in gaps]
    numbers = list(filter(is_number, cells))
    has_fraction = any("." in cell or "," in cell for cell in numbers)
    return (10 if has_fraction else 2) * len(numbers) >= len(cells)
