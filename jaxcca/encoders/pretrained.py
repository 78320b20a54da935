"""`Pretrained`, a Linen module that comes with its weights, for use in a deep model's encoders."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.core import unfreeze
from jax import Array

from jaxcca._core.errors import InputError, brief
from jaxcca.encoders.encoder import run_network
from jaxcca.encoders.nnx import Held

PRETRAINED = "pretrained"  # the key of the variables of each such module


class Pretrained(nn.Module):
    """A module that starts from the variables that you give. Use it as an encoder, or as a layer of one.

    Args:
        module: A Flax Linen module.
        weights: Its variables, as its `init` returns them: "params", and any state such as "batch_stats".
        frozen: Keep the variables as they are under any optimiser, and the module's dropout off.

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
        if not isinstance(self.module, Held):  # Flax's copies of this module have been through here already
            has_params = isinstance(self.weights, Mapping) and "params" in self.weights
            if not isinstance(self.module, nn.Module) or not has_params:
                raise InputError(
                    'Pretrained takes a Linen module and its variables, as in (module, {"params": params})'
                )
            object.__setattr__(self, "module", Held(self.module))
            object.__setattr__(self, "weights", Held(jax.tree.map(jnp.asarray, unfreeze(dict(self.weights)))))
        super().__post_init__()

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        variables = {
            name: self.variable(name, PRETRAINED, jax.tree.map, jnp.asarray, start)
            for name, start in self.weights.value.items()
        }
        state = {name: variable.value for name, variable in variables.items()}
        weights = state.pop("params")
        if self.frozen:
            weights = jax.lax.stop_gradient(weights)
        key = self.make_rng("dropout") if train and not self.frozen else None
        output, state = run_network(self.module.value, weights, state, x, key)
        if key is not None:
            for name, value in state.items():
                variables[name].value = value
        return output


def require_module(name: str, module: object) -> None:
    """Refuse a value of the setting `name` that is not an unbound Linen module."""
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} holds {brief(module)}; give Flax modules, such as flax.linen.Dense(4)")
    if module.scope is not None:
        raise InputError(f"{name} holds a bound module; pass jaxcca.Pretrained(*module.unbind()) to keep its weights")
