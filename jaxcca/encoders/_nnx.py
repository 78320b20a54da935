"""NNX modules as encoders: into Linen by Flax's bridge, with new weights for each seed, and back again."""

import dataclasses
import functools
import inspect
import math
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from jaxcca._core.types import Params
from jaxcca.encoders._modules import FLAGS, State

_NAME = "nnx"  # of the module among its encoder's variables
_REACH = 2 / 0.87962566  # of Flax's truncated normal, in its standard deviations


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Held:
    """Hashed by identity, and hidden from Flax, which would otherwise adopt a module and compare arrays."""

    value: Any


class _Bridged(nn.Module):
    """An NNX module, rebuilt in the right mode for each call."""

    bridge: Held

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Any:
        nnx, bridge = sys.modules["flax.nnx"], self.bridge.value
        key: Any = self.make_rng("dropout") if train else None

        # One key serves every stream that the constructor asks for. Only at init do its draws matter.
        seed = self.make_rng("params") if self.is_initializing() else 0

        def build() -> Any:
            module = _built(bridge, seed)
            module.train() if train else module.eval()
            # The bridge keeps no random state, so a copy would draw the same mask in every step.
            streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
            for number, stream in enumerate(streams if train else ()):
                stream.key[...] = jax.random.wrap_key_data(jax.random.key_data(jax.random.fold_in(key, number)))
            return module

        kind = getattr(bridge.nnx_class, "kind", bridge.nnx_class)
        flags = {name: FLAGS[name] == train for name in inspect.signature(kind.__call__).parameters if name in FLAGS}
        return nnx.bridge.ToLinen(build, skip_rng=True, metadata_fn=None, name=_NAME)(x, **flags)


def _built(bridge: Any, seed: Any) -> Any:
    rngs = {} if bridge.skip_rng else {"rngs": sys.modules["flax.nnx"].Rngs(seed)}
    return bridge.nnx_class(*bridge.args, **bridge.kwargs, **rngs)


def as_linen(module: Any) -> Any:
    """Anything but an NNX module is returned as it is."""
    nnx = sys.modules.get("flax.nnx")  # slow to import, and loaded already if the module came from it
    if nnx and isinstance(module, nnx.Module):
        copy: Any = functools.partial(nnx.clone, nnx.clone(module))
        copy.kind = type(module)
        module = nnx.bridge.ToLinen(copy, skip_rng=True)
    return _Bridged(Held(module)) if nnx and isinstance(module, nnx.bridge.ToLinen) else module


def with_variables(network: nn.Module, weights: Params, state: State) -> Any:
    """The user's module, ready to call. It is of NNX if theirs was."""
    if not isinstance(network, _Bridged):
        return network.bind({"params": weights, **state})
    nnx, module = sys.modules["flax.nnx"], _built(network.bridge.value, 0)
    values = {
        tuple(map(str, path)): value
        for collection in (weights, *state.values())
        for path, value in traverse_util.flatten_dict(collection.get(_NAME, {})).items()
    }
    for path, node in nnx.iter_graph(module):
        if isinstance(node, nnx.Variable) and (name := tuple(map(str, path))) in values:
            node.set_value(jnp.asarray(values[name]))
    module.eval()
    return module


def for_seed(params: Params, key: Array) -> Params:
    """An NNX module comes with its weights, which serve seed 0. Other seeds draw its untrained layers again."""
    leaves, structure = jax.tree.flatten_with_path(params)
    named = {tuple(jax.tree_util.keystr((part,), simple=True) for part in path): x for path, x in leaves}

    def drawn(number: int, path: tuple[str, ...]) -> Array:
        kernel = named[path]
        if _NAME not in path or path[-1] != "kernel" or kernel.ndim < 2:
            return kernel
        deviation = _deviation_at_start(kernel) * ~jnp.any(named.get((*path[:-1], "bias"), 0))
        fresh = jax.random.truncated_normal(jax.random.fold_in(key, number), -2, 2, kernel.shape, kernel.dtype)
        is_redrawn = (deviation > 0) & jax.random.key_data(key).any()
        return jnp.where(is_redrawn, fresh * deviation * _REACH / 2, kernel)

    return jax.tree.unflatten(structure, [drawn(number, path) for number, path in enumerate(named)])


def _deviation_at_start(kernel: Array) -> Array:
    """That of LeCun's, He's or Glorot's start, if the kernel looks like a draw from one; and else 0."""
    fan_in, fan_out = math.prod(kernel.shape[:-1]), kernel.size // kernel.shape[-2]
    deviations = jnp.sqrt(jnp.array([1 / fan_in, 2 / fan_in, 2 / (fan_in + fan_out)], kernel.dtype))
    errors = abs(jnp.sqrt(jnp.square(kernel).mean()) / deviations - 1)
    fits = (errors < 3 / kernel.size**0.5) & (abs(kernel).max() <= 1.001 * _REACH * deviations) & kernel.all()
    return fits.any() * deviations[jnp.where(fits, errors, jnp.inf).argmin()]
