"""Many steps as one program."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from jaxcca._core.batch import Batch
from jaxcca._core.compiling import compiled
from jaxcca._core.platforms import Use
from jaxcca.deep.base import DeepModel, encoder_name
from jaxcca.encoders.encoder import TABLES
from jaxcca.encoders.sparse_rows import pick
from jaxcca.train.optimizer import Optimizer, RowSquares, skips_rows
from jaxcca.train.resident import ResidentRows
from jaxcca.train.step import State, take_step

_LAST_INDEX = np.iinfo(np.int32).max


def run_epoch(
    model: DeepModel,
    optimizer: Optimizer,
    state: State,
    data: Batch,
    rows: Array,
    sharding: NamedSharding | None = None,
) -> tuple[State, Array]:
    """A step for each row of `rows`, which holds the indices of a batch; and the mean loss, NaN if anything diverged.

    If `rows` is one number, `data` is a stack of batches, of which that many are real. With a `sharding`, the devices
    split each batch. The step is the same program, so its covariances are global.
    """
    count: Any = len(rows) if jnp.ndim(rows) else rows

    def advance(number: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        if jnp.ndim(rows):
            batch = _gathered(data, rows[number], carried[0], model.sparse_dropout)
        else:
            batch = jax.tree.map(lambda x: x[number], data)
        batch = jax.lax.with_sharding_constraint(batch, sharding) if sharding else batch
        state, loss = _step_on_used_rows(model, optimizer, carried[0], batch)
        return state, carried[1] + (loss / count).astype(carried[1].dtype)

    state, loss = jax.lax.fori_loop(0, count, advance, (state, jnp.zeros(())))
    leaves = [x.sum(1) if x.ndim == 2 and x.size > 2**20 else x for x in jax.tree.leaves((state.params, state.stats))]
    result = state, jnp.where(jnp.isfinite(jnp.concatenate([x.ravel() for x in leaves])).all(), loss, jnp.nan)
    whole = sharding and NamedSharding(sharding.mesh, PartitionSpec())
    return jax.lax.with_sharding_constraint(result, whole) if whole else result


def _gathered(data: Batch, rows: Array, state: State, dropout: float) -> Batch:
    """With groups, `rows` has a column for each view."""
    each = [rows if rows.ndim == 1 else rows[:, view] for view in range(len(data.views))]

    def of_view(view: int, x: Any) -> Any:
        if not isinstance(x, ResidentRows):
            return x[each[view]]
        return x.batch(each[view], jax.random.fold_in(jax.random.fold_in(state.key, state.step), 2**20 + view), dropout)

    batch = jax.tree.map(lambda x: x[each[0]], data._replace(views=()))
    if data.present is not None and rows.ndim > 1:
        batch = batch._replace(present=jnp.take_along_axis(data.present, rows, 0))
    return batch._replace(views=tuple(itertools.starmap(of_view, enumerate(data.views))))


def _run_each(models: DeepModel, optimizer: Optimizer, states: State, data: Batch, rows: Array) -> tuple[State, Array]:
    return jax.vmap(lambda model, state, order: run_epoch(model, optimizer, state, data, order))(models, states, rows)


def compiled_epoch(mapped: bool = False, donate: bool = True, tables: bool = False) -> Any:
    """With `donate` it takes over the state's memory. If `mapped`, it takes a stack of models, states and rows."""
    if mapped:
        return compiled(_run_each, "optimizer", use="steps", donate="states" if donate else None)
    use: Use = "table steps" if tables else "steps"
    return compiled(run_epoch, "optimizer", "sharding", use=use, donate="state" if donate else None)


def _step_on_used_rows(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Array]:
    """`step`, at a cost that does not grow with the tables, if the optimiser allows it."""
    if not skips_rows(state.opt_state):
        return take_step(model, optimizer, state, batch)[:2]
    tables, views = state.params[TABLES], list(batch.views)
    used = {}
    for name, table in tables.items():
        sharing = [view for view in range(len(views)) if encoder_name(model, view) == name]
        used[name] = rows = jnp.concatenate([views[view].used for view in sharing])
        if len(sharing) > 1:
            rows = jnp.unique(rows, size=len(rows), fill_value=_LAST_INDEX)
            # The padding must not repeat either, since the updates promise unique indices.
            used[name] = rows = jnp.minimum(rows, _LAST_INDEX - jnp.arange(len(rows), dtype=rows.dtype)[::-1])
        for view in sharing:
            places = jnp.searchsorted(rows, views[view].used) if len(sharing) > 1 else None
            views[view] = views[view].replace(whole_table=table, places=places)
    sorted_rows: Any = {"mode": "drop", "indices_are_sorted": True, "unique_indices": True}

    def map_squares(function: Callable[..., Array], *opt_states: Any) -> Any:
        """Of the used rows, and each state's sums for a table. All else is the last state's."""

        def mapped(*parts: Any) -> Any:
            if not isinstance(parts[-1], RowSquares):
                return parts[-1]
            squares = jax.tree.map(function, used, *(part.squares[TABLES] for part in parts))
            return RowSquares(parts[-1].squares | {TABLES: squares})

        return jax.tree.map(mapped, *opt_states, is_leaf=lambda part: isinstance(part, RowSquares))

    # The step sees only a change to the used rows, which starts at 0.
    zeros = jax.tree.map(lambda table, rows: jnp.zeros((len(rows), table.shape[1]), table.dtype), tables, used)
    opt_state = map_squares(lambda rows, squares: pick(squares, rows), state.opt_state)
    small = state._replace(params=state.params | {TABLES: zeros}, opt_state=opt_state)
    small, loss, _ = take_step(model, optimizer, small, batch._replace(views=tuple(views)))
    moves = small.params[TABLES]
    tables = jax.tree.map(lambda old, rows, move: old.at[rows].add(move, **sorted_rows), tables, used, moves)
    states = state.opt_state, small.opt_state
    opt_state = map_squares(lambda rows, old, new: old.at[rows].set(new, **sorted_rows), *states)
    return small._replace(params=small.params | {TABLES: tables}, opt_state=opt_state), loss
