"""Tensor CCA."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative, warn
from jaxcca._core.model import register
from jaxcca._core.types import Dense, Vector
from jaxcca.linear._base import LinearModel
from jaxcca.linear._joint import Joint, gcca_of_joint
from jaxcca.linear._solution import Solution, Weights, checked_solution, require_ranks, warn_if_forced
from jaxcca.linear._variates import variates
from jaxcca.stats.covariances import nonzero, total, weighted
from jaxcca.transforms.transform import Transform

_RANDOM_STARTS = 3  # beside that of GCCA, since the objective has local optima
_TRIAL_SWEEPS = 10  # from each start, before the best is chosen
_MOST_SWEEPS = 1000
_TOLERANCE = 1e-6  # for the change in what the factors explain, as a share of it
_DAMPING = 1e-9  # of the diagonal, so that two equal components leave a system that can be solved
_TINY = 1e-300  # does the same for a component that is 0


@register("tcca", "Tensor CCA: what three views or more share all at once, which no pair need show")
class TCCA(LinearModel):
    """Find the best rank-k approximation of the whitened views' mean outer product (Luo, Tao, Wen et al. 2015).

    Each component has a large mean product of all the views' scores, which `fitted.params["moments"]` holds. With three
    views that needs a skewed signal; with two this is CCA. The tensor is never formed, so the views may be wide.

    Args:
        n_components: At most the least rank.
        ridge: Added to the diagonal of each view's correlation matrix.

    >>> import jaxcca
    >>> jaxcca.fit(jaxcca.TCCA(n_components=2), jaxcca.data.digit_halves()).params["moments"].shape
    (2,)
    """

    ridge: NonNegative = 0.0

    many_views: ClassVar[bool] = True

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        return variates(self, rows)

    def solve(self, rows: Batch) -> Solution:
        """Whiten the views, and decompose the tensor of their products, starting from pairwise GCCA."""
        views = range(len(rows.views))
        pairs = tuple(self.pairs(len(views)))
        joint = jax.device_get(Joint.of(rows))
        roots, ranks = joint.whiteners(self.ridge, np.inf)
        require_ranks(ranks, self.n_components, given=False)
        warn_if_forced(ranks, joint.size, joint.dof, self.ridge)

        to_white = joint.projections(roots)
        white = [to_white[i](rows.views[i]) for i in views]
        pairwise = gcca_of_joint(joint, self.n_components, pairs, ridge=self.ridge).projections
        start = [_mean_products(white[i], pairwise[i](rows.views[i]), rows.weights) for i in views]
        factors = _factors(white, rows.weights, start)

        # A factor's sign is free, so each view's scores are made to agree with the first's.
        weights = [roots[i] @ factors[i] for i in views]
        for i in views[1:]:
            covariances = (weights[0] * (joint.blocks[0][i] @ weights[i])).sum(0)
            weights[i] = np.where(covariances < 0, -weights[i], weights[i])
        solution = joint.solution(weights, ranks, pairs, ridge=1)  # with a ridge, the components keep their order
        solution = checked_solution(solution, self.n_components)
        moments = _mean_of_product([solution.projections[i](rows.views[i]) for i in views], rows.weights)
        return solution._replace(params={"moments": np.asarray(moments)})


class _Run(NamedTuple):
    """Where some sweeps ended: each view's factors, and the squared norm of the tensor that they explain."""

    factors: list[Weights]
    explained: float
    has_converged: bool


def _factors(white: list[Dense], weights: Vector | None, start: list[Weights]) -> list[np.ndarray]:
    """Return each view's factors, the largest first, by alternating least squares from the best of a few starts."""

    def run(factors: list[Weights], sweeps: int) -> _Run:
        before = 0.0
        for _ in range(sweeps):
            factors, square = _sweep(white, weights, factors)
            explained = float(square)
            if abs(explained - before) <= _TOLERANCE * explained:
                return _Run(factors, explained, True)
            before = explained
        return _Run(factors, explained, False)

    starts = [start]
    if len(white) > 2:  # with two views the start is exact
        rng = np.random.default_rng(0)
        starts += [[rng.normal(size=x.shape) for x in start] for _ in range(_RANDOM_STARTS)]
    best = max((run(factors, _TRIAL_SWEEPS) for factors in starts), key=lambda trial: trial.explained)
    final = run(best.factors, _MOST_SWEEPS)
    if not final.has_converged:
        warn(f"TCCA has not converged in {_MOST_SWEEPS:,} sweeps, as when two components cancel; use fewer components")
    factors = jax.device_get(final.factors)
    order = np.argsort(-np.linalg.norm(factors[-1], axis=0))
    return [x[:, order] for x in factors]


@formula()
def _sweep(white: list[Dense], weights: Vector | None, factors: list[Weights]) -> tuple[list[Weights], Vector]:
    """Refit each view's factors in turn. Return them, and the squared norm of the tensor that they explain.

    Only the last view's factors carry any scale.
    """
    xp = namespace(white, factors)
    views = range(len(white))
    factors = list(factors)
    scores = [white[i] @ factors[i] for i in views]
    for i in views:
        others = [j for j in views if j != i]
        gram: Any = math.prod(factors[j].T @ factors[j] for j in others)
        contracted = _mean_products(white[i], math.prod(scores[j] for j in others), weights)
        damped = gram + xp.diag(_DAMPING * gram.diagonal() + _TINY)
        factors[i] = xp.linalg.solve(damped, contracted.T).T
        if i != views[-1]:
            factors[i] = factors[i] / nonzero(xp.linalg.norm(factors[i], axis=0))
            scores[i] = white[i] @ factors[i]
    return factors, (factors[-1] * contracted).sum()


@formula()
def _mean_products(x: Dense, y: Any, weights: Vector | None) -> Dense:
    """Return the mean product of each column of x with each column of y."""
    return x.T @ weighted(y, weights) / total(x, weights)


@formula()
def _mean_of_product(scores: list[Any], weights: Vector | None) -> Vector:
    """Return for each component the mean product of all the views' scores."""
    return weighted(math.prod(scores), weights).sum(0) / total(scores[0], weights)
