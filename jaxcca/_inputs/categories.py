"""Labels in Z, such as a site or a diet, as one indicator column for each level."""

from typing import Any

import numpy as np

from jaxcca._core.errors import InputError, warn

Levels = list[list[str] | None]

_MOST_LEVELS = 1000


def learn(z: Any, name: str) -> Levels | None:
    """Each column's levels, or None if it holds numbers. None for all if there are no labels, or Z is sentences."""
    if hasattr(z, "tocsr") or getattr(getattr(z, "dtype", None), "kind", "O") not in "OUT":
        return None
    frame = _frame(z)
    levels: Levels = []
    for position in range(frame.shape[1]):
        column = frame.iloc[:, position]
        is_category = column.dtype.name == "category"
        if not is_category and (column.dtype.kind not in "OUT" or not any(isinstance(cell, str) for cell in column)):
            levels.append(None)
            continue
        levels.append(found := sorted(set(map(str, column.dropna()))))
        if len({label.casefold().strip(". ") for label in found}) < len(found) <= len(frame) / 2:
            warn(f"{name} has labels that differ only in case or punctuation, and count as different: {found[:10]}")
        if not is_category and (2 * len(found) > len(frame) or len(found) > _MOST_LEVELS):
            if frame.shape[1] == 1 and not hasattr(z, "columns"):
                return None
            raise InputError(
                f"{name}, column {frame.columns[position]!r}, has {len(found)} different labels in {len(frame)} rows; "
                "leave it out if it is an id (--id, --columns-z), convert it to numbers, "
                'or confirm it with .astype("category") (--categorical)'
            )
    return levels if any(levels) else None


def encode(z: Any, levels: Levels, name: str) -> np.ndarray:
    frame, columns = _frame(z), []
    if frame.shape[1] != len(levels):
        raise InputError(f"{name} has {frame.shape[1]} columns, but had {len(levels)} in fit; pass the same columns")
    for position, known in enumerate(levels):
        column = frame.iloc[:, position]
        if known is None:
            columns.append(column.to_numpy(object, na_value=np.nan)[:, None])
            continue
        columns.append(np.array(list(map(str, column)))[:, None] == np.array(known))
        if not (seen := columns[-1].any(1) & column.notna().to_numpy()).all():
            raise InputError(
                f"{name} holds {column.iloc[seen.argmin()]!r} in row {seen.argmin()}, column "
                f"{frame.columns[position]!r}, which is missing or was not seen in fit; use one of {known[:10]}"
            )
    return np.hstack(columns, dtype=object)


def _frame(z: Any) -> Any:
    import pandas as pd  # slow to import

    return pd.DataFrame(z)
