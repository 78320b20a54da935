"""The correlations that a model gives on rows that it has not seen, which its summary leads with.

They take refits, so a plain `fit` only keeps what those need, and `summary` or `save` asks for them.
"""

import functools
import warnings
from collections.abc import Callable

import jax
import numpy as np

from jaxcca import selection
from jaxcca._core.batch import Rows
from jaxcca._core.errors import DivergenceError, InputError, JaxccaWarning
from jaxcca._fit.adjusting import dependence_of
from jaxcca._fit.assembling import with_diagnostics
from jaxcca._fit.diagnostics import Assessment
from jaxcca._fit.recipe import Split
from jaxcca._fit.result import Fitted, assess_later
from jaxcca._fit.ridges import folds_of, mean_held_out, tuning_scores
from jaxcca._fit.scoring import features_of, head_inputs, scores_of
from jaxcca._formulas.moments import standardizer
from jaxcca._formulas.scatter import Scatter
from jaxcca._formulas.whitening import regression
from jaxcca._inputs import copies
from jaxcca._inputs.inputs import Inputs
from jaxcca._resampling.dependence import Dependence
from jaxcca._resampling.folds import MARKED, Folds, Held, sums_of
from jaxcca._resampling.sample import Sample
from jaxcca._runtime.arrays import to_host
from jaxcca._runtime.device_memory import size_of
from jaxcca.linear._penalized import PenalizedModel, candidates, unpenalized

Refit = Callable[[Inputs], Fitted]

_ENOUGH_HELD = 200  # validation rows. With fewer, choosing the epoch by them inflates their correlation
_CHEAP_TRAINING = 1e10  # weights × rows × epochs
_FEW_ROWS = 5000  # with more, one fold says enough
_COPIED_BYTES = 2**25


def by_folds(fitted: Fitted, inputs: Inputs, refit: Refit | None, seed: int, whole: Scatter | None = None) -> Fitted:
    """The rows may be a sample of the `whole`."""
    sketch = copies.sketch(inputs.rows)
    fitted = with_diagnostics(fitted, sketch=sketch, total_weight=whole.size if whole else inputs.rows.total_weight)
    if is_small := size_of(inputs.rows) <= _COPIED_BYTES:  # the user may go on to change them
        inputs = inputs._replace(rows=_copied(inputs.rows))
    model, copy = fitted.model, fitted.replace()  # or it would keep itself alive

    def correlations(dependence: Dependence) -> Assessment:
        if not is_small and not np.array_equal(copies.sketch(inputs.rows), sketch):
            raise InputError("the arrays have been changed since the fit")
        folds = folds_of(inputs, dependence, seed)
        if isinstance(model, PenalizedModel) and inputs.is_dense and inputs.rows.present is None:
            rows = inputs.rows
            rows = rows if rows.given is None else rows._replace(given=features_of(copy, rows.given))
            if whole is None and len(candidates(model)) > 1 and not folds.are_small:
                rho = _tuned_in_each(model, inputs, rows, folds, seed)
            else:
                rho = mean_held_out([model], rows, folds, whole)[0]
            return _of_folds(rho, _as_if_held_out(copy, inputs), folds, dependence, copy)
        assert refit
        return _by_refits(copy, inputs, folds, dependence, refit)

    def assess() -> Assessment:
        dependence = dependence_of(copy, inputs)
        is_classical = dependence.is_by_row and dependence.spread is None
        assessment = _or_why_not(functools.partial(correlations, dependence))
        return assessment.replace(withheld=None if is_classical else dependence.describe())

    assess_later(fitted, assess)
    return fitted


def of_stream(fitted: Fitted, whole: Scatter, sample: Inputs, seed: int) -> Fitted:
    return by_folds(fitted, sample, None, seed, whole)


def of_training(fitted: Fitted, split: Split, refit: Refit, seed: int) -> Fitted:
    """From the rows that `fit` held out; or by refits, where those are few and these are cheap."""
    (everything, seen, held, dependence), history = split, fitted.history
    count, evidence = held.rows.size if held else 0, fitted.diagnostics.evidence
    weights = sum(x.size for x in jax.tree.leaves(fitted.params))
    is_cheap = weights * everything.rows.size * (1 + len(history.loss if history else ())) < _CHEAP_TRAINING
    if count < _ENOUGH_HELD and is_cheap and everything.is_dense and not everything.on_disk:
        return by_folds(fitted, everything, refit, seed)
    sketch = None if everything.on_disk else copies.sketch(everything.rows)
    copy = with_diagnostics(fitted, sketch=sketch, total_weight=everything.rows.total_weight)
    fitted = copy.replace()
    if held is None or dependence is None:
        assess_later(fitted, lambda: Assessment(None, "no rows were held out, and refits would take long"))
        return fitted
    has_chosen = bool(history and history.loss and not fitted.diagnostics.fallback)
    method = f"on {count:,} rows that fit held out{', and chose the epoch by' * has_chosen}; {dependence.describe()}"
    size = count * dependence.effective_size / dependence.size
    if evidence and evidence.p is not None and len(evidence.correlation) == len(fitted.correlations):
        assess_later(fitted, functools.partial(Assessment.of, evidence.correlation, size, method))
        return fitted
    enough = int(np.clip(_COPIED_BYTES * held.rows.size // size_of(held.rows), 1024, selection.HEAD_ROWS))
    parts = seen.rows.host_sample(enough), _copied(to_host(held.rows))
    assess_later(fitted, lambda: _or_why_not(lambda: Assessment.of(_with_new_head(copy, *parts), size, method)))
    return fitted


def _copied(rows: Rows) -> Rows:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else x.copy(), rows)


def _with_new_head(fitted: Fitted, seen: Rows, held: Rows) -> np.ndarray:
    """The fitted one has seen the held-out rows."""
    seen, held = (to_host(head_inputs(fitted, rows)) for rows in (seen, held))
    projections, scores = selection.checked_head(fitted.model, seen).projections, []
    for view, (project, x) in enumerate(zip(projections, seen.views, strict=True)):
        scores.append(project(held.views[view]))
        if seen.given is not None:
            scores[-1] -= regression(project(x), seen.given, seen.pair_weights(view, view))(held.given)
    return Held(sums_of(held._replace(views=tuple(scores)), fitted.model.pairs(len(scores))), None, None).correlations()


def _or_why_not(assess: Callable[[], Assessment]) -> Assessment:
    with warnings.catch_warnings(action="ignore", category=JaxccaWarning):  # the fit itself has given them
        try:
            return assess()
        except (InputError, DivergenceError) as error:
            return Assessment(None, str(error).partition(";")[0])


def _tuned_in_each(model: PenalizedModel, inputs: Inputs, rows: Rows, folds: Folds, seed: int) -> np.ndarray:
    """Or its figure would be the best of several."""
    family, each = candidates(model), []
    batches = [family] if len(set(map(unpenalized, family))) == 1 else [[member] for member in family]
    for fold, (is_seen, _) in enumerate(folds.masks()):
        inner = inputs.take(seen := np.flatnonzero(is_seen))
        inner_folds = folds_of(inner, Dependence.of(inner), seed)
        scores = np.hstack([tuning_scores(mean_held_out(batch, rows.take(seen), inner_folds)) for batch in batches])
        outer = Folds(rows.size, [folds.left_out[fold]], [folds.scored[fold]])
        each.append(mean_held_out([family[int(scores.argmax())]], rows, outer)[0])
    return np.mean([rho[: min(map(len, each))] for rho in each], 0)


def _as_if_held_out(fitted: Fitted, inputs: Inputs) -> Rows:
    """Scores whose regression on Z has not seen their own row, since sums of products keep no single rows."""
    sample = Sample.of(inputs, functools.partial(features_of, fitted))
    leverage = np.square(sample.basis).sum(1, keepdims=True).clip(max=1 - 1e-4)
    return Rows(tuple(x / (1 - leverage) for x in scores_of(fitted, inputs.rows.take(sample.rows))[1]))


def _by_refits(fitted: Fitted, inputs: Inputs, folds: Folds, dependence: Dependence, refit: Refit) -> Assessment:
    if inputs.rows.size > _FEW_ROWS and not folds.are_small:
        folds = Folds(folds.n_rows, folds.left_out[:1], folds.scored[:1])
    size, model, each, scores = folds.n_rows - max(map(len, folds.left_out)), fitted.model, [], []
    marked = inputs.rows.take(slice(MARKED))
    for (seen, _), scored in zip(folds.masks(), folds.scored, strict=True):
        other = refit(inputs.take(np.flatnonzero(seen)[:size]))  # of one size, so that they share their programs
        rows = inputs.rows.take(scored)
        scores.append(to_host(rows._replace(views=tuple(scores_of(other, rows)[1]), given=None)))
        sums = sums_of(scores[-1], model.pairs(fitted.n_views))
        each.append(Held(sums, scores_of(other, marked)[1][0] if folds.are_small else np.zeros((0, sums.shape[-1])), 0))
    count = min(held.sums.shape[-1] for held in each)  # a Bayesian model prunes its own
    held = Held.stack(Held(sums[..., :count], marks[:, :count], 0) for sums, marks, _ in each)
    scores = [part._replace(views=tuple(x[:, :count] for x in part.views)) for part in scores]
    pooled = jax.tree.map(lambda *parts: np.concatenate(parts), *scores)
    return _of_folds(held.by_fold(folds).mean(0), pooled, folds, dependence, fitted)


def _of_folds(rho: np.ndarray, scores: Rows, folds: Folds, dependence: Dependence, fitted: Fitted) -> Assessment:
    """Folds train on each other's rows, which about doubles the variance of their mean."""
    scored, count = sum(map(len, folds.scored)), len(fitted.correlations)
    size = scored * dependence.effective_size / dependence.size / (2 if folds.size > 1 else 1)
    method = f"in {folds.size} folds" if folds.size > 1 else f"on {scored:,} rows, of a fit to the others"
    tails = np.mean([_tail_factor(scores, *pair) for pair in fitted.model.pairs(fitted.n_views)], 0).clip(1)
    rho, tails = (np.pad(x[:count], (0, max(count - len(x), 0)), constant_values=np.nan) for x in (rho, tails))
    return Assessment.of(rho, size / tails, f"{method}; {dependence.describe()}")


def _tail_factor(scores: Rows, i: int, j: int) -> np.ndarray:
    """The variance of each correlation by its influence function, over that for normal scores.

    It is large where a few rows make the correlation, as do those whose Z is so far out that its effect is misjudged.
    """
    weights = scores.pair_weights(i, j)
    paired = slice(None) if weights is None or not weights.any() else weights > 0
    f, g = (standardizer(x)(x) for x in (scores.views[i][paired], scores.views[j][paired]))
    rho = (f * g).mean(0)
    return (f * g - rho * (f * f + g * g) / 2).var(0) / np.square(1 - rho**2).clip(1e-12)
