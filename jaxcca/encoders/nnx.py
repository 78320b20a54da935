"""NNX modules as encoders: into Linen by Flax's bridge, and back again."""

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
from jaxcca.encoders.modules import FLAGS, State, has_frozen_statistics

_NAME = "nnx"  # of the module among its encoder's variables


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
            frozen = [node for _, node in nnx.iter_graph(module) if has_frozen_statistics(node)]
            module.train() if train else module.eval()
            for node in frozen:
                node.use_running_average = True
            # The bridge keeps no random state, so a copy would draw the same mask in every step.
            streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
            for number, stream in enumerate(streams if train else ()):
                stream.key[...] = jax.random.wrap_key_data(jax.random.key_data(jax.random.fold_in(key, number)))
            return module

        def call(module: Any, rows: Array) -> Any:
            names = [name for name in inspect.signature(module.__call__).parameters if name in FLAGS]
            flags = {name: FLAGS[name] == train for name in names}
            if has_frozen_statistics(module) and "use_running_average" in flags:
                flags["use_running_average"] = True
            return module(rows, **flags)

        return nnx.bridge.ToLinen(build, skip_rng=True, metadata_fn=None, name=_NAME)(x, nnx_method=call)


def _built(bridge: Any, seed: Any) -> Any:
    rngs = {} if bridge.skip_rng else {"rngs": sys.modules["flax.nnx"].Rngs(seed)}
    return bridge.nnx_class(*bridge.args, **bridge.kwargs, **rngs)


def as_linen(module: Any) -> Any:
    """Anything but an NNX module is returned as it is."""
    nnx = sys.modules.get("flax.nnx")  # slow to import, and loaded already if the module came from it
    if nnx and isinstance(module, nnx.Module):
        copy = functools.partial(nnx.clone, nnx.clone(module))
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
