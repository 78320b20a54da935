"""Missing cells: columns that have no values at all, and gaps in the others."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import all_finite, formula, namespace, on_device
from jaxcca._core.errors import InputError, warn
from jaxcca.encoders.layout import flatten, unflatten

Missing = Literal["error", "drop", "mean"]


def complete_rows(parts: Sequence[Any]) -> np.ndarray | None:
    """The numbers of the rows that have no gap in any input; None if that is all."""
    import pandas as pd  # slow to import

    def has_gap(x: Any) -> np.ndarray:
        x = flatten(x, "a view")[0]
        cells = x if hasattr(x, "iloc") else np.array(x, object) if isinstance(x, list | tuple) else np.asarray(x)
        gaps = (np.asarray(pd.isna(cells)) | (np.ma.getmaskarray(x) if np.ma.isMA(x) else False)).reshape(len(x), -1)
        return gaps[:, ~gaps.all(0)].any(1)

    gaps = np.any([has_gap(x) for x in parts if not sparse.issparse(x)], axis=0)
    if not gaps.any():
        return None
    if gaps.all():
        raise InputError('every row has a missing value; leave out the emptiest columns, or use missing="mean"')
    warn(f"{gaps.sum()} of {len(gaps)} rows have missing values, and were dropped")
    return np.flatnonzero(~gaps)


def count_rows(x: Any) -> int:
    x = flatten(x, "a view")[0]
    return len(x) if isinstance(x, list | tuple) else x.shape[0]


def take(x: Any, rows: np.ndarray) -> Any:
    """Of an input as the user passed it."""
    matrix, layout = flatten(x, "a view")
    if layout:
        return unflatten(layout, matrix[rows])
    return [x[i] for i in rows] if isinstance(x, list | tuple) else x.iloc[rows] if hasattr(x, "iloc") else x[rows]


def learn(matrix: Any, fill: bool) -> tuple[Any, Any]:
    """The empty columns, if there are any; and each column's mean, if gaps are to be filled."""
    if sparse.issparse(matrix) or (not fill and all_finite(matrix if on_device(matrix) else matrix[:1])):
        return None, None
    matrix = np.asarray(matrix)
    gaps = np.isnan(matrix)
    if (is_empty := gaps.all(0)).all():
        return None, None
    means = (np.nansum(matrix, 0, float) / (~gaps).sum(0).clip(1)).tolist() if fill else None
    return np.flatnonzero(is_empty).tolist() or None, means


@formula()
def filled(matrix: Any, is_empty: Any, means: Any) -> Any:
    """An empty column becomes a constant, which no model uses."""
    xp = namespace(matrix)
    whole = matrix if means is None else xp.where(xp.isnan(matrix), means, matrix)
    return xp.where(is_empty, 0, whole).astype(matrix.dtype)
