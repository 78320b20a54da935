"""The last stage of `fit`: networks or the closed form, by held-out rows."""

import functools
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np

from jaxcca import selection
from jaxcca._core import memory
from jaxcca._core.arrays import formula, hstack, to_host, working_dtype
from jaxcca._core.batch import Rows
from jaxcca._core.types import Vector
from jaxcca.confounds.adjusting import adjusted
from jaxcca.confounds.leaks import MIN_ROWS
from jaxcca.confounds.splines import Terms
from jaxcca.confounds.trial import Trial
from jaxcca.data.inputs import Inputs
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.assembling import assemble, with_diagnostics
from jaxcca.fitting.closed_form import heads_of
from jaxcca.fitting.finishing import networks_of
from jaxcca.fitting.heads import Head
from jaxcca.fitting.loadings import are_tables, structure_of
from jaxcca.fitting.preparing import prepare, with_curves
from jaxcca.fitting.recipe import Recipe
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import scores_of
from jaxcca.linear._base import LinearModel, Solution, Structure
from jaxcca.linear.invariant import for_use_with_given
from jaxcca.stats.affine import Affine
from jaxcca.train.history import History
from jaxcca.train.loop import Run
from jaxcca.transforms.transform import Transform, Transforms, step_of

Candidate = Callable[..., Fitted]  # it fits its last linear stage to some inputs, and takes `is_final`

_FEW_NUMBERS = 3  # columns of Z. With no more, the search covers nearly any smooth function of them
_FREE = 0.1  # the share of a score that Z may predict, for `transform` to do without Z
# The held-out rows pick the model and also test it. So the closed form gets this share of a test's level, and every
# rival that might have been kept shares the rest.
_FIRST_SHARE = 0.95


def too_few_rows(recipe: Recipe, transforms: Transforms) -> str | None:
    """Why networks are not worth a trial, if they are not and the closed form may stand in for them."""
    if recipe.options.of_training or not _may_fall_back(recipe, transforms):
        return None
    size, needed = recipe.split.seen.rows.size, max(1000, 10 * max(_white_widths(transforms)))
    return f"{size:,} training rows are too few for networks, which need {needed:,}" if size < needed else None


def _may_fall_back(recipe: Recipe, transforms: Transforms) -> bool:
    """If the user has left the encoders to `fit`, and the views are whitened, wide enough and in memory."""
    is_allowed = recipe.model.traits.falls_back and not recipe.split.seen.on_disk
    return is_allowed and min(_white_widths(transforms)) >= recipe.model.n_components


def _white_widths(transforms: Transforms) -> list[int]:
    affines = (step_of(transform, Affine) for transform in transforms.views)
    return [affine.weights.shape[1] if affine and affine.weights.ndim == 2 else 0 for affine in affines]


def conclude(recipe: Recipe, transforms: Transforms, run: Run | None) -> tuple[Fitted, Trial | None]:
    """Return the model, and its trial on the held-out rows if it had one.

    With no `run` there is only the closed form.
    """
    memory.release()
    trials: list[Trial | None] = []

    def choose(curves: Transform | None) -> Fitted:
        fitted, trial = _chosen(recipe, transforms, run, curves)
        trials.append(trial)
        return fitted

    fitted = choose(None)
    if recipe.split.everything.rows.groups is None and recipe.options.monitor != "retrieval":  # or Z is no confound
        had_search = bool(run and recipe.model.traits.closed_form and not fitted.diagnostics.fallback)
        fitted = adjusted(fitted, choose, recipe.split.everything, had_search)
    if (trial := trials[-1]) is not None and fitted.diagnostics.is_free:
        fitted = with_diagnostics(fitted, is_free=bool(trial.leaks[0].max() <= _FREE))
    return fitted, trial


def _chosen(
    recipe: Recipe, transforms: Transforms, run: Run | None, curves: Transform | None
) -> tuple[Fitted, Trial | None]:
    networks = run and functools.partial(networks_of, run, transforms, curves=curves)
    model = cast(LinearModel, recipe.model.traits.closed_form)
    free = functools.partial(_closed_form, model, transforms, curves, False)
    if not recipe.is_checked:
        return (networks or free)(recipe.split.everything), None

    tries = run.schedule.epochs + 1 if run else 1  # any of its epochs may have been kept
    has_held = recipe.split.held is not None and recipe.split.held.rows.size >= MIN_ROWS
    if networks and not (has_held and _may_fall_back(recipe, transforms)):
        fitted, trial = _best(recipe, networks, [], level=1 / tries, rival_level=0)
    else:
        rivals = [*([networks] if networks else []), functools.partial(_closed_form, model, transforms, curves, True)]
        fitted, trial = _best(recipe, free, rivals, _FIRST_SHARE, (1 - _FIRST_SHARE) / (tries + 1))
    if isinstance(recipe.model, DeepModel) and not isinstance(fitted.model, DeepModel):
        reason = "networks did no better on the held-out rows" if run else too_few_rows(recipe, transforms)
        fitted = _as_encoders(fitted, recipe, run.progress.history if run else History(), reason)
    return fitted, trial


def _best(
    recipe: Recipe, first: Candidate, rivals: Sequence[Candidate], level: float, rival_level: float
) -> tuple[Fitted, Trial | None]:
    """Fit all the rows with the first rival that beats the `first` candidate and leaks no more, or else with that."""
    everything, seen, held, _ = recipe.split
    if held is None or held.rows.size < MIN_ROWS:
        fitted = first(everything)
        return fitted, Trial(fitted, everything) if everything.rows.size >= MIN_ROWS else None

    is_final = seen is everything
    winner, kept, rows = first, first(seen, is_final=is_final), to_host(held.rows)
    trial = Trial(kept, seen, held, level)
    for rival in rivals:
        other = rival(seen, is_final=is_final)
        if not selection.beats(scores_of(other, rows)[1], scores_of(kept, rows)[1]):
            continue
        challenge = Trial(other, seen, held, rival_level)
        if not challenge.leaks.any() or challenge.leaks.max() < trial.leaks.max():  # or it gained by the confound
            winner, kept, trial = rival, other, challenge
            break
    return kept if is_final else winner(everything), trial


def _closed_form(
    model: LinearModel,
    transforms: Transforms,
    curves: Transform | None,
    with_given: bool,
    inputs: Inputs,
    is_final: bool = True,
) -> Fitted:
    """If `with_given`, it may have second encoders, for when `transform` gets Z. They need a Z of few numbers."""
    rows, schema = (
        with_curves(prepare(inputs.rows, transforms, inputs), inputs.rows.given, curves),
        inputs.schemas.given,
    )
    solution = model.solve(rows)
    direct: Sequence[Affine | None] = [None] * len(rows.views)
    if with_given and schema and len(schema.numbers()) <= _FEW_NUMBERS:
        terms = step_of(transforms.given, Terms)
        n_linear = schema.width if terms is None else len(terms.kept)
        solution, direct = for_use_with_given(model, rows, solution, n_linear) or (solution, direct)
    if is_final and are_tables(inputs):
        maps, structure = _heads_and_structure(solution.projections, solution.correlations, direct, rows, inputs.rows)
        solution = solution._replace(structure=structure)
    else:
        maps = heads_of(solution, rows, inputs.rows)
    heads = zip(maps, direct, strict=True)
    return assemble(model, solution, inputs.schemas, transforms, tuple(h._replace(direct=d) for h, d in heads), curves)


@formula()
def _heads_and_structure(
    projections: tuple[Affine, ...], correlations: Vector, direct: Sequence[Affine | None], rows: Rows, tables: Rows
) -> tuple[tuple[Head, ...], Structure]:
    """On a device this is one program."""
    each = zip(projections, direct, rows.views, strict=True)
    scores = tuple(second(hstack([x, rows.given])) if second else first(x) for first, second, x in each)
    heads = heads_of(Solution(projections, correlations), rows, tables)
    return heads, structure_of(rows._replace(views=scores), tables.views)


def _as_encoders(linear: Fitted, recipe: Recipe, history: History, reason: str | None) -> Fitted:
    """The closed form as a deep model whose MLPs have no hidden layer, so that training can go on from it."""
    params, heads, dtype = {}, [], working_dtype(recipe.split.everything.rows.views)
    for view, head in enumerate(linear.heads):
        mean, weights, _ = head.scores
        params[f"view{view}"] = {"network": {"Dense_0": {"kernel": jax.device_put(weights.astype(dtype))}}}
        heads.append(head._replace(scores=Affine(mean @ weights, np.eye(weights.shape[1]))))
    model = recipe.model.replace(hidden=(), linear_start=False)
    fitted = linear.replace(model=model, params=params, heads=tuple(heads))
    return with_diagnostics(fitted, history=history, fallback=reason)
