"""Rows that lack a view: all NaN in a table, or None in a list of sentences."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca.data.cells import take
from jaxcca.data.schema import is_strings


def separate(views: Sequence[Any]) -> tuple[list[Any], np.ndarray | None]:
    """Views that the usual readers accept, and which rows each has; or None if each has all.

    Sentences lose their missing rows. A table keeps its row numbers, for errors, with a copy in each gap.
    """
    kept, present = [], []
    for number, x in enumerate(views):
        has, is_text = has_rows(x), is_strings(x)
        if not has.any():
            raise InputError(f"view {number} is missing in every row; leave it out")
        if not has.all():
            rows = np.flatnonzero(has) if is_text else np.where(has, np.arange(len(has)), has.argmax())
            x = take(x, rows)
        kept.append(x)
        present.append(has)
    return kept, None if np.all(present) else np.column_stack(present)


def has_rows(x: Any) -> np.ndarray:
    import pandas as pd  # slow to import

    if sparse.issparse(x):
        return np.ones(x.shape[0], bool)
    if isinstance(x, jax.Array):
        return np.asarray(~jnp.isnan(x).reshape(len(x), -1).all(1))
    gaps = np.asarray(pd.isna(x if hasattr(x, "iloc") else np.asarray(x, None if hasattr(x, "shape") else object)))
    return np.asarray(~gaps.reshape(len(gaps), -1).all(1))


def restore(matrices: tuple[Matrix, ...], present: np.ndarray | None) -> tuple[Matrix, ...]:
    """Give each view all the rows again. What fills a gap is never used."""
    if present is None:
        return matrices
    return tuple(
        x if x.shape[0] == len(present) else x[np.maximum(present[:, i].cumsum() - 1, 0)]
        for i, x in enumerate(matrices)
    )


def require_linked(present: np.ndarray, pairs: Sequence[tuple[int, int]], least: int) -> None:
    """Every view must be reached from the first, through pairs that have rows in common."""
    links = [set(pair) for pair in pairs if present[:, list(pair)].all(1).sum() >= least]
    reached = {0}
    for _ in present.T:
        reached = reached.union(*(link for link in links if link & reached))
    if apart := sorted(set(range(present.shape[1])) - reached):
        raise InputError(
            f"view {apart[0]} is not linked to view 0 by pairs with {least} rows in common; "
            "add rows that have both, or choose a pivot that has rows with each"
        )
