"""Rows that are not whole: those with a missing cell, which may be dropped, and those that lack a whole view.

A row lacks a view if it is all NaN in a table, or None in a list of sentences. Some models allow that. Gaps that are
filled in, and columns that have no values, are the business of `Schema`.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool
from scipy import sparse

from jaxcca._core.batch import MIN_PAIRED, flatten, unflatten
from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import Matrix, Pair, RowNumbers
from jaxcca.data.tables.forms import is_strings

Missing = Literal["error", "drop", "mean"]
Present = Bool[np.ndarray, "rows views"]


def take_rows(x: Any, rows: RowNumbers) -> Any:
    """Return some rows of an input, in the form in which the user passed it."""
    matrix, layout = flatten(x, "a view")
    if layout:
        return unflatten(layout, matrix[rows])
    if isinstance(x, list | tuple):
        return [x[row] for row in rows]
    return x.iloc[rows] if hasattr(x, "iloc") else x[rows]


def complete_rows(parts: Sequence[Any]) -> RowNumbers | None:
    """Return the numbers of the rows that have no gap in any input, with a warning; or None if that is every row."""
    has_gap = np.any([_has_gap(x) for x in parts if not sparse.issparse(x)], axis=0)
    if not has_gap.any():
        return None
    if has_gap.all():
        raise InputError('every row has a missing value; leave out the emptiest columns, or use missing="mean"')
    warn(f"{has_gap.sum()} of {len(has_gap)} rows have missing values, and were dropped")
    return np.flatnonzero(~has_gap)


def _has_gap(x: Any) -> Bool[np.ndarray, " rows"]:
    """Say of each row whether a cell is missing or masked. A column that has no values at all does not count."""
    x, _ = flatten(x, "a view")
    gaps = _gaps(x)
    if np.ma.isMaskedArray(x):
        gaps = gaps | np.ma.getmaskarray(x).reshape(gaps.shape)
    is_empty = gaps.all(0)
    return np.asarray(gaps[:, ~is_empty].any(1))


def _gaps(x: Any) -> Bool[np.ndarray, "rows columns"]:
    """Say of each cell whether it is NaN, None or the like."""
    import pandas as pd  # slow to import

    if not hasattr(x, "iloc"):
        x = np.asarray(x) if hasattr(x, "shape") else np.asarray(x, object)
    gaps = np.asarray(pd.isna(x))
    return gaps.reshape(len(gaps), -1)


def has_rows(x: Any) -> Bool[np.ndarray, " rows"]:
    """Say of each row whether this view has it."""
    if sparse.issparse(x):
        return np.ones(x.shape[0], bool)
    if isinstance(x, jax.Array):
        return np.asarray(~jnp.isnan(x).reshape(len(x), -1).all(1))
    return np.asarray(~_gaps(x).all(1))


def without_absent_rows(views: Sequence[Any]) -> tuple[list[Any], Present | None]:
    """Return views that the usual readers accept, and which rows each has; or None for that, if each has all.

    Sentences lose the rows that they lack. A table keeps its row numbers, for errors, and gets a copy of a real row in
    each gap.
    """
    readable = []
    present = []
    for number, x in enumerate(views):
        has_row = has_rows(x)
        if not has_row.any():
            raise InputError(f"view {number} is missing in every row; leave it out")
        present.append(has_row)
        if has_row.all():
            readable.append(x)
        elif is_strings(x):
            readable.append(take_rows(x, np.flatnonzero(has_row)))
        else:
            rows = np.where(has_row, np.arange(len(has_row)), has_row.argmax())
            readable.append(take_rows(x, rows))
    return readable, None if np.all(present) else np.column_stack(present)


def with_absent_rows(matrices: Sequence[Matrix], present: Present) -> list[Matrix]:
    """Give back the rows that `without_absent_rows` took out. Each is a copy of a real row, and is never used."""
    restored = list(matrices)
    for view, has_row in enumerate(present.T):
        if matrices[view].shape[0] < len(present):
            latest_real_row = np.maximum(has_row.cumsum() - 1, 0)
            restored[view] = matrices[view][latest_real_row]
    return restored


def require_linked(present: Present, pairs: Sequence[Pair]) -> None:
    """Stop unless every view can be reached from the first, through pairs that have rows in common."""
    n_views = present.shape[1]
    links = [set(pair) for pair in pairs if present[:, list(pair)].all(1).sum() >= MIN_PAIRED]
    reached = {0}
    for _ in range(n_views):
        reached = reached.union(*(link for link in links if link & reached))
    apart = set(range(n_views)) - reached
    if apart:
        raise InputError(
            f"view {min(apart)} is not linked to view 0 by pairs with {MIN_PAIRED} rows in common; "
            "add rows that have both, or choose a pivot that has rows with each"
        )
