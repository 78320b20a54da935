"""Tables as people save them give the same numbers or a refusal, and damaged files never give a traceback."""

import contextlib
import csv
import gzip
import io
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from jaxcca import InputError
from jaxcca._core import memory
from jaxcca.data import read_table
from tests import reference
from tests.saved import saved

CASES = Path(__file__).with_name("cases")
X, Y, Z = reference.views(40)
IDS = pd.Index([f"S{i}" for i in range(40)], name="id")
FX, FY = (pd.DataFrame(own, IDS).add_prefix(name) for own, name in ((X, "x"), (Y, "y")))


def first(command, line):
    return json.loads(command(f"fit {line} --json").out)["correlations"][0]


@pytest.mark.parametrize(
    ("line", "flag", "expected"),
    [
        ("a.csv b.csv", "", 0.7888),
        ("a_gap.csv b_gap.csv", "--missing drop", 0.7880),
        ("a_wavelengths.csv b_wavelengths.csv", "--header", 0.7888),
        ("a_one_comma.csv b.csv", "--decimal ,", 0.6262),
        ("a_thousands.csv b.csv", "--decimal ,", 0.7414),
        ("a.csv b.csv --given z_dots.csv", "--missing drop", 0.7924),
        ("a_one_labelled.csv b_labelled.csv", "", 0.6262),
        ("a_percent.csv b.csv", "", 0.7888),
        ("a_hash.tsv b_hash.tsv --id #SampleID", "", 0.7888),
        ("a_transposed.csv b_labelled.csv", "--transpose", 0.7888),
    ],
)
def test_the_cases_give_their_value_or_name_the_flag_that_does(command, line, flag, expected):
    shutil.copytree(CASES, ".", dirs_exist_ok=True)
    if flag:
        assert flag.split()[0] in command(f"fit {line}", status=2).err
    assert first(command, f"{line} {flag}") == pytest.approx(expected, abs=5e-5)


def test_true_is_one_and_each_file_gets_a_line(command):
    assert list(read_table(CASES / "a_true_false.csv")["adult"][:2]) == [0, 1]
    FX.to_csv("x.csv")
    np.save("y.npy", Y)
    assert command("fit x.csv y.npy --columns-a !id").err.splitlines() == [
        "x.csv: 40 rows, 7 columns, a header, no ids",
        "y.npy: 40 rows, 5 columns, no header, no ids",
    ]


def written(rng):
    """A table, and its bytes in a random dialect."""
    rows, width = rng.integers(6, 30), rng.integers(1, 6)
    values = (rng.normal(size=(rows, width)) * 10.0 ** rng.integers(0, 5, width)).round(rng.choice([0, 1, 2, 3, 6]))
    delimiter, decimal, style = (rng.choice(own) for own in (list(",;\t| "), list("..,"), ["{}", "{:e}", "{:,}"]))
    style = "{}" if delimiter == decimal and style == "{:,}" else style  # 12.037,140 is a clean file of other numbers
    cells = [[style.format(int(v) if v % 1 == 0 else v) for v in row] for row in values.tolist()]
    cells = [[own.translate(str.maketrans(".,", ",.")) if decimal == "," else own for own in row] for row in cells]
    names, labels = [f"größe {j}" for j in range(width)], rng.choice(["none", "pandas", "R", "headless"])
    if labels in ("pandas", "R"):
        cells, names = [[f"S{i}", *row] for i, row in enumerate(cells)], [""] * (labels == "pandas") + names
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=rng.choice([0, 0, 1]).item(), lineterminator="\n")
    file.write(rng.choice(["", "", "# made by hand\n", "Results\n\n"]) * (labels != "headless"))
    writer.writerows([names] * (labels != "headless") + cells)
    text = (file.getvalue() + "\n" * rng.integers(3)).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
    raw = text.encode(encoding := rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))
    # Only the user can say that 12.037 is whole if no cell has a comma, or that a bare 1,5 is one number.
    is_moot = (style == "{:,}" and (values % 1 == 0).all()) or (width, labels) == (1, "headless")
    said = "," if decimal == "," and is_moot else None
    return (
        values,
        gzip.compress(raw) if rng.random() < 0.2 else raw,
        {"decimal": said, "encoding": "cp1252" if encoding == "cp1252" else None},
    )


def test_a_table_in_a_random_dialect_gives_the_same_numbers_or_a_refusal(tmp_path):
    refused = 0
    for seed in range(1000):
        values, raw, said = written(np.random.default_rng(seed))
        (tmp_path / "table.txt").write_bytes(raw)
        try:
            found = read_table(tmp_path / "table.txt", **said).to_numpy(float)
            assert_allclose(found, values, 1e-5, err_msg=f"seed {seed}")
        except InputError:
            refused += 1
    assert refused < 150


def test_formats_of_omics(command):
    expected = reference.correlations(X, Y)[0]
    FX.T.to_csv("genes.tsv", sep="\t", index_label="gene")
    FY[::-1].T.to_csv("lipids.csv")
    FY[::-1].to_parquet("y.parquet")
    FX.to_csv("x.csv")
    scipy.io.mmwrite("x.mtx", sparse.coo_array(X.T))
    sparse.save_npz("y.npz", sparse.csr_array(Y))
    for line in ("genes.tsv lipids.csv", "genes.tsv y.parquet --id id", "x.mtx y.npz --ridge 0"):
        assert first(command, f"{line} --transpose") == pytest.approx(expected, abs=1e-4)
    assert first(command, "x.csv y.parquet --id id") == pytest.approx(expected)
    pd.testing.assert_frame_equal(
        read_table("genes.tsv", transpose=True), FX, check_names=False, check_index_type=False
    )


@pytest.mark.parametrize(
    ("selection", "kept"), [("x2:x0", [0, 1, 2]), ("!x0,!x1", [2, 3, 4, 5]), ("x0:x3,!x1", [0, 2, 3]), ("!2:6", [5])]
)
def test_choosing_columns(command, selection, kept):
    FX.to_csv("x.csv")
    FY.to_csv("y.csv")
    assert first(command, f"x.csv y.csv --id id --columns-a {selection}") == pytest.approx(
        reference.correlations(X[:, kept], Y)[0]
    )


def test_ids_counters_and_totals(command):
    FX.to_csv("x.csv")
    for change in (str.lower, lambda own: own.replace("S", "S ")):
        FY.rename(change).to_csv("y.csv")
        assert "differ only in spelling" in command("fit x.csv y.csv --id id --missing drop", status=2).err
    FX.set_axis(np.arange(40.0)).to_csv("x.csv", index_label="n")
    FY.set_axis(range(40))[::-1].to_csv("y.csv", index_label="n")
    assert first(command, "x.csv y.csv --id n") == pytest.approx(reference.correlations(X, Y)[0])
    assert "'n' in different orders" in command("fit x.csv y.csv", status=2).err
    np.savetxt("sum.csv", np.r_[X[:-1], X[:-1].sum(0, keepdims=True)], delimiter=",")
    assert "summarises the others" in command("fit sum.csv y.csv --columns-b !n", status=2).err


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
