"""The correlations that a model gives on rows that it has not seen, which its summary leads with.

They take refits, so a plain `fit` only keeps what those need, and `summary` or `save` asks for them.
"""

import functools
import warnings
from collections.abc import Callable
from typing import cast

import jax
import numpy as np

from jaxcca import selection
from jaxcca._core import blas
from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.device_memory import size_of
from jaxcca._core.errors import DivergenceError, InputError, JaxccaWarning
from jaxcca.confounds.adjusting import dependence_of
from jaxcca.confounds.trial import Trial
from jaxcca.data import copies
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.fitting.assembling import with_diagnostics
from jaxcca.fitting.diagnostics import Assessment
from jaxcca.fitting.recipe import Split
from jaxcca.fitting.result import Fitted, with_findings
from jaxcca.fitting.scoring import head_inputs, score_rows, scores_of, with_features
from jaxcca.inference import influence
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.fold_terms import held_out_scores, leaves_out_a_level
from jaxcca.inference.folds import MARKED, Folds, Held, sums_of
from jaxcca.inference.ridges import folds_of, mean_held_out, tuning_scores
from jaxcca.linear._penalized import PenalizedModel, candidates, unpenalized
from jaxcca.stats.bases import regressors
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.whitening import regression

Refit = Callable[[Inputs], Fitted]

_ENOUGH_HELD = 200  # validation rows. With fewer, choosing the epoch by them inflates their correlation
_CHEAP_TRAINING = 1e10  # weights × rows × epochs
_FEW_ROWS = 5000  # with more, one fold says enough
_COPIED_BYTES = 2**25
_NAMED_COMPONENTS = 6
_MOST_SCORES = 2**20  # rows × components, from which the width of the intervals is judged


def by_folds(
    fitted: Fitted,
    inputs: Inputs,
    refit: Refit | None,
    seed: int,
    whole: Scatter | None = None,
    trial: Trial | None = None,
) -> Fitted:
    """The rows may be a sample of the `whole`."""
    total_weight = whole.size if whole else inputs.rows.total_weight
    fitted = with_diagnostics(fitted, sketch=copies.sketch(inputs.rows), total_weight=total_weight)
    fingerprint = None
    if size_of(inputs.rows) <= _COPIED_BYTES:  # the user may go on to change them
        inputs = inputs._replace(rows=_copied(inputs.rows))
    else:
        fingerprint = copies.fingerprint(inputs.rows)
    copy = fitted.replace()  # or it would keep itself alive

    def correlations(dependence: Dependence) -> Assessment:
        if fingerprint is not None and not np.array_equal(copies.fingerprint(inputs.rows), fingerprint):
            raise InputError("the arrays have been changed since the fit")
        folds = folds_of(inputs, dependence, seed)
        has_moments = inputs.is_dense and inputs.rows.present is None and copy.ranks is not None
        if isinstance(copy.model, PenalizedModel) and has_moments:
            assessment = _from_moments(copy, inputs, folds, dependence, seed, whole)
        else:
            assert refit
            assessment = _by_refits(copy, inputs, folds, dependence, refit)
        return assessment if whole else _with_influential_rows(assessment, copy, inputs)

    def assess() -> Assessment:
        with blas.threads_for(inputs.rows):
            dependence = dependence_of(copy, inputs)
            assessment = _or_why_not(functools.partial(correlations, dependence))
        is_classical = dependence.is_by_row and dependence.blocks is None
        return assessment.replace(withheld=None if is_classical else dependence.describe(), repeated=_repeated(trial))

    return with_findings(fitted, assess, trial.evidence if trial else None)


def of_stream(fitted: Fitted, whole: Scatter | None, sample: Inputs, size: int, seed: int) -> Fitted:
    if whole:
        return by_folds(fitted, sample, None, seed, whole)
    unknown = Assessment(None, "refits of a sparse or very wide stream would take long; score rows of your own")
    return with_diagnostics(fitted, assessment=unknown, sketch=copies.sketch(sample.rows), total_weight=size)


def of_training(fitted: Fitted, trial: Trial | None, split: Split, refit: Refit, seed: int) -> Fitted:
    """From the rows that `fit` held out; or by refits, where those are few and these are cheap."""
    (everything, seen, held, dependence), history = split, fitted.history
    count, evidence = held.rows.size if held else 0, trial.evidence if trial else None
    weights = sum(x.size for x in jax.tree.leaves(fitted.params))
    is_cheap = weights * everything.rows.size * (1 + len(history.loss if history else ())) < _CHEAP_TRAINING
    if count < _ENOUGH_HELD and is_cheap and everything.is_dense and not everything.on_disk:
        return by_folds(fitted, everything, refit, seed, trial=trial)
    sketch = None if everything.on_disk else copies.sketch(everything.rows)
    copy = with_diagnostics(fitted, sketch=sketch, total_weight=everything.rows.total_weight)
    fitted = copy.replace()
    if held is None or dependence is None:
        unknown = Assessment(None, "no rows were held out, and refits would take long", repeated=_repeated(trial))
        return with_findings(fitted, unknown, evidence)
    has_chosen = bool(history and history.loss and not fitted.diagnostics.fallback)
    method = f"on {count:,} rows that fit held out{', and chose the epoch by' * has_chosen}; {dependence.describe()}"
    is_tried = trial is not None and trial.first and trial.given[0].shape[1] == len(fitted.correlations)
    enough = int(np.clip(_COPIED_BYTES * held.rows.size // size_of(held.rows), 1024, selection.HEAD_ROWS))
    units = dependence.units if held.units is None and dependence.size == count else held.units
    parts = None if is_tried else (seen.rows.host_sample(enough), _copied(to_host(held.rows))._replace(groups=units))
    is_small = everything.is_dense and not everything.on_disk and size_of(everything.rows) <= _COPIED_BYTES
    training = everything._replace(rows=_copied(everything.rows)) if is_small else None

    def assess() -> Assessment:
        scores = _with_new_head(copy, *parts) if parts else cast(Trial, trial).held
        pairs = copy.model.pairs(copy.n_views)
        among = Dependence(scores.size, None if scores.groups is None else renumbered(scores.groups))
        rho = Held(sums_of(scores, pairs), None, None).correlations()
        reach = influence.reach(scores, pairs, among)
        assessment = Assessment.of(rho, reach, method).replace(repeated=_repeated(trial))
        return _with_influential_rows(assessment, copy, training) if training else assessment

    return with_findings(fitted, functools.partial(_or_why_not, assess), evidence)


def _repeated(trial: Trial | None) -> np.ndarray | None:
    return None if trial is None else trial.repeated


def _from_moments(
    fitted: Fitted, inputs: Inputs, folds: Folds, dependence: Dependence, seed: int, whole: Scatter | None
) -> Assessment:
    model, rows = cast(PenalizedModel, fitted.model), with_features(fitted, inputs.rows)
    if whole is None and len(candidates(model)) > 1 and not folds.are_small:
        rho = _tuned_in_each(model, inputs, rows, folds, dependence, seed)
    elif whole is None and fitted.terms and leaves_out_a_level(fitted, inputs, folds):
        rho = Held.stack(held_out_scores([model], fitted, inputs, folds)).by_fold(folds).mean(0)[0]
    else:
        rho = mean_held_out([model], rows, folds, whole)[0]
    # Sums of products keep no single rows. So take scores whose regression on Z has not seen their own row.
    picked = copies.spaced(rows.size, _MOST_SCORES // len(rho) if dependence.is_by_row else rows.size)
    scores = score_rows(fitted, inputs.rows.take(picked))
    basis = regressors(None if rows.given is None else to_host(rows.take(picked).given), len(picked))
    leverage = np.square(basis).sum(1, keepdims=True).clip(max=1 - 1e-4)
    return _of_folds(rho, scores.map(lambda x: x / (1 - leverage)), picked, folds, dependence, fitted)


def _with_influential_rows(assessment: Assessment, fitted: Fitted, inputs: Inputs) -> Assessment:
    scores, (i, j) = score_rows(fitted, inputs.rows), fitted.model.pairs(fitted.n_views)[0]
    numbers = np.arange(scores.size) if inputs.kept is None else inputs.kept
    found = []
    for k in range(min(len(fitted.correlations), _NAMED_COMPONENTS)):
        rows, without = influence.influential_rows(
            scores.views[i][:, k], scores.views[j][:, k], scores.pair_weights(i, j)
        )
        found += [(k + 1, without, tuple(numbers[rows].tolist()))] if len(rows) else []
    named = () if inputs.labels is None else sorted({row for *_, rows in found for row in rows})
    labels = tuple((row, str(inputs.labels[row])) for row in named if str(inputs.labels[row]) != str(row))
    return assessment.replace(influential=tuple(found), labels=labels)


def _copied(rows: Rows) -> Rows:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else x.copy(), rows)


def _with_new_head(fitted: Fitted, seen: Rows, held: Rows) -> Rows:
    """Score the held-out rows by a head that has not seen them, as the fitted one has."""
    seen, held = (to_host(head_inputs(fitted, rows)) for rows in (seen, held))
    projections, scores = selection.checked_head(fitted.model, seen).projections, []
    for view, (project, x) in enumerate(zip(projections, seen.views, strict=True)):
        scores.append(project(held.views[view]))
        if seen.given is not None:
            scores[-1] -= regression(project(x), seen.given, seen.pair_weights(view, view))(held.given)
    return held._replace(views=tuple(scores), given=None)


def _or_why_not(assess: Callable[[], Assessment]) -> Assessment:
    with warnings.catch_warnings(action="ignore", category=JaxccaWarning):  # the fit itself has given them
        try:
            return assess()
        except (InputError, DivergenceError) as error:
            return Assessment(None, str(error).partition(";")[0])


def _tuned_in_each(
    model: PenalizedModel, inputs: Inputs, rows: Rows, folds: Folds, dependence: Dependence, seed: int
) -> np.ndarray:
    """Choose the setting inside each fold, or the figure would be the best of several."""
    family, each = candidates(model), []
    batches = [family] if len(set(map(unpenalized, family))) == 1 else [[member] for member in family]
    for fold, (is_seen, _) in enumerate(folds.masks()):
        seen = np.flatnonzero(is_seen)
        inner_folds = folds_of(inputs.take(seen), dependence.take(seen), seed)
        scores = np.hstack([tuning_scores(mean_held_out(batch, rows.take(seen), inner_folds)) for batch in batches])
        outer = Folds(rows.size, [folds.left_out[fold]], [folds.scored[fold]])
        each.append(mean_held_out([family[int(scores.argmax())]], rows, outer)[0])
    return np.mean([rho[: min(map(len, each))] for rho in each], 0)


def _by_refits(fitted: Fitted, inputs: Inputs, folds: Folds, dependence: Dependence, refit: Refit) -> Assessment:
    if inputs.rows.size > _FEW_ROWS and not folds.are_small:
        folds = Folds(folds.n_rows, folds.left_out[:1], folds.scored[:1])
    size, model, each, scores = folds.n_rows - max(map(len, folds.left_out)), fitted.model, [], []
    marked = inputs.rows.take(slice(MARKED))
    for (seen, _), scored in zip(folds.masks(), folds.scored, strict=True):
        other = refit(inputs.take(np.flatnonzero(seen)[:size]))  # of one size, so that they share their programs
        rows = inputs.rows.take(scored)
        scores.append(score_rows(other, rows))
        sums = sums_of(scores[-1], model.pairs(fitted.n_views))
        each.append(Held(sums, scores_of(other, marked)[1][0] if folds.are_small else np.zeros((0, sums.shape[-1])), 0))
    count = min(held.sums.shape[-1] for held in each)  # a Bayesian model prunes its own
    held = Held.stack(Held(sums[..., :count], marks[:, :count], 0) for sums, marks, _ in each)
    scores = [part._replace(views=tuple(x[:, :count] for x in part.views)) for part in scores]
    pooled = jax.tree.map(lambda *parts: np.concatenate(parts), *scores)
    return _of_folds(held.by_fold(folds).mean(0), pooled, np.concatenate(folds.scored), folds, dependence, fitted)


def _of_folds(
    rho: np.ndarray, scores: Rows, rows: np.ndarray, folds: Folds, dependence: Dependence, fitted: Fitted
) -> Assessment:
    """The `scores` are of these `rows`. Folds train on each other's rows, which about doubles the variance."""
    scored, count = sum(map(len, folds.scored)), len(fitted.correlations)
    among = Dependence(len(rows), renumbered(dependence.units[rows]))
    reach = influence.reach(scores, fitted.model.pairs(fitted.n_views), among)
    reach *= np.sqrt(len(rows) / scored * (2 if folds.size > 1 else 1))
    method = f"in {folds.size} folds" if folds.size > 1 else f"on {scored:,} rows, of a fit to the others"
    rho, reach = (np.pad(x[:count], (0, max(count - len(x), 0)), constant_values=np.nan) for x in (rho, reach))
    return Assessment.of(rho, reach, f"{method}; {dependence.describe()}")
