"""What fits on an accelerator."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax

from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory


def capacity() -> float:
    """The bytes that JAX may use there. Infinite for a CPU, whose limit is the host's."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", math.inf)


def size_of(arrays: Any) -> int:
    """In bytes, of arrays or of their shapes. A sparse matrix has a value and a column for each non-zero."""
    return sum(x.size * (x.dtype.itemsize + 4 * hasattr(x, "indptr")) for x in jax.tree.leaves(arrays))


def fits(arrays: Any, copies: float) -> bool:
    return copies * size_of(arrays) < capacity()


def require(size: float, what: str, alternative: str) -> None:
    if size > (limit := capacity()):
        raise InputError(
            f"{what} would take about {size / 1e9:,.1f} GB, and the accelerator has {limit / 1e9:,.1f}; {alternative}"
        )
    require_memory(size, what, alternative)


@contextlib.contextmanager
def naming_exhaustion(what: str, alternative: str) -> Iterator[None]:
    """Only the compiler knows what a program needs. It asks for all of that before it runs, so this fails at once."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise InputError(f"{what} does not fit in the device's memory; {alternative}") from error
