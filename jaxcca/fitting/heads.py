"""The last stage of every model: linear maps from its outputs to canonical scores, and on to predictions."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike
from scipy import sparse

from jaxcca._core.arrays import astype, formula, hstack, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.memory import release
from jaxcca._core.types import Dense, Matrix, Pair, Vector
from jaxcca.linear._base import ScoreMoments, Solution
from jaxcca.stats.affine import Affine
from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.scatter import Columns, Scatter, Standardized
from jaxcca.stats.sums import column_means, nonzero
from jaxcca.stats.whitening import cross_covariance, least_squares, regression


class Head(NamedTuple):
    """One view's maps. The last three are for partial models, where c is the model's features of Z."""

    scores: Affine  # outputs -> scores
    other: Affine  # scores -> the other views, side by side
    explained: Affine | None = None  # c -> the part of the scores that Z explains
    other_given: Affine | None = None  # [scores, c] -> the other views
    direct: Affine | None = None  # [the encoder's inputs, c] -> scores given Z, if they beat those of the outputs

    @formula("dtype")
    def transform(self, outputs: Matrix, features: Dense | None, factors: Vector | None, dtype: DTypeLike) -> Dense:
        scores = self.scores(outputs)
        if features is not None and self.explained:
            scores = scores - self.explained(features)
        with np.errstate(over="ignore"):
            return astype(scores if factors is None else scores * factors, dtype)

    @formula("columns", "dtype")
    def predict(self, outputs: Matrix, features: Dense | None, columns: range, dtype: DTypeLike) -> Dense:
        scores = self.scores(outputs)
        if features is not None and self.other_given:
            return astype(self.other_given(hstack([scores, features]))[:, columns.start : columns.stop], dtype)
        return astype(self.other(scores)[:, columns.start : columns.stop], dtype)


def _build(projection: Affine, moments: Standardized, covariance: Callable[[Dense], Dense], offset: Vector) -> Head:
    """From the `moments` of [scores, c], and the targets' mean.

    `covariance` takes weights on those columns, and gives the covariance of the weighted sums with the targets.
    Weighing first keeps float32 products accurate where features of Z nearly repeat each other.
    """
    (mean, scale, gram), k = moments, projection.weights.shape[1]
    xp = namespace(moments)
    slopes = covariance(scale[:, None] * least_squares(gram, xp.eye(len(gram))) * scale)
    if len(gram) == k:
        return Head(projection, Affine(mean, slopes, offset))
    deviation = (scale > 0) / nonzero(scale)
    # The regression on the scores alone is that on both, at the c which the scores predict.
    typical = scale[:k, None] * least_squares(gram[:k, :k], gram[:k]) * deviation
    other = Affine(mean[:k], typical.astype(slopes.dtype) @ slopes, offset)
    return Head(projection, other, moments.regression(k), Affine(mean, slopes, offset))


@formula("columns")
def from_scatter(projections: tuple[Affine, ...], moments: Standardized, columns: Columns) -> tuple[Head, ...]:
    """With no further pass over the rows. With no `targets` among the columns, the views are those."""
    (mean, scale, correlation), xp = moments, namespace(moments)
    deviation, z = (scale > 0) / nonzero(scale), slice(columns.given.start, columns.given.stop)

    def head(view: int, project: Affine) -> Head:
        span, k = slice(columns.views[view].start, columns.views[view].stop), project.weights.shape[1]
        targets = np.concatenate([other for j, other in enumerate(columns.targets or columns.views) if j != view])
        # The covariance of [scores, standardised c] with every standardised column.
        weights = deviation[span, None] * project.weights
        rows = xp.vstack([weights.T @ correlation[span], correlation[z]])
        joint = Standardized(
            xp.concatenate([xp.zeros(k), mean[z]]),
            xp.concatenate([xp.ones(k), scale[z]]),
            xp.hstack([rows[:, span] @ weights, rows[:, z]]),
        )
        cross = rows[:, targets] * deviation[targets] / nonzero(joint.scale)[:, None]
        return _build(project, joint, lambda sums: sums.T @ cross, mean[targets])

    return tuple(itertools.starmap(head, enumerate(projections)))


def from_moments(projections: tuple[Affine, ...], moments: ScoreMoments) -> tuple[Head, ...]:
    """With no further pass over the rows, on the host."""
    given = moments.given or Standardized(np.zeros(0), np.zeros(0), np.zeros((0, 0)))
    dtype = np.result_type(*(project.weights for project in projections))  # the slopes are as large as a table

    def head(view: int, project: Affine) -> Head:
        others, k = [other for other in range(len(projections)) if other != view], project.weights.shape[1]
        own, with_z = project.weights.T @ moments.with_scores[view][view], project.weights.T @ moments.with_given[view]
        joint = Standardized(
            np.concatenate([np.zeros(k), given.mean]),
            np.concatenate([np.ones(k), given.scale]),
            np.block([[own, with_z], [with_z.T, given.correlation]]),
        )
        cross = np.block([[moments.with_scores[other][view], moments.with_given[other]] for other in others])
        cross /= nonzero(joint.scale)
        offset = np.concatenate([projections[other].mean for other in others])
        return _build(project, joint, lambda sums: (cross @ sums).T.astype(dtype), offset)

    return tuple(itertools.starmap(head, enumerate(projections)))


def seldom_paired(rows: Rows, count: int) -> tuple[Pair, ...]:
    """The views that have too few rows in common for a regression on `count` scores."""
    pairs = itertools.permutations(range(len(rows.views)), 2)
    return tuple(pair for pair in pairs if rows.present is not None and rows.n_paired(*pair) <= 2 * count)


@formula("seldom")
def from_rows(
    solution: Solution, outputs: Rows, targets: tuple[Matrix, ...], seldom: tuple[Pair, ...]
) -> tuple[Head, ...]:
    """The `targets` are the views as the user passed them. They may be sparse, or too wide to have a covariance."""
    xp, k = namespace(solution, outputs, targets), len(solution.correlations)
    dtype = np.float32 if any(map(sparse.issparse, targets)) else np.float64  # the slopes are as large as a table
    has_many_levels = xp is np and ManyLevels.of(outputs.given) is not None

    def regress(view: int, to: int) -> Head:
        weights, target = outputs.pair_weights(view, to), targets[to]
        target = target if target.dtype.kind == "f" else xp.zeros(target.shape)  # word numbers have no mean
        predictors = solution.projections[view](outputs.views[view], dtype)
        if has_many_levels and not sparse.issparse(target):
            return _by_regressions(solution.projections[view], predictors, outputs.given, target, weights)
        predictors = predictors if outputs.given is None else xp.hstack([predictors, outputs.given])
        moments = Scatter.of(Rows((predictors,), weights=weights)).standardized()

        def covariance(sums: Dense) -> Dense:
            return cross_covariance(Affine(moments.mean, sums)(predictors, dtype), target, weights)

        return _build(solution.projections[view], moments, covariance, column_means(target, weights))

    def in_shared_space(to: int) -> Head:
        """A view's scores, shrunk by their correlations, stand for those of one that it is seldom paired with."""
        head = regress(to, to)

        def shrunk(affine: Affine) -> Affine:
            factors = xp.concatenate([solution.correlations, xp.ones(len(affine.weights) - k)])
            return affine._replace(weights=factors[:, None].astype(affine.weights.dtype) * affine.weights)

        return head._replace(other=shrunk(head.other), other_given=head.other_given and shrunk(head.other_given))

    heads = []
    for view, project in enumerate(solution.projections):
        others = (to for to in range(len(targets)) if to != view)
        parts = [in_shared_space(to) if (view, to) in seldom else regress(view, to) for to in others]
        head = Head(project, _side_by_side([part.other for part in parts]))
        if outputs.given is not None:
            explained = (parts[0] if outputs.present is None else regress(view, view)).explained
            head = head._replace(explained=explained, other_given=_side_by_side([part.other_given for part in parts]))
        heads.append(head)
        release()
    return tuple(heads)


def _by_regressions(project: Affine, scores: Dense, given: Dense, target: Dense, weights: Vector | None) -> Head:
    """With no covariance of Z."""
    other, other_given = (regression(target, x, weights) for x in (scores, np.hstack([scores, given])))
    return Head(project, other, regression(scores, given, weights), other_given)


def _side_by_side(maps: list) -> Affine:
    if len(maps) == 1:
        return maps[0]
    xp, mean = namespace(maps), maps[0].mean
    offsets = [affine.offset + (mean - affine.mean) @ affine.weights for affine in maps]
    return Affine(mean, xp.hstack([affine.weights for affine in maps]), xp.concatenate(offsets))
