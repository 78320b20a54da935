"""The public functions of `jaxcca.stats` that whiten rows, or take out what a regression on Z explains.

They check their inputs and run the formulas of `stats.whitening`, under jit, vmap and grad, on any mesh.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxcca._core.arrays import AxisName, peaks, precise, pure, summed
from jaxcca._core.errors import InputError
from jaxcca.linalg import as_float
from jaxcca.stats.covariances import (
    Moments,
    as_tables,
    center,
    centred_covariance,
    covariance,
    degrees_of_freedom,
    inverse_sqrt,
    nonzero,
)
from jaxcca.stats.whitening import WhiteRegression, residuals_on_white, two_pass_whitener


class Conditional(NamedTuple):
    """The result of `condition`.

    Attributes:
        slopes: The given columns × the others: Σ_zz⁻¹ Σ_zx. So x|Z is (x - its mean) - (z - its mean) @ slopes.
        moments: The weight and mean of the other columns, and their covariance given Z: Σ_xx - Σ_xz Σ_zz⁻¹ Σ_zx.
    """

    slopes: Array
    moments: Moments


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

    >>> from jaxcca.stats import moments
    >>> joint = moments(jnp.array([[1.0, 0], [3, 0], [3, 1], [5, 1]]))
    >>> slopes, rest = condition(joint, given=slice(1, None))
    >>> round(slopes.item(), 3), round(rest.covariance.item(), 3)
    (2.0, 1.0)
    """
    mean = as_float(moments.mean)
    joint = as_float(moments.covariance)
    columns = np.arange(len(mean))
    z = columns[given if isinstance(given, slice) else np.atleast_1d(given)]
    x = np.setdiff1d(columns, z)
    if not len(z) or not len(x):
        raise InputError(f"given={given} picks {len(z)} of the {len(columns)} columns; pick some, and leave some")
    on_z = WhiteRegression.of(joint[z][:, z], joint[z][:, x], ridge)
    return Conditional(on_z.slopes, Moments(moments.weight, mean[x], joint[x][:, x] - on_z.explained()))


@pure("axis_name", offset_free=("x",))
def whitener(x: ArrayLike, ridge: ArrayLike = 0.0, *, axis_name: AxisName = None) -> tuple[Array, Array]:
    """Return the map that whitens x. It measures twice, to resolve nearly equal columns in float32.

    Args:
        x: Rows × columns. Columns may repeat or be constant.
        ridge: Added to the diagonal of the correlation matrix.
        axis_name: As in `center`.

    Returns:
        A square W, such that `center(x) @ W` is white within the span of x; and the rank of x.
    """
    x = center(x, axis_name=axis_name)
    span = nonzero(peaks(x, axis_name))  # Dividing by it first keeps the squares in range.
    variances = summed(jnp.square(x / span).sum(0), axis_name) / degrees_of_freedom(x, axis_name=axis_name)
    scale = inverse_sqrt(variances) / span
    matrix, rank = two_pass_whitener(x * scale, ridge, axis_name=axis_name)
    return (scale[:, None] * matrix).astype(x.dtype), rank


@pure("axis_name", offset_free=("x", "given"))
def regress(x: ArrayLike, given: ArrayLike, ridge: ArrayLike = 0.0, *, axis_name: AxisName = None) -> Array:
    """Fit least squares, with an intercept.

    Args:
        x: The targets, rows × p.
        given: The predictors, rows × q. Columns may repeat.
        ridge: Added to the diagonal of the predictors' correlation matrix.
        axis_name: As in `center`.

    Returns:
        The q × p coefficients B in `center(x) ≈ center(given) @ B`.
    """
    x, given = (center(table, axis_name=axis_name) for table in as_tables(x, given))
    root, _ = whitener(given, ridge, axis_name=axis_name)
    return root @ centred_covariance(given @ root, x, axis_name=axis_name)


@pure("axis_name", offset_free=("x", "given"))
def residuals(x: ArrayLike, given: ArrayLike, ridge: ArrayLike = 0.0, *, axis_name: AxisName = None) -> Array:
    """Return x|Z: the part of x that a linear regression on Z, with an intercept, does not explain.

    Args:
        x: Rows × p.
        given: Z, rows × q.
        ridge: As in `regress`.
        axis_name: As in `center`.

    Returns:
        Rows × p. A column that Z determines is exactly 0.
    """
    x, given = (center(table, axis_name=axis_name) for table in as_tables(x, given))
    root, _ = whitener(given, ridge, axis_name=axis_name)
    return residuals_on_white(x, given @ root, axis_name=axis_name)


def conditional_covariance(
    x: ArrayLike,
    y: ArrayLike | None = None,
    *,
    given: ArrayLike,
    ridge: ArrayLike = 0.0,
    ddof: int = 1,
    axis_name: AxisName = None,
) -> Array:
    """Return Σ_xy|z = Σ_xy - Σ_xz Σ_zz⁻¹ Σ_zy, computed from residuals so that nothing cancels.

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
    if y is not None:
        y = residuals(y, given, ridge, axis_name=axis_name)
    return covariance(x, y, ddof=ddof, axis_name=axis_name)
