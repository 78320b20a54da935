"""BLAS's threads. They spin while they wait for each other, which takes minutes when the cores are shared."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import threadpoolctl

from jaxcca._core.batch import Batch

_SMALL_WORK = 2e9  # rows × columns², which one core multiplies in a twentieth of a second


class _Limit:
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


one_thread = _Limit()


def threads_for(rows: Batch) -> contextlib.AbstractContextManager:
    """Keep to one thread if these rows are too few or too narrow for more to pay."""
    columns = sum(x.shape[1] for x in rows.matrices)
    return one_thread if rows.size * columns**2 <= _SMALL_WORK else contextlib.nullcontext()


@contextlib.contextmanager
def one_thread_a_task(wanted: bool) -> Iterator[Callable[..., Any]]:
    """Yield a `map` that runs tasks on as many threads as BLAS had, or the plain `map` if that is not `wanted`.

    NumPy's elementwise work has no threads of its own, and is parallel this way too.
    """
    if not wanted:
        yield map
        return
    with one_thread as usual, ThreadPoolExecutor(usual) as pool:
        yield pool.map


@functools.cache
def _libraries() -> Any:
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
