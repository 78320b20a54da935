"""Working through rows a block at a time."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxcca._core.arrays import is_traced

THREADS = min(8, os.cpu_count() or 1)


def in_blocks(function: Callable[[Any], Any], size: int, arrays: Any, threads: int = 1) -> Any:
    """Apply a function to a tree of arrays, `size` rows at a time. The last block is padded, so it compiles once.

    The arrays and the results are on the host. Or the arrays are traced, and then the loop is part of that program.
    """
    rows = jax.tree.leaves(arrays)[0].shape[0]
    if is_traced(arrays):
        return _scanned(function, size, arrays) if isinstance(rows, int) and rows > size else function(arrays)

    def run(start: int) -> Any:
        is_whole = start + size <= rows
        picked = slice(start, start + size) if is_whole else np.arange(start, start + size).clip(0, rows - 1)
        return jax.tree.map(np.asarray, function(jax.tree.map(lambda x: x[picked], arrays)))

    results, rest = [run(0)], range(size, rows, size)  # the first compiles
    with ThreadPoolExecutor(threads) as pool:
        results += map(run, rest) if threads == 1 else pool.map(run, rest)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:rows], *results)


def _scanned(function: Callable[[Any], Any], size: int, arrays: Any) -> Any:
    rows = len(jax.tree.leaves(arrays)[0])
    numbers = jax.numpy.arange(-(-rows // size) * size).clip(max=rows - 1).reshape(-1, size)
    results = jax.lax.map(lambda picked: function(jax.tree.map(lambda x: x[picked], arrays)), numbers)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:rows], results)


def in_threads(function: Callable[[Any], Any], items: Any) -> list[Any]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(function, items))
