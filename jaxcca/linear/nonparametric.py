"""Nonparametric CCA."""

import math
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, Positive, Within
from jaxcca._core.memory import require_memory
from jaxcca._core.model import register, static
from jaxcca._core.types import Matrix
from jaxcca.linalg import Affine
from jaxcca.linear._base import LinearModel
from jaxcca.linear._solution import Solution
from jaxcca.linear._variates import saturated_variates
from jaxcca.linear.canonical import CCA
from jaxcca.stats.covariances import nonzero
from jaxcca.stats.krylov import truncated_svd
from jaxcca.transforms.kernel import Expansion, nearest, neighbour_weights
from jaxcca.transforms.transform import Transform

_AUTHORS_NEIGHBOURS = 20
_LEAST_NEIGHBOURS = 10  # these two bound the other default, √rows
_MOST_NEIGHBOURS = 100
_BYTES = 60  # for each neighbour of each row, in both views
_BALANCING_STEPS = 15  # as in the authors' program
_LEAST_SUM = 1e-6  # keeps the factor finite for a row that shares no neighbour with any other


@register("ncca", "Nonparametric CCA from nearest neighbours; no training")
class NCCA(LinearModel):
    """Take the SVD of Wx Wyᵀ, less its constant component (Michaeli, Wang and Livescu 2016).

    Each row of W holds Gaussian weights, which sum to 1, on a row's nearest neighbours. The product estimates
    p(x, y) / p(x)p(y). A new row's score is the mean of its neighbours' (the Nyström method).

    Args:
        n_components: Fewer than the rows.
        bandwidth: A factor on the Gaussian's standard deviation.
        neighbours: By default 20, as the authors have; but √rows, from 10 to 100, for sparse views or "local".
        kernel: "global" is the authors': one Gaussian, of half the rows' root mean square distance from their mean.
            "local" scales each row's to its own neighbours, which suits uneven density and outliers.
        like_authors: As in their program, dense columns keep their scale, and the product is made doubly stochastic.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.NCCA(n_components=2), (left, right)).transform(left[:5]).shape
    (5, 2)
    """

    bandwidth: Positive = 1.0
    neighbours: Annotated[int, Within(2)] | None = static(default=None)
    kernel: Literal["global", "local"] = static(default="global", kw_only=True)
    like_authors: bool = static(default=False, kw_only=True)

    paper: ClassVar[dict[str, Any]] = {"like_authors": True}

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        """Return the maps to the singular vectors. `solve` then only scales and sorts those."""
        if rows.weights is not None:
            raise InputError("NCCA counts neighbours, and cannot weigh them; leave out sample_weight, or use KCCA")
        scalings = list(map(self._scaling, saturated_variates(self, rows), rows.views))
        views = [np.asarray(scaling(x, np.float32)) for scaling, x in zip(scalings, rows.views, strict=True)]
        count = min(rows.size, self._count_neighbours(rows))
        require_memory(_BYTES * rows.size * count, f"{count:,} neighbours of each row", "use fewer neighbours")
        is_local = self.kernel == "local"
        gammas = list(map(self._gamma, views))
        wx, wy = (_kernel(x, count, gamma, is_local) for x, gamma in zip(views, gammas, strict=True))

        row_scale = column_scale = np.ones((rows.size, 1), np.float32)
        if self.like_authors:  # Sinkhorn's iteration makes the product doubly stochastic
            for _ in range(_BALANCING_STEPS):
                column_scale = 1 / np.maximum(wy @ (wx.T @ row_scale), _LEAST_SUM)
                row_scale = 1 / np.maximum(wx @ (wy.T @ column_scale), _LEAST_SUM)
        u, _, v = truncated_svd(
            lambda v: _centred(row_scale * (wx @ (wy.T @ (column_scale * _centred(v))))),
            lambda u: _centred(column_scale * (wy @ (wx.T @ (row_scale * _centred(u))))),
            rows.size,
            self.n_components,
        )
        # The scores are f = Wx Wyᵀ g / σ, so a row's is the mean of these values over its neighbours.
        values = wy.T @ (column_scale * v), wx.T @ (row_scale * u)
        return tuple(
            scalings[i].then(Expansion(views[i], values[i].astype(np.float32), gammas[i], count, is_local))
            for i in (0, 1)
        )

    def solve(self, rows: Batch) -> Solution:
        return CCA(self.n_components).solve(rows)

    def _scaling(self, standardizing: Transform, x: Matrix) -> Transform:
        """Return the map in which distances are measured. The authors give all the dense columns one scale."""
        mean, weights, _ = standardizing.steps[0]
        if not self.like_authors or sparse.issparse(x) or not weights.any():
            return standardizing
        varies = weights > 0
        return Transform((Affine(mean, np.where(varies, weights[varies].min(), 0)),))

    def _count_neighbours(self, rows: Batch) -> int:
        """Return the user's number of neighbours, or else the default for this kernel and these rows."""
        if self.neighbours:
            return self.neighbours
        has_sparse = any(map(sparse.issparse, rows.views))
        if self.kernel == "local" or (has_sparse and not self.like_authors):
            return min(max(_LEAST_NEIGHBOURS, math.isqrt(rows.size)), _MOST_NEIGHBOURS)
        return _AUTHORS_NEIGHBOURS

    def _gamma(self, x: np.ndarray) -> float:
        """Return the factor on a square distance in the Gaussian. A local kernel also has a scale for each row."""
        if self.kernel == "local":
            return float(self.bandwidth**-2)
        return float(self.bandwidth**-2 * (2 / nonzero(x.var(0).sum())))


def _kernel(x: np.ndarray, count: int, gamma: float, is_local: bool) -> Matrix:
    """Return W, a sparse rows × rows matrix with each row's weights on its `count` nearest neighbours."""
    distances, indices = nearest(x, count)
    weights = np.asarray(neighbour_weights(distances, gamma, is_local))
    row_starts = np.arange(0, indices.size + 1, count)
    return sparse.csr_array((weights.ravel(), indices.ravel(), row_starts), (len(x), len(x)))


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0)
