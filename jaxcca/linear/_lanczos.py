"""Hundreds of components of two sparse views on a CPU, as for text: each covariance is factorised, then block Lanczos.

`_wide.py` solves the same problem, and takes over if this has not converged. But it keeps three vectors for each
component in each view. For 128 components of 12,000 sentences with 4,000 features it takes 1.4 times as long on one
core, and for `diagonal_cca` 2.8 times.
"""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
from scipy import sparse

from jaxcca._core import platforms
from jaxcca._core.batch import MAX_COLUMNS, Batch
from jaxcca._core.blocks import in_threads, sparse_product
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Matrix
from jaxcca.linalg import Affine
from jaxcca.linear._solution import Solution, signs_and_order
from jaxcca.linear._wide import FEW_COMPONENTS, SMALL_RIDGE, require_shared, with_default_ridges
from jaxcca.stats.covariances import column_means, total
from jaxcca.stats.krylov import truncated_svd
from jaxcca.stats.whitening import orthonormalizer

_CHECKED = 8  # the last components, which are the least accurate, have their residuals measured
_NOTHING_SHARED = 1e-3  # of the first singular value. A weaker component is float32's rounding error
_FLOOR = 1e-5  # of a column's variance, added so that repeated columns can be factorised in float32
_CANCELLATION = 1e-12  # the share of its raw square that rounding can leave of a constant column
_BLOCK = 512  # rows of a covariance that a thread forms at once, in float64
_COVARIANCE_BYTES = 7  # for each entry: 4 in float32, and the rest while it is formed
_VECTOR_BYTES = 36  # for each entry of the singular vectors, with the Krylov space behind them


def lanczos_pays(count: int, factored_widths: Sequence[int] = ()) -> bool:
    """Say whether block Lanczos beats the passes, if views of these widths must be factorised for it."""
    is_many = count > FEW_COMPONENTS and not platforms.current().is_accelerator
    return is_many and max(factored_widths, default=0) <= MAX_COLUMNS


def suits(rows: Batch, count: int, ridges: Sequence[float | None]) -> bool:
    """Say whether `solve` serves these views. It works in float32, which is too coarse without a ridge."""
    is_sparse_pair = len(rows.views) == 2 and all(map(sparse.issparse, rows.views))
    has_ridges = all(ridge is None or ridge >= SMALL_RIDGE for ridge in ridges)
    widths = [x.shape[1] for x, ridge in zip(rows.views, ridges, strict=True) if ridge != np.inf]
    return is_sparse_pair and has_ridges and lanczos_pays(count, widths)


def solve(
    rows: Batch, n_components: int, ridges: Sequence[float | None] = (None, None), spare: int = 0
) -> tuple[Solution, float]:
    """Return the solution, and the largest relative residual of its last components.

    A ridge of None gets the default. Up to `spare` more components come back, as far as the views have them.
    """
    x, y = rows.views
    size = total(x, rows.weights)
    basis = _intercept_and_z(rows)
    if rows.weights is not None:  # scaled so, the rows have the weighted sums of products
        x, y, basis = (sparse.diags_array(np.sqrt(rows.weights)) @ part for part in (x, y, basis))
    widths = [x.shape[1], y.shape[1]]
    count = max(1, min(n_components + spare, *widths, rows.size - basis.shape[1]))
    chosen_ridges = with_default_ridges(ridges, widths, size)
    n_bytes = _COVARIANCE_BYTES * np.square(widths)[np.isfinite(chosen_ridges)].sum()
    n_bytes += _VECTOR_BYTES * count * (rows.size + widths[1] + 6 * count)
    require_memory(n_bytes, f"{count:,} components of these views", "ask for fewer, or keep fewer columns")

    white_x = SparseWhitener(x, basis, chosen_ridges[0])
    white_y = SparseWhitener(y, basis, chosen_ridges[1])

    def cross_times(v: np.ndarray) -> np.ndarray:
        return white_x.transposed_times(white_y.times(v))

    def cross_transposed_times(u: np.ndarray) -> np.ndarray:
        return white_y.transposed_times(white_x.times(u))

    u, strengths, v = truncated_svd(cross_times, cross_transposed_times, widths[1], count)
    shared = int((strengths > _NOTHING_SHARED * strengths[0]).sum())
    require_shared(n_components, shared)
    last = np.arange(shared)[-_CHECKED:]
    residuals = cross_transposed_times(u[:, last]) / strengths[last] - v[:, last]

    weights = [white_x.weights(u[:, :shared]), white_y.weights(v[:, :shared])]
    f = white_x.scores(weights[0])
    g = white_y.scores(weights[1])
    lengths = np.sqrt([_column_products(f, f), _column_products(g, g)])
    correlations = np.minimum(_column_products(f, g) / lengths.prod(0), 1)
    signs, order = signs_and_order(weights[0], correlations, np.array(chosen_ridges))
    projections = []
    for view, w, length in zip(rows.views, weights, lengths, strict=True):
        w = (w * (signs * np.sqrt(size - 1) / length))[:, order]
        projections.append(Affine(column_means(view, rows.weights), w.astype(np.float32, order="C")))
    return Solution(tuple(projections), correlations[order]), float(np.linalg.norm(residuals, axis=0).max())


def _intercept_and_z(rows: Batch) -> np.ndarray:
    """Return columns that span a constant and Z, orthonormal under the rows' weights. One projection removes both."""
    size = total(rows.views[0], rows.weights)
    intercept = np.full((rows.size, 1), size**-0.5)
    if rows.given is None:
        return intercept
    to_white, rank = orthonormalizer(rows.given, rows.weights)
    return np.hstack([intercept, to_white(rows.given)[:, :rank] / np.sqrt(size - 1)])


def _column_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b, dtype=np.float64)


class SparseWhitener:
    """Products with X L⁻ᵀ, where X is a sparse matrix less its part in `basis`, and LLᵀ = XᵀX + ridge.

    With an infinite ridge, L is the identity. Unlike `stats.whitening.whitener`, this factorises in place in float32
    and never inverts the factor, so that it needs the memory of one covariance.
    """

    def __init__(self, x: Matrix, basis: np.ndarray, ridge: float) -> None:
        self.x = x.astype(np.float32)
        self.basis = basis.astype(np.float32)
        self.factor = None
        if ridge == np.inf:
            return
        n_bytes = _COVARIANCE_BYTES * x.shape[1] ** 2
        require_memory(n_bytes, "the covariance of a sparse view", "keep fewer columns or components")
        scatter = _lower_scatter(x, x.T @ basis)
        variances = scatter.diagonal().copy()
        self.varies = (variances > 0)[:, None]
        floor = np.where(variances > 0, _FLOOR * variances, 1)  # any positive value serves for a constant column
        scatter[np.diag_indices_from(scatter)] += ridge * variances.mean() + floor
        try:
            self.factor = scipy.linalg.cholesky(scatter.T, overwrite_a=True, check_finite=False)
        except np.linalg.LinAlgError:
            raise InputError(f"a sparse view is too close to singular for ridge={ridge}; use a larger ridge") from None

    def weights(self, v: np.ndarray) -> np.ndarray:
        """Return L⁻ᵀ v: the weights on the columns, for these on the white coordinates."""
        return self._solve(v, "N")

    def scores(self, weights: np.ndarray) -> np.ndarray:
        """Return X times these weights on its columns."""
        scores = sparse_product(self.x, weights)
        scores -= np.dot(self.basis, self.basis.T @ scores)
        return scores

    def times(self, v: np.ndarray) -> np.ndarray:
        """Return X L⁻ᵀ v."""
        return self.scores(self.weights(v))

    def transposed_times(self, scores: np.ndarray) -> np.ndarray:
        """Return L⁻¹ Xᵀ times scores that have no part in the basis."""
        return self._solve(sparse_product(self.x.T, scores), "T")

    def _solve(self, right: np.ndarray, trans: str) -> np.ndarray:
        """Solve with the factor, or its transpose, leaving constant columns at 0."""
        if self.factor is None:
            return right
        solved = scipy.linalg.solve_triangular(self.factor, np.where(self.varies, right, 0), trans, check_finite=False)
        return np.where(self.varies, solved, 0)


def _lower_scatter(x: Matrix, explained: np.ndarray) -> np.ndarray:
    """Return the lower triangle of XᵀX - explained explainedᵀ, computed in float64 and stored in float32."""
    width = x.shape[1]
    scatter = np.zeros((width, width), np.float32)
    columns = sparse.csr_array(x.T, dtype=np.float64)
    rows = x.astype(np.float64)

    def fill(start: int) -> None:
        stop = start + _BLOCK
        products = (columns[start:stop] @ rows[:, :stop]).toarray()
        raw_squares = products.diagonal(start).copy()
        products -= np.dot(explained[start:stop], explained[:stop].T)
        products[products.diagonal(start) < _CANCELLATION * raw_squares] = 0
        scatter[start:stop, :stop] = products

    in_threads(fill, range(0, width, _BLOCK))
    return scatter
