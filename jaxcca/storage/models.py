"""Fitted models to and from folders."""

import dataclasses
from typing import Any

import jax
from flax import traverse_util

from jaxcca._core.errors import InputError
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import Model, settings
from jaxcca._core.types import Params, StrPath
from jaxcca.confounds.evidence import Evidence
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.encoder import EARLIER
from jaxcca.encoders.sparse_rows import pack
from jaxcca.fitting.assembling import needs_float64
from jaxcca.fitting.diagnostics import Assessment, Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.fitting.result import Fitted, assessed
from jaxcca.fitting.zoo import registry
from jaxcca.linear._base import Structure
from jaxcca.storage import folder, migrations, states, trees
from jaxcca.storage.probe import behaves_alike, made_up_rows, probe
from jaxcca.storage.settings import code_in, describe
from jaxcca.train.step import State, by_path

_CLASSES = (Head, Diagnostics, Assessment, Structure, Evidence)
# The model and its parameters may be of the user's classes, and the last two follow from the rest.
_UNPACKED = ("model", "params", "needs_float64", "findings")
_FIELDS = [field.name for field in dataclasses.fields(Fitted) if field.name not in _UNPACKED]


@outside_any_mesh
def save(path: StrPath, fitted: Fitted | State) -> None:
    """Write a fitted model, or a training state. If that fails, one that was there stays intact.

    Args:
        path: A folder, which is created if need be.
        fitted: From `fit`, `finish` or `load`; or a `State` from `init` or `step`, or a stack of them.
    """
    kind, other = (states.KIND, "model") if isinstance(fitted, State) else ("model", states.KIND)
    if isinstance(fitted, State | Fitted) and folder.exists(path, other):
        raise InputError(f"{path} holds a {other}; save this {kind} to a folder of its own")
    if isinstance(fitted, State):
        return states.save(path, fitted)
    if not isinstance(fitted, Fitted):
        raise InputError(f"cannot save a {type(fitted).__name__}; call save(path, fitted) with the result of fit")
    if column := fitted.diagnostics.lone_code:
        raise InputError(
            f"column {column!r} of Z has an offset for each value, and that of a value with one row would give the row "
            'away; mark the column as labels with .astype("category") (--categorical), which leaves such rows out'
        )
    fitted = assessed(fitted)
    arrays = by_path({"params": fitted.params}) | probe(fitted.model, fitted.params, fitted.schemas, fitted.transforms)
    fields = {name: trees.pack(vars(fitted)[name], name, arrays, _CLASSES) for name in _FIELDS}
    folder.write(path, "model", {"model": describe(fitted.model), "fields": fields}, arrays)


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
    if isinstance(model, State) or folder.exists(path, states.KIND):
        return states.load(path, model if isinstance(model, State) else None)
    stored = folder.read(path, "model")
    with folder.interpreting(path, "model"):
        _, contents, arrays = migrations.model(stored)
        fields = {name: trees.unpack(contents["fields"][name], arrays, _CLASSES) for name in _FIELDS}
        rebuilt, heads = _rebuild(contents["model"], model, path), fields["heads"]
        if {head.scores.weights.shape[1:] for head in heads} != {fields["correlations"].shape}:
            raise ValueError("the arrays have the wrong shapes")
        saved = {name.removeprefix("params/"): x for name, x in arrays.items() if name.startswith("params/")}
        params = traverse_util.unflatten_dict(saved, sep="/") or None
        fields["needs_float64"] = needs_float64(rebuilt, fields["transforms"], heads)
        fitted = Fitted(rebuilt, params=params, **fields)
        if model is None or not isinstance(rebuilt, DeepModel):
            return fitted
        params = _in_its_own_structure(rebuilt, saved, fitted)
        if params is None or not behaves_alike(rebuilt, params, fitted.schemas, fitted.transforms, arrays):
            raise InputError(
                f"model= is not the model in {path}: its networks have other shapes, or compute something else, as "
                "with another activation; pass the code that it was trained with"
            )
        return fitted.replace(params=params)


def _rebuild(description: dict[str, Any], model: Model | None, path: StrPath) -> Model:
    """The saved settings, with the class and any Flax modules from `model`."""
    name, code = description["class"], code_in(description)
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
    values = description["settings"]
    return model.replace(**{key: values[key] for key in settings(model) if key in values and key not in code})


def _in_its_own_structure(model: DeepModel, saved: dict[str, Any], fitted: Fitted) -> Params:
    """The names do not say if a user's parameters were lists or classes, but the model does. None if they differ."""
    batch = pack(made_up_rows(fitted.schemas, fitted.transforms).batch)
    template = jax.eval_shape(model.init_params, jax.random.key(0), batch)
    if not any(name.startswith(EARLIER) for name in saved) and fitted.model.traits.distinct:
        del template[EARLIER]  # the closed form has no use for them
    wanted = {name: x.shape for name, x in by_path(template).items()}
    if wanted != {name: x.shape for name, x in saved.items()}:
        return None
    return jax.tree.unflatten(jax.tree.structure(template), [saved[name] for name in wanted])
