"""Which rows make up an epoch's batches, and how they reach the devices.

The loop names a batch by the numbers of its rows, and a feed supplies the rows. Where the rows are decides the feed:

- `InMemory`: they all fit on the device, which picks each batch itself. A small epoch then takes half the time.
- `Streamed`: they stay on disk or on the host, which sends those of the next steps.
- `Flowing`: they come from a stream that may never end, so they have no numbers beyond the present window.
- `Packed`, in `sparse_batches.py`: the host puts whole batches together, as sparse views need on a CPU.

Every feed has `rows`, and a `sharding` if several devices split each batch. Its `segments(batches, dropout)` yields the
`data` and `rows` arguments of `loop.run_epoch`, once for each part of the batches that is on the device at one time.
`dropout` is the share of a sparse view's non-zeros that each batch leaves out. Dense views ignore it.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Int
from scipy import sparse

from jaxcca._core import devices, memory, platforms
from jaxcca._core.arrays import on_device
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca._core.types import RowNumbers
from jaxcca.data.streams.flow import Flow, Place, Window
from jaxcca.data.streams.stream import prefetched
from jaxcca.train.optimizer import ROUND, Schedule
from jaxcca.train.sparse_batches import Batches, Packed, ResidentRows, as_resident, with_capacities
from jaxcca.train.step import State, step_key

_SEGMENT_NUMBERS = 2**23  # that are sent to the device at one time: 32 MB, which hides the cost of a call
_MOST_DEVICE_ENTRIES = 2**31 - 1  # JAX counts in 32 bits
_DROPOUT_STREAM = 2**20  # folded into a step's key, apart from the numbers of the views


def shuffled(rows: Batch, seed: int, epoch: int) -> RowNumbers:
    """Return an epoch's row numbers, shuffled. They depend only on the seed and the epoch, so a resumed run agrees.

    Weighted rows are drawn in proportion, by systematic resampling. So no loss needs to know of the weights.
    """
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(rows.size)
    if rows.weights is None:
        return order
    ends = np.cumsum(rows.weights) * (rows.size / rows.weights.sum())
    return np.searchsorted(ends, order + rng.random(), side="right").clip(max=rows.size - 1)


def partners(rows: Batch, seed: int, epoch: int) -> Int[np.ndarray, "rows views"]:
    """Pair the rows afresh within each group: return, for each row of the first view, the row to use of every view."""
    rng = np.random.default_rng([seed, epoch, 1])
    by_group = np.argsort(rows.groups, kind="stable")
    numbers = np.empty((rows.size, len(rows.views)), int)
    numbers[:, 0] = np.arange(rows.size)
    for view in range(1, len(rows.views)):
        numbers[by_group, view] = np.lexsort((rng.random(rows.size), rows.groups))
    return numbers


def gather(data: Batch, rows: Int[Array, " rows *views"], state: State, dropout: float) -> Batch:
    """Pick a step's batch out of the rows on the device. With groups, `rows` has a column for each view."""
    rows_by_view = [rows if rows.ndim == 1 else rows[:, view] for view in range(len(data.views))]
    batch = jax.tree.map(lambda x: x[rows_by_view[0]], data._replace(views=()))
    if data.present is not None and rows.ndim > 1:
        batch = batch._replace(present=jnp.take_along_axis(data.present, rows, 0))
    views = []
    for view, x in enumerate(data.views):
        if isinstance(x, ResidentRows):
            key = jax.random.fold_in(step_key(state), _DROPOUT_STREAM + view)
            views.append(x.batch(rows_by_view[view], key, dropout))
        else:
            views.append(x[rows_by_view[view]])
    return batch._replace(views=tuple(views))


def in_memory(rows: Batch, sharding: NamedSharding | None = None) -> "Feed":
    """Return the fastest feed for rows that are in memory. Rows that would crowd an accelerator stay on the host."""
    fits = on_device(rows) or memory.fits_on_device(rows, copies=2)
    if any(map(sparse.issparse, rows.views)):
        fits = fits and max(x.size for x in rows.views) <= _MOST_DEVICE_ENTRIES
        if fits and platforms.current().is_accelerator:
            return InMemory(rows, devices.replicate(as_resident(rows.unweighted), sharding), sharding)
        return Packed(rows, sharding)
    if fits:
        return InMemory(rows, devices.replicate(rows.unweighted, sharding), sharding)
    # With fresh partners, or rows that are drawn twice, each streamed segment would have a shape of its own.
    if rows.groups is not None or rows.weights is not None:
        return Packed(rows, sharding)
    return Streamed(rows, lambda segment: segment, sharding)


class InMemory(NamedTuple):
    """A feed whose `rows` are all on every device, as `data`."""

    rows: Batch
    data: Batch
    sharding: NamedSharding | None = None

    @property
    def is_dense(self) -> bool:
        """Whether no view is sparse. A sparse one must be told the batches' numbers of non-zeros before each epoch."""
        return not any(isinstance(x, ResidentRows) for x in self.data.views)

    def segments(self, batches: Batches, dropout: float) -> Iterator[tuple[Batch, Batches]]:
        data = self.data if self.is_dense else with_capacities(self.data, self.rows, batches)
        yield data, batches


class Streamed(NamedTuple):
    """A feed whose `rows` stay on disk or on the host. The rows of the next steps are sent while these train."""

    rows: Batch
    prepare: Callable[[Batch], Batch]  # makes them ready for the networks
    sharding: NamedSharding | None = None
    next_reading: Callable[[], Batch | None] | None = None  # of a stream that may give other rows each time

    def renewed(self) -> "Streamed":
        """Return the feed of the next epoch."""
        rows = self.next_reading() if self.next_reading else None
        return self if rows is None else self._replace(rows=rows)

    def segments(self, batches: Batches, dropout: float) -> Iterator[tuple[Batch, Batches]]:
        """Yield the rows of a few batches at a time, with those batches renumbered to suit."""
        steps = _steps_per_segment(self.rows, batches.shape[1])
        segments = (self._read(batches[start : start + steps]) for start in range(0, len(batches), steps))
        if devices.spans_processes(self.sharding):
            return segments  # an exchange of rows on a second thread could cross that of the gradients, and hang
        return prefetched(segments)

    def _read(self, batches: Batches) -> tuple[Batch, Batches]:
        """Send the rows of these batches to the devices, and renumber the batches to match."""
        row_numbers, positions = np.unique(batches, return_inverse=True)  # a disk prefers its own order
        data = self.prepare(self.rows.take(row_numbers)).unweighted
        return devices.replicate(data, self.sharding), positions.reshape(batches.shape)


class Flowing:
    """A feed that reads a stream as training goes, a window of rows at a time. Its `rows` are only a sample.

    Rows are shuffled within each window, and the next window is read while this one trains. Which rows a step gets
    depends only on its number, so a run can be cut anywhere and go on exactly.
    """

    def __init__(
        self, flow: Flow, prepare: Callable[[Batch], Batch], schedule: Schedule, sharding: NamedSharding | None
    ) -> None:
        self.rows = flow.sample
        self.sharding = sharding
        self._flow = flow
        self._prepare = prepare
        self._seed = schedule.seed
        self._batch_size = schedule.batch_size
        # A whole number of windows in each round gives every window one shape, and so one program.
        most_steps = min(_steps_per_segment(self.rows, self._batch_size), ROUND)
        self._window_steps = max(steps for steps in range(1, most_steps + 1) if ROUND % steps == 0)
        self.seek(Place(), steps=0)

    def seek(self, place: Place, steps: int) -> None:
        """Resume the stream at the `place` that `self.place(steps)` gave. Call this before any batch is read."""
        windows = self._flow.windows(self._window_steps * self._batch_size, place)
        self._windows = prefetched(map(self._sent, windows))
        self._window = Window(self.rows, place, place)
        self._window_number = steps // self._window_steps - 1

    def place(self, steps: int) -> Place:
        """Return what `seek` needs to go on, once so many steps are done."""
        is_within_window = steps // self._window_steps == self._window_number
        return self._window.start if is_within_window else self._window.end

    def batches(self, steps: int) -> Batches:
        """Return a stand-in batch for each step that remains in this round of `ROUND` steps, filled with its number."""
        end_of_round = steps - steps % ROUND + ROUND
        step_numbers = np.arange(steps, end_of_round)
        return np.broadcast_to(step_numbers[:, None], (len(step_numbers), self._batch_size))

    def segments(self, batches: Batches, dropout: float) -> Iterator[tuple[Batch, Batches]]:
        """Yield each window of the stream that these steps fall in, with the steps' batches of its shuffled rows."""
        window_numbers, steps_in_window = np.divmod(batches[:, 0], self._window_steps)
        for number in np.unique(window_numbers):
            if number > self._window_number:
                self._window = next(self._windows)
                self._window_number = int(number)
            rows = self._window.rows
            count = rows.size // self._batch_size
            wanted = steps_in_window[window_numbers == number]
            if wanted.max() >= count:
                raise InputError(
                    f"the stream ran out after {number * self._window_steps + count:,} steps, and an iterator cannot "
                    "start again; use that many steps, or give Stream a function that returns the chunks"
                )
            order = np.random.default_rng([self._seed, number]).permutation(rows.size)
            yield rows.unweighted, order[: count * self._batch_size].reshape(count, self._batch_size)[wanted]

    def _sent(self, window: Window) -> Window:
        """Return a window with its rows on the devices, and ready for the networks."""
        rows = window.rows
        if rows.size:  # one program on the device transforms them, in a fraction of the host's time
            rows = self._prepare(devices.put(rows))
        return window._replace(rows=devices.replicate(rows, self.sharding))


def _steps_per_segment(rows: Batch, batch_size: int) -> int:
    columns = sum(x.shape[1] for x in rows.matrices)
    return max(1, _SEGMENT_NUMBERS // (batch_size * columns))


Feed = InMemory | Streamed | Flowing | Packed
