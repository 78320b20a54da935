"""Batches that the host puts together while the device trains: those with sparse views, or with groups."""

import math
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from scipy import sparse

from jaxcca._core.batch import Batch, Rows
from jaxcca._formulas.sparse_rows import SparseRows, pick
from jaxcca._inputs.stream import prefetched
from jaxcca._runtime import devices
from jaxcca._runtime.compiling import compiled
from jaxcca.deep.base import DeepModel
from jaxcca.encoders._encoder import TABLES
from jaxcca.train.optimizer import Optimizer, RowSquares, skips_rows
from jaxcca.train.step import State, ended, step

SEGMENT_STEPS = 4


class Packed(NamedTuple):
    """With a `sharding`, the devices split each batch."""

    rows: Rows
    sharding: NamedSharding | None = None

    def segments(self, batches: np.ndarray, dropout: float = 0.0) -> Iterator[tuple[Batch, int]]:
        """Stacks of batches, and how many of each are real. `batches` is steps × rows, and with groups × views."""
        usual = [_usual_sizes(x, batches.shape[1], dropout) if sparse.issparse(x) else None for x in self.rows.views]

        def stack(part: np.ndarray) -> tuple[Batch, int]:
            each = [part if part.ndim == 2 else part[..., view] for view in range(len(usual))]
            views = tuple(map(_stacked, self.rows.views, each, usual, [dropout] * len(usual)))
            others = self.rows.batch._replace(views=(), present=None)
            batch = jax.tree.map(lambda x: _stacked(x, each[0]), others)._replace(views=views)
            if self.rows.present is not None:
                batch = batch._replace(present=np.stack(list(map(_stacked, self.rows.present.T, each)), -1))
            return devices.replicate(batch, self.sharding), len(part)

        parts = np.split(batches, range(SEGMENT_STEPS, len(batches), SEGMENT_STEPS))
        return prefetched(map(devices.in_this_precision(stack), parts))


def _sizes(x: Any) -> tuple[int, int]:
    return x.nnz, int(np.count_nonzero(np.bincount(x.indices)))


def _thinned(x: Any, rows: np.ndarray, dropout: float) -> Any:
    """Dropout here spares the device a third of its work. The rows seed it, so a resumed run repeats it."""
    x, rng = x[rows], np.random.default_rng([x.nnz, zlib.crc32(rows.astype("<i8").tobytes())])
    x.data *= (rng.random(x.nnz, np.float32) >= dropout) * x.dtype.type(1 / (1 - dropout))
    x.eliminate_zeros()
    return x


def _usual_sizes(x: Any, batch_size: int, dropout: float) -> np.ndarray:
    """Room for the non-zeros of nearly any batch, and for the columns that it uses."""
    rng = np.random.default_rng(0)
    found = np.array([_sizes(_thinned(x, rng.choice(x.shape[0], batch_size, False), dropout)) for _ in range(6)])
    return (1.02 * found.mean(0) + 6 * found.std(0) + 64).astype(int)


def _stacked(x: Any, batches: np.ndarray, usual: Any = None, dropout: float = 0.0) -> Any:
    """Always `SEGMENT_STEPS` of them, and sizes that grow by doubling, so that there is little to compile."""
    if not sparse.issparse(x):
        return x[batches[np.arange(SEGMENT_STEPS).clip(max=len(batches) - 1)]]
    parts = [_thinned(x, own, dropout) for own in batches]
    needed = np.max(list(map(_sizes, parts)), 0)
    capacity, most_used = (int(u) << math.ceil(math.log2(max(n / u, 1))) for n, u in zip(needed, usual, strict=True))
    each = [SparseRows.for_training(part, capacity, min(most_used, x.shape[1])) for part in parts]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each, *each[-1:] * (SEGMENT_STEPS - len(each)))


def run_segment(
    model: DeepModel,
    optimizer: Optimizer,
    state: State,
    data: Batch,
    count: Array,
    sharding: NamedSharding | None = None,
) -> tuple[State, Array]:
    """As `run_epoch`, for the first `count` of a stack of batches."""

    def advance(number: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        batch = jax.tree.map(lambda x: x[number], data)
        batch = jax.lax.with_sharding_constraint(batch, sharding) if sharding else batch
        state, loss = _step_on_used_rows(model, optimizer, carried[0], batch)
        return state, carried[1] + (loss / count).astype(carried[1].dtype)

    state, loss = jax.lax.fori_loop(0, count, advance, (state, jnp.zeros(())))
    return ended(state, loss, sharding)


def compiled_segment() -> Any:
    """It takes over the state's memory, and so changes a table in place."""
    return compiled(run_segment, "optimizer", "sharding", use="steps", donate="state")


def _step_on_used_rows(model: DeepModel, optimizer: Optimizer, state: State, batch: Batch) -> tuple[State, Array]:
    """`step`, at a cost that does not grow with the tables, if the optimiser allows it."""
    if not skips_rows(state.opt_state):
        state, info = step(model, optimizer, state, batch)
        return state, info.loss
    tables, views = state.params[TABLES], {f"view{view}": x for view, x in enumerate(batch.views)}
    used = {name: views[name].used for name in tables}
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
    views |= {name: views[name].replace(whole_table=table) for name, table in tables.items()}
    opt_state = map_squares(lambda rows, squares: pick(squares, rows), state.opt_state)
    small = state._replace(params=state.params | {TABLES: zeros}, opt_state=opt_state)
    small, info = step(model, optimizer, small, batch._replace(views=tuple(views.values())))
    moves = small.params[TABLES]
    tables = jax.tree.map(lambda old, rows, move: old.at[rows].add(move, **sorted_rows), tables, used, moves)
    opt_state = map_squares(
        lambda rows, old, new: old.at[rows].set(new, **sorted_rows), state.opt_state, small.opt_state
    )
    return small._replace(params=small.params | {TABLES: tables}, opt_state=opt_state), info.loss
