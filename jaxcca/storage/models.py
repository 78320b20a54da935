"""`jaxcca.save` and `jaxcca.load`: a fitted model to and from a folder. A training state is passed on to `states`."""

import dataclasses
from typing import Any

import jax
from flax import traverse_util

from jaxcca._core.arrays import outside_any_mesh
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, settings
from jaxcca._core.types import Params, StrPath
from jaxcca.confounds.evidence import Evidence
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.encoder import EARLIER
from jaxcca.encoders.sparse_rows import pack
from jaxcca.fitting.diagnostics import Assessment, Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.fitting.result import Fitted, assessed
from jaxcca.fitting.solving import needs_float64
from jaxcca.fitting.zoo import registry
from jaxcca.linear._solution import Structure
from jaxcca.storage import folder, migrations, states, trees
from jaxcca.storage.fingerprints import behaves_alike, code_in, describe, made_up_rows, probe
from jaxcca.storage.folder import Arrays, Json
from jaxcca.train.step import State

KIND = "model"
# The names of these classes, and of their fields, are part of the saved format.
_CLASSES = (Head, Diagnostics, Assessment, Structure, Evidence)
# The model and its parameters may be of the user's classes, and the last two follow from the rest.
_NOT_PACKED = ("model", "params", "needs_float64", "findings")
_PACKED = [field.name for field in dataclasses.fields(Fitted) if field.name not in _NOT_PACKED]


@outside_any_mesh
def save(path: StrPath, fitted: Fitted | State) -> None:
    """Write a fitted model, or a training state. If that fails, one that was there stays intact.

    Args:
        path: A folder, which is created if need be.
        fitted: From `fit`, `finish` or `load`; or a `State` from `init` or `step`, or a stack of them.
    """
    if isinstance(fitted, State):
        _require_own_folder(path, states.KIND, other_kind=KIND)
        states.save(path, fitted)
        return
    if not isinstance(fitted, Fitted):
        raise InputError(f"cannot save a {type(fitted).__name__}; call save(path, fitted) with the result of fit")
    _require_own_folder(path, KIND, other_kind=states.KIND)
    column = fitted.diagnostics.lone_code
    if column:
        raise InputError(
            f"column {column!r} of Z has an offset for each value, and that of a value with one row would give the row "
            'away; mark the column as labels with .astype("category") (--categorical), which leaves such rows out'
        )
    fitted = assessed(fitted)
    arrays = trees.named_arrays(fitted.params, "params")
    arrays |= probe(fitted.model, fitted.params, fitted.schemas, fitted.transforms)
    fields = {name: trees.pack(getattr(fitted, name), name, arrays, _CLASSES) for name in _PACKED}
    folder.write(path, KIND, {"model": describe(fitted.model), "fields": fields}, arrays)


def _require_own_folder(path: StrPath, kind: str, other_kind: str) -> None:
    """Refuse to put a model and a state in one folder, since `load` could return only one of them."""
    if folder.exists(path, other_kind):
        raise InputError(f"{path} holds a {other_kind}; save this {kind} to a folder of its own")


@outside_any_mesh
def load(path: StrPath, model: Model | State | None = None) -> Any:
    """Read what `save` wrote, with this release or an earlier one.

    Args:
        path: The folder.
        model: Needed if the model had a class or Flax modules of your own, since code is never stored. Its code is
            checked against what the saved networks computed. Its other settings are replaced by the saved ones.
            For a `State` that holds classes of your own, pass any state of the same model and optimiser.

    Returns:
        The `Fitted`, or the `State`.
    """
    if isinstance(model, State):
        return states.load(path, template=model)
    if folder.exists(path, states.KIND):
        return states.load(path, template=None)
    stored = folder.read(path, KIND)
    with folder.interpreting(path, KIND):
        _, contents, arrays = migrations.model(stored)
        fields = {name: trees.unpack(contents["fields"][name], arrays, _CLASSES) for name in _PACKED}
        rebuilt = _rebuild_model(contents["model"], model, path)
        heads = fields["heads"]
        if {head.scores.weights.shape[1:] for head in heads} != {fields["correlations"].shape}:
            raise ValueError("the arrays have the wrong shapes")
        fields["needs_float64"] = needs_float64(rebuilt, fields["transforms"], heads)
        fitted = Fitted(rebuilt, params=_params_as_dicts(arrays), **fields)
        if model is not None and isinstance(rebuilt, DeepModel):
            return fitted.replace(params=_params_of_own_code(rebuilt, fitted, arrays, path))
        return fitted


def _rebuild_model(description: Json, model: Model | None, path: StrPath) -> Model:
    """Return a model with the saved settings, and with the class and any Flax modules of the one that was passed."""
    name = description["class"]
    code = code_in(description)
    if model is None:
        classes = {entry.cls.__name__: entry.cls for entry in registry().values()}
        if name not in classes or code or description["own"]:
            raise InputError(
                f"the {name} in {path} uses code of your own, which is never stored; "
                "build the same model in Python and call jaxcca.load(path, model=...)"
            )
        model = classes[name](1)
    elif type(model).__name__ != name or not code.items() <= code_in(describe(model)).items():
        raise InputError(f"model= is not the model in {path}; pass a {name} with the modules {code}")
    saved = description["settings"]
    return model.replace(**{key: saved[key] for key in settings(model) if key in saved and key not in code})


def _params_as_dicts(arrays: Arrays) -> Params:
    """Return the saved parameters as nested dicts, which is how jaxcca's networks keep them; None if there are none."""
    params = {name: array for name, array in arrays.items() if name.startswith("params/")}
    return traverse_util.unflatten_dict(params, sep="/").get("params")


def _params_of_own_code(model: DeepModel, fitted: Fitted, arrays: Arrays, path: StrPath) -> Params:
    """Return the saved parameters in the lists or classes that the user's model keeps them in, and check its code."""
    batch = pack(made_up_rows(fitted.schemas, fitted.transforms))
    template = jax.eval_shape(model.init_params, jax.random.key(0), batch)
    has_earlier = any(name.startswith(f"params/{EARLIER}") for name in arrays)
    if model.traits.distinct and not has_earlier:
        del template[EARLIER]  # the fit fell back on the closed form, which has no such network
    if not trees.differences(template, "params", arrays):
        params = trees.fill(template, "params", arrays)
        if behaves_alike(model, params, fitted.schemas, fitted.transforms, arrays):
            return params
    raise InputError(
        f"model= is not the model in {path}: its networks have other shapes, or compute something else, as "
        "with another activation; pass the code that it was trained with"
    )
