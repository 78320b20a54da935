"""Sparse CCA: weights with an L1 bound."""

from typing import Any, ClassVar

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import fold, formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.model import register, static
from jaxcca.linear._base import Solution
from jaxcca.linear._dense import of_pair
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel, Penalty
from jaxcca.linear._standard import Standard, settled, solution
from jaxcca.linear._thresholds import settle, shrunk, unit
from jaxcca.linear.pls import PLS
from jaxcca.stats.sums import nonzero

_TOGETHER = 32  # components of sparse views, whose products cost a fifth as much that way


@register("sparse-cca", "Sparse CCA: an L1 bound leaves a few columns in each component")
class SparseCCA(PenalizedModel):
    """Maximise cov(Xa, Yb) for |a|₂ = 1 and |a|₁ ≤ bound × √columns, and b likewise, on standardised columns.

    This is the penalised matrix decomposition of Witten, Tibshirani and Hastie (2009), started from PLS.

    Args:
        n_components: Each is found in what the earlier ones leave of the cross-covariance.
        bound: From 0 to 1, or a pair for the two views. Roughly its square is the share of columns kept.
        keep: In place of `bound`, how many columns a component keeps. Or a pair: each is a number, a tuple with one
            for each component, or None for all columns.
        partial: As in `PLS`.
        splines: As in `PCCA`.
        terms: As in `PCCA`.
        spline_dof: As in `PCCA`.
        tuned: As in `CCA`.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.SparseCCA(n_components=1, keep=5), (left, right))
    >>> int((fitted.weights(view=0) != 0).sum())
    5
    """

    bound: float | tuple[float, float] = 0.3
    keep: Any = static(default=None, kw_only=True)

    selects: ClassVar[bool] = True

    def solve(self, rows: Rows) -> Solution:
        start, penalty = PLS(self.n_components).solve(rows), self.penalty([x.shape[1] for x in rows.views])
        return settled(_decompose(rows, start.projections[1].weights, penalty))._replace(ranks=start.ranks)

    def components(self, rows: Rows, penalty: Penalty) -> Solution:
        start = of_pair(Joint.of(rows), self.n_components, np.inf)
        return _decompose(rows, start.projections[1].weights, penalty)._replace(ranks=start.ranks)


@formula()
def _decompose(rows: Rows, starts: Any, penalty: Penalty) -> Solution:
    """Σ_xy ≈ Σ dₖ aₖ bₖᵀ, from `starts` on the second view's own columns."""
    (x, y), xp, count = Standard.each(rows), namespace(rows), starts.shape[1]
    is_text = count > _TOGETHER and any(map(sparse.issparse, rows.views))
    width, tolerance = (_TOGETHER, 1e-3) if is_text else (1, 1e-8)

    def find(found: Any, inputs: Any) -> Any:
        (a, b, d, unsettled), (v, keep) = found, inputs

        def step(state: Any) -> Any:
            # Earlier components come off the cross-covariance, and so do those just before, as they stand.
            u, v, s = state
            pull = x.covariances(y.scores(v)) - a @ (d[:, None] * (b.T @ v)) - u @ xp.triu(s[:, None] * (v.T @ v), 1)
            u = shrunk(pull, penalty.limit[0], keep[0], penalty.most)
            pull = y.covariances(x.scores(u)) - b @ (d[:, None] * (a.T @ u)) - v @ xp.triu(s[:, None] * (u.T @ u), 1)
            v = shrunk(pull, penalty.limit[1], keep[1], penalty.most)
            return (u, v, s := (pull * v).sum(0)), s

        new, moving = settle(step, (xp.zeros((len(a), width)), v, xp.zeros(width)), tolerance)
        later = (xp.concatenate([old[..., width:], own], -1) for old, own in zip((a, b, d), new, strict=True))
        return *later, unsettled + moving

    def in_turns(columns: Any) -> Any:
        return xp.pad(columns, ((0, 0), (0, -count % width))).reshape(len(columns), -1, width).transpose(1, 0, 2)

    turns = in_turns(unit(starts / nonzero(y.scaler.weights)[:, None])), in_turns(penalty.keep)
    total = len(turns[0]) * width
    none = xp.zeros((len(x.scale), total)), xp.zeros((len(y.scale), total)), xp.zeros(total), xp.zeros((), int)
    a, b, _, unsettled = fold(find, none, turns)
    return solution((x, y), (a[:, :count], b[:, :count]), [(0, 1)], unsettled)
