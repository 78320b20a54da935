"""Covariances and partial statistics. Rows are samples; every function works under jit, vmap and grad."""

from typing import TypeVar

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcca._formulas import moments as formulas
from jaxcca._formulas import whitening
from jaxcca._formulas.moments import Moments, Sums
from jaxcca._runtime.arrays import pure
from jaxcca.linalg import as_float

__all__ = [
    "Moments",
    "center",
    "conditional_covariance",
    "correlation",
    "covariance",
    "merge",
    "moments",
    "regress",
    "residuals",
    "running",
    "whitener",
]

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


@pure()
def center(x: ArrayLike, weights: ArrayLike | None = None) -> Array:
    """Subtract each column's mean.

    Args:
        x: Rows × columns, or one column.
        weights: A frequency for each row: one of weight 2 counts twice.

    Returns:
        Rows × columns. A constant column is exactly 0.
    """
    (x,) = tables(x)
    return formulas.center(x, _weights(x, weights))[1]


@pure()
def covariance(x: ArrayLike, y: ArrayLike | None = None, *, weights: ArrayLike | None = None, ddof: int = 1) -> Array:
    """The covariance of each column of x with each column of y.

    Args:
        x: Rows × p.
        y: Rows × q; by default x.
        weights: A frequency for each row.
        ddof: The divisor is the total weight less this.

    Returns:
        p × q.
    """
    x, y = tables(x, x if y is None else y)
    return formulas.covariance(center(x, weights), center(y, weights), _weights(x, weights), ddof)


@pure()
def correlation(x: ArrayLike, y: ArrayLike) -> Array:
    """The correlation of each column of x with the same column of y.

    Args:
        x: Rows × k.
        y: Rows × k.

    Returns:
        k correlations; 0 where either column is constant.
    """
    return formulas.correlation(*map(center, tables(x, y)))


@pure()
def moments(x: ArrayLike, weights: ArrayLike | None = None) -> Moments:
    """Summarise rows, in a form that `merge` and `running` combine.

    Args:
        x: Rows × columns.
        weights: A frequency for each row. If all are 0, as in a chunk of padding, merging changes nothing.

    Returns:
        The total weight, the mean and the covariance.
    """
    (x,) = tables(x)
    mean, centred = formulas.center(x, weights := _weights(x, weights))
    found = Sums.of(centred, weights).moments(mean)
    return found._replace(weight=jnp.asarray(found.weight, x.dtype))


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


@pure()
def whitener(x: ArrayLike, ridge: ArrayLike = 0.0) -> tuple[Array, Array]:
    """The map that whitens x. It measures twice, to resolve nearly equal columns in float32.

    Args:
        x: Rows × columns. Columns may repeat or be constant.
        ridge: Added to the diagonal of the correlation matrix.

    Returns:
        A square W, such that `center(x) @ W` is white within the span of x; and the rank of x.
    """
    basis, rank = whitening.orthonormalizer(center(x), ridge=ridge)
    return basis.weights.astype(as_float(x).dtype), rank


@pure()
def regress(x: ArrayLike, given: ArrayLike, ridge: ArrayLike = 0.0) -> Array:
    """Least squares, with an intercept.

    Args:
        x: The targets, rows × p.
        given: The predictors, rows × q. Columns may repeat.
        ridge: Added to the diagonal of the predictors' correlation matrix.

    Returns:
        The q × p coefficients B in `center(x) ≈ center(given) @ B`.
    """
    x, given = map(center, tables(x, given))
    return whitening.regression(x, given, ridge=ridge).weights.astype(jnp.result_type(x, given))


@pure()
def residuals(x: ArrayLike, given: ArrayLike, ridge: ArrayLike = 0.0) -> Array:
    """x|Z: the part of x that a linear regression on Z, with an intercept, does not explain.

    Args:
        x: Rows × p.
        given: Z, rows × q.
        ridge: As in `regress`.

    Returns:
        Rows × p. A column that Z determines is exactly 0.
    """
    x, given = map(center, tables(x, given))
    return whitening.residuals(x, given, ridge=ridge).astype(jnp.result_type(x, given))


def conditional_covariance(
    x: ArrayLike, y: ArrayLike | None = None, *, given: ArrayLike, ridge: ArrayLike = 0.0, ddof: int = 1
) -> Array:
    """Σ_xy|z = Σ_xy - Σ_xz Σ_zz⁻¹ Σ_zy, computed from residuals so that nothing cancels.

    Args:
        x: Rows × p.
        y: Rows × q; by default x.
        given: Z.
        ridge: As in `regress`.
        ddof: The divisor is the number of rows less this.

    Returns:
        p × q.
    """
    return covariance(residuals(x, given, ridge), None if y is None else residuals(y, given, ridge), ddof=ddof)
