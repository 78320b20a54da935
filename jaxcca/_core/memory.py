"""Refusing work that cannot fit, before the system kills it; and giving back what is free."""

import contextlib
import ctypes
import functools
import math
import os
import sys
from pathlib import Path

from jaxcca._core.errors import InputError

MOST_UNPACKED = 2**28


@functools.cache
def capacity() -> float:
    """The machine's memory in bytes, or the limit of its container or this process. Infinite if none is known."""
    limits = [_most_address_space()]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def _most_address_space() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    return min([math.inf, *(own for own in resource.getrlimit(resource.RLIMIT_AS) if own > 0)])


def _address_space_left() -> float:
    """Under `ulimit -v`, the libraries and their threads have taken gigabytes before any work starts."""
    if (most := _most_address_space()) == math.inf or sys.platform != "linux":
        return most
    return most - int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")


def require_memory(size: float, what: str, alternative: str) -> None:
    if size > (room := min(capacity(), _address_space_left())):
        raise InputError(
            f"{what} would take about {size / 1e9:,.1f} GB, and there are {room / 1e9:,.1f}; {alternative}"
        )


def require_unpacked(size: float, packed: int, path: object) -> None:
    """Real data shrinks to a tenth or so. A small file that claims far more would only fill the memory."""
    if size > (limit := max(MOST_UNPACKED, 100 * packed)):
        raise InputError(
            f"{path} unpacks to over {limit / 2**20:,.0f} MB, the limit for a file of its size; "
            "if it really is that large, store it uncompressed"
        )
    require_memory(size, f"unpacking {path}", "split it, or use a jaxcca.Stream")


def release() -> None:
    """glibc keeps what has been freed. Training tables would otherwise hold half as much again as it uses."""
    _glibc("malloc_trim", 0)


def share_between_threads() -> None:
    """Let each thread reuse what the others have freed. It is a setting of the whole process, so not for a library."""
    _glibc("mallopt", -8, 1)  # M_ARENA_MAX


def _glibc(name: str, *arguments: int) -> None:
    if sys.platform == "linux" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
