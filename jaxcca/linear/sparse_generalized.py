"""Sparse generalised CCA: several blocks, a design, and a few columns from each."""

from typing import Any, ClassVar, Literal

import jax
import numpy as np

from jaxcca._core.arrays import fold, formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.errors import RankError
from jaxcca._core.model import register, static
from jaxcca._core.types import Pair
from jaxcca.linear._base import Solution
from jaxcca.linear._penalized import PenalizedModel, Penalty
from jaxcca.linear._standard import Standard, settled, solution
from jaxcca.linear._thresholds import View, settle, shrunk, sweep, unit
from jaxcca.stats.sums import inverse_sqrt
from jaxcca.stats.whitening import NULL


@register("sgcca", "Sparse generalised CCA: several blocks, a design, and a few columns from each")
class SGCCA(PenalizedModel):
    """Maximise Σ cᵢⱼ g(cov(Xᵢaᵢ, Xⱼaⱼ)) over sparse aᵢ of length 1, on standardised columns (Tenenhaus et al. 2014).

    With every column kept it is RGCCA with τ = 1. With labels as a view it is DIABLO (Singh et al. 2019).
    `correlations` are means over the linked pairs.

    Args:
        n_components: Each is found in what a view's earlier scores leave of it, so a view's scores are uncorrelated.
        design: The matrix c, views × views, with 0 for a pair that is not linked. By default all are; but beside
            a view of labels, each view has 1 with the labels and 0.1 with the others.
        keep: How many columns a component selects. Or a tuple for the views: each is a number, a tuple with one for
            each component, or None for all columns.
        bound: In place of `keep`, as in `SparseCCA`.
        scheme: g is the covariance itself for "horst", its square for "factorial", and its size for "centroid".
        partial: As in `PLS`.
        splines: As in `PCCA`.
        terms: As in `PCCA`.
        spline_dof: As in `PCCA`.
        tuned: As in `CCA`.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> views = {"left": left, "right": right, "digit": digit}
    >>> len(jaxcca.fit(jaxcca.SGCCA(n_components=1, keep=(5, 5, None)), views).summary().selected("left"))
    5
    """

    design: Any = static(default=None)
    keep: Any = static(default=None)
    bound: float | tuple[float, ...] = 1.0
    scheme: Literal["horst", "factorial", "centroid"] = static(default="horst")

    many_views: ClassVar[bool] = True
    selects: ClassVar[bool] = True

    def solve(self, rows: Rows) -> Solution:
        found = self.components(rows, self.penalty([x.shape[1] for x in rows.views]))
        if (limit := int(min(ranks := jax.device_get(found.ranks)))) < self.n_components:
            raise RankError(
                f"n_components={self.n_components} is more than the smaller rank: view {np.argmin(ranks)} "
                f"has no more to share after {limit}; use n_components <= {limit}",
                limit,
            )
        return settled(found)._replace(ranks=None)

    def components(self, rows: Rows, penalty: Penalty) -> Solution:
        return _ascend(rows, penalty, self.links(len(rows.views)), self.scheme, tuple(self.pairs(len(rows.views))))


@formula("links", "scheme", "pairs")
def _ascend(rows: Rows, penalty: Penalty, links: Any, scheme: str, pairs: tuple[Pair, ...]) -> Solution:
    views, xp, count = Standard.each(rows), namespace(rows), penalty.keep.shape[1]

    def find(found: Any, keep: Any) -> Any:
        selected, direct, earlier, unsettled = found
        rests = [x._replace(basis=xp.hstack([x.basis, t])) for x, t in zip(views, earlier, strict=True)]

        def climb(choose: Any, state: Any, tolerance: float) -> Any:
            def part(i: int, x: Standard) -> View:
                return View(x.scores, lambda target: choose(i, x.covariances(x.rest(target))))

            def step(state: Any) -> Any:
                weights, scores, objective = sweep([part(*own) for own in enumerate(rests)], state[1], links, scheme)
                return (weights, scores), objective

            return settle(step, state, tolerance)

        # Selecting from the start would keep whichever columns happen to suit it.
        start = [np.cos(np.arange(1.0, len(x.scale) + 1) ** 1.5)[:, None] for x in rests]
        state = climb(lambda _, pull: unit(pull), (start, list(map(Standard.scores, rests, start))), 1e-5)[0]
        (weights, scores), moving = climb(
            lambda i, pull: shrunk(pull, penalty.limit[i], keep[i], penalty.most), state, 1e-10
        )
        factors = [inverse_sqrt((t * t).sum(0), NULL) for t in scores]
        # The same scores from the view itself, where `weights` take what its earlier scores leave.
        own = [w - old @ (t.T @ x.scores(w)) for x, w, old, t in zip(views, weights, direct, earlier, strict=True)]
        later = (
            [xp.hstack([old[:, 1:], x * factor]) for old, x, factor in zip(olds, new, factors, strict=True)]
            for olds, new in ((selected, weights), (direct, own), (earlier, scores))
        )
        return *later, unsettled + moving

    none = [xp.zeros((len(x.scale), count)) for x in views]
    first = none, none, [xp.zeros((rows.size, count)) for _ in views], xp.zeros((), int)
    selected, direct, _, unsettled = fold(find, first, penalty.keep.T)
    result = solution(views, direct, pairs, unsettled)
    signs = (xp.sign((turned * w).sum(0)) for turned, w in zip(result.structure.selected or (), direct, strict=True))
    return result._replace(structure=result.structure._replace(selected=tuple(map(xp.multiply, selected, signs))))
