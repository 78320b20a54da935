"""A stream that may never end, read a window of rows at a time from any place in it."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca._core.batch import Rows
from jaxcca.data.stream import Stream, checked, is_empty, opened, schemas_of

_SAMPLE_NUMBERS, _LEAST_SAMPLE, _MOST_SAMPLE = 2**24, 1024, 20_000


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
        """Return it as JSON. The state of Grain's `DataLoader` is bytes."""
        if isinstance(self.state, bytes):
            return {"chunk": self.chunk, "row": self.row, "bytes": self.state.hex()}
        return self._asdict()

    @classmethod
    def restored(cls, stored: dict[str, Any]) -> "Place":
        state = bytes.fromhex(stored["bytes"]) if "bytes" in stored else stored["state"]
        return cls(stored["chunk"], state, stored["row"])


class Window(NamedTuple):
    """Some consecutive rows, the place of the first, and the place just after the last."""

    rows: Rows
    start: Place
    end: Place


class Flow:
    """The chunks of a stream, which starts again whenever it ends. Its first rows are kept as a `sample`."""

    def __init__(self, stream: Stream, has_given: bool) -> None:
        self._stream, self._iterator, self._number = stream, opened(stream), 0
        reading = self._rest_of_reading()
        first = next(reading, None)
        self.schemas = schemas_of(stream, first and first[1], has_given)
        width = sum(schema.width for schema in self.schemas.flat)
        wanted = np.clip(_SAMPLE_NUMBERS // width, _LEAST_SAMPLE, _MOST_SAMPLE)
        self._sampled: list[tuple[Place, Rows]] = []
        count = 0
        for place, chunk in itertools.chain([first], reading):  # type: ignore[misc]
            rows = checked(self.schemas, place.chunk, chunk).map(np.array)  # a loader may fill the same buffer again
            self._sampled.append((place, rows))
            count += rows.size
            if count >= wanted:
                break
        self.sample: Rows = jax.tree.map(lambda *parts: np.vstack(parts), *(rows for _, rows in self._sampled))

    def windows(self, size: int, start: Place) -> Iterator[Window]:
        """Yield `size` rows at a time. If the stream cannot start again, its last window is shorter."""
        window, filled, end = self._room(size), 0, start
        skipped = start.row
        for place, rows in self._chunks_from(start):
            used, skipped = skipped, 0
            while used < rows.size:
                count = min(size - filled, rows.size - used)
                for room, x in zip(window.matrices, rows.matrices, strict=True):
                    room[filled : filled + count] = x[used : used + count]
                filled, used = filled + count, used + count
                end = place._replace(row=used)
                if filled == size:
                    yield Window(window, start, end)
                    window, filled, start = self._room(size), 0, end
        yield Window(window.take(slice(filled)), start, end)

    def _room(self, size: int) -> Rows:
        return self.sample.map(lambda x: np.empty((size, x.shape[1]), x.dtype))

    def _chunks_from(self, start: Place) -> Iterator[tuple[Place, Rows]]:
        """An iterator that has a state jumps to the start. Any other is read up to it."""
        if start.state is not None and start.chunk >= self._number:
            self._iterator.set_state(start.state)  # type: ignore[attr-defined]
            self._number = start.chunk
        while self._sampled:
            place, rows = self._sampled.pop(0)
            if place.chunk >= start.chunk:
                yield place, rows
        for readings in itertools.count():
            before = self._number
            for place, chunk in self._rest_of_reading():
                if place.chunk >= start.chunk:
                    yield place, checked(self.schemas, place.chunk, chunk)
            if not self._stream.is_repeatable or (readings and self._number == before):
                return
            self._iterator = opened(self._stream)

    def _rest_of_reading(self) -> Iterator[tuple[Place, Any]]:
        get_state = getattr(self._iterator, "get_state", lambda: None)
        state = copy.deepcopy(get_state())
        for chunk in self._iterator:
            if not is_empty(chunk):
                self._number += 1
                yield Place(self._number - 1, state), chunk
            state = copy.deepcopy(get_state())
