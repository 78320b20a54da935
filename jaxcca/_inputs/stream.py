"""Rows that arrive in chunks, because they do not all fit in memory."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np

from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.errors import InputError
from jaxcca._inputs import categories
from jaxcca._inputs.dead_columns import with_dead_columns
from jaxcca._inputs.schema import Schema, learn, paired, sentences
from jaxcca._inputs.schemas import Schemas
from jaxcca._runtime.devices import peek

Chunk = Sequence[Any]
T = TypeVar("T")

_RUN, _SAMPLED_NUMBERS = 64, 2**21


class Stream:
    """Rows in chunks. Pass this to `fit` in place of the views.

    Args:
        chunks: A finite iterable, or a function that returns one. Each chunk is (x, y), or (x, y, z) for a partial
            model, of dense numbers. Chunks may have any number of rows. Z may hold labels, if the first chunk has them
            all or its columns are of pandas's type `category`.
    """

    def __init__(self, chunks: Iterable[Chunk] | Callable[[], Iterable[Chunk]]) -> None:
        if not callable(chunks) and not isinstance(chunks, Iterable):
            raise InputError("chunks is not iterable; give an iterable of (x, y), or a function that returns one")
        self.chunks = chunks
        self.arrays: Chunk | None = None

    @classmethod
    def from_arrays(cls, *arrays: Any) -> "Stream":
        """Read arrays on disk where they are.

        Args:
            arrays: Each view and then any Z, such as `numpy.load(path, mmap_mode="r")` gives.

        Returns:
            A stream that a deep model can shuffle without a temporary copy.
        """
        paired({f"array {i}": x for i, x in enumerate(arrays)})
        size = max(256, 2**22 // sum(int(np.prod(x.shape[1:])) for x in arrays))
        stream = cls(lambda: ([x[i : i + size] for x in arrays] for i in range(0, len(arrays[0]), size)))
        stream.arrays = arrays
        return stream


def read(stream: Stream, has_given: bool) -> tuple[Schemas, Iterator[Rows]]:
    """The schemas of the first chunk, and every chunk checked against them."""
    chunks = (c for c in (stream.chunks() if callable(stream.chunks) else stream.chunks) if not _is_empty(c))
    if (first := next(chunks, None)) is None:
        raise InputError("the stream has no rows; if it was an iterator, it may have been used up")
    n_views = len(first) - has_given
    names = [f"view {i}" for i in range(n_views)] + ["Z"] * has_given
    schemas = tuple(_schema(x, name) for x, name in zip(first, names, strict=True))

    def checked(number: int, chunk: Chunk) -> Rows:
        if len(chunk) != len(schemas):
            raise InputError(f"chunk {number} has {len(chunk)} parts, and the first had {len(schemas)}; give each all")
        own = [schema._replace(name=f"chunk {number} of {schema.name}") for schema in schemas]
        matrices = list(map(Schema.read, own, paired({s.name: x for s, x in zip(own, chunk, strict=True)})))
        return Rows(*PerInput.split(matrices, n_views))

    schemas = with_dead_columns(schemas, checked(0, first))
    everything = itertools.starmap(checked, enumerate(itertools.chain([first], chunks)))
    return Schemas.split(schemas, n_views), prefetched(everything)


class Sampler:
    """Runs of rows, spread evenly over the chunks that pass, in bounded memory."""

    def __init__(self) -> None:
        self.parts: list[Rows] = []
        self.runs, self.size, self.stride = np.zeros(0, int), 0, 1

    def add(self, chunk: Rows) -> None:
        runs, self.size = (self.size + np.arange(chunk.size)) // _RUN, self.size + chunk.size
        most = np.clip(_SAMPLED_NUMBERS // sum(x.shape[1] for x in chunk.matrices), 1024, 20_480)
        while self.size > most * self.stride:
            self.stride *= 2
            if self.parts:
                self.parts = [self.rows.take(kept := np.flatnonzero(self.runs % self.stride == 0))]
                self.runs = self.runs[kept]
        if len(picked := np.flatnonzero(runs % self.stride == 0)):
            self.parts.append(chunk.map(lambda x: peek(x, picked)))
            self.runs = np.r_[self.runs, runs[picked]]

    @property
    def rows(self) -> Rows:
        return jax.tree.map(lambda *parts: np.vstack(parts), *self.parts)


def _schema(x: Any, name: str) -> Schema:
    is_labels = name == "Z" and categories.learn(x, name, partial=True)
    if hasattr(x, "tocsr") or (not is_labels and sentences(x, "a chunk") is not None):
        raise InputError("a stream takes dense numbers; pass text and sparse views whole, as they are small")
    return learn(x, f"chunk 0 of {name}", None)[0]._replace(name=name)


def _is_empty(chunk: Any) -> bool:
    if not isinstance(chunk, tuple | list):
        raise InputError(f"a chunk is a {type(chunk).__name__}; yield tuples such as (x, y)")
    return all(np.shape(x)[:1] == (0,) for x in chunk)


@contextlib.contextmanager
def on_disk(stream: Stream, schemas: Schemas, chunks: Iterator[Rows]) -> Iterator[Sequence[np.ndarray]]:
    """The rows as arrays that can be read in any order. Those of an iterator go to temporary files."""
    if stream.arrays is not None and all(
        np.asarray(x[:1]).dtype.kind in "biuf" and not hasattr(x, "iloc") and not schema.empty
        for x, schema in zip(stream.arrays, schemas.flat, strict=True)
    ):
        for _ in chunks:  # checks every value
            pass
        yield [x.reshape(len(x), -1) for x in map(np.asarray, stream.arrays)]
        return
    with contextlib.ExitStack() as stack:
        first, rows = next(chunks).matrices, 0
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in first]
        for chunk in itertools.chain([first], (own.matrices for own in chunks)):
            rows += len(chunk[0])
            for file, x, model in zip(files, chunk, first, strict=True):
                if x.dtype.itemsize > model.dtype.itemsize:
                    raise InputError("a later chunk is float64 and the first was float32; give all chunks one type")
                file.write(np.ascontiguousarray(x, model.dtype).data)
                file.flush()
        yield [np.memmap(file, x.dtype, "r", shape=(rows, x.shape[1])) for file, x in zip(files, first, strict=True)]


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Prepare each item on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
