"""How an epoch's batches reach the devices."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jax.sharding import NamedSharding

from jaxcca import devices
from jaxcca.data.stream import prefetched
from jaxcca.front import Front
from jaxcca.protocol import Batch
from jaxcca.train.inputs import Inputs

_SEGMENT_NUMBERS = 2**23


class Resident(NamedTuple):
    """All the rows are on every device. With a `sharding`, the devices split each batch."""

    data: Batch
    sharding: NamedSharding | None = None

    @classmethod
    def of(cls, data: Batch, sharding: NamedSharding | None = None) -> "Resident":
        return cls(devices.replicate(data, sharding), sharding)

    @property
    def rows(self) -> int:
        return len(self.data.views[0])

    def segments(self, batches: np.ndarray) -> Iterator[tuple[Batch, np.ndarray]]:
        yield self.data, batches


class Spooled(NamedTuple):
    """The rows stay on disk. The next batches are read while these train, in the order of a run in memory."""

    inputs: Inputs
    fronts: Sequence[Front | None]
    sharding: NamedSharding | None = None

    @property
    def rows(self) -> int:
        return self.inputs.rows

    def segments(self, batches: np.ndarray) -> Iterator[tuple[Batch, np.ndarray]]:
        steps = max(1, _SEGMENT_NUMBERS // (batches.shape[1] * sum(x.shape[1] for x in self.inputs.matrices)))

        def read(part: np.ndarray) -> tuple[Batch, np.ndarray]:
            rows, places = np.unique(part, return_inverse=True)  # a disk prefers its own order
            data = self.inputs.take(rows).batch(self.fronts)
            return devices.replicate(data, self.sharding), places.reshape(part.shape)

        parts = (read(batches[start : start + steps]) for start in range(0, len(batches), steps))
        # An exchange of rows on a second thread could cross that of the gradients, and hang.
        return parts if devices.spans_processes(self.sharding) else prefetched(parts)


Feed = Resident | Spooled
