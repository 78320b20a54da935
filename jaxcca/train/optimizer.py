"""The default optimiser: AdamW, with a running average of the parameters that becomes the fitted model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcca._core.model import Params
from jaxcca.deep.base import TABLES

LEARNING_RATE = 2e-3
TABLE_RATE = 25  # times the learning rate


class Average(NamedTuple):
    steps: Array
    average: Params


class WithTables(NamedTuple):
    """`squares` holds each table row's sum of mean squared gradients."""

    squares: Params
    rest: optax.OptState


@functools.cache  # the same object each time, so that a second fit finds its compiled code
def default_optimizer(steps_per_epoch: int, partial: bool) -> optax.GradientTransformation:
    """Fewer rows overfit sooner, and get more decay. A partial model gets more again: its loss is blind to
    functions of Z that twist the signal, and only decay picks the plain one.

    Averaging removes the noise that a falling rate would, without knowing when the run ends, so a run can
    stop early or be extended.
    """
    decay = min(1.5, 50 / steps_per_epoch) if partial else min(0.5, 20 / steps_per_epoch)

    def build(learning_rate: float) -> optax.GradientTransformation:
        adamw = optax.chain(optax.scale_by_adam(b2=0.99), _decay(decay), optax.scale_by_learning_rate(learning_rate))
        return _with_tables(optax.chain(adamw, _averaging(min(4 * steps_per_epoch, 200))), TABLE_RATE * learning_rate)

    return optax.inject_hyperparams(build)(learning_rate=LEARNING_RATE)


def propose(
    optimizer: Any, gradients: Params, opt_state: Any, params: Params, loss: Array, loss_at: Callable[[Params], Array]
) -> tuple[Params, Any]:
    """The updates and the next state. A line search or a plateau schedule takes the loss too."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    update = optax.with_extra_args_support(optimizer).update
    return update(gradients, opt_state, params, value=loss, grad=gradients, value_fn=loss_at)


def _with_tables(rest: optax.GradientTransformation, rate: float) -> optax.GradientTransformation:
    """Tables take Adagrad, with one sum a row. A row with no gradient stays as it is, so a step can skip it."""

    def without(tree: Params) -> Params:
        return {name: own for name, own in tree.items() if name != TABLES}

    def init(params: Params) -> optax.OptState:
        if not isinstance(params, dict) or TABLES not in params:
            return rest.init(params)
        squares = jax.tree.map(lambda table: jnp.zeros((len(table), 1), table.dtype), params[TABLES])
        return WithTables(squares, rest.init(without(params)))

    def update(gradients: Params, state: Any, params: Params = None) -> tuple[Params, optax.OptState]:
        if not isinstance(state, WithTables):
            return rest.update(gradients, state, params)
        # No column is special, so a few stand for all, at a fraction of the cost.
        squares = jax.tree.map(
            lambda old, g: old + jnp.square(g[:, :32]).mean(1)[:, None], state.squares, gradients[TABLES]
        )
        moves = jax.tree.map(lambda g, total: -rate * jax.lax.rsqrt(total + 1e-30) * g, gradients[TABLES], squares)
        updates, state = rest.update(without(gradients), state.rest, without(params))
        return updates | {TABLES: moves}, WithTables(squares, state)

    return optax.GradientTransformation(init, update)


def skips_rows(opt_state: optax.OptState) -> bool:
    """Whether the rows of a table that a batch does not touch can be left out of a step."""
    return bool(_parts(opt_state, WithTables))


def _decay(rate: float) -> optax.GradientTransformation:
    """Not of a weight that gets no gradient, which is frozen. Nor of the network of Z: what that is too weak to
    predict leaks into the scores.
    """

    def decayed(path: Any, update: Array, weight: Array) -> Array:
        of_given = bool(path) and getattr(path[0], "key", None) == "given"
        return update if of_given else jnp.where(update == 0, 0, update + rate * weight)

    return optax.stateless(lambda updates, params: jax.tree.map_with_path(decayed, updates, params))


def _averaging(window: int) -> optax.GradientTransformation:
    def update(updates: Any, state: Average, params: Params = None) -> tuple[Any, Average]:
        share = jnp.maximum(1 / window, 10 / (10 + state.steps))  # early on, the last tenth of the steps
        # In this form a weight that does not move keeps every bit.
        moved = optax.apply_updates(params, updates)
        average = jax.tree.map(lambda new, old: (old + share * (new - old)).astype(old.dtype), moved, state.average)
        return updates, Average(state.steps + 1, average)

    return optax.GradientTransformation(lambda params: Average(jnp.zeros((), jnp.int32), params), update)


def averaged(params: Params, opt_state: optax.OptState) -> Params:
    """The running average if the optimiser keeps one, else the parameters."""
    found = _parts(opt_state, Average)
    return params if not found else params | found[0].average if skips_rows(opt_state) else found[0].average


def _parts(opt_state: optax.OptState, kind: type) -> list[Any]:
    return [x for x in jax.tree.leaves(opt_state, lambda x: isinstance(x, kind)) if isinstance(x, kind)]
