"""A user's code cannot be stored or compared, but what it computes can."""

from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.model import Model
from jaxcca._core.types import Matrix, Params
from jaxcca.data.schemas import Schemas
from jaxcca.deep.base import DeepModel
from jaxcca.storage.folder import Arrays
from jaxcca.storage.settings import code_in, describe
from jaxcca.train.outputs import encode
from jaxcca.transforms.transform import Scale, Transforms, step_of


def made_up_rows(schemas: Schemas, transforms: Transforms) -> Rows:
    """Inputs for the networks, at three scales. The user's rows are never stored."""

    def rows(schema: Any, transform: Any) -> Matrix:
        width = transform(np.zeros((1, schema.width))).shape[1]
        waves = np.sin(np.arange(1, 1 + 12 * width).reshape(3, 4, width) ** 1.5)
        x = np.vstack([(1 + waves[0]) / 2, 3 * waves[1], 50 * (1 + waves[2])]).astype(np.float32)
        x = (x > 0.5).astype(np.float32) if schema.layout else x  # 0 and 1 are valid as ids, and in a mask
        return sparse.csr_array(x / width**0.5) if step_of(transform, Scale) else schema.unflatten(x)

    views = tuple(map(rows, schemas.views, transforms.views))
    return Rows(views, schemas.given and rows(schemas.given, transforms.given))


def probe(model: Model, params: Params, schemas: Schemas, transforms: Transforms) -> Arrays:
    """The networks' outputs on those rows. It is empty for a model with no code of the user's."""
    description = describe(model)
    if not isinstance(model, DeepModel) or not (description["own"] or code_in(description)):
        return {}
    return _outputs(model, params, made_up_rows(schemas, transforms))


def behaves_alike(model: DeepModel, params: Params, schemas: Schemas, transforms: Transforms, saved: Arrays) -> bool:
    if "probe/0" not in saved:
        return True
    outputs = _outputs(model, params, rows := made_up_rows(schemas, transforms))
    # Half precision rounds differently on each kind of device.
    program = str(jax.make_jaxpr(lambda weights: encode(model, weights, rows))(params))
    tolerance = 5e-2 if "f16[" in program else 1e-3
    pairs = [(np.nan_to_num(x), np.nan_to_num(saved.get(name, 0 * x))) for name, x in outputs.items()]
    return all(
        a.shape == b.shape and (abs(a - b) <= tolerance * abs(b).max(1, keepdims=True) + 1e-7).all() for a, b in pairs
    )


def _outputs(model: DeepModel, params: Params, rows: Rows) -> Arrays:
    return {f"probe/{i}": np.asarray(x, np.float32) for i, x in enumerate(encode(model, params, rows).matrices)}
