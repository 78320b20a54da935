"""Which rows make up an epoch's batches, and how they reach the devices."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jax.sharding import NamedSharding
from scipy import sparse

from jaxcca._core import device_memory, devices, platforms
from jaxcca._core.arrays import on_device
from jaxcca._core.batch import Batch, Rows
from jaxcca.data.stream import prefetched
from jaxcca.train.flowing import Flowing
from jaxcca.train.packed import Packed
from jaxcca.train.resident import Resident

_SEGMENT_NUMBERS = 2**23


def shuffled(rows: Rows, seed: int, epoch: int) -> np.ndarray:
    """An epoch's rows. They depend on nothing but the seed and the epoch, so a resumed run repeats them.

    Weighted rows are drawn in proportion, by systematic resampling. So any loss is weighted, without knowing it.
    """
    rng = np.random.default_rng([seed, epoch])
    order = rng.permutation(rows.size)
    if rows.weights is None:
        return order
    ends = np.cumsum(rows.weights) * (rows.size / rows.weights.sum())
    return np.searchsorted(ends, order + rng.random(), side="right").clip(max=rows.size - 1)


def partners(rows: Rows, seed: int, epoch: int) -> np.ndarray:
    """Rows × views. Each view after the first is shuffled within each group, afresh in every epoch."""
    rng, found = np.random.default_rng([seed, epoch, 1]), np.empty((rows.size, len(rows.views)), int)
    in_order = np.argsort(rows.groups, kind="stable")
    for view in range(len(rows.views)):
        found[in_order, view] = np.lexsort((rng.random(rows.size), rows.groups)) if view else in_order
    return found


def in_memory(rows: Rows, sharding: NamedSharding | None = None) -> "Feed":
    """Rows that would crowd the accelerator stay on the host."""
    fits = on_device(rows) or device_memory.fits(rows, copies=2)
    if not any(map(sparse.issparse, rows.views)):
        if fits:
            return InMemory(rows, devices.replicate(rows.batch, sharding), sharding)
        return Streamed(rows, Rows._make, sharding) if rows.groups is None else Packed(rows, sharding)
    fits = fits and max(x.size for x in rows.views) < 2**31  # JAX counts in 32 bits
    return Resident.of(rows, sharding) if fits and platforms.current().is_accelerator else Packed(rows, sharding)


class InMemory(NamedTuple):
    """All the `rows` are on every device, as `data`. With a `sharding`, the devices split each batch."""

    rows: Rows
    data: Batch
    sharding: NamedSharding | None = None

    def segments(self, batches: np.ndarray, _: float) -> Iterator[tuple[Batch, np.ndarray]]:
        yield self.data, batches


class Streamed(NamedTuple):
    """The `rows` stay on disk or on the host. The next batches are sent while these train, in the usual order."""

    rows: Rows
    prepare: Callable[[Rows], Rows]
    sharding: NamedSharding | None = None
    next_reading: Callable[[], Rows | None] | None = None  # of a stream that may give other rows each time

    def renewed(self) -> "Streamed":
        """Return the feed of the next epoch."""
        rows = self.next_reading and self.next_reading()
        return self._replace(rows=rows) if rows else self

    def segments(self, batches: np.ndarray, _: float) -> Iterator[tuple[Batch, np.ndarray]]:
        steps = max(1, _SEGMENT_NUMBERS // (batches.shape[1] * sum(x.shape[1] for x in self.rows.matrices)))

        def read(part: np.ndarray) -> tuple[Any, np.ndarray]:
            index, places = np.unique(part, return_inverse=True)  # a disk prefers its own order
            data = self.prepare(self.rows.take(index)).batch
            return devices.replicate(data, self.sharding), places.reshape(part.shape)

        parts = (read(batches[start : start + steps]) for start in range(0, len(batches), steps))
        # An exchange of rows on a second thread could cross that of the gradients, and hang.
        return parts if devices.spans_processes(self.sharding) else prefetched(parts)


Feed = InMemory | Streamed | Flowing | Packed | Resident
