"""A pytree as JSON and named arrays. Only the classes that a reader lists can be built, so no stored code runs."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxcca._core.batch import PerInput
from jaxcca._core.errors import InputError
from jaxcca.confounds.splines import Factor, Levels, Spline, Terms
from jaxcca.data.preparation import Preparation
from jaxcca.data.schema import Schema
from jaxcca.data.schemas import Schemas
from jaxcca.data.text import Block
from jaxcca.stats.affine import Affine
from jaxcca.storage.folder import Arrays
from jaxcca.transforms.kernel import Expansion
from jaxcca.transforms.transform import Clip, Erase, Rescale, Saturate, Scale, Transform

# The names of these classes, and of their fields, are part of the saved format.
INPUTS = (PerInput, Schemas, Schema, Block, Preparation)
TRANSFORMS = (Transform, Affine, Scale, Clip, Erase, Saturate, Rescale, Expansion, Terms, Factor, Spline, Levels)


def pack(tree: Any, name: str, arrays: Arrays, classes: Iterable[type] = ()) -> Any:
    """Its arrays are added to `arrays`, under their paths from `name`. A list or dict must hold plain JSON."""
    if isinstance(tree, np.generic):
        return tree.item()
    if isinstance(tree, np.ndarray | jax.Array):
        arrays[name] = tree
        return {"array": name}
    if type(tree) is dict:
        return {"dict": tree}
    if type(tree) is tuple:
        return {"tuple": [pack(item, f"{name}/{i}", arrays, classes) for i, item in enumerate(tree)]}
    if type(tree) in (*INPUTS, *TRANSFORMS, *classes):
        keys = [field.name for field in dataclasses.fields(tree)] if dataclasses.is_dataclass(tree) else tree._fields
        fields = {key: pack(getattr(tree, key), f"{name}/{key}", arrays, classes) for key in keys}
        return {"class": type(tree).__name__, "fields": fields}
    if not isinstance(tree, bool | int | float | str | list | None):
        raise InputError(f"{name} is a {type(tree).__name__}, and code is never stored; apply it to the rows yourself")
    return tree


def unpack(node: Any, arrays: Arrays, classes: Iterable[type] = ()) -> Any:
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if "dict" in node:
        return node["dict"]
    if "tuple" in node:
        return tuple(unpack(item, arrays, classes) for item in node["tuple"])
    cls = {known.__name__: known for known in (*INPUTS, *TRANSFORMS, *classes)}[node["class"]]
    return cls(**{key: unpack(value, arrays, classes) for key, value in node["fields"].items()})
