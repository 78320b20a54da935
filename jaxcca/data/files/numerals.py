"""Numbers as people write them: with decimal commas, thousands separators and percent signs."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca.data.spelling import is_number

_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}([.,]\d{3})+%?")  # 1,234 is a little over one, or over a thousand


def decimal_mark(columns: Sequence[Sequence[str]], delimiter: str, said: str | None, path: str) -> str | None:
    """Return the mark that most cells show, or else the user's. It is None if no cell has either."""
    marked = [cell for column in columns for cell in column if ("." in cell or "," in cell) and is_number(cell)]
    shown = [max(".,", key=cell.rfind) for cell in marked if not _GROUPED.fullmatch(cell) and cell.count(".") < 2]
    if shown:  # an id or a date may have the other mark
        return said if said in shown else max(".,", key=shown.count)
    if not (dotted := set(filter(_GROUPED.fullmatch, (cell for cell in marked if "." in cell)))):
        return said or ("." if marked else None)
    # Semicolons go with decimal commas, and 987 beside 1.234 suggests thousands.
    is_mixed = any(dotted.intersection(column) and any(map(str.isdecimal, column)) for column in columns)
    if not said and delimiter != "," and (delimiter == ";" or is_mixed):
        raise InputError(
            f"{path}: {min(dotted)!r} may be a decimal or have a thousands separator; say --decimal . or --decimal ,"
        )
    return said if said and delimiter != "," else "."


def numbers(written: np.ndarray, decimal: str, is_said: bool, gaps: Collection[str]) -> np.ndarray:
    """Read rows × columns of text. The `gaps` become NaN, and any other cell that is no number becomes infinite.

    12% is 0.12, as a spreadsheet stores it. 1,234 is over a thousand only if its column shows so, or if the user has
    said which the decimal mark is.
    """
    columns = np.tile(np.arange(written.shape[1]), len(written))
    cells = pd.Series(written.ravel(), dtype="string").str.strip().str.lower()
    is_gap, is_percent = cells.isin(gaps).to_numpy(bool), cells.str.endswith("%").to_numpy(bool)
    cells = cells.str.normalize("NFKC").str.replace("−", "-").str.removesuffix("%").str.strip()
    for mark, other in (",.", ".,", (" ", ".,")):
        thousands = rf"[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+"
        is_plain = cells.str.fullmatch(rf"{thousands}([{other}]\d+|[{mark}]\d{{3}}([{other}]\d+)?)").to_numpy(bool)
        is_sure = mark != decimal and (is_said or mark == " " or np.isin(columns, columns[is_plain]))
        grouped = is_plain | (cells.str.fullmatch(thousands).to_numpy(bool) & is_sure)
        cells = cells.mask(grouped, cells[grouped].str.replace(mark, "").str.replace(r"[.,]", decimal, regex=True))
    cells = cells.str.replace(".", "?").str.replace(",", ".") if decimal == "," else cells
    values = pd.to_numeric(cells.replace({"true": "1", "false": "0"}), errors="coerce").astype(float).to_numpy()
    # Beside percentages, 12 could be 12% or 1200%.
    is_mixed = is_percent & np.isin(columns, columns[~is_percent & ~is_gap])
    values = np.select([is_gap, np.isnan(values) | is_mixed, is_percent], [np.nan, np.inf, values / 100], values)
    return values.reshape(written.shape)
