"""Sparse CCA: weights with an L1 bound."""

from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import fold, formula, namespace
from jaxcca._core.batch import Batch
from jaxcca._core.model import register, static
from jaxcca._core.types import Vector
from jaxcca.linear._base import PenalizedModel, Penalty
from jaxcca.linear._joint import Joint, cca_of_joint
from jaxcca.linear._solution import Solution, Weights
from jaxcca.linear._sparsity import settle, shrunk, sparse_solution, standard_views, unit, warned_if_unsettled
from jaxcca.linear.pls import PLS
from jaxcca.stats.covariances import nonzero

_TOGETHER = 32  # many components of sparse views are found this many at a time, as their products cost a fifth as much
_TOLERANCE = 1e-8  # for the change in a component's covariance, as a share of it
_TOLERANCE_TOGETHER = 1e-3  # so many components lie close together, and are only used together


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

    def solve(self, rows: Batch) -> Solution:
        """Start from the weights of PLS, and shrink them until they meet the bounds."""
        start = PLS(self.n_components).solve(rows)
        penalty = self.penalty([x.shape[1] for x in rows.views])
        solution = _decompose(rows, start.projections[1].weights, penalty)
        return warned_if_unsettled(solution)._replace(ranks=start.ranks)

    def components(self, rows: Batch, penalty: Penalty) -> Solution:
        start = cca_of_joint(Joint.of(rows), self.n_components, np.inf)
        return _decompose(rows, start.projections[1].weights, penalty)._replace(ranks=start.ranks)


class _Terms(NamedTuple):
    """Some terms dₖ aₖ bₖᵀ of the cross-covariance."""

    a: Weights
    b: Weights
    d: Vector

    @property
    def transposed(self) -> "_Terms":
        return _Terms(self.b, self.a, self.d)


@formula()
def _decompose(rows: Batch, starts: Weights, penalty: Penalty) -> Solution:
    """Find Σ_xy ≈ Σ dₖ aₖ bₖᵀ, a group of terms at a time, from `starts` on the second view's own columns."""
    xp = namespace(rows)
    x, y = standard_views(rows)
    count = starts.shape[1]
    is_text = count > _TOGETHER and any(map(sparse.issparse, rows.views))
    width = _TOGETHER if is_text else 1
    tolerance = _TOLERANCE_TOGETHER if is_text else _TOLERANCE

    def no_terms(size: int) -> _Terms:
        return _Terms(xp.zeros((len(x.scale), size)), xp.zeros((len(y.scale), size)), xp.zeros(size))

    def in_groups(columns: Weights) -> Any:
        """Return groups × rows × `width`, with zeros to fill the last group."""
        padded = xp.pad(columns, ((0, 0), (0, -count % width)))
        return padded.reshape(len(columns), -1, width).transpose(1, 0, 2)

    def add_group(state: tuple[_Terms, Any], inputs: tuple[Weights, Any]) -> tuple[_Terms, Any]:
        earlier, unsettled = state
        start, keep = inputs

        def step(group: _Terms) -> tuple[_Terms, Vector]:
            pull = x.covariances(y.scores(group.b)) - _taken_by_earlier(earlier, group)
            group = group._replace(a=shrunk(pull, penalty.limit[0], keep[0], penalty.most))
            pull = y.covariances(x.scores(group.a)) - _taken_by_earlier(earlier.transposed, group.transposed)
            b = shrunk(pull, penalty.limit[1], keep[1], penalty.most)
            d = (pull * b).sum(0)
            return _Terms(group.a, b, d), d

        group, still_changing = settle(step, no_terms(width)._replace(b=start), tolerance)
        # A traced loop must keep its shapes, so the group comes in on the right and pushes out zeros on the left.
        terms = (xp.concatenate([old[..., width:], new], -1) for old, new in zip(earlier, group, strict=True))
        return _Terms(*terms), unsettled + still_changing

    groups = in_groups(unit(starts / nonzero(y.scaler.weights)[:, None]))
    first = no_terms(len(groups) * width), xp.zeros((), int)
    terms, unsettled = fold(add_group, first, (groups, in_groups(penalty.keep)))
    return sparse_solution((x, y), (terms.a[:, :count], terms.b[:, :count]), [(0, 1)], unsettled)


def _taken_by_earlier(earlier: _Terms, group: _Terms) -> Weights:
    """Return the part of Σ_xy b that earlier terms account for: finished ones, and those before it in its group."""
    by_finished = earlier.a @ (earlier.d[:, None] * (earlier.b.T @ group.b))
    by_group = group.a @ namespace(group).triu(group.d[:, None] * (group.b.T @ group.b), 1)
    return by_finished + by_group
