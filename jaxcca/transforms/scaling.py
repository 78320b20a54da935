"""Bringing dense and sparse columns to a moderate scale."""

import functools
from typing import Any

import jax
import numpy as np
import scipy.linalg
from scipy import sparse

from jaxcca._core.arrays import formula, is_traced, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.stats.affine import Affine, dense, row_chunks, sparse_product
from jaxcca.stats.dead_columns import without_faint
from jaxcca.stats.krylov import truncated_svd
from jaxcca.stats.sums import column_means, nonzero, standardizer, total, weighted
from jaxcca.transforms.transform import Scale, Transform, as_matrix, require_finite

MAX_RANGE = 8.0


def standardize(
    x: Any, weights: Vector | None = None, *, max_range: Scalar = np.inf, by_use: bool = False
) -> Transform:
    """Give each column a mean of 0 and a variance of 1. It works under jit, vmap and grad.

    Args:
        x: Rows × columns. A constant column maps to 0, and so does a dead one of an embedding in float32.
        weights: A frequency for each row.
        max_range: Shrink a column whose standardised values would span more. `fit` has 8, so that an outlier
            cannot swamp a row.
        by_use: Make each column's standard deviation proportional to the share of the rows that use it, by differing
            from its least or greatest value, whichever is commoner. So a pixel that is seldom lit is not inflated, and
            a column with no ties is unaffected. `fit` does this for the views of a deep model.

    Returns:
        The transform.

    >>> standardize(np.array([[1.0], [2.0], [3.0]]))([[5.0]])
    array([[3.]])
    """
    return standardize_all(without_faint(dense(as_matrix(x))), weights, max_range, by_use)


def standardize_all(
    x: Any, weights: Vector | None = None, max_range: Scalar = np.inf, by_use: bool = False
) -> Transform:
    """For rows whose dead columns have been judged already."""
    with np.errstate(invalid="ignore"):
        affine = _standardizer(dense(as_matrix(x)), weights, max_range, by_use)
    if not is_traced(affine):
        require_finite(affine := jax.device_get(affine))
    return Transform((affine,))


@formula("by_use")
def _standardizer(x: Dense, weights: Vector | None, max_range: Scalar, by_use: bool) -> Affine:
    xp, affine, ends = namespace(x, weights, max_range), standardizer(x, weights), (x.min(0), x.max(0))
    scale = affine.weights
    if by_use:
        use = 1 - xp.maximum(*(_share_tied(x, end, weights) for end in ends))
        scale = scale * use / nonzero(use.max())
    ranges = (ends[1].astype(float) - ends[0]) * scale
    return affine._replace(weights=scale / xp.maximum(ranges / max_range, 1))


def _share_tied(x: Dense, values: Vector, weights: Vector | None) -> Vector:
    """Return the share of the rows that have each column's value, or 0 if only one row does."""
    count, share = namespace(x, weights).zeros((2, len(values)))
    for rows in row_chunks(x):
        is_equal = x[rows] == values
        count = count + is_equal.sum(0)
        share = share + weighted(is_equal, None if weights is None else weights[rows]).sum(0) / total(x, weights)
    return (count > 1) * share


def standardize_or_reduce(
    x: Matrix, weights: Vector | None = None, width: int = 500, by_use: bool = False
) -> Transform:
    """A sparse matrix of more than `width` columns is first reduced to that many, by a truncated SVD."""
    if not sparse.issparse(x) or x.shape[1] <= width:
        return standardize_all(x, weights, MAX_RANGE, by_use)
    unit = (x / (abs(x).max() or 1)).astype(np.float32, copy=False)
    times, transposed_times = functools.partial(sparse_product, unit), functools.partial(sparse_product, unit.T)
    _, values, directions = truncated_svd(times, transposed_times, x.shape[1], min(width, x.shape[0]), blocks=3)
    directions = np.ascontiguousarray(directions[:, values > 1e-4 * values[0]])
    return Transform((Affine(column_means(x, weights), directions * standardizer(x @ directions, weights).weights),))


def standardize_view(rows: Rows, view: int, by_use: bool = False) -> Transform:
    """From the rows that have the view."""
    present = rows._replace(views=(rows.views[view],), given=None).take(rows.paired(view, view))
    return standardize_or_reduce(present.views[0], present.weights, by_use=by_use)


def scale_sparse(x: Matrix) -> Transform:
    """One factor for all columns, which gives rows a mean square of 1. Standardising would inflate the rarest ones."""
    length = scipy.linalg.norm(x.data) / x.shape[0] ** 0.5
    return Transform((Scale(np.full(x.shape[1], 1 / (length or 1), x.dtype)),))
