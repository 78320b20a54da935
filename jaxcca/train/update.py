"""Training as two pure functions, `init` and `step`, and an epoch as one scan over `step`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxcca.compiling import compiled
from jaxcca.errors import InputError
from jaxcca.linalg import as_float
from jaxcca.protocol import Batch, DeepModel, Params, Stats


class State(NamedTuple):
    """All that the next step depends on."""

    params: Params
    stats: Stats
    opt_state: optax.OptState
    key: Array
    step: Array


class Info(NamedTuple):
    """A step's diagnostics. Traced code cannot raise, so a failure shows as a loss that is not finite."""

    loss: Array


@functools.partial(jax.jit, static_argnames="optimizer")
def init(model: DeepModel, optimizer: optax.GradientTransformation, key: Array, batch: Batch) -> State:
    """The state before the first step.

    `batch` gives the first running statistics and the linear start, so pass all the rows that you can.
    """
    _require_paired(model, batch)
    init_key, step_key = jax.random.split(key)
    params, stats = model.init(init_key, jax.tree.map(as_float, batch))
    return State(params, stats, optimizer.init(params), step_key, jnp.zeros((), jnp.int32))


@functools.partial(jax.jit, static_argnames="optimizer")
def step(model: DeepModel, optimizer: optax.GradientTransformation, state: State, batch: Batch) -> tuple[State, Info]:
    """One gradient step. Model, state and batch are pytrees, and vmap can map over any of them."""
    _require_paired(model, batch)
    key = jax.random.fold_in(state.key, state.step)
    (loss, stats), gradients = jax.value_and_grad(model.loss, has_aux=True)(
        state.params, state.stats, jax.tree.map(as_float, batch), key
    )
    updates, opt_state = optimizer.update(gradients, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    return State(params, stats, opt_state, state.key, state.step + 1), Info(loss)


def run_epoch(
    model: DeepModel,
    optimizer: optax.GradientTransformation,
    state: State,
    data: Batch,
    rows: Array,
    sharding: NamedSharding | None = None,
) -> tuple[State, Info]:
    """Take one step for each row of `rows`, which holds the indices of a batch. If the state ends non-finite, so
    do the losses.

    With a `sharding`, the devices split each batch. The step is the same program, so its covariances are global.
    """

    def advance(state: State, picked: Array) -> tuple[State, Info]:
        batch = take(data, picked)
        return step(model, optimizer, state, jax.lax.with_sharding_constraint(batch, sharding) if sharding else batch)

    state, info = jax.lax.scan(advance, state, rows)
    leaves = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves((state.params, state.stats))])
    result = state, Info(jnp.where(jnp.isfinite(leaves).all(), info.loss, jnp.nan))
    return (
        jax.lax.with_sharding_constraint(result, NamedSharding(sharding.mesh, PartitionSpec())) if sharding else result
    )


def run_epochs(
    models: DeepModel, optimizer: optax.GradientTransformation, states: State, data: Batch, rows: Array
) -> tuple[State, Info]:
    """`run_epoch` for a stack of models, states and rows, on the same data."""
    return jax.vmap(lambda model, state, own: run_epoch(model, optimizer, state, data, own))(models, states, rows)


def compiled_init() -> Any:
    return compiled(init, "optimizer", use="once")


def compiled_epoch(mapped: bool = False) -> Any:
    if mapped:
        return compiled(run_epochs, "optimizer", use="steps")
    return compiled(run_epoch, "optimizer", "sharding", use="steps")


def take(data: Batch, rows: Any) -> Batch:
    return jax.tree.map(lambda x: x[rows], data)


def _require_paired(model: DeepModel, batch: Batch) -> None:
    model.require_inputs(len(batch.views), batch.given is not None)
    shapes = [x.shape for x in jax.tree.leaves(batch)]
    if any(len(shape) < 2 or shape[0] != shapes[0][0] for shape in shapes):
        raise InputError(f"a batch has shapes {shapes}; give rows × columns arrays with the same number of rows")
