"""Output files. Each is the old one or the new one, whole; and users' text in it stays text."""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import file_and_part

# A saved folder holds a manifest, KIND.json, and the arrays in a subfolder, KIND-HEX.
_KINDS = "model|checkpoint|state|index|captioner"
_MANIFEST = re.compile(rf"(?i)({_KINDS})\.json")
_ARRAYS = re.compile(rf"(?i)({_KINDS})-[0-9a-f]{{32}}")


def as_url(path: StrPath) -> str | None:
    """`Path` makes one slash of a URL's two."""
    found = re.fullmatch(r"([A-Za-z][\w+]+):/+(.*)", str(path))
    return found and f"{found[1].lower()}://{found[2]}"


def require_local(path: StrPath) -> None:
    if url := as_url(path):
        raise InputError(f"{url} is a URL, and only models and checkpoints can go to one; give a local path")


def require_harmless(option: str, outputs: Iterable[StrPath], inputs: Iterable[StrPath | None]) -> None:
    """Stop if one of the outputs of an option is an input, under any name, or is part of anything saved.

    An input may have the form FILE:NAME. One that is None, or is not a file, is passed over.
    """
    sources = {_identity(Path(file_and_part(path)[0])) for path in inputs if path}
    for output in map(Path, outputs):
        if output.is_file() and _identity(output) in sources:
            raise InputError(f"{output} is one of the inputs; choose another {option}")
        if _is_saved(Path(os.path.normpath(output))) or _is_saved(output.resolve()):
            raise InputError(f"{output} is part of a model or other data that jaxcca saved; choose another {option}")


def _identity(path: Path) -> tuple[int, int] | None:
    """Return what every name and link of a file has in common, or None if it is no file."""
    if not path.is_file():
        return None
    status = path.stat()
    return status.st_dev, status.st_ino


def _is_saved(path: Path) -> bool:
    """Say whether a path is among saved arrays, or would be read as a manifest beside them."""
    if _MANIFEST.fullmatch(path.name) and any(map(_holds_arrays, path.parent.glob("*"))):
        return True
    return any(map(_holds_arrays, [path, *path.parents]))


def _holds_arrays(folder: Path) -> bool:
    """Say whether a folder is named as saved arrays are, and has their manifest beside it."""
    found = _ARRAYS.fullmatch(folder.name)
    return found is not None and folder.with_name(f"{found[1]}.json").exists()


def flush(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk. Some systems cannot do that for a folder."""
    is_folder = path.is_dir()
    needs_writing = os.name == "nt" and not is_folder
    try:
        descriptor = os.open(path, os.O_RDWR if needs_writing else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if not is_folder or error.errno not in (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP):
            raise


def flush_tree(folder: Path) -> None:
    """Wait until a new folder is on the disk, with its name and all that it holds."""
    for path in [*folder.rglob("*"), folder, folder.parent]:
        flush(path)


@contextlib.contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """A file to write, which then takes the place of `path`. A pipe or a device is written directly."""
    require_local(path)
    if Path(path).exists() and not Path(path).is_file():
        yield Path(path)
        return
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield draft
        flush(draft)
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}; anything that was there is intact") from error
    finally:
        draft.unlink(missing_ok=True)


def inert(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets an apostrophe, as does any after a semicolon."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", cell) if isinstance(cell, str) else cell


def as_csv(table: Any, line_end: str = "\r\n") -> str:
    """A data frame, with its index."""
    table = table.reset_index(allow_duplicates=True).rename(columns=inert)
    table = table.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    return table.to_csv(index=False, lineterminator=line_end)


def write_text(path: StrPath, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
