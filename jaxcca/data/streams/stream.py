"""Rows that arrive in chunks, because they do not all fit in memory.

A reading is one pass over a `Stream`. The schemas are learned from the first chunk, and each chunk is checked against
them and becomes a `Batch`.
"""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Batch, is_tree
from jaxcca._core.devices import from_every_process, peek
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca.data.inputs import Schemas, input_names, matched_rows
from jaxcca.data.tables.forms import as_sentences, without_anndata
from jaxcca.data.tables.labels import levels_of_given
from jaxcca.data.tables.preparation import Preparation, Prepare, kinds_of, row_totals
from jaxcca.data.tables.schema import Schema, learn_schema
from jaxcca.data.tables.screening import with_dead_columns

Chunk = Sequence[Any] | Mapping[str, Any]
T = TypeVar("T")

_ENDLESS = 10**12  # chunks. Grain gives the largest integer as the length, and batching divides that
# Arrays on disk are read in chunks of about this many numbers, but of enough rows for matrix products to be quick.
_CHUNK_NUMBERS = 2**22
_LEAST_CHUNK_ROWS = 256
# A `Sampler` keeps about this many numbers, within these bounds on its rows.
_SAMPLED_NUMBERS = 2**21
_LEAST_SAMPLED_ROWS = 1024
_MOST_SAMPLED_ROWS = 20_480
_RUN = 64  # consecutive rows that are sampled together, so that a dependence between neighbours still shows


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
        self.arrays: Sequence[Any] | None = None  # that the chunks are cut from, if `from_arrays` made this
        self.preparations: Sequence[Preparation | None] = ()  # of the views, once `with_preparations` has learned them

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
        matched_rows({f"array {i}": x for i, x in enumerate(arrays)})  # stops if they cannot be matched
        # The size of a sparse matrix is the count of its non-zeros.
        in_least_chunk = sum(without_anndata(x[:_LEAST_CHUNK_ROWS]).size for x in arrays)
        n_rows = max(_LEAST_CHUNK_ROWS, _LEAST_CHUNK_ROWS * _CHUNK_NUMBERS // max(in_least_chunk, 1))

        def chunks() -> Iterator[Chunk]:
            for start in range(0, arrays[0].shape[0], n_rows):
                yield [x[start : start + n_rows] for x in arrays]

        stream = cls(chunks)
        stream.arrays = arrays
        return stream


def read_stream(stream: Stream, has_given: bool, allows_sparse: bool = False) -> tuple[Schemas, Iterator[Batch]]:
    """Begin the first reading. Return the schemas of the first chunk, and every chunk checked against them."""
    chunks = _chunks_with_rows(stream)
    first = next(chunks, None)
    schemas = learn_schemas(stream, first, has_given, allows_sparse)
    return schemas, _read_chunks(schemas, itertools.chain([first], chunks))


def read_again(stream: Stream, schemas: Schemas) -> Iterator[Batch]:
    """Begin a later reading, and return every chunk checked against the schemas."""
    return _read_chunks(schemas, _chunks_with_rows(stream))


def open_stream(stream: Stream) -> Iterator[Chunk]:
    """Return the user's own iterator for a new reading."""
    return iter(stream.chunks() if callable(stream.chunks) else stream.chunks)


def _chunks_with_rows(stream: Stream) -> Iterator[Any]:
    return (chunk for chunk in open_stream(stream) if not is_empty(chunk))


def _read_chunks(schemas: Schemas, chunks: Iterable[Any]) -> Iterator[Batch]:
    return prefetched(read_chunk(schemas, number, chunk) for number, chunk in enumerate(chunks))


def is_empty(chunk: Chunk) -> bool:
    """Say whether a chunk has no rows."""
    arrays = (jax.tree.leaves(x)[0] if is_tree(x) else x for x in _parts(chunk))
    return all(np.shape(x)[:1] == (0,) for x in arrays)


def read_chunk(schemas: Schemas, number: int, chunk: Chunk) -> Batch:
    """Return a chunk's rows as matrices. Its `number` is for errors."""
    titles = [schema.title for schema in schemas.views if schema.title]
    parts = list(map(without_anndata, _parts(chunk, titles)))
    if len(parts) != len(schemas.flat):
        raise InputError(f"chunk {number} has {len(parts)} parts, and the first had {len(schemas.flat)}; give each all")
    return schemas.read(parts, f"chunk {number} of")


def _parts(chunk: Any, titles: Sequence[str] | None = None) -> list[Any]:
    """Return a chunk's views and then any Z. The views of a dict come in the order of the `titles`, or in its own."""
    if isinstance(chunk, Batch):
        if chunk.present is not None or chunk.groups is not None:
            raise InputError("a stream has whole rows and no groups; leave present and groups out of each Batch")
        if chunk.weights is not None:
            raise InputError("rows on disk cannot be weighted; leave weights out of each Batch")
        return chunk.matrices
    if isinstance(chunk, Mapping):
        keys = _titles(chunk) if titles is None else list(titles)
        if "given" in chunk:
            keys.append("given")
        if set(keys) != set(chunk):
            raise InputError(f"a chunk has the keys {list(chunk)}; give each the same as the first")
        return [chunk[key] for key in keys]
    if not isinstance(chunk, tuple | list):
        raise InputError(f"a chunk is a {type(chunk).__name__}; yield tuples such as (x, y)")
    return list(chunk)


def _titles(chunk: Mapping[str, Any]) -> list[str]:
    return [key for key in chunk if key != "given"]


def learn_schemas(stream: Stream, first: Chunk | None, has_given: bool, allows_sparse: bool = False) -> Schemas:
    """Learn how to read a stream from its first chunk, which is None if it has no rows."""
    if first is None:
        raise InputError("the stream has no rows; if it was an iterator, it may have been used up")
    titles = []
    if isinstance(first, Mapping):
        if has_given != ("given" in first):
            raise InputError('a chunk that is a dict has Z as "given" if the model is partial, and otherwise none')
        titles = _titles(first)
    parts = list(map(without_anndata, _parts(first)))
    n_views = len(parts) - 1 if has_given else len(parts)
    names = input_names(n_views, has_given)
    schemas = []
    for x, name, title, preparation in itertools.zip_longest(parts, names, titles, stream.preparations):
        schema = _learn_part(x, name, allows_sparse)
        schemas.append(schema._replace(name=name, title=title, preparation=preparation))
    rows = read_chunk(Schemas.split(schemas, n_views), 0, first)
    return Schemas.split(with_dead_columns(schemas, rows), n_views)


def _learn_part(x: Any, name: str, allows_sparse: bool) -> Schema:
    """Return the schema of one input of the first chunk, and stop if a stream cannot take its form."""
    has_labels = name == "Z" and levels_of_given(x, name, partial=True) is not None
    if not has_labels and as_sentences(x, "a chunk") is not None:
        raise InputError("a stream takes numbers; pass text whole, as it is small")
    if sparse.issparse(x) and (name == "Z" or not allows_sparse):
        raise InputError(
            f"{name} is sparse, which in a stream only a view of CCA, PCCA, PLS or GCCA may be; pass it whole"
        )
    schema, _ = learn_schema(x, f"chunk 0 of {name}", None)
    return schema


def with_preparations(stream: Stream, has_given: bool, prepare: Prepare, shared: bool) -> Stream:
    """Learn what `prepare` needs, in a pass of its own. If the rows are `shared`, every process learns the same."""
    if prepare is None:
        return stream
    require_repeatable(stream, "prepare takes a pass of its own")
    schemas, chunks = read_stream(stream, has_given, allows_sparse=True)
    kinds = kinds_of(prepare, len(schemas.views))
    if "ranks" in kinds:
        raise InputError('"ranks" need all the rows at once; pass arrays, or prepare by "log"')
    # The other kinds learn only from the rows' totals, so a column of those can stand in for each view.
    totals = np.vstack([np.column_stack(list(map(row_totals, chunk.views))) for chunk in chunks])
    if shared:
        totals = np.vstack(from_every_process(totals))
    prepared = copy.copy(stream)
    prepared.preparations = [
        schema.with_preparation(kinds[view], totals[:, [view]]).preparation for view, schema in enumerate(schemas.views)
    ]
    return prepared


def require_repeatable(stream: Stream, reason: str) -> None:
    """Stop unless the stream can be read again. The `reason` says why that is needed."""
    if not stream.is_repeatable:
        raise InputError(f"{reason}, and an iterator gives only one; give Stream a function that returns the chunks")


def unchanging(readings: Iterable[Iterator[Batch]]) -> Iterator[Iterator[Batch]]:
    """Pass on each reading of a stream, and stop at the end of one that had other rows than the first, in any order."""
    checksums: list[tuple[int, float]] = []

    def checked(chunks: Iterator[Batch]) -> Iterator[Batch]:
        n_rows = 0
        total = 0.0
        for chunk in chunks:
            n_rows += chunk.size
            total += sum(map(_sum_of_magnitudes, chunk.views))
            yield chunk
        checksums.append((n_rows, total))
        if not np.allclose(checksums[-1], checksums[0], rtol=1e-9):  # another order only rounds otherwise
            raise InputError(
                "the stream gave other rows when it was read again; make it return the same ones each time"
            )

    return map(checked, readings)


def _sum_of_magnitudes(x: Matrix) -> float:
    values = x.data if sparse.issparse(x) else np.asarray(x)
    return abs(values).sum(dtype=float)


class Sampler:
    """A sample of the chunks that pass, spread evenly over them, in bounded memory.

    The rows are counted off in runs of `_RUN`, and one run in every `stride` is kept. The stride doubles whenever the
    sample would grow too large.
    """

    def __init__(self) -> None:
        self._parts: list[Batch] = []
        self._runs = np.zeros(0, int)  # the number of each kept row's run
        self._n_seen = 0
        self._stride = 1

    @property
    def rows(self) -> Batch:
        """The sample so far."""
        return jax.tree.map(_stacked, *self._parts)

    def watching(self, chunks: Iterator[Batch]) -> Iterator[Batch]:
        """Pass the chunks on, and sample each as it goes by."""
        for chunk in chunks:
            self._add(chunk)
            yield chunk

    def _add(self, chunk: Batch) -> None:
        """Keep those runs of the chunk's rows that fall on the stride, first widening it if the sample is full."""
        runs = (self._n_seen + np.arange(chunk.size)) // _RUN
        self._n_seen += chunk.size
        n_numbers = max(sum(x.size for x in chunk.matrices), 1)
        most_rows = np.clip(_SAMPLED_NUMBERS * chunk.size // n_numbers, _LEAST_SAMPLED_ROWS, _MOST_SAMPLED_ROWS)
        while self._n_seen > most_rows * self._stride:
            self._double_stride()
        picked = np.flatnonzero(runs % self._stride == 0)
        if len(picked):
            self._parts.append(chunk.map(lambda x: peek(x, picked)))
            self._runs = np.concatenate([self._runs, runs[picked]])

    def _double_stride(self) -> None:
        """Halve the sample, by dropping every other run of rows."""
        self._stride *= 2
        if self._parts:
            kept = np.flatnonzero(self._runs % self._stride == 0)
            self._parts = [self.rows.take(kept)]
            self._runs = self._runs[kept]


def _stacked(*parts: Matrix) -> Matrix:
    return sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else np.vstack(parts)


def prefetched(items: Iterator[T]) -> Iterator[T]:
    """Yield the items, and prepare each on another thread while the one before it is in use. None ends them."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while True:
            item = coming.result()
            if item is None:
                return
            coming = pool.submit(next, items, None)
            yield item
