"""Transforms that remove all that a linear model could find of a concept Z, by the least change to the rows."""

from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from jaxcca._core.arrays import as_array, constant, formula, is_traced, namespace, on_device
from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Scalar, Vector
from jaxcca.data.inputs import paired
from jaxcca.data.tables.labels import as_indicators, levels_of_given
from jaxcca.data.tables.screening import faint
from jaxcca.stats.covariances import Moments, indicators, mean_and_centred, nonzero
from jaxcca.stats.scatter import Sums
from jaxcca.stats.whitening import NULL, orthonormalizer, symmetric_root, symmetric_whitener
from jaxcca.transforms.transform import Erase, Transform, as_matrix, require_finite

# The directions are estimated with an error of √(columns / rows), and that much of Z stays in new rows.
_ROWS_A_COLUMN = 4
_NARROW = 16  # So few columns may come with any number of rows, as a small example does.
_FLOAT32_NULL = 1e-6  # of the largest variance. In float32 a smaller one is rounding error.

# Integers are a quantity if a polynomial of them gives the mean of x.
_DEGREE = 5
_FEW_VALUES = 12  # The polynomial would pass near the means of so few values, whatever they were.
_LEVEL = 1e-4  # the chance that a smooth quantity is taken for labels


def erase(x: Any, given: Any, weights: Vector | None = None, *, shrink: bool = False) -> Transform:
    """Fit LEACE (Belrose et al. 2023): the least change to x after which no linear model of it predicts Z.

    The result keeps the width and the units of x, and needs no Z for new rows. It works under jit, vmap and grad.
    A nonlinear model may still find Z.

    Args:
        x: Rows × columns. Past 16 columns, there must be four rows for each.
        given: Z, the concept. Floats are quantities. Strings and categories are labels. So is one column of integers,
            unless it has over 12 values, and the mean of x follows a smooth curve of them, as it would of age.
            Traced integers may take two values only, and more give NaN: pass `jax.nn.one_hot` of those.
        weights: A frequency for each row.
        shrink: Shrink the covariance of x towards a multiple of the identity (Bodnar, Gupta and Parolya 2014), as
            concept-erasure does by default. Z goes all the same, and with few rows new ones change less.

    Returns:
        The transform.

    >>> x, side = np.array([[0.0, 1], [0, -1], [2, 1], [2, -1]]), ["left", "left", "right", "right"]
    >>> erase(x, side)(x).round(3)
    array([[ 1.,  1.],
           [ 1., -1.],
           [ 1.,  1.],
           [ 1., -1.]])
    """
    x, given = paired({"x": x, "Z": given})
    x = dense(as_matrix(x))
    size, width = x.shape
    require_memory(48 * width**2, f"the covariance of {width:,} columns", "reduce them first, as by PCA")
    z = dense(as_matrix(_concept_columns(given, x), "Z"))
    _require_room(width, z.shape[1])
    _require_rows(size, width)
    if weights is not None and not on_device(weights):
        weights = as_array(weights)
    with np.errstate(invalid="ignore"):
        moments = _joint_moments(x, z, weights)
    return _checked_eraser(moments, width, shrink)


def erase_by_moments(moments: Moments, width: int, *, shrink: bool = False) -> Transform:
    """Fit `erase` to rows that come in batches.

    Args:
        moments: From `stats.moments` and `stats.merge`, of the columns of x and then those of Z, side by side.
        width: The number of columns of x.
        shrink: As in `erase`.

    Returns:
        The transform.
    """
    _require_room(width, len(moments.mean) - width)
    if not is_traced(moments):
        _require_rows(float(moments.weight), width)
    return _checked_eraser(moments, width, shrink)


def _require_room(width: int, given_width: int) -> None:
    """Raise `InputError` unless Z has some columns, and no more than x."""
    if not 0 < given_width <= width:
        raise InputError(
            f"Z has {given_width} columns or labels, and x has {width} columns, so nothing would be left of x or be "
            "removed; give fewer, and a quantity as floats"
        )


def _require_rows(rows: float, width: int) -> None:
    """Raise `InputError` if there are too few rows for what is erased to carry over to new ones."""
    if width > _NARROW and rows < _ROWS_A_COLUMN * width:
        raise InputError(
            f"{rows:,.0f} rows are too few to erase Z from {width:,} columns: a linear probe would still find it in "
            f"new rows; use at least {_ROWS_A_COLUMN * width:,} rows, or reduce the columns first, as by PCA"
        )


def _concept_columns(given: Any, x: Dense) -> Any:
    """Return Z as numbers: quantities as they are, and labels as indicators."""
    if is_traced(given):
        if not _is_integer_column(given):
            return given
        # Traced code cannot count the labels, so it takes two, and cannot raise, so it gives NaN for more.
        is_high = given == given.max()
        is_binary = (is_high | (given == given.min())).all()
        return jax.numpy.where(is_binary, is_high, np.nan)

    if not sparse.issparse(given) and not hasattr(given, "iloc"):
        given = as_array(given)
    levels = levels_of_given(given, "Z", names=True)
    if levels:
        return as_indicators(given, levels, "Z")
    if sparse.issparse(given):
        return given
    values = np.asarray(given)
    if not _is_integer_column(values):
        return given
    labels, codes = np.unique(values.ravel(), return_inverse=True)
    if not is_traced(x) and _is_quantity(np.asarray(x), codes, len(labels)):
        return values.astype(float)
    require_memory(16 * len(values) * len(labels), f"the {len(labels):,} labels of Z", "pass a quantity as floats")
    first = 1 if len(labels) > 1 else 0  # The other indicators determine the first.
    return codes[:, None] == np.arange(first, len(labels))


def _is_integer_column(values: Dense) -> bool:
    return values.dtype.kind in "iu" and values.size == len(values)


def _is_quantity(x: np.ndarray, codes: np.ndarray, n_values: int) -> bool:
    """Say whether a smooth curve gives the mean of x at each of Z's values, up to chance. `codes` are their ranks.

    This is a test of lack of fit. If it fails, the values are labels, whose erasure removes more.
    """
    if n_values <= _FEW_VALUES or not np.isfinite(x).all():
        return False
    to_white, rank = orthonormalizer(x)
    root_sizes = np.sqrt(np.bincount(codes))[:, None]
    # Each value's mean, times the root of its number of rows, has a variance of at most 1.
    means = indicators(codes).T @ to_white(x) / root_sizes
    curves = root_sizes * np.polynomial.legendre.legvander(np.linspace(-1, 1, n_values), _DEGREE)
    misfit = means - curves @ np.linalg.lstsq(curves, means)[0]
    dof = rank * (n_values - _DEGREE - 1)
    return chdtrc(dof, np.square(misfit).sum()) > _LEVEL


@formula()
def _joint_moments(x: Dense, z: Dense, weights: Vector | None) -> Moments:
    """Return the moments of x and Z side by side."""
    joint = namespace(x, z, weights).hstack([x, z], dtype=float)
    mean, centred = mean_and_centred(joint, weights)
    return Sums.of(centred, weights).moments(mean)


def _checked_eraser(moments: Moments, width: int, shrink: bool) -> Transform:
    """Return the transform. Unless the moments are traced, they are checked, and the work is on the host."""
    if not is_traced(moments):
        moments = jax.device_get(moments)
        require_finite(moments, "x or Z")
    return Transform((_eraser(moments, width, shrink),))


@formula("width", "shrink")
def _eraser(moments: Moments, width: int, shrink: bool) -> Erase:
    """Return LEACE's step, from the moments of `width` columns of x and then those of Z.

    x - Σ_xz (Aᵀ Σ_xz)⁺ Aᵀ x is uncorrelated with Z for nearly any A. The change is least for A = Σ_xx⁺ Σ_xz.
    """
    xp = namespace(moments)
    null = NULL if moments.covariance.dtype == np.float64 else _FLOAT32_NULL
    joint = moments.covariance.astype(float)
    xx = joint[:width, :width]
    xz = joint[:width, width:] @ symmetric_whitener(joint[width:, width:], null)

    # A does not read an embedding's dead columns, or noise in one would move every row.
    is_dead = faint(constant(xx.diagonal()) ** 0.5)
    if shrink:
        xx = _shrunk(xx, moments.weight)
    root = symmetric_whitener(xp.where(is_dead[:, None] | is_dead, 0, xx), null)
    white_xz = root.T @ xz
    inverse = symmetric_root(white_xz.T @ white_xz, null)
    return Erase(moments.mean[:width], root @ white_xz @ inverse, (xz @ inverse).T)


def _shrunk(covariance: Dense, rows: Scalar) -> Dense:
    """Return a covariance of this many rows, shrunk towards its mean variance times the identity."""
    xp = namespace(covariance)
    width = len(covariance)
    identity = xp.eye(width)
    mean_variance = xp.trace(covariance) / width
    spread = xp.square(covariance / nonzero(mean_variance) - identity).sum()
    share = xp.minimum(width**2 / rows / nonzero(spread), 1)
    return (1 - share) * covariance + share * mean_variance * identity
