"""A model's heads: the linear maps from its outputs to canonical scores, and from those to predictions.

The projection to the scores comes from a `Solution`. The other maps are regressions on the scores and on the features
of Z, and `_build` makes them all from one set of moments. Those moments are taken from the solver's own where it has
any, and otherwise from a pass over the rows.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

import numpy as np
from jax.typing import DTypeLike
from scipy import sparse

from jaxcca._core.arrays import astype, formula, hstack, namespace
from jaxcca._core.batch import MAX_COLUMNS, Batch
from jaxcca._core.memory import release
from jaxcca._core.types import Dense, Matrix, Pair, Vector
from jaxcca.data.inputs import Inputs
from jaxcca.linalg import Affine
from jaxcca.linear._base import Solution
from jaxcca.linear._solution import ScoreMoments, Structure
from jaxcca.stats.covariances import column_means, inverse_sqrt, nonzero, standardizer
from jaxcca.stats.scatter import Columns, Scatter, Standardized
from jaxcca.stats.whitening import (
    NULL,
    ManyLevels,
    cross_covariance,
    least_squares,
    orthonormalizer,
    regression,
    residuals,
)


class Head(NamedTuple):
    """One view's maps. The last three are for partial models, and "features" are the model's features of Z."""

    scores: Affine  # outputs -> scores
    other: Affine  # scores -> the other views, side by side
    explained: Affine | None = None  # features -> the part of the scores that Z explains
    other_given: Affine | None = None  # [scores, features] -> the other views
    direct: Affine | None = None  # [the encoder's inputs, features] -> scores, if those beat the scores of the outputs

    @formula("dtype")
    def transform(self, outputs: Matrix, features: Dense | None, factors: Vector | None, dtype: DTypeLike) -> Dense:
        """Return the scores, less what any `features` explain, and with each component times any `factors`."""
        scores = self.scores(outputs)
        if features is not None and self.explained:
            scores = scores - self.explained(features)
        with np.errstate(over="ignore"):  # the caller checks for overflow, and names the row
            if factors is not None:
                scores = scores * factors
            return astype(scores, dtype)

    @formula("columns", "dtype")
    def predict(self, outputs: Matrix, features: Dense | None, columns: range, dtype: DTypeLike) -> Dense:
        """Return the prediction of some `columns` of the other views."""
        scores = self.scores(outputs)
        if features is not None and self.other_given:
            predicted = self.other_given(hstack([scores, features]))
        else:
            predicted = self.other(scores)
        return astype(predicted[:, columns.start : columns.stop], dtype)


def _build(
    projection: Affine, moments: Standardized, with_targets: Callable[[Dense], Dense], target_mean: Vector
) -> Head:
    """Return a head, from the `moments` of [scores, features] and their covariance with the views to predict.

    `with_targets` takes weights on those columns, and gives the covariance of the weighted sums with the targets.
    Weighing first keeps float32 products accurate where features of Z nearly repeat each other.
    """
    xp = namespace(moments)
    mean, scale, correlation = moments
    k = projection.weights.shape[1]
    precision = scale[:, None] * least_squares(correlation, xp.eye(len(correlation))) * scale
    slopes = with_targets(precision)
    on_everything = Affine(mean, slopes, target_mean)
    has_features = len(correlation) > k
    if not has_features:
        return Head(projection, on_everything)
    # The regression on the scores alone is that on both, at the features which the scores predict.
    deviation = (scale > 0) / nonzero(scale)
    typical = scale[:k, None] * least_squares(correlation[:k, :k], correlation[:k]) * deviation
    on_scores = Affine(mean[:k], typical.astype(slopes.dtype) @ slopes, target_mean)
    return Head(projection, on_scores, explained=moments.regression(k), other_given=on_everything)


def _scores_beside_features(of_scores: Dense, with_features: Dense, features: Standardized) -> Standardized:
    """Return the moments of [scores, features], from the scores' covariance with themselves and with the features."""
    xp = namespace(of_scores, features)
    k = len(of_scores)
    return Standardized(
        xp.concatenate([xp.zeros(k), features.mean]),
        xp.concatenate([xp.ones(k), features.scale]),
        xp.block([[of_scores, with_features], [with_features.T, features.correlation]]),
    )


@formula("columns")
def from_scatter(projections: tuple[Affine, ...], moments: Standardized, columns: Columns) -> tuple[Head, ...]:
    """Return the heads from the joint moments of all the columns. If none are `targets`, the views are predicted."""
    xp = namespace(moments)
    mean, scale, correlation = moments
    deviation = (scale > 0) / nonzero(scale)
    z = slice(columns.given.start, columns.given.stop)
    features = Standardized(mean[z], scale[z], correlation[z, z])

    def head(view: int, projection: Affine) -> Head:
        span = slice(columns.views[view].start, columns.views[view].stop)
        others = [other for j, other in enumerate(columns.targets or columns.views) if j != view]
        targets = np.concatenate(others)
        weights = deviation[span, None] * projection.weights
        with_columns = weights.T @ correlation[span]  # of the scores with every standardised column
        joint = _scores_beside_features(with_columns[:, span] @ weights, with_columns[:, z], features)
        cross = xp.vstack([with_columns, correlation[z]])[:, targets]
        cross = cross * deviation[targets] / nonzero(joint.scale)[:, None]
        return _build(projection, joint, lambda sums: sums.T @ cross, mean[targets])

    return tuple(itertools.starmap(head, enumerate(projections)))


def from_moments(projections: tuple[Affine, ...], moments: ScoreMoments) -> tuple[Head, ...]:
    """Return the heads from what the iterative solver knows: the covariances of the columns with the scores."""
    features = moments.given
    if features is None:
        features = Standardized(np.zeros(0), np.zeros(0), np.zeros((0, 0)))
    # The slopes are as large as the weights, so float32 stays float32.
    dtype = np.result_type(*(projection.weights for projection in projections))

    def head(view: int, projection: Affine) -> Head:
        of_scores = projection.weights.T @ moments.with_scores[view][view]
        with_features = projection.weights.T @ moments.with_given[view]
        joint = _scores_beside_features(of_scores, with_features, features)
        others = [other for other in range(len(projections)) if other != view]
        cross = np.block([[moments.with_scores[other][view], moments.with_given[other]] for other in others])
        cross /= nonzero(joint.scale)
        target_mean = np.concatenate([projections[other].mean for other in others])
        return _build(projection, joint, lambda sums: (cross @ sums).T.astype(dtype), target_mean)

    return tuple(itertools.starmap(head, enumerate(projections)))


def seldom_paired(rows: Batch, n_components: int) -> tuple[Pair, ...]:
    """Return the pairs of views that have too few rows in common for a regression on this many scores."""
    if rows.present is None:
        return ()
    pairs = itertools.permutations(range(len(rows.views)), 2)
    return tuple(pair for pair in pairs if rows.n_paired(*pair) <= 2 * n_components)


@formula("seldom")
def from_rows(
    solution: Solution, outputs: Batch, targets: tuple[Matrix, ...], seldom: tuple[Pair, ...]
) -> tuple[Head, ...]:
    """Return the heads by regressions on the rows.

    The `targets` are the views as the user passed them. They may be sparse, or too wide to have a covariance.
    `seldom` has the pairs of views that too few rows have in common.
    """
    xp = namespace(solution, outputs, targets)
    # The slopes of a sparse view are as large as an embedding table.
    dtype = np.float32 if any(map(sparse.issparse, targets)) else np.float64
    has_many_levels = xp is np and ManyLevels.of(outputs.given) is not None

    def regress(view: int, to: int) -> Head:
        projection = solution.projections[view]
        weights = outputs.pair_weights(view, to)
        target = targets[to]
        if target.dtype.kind != "f":  # word numbers have no mean
            target = xp.zeros(target.shape)
        scores = projection(outputs.views[view], dtype)
        if has_many_levels and not sparse.issparse(target):
            return _without_covariance_of_given(projection, scores, outputs.given, target, weights)
        predictors = scores if outputs.given is None else xp.hstack([scores, outputs.given])
        moments = Scatter.of(Batch((predictors,), weights=weights)).standardized()

        def with_target(sums: Dense) -> Dense:
            return cross_covariance(Affine(moments.mean, sums)(predictors, dtype), target, weights)

        return _build(projection, moments, with_target, column_means(target, weights))

    heads = []
    for view, projection in enumerate(solution.projections):
        parts = []
        for to in range(len(targets)):
            if (view, to) in seldom:
                # This view's scores, shrunk by their correlations, stand for those of the view to predict.
                parts.append(_shrunk(regress(to, to), solution.correlations))
            elif to != view:
                parts.append(regress(view, to))
        head = Head(projection, _side_by_side([part.other for part in parts]))
        if outputs.given is not None:
            on_all_its_rows = parts[0] if outputs.present is None else regress(view, view)
            other_given = _side_by_side([cast(Affine, part.other_given) for part in parts])
            head = head._replace(explained=on_all_its_rows.explained, other_given=other_given)
        heads.append(head)
        release()
    return tuple(heads)


def _without_covariance_of_given(
    projection: Affine, scores: Dense, given: Dense, target: Dense, weights: Vector | None
) -> Head:
    """Return a head for a Z with a label of many levels, which `regression` handles by each level's mean."""
    return Head(
        scores=projection,
        other=regression(target, scores, weights),
        explained=regression(scores, given, weights),
        other_given=regression(target, np.hstack([scores, given]), weights),
    )


def _shrunk(head: Head, correlations: Vector) -> Head:
    """Return the head with each score's slopes times its correlation. Those of the features are kept."""
    xp = namespace(head, correlations)

    def shrink(affine: Affine) -> Affine:
        factors = xp.concatenate([correlations, xp.ones(len(affine.weights) - len(correlations))])
        return affine._replace(weights=factors[:, None].astype(affine.weights.dtype) * affine.weights)

    other_given = None if head.other_given is None else shrink(head.other_given)
    return head._replace(other=shrink(head.other), other_given=other_given)


def _side_by_side(maps: Sequence[Affine]) -> Affine:
    """Join maps of the same input into one, whose output has all their columns."""
    if len(maps) == 1:
        return maps[0]
    xp = namespace(maps)
    mean = maps[0].mean
    offsets = [affine.offset + (mean - affine.mean) @ affine.weights for affine in maps]
    return Affine(mean, xp.hstack([affine.weights for affine in maps]), xp.concatenate(offsets))


def can_have_loadings(inputs: Inputs) -> bool:
    """Say whether the views are dense tables with no missing rows, and narrow enough for `loadings`."""
    is_whole = inputs.is_dense and inputs.rows.present is None
    return is_whole and not any(schema.shape or schema.width > MAX_COLUMNS for schema in inputs.schemas.views)


@formula()
def loadings(scores: Batch, views: Sequence[Dense]) -> Structure:
    """Return the correlations of the views' columns with the scores, and the scores' kurtosis.

    The rows of `scores` may have features of Z, and then each correlation is partial.
    """
    xp = namespace(scores, views)
    z = scores.given
    weights = scores.weights
    standard = xp.hstack(scores.views)
    standard -= column_means(standard, weights)
    if z is not None:
        standard = residuals(standard, z, weights)
    standard = standardizer(standard, weights)(standard)
    n_scores = standard.shape[1]
    basis = standard
    if z is not None:
        to_orthonormal, _ = orthonormalizer(z, weights)
        basis = xp.hstack([standard, to_orthonormal(z)])

    with_own = []
    with_others = []
    for view, x in enumerate(views):
        correlations = cross_covariance(basis, x, weights) * standardizer(x, weights).weights
        unexplained = 1 - xp.square(correlations[n_scores:]).sum(0)  # the share of each column that Z leaves
        partial = correlations[:n_scores] * inverse_sqrt(unexplained, NULL**0.5)
        by_view = xp.hsplit(partial.T.clip(-1, 1), len(views))
        with_own.append(by_view.pop(view))
        with_others.append(xp.stack(by_view).mean(0))
    fourth_moments = column_means(xp.square(standard * standard), weights)
    kurtosis = fourth_moments.reshape(len(views), -1).max(0)
    return Structure(loadings=tuple(with_own), cross_loadings=tuple(with_others), kurtosis=kurtosis)
