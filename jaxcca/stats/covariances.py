"""Means, scales, covariances and correlations of columns.

The formulas come first. They take NumPy or JAX arrays, and the rest of the package builds on them. The public functions
of `jaxcca.stats` follow, which check their inputs, and also take rows that are split among devices. Everywhere,
`weights` are frequencies, one for each row, or None if all are 1.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.typing import ArrayLike
from scipy import sparse

from jaxcca._core.arrays import AxisName, constant, formula, namespace, peaks, pure, split_offset, summed, without_torch
from jaxcca._core.batch import MIN_PAIRED, Batch
from jaxcca._core.blocks import row_chunks
from jaxcca._core.types import Dense, Matrix, Pair, Scalar, Vector
from jaxcca.linalg import Affine, as_float

Blocks = list[list[Any]]  # the covariance of view i with view j

# Values that differ by this share of their size, such as 0.1 + 0.2 and 0.3, are one constant.
_FEW_ROUNDINGS = 4 * np.finfo(np.float64).eps
_LEAST_VARIANCE = 1e-30  # as a share of a column's squared range. With less, it varies only in rows of no weight.


class Moments(NamedTuple):
    """A summary of some rows.

    Attributes:
        weight: Their total weight, which is their number if they have none.
        mean: Of each column.
        covariance: Divided by `weight`.
    """

    weight: Any
    mean: Any
    covariance: Any


def nonzero(x: Any) -> Any:
    """Return x with 1 in place of 0, for a divisor whose quotient is then 0 or is not used."""
    return x + (x == 0)  # Unlike `where`, this serves Python's numbers, NumPy's and JAX's alike.


def inverse_sqrt(variance: Any, floor: Any = 0) -> Any:
    """Return 1 / √variance, or 0 up to the floor, with a finite derivative there. NaN stays NaN."""
    xp = namespace(variance)
    is_null = variance <= floor
    return xp.where(is_null, 0, 1 / xp.sqrt(xp.where(is_null, 1, variance)))


def total(x: Matrix, weights: Vector | None) -> Any:
    """Return the total weight of the rows of x."""
    return x.shape[0] if weights is None else weights.sum()


def weighted(x: Any, weights: Vector | None, rows: slice | None = None) -> Any:
    """Multiply each row by its weight. If x holds only some of the rows, `rows` says which."""
    if weights is None:
        return x
    return x * (weights[:, None] if rows is None else weights[rows, None])


@formula()
def column_means(x: Matrix, weights: Vector | None = None) -> Any:
    """Return the mean of each column of dense or sparse rows."""
    if weights is None and not sparse.issparse(x):
        return x.mean(0, dtype=float)
    if weights is None:
        weights = np.ones(x.shape[0])
    return x.T @ weights / nonzero(weights.sum())


def mean_and_centred(x: Dense, weights: Vector | None = None) -> tuple[Any, Any]:
    """Return the mean of each column, and x less it."""
    # Measuring from a row that counts keeps an offset out of the sum, and makes a constant column exactly 0.
    origin = constant(x[0 if weights is None else weights.argmax()])
    shift = weighted(x - origin, weights).sum(0) / nonzero(total(x, weights))
    return origin + shift, x - origin - shift


def _cross_products(x: Dense, y: Dense, weights: Vector | None) -> Any:
    return weighted(x, weights).T @ y


def degrees_of_freedom(x: Matrix, weights: Vector | None = None, axis_name: AxisName = None) -> Any:
    """Return the divisor of an unbiased covariance: the total weight less 1. One row, which has no spread, gives 1."""
    return nonzero(summed(total(x, weights), axis_name) - 1)


def centred_covariance(x: Dense, y: Dense, weights: Vector | None = None, axis_name: AxisName = None) -> Any:
    """Return the covariance of each column of x with each column of y, for columns whose means are 0."""
    return summed(_cross_products(x, y, weights), axis_name) / degrees_of_freedom(x, weights, axis_name)


def blocks_of(views: Sequence[Dense], weights: Vector | None = None) -> Blocks:
    """Return the covariance of each centred view with each."""
    blocks: Blocks = []
    for i, x in enumerate(views):
        with_earlier = [blocks[j][i].T for j in range(i)]
        blocks.append(with_earlier + [centred_covariance(x, y, weights) for y in views[i:]])
    return blocks


@formula()
def standardizer(x: Dense, weights: Vector | None = None) -> Affine:
    """Return the map that gives each column a mean of 0 and a variance of 1. A constant column maps to 0."""
    xp = namespace(x, weights)
    mean = column_means(x, weights)
    low = constant(x.min(0).astype(mean.dtype))
    high = constant(x.max(0).astype(mean.dtype))
    is_constant = high - low <= _FEW_ROUNDINGS * xp.maximum(abs(low), abs(high))
    span = xp.where(is_constant, 1, high - low)  # Dividing by it first keeps the squares in range.
    squares = sum(weighted(xp.square((x[rows] - mean) / span), weights, rows).sum(0) for rows in row_chunks(x))
    variances = xp.where(is_constant, 0, squares) / degrees_of_freedom(x, weights)
    return Affine(mean, inverse_sqrt(variances, _LEAST_VARIANCE) / span)


def unit_columns(x: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Scale each column to length 1. One whose sum of squares is at most `least` becomes 0."""
    return x * inverse_sqrt(np.einsum("ij,ij->j", x, x), least)


def centred_unit_columns(x: np.ndarray) -> np.ndarray:
    """Centre each column, and scale it to length 1. A constant column becomes exactly 0."""
    shifted = x - x[0].astype(float)
    largest = np.maximum(shifted.max(0), -shifted.min(0))
    shifted /= np.maximum(largest, np.finfo(float).tiny)  # This keeps the squares in range.
    shifted -= shifted.mean(0)
    return unit_columns(shifted)


def indicators(codes: np.ndarray) -> sparse.csr_array:
    """Return rows × levels, with a 1 at each row's level. Its transpose sums the rows of each level."""
    return sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


@formula()
def column_correlations(x: Dense, y: Dense, weights: Vector | None = None) -> Any:
    """Return the correlation of each column of x with the same column of y, or 0 where either is constant.

    Unlike `correlation`, this compiles nothing for NumPy arrays, and works in float64.
    """
    standard_x = standardizer(x, weights)(x)
    standard_y = standardizer(y, weights)(y)
    return weighted(standard_x * standard_y, weights).sum(0) / degrees_of_freedom(x, weights)


@formula("pairs")
def mean_correlations(scores: Batch, pairs: tuple[Pair, ...]) -> Any:
    """Return each component's correlation, averaged over the pairs of views that have enough rows in common."""
    xp = namespace(scores)
    summed_correlations = 0
    count = 0
    for i, j in pairs:
        if i != j:
            has_rows = scores.n_paired(i, j) >= MIN_PAIRED
            correlations = column_correlations(scores.views[i], scores.views[j], scores.pair_weights(i, j))
            summed_correlations += xp.where(has_rows, correlations, 0)
            count += has_rows
    return summed_correlations / count


def as_tables(*arrays: ArrayLike) -> list[Array]:
    """Return each array as rows × columns of floats. Row counts that differ are an error, and never broadcast."""
    tables = [table[:, None] if table.ndim == 1 else table for table in map(as_float, arrays)]
    if any(table.ndim != 2 or len(table) != len(tables[0]) for table in tables):
        shapes = " and ".join(str(table.shape) for table in tables)
        raise ValueError(f"expected rows × columns arrays with the same number of rows, got shapes {shapes}")
    return tables


def _as_weights(weights: ArrayLike | None, x: Array) -> Array | None:
    """Return the user's weights as one number for each row of x, in its type."""
    if weights is None:
        return None
    return as_tables(x, weights)[1].reshape(len(x)).astype(x.dtype)


@pure("axis_name", offset_free=("x",))
def center(x: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None) -> Array:
    """Subtract each column's mean.

    Args:
        x: Rows × columns, or one column.
        weights: A frequency for each row: one of weight 2 counts twice.
        axis_name: That of a `shard_map` or `vmap` which splits the rows. The result is then of all of them.

    Returns:
        Rows × columns. A constant column is exactly 0.
    """
    (x,) = as_tables(x)
    return _centred_across_shards(x, _as_weights(weights, x), axis_name)


@pure("axis_name", offset_free=("x", "y"))
def covariance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    ddof: int = 1,
    axis_name: AxisName = None,
) -> Array:
    """Return the covariance of each column of x with each column of y.

    Args:
        x: Rows × p.
        y: Rows × q; by default x.
        weights: A frequency for each row.
        ddof: The divisor is the total weight less this.
        axis_name: As in `center`.

    Returns:
        p × q.
    """
    x, y = as_tables(x, x if y is None else y)
    weight, _, products = _products_across_shards(_cross_products, x, y, _as_weights(weights, x), axis_name)
    return products / (weight - ddof)


@pure("axis_name", offset_free=("x", "y"))
def correlation(x: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None, axis_name: AxisName = None) -> Array:
    """Return the correlation of each column of x with the same column of y.

    Args:
        x: Rows × k.
        y: Rows × k.
        weights: A frequency for each row.
        axis_name: As in `center`.

    Returns:
        k correlations; 0 where either column is constant.
    """
    x, y = as_tables(x, y)
    if axis_name is None and _count_blocks(x) == 1:
        # Scaling keeps the squares in range. Between shards it would cost a second exchange.
        x = center(x, weights)
        y = center(y, weights)
        x /= nonzero(peaks(x, None))
        y /= nonzero(peaks(y, None))
    _, _, (xx, xy, yy) = _products_across_shards(_column_products, x, y, _as_weights(weights, x), axis_name)
    return xy * inverse_sqrt(xx) * inverse_sqrt(yy)


def _column_products(x: Array, y: Array, weights: Array | None) -> Array:
    """Return the sums of x², xy and y² in each column, as 3 × columns."""
    x, y = jnp.broadcast_arrays(x, y)
    return jnp.stack([weighted(product, weights).sum(0) for product in (x * x, x * y, y * y)])


def moments(x: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None) -> Moments:
    """Summarise rows, in a form that `merge` and `running` combine.

    Args:
        x: Rows × columns.
        weights: A frequency for each row. If all are 0, as in a chunk of padding, merging changes nothing.
        axis_name: As in `center`.

    Returns:
        The total weight, the mean and the covariance.
    """
    origin, shifted = split_offset(without_torch(x))
    return _moments_from_origin(origin, shifted, weights, axis_name)


@pure("axis_name")
def _moments_from_origin(origin: ArrayLike, x: ArrayLike, weights: ArrayLike | None, axis_name: AxisName) -> Moments:
    (x,) = as_tables(x)
    weight, mean, products = _products_across_shards(_cross_products, x, x, _as_weights(weights, x), axis_name)
    return Moments(weight, origin + mean, products / nonzero(weight))


def merge(a: Moments, b: Moments) -> Moments:
    """Take two chunks of rows together.

    Args:
        a: The `moments` of one.
        b: Those of the other.

    Returns:
        Those of all their rows.
    """
    weight = a.weight + b.weight
    return Moments(weight, *_mixture(a, b, b.weight / jnp.where(weight == 0, 1, weight)))


Average = TypeVar("Average", Moments, Array)


def running(old: Average, new: Average, rho: ArrayLike) -> Average:
    """Take one step of an exponential average. NOI keeps its means and covariances by it.

    Args:
        old: The average so far: `Moments`, or an array such as a covariance of centred rows.
        new: The same for a batch.
        rho: The share that `old` keeps.

    Returns:
        ρ old + (1 - ρ) new. For `Moments`, those of that mixture of the old rows and the new.
    """
    if isinstance(old, Moments):
        return Moments(running(old.weight, new.weight, rho), *_mixture(old, new, 1 - rho))
    return rho * old + (1 - rho) * new


def _mixture(a: Moments, b: Moments, share: ArrayLike) -> tuple[Array, Array]:
    """Return the mean and covariance of rows of which this share are b's, and the rest are a's."""
    gap = b.mean - a.mean
    within = running(a.covariance, b.covariance, 1 - share)
    between = share * (1 - share) * jnp.outer(gap, gap)
    return a.mean + share * gap, within + between


# Rows may be split into shards. Each shard centres its own rows, so that no offset can cancel. In one exchange the
# shards then add up their products and swap their means, from which each works out the part that lies between them
# (Chan, Golub and LeVeque 1979).

_BLOCK_AXIS = "blocks of rows"


def _products_across_shards(
    products: Callable[..., Array], x: Array, y: Array, weights: Array | None, axis_name: AxisName
) -> tuple[Scalar, Array, Array]:
    """Return the total weight, the mean of x, and `products(x, y, weights)` of all the shards' centred rows."""
    if axis_name is None and _count_blocks(x) > 1:
        return _map_over_blocks(functools.partial(_products_across_shards, products), x, y, weights, out_axes=None)
    x_mean, x = mean_and_centred(x, weights)
    y_mean, y = mean_and_centred(y, weights)
    weight = jnp.asarray(total(x, weights), x.dtype)
    within = products(x, y, weights)
    if axis_name is None:
        return weight, x_mean, within
    within, (shard_weights, x_means, y_means) = _exchange(within, (weight, x_mean, y_mean), axis_name)
    x_mean, x_gaps = mean_and_centred(x_means, shard_weights)
    _, y_gaps = mean_and_centred(y_means, shard_weights)
    return shard_weights.sum(), x_mean, within + products(x_gaps, y_gaps, shard_weights)


def _centred_across_shards(x: Array, weights: Array | None, axis_name: AxisName) -> Array:
    """Return this shard's rows, less the mean of all the shards' rows."""
    if axis_name is None and _count_blocks(x) > 1:
        return _map_over_blocks(_centred_across_shards, x, weights, out_axes=0).reshape(x.shape)
    mean, centred = mean_and_centred(x, weights)
    if axis_name is None:
        return centred
    weight = jnp.asarray(total(x, weights), x.dtype)
    _, (shard_weights, shard_means) = _exchange((), (weight, mean), axis_name)
    overall_mean, _ = mean_and_centred(shard_means, shard_weights)
    return centred + (mean - overall_mean)


def _exchange(to_add: Any, to_stack: tuple[Array, ...], axis_name: AxisName) -> tuple[Any, list[Array]]:
    """Return the shards' sum of `to_add`, and their stacks of `to_stack`, by one all-reduce."""
    # If each shard fills its own row of a stack and leaves the others 0, then adding the stacks gathers them.
    is_this_shard = jnp.arange(jax.lax.axis_size(axis_name)) == jax.lax.axis_index(axis_name)
    stacks = [jnp.where(is_this_shard.reshape(-1, *[1] * x.ndim), x, 0) for x in to_stack]
    message, unpack = ravel_pytree((to_add, stacks))
    return unpack(jax.lax.psum(message, axis_name))


def _count_blocks(x: Array) -> int:
    """Return the number of devices that may split these rows. On automatic axes, only the compiler knows if they do."""
    mesh = jax.typeof(x).sharding.mesh
    return mesh.size if mesh.are_all_axes_auto and len(x) % mesh.size == 0 else 1


def _map_over_blocks(function: Callable[..., Any], *arrays: Any, out_axes: int | None) -> Any:
    """Map over a block of rows for each device, as a named axis. The compiler then keeps each block where it is."""
    count = _count_blocks(arrays[0])
    blocks = jax.tree.map(lambda x: x.reshape(count, len(x) // count, *x.shape[1:]), arrays)
    on_axis = functools.partial(function, axis_name=_BLOCK_AXIS)
    return jax.vmap(on_axis, axis_name=_BLOCK_AXIS, out_axes=out_axes)(*blocks)
