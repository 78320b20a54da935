"""Damaged and vast files are refused, and never give a traceback."""

import contextlib
import gzip
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxcca
from jaxcca import InputError
from jaxcca._core import memory
from jaxcca.data import read_table
from tests import reference
from tests.saved import saved

X, Y, Z = reference.views(40)


def test_limits(command, monkeypatch):
    monkeypatch.setattr(memory, "MOST_UNPACKED", 2**20)
    Path("big.csv.gz").write_bytes(gzip.compress(b"0,1\n" * 2**21))
    np.savez_compressed("big.npz", x=np.zeros(2**20))
    Path("big.mtx").write_text("%%MatrixMarket matrix coordinate real general\n9000000000 2 1\n1 1 1\n")
    Path("wide.csv").write_text("1," * 10**6 + "1")
    np.save("x.npy", X)
    for line, message in [
        *((f"big.{suffix} x.npy", "unpacks to over") for suffix in ("csv.gz", "npz", "mtx")),
        ("wide.csv x.npy", "over 1,000,000 columns"),
        *((f"x.npy x.npy --{name} {2**70}", "over the limit") for name in ("seed", "permutations", "intervals")),
    ]:
        assert message in command(f"fit {line}", status=2).err
    rows = np.arange(20_002)
    with pytest.raises(InputError, match="the limit is 10,000"):
        jaxcca.fit(jaxcca.PCCA(1), (rows, rows), pd.Categorical(rows // 2))
    with pytest.raises(InputError, match="view 1 is constant"):
        jaxcca.fit(jaxcca.KCCA(1), (X, 0 * Y + 1))


def test_gloves_header_and_a_fasttext_model(tmp_path):
    (tmp_path / "glove.txt").write_text("1 2\ncat 1 2\n<unk> 3 4\n")
    assert list(jaxcca.words.read_vectors(tmp_path / "glove.txt").words) == ["cat", "<unk>"]
    (tmp_path / "model.bin").write_bytes(bytes.fromhex("ba164f2f0c000000"))
    with pytest.raises(InputError, match=r"fastText.*\.vec"):
        jaxcca.words.read_vectors(tmp_path / "model.bin")


def damaged(raw, rng):
    pieces = [
        b"",
        b"",
        b'"',
        b"\n",
        b" ",
        b"-",
        b"9" * 30,
        b"9" * 5000,
        b"\0",
        b"\xff",
        b"nan",
        b",",
        b"[",
        b"0",
        b"null",
    ]
    for _ in range(rng.integers(1, 4)):
        start = rng.integers(len(raw) + 1)
        raw = raw[:start] + pieces[rng.integers(len(pieces))] + raw[start + rng.choice([0, 1, 1, 8, 200]) :]
    return raw


def use_model(path):
    return jaxcca.load(path.parent).transform(np.ones((2, 4)))


@pytest.mark.parametrize(
    ("read", "content"),
    [
        (read_table, b'Title\nid;"a";b\nS1;1,5;2%\nS2;NA;3%\n;;\nS3;4;5%\n'),
        (jaxcca.scenes.load, b"2\n0 1\ns_0s.png 0 0 10 20 1 0\n0 1\nhb0_0s.png 2 3 10 20 0 1\n"),
        (jaxcca.caption.read_phrases, b"a ||| the dog ||| 0.5\nb ||| runs &amp; ||| 0.1\n"),
        (jaxcca.words.read_vectors, b"2 3\ncat 1 2 3\ndog 4 5 6.5\n"),
        (jaxcca.words.read_vectors, b"2 2\ncat " + np.ones(2, "f").tobytes() + b"\ndog " + np.ones(2, "f").tobytes()),
        (use_model, None),
    ],
    ids=["table", "scenes", "phrases", "vectors", "word2vec", "manifest"],
)
def test_a_damaged_file_is_read_or_refused(read, content, tmp_path):
    if content is None:
        shutil.copytree(saved("v1/models/cca"), tmp_path, dirs_exist_ok=True)
        content = (tmp_path / "model.json").read_bytes()
    rng, file, survived = np.random.default_rng(0), tmp_path / "model.json", 0
    for _ in range(300):
        file.write_bytes(damaged(content, rng))
        with contextlib.suppress(InputError), warnings.catch_warnings(action="ignore"):
            survived += read(file) is not None
    assert 0 < survived < 300
