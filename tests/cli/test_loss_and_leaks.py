"""No command destroys a user's file, and nothing that one row alone has is saved."""

import contextlib
import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import CCA, PCCA, InputError, TextFeatures, fit
from jaxcca.cli import report
from jaxcca.data import categories, text
from jaxcca.data.words import learn_lexicon
from jaxcca.storage import folder
from tests import reference
from tests.saved import saved

pytestmark = pytest.mark.tiny
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, and folders that can be opened")

X, Y, _ = reference.views(60)
A, B = (pd.DataFrame(x).add_prefix(name) for x, name in ((X, "a"), (Y, "b")))
SEX = np.array(["F", "M"] * 30)


def contents(root="."):
    return {str(path.relative_to(root)): path.read_bytes() for path in Path(root).rglob("*") if path.is_file()}


# Outputs.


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


# Reports.

OLD = {"held_out.csv": "old", "tests.csv": "old", "scores_1.csv": "old", "report.html": "old"}
NEW = {"held_out.csv": "new", "tests.csv": "new", "leak.csv": "new", "report.html": "new"}
MINE = {"notes.txt": "mine"}


def shown(root):
    return {path.name: path.read_text() for path in root.glob("[!.]*") if path.exists()}


@contextlib.contextmanager
def before_each_operation(action):
    """Call `action` ahead of each change to the file system."""
    is_inside = False

    def watched(operation):
        def call(*arguments, **options):
            nonlocal is_inside
            if not is_inside:
                is_inside = True
                try:
                    action()
                finally:
                    is_inside = False
            return operation(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "rename", "unlink", "symlink", "mkdir", "rmdir", "fsync"):
            patch.setattr(os, name, watched(getattr(os, name)))
        yield


def left_by_kills(root, action):
    """Copies of the folder as a kill would leave it at each point of the action."""
    copies = []

    def copy():
        copies.append(shutil.copytree(root, root.with_name(f"{root.name}-{len(copies)}"), symlinks=True))

    with before_each_operation(copy):
        action()
    return copies


def assert_the_next_run_tidies(root):
    report.write(root, OLD, [])
    assert shown(root) == OLD | MINE
    assert {path.name for path in root.iterdir()} == {*OLD, *MINE, ".jaxcca-report"}
    assert not any(path.is_symlink() for path in root.iterdir())


@pytest.fixture
def reported(tmp_path):
    (root := tmp_path / "report").mkdir()
    (root / "notes.txt").write_text("mine")
    report.write(root, OLD, [])
    return root


@posix
def test_a_kill_at_any_point_leaves_the_old_report_or_the_new(reported):
    copies = left_by_kills(reported, lambda: report.write(reported, NEW, []))
    assert shown(reported) == NEW | MINE
    assert {shown(root)["report.html"] for root in copies} == {"old", "new"}
    for root in copies:
        assert shown(root) in (OLD | MINE, NEW | MINE)
        assert_the_next_run_tidies(root)


@posix
@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_error_at_any_point_leaves_the_old_report_or_the_new(error, reported):
    for failing in itertools.count():
        calls = itertools.count()

        def fail(calls=calls, failing=failing):
            if next(calls) == failing:
                raise error

        with contextlib.suppress(error), before_each_operation(fail):
            report.write(reported, NEW, [])
        assert shown(reported) in (OLD | MINE, NEW | MINE)
        assert_the_next_run_tidies(reported)
        if next(calls) <= failing:
            break


def test_without_links_a_kill_may_lose_tables_but_mixes_nothing(reported, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    monkeypatch.setattr(os, "symlink", refuse)
    copies = left_by_kills(reported, lambda: report.write(reported, NEW, []))
    assert shown(reported) == NEW | MINE
    for root in copies:
        assert set(shown(root).values()) == {shown(root)["report.html"], "mine"}
        assert_the_next_run_tidies(root)


# Saved folders.


@posix
def test_the_new_version_is_on_the_disk_before_the_old_one_goes(tmp_path, monkeypatch):
    folder.write(tmp_path, "model", {}, {"x": X})
    events, replace, rmtree = [], os.replace, shutil.rmtree
    monkeypatch.setattr(os, "fsync", lambda descriptor: events.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda old, new: (replace(old, new), events.append(Path(new).name)))
    monkeypatch.setattr(shutil, "rmtree", lambda path, **options: (events.append("removal"), rmtree(path, **options)))
    folder.write(tmp_path, "model", {}, {"x": Y})
    switch = events.index("model.json")
    assert {path.stat().st_ino for path in [tmp_path, *tmp_path.rglob("*")]} <= set(events[:switch])
    assert tmp_path.stat().st_ino in events[switch : events.index("removal", switch)]


@posix
@pytest.mark.parametrize(("code", "versions"), [(errno.EINVAL, 1), (errno.EIO, 2)])
def test_the_old_version_stays_if_the_switch_may_not_be_on_the_disk(code, versions, tmp_path, monkeypatch):
    """A file system that cannot flush folders at all says EINVAL."""
    folder.write(tmp_path, "model", {"is_new": False}, {"x": X})

    def fsync(_):
        if folder.peek(tmp_path, "model")["contents"]["is_new"]:
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    folder.write(tmp_path, "model", {"is_new": True}, {"x": Y})
    assert len(list(tmp_path.glob("model-*"))) == versions


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e5m2])
@pytest.mark.parametrize("mapped", [False, True])
def test_any_process_can_save_the_types_that_numpy_lacks(dtype, mapped, tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "process_index", lambda: 1)
    arrays = {"matrix": X.astype(dtype).T, "scalar": np.array(1.5, dtype)}
    folder.write(tmp_path, "model", {}, arrays, mapped)
    for name, found in folder.read(tmp_path, "model").arrays.items():
        assert found.dtype == dtype
        assert_array_equal(found.astype(float), arrays[name].astype(float), strict=True)


# Text.

CLAUSES = ["患者头痛", "血压正常", "建议休息", "继续服药", "没有发热", "睡眠不好", "下周复查", "食欲良好"]
SECRETS = ["张伟住在朝阳区幸福路", "欧阳娜", "欧阳娜"]


def notes(mark):
    """The first alone has a name, which it says twice, and an address."""
    rng = np.random.default_rng(0)
    rows = [mark.join(rng.choice(CLAUSES, 4)) for _ in range(200)]
    return [mark.join([rows[0], *SECRETS, "zelda zelda"]), *rows[1:]]


@pytest.mark.filterwarnings("ignore:.*unknown words")
@pytest.mark.parametrize("mark", ["，", " ", ""])
def test_nothing_that_one_row_has_is_saved(mark, tmp_path):
    rows = notes(mark)
    jaxcca.save(tmp_path, fit(CCA(1), (rows, np.random.default_rng(0).normal(size=(200, 2)))))
    saved = str(folder.peek(tmp_path, "model")) + str(text.learn_tokens(rows, "view 0")[0])
    assert not set("".join(SECRETS)) & set(saved)
    assert "zelda" not in saved
    assert set(CLAUSES) <= set(learn_lexicon(rows)) or not mark


def test_a_run_that_began_with_the_words_of_one_row_can_keep_them():
    rows = notes("，")
    assert "欧阳娜" in text.learn(rows, TextFeatures(), "view 0", keeps_rare=True)[0][0].lexicon
    for options in ({"keeps_rare": True}, {"finds_words": False}):
        assert {"欧阳娜", "zelda"} <= set(text.learn_tokens(rows, "view 0", **options)[0][0].terms)


# Labels.


@pytest.mark.parametrize(
    ("level", "typed"),
    [
        ("F", ["f", "F ", "\u00a0f", "Ｆ", "F."]),
        ("São Paulo", ["sa\u0303o  paulo"]),
        ("1", [1.0, "01", "1.0", " 1", True, "TRUE", np.float32(1), "+1"]),
        ("1.0", [1, "1"]),
        ("False", [0, 0.0, "false", "-0"]),
        ("0.5", [".5", "0.50"]),
        ("10000000000000000", [1e16]),
    ],
)
def test_a_label_as_people_type_it_is_the_known_level(level, typed):
    column, levels = pd.Series(typed, dtype=object), [["other", level]]
    assert_array_equal(categories.encode(column, levels, "Z"), [[False, True]] * len(typed))
    assert not categories.new_levels(column, levels)


@pytest.mark.parametrize(
    ("level", "label"), [("5", ".5"), ("1", "-1"), ("20", "2E1"), ("A+", "A-"), (str(2**63), str(2**63 + 1))]
)
def test_another_label_is_still_new(level, label):
    assert len(categories.new_levels([label], [[level]])) == 1


@pytest.mark.parametrize(("known", "label"), [(["F", "f"], "F "), (["01", "1"], 1.0)])
def test_a_label_between_two_levels_stops(known, label):
    assert_array_equal(categories.encode(known, [known], "Z"), np.eye(2))
    with pytest.raises(InputError, match="could be any of"):
        categories.encode([label], [known], "Z", allows_new=True)
    with pytest.raises(InputError, match="could be any of"):
        categories.new_levels([label], [known])


@pytest.mark.parametrize(("levels", "typed"), [(["F", "M"], "f "), ([1, 2], 1.0), ([True, False], 1)])
def test_rows_with_a_retyped_label_keep_their_scores(levels, typed, command):
    z = pd.DataFrame({"site": pd.Categorical(levels * 30)})
    jaxcca.save("m", fitted := fit(PCCA(1), (A, B), z))
    rows, retyped = A[::2] + 2, pd.DataFrame({"site": typed}, A.index[::2])
    expected = fitted.transform(rows, 0, z[::2])
    assert_allclose(fitted.transform(rows, 0, retyped), expected)
    rows.to_csv("a.csv", index=False)
    retyped.to_csv("z.csv", index=False)
    command("transform m a.csv --given z.csv --out scores.csv")
    assert_allclose(pd.read_csv("scores.csv", index_col=0), expected, atol=1e-5)
