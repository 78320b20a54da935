"""The commands read files as their options say, and new rows as the training rows were read."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose

import jaxcca
from tests import reference
from tests.cli.helpers import correlations

X, Y, Z = reference.views(60)
IDS = pd.Index(["=cmd()", "-1+1", "a;@b", *(f"{i:03d}" for i in range(57))], name="id")
FX, FY = (pd.DataFrame(v, IDS).add_prefix(prefix) for v, prefix in ((X, "x"), (Y, "y")))
SITE = np.array(["St Ann", "None"])[(Z[:, 0] > 0) * 1]


@pytest.mark.parametrize("file", ["x.xlsx", "x.parquet", "x.npz:x", "x.mat:x"])
def test_every_container(command, file):
    pytest.importorskip("openpyxl", reason="install the extra 'tables'")
    FX.to_excel("x.xlsx", index=False, startrow=2, startcol=1)
    FX.reset_index(drop=True).to_parquet("x.parquet")
    np.savez("x.npz", x=X, y=Y)
    scipy.io.savemat("x.mat", {"x": X, "y": Y})
    assert_allclose(correlations(command, f"{file} x.npz:y"), reference.correlations(X, Y), atol=1e-6)
    assert "name one" in command("fit x.npz x.mat", status=2).err


def test_a_join_with_labels_and_gaps_then_scores(command):
    FX.assign(note="fine").to_csv("x.csv", sep=";", decimal=",")
    FY.mask(Y[5, 1] == FY)[::-1].to_csv("y.csv")
    pd.DataFrame({"site": SITE, "batch": np.arange(60) % 3}, IDS)[:-1].to_csv("z.csv")
    line = "x.csv y.csv --given z.csv --id id --columns-a !note --categorical batch"
    assert "line 56, column 3 (y1)" in command(f"fit {line}", status=2).err
    kept = np.setdiff1d(np.arange(59), [5])
    z = np.c_[SITE == "None", np.eye(3)[np.arange(60) % 3, :2]]
    expected = reference.correlations(X[kept], Y[kept], z[kept])
    assert_allclose(correlations(command, f"{line} --missing drop --out model"), expected, atol=1e-6)

    written = command("transform model x.csv --given z.csv --id id --missing drop").out
    scores = pd.read_csv(io.StringIO(written), dtype={"id": str}, index_col="id")
    assert list(scores.index[:4]) == ["'=cmd()", "'-1+1", "a;'@b", "000"]
    given = pd.DataFrame({"site": SITE, "batch": np.arange(60) % 3})
    assert_allclose(scores, jaxcca.load("model").transform(X, given=given)[:-1], atol=1e-5)


def test_means_fill_gaps_only_when_asked(command):
    FX.mask(X[0, 0] == FX).to_csv("x.csv", index=False, na_rep="NA")
    np.save("y.npy", Y)
    filled = np.where(X[0, 0] == X, X[1:, 0].mean(), X)
    assert_allclose(correlations(command, "x.csv y.npy --missing mean"), reference.correlations(filled, Y), atol=1e-6)


@pytest.mark.parametrize("header", ["site\n", ""])
def test_one_column_of_labels(command, header):
    np.savez("v.npz", x=X, y=Y)
    Path("z.csv").write_text(header + "\n".join(SITE))
    expected = reference.correlations(X, Y, Z[:, :1] > 0)
    assert_allclose(correlations(command, "v.npz:x v.npz:y --given z.csv"), expected, atol=1e-6)


def test_grouped_numbers_in_a_sheet_and_an_id_in_capitals(command):
    pytest.importorskip("openpyxl", reason="install the extra 'tables'")
    pd.DataFrame(X).add_prefix("x").to_csv("x.csv", index_label="id")
    pd.DataFrame(Y).add_prefix("y")[::-1].to_csv("y.csv", index_label="ID")
    income = (5000 + 1000 * np.sign(Z[:, 0]) * (np.arange(60) % 3)).round(2)
    pd.DataFrame({"income": [f"{value:,.2f}" for value in income]}).to_excel("z.xlsx", index_label="id")
    found = correlations(command, "x.csv y.csv --given z.xlsx --id id")
    assert_allclose(found, reference.correlations(X, Y, income[:, None]), atol=1e-6)


def test_a_new_process_tunes_and_prints_names_that_the_locale_cannot_write(tmp_path):
    """In this process, other tests have set up the output and imported the modules already."""
    FX.rename(columns={"x0": "вес"}).to_csv(tmp_path / "x.csv")
    FY.to_csv(tmp_path / "y.csv")
    line = [
        sys.executable,
        "-m",
        "jaxcca",
        "fit",
        tmp_path / "x.csv",
        tmp_path / "y.csv",
        "--id",
        "id",
        "--ridge",
        "cv",
    ]
    assert "вес" in subprocess.check_output(line, env=os.environ | {"PYTHONIOENCODING": "ascii"}).decode()


@pytest.mark.tiny
@pytest.mark.parametrize("model", ["pcca", "ppcca", "dpcca --epochs 0 --hidden 8"])
def test_gaps_in_new_rows_get_the_training_means(command, model):
    z = pd.DataFrame({"site": SITE, "age": Z[:, 1] + 40})
    for name, frame in {"x": FX + 5, "y": FY, "z": z}.items():
        frame.to_csv(f"{name}.csv", index=False)
    assert (
        "given site (2 levels), age"
        in command(f"fit x.csv y.csv --given z.csv --model {model} --components 2 --out m").out
    )
    (FX + 5)[:1].assign(x1=np.nan).to_csv("new.csv", index=False)
    z[:1].assign(age=np.nan).to_csv("newz.csv", index=False)
    assert "leave Z's effect in" in command("transform m new.csv --given newz.csv --missing mean", 2).err
    z[:1].to_csv("newz.csv", index=False)
    found = pd.read_csv(io.StringIO(command("transform m new.csv --given newz.csv --missing mean").out), index_col=0)
    x, z = (FX + 5)[:1].assign(x1=FX.x1.mean() + 5), z[:1]
    assert_allclose(found, jaxcca.load("m").transform(x.to_numpy(), 0, z), atol=1e-5)


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("numbered.csv y.csv", 2, "'Subject ID' of view 0 looks like an id"),
        ("y.csv y.csv --columns-a 1:2 --columns-b 2:3", 2, "'y1' of view 0 and 'y1' of view 1 are one column"),
        ("x.csv y.csv --columns-a x0 --columns-a x1", 2, "--columns-a is given twice"),
        ("x.csv y.csv --given site.csv --missing mean", 2, "it has no mean"),
        ("named.csv y.csv", 2, "with --id"),
        ("absent.csv y.csv --model kcca --plot a.png", 2, "need a linear or deep model"),
        ("absent.csv y.csv --plot a.docx", 2, "the type of --plot"),
    ],
)
def test_slips_are_pointed_out(command, line, status, message):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    FX.to_csv("x.csv", index=False)
    FY.to_csv("y.csv", index=False)
    FX.reset_index(drop=True).to_csv("numbered.csv", index_label="Subject ID")
    FX.reset_index(drop=True).rename("mouse {}".format).to_csv("named.csv", index_label="mouse")
    pd.DataFrame({"site": ["NA", *SITE[1:]], "age": Z[:, 1]}).to_csv("site.csv", index=False)
    assert message in command(f"fit {line}", status).err
