"""Each command from end to end, on small tables and sentences."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca.cli import demo
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()
QUERIES, ANSWERS = reference.corpus(20, seed=1)


@pytest.fixture
def run(command):
    np.savetxt("x.csv", X, delimiter=",")
    np.savetxt("y.tsv", Y, delimiter="\t")
    np.save("z.npy", Z)
    source, target = reference.corpus(300)
    for name, lines in {"a.txt": source, "queries.txt": QUERIES, "answers.txt": ANSWERS}.items():
        Path(name).write_text("\n".join(lines), encoding="utf-8")
    Path("b.gz").write_bytes(gzip.compress("\n".join(target).encode()))
    return command


def test_models(run):
    names = [line.split()[0] for line in run("models").out.splitlines()]
    papers = "cca pcca gcca ncca ppcca dcca dcca-noi dcca-sdl dccae dpcca dpcca-a dpcca-b bcn img-pivot"
    assert set(names) >= {*papers.split(), "sparse-cca", "kcca", "pls", "dcca-ey"}


def test_fit_tables_then_retrieve(run):
    result = json.loads(run("fit x.csv y.tsv --given z.npy --json --out model").out)
    assert_allclose(result["correlations"], reference.correlations(X, Y, Z), atol=1e-5)
    assert np.shape(json.loads(run("retrieve model y.tsv x.csv --from-view 1 --top 3 --json").out)["indices"]) == (
        300,
        3,
    )


def test_splines_and_the_leak_check(run):
    np.savetxt("z.csv", Z[:, :2], delimiter=",", header="age,dose", comments="")
    found = json.loads(run("fit x.csv y.tsv --given z.csv --splines dose --components 2 --json").out)
    expected = jaxcca.fit(jaxcca.PCCA(2, splines=[1]), (X, Y), Z[:, :2]).correlations
    assert_allclose(found["correlations"], expected, atol=1e-6)
    assert np.abs(expected - reference.correlations(X, Y, Z[:, :2])[:2]).max() > 1e-4
    assert "a partial model" in run("fit x.csv y.tsv --given z.csv --splines dose --model bcn", 2).err
    found = json.loads(run("fit x.csv y.tsv --given z.csv --model dpcca --components 1 --json").out)
    assert found["leak"][0]["p"] < 0.05


def test_the_default_number_of_components_follows_the_rank(run):
    np.save("low.npy", np.c_[X[:, :2], X[:, :2]])
    assert "300 rows: CCA with 2 component" in run("fit low.npy y.tsv").out


def test_fit_text_then_retrieve(run):
    fitting = run("fit a.txt b.gz --text --given z.npy --model dpcca --hidden 32 --epochs 2 --out model --json")
    assert len(json.loads(fitting.out)["history"]["loss"]) == 2
    assert "epoch 2" in fitting.err
    assert json.loads(run("retrieve model queries.txt answers.txt --json").out)["indices"] == [[i] for i in range(20)]
    query, index, _, sentence = (
        run("retrieve model answers.txt queries.txt --from-view 1 --csls").out.splitlines()[3].split("\t")
    )
    assert (query, index, sentence) == ("3", "3", QUERIES[3])
    scores = json.loads(run("retrieve model queries.txt answers.txt --evaluate --json").out)
    assert_allclose([[row["R@1"], row["BLEU+1"]] for row in scores.values()], [[1, 100]] * 2)
    assert run("retrieve model answers.txt answers.txt").err.startswith("warning: view 0: 20 sentence")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit a.txt queries.txt --text", "a.txt has 300, queries.txt has 20"),
        ("fit a.txt b.gz", "--text"),
        ("fit x.csv missing.csv", "cannot read missing.csv"),
        ("fit x.csv y.tsv --model dpcca", "--given"),
        ("fit x.csv y.tsv --model cca --given z.npy", "would ignore Z"),
        ("fit x.csv y.tsv --model deep", "'dcca-noi'"),
        ("fit x.csv y.tsv --components 6", "<= 5"),
        ("fit x.csv y.tsv --hidden 8", "does not apply"),
        ("fit x.csv y.tsv --model dcca-noi --hidden wide", "256,256"),
        ("fit x.csv y.tsv --out z.npy", "not a writable folder"),
        ("retrieve . x.csv y.tsv", "has no model.json"),
    ],
)
def test_bad_input_exits_with_2_and_one_message(run, line, message):
    output = run(line, status=2)
    assert message in output.err
    assert len(output.err.splitlines()) == 1
    assert not output.out


def test_divergence_saves_the_last_good_model_apart(run):
    error = run("fit x.csv y.tsv --model dcca-noi --epochs 9 --learning-rate 1e30 --out model", status=1).err
    assert "non-finite at step" in error
    assert np.isfinite(jaxcca.load("model/last-good").transform(X)).all()


def test_demo(command, monkeypatch):
    """Linear models stand in for the deep ones, whose figures benchmarks/simulations checks."""
    monkeypatch.setattr(jaxcca, "DCCANOI", jaxcca.CCA)
    monkeypatch.setattr(jaxcca, "DPCCA", jaxcca.PCCA)
    for name, size in {"ROWS": 600, "NEW_ROWS": 200, "SCENES": 100}.items():
        monkeypatch.setattr(demo, name, size)
    study, captions = command("demo").out.split("synthetic scenes")
    assert " is " in captions.splitlines()[-1]
    correlation, surviving, leak = next(
        map(float, line.split()[1:]) for line in study.splitlines() if line[:4] == "cca "
    )
    assert surviving < correlation - 0.15
    assert leak > 0.3


def test_help_loads_neither_jax_nor_pandas():
    command = [sys.executable, "-X", "importtime", "-m", "jaxcca", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--components" in result.stdout
    assert "jaxlib" not in result.stderr
    assert "pandas" not in result.stderr
