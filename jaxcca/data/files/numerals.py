"""Reading numbers as people write them: with decimal commas, thousands separators and percent signs."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from jaxcca._core.errors import InputError
from jaxcca.data.tables.spelling import is_number

_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+%?")  # 1,234 is a little over one, or over a thousand
_DECIMAL_MARKS_BESIDE = {",": ".", ".": ",", " ": ".,"}  # each thousands separator


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str, stated: str | None, path: str) -> str | None:
    """Return the decimal mark that most cells show, or else the stated one. It is None if no cell has either mark."""
    marked = [cell for column in columns for cell in column if ("." in cell or "," in cell) and is_number(cell)]
    if not marked:
        return stated
    clear = [cell for cell in marked if not _AMBIGUOUS.fullmatch(cell) and cell.count(".") < 2]
    shown = [max(".,", key=cell.rfind) for cell in clear]
    if stated in shown:
        return stated
    if shown:  # an id or a date may have the other mark
        return max(".,", key=shown.count)

    dotted = {cell for cell in marked if "." in cell and _AMBIGUOUS.fullmatch(cell)}
    if dotted and delimiter == ",":
        return "."
    if stated:
        return stated
    # Semicolons go with decimal commas, and 987 beside 1.234 suggests thousands.
    is_mixed = any(dotted.intersection(column) and any(map(str.isdecimal, column)) for column in columns)
    if dotted and (delimiter == ";" or is_mixed):
        raise InputError(
            f"{path}: {min(dotted)!r} may be a decimal or have a thousands separator; say --decimal . or --decimal ,"
        )
    return "."


def parse_numbers(
    written: Shaped[np.ndarray, "rows columns"], decimal: str, is_stated: bool, gaps: Collection[str]
) -> Float[np.ndarray, "rows columns"]:
    """Return the numbers that cells of text spell. The `gaps` become NaN, and any other word becomes infinite.

    12% is 0.12, as a spreadsheet stores it. 1,234 is over a thousand only if its column shows so, or if the user has
    stated the decimal mark.
    """

    def anywhere_in_column(flags: np.ndarray) -> np.ndarray:
        return np.tile(flags.reshape(written.shape).any(0), len(written))

    cells = pd.Series(written.ravel(), dtype="string").str.strip().str.lower()
    is_gap = cells.isin(gaps).to_numpy(bool)
    is_percent = cells.str.endswith("%").to_numpy(bool)
    cells = cells.str.normalize("NFKC").str.replace("−", "-")
    cells = cells.str.removesuffix("%").str.strip()

    for separator, marks in _DECIMAL_MARKS_BESIDE.items():
        grouped = rf"[-+]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+"
        fraction = rf"[{marks}]\d+"
        # A fraction or a second group shows that the separator is no decimal mark.
        unmistakable = rf"{grouped}({fraction}|[{separator}]\d{{3}}({fraction})?)"
        is_grouped = cells.str.fullmatch(unmistakable).to_numpy(bool)
        if separator != decimal:
            is_known = anywhere_in_column(is_grouped) | is_stated | (separator == " ")
            is_grouped = is_grouped | (is_known & cells.str.fullmatch(grouped).to_numpy(bool))
        ungrouped = cells[is_grouped].str.replace(separator, "")
        cells = cells.mask(is_grouped, ungrouped.str.replace(r"[.,]", decimal, regex=True))

    if decimal == ",":  # a dot that is left is then a mistake, and must not parse
        cells = cells.str.replace(".", "?").str.replace(",", ".")
    cells = cells.replace({"true": "1", "false": "0"})
    values = pd.to_numeric(cells, errors="coerce").astype(float).to_numpy()
    # Beside percentages, 12 could be 12% or 1200%.
    is_mixed = is_percent & anywhere_in_column(~is_percent & ~is_gap)
    values = np.select([is_gap, np.isnan(values) | is_mixed, is_percent], [np.nan, np.inf, values / 100], values)
    return values.reshape(written.shape)
