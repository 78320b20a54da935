"""Reading word vectors from each format of file."""

import gzip
import io

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcca import InputError, words

WORDS = ["the", "Straße", "1990", "non\u00a0stop", "#"]
VALUES = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
GLOVE = "".join(f"{word} {' '.join(map(str, row))} \n" for word, row in zip(WORDS, VALUES, strict=True))


def binary(end):
    return b"5 3\n" + b"".join(w.encode() + b" " + row.tobytes() + end for w, row in zip(WORDS, VALUES, strict=True))


def npz():
    np.savez(file := io.BytesIO(), words=WORDS, vectors=VALUES)
    return file.getvalue()


FILES = {
    "glove": GLOVE.encode(),
    "word2vec": f"5 3\n{GLOVE}".encode(),
    "windows": f"5 3\n{GLOVE}\n".replace("\n", "\r\n").replace(" ", "\t").encode("utf-8-sig"),
    "binary": binary(b"\n"),
    "gzip": gzip.compress(binary(b"")),
    "npz": npz(),
}


@pytest.mark.parametrize("form", FILES)
def test_every_format(form, tmp_path):
    (tmp_path / "file").write_bytes(FILES[form])
    vectors = words.read_vectors(tmp_path / "file")
    assert vectors.words == WORDS
    assert_array_equal(vectors.values, VALUES)
    assert words.read_vectors(tmp_path / "file", limit=2).words == WORDS[:2]


def test_gloves_binary_format(tmp_path):
    np.stack([np.c_[share * VALUES, np.ones(5)] for share in (0.25, 0.75)]).tofile(tmp_path / "file")
    (tmp_path / "vocab").write_text("".join(f"{word} 7\n" for word in WORDS), encoding="utf-8")
    assert_allclose(words.read_vectors(tmp_path / "file", vocabulary=tmp_path / "vocab")[WORDS], VALUES, rtol=1e-6)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (binary(b"\n")[:-5], "after 4 of its 5"),
        (f"6 3\n{GLOVE}".encode(), "says 6"),
        (f"{GLOVE}short 1.0 2.0".encode(), "line 6"),
        (f"{GLOVE}long 1.0 2.0 3.0 4.0".encode(), "line 6"),
        (f"{GLOVE}bad 1 nan 3".encode(), "'bad' is not finite"),
    ],
)
def test_damaged_vectors(contents, message, tmp_path):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        words.read_vectors(tmp_path / "file")


def test_a_word_cut_inside_a_character_loads(tmp_path):
    lines = [f"w{i} 1 {i}\n".encode() for i in range(200)] + ["Größe 1 2\n".encode(), b"Gr\xc3 3 4\n"]
    (tmp_path / "cut.txt").write_bytes(b"".join(lines))
    assert_array_equal(words.read_vectors(tmp_path / "cut.txt").values[-2:], [[1, 2], [3, 4]])
