"""Columns are chosen, transposed and joined as the options say."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from scipy import sparse

from jaxcca import InputError
from jaxcca.data import read_table
from tests import reference
from tests.cli.helpers import correlations

CASES = Path(__file__).with_name("cases")
X, Y, Z = reference.views(40)
IDS = pd.Index([f"S{i}" for i in range(40)], name="id")
FX, FY = (pd.DataFrame(own, IDS).add_prefix(name) for own, name in ((X, "x"), (Y, "y")))


def first(command, line):
    return correlations(command, line)[0]


def test_true_is_one_and_each_file_gets_a_line(command):
    assert list(read_table(CASES / "a_true_false.csv")["adult"][:2]) == [0, 1]
    FX.to_csv("x.csv")
    np.save("y.npy", Y)
    assert command("fit x.csv y.npy --columns-a !id").err.splitlines() == [
        "x.csv: 40 rows, 7 columns, a header, no ids",
        "y.npy: 40 rows, 5 columns, no header, no ids",
    ]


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


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("a,a\n1,2\n", {}, "repeats the name 'a'"),
        ("a,b\n1,2\n", {"delimiter": "x"}, "one mark of punctuation"),
        ("a,b\n1,2\n", {"encoding": "nothing"}, "is not known"),
        ("a,b\n1,2\n", {"columns": "!a,b"}, "leaves no column"),
        ("a,b\n1,2\n", {"columns": "c"}, "has no column 'c'; it has a, b"),
        ("a,b\n1,2\n", {"id": "c"}, "has no column 'c'; it has a, b"),
        ("a,b\n1,2\n", {"id": "a", "columns": "a"}, "no columns to use"),
        ("a,b\nx,y\n", {"transpose": True}, "no columns of numbers to transpose"),
        ("1,3,7\n" + "2.5,4.5,6.5\n1.5,3.5,7.5\n" * 3, {}, "may be headings or data"),
        ("# only a comment\n", {}, "no rows of numbers"),
    ],
)
def test_what_cannot_be_read_as_asked_is_refused(tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_table(tmp_path / "a.csv", **options)


def test_a_table_with_no_header_is_transposed(tmp_path):
    (tmp_path / "a.txt").write_text("1.250 2.500 3.750\n4.125 5.250 6.375\n")
    assert read_table(tmp_path / "a.txt", transpose=True).to_numpy().tolist() == [
        [1.25, 4.125],
        [2.5, 5.25],
        [3.75, 6.375],
    ]
