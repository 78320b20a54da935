"""Where a saved folder is: on a disk, under any legal name, or at a URL."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.writing import as_url

_PACKAGES = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}


def locate(folder: StrPath) -> Any:
    """An absolute path, or for a URL the kind of path that Orbax uses."""
    if not (url := as_url(folder)):
        return Path(folder).expanduser().resolve()
    if url.split(":")[0] not in _PACKAGES:
        raise InputError(f"{url} cannot be used; give a folder, or a URL that starts with gs://, s3:// or az://")
    from etils import epath

    with reaching(url):  # gcsfs keeps its listings for ever, and would not see what another process has saved
        epath.backend.fsspec_backend.fs(url).invalidate_cache()
    return epath.Path(url)


@contextlib.contextmanager
def reaching(folder: StrPath) -> Iterator[None]:
    """Each store's library has its own errors."""
    try:
        yield
    except Exception as error:
        if isinstance(error, InputError) or not (url := as_url(folder)):
            raise
        if isinstance(error, ImportError):
            raise InputError(
                f"{url} needs {_PACKAGES[url.split(':')[0]]}; install it, or give a local folder"
            ) from error
        raise InputError(f"cannot reach {url} ({error}); check it and your credentials") from error


@contextlib.contextmanager
def locked(folder: Any) -> Iterator[bool]:
    """Make the folder, wait for any other writer, and say if that was possible. A killed process frees its lock."""
    _make(folder)
    with contextlib.ExitStack() as stack:
        has_lock = False
        if isinstance(folder, Path) and sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some network file systems have no locks
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                has_lock = True
        yield has_lock


@contextlib.contextmanager
def local(target: Any, plain: bool, writing: bool) -> Iterator[Path]:
    """The target if it is on a disk, and else a copy. Orbax needs a `plain` path: it reads brackets as patterns."""
    pattern = r"(\w:)?(?!.*(__lock|orbax))[\w /.-]+"
    if isinstance(target, Path) and (not plain or re.fullmatch(pattern, target.as_posix(), re.ASCII)):
        yield target
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, target.name)
        if not writing:
            _copy(target, copy)
        yield copy
        if writing:
            _copy(copy, target)


def _make(folder: Any) -> None:
    """A store has no folders to make, and s3fs would create a mistyped bucket."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)


def _copy(source: Any, target: Any) -> None:
    if not source.is_dir():
        target.write_bytes(source.read_bytes())
        return
    _make(target)
    for entry in source.iterdir():
        if entry != source and entry.exists():  # gcsfs lists a folder's placeholder among its children
            _copy(entry, target / entry.name)
