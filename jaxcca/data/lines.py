"""Text files, plain or gzip, as lists of lines."""

import functools
import gzip
import io
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import charset_normalizer

from jaxcca._core.errors import InputError, warn
from jaxcca._core.types import StrPath
from jaxcca._runtime.memory import require_unpacked

Opener = Callable[[], IO[bytes]]

# Not str.splitlines, which also breaks at U+2028 and U+0085 inside a sentence.
_LINE_END = re.compile(r"\r\r\n|\r\n|\r|\n")
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252"]


def opener(path: StrPath) -> Opener:
    """It opens the unpacked bytes, as often as needed. A pipe or a gzip file is held in memory."""
    try:
        with Path(path).open("rb") as file:
            if not (is_packed := file.peek(2).startswith(b"\x1f\x8b")) and file.seekable():
                return lambda: Path(path).open("rb")
            raw, unpacked = file.read(), io.BytesIO()
        stream = gzip.GzipFile(fileobj=io.BytesIO(raw)) if is_packed else io.BytesIO(raw)
        while unpacked.write(stream.read(2**24)):
            require_unpacked(unpacked.tell(), len(raw), path)
        return functools.partial(io.BytesIO, unpacked.getvalue())
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy or download it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


def read_bytes(path: StrPath) -> bytes:
    with opener(path)() as file:
        return file.read()


def encoding_of(file: IO[bytes], path: StrPath) -> str:
    """From the first megabyte that is not plain ASCII, padded to whole code units."""
    chunks = iter(lambda: file.read(2**20) + file.readline(2**20), b"")
    sample = next((chunk for chunk in chunks if not chunk.isascii() or b"\0" in chunk), b" ")
    matches = charset_normalizer.from_bytes(sample + bytes(-len(sample) % 4), threshold=99, cp_isolation=_ENCODINGS)
    name = min((own for match in matches for own in match.could_be_from_charset), key=_ENCODINGS.index, default=None)
    if name is None or (name in ("utf_8", "cp1252") and b"\0" in sample):
        raise InputError(f"{path} is binary, or in an unknown encoding; save it as UTF-8 text")
    if name == "cp1252" and sample.decode(errors="ignore").isascii():  # with any UTF-8 in it, it is damaged
        warn(f"{path} is not UTF-8, and was read as Windows-1252; if that is wrong, save it as UTF-8")
        return name
    return name if name in ("utf_16", "utf_32") else "utf_8_sig"


def read_lines(path: StrPath) -> list[str]:
    """Read a text file.

    Args:
        path: It may be gzipped.

    Returns:
        The lines. Blank ones stay, so that line numbers still pair one file with another.
    """
    return split_lines(read_bytes(path), path)


def split_lines(raw: bytes, path: StrPath) -> list[str]:
    try:
        lines = _LINE_END.split(raw.decode(encoding_of(io.BytesIO(raw), path)))
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: the text is not valid Unicode; save it as UTF-8") from error
    if not lines[-1]:
        lines.pop()
    if not lines:
        raise InputError(f"{path} is empty; check the path")
    return lines


def read_parallel(paths: Sequence[StrPath]) -> list[list[str]]:
    """Files whose lines pair up. Lines at the end that are blank or absent in every file are dropped."""
    files = [read_lines(path) for path in paths]
    shortest = min(map(len, files))
    if any(line.strip() for lines in files for line in lines[shortest:]):
        counts = ", ".join(f"{path} has {len(lines)}" for path, lines in zip(paths, files, strict=True))
        raise InputError(f"the line counts differ: {counts}; line i of each file must describe the same item")
    while shortest > 1 and not any(lines[shortest - 1].strip() for lines in files):
        shortest -= 1
    return [lines[:shortest] for lines in files]
