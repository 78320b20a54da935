"""Nonparametric CCA."""

import math
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, Positive, Within
from jaxcca._core.memory import require_memory
from jaxcca._core.model import register, static
from jaxcca._core.types import Matrix
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._variates import saturated_variates
from jaxcca.linear.canonical import CCA
from jaxcca.stats.affine import Affine
from jaxcca.stats.krylov import truncated_svd
from jaxcca.transforms.kernel import Expansion, nearest, neighbour_weights
from jaxcca.transforms.transform import Transform


@register("ncca", "Nonparametric CCA from nearest neighbours; no training")
class NCCA(LinearModel):
    """The SVD of Wx Wyᵀ, less its constant component (Michaeli, Wang and Livescu 2016).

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

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        if rows.weights is not None:
            raise InputError("NCCA counts neighbours, and cannot weigh them; leave out sample_weight, or use KCCA")
        maps = [self._scaling(*own) for own in zip(saturated_variates(self, rows), rows.views, strict=True)]
        views = [np.asarray(own(x, np.float32)) for own, x in zip(maps, rows.views, strict=True)]
        local = self.kernel == "local"
        many = local or (any(map(sparse.issparse, rows.views)) and not self.like_authors)
        count = min(rows.size, self.neighbours or (min(max(10, math.isqrt(rows.size)), 100) if many else 20))
        require_memory(60 * rows.size * count, f"{count:,} neighbours of each row", "use fewer neighbours")
        gammas = [float(self.bandwidth**-2 * (1 if local else 2 / (x.var(0).sum() or 1))) for x in views]
        wx, wy = (_kernel(x, count, gamma, local) for x, gamma in zip(views, gammas, strict=True))
        a = b = np.ones((rows.size, 1), np.float32)  # factors on the product's rows and columns
        for _ in range(15 * self.like_authors):
            b = 1 / np.maximum(wy @ (wx.T @ a), 1e-6)
            a = 1 / np.maximum(wx @ (wy.T @ b), 1e-6)
        u, _, v = truncated_svd(
            lambda v: _centred(a * (wx @ (wy.T @ (b * _centred(v))))),
            lambda u: _centred(b * (wy @ (wx.T @ (a * _centred(u))))),
            rows.size,
            self.n_components,
        )
        values = wy.T @ (b * v), wx.T @ (a * u)  # f = Wx Wyᵀ g / σ, and the linear stage restores the scale
        return tuple(
            first.then(Expansion(x, own.astype(np.float32), gamma, count, local))
            for first, x, own, gamma in zip(maps, views, values, gammas, strict=True)
        )

    def _scaling(self, standardizing: Transform, x: Matrix) -> Transform:
        mean, weights, _ = standardizing.steps[0]
        if not self.like_authors or sparse.issparse(x) or not weights.any():
            return standardizing
        return Transform((Affine(mean, (weights > 0) * weights[weights > 0].min()),))

    def solve(self, rows: Rows) -> Solution:
        return CCA(self.n_components).solve(rows)


def _kernel(x: np.ndarray, count: int, gamma: float, local: bool) -> Matrix:
    distances, indices = nearest(x, count)
    weights, ends = np.asarray(neighbour_weights(distances, gamma, local)), np.arange(0, indices.size + 1, count)
    return sparse.csr_array((weights.ravel(), indices.ravel(), ends), (len(x), len(x)))


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0)
