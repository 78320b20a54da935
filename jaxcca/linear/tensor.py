"""Tensor CCA."""

import math
from typing import Any, ClassVar

import jax
import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.errors import NonNegative, warn
from jaxcca._core.model import register
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._dense import checked, of_many, require_ranks, warn_if_forced
from jaxcca.linear._joint import Joint
from jaxcca.linear._variates import variates
from jaxcca.stats.sums import nonzero, total, weighted
from jaxcca.transforms.transform import Transform

_STARTS, _TRIAL_SWEEPS, _MOST_SWEEPS, _TOLERANCE = 4, 10, 1000, 1e-6


@register("tcca", "Tensor CCA: what three views or more share all at once, which no pair need show")
class TCCA(LinearModel):
    """The best rank-k approximation of the mean outer product of the whitened views (Luo, Tao, Wen et al. 2015).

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

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        return variates(self, rows)

    def solve(self, rows: Rows) -> Solution:
        joint, pairs = jax.device_get(Joint.of(rows)), tuple(self.pairs(len(rows.views)))
        roots, ranks = joint.whiteners(self.ridge, np.inf)
        require_ranks(ranks, self.n_components, given=False)
        warn_if_forced(ranks, joint.size, joint.dof, self.ridge)
        white = [basis.then(root)(x) for basis, root, x in zip(joint.bases, roots, rows.views, strict=True)]
        pairwise = of_many(joint, self.n_components, pairs, ridge=self.ridge).projections
        first = [
            _covariance(x, own(view), rows.weights) for x, own, view in zip(white, pairwise, rows.views, strict=True)
        ]
        factors = _factors(white, rows.weights, first)
        weights = [root @ own for root, own in zip(roots, factors, strict=True)]
        # A factor's sign is free, so each view's scores are made to agree with the first's.
        agreement = [(weights[0] * (block @ w)).sum(0) for block, w in zip(joint.blocks[0], weights, strict=True)]
        weights = [np.where(own < 0, -w, w) for own, w in zip(agreement, weights, strict=True)]
        found = checked(joint.solution(weights, ranks, pairs, ridge=1), self.n_components)  # the order stays
        moments = _moments([own(x) for own, x in zip(found.projections, rows.views, strict=True)], rows.weights)
        return found._replace(params={"moments": np.asarray(moments)})


def _factors(white: list[Any], weights: Any, first: list[Any]) -> list[np.ndarray]:
    """Alternating least squares, from the best after a short trial of `first` and some random starts. Largest first."""

    def run(factors: list[Any], sweeps: int) -> tuple[float, list[Any], bool]:
        explained = 0.0
        for _ in range(sweeps):
            before, (explained, factors) = explained, _sweep(white, weights, factors)
            if abs((explained := float(explained)) - before) <= _TOLERANCE * explained:
                return explained, factors, True
        return explained, factors, False

    rng = np.random.default_rng(0)
    others = [[rng.normal(size=own.shape) for own in first] for _ in range(_STARTS - 1)] if len(white) > 2 else []
    trials = [run(start, _TRIAL_SWEEPS) for start in (first, *others)]
    _, factors, converged = run(max(trials, key=lambda own: own[0])[1], _MOST_SWEEPS)
    if not converged:
        warn(f"TCCA has not converged in {_MOST_SWEEPS:,} sweeps, as when two components cancel; use fewer components")
    factors = jax.device_get(factors)
    return [own[:, np.argsort(-np.linalg.norm(factors[-1], axis=0))] for own in factors]


@formula()
def _sweep(white: list[Any], weights: Any, factors: list[Any]) -> tuple[Any, list[Any]]:
    """The tensor's squared norm that the factors explain, and the next factors. Only the last has any scale."""
    xp, factors = namespace(white, factors), list(factors)
    scores = [x @ own for x, own in zip(white, factors, strict=True)]
    for i, x in enumerate(white):
        gram: Any = math.prod(own.T @ own for j, own in enumerate(factors) if j != i)
        contracted = _covariance(x, math.prod(own for j, own in enumerate(scores) if j != i), weights)
        found = xp.linalg.solve(gram + xp.diag(1e-9 * gram.diagonal() + 1e-300), contracted.T).T
        if i < len(white) - 1:
            found = found / nonzero(xp.linalg.norm(found, axis=0))
            scores[i] = x @ found
        factors[i] = found
    return (found * contracted).sum(), factors


@formula()
def _covariance(x: Any, y: Any, weights: Any) -> Any:
    return x.T @ weighted(y, weights) / total(x, weights)


@formula()
def _moments(scores: list[Any], weights: Any) -> Any:
    return weighted(math.prod(scores), weights).sum(0) / total(scores[0], weights)
