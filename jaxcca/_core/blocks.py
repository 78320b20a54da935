"""Work on the host's threads: dense or sparse rows a block at a time, and a limit on BLAS's own threads."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import threadpoolctl
from jax.typing import DTypeLike
from jaxtyping import PyTree
from scipy import sparse

from jaxcca._core.arrays import is_traced, on_device
from jaxcca._core.batch import Batch
from jaxcca._core.types import Dense, Matrix

THREADS = min(8, os.cpu_count() or 1)  # each holds a block in memory
_CHUNK_ENTRIES = 2**19  # 4 MB in float64, which stays in a core's cache
_LEAST_CHUNK_ROWS = 16
_SPARSE_CHUNK_ROWS = 8192
_THREADED_ENTRIES = 2**20  # With fewer stored entries, starting threads costs more than they save.
_PRODUCT_COLUMNS = 64  # A sparse product is quickest on about this many dense columns at once.

_SMALL_WORK = 2e9  # rows × columns², which one core multiplies in a twentieth of a second


def in_blocks(function: Callable[[PyTree], PyTree], size: int, arrays: PyTree, threads: int = 1) -> PyTree:
    """Apply a function to a tree of arrays, `size` rows at a time. The last block is padded, so it compiles once.

    The arrays and the results are on the host. If the arrays are traced, the loop becomes part of that program.
    """
    n_rows = jax.tree.leaves(arrays)[0].shape[0]

    def of_rows(picked: Any) -> PyTree:
        return function(jax.tree.map(lambda x: x[picked], arrays))

    if is_traced(arrays):
        if not isinstance(n_rows, int) or n_rows <= size:  # an export may leave the number of rows open
            return function(arrays)
        numbers = jnp.arange(math.ceil(n_rows / size) * size).clip(max=n_rows - 1)
        stacked = jax.lax.map(of_rows, numbers.reshape(-1, size))
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:n_rows], stacked)

    def of_block(start: int) -> PyTree:
        stop = start + size
        picked = slice(start, stop) if stop <= n_rows else np.arange(start, stop).clip(0, n_rows - 1)
        return jax.tree.map(np.asarray, of_rows(picked))

    # The first block runs alone, so that the threads do not each compile the function.
    results = [of_block(0)]
    starts = range(size, n_rows, size)
    with ThreadPoolExecutor(threads) as pool:
        results += map(of_block, starts) if threads == 1 else pool.map(of_block, starts)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:n_rows], *results)


def in_threads(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """Return the function of each item, computed on the host's threads."""
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))


def dense(x: Matrix) -> Dense:
    """Return a sparse matrix as an array, and an array as it is."""
    return x.toarray() if sparse.issparse(x) else x


def as_csr(x: Matrix) -> sparse.csr_array:
    """Return sparse rows with one entry for each cell, so that a function of the entries is one of the cells."""
    x = sparse.csr_array(x)
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def sparse_product(x: Matrix, other: np.ndarray, order: Literal["C", "F"] = "C") -> np.ndarray:
    """Return `x @ other`. SciPy's sparse products use one thread, so each of ours takes some columns of `other`."""
    count = max(THREADS, other.shape[1] // _PRODUCT_COLUMNS)
    product = np.empty((x.shape[0], other.shape[1]), np.result_type(x.dtype, other.dtype), order)
    outputs = np.array_split(product, count, axis=1)
    inputs = np.array_split(other, count, axis=1)
    in_threads(lambda part: np.copyto(outputs[part], x @ inputs[part]), range(count))
    return product


def row_chunks(x: Matrix) -> Iterator[slice]:
    """Yield slices of rows whose float64 copies stay small on the host. A device takes all the rows at once."""
    if on_device(x):
        size = max(x.shape[0], 1)
    elif sparse.issparse(x):
        size = _SPARSE_CHUNK_ROWS
    else:
        size = max(_LEAST_CHUNK_ROWS, _CHUNK_ENTRIES // max(x.shape[1], 1))
    for start in range(0, x.shape[0], size):
        yield slice(start, start + size)


def by_chunks(function: Callable[[Matrix], Dense], x: Matrix, dtype: DTypeLike) -> np.ndarray:
    """Apply a function of each row on the host, with only a few rows in float64 at a time."""
    chunks = list(row_chunks(x))
    if len(chunks) <= 1 and isinstance(x, np.ndarray):
        return np.asarray(function(x)).astype(dtype, order="C", copy=False)
    width = function(x[:1]).shape[1]
    result = np.empty((x.shape[0], width), dtype)

    def fill(rows: slice) -> None:
        result[rows] = function(x[rows])

    if sparse.issparse(x) and x.nnz > _THREADED_ENTRIES:
        in_threads(fill, chunks)
    else:  # A dense product has BLAS's threads already.
        for rows in chunks:
            fill(rows)
    return result


# BLAS's threads spin while they wait for each other, which takes minutes when the cores are shared.


class _OneBlasThread:
    """A context in which BLAS has one thread.

    The setting belongs to the whole process, so the first to enter sets it, and the last to leave restores it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._usual = 1
        self._restore = contextlib.ExitStack()

    def __enter__(self) -> int:
        """Return the usual number of threads."""
        with self._lock:
            if not self._users:
                self._usual = max((library["num_threads"] for library in _libraries().info()), default=1)
                self._restore.enter_context(_libraries().limit(limits=1))
            self._users += 1
            return self._usual

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restore.close()


one_blas_thread = _OneBlasThread()


def blas_threads_for(rows: Batch) -> contextlib.AbstractContextManager:
    """Keep to one thread if these rows are too few or too narrow for more to pay."""
    columns = sum(x.shape[1] for x in rows.matrices)
    return one_blas_thread if rows.size * columns**2 <= _SMALL_WORK else contextlib.nullcontext()


@contextlib.contextmanager
def one_thread_a_task(wanted: bool) -> Iterator[Callable[..., Any]]:
    """Yield a `map` that runs tasks on as many threads as BLAS had, or the plain `map` if that is not `wanted`.

    NumPy's elementwise work has no threads of its own, and is parallel this way too.
    """
    if not wanted:
        yield map
        return
    with one_blas_thread as usual, ThreadPoolExecutor(usual) as pool:
        yield pool.map


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
