"""Passes over rows: those in memory, on the host's threads or on a device; and those of a stream, in each process."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core import device_memory, devices, platforms
from jaxcca._core.arrays import formula, on_device
from jaxcca._core.batch import Rows
from jaxcca._core.blas import one_thread_a_task
from jaxcca._core.blocks import THREADS
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.linear._products import Chunk, Frame, Total

_CACHED_NUMBERS = 2**20  # of a dense chunk on the host, so that its second product finds it in the cache
_LEAST_ROWS = 256  # with fewer, adding up the chunks' products would cost as much as making them
_DEVICE_NUMBERS = 2**23  # non-zeros of a chunk on a device, whose product takes that many rows of memory


class Passes(NamedTuple):
    """Ways to read all the rows once.

    Attributes:
        first: For the few passes that set a problem up.
        repeated: For the iteration. It is on a device if that pays.
        is_costly: Whether reading the rows costs more than multiplying them.
    """

    first: Total
    repeated: Total
    is_costly: bool = False


def in_memory(rows: Rows, frame: Frame, dtype: Any) -> Passes:
    if on_device(rows):
        whole = functools.partial(_added_up, [frame.chunk(rows, dtype)])
        return Passes(whole, whole)
    is_moved = devices.wanted(rows) and device_memory.fits(_arrays(rows), copies=8)
    count = _count_numbers(rows) // _DEVICE_NUMBERS + 1 if is_moved else _count_for_host(rows)
    size = -(-rows.size // count)
    parts = (slice(start, start + size) for start in range(0, rows.size, size))
    with one_thread_a_task(count > 1) as run:
        chunks = list(run(lambda part: frame.chunk(rows.take(part), dtype), parts))
    on_host = functools.partial(_in_threads, chunks)
    return Passes(on_host, functools.partial(_added_up, list(map(_for_device, chunks))) if is_moved else on_host)


def streamed(read: Callable[[], Iterable[Rows]], frame: Frame, dtype: Any, shared: bool) -> Passes:
    """If the rows are `shared` out between processes, each reads its own, and only the sums travel."""

    def total(move: Callable[[Chunk], Chunk], function: Callable[[Chunk], Any]) -> Any:
        sums = _added_up((move(frame.chunk(jax.device_get(rows), dtype)) for rows in read()), function)
        return devices.sum_over_processes(sums) if shared else sums

    platform = platforms.current()
    on_host = functools.partial(total, lambda chunk: chunk)
    is_moved = platform.is_accelerator and platform.has_float64
    return Passes(on_host, functools.partial(total, _for_device) if is_moved else on_host, is_costly=True)


def _count_for_host(rows: Rows) -> int:
    """Sparse rows need only a chunk for each thread."""
    dense_numbers = sum(x.size for x in rows.views if not sparse.issparse(x))
    wanted = max(dense_numbers // _CACHED_NUMBERS, THREADS if _count_numbers(rows) > _CACHED_NUMBERS // 8 else 1)
    return max(min(wanted, rows.size // _LEAST_ROWS), 1)


def _count_numbers(rows: Rows) -> int:
    return sum(x.size for x in rows.views)


def _arrays(rows: Rows) -> list[np.ndarray]:
    return [x.data if sparse.issparse(x) else x for x in rows.matrices]


def _for_device(chunk: Chunk) -> Chunk:
    """Room for the non-zeros is a power of two, so that chunks share their programs."""

    def packed(x: Any) -> Any:
        return SparseRows.for_training(x, 1 << x.nnz.bit_length(), x.shape[1]) if sparse.issparse(x) else x

    return devices.put(chunk._replace(views=tuple(map(packed, chunk.views))))


def _in_threads(chunks: list[Chunk], function: Callable[[Chunk], Any]) -> Any:
    shares = [chunks[thread::THREADS] for thread in range(min(THREADS, len(chunks)))]
    with one_thread_a_task(len(shares) > 1) as run:
        return functools.reduce(_added, run(lambda share: _added_up(share, function), shares))


def _added_up(chunks: Iterable[Chunk], function: Callable[[Chunk], Any]) -> Any:
    return functools.reduce(_added, map(function, chunks))


@formula()
def _added(sums: Any, more: Any) -> Any:
    return jax.tree.map(operator.iadd, sums, more)  # in place on the host
