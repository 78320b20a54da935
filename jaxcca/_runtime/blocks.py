"""Running a jitted function on any number of rows without compiling it again."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from jaxcca._runtime.arrays import namespace


def in_blocks(function: Callable[[Any], Any], size: int, arrays: Any, threads: int = 1) -> Any:
    """Apply a function to a tree of arrays, `size` rows at a time. The last block is padded.

    The results are where the arrays are: on the host, or on their device.
    """
    rows, xp = len(jax.tree.leaves(arrays)[0]), namespace(arrays)

    def run(start: int) -> Any:
        picked = (
            slice(start, start + size) if start + size <= rows else np.arange(start, start + size).clip(0, rows - 1)
        )
        return jax.tree.map(xp.asarray, function(jax.tree.map(lambda x: x[picked], arrays)))

    results, rest = [run(0)], range(size, rows, size)  # the first compiles
    with ThreadPoolExecutor(threads) as pool:
        results += map(run, rest) if threads == 1 else pool.map(run, rest)
    return jax.tree.map(lambda *parts: xp.concatenate(parts)[:rows], *results)
