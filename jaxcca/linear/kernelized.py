"""Kernel CCA."""

from typing import Annotated, Any

import jax
import numpy as np
from scipy.spatial.distance import cdist

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, Positive, RankError, Within, require_count
from jaxcca._core.memory import require_memory
from jaxcca._core.model import register, static
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._variates import saturated_variates
from jaxcca.linear.canonical import CCA
from jaxcca.stats.affine import Affine
from jaxcca.stats.sums import Sums
from jaxcca.stats.whitening import whitener
from jaxcca.transforms.kernel import Expansion, gaussian
from jaxcca.transforms.transform import Transform, Transforms, apply

_MOST_LANDMARKS = 10_000


@register("kcca", "Kernel CCA with a Gaussian kernel, exact or by Nyström landmarks")
class KCCA(LinearModel):
    """Maximise corr(f(X), g(Y)) over smooth functions: ridge CCA in a Gaussian kernel's feature space.

    The kernel is exp(-|x - x'|² / (bandwidth² × the median of that)), on standardised columns.

    Args:
        n_components: Fewer than the landmarks.
        ridge: Penalises the functions' norm, relative to a kernel of height 1.
        bandwidth: Of the kernel.
        landmarks: Functions are sums over this many random rows (the Nyström method), or over all if it is None or
            there are fewer.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.KCCA(n_components=2, landmarks=200), (left, right)).transform(left).shape
    (1797, 2)
    """

    ridge: Annotated[float, Within(1e-8)] = 1e-3
    bandwidth: Positive = 1.0
    landmarks: int | None = static(default=1000)

    def validate(self) -> None:
        super().validate()
        if self.landmarks is not None:
            require_count("landmarks", self.landmarks, self.n_components + 1)

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        if (count := min(rows.size, self.landmarks or rows.size)) > _MOST_LANDMARKS:
            raise InputError(
                f"a kernel on {count:,} rows would take {160 * count**2 / 1e9:.0f} GB; "
                f"use landmarks <= {_MOST_LANDMARKS:,}"
            )
        require_memory(160 * count**2, f"a kernel on {count:,} rows", "use fewer landmarks")
        maps = saturated_variates(self, rows)
        rows = apply(Transforms(maps), rows, np.float32)
        if constant := [i for i, scaling in enumerate(maps) if not scaling.steps[0].weights.any()]:
            raise RankError(
                f"view {constant[0]} is constant, and has no variation left to correlate; check its columns"
            )
        points = [np.asarray(x[_landmarks(rows.views[0], count)]) for x in rows.views]
        gammas = [1 / (self.bandwidth**2 * _typical(cdist(p[:1000], p[:1000], "sqeuclidean"))) for p in points]
        sums: Any = None
        for start in range(0, rows.size, 4096):
            sums = _add_kernel_rows(sums, rows.take(slice(start, start + 4096)), points, gammas)
        values = jax.device_get(_landmark_values(sums, points, gammas, self.ridge, self.n_components))
        expansions = map(Expansion, points, (own.astype(np.float32) for own in values), gammas)
        return tuple(map(Transform.then, maps, expansions))

    def solve(self, rows: Rows) -> Solution:
        return CCA(self.n_components).solve(rows)


@formula()
def _add_kernel_rows(sums: Sums | None, rows: Rows, points: list[Any], gammas: list[float]) -> Sums:
    new = Sums.of(namespace(rows).hstack(list(map(gaussian, rows.views, points, gammas))), rows.weights)
    return new if sums is None else jax.tree.map(lambda a, b: a + b, sums, new)


@formula("n_components")
def _landmark_values(sums: Sums, points: list[Any], gammas: list[float], ridge: float, n_components: int) -> list[Any]:
    """Ridge CCA in an orthonormal basis of the functions that the landmarks span."""
    covariance, count = sums.moments().covariance * (sums.weight / (sums.weight - 1)), len(points[0])
    roots, ranks = [], []
    for own, p, gamma in zip((slice(count), slice(count, None)), points, gammas, strict=True):
        basis = whitener(gaussian(p, p, gamma), null=1e-6).matrix  # drops what float32 could not evaluate
        root, rank = whitener(basis.T @ covariance[own, own] @ basis, ridge)
        roots.append(basis @ root)
        ranks.append(rank)
    cross = roots[0].T @ covariance[:count, count:] @ roots[1]
    weights = canonical.cca(cross, n_components, namespace(cross).minimum(*ranks))[0]
    values = [root @ w for root, w in zip(roots, weights, strict=True)]
    signs = canonical.leading_signs(values[0])  # or they would be whichever the factorisations gave
    return [own * signs for own in values]


def _landmarks(x: Any, count: int) -> np.ndarray:
    """Random rows, and the same ones in whatever order the rows come."""
    rng = np.random.default_rng(0)
    line = np.asarray(Affine(np.zeros(1), rng.normal(size=(x.shape[1], 1)))(x))[:, 0]
    return rng.permutation(np.argsort(line, kind="stable"))[:count]


def _typical(distances: np.ndarray) -> float:
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0
