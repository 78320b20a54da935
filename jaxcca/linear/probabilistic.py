"""Probabilistic partial CCA."""

from typing import Any, ClassVar

import jax
import numpy as np

from jaxcca._core.arrays import hstack
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, require_choice
from jaxcca._core.model import register, static
from jaxcca.linear import _relevance
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._dense import solve_pair
from jaxcca.linear._joint import Joint
from jaxcca.linear._variates import variates
from jaxcca.stats.sums import total
from jaxcca.stats.whitening import regression
from jaxcca.transforms.transform import Transform

_VAGUE = 1e-6  # the shape and rate of each Gamma prior


@register("ppcca", "Probabilistic partial CCA, by maximum likelihood")
@register(
    "ppcca-bayes", "Probabilistic partial CCA, Bayesian: drops the components that chance explains", bayesian=True
)
class PPCCA(LinearModel):
    """Each view is Z Bᵀ + t Wᵀ + noise of any covariance, for one latent t ~ N(0, I) (Mukuta and Harada 2014).

    `fitted.params` has, for "view0" and "view1", the `loadings` W, and the `posterior` factor on each score
    that gives the mean of t given that view and Z.

    Args:
        n_components: The size of t; with `bayesian`, the most that come back.
        bayesian: Prune components by variational Bayes, with a precision for each column of W. Otherwise this is
            maximum likelihood, which spans PCCA's subspace.
        like_authors: With `bayesian`, the authors' model and updates. Each view has a precision for each column of
            B and of W, on standardised columns. The default shares one between whitened views, and removes Z by least
            squares, which is far faster.
        splines: As in `PCCA`.
        terms: As in `PCCA`.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.PPCCA(n_components=25, bayesian=True), (left, right), given=digit)
    >>> len(fitted.correlations) < 25
    True
    """

    bayesian: bool = static(default=False)
    like_authors: bool = static(default=False, kw_only=True)
    splines: tuple[str | int, ...] | None = static(default=None, kw_only=True)
    terms: str | None = static(default=None, kw_only=True)

    needs_given: ClassVar[bool] = True
    paper: ClassVar[dict[str, Any]] = {"bayesian": True, "like_authors": True}

    def validate(self) -> None:
        super().validate()
        require_choice("like_authors", self.like_authors, (False, True) if self.bayesian else (False,))

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        return variates(self, rows)

    def solve(self, rows: Rows) -> Solution:
        joint = Joint.of(rows)
        found = solve_pair(joint, self.n_components)
        ranks = found.ranks
        assert ranks is not None
        if sum(ranks) > int(joint.dof):
            raise InputError(
                f"{rows.size} rows are too few for views of rank {ranks[0]} and {ranks[1]}: correlations "
                "of 1 are forced, and the likelihood has no maximum; use fewer columns, or PCCA with a ridge"
            )
        rho = np.clip(found.correlations.astype(np.float64), 0, 1 - 1e-7)
        evidence = int(joint.dof) + round(total(rows.views[0], rows.weights)) - rows.size
        strengths = np.sqrt([rho, rho])
        if self.like_authors:
            found, strengths = _relevance.solve(rows, joint, found, evidence)
        elif self.bayesian:
            found = _leading(found, (strengths := _pruned(rho, ranks, evidence)).shape[1])
        if not strengths.size:
            raise InputError("given Z, the views share no component beyond chance; bayesian=False fits them anyway")
        params = {}
        for view, (x, project, w) in enumerate(zip(rows.views, found.projections, strengths, strict=True)):
            slopes = np.asarray(regression(x, hstack([project(x), rows.given]), rows.weights).weights)[: len(w)]
            params[f"view{view}"] = {"loadings": slopes.T * w, "posterior": w}
        return found._replace(params=params)


def _leading(solution: Solution, count: int) -> Solution:
    kept, structure = np.tile(np.arange(len(solution.correlations)) < count, 2), solution.structure
    columns = jax.tree.map(lambda x: x[:, :count], structure._replace(scores=None, spectrum=None, sizes=None))
    scores = np.asarray(structure.scores)[np.ix_(kept, kept)]
    return solution._replace(
        projections=tuple(project._replace(weights=project.weights[:, :count]) for project in solution.projections),
        correlations=solution.correlations[:count],
        structure=columns._replace(scores=scores, spectrum=structure.spectrum, sizes=structure.sizes),
    )


def _pruned(rho: np.ndarray, ranks: tuple[int, ...], n: int) -> np.ndarray:
    """The loadings that survive. A weak one can be a local optimum, so try without the last while that is better."""
    count = int((_variational(rho, ranks, n)[0].prod(0) > 0.01 * rho).sum())
    kept = _variational(rho[:count], ranks, n)
    while count and (fewer := _variational(rho[: count - 1], ranks, n))[1] > kept[1]:
        kept, count = fewer, count - 1
    return kept[0]


def _variational(rho: np.ndarray, ranks: tuple[int, ...], n: int) -> tuple[np.ndarray, float]:
    """Each view's mean loading on each component, and the evidence bound up to a constant.

    This is coordinate ascent on q(t) q(W) q(α) q(noise precision). The priors are on whitened views.
    Rotated to their canonical directions, and started from maximum likelihood,
    every matrix of the updates stays diagonal, and the data enters only through `rho`.
    """
    k, w = np.arange(len(rho)), np.sqrt([rho, rho])
    noise = [np.r_[1 / (1 - rho), np.ones(rank - len(rho))] for rank in ranks]  # the precision in each direction
    spread = [np.zeros((rank, len(rho))) for rank in ranks]  # the posterior variance of each entry of W
    for _ in range(5000):
        own, before = np.array([precision[k] for precision in noise]), w
        precision = 1 + (own * w**2).sum(0) + sum(map(np.dot, noise, spread))  # of t
        gain = own * w / precision
        cross = gain + rho * gain[::-1]  # E[x t]
        square = 1 / precision + (gain * cross).sum(0)  # E[t²]
        alpha = (_VAGUE + sum(ranks) / 2) / (_VAGUE + ((w**2).sum(0) + sum(s.sum(0) for s in spread)) / 2)
        spread = [1 / (alpha + n * np.outer(precision, square)) for precision in noise]
        w = n * own * cross * np.array([s[k, k] for s in spread])
        for view, explained in enumerate(2 * w * cross - w**2 * square):
            residual = 1 + spread[view] @ square - np.pad(explained, (0, ranks[view] - len(rho)))
            noise[view] = (ranks[view] + n) / (ranks[view] + n * residual)
        if np.abs(w - before).max(initial=0) < 1e-6:
            break
    fit = sum((len(own) + n) * np.log(own).sum() for own in noise)
    cost = n * (square - 1 + np.log(precision)).sum() - sum(np.log(alpha * s).sum() for s in spread)
    return w, float(fit - cost) / 2
