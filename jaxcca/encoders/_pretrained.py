"""Encoders that come with their weights: a Linen module and its variables, or an NNX module."""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jax import Array

from jaxcca._core.errors import InputError, brief
from jaxcca.encoders._modules import FLAGS, run_network


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Held:
    """Hashed by identity, and hidden from Flax, which would otherwise adopt a module and compare arrays."""

    value: Any


class Pretrained(nn.Module):
    """A module that starts from the variables that you give. Use it as an encoder, or as a layer of one.

    Args:
        module: A Flax Linen module.
        weights: Its variables, as its `init` returns them: "params", and any state such as "batch_stats".
        frozen: Keep the variables as they are, and the module's dropout off.

    >>> import jaxcca
    >>> backbone = nn.Dense(8)
    >>> variables = backbone.init(jax.random.key(0), jnp.zeros((1, 32)))
    >>> encoder = nn.Sequential([jaxcca.Pretrained(backbone, variables, frozen=True), nn.tanh, nn.Dense(2)])
    >>> model = jaxcca.DCCANOI(n_components=2, encoders=(encoder, encoder))
    """

    module: Any
    weights: Any
    frozen: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.module, _Held):
            has_params = isinstance(self.weights, Mapping) and "params" in self.weights
            if not isinstance(self.module, nn.Module) or not has_params:
                raise InputError(
                    'Pretrained takes a Linen module and its variables, as in (module, {"params": params})'
                )
            object.__setattr__(self, "module", _Held(self.module))
            object.__setattr__(self, "weights", _Held(jax.tree.map(jnp.asarray, unfreeze(dict(self.weights)))))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Any:
        variables = {
            name: self.variable(name, "pretrained", jax.tree.map, jnp.asarray, start)
            for name, start in self.weights.value.items()
        }
        state = {name: variable.value for name, variable in variables.items()}
        params = jax.lax.stop_gradient(state.pop("params")) if self.frozen else state.pop("params")
        key = self.make_rng("dropout") if train and not self.frozen else None
        output, state = run_network(self.module.value, params, state, x, key)
        for name, value in state.items() if key is not None else ():
            variables[name].value = value
        return output


class _Bridged(nn.Module):
    """An NNX module, rebuilt in the right mode for each call by Flax's bridge."""

    bridge: _Held

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Any:
        nnx, bridge = sys.modules["flax.nnx"], self.bridge.value
        key: Any = self.make_rng("dropout") if train else None

        # One key serves every stream that the constructor asks for. Only at init do its draws matter.
        seed = self.make_rng("params") if self.is_initializing() else 0

        def build() -> Any:
            module = bridge.nnx_class(
                *bridge.args, **bridge.kwargs, **({} if bridge.skip_rng else {"rngs": nnx.Rngs(seed)})
            )
            module.train() if train else module.eval()
            # The bridge keeps no random state, so a copy would draw the same mask in every step.
            streams = [node for _, node in nnx.iter_graph(module) if isinstance(node, nnx.RngStream)]
            for number, stream in enumerate(streams if train else ()):
                stream.key[...] = jax.random.wrap_key_data(jax.random.key_data(jax.random.fold_in(key, number)))
            return module

        kind = getattr(bridge.nnx_class, "kind", bridge.nnx_class)
        flags = {name: FLAGS[name] == train for name in inspect.signature(kind.__call__).parameters if name in FLAGS}
        return nnx.bridge.ToLinen(build, skip_rng=True, metadata_fn=None, name="nnx")(x, **flags)


def as_linen(module: Any) -> Any:
    """Anything but an NNX module is returned as it is."""
    nnx = sys.modules.get("flax.nnx")  # slow to import, and loaded already if the module came from it
    if nnx and isinstance(module, nnx.Module):
        copy: Any = functools.partial(nnx.clone, nnx.clone(module))
        copy.kind = type(module)
        module = nnx.bridge.ToLinen(copy, skip_rng=True)
    return _Bridged(_Held(module)) if nnx and isinstance(module, nnx.bridge.ToLinen) else module


def require_module(name: str, module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} holds {brief(module)}; give Flax modules, such as flax.linen.Dense(4)")
    if module.scope is not None:
        raise InputError(f"{name} holds a bound module; pass jaxcca.Pretrained(*module.unbind()) to keep its weights")
