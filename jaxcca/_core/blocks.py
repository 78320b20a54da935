"""Working through rows a block at a time."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxcca._core.arrays import is_traced

THREADS = min(8, os.cpu_count() or 1)  # each holds a block in memory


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
