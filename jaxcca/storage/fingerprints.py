"""What a saved folder records so that it can tell later whether a model, its code and its data are the same.

Settings are recorded as JSON, and data by a digest. A user's networks and optimiser are code, which is never stored, so
the record is what they compute from fixed inputs.
"""

import functools
import math
from typing import Any

import jax
import numpy as np
import optax
from scipy import sparse

from jaxcca._core.batch import Batch
from jaxcca._core.model import REGISTERED, Model, settings
from jaxcca._core.types import Matrix, Params
from jaxcca.data.inputs import Inputs, Schemas
from jaxcca.data.tables.schema import Schema
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.encoder import weights_of
from jaxcca.storage.folder import Arrays, Json, digest
from jaxcca.train.optimizer import Optimizer, propose
from jaxcca.train.validation import encode
from jaxcca.transforms.transform import Scale, Transform, Transforms, step_of

# How far the same networks' outputs may differ between devices, as a share of a row's largest output.
_TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 5e-2
_ROUNDING = 1e-7  # of float32, for a row of outputs that are all near zero


def describe(model: Model) -> Json:
    """Return a model's class and settings as JSON, and under "own" whether the class is the user's."""
    values = {name: _as_json(value) for name, value in settings(model).items()}
    is_registered = any(type(model) is entry.cls for entry in REGISTERED.values())
    return {"class": type(model).__name__, "settings": values, "own": not is_registered}


def _as_json(value: Any) -> Any:
    """Return a setting as JSON. Code, such as a Flax module, becomes {"module": the name of its class}."""
    if isinstance(value, tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, np.generic | np.ndarray | jax.Array) and not value.shape:
        value = value.item()
    if type(value) in (type(None), bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    return {"module": type(value).__name__}


def code_in(description: Json) -> Json:
    """Return the settings in a model's description that are code, and so were stored only by name."""
    return {name: value for name, value in description["settings"].items() if _is_code(value)}


def _is_code(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_is_code, value))
    return isinstance(value, dict)


def data_digest(seen: Inputs, held: Inputs | None) -> str:
    """Return a digest of the training rows and of any held-out rows."""
    batches = [inputs.rows for inputs in (seen, held) if inputs]
    # The order of these is part of the saved format.
    parts: list[Any] = [(rows.views, rows.given, rows.present, rows.weights, rows.groups) for rows in batches]
    if seen.stream is not None:  # it may give other rows each time, so only their widths can be compared
        parts[0] = [np.array([x.shape[1]]) for x in seen.rows.matrices]
    arrays = []
    for x in jax.tree.leaves(parts):
        if sparse.issparse(x):
            arrays += [x.data, x.indices.astype(np.int64), x.indptr.astype(np.int64)]
        else:
            arrays.append(x)
    return digest(arrays)


def first_step_size(optimizer: Optimizer, params: Params) -> float:
    """Return the length of the optimiser's first step, when every weight and every gradient is 1."""
    ones = jax.tree.map(lambda x: np.ones(x.shape, x.dtype), weights_of(params))
    return float(_first_step_size(optimizer, ones))


@functools.partial(jax.jit, static_argnames="optimizer")
def _first_step_size(optimizer: Optimizer, ones: Params) -> jax.Array:
    """Return the length of the optimiser's first step on a fixed quadratic, by which two can be told apart."""

    def loss(params: Params) -> jax.Array:
        return optax.tree.norm(params, squared=True) / 2

    updates, _ = propose(optimizer, ones, optimizer.init(ones), ones, loss(ones), loss)
    return optax.tree.norm(updates)


def probe(model: Model, params: Params, schemas: Schemas, transforms: Transforms) -> Arrays:
    """Return the networks' outputs on made-up rows, or nothing if the model has no code of the user's."""
    description = describe(model)
    has_own_code = description["own"] or code_in(description)
    if not isinstance(model, DeepModel) or not has_own_code:
        return {}
    return _outputs(model, params, made_up_rows(schemas, transforms))


def behaves_alike(model: DeepModel, params: Params, schemas: Schemas, transforms: Transforms, saved: Arrays) -> bool:
    """Return whether a model's networks compute the outputs that `probe` put among the saved arrays, if it put any."""
    if "probe/0" not in saved:
        return True
    rows = made_up_rows(schemas, transforms)
    outputs = _outputs(model, params, rows)
    program = str(jax.make_jaxpr(lambda weights: encode(model, weights, rows))(params))
    tolerance = _HALF_PRECISION_TOLERANCE if "f16[" in program else _TOLERANCE
    for name, output in outputs.items():
        actual = np.nan_to_num(output)
        expected = np.nan_to_num(saved.get(name, np.zeros_like(output)))
        allowed = tolerance * abs(expected).max(axis=1, keepdims=True) + _ROUNDING
        if actual.shape != expected.shape or (abs(actual - expected) > allowed).any():
            return False
    return True


def _outputs(model: DeepModel, params: Params, rows: Batch) -> Arrays:
    matrices = encode(model, params, rows).matrices
    return {f"probe/{i}": np.asarray(x, np.float32) for i, x in enumerate(matrices)}


def made_up_rows(schemas: Schemas, transforms: Transforms) -> Batch:
    """Return fixed inputs for the networks. They stand in for the user's rows, which are never stored."""
    views = tuple(map(_made_up_input, schemas.views, transforms.views))
    if schemas.given is None or transforms.given is None:
        return Batch(views)
    return Batch(views, _made_up_input(schemas.given, transforms.given))


def _made_up_input(schema: Schema, transform: Transform) -> Matrix:
    """Return four rows at each of three scales, in the form that one input's network takes.

    Saved outputs were computed from these very numbers, so they are part of the saved format.
    """
    width = transform(np.zeros((1, schema.width))).shape[1]
    waves = np.sin(np.arange(1, 1 + 12 * width).reshape(3, 4, width) ** 1.5)
    fractions = (1 + waves[0]) / 2
    standard_scores = 3 * waves[1]
    percentages = 50 * (1 + waves[2])
    x = np.vstack([fractions, standard_scores, percentages]).astype(np.float32)
    if schema.layout:  # a pytree may hold ids or a mask, and 0 and 1 are valid as both
        x = (x > 0.5).astype(np.float32)
    if step_of(transform, Scale):  # the network is an embedding table
        return sparse.csr_array(x / width**0.5)
    return schema.unflatten(x)
