"""The one encoding of a saved tree: each array is stored under its path, and the structure around it as JSON.

A node of that JSON is a plain value, or one of these:

    {"array": path}
    {"tuple": nodes} or {"list": nodes}
    {"items": [[key, node], ...]}, or {"dict": json} for a dict that holds only JSON
    {"class": name, "fields": {field: node}}

A class is known by its bare name, and only those that the reader lists can be built, so no stored code runs. A tree
that may hold the user's classes is saved with no JSON, by `named_arrays`, and `fill` reads it into a template.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxcca._core.batch import PerInput
from jaxcca._core.errors import InputError
from jaxcca.confounds.terms import Factor, Levels, Spline, Terms
from jaxcca.data.inputs import Schemas
from jaxcca.data.tables.preparation import Preparation
from jaxcca.data.tables.schema import Schema
from jaxcca.data.text.vocabulary import Block
from jaxcca.linalg import Affine
from jaxcca.storage.folder import Arrays
from jaxcca.transforms.kernel import Expansion
from jaxcca.transforms.transform import Clip, Erase, Rescale, Saturate, Scale, Transform

Node = Any

# Any saved tree may hold these. Their names, and those of their fields, are part of the saved format.
_INPUTS = (PerInput, Schemas, Schema, Block, Preparation)
_TRANSFORMS = (Transform, Affine, Scale, Clip, Erase, Saturate, Rescale, Expansion, Terms, Factor, Spline, Levels)
_COMMON_CLASSES = (*_INPUTS, *_TRANSFORMS)
_JSON_SCALARS = (str, float, int, type(None))


def pack(tree: Any, path: str, arrays: Arrays, classes: Iterable[type] = ()) -> Node:
    """Return the JSON of a tree, and add its arrays to `arrays` under names that start with `path`.

    Raises:
        InputError: The tree holds an object whose class is neither a common one nor among `classes`.
    """

    def pack_child(key: str | int, child: Any) -> Node:
        return pack(child, f"{path}/{key}", arrays, classes)

    kind = type(tree)
    if isinstance(tree, np.generic):
        return tree.item()
    if isinstance(tree, np.ndarray | jax.Array):
        arrays[path] = tree
        return {"array": path}
    if _is_json(tree):
        return {"dict": tree} if kind is dict else tree
    if kind in (tuple, list):
        return {kind.__name__: [pack_child(i, item) for i, item in enumerate(tree)]}
    if kind is dict and all(isinstance(key, str | int) for key in tree):
        return {"items": [[key, pack_child(key, value)] for key, value in tree.items()]}
    if kind in (*_COMMON_CLASSES, *classes):
        fields = {name: pack_child(name, getattr(tree, name)) for name in _field_names(kind)}
        return {"class": kind.__name__, "fields": fields}
    raise InputError(f"{path} is a {kind.__name__}, and code is never stored; apply it to the rows yourself")


def _is_json(value: Any) -> bool:
    """Return whether JSON holds a value as it is, as it does a vocabulary."""
    if type(value) is list:
        return all(map(_is_json, value))
    if type(value) is dict:
        return all(isinstance(key, str) and _is_json(item) for key, item in value.items())
    return isinstance(value, _JSON_SCALARS)


def _field_names(cls: Any) -> Iterable[str]:
    """Return the names of the fields of a dataclass or a named tuple."""
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return cls._fields


def unpack(node: Node, arrays: Arrays, classes: Iterable[type] = ()) -> Any:
    """Return the tree that `pack` encoded. A class that is not listed raises `KeyError`."""
    if not isinstance(node, dict):
        return node
    if "array" in node:
        return arrays[node["array"]]
    if "dict" in node:
        return node["dict"]
    if "tuple" in node:
        return tuple(unpack(item, arrays, classes) for item in node["tuple"])
    if "list" in node:
        return [unpack(item, arrays, classes) for item in node["list"]]
    if "items" in node:
        return {key: unpack(value, arrays, classes) for key, value in node["items"]}
    by_name = {cls.__name__: cls for cls in (*classes, *_COMMON_CLASSES)}
    fields = {name: unpack(value, arrays, classes) for name, value in node["fields"].items()}
    return by_name[node["class"]](**fields)


def named_arrays(tree: PyTree, path: str) -> Arrays:
    """Return the leaves of any pytree under the names that `pack` gives, such as "params/view0/linear"."""
    leaves = jax.tree.leaves_with_path({path: tree})
    return {jax.tree_util.keystr(keys, simple=True, separator="/"): leaf for keys, leaf in leaves}


def differences(template: PyTree, path: str, arrays: Arrays) -> list[str]:
    """Return the sorted names under `path` that only the template or only `arrays` has, or whose shapes differ."""
    wanted = {(name, np.shape(leaf)) for name, leaf in named_arrays(template, path).items()}
    saved = {(name, array.shape) for name, array in arrays.items() if name.startswith(f"{path}/")}
    return sorted({name for name, _ in wanted ^ saved})


def fill(template: PyTree, path: str, arrays: Arrays) -> PyTree:
    """Return a tree with the template's structure, whose leaves are the arrays that were saved under `path`."""
    leaves = [arrays[name] for name in named_arrays(template, path)]
    return jax.tree.unflatten(jax.tree.structure(template), leaves)
