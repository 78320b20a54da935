"""Whitening, and the least squares that follows from it.

A whitener of a covariance Σ is a matrix W with WᵀΣW = I. Once predictors are white, their covariances with a target
are the slopes, so each regression here whitens first. The functions take NumPy or JAX arrays, unless their annotations
name only one.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy import sparse

from jaxcca import linalg
from jaxcca._core.arrays import AxisName, astype, constant, formula, namespace, on_device, peaks
from jaxcca._core.blocks import row_chunks, sparse_product
from jaxcca._core.platforms import by_platform
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.linalg import Affine, matmul
from jaxcca.stats.covariances import (
    centred_covariance,
    centred_unit_columns,
    column_means,
    degrees_of_freedom,
    indicators,
    inverse_sqrt,
    nonzero,
    standardizer,
    unit_columns,
    weighted,
)

NULL = 1e-10  # A direction of standardised data with less variance than this has none.
_NULL_SQUARES = 1e-9  # The same, for the sum of squares of columns of length 1.
_CLEAR_MARGIN = 1e3  # A direction with this many times the null variance is there whatever the rounding.
_DIRECT_INVERSE_WIDTH = 64  # Wider triangular matrices are quicker by halves.
_MANY_LEVELS = 100  # With fewer levels, the plain regression is as quick.
_WIDE = 256  # The leading axes of more columns are quicker by iteration than by eigh.
_SUBSPACE_PASSES = 3


class Whitener(NamedTuple):
    """A square W with Wᵀ(Σ + ridge I)W = I in its first `rank` columns, which span Σ. The other columns are 0."""

    matrix: Any
    rank: Any


@formula()
def whitener(
    matrix: Dense, ridge: Scalar = 0.0, null: Scalar = NULL, most: Scalar = np.inf, axes: Any = None
) -> Whitener:
    """Return a whitener of the covariance of standardised columns. Its rotation is whichever is quickest to find.

    Args:
        matrix: The covariance.
        ridge: Added to each variance. An infinite ridge leaves the scale alone.
        null: Directions with no more variance than this are left out.
        most: How many principal axes to keep, as in `leading`.
        axes: The result of `linalg.eigh(matrix)`, if it is known. W then lies on those axes, largest first.
    """
    if not on_device(matrix, ridge) and axes is None and most >= len(matrix) and null > 0:
        quick = _whitener_by_cholesky(np.asarray(matrix), ridge, null)
        if quick is not None:
            return quick
    values, vectors = linalg.eigh(matrix) if axes is None else axes
    variances = values[::-1]
    scales = axis_scales(variances, ridge, null, most)
    return Whitener(vectors[:, ::-1] * scales, _is_kept(variances, null, most).sum())


def axis_scales(variances: Vector, ridge: Scalar = 0.0, null: Scalar = NULL, most: Scalar = np.inf) -> Any:
    """Return the factor by which `whitener` multiplies each principal axis, given their descending variances."""
    xp = namespace(variances, ridge)
    ridged = xp.where(xp.isinf(ridge), 1, xp.maximum(variances, 0) + ridge)
    return inverse_sqrt(ridged) * _is_kept(variances, null, most)  # Unlike `where`, a product passes NaN on.


def _is_kept(variances: Vector, null: Scalar, most: Scalar) -> Any:
    """Mark the descending variances that are above `null`, and among the `leading` ones."""
    return (variances > null) & leading(variances, most)


def leading(variances: Vector, most: Scalar) -> Any:
    """Mark the `most` first of descending variances. Under 1, `most` marks the fewest that explain over that share."""
    shares_before = (variances.cumsum() - variances) / nonzero(variances.sum())
    return namespace(variances, most).where(most < 1, shares_before <= most, np.arange(len(variances)) < most)


def white_axes(gram: np.ndarray, null: float, ridge: float = 0.0) -> np.ndarray:
    """Return a whitener that lies on the principal axes, as columns × rank, with the smallest axis first.

    A search calls this on many tiny matrices, where going through `whitener` would take five times as long.
    """
    values, vectors = np.linalg.eigh(gram)
    is_kept = values > null
    return vectors[:, is_kept] / np.sqrt(np.maximum(values[is_kept], 0) + ridge)


def cholesky_whitener(matrix: Dense) -> Any:
    """Return the upper triangular whitener of a positive definite matrix. Its first j columns use only the first j."""
    return _triangular_inverse(namespace(matrix).linalg.cholesky(matrix)).T


def _triangular_inverse(lower: Dense) -> Any:
    """Invert a lower triangular matrix. SciPy could, but the threads of its own BLAS would compete with NumPy's."""
    if on_device(lower) or len(lower) <= _DIRECT_INVERSE_WIDTH:
        return namespace(lower).linalg.inv(lower)
    half = len(lower) // 2
    first = _triangular_inverse(lower[:half, :half])
    second = _triangular_inverse(lower[half:, half:])
    corner = -second @ lower[half:, :half] @ first
    return np.block([[first, np.zeros(corner.T.shape)], [corner, second]])


def _whitener_by_cholesky(matrix: np.ndarray, ridge: Scalar, null: Scalar) -> Whitener | None:
    """Return a whitener in a fraction of the time of eigh, or None if a direction may be null. Columns may be 0."""
    used = np.flatnonzero(matrix.diagonal())
    uses_all = len(used) == len(matrix)
    try:
        with np.errstate(over="ignore", invalid="ignore"):
            root = _checked_root(matrix if uses_all else matrix[np.ix_(used, used)], ridge, _CLEAR_MARGIN * null)
    except np.linalg.LinAlgError:
        return None
    if uses_all:
        return Whitener(root, len(used))
    padded = np.zeros_like(matrix)
    padded[used, : len(used)] = root
    return Whitener(padded, len(used))


def _checked_root(matrix: np.ndarray, ridge: Any, least: Scalar) -> np.ndarray:
    """Return a whitener of the matrix with its ridge. Raise `LinAlgError` if an eigenvalue may be under `least`."""
    if not ridge:
        root = cholesky_whitener(matrix)
        sum_of_inverse_eigenvalues = np.einsum("ij,ij", root, root)
        if sum_of_inverse_eigenvalues < 1 / least:
            return root
    else:  # The ridge would hide a null direction from that test.
        identity = np.eye(len(matrix), dtype=matrix.dtype)
        if np.isfinite(np.linalg.cholesky(matrix - least * identity).diagonal()).all():
            return identity if np.isinf(ridge) else cholesky_whitener(matrix + ridge * identity)
    raise np.linalg.LinAlgError


def symmetric_whitener(matrix: Dense, null: float | None = None) -> Any:
    """Return a whitener that has a derivative at repeated eigenvalues, for columns in any units.

    Directions with under the share `null` of the largest variance are left out. For a JAX array, None stands for
    rounding error.
    """
    scale = constant(inverse_sqrt(matrix.diagonal()))[:, None]
    return scale * symmetric_root(scale * matrix * scale.T, null)


def symmetric_root(matrix: Any, null: float | None) -> Any:
    """Return `linalg.inv_sqrt` of a NumPy or a JAX array, with `null` as in `symmetric_whitener`."""
    # The greatest sum of a column bounds the largest eigenvalue.
    cutoff = None if null is None else null * constant(abs(matrix).sum(0).max())
    if on_device(matrix):
        return linalg.inv_sqrt(matrix, cutoff=cutoff)
    values, vectors = linalg.eigh(matrix)
    return vectors * inverse_sqrt(values, cutoff) @ vectors.T


def two_pass_whitener(
    standard: Dense, ridge: Any, weights: Vector | None = None, axis_name: AxisName = None
) -> Whitener:
    """Return a whitener of standardised rows on a device, which resolves nearly equal columns in float32.

    Forming a covariance squares the condition number. So the first pass whitens roughly, and the second measures the
    result again. Only the second has a derivative, and that is finite at repeated eigenvalues.
    """
    xp = namespace(standard)
    # The first pass takes a small variance v to v / √NULL, and the second drops what is still under √NULL.
    damping = cutoff = NULL**0.5
    first = constant(centred_covariance(standard, standard, weights, axis_name))
    rough = whitener(first, damping * xp.maximum(xp.linalg.norm(first) / 10, 1), null=-np.inf).matrix
    nearly_white = standard @ rough
    second = centred_covariance(nearly_white, nearly_white, weights, axis_name)
    rank = whitener(constant(second), null=cutoff).rank
    # Rescale, since a ridge would otherwise spread the spectrum over the whole range of `rough`.
    ridged = second + ridge * rough.T @ rough
    balance = constant(inverse_sqrt(xp.maximum(ridged.diagonal(), 1)))
    fine = linalg.inv_sqrt(balance[:, None] * ridged * balance, cutoff=cutoff)
    return Whitener(rough * balance @ fine, rank)


@formula()
def orthonormalizer(x: Dense, weights: Vector | None = None, ridge: Scalar = 0.0) -> tuple[Affine, Any]:
    """Return the map from rows of x to uncorrelated columns of variance 1, and the rank of x."""
    scaler = standardizer(x, weights)
    if on_device(x, weights):
        matrix, rank = two_pass_whitener(scaler(x), ridge, weights)
    else:
        products = 0
        for rows in row_chunks(x):
            standard = scaler(x[rows])
            products += weighted(standard, weights, rows).T @ standard
        matrix, rank = whitener(products / degrees_of_freedom(x, weights), ridge)
    return scaler.then(matrix), rank


def orthonormal(x: np.ndarray, least: float = _NULL_SQUARES) -> np.ndarray:
    """Return an orthonormal basis of the columns, without the directions whose sum of squares is at most `least`."""
    return x @ white_axes(x.T @ x, least)


def project_out(x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the residuals of x from its regression on an orthonormal basis."""
    return x - basis @ (basis.T @ x)


def principal_components(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of centred rows on all their principal axes, largest first, and each one's sum of squares."""
    if x.shape[1] > len(x):
        squares, vectors = linalg.descending_eigh(x @ x.T)
        return vectors * np.sqrt(squares.clip(0)), squares
    squares, axes = linalg.descending_eigh(x.T @ x)
    return x @ axes, squares


def principal_scores(x: np.ndarray, basis: np.ndarray, count: int) -> np.ndarray:
    """Project x on the `count` leading principal axes of its standardised residuals from an orthonormal `basis`.

    The scores still hold the part that the basis explains. They do not depend on the columns' units or order.
    """
    x = centred_unit_columns(x)
    if x.shape[1] <= count:
        return x
    rest = project_out(x, basis)
    scale = inverse_sqrt(np.square(rest).sum(0), _NULL_SQUARES)
    x *= scale
    rest *= scale
    if x.shape[1] > _WIDE:  # Subspace iteration narrows the columns first (Halko, Martinsson and Tropp 2011).
        scores = np.random.default_rng(0).normal(size=(len(x), 2 * count))
        for _ in range(_SUBSPACE_PASSES):
            axes = np.linalg.qr(rest.T @ scores)[0]
            scores = rest @ axes
        x = x @ axes
        rest = scores
    return x @ linalg.eigh(rest.T @ rest)[1][:, -count:]


def least_squares(matrix: Dense, cross: Dense) -> Any:
    """Return the slopes Σ_zz⁺ Σ_zx, from the correlations of standardised predictors and their covariances with x."""
    root = whitener(matrix).matrix
    return root @ (root.T @ cross)


class WhiteRegression(NamedTuple):
    """A regression on Z from covariances, for traced code. It goes by way of the white columns Z @ root."""

    root: Array  # W, with W Wᵀ = Σ_zz⁻¹
    cross: Array  # Wᵀ Σ_zx, the slopes on the white columns
    zz: Array  # Σ_zz with its ridge
    zx: Array

    @classmethod
    def of(cls, zz: Array, zx: Array, ridge: ArrayLike) -> "WhiteRegression":
        """Regress with a ridge as in `linalg.add_ridge`. With a plain 0, columns of Z may repeat."""
        if isinstance(ridge, int | float) and ridge == 0:
            root = symmetric_whitener(zz)
        else:
            zz = linalg.add_ridge(zz, ridge)
            root = linalg.inverse_factor(zz)
        return cls(root, matmul(root.T, zx), zz, zx)

    @property
    def slopes(self) -> Array:
        """The slopes on the columns of Z, Σ_zz⁻¹ Σ_zx."""
        return matmul(self.root, self.cross)

    def explained(self, columns: slice = slice(None)) -> Array:
        """Return the covariance of what Z explains of these columns of x."""

        def by_factor() -> Array:
            return matmul(self.cross[:, columns].T, self.cross[:, columns])

        def by_slopes() -> Array:
            # An accelerator's root comes from an iteration, and is less exact. An error in the slopes can only make
            # this form smaller, so what it leaves stays positive even where Z explains nearly everything.
            slopes = self.slopes
            product = matmul(slopes[:, columns].T, (2 * self.zx - matmul(self.zz, slopes))[:, columns])
            return (product + product.T) / 2

        return by_platform(cpu=by_factor, accelerator=by_slopes)


@formula()
def regression(target: Matrix, predictors: Dense, weights: Vector | None = None, ridge: Scalar = 0.0) -> Affine:
    """Return the least-squares map from rows of predictors to rows of the target, with an intercept."""
    if isinstance(target, np.ndarray) and not ridge:
        levels = ManyLevels.of(predictors)
        if levels:
            return levels.regression(target, np.asarray(predictors), weights)
    to_white, _ = orthonormalizer(predictors, weights, ridge)
    slopes = to_white.weights @ cross_covariance(to_white(predictors), target, weights)
    return Affine(to_white.mean, slopes, column_means(target, weights))


def cross_covariance(centred: Dense, target: Matrix, weights: Vector | None) -> Any:
    """Return the covariance of centred columns with any others. With a sparse target it has the type of `centred`."""
    dof = degrees_of_freedom(target, weights)
    centred = astype(weighted(centred, weights), centred.dtype)
    if sparse.issparse(target):
        products = sparse_product(target.T.astype(centred.dtype, copy=False), np.asarray(centred), order="F").T
        return np.divide(products, dof, out=products)
    mean = column_means(target, weights)
    return sum(centred[rows].T @ (target[rows] - mean) for rows in row_chunks(target)) / dof


@formula()
def residuals(centred: Dense, given: Dense, weights: Vector | None = None) -> Any:
    """Return what a regression on `given` leaves of centred rows."""
    to_white, _ = orthonormalizer(given, weights)
    return residuals_on_white(centred, to_white(given), weights)


def residuals_on_white(centred: Any, white: Dense, weights: Vector | None = None, axis_name: AxisName = None) -> Any:
    """Return what white predictors leave of centred rows. Of a column that they determine, that is exactly 0."""
    xp = namespace(centred, white)
    rest = centred - white @ centred_covariance(white, centred, weights, axis_name)
    before, after = (abs(x).max(0) if axis_name is None else peaks(x, axis_name) for x in (centred, rest))
    # Later scaling would blow rounding error up. In float64 the limit is what a null direction could leave.
    rounding = max(200 * xp.finfo(before.dtype).eps, NULL**0.5 / 10)
    return xp.where(after <= rounding * before, 0, rest)


def regressors(z: np.ndarray | None, rows: int) -> np.ndarray:
    """Return an orthonormal basis of a constant and the columns of z, which has this many rows."""
    intercept = np.full((rows, 1), rows**-0.5)
    if z is None:
        return intercept
    levels = ManyLevels.of(z)
    if levels is None:
        return np.hstack([intercept, orthonormal(centred_unit_columns(z))])
    # The indicators of the levels are orthogonal already, and they span the constant.
    level_basis = (indicators(levels.codes) / np.sqrt(np.bincount(levels.codes))).toarray()
    rest = levels.within(centred_unit_columns(z[:, levels.others]), None)
    return np.hstack([level_basis, orthonormal(unit_columns(rest))])


class ManyLevels(NamedTuple):
    """The indicators of a label with many levels, among the columns of Z. A regression on them only takes means.

    They are neighbouring columns that each take two values, and of which at most one is high in any row.

    Attributes:
        columns: Where they are.
        others: Where Z's other columns are, but for constant ones.
        steps: From each one's low value to its high one.
        codes: For each row, which of them is high. A row with none gets the number after the last.
    """

    columns: np.ndarray
    others: np.ndarray
    steps: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, z: Matrix | None) -> "ManyLevels | None":
        """Return the longest such run of columns, if Z is on the host and the run is long."""
        if not isinstance(z, np.ndarray) or min(z.shape) < _MANY_LEVELS:
            return None
        has_three_values = (z[0] != z[1]) & (z[1] != z[2]) & (z[0] != z[2])
        if np.count_nonzero(~has_three_values) < _MANY_LEVELS:  # The first rows rule out most numbers, with no pass.
            return None
        low, high = z.min(0), z.max(0)
        is_high = z == high
        is_binary = (low < high) & (is_high | (z == low)).all(0)
        binary = np.flatnonzero(is_binary)
        if len(binary) < _MANY_LEVELS:
            return None

        is_high &= is_binary
        rows, high_columns = np.divmod(np.flatnonzero(is_high), z.shape[1])
        places = np.searchsorted(binary, high_columns)
        start, stop = _longest_exclusive_run(rows, places, len(binary))
        if stop - start < _MANY_LEVELS:
            return None
        columns = binary[start:stop]
        is_in_run = (start <= places) & (places < stop)
        codes = np.full(len(z), len(columns))
        codes[rows[is_in_run]] = places[is_in_run] - start
        others = np.setdiff1d(np.flatnonzero(low < high), columns)
        return cls(columns, others, (high - low)[columns].astype(float), codes)

    def sizes(self, weights: Vector | None) -> np.ndarray:
        """Return the total weight of each level."""
        return np.bincount(self.codes, weights, len(self.columns) + 1)

    def means(self, x: np.ndarray, weights: Vector | None) -> np.ndarray:
        """Return the means of x as levels × columns. A level with no weight gets 0."""
        size = len(self.codes)
        entries = np.ones(size) if weights is None else weights
        members = sparse.csr_array((entries, self.codes, np.arange(size + 1)), (size, len(self.columns) + 1))
        return members.T @ x / nonzero(self.sizes(weights))[:, None]

    def within(self, x: np.ndarray, weights: Vector | None) -> np.ndarray:
        """Return what the levels' means leave of x. Of a column that they determine, that is exactly 0."""
        if not x.size:
            return x
        centred = x - np.average(x, 0, weights)
        rest = centred - self.means(centred, weights)[self.codes]
        is_determined = np.average(abs(rest), 0, weights) <= NULL**0.5 * np.average(abs(centred), 0, weights)
        rest[:, is_determined] = 0
        return rest

    def regression(self, target: np.ndarray, z: np.ndarray, weights: Vector | None) -> Affine:
        """Return the least-squares map from all of Z to the target."""
        z_mean = column_means(z, weights)
        target_mean = column_means(target, weights)
        # The slopes on the other columns are those within the levels.
        slopes = np.zeros((z.shape[1], target.shape[1]))
        others = z[:, self.others]
        if others.size:
            within = regression(self.within(target, weights), self.within(others, weights), weights)
            slopes[self.others] = within.weights
        # Each level's effect is its mean of what those leave, measured from the rows that have no level.
        effects = self.means(target - target_mean - (others - z_mean[self.others]) @ slopes[self.others], weights)
        has_rows = self.sizes(weights)[:-1, None] > 0
        slopes[self.columns] = np.where(has_rows, (effects[:-1] - effects[-1]) / self.steps[:, None], 0)
        return Affine(z_mean, slopes, target_mean)


def _longest_exclusive_run(rows: np.ndarray, columns: np.ndarray, width: int) -> tuple[int, int]:
    """Return the start and stop of the longest run of columns in which no row has two marks.

    The marks are at `rows` and `columns`, in order of row and then of column.
    """
    # A run that ends at some column must start after the last earlier one that shares a row with any of the run.
    shares_row = rows[1:] == rows[:-1]
    starts = np.zeros(width, int)
    np.maximum.at(starts, columns[1:][shares_row], columns[:-1][shares_row] + 1)
    starts = np.maximum.accumulate(starts)
    last = int((np.arange(width) - starts).argmax())
    return int(starts[last]), last + 1
