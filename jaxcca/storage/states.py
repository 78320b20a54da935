"""A training state to and from a folder."""

import sys
from typing import Any

import jax
import jax.numpy as jnp

from jaxcca._core.arrays import is_traced
from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.storage import folder
from jaxcca.storage.folder import Arrays
from jaxcca.train.step import State

KIND = "state"
_LIBRARIES = ("jaxcca", "optax")  # whose named tuples a manifest may name


class _OwnCodeError(Exception):
    """The state holds a class that is not in those libraries."""


def save(path: StrPath, state: State) -> None:
    if is_traced(state):
        raise InputError("a traced state has no values; save it outside jit")
    arrays: Arrays = {}
    leaves = [_stored(name, leaf, arrays) for name, leaf in _named(state)]
    try:
        structure = _described(state)
    except _OwnCodeError:
        structure = None
    folder.write(path, KIND, {"leaves": leaves, "structure": structure}, arrays)


def load(path: StrPath, like: State | None) -> State:
    _, contents, arrays = folder.read(path, KIND)
    with folder.interpreting(path, KIND):
        leaves = [_restored(leaf, arrays) for leaf in contents["leaves"]]
        if like is None:
            try:
                return jax.tree.unflatten(jax.tree.structure(_skeleton(contents["structure"] or ["own"])), leaves)
            except _OwnCodeError as error:
                raise InputError(
                    f"the state in {path} holds classes of your own, and code is never stored; "
                    "call jaxcca.load(path, state) with any state from init of the same model and optimiser"
                ) from error
        saved = [(leaf["name"], x.shape) for leaf, x in zip(contents["leaves"], leaves, strict=True)]
    if differing := set(saved) ^ {(name, jnp.shape(leaf)) for name, leaf in _named(like)}:
        raise InputError(f"the state in {path} differs from this one in {min(differing)[0]}; use the same settings")
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _named(state: State) -> list[tuple[str, Any]]:
    return [(jax.tree_util.keystr(path), leaf) for path, leaf in jax.tree.leaves_with_path(state)]


def _stored(name: str, leaf: Any, arrays: Arrays) -> dict[str, Any]:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    arrays[name] = jax.random.key_data(leaf) if is_key else leaf
    return {"name": name, "key": str(jax.random.key_impl(leaf)) if is_key else None}


def _restored(leaf: dict[str, Any], arrays: Arrays) -> jax.Array:
    values = jnp.asarray(arrays[leaf["name"]])
    return jax.random.wrap_key_data(values, impl=leaf["key"]) if leaf["key"] else values


def _described(node: Any) -> list[Any]:
    kind = type(node)
    if node is None or jax.tree_util.all_leaves([node]):
        return ["none" if node is None else "leaf"]
    if kind is dict and all(isinstance(key, str | int) for key in node):
        return ["dict", [[key, _described(part)] for key, part in node.items()]]
    if kind in (tuple, list):
        return [kind.__name__, list(map(_described, node))]
    if _record(kind.__module__, kind.__name__) is not kind:
        raise _OwnCodeError
    return ["record", list(map(_described, node)), kind.__module__, kind.__name__]


def _skeleton(node: list[Any]) -> Any:
    match node:
        case ["none"]:
            return None
        case ["leaf"]:
            return 0
        case ["dict", items]:
            return {key: _skeleton(part) for key, part in items}
        case ["tuple" | "list" as kind, parts]:
            return (tuple if kind == "tuple" else list)(map(_skeleton, parts))
        case ["record", parts, module, name]:
            return _record(module, name)._make(map(_skeleton, parts))
    raise _OwnCodeError


def _record(module: str, name: str) -> Any:
    """Nothing is imported, and a named tuple runs no code of its own."""
    kind = getattr(sys.modules.get(module), name, None) if module.split(".")[0] in _LIBRARIES else None
    if not (isinstance(kind, type) and issubclass(kind, tuple) and hasattr(kind, "_make")):
        raise _OwnCodeError
    return kind
