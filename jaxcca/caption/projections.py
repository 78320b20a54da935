"""The default projections of inputs and phrases: CCA that whitens the inputs alone, with a ridge."""

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.types import Matrix
from jaxcca._formulas.affine import Affine
from jaxcca._formulas.krylov import truncated_svd
from jaxcca._formulas.moments import column_means, standardizer
from jaxcca._runtime.arrays import to_host
from jaxcca.linear._by_passes import converged
from jaxcca.linear._iterative import Problem
from jaxcca.linear._lanczos import SparseWhitener, lanczos_pays

Factors = tuple[np.ndarray, np.ndarray, np.ndarray]


def ridge_cca(x: Matrix, y: Matrix, count: int, ridge: float) -> tuple[Affine, np.ndarray, np.ndarray]:
    """Return the map u of the inputs, the singular values, and the weights v of the sparse view y.

    u(x) is the ridge regression of v(y) on x, so weak components count for little in the cosine.
    """
    solve = _by_lanczos if lanczos_pays(count, [x.shape[1]]) else _by_passes
    weights, strengths, v = solve(x, y, count, ridge)
    return Affine(column_means(x), weights * strengths), strengths, v


def _by_passes(x: Matrix, y: Matrix, count: int, ridge: float) -> Factors:
    ridges = [ridge, np.inf]
    problem = Problem.of(Rows((x, y)), ridges)
    found = converged(problem, count, ridges)
    u, v = to_host(problem.on_columns(found.weights))
    return u[:, :count], np.asarray(found.values[:count]), v[:, :count]


def _by_lanczos(x: Matrix, y: Matrix, count: int, ridge: float) -> Factors:
    """Take the SVD of YᵀX R⁻¹, for centred views and RᵀR = XᵀX + ridge."""
    scale = np.ones(x.shape[1], np.float32)
    if not sparse.issparse(x):
        scaler = standardizer(x)
        x, scale = sparse.csr_array(scaler(x, np.float32)), scaler.weights
    constant = np.full((x.shape[0], 1), x.shape[0] ** -0.5)
    wx, wy = SparseWhitener(x, constant, ridge), SparseWhitener(y, constant, np.inf)
    v, strengths, u = truncated_svd(
        lambda u: wy.transposed_times(wx.times(u)), lambda v: wx.transposed_times(wy.times(v)), x.shape[1], count
    )
    return scale[:, None] * wx.weights(u), strengths, v
