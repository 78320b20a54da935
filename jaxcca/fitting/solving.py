"""The last stage of `fit`: solve the linear stage that every model ends in, and make a `Fitted` of it.

`conclude` solves each candidate, keeps the best by the held-out rows, and sees that Z has gone. Most models have one
candidate. The default DPCCA of tables has three: the closed form, its networks, and a closed form whose scores may use
Z. A rival replaces the closed form only if it is clearly better, and not by leaking Z.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import cast

import jax
import numpy as np
from scipy import sparse

from jaxcca import selection
from jaxcca._core import memory
from jaxcca._core.arrays import (
    formula,
    hstack,
    on_device,
    to_host,
    widest_float,
    working_dtype,
)
from jaxcca._core.batch import Batch, PerInput
from jaxcca._core.model import Model
from jaxcca._core.types import Matrix, Pair, Params, RowNumbers, Vector
from jaxcca.confounds.adjusting import Trial, adjusted
from jaxcca.confounds.leaks import MIN_ROWS
from jaxcca.confounds.terms import Terms
from jaxcca.data.inputs import Inputs, Schemas
from jaxcca.deep.base import DeepModel
from jaxcca.fitting import heads
from jaxcca.fitting.diagnostics import Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.fitting.planning import Recipe, Split, fit_transforms, is_solved_directly, rest_of_given
from jaxcca.fitting.result import Fitted, with_diagnostics
from jaxcca.fitting.scoring import prepare, scores_of, with_curves
from jaxcca.inference.ridges import with_ridge
from jaxcca.linalg import Affine
from jaxcca.linear._base import JointModel, LinearModel, PenalizedModel, Solution, candidates
from jaxcca.linear._joint import (
    Joint,
    cca_of_output_joint,
    cca_of_outputs,
    in_trained_order,
    require_finite_outputs,
    require_output_rank,
)
from jaxcca.linear._solution import Structure, checked_solution
from jaxcca.linear._spectral import allowed_passes
from jaxcca.linear.invariant import for_use_with_given
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.whitening import ManyLevels
from jaxcca.train.loop import Run
from jaxcca.train.validation import History, encode
from jaxcca.transforms.transform import Transform, Transforms, apply, identities, rounds_away, step_of

# It fits its last linear stage to some inputs. It also takes `is_final`, and skips the loadings if that is false.
Candidate = Callable[..., Fitted]

# With fewer training rows than either of these, networks only overfit.
_FEWEST_ROWS_FOR_NETWORKS = 1000
_FEWEST_ROWS_PER_COLUMN = 10
_NEGLIGIBLE_LEAK = 0.1  # the share of a score that Z may predict, for `transform` to do without Z
# The held-out rows pick the model and also test it. So the closed form gets this share of a test's level, and every
# rival that might have been kept shares the rest.
_CLOSED_FORM_LEVEL = 0.95

_CHUNK = 8192  # rows on disk that are encoded at once
_FEW_NUMBERS = 3  # columns of Z. With no more, the search covers nearly any smooth function of them


def too_few_rows(recipe: Recipe, transforms: Transforms) -> str | None:
    """Say why networks are not worth training, if they are not and the closed form may stand in for them."""
    if recipe.options.of_training or not _may_fall_back(recipe, transforms):
        return None
    size = recipe.split.seen.rows.size
    needed = max(_FEWEST_ROWS_FOR_NETWORKS, _FEWEST_ROWS_PER_COLUMN * max(_whitened_widths(transforms)))
    if size >= needed:
        return None
    return f"{size:,} training rows are too few for networks, which need {needed:,}"


def _may_fall_back(recipe: Recipe, transforms: Transforms) -> bool:
    """Say whether the user has left the encoders to `fit`, and the views are whitened, wide enough and in memory."""
    is_allowed = recipe.model.traits.falls_back and not recipe.split.seen.on_disk
    return is_allowed and min(_whitened_widths(transforms)) >= recipe.model.n_components


def _whitened_widths(transforms: Transforms) -> list[int]:
    """Return each view's number of columns after its whitening, or 0 if it is not whitened."""
    affines = (step_of(transform, Affine) for transform in transforms.views)
    return [affine.weights.shape[1] if affine and affine.weights.ndim == 2 else 0 for affine in affines]


def conclude(recipe: Recipe, transforms: Transforms, run: Run | None) -> tuple[Fitted, Trial | None]:
    """Return the fitted model, and its trial on the held-out rows if it had one. Without a `run` it is linear."""
    if run is not None:
        memory.release()
    trial: Trial | None = None

    def choose(curves: Transform | None) -> Fitted:
        nonlocal trial
        fitted, trial = _choose(recipe, transforms, run, curves)
        return fitted

    fitted = choose(None)
    if _checks_given(recipe):
        has_networks = run is not None and not fitted.diagnostics.fallback
        had_search = has_networks and recipe.model.traits.closed_form is not None
        fitted = adjusted(fitted, choose, recipe.split.everything, had_search)
    if trial is not None and fitted.diagnostics.is_free:
        leaks_without_given = trial.leaks[0]
        fitted = with_diagnostics(fitted, is_free=bool(leaks_without_given.max() <= _NEGLIGIBLE_LEAK))
    return fitted, trial


def _checks_given(recipe: Recipe) -> bool:
    """Say whether to look for what is left of Z. In retrieval it is no confound; and `splines=()` asks for lines."""
    if is_solved_directly(recipe.model):
        return recipe.model.traits.splines != ()
    return recipe.split.everything.rows.groups is None and recipe.options.monitor != "retrieval"


def _choose(
    recipe: Recipe, transforms: Transforms, run: Run | None, curves: Transform | None
) -> tuple[Fitted, Trial | None]:
    """Return the best candidate and its trial. Each also regresses on any further `curves` of Z."""
    split = recipe.split
    if is_solved_directly(recipe.model):
        return solve_linear(cast(LinearModel, recipe.model), split.everything, curves), None

    closed_form = cast(LinearModel, recipe.model.traits.closed_form)
    invariant: Candidate = functools.partial(solve_invariant, closed_form, transforms, curves=curves)
    networks: list[Candidate] = []
    if run is not None:
        networks.append(functools.partial(solve_networks, run, transforms, curves=curves))
    if not recipe.is_checked:
        only = networks[0] if networks else invariant
        return only(split.everything), None

    n_tries = run.schedule.epochs + 1 if run else 1  # any of its epochs may have been kept
    can_compare = split.held is not None and split.held.rows.size >= MIN_ROWS
    if networks and not (can_compare and _may_fall_back(recipe, transforms)):
        return _best(split, networks[0], [], level=1 / n_tries, rival_level=0)

    rivals: list[Candidate] = [*networks, functools.partial(invariant, may_use_given=True)]
    rival_level = (1 - _CLOSED_FORM_LEVEL) / (n_tries + 1)
    fitted, trial = _best(split, invariant, rivals, _CLOSED_FORM_LEVEL, rival_level)
    if isinstance(recipe.model, DeepModel) and not isinstance(fitted.model, DeepModel):
        reason = "networks did no better on the held-out rows" if run else too_few_rows(recipe, transforms)
        history = run.progress.history if run else History()
        fitted = with_diagnostics(_as_deep_model(fitted, recipe), history=history, fallback=reason)
    return fitted, trial


def _best(
    split: Split, first: Candidate, rivals: Sequence[Candidate], level: float, rival_level: float
) -> tuple[Fitted, Trial | None]:
    """Fit all the rows with the first rival that beats the `first` candidate and leaks no more, or else with that."""
    everything, seen, held, _ = split
    if held is None or held.rows.size < MIN_ROWS:
        fitted = first(everything)
        trial = Trial(fitted, everything) if everything.rows.size >= MIN_ROWS else None
        return fitted, trial

    is_final = seen is everything  # the validation rows are others, so there are no more rows to add
    held_rows = to_host(held.rows)
    winner = first
    fitted = first(seen, is_final=is_final)
    trial = Trial(fitted, seen, held, level)
    for rival in rivals:
        challenger = rival(seen, is_final=is_final)
        _, challenger_scores = scores_of(challenger, held_rows)
        _, scores = scores_of(fitted, held_rows)
        if not selection.beats(challenger_scores, scores):
            continue
        challenge = Trial(challenger, seen, held, rival_level)
        gained_by_leaking = challenge.leaks.any() and challenge.leaks.max() >= trial.leaks.max()
        if not gained_by_leaking:
            winner = rival
            fitted = challenger
            trial = challenge
            break
    if not is_final:
        fitted = winner(everything)
    return fitted, trial


def _as_deep_model(linear: Fitted, recipe: Recipe) -> Fitted:
    """Rewrite the closed form as a deep model whose MLPs have no hidden layer, so that training can go on from it."""
    dtype = working_dtype(recipe.split.everything.rows.views)
    params = {}
    heads = []
    for view, head in enumerate(linear.heads):
        mean, weights, _ = head.scores
        params[f"view{view}"] = {"network": {"Dense_0": {"kernel": jax.device_put(weights.astype(dtype))}}}
        centre_only = Affine(mean @ weights, np.eye(weights.shape[1]))
        heads.append(head._replace(scores=centre_only))
    model = recipe.model.replace(hidden=(), linear_start=False)
    return linear.replace(model=model, params=params, heads=tuple(heads))


# The candidates: a model in closed form, the closed form that networks compete with, and trained encoders.


def solve_linear(model: LinearModel, inputs: Inputs, curves: Transform | None = None) -> Fitted:
    """Fit a model in closed form to rows in memory. It regresses on any further `curves` of Z too."""
    rows = inputs.rows
    inliers = None
    chosen: LinearModel
    if isinstance(model, JointModel) and curves is None and _needs_only_moments(model, rows):
        chosen = with_ridge(model, inputs, rows)
        fitted = solve_moments(chosen, Scatter.of(rows), inputs.schemas)
    else:
        transforms = fit_transforms(model, inputs)
        prepared = with_curves(apply(transforms, rows), rows.given, curves)
        chosen = with_ridge(model, inputs, prepared)
        solution, inliers = solve_rows(chosen, prepared)
        is_text = solution.moments and any(schema.vocabulary for schema in inputs.schemas.views)
        if is_text or any(transform.steps for transform in transforms.views):
            solution = solution._replace(structure=Structure())  # the loadings are not of the user's columns
        if inliers is not None:
            prepared = prepared.take(inliers)
            rows = rows.take(inliers)
        fitted = assemble(chosen, solution, inputs.schemas, transforms, _heads_of(solution, prepared, rows), curves)
    if chosen is not model and len(candidates(cast(PenalizedModel, chosen))) > 1:
        fitted = with_diagnostics(fitted, chose_ridge=True)
    return with_valid_tests(fitted, weighted=rows.weights is not None or inliers is not None)


def _needs_only_moments(model: JointModel, rows: Batch) -> bool:
    """Say whether the covariance of the rows as they are is all that the model needs, and the cheapest way to it."""
    is_tall = not any(sparse.issparse(x) or x.shape[1] > rows.size for x in rows.matrices)
    has_terms = model.traits.splines or model.traits.terms
    if not is_tall or has_terms or rows.present is not None:
        return False
    return not allowed_passes(model, rows) and not ManyLevels.of(rows.given)


def solve_moments(model: JointModel, scatter: Scatter, schemas: Schemas, curves: Transform | None = None) -> Fitted:
    """Fit a model to the moments of its views and Z, with no pass over the rows."""
    moments = scatter.standardized()
    solution = model.solve_joint(Joint.from_moments(moments, scatter.columns, scatter.size))
    maps = heads.from_scatter(solution.projections, moments, scatter.columns)
    return assemble(model, solution, schemas, no_transforms(schemas), maps, curves)


def no_transforms(schemas: Schemas) -> Transforms:
    """Return transforms that leave each of these inputs as it is."""
    return identities(len(schemas.views), None if schemas.given is None else Transform())


def solve_rows(model: LinearModel, rows: Batch) -> tuple[Solution, RowNumbers | None]:
    """Return the solution for transformed rows, and the rows that it kept if it left any out."""
    is_inlier = model.inliers(rows)
    if is_inlier is None:
        return model.solve(rows), None
    inliers = None if is_inlier.all() else np.flatnonzero(is_inlier)
    solution = model.solve(rows if inliers is None else rows.take(inliers))
    return solution._replace(params={"inliers": is_inlier}), inliers


def _heads_of(solution: Solution, prepared: Batch, original: Batch) -> tuple[Head, ...]:
    """Return the heads of a solution for the `prepared` rows. They predict the views of the `original` rows."""
    are_untransformed = all(map(operator.is_, prepared.views, original.views))
    if solution.moments and are_untransformed:
        return heads.from_moments(solution.projections, solution.moments)
    if any(map(sparse.issparse, original.views)):
        prepared = to_host(prepared)
    bare = Solution(solution.projections, solution.correlations)
    seldom = heads.seldom_paired(original, len(solution.correlations))
    return heads.from_rows(bare, prepared, original.views, seldom)


def with_valid_tests(fitted: Fitted, weighted: bool) -> Fitted:
    """Drop the classical tests where they fail: they count each row once, and know nothing of tuning."""
    is_tuned = isinstance(fitted.model, PenalizedModel) and fitted.model.tuned
    if not weighted and not is_tuned:
        return fitted
    return with_diagnostics(fitted, structure=fitted.diagnostics.structure._replace(spectrum=None, sizes=None))


def solve_invariant(
    model: LinearModel,
    transforms: Transforms,
    inputs: Inputs,
    curves: Transform | None = None,
    is_final: bool = True,
    may_use_given: bool = False,
) -> Fitted:
    """Fit `InvariantCCA` to the transformed rows. A model that is only on trial, and not final, gets no loadings.

    With `may_use_given`, each view may get a second, `direct` encoder, for when `transform` is passed Z.
    """
    rows = with_curves(prepare(inputs.rows, transforms, inputs), inputs.rows.given, curves)
    solution = model.solve(rows)
    direct: Sequence[Affine | None] = [None] * len(rows.views)
    schema = inputs.schemas.given
    if may_use_given and schema and len(schema.numbers()) <= _FEW_NUMBERS:
        terms = step_of(transforms.given, Terms)
        n_linear = schema.width if terms is None else len(terms.kept)
        improved = for_use_with_given(model, rows, solution, n_linear)
        if improved is not None:
            solution, direct = improved
    if is_final and heads.can_have_loadings(inputs):
        maps, structure = _heads_and_loadings(solution.projections, solution.correlations, direct, rows, inputs.rows)
        solution = solution._replace(structure=structure)
    else:
        maps = _heads_of(solution, rows, inputs.rows)
    maps = tuple(head._replace(direct=encoder) for head, encoder in zip(maps, direct, strict=True))
    return assemble(model, solution, inputs.schemas, transforms, maps, curves)


@formula()
def _heads_and_loadings(
    projections: tuple[Affine, ...], correlations: Vector, direct: Sequence[Affine | None], rows: Batch, original: Batch
) -> tuple[tuple[Head, ...], Structure]:
    """Return both at once, so that on a device they are one program."""
    scores = []
    for project, encoder, x in zip(projections, direct, rows.views, strict=True):
        scores.append(project(x) if encoder is None else encoder(hstack([x, rows.given])))
    maps = _heads_of(Solution(projections, correlations), rows, original)
    return maps, heads.loadings(rows._replace(views=tuple(scores)), original.views)


def solve_networks(
    run: Run, transforms: Transforms, inputs: Inputs, curves: Transform | None = None, is_final: bool = True
) -> Fitted:
    """Fit the head of a run's best encoders. A model that is only on trial, and not final, gets no loadings."""
    if curves is None:
        curves = rest_of_given(run.model, inputs, transforms)
    return with_head(run.model, run.progress.best, transforms, run.progress.history, inputs, curves, is_final)


def with_head(
    model: DeepModel,
    params: Params,
    transforms: Transforms,
    history: History | None,
    inputs: Inputs,
    curves: Transform | None = None,
    is_final: bool = True,
) -> Fitted:
    """Return the fitted model of these encoders, by a linear CCA of their outputs."""
    rows = inputs.rows
    count = model.n_components
    pairs = tuple(model.pairs(len(rows.views)))

    def outputs_of(part: Batch) -> Batch:
        return with_curves(encode(model, params, prepare(part, transforms, inputs)), part.given, curves)

    if inputs.on_disk:
        outputs = None
        scatter = _moments_in_one_pass(outputs_of, rows)
        moments = scatter.standardized()
        joint = Joint.from_moments(moments, scatter.columns, scatter.size)
        solution = cca_of_output_joint(joint, count, pairs)
        if model.traits.distinct:
            solution = in_trained_order(joint, solution)
        maps = heads.from_scatter(solution.projections, moments, scatter.columns)
    else:
        outputs = outputs_of(rows)
        if any(map(sparse.issparse, rows.views)):
            outputs = to_host(outputs)
        memory.release()
        seldom = heads.seldom_paired(rows, count)
        has_loadings = is_final and heads.can_have_loadings(inputs)
        solution, maps = _solve_outputs(outputs, rows.views, count, pairs, seldom, model.traits.distinct, has_loadings)
    require_output_rank(count, min(jax.device_get(solution.ranks)), outputs)
    solution = checked_solution(solution, count)._replace(params=params)
    return assemble(model, solution, inputs.schemas, transforms, maps, curves, history)


def _moments_in_one_pass(outputs_of: Callable[[Batch], Batch], rows: Batch) -> Scatter:
    """Gather the joint moments of the encoders' outputs and of the views that they predict, a chunk at a time."""
    scatter = None
    for start in range(0, rows.size, _CHUNK):
        chunk = rows.take(np.arange(start, min(start + _CHUNK, rows.size)))
        outputs = outputs_of(chunk)
        require_finite_outputs(outputs)
        if scatter is None:
            scatter = Scatter(outputs, chunk.views)
        scatter.add(outputs, chunk.views)
    assert scatter is not None
    return scatter


@formula("count", "pairs", "seldom", "distinct", "has_loadings")
def _solve_outputs(
    outputs: Batch,
    targets: tuple[Matrix, ...],
    count: int,
    pairs: tuple[Pair, ...],
    seldom: tuple[Pair, ...],
    distinct: bool,
    has_loadings: bool,
) -> tuple[Solution, tuple[Head, ...]]:
    """Return the linear CCA of the encoders' outputs and its heads. On a device they are one program."""
    solution = cca_of_outputs(outputs, count, pairs, distinct)
    if not on_device(solution):
        require_output_rank(count, min(solution.ranks or ()))
    if has_loadings:
        scores = tuple(project(x) for project, x in zip(solution.projections, outputs.views, strict=True))
        solution = solution._replace(structure=heads.loadings(outputs._replace(views=scores), targets))
    return solution, heads.from_rows(solution, outputs, targets, seldom)


def assemble(
    model: Model,
    solution: Solution,
    schemas: Schemas,
    transforms: Transforms,
    maps: tuple[Head, ...],
    curves: Transform | None = None,
    history: History | None = None,
) -> Fitted:
    """Return the `Fitted` of a solution and its heads. Every leaf is a float, so that grad can pass through it."""
    model = jax.tree.map(lambda setting: float(setting) if type(setting) is int else setting, model)
    maps = jax.device_get(maps)
    diagnostics = Diagnostics(solution.structure, is_free=bool(model.traits.invariance))
    return Fitted(
        model=model,
        correlations=np.asarray(solution.correlations, widest_float()),
        ranks=solution.ranks,
        schemas=schemas,
        transforms=transforms,
        curves=curves,
        params=solution.params,
        heads=maps,
        diagnostics=diagnostics.updated(history=history),
        needs_float64=needs_float64(model, transforms, maps),
    )


def needs_float64(model: Model, transforms: Transforms, maps: tuple[Head, ...]) -> PerInput[bool]:
    """Say for each input whether the first map that it meets takes off an offset too large for float32."""

    def of_input(transform: Transform | None, of_head: Affine | None) -> bool:
        first_map = step_of(transform, Affine)
        if first_map is None and not isinstance(model, DeepModel):  # a network would stand before the head
            first_map = of_head
        return rounds_away(first_map)

    views = tuple(map(of_input, transforms.views, (head.scores for head in maps)))
    return PerInput(views, of_input(transforms.given, maps[0].explained))
