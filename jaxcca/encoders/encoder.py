"""Encoders: any Flax network as two pure functions, `init` and `apply`.

An encoder takes care of its network's training flags, state and random streams. A model's parameters are one dict,
with a key for each encoder, and this file says where in it each encoder keeps its part.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import errors, traverse_util
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jaxcca._core.batch import Layout, is_tree, unflatten
from jaxcca._core.errors import InputError
from jaxcca._core.types import Params
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.linalg import as_float, matmul

Width = int | Literal["input"]
NetworkState = dict[str, PyTree]  # a module's collections other than its parameters, such as "batch_stats"

# Keys among a model's parameters, beside "view0", "view1" and so on.
STATE = "network_state"  # what no optimiser touches, such as batch statistics
TABLES = "sparse_tables"  # the embedding tables, of which a step moves only some rows
GIVEN = "given"  # the network of Z
EARLIER = "earlier"  # the networks that predict each component from the ones before it

ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh, "sigmoid": nn.sigmoid, "gelu": nn.gelu}

# The names that Flax code gives to the switch between training and use, and each one's value in training.
FLAGS = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
FLAGS |= dict.fromkeys(("deterministic", "use_running_average", "inference"), False)

_CORRECTION_SCALE = 0.1  # of a network beside a linear map or an embedding table, so that a step changes them little
_TABLE_SCALE = 0.1  # of an embedding table's first entries
_OTHER_STREAMS = 2**30  # folded into the key of every random stream but dropout's


class MLP(nn.Module):
    """Dense layers on the flattened row, then a linear output. That has no bias, which centring would cancel.

    Args:
        hidden: Each layer's width, or "input" for that of the row.
        outputs: The width of the output.
        activation: "gelu", "relu", "tanh" or "sigmoid".
        dtype: That of the layers' arithmetic, such as `jnp.bfloat16`. The parameters keep the type of the rows.
    """

    hidden: tuple[Width, ...]
    outputs: int
    activation: str = "gelu"
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # The uniform start compiles faster than a truncated normal.
        start = nn.initializers.lecun_uniform()
        dense = functools.partial(nn.Dense, kernel_init=start, param_dtype=x.dtype, dtype=self.dtype)
        x = flat(x)
        for width in layer_widths(self.hidden, x.shape[1]):
            x = ACTIVATIONS[self.activation](dense(width)(x))
        return dense(self.outputs, use_bias=False)(x)


def layer_widths(hidden: tuple[Width, ...], inputs: int) -> tuple[int, ...]:
    """Return the widths with "input" replaced by the number of inputs."""
    return tuple(inputs if width == "input" else width for width in hidden)


def flat(x: Array) -> Array:
    """Return rows of any shape as a matrix."""
    return x.reshape(x.shape[0], -1)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A Flax network, with its training flags, state and random streams taken care of.

    Args:
        network: A Linen module from rows to outputs.
        name: Its key among a model's parameters: "view0", "view1" and so on for the views.
        layout: With one, the rows are a pytree's leaves side by side, as a loss sees them. The network gets the tree.

    >>> encoder, rows = Encoder(MLP((8,), 2)), jnp.ones((5, 3))
    >>> encoder.apply(encoder.init(jax.random.key(0), rows), rows).shape
    (5, 2)
    """

    network: nn.Module
    name: str = "view0"
    layout: Layout | None = dataclasses.field(default=None, kw_only=True)

    def init(self, key: Array, rows: Array) -> Params:
        """Draw the first parameters.

        Args:
            key: For the draw.
            rows: Any, for their shape and type.

        Returns:
            This encoder's part of a model's parameters.
        """
        weights, state = _init_network(self.network, key, self._network_input(rows))
        params = {self.name: {"network": weights} if self._is_view else weights}
        if state:
            params[STATE] = {self.name: state}
        return params

    def apply(self, params: Params, rows: Array, key: Array | None = None) -> Array:
        """Encode rows.

        Args:
            params: From `init`, or all of a model's.
            rows: The first axis is the rows.
            key: With one, the network is in training mode. Without, a row's output depends on no other row.

        Returns:
            Rows × outputs.
        """
        return self._run(params, rows, key)[0]

    def next_state(self, params: Params, rows: Array, key: Array) -> NetworkState:
        """Train the network's state, such as batch statistics. Under jit this shares its work with `apply`.

        Args:
            params: As in `apply`.
            rows: A batch.
            key: That which `apply` got.

        Returns:
            The next `params["network_state"][name]`.
        """
        return self._run(params, rows, key)[1]

    def module(self, params: Params) -> Callable[..., Array]:
        """Return the network with its trained variables.

        Args:
            params: As in `apply`.

        Returns:
            A bound Linen module; or if the network came from NNX, a new NNX module in evaluation mode.
        """
        if type(self) is not Encoder:
            raise InputError(
                "this encoder is more than its network, since it has a linear start or an embedding table; "
                "use transform, or fit with linear_start=False"
            )
        weights, state = self._variables(params)
        if hasattr(self.network, "as_nnx"):
            return self.network.as_nnx(weights, state)
        return self.network.bind({"params": weights, **state})

    def _run(self, params: Params, rows: Array, key: Array | None) -> tuple[Array, NetworkState]:
        """Return the outputs and the next state. The outputs have the rows' type, whatever the network computes in."""
        weights, state = self._variables(params)
        if is_tree(rows):
            outputs, state = run_network(self.network, weights, state, rows, key)
            return jax.tree.map(as_float, outputs), state
        rows = as_float(rows)
        outputs, state = run_network(self.network, weights, state, self._network_input(rows), key)
        return jax.tree.map(lambda output: output.astype(rows.dtype), outputs), state

    def _variables(self, params: Params) -> tuple[Params, NetworkState]:
        """Return the network's weights and state, out of a model's parameters."""
        weights = params.get(self.name, {})  # saving drops a network that has no weights
        if self._is_view:
            weights = weights.get("network", {})
        return weights, params.get(STATE, {}).get(self.name, {})

    def _network_input(self, rows: PyTree) -> PyTree:
        """Return the rows in the form that the network takes, which is a pytree if there is a layout."""
        if self.layout and not is_tree(rows):
            return unflatten(self.layout, rows)
        return rows

    @property
    def _is_view(self) -> bool:
        """Whether it encodes a view. Its weights are then under "network", which leaves room for a "linear" map."""
        return self.name.startswith("view")


@dataclasses.dataclass(frozen=True)
class LinearPlus(Encoder):
    """A linear map, plus a tenth of the network as a correction. It is the encoder of `linear_start=True`.

    The map is `params[name]["linear"]`. It starts at 0, and a model sets it to the solution of linear CCA.

    Args:
        network: As in `Encoder`.
        name: As in `Encoder`.
        layout: Not used.
    """

    def init(self, key: Array, rows: Array) -> Params:
        params = super().init(key, rows)
        outputs = jax.eval_shape(lambda: Encoder._run(self, params, rows[:1], None)[0])
        params[self.name]["linear"] = jnp.zeros((rows[0].size, outputs.shape[1]), outputs.dtype)
        return params

    def _run(self, params: Params, rows: Array, key: Array | None) -> tuple[Array, NetworkState]:
        correction, state = super()._run(params, rows, key)
        linear = matmul(flat(as_float(rows)), params[self.name]["linear"])
        return linear + _CORRECTION_SCALE * correction, state


@dataclasses.dataclass(frozen=True)
class EmbeddingBag(Encoder):
    """The rows times an embedding table, which has a vector for each column. It is the encoder of `tables=True`.

    Args:
        network: It follows the table. An `MLP` adds a correction to the table's outputs, unless it has no hidden layer.
        name: As in `Encoder`.
        layout: Not used.
        width: Of the table's vectors.
    """

    width: int = dataclasses.field(kw_only=True)

    def init(self, key: Array, rows: Array | SparseRows) -> Params:
        table = jax.random.uniform(key, (rows.shape[1], self.width), rows.dtype, -1, 1)
        params = {TABLES: {self.name: _TABLE_SCALE * table}}
        if self._has_layers:
            params |= super().init(key, table[:1])
        return params

    def _run(self, params: Params, rows: Array | SparseRows, key: Array | None) -> tuple[Array, NetworkState]:
        table = params[TABLES][self.name]
        sums = rows.times(table) if isinstance(rows, SparseRows) else matmul(as_float(rows), table)
        if not self._has_layers:
            return sums, {}
        outputs, state = super()._run(params, sums, key)
        if isinstance(self.network, MLP):
            outputs = sums + _CORRECTION_SCALE * outputs
        return outputs, state

    @property
    def _has_layers(self) -> bool:
        return not isinstance(self.network, MLP) or bool(self.network.hidden)


# The parts of a model's parameters. Those of a user's model may be any pytree, and not only a dict.


def merged(params: Params, part: Params) -> Params:
    """Return a model's parameters with those of one more encoder."""
    shared = {key: params[key] | part[key] for key in (STATE, TABLES) if key in params and key in part}
    return params | part | shared


def has_table(params: Params, name: str) -> bool:
    """Say whether the encoder of this name has an embedding table."""
    return isinstance(params, dict) and name in params.get(TABLES, {})


def has_state(params: Params) -> bool:
    """Say whether any network has a state, such as batch statistics."""
    return isinstance(params, dict) and STATE in params


def weights_of(params: Params) -> Params:
    """Return the part of the parameters that an optimiser trains."""
    if not has_state(params):
        return params
    return {key: part for key, part in params.items() if key != STATE}


def with_state(weights: Params, params: Params) -> Params:
    """Return the weights together with any network state that the parameters have."""
    if not has_state(params):
        return weights
    return weights | {STATE: params[STATE]}


# Running a Flax module that the user wrote.


def _init_network(module: nn.Module, key: Array, x: PyTree) -> tuple[Params, NetworkState]:
    """Return a module's first weights and state."""
    first_row = jax.tree.map(lambda leaf: leaf[:1], x)
    variables = dict(_call_in_mode(functools.partial(module.init, key), first_row, train=False))
    weights = variables.pop("params", {})
    # What a module sows is a tuple that grows with every call, and is not state.
    state = {path: leaf for path, leaf in traverse_util.flatten_dict(variables).items() if not isinstance(leaf, tuple)}
    return weights, traverse_util.unflatten_dict(state)


def run_network(
    module: nn.Module, weights: Params, state: NetworkState, x: PyTree, key: Array | None
) -> tuple[PyTree, NetworkState]:
    """Return a module's output and next state. A key means training: without one, nothing is random or changes."""
    rngs = None
    mutable = []
    if key is not None:
        # Flax draws from "params" for any stream that it was not given.
        rngs = {"dropout": key, "params": jax.random.fold_in(key, _OTHER_STREAMS)}
        mutable = list(state)
    apply = functools.partial(module.apply, {"params": weights, **state}, rngs=rngs, mutable=mutable)
    try:
        output, changed = _call_in_mode(apply, x, train=key is not None)
    except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
        raise InputError(
            f"{type(module).__name__} draws random numbers or changes its state outside training; give its __call__ "
            "an argument named train, and do that only if it is true"
        ) from error
    return output, state | dict(changed)


def _call_in_mode(call: Callable[[PyTree], Any], x: PyTree, train: bool) -> Any:
    """Make a call with the flags of the outermost modules that have any set. They answer for the modules inside."""
    is_inside_flagged = False

    def intercept(method: Callable[..., Any], args: tuple, kwargs: dict[str, Any], context: Any) -> Any:
        nonlocal is_inside_flagged
        flagged = None
        if context.method_name == "__call__" and not is_inside_flagged:
            flagged = _set_flags(context.module, args, kwargs, train)
        if flagged is None:
            return method(*args, **kwargs)
        args, kwargs = flagged
        is_inside_flagged = True
        try:
            return method(*args, **kwargs)
        finally:
            is_inside_flagged = False

    with nn.intercept_methods(intercept):
        try:
            return call(x)
        except (TypeError, ValueError) as error:
            if "integer" not in str(error) or not hasattr(x, "astype"):
                raise
            return call(x.astype(jnp.int32))  # the module looks its input up, as nn.Embed does


def _set_flags(
    module: nn.Module, args: tuple, kwargs: dict[str, Any], train: bool
) -> tuple[tuple, dict[str, Any]] | None:
    """Set the flags that are a module's fields, and return the arguments of its call with the other flags set.

    Return None if the module has no flag.
    """
    parameters = list(inspect.signature(type(module).__call__).parameters)[1:]
    flag_parameters = [name for name in parameters if name in FLAGS]
    flag_fields = [name for name, value in vars(module).items() if name in FLAGS and isinstance(value, bool | None)]
    if not flag_fields and not flag_parameters:
        return None
    if isinstance(module, nn.Dropout):  # nobody builds one to leave it off
        args = args[:1]
        kwargs = {name: value for name, value in kwargs.items() if name != "deterministic"}

    # The caller may have switched training off, as for a backbone whose batch statistics are frozen.
    passed = dict(zip(parameters, args, strict=False)) | kwargs
    is_switched_off = any(passed.get(name) == (not FLAGS[name]) for name in flag_parameters)
    if is_switched_off or has_frozen_statistics(module):
        return args, kwargs

    for name in flag_fields:
        # The module is a copy that lives for one call. Flax refuses a flag that is both a field and an argument.
        object.__setattr__(module, name, None if name in flag_parameters else FLAGS[name] == train)
    flags = {name: FLAGS[name] == train for name in flag_parameters}
    positional = [flags.pop(name, value) for name, value in zip(parameters, args, strict=False)]
    return (*positional, *args[len(positional) :]), kwargs | flags


def has_frozen_statistics(module: object) -> bool:
    """Say whether a module of Linen or NNX is set to use its running averages, which training then leaves alone."""
    return getattr(module, "use_running_average", False) is True
