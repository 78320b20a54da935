"""`finish`: the last stage of `fit`, for encoders that the user has trained."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax.errors import ScopeParamShapeError

from jaxcca._core import devices
from jaxcca._core.arrays import is_traced, outside_any_mesh
from jaxcca._core.errors import InputError, brief
from jaxcca._core.types import Params
from jaxcca.data.inputs import Inputs
from jaxcca.deep.base import DeepModel, encoder_name, with_layouts
from jaxcca.encoders.encoder import has_table
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.solving import with_head
from jaxcca.train.runs import Trained
from jaxcca.train.step import State, final_params
from jaxcca.transforms.transform import Scale, Transform, Transforms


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
        return with_head(model, params, checked_transforms, history, inputs)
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
