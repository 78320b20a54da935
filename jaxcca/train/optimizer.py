"""The default optimiser: AdamW, with a running average of the parameters that becomes the fitted model."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcca._core.model import Params

LEARNING_RATE = 2e-3


class Average(NamedTuple):
    steps: Array
    average: Params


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
        return optax.chain(adamw, _averaging(min(4 * steps_per_epoch, 200)))

    return optax.inject_hyperparams(build)(learning_rate=LEARNING_RATE)


def propose(
    optimizer: Any, gradients: Params, opt_state: Any, params: Params, loss: Array, loss_at: Callable[[Params], Array]
) -> tuple[Params, Any]:
    """The updates and the next state. A line search or a plateau schedule takes the loss too."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    update = optax.with_extra_args_support(optimizer).update
    return update(gradients, opt_state, params, value=loss, grad=gradients, value_fn=loss_at)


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
    found = [x for x in jax.tree.leaves(opt_state, lambda x: isinstance(x, Average)) if isinstance(x, Average)]
    return found[0].average if found else params
