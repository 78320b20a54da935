"""A step whose cost does not grow with the embedding tables, since it touches only the rows that its batch uses.

The ordinary step is given a small stand-in for each embedding table: a change to the used rows, which starts at 0. The
batch carries the whole table for the forward pass. Afterwards the change is added to those rows.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Int

from jaxcca._core.batch import Batch
from jaxcca.deep.base import DeepModel, encoder_name
from jaxcca.encoders.encoder import TABLES
from jaxcca.encoders.sparse_rows import take_rows
from jaxcca.train.optimizer import Optimizer, RowSquares
from jaxcca.train.step import State, take_step

UsedRows = dict[str, Int[Array, " used"]]  # of each embedding table: ascending, and then padding that is out of range

_LAST_INDEX = np.iinfo(np.int32).max
_SCATTER: dict[str, Any] = {"mode": "drop", "indices_are_sorted": True, "unique_indices": True}


def step_on_used_rows(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Array]:
    """Return the next state and the loss that `take_step` would. The optimiser must be one that `skips_rows`."""
    tables = state.params[TABLES]
    used, batch = _with_tables(model, tables, batch)

    zeros = jax.tree.map(lambda table, rows: jnp.zeros((len(rows), table.shape[1]), table.dtype), tables, used)
    small_opt_state = _map_row_squares(lambda rows, squares: take_rows(squares, rows), used, state.opt_state)
    small = state._replace(params=state.params | {TABLES: zeros}, opt_state=small_opt_state)
    small, loss, _ = take_step(model, optimizer, small, batch)

    changes = small.params[TABLES]
    tables = jax.tree.map(lambda table, rows, change: table.at[rows].add(change, **_SCATTER), tables, used, changes)
    opt_state = _map_row_squares(
        lambda rows, old, new: old.at[rows].set(new, **_SCATTER), used, state.opt_state, small.opt_state
    )
    return small._replace(params=small.params | {TABLES: tables}, opt_state=opt_state), loss


def _with_tables(model: DeepModel, tables: dict[str, Array], batch: Batch) -> tuple[UsedRows, Batch]:
    """Return the rows of each embedding table that the batch uses, and the batch with those tables attached."""
    views = list(batch.views)
    used = {}
    for name, table in tables.items():
        sharing = [view for view in range(len(views)) if encoder_name(model, view) == name]
        is_tied = len(sharing) > 1
        rows = jnp.concatenate([views[view].used for view in sharing])
        if is_tied:
            rows = jnp.unique(rows, size=len(rows), fill_value=_LAST_INDEX)
            # The padding must not repeat either, since the updates promise unique indices.
            rows = jnp.minimum(rows, _LAST_INDEX - jnp.arange(len(rows), dtype=rows.dtype)[::-1])
        used[name] = rows
        for view in sharing:
            places = jnp.searchsorted(rows, views[view].used) if is_tied else None
            views[view] = views[view].replace(whole_table=table, places=places)
    return used, batch._replace(views=tuple(views))


def _map_row_squares(function: Callable[..., Array], used: UsedRows, *opt_states: optax.OptState) -> optax.OptState:
    """Return the last of the states, with new sums of squares for each embedding table.

    `function` computes them from the table's used rows, and from its sums in each of the states.
    """

    def replace(*parts: optax.OptState) -> optax.OptState:
        last = parts[-1]
        if not isinstance(last, RowSquares):
            return last
        squares = jax.tree.map(function, used, *(part.squares[TABLES] for part in parts))
        return RowSquares(last.squares | {TABLES: squares})

    return jax.tree.map(replace, *opt_states, is_leaf=lambda part: isinstance(part, RowSquares))
