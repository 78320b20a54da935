"""NNX modules as encoders. The library runs Linen modules, so they go into Linen by Flax's bridge, and back again.

`flax.nnx` is slow to import, so this file never imports it. It is loaded already if the user has such a module.
"""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array

from jaxcca._core.types import Params
from jaxcca.encoders.encoder import FLAGS, NetworkState, has_frozen_statistics

NNXModule = Any  # `flax.nnx.Module`

_NAME = "nnx"  # of the module among its encoder's variables


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Held:
    """A value that is hashed by identity and hidden from Flax, which would adopt a module and compare arrays."""

    value: Any


def as_linen(module: object) -> Any:
    """Return an NNX module, or Flax's bridge of one, as a Linen module. Anything else is returned as it is."""
    nnx = sys.modules.get("flax.nnx")
    if nnx is None:
        return module
    if isinstance(module, nnx.Module):
        snapshot = nnx.clone(module)  # so that training starts from its weights as they are now
        module = nnx.bridge.ToLinen(functools.partial(nnx.clone, snapshot), skip_rng=True)
    if isinstance(module, nnx.bridge.ToLinen):
        return _Bridged(Held(module))
    return module


class _Bridged(nn.Module):
    """A Linen module that builds an NNX module afresh for each call, in the right mode."""

    bridge: Held  # an `nnx.bridge.ToLinen`

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        key = self.make_rng("dropout") if train else None
        # One key serves every stream that the constructor asks for. Only at init do its draws matter.
        seed = self.make_rng("params") if self.is_initializing() else 0
        build = functools.partial(_build, self.bridge.value, seed, key)
        linen = sys.modules["flax.nnx"].bridge.ToLinen(build, skip_rng=True, metadata_fn=None, name=_NAME)
        return linen(x, nnx_method=lambda module, rows: _call(module, rows, train))

    @nn.nowrap
    def as_nnx(self, weights: Params, state: NetworkState) -> NNXModule:
        """Return a new NNX module that has these variables, in evaluation mode."""
        nnx = sys.modules["flax.nnx"]
        values = {}
        for collection in (weights, *state.values()):
            for path, value in traverse_util.flatten_dict(collection.get(_NAME, {})).items():
                values[tuple(map(str, path))] = value
        module = _build(self.bridge.value, seed=0, key=None)
        for path, node in nnx.iter_graph(module):
            name = tuple(map(str, path))
            if isinstance(node, nnx.Variable) and name in values:
                node.set_value(jnp.asarray(values[name]))
        return module


def _build(bridge: Any, seed: Array | int, key: Array | None) -> NNXModule:
    """Construct the module of a bridge from a `seed`. It is in training mode if there is a `key` for its dropout."""
    nnx = sys.modules["flax.nnx"]
    rngs = {} if bridge.skip_rng else {"rngs": nnx.Rngs(seed)}
    module = bridge.nnx_class(*bridge.args, **bridge.kwargs, **rngs)
    if key is None:
        module.eval()
        return module

    frozen = [node for _, node in nnx.iter_graph(module) if has_frozen_statistics(node)]
    module.train()
    for node in frozen:
        node.use_running_average = True
    # The bridge keeps no random state, so without new keys every step would draw the same mask.
    streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
    for number, stream in enumerate(streams):
        stream_key = jax.random.key_data(jax.random.fold_in(key, number))
        stream.key[...] = jax.random.wrap_key_data(stream_key)  # a stream takes only typed keys
    return module


def _call(module: NNXModule, rows: Array, train: bool) -> Array:
    """Call a module, passing any training flags that it takes."""
    # `FLAGS` has the value of each in training, and evaluation takes the opposite.
    flags = {name: FLAGS[name] == train for name in inspect.signature(module.__call__).parameters if name in FLAGS}
    if has_frozen_statistics(module) and "use_running_average" in flags:
        flags["use_running_average"] = True
    return module(rows, **flags)
