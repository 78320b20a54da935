"""A training `State` to and from a folder, for `jaxcca.save` and `jaxcca.load`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxcca._core.arrays import is_traced
from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.fitting.zoo import registry
from jaxcca.storage import folder, migrations, trees
from jaxcca.train.step import State

KIND = "state"
_LIBRARIES = ("jaxcca", "optax")  # whose named tuples a manifest may name


def save(path: StrPath, state: State) -> None:
    """Write a state's arrays, and its structure too unless that has classes of the user's."""
    if is_traced(state):
        raise InputError("a traced state has no values; save it outside jit")
    leaves = trees.named_arrays(state, KIND)
    if len(leaves) != len(jax.tree.leaves(state)):
        raise InputError('two arrays of the state have the same path; rename the keys that have "/" in them')
    key_types = {name: str(jax.random.key_impl(leaf)) for name, leaf in leaves.items() if _is_key(leaf)}
    state = jax.tree.map(_as_numbers, state)
    try:
        structure = trees.pack(state, KIND, {}, _named_tuples().values())
    except InputError:
        structure = None
    folder.write(path, KIND, {"structure": structure, "keys": key_types}, trees.named_arrays(state, KIND))


def load(path: StrPath, template: State | None) -> State:
    """Return the saved state, in the structure of the template if there is one."""
    stored = folder.read(path, KIND)
    classes = _named_tuples()
    with folder.interpreting(path, KIND):
        _, contents, arrays = migrations.state(stored, classes)
        arrays = {name: jnp.asarray(array) for name, array in arrays.items()}
        for name, key_type in contents["keys"].items():
            arrays[name] = jax.random.wrap_key_data(arrays[name], impl=key_type)
        if template is None:
            if contents["structure"] is None:
                raise InputError(
                    f"the state in {path} holds classes of your own, and code is never stored; "
                    "call jaxcca.load(path, state) with any state from init of the same model and optimiser"
                )
            return trees.unpack(contents["structure"], arrays, classes.values())
    differing = trees.differences(template, KIND, arrays)
    if differing:
        raise InputError(f"the state in {path} differs from this one in {differing[0]}; use the same settings")
    return trees.fill(template, KIND, arrays)


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _as_numbers(leaf: Any) -> np.ndarray:
    return np.asarray(jax.random.key_data(leaf) if _is_key(leaf) else leaf)


def _named_tuples() -> dict[str, type]:
    """Return the named tuples of jaxcca and Optax by their bare names, whichever modules they are in.

    Building a named tuple runs no code of its own. They are found rather than listed, so that a new model can keep its
    statistics in a new class.
    """
    registry()  # which imports every model
    classes = [cls for cls in tuple.__subclasses__() if cls.__module__.split(".")[0] in _LIBRARIES]
    return {cls.__name__: cls for cls in classes if hasattr(cls, "_fields")}
