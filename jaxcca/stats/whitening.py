"""Whitening, and the least squares that follows from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca import linalg
from jaxcca._core.arrays import astype, constant, formula, namespace, on_device
from jaxcca._core.types import Matrix
from jaxcca.stats.affine import Affine, row_chunks, sparse_product
from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.sums import column_means, covariance, inverse_sqrt, nonzero, standardizer, total, weighted

NULL = 1e-10  # a direction of standardised data with less variance than this has none
_CLEAR = 1e3  # times that, above which a direction is plainly there

# The first pass of `in_two_passes` leaves a variance v at v / (v + _DAMPING). The second drops what is still
# under _CUTOFF, so directions count down to NULL.
_DAMPING = _CUTOFF = NULL**0.5


class Whitener(NamedTuple):
    """A square W with Wᵀ(Σ + ridge I)W = I in its first `rank` columns, which span Σ."""

    matrix: Any
    rank: Any


@formula()
def whitener(matrix: Any, ridge: Any = 0.0, null: Any = NULL, most: Any = np.inf, axes: Any = None) -> Whitener:
    """Of the covariance of standardised columns, within its `leading` directions.

    An infinite ridge leaves the scale alone. `axes` are its eigenvalues and eigenvectors, if those are known.
    """
    xp = namespace(matrix, ridge)
    is_plain = xp is np and axes is None and most >= len(matrix) and null > 0
    if is_plain and (quick := _by_cholesky(matrix, ridge, null)) is not None:
        return quick
    values, vectors = (part[..., ::-1] for part in axes or linalg.eigh(matrix))
    scale = inverse_sqrt(xp.where(xp.isinf(ridge), 1, xp.maximum(values, 0) + ridge))
    kept = (values > null) & leading(values, most)
    return Whitener(vectors * scale * kept, kept.sum())


def leading(variances: Any, most: Any) -> Any:
    """Of descending variances, the `most` first; or under 1, the fewest that explain over that share."""
    shares_before = (variances.cumsum() - variances) / nonzero(variances.sum())
    return namespace(variances, most).where(most < 1, shares_before <= most, np.arange(len(variances)) < most)


def _by_cholesky(matrix: np.ndarray, ridge: float, null: float) -> Whitener | None:
    """A fraction of the time of eigh, if no direction is near null but those of columns that are 0."""
    live = np.flatnonzero(matrix.diagonal())
    part = matrix if len(live) == len(matrix) else matrix[np.ix_(live, live)]
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            root = _inverse_root(part, ridge, null)
    except np.linalg.LinAlgError:
        return None
    if part is matrix:
        return Whitener(root, len(root))
    padded = np.zeros_like(matrix)
    padded[live, : len(live)] = root
    return Whitener(padded, len(live))


def _inverse_root(matrix: np.ndarray, ridge: float, null: float) -> np.ndarray:
    """Raise `LinAlgError` if the matrix may have an eigenvalue near `null`."""
    if ridge:
        identity = np.eye(len(matrix), dtype=matrix.dtype)
        if np.isfinite(np.linalg.cholesky(matrix - _CLEAR * null * identity).diagonal()).all():
            return identity if np.isinf(ridge) else _triangular_inverse(np.linalg.cholesky(matrix + ridge * identity)).T
    else:
        root = _triangular_inverse(np.linalg.cholesky(matrix)).T
        if np.einsum("ij,ij", root, root) < 1 / (_CLEAR * null):  # the sum of the inverse eigenvalues
            return root
    raise np.linalg.LinAlgError


def _triangular_inverse(lower: np.ndarray) -> np.ndarray:
    """By halves. SciPy has this, but its own BLAS threads would then compete with NumPy's."""
    if len(lower) <= 64:
        return np.linalg.inv(lower)
    half = len(lower) // 2
    first, second = _triangular_inverse(lower[:half, :half]), _triangular_inverse(lower[half:, half:])
    return np.block([[first, np.zeros((half, len(second)))], [-second @ lower[half:, :half] @ first, second]])


@formula()
def orthonormalizer(x: Any, weights: Any = None, ridge: Any = 0.0) -> tuple[Affine, Any]:
    """The map to uncorrelated columns of variance 1, and the rank of x."""
    scaler = standardizer(x, weights)
    if on_device(x, weights):
        matrix, rank = in_two_passes(scaler(x), lambda rows: covariance(rows, rows, weights), ridge)
    else:
        chunks = ((scaler(x[rows]), None if weights is None else weights[rows]) for rows in row_chunks(x))
        matrix, rank = whitener(sum(weighted(s, w).T @ s for s, w in chunks) / (total(x, weights) - 1), ridge)
    return scaler.then(matrix), rank


def in_two_passes(standard: Any, covariance_of: Callable[[Any], Any], ridge: Any) -> Whitener:
    """Forming a covariance squares the condition number. So whiten roughly, and measure again where float32 can
    resolve it. The second pass also has a derivative at repeated eigenvalues.
    """
    xp, first = namespace(standard), constant(covariance_of(standard))
    rough = whitener(first, _DAMPING * xp.maximum(xp.linalg.norm(first) / 10, 1), null=-np.inf).matrix
    measured = covariance_of(standard @ rough)
    rank = whitener(constant(measured), null=_CUTOFF).rank
    # Rescale, since a ridge would otherwise spread the spectrum over the whole range of `rough`.
    ridged = measured + ridge * rough.T @ rough
    balance = constant(inverse_sqrt(xp.maximum(ridged.diagonal(), 1)))
    return Whitener(rough * balance @ linalg.inv_sqrt(balance[:, None] * ridged * balance, cutoff=_CUTOFF), rank)


def least_squares(matrix: Any, cross: Any) -> Any:
    """Σ_zz⁺ Σ_zx, for standardised z."""
    root = whitener(matrix).matrix
    return root @ (root.T @ cross)


@formula()
def regression(target: Matrix, predictors: Any, weights: Any = None, ridge: Any = 0.0) -> Affine:
    """The least-squares map from predictors to target."""
    if isinstance(target, np.ndarray) and not ridge and (levels := ManyLevels.of(predictors)):
        return _by_level_means(target, predictors, weights, levels)
    basis = orthonormalizer(predictors, weights, ridge)[0]
    slopes = basis.weights @ cross_covariance(basis(predictors), target, weights)
    return Affine(basis.mean, slopes, column_means(target, weights))


def _by_level_means(target: np.ndarray, predictors: np.ndarray, weights: Any, levels: ManyLevels) -> Affine:
    """The other slopes are those within the levels. Each level's offset is the mean of what those leave."""
    others, slopes = levels.others, np.zeros((predictors.shape[1], target.shape[1]))
    mean, target_mean = column_means(predictors, weights), column_means(target, weights)
    if len(others):
        within = levels.within(predictors[:, others], weights)
        slopes[others] = regression(levels.within(target, weights), within, weights).weights
    offsets = levels.means(target - target_mean - (predictors[:, others] - mean[others]) @ slopes[others], weights)
    has_rows = levels.sizes(weights)[:-1] > 0
    slopes[levels.columns] = (offsets[:-1] - offsets[-1]) * (has_rows / levels.steps)[:, None]
    return Affine(mean, slopes, target_mean)


def cross_covariance(centred: Any, target: Matrix, weights: Any) -> Any:
    """Of centred columns with any others. With a sparse target it is in the precision of the former."""
    dof, centred = total(target, weights) - 1, astype(weighted(centred, weights), centred.dtype)
    if sparse.issparse(target):
        products = sparse_product(target.T.astype(centred.dtype, copy=False), centred, order="F").T
        return np.divide(products, dof, out=products)
    mean = column_means(target, weights)
    return sum(centred[rows].T @ (target[rows] - mean) for rows in row_chunks(target)) / dof


@formula()
def residuals(centred: Any, given: Any, weights: Any = None, ridge: Any = 0.0) -> Any:
    """What a regression on `given` leaves of centred rows."""
    white = orthonormalizer(given, weights, ridge)[0](given)
    rest = centred - white @ covariance(white, centred, weights)
    return without_rounding(rest, abs(rest).max(0), abs(centred).max(0))


def without_rounding(rest: Any, peaks: Any, peaks_before: Any) -> Any:
    """What is left of a column that Z determines is rounding error, which later scaling would blow up. Make it 0."""
    xp = namespace(rest)
    rounding = max(200 * xp.finfo(peaks_before.dtype).eps, NULL**0.5 / 10)
    return xp.where(peaks <= rounding * peaks_before, 0, rest)
