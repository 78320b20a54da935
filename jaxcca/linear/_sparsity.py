"""What the models that select columns share: `SparseCCA`, `SGCCA`, and their permutation test.

They never form a covariance. Each view in turn takes its columns' covariances with the other views' scores, which are
called its pull, and soft-thresholds those to get its weights. That is repeated until the objective settles.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import iterate, namespace
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import sparse_product
from jaxcca._core.errors import warn
from jaxcca._core.types import Dense, Matrix, Pair, Scalar, Vector
from jaxcca.linalg import Affine
from jaxcca.linear._solution import Integer, Solution, Structure, Weights, leading_signs
from jaxcca.stats.covariances import column_means, inverse_sqrt, nonzero, standardizer, total
from jaxcca.stats.whitening import NULL, orthonormalizer

State = TypeVar("State")

MOST_STEPS = 1000  # only a component that is mostly noise takes longer
_TIE = 1e-5  # entries within this share of the largest tie with it, and are never cut
_THRESHOLD_TOLERANCE = 1e-4  # the share by which a threshold may still rise when its search stops
_LEAST_SLACK = 1e-6  # keeps a divisor positive where the bound on the L1 norm does not bind
_NO_SCORE = 1e-20  # the variance of a component that a view does not have
_THREADED_COLUMNS = 8  # a sparse product with more columns than this is worth sharing out between threads

# For each scheme, the function of a covariance that it maximises, and a multiple of that function's slope.
_SCHEMES: dict[str, Any] = {
    "horst": (lambda c: c, lambda c: 1),
    "factorial": (lambda c: c * c, lambda c: c),
    "centroid": (abs, lambda c: namespace(c).where(c < 0, -1, 1).astype(c.dtype)),
}


def unit(weights: Weights) -> Weights:
    """Return each column scaled to length 1."""
    return weights / namespace(weights).sqrt(nonzero((weights * weights).sum(0)))


def shrunk(pull: Weights, limit: Scalar, keep: Vector, most: int) -> Weights:
    """Return each column of `pull`, soft-thresholded and scaled to length 1.

    Its L1 norm is then at most `limit`. But if `most`, the largest `keep`, is not 0, it has `keep` entries instead, or
    all of them where that is 0.
    """
    xp = namespace(pull)
    sizes = xp.abs(pull)
    threshold = _threshold_for_count(sizes, keep, most) if most else _threshold_for_norm(sizes, limit)
    threshold = xp.minimum(threshold, sizes.max(0) * (1 - _TIE))
    return unit(pull - xp.clip(pull, -threshold, threshold))


def _threshold_for_count(sizes: Weights, keep: Vector, most: int) -> Vector:
    """Return the largest entry of each column that is not among its first `keep`, or 0 where `keep` is 0."""
    xp = namespace(sizes)
    count = min(most + 1, len(sizes))
    if xp is np:
        largest = -np.sort(np.partition(-sizes, count - 1, axis=0)[:count], axis=0)
    else:  # only float32 has a fast top_k
        _, places = jax.lax.top_k(sizes.T.astype(np.float32), count)
        largest = xp.take_along_axis(sizes, places.T, 0)
    ranks = np.arange(count)
    is_first_cut = (ranks == xp.asarray(keep)[..., None]) & (ranks > 0)
    return xp.where(is_first_cut, largest.T, 0).sum(-1)


def _threshold_for_norm(sizes: Weights, limit: Scalar) -> Vector:
    """Return the threshold of each column that leaves it an L1 norm of `limit` times its length.

    Given which entries pass, the threshold has a closed form. Starting from all of them, it rises to the true one.
    """
    xp = namespace(sizes)

    def step(thresholds: tuple[Vector, Vector]) -> tuple[Vector, Vector]:
        _, threshold = thresholds
        excess = xp.maximum(sizes - threshold, 0)
        count = nonzero((excess > 0).sum(0, dtype=sizes.dtype))
        mean = excess.sum(0) / count
        variance = xp.maximum((excess * excess).sum(0) / count - mean * mean, 0)
        slack = count - limit * limit
        rise = mean - limit * xp.sqrt(variance / xp.maximum(slack, _LEAST_SLACK))
        rise = xp.where(slack > 0, xp.maximum(rise, 0), 0)
        return threshold, (threshold + rise).astype(sizes.dtype)

    def is_rising(thresholds: tuple[Vector, Vector]) -> Any:
        before, threshold = thresholds
        return (threshold - before > _THRESHOLD_TOLERANCE * threshold).any()

    zeros = xp.zeros_like(sizes[0])
    return iterate(is_rising, step, (zeros - 1, zeros))[1]


class View(NamedTuple):
    """A view's part in the ascent.

    Attributes:
        scores: Gives the centred scores of some weights.
        weights: Gives the weights whose scores best fit a target.
    """

    scores: Callable[[Weights], Dense]
    weights: Callable[[Any], Weights]


def sweep(
    views: Sequence[View], scores: Sequence[Dense], links: Any, scheme: str
) -> tuple[list[Weights], list[Dense], Any]:
    """Let each view in turn fit the scores that it is linked to. Return the new weights, scores and objective."""
    value, slope = _SCHEMES[scheme]
    scores = list(scores)

    def covariance(i: int, j: int) -> Vector:
        return (scores[i] * scores[j]).sum(0)

    weights = []
    for i, view in enumerate(views):
        target = sum(link * slope(covariance(i, j)) * scores[j] for j, link in enumerate(links[i]) if link)
        weights.append(view.weights(target))
        scores[i] = view.scores(weights[i])
    linked = [(i, j) for i in range(len(views)) for j in range(i) if links[i][j]]
    return weights, scores, sum(links[i][j] * value(covariance(i, j)) for i, j in linked)


def settle(step: Callable[[State], tuple[State, Vector]], state: State, tolerance: float) -> tuple[State, Integer]:
    """Repeat a step, which also gives each component's objective, until those stop changing.

    Return the last state, and the number of components that were still changing after `MOST_STEPS`.
    """

    def is_changing(objective: Any, before: Vector) -> Vector:
        return abs(objective - before) > tolerance * abs(objective)

    def is_going(loop: tuple) -> Any:
        _, objective, before, steps = loop
        return is_changing(objective, before).any() & (steps < MOST_STEPS)

    def advance(loop: tuple) -> tuple:
        state, before, _, steps = loop
        state, objective = step(state)
        return state, objective, before, steps + 1

    state, objective = step(state)
    state, objective, before, _ = iterate(is_going, advance, (state, objective, 0 * objective, 1))
    return state, is_changing(objective, before).sum()


class StandardView(NamedTuple):
    """A view's standardised residuals given Z, known through their products with weights and scores.

    The scores are scaled so that the product of two is their covariance.

    Attributes:
        x: The view. It does not depend on the rows' weights, so draws of the rows share it and its products.
        scale: Columns × 1, the factor on each column of x.
        root: Rows × 1, the root of each row's share of the weight.
        basis: Orthonormal columns that come off the scores: the intercept, Z, and any earlier scores.
        scaler: The map from the user's columns to standardised ones.
    """

    x: Matrix
    scale: Dense
    root: Dense
    basis: Dense
    scaler: Affine

    def scores(self, weights: Weights) -> Dense:
        """Return the scores given the basis, for weights on the standardised columns."""
        return self.without_basis(self.root * _times(self.x, self.scale * weights))

    def without_basis(self, scores: Dense) -> Dense:
        return scores - self.basis @ (self.basis.T @ scores)

    def covariances(self, scores: Dense) -> Weights:
        """Return the covariances of the columns with scores that have no part in the basis."""
        return self.scale * _times(self.x.T, self.root * scores)


def standard_views(rows: Batch) -> list[StandardView]:
    """Return each view's standardised residuals. A sparse view is only centred, as it is by the other models."""
    xp = namespace(rows)
    size = total(rows.views[0], rows.weights)
    weights = xp.ones(rows.size) if rows.weights is None else rows.weights
    root = xp.sqrt(weights / (size - 1))[:, None]
    basis = root * ((size - 1) / size) ** 0.5
    if rows.given is not None:
        to_white, _ = orthonormalizer(rows.given, rows.weights)
        basis = xp.hstack([basis, root * to_white(rows.given)])

    views = []
    for x in rows.views:
        mean = column_means(x, rows.weights)
        scale = units = xp.ones(len(mean))
        if not sparse.issparse(x):
            unweighted = standardizer(x)
            x = unweighted(x)
            explained = xp.square((root * basis).T @ x).sum(0)
            scale = inverse_sqrt(root[:, 0] ** 2 @ x**2 - explained, NULL)
            units = unweighted.weights * scale
        views.append(StandardView(x, scale[:, None], root, basis, Affine(mean, units)))
    return views


def _times(x: Matrix, other: Dense) -> Dense:
    """Return x times `other`, on several threads if x is sparse and `other` is wide."""
    if not sparse.issparse(x):
        return x @ other
    other = other.astype(x.dtype)
    return sparse_product(x, np.asarray(other)) if other.shape[1] > _THREADED_COLUMNS else x @ other


def sparse_solution(
    views: Sequence[StandardView], weights: Sequence[Weights], pairs: Sequence[Pair], unsettled: Integer
) -> Solution:
    """Return the solution that has these weights, scaled for scores of variance 1. The order stays as it is."""
    scores = list(map(StandardView.scores, views, weights))
    factors = _scales_and_signs(scores, weights[0], pairs)
    weights = tuple(w * factor for w, factor in zip(weights, factors, strict=True))
    scores = [t * factor for t, factor in zip(scores, factors, strict=True)]
    xp = namespace(weights)
    correlations = xp.stack([(scores[i] * scores[j]).sum(0) for i, j in pairs]).mean(0).clip(-1, 1)

    side_by_side = xp.hstack(scores)
    structure = Structure(side_by_side.T @ side_by_side, selected=weights)
    if not any(sparse.issparse(view.x) for view in views):  # sparse views are not standardised
        means_of_others = [(sum(scores) - t) / (len(scores) - 1) for t in scores]
        structure = structure._replace(
            standardized=weights,
            loadings=tuple(map(StandardView.covariances, views, scores)),
            cross_loadings=tuple(map(StandardView.covariances, views, means_of_others)),
        )
    projections = tuple(view.scaler.then(w) for view, w in zip(views, weights, strict=True))
    ranks = tuple(w.any(0).sum() for w in weights)
    return Solution(projections, correlations, ranks, structure=structure, unsettled=unsettled)


def _scales_and_signs(scores: Sequence[Dense], first_weights: Weights, pairs: Sequence[Pair]) -> list[Vector]:
    """Return the factors that give each view's scores a variance of 1, and make them agree with a linked view's."""
    xp = namespace(scores)
    factors = [inverse_sqrt((t * t).sum(0), _NO_SCORE) for t in scores]
    factors[0] = factors[0] * leading_signs(first_weights)
    reached = [0]
    for i in reached:  # the list grows, so this is a breadth-first search
        linked = {j for pair in pairs if i in pair for j in pair}
        for j in sorted(linked - set(reached)):
            disagrees = (scores[i] * scores[j]).sum(0) * factors[i] < 0
            factors[j] = xp.where(disagrees, -factors[j], factors[j])
            reached.append(j)
    return factors


def warned_if_unsettled(solution: Solution) -> Solution:
    """Return the solution on the host, and warn if any component had not settled."""
    solution = jax.device_get(solution)
    if solution.unsettled:
        warn(
            f"{int(solution.unsettled)} component(s) had not settled after {MOST_STEPS} steps; "
            "they are weak, so ask for fewer"
        )
    return solution
