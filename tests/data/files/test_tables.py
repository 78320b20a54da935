"""Tables as laboratories export them give the clean table's result."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io
from numpy.testing import assert_allclose
from scipy import sparse

from jaxcca import CCA, InputError, fit
from jaxcca.data import read_table
from tests import reference
from tests.cli.helpers import correlations

X, Y, Z = ((50 + 10 * own).round(2) for own in reference.views(30))
IDS = pd.Index([f"S{i:02d}" for i in range(30)], name="id")
FX, FY = pd.DataFrame(X[:, :3], IDS, list("abc")), pd.DataFrame(Y[:, :2], IDS, list("uv"))
CLEAN = reference.correlations(FX.to_numpy(), FY.to_numpy())
SHUFFLED = FX.sample(frac=1, random_state=0)


def across(frame, name, **annotations):
    return pd.DataFrame(annotations, frame.columns).join(frame.T).to_csv(sep="\t", index_label=name)


def with_rows(frame, **statistics):
    return pd.concat([frame, frame.agg(list(statistics.values())).set_axis(list(statistics)).round(2)]).rename_axis(
        "id"
    )


GEO = '!Series_title\t"A study"\n\n' + "!Sample_status" + '\t"Public"' * 30 + "\n!series_matrix_table_begin\n"
POSITION = {"Chr": "chr1", "Start": [1, 2, 3], "End": [5, 6, 9], "Strand": "+", "Length": [1500, 2200, 900]}
EXPORTS = {
    "geo": (GEO + across(SHUFFLED, "ID_REF") + "!series_matrix_table_end\n", "--transpose"),
    "numbered probes": (GEO + across(SHUFFLED.set_axis([7001, 7002, 7003], axis=1), "ID_REF"), "--transpose"),
    "gct": ("#1.2\n3\t30\n" + across(SHUFFLED, "Name", Description="na"), "--transpose"),
    "counts": ('# Program:featureCounts; Command:"fc" "-a"\n' + across(SHUFFLED, "Geneid", **POSITION), "--transpose"),
    "biom": ("# Constructed from biom file\n" + across(SHUFFLED, "#OTU ID", taxonomy="k__B; p__F"), "--transpose"),
    "left out": (across(SHUFFLED, "gene", gc=[0.4, 0.5, 0.6]), "--transpose --columns-a !gc"),
    "variables": (across(SHUFFLED.assign(d=X[:, 4]), "gene"), "--transpose --columns-a a:c"),
    "qiime": (
        SHUFFLED.to_csv(sep="\t", index_label="#SampleID").replace("c\n", "c\n#q2:types" + "\tnumeric" * 3 + "\n"),
        "",
    ),
    "other order": (SHUFFLED.to_csv(), "--columns-a a:c --columns-b u,v"),
    "total": (with_rows(FX, Total="sum", SD="std").to_csv(), "--drop-rows total,sd"),
    "units": (FX.to_csv().replace("c\n", "c\nunit,kg,cm,s\n"), "--drop-rows unit"),
}


@pytest.mark.parametrize("key", ["", "--id id"])
@pytest.mark.parametrize("kind", EXPORTS)
def test_exports_are_joined_on_their_ids(command, kind, key):
    text, flags = EXPORTS[kind]
    Path("x.txt").write_text(text.replace("#SampleID", "id") if key else text)
    FY.to_csv("y.csv")
    assert_allclose(correlations(command, f"x.txt y.csv {flags} {key}"), CLEAN, atol=1e-6)


def test_the_same_in_python(tmp_path):
    for kind in ("geo", "gct", "counts", "biom", "qiime", "other order"):
        text, flags = EXPORTS[kind]
        (tmp_path / "x.txt").write_text(text)
        x = read_table(tmp_path / "x.txt", transpose="transpose" in flags)
        for y in (FY, FY.reset_index()):
            assert_allclose(fit(CCA(2), (x, y)).correlations, CLEAN, atol=1e-6, err_msg=kind)


def test_row_numbers_pair_the_files_and_a_header_may_have_spaces(command):
    numbers = pd.Index(range(1, 31), name="#")
    FX.set_axis(numbers)[::-1].to_csv("x.csv")
    FY.set_axis(numbers).to_csv("y.csv")
    assert_allclose(correlations(command, "x.csv y.csv"), CLEAN, atol=1e-6)
    Path("x.txt").write_text("a b c\n" + FX.to_csv(sep="\t", header=False, index=False))
    for header in (None, True):
        pd.testing.assert_frame_equal(read_table("x.txt", header=header), FX.reset_index(drop=True))


def test_parquet_keeps_its_index_and_its_categories(command):
    x, y = FX.reset_index(drop=True).sort_values("a"), FY.reset_index(drop=True)
    x.to_parquet("x.parquet")
    y.to_parquet("y.parquet")
    assert_allclose(correlations(command, "x.parquet y.parquet"), CLEAN, atol=1e-6)
    assert_allclose(fit(CCA(2), (read_table("x.parquet"), read_table("y.parquet"))).correlations, CLEAN, atol=1e-6)
    y.to_csv("y.csv", index=False)
    assert "row labels differ" in command("fit x.parquet y.csv", status=2).err

    visits, site = pd.MultiIndex.from_product([range(10), [1, 2, 3]], names=["subject", "visit"]), np.arange(30) % 3
    FX.set_axis(visits)[::-1].to_parquet("x.parquet")
    FY.set_axis(visits).to_parquet("y.parquet")
    expected = reference.correlations(X[:, :3], Y[:, :2], np.eye(3)[site, :2])
    for labels in (site, site.astype(str)):
        pd.DataFrame({"site": pd.Categorical(labels)}, visits).to_parquet("z.parquet")
        assert_allclose(correlations(command, "x.parquet y.parquet --given z.parquet --out m"), expected, atol=1e-6)
    assert command("transform m x.parquet --given z.parquet").out.startswith("subject,visit,component 1")


def test_a_formula_with_no_result_and_a_vast_sparse_matrix(tmp_path):
    FX.assign(d=[f"=B{i}*2" for i in range(2, 32)]).to_excel(tmp_path / "x.xlsx", engine="openpyxl")
    with pytest.raises(InputError, match="cell E2: the formula has no result"):
        read_table(tmp_path / "x.xlsx")
    scipy.io.savemat(tmp_path / "x.mat", {"x": sparse.eye_array(200_000, 50_000, format="csc")}, do_compression=True)
    assert read_table(tmp_path / "x.mat").nnz == 50_000


@pytest.mark.parametrize("above", [0, 3000])
def test_a_dot_between_semicolons_needs_its_meaning(tmp_path, above):
    (file := tmp_path / "x.csv").write_text("a;b\n" + "5;1\n7;2\n" * above + "1.200;3\n2.500;4\n")
    with pytest.raises(InputError, match=r"'1\.200'.*--decimal"):
        read_table(file)
    assert [read_table(file, decimal=mark)["a"].iloc[-2] for mark in ".,"] == [1.2, 1200]
