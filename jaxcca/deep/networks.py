"""The encoders, and the part of a deep model that builds and runs them."""

import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from scipy import sparse

from jaxcca.affine import Matrix
from jaxcca.errors import InputError, require_choice, require_count
from jaxcca.front import Front
from jaxcca.linalg import as_float, matmul
from jaxcca.linear.pure import cca, gcca, pcca
from jaxcca.linear.variates import SATURATION_GAIN, dense_fronts
from jaxcca.protocol import Batch, DeepModel, Params, Stats, static

ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh, "sigmoid": nn.sigmoid, "gelu": nn.gelu}

# The random network's weight beside the linear solution. It is small, so that training starts from that
# solution, and makes each step a small correction to it.
BRANCH_SCALE = 0.1


class MLP(nn.Module):
    """Dense layers, then a linear output. That has no bias, which centring would cancel."""

    hidden: tuple[int, ...]
    outputs: int
    activation: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        initial = nn.initializers.lecun_uniform()  # compiles faster than a truncated normal
        for width in self.hidden:
            x = ACTIVATIONS[self.activation](nn.Dense(width, kernel_init=initial)(x))
        return nn.Dense(self.outputs, use_bias=False, kernel_init=initial)(x)


def init_network(module: nn.Module, key: Array, x: Array) -> Params:
    variables = module.init(key, x[:1], **_mode(module, train=False))
    if extra := sorted(set(variables) - {"params"}):
        raise InputError(
            f"{type(module).__name__} keeps state in {extra}, which training does not carry; "
            "use layers with parameters only, such as LayerNorm in place of BatchNorm"
        )
    return variables.get("params", {})


def run_network(module: nn.Module, params: Params, x: Array, key: Array | None = None) -> Any:
    """Apply a module: in training mode if there is a key for its dropout."""
    rngs = None if key is None else {"dropout": key}
    return module.apply({"params": params}, x, rngs=rngs, **_mode(module, train=key is not None))


def first_rows(batch: Batch) -> Batch:
    """Evenly spaced rows, enough for the first statistics, which the steps soon forget."""
    enough = max(4096, 0 if batch.given is None else 16 * batch.given.shape[1])
    return jax.tree.map(lambda x: x[:: max(1, len(x) // enough)], batch)


def _mode(module: nn.Module, train: bool) -> dict[str, Any]:
    return {"train": train} if "train" in inspect.signature(type(module).__call__).parameters else {}


class EncoderModel(DeepModel):
    """A deep model with one encoder for each view.

    `hidden` gives the widths of each MLP: by default two layers, of 64 to 512 as `n_components` grows.
    `encoders` are the user's own Flax modules in their place. Each maps rows to `n_components` outputs,
    and one that takes a `train` argument may use dropout.

    With `linear_start`, an encoder is a linear map that starts at the linear CCA solution, plus the network
    as a correction. That wins where the relation is nearly linear, and is a trap where it is not. So by
    default text and sparse views get it, and dense views get it if it wins a short trial on held-out rows.
    """

    hidden: tuple[int, ...] | None = static(default=None)
    activation: str = static(default="gelu")
    encoders: tuple[nn.Module, ...] | None = static(default=None)
    linear_start: bool | None = static(default=None)

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.hidden, tuple | None):
            raise InputError(f"hidden={self.hidden!r} is not valid; give each layer's width, as in (64, 64)")
        for width in self.hidden or ():
            require_count("a width in hidden", width)
        require_choice("linear_start", self.linear_start, (None, True, False))
        require_choice("activation", self.activation, ACTIVATIONS)
        if self.encoders is not None and not (
            isinstance(self.encoders, tuple) and all(isinstance(encoder, nn.Module) for encoder in self.encoders)
        ):
            raise InputError("encoders is not valid; give a tuple of Flax Linen modules, one for each view")

    def starts(self, views: tuple[Matrix, ...]) -> tuple[DeepModel, ...]:
        if self.linear_start is not None:
            return (self,)
        choices = (True,) if any(map(sparse.issparse, views)) else (False, True)
        return tuple(self.replace(linear_start=choice) for choice in choices)

    def fronts(self, data: Batch) -> tuple[Front | None, ...]:
        """With a linear start, a sparse view enters through its leading canonical variates."""
        return dense_fronts(self, data, SATURATION_GAIN) if self.linear_start else super().fronts(data)

    def front_settings(self) -> Any:
        return self.linear_start and self.n_components

    def require_inputs(self, n_views: int, has_given: bool) -> None:
        super().require_inputs(n_views, has_given)
        if self.encoders is not None and len(self.encoders) != n_views:
            raise InputError(f"there are {len(self.encoders)} encoders and {n_views} views; give one for each")

    def network(self, view: int) -> nn.Module:
        return self.encoders[view] if self.encoders else self.mlp(self.n_components)

    def mlp(self, outputs: int) -> MLP:
        width = min(max(64, 8 * self.n_components), max(512, 2 * self.n_components))
        return MLP((width, width) if self.hidden is None else self.hidden, outputs, self.activation)

    def init(self, key: Array, batch: Batch) -> tuple[Params, Stats]:
        return self.init_encoders(key, batch), ()

    def init_encoders(self, key: Array, batch: Batch) -> dict[str, Params]:
        params = {}
        for view, x in enumerate(batch.views):
            weights = init_network(self.network(view), jax.random.fold_in(key, view), x)
            shape = jax.eval_shape(lambda w, x=x, v=view: run_network(self.network(v), w, x[:1]), weights).shape
            if shape != (1, self.n_components):
                raise InputError(
                    f"the encoder of view {view} gives outputs of shape {shape[1:]}; "
                    f"end it with a layer of width n_components={self.n_components}"
                )
            params[f"view{view}"] = {"network": weights}
        if self.linear_start:
            for view, linear in enumerate(self._linear_solution(batch)):
                params[f"view{view}"]["linear"] = linear
        return params

    def _linear_solution(self, batch: Batch) -> list[Array]:
        views, widths = batch.views, [x.shape[1] for x in batch.views]
        count = min(self.n_components, *widths)
        ridge = max(widths) / len(views[0])  # grows with the room to overfit
        if len(views) > 2 or batch.present is not None:
            weights = gcca(views, count, ridge, present=batch.present, pairs=tuple(self.pairs(len(views))))
        else:
            found = cca(*views, count, ridge) if batch.given is None else pcca(*views, batch.given, count, ridge)
            weights = found.x_weights, found.y_weights
        # Components beyond the width of the views are left to the network.
        return [jnp.pad(w, ((0, 0), (0, self.n_components - count))) for w in weights]

    def encode(self, params: Params, x: Array, view: int, key: Array | None = None) -> Array:
        own = params[f"view{view}"]
        output = run_network(self.network(view), own.get("network", {}), x, key).astype(as_float(x).dtype)
        return matmul(x, own["linear"]) + BRANCH_SCALE * output if self.linear_start else output

    def outputs(self, params: Params, batch: Batch, key: Array | None = None) -> tuple[Array, ...]:
        return tuple(
            self.encode(params, x, view, None if key is None else jax.random.fold_in(key, view))
            for view, x in enumerate(batch.views)
        )
