"""Correlations of held-out scores, how sure each one is, and the few rows that it may rest on.

A correlation is kept as six sums over the rows, of 1, f, g, f², g² and fg. Sums can be added to pool folds, subtracted
to leave a unit out, and found from moments with no pass over the rows.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.typing import ArrayLike
from scipy import special

from jaxcca._core.arrays import namespace
from jaxcca._core.batch import Batch
from jaxcca._core.types import AnyArray, Pair, RowNumbers, Vector
from jaxcca.inference.dependence import Dependence
from jaxcca.stats.covariances import column_correlations, indicators, inverse_sqrt, nonzero, standardizer, weighted

ScoreSums = Float[AnyArray, "*leading pairs 6 components"]

N_SUMS = 6
MARKED_ROWS = 64  # their scores are enough to tell a component's sign
SHARED_ROWS_FACTOR = 2  # folds train on each other's rows, which about doubles the variance of their mean
_ROUNDING = 1e-12  # a smaller share of a mean square is no variance, and a correlation this near to 1 is 1
_FISHER_DOF = 3  # the variance of Fisher's z is 1 / (rows - this)

_MOST_SUSPECTS = 5  # rows that a component may be said to rest on
_ROWS_PER_SUSPECT = 8  # so that the other rows can show what is usual
_CHANCE = 0.001  # that some row of normal scores counts as outlying
_LEAST_FALL = 0.1  # in a correlation, that is worth telling of


class HeldOut(NamedTuple):
    """What is kept of a fold's held-out scores. Those of several folds and models have first axes for them.

    Attributes:
        sums: For each pair of views, the six sums of each component.
        marks: The first view's scores of a few rows that are the same in every fold. They tell a component's sign.
    """

    sums: ScoreSums
    marks: Float[AnyArray, "*leading rows components"]

    @classmethod
    def stack(cls, parts: Iterable["HeldOut"]) -> "HeldOut":
        """Join the parts on a new first axis, with the components that all have. A Bayesian model prunes its own."""
        parts = list(parts)
        count = min(part.sums.shape[-1] for part in parts)
        sums = np.stack([part.sums[..., :count] for part in parts])
        marks = np.stack([part.marks[..., :count] for part in parts])
        return cls(sums, marks)

    def pooled_correlations(self) -> Float[np.ndarray, "models components"]:
        """Return the correlations of all the folds' rows, with each component turned to agree with the first fold's."""
        agreement = (self.marks * self.marks[0]).sum(-2)
        signs = np.where(agreement < 0, -1, 1)[..., None, None, :]
        powers = np.array([0, 1, 1, 0, 0, 0])[:, None]  # only the sums of f and of g change sign
        return correlations_of((self.sums * signs**powers).sum(0))

    def correlations(self, pooled: bool) -> Float[np.ndarray, "folds models components"]:
        """Return each fold's correlations; or if they are to be `pooled`, those of all the rows, as of one fold."""
        return self.pooled_correlations()[None] if pooled else correlations_of(self.sums)


def sums_of(scores: Batch, pairs: Sequence[Pair]) -> ScoreSums:
    """Return the weighted sums of each pair of views' scores, over the rows that have both."""
    xp = namespace(scores)
    sums = []
    for i, j in pairs:
        terms = xp.stack(_terms(scores.views[i], scores.views[j]))
        weights = scores.pair_weights(i, j)
        sums.append(terms.sum(1) if weights is None else weights @ terms)
    return xp.stack(sums)


def _terms(f: AnyArray, g: AnyArray) -> list[AnyArray]:
    """Return what each row adds to the six sums."""
    return [namespace(f).ones_like(f), f, g, f * f, g * g, f * g]


def correlations_of(sums: ScoreSums) -> Float[np.ndarray, "*leading components"]:
    """Return each component's correlation, as a mean over the pairs of views that have any rows."""
    weight, *totals = np.moveaxis(np.asarray(sums), -2, 0)
    f, g, ff, gg, fg = (total / nonzero(weight) for total in totals)
    scale_f = inverse_sqrt(ff - f * f, _ROUNDING * ff)
    scale_g = inverse_sqrt(gg - g * g, _ROUNDING * gg)
    rho = ((fg - f * g) * scale_f * scale_g).clip(-1, 1)
    has_rows = weight > 0
    return np.where(has_rows, rho, 0).sum(-2) / nonzero(has_rows.sum(-2))


def fisher(correlations: ArrayLike) -> np.ndarray:
    """Return Fisher's z of each correlation. It is finite even for 1."""
    return np.arctanh(np.clip(correlations, -1 + _ROUNDING, 1 - _ROUNDING))


def jackknife_reach(scores: Batch, pairs: Sequence[Pair], dependence: Dependence, level: float = 0.95) -> np.ndarray:
    """Return how far each correlation's interval reaches on Fisher's scale, by leaving out one unit at a time.

    That holds for any weights, tails and groups. The reach is never less than that of independent, normal rows.
    """
    members = indicators(dependence.units).T
    n_units = members.shape[0]
    variances = []
    for component in range(scores.views[0].shape[1]):  # one at a time, to spare memory
        by_pair = []
        for i, j in pairs:
            terms = np.stack(_terms(scores.views[i][:, component], scores.views[j][:, component]), 1, dtype=float)
            by_pair.append(members @ weighted(terms, scores.pair_weights(i, j)))
        by_unit = np.stack(by_pair, 1)[..., None]
        without_each = fisher(correlations_of(by_unit.sum(0) - by_unit))
        variances.append((n_units - 1) * without_each.var())
    normal_variance = 1 / max(scores.size - _FISHER_DOF, 1)
    quantile = special.stdtrit(dependence.dof, (1 + level) / 2)
    return quantile * np.sqrt(np.maximum(variances, normal_variance))


def influential_rows(f: Vector, g: Vector, weights: Vector | None) -> tuple[RowNumbers, float]:
    """Return the few rows that make the correlation of two scores, and the correlation without them.

    There are none unless they lie farther out than normal rows would, and the correlation falls far without them.
    """
    size = len(f)
    weights = np.ones(size) if weights is None else weights / weights[weights > 0].mean()
    pair = np.column_stack([f, g])
    pair = standardizer(pair, weights)(pair)
    contributions = pair.prod(1) * weights
    suspects = np.argsort(-contributions)[: min(_MOST_SUSPECTS, size // _ROWS_PER_SUSPECT)]

    others = np.delete(pair, suspects, 0)
    distances = abs(pair[suspects] - others.mean(0)) / nonzero(others.std(0))
    limit = -special.stdtrit(max(len(others) - 1, 1), _CHANCE / size)
    outliers = np.sort(suspects[(distances > limit).all(1)])

    rest = np.delete(np.arange(size), outliers)
    whole = column_correlations(pair[:, :1], pair[:, 1:], weights)[0]
    without = column_correlations(pair[rest, :1], pair[rest, 1:], weights[rest])[0]
    if whole - without <= _LEAST_FALL:
        outliers = outliers[:0]
    return outliers, float(without)
