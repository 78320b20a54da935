import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import cosine_similarity

from jaxcca import InputError, metrics, retrieval
from tests import reference


@pytest.mark.parametrize("method", ["cosine", "csls"])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_give_what_the_whole_matrix_gives(method, seed, monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK", 7 * 20)
    rng = np.random.default_rng(seed)
    candidates = rng.normal(size=(90, 8)) + 0.5
    queries = candidates[:40] + rng.normal(size=(40, 8))
    scores = cosine_similarity(queries, candidates)
    if method == "csls":
        scores = 2 * scores - np.sort(scores)[:, -10:].mean(1)[:, None] - np.sort(scores, 0)[-10:].mean(0)
    order = np.argsort(-scores)
    found = retrieval.top_k(queries * 1e-60, candidates * 1e60, 5, method=method)
    assert_array_equal(found.indices, order[:, :5])
    assert_allclose(found.scores, -np.sort(-scores)[:, :5], atol=1e-5)
    assert_array_equal(retrieval.ranks(queries, candidates, method=method), 1 + np.argsort(order).diagonal())


@pytest.mark.parametrize(("count", "width", "k"), [(100_003, 16, 10), (5000, 3, 1), (777, 4, 90)])
@pytest.mark.parametrize("form", [np.asarray, jnp.asarray])
def test_searching_by_groups_finds_what_sorting_everything_finds(count, width, k, form):
    rng = np.random.default_rng(0)
    queries, candidates = (rng.standard_normal((rows, width), np.float32) for rows in (37, count))
    candidates[-3:], candidates[5] = queries[0], queries[0]  # ties, in the last group, which is not full
    found, scores = retrieval.top_k(form(queries), form(candidates), k), cosine_similarity(queries, candidates)
    assert isinstance(found.indices, type(form(queries)))
    assert_allclose(found.scores, -np.sort(-scores)[:, :k], atol=1e-6)
    assert_allclose(np.take_along_axis(scores, np.asarray(found.indices), 1), found.scores, atol=1e-6)
    assert all(len(set(row)) == k for row in found.indices.tolist())
    assert found.indices[0, :4].tolist() == [5, count - 3, count - 2, count - 1][:k]


@pytest.mark.tiny
@pytest.mark.parametrize("method", ["cosine", "csls", "order"])
def test_top_k_under_jit_vmap_grad_and_export(method):
    queries, candidates, direction = np.random.default_rng(0).normal(size=(3, 200, 5)).astype(np.float32)

    def search(queries, candidates=candidates):
        return retrieval.top_k(queries, candidates, 3, method=method)

    expected, exported = search(queries), jax.export.export(jax.jit(search), platforms=["cpu", "cuda", "tpu"])(queries)
    assert_array_equal(exported.call(queries).indices, expected.indices)
    assert_allclose(jax.vmap(search)(np.stack([queries, 2 * queries])).scores, [expected.scores] * 2, atol=1e-5)
    gradient = jax.jit(jax.grad(lambda own: search(queries, own).scores.sum()))(candidates)
    with jax.enable_x64(True):
        own = jnp.asarray(candidates, float)
        slope = reference.finite_difference(
            lambda own: search(jnp.asarray(queries, float), own).scores.sum(), own, direction
        ).item()
    assert_allclose((gradient * direction).sum(), slope, rtol=1e-3)
    assert np.isnan(jax.jit(search)(queries, np.where(np.arange(200)[:, None] == 9, np.inf, candidates)).scores).all()


@pytest.mark.parametrize("value", [0, 1])
def test_vectors_that_are_all_alike_do_not_score_well(value):
    assert_array_equal(retrieval.ranks(np.full((4, 3), value), np.full((4, 3), value)), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        (np.ones((2, 4)), {}, "4 columns"),
        (np.ones((2, 3)), {"k": 6}, "at most 5"),
        (np.ones((2, 3)), {"method": "dot"}, "'csls'"),
        (np.ones((0, 3)), {}, "at least one"),
        ([[1, 1, 1], [1, np.nan, 1]], {}, "row 1"),
    ],
)
def test_mistakes(queries, options, message):
    with pytest.raises(InputError, match=message):
        retrieval.top_k(queries, np.ones((5, 3)), **options)


def test_recall_and_reciprocal_rank():
    assert metrics.recall_at_k([1, 2, 4, 8], 2) == 0.5
    assert metrics.mean_reciprocal_rank([1, 2, 4, 8]) == 15 / 32
    with pytest.raises(InputError, match="count from 1"):
        metrics.recall_at_k([0, 1])


def test_bleu_plus_one_by_its_formula():
    # 4 of 5 words match, 2 of 4 bigrams, 1 of 3 trigrams and 0 of 2 four-grams; the reference has 6 words.
    expected = 100 * np.exp(1 - 6 / 5) * (4 / 5 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25
    assert_allclose(metrics.bleu_plus_one(["a b c x e", "f g"], ["a b c d e f", "f g"]), (expected + 100) / 2)
