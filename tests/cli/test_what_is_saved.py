"""A saved folder is whole on the disk, and holds nothing that one row alone has."""

import errno
import os
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jaxcca
from jaxcca import CCA, TextFeatures, fit
from jaxcca.data.text.vocabulary import learn_ngrams, learn_tokens
from jaxcca.data.text.words import learn_lexicon
from jaxcca.storage import folder
from tests import reference

pytestmark = pytest.mark.tiny
posix = pytest.mark.skipif(sys.platform == "win32", reason="it needs links, and folders that can be opened")

X, Y, _ = reference.views(60)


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
    saved = str(folder.peek(tmp_path, "model")) + str(learn_tokens(rows, "view 0")[0])
    assert not set("".join(SECRETS)) & set(saved)
    assert "zelda" not in saved
    assert set(CLAUSES) <= set(learn_lexicon(rows)) or not mark


def test_a_run_that_began_with_the_words_of_one_row_can_keep_them():
    rows = notes("，")
    assert "欧阳娜" in learn_ngrams(rows, TextFeatures(), "view 0", keeps_rare=True)[0][0].lexicon
    for options in ({"keeps_rare": True}, {"finds_words": False}):
        assert {"欧阳娜", "zelda"} <= set(learn_tokens(rows, "view 0", **options)[0][0].terms)
