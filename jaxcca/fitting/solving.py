"""Solving the last linear stage of a model, and making a `Fitted` of it.

Every model ends in a linear stage. `solve_linear` solves a model in closed form, `solve_invariant` the closed form that
networks compete with, and `solve_networks` the linear CCA of trained encoders' outputs. `finish` does that last for
encoders that the user has trained.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from flax.errors import ScopeParamShapeError
from scipy import sparse

from jaxcca._core import devices, memory
from jaxcca._core.arrays import formula, hstack, is_traced, on_device, to_host, widest_float
from jaxcca._core.batch import Batch, PerInput
from jaxcca._core.errors import InputError, brief
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import Model
from jaxcca._core.types import Matrix, Pair, Params, RowNumbers, Vector
from jaxcca.confounds.terms import Terms
from jaxcca.data.inputs import Inputs, Schemas
from jaxcca.deep.base import DeepModel, encoder_name, with_layouts
from jaxcca.encoders.encoder import has_table
from jaxcca.fitting import heads
from jaxcca.fitting.diagnostics import Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.fitting.planning import fit_transforms, rest_of_given
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.fitting.result import Fitted, with_diagnostics
from jaxcca.fitting.scoring import prepare, with_curves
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
from jaxcca.train.runs import Trained
from jaxcca.train.step import State, final_params
from jaxcca.train.validation import History, encode
from jaxcca.transforms.transform import Scale, Transform, Transforms, apply, identities, rounds_away, step_of

_CHUNK = 8192  # rows on disk that are encoded at once
_FEW_NUMBERS = 3  # columns of Z. With no more, the search covers nearly any smooth function of them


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


@outside_any_mesh
def finish(
    model: DeepModel,
    state: State | Trained,
    views: Sequence[Any],
    given: Any = None,
    *,
    sample_weight: Any = None,
    transforms: Sequence[Transform] | None = None,
) -> Fitted:
    """Turn trained encoders into a fitted model, by a linear CCA of their outputs.

    Args:
        model: The model that was trained.
        state: From `init` or `step`, or the result of `train.run`.
        views: The training rows, or enough of them. Later rows need the same form.
        given: Z for those rows, for a partial model.
        sample_weight: As in `fit`.
        transforms: One for each view, and then one for any Z, if the steps got rows that had been through them. The
            fitted model keeps them. By default the rows are as the steps got them.

    Returns:
        A model whose scores are ordered and uncorrelated on those rows. A `State` gives it no `history`.
    """
    if not isinstance(model, DeepModel) or not isinstance(state, State | Trained):
        raise InputError(f"got {brief(model)} and {brief(state)}; call finish(model, state, views) after init and step")
    if is_traced(model, state, views, given) or (isinstance(state, State) and np.ndim(state.step)):
        raise InputError(
            "finish checks values, so it takes one state, outside jit and vmap; "
            "pick one of a stack with jax.tree.map(lambda x: x[i], states)"
        )
    if isinstance(state, Trained):
        model, params, history = state
    else:
        params = final_params(state)
        history = None
    model.validate()
    inputs = read_inputs(Source(views, given, weights=sample_weight), model)
    if any(schema.vocabulary or schema.levels for schema in inputs.schemas.flat):
        raise InputError("finish takes the numbers that the steps got; code text and labels as you did for those")
    model = with_layouts(model, [schema.layout for schema in inputs.schemas.views])
    checked_transforms = _users_transforms(transforms, model, params, inputs)
    params = devices.put(params, devices.home(inputs.rows) or jax.local_devices()[0])
    try:
        return _with_head(model, params, checked_transforms, history, inputs)
    except ScopeParamShapeError as error:
        raise InputError("the state was trained on rows of other shapes; pass the same views, in order") from error


def _users_transforms(
    passed: Sequence[Transform] | None, model: DeepModel, params: Params, inputs: Inputs
) -> Transforms:
    """Check the transforms that were passed to `finish`, and return them on the host."""
    count = len(inputs.schemas.flat)
    transforms = [Transform()] * count if passed is None else list(passed)
    if len(transforms) != count or not all(isinstance(transform, Transform) for transform in transforms):
        raise InputError(f"transforms is not valid; give {count} from jaxcca.transforms: each view's, and then any Z's")
    for view, x in enumerate(inputs.rows.views):
        # A `Scale` marks the rows that stay sparse, as those of an embedding table must.
        if has_table(params, encoder_name(model, view)) and not transforms[view].steps:
            transforms[view] = Transform((Scale(np.ones(x.shape[1], np.float32)),))
    return Transforms.split(jax.device_get(transforms), len(inputs.rows.views))


def solve_networks(
    run: Run, transforms: Transforms, inputs: Inputs, curves: Transform | None = None, is_final: bool = True
) -> Fitted:
    """Fit the head of a run's best encoders. A model that is only on trial, and not final, gets no loadings."""
    if curves is None:
        curves = rest_of_given(run.model, inputs, transforms)
    return _with_head(run.model, run.progress.best, transforms, run.progress.history, inputs, curves, is_final)


def _with_head(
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
