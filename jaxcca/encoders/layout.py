"""A view that is a pytree, such as token ids and a mask. It travels as one matrix, and its encoder gets the tree back.

A layout is nested tuples of text and numbers, so that jit can hash it and a manifest can hold it.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jaxcca._core.arrays import as_array, is_traced, namespace, on_device
from jaxcca._core.errors import InputError
from jaxcca.encoders.sparse_rows import is_packed

Layout = tuple[Any, ...]  # ("array", dtype, the shape of a row), or (kind, names, the parts' layouts)

_LARGEST_ID = 2**24  # float32 holds every integer up to this


def is_tree(view: Any) -> bool:
    """A plain tuple is a sequence of rows, unless it holds a few arrays that have rows of their own."""
    if type(view) is tuple:
        return len(view) < 8 and any(getattr(part, "ndim", 0) > 1 or isinstance(part, Mapping) for part in view)
    is_record = hasattr(view, "_fields") and isinstance(view, tuple)
    return isinstance(view, Mapping) or is_record or (dataclasses.is_dataclass(view) and not is_packed(view))


def flatten(view: Any, name: str) -> tuple[Any, Layout | None]:
    """The leaves side by side, and their layout. Any other view is returned as it is, with None."""
    if not is_tree(view):
        return view, None
    leaves: list[Any] = []
    layout = _describe(view, leaves, name)
    if not leaves or any(x.shape[0] != leaves[0].shape[0] for x in leaves):
        shapes = [x.shape for x in leaves]
        raise InputError(f"the parts of {name} have shapes {shapes}; give each the same rows, on its first axis")
    dtype: Any = np.float64 if any(x.dtype == np.float64 for x in leaves) else np.float32
    columns = [x.reshape(x.shape[0], math.prod(x.shape[1:])) for x in leaves]
    dtype = jax.dtypes.canonicalize_dtype(dtype) if on_device(leaves) else dtype
    return namespace(leaves).concatenate([x.astype(dtype) for x in columns], axis=1), layout


def unflatten(layout: Layout, matrix: Any) -> Any:
    start = 0

    def build(part: Layout) -> Any:
        nonlocal start
        if part[0] == "array":
            columns = matrix[:, start : (start := start + math.prod(part[2]))].reshape(matrix.shape[0], *part[2])
            return columns if part[1] == "float" else columns.astype(part[1])
        kind, names, parts = part[0], part[1], list(map(build, part[2]))
        if kind == "dict":
            return dict(zip(names, parts, strict=True))
        return _record(names)(*parts) if kind == "record" else tuple(parts)

    return build(layout)


def outline(layout: Layout) -> list[str]:
    """The leaves' paths and kinds. The lengths of their axes are left out, since padding may change them."""

    def paths(part: Layout, path: str) -> Iterator[str]:
        if part[0] == "array":
            yield f"{path[1:]}: {len(part[2]) + 1}-d {part[1]}"
            return
        for key, inner in zip(part[1], part[2], strict=True):
            yield from paths(inner, f"{path}/{key}")

    return list(paths(layout, ""))


def _describe(tree: Any, leaves: list[Any], name: str) -> Layout:
    """Its leaves are appended to `leaves`."""
    if isinstance(tree, Mapping):
        kind, parts = "dict", dict(sorted(tree.items()))
    elif dataclasses.is_dataclass(tree):
        kind, parts = "record", {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    elif isinstance(tree, tuple):
        is_record = hasattr(tree, "_fields")
        kind, parts = ("record", tree._asdict()) if is_record else ("tuple", dict(enumerate(tree)))  # type: ignore[attr-defined]
    else:
        leaves.append(leaf := _leaf(tree, name))
        return "array", {"b": "bool", "i": "int32", "u": "int32"}.get(leaf.dtype.kind, "float"), tuple(leaf.shape[1:])
    return kind, tuple(parts), tuple(_describe(part, leaves, name) for part in parts.values())


def _leaf(part: Any, name: str) -> Any:
    try:
        leaf = part if isinstance(part, jax.Array) else as_array(part)
    except ValueError as error:
        raise InputError(f"a part of {name} has rows of unequal length; pad them to one") from error
    if not leaf.ndim or leaf.dtype.kind not in "biufV":
        raise InputError(f"a part of {name} is not an array of real numbers with a row for each sample; leave it out")
    is_id = leaf.dtype.kind in "iu" and not is_traced(leaf) and leaf.size
    if is_id and max(int(leaf.max()), -int(leaf.min())) > _LARGEST_ID:
        raise InputError(f"a part of {name} holds an integer over {_LARGEST_ID:,}; number the ids from 0")
    return leaf


@functools.cache
def _record(names: tuple[str, ...]) -> Any:
    return collections.namedtuple("Record", names)
