"""Refusing work that cannot fit on the host or the device, before the system kills it; and giving back what is free."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jaxcca._core.errors import InputError

# Real data shrinks to a tenth or so. A small file that claims far more would only fill the memory.
MOST_UNPACKED = 2**28  # bytes, from a file however small
_MOST_COMPRESSION = 100
_M_ARENA_MAX = -8  # glibc's number for the setting that limits its pools of memory


@functools.cache
def capacity() -> float:
    """Return the machine's memory in bytes, or any lower limit of its container or this process."""
    limits = [_most_address_space()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _most_address_space() -> float:
    """Return the limit that `ulimit -v` sets, in bytes."""
    if sys.platform == "win32":
        return math.inf
    import resource

    limits = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit > 0]
    return min(limits, default=math.inf)


def _address_space_left() -> float:
    """Return what is left under `ulimit -v`. The libraries and their threads take gigabytes before any work starts."""
    most = _most_address_space()
    if most == math.inf or sys.platform != "linux":
        return most
    used_pages = int(Path("/proc/self/statm").read_text().split()[0])
    return most - used_pages * os.sysconf("SC_PAGE_SIZE")


def require_memory(size: float, what: str, alternative: str) -> None:
    """Raise `InputError` unless this many bytes fit on the host."""
    room = min(capacity(), _address_space_left())
    if size > room:
        raise InputError(
            f"{what} would take about {size / 1e9:,.1f} GB, and there are {room / 1e9:,.1f}; {alternative}"
        )


def require_unpacked(size: float, packed: int, path: object) -> None:
    """Raise `InputError` if a file of `packed` bytes claims to unpack to an implausible or impossible `size`."""
    limit = max(MOST_UNPACKED, _MOST_COMPRESSION * packed)
    if size > limit:
        raise InputError(
            f"{path} unpacks to over {limit / 2**20:,.0f} MB, the limit for a file of its size; "
            "if it really is that large, store it uncompressed"
        )
    require_memory(size, f"unpacking {path}", "split it, or use a jaxcca.Stream")


def release() -> None:
    """Give freed memory back to the system. Training embedding tables would otherwise hold half as much again."""
    _glibc("malloc_trim", 0)


def share_between_threads() -> None:
    """Let each thread reuse what the others have freed. That affects the whole process, so only a command may ask."""
    _glibc("mallopt", _M_ARENA_MAX, 1)


def _glibc(name: str, *arguments: int) -> None:
    """Call a function of the C library, if this system has it."""
    if sys.platform != "linux":
        return
    function = getattr(ctypes.CDLL(None), name, None)
    if function is not None:
        function(*arguments)


# An accelerator's memory.


def device_capacity() -> float:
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


def fits_on_device(arrays: Any, copies: float) -> bool:
    """Say whether the device has room for this many copies of the arrays."""
    return copies * size_of(arrays) < device_capacity()


def require_on_device(size: float, what: str, alternative: str) -> None:
    """Raise `InputError` unless this many bytes fit on the device and on the host."""
    limit = device_capacity()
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
