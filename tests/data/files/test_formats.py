"""Formats with a specification are read as it says. R 4 and haven wrote the files in cases/packages."""

import bz2
import contextlib
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxcca import CCA, InputError, fit
from jaxcca.data import read_table
from tests import reference
from tests.cli.helpers import correlations
from tests.data.files.test_damage import damaged

pyreadstat = pytest.importorskip("pyreadstat", reason="install the extra 'tables'")

CASES = Path(__file__).with_name("cases")
A, B = (pd.read_csv(CASES / name) for name in ("a.csv", "b.csv"))
IDS = pd.Index([f"S{i:02d}" for i in range(1, 31)], name="id")
SITES = {1: "York", 2: "Köln", 3: "Lyon"}
SITE = np.arange(30) % 3 + 1
VISITS = np.r_[np.nan, np.arange(2, 31) % 4]
STUDY = A.set_axis(IDS).assign(site=SITE, visits=VISITS).reset_index()
CLEAN = reference.correlations(A.to_numpy(), B.to_numpy())


def write_xls(frame, name):
    book = pytest.importorskip("xlwt").Workbook()
    sheet = book.add_sheet("Study")
    for i, row in enumerate([list(frame), *frame.itertuples(index=False)]):
        for j, cell in enumerate(row):
            sheet.write(i, j, None if pd.isna(cell) else cell)
    book.save(name)


def write(name):
    """Save the study in this folder. Each format has its own way to say that the first row's visits are missing."""
    kind, words, labels = name.split(".")[1], STUDY.assign(site=STUDY["site"].map(SITES)), {"site": SITES}
    if kind == "dta":
        coded = STUDY.assign(visits=["a", *VISITS[1:].tolist()])
        pyreadstat.write_dta(coded, name, variable_value_labels=labels, missing_user_values={"visits": ["a"]})
    elif kind == "sav":
        pyreadstat.write_sav(STUDY.fillna(2.5), name, variable_value_labels=labels, missing_ranges={"visits": [2.5]})
    elif kind == "xpt":
        pyreadstat.write_xport(words, name, file_format_version=5)
    elif kind == "xls":
        write_xls(words, name)
    else:
        shutil.copy(CASES / "packages" / name, name)


@pytest.mark.parametrize("kind", ["dta", "sav", "xpt", "sas7bdat", "rds", "RData:study", "xls"])
def test_a_study_keeps_its_missing_values_and_labels(command, kind):
    write(name := f"study.{kind.split(':')[0]}")
    frame = read_table(file := f"study.{kind}", id="id")
    assert list(frame.index) == list(IDS)
    assert_allclose(frame[list(A)], A, 1e-12)
    assert list(frame["site"]) == [SITES[code] for code in SITE]
    assert_array_equal(frame["visits"], VISITS)

    B.set_axis(IDS)[::-1].to_csv("b.csv")
    line = f"{file} b.csv --columns-a mass:width --given {file} --columns-z site,visits --set splines=()"
    assert "(visits)" in command(f"fit {line}", status=2).err
    z = np.c_[np.eye(3)[SITE - 1, :2], VISITS][1:]
    expected = reference.correlations(A.to_numpy()[1:], B.to_numpy()[1:], z)
    assert_allclose(correlations(command, f"{line} --missing drop"), expected, atol=1e-6)

    if kind in ("dta", "sav", "xpt", "rds", "xls"):  # the first bytes tell, whatever the suffix says
        shutil.copy(name, "study.csv")
        pd.testing.assert_frame_equal(read_table("study.csv", id="id"), frame)


def test_a_workspace_of_r_names_its_tables():
    file = CASES / "packages" / "study.RData"
    with pytest.raises(InputError, match="holds study, matrix; name one"):
        read_table(file)
    matrix = read_table(f"{file}:matrix")
    assert (list(matrix.index), list(matrix)) == (list(IDS), list(A))
    assert_allclose(fit(CCA(2), (matrix, B.set_axis(IDS)[::-1])).correlations, CLEAN, atol=1e-6)


def test_a_rating_scale_is_numbers_and_a_factor_is_labels(tmp_path):
    scale = {1: "never", 2: "sometimes", 3: "always"}
    answers = pd.DataFrame({"q1": SITE, "q2": SITE[::-1], "age": SITE + 30, "site": SITE})
    labels = {"q1": scale, "q2": scale, "age": {31: "31 or less"}, "site": SITES}
    answers.to_stata(tmp_path / "a.dta", write_index=False, value_labels=labels, version=118)
    frame = read_table(tmp_path / "a.dta")
    assert_array_equal(frame.iloc[:, :3], answers.iloc[:, :3])
    assert set(frame["site"].cat.categories) == set(SITES.values())


def test_text_is_text_whatever_its_suffix_and_other_bytes_are_binary(command):
    A.to_csv("genes.xls", sep="\t", index=False)
    Path("a.csv.bz2").write_bytes(bz2.compress(A.to_csv(index=False).encode()))
    for name in ("genes.xls", "a.csv.bz2"):
        assert_array_equal(read_table(name), A)
    noise = np.random.default_rng(0).bytes(3000)
    for name, start in {
        "a.png": b"\x89PNG\r\n\x1a\n\0",
        "a.pdf": b"%PDF-1.5\n",
        "a.pkl": b"\x80\x04",
        "a.dta": b"",
        "a.zip": b"PK\3\4",
    }.items():
        Path(name).write_bytes(start + noise)
        message = command(f"fit {name} genes.xls", status=2).err
        assert "binary" in message
        assert "UTF-8" not in message


@pytest.mark.parametrize("kind", ["dta", "sav", "xpt", "sas7bdat", "rds", "xls"])
def test_a_damaged_file_is_read_or_refused(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(name := f"study.{kind}")
    content, rng, refused = Path(name).read_bytes(), np.random.default_rng(0), 60
    for _ in range(60):
        Path(name).write_bytes(damaged(content, rng))
        with contextlib.suppress(InputError):
            read_table(name)
            refused -= 1
    assert refused


@pytest.mark.parametrize("kind", ["dta", "sav", "xpt", "sas7bdat", "rds", "xls"])
def test_a_file_that_is_cut_short_gives_no_fewer_rows(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(name := f"study.{kind}")
    content = Path(name).read_bytes()
    Path(name).write_bytes(content[: len(content) * 4 // 5 - 3])
    with pytest.raises(InputError):
        read_table(name)


def gct(version, genes=(7157, 1956, 672), rows=3):
    """A's columns as genes. Version 1.3 has two annotations of each gene, and two of each sample."""
    body = A.set_axis(IDS).T.set_axis(genes)
    if version == "1.2":
        body.insert(0, "Description", ["na", "12", "na"])
        return "#1.2\n3\t30\n" + body[:rows].to_csv(sep="\t", index_label="NAME")
    samples = pd.DataFrame([10 * SITE, ["liver"] * 30], ["dose", "tissue"], IDS)
    body = pd.concat([samples, body[:rows].astype(object)])
    body.insert(0, "length", [-666, -666, 1500, 2200, 900][: len(body)])
    body.insert(0, "symbol", "na")
    return "#1.3\n3\t30\t2\t2\n" + body.to_csv(sep="\t", index_label="id")


@pytest.mark.parametrize("version", ["1.2", "1.3"])
def test_gct_is_read_as_its_dimensions_say(command, version):
    B.set_axis(IDS)[::-1].to_csv("b.csv")
    lines = gct(version).splitlines()
    resaved = "".join(
        line.replace("\t", ",") + "," * (lines[2].count("\t") - line.count("\t")) + "\r\n" for line in lines
    )
    for text in (gct(version), "\ufeff" + resaved):
        Path("a.gct").write_text(text, "utf-8", newline="")
        assert_allclose(correlations(command, "a.gct b.csv --transpose"), CLEAN, atol=1e-6)
        frame = read_table("a.gct", transpose=True)
        assert (list(frame), list(frame.index)) == (["7157", "1956", "672"], list(IDS))
    Path("a.gct").write_text(gct(version, rows=2))
    assert "does not have the 3 rows of 30 samples" in command("fit a.gct b.csv --transpose", status=2).err


@pytest.mark.parametrize(("heading", "delimiter"), [("sample-id", "\t"), ("#SampleID", "\t"), ("#SampleID", ",")])
def test_qiime_comments_out_a_sample(tmp_path, heading, delimiter):
    file = tmp_path / "metadata.txt"
    file.write_text(A.set_axis(IDS).to_csv(sep=delimiter, index_label=heading).replace("S07", "#S07"))
    assert list(read_table(file, id=heading).index) == list(IDS.drop("S07"))


def test_elsewhere_an_id_may_start_with_a_hash(tmp_path):
    file = tmp_path / "tags.txt"
    file.write_text(A.set_axis(IDS).to_csv().replace("S07", "#S07"))
    assert len(read_table(file)) == 30
    file.write_text(A.set_axis(IDS).to_csv(sep="\t").replace("S", "#"))
    assert len(read_table(file)) == 30


def test_a_percentage_is_the_number_that_a_spreadsheet_stores(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["share", "n"], [0.12, 1], [0.005, 2]]:
        book.active.append(row)
    for cell in book.active["A"]:
        cell.number_format = "0.0%"
    book.save(tmp_path / "a.xlsx")
    for text in ("share,n\n12%,1\n0.5%,2\n", "share;n\n12 %;1\n0,5 %;2\n"):
        (tmp_path / "a.csv").write_text(text)
        pd.testing.assert_frame_equal(read_table(tmp_path / "a.csv"), read_table(tmp_path / "a.xlsx"))


@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
@pytest.mark.parametrize("width", [2, 3, 400])
def test_tabs_among_spaces_are_read_as_numpy_reads_them(tmp_path, name, width):
    assert_tabs_among_spaces_are_read(tmp_path, name, width, 4)


def assert_tabs_among_spaces_are_read(tmp_path, name, width, count):
    for seed in range(count):
        rng = np.random.default_rng(seed)
        cells = rng.normal(size=(30, width)).round(3).astype(str).astype(object)
        gaps = rng.choice([" ", "  ", "\t", " \t", "\t\t"], cells.shape) if seed % 2 else np.full(cells.shape, " ")
        gaps[rng.choice([0, 0, 1, 29]), rng.integers(width - 1)] = "\t"
        header = " ".join(f"v{j}" for j in range(width)) + "\n" if seed % 4 > 1 else ""
        (tmp_path / name).write_text(header + "".join("".join(row).rstrip() + "\n" for row in cells + gaps))
        expected = np.loadtxt(tmp_path / name, skiprows=header.count("\n"))
        assert_allclose(read_table(tmp_path / name), expected, err_msg=f"seed {seed}")
