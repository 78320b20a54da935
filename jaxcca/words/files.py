"""Files of word vectors."""

import io
import itertools
import re

import numpy as np

from jaxcca._core.errors import InputError, require_count
from jaxcca._core.memory import require_unpacked
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import Opener, opener, split_lines, undecodable
from jaxcca.words.vectors import Vectors

_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\d{1,12})[ \t]+(\d{1,12})[ \t]*(?:\r\n|\r|\n)")
_CUT_WORD = re.compile("[^\udc80-\udcff]*[\udcc2-\udcf4][\udc80-\udcbf]{0,2}[ \t][\0-\x7f]*")
_FASTTEXT = (793712314).to_bytes(4, "little")


def read_vectors(
    path: StrPath, *, limit: int | None = None, vocabulary: StrPath | None = None, encoding: str | None = None
) -> Vectors:
    """Read word2vec's text or binary format, GloVe's, or an .npz of `words` and `vectors`.

    Args:
        path: Its contents tell which it is. It may be gzipped.
        limit: Keep only this many of the first words.
        vocabulary: The file of words for GloVe's binary format, which has none.
        encoding: For a text file that is not Unicode, such as "cp1251".

    Returns:
        The words and their vectors.
    """
    if limit is not None:
        require_count("limit", limit)
    with opener(path)() as file:
        raw = start if (start := file.read(4)) == _FASTTEXT else start + file.read()  # such a model is many GB
    if vocabulary is not None:
        words, values = _glove_binary(raw, path, _lines(opener(vocabulary), vocabulary, encoding))
    elif raw.startswith(_FASTTEXT):
        raise InputError(f"{path} is a fastText model; use the .vec file that is published beside it")
    elif raw.startswith(b"PK\x03\x04"):
        words, values = _npz(raw, path)
    elif (header := _HEADER.match(raw)) and _is_binary(raw[header.end() : header.end() + 4096]):
        words, values = _word2vec_binary(raw, path, header, limit)
    else:
        words, values = _text(_lines(lambda: io.BytesIO(raw), path, encoding), path, limit)
    return Vectors(words[:limit], values[:limit])


def _lines(source: Opener, path: StrPath, encoding: str | None) -> list[str]:
    """word2vec cuts a long word anywhere, even inside a character. Any other damage means another encoding."""
    lines = split_lines(source, path, encoding, "surrogateescape")
    damaged = [i for i, line in enumerate(lines) if not line.isascii() and re.search("[\udc80-\udcff]", line)]
    for i in damaged:
        if not _CUT_WORD.fullmatch(lines[i]) or len(damaged) > 1 + len(lines) / 100:
            raise undecodable(path, encoding or "utf-8", i + 1)
        lines[i] = lines[i].encode(errors="surrogateescape").decode(errors="replace")
    return lines


def _is_binary(start: bytes) -> bool:
    """Floats soon show a control byte or broken UTF-8, and do not look like a line of numbers."""
    if re.match(rb"\s*[^ \t]+([ \t]+[-+]?[\d.,]+([eE][-+]?\d+)?)+[ \t]*([\r\n]|$)", start):
        return False
    return bool(re.search(r"[\0-\x08\x0e-\x1f\ufffd]", start.decode(errors="replace")[:-1]))


def _npz(raw: bytes, path: StrPath) -> tuple[list[str], np.ndarray]:
    try:
        with np.load(io.BytesIO(raw), allow_pickle=False) as arrays:
            require_unpacked(sum(member.file_size for member in arrays.zip.infolist()), len(raw), path)
            return arrays["words"].astype(str).tolist(), arrays["vectors"]
    except (InputError, MemoryError):
        raise
    except Exception as error:  # damage shows as many types
        raise InputError(f"{path} is a zip file, but not an .npz of `words` and `vectors`; unpack it first") from error


def _glove_binary(raw: bytes, path: StrPath, vocabulary: list[str]) -> tuple[list[str], np.ndarray]:
    """Doubles: each word's vector and bias, then its context vector and bias. GloVe uses the two vectors' sum."""
    words = [line.rsplit(" ", 1)[0] for line in vocabulary if line]
    if len(raw) % (16 * len(words)) or len(raw) < 32 * len(words):
        raise InputError(f"{path} does not hold vectors for the {len(words)} words of the vocabulary; check both paths")
    return words, np.frombuffer(raw, "<f8").reshape(2, len(words), -1)[..., :-1].sum(0)


def _word2vec_binary(raw: bytes, path: StrPath, header: re.Match, limit: int | None) -> tuple[list[str], np.ndarray]:
    count, width, position = int(header[1]), int(header[2]), header.end()
    words, rows = [], []
    for number in range(min(count, limit or count)):
        space = raw.find(b" ", position)
        if space < 0 or space + 1 + 4 * width > len(raw):
            raise InputError(f"{path} ends after {number} of its {count} words; copy or download it again")
        words.append(raw[position:space].lstrip(b"\n").decode(errors="replace"))  # word2vec cuts long words anywhere
        rows.append(np.frombuffer(raw, "<f4", width, space + 1))
        position = space + 1 + 4 * width
    if len(words) == count and raw[position:].strip():
        raise InputError(f"{path} goes on after its {count} words of {width} numbers; its first line is wrong")
    return words, np.array(rows)


def _text(lines: list[str], path: StrPath, limit: int | None) -> tuple[list[str], np.ndarray]:
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InputError(f"{path} has no vectors; check the path")
    if header := re.fullmatch(r"\s*(\d{1,12})\s+(\d{1,12})\s*", numbered[0][1]):
        numbered, width = numbered[1:], int(header[2])
        # GloVe does not count the <unk> that it adds.
        if len(numbered) - int(header[1]) not in (0, numbered and numbered[-1][1].startswith("<unk> ")):
            raise InputError(f"{path} has {len(numbered)} words, and its first line says {header[1]}; fix one of them")
    else:
        width = len(_cells(numbered[0][1])) - 1
    words, rows = [], []
    for number, line in itertools.islice(numbered, limit):
        cells = _cells(line)
        # GloVe has a few words with spaces in them, such as ". . .".
        word, values = cells[:-width], cells[-width:]
        try:
            if not word or (len(word) > 1 and re.fullmatch(r"-?\d+\.\d+(e-?\d+)?", word[-1])):
                raise ValueError
            rows.append(np.array(values, np.float32))
        except ValueError:
            raise InputError(
                f"{path}, line {number}: found {line[:40]!r}; "
                f"write a word and {width or 'its'} numbers with decimal points"
            ) from None
        words.append(" ".join(word))
    return words, np.array(rows)


def _cells(line: str) -> list[str]:
    return [cell for cell in line.replace("\t", " ").split(" ") if cell]  # a word may hold other kinds of space
