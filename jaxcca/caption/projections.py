"""The default projections of inputs and phrases: CCA that whitens the inputs alone, with a ridge."""

import functools

import numpy as np
import scipy.linalg
from scipy import sparse

from jaxcca._core.batch import MAX_COLUMNS, Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca._formulas.affine import Affine, sparse_product
from jaxcca._formulas.krylov import truncated_svd
from jaxcca._formulas.moments import column_means, standardizer
from jaxcca._runtime.arrays import to_host
from jaxcca._runtime.blocks import in_threads
from jaxcca._runtime.memory import require_memory
from jaxcca.linear._by_passes import converged, lanczos_pays
from jaxcca.linear._iterative import Problem

Factors = tuple[np.ndarray, np.ndarray, np.ndarray]

_BLOCK = 512  # columns of a covariance that are formed at once
_FLOOR = 1e-5  # of a column's variance, which lets repeated columns through a float32 factorisation


def ridge_cca(x: Matrix, y: Matrix, count: int, ridge: float) -> tuple[Affine, np.ndarray, np.ndarray]:
    """Return the map u of the inputs, the singular values, and the weights v of the sparse view y.

    u(x) is the ridge regression of v(y) on x, so weak components count for little in the cosine.
    """
    solve = _by_lanczos if lanczos_pays(count) and x.shape[1] <= MAX_COLUMNS else _by_passes
    weights, strengths, v = solve(x, y, count, ridge)
    return Affine(column_means(x), weights * strengths), strengths, v


def _by_passes(x: Matrix, y: Matrix, count: int, ridge: float) -> Factors:
    ridges = [ridge, np.inf]
    problem = Problem.of(Rows((x, y)), ridges)
    found = converged(problem, count, ridges)
    assert found
    u, v = to_host(problem.on_columns(found.weights))
    return u[:, :count], np.asarray(found.values[:count]), v[:, :count]


def _by_lanczos(x: Matrix, y: Matrix, count: int, ridge: float) -> Factors:
    """Take the SVD of YᵀX R⁻¹, for centred views and RᵀR = XᵀX + ridge."""
    scale = np.ones(x.shape[1], np.float32)
    if not sparse.issparse(x):
        scaler = standardizer(x)
        x, scale = sparse.csr_array(scaler(x, np.float32)), scaler.weights
    factor, is_live = _factor(x, ridge)
    x, y = x.astype(np.float32), y.astype(np.float32)
    divide = functools.partial(scipy.linalg.solve_triangular, factor, check_finite=False)

    def cross(left: Matrix, right: Matrix, weights: np.ndarray) -> np.ndarray:
        scores = sparse_product(right, weights)
        return sparse_product(left.T, scores - scores.mean(0))

    v, strengths, u = truncated_svd(
        lambda u: cross(y, x, is_live * divide(is_live * u)),
        lambda v: is_live * divide(is_live * cross(x, y, v), trans="T"),
        x.shape[1],
        count,
    )
    return scale[:, None] * is_live * divide(is_live * u), strengths, v


def _factor(x: Matrix, ridge: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the Cholesky factor, and a column that marks the features that vary."""
    require_memory(7 * x.shape[1] ** 2, "the covariance of the inputs", "keep fewer columns")
    scatter = _scatter(x)
    variances = scatter.diagonal().copy()
    scatter[np.diag_indices_from(scatter)] += ridge * variances.mean() + np.where(variances > 0, _FLOOR * variances, 1)
    try:
        return scipy.linalg.cholesky(scatter.T, overwrite_a=True, check_finite=False), (variances > 0)[:, None]
    except np.linalg.LinAlgError:
        raise InputError(f"the inputs are too close to singular for ridge={ridge}; use a larger ridge") from None


def _scatter(x: Matrix) -> np.ndarray:
    """Return the lower triangle of XᵀX for centred columns. It is formed in float64, and stored in float32."""
    out = np.zeros((x.shape[1],) * 2, np.float32)
    columns, rows = sparse.csr_array(x.T, dtype=np.float64), x.astype(np.float64)
    sums = rows.sum(0) / np.sqrt(x.shape[0])

    def fill(start: int) -> None:
        stop = start + _BLOCK
        products = (columns[start:stop] @ rows[:, :stop]).toarray()
        raw = products.diagonal(start).copy()
        products -= np.outer(sums[start:stop], sums[:stop])
        products[products.diagonal(start) < 1e-12 * raw] = 0  # what is left of a constant column is rounding error
        out[start:stop, :stop] = products

    in_threads(fill, range(0, len(out), _BLOCK))
    return out
