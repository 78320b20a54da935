"""A stream that may never end, read forwards a window of rows at a time.

Training that is bounded by `steps=` reads a stream this way. A checkpoint stores a `Place`, to resume from.
A *reading* is one pass over the stream, from its first chunk to its last.
"""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca._core.batch import Batch
from jaxcca.data.streams.stream import Chunk, Stream, is_empty, learn_schemas, open_stream, read_chunk

# The sample, from which scaling and the first parameters are learned, has about this many numbers, within these bounds
# on its rows.
_SAMPLE_NUMBERS = 2**24
_LEAST_SAMPLE = 1024
_MOST_SAMPLE = 20_000


class Place(NamedTuple):
    """A row of a stream.

    Attributes:
        chunk: The number of its chunk, counted through all the readings.
        state: That of the iterator before it gave the chunk, if it has `get_state` and `set_state` as Grain's do.
        row: Its number in the chunk.
    """

    chunk: int = 0
    state: Any = None
    row: int = 0

    def stored(self) -> dict[str, Any]:
        """Return the place as a dict that JSON can hold. The state of Grain's `DataLoader` is bytes."""
        if isinstance(self.state, bytes):
            return {"chunk": self.chunk, "row": self.row, "bytes": self.state.hex()}
        return self._asdict()

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Place":
        """Return the place that `stored` wrote."""
        state = bytes.fromhex(stored["bytes"]) if "bytes" in stored else stored["state"]
        return cls(stored["chunk"], state, stored["row"])


class Window(NamedTuple):
    """Some consecutive rows, the place of the first, and the place just after the last."""

    rows: Batch
    start: Place
    end: Place


class Flow:
    """The chunks of a stream. If the stream can be repeated, they start again whenever it ends.

    Attributes:
        schemas: How the chunks are read.
        sample: The stream's first rows.
    """

    def __init__(self, stream: Stream, has_given: bool) -> None:
        """Open the stream and read its sample. With `has_given`, the last part of each chunk is Z."""
        self._stream = stream
        self._iterator: Any = open_stream(stream)
        self._next_chunk = 0

        reading = self._rest_of_reading()
        first_place, first_chunk = next(reading, (Place(), None))
        self.schemas = learn_schemas(stream, first_chunk, has_given)
        # These chunks are kept for the first windows too, since the stream may not be able to give them again.
        self._sampled = self._read_sample(itertools.chain([(first_place, first_chunk)], reading))
        batches = [rows for _, rows in self._sampled]
        self.sample: Batch = jax.tree.map(lambda *parts: np.vstack(parts), *batches)

    def _read_sample(self, chunks: Iterator[tuple[Place, Any]]) -> list[tuple[Place, Batch]]:
        """Read whole chunks until they have enough rows for the sample."""
        width = sum(schema.width for schema in self.schemas.flat)
        n_wanted = np.clip(_SAMPLE_NUMBERS // width, _LEAST_SAMPLE, _MOST_SAMPLE)
        sampled = []
        for place, chunk in chunks:
            rows = read_chunk(self.schemas, place.chunk, chunk)
            sampled.append((place, rows.map(np.array)))  # a copy, as a loader may fill the same buffer again
            n_wanted -= rows.size
            if n_wanted <= 0:
                break
        return sampled

    def windows(self, size: int, start: Place) -> Iterator[Window]:
        """Yield windows of `size` rows from the `start`, which must not come before any row that was yielded earlier.

        A stream that cannot start again ends in a shorter window, which may be empty.
        """
        window = self._empty_window(size)
        n_filled = 0
        end = start
        row = start.row
        for place, chunk in self._chunks_from(start):
            while row < chunk.size:
                count = min(size - n_filled, chunk.size - row)
                for target, x in zip(window.matrices, chunk.matrices, strict=True):
                    target[n_filled : n_filled + count] = x[row : row + count]
                n_filled += count
                row += count
                end = place._replace(row=row)
                if n_filled == size:
                    yield Window(window, start, end)
                    window = self._empty_window(size)
                    n_filled = 0
                    start = end
            row = 0
        yield Window(window.take(slice(n_filled)), start, end)

    def _empty_window(self, size: int) -> Batch:
        return self.sample.map(lambda x: np.empty((size, x.shape[1]), x.dtype))

    def _chunks_from(self, start: Place) -> Iterator[tuple[Place, Batch]]:
        """Yield the chunks from the `start` on. An iterator with a state jumps there; any other is read up to it."""
        if start.state is not None and start.chunk >= self._next_chunk:
            self._iterator.set_state(start.state)
            self._next_chunk = start.chunk
        while self._sampled:
            place, rows = self._sampled.pop(0)
            if place.chunk >= start.chunk:
                yield place, rows
        has_reopened = False
        while True:
            first_of_reading = self._next_chunk
            for place, chunk in self._rest_of_reading():
                if place.chunk >= start.chunk:
                    yield place, read_chunk(self.schemas, place.chunk, chunk)
            is_used_up = has_reopened and self._next_chunk == first_of_reading
            if is_used_up or not self._stream.is_repeatable:
                return
            self._iterator = open_stream(self._stream)
            has_reopened = True

    def _rest_of_reading(self) -> Iterator[tuple[Place, Chunk]]:
        """Yield the chunks that the open iterator has left, each with the place of its first row."""
        state = self._iterator_state()
        for chunk in self._iterator:
            if not is_empty(chunk):
                place = Place(self._next_chunk, state)
                self._next_chunk += 1
                yield place, chunk
            state = self._iterator_state()

    def _iterator_state(self) -> Any:
        """Return a copy of the iterator's state, or None if it does not offer one."""
        if not hasattr(self._iterator, "get_state"):
            return None
        return copy.deepcopy(self._iterator.get_state())
