"""Writing output files safely.

No output replaces an input or a saved model. A crash leaves the old file or the new one, whole. A user's text in a CSV
file is never run as a formula.
"""

import contextlib
import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import file_and_part

if TYPE_CHECKING:  # pandas is slow to import, and saving a model does not need it
    import pandas as pd

# A saved folder holds a manifest, KIND.json, and the arrays in a subfolder, KIND-HEX.
_KINDS = "model|checkpoint|state|index|captioner"
_MANIFEST = re.compile(rf"(?i)({_KINDS})\.json")
_ARRAYS = re.compile(rf"(?i)({_KINDS})-[0-9a-f]{{32}}")
_FORMULA_START = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])")  # a spreadsheet may split a cell at ; or a tab


def as_url(path: StrPath) -> str | None:
    """Return the URL that a path spells, or None. `Path` makes one slash of a URL's two, so one will do."""
    match = re.fullmatch(r"([A-Za-z][\w+]+):/+(.*)", str(path))
    return f"{match[1].lower()}://{match[2]}" if match else None


def require_local(path: StrPath) -> None:
    """Refuse a URL."""
    url = as_url(path)
    if url:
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
    match = _ARRAYS.fullmatch(folder.name)
    return match is not None and folder.with_name(f"{match[1]}.json").exists()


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
    """Yield a file to write, which then takes the place of `path`. A pipe or a device is written directly."""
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


def _defuse(cell: object) -> object:
    """Put an apostrophe before any text that a spreadsheet would run as a formula."""
    return _FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) else cell


def as_csv(frame: "pd.DataFrame", line_end: str = "\r\n") -> str:
    """Return a data frame and its index as CSV that is safe to open in a spreadsheet."""
    frame = frame.reset_index(allow_duplicates=True).rename(columns=_defuse)
    frame = frame.apply(lambda column: column.map(_defuse) if column.dtype.kind == "O" else column)
    return frame.to_csv(index=False, lineterminator=line_end)


def write_text(path: StrPath, text: str) -> None:
    """Replace a file with this text, in UTF-8 and with its line ends as they are."""
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
