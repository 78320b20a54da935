"""Reading word vectors from the files that word2vec, GloVe and fastText write."""

import io
import itertools
import re

import numpy as np

from jaxcca._core.errors import InputError, require_count
from jaxcca._core.memory import require_unpacked
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import Opener, opener, split_lines, undecodable
from jaxcca.words.vectors import Vectors

# The first bytes of a fastText model, and of a zip file.
_FASTTEXT = (793712314).to_bytes(4, "little")
_ZIP = b"PK\x03\x04"
# word2vec's first line: the number of words, and their width. A byte order mark may come before it.
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*(\d{1,12})[ \t]+(\d{1,12})[ \t]*(?:\r\n|\r|\n)")
_JUDGED_BYTES = 4096  # after the header, in which binary floats are sure to show

# A byte that cannot be decoded becomes a surrogate. A cut word ends in the first bytes of a character.
_UNDECODED = re.compile("[\udc80-\udcff]")
_CUT_WORD = re.compile("[^\udc80-\udcff]*[\udcc2-\udcf4][\udc80-\udcbf]{0,2}[ \t][\0-\x7f]*")
_MOST_CUT_SHARE = 0.01  # of the lines. Few words are long enough to be cut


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
        raw = file.read(len(_FASTTEXT))
        if raw == _FASTTEXT:  # known before the rest is read, which is many GB
            raise InputError(f"{path} is a fastText model; use the .vec file that is published beside it")
        raw += file.read()
    header = _HEADER.match(raw)
    if vocabulary is not None:
        lines = _lines(opener(vocabulary), vocabulary, encoding)
        words, values = _read_glove_binary(raw, path, lines)
    elif raw.startswith(_ZIP):
        words, values = _read_npz(raw, path)
    elif header and _is_binary(raw[header.end() : header.end() + _JUDGED_BYTES]):
        words, values = _read_word2vec_binary(raw, path, header, limit)
    else:
        lines = _lines(lambda: io.BytesIO(raw), path, encoding)
        words, values = _read_text(lines, path, limit)
    return Vectors(words[:limit], values[:limit])


def _lines(source: Opener, path: StrPath, encoding: str | None) -> list[str]:
    """Return the lines of a text file, in which a few words may end in a broken character.

    word2vec cuts a long word anywhere, even inside a character. Any other damage means another encoding.
    """
    lines = split_lines(source, path, encoding, "surrogateescape")
    damaged = [i for i, line in enumerate(lines) if not line.isascii() and _UNDECODED.search(line)]
    are_few = len(damaged) <= 1 + _MOST_CUT_SHARE * len(lines)
    for i in damaged:
        if not are_few or not _CUT_WORD.fullmatch(lines[i]):
            raise undecodable(path, encoding or "utf-8", i + 1)
        lines[i] = lines[i].encode(errors="surrogateescape").decode(errors="replace")
    return lines


def _is_binary(start: bytes) -> bool:
    """Say whether the bytes after word2vec's header hold binary floats, and not lines of text."""
    word_and_numbers = rb"\s*[^ \t]+([ \t]+[-+]?[\d.,]+([eE][-+]?\d+)?)+[ \t]*([\r\n]|$)"
    if re.match(word_and_numbers, start):
        return False
    # Floats soon show a control byte or broken UTF-8. The last character may be broken only because we cut it.
    text = start.decode(errors="replace")[:-1]
    return bool(re.search(r"[\0-\x08\x0e-\x1f\ufffd]", text))


def _read_npz(raw: bytes, path: StrPath) -> tuple[list[str], np.ndarray]:
    """Return the arrays `words` and `vectors` of an .npz file."""
    try:
        with np.load(io.BytesIO(raw), allow_pickle=False) as arrays:
            unpacked_size = sum(member.file_size for member in arrays.zip.infolist())
            require_unpacked(unpacked_size, len(raw), path)
            return arrays["words"].astype(str).tolist(), arrays["vectors"]
    except (InputError, MemoryError):
        raise
    except Exception as error:  # damage shows as many types
        raise InputError(f"{path} is a zip file, but not an .npz of `words` and `vectors`; unpack it first") from error


def _read_glove_binary(raw: bytes, path: StrPath, vocabulary: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the words and vectors of GloVe's binary format. Each line of the `vocabulary` is a word and its count.

    The file holds doubles: each word's vector and bias, then each word's context vector and bias. GloVe uses the sum of
    the two vectors.
    """
    words = [line.rsplit(" ", 1)[0] for line in vocabulary if line]
    bytes_per_column = 2 * len(words) * np.dtype("<f8").itemsize
    n_columns, left_over = divmod(len(raw), bytes_per_column)
    if left_over or n_columns < 2:
        raise InputError(f"{path} does not hold vectors for the {len(words)} words of the vocabulary; check both paths")
    with_biases = np.frombuffer(raw, "<f8").reshape(2, len(words), n_columns)
    return words, with_biases[..., :-1].sum(0)


def _read_word2vec_binary(
    raw: bytes, path: StrPath, header: re.Match, limit: int | None
) -> tuple[list[str], np.ndarray]:
    """Return the words and vectors of word2vec's binary format: each word, a space, and its floats."""
    count, width = map(int, header.groups())
    vector_bytes = width * np.dtype("<f4").itemsize
    position = header.end()
    words = []
    rows = []
    for number in range(count)[:limit]:
        space = raw.find(b" ", position)
        end = space + 1 + vector_bytes
        if space < 0 or end > len(raw):
            raise InputError(f"{path} ends after {number} of its {count} words; copy or download it again")
        words.append(raw[position:space].lstrip(b"\n").decode(errors="replace"))  # word2vec cuts long words anywhere
        rows.append(np.frombuffer(raw, "<f4", width, space + 1))
        position = end
    if len(words) == count and raw[position:].strip():
        raise InputError(f"{path} goes on after its {count} words of {width} numbers; its first line is wrong")
    return words, np.array(rows)


def _read_text(lines: list[str], path: StrPath, limit: int | None) -> tuple[list[str], np.ndarray]:
    """Return the words and vectors of lines that each have a word and its numbers, after any header."""
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not filled:
        raise InputError(f"{path} has no vectors; check the path")
    _, first_line = filled[0]
    _, last_line = filled[-1]
    header = re.fullmatch(r"\s*(\d{1,12})\s+(\d{1,12})\s*", first_line)
    if header:
        count, width = map(int, header.groups())
        filled = filled[1:]
        has_extra_unk = len(filled) == count + 1 and last_line.startswith("<unk> ")  # GloVe adds it, uncounted
        if len(filled) != count and not has_extra_unk:
            raise InputError(f"{path} has {len(filled)} words, and its first line says {header[1]}; fix one of them")
    else:
        width = len(_cells(first_line)) - 1
    words = []
    rows = []
    for number, line in itertools.islice(filled, limit):
        try:
            word, row = _word_and_vector(line, width)
        except ValueError:
            raise InputError(
                f"{path}, line {number}: found {line[:40]!r}; "
                f"write a word and {width or 'its'} numbers with decimal points"
            ) from None
        words.append(word)
        rows.append(row)
    return words, np.array(rows)


def _word_and_vector(line: str, width: int) -> tuple[str, np.ndarray]:
    """Split a line into a word and `width` numbers, or raise ValueError."""
    cells = _cells(line)
    pieces = cells[:-width]  # GloVe has a few words with spaces in them, such as ". . ."
    if not pieces:
        raise ValueError("too few numbers")
    if len(pieces) > 1 and re.fullmatch(r"-?\d+\.\d+(e-?\d+)?", pieces[-1]):
        raise ValueError("too many numbers")
    return " ".join(pieces), np.array(cells[-width:], np.float32)


def _cells(line: str) -> list[str]:
    """Split a line at spaces and tabs alone, since a word may hold other kinds of space."""
    return [cell for cell in line.replace("\t", " ").split(" ") if cell]
