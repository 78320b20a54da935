"""The engine of cross-validation: fit without each fold in turn, and score the fold.

`cross_validate`, `tune`, a fit's summary, its choice of a ridge and the bootstrap all call `run_folds`. Any model can
be fitted afresh in each fold. Linear models of dense views get the same result sooner: from moments where that suits
them (`fold_moments.py`), and otherwise by giving the fold's rows no weight (`reweighting.py`).
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from jaxcca._core.arrays import namespace, to_host
from jaxcca._core.batch import MIN_NEW_ROWS, Batch
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.model import Model
from jaxcca._core.types import Dense, RowNumbers, Vector
from jaxcca.confounds.formula import parse
from jaxcca.confounds.terms import Covariates
from jaxcca.data.inputs import Inputs
from jaxcca.fitting.result import Fitted
from jaxcca.inference import fold_moments
from jaxcca.inference.correlations import MARKED_ROWS, HeldOut, sums_of
from jaxcca.inference.dependence import Codes
from jaxcca.inference.fold_moments import Solved
from jaxcca.inference.folds import Folds
from jaxcca.inference.reweighting import refit_weighted
from jaxcca.linear._base import PenalizedModel, Solution
from jaxcca.linear._solution import require_ranks
from jaxcca.stats.covariances import indicators, weighted
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.whitening import least_squares, regression

T = TypeVar("T")
Refit = Callable[[Model, RowNumbers, RowNumbers], T]  # it fits a model to the first rows, and judges it on the second
FoldFeatures = Callable[[RowNumbers], Dense]  # from the rows that a fold is fitted to, to every row's features of Z

# More folds than these would take hours, and are more likely a slip.
_MOST_FOLDS_FROM_MOMENTS = 20_000
_MOST_REFITS = 1000


def run_folds(
    models: Sequence[Any],
    rows: Batch,
    folds: Folds,
    *,
    refit: Refit[HeldOut] | None = None,
    features: FoldFeatures | None = None,
    whole: Scatter | None = None,
) -> Iterator[HeldOut]:
    """Yield each fold's held-out sums, with a first axis for the models.

    Args:
        models: Unless there is a `refit`, penalised linear models that differ only in their penalties.
        rows: Their views, and Z as they regress on it.
        folds: The rows to leave out and to score.
        refit: How to fit and score any other model.
        features: How each fold builds its own features of Z, if it must. See `features_by_fold`.
        whole: The sums of a stream, of which the rows are a sample. Each fold is then fitted to all the rest of it.
    """
    if refit is not None:
        yield from map(HeldOut.stack, refit_folds(models, folds, refit))
    elif features is not None:
        on_host = to_host(rows)
        for fold, (seen, _) in enumerate(folds.splits()):
            yield from run_folds(models, on_host._replace(given=features(seen)), folds.only(fold))
    else:
        for held_out, ranks in _solve_folds(models, rows, folds, whole):
            require_ranks(ranks.min(0).tolist(), models[0].n_components, rows.given is not None)
            yield held_out


def mean_held_out(models: Sequence[Any], rows: Batch, folds: Folds, **options: Any) -> np.ndarray:
    """Return the mean held-out correlations, models × components. The `options` are those of `run_folds`.

    A fold has fewer rows than all, so its rank may be lower. Then there are only as many components as that allows.
    """
    try:
        held_out = HeldOut.stack(run_folds(models, rows, folds, **options))
    except RankError as error:
        if not error.limit:
            raise
        smaller = [model.replace(n_components=error.limit) for model in models]
        return mean_held_out(smaller, rows, folds, **options)
    return held_out.correlations(pooled=folds.are_small).mean(0)


def refit_folds(models: Sequence[Model], folds: Folds, refit: Refit[T]) -> Iterator[list[T]]:
    """Yield, for each fold, what `refit` finds of each model."""
    _require_fold_count(folds, _MOST_REFITS)
    for seen, scored in folds.splits():
        yield [refit(model, seen, scored) for model in models]


def _require_fold_count(folds: Folds, most: int) -> None:
    if folds.size > most:
        raise InputError(
            f"{folds.size:,} folds are over the limit of {most:,} for this model and these rows; use folds=10"
        )


def _solve_folds(
    models: Sequence[PenalizedModel], rows: Batch, folds: Folds, whole: Scatter | None
) -> Iterator[Solved]:
    """Solve the folds of linear models from moments if that suits them, and otherwise by weights."""
    if whole is not None or fold_moments.suits(models[0], rows, folds):
        _require_fold_count(folds, _MOST_FOLDS_FROM_MOMENTS)
        return fold_moments.solve_folds(models, rows, folds, whole)
    _require_fold_count(folds, _MOST_REFITS)
    weights = np.ones(rows.size) if rows.weights is None else rows.weights
    weightings = (
        (np.where(folds.mask(left_out), 0, weights), np.where(folds.mask(scored), weights, 0))
        for left_out, scored in zip(folds.left_out, folds.scored, strict=True)
    )
    return refit_weighted(models, rows, weightings, folds.size, _score_weighted)


def _score_weighted(model: PenalizedModel, solution: Solution, rows: Batch, scoring_weights: Vector) -> Solved:
    """Return the sums of the held-out scores given Z. The weights of the `rows` are those of the fold's fit."""
    scores = [project(x) for project, x in zip(solution.projections, rows.views, strict=True)]
    xp = namespace(scores)
    if rows.given is not None:
        side_by_side = xp.hstack(scores)
        side_by_side -= regression(side_by_side, rows.given, rows.weights)(rows.given)
        side_by_side = _without_new_offsets(side_by_side, rows, scoring_weights)
        scores = xp.split(side_by_side, len(scores), axis=1)
    sums = sums_of(Batch(tuple(scores), weights=scoring_weights), model.pairs(len(scores)))
    return HeldOut(sums, scores[0][:MARKED_ROWS]), xp.asarray(solution.ranks)


def _without_new_offsets(scores: Dense, rows: Batch, scoring_weights: Vector) -> Dense:
    """Take off an offset for each column of Z that was constant in the fit, if it marks enough of the scored rows."""
    xp = namespace(scores, rows)
    seen_row = rows.given[rows.weights.argmax()]
    marks = (rows.given != seen_row).astype(float)
    is_new = (rows.weights @ marks == 0) & ((scoring_weights > 0) @ marks >= MIN_NEW_ROWS)
    marks = marks[:, is_new] if xp is np else xp.where(is_new, marks, 0)  # a traced shape cannot change
    if not marks.size:
        return scores
    shares = weighted(marks, scoring_weights / scoring_weights.sum())
    return scores - marks @ least_squares(shares.T @ marks, shares.T @ scores)


def features_by_fold(fitted: Fitted | None, inputs: Inputs, folds: Folds) -> FoldFeatures | None:
    """Return how each fold builds the fit's terms of Z from its own rows, or None if the fit's features will serve.

    They serve unless a fold holds all the rows of some level. That level must get the others' common slope, and not
    the slope that the whole fit gave it.
    """
    if fitted is None or not fitted.terms:
        return None
    coded_levels = _coded_levels(fitted, inputs)
    if not any(_leaves_out_a_level(folds, levels) for levels in (*inputs.label_codes(), *coded_levels)):
        return None

    z = to_host(inputs.rows.given)
    schema = inputs.schemas.flat[-1]
    terms = parse(fitted.terms, schema, fitted.model.traits.spline_dof)
    offsets = [indicators(levels).toarray() for levels in coded_levels]

    def features(seen: RowNumbers) -> Dense:
        scaling, expansion = Covariates(z[seen], schema).features(terms).steps
        added = expansion.replace(kept=())(scaling(z))
        return np.hstack([z[:, list(expansion.kept)], *offsets, added])

    return features


def _coded_levels(fitted: Fitted, inputs: Inputs) -> list[Codes]:
    """Return each row's level, for each column of numbers in Z that a term takes for labels."""
    if fitted.diagnostics.codes is None:
        return []
    z = to_host(inputs.rows.given)
    columns = np.unique(fitted.diagnostics.codes[:, 0]).astype(int)
    return [np.unique(z[:, column], return_inverse=True)[1] for column in columns]


def _leaves_out_a_level(folds: Folds, levels: Codes) -> bool:
    """Say whether some fold holds all the rows of one of these levels, and they are enough to be scored."""
    counts = np.bincount(levels)
    is_common = counts >= MIN_NEW_ROWS
    absent_counts = (np.bincount(levels[left_out], minlength=len(counts)) for left_out in folds.left_out)
    return any((is_common & (absent == counts)).any() for absent in absent_counts)
