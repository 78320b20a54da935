"""The default optimiser, as a chain of Optax parts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcca._core.errors import require_count
from jaxcca._core.types import Params, Scalar
from jaxcca.encoders.encoder import roles

Optimizer = Any  # an Optax gradient transformation, or `optax.MultiSteps`

TABLE_RATE = 25  # times the learning rate


class Average(NamedTuple):
    steps: Array
    average: Params


class RowSquares(NamedTuple):
    squares: Params  # for each row of a table, the sum over steps of its mean squared gradient


def default_optimizer(
    learning_rate: optax.ScalarOrSchedule = 2e-3, steps_per_epoch: int = 100, *, partial: bool = False
) -> optax.GradientTransformation:
    """AdamW with a running average of the weights, which `finish` takes as the model; and Adagrad for embedding tables.

    Averaging removes the noise that a falling rate would, without knowing when the run ends, so a run can stop early
    or be extended. The network of Z is not decayed: what it is too weak to predict leaks into the scores.

    Args:
        learning_rate: A number or a schedule. Embedding tables get 25 times as much.
        steps_per_epoch: Rows // batch size. Fewer rows overfit sooner, and get more weight decay.
        partial: Whether the model takes Z. It gets more decay again: its loss is blind to functions of Z that twist
            the signal, and only decay picks the plain encoder.

    Returns:
        The optimiser. Its state holds the learning rate, so runs that differ in that can share a program.
    """
    require_count("steps_per_epoch", steps_per_epoch)
    decay = min(1.5, 50 / steps_per_epoch) if partial else min(0.5, 20 / steps_per_epoch)

    def build(learning_rate: Scalar) -> optax.GradientTransformation:
        networks = optax.chain(
            optax.scale_by_adam(b2=0.99),
            optax.masked(_add_decay(decay), _with_role("network")),
            optax.scale_by_learning_rate(learning_rate),
            _keep_average(window=min(4 * steps_per_epoch, 200)),
        )
        tables = optax.chain(_scale_by_row_squares(), optax.scale_by_learning_rate(TABLE_RATE * learning_rate))
        return optax.chain(
            optax.masked(networks, _with_role("network", "given")), optax.masked(tables, _with_role("table"))
        )

    return optax.inject_hyperparams(build)(learning_rate=learning_rate)


def _with_role(*wanted: str) -> Callable[[Params], Params]:
    return lambda params: jax.tree.map(lambda role: role in wanted, roles(params))


def _add_decay(rate: float) -> optax.GradientTransformation:
    """Not to a weight that gets no gradient, which is frozen."""
    return optax.stateless_with_tree_map(lambda update, weight: jnp.where(update == 0, 0, update + rate * weight))


def _keep_average(window: int) -> optax.GradientTransformation:
    def init(params: Params) -> Average:
        # In half precision, a small share of a small change would round to nothing.
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), params)
        return Average(jnp.zeros((), jnp.int32), wide)

    def update(updates: Params, state: Average, params: Params = None) -> tuple[Params, Average]:
        share = jnp.maximum(1 / window, 10 / (10 + state.steps))  # early on, the last tenth of the steps
        # In this form a weight that does not move keeps every bit.
        moved = optax.apply_updates(params, updates)
        average = jax.tree.map(lambda new, old: (old + share * (new - old)).astype(old.dtype), moved, state.average)
        return updates, Average(state.steps + 1, average)

    return optax.GradientTransformation(init, update)


def _scale_by_row_squares() -> optax.GradientTransformation:
    """Adagrad with one sum a row. A row with no gradient stays as it is, so a step can skip it."""

    def init(tables: Params) -> RowSquares:
        return RowSquares(jax.tree.map(lambda table: jnp.zeros((len(table), 1), table.dtype), tables))

    def update(gradients: Params, state: RowSquares, _: Params = None) -> tuple[Params, RowSquares]:
        # No column is special, so a few stand for all, at a fraction of the cost.
        squares = jax.tree.map(lambda old, g: old + jnp.square(g[:, :32]).mean(1)[:, None], state.squares, gradients)
        return jax.tree.map(lambda g, total: jax.lax.rsqrt(total + 1e-30) * g, gradients, squares), RowSquares(squares)

    return optax.GradientTransformation(init, update)


def propose(
    optimizer: Optimizer,
    gradients: Params,
    opt_state: optax.OptState,
    params: Params,
    loss: Array,
    loss_at: Callable[[Params], Array],
) -> tuple[Params, optax.OptState]:
    """The updates and the next state. A line search or a plateau schedule takes the loss too."""
    if isinstance(optimizer, optax.MultiSteps):
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    update = optax.with_extra_args_support(optimizer).update
    return update(gradients, opt_state, params, value=loss, grad=gradients, value_fn=loss_at)


def averaged(params: Params, opt_state: optax.OptState) -> Params:
    """With each weight's running average in its place, where the optimiser keeps one."""
    if not (kept := _parts(opt_state, Average)):
        return params

    def pick(weight: Array, mean: Any) -> Array:
        return weight if isinstance(mean, optax.MaskedNode) else mean.astype(weight.dtype)

    return jax.tree.map(pick, params, kept[0].average)


def skips_rows(opt_state: optax.OptState) -> bool:
    """Whether the rows of a table that a batch does not touch can be left out of a step."""
    return bool(jax.tree.leaves(_parts(opt_state, RowSquares)))


def _parts(opt_state: optax.OptState, kind: type) -> list[Any]:
    return [x for x in jax.tree.leaves(opt_state, lambda x: isinstance(x, kind)) if isinstance(x, kind)]
