"""Nonparametric CCA."""

import math

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Matrix, Rows
from jaxcca._core.errors import InputError, require_count, require_range
from jaxcca._core.model import register, static
from jaxcca._formulas.krylov import truncated_svd
from jaxcca._inputs.kernel import Expansion, nearest, neighbour_weights
from jaxcca._inputs.preprocessing import Preprocessor
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._variates import saturated_variates
from jaxcca.linear.canonical import CCA


@register("ncca", "Nonparametric CCA from nearest neighbours; no training")
class NCCA(LinearModel):
    """The SVD of Wx Wyᵀ, less its constant component (Michaeli, Wang and Livescu 2016).

    Each row of W holds Gaussian weights, which sum to 1, on a row's nearest neighbours. The product estimates
    p(x, y) / p(x)p(y). A new row's score is the mean of its neighbours' (the Nyström method).

    Args:
        n_components: Fewer than the rows.
        bandwidth: Of the Gaussian, relative to each row's distance to its neighbours.
        neighbours: By default √rows, from 10 to 100.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.NCCA(n_components=2), (left, right)).transform(left[:5]).shape
    (5, 2)
    """

    bandwidth: float = 1.0
    neighbours: int | None = static(default=None)

    def validate(self) -> None:
        super().validate()
        require_range("bandwidth", self.bandwidth, 1e-6)
        if self.neighbours is not None:
            require_count("neighbours", self.neighbours, 2)

    def preprocessors(self, rows: Rows) -> tuple[Preprocessor | None, ...]:
        if rows.weights is not None:
            raise InputError("NCCA counts neighbours, and cannot weigh them; leave out sample_weight, or use KCCA")
        maps = saturated_variates(self, rows)
        views = [np.asarray(own(x, np.float32)) for own, x in zip(maps, rows.views, strict=True)]
        count = min(len(views[0]), self.neighbours or min(max(10, math.isqrt(len(views[0]))), 100))
        gamma = float(self.bandwidth) ** -2
        wx, wy = (_kernel(x, count, gamma) for x in views)
        u, _, v = truncated_svd(
            lambda v: _centred(wx @ (wy.T @ _centred(v))),
            lambda u: _centred(wy @ (wx.T @ _centred(u))),
            wx.shape[0],
            self.n_components,
        )
        values = wy.T @ v, wx.T @ u  # f = Wx Wyᵀ g / σ, and the linear stage restores the scale
        return tuple(
            first._replace(expansion=Expansion(x, own.astype(np.float32), gamma, count))
            for first, x, own in zip(maps, views, values, strict=True)
        )

    def solve(self, rows: Rows) -> Solution:
        return CCA(self.n_components).solve(rows)


def _kernel(x: np.ndarray, count: int, gamma: float) -> Matrix:
    distances, indices = nearest(x, count)
    weights, ends = np.asarray(neighbour_weights(distances, gamma)), np.arange(0, indices.size + 1, count)
    return sparse.csr_array((weights.ravel(), indices.ravel(), ends), (len(x), len(x)))


def _centred(x: np.ndarray) -> np.ndarray:
    return x - x.mean(0)
