"""Text files, plain or gzip, as lists of lines."""

import codecs
import gzip
import os
import re
import zlib
from collections.abc import Sequence
from pathlib import Path

from jaxcca._core.errors import InputError, warn

StrPath = str | os.PathLike[str]

# Not str.splitlines, which also breaks at U+2028 and U+0085 inside a sentence.
_LINE_END = re.compile(r"\r\r\n|\r\n|\r|\n")
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_bytes(path: StrPath) -> bytes:
    try:
        raw = Path(path).read_bytes()
        return gzip.decompress(raw) if raw.startswith(b"\x1f\x8b") else raw
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is a damaged gzip file ({error}); copy or download it again") from error
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from error


def read_lines(path: StrPath) -> list[str]:
    """Read a text file.

    Args:
        path: It may be gzipped.

    Returns:
        The lines. Blank ones stay, so that line numbers still pair one file with another.
    """
    return split_lines(read_bytes(path), path)


def split_lines(raw: bytes, path: StrPath) -> list[str]:
    lines = _LINE_END.split(_decode(raw, path))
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


def _decode(raw: bytes, path: StrPath) -> str:
    encoding = next((name for mark, name in _MARKS.items() if raw.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and b"\0" in raw:
        raise InputError(f"{path} is binary, or UTF-16 without a byte order mark; save it as UTF-8 text")
    try:
        return raw.decode(encoding)
    except UnicodeDecodeError as error:
        # A file with some valid UTF-8 beyond ASCII is damaged, not in an older encoding.
        if encoding == "utf-8-sig" and raw.decode(encoding, "ignore").isascii():
            warn(f"{path} is not UTF-8, and was read as Windows-1252; if that is wrong, save it as UTF-8")
            return raw.decode("cp1252", "replace")
        line = len(_LINE_END.split(raw[: error.start].decode(encoding, "ignore")))
        raise InputError(f"{path}, line {line}: the text is not valid Unicode; save it as UTF-8") from error
