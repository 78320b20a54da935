"""Transforms that bring columns to a common scale: standardising, and whitening that outliers cannot steer.

`standardize` and `whiten` are public. The rest are the forms in which `fit` prepares the inputs of a network.
"""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
from scipy import sparse

from jaxcca import linalg
from jaxcca._core.arrays import formula, is_traced, iterate, namespace, on_any_mesh, precise
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import dense, row_chunks, sparse_product
from jaxcca._core.errors import require_count, require_range
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.data.tables.screening import without_faint
from jaxcca.linalg import Affine
from jaxcca.stats.covariances import column_means, nonzero, standardizer, total, weighted
from jaxcca.stats.krylov import truncated_svd
from jaxcca.stats.whitening import NULL, axis_scales
from jaxcca.transforms.transform import Clip, Rescale, Scale, Transform, as_matrix, require_finite

MAX_RANGE = 8.0  # of a standardised column in `fit`, so that an outlier cannot swamp a row
SAMPLE = 5000  # the rows that a whitening is fitted on, however many there are
WIDTH = 512  # the most components that a whitening keeps by default

_REDUCED_WIDTH = 500  # the components that stand for a wide sparse matrix
_LEAST_SINGULAR_VALUE = 1e-4  # of the largest. A truncated SVD in float32 resolves no smaller one.
_FLOAT32_NULL = 1e-6  # of the largest variance. In float32 a smaller one is rounding error.
_OUTLYING_SHARE = 0.02  # of the rows, at either end of a column, cannot move its bounds
_MOST_ROUNDS = 4  # of Huber's estimate
_SETTLED_SHRINKAGE = 0.7  # The estimate has settled once no row shrinks to this share of its last size.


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
    """Do as `standardize` does, but keep every column: for rows whose dead columns have been judged already."""
    with np.errstate(invalid="ignore"):
        affine = _bounded_standardizer(dense(as_matrix(x)), weights, max_range, by_use)
    if not is_traced(affine):
        affine = jax.device_get(affine)
        require_finite(affine)
    return Transform((affine,))


@formula("by_use")
def _bounded_standardizer(x: Dense, weights: Vector | None, max_range: Scalar, by_use: bool) -> Affine:
    """Return the one step of `standardize`."""
    xp = namespace(x, weights, max_range)
    mean, scale, _ = standardizer(x, weights)
    low, high = x.min(0), x.max(0)
    if by_use:
        use = 1 - xp.maximum(_share_tied(x, low, weights), _share_tied(x, high, weights))
        scale = scale * use / nonzero(use.max())
    ranges = (high.astype(float) - low) * scale
    return Affine(mean, scale / xp.maximum(ranges / max_range, 1))


def _share_tied(x: Dense, values: Vector, weights: Vector | None) -> Vector:
    """Return the share of the rows that have each column's value, or 0 if only one row does."""
    xp = namespace(x, weights)
    counts = xp.zeros(len(values))
    tied_weights = xp.zeros(len(values))
    for rows in row_chunks(x):
        is_equal = x[rows] == values
        counts += is_equal.sum(0)
        tied_weights += weighted(is_equal, weights, rows).sum(0)
    return xp.where(counts > 1, tied_weights / total(x, weights), 0)


def standardize_or_reduce(
    x: Matrix, weights: Vector | None = None, width: int = _REDUCED_WIDTH, by_use: bool = False
) -> Transform:
    """Standardise as `fit` does. A sparse matrix of over `width` columns is first reduced by a truncated SVD."""
    if not sparse.issparse(x) or x.shape[1] <= width:
        return standardize_all(x, weights, MAX_RANGE, by_use)
    in_range = (x / nonzero(abs(x).max())).astype(np.float32, copy=False)
    times = functools.partial(sparse_product, in_range)
    transposed_times = functools.partial(sparse_product, in_range.T)
    _, values, axes = truncated_svd(times, transposed_times, x.shape[1], min(width, x.shape[0]), blocks=3)
    axes = np.ascontiguousarray(axes[:, values > _LEAST_SINGULAR_VALUE * values[0]])
    scale = standardizer(x @ axes, weights).weights
    return Transform((Affine(column_means(x, weights), axes * scale),))


def standardize_view(rows: Batch, view: int, by_use: bool = False) -> Transform:
    """Return `standardize_or_reduce` of one view, fitted on the rows that have it."""
    present = rows._replace(views=(rows.views[view],), given=None).take(rows.paired(view, view))
    return standardize_or_reduce(present.views[0], present.weights, by_use=by_use)


def scale_sparse(x: Matrix) -> Transform:
    """Give rows a mean squared length of 1, by one factor. Standardising would inflate the rarest columns."""
    length = scipy.linalg.norm(x.data) / x.shape[0] ** 0.5
    return Transform((Scale(np.full(x.shape[1], 1 / nonzero(length), x.dtype)),))


def whiten(x: Any, *, ridge: Scalar | None = None, clip: bool = True, width: int = WIDTH) -> Transform:
    """Map rows to their standardised principal components, largest first, each with a variance of 1.

    It is fitted on at most 5,000 rows. Directions with no variance are left out; under jit or vmap they map to 0.

    Args:
        x: Rows × columns. The dead columns of an embedding in float32 are left out.
        ridge: Added to each variance. By default it grows with columns / rows, from nearly 0.
        clip: Bound each value at about four standard deviations, by a measure that 2% of outliers cannot move. Such a
            value may still be far out along a short axis, so the length of a whitened row is bounded too.
        width: The most components to keep.

    Returns:
        The transform.

    >>> x = np.random.default_rng(0).normal(size=(1000, 2)) @ [[1, 5], [0, 1]]
    >>> np.cov(whiten(x)(x).T).round(1) + 0
    array([[1., 0.],
           [0., 1.]])
    """
    x = as_matrix(x)
    require_count("width", width)
    if ridge is None:
        ridge = default_ridge(*x.shape)
    require_range("ridge", ridge, 0)
    sample = _sample(x)
    if is_traced(sample, ridge):
        sample = jax.numpy.asarray(sample)
    else:
        sample = np.asarray(sample)
        require_finite(sample)
    return _robust_whitening(sample, ridge, clip, width)


def default_ridge(rows: int, columns: int) -> float:
    """Return a ridge that matters only where columns are many for the rows. Elsewhere a signal may be a short axis."""
    return columns / rows * min(1, 10 * columns / rows)


@functools.partial(on_any_mesh, by_row=False)
def _sample(x: Matrix) -> Dense:
    """Return the rows that a whitening is fitted on, with their dead columns made 0."""
    return without_faint(dense(Batch((x,)).sample(SAMPLE).views[0]))


class _HuberEstimate(NamedTuple):
    """One round of Huber's estimate of a covariance, in which a row counts as if it were no longer than `longest`."""

    axes: Dense  # the whitener, as columns × components
    longest: Any
    shrinkage: Dense  # the factor on each row, as rows × 1
    is_moving: Any
    rounds: Any


@precise
@functools.partial(on_any_mesh, by_row=False)
def _robust_whitening(x: Dense, ridge: Scalar, clip: bool, width: int) -> Transform:
    """Return the steps of `whiten`, from its sample."""
    xp = namespace(x)
    x = x.astype(float)
    low, high = xp.quantile(x, np.array([_OUTLYING_SHARE, 1 - _OUTLYING_SHARE]), axis=0)
    margin = xp.where(clip & (high > low), (high - low) / 2, np.inf)  # A column that is seldom set has no outliers.
    bounds = Clip(low - margin, high + margin)
    x = bounds(x)
    scaler = standardizer(x)
    standard = scaler(x)

    def estimate(old_shrinkage: Dense, rounds: Any) -> _HuberEstimate:
        axes = _leading_whitener(old_shrinkage * standard / (len(x) - 1) ** 0.5, ridge, width)
        lengths = xp.linalg.norm(standard @ axes, axis=1, keepdims=True)
        longest = 1.5 * xp.median(lengths) + 3  # Gaussian rows of any width hardly ever pass this.
        shrinkage = longest / xp.maximum(lengths, longest)
        is_moving = (shrinkage <= _SETTLED_SHRINKAGE * old_shrinkage).any()
        return _HuberEstimate(axes, longest, shrinkage, is_moving, rounds + 1)

    first = estimate(xp.ones((len(x), 1)), 0)
    if not clip:
        return Transform((scaler.then(first.axes),))
    last = iterate(
        lambda old: old.is_moving & (old.rounds < _MOST_ROUNDS), lambda old: estimate(old.shrinkage, old.rounds), first
    )
    return Transform((bounds, scaler.then(last.axes), Rescale(last.longest, last.longest)))


def _leading_whitener(x: Dense, ridge: Scalar, width: int) -> Dense:
    """Return a whitener of the covariance xᵀx on at most `width` principal axes, largest first."""
    if isinstance(x, np.ndarray) and min(x.shape) > 2 * width:
        _, deviations, axes = truncated_svd(x.dot, x.T.dot, x.shape[1], width)
        variances = deviations**2
    elif len(x) < x.shape[1]:
        _, deviations, axes = linalg.leading_svd(x, len(x))
        variances = deviations**2
    else:
        variances, axes = linalg.descending_eigh(x.T @ x)
    null = NULL if x.dtype == np.float64 else _FLOAT32_NULL * variances[0]
    if isinstance(x, np.ndarray):  # Traced code must keep its shapes, and so keeps null axes as columns of 0.
        rank = np.count_nonzero(variances > null)
        width = min(width, max(int(rank), 1))
    return axes[:, :width] * axis_scales(variances[:width], ridge, null)
