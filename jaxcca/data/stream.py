"""Rows that arrive in chunks, because they do not all fit in memory."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Batch, PerInput, Rows
from jaxcca._core.devices import from_every_process, peek
from jaxcca._core.errors import InputError
from jaxcca.data import annotated, categories
from jaxcca.data.dead_columns import with_dead_columns
from jaxcca.data.preparation import Preparation, Prepare, kinds_of, row_totals
from jaxcca.data.schema import Schema, learn, matched_rows, paired, sentences
from jaxcca.data.schemas import Schemas
from jaxcca.encoders.layout import is_tree

Chunk = Sequence[Any] | Mapping[str, Any]
T = TypeVar("T")

_RUN, _SAMPLED_NUMBERS = 64, 2**21
_ENDLESS = 10**12  # chunks. Grain gives the largest integer as the length, and batching divides that
_LEAST_ROWS, _CHUNK_NUMBERS = 256, 2**22


class Stream:
    """Rows in chunks. Pass this to `fit` in place of the views.

    Args:
        chunks: An iterable, such as a Grain data set, or a function that returns one. A deep model reads it afresh in
            each epoch, and with `steps=` it may be endless. Each chunk is (x, y), or (x, y, z) for a partial model, of
            numbers; or a `Batch`; or a dict of the views, with any Z as "given". For your own encoder, a view may be a
            pytree. Chunks may have any number of rows. Z may hold labels, if the first chunk has them all or its
            columns are of pandas's type `category`. For `CCA`, `PCCA`, `PLS` and `GCCA` a view may be sparse; the
            chunks are then read some twenty times, and must be the same each time.
    """

    def __init__(self, chunks: Iterable[Chunk] | Callable[[], Iterable[Chunk]]) -> None:
        if not callable(chunks) and not isinstance(chunks, Iterable):
            raise InputError("chunks is not iterable; give an iterable of (x, y), or a function that returns one")
        self.chunks = chunks
        self.arrays: Sequence[Any] | None = None
        self.preparations: Sequence[Preparation | None] = ()

    @property
    def is_repeatable(self) -> bool:
        """Whether the chunks can be read again."""
        return not isinstance(self.chunks, Iterator)

    @property
    def is_fixed(self) -> bool:
        """Whether every reading is sure to give the same rows, and to end."""
        return self.arrays is not None or isinstance(self.chunks, list | tuple)

    @property
    def is_endless(self) -> bool:
        """Whether it says that it never ends, as a Grain data set that repeats does."""
        return isinstance(self.chunks, Sized) and len(self.chunks) > _ENDLESS

    @classmethod
    def from_arrays(cls, *arrays: Any) -> "Stream":
        """Read arrays on disk where they are.

        Args:
            arrays: Each view and then any Z, such as `numpy.load(path, mmap_mode="r")` gives, or backed AnnData.

        Returns:
            A stream that a deep model can shuffle without a temporary copy.
        """
        matched_rows({f"array {i}": x for i, x in enumerate(arrays)})
        numbers = sum(annotated.in_memory(x[:_LEAST_ROWS]).size for x in arrays)  # a sparse matrix counts its non-zeros
        size = max(_LEAST_ROWS, _LEAST_ROWS * _CHUNK_NUMBERS // max(numbers, 1))
        stream = cls(lambda: ([x[i : i + size] for x in arrays] for i in range(0, arrays[0].shape[0], size)))
        stream.arrays = arrays
        return stream


def read(stream: Stream, has_given: bool, allows_sparse: bool = False) -> tuple[Schemas, Iterator[Rows]]:
    """The schemas of the first chunk, and every chunk checked against them."""
    chunks = _chunks(stream)
    first = next(chunks, None)
    schemas = schemas_of(stream, first, has_given, allows_sparse)
    return schemas, _all_checked(schemas, itertools.chain([first], chunks))


def schemas_of(stream: Stream, first: Chunk | None, has_given: bool, allows_sparse: bool = False) -> Schemas:
    """Learn how to read the stream from its first chunk."""
    if first is None:
        raise InputError("the stream has no rows; if it was an iterator, it may have been used up")
    titles: list[str | None] = [None] * len(_parts(first))
    if isinstance(first, Mapping):
        if has_given != ("given" in first):
            raise InputError('a chunk that is a dict has Z as "given" if the model is partial, and otherwise none')
        titles = [*(key for key in first if key != "given"), None]
    parts = list(map(annotated.in_memory, _parts(first, titles)))
    n_views = len(parts) - has_given
    names = [f"view {i}" for i in range(n_views)] + ["Z"] * has_given
    each = zip(parts, names, titles, [*stream.preparations, *[None] * len(parts)], strict=False)
    flat = [_schema(x, name, allows_sparse)._replace(preparation=how, title=title) for x, name, title, how in each]
    rows = checked(Schemas.split(flat, n_views), 0, first)
    return Schemas.split(with_dead_columns(tuple(flat), rows), n_views)


def reread(stream: Stream, schemas: Schemas) -> Iterator[Rows]:
    return _all_checked(schemas, _chunks(stream))


def require_repeatable(stream: Stream, reason: str) -> None:
    if not stream.is_repeatable:
        raise InputError(f"{reason}, and an iterator gives only one; give Stream a function that returns the chunks")


def unchanging(readings: Iterable[Iterator[Rows]]) -> Iterator[Iterator[Rows]]:
    """Pass on each reading of a stream, and stop at the end of one that had other rows than the first, in any order."""
    marks: list[np.ndarray] = []

    def watched(chunks: Iterator[Rows]) -> Iterator[Rows]:
        mark = np.zeros(2)
        for chunk in chunks:
            mark += (
                chunk.size,
                sum(abs(x.data if sparse.issparse(x) else np.asarray(x)).sum(dtype=float) for x in chunk.views),
            )
            yield chunk
        marks.append(mark)
        if not np.allclose(mark, marks[0], rtol=1e-9):
            raise InputError(
                "the stream gave other rows when it was read again; make it return the same ones each time"
            )

    return map(watched, readings)


def with_preparations(stream: Stream, has_given: bool, prepare: Prepare, shared: bool) -> Stream:
    """Learn what `prepare` needs, in a pass of its own. If the rows are `shared`, every process learns the same."""
    if prepare is None:
        return stream
    require_repeatable(stream, "prepare takes a pass of its own")
    schemas, chunks = read(stream, has_given, allows_sparse=True)
    kinds = kinds_of(prepare, len(schemas.views))
    if "ranks" in kinds:
        raise InputError('"ranks" need all the rows at once; pass arrays, or prepare by "log"')
    totals = np.vstack([np.column_stack(list(map(row_totals, chunk.views))) for chunk in chunks])
    totals = np.vstack(from_every_process(totals)) if shared else totals
    each = enumerate(zip(schemas.views, kinds, strict=True))
    prepared = copy.copy(stream)
    prepared.preparations = [
        schema.with_preparation(kind, totals[:, [view]]).preparation for view, (schema, kind) in each
    ]
    return prepared


def opened(stream: Stream) -> Iterator[Chunk]:
    """Begin a reading."""
    return iter(stream.chunks() if callable(stream.chunks) else stream.chunks)


def _chunks(stream: Stream) -> Iterator[Any]:
    return (chunk for chunk in opened(stream) if not is_empty(chunk))


def _parts(chunk: Any, titles: Sequence[str | None] | None = None) -> list[Any]:
    """Return the views and then any Z. The views of a dict come in the order of these `titles`."""
    if isinstance(chunk, Batch):
        if chunk.present is not None or chunk.groups is not None:
            raise InputError("a stream has whole rows and no groups; leave present and groups out of each Batch")
        return PerInput(chunk.views, chunk.given).flat
    if isinstance(chunk, Mapping):
        keys = list(chunk) if titles is None else [key for key in titles if key] + ["given"] * ("given" in chunk)
        if set(keys) != set(chunk):
            raise InputError(f"a chunk has the keys {list(chunk)}; give each the same as the first")
        return [chunk[key] for key in keys]
    if not isinstance(chunk, tuple | list):
        raise InputError(f"a chunk is a {type(chunk).__name__}; yield tuples such as (x, y)")
    return list(chunk)


def _all_checked(schemas: Schemas, chunks: Iterable[Any]) -> Iterator[Rows]:
    return prefetched(checked(schemas, number, chunk) for number, chunk in enumerate(chunks))


def checked(schemas: Schemas, number: int, chunk: Chunk) -> Rows:
    """Return a chunk's rows as matrices."""
    chunk = list(map(annotated.in_memory, _parts(chunk, [schema.title for schema in schemas.views])))
    if len(chunk) != len(schemas.flat):
        raise InputError(f"chunk {number} has {len(chunk)} parts, and the first had {len(schemas.flat)}; give each all")
    named = [schema._replace(name=f"chunk {number} of {schema.name}") for schema in schemas.flat]
    parts = paired({schema.name: x for schema, x in zip(named, chunk, strict=True)})
    return Rows(*PerInput.split(list(map(Schema.read, named, parts)), len(schemas.views)))


class Sampler:
    """Runs of rows, spread evenly over the chunks that pass, in bounded memory."""

    def __init__(self) -> None:
        self.parts: list[Rows] = []
        self.runs, self.size, self.stride = np.zeros(0, int), 0, 1

    def watching(self, chunks: Iterator[Rows]) -> Iterator[Rows]:
        for chunk in chunks:
            self.add(chunk)
            yield chunk

    def add(self, chunk: Rows) -> None:
        runs, self.size = (self.size + np.arange(chunk.size)) // _RUN, self.size + chunk.size
        most = np.clip(_SAMPLED_NUMBERS * chunk.size // max(sum(x.size for x in chunk.matrices), 1), 1024, 20_480)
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
        return jax.tree.map(_stacked, *self.parts)


def _stacked(*parts: Any) -> Any:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.vstack(parts)


def _schema(x: Any, name: str, allows_sparse: bool) -> Schema:
    is_labels = name == "Z" and categories.learn(x, name, partial=True)
    if not is_labels and sentences(x, "a chunk") is not None:
        raise InputError("a stream takes numbers; pass text whole, as it is small")
    if sparse.issparse(x) and (name == "Z" or not allows_sparse):
        raise InputError(
            f"{name} is sparse, which in a stream only a view of CCA, PCCA, PLS or GCCA may be; pass it whole"
        )
    return learn(x, f"chunk 0 of {name}", None)[0]._replace(name=name)


def is_empty(chunk: Any) -> bool:
    arrays = (jax.tree.leaves(x)[0] if is_tree(x) else x for x in _parts(chunk))
    return all(np.shape(x)[:1] == (0,) for x in arrays)


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Prepare each item on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
