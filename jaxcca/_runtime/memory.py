"""Refusing work that cannot fit, before the system kills it."""

import contextlib
import functools
import math
import os
from pathlib import Path

from jaxcca._core.errors import InputError


@functools.cache
def capacity() -> float:
    """The machine's memory in bytes, or its container's limit. Infinite where neither is known."""
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


def require_memory(size: float, what: str, alternative: str) -> None:
    if size > capacity():
        raise InputError(
            f"{what} would take about {size / 1e9:,.1f} GB, and there are {capacity() / 1e9:,.1f}; {alternative}"
        )
