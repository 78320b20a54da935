"""Running any Flax module as an encoder: its training flags, its state and its random streams."""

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

from jaxcca._core.errors import InputError
from jaxcca._core.types import Params

ACTIVATIONS = {"relu": nn.relu, "tanh": nn.tanh, "sigmoid": nn.sigmoid, "gelu": nn.gelu}

# The names that Flax code gives to the switch between training and use, and each one's value in training.
FLAGS = dict.fromkeys(("train", "training", "is_train", "is_training"), True)
FLAGS |= dict.fromkeys(("deterministic", "use_running_average", "inference"), False)

Width = int | Literal["input"]
State = dict[str, Any]  # a module's collections other than its parameters, such as "batch_stats"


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
        options: Any = {"kernel_init": nn.initializers.lecun_uniform(), "param_dtype": x.dtype, "dtype": self.dtype}
        x = flat(x)
        for width in layer_widths(self.hidden, x.shape[1]):
            x = ACTIVATIONS[self.activation](nn.Dense(width, **options)(x))
        return nn.Dense(self.outputs, use_bias=False, **options)(x)


def layer_widths(hidden: tuple[Width, ...], inputs: int) -> tuple[int, ...]:
    return tuple(inputs if width == "input" else width for width in hidden)


def flat(x: Any) -> Any:
    return x.reshape(x.shape[0], -1)


def init_network(module: nn.Module, key: Array, x: Array) -> tuple[Params, State]:
    variables = dict(_in_mode(lambda rows: module.init(key, rows), jax.tree.map(lambda v: v[:1], x), train=False))
    # What a module sows grows with every call, and is not state.
    kept = {path: leaf for path, leaf in traverse_util.flatten_dict(variables).items() if not isinstance(leaf, tuple)}
    state = traverse_util.unflatten_dict({path: leaf for path, leaf in kept.items() if path[0] != "params"})
    return variables.get("params", {}), state


def run_network(
    module: nn.Module, params: Params, state: State, x: Array, key: Array | None = None
) -> tuple[Any, State]:
    """The output and the next state. A key means training: without one, nothing is random and nothing changes."""
    # Flax draws from "params" for any stream that it was not given.
    rngs = None if key is None else {"dropout": key, "params": jax.random.fold_in(key, 2**30)}
    variables, mutable = {"params": params, **state}, [] if key is None else list(state)
    apply = functools.partial(module.apply, variables, rngs=rngs, mutable=mutable)
    try:
        output, changed = _in_mode(apply, x, train=key is not None)
    except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
        raise InputError(
            f"{type(module).__name__} draws random numbers or changes its state outside training; give its __call__ "
            "an argument named train, and do that only if it is true"
        ) from error
    return output, state | dict(changed)


def _in_mode(call: Callable[[Array], Any], x: Array, train: bool) -> Any:
    """The outermost modules that have a flag get it set, and answer for the modules inside them."""
    inside = False

    def switch(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        nonlocal inside
        is_outermost = not inside and context.method_name == "__call__"
        if not is_outermost or (flags := _set_flags(context.module, args, kwargs, train)) is None:
            return method(*args, **kwargs)
        inside = True
        try:
            return method(*flags[0], **flags[1])
        finally:
            inside = False

    with nn.intercept_methods(switch):
        try:
            return call(x)
        except (TypeError, ValueError) as error:
            if "integer" not in str(error) or not hasattr(x, "astype"):
                raise
            return call(x.astype(jnp.int32))  # it looks its input up, as nn.Embed does


def has_frozen_statistics(module: Any) -> bool:
    """Say whether a module of Linen or NNX is set to use its running averages, which training then leaves alone."""
    return getattr(module, "use_running_average", False) is True


def _set_flags(module: nn.Module, args: Any, kwargs: Any, train: bool) -> tuple[Any, Any] | None:
    """The arguments for a call in this mode, or None if the module has no flag."""
    names = list(inspect.signature(type(module).__call__).parameters)[1:]
    fields = [name for name in FLAGS if isinstance(vars(module).get(name, ""), bool | None)]
    arguments = [name for name in names if name in FLAGS]
    if not fields and not arguments:
        return None
    if isinstance(module, nn.Dropout):  # nobody builds one to leave it off
        args, kwargs = args[:1], {name: value for name, value in kwargs.items() if name != "deterministic"}
    passed = dict(zip(names, args, strict=False)) | kwargs
    # The caller has chosen, as for a backbone whose batch statistics are frozen.
    if has_frozen_statistics(module) or any(passed.get(name) == (not FLAGS[name]) for name in arguments):
        return args, kwargs
    for name in fields:  # the module is a copy that lives for one call
        object.__setattr__(module, name, None if name in arguments else FLAGS[name] == train)
    values = {name: FLAGS[name] == train for name in arguments}
    positional = [values.pop(name, value) for name, value in zip(names, args, strict=False)]
    return (*positional, *args[len(positional) :]), kwargs | values
