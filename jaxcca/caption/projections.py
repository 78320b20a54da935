"""The default projections of inputs and phrases: CCA that whitens the inputs alone, with a ridge."""

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import sparse_product
from jaxcca._core.types import Matrix
from jaxcca.linalg import Affine
from jaxcca.linear._lanczos import SparseWhitener, lanczos_pays
from jaxcca.linear._wide import Problem, converged_components
from jaxcca.stats.covariances import column_means, nonzero
from jaxcca.stats.krylov import truncated_svd
from jaxcca.stats.whitening import orthonormalizer

Factors = tuple[np.ndarray, np.ndarray, np.ndarray]


def ridge_cca(x: Matrix, y: Matrix, count: int, ridge: float) -> tuple[Affine, np.ndarray, np.ndarray]:
    """Return the map u of the inputs, the singular values, and the weights v of the sparse view y.

    u(x) is the ridge regression of v(y) on x, so weak components count for little in the cosine.
    """
    solve = _by_passes
    if lanczos_pays(count, [x.shape[1]]):
        solve = _by_lanczos if sparse.issparse(x) else _by_moments
    weights, strengths, v = solve(x, y, count, ridge)
    return Affine(column_means(x), weights * strengths), strengths, v


def _by_passes(x: Matrix, y: Matrix, count: int, ridge: float) -> Factors:
    """Find the factors with the iterative solver, which whitens x and leaves y as it is."""
    ridges = [ridge, np.inf]
    problem = Problem.of(Batch((x, y)), ridges)
    found = converged_components(problem, count, ridges)
    u, v = to_host(problem.on_columns(found.weights))
    return u[:, :count], np.asarray(found.values[:count]), v[:, :count]


def _by_moments(x: np.ndarray, y: Matrix, count: int, ridge: float) -> Factors:
    """Whiten dense inputs, and take the SVD of their products with y from its small side."""
    to_white = orthonormalizer(x, None, ridge)[0]
    cross = sparse_product(sparse.csr_array(y.T), to_white(x, np.float32)) / len(x) ** 0.5
    squares, u = np.linalg.eigh((cross.T @ cross).astype(float))
    strengths, u = np.sqrt(squares[::-1][:count].clip(0)), u[:, ::-1][:, :count]
    return to_white.weights @ u / len(x) ** 0.5, strengths, cross @ (u / nonzero(strengths)).astype(np.float32)


def _by_lanczos(x: Matrix, y: Matrix, count: int, ridge: float) -> Factors:
    """Take the SVD of YᵀX R⁻¹, for centred views and RᵀR = XᵀX + ridge."""
    constant = np.full((x.shape[0], 1), x.shape[0] ** -0.5)
    wx, wy = SparseWhitener(x, constant, ridge), SparseWhitener(y, constant, np.inf)
    v, strengths, u = truncated_svd(
        lambda u: wy.transposed_times(wx.times(u)), lambda v: wx.transposed_times(wy.times(v)), x.shape[1], count
    )
    return wx.weights(u), strengths, v
