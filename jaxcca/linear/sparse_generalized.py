"""Sparse generalised CCA: several blocks, a design, and a few columns from each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import jax
import numpy as np

from jaxcca._core.arrays import fold, formula, namespace
from jaxcca._core.batch import Batch
from jaxcca._core.errors import RankError
from jaxcca._core.model import register, static
from jaxcca._core.types import Dense, Pair, Vector
from jaxcca.linear._base import PenalizedModel, Penalty
from jaxcca.linear._solution import Integer, Links, Solution, Weights
from jaxcca.linear._sparsity import (
    StandardView,
    View,
    settle,
    shrunk,
    sparse_solution,
    standard_views,
    sweep,
    unit,
    warned_if_unsettled,
)
from jaxcca.stats.covariances import inverse_sqrt
from jaxcca.stats.whitening import NULL

# For the change in the objective, as a share of it. The climb that keeps every column only gives a start.
_START_TOLERANCE = 1e-5
_TOLERANCE = 1e-10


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

    def solve(self, rows: Batch) -> Solution:
        """Find the components one at a time. Raise `RankError` if a view runs out of them."""
        widths = [x.shape[1] for x in rows.views]
        self._require_ranks(np.minimum(widths, rows.size - 1))  # before iterating, which is slow beyond the rank
        solution = self.components(rows, self.penalty(widths))
        self._require_ranks(np.array(jax.device_get(solution.ranks)))
        return warned_if_unsettled(solution)._replace(ranks=None)

    def components(self, rows: Batch, penalty: Penalty) -> Solution:
        n_views = len(rows.views)
        return _ascend(rows, penalty, self.links(n_views), self.scheme, tuple(self.pairs(n_views)))

    def _require_ranks(self, ranks: np.ndarray) -> None:
        limit = int(ranks.min())
        if limit < self.n_components:
            raise RankError(
                f"n_components={self.n_components} is more than the smaller rank: view {ranks.argmin()} "
                f"has no more to share after {limit}; use n_components <= {limit}",
                limit,
            )


class _Deflation(NamedTuple):
    """A view's components so far, in the last columns of arrays that start as zeros.

    Attributes:
        selected: The sparse weights, each on what the earlier scores leave of the view.
        direct: The weights that give the same scores from the view itself.
        scores: Those scores, which are orthonormal.
    """

    selected: Weights
    direct: Weights
    scores: Dense

    def extended(self, view: StandardView, weights: Weights, scores: Dense) -> "_Deflation":
        """Return this with one more component, and the same shapes."""
        direct = weights - self.direct @ (self.scores.T @ view.scores(weights))
        scale = inverse_sqrt((scores * scores).sum(0), NULL)
        columns = zip(self, (weights, direct, scores), strict=True)
        return _Deflation(*(namespace(self).hstack([old[:, 1:], new * scale]) for old, new in columns))


@formula("links", "scheme", "pairs")
def _ascend(rows: Batch, penalty: Penalty, links: Links, scheme: str, pairs: tuple[Pair, ...]) -> Solution:
    """Find the components one at a time, each in what the views' earlier scores leave of them."""
    xp = namespace(rows)
    views = standard_views(rows)
    count = penalty.keep.shape[1]

    def add_component(state: tuple[list[_Deflation], Integer], keep: Vector) -> tuple[list[_Deflation], Integer]:
        deflations, unsettled = state
        rests = [x._replace(basis=xp.hstack([x.basis, deflations[i].scores])) for i, x in enumerate(views)]

        def select(view: int, pull: Weights) -> Weights:
            return shrunk(pull, penalty.limit[view], keep[view], penalty.most)

        # The start is fixed, and has no pattern that real columns would share.
        weights = [np.cos(np.arange(1.0, len(x.scale) + 1) ** 1.5)[:, None] for x in rests]
        start = weights, list(map(StandardView.scores, rests, weights))
        # Selecting from that start would keep whichever columns happen to suit it, so climb first with all of them.
        start, _ = _climb(rests, lambda _, pull: unit(pull), start, links, scheme, _START_TOLERANCE)
        (weights, scores), still_changing = _climb(rests, select, start, links, scheme, _TOLERANCE)
        return list(map(_Deflation.extended, deflations, views, weights, scores)), unsettled + still_changing

    empty = []
    for x in views:
        no_weights = xp.zeros((len(x.scale), count))
        empty.append(_Deflation(no_weights, no_weights, xp.zeros((rows.size, count))))
    deflations, unsettled = fold(add_component, (empty, xp.zeros((), int)), penalty.keep.T)
    solution = sparse_solution(views, [deflation.direct for deflation in deflations], pairs, unsettled)

    # The selected weights take the signs that the solution gave to the direct ones.
    selected = []
    for turned, deflation in zip(solution.structure.selected or (), deflations, strict=True):
        selected.append(deflation.selected * xp.sign((turned * deflation.direct).sum(0)))
    return solution._replace(structure=solution.structure._replace(selected=tuple(selected)))


def _climb(
    views: Sequence[StandardView],
    choose: Callable[[int, Weights], Weights],
    start: tuple[list, list],
    links: Links,
    scheme: str,
    tolerance: float,
) -> tuple[tuple[list, list], Integer]:
    """Sweep from a start of weights and scores until they settle. `choose` turns a view's pull into its weights."""

    def best_weights(i: int, target: Dense) -> Weights:
        return choose(i, views[i].covariances(views[i].without_basis(target)))

    parts = [View(x.scores, functools.partial(best_weights, i)) for i, x in enumerate(views)]

    def step(state: tuple[list, list]) -> tuple[tuple[list, list], Vector]:
        weights, scores, objective = sweep(parts, state[1], links, scheme)
        return (weights, scores), objective

    return settle(step, start, tolerance)
