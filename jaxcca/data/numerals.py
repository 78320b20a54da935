"""Numbers as people write them: with decimal commas, thousands separators and percent signs."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca._inputs.spelling import is_number

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+%?")  # 1,234 is a little over one, or over a thousand


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str, said: str | None, path: str) -> str | None:
    """The one that some cell shows, or else the user's. None if no cell has either."""
    marked = [cell for column in columns for cell in column if ("." in cell or "," in cell) and is_number(cell)]
    if shown := {max(".,", key=cell.rfind) for cell in marked if not _GROUPED.fullmatch(cell) and cell.count(".") < 2}:
        return max(shown)
    if not (dotted := set(filter(_GROUPED.fullmatch, (cell for cell in marked if "." in cell)))):
        return said or ("." if marked else None)
    # Semicolons go with decimal commas, and 987 beside 1.234 suggests thousands.
    is_mixed = any(dotted.intersection(column) and any(map(str.isdecimal, column)) for column in columns)
    if not said and delimiter != "," and (delimiter == ";" or is_mixed):
        raise InputError(
            f"{path}: {min(dotted)!r} may be a decimal or have a thousands separator; say --decimal . or --decimal ,"
        )
    return said if said and delimiter != "," else "."


def numbers(cells: pd.Series, columns: np.ndarray, decimal: str, is_said: bool) -> np.ndarray:
    """NaN for any that is not one. 1,234 is over a thousand only if its column shows so, or the mark `is_said`."""
    cells = cells.str.normalize("NFKC").str.lower().str.replace("−", "-").str.removesuffix("%").str.strip()
    for mark, other in (",.", ".,", (" ", ".,")):
        thousands = rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"
        is_plain = cells.str.fullmatch(rf"{thousands}([{other}]\d+|[{mark}]\d{{3}}([{other}]\d+)?)").to_numpy(bool)
        is_sure = mark != decimal and (is_said or mark == " " or np.isin(columns, columns[is_plain]))
        grouped = is_plain | (cells.str.fullmatch(thousands).to_numpy(bool) & is_sure)
        cells = cells.mask(grouped, cells[grouped].str.replace(mark, "").str.replace(r"[.,]", decimal, regex=True))
    cells = cells.str.replace(".", "?").str.replace(",", ".") if decimal == "," else cells
    return pd.to_numeric(cells.replace({"true": "1", "false": "0"}), errors="coerce").astype(float).to_numpy()
