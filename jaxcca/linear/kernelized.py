"""Kernel CCA."""

import numpy as np
from scipy.spatial.distance import cdist

from jaxcca.affine import whitener
from jaxcca.errors import InputError, require_count, require_range
from jaxcca.front import Front
from jaxcca.kernel import Expansion
from jaxcca.linear.canonical import CCA
from jaxcca.linear.variates import SATURATION_GAIN, dense_fronts
from jaxcca.protocol import Batch, LinearModel, Solution, register, static

_MOST_LANDMARKS = 10_000


@register("kcca", "Kernel CCA with a Gaussian kernel, exact or by Nyström landmarks")
class KCCA(LinearModel):
    """Maximise corr(f(X), g(Y)) over smooth functions: ridge CCA in a Gaussian kernel's feature space.

    The kernel is exp(-|x - x'|² / (bandwidth² × the median of that)), on standardised columns. Functions are
    sums over `landmarks` random rows (the Nyström method), or over all rows if that is None or there are fewer.
    `ridge` penalises their norm, and is relative to a kernel of height 1.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.KCCA(n_components=2, landmarks=200), (left, right)).transform(left).shape
    (1797, 2)
    """

    ridge: float = 1e-3
    bandwidth: float = 1.0
    landmarks: int | None = static(default=1000)

    def validate(self) -> None:
        super().validate()
        require_range("ridge", self.ridge, 1e-8)
        require_range("bandwidth", self.bandwidth, 1e-6)
        if self.landmarks is not None:
            require_count("landmarks", self.landmarks, self.n_components + 1)

    def fronts(self, data: Batch) -> tuple[Front | None, ...]:
        rows = data.views[0].shape[0]
        if (count := min(rows, self.landmarks or rows)) > _MOST_LANDMARKS:
            raise InputError(
                f"a kernel on {count:,} rows would take {64 * count**2 / 1e9:.0f} GB; "
                f"use landmarks <= {_MOST_LANDMARKS:,}"
            )
        fronts = dense_fronts(self, data, SATURATION_GAIN)
        views = data.through(fronts).views
        points = [x[_landmarks(views[0], count)] for x in views]
        gammas = [1 / (self.bandwidth**2 * _typical(cdist(p[:1000], p[:1000], "sqeuclidean"))) for p in points]

        sums, products = np.zeros(2 * count), np.zeros((2 * count, 2 * count))
        for start in range(0, rows, 4096):
            chunk = np.hstack(list(map(_gaussian, (x[start : start + 4096] for x in views), points, gammas)))
            sums, products = sums + chunk.sum(0), products + chunk.T @ chunk
        covariance = (products - np.outer(sums, sums) / rows) / (rows - 1)

        maps = []
        for own, p, gamma in zip((slice(count), slice(count, None)), points, gammas, strict=True):
            features = whitener(_gaussian(p, p, gamma) / 1e4) / 1e2  # drops what float32 could not evaluate
            maps.append(features @ whitener(features.T @ covariance[own, own] @ features, self.ridge))
        u, _, vt = np.linalg.svd(maps[0].T @ covariance[:count, count:] @ maps[1], full_matrices=False)
        values = ((m @ w[:, : self.n_components]).astype(np.float32) for m, w in zip(maps, (u, vt.T), strict=True))
        return tuple(
            f._replace(expansion=e) for f, e in zip(fronts, map(Expansion, points, values, gammas), strict=True)
        )

    def solve(self, data: Batch) -> Solution:
        return CCA(self.n_components).solve(data)


def _landmarks(x: np.ndarray, count: int) -> np.ndarray:
    """Random rows, and the same ones in whatever order the rows come."""
    rng = np.random.default_rng(0)
    return rng.permutation(np.argsort(x @ rng.normal(size=x.shape[1]), kind="stable"))[:count]


def _typical(distances: np.ndarray) -> float:
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0


def _gaussian(x: np.ndarray, points: np.ndarray, gamma: float) -> np.ndarray:
    from sklearn.metrics.pairwise import rbf_kernel  # slow to import

    return rbf_kernel(x.astype(np.float64), points.astype(np.float64), gamma)
