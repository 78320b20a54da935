import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import cosine_similarity

from jaxcca import InputError, metrics, retrieval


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


def test_a_hundred_thousand_candidates():
    candidates = np.random.default_rng(0).standard_normal((100_000, 16), np.float32)
    assert_array_equal(retrieval.top_k(candidates[::100], candidates).indices[:, 0], np.arange(0, 100_000, 100))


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
