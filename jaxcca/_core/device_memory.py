"""What fits on an accelerator."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory


def capacity() -> float:
    """Return the bytes that JAX may use on its device. For a CPU that is infinite, since its limit is the host's."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics is None:
        return math.inf
    return statistics.get("bytes_limit", math.inf)


def size_of(arrays: Any) -> int:
    """Return the bytes of a tree of arrays, or of the arrays that their shapes describe."""
    size = 0
    for x in jax.tree.leaves(arrays):
        size += x.size * x.dtype.itemsize
        if hasattr(x, "indptr"):  # a sparse matrix also has an int32 column for each non-zero
            size += x.size * 4
    return size


def fits(arrays: Any, copies: float) -> bool:
    """Say whether the device has room for this many copies of the arrays."""
    return copies * size_of(arrays) < capacity()


def require(size: float, what: str, alternative: str) -> None:
    """Raise `InputError` unless this many bytes fit on the device and on the host."""
    limit = capacity()
    if size > limit:
        raise InputError(
            f"{what} would take about {size / 1e9:,.1f} GB, and the accelerator has {limit / 1e9:,.1f}; {alternative}"
        )
    require_memory(size, what, alternative)


@contextlib.contextmanager
def naming_exhaustion(what: str, alternative: str) -> Iterator[None]:
    """Turn the device's running out of memory into an `InputError` that names the work and another way.

    Only the compiler knows what a program needs. A program asks for all of that before it runs, so it fails at once.
    """
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(f"{what} does not fit in the device's memory; {alternative}") from error
