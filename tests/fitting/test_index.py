"""A stored collection gives what a search of its vectors gives."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import CCA, Index, InputError, JaxccaWarning, fit
from jaxcca.fitting import index
from tests.reference import corpus

pytestmark = pytest.mark.tiny

SOURCE, TARGET = corpus(300)
QUERIES, ANSWERS = corpus(40, seed=1)


@pytest.fixture(scope="module")
def fitted():
    return fit(CCA(10), (SOURCE, TARGET))


def unit(fitted, sentences, view):
    x = fitted.embed(sentences, view).astype(float)
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def test_stored_csls_follows_its_formula_and_no_other_query(fitted, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_CHUNK", 16)
    q, c, typical = unit(fitted, QUERIES, 0), unit(fitted, ANSWERS, 1), unit(fitted, SOURCE, 0)
    expected = 2 * q @ c.T - np.sort(q @ c.T)[:, -10:].mean(1)[:, None] - np.sort(c @ typical.T)[:, -10:].mean(1)
    Index.build(fitted, ANSWERS, reference=typical).save(tmp_path)
    stored = Index.load(tmp_path)
    for found in (stored.search(fitted, QUERIES, 3), jaxcca.retrieval.top_k(q, c, 3, method="csls", reference=typical)):
        assert_array_equal(found.indices, np.argsort(-expected)[:, :3])
        assert_allclose(found.scores, -np.sort(-expected)[:, :3], atol=1e-5)
    assert_allclose(stored.search(fitted, QUERIES[7]).scores, [[expected[7].max()]], atol=1e-5)
    assert [stored.sentence(i) for i in range(len(stored))] == ANSWERS


def test_an_empty_candidate_is_placed_in_its_warning(fitted, monkeypatch):
    monkeypatch.setattr(index, "_CHUNK", 16)
    with pytest.warns(JaxccaWarning, match="from candidate 32.*first in row 8"):
        assert np.isfinite(Index.build(fitted, [*ANSWERS, ""]).vectors).all()


def test_another_model_a_later_format_and_damage_are_refused(fitted, tmp_path):
    Index.build(fitted, ANSWERS).save(tmp_path)
    with pytest.raises(InputError, match="made by another model"):
        Index.load(tmp_path).search(fit(CCA(10), (SOURCE[1:], TARGET[1:])), QUERIES)
    for file in tmp_path.glob("*/*.npy"):
        file.write_bytes(file.read_bytes()[:-8])
    with pytest.raises(InputError, match="damaged"):
        Index.load(tmp_path)
    (tmp_path / "index.json").write_text(json.dumps({"version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        Index.load(tmp_path)


def test_the_command_embeds_a_file_once_and_again_if_it_changes(fitted, command, monkeypatch):
    jaxcca.save("model", fitted)
    Path("q").write_text("\n".join(QUERIES), encoding="utf-8")
    for answers in (ANSWERS, ANSWERS[::-1]):
        Path("c").write_text("\n".join(answers), encoding="utf-8")
        expected = command("retrieve model q c --top 2").out
        assert command("retrieve model q c --top 2 --index kept").out == expected
    monkeypatch.delattr(Index, "build")
    assert command("retrieve model q c --top 2 --index kept").out == expected
    assert command("retrieve model q kept --top 2").out == expected
    assert "--csls-from" in command("retrieve model q kept --csls", 2).err
    assert "holds view 1" in command("retrieve model q kept --from-view 1", 2).err
    jaxcca.save("model", fit(CCA(9), (SOURCE, TARGET)))
    assert "made by another model" in command("retrieve model q c --index kept", 2).err
