"""Output files. Each is the old one or the new one, whole; and users' text in it stays text."""

import contextlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath


def as_url(path: StrPath) -> str | None:
    """`Path` makes one slash of a URL's two."""
    found = re.fullmatch(r"([A-Za-z][\w+]+):/+(.*)", str(path))
    return found and f"{found[1].lower()}://{found[2]}"


def require_local(path: StrPath) -> None:
    if url := as_url(path):
        raise InputError(f"{url} is a URL, and only models and checkpoints can go to one; give a local path")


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
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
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
