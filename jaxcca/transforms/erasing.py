"""Removing all that a linear model could find of a concept."""

from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.special import chdtrc

from jaxcca import linalg
from jaxcca._core.arrays import as_array, constant, formula, is_traced, namespace, on_device
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Vector
from jaxcca.data import categories
from jaxcca.data.schema import paired
from jaxcca.stats.affine import dense
from jaxcca.stats.dead_columns import faint
from jaxcca.stats.sums import Moments, Sums, center, inverse_sqrt, nonzero
from jaxcca.stats.whitening import NULL, orthonormalizer
from jaxcca.transforms.transform import Erase, Transform, as_matrix, require_finite

_NARROW, _ROWS_A_COLUMN = 16, 4
_FEW_VALUES, _DEGREE = 12, 5  # a curve of this degree would pass near the means of so few values, whatever they were
_LEVEL = 1e-4  # the chance that a smooth quantity is taken for labels


def erase(x: Any, given: Any, weights: Vector | None = None, *, shrink: bool = False) -> Transform:
    """LEACE (Belrose et al. 2023): the least change to x after which no linear model of it predicts Z.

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
    require_memory(48 * x.shape[1] ** 2, f"the covariance of {x.shape[1]:,} columns", "reduce them first, as by PCA")
    z = dense(as_matrix(_indicators(given, x), "Z"))
    _require_room(x.shape[1], z.shape[1])
    _require_rows(len(x), x.shape[1])
    with np.errstate(invalid="ignore"):
        moments = _moments(x, z, None if weights is None else weights if on_device(weights) else as_array(weights))
    return _transform(moments, x.shape[1], shrink)


def erase_by_moments(moments: Moments, width: int, *, shrink: bool = False) -> Transform:
    """`erase`, for rows that come in batches.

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
    return _transform(moments, width, shrink)


def _transform(moments: Moments, width: int, shrink: bool) -> Transform:
    if is_traced(moments):
        return Transform((_eraser(moments, width, shrink),))
    require_finite(moments := jax.device_get(moments), "x or Z")
    return Transform((_eraser(moments, width, shrink),))


def _require_room(width: int, given_width: int) -> None:
    if not 0 < given_width <= width:
        raise InputError(
            f"Z has {given_width} columns or labels, and x has {width} columns, so nothing would be left of x or be "
            "removed; give fewer, and a quantity as floats"
        )


def _require_rows(rows: float, width: int) -> None:
    """The directions are estimated with an error of √(columns / rows), and that much of Z stays in new rows."""
    if width > _NARROW and rows < _ROWS_A_COLUMN * width:
        raise InputError(
            f"{rows:,.0f} rows are too few to erase Z from {width:,} columns: a linear probe would still find it in "
            f"new rows; use at least {_ROWS_A_COLUMN * width:,} rows, or reduce the columns first, as by PCA"
        )


def _is_quantity(x: np.ndarray, values: np.ndarray, codes: np.ndarray) -> bool:
    """Say whether a smooth curve through the ascending `values` gives the mean of x at each, up to chance.

    This is a test of lack of fit. If it fails, the values are labels, whose erasure removes more.
    """
    if len(values) <= _FEW_VALUES or not np.isfinite(x).all():
        return False
    basis, rank = orthonormalizer(x)
    sizes = np.bincount(codes)
    sums = np.zeros((len(values), x.shape[1]))
    np.add.at(sums, codes, basis(x))
    means, curves = sums / sizes[:, None], np.polynomial.legendre.legvander(np.linspace(-1, 1, len(values)), _DEGREE)
    roots = np.sqrt(sizes)[:, None]
    gaps = means - curves @ np.linalg.lstsq(roots * curves, roots * means)[0]
    return chdtrc(rank * (len(values) - _DEGREE - 1), np.square(roots * gaps).sum()) > _LEVEL


def _indicators(given: Any, x: Dense) -> Any:
    if is_traced(given):
        if given.dtype.kind in "iu" and given.size == len(given):
            is_binary = ((given == given.min()) | (given == given.max())).all()
            return jax.numpy.where(is_binary, given == given.max(), np.nan)
        return given
    given = given if sparse.issparse(given) or hasattr(given, "iloc") else as_array(given)
    if levels := categories.learn(given, "Z", names=True):
        return categories.encode(given, levels, "Z")
    if sparse.issparse(given) or (values := np.asarray(given)).dtype.kind not in "iu" or values.size > len(values):
        return given
    labels, codes = np.unique(values, return_inverse=True)
    if not is_traced(x) and _is_quantity(np.asarray(x), labels, codes.ravel()):
        return values.astype(float)
    require_memory(16 * len(values) * len(labels), f"the {len(labels):,} labels of Z", "pass a quantity as floats")
    return codes.reshape(-1, 1) == np.arange(len(labels) > 1, len(labels))


@formula()
def _moments(x: Dense, z: Dense, weights: Vector | None) -> Moments:
    xp = namespace(x, z, weights)
    mean, centred = center(xp.hstack([x, z], dtype=float), weights)
    return Sums.of(centred, weights).moments(mean)


@formula("width", "shrink")
def _eraser(moments: Moments, width: int, shrink: bool) -> Erase:
    """x - Σ_xz (Aᵀ Σ_xz)⁺ Aᵀ x is uncorrelated with Z for nearly any A. The change is least for A = Σ_xx⁺ Σ_xz."""
    null = NULL if moments.covariance.dtype == np.float64 else 1e-6
    xp, covariance = namespace(moments), moments.covariance.astype(float)
    of_x, cross, of_z = covariance[:width, :width], covariance[:width, width:], covariance[width:, width:]
    cross = cross @ _whitener(of_z, null)
    is_read = ~faint(constant(of_x.diagonal()) ** 0.5)  # or noise in an embedding's dead column would move every row
    of_x = _shrunk(of_x, moments.weight) if shrink else of_x
    root = _whitener(of_x * xp.outer(is_read, is_read), null)
    white = root.T @ cross
    inverse = _inv_sqrt(white.T @ white, null)
    return Erase(moments.mean[:width], root @ white @ inverse, (cross @ inverse).T)


def _whitener(covariance: Dense, null: float) -> Dense:
    """Taken on standardised columns, so that their units do not matter."""
    scale = constant(inverse_sqrt(covariance.diagonal()))
    return scale[:, None] * _inv_sqrt(scale[:, None] * covariance * scale, null)


def _inv_sqrt(matrix: Any, null: float) -> Dense:
    if on_device(matrix):
        return linalg.inv_sqrt(matrix, cutoff=null * constant(abs(matrix).sum(0).max()))
    values, vectors = np.linalg.eigh(matrix)
    return vectors * inverse_sqrt(values, null * abs(matrix).sum(0).max()) @ vectors.T


def _shrunk(covariance: Dense, rows: Any) -> Dense:
    xp, width = namespace(covariance), len(covariance)
    mean = xp.trace(covariance) / width
    spread = xp.square(covariance / nonzero(mean) - xp.eye(width)).sum()
    share = xp.minimum(width**2 / rows / nonzero(spread), 1)
    return (1 - share) * covariance + share * mean * xp.eye(width)
