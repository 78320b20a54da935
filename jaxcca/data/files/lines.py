"""Opening files, plain or compressed, and reading them as text. Every reader of users' files starts here."""

import bz2
import contextlib
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory, require_unpacked
from jaxcca._core.types import StrPath

Opener = Callable[[], IO[bytes]]  # each call opens the same bytes from their start

_PART = re.compile(r"(?i)(.*\.(?:xlsx?|npz|mat|h5ad|rdata|rda|rds)):(.+)")
_PACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip, b"BZh9": bz2, b"\xfd7zXZ": lzma}
_CONTROLS = re.compile(rb"[\0-\x08\x0e-\x19]")  # bytes that no text has
_UNPACKED_AT_ONCE = 2**24  # bytes, between checks that a small file does not unpack to a vast one
_SNIFFED_BYTES = 4096  # enough to show the encoding, and whether the file is text


def file_and_part(path: StrPath) -> tuple[str, str | None]:
    """Split FILE:NAME, which picks a sheet or an array. A file whose own name has that form is taken whole."""
    match = _PART.fullmatch(str(path))
    if match and not Path(path).exists():
        return match[1], match[2]
    return str(path), None


def opener(path: StrPath) -> Opener:
    """Return a function that opens the unpacked bytes. A pipe or a compressed file is held in memory."""
    try:
        with Path(path).open("rb") as file:
            packer = next((module for start, module in _PACKERS.items() if file.peek().startswith(start)), None)
            if not packer and file.seekable():
                size = file.seek(0, io.SEEK_END)
                require_memory(2 * size, f"reading {path}", "split it, or use a jaxcca.Stream")
                return lambda: Path(path).open("rb")
            raw = file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error
    stream = packer.open(io.BytesIO(raw)) if packer else io.BytesIO(raw)
    unpacked = io.BytesIO()
    try:
        while unpacked.write(stream.read(_UNPACKED_AT_ONCE)):
            require_unpacked(unpacked.tell(), len(raw), path)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} is a damaged gzip, bzip2 or xz file ({error}); copy or download it again") from error
    return lambda: io.BytesIO(unpacked.getvalue())


@contextlib.contextmanager
def decoded(source: Opener, path: StrPath, encoding: str | None, errors: str = "strict") -> Iterator[io.TextIOWrapper]:
    """Open the bytes as text: by default as Unicode, in the form that the first bytes show."""
    with source() as file:
        start = file.read(_SNIFFED_BYTES)
        name = encoding if encoding else json.detect_encoding(start)
        file.seek(0)
        try:
            text = io.TextIOWrapper(file, name, errors)
        except LookupError:
            raise InputError(f"encoding={name!r} is not known; use a name such as cp1252 or shift_jis") from None
        try:
            yield text
        except UnicodeError as error:
            if _CONTROLS.search(start):
                raise binary_file_error(path) from error
            offset = file.tell()
            if isinstance(error, UnicodeDecodeError):  # it gives a position in the chunk that was read last
                offset -= len(error.object) - error.start
            file.seek(0)
            line = file.read(offset).count(b"\n") + 1
            raise undecodable(path, name, line) from error


def binary_file_error(path: StrPath) -> InputError:
    return InputError(f"{path} is a binary file of a kind that cannot be read; check the path, or export it as text")


def undecodable(path: StrPath, encoding: str, line: int) -> InputError:
    """Return the error for a line that is not in this encoding."""
    return InputError(
        f"{path}, line {line}: the text is not {encoding}; save it as UTF-8, or name its encoding, as in "
        "--encoding cp1252 (for one file of several, FILE=cp1252)"
    )


def read_lines(path: StrPath, encoding: str | None = None) -> list[str]:
    """Read a text file.

    Args:
        path: It may be compressed by gzip, bzip2 or xz.
        encoding: For a file that is not Unicode, such as "cp1251".

    Returns:
        The lines. Blank ones stay, so that line numbers still pair one file with another.
    """
    return split_lines(opener(path), path, encoding)


def split_lines(source: Opener, path: StrPath, encoding: str | None, errors: str = "strict") -> list[str]:
    """Return the lines of an open file, whichever line ends it has."""
    with decoded(source, path, encoding, errors) as file:
        file.reconfigure(newline="")
        text = file.read().removeprefix("\ufeff")
    if not text:
        raise InputError(f"{path} is empty; check the path")
    if "\0" in text:
        raise binary_file_error(path)
    # str.splitlines would also break at U+2028 and U+0085 inside a sentence.
    for line_end in ("\r\r\n", "\r\n", "\r"):
        text = text.replace(line_end, "\n")
    return text.removesuffix("\n").split("\n")


def parallel(paths: Sequence[StrPath], files: list[list[str]]) -> list[list[str]]:
    """Return the lines of files that must pair up, less any at the end that are blank or absent in every file."""
    shortest = min(map(len, files))
    if any(line.strip() for lines in files for line in lines[shortest:]):
        counts = ", ".join(f"{path} has {len(lines)}" for path, lines in zip(paths, files, strict=True))
        raise InputError(f"the line counts differ: {counts}; line i of each file must describe the same item")
    while shortest > 1 and not any(lines[shortest - 1].strip() for lines in files):
        shortest -= 1
    return [lines[:shortest] for lines in files]
