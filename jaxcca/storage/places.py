"""Where a saved folder is: on a disk, under any legal name, or at the URL of an object store."""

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

Location = Any  # a `Path`, or for a URL an `etils.epath.Path`

_PACKAGE_OF_SCHEME = {"gs": "gcsfs", "s3": "s3fs", "az": "adlfs"}
# Orbax reads brackets and the like in a path as patterns, and gives these two words a meaning of its own.
_PLAIN_PATH = re.compile(r"(\w:)?(?!.*(__lock|orbax))[\w /.-]+", re.ASCII)


def locate(folder: StrPath) -> Location:
    """Return a folder's absolute path, or for a URL the kind of path that Orbax uses."""
    url = as_url(folder)
    if not url:
        return Path(folder).expanduser().resolve()
    if url.split(":")[0] not in _PACKAGE_OF_SCHEME:
        raise InputError(f"{url} cannot be used; give a folder, or a URL that starts with gs://, s3:// or az://")
    from etils import epath

    with explaining_store_errors(url):
        # gcsfs keeps its listings for ever, and would not see what another process has saved.
        epath.backend.fsspec_backend.fs(url).invalidate_cache()
    return epath.Path(url)


@contextlib.contextmanager
def explaining_store_errors(folder: StrPath) -> Iterator[None]:
    """Turn any error in reaching a URL into an `InputError`, since each store's library has its own errors."""
    try:
        yield
    except Exception as error:
        url = as_url(folder)
        if isinstance(error, InputError) or not url:
            raise
        if isinstance(error, ImportError):
            package = _PACKAGE_OF_SCHEME[url.split(":")[0]]
            raise InputError(f"{url} needs {package}; install it, or give a local folder") from error
        raise InputError(f"cannot reach {url} ({error}); check it and your credentials") from error


def _make_folder(folder: Location) -> None:
    """Make a folder on a disk. A store has no folders to make, and s3fs would create a mistyped bucket."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)


@contextlib.contextmanager
def locked(folder: Location) -> Iterator[bool]:
    """Make a folder, wait for any other writer of it, and yield whether it could be locked.

    The lock is on the folder itself, so it leaves no file behind, and a process that is killed frees it.
    """
    _make_folder(folder)
    with contextlib.ExitStack() as stack:
        has_lock = False
        if isinstance(folder, Path) and sys.platform != "win32":
            import fcntl

            with contextlib.suppress(OSError):  # some network file systems have no locks
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                has_lock = True
        yield has_lock


@contextlib.contextmanager
def on_disk(folder: Location, *, for_orbax: bool, writing: bool) -> Iterator[Path]:
    """Yield a local path through which to read or write a folder.

    That is a temporary copy if the folder is at a URL, or has a name that Orbax would misread.
    """
    if isinstance(folder, Path) and (not for_orbax or _PLAIN_PATH.fullmatch(folder.as_posix())):
        yield folder
        return
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(temporary, folder.name)
        if not writing:
            _copy(folder, copy)
        yield copy
        if writing:
            _copy(copy, folder)


def _copy(source: Location, target: Location) -> None:
    """Copy a file or a folder. Either end may be at a URL."""
    if not source.is_dir():
        target.write_bytes(source.read_bytes())
        return
    _make_folder(target)
    for entry in source.iterdir():
        if entry != source and entry.exists():  # gcsfs lists a folder's placeholder among its children
            _copy(entry, target / entry.name)
