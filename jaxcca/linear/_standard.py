"""Views known through their products, for the models that select columns. No covariance is formed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from scipy import sparse

from jaxcca._core.arrays import namespace
from jaxcca._core.batch import Rows
from jaxcca._core.errors import warn
from jaxcca._core.types import Matrix, Pair
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import Solution, Structure
from jaxcca.linear._thresholds import MOST_STEPS
from jaxcca.stats.affine import Affine, sparse_product
from jaxcca.stats.sums import column_means, inverse_sqrt, standardizer, total
from jaxcca.stats.whitening import NULL, orthonormalizer


class Standard(NamedTuple):
    """A view's standardised residuals given Z, scaled so that the product of two scores is their covariance.

    `x` does not depend on the rows' weights, so draws of the rows share it, and their products make one large one.
    """

    x: Matrix
    scale: Any  # of each column of x
    root: Any  # of each row's weight
    basis: Any  # orthonormal columns that come off the scores: the intercept, Z, and any earlier scores
    scaler: Affine  # from the user's columns to standardised ones

    @classmethod
    def each(cls, rows: Rows) -> list["Standard"]:
        """A sparse view is only centred, as elsewhere."""
        xp, size = namespace(rows), total(rows.views[0], rows.weights)
        root = xp.sqrt((xp.ones(rows.size) if rows.weights is None else rows.weights) / (size - 1))[:, None]
        basis = root * ((size - 1) / size) ** 0.5
        if rows.given is not None:
            basis = xp.hstack([basis, root * orthonormalizer(rows.given, rows.weights)[0](rows.given)])

        def one(x: Matrix) -> Standard:
            mean = column_means(x, rows.weights)
            if sparse.issparse(x):
                return cls(x, xp.ones((len(mean), 1)), root, basis, Affine(mean, xp.ones(len(mean))))
            plain = (first := standardizer(x))(x)
            scale = inverse_sqrt(root[:, 0] ** 2 @ plain**2 - xp.square((root * basis).T @ plain).sum(0), NULL)
            return cls(plain, scale[:, None], root, basis, Affine(mean, first.weights * scale))

        return list(map(one, rows.views))

    def scores(self, weights: Any) -> Any:
        return self.rest(self.root * _times(self.x, self.scale * weights))

    def rest(self, scores: Any) -> Any:
        return scores - self.basis @ (self.basis.T @ scores)

    def covariances(self, scores: Any) -> Any:
        """Of the columns with scores that have no part in the basis."""
        return self.scale * _times(self.x.T, self.root * scores)


def _times(x: Matrix, other: Any) -> Any:
    if not sparse.issparse(x):
        return x @ other
    return sparse_product(x, other.astype(x.dtype)) if other.shape[1] > 8 else x @ other.astype(x.dtype)


def solution(views: Sequence[Standard], weights: Sequence[Any], pairs: Sequence[Pair], unsettled: Any) -> Solution:
    """With scores of variance 1, each view's turned to agree with a view that it is linked to."""
    xp, order = namespace(weights), [0]
    scores = [view.scores(w) for view, w in zip(views, weights, strict=True)]
    factors = [inverse_sqrt((t * t).sum(0), 1e-20) for t in scores]
    factors[0] = factors[0] * canonical.leading_signs(weights[0])
    for i in order:
        for j in sorted({other for pair in pairs if i in pair for other in pair} - set(order)):
            factors[j] = xp.where((scores[i] * scores[j]).sum(0) * factors[i] < 0, -factors[j], factors[j])
            order.append(j)
    weights, scores = ([x * own for x, own in zip(each, factors, strict=True)] for each in (weights, scores))
    rho: Any = sum((scores[i] * scores[j]).sum(0) for i, j in pairs) / len(pairs)
    structure = Structure((both := xp.hstack(scores)).T @ both, selected=tuple(weights))
    if not any(sparse.issparse(view.x) for view in views):  # sparse views are not standardised
        others = [(sum(scores) - t) / (len(scores) - 1) for t in scores]
        structure = structure._replace(
            standardized=tuple(weights),
            loadings=tuple(map(Standard.covariances, views, scores)),
            cross_loadings=tuple(map(Standard.covariances, views, others)),
        )
    projections = tuple(view.scaler.then(w) for view, w in zip(views, weights, strict=True))
    return Solution(projections, rho.clip(-1, 1), tuple(w.any(0).sum() for w in weights), None, structure, unsettled)


def settled(solution: Solution) -> Solution:
    """On the host."""
    solution = jax.device_get(solution)
    if count := int(solution.unsettled):
        warn(f"{count} component(s) had not settled after {MOST_STEPS} steps; they are weak, so ask for fewer")
    return solution
