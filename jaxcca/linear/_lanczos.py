"""Hundreds of components of two sparse views on a CPU, as for text: each covariance is factorised, then block Lanczos.

The iterative solver keeps three vectors for each component in each view, and there takes up to six times as long.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy.linalg
from scipy import sparse

from jaxcca._core import platforms
from jaxcca._core.batch import MAX_COLUMNS, Rows
from jaxcca._core.blocks import in_threads
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Matrix
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import Solution
from jaxcca.linear._by_passes import require_shared
from jaxcca.linear._iterative import FEW_COMPONENTS, SMALL_RIDGE, with_defaults
from jaxcca.stats.affine import Affine, sparse_product
from jaxcca.stats.krylov import truncated_svd
from jaxcca.stats.sums import column_means, total
from jaxcca.stats.whitening import orthonormalizer

_CHECKED = 8  # components


def lanczos_pays(count: int, factored_widths: Sequence[int] = ()) -> bool:
    is_many = count > FEW_COMPONENTS and not platforms.current().is_accelerator
    return is_many and max(factored_widths, default=0) <= MAX_COLUMNS


def suits(rows: Rows, count: int, ridges: Sequence[float | None]) -> bool:
    """Say whether this way serves these views. It works in float32, which is too coarse without a ridge."""
    has_ridges = all(ridge is None or ridge >= SMALL_RIDGE for ridge in ridges)
    widths = [x.shape[1] for x, ridge in zip(rows.views, ridges, strict=True) if ridge != np.inf]
    return len(ridges) == 2 and all(map(sparse.issparse, rows.views)) and has_ridges and lanczos_pays(count, widths)


def solve(rows: Rows, n_components: int, ridges: Any = (None, None), spare: int = 0) -> tuple[Solution, float]:
    """Return the solution, and the relative residual of its last components, which are the least accurate.

    Up to `spare` more components come back, as far as the views have them.
    """
    views, given, weights = rows.views, rows.given, rows.weights
    size, white = total(views[0], weights), np.zeros((rows.size, 0))
    if given is not None:
        to_white, rank = orthonormalizer(given, weights)
        white = to_white(given)[:, :rank]
    # The intercept and Z, as orthonormal columns: centring and conditioning are one projection.
    basis = np.hstack([np.full((rows.size, 1), size**-0.5), white / np.sqrt(size - 1)])
    x, y = views
    if weights is not None:  # scaled so, the rows have the weighted sums of products
        x, y, basis = (sparse.diags_array(np.sqrt(weights)) @ part for part in (x, y, basis))
    count = max(1, min(n_components + spare, x.shape[1], y.shape[1], rows.size - basis.shape[1]))

    ridges = with_defaults(ridges, [x.shape[1], y.shape[1]], size)
    covariances = 7 * sum(view.shape[1] ** 2 for view, ridge in zip(views, ridges, strict=True) if ridge < np.inf)
    vectors = 36 * count * (rows.size + y.shape[1] + 6 * count)
    require_memory(
        covariances + vectors, f"{count:,} components of these views", "ask for fewer, or keep fewer columns"
    )
    wx, wy = map(SparseWhitener, (x, y), (basis, basis), ridges)
    u, strengths, v = truncated_svd(
        lambda v: wx.transposed_times(wy.times(v)), lambda u: wy.transposed_times(wx.times(u)), y.shape[1], count
    )
    keep = strengths > 1e-3 * strengths[0]
    require_shared(n_components, int(keep.sum()))
    last = np.flatnonzero(keep)[-_CHECKED:]
    residuals = wy.transposed_times(wx.times(u[:, last])) / strengths[last] - v[:, last]
    a, b = wx.weights(u[:, keep]), wy.weights(v[:, keep])
    f, g = wx.scores(a), wy.scores(b)
    f_length, g_length = (np.sqrt(np.einsum("ij,ij->j", scores, scores, dtype=np.float64)) for scores in (f, g))
    rho = np.minimum(np.einsum("ij,ij->j", f, g, dtype=np.float64) / f_length / g_length, 1)
    scaled = [a * (np.sqrt(size - 1) / f_length), b * (np.sqrt(size - 1) / g_length)]
    (a, b), rho = canonical.arrange(scaled, rho, a, ridges)
    each = zip(views, (a, b), strict=True)
    projections = tuple(Affine(column_means(view, weights), w.astype(np.float32, order="C")) for view, w in each)
    return Solution(projections, rho), float(np.linalg.norm(residuals, axis=0).max())


class SparseWhitener:
    """Products with X L⁻ᵀ, where X is a sparse matrix less its part in `basis`, and LLᵀ = XᵀX + ridge."""

    def __init__(self, x: Matrix, basis: np.ndarray, ridge: float) -> None:
        self.x, self.basis, self.factor = x.astype(np.float32), basis.astype(np.float32), None
        if ridge == np.inf:
            return
        require_memory(7 * x.shape[1] ** 2, "the covariance of a sparse view", "keep fewer columns or components")
        scatter = _scatter(x, x.T @ basis)
        variances = scatter.diagonal().copy()
        self.live = (variances > 0)[:, None]
        # The floor lets repeated columns through in float32; a constant column gets any positive value.
        scatter[np.diag_indices_from(scatter)] += ridge * variances.mean() + np.where(
            variances > 0, 1e-5 * variances, 1
        )
        try:
            self.factor = scipy.linalg.cholesky(scatter.T, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            raise InputError(f"a sparse view is too close to singular for ridge={ridge}; use a larger ridge") from None

    def weights(self, v: np.ndarray) -> np.ndarray:
        return self._solve(v, "N")

    def scores(self, weights: np.ndarray) -> np.ndarray:
        scores = sparse_product(self.x, weights)
        scores -= np.dot(self.basis, self.basis.T @ scores)
        return scores

    def times(self, v: np.ndarray) -> np.ndarray:
        return self.scores(self.weights(v))

    def transposed_times(self, scores: np.ndarray) -> np.ndarray:
        """For `scores` that have no part in the basis."""
        return self._solve(sparse_product(self.x.T, scores), "T")

    def _solve(self, right: np.ndarray, trans: str) -> np.ndarray:
        if self.factor is None:
            return right
        return self.live * scipy.linalg.solve_triangular(self.factor, self.live * right, trans, check_finite=False)


def _scatter(x: Matrix, explained: np.ndarray) -> np.ndarray:
    """The lower triangle of XᵀX, less the part that is `explained`: in float64, then stored in float32."""
    out = np.zeros((x.shape[1],) * 2, np.float32)
    columns, rows = sparse.csr_array(x.T, dtype=np.float64), x.astype(np.float64)

    def fill(start: int) -> None:
        block, stop = slice(start, start + 512), start + 512
        products = (columns[block] @ rows[:, :stop]).toarray()
        raw = products.diagonal(start).copy()
        products -= np.dot(explained[block], explained[:stop].T)
        products[products.diagonal(start) < 1e-12 * raw] = 0  # what is left of a constant column is rounding error
        out[block, :stop] = products

    in_threads(fill, range(0, len(out), 512))
    return out
