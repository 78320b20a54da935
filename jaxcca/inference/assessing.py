"""The correlations that a fitted model gives on rows that it has not seen, which its summary leads with.

They take refits, so a plain `fit` only keeps what those need. The work is done when `summary` or `save` first asks.
`fit` ends in one of three functions here: `by_folds` for a linear model, `of_stream`, or `of_training`.
"""

import functools
import warnings
from collections.abc import Callable

import jax
import numpy as np

from jaxcca import selection
from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import blas_threads_for
from jaxcca._core.errors import DivergenceError, InputError, JaxccaWarning
from jaxcca._core.memory import size_of
from jaxcca._core.model import Model
from jaxcca._core.types import RowNumbers
from jaxcca.confounds.adjusting import Trial, dependence_of
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.data.tables import screening
from jaxcca.data.tables.screening import spaced
from jaxcca.fitting.diagnostics import Assessment
from jaxcca.fitting.planning import Split
from jaxcca.fitting.result import Fitted, with_diagnostics, with_findings
from jaxcca.fitting.scoring import head_inputs, score_rows, scores_of, with_features
from jaxcca.inference.correlations import (
    MARKED_ROWS,
    SHARED_ROWS_FACTOR,
    HeldOut,
    correlations_of,
    influential_rows,
    jackknife_reach,
    sums_of,
)
from jaxcca.inference.cross_fitting import features_by_fold, mean_held_out, run_folds
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.folds import Folds, make_folds
from jaxcca.inference.ridges import best_by_folds
from jaxcca.linear._base import PenalizedModel, candidates
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.whitening import regression, regressors

Refit = Callable[[Inputs], Fitted]  # it repeats the whole fit on other rows

_ENOUGH_HELD = 200  # validation rows. With fewer, choosing the epoch by them inflates their correlation
_CHEAP_TRAINING = 1e10  # weights × rows × epochs, which five refits take seconds over
_FEW_ROWS = 5000  # with more, one fold says enough
_COPIED_BYTES = 2**25  # of rows that are copied, in case the user changes them before the summary
_LEAST_HEAD_ROWS = 1024  # that are kept to fit a new head, however many bytes they take
_NAMED_COMPONENTS = 6  # for which a summary names the rows that they rest on
_MOST_SCORES = 2**20  # rows × components, from which the width of the intervals is judged
_MOST_LEVERAGE = 1 - 1e-4  # a row that Z fits exactly would divide by 0


def by_folds(
    fitted: Fitted,
    inputs: Inputs,
    refit: Refit | None,
    seed: int,
    whole: Scatter | None = None,
    trial: Trial | None = None,
) -> Fitted:
    """Return the model, ready to cross-validate itself on these rows. They may be a sample of a `whole` stream."""
    total_weight = whole.size if whole else inputs.rows.total_weight
    fitted = with_diagnostics(fitted, sketch=screening.sketch(inputs.rows), total_weight=total_weight)
    fingerprint = None
    if size_of(inputs.rows) <= _COPIED_BYTES:
        inputs = inputs._replace(rows=_copy(inputs.rows))
    else:
        fingerprint = screening.fingerprint(inputs.rows)

    def cross_validate(dependence: Dependence) -> Assessment:
        if fingerprint is not None and not np.array_equal(screening.fingerprint(inputs.rows), fingerprint):
            raise InputError("the arrays have been changed since the fit")
        folds = make_folds(inputs, dependence, seed)
        are_whole_tables = inputs.is_dense and inputs.rows.present is None
        if isinstance(fitted.model, PenalizedModel) and are_whole_tables and fitted.ranks is not None:
            assessment = _by_linear_folds(fitted, inputs, folds, dependence, seed, whole)
        else:
            assert refit
            assessment = _by_refits(fitted, inputs, folds, dependence, refit)
        return assessment if whole else _with_influential_rows(assessment, fitted, inputs)

    @functools.cache
    def find_dependence() -> Dependence:
        with blas_threads_for(inputs.rows):
            return dependence_of(fitted, inputs)

    def assess() -> Assessment:
        dependence = find_dependence()
        with blas_threads_for(inputs.rows):
            assessment = _assess_or_explain(functools.partial(cross_validate, dependence))
        allows_classical_tests = dependence.is_by_row and dependence.blocks is None
        withheld = None if allows_classical_tests else dependence.describe()
        return assessment.replace(withheld=withheld, repeated=trial.repeated if trial else None)

    return with_findings(fitted, assess, trial.evidence if trial else None, find_dependence)


def of_stream(fitted: Fitted, whole: Scatter | None, sample: Inputs, size: int, seed: int) -> Fitted:
    """Return the model of a stream of `size` rows, ready to cross-validate a sample if the `whole` sums were kept."""
    if whole:
        return by_folds(fitted, sample, None, seed, whole)
    unknown = Assessment(None, "refits of a sparse or very wide stream would take long; score rows of your own")
    return with_diagnostics(fitted, assessment=unknown, sketch=screening.sketch(sample.rows), total_weight=size)


def of_training(fitted: Fitted, trial: Trial | None, split: Split, refit: Refit, seed: int) -> Fitted:
    """Return a trained model, ready to score the rows that `fit` held out; or to refit, if those are too few."""
    everything = split.everything
    n_held = split.held.rows.size if split.held else 0
    are_tables_in_memory = everything.is_dense and not everything.on_disk
    if n_held < _ENOUGH_HELD and are_tables_in_memory and _is_cheap_to_train(fitted, everything.rows.size):
        return by_folds(fitted, everything, refit, seed, trial=trial)

    sketch = None if everything.on_disk else screening.sketch(everything.rows)
    fitted = with_diagnostics(fitted, sketch=sketch, total_weight=everything.rows.total_weight)
    evidence = trial.evidence if trial else None
    if split.held is None or split.dependence is None:
        reason = "no rows were held out, and refits would take long"
        return with_findings(fitted, Assessment(None, reason, repeated=trial.repeated if trial else None), evidence)

    method = f"on {n_held:,} rows that fit held out"
    if fitted.history and fitted.history.loss and not fitted.diagnostics.fallback:
        method += ", and chose the epoch by"
    method += f"; {split.dependence.describe()}"
    held_out_scores = _held_out_scorer(fitted, trial, split.seen, split.held, split.dependence)
    training = None
    if are_tables_in_memory and size_of(everything.rows) <= _COPIED_BYTES:
        training = everything._replace(rows=_copy(everything.rows))

    def assess() -> Assessment:
        scores = held_out_scores()
        pairs = fitted.model.pairs(fitted.n_views)
        groups = None if scores.groups is None else renumbered(scores.groups)
        reach = jackknife_reach(scores, pairs, Dependence(scores.size, groups))
        assessment = Assessment.of(correlations_of(sums_of(scores, pairs)), reach, method)
        assessment = assessment.replace(repeated=trial.repeated if trial else None)
        return _with_influential_rows(assessment, fitted, training) if training else assessment

    of_training_rows = None if split.seen is everything else split.dependence  # or it is of the user's validation rows
    return with_findings(fitted, functools.partial(_assess_or_explain, assess), evidence, of_training_rows)


def _is_cheap_to_train(fitted: Fitted, n_rows: int) -> bool:
    """Say whether this fit could be repeated in each fold without keeping the user waiting."""
    n_weights = sum(x.size for x in jax.tree.leaves(fitted.params))
    n_epochs = len(fitted.history.loss) if fitted.history else 0
    return n_weights * n_rows * (1 + n_epochs) < _CHEAP_TRAINING


def _copy(rows: Batch) -> Batch:
    """Return rows that the user cannot change. JAX arrays need no copy for that."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else x.copy(), rows)


def _assess_or_explain(assess: Callable[[], Assessment]) -> Assessment:
    """Return the assessment, or one with no figures that says why it failed."""
    with warnings.catch_warnings(action="ignore", category=JaxccaWarning):  # the fit itself has given them
        try:
            return assess()
        except (InputError, DivergenceError) as error:
            return Assessment(None, str(error).partition(";")[0])


def _held_out_scorer(
    fitted: Fitted, trial: Trial | None, seen: Inputs, held: Inputs, dependence: Dependence
) -> Callable[[], Batch]:
    """Return a function that gives the held-out rows' scores. It keeps no more rows than it needs for that."""
    if trial is not None and trial.first and trial.given[0].shape[1] == len(fitted.correlations):
        return lambda: trial.held  # the check of Z has scored them already
    affordable_rows = _COPIED_BYTES * held.rows.size // size_of(held.rows)
    sample = seen.rows.host_sample(int(np.clip(affordable_rows, _LEAST_HEAD_ROWS, selection.HEAD_ROWS)))
    units = held.units
    if units is None and dependence.size == held.rows.size:  # the user passed them, and it is of them alone
        units = dependence.units
    held_rows = _copy(to_host(held.rows))._replace(groups=units)
    return functools.partial(_score_by_new_head, fitted, sample, held_rows)


def _score_by_new_head(fitted: Fitted, seen: Batch, held: Batch) -> Batch:
    """Return the held-out rows' scores given Z, by a head that has not seen them. The fitted head has."""
    seen = to_host(head_inputs(fitted, seen))
    held = to_host(head_inputs(fitted, held))
    views = []
    for view, project in enumerate(selection.checked_head(fitted.model, seen).projections):
        scores = project(held.views[view])
        if seen.given is not None:
            explained = regression(project(seen.views[view]), seen.given, seen.pair_weights(view, view))
            scores -= explained(held.given)
        views.append(scores)
    return held._replace(views=tuple(views), given=None)


def _by_linear_folds(
    fitted: Fitted, inputs: Inputs, folds: Folds, dependence: Dependence, seed: int, whole: Scatter | None
) -> Assessment:
    """Cross-validate a penalised linear model of dense views, which needs no whole `fit` in each fold."""
    assert isinstance(fitted.model, PenalizedModel)
    rows = with_features(fitted, inputs.rows)
    if whole is not None:
        (rho,) = mean_held_out([fitted.model], rows, folds, whole=whole)
    elif len(candidates(fitted.model)) > 1 and not folds.are_small:
        rho = _nested_correlations(candidates(fitted.model), inputs, rows, folds, dependence, seed)
    else:
        (rho,) = mean_held_out([fitted.model], rows, folds, features=features_by_fold(fitted, inputs, folds))

    # The folds keep no single row's scores, which the intervals need. So take the whole fit's, and scale them to what
    # a regression on Z that had not seen their own row would leave.
    picked = spaced(rows.size, _MOST_SCORES // len(rho) if dependence.is_by_row else rows.size)
    z = None if rows.given is None else to_host(rows.take(picked).given)
    leverage = np.square(regressors(z, len(picked))).sum(1, keepdims=True).clip(max=_MOST_LEVERAGE)
    scores = score_rows(fitted, inputs.rows.take(picked)).map(lambda x: x / (1 - leverage))
    return _with_intervals(fitted, rho, folds, scores, dependence.units[picked], dependence)


def _nested_correlations(
    models: list[PenalizedModel], inputs: Inputs, rows: Batch, folds: Folds, dependence: Dependence, seed: int
) -> np.ndarray:
    """Return a tuned model's mean held-out correlations, with the choice among the `models` repeated in each fold.

    Without that, the figure would be the best of several, and too high.
    """
    by_fold = []
    for fold, (seen, _) in enumerate(folds.splits()):
        inner_folds = make_folds(inputs.take(seen), dependence.take(seen), seed)
        best = best_by_folds(models, rows.take(seen), inner_folds)
        by_fold.append(mean_held_out([best], rows, folds.only(fold))[0])
    count = min(map(len, by_fold))
    return np.mean([rho[:count] for rho in by_fold], 0)


def _by_refits(fitted: Fitted, inputs: Inputs, folds: Folds, dependence: Dependence, refit: Refit) -> Assessment:
    """Cross-validate any model, by repeating its whole fit in each fold."""
    if inputs.rows.size > _FEW_ROWS and not folds.are_small:
        folds = folds.only(0)
    marked = inputs.rows.take(slice(MARKED_ROWS))
    fold_scores = []

    def fit_and_score(model: Model, seen: RowNumbers, scored: RowNumbers) -> HeldOut:
        other = refit(inputs.take(seen[: folds.least_seen]))  # fits of one size share their compiled programs
        scores = score_rows(other, inputs.rows.take(scored))
        fold_scores.append(scores)
        sums = sums_of(scores, model.pairs(fitted.n_views))
        if not folds.are_small:  # only folds that are pooled need marks
            return HeldOut(sums, np.zeros((0, sums.shape[-1])))
        _, marked_scores = scores_of(other, marked)
        return HeldOut(sums, marked_scores[0])

    held_out = HeldOut.stack(run_folds([fitted.model], inputs.rows, folds, refit=fit_and_score))
    (rho,) = held_out.correlations(pooled=folds.are_small).mean(0)
    common = [scores.map(lambda x: x[:, : len(rho)]) for scores in fold_scores]
    pooled = jax.tree.map(lambda *parts: np.concatenate(parts), *common)
    return _with_intervals(fitted, rho, folds, pooled, dependence.units[np.concatenate(folds.scored)], dependence)


def _with_intervals(
    fitted: Fitted, rho: np.ndarray, folds: Folds, scores: Batch, units: np.ndarray, dependence: Dependence
) -> Assessment:
    """Return the folds' correlations with intervals, whose width comes from some rows' `scores` and their `units`."""
    n_scored = sum(map(len, folds.scored))
    reach = jackknife_reach(scores, fitted.model.pairs(fitted.n_views), Dependence(len(units), renumbered(units)))
    reach *= np.sqrt(len(units) / n_scored)
    method = f"on {n_scored:,} rows, of a fit to the others"
    if folds.size > 1:
        reach *= np.sqrt(SHARED_ROWS_FACTOR)
        method = f"in {folds.size} folds"

    def for_every_component(values: np.ndarray) -> np.ndarray:
        values = values[: len(fitted.correlations)]
        return np.pad(values, (0, len(fitted.correlations) - len(values)), constant_values=np.nan)

    return Assessment.of(for_every_component(rho), for_every_component(reach), f"{method}; {dependence.describe()}")


def _with_influential_rows(assessment: Assessment, fitted: Fitted, inputs: Inputs) -> Assessment:
    """Add the few training rows that any leading component rests on, by the user's numbers and labels."""
    scores = score_rows(fitted, inputs.rows)
    i, j = fitted.model.pairs(fitted.n_views)[0]
    user_numbers = np.arange(scores.size) if inputs.kept is None else inputs.kept
    influential = []
    for k in range(min(len(fitted.correlations), _NAMED_COMPONENTS)):
        rows, without = influential_rows(scores.views[i][:, k], scores.views[j][:, k], scores.pair_weights(i, j))
        if len(rows):
            influential.append((k + 1, without, tuple(user_numbers[rows].tolist())))
    labels = []
    if inputs.labels is not None:
        named = sorted({row for _, _, numbers in influential for row in numbers})
        labels = [(row, str(inputs.labels[row])) for row in named if str(inputs.labels[row]) != str(row)]
    return assessment.replace(influential=tuple(influential), labels=tuple(labels))
