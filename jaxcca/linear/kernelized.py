"""Kernel CCA."""

from typing import Annotated

import jax
import numpy as np
from scipy.spatial.distance import cdist

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, Positive, RankError, Within, require_count
from jaxcca._core.memory import require_memory
from jaxcca._core.model import register, static
from jaxcca._core.types import Dense
from jaxcca.linalg import Affine
from jaxcca.linear._base import LinearModel
from jaxcca.linear._solution import Solution, Weights, cca, leading_signs
from jaxcca.linear._variates import saturated_variates
from jaxcca.linear.canonical import CCA
from jaxcca.stats.scatter import Sums
from jaxcca.stats.whitening import whitener
from jaxcca.transforms.kernel import Expansion, gaussian
from jaxcca.transforms.transform import Transform, Transforms, apply

_MOST_LANDMARKS = 10_000  # which take 16 GB
_BYTES = 160  # for each pair of landmarks, in the covariances and the work on them
_CHUNK_ROWS = 4096  # whose kernel values are held at once
_MEDIAN_POINTS = 1000  # enough to find the median distance
_FLOAT32_NULL = 1e-6  # a function with a smaller eigenvalue in the kernel could not be evaluated in float32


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

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        """Return the maps to the kernel functions. `solve` then only scales and sorts those."""
        count = rows.size if self.landmarks is None else min(rows.size, self.landmarks)
        n_bytes = _BYTES * count**2
        if count > _MOST_LANDMARKS:
            raise InputError(
                f"a kernel on {count:,} rows would take {n_bytes / 1e9:.0f} GB; use landmarks <= {_MOST_LANDMARKS:,}"
            )
        require_memory(n_bytes, f"a kernel on {count:,} rows", "use fewer landmarks")
        scalings = saturated_variates(self, rows)
        rows = apply(Transforms(scalings), rows, np.float32)
        for view, scaling in enumerate(scalings):
            if not scaling.steps[0].weights.any():
                raise RankError(f"view {view} is constant, and has no variation left to correlate; check its columns")

        picked = _landmarks(rows.views[0], count)
        points: list[Dense] = [np.asarray(x[picked]) for x in rows.views]
        gammas = [1 / (self.bandwidth**2 * _median_square_distance(x[:_MEDIAN_POINTS])) for x in points]
        sums = None
        for start in range(0, rows.size, _CHUNK_ROWS):
            sums = _add_kernel_rows(sums, rows.take(slice(start, start + _CHUNK_ROWS)), points, gammas)
        assert sums is not None
        values = jax.device_get(_landmark_values(sums, points, gammas, self.ridge, self.n_components))
        expansions = map(Expansion, points, (x.astype(np.float32) for x in values), gammas)
        return tuple(map(Transform.then, scalings, expansions))

    def solve(self, rows: Batch) -> Solution:
        return CCA(self.n_components).solve(rows)


@formula()
def _add_kernel_rows(sums: Sums | None, rows: Batch, points: list[Dense], gammas: list[float]) -> Sums:
    """Add these rows to the sums of products of both views' kernel values, side by side."""
    kernels = namespace(rows).hstack(list(map(gaussian, rows.views, points, gammas)))
    new = Sums.of(kernels, rows.weights)
    return new if sums is None else sums.plus(new)


@formula("count")
def _landmark_values(sums: Sums, points: list[Dense], gammas: list[float], ridge: float, count: int) -> list[Weights]:
    """Return each view's landmarks × components, by ridge CCA in an orthonormal basis of the landmarks' functions."""
    covariance = sums.moments().covariance * (sums.weight / (sums.weight - 1))
    x = slice(len(points[0]))
    y = slice(len(points[0]), None)
    roots, ranks = [], []
    for span, landmarks, gamma in zip((x, y), points, gammas, strict=True):
        basis = whitener(gaussian(landmarks, landmarks, gamma), null=_FLOAT32_NULL).matrix
        root, rank = whitener(basis.T @ covariance[span, span] @ basis, ridge)
        roots.append(basis @ root)
        ranks.append(rank)
    cross = roots[0].T @ covariance[x, y] @ roots[1]
    vectors, _ = cca(cross, count, namespace(cross).minimum(*ranks))
    a = roots[0] @ vectors[0]
    b = roots[1] @ vectors[1]
    signs = leading_signs(a)  # or they would be whichever the factorisations gave
    return [a * signs, b * signs]


def _landmarks(x: Dense, count: int) -> np.ndarray:
    """Return the numbers of random rows. They are the same rows in whatever order the rows come."""
    rng = np.random.default_rng(0)
    onto_a_line = Affine(np.zeros(1), rng.normal(size=(x.shape[1], 1)))
    order = np.argsort(np.asarray(onto_a_line(x))[:, 0], kind="stable")
    return rng.permutation(order)[:count]


def _median_square_distance(points: Dense) -> float:
    """Return the median over the pairs of points that differ, or 1 if none do."""
    distances = cdist(points, points, "sqeuclidean")
    return float(np.median(distances[distances > 0])) if distances.any() else 1.0
