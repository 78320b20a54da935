"""The published figures of mixOmics and RGCCA, the plots, and the same workflow on the command line."""

import html
import io
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import (
    CCA,
    PCCA,
    PLS,
    SGCCA,
    SparseCCA,
    fit,
    inference,
    plot,
)
from jaxcca.data import read_table
from jaxcca.inference import cross_validate, permutation_test
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


DIABLO = [[0, 0.1, 0.1, 1], [0.1, 0, 0.1, 1], [0.1, 0.1, 0, 1], [1, 1, 1, 0]]


def tumours(folder, split):
    files = sorted((folder / "breast_tcga").glob(f"{split}_*"))
    return {file.name.split(".")[0].split("_")[1]: read_table(file, id="sample") for file in files}


def test_breast_tcga(data_folder):
    train, test = tumours(data_folder, "train"), tumours(data_folder, "test")
    for a, b, expected in [
        ("mrna", "protein", 0.9031761),
        ("mrna", "mirna", 0.8456299),
        ("protein", "mirna", 0.7982008),
    ]:
        assert fit(PLS(1), (train[a], train[b])).correlations[0] == pytest.approx(expected, abs=2e-7)
    truth = test.pop("subtype")["subtype"]
    for score in ("correlation", "balanced_error"):
        fitted = fit(inference.tune(SGCCA(2), train, score=score)[0], train)
        error = (fitted.classify(test) != truth).groupby(truth).mean().mean()
        assert error <= 0.068
        assert inference.confusion(fitted, test | {"subtype": truth}).attrs["balanced error"] == pytest.approx(error)
        assert_allclose(fitted.model.design, DIABLO)


def test_liver_toxicity(data_folder):
    genes, clinic = (
        read_table(data_folder / "liver_toxicity" / name, id="rat") for name in ("gene.csv.gz", "clinic.csv")
    )
    for model in (SparseCCA(1, keep=20), SGCCA(1, keep=20)):
        assert fit(model, (genes, clinic[["ALB.g.dL."]])).correlations[0] == pytest.approx(0.7515489, abs=2e-7)


def test_russett(data_folder):
    table = read_table(data_folder / "russett" / "russett.csv", id="country")
    views = table.iloc[:, :3], table.iloc[:, 3:5], table[["inst", "ecks", "death", "demostab", "dictator"]]
    summary = fit(SGCCA(1, [[0, 0, 1], [0, 0, 1], [1, 1, 0]], scheme="factorial"), views).summary()
    published = (0.6602, 0.7445, 0.0994), (0.6891, -0.7247), (0.1692, 0.4418, 0.4784, -0.5574, 0.4864)
    for view, expected in enumerate(published):
        weights = summary.weights(view, standardized=True)[1].to_numpy()
        assert_allclose(weights / np.linalg.norm(weights) * np.sign(weights[0]), expected, atol=1e-4)


def test_nutrimouse_in_one_command(data_folder, command, tmp_path):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    gene, lipid, diet = (data_folder / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid", "diet"))
    options = "--components 3 --ridge cv --permutations 999 --plot loadings.png --json"
    result = json.loads(command(f"fit {gene} {lipid} --given {diet} {options}").out)
    assert result["permutation_test"][0]["p"] < 0.01
    assert max(row["1"] for row in result["cross_validation"]) > 0.7
    assert (tmp_path / "loadings.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture
def pyplot():
    library = pytest.importorskip("matplotlib.pyplot", reason="install the extra 'plot'")
    yield library
    library.close("all")


@pytest.mark.parametrize("model", [CCA(5), PLS(5)], ids=str)
def test_each_component_is_drawn_against_its_own_null(model, pyplot):
    test = permutation_test(model, (X, Y), permutations=199)
    heights = [bar.get_height() for bar in plot.correlations(test).patches]
    passes = np.logical_and.accumulate(test.table["correlation"].to_numpy() > heights)
    assert list(passes) == list(test.table["p"] <= 0.05)
    assert passes[0] > passes[-1]
    assert heights[-1] < heights[0]


def test_names_are_drawn_as_text(pyplot):
    groups = np.where(Z[:, 0] > 0, "$5_$", "_low")
    views = {"$a_$": pd.DataFrame(X).add_prefix(r"$\bad{$"), "_b": Y}
    model, table = inference.tune(SparseCCA(2), views, Z, grid={"keep": [2, 3]})
    fitted, shares = fit(model, views, Z), inference.stability(model, views, Z, draws=4)
    drawn = [plot.circle(fitted), plot.loadings(fitted), plot.stability(shares), plot.leak(fitted, views, groups)]
    drawn += [plot.heatmap(fitted, views, Z, groups=groups), plot.scores(fitted, views, Z, groups=groups)]
    for ax in drawn:
        ax.figure.savefig(io.BytesIO())
    labels = [[text.get_text() for text in ax.get_legend().texts] for ax in drawn]
    assert (labels[0], labels[-1], labels[-2]) == (["$a_$", "_b"], ["$5_$", "_low"], ["$a_$", "_b", "$5_$", "_low"])
    assert list(plot.tuning(table).lines[-1].get_xdata()) == [[2, 3].index(model.keep)] * 2


def test_sites_and_families_on_the_command_line(command):
    site, family, ids = np.arange(60) // 30, np.arange(60) // 3, pd.Index([f"s{i}" for i in range(60)], name="id")
    for name, values in {"x": X, "y": Y}.items():
        pd.DataFrame(values, ids).add_prefix(name).to_csv(f"{name}.csv")
    pd.DataFrame({"age": Z[:, 0], "site": site, "family": family}, ids)[::-1].to_csv("z.csv")
    line = "fit x.csv y.csv --given z.csv --columns-z age --id id --components 2 --ridge 1,0.01 --json"
    found = json.loads(command(f"{line} --groups family --blocks site --folds 4 --permutations 99").out)
    model, views, z = PCCA(2, (1, 0.01)), (X, Y), Z[:, :1]
    expected = permutation_test(model, views, z, permutations=99, blocks=np.c_[site, family], exchange="whole")
    assert_allclose(pd.DataFrame(found["permutation_test"])[["correlation", "p"]], expected.table, atol=1e-6)
    assert_allclose(
        pd.DataFrame(found["folds"])[["1", "2"]],
        cross_validate(model, views, z, folds=4, groups=family, blocks=site),
        atol=1e-6,
    )
    assert "Wilks" in command("fit x.csv y.csv --id id").out
    Path("families.txt").write_text("\n".join(map(str, family)))
    assert "Wilks" not in command("fit x.csv y.csv --columns-a !id --columns-b !id --groups families.txt").out
    assert "given age" in command("fit x.csv y.csv --id id --given z.csv --model gcca").out


def test_a_report_holds_names_as_text_and_a_saved_model_predicts_labels(command, pyplot):
    pd.DataFrame(X).add_prefix("<script>=x").to_csv("genes.csv", index=False)
    pd.DataFrame(Y).add_prefix("=y").to_csv("lipids.csv", index=False)
    pd.DataFrame({"kind": (kind := np.where(X[:, 0] > X[:, 0].mean(), "@high", "low"))}).to_csv("kind.csv", index=False)
    line = "fit genes.csv lipids.csv kind.csv --model sgcca --report out"
    command(f"{line} --tune keep=2,4 --permutations 19 --stability 4 --intervals 4 --out model")
    page = Path("out/report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "Loadings of lipids" in page
    assert page.count('src="data:') == page.count("src=") == 6
    assert re.findall("<h2>(.*?)</h2>", page)[:4] == ["Held-out result", "Warnings", "Methods", "Component 1"]
    assert all(part in page for part in (f"jaxcca {line}", "The seed was 0", f"numpy {np.__version__}", "4 bootstrap"))
    assert pd.read_csv("out/loadings_1.csv")["column"].str.startswith("'=y").all()
    output = command("predict model genes.csv --truth kind.csv")
    table = pd.read_csv(io.StringIO(output.out))
    predicted = table["kind"].str.lstrip("'")
    assert np.mean(predicted == kind) > 0.8
    assert list(table["P(low)"] > table["P(@high)"]) == list(predicted == "low")
    assert f"balanced error: {(predicted != kind).groupby(kind).mean().mean():.4f}" in output.err
    assert command("predict model genes.csv kind.csv --views 0,2 --to 2").err.endswith(output.err[-40:])
    command(line)
    assert not Path("out/permutation_test.csv").exists()


def test_the_report_of_a_deep_model_has_every_warning_and_component(command, pyplot):
    x, y, z = reference.views(150)
    x[3, 0] = np.nan
    for name, values in {"x": x, "y": y, "z": z}.items():
        pd.DataFrame(values).add_prefix(name).to_csv(f"{name}.csv", index=False)
    output = command("fit x.csv y.csv --given z.csv --model dpcca --components 3 --missing drop --seed 7 --report out")
    page, warned = Path("out/report.html").read_text("utf-8"), re.findall("warning: (.*)", output.err)
    assert warned
    assert all(html.escape(message) in page for message in warned)
    assert all(f'alt="{name} component 3"' in page for name in ("Scores of", "Loadings of", "Effects on"))
    assert "The seed was 7" in page
    intervals = pd.read_csv("out/loading_intervals_0.csv")
    assert ((intervals["low"] < intervals["estimate"]) & (intervals["estimate"] < intervals["high"])).all()
    assert pd.read_csv("out/importance_1.csv").shape == (y.shape[1], 4)
