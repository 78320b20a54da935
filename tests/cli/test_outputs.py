"""No command writes over an input, or into anything that was saved."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxcca
from jaxcca import CCA, PCCA, fit
from tests import reference
from tests.saved import saved

pytestmark = pytest.mark.tiny
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, and folders that can be opened")

X, Y, _ = reference.views(60)
A, B = (pd.DataFrame(x).add_prefix(name) for x, name in ((X, "a"), (Y, "b")))
SEX = np.array(["F", "M"] * 30)


def contents(root="."):
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


@pytest.fixture
def study(command):
    """A workbook, an archive, a partial model and a model of labels."""
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter("book.xlsx") as book:
        A.to_excel(book, sheet_name="A", index=False)
        pd.DataFrame({"sex": SEX}).to_excel(book, sheet_name="Z", index=False)
    np.savez("arrays.npz", x=X)
    A.to_csv("a.csv", index=False)
    B.to_csv("b.csv", index=False)
    jaxcca.save("m", fit(PCCA(1), (A, B), pd.DataFrame({"sex": SEX})))
    jaxcca.save("labels", fit(CCA(1), (A, pd.DataFrame({"sex": SEX}))))
    return command


def test_no_command_writes_over_an_input(study):
    before = contents()
    for line in (
        "transform m book.xlsx:A --out book.xlsx",
        "transform m arrays.npz:x --out m/../arrays.npz",
        "transform m a.csv --given book.xlsx:Z --out book.xlsx",
        "predict m a.csv --given book.xlsx:Z --out book.xlsx",
        "predict labels a.csv --truth book.xlsx:Z --out book.xlsx",
        "predict labels a.csv book.xlsx:Z --out book.xlsx",
    ):
        assert "one of the inputs" in study(line, status=2).err
    assert contents() == before


def test_no_command_writes_into_what_was_saved(study):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    jaxcca.Index.build(jaxcca.load("m"), B).save("index")
    before, arrays = contents(), next(Path("m").glob("model-*"))
    saved = [name for name in before if Path(name).parent.name]
    lines = [f"transform m a.csv --raw --out {name}" for name in [*saved, "m/state.json"]]
    lines += ["predict labels a.csv --out m/model.json", f"retrieve m a.csv b.csv --index {arrays}"]
    lines += [f"fit a.csv b.csv --out {arrays}"]
    for line in [*lines, f"fit a.csv b.csv --report {arrays}/report"]:
        assert "that jaxcca saved" in study(line, status=2).err
    assert contents() == before
    for name in ("m/scores.csv", "m/scores.csv", "model.json"):
        study(f"transform m a.csv --raw --out {name}")
    study(f"fit a.csv b.csv --out runs/{arrays.name}")


@posix
def test_a_link_does_not_hide_an_input_or_a_model(study):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    for link, target in (("tests.csv", "book.xlsx"), ("scores.csv", "m/model.json")):
        Path(link).symlink_to(target)
        study(f"transform m book.xlsx:A --out {link}", status=2)
    assert "one of the inputs" in study("fit book.xlsx:A b.csv --report .", status=2).err


def test_a_drawing_does_not_replace_an_input(command):
    captioner = saved("v2/scenes")
    shutil.copytree(captioner, "captioner")
    Path("0.png").write_text("1\n0 1\ns_0s.png 0 0 10 10 0 0\n")
    assert "one of the inputs" in command("caption decode captioner 0.png --png .", status=2).err
