"""Covariances and partial statistics. Rows are samples; every function works under jit, vmap and grad, on any mesh."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcca._core.arrays import constant, precise, pure, split_offset, without_torch
from jaxcca._core.errors import InputError
from jaxcca._core.meshes import AxisName, peaks, summed
from jaxcca._core.platforms import by_platform
from jaxcca.linalg import add_ridge, as_float, inv_sqrt, inverse_factor, matmul
from jaxcca.stats import shards, whitening
from jaxcca.stats.sums import Moments, inverse_sqrt, nonzero, weighted

Average = TypeVar("Average", Moments, Array)


def tables(*arrays: ArrayLike) -> list[Array]:
    """Each as rows × columns of floats. Row counts that differ are an error, and never broadcast."""
    found = [table[:, None] if table.ndim == 1 else table for table in map(as_float, arrays)]
    if any(table.ndim != 2 or len(table) != len(found[0]) for table in found):
        shapes = " and ".join(str(table.shape) for table in found)
        raise ValueError(f"expected rows × columns arrays with the same number of rows, got shapes {shapes}")
    return found


def _weights(x: Array, weights: ArrayLike | None) -> Array | None:
    return None if weights is None else tables(x, weights)[1].reshape(len(x)).astype(x.dtype)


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
    (x,) = tables(x)
    return shards.centred(x, _weights(x, weights), axis_name)


@pure("axis_name", offset_free=("x", "y"))
def covariance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    ddof: int = 1,
    axis_name: AxisName = None,
) -> Array:
    """The covariance of each column of x with each column of y.

    Args:
        x: Rows × p.
        y: Rows × q; by default x.
        weights: A frequency for each row.
        ddof: The divisor is the total weight less this.
        axis_name: As in `center`.

    Returns:
        p × q.
    """
    x, y = tables(x, x if y is None else y)
    weight, _, products = shards.sums(_cross_products, (x, y), _weights(x, weights), axis_name)
    return products / (weight - ddof)


def _cross_products(weights: Array | None, x: Array, y: Array) -> Array:
    return weighted(x, weights).T @ y


@pure("axis_name", offset_free=("x", "y"))
def correlation(x: ArrayLike, y: ArrayLike, *, weights: ArrayLike | None = None, axis_name: AxisName = None) -> Array:
    """The correlation of each column of x with the same column of y.

    Args:
        x: Rows × k.
        y: Rows × k.
        weights: A frequency for each row.
        axis_name: As in `center`.

    Returns:
        k correlations; 0 where either column is constant.
    """
    x, y = tables(x, y)
    if not shards.are_split(x, axis_name):  # keep the squares in range, where that costs no exchange
        x, y = (v / nonzero(peaks(v, None)) for v in (center(x, weights), center(y, weights)))
    xx, xy, yy = shards.sums(_column_products, (x, y), _weights(x, weights), axis_name)[2]
    return xy * inverse_sqrt(xx) * inverse_sqrt(yy)


def _column_products(weights: Array | None, x: Array, y: Array) -> Array:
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
    return _moments(*split_offset(without_torch(x)), weights, axis_name)


@pure("axis_name")
def _moments(origin: ArrayLike, x: ArrayLike, weights: ArrayLike | None, axis_name: AxisName) -> Moments:
    (x,) = tables(x)
    weight, (mean, _), products = shards.sums(_cross_products, (x, x), _weights(x, weights), axis_name)
    return Moments(weight, origin + mean, products / nonzero(weight))


def _mixture(a: Moments, b: Moments, share: ArrayLike) -> tuple[Array, Array]:
    """The mean and covariance of rows that are b's with this chance, and else a's."""
    gap = b.mean - a.mean
    within = running(a.covariance, b.covariance, 1 - share)
    return a.mean + share * gap, within + share * (1 - share) * jnp.outer(gap, gap)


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


def running(old: Average, new: Average, rho: ArrayLike) -> Average:
    """One step of an exponential average. NOI keeps its means and covariances by it.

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


class Conditional(NamedTuple):
    """The result of `condition`.

    Attributes:
        slopes: The given columns × the others: Σ_zz⁻¹ Σ_zx. So x|Z is (x - its mean) - (z - its mean) @ slopes.
        moments: The weight and mean of the other columns, and their covariance given Z: Σ_xx - Σ_xz Σ_zz⁻¹ Σ_zx.
    """

    slopes: Array
    moments: Moments


class OnWhite(NamedTuple):
    """A regression on Z, by way of the white columns Z @ root. On those, the covariances are the slopes."""

    root: Array  # W, with W Wᵀ = Σ_zz⁻¹
    cross: Array  # Wᵀ Σ_zx
    zz: Array  # with its ridge
    zx: Array

    @classmethod
    def of(cls, zz: Array, zx: Array, ridge: ArrayLike) -> "OnWhite":
        if isinstance(ridge, int | float) and ridge == 0:  # the columns may repeat, so this is a pseudo-inverse
            scale = constant(inverse_sqrt(zz.diagonal()))[:, None]
            root = scale * inv_sqrt(scale * zz * scale.T)
        else:
            zz = add_ridge(zz, ridge)
            root = inverse_factor(zz)
        return cls(root, matmul(root.T, zx), zz, zx)

    @property
    def slopes(self) -> Array:
        return matmul(self.root, self.cross)

    def explained(self, columns: slice = slice(None)) -> Array:
        """Return the covariance of what Z explains of these columns."""

        def by_factor() -> Array:
            return matmul(self.cross[:, columns].T, self.cross[:, columns])

        def by_slopes() -> Array:
            # An accelerator's root comes from an iteration, and is less exact. An error in the slopes can only make
            # this form smaller, so what it leaves stays positive even where Z explains nearly everything.
            slopes = self.slopes
            both = matmul(slopes[:, columns].T, (2 * self.zx - matmul(self.zz, slopes))[:, columns])
            return (both + both.T) / 2

        return by_platform(cpu=by_factor, accelerator=by_slopes)


@precise
def condition(moments: Moments, given: slice | Sequence[int], ridge: ArrayLike = 0.0) -> Conditional:
    """Regress some columns on the others, from moments alone, such as running ones.

    Args:
        moments: Of all the columns side by side.
        given: Which of them are Z: a slice, or their numbers. It cannot be traced.
        ridge: A share of the mean variance of Z to add to its diagonal, as in `linalg.add_ridge`. With one, an
            accelerator needs only matrix products. With a plain 0, columns of Z may repeat or be constant.

    Returns:
        The `slopes`, and the `moments` of the other columns given Z.

    >>> joint = moments(jnp.array([[1.0, 0], [3, 0], [3, 1], [5, 1]]))
    >>> slopes, rest = condition(joint, given=slice(1, None))
    >>> round(slopes.item(), 3), round(rest.covariance.item(), 3)
    (2.0, 1.0)
    """
    weight, mean, joint = moments.weight, as_float(moments.mean), as_float(moments.covariance)
    columns = np.arange(len(mean))
    z = columns[given if isinstance(given, slice) else np.atleast_1d(given)]
    x = np.setdiff1d(columns, z)
    if not len(z) or not len(x):
        raise InputError(f"given={given} picks {len(z)} of the {len(columns)} columns; pick some, and leave some")
    on_z = OnWhite.of(joint[z][:, z], joint[z][:, x], ridge)
    return Conditional(on_z.slopes, Moments(weight, mean[x], joint[x][:, x] - on_z.explained()))


@pure("axis_name", offset_free=("x",))
def whitener(x: ArrayLike, ridge: ArrayLike = 0.0, *, axis_name: AxisName = None) -> tuple[Array, Array]:
    """The map that whitens x. It measures twice, to resolve nearly equal columns in float32.

    Args:
        x: Rows × columns. Columns may repeat or be constant.
        ridge: Added to the diagonal of the correlation matrix.
        axis_name: As in `center`.

    Returns:
        A square W, such that `center(x) @ W` is white within the span of x; and the rank of x.
    """
    x = center(x, axis_name=axis_name)
    span = nonzero(peaks(x, axis_name))  # dividing first keeps the squares in range
    variances = summed(jnp.square(x / span).sum(0), axis_name) / _degrees(x, axis_name)
    scale = inverse_sqrt(variances) / span
    matrix, rank = whitening.in_two_passes(x * scale, lambda rows: _of_centred(rows, rows, axis_name), ridge)
    return (scale[:, None] * matrix).astype(x.dtype), rank


def _degrees(x: Array, axis_name: AxisName) -> Array:
    return nonzero(summed(len(x), axis_name) - 1)


def _of_centred(x: Array, y: Array, axis_name: AxisName) -> Array:
    """Return the covariance of columns whose means are 0."""
    return summed(x.T @ y, axis_name) / _degrees(x, axis_name)


@pure("axis_name", offset_free=("x", "given"))
def regress(x: ArrayLike, given: ArrayLike, ridge: ArrayLike = 0.0, *, axis_name: AxisName = None) -> Array:
    """Least squares, with an intercept.

    Args:
        x: The targets, rows × p.
        given: The predictors, rows × q. Columns may repeat.
        ridge: Added to the diagonal of the predictors' correlation matrix.
        axis_name: As in `center`.

    Returns:
        The q × p coefficients B in `center(x) ≈ center(given) @ B`.
    """
    x, given = (center(table, axis_name=axis_name) for table in tables(x, given))
    root, _ = whitener(given, ridge, axis_name=axis_name)
    return root @ _of_centred(given @ root, x, axis_name)


@pure("axis_name", offset_free=("x", "given"))
def residuals(x: ArrayLike, given: ArrayLike, ridge: ArrayLike = 0.0, *, axis_name: AxisName = None) -> Array:
    """x|Z: the part of x that a linear regression on Z, with an intercept, does not explain.

    Args:
        x: Rows × p.
        given: Z, rows × q.
        ridge: As in `regress`.
        axis_name: As in `center`.

    Returns:
        Rows × p. A column that Z determines is exactly 0.
    """
    x, given = (center(table, axis_name=axis_name) for table in tables(x, given))
    white = given @ whitener(given, ridge, axis_name=axis_name)[0]
    rest = x - white @ _of_centred(white, x, axis_name)
    return whitening.without_rounding(rest, peaks(rest, axis_name), peaks(x, axis_name))


def conditional_covariance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    given: ArrayLike,
    ridge: ArrayLike = 0.0,
    ddof: int = 1,
    axis_name: AxisName = None,
) -> Array:
    """Σ_xy|z = Σ_xy - Σ_xz Σ_zz⁻¹ Σ_zy, computed from residuals so that nothing cancels.

    Args:
        x: Rows × p.
        y: Rows × q; by default x.
        given: Z.
        ridge: As in `regress`.
        ddof: The divisor is the number of rows less this.
        axis_name: As in `center`.

    Returns:
        p × q.
    """
    x = residuals(x, given, ridge, axis_name=axis_name)
    y = None if y is None else residuals(y, given, ridge, axis_name=axis_name)
    return covariance(x, y, ddof=ddof, axis_name=axis_name)
