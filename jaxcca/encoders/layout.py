"""Views that are pytrees, such as token ids and a mask.

Such a view travels through the library as one matrix, with its leaves side by side, and its encoder gets the tree back.
Its layout says how. That is nested tuples of text and numbers, so that jit can hash it and a manifest can hold it:

- a leaf is ("array", its type, the shape of one row), where the type is "float", "int32" or "bool";
- a branch is (its kind, its parts' names, its parts' layouts), where the kind is "dict", "record" or "tuple".
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from jaxcca._core.arrays import as_array, is_traced, namespace, on_device
from jaxcca._core.errors import InputError
from jaxcca._core.types import AnyArray, Dense
from jaxcca.encoders.sparse_rows import SparseRows

Layout = tuple[Any, ...]

_LARGEST_ID = 2**24  # float32 holds every integer up to this
_MOST_TUPLE_PARTS = 7  # a longer tuple is taken for a sequence of rows, such as images
_LEAF_TYPES = {"b": "bool", "i": "int32", "u": "int32"}  # by NumPy's kind. The rest are "float"


def is_tree(view: object) -> bool:
    """Say whether a view is a pytree. A plain tuple is one only if it holds a few arrays, each with its rows."""
    if type(view) is tuple:
        if len(view) > _MOST_TUPLE_PARTS:
            return False
        return any(getattr(part, "ndim", 0) > 1 or isinstance(part, Mapping) for part in view)
    if isinstance(view, tuple):
        return hasattr(view, "_fields")
    return isinstance(view, Mapping) or (dataclasses.is_dataclass(view) and not isinstance(view, SparseRows))


def flatten(view: Any, name: str) -> tuple[Any, Layout | None]:
    """Return a pytree's leaves side by side, and their layout. Any other view is returned as it is, with None."""
    if not is_tree(view):
        return view, None
    leaves: list[AnyArray] = []
    layout = _collect_leaves(view, leaves, name)
    if len({leaf.shape[0] for leaf in leaves}) != 1:
        shapes = [leaf.shape for leaf in leaves]
        raise InputError(f"the parts of {name} have shapes {shapes}; give each the same rows, on its first axis")
    dtype = np.dtype(np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32)
    if on_device(leaves):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    matrices = [leaf.reshape(leaf.shape[0], math.prod(leaf.shape[1:])).astype(dtype) for leaf in leaves]
    return namespace(leaves).concatenate(matrices, axis=1), layout


def unflatten(layout: Layout, matrix: Dense) -> PyTree:
    """Return the pytree that `flatten` turned into this matrix. A record comes back as a named tuple."""
    start = 0

    def build(part: Layout) -> PyTree:
        nonlocal start
        if part[0] == "array":
            _, dtype, row_shape = part
            stop = start + math.prod(row_shape)
            leaf = matrix[:, start:stop].reshape(matrix.shape[0], *row_shape)
            start = stop
            return leaf if dtype == "float" else leaf.astype(dtype)
        kind, names, layouts = part
        parts = list(map(build, layouts))
        if kind == "dict":
            return dict(zip(names, parts, strict=True))
        if kind == "record":
            return _record_class(names)(*parts)
        return tuple(parts)

    return build(layout)


def outline(layout: Layout, path: str = "") -> list[str]:
    """Describe each leaf, as in "tokens/ids: 2-d int32". Lengths are left out, since padding may change them."""
    if layout[0] == "array":
        _, dtype, row_shape = layout
        return [f"{path.removeprefix('/')}: {len(row_shape) + 1}-d {dtype}"]
    _, names, layouts = layout
    return [line for name, part in zip(names, layouts, strict=True) for line in outline(part, f"{path}/{name}")]


def _collect_leaves(tree: Any, leaves: list[AnyArray], name: str) -> Layout:
    """Append a tree's leaves to `leaves`, and return its layout."""
    if isinstance(tree, Mapping):
        kind = "dict"
        parts = dict(sorted(tree.items()))
    elif dataclasses.is_dataclass(tree):
        kind = "record"
        parts = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        kind = "record"
        parts = dict(zip(tree._fields, tree, strict=True))
    elif isinstance(tree, tuple):
        kind = "tuple"
        parts = dict(enumerate(tree))
    else:
        leaf = _checked_leaf(tree, name)
        leaves.append(leaf)
        return "array", _LEAF_TYPES.get(leaf.dtype.kind, "float"), tuple(leaf.shape[1:])
    return kind, tuple(parts), tuple(_collect_leaves(part, leaves, name) for part in parts.values())


def _checked_leaf(part: object, name: str) -> AnyArray:
    """Return a part of a view as an array whose values a matrix of float32 can hold."""
    try:
        leaf = part if isinstance(part, jax.Array) else as_array(part)
    except ValueError as error:
        raise InputError(f"a part of {name} has rows of unequal length; pad them to one") from error
    if not leaf.ndim or leaf.dtype.kind not in "biufV":  # the kind of bfloat16 is "V"
        raise InputError(f"a part of {name} is not an array of real numbers with a row for each sample; leave it out")
    holds_ids = leaf.dtype.kind in "iu" and not is_traced(leaf) and leaf.size > 0
    if holds_ids and max(int(leaf.max()), -int(leaf.min())) > _LARGEST_ID:
        raise InputError(f"a part of {name} holds an integer over {_LARGEST_ID:,}; number the ids from 0")
    return leaf


@functools.cache  # one class, so that jit sees one kind of tree
def _record_class(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Record", names)
