"""From trained encoders to a fitted model: the head."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax.errors import ScopeParamShapeError
from scipy import sparse

from jaxcca._core import devices, memory
from jaxcca._core.arrays import formula, is_traced, on_device, to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, brief
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.types import Matrix, Pair, Params
from jaxcca.data.inputs import Inputs
from jaxcca.deep.base import DeepModel, encoder_name, with_layouts
from jaxcca.encoders.encoder import has_table
from jaxcca.fitting import heads
from jaxcca.fitting.assembling import assemble
from jaxcca.fitting.heads import Head
from jaxcca.fitting.loadings import are_tables, structure_of
from jaxcca.fitting.preparing import prepare, rest_of_given, with_curves
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted
from jaxcca.linear._base import Solution
from jaxcca.linear._dense import checked
from jaxcca.linear._joint import Joint
from jaxcca.linear._outputs import as_trained, of_joint, of_outputs, require_finite, require_rank
from jaxcca.stats.scatter import Scatter
from jaxcca.train.history import History
from jaxcca.train.loop import Run
from jaxcca.train.outputs import encode
from jaxcca.train.runs import Trained
from jaxcca.train.step import State, final_params
from jaxcca.transforms.transform import Scale, Transform, Transforms

_CHUNK = 8192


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
    model, params, history = state if isinstance(state, Trained) else (model, final_params(state), None)
    model.validate()
    inputs = Source(views, given, weights=sample_weight).read(model)
    if any(schema.vocabulary or schema.levels for schema in inputs.schemas.flat):
        raise InputError("finish takes the numbers that the steps got; code text and labels as you did for those")
    model, count = with_layouts(model, [schema.layout for schema in inputs.schemas.views]), len(inputs.schemas.flat)
    transforms = [Transform()] * count if transforms is None else list(transforms)
    if len(transforms) != count or not all(isinstance(transform, Transform) for transform in transforms):
        raise InputError(f"transforms is not valid; give {count} from jaxcca.transforms: each view's, and then any Z's")
    for view, x in enumerate(inputs.rows.views):
        if has_table(params, encoder_name(model, view)) and not transforms[view].steps:  # so that the rows stay sparse
            transforms[view] = Transform((Scale(np.ones(x.shape[1], np.float32)),))
    params = devices.put(params, devices.home(inputs.rows) or jax.local_devices()[0])
    try:
        chain: Transforms = Transforms.split(jax.device_get(list(transforms)), len(inputs.rows.views))
        return _with_head(model, params, chain, history, inputs)
    except ScopeParamShapeError as error:
        raise InputError("the state was trained on rows of other shapes; pass the same views, in order") from error


def networks_of(
    run: Run, transforms: Transforms, inputs: Inputs, curves: Transform | None = None, is_final: bool = True
) -> Fitted:
    """A model that is only on trial needs no loadings."""
    curves = curves or rest_of_given(run.model, inputs, transforms)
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
    rows, count, pairs = inputs.rows, model.n_components, tuple(model.pairs(len(inputs.rows.views)))

    def outputs_of(part: Rows) -> Rows:
        return with_curves(encode(model, params, prepare(part, transforms, inputs)), part.given, curves)

    if inputs.on_disk:  # one pass
        outputs, scatter = None, None
        for first in range(0, rows.size, _CHUNK):
            chunk = rows.take(np.arange(first, min(first + _CHUNK, rows.size)))
            require_finite(encoded := outputs_of(chunk))
            scatter = scatter or Scatter(encoded, chunk.views)
            scatter.add(encoded, chunk.views)
        assert scatter
        moments = scatter.standardized()
        solution = of_joint(joint := Joint.from_moments(moments, scatter.columns, scatter.size), count, pairs)
        solution = as_trained(joint, solution) if model.traits.distinct else solution
        maps = heads.from_scatter(solution.projections, moments, scatter.columns)
    else:
        outputs = outputs_of(rows)
        outputs = to_host(outputs) if any(map(sparse.issparse, rows.views)) else outputs
        memory.release()
        seldom = heads.seldom_paired(rows, count)
        has_loadings = is_final and are_tables(inputs)
        solution, maps = _solved(outputs, rows.views, count, pairs, seldom, model.traits.distinct, has_loadings)
    require_rank(count, min(jax.device_get(solution.ranks)), outputs)
    return assemble(
        model, checked(solution, count)._replace(params=params), inputs.schemas, transforms, maps, curves, history
    )


@formula("count", "pairs", "seldom", "distinct", "has_loadings")
def _solved(
    outputs: Rows,
    targets: tuple[Matrix, ...],
    count: int,
    pairs: tuple[Pair, ...],
    seldom: tuple[Pair, ...],
    distinct: bool,
    has_loadings: bool,
) -> tuple[Solution, tuple[Head, ...]]:
    solution = of_outputs(outputs, count, pairs, distinct)
    if not on_device(solution):
        require_rank(count, min(solution.ranks or ()))
    if has_loadings:
        scores = tuple(project(x) for project, x in zip(solution.projections, outputs.views, strict=True))
        solution = solution._replace(structure=structure_of(outputs._replace(views=scores), targets))
    return solution, heads.from_rows(solution, outputs, targets, seldom)
