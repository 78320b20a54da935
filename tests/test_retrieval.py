"""Search and ranks, against sorting the whole matrix of scores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.preprocessing import normalize

from jaxcca import InputError, retrieval
from tests import reference

pytestmark = pytest.mark.tiny


def whole_matrix(queries, candidates, method):
    if method == "order":
        excess = normalize(candidates)[None] - normalize(queries)[:, None]
        return -np.square(excess.clip(0)).sum(-1)
    cosines = cosine_similarity(queries, candidates)
    if method == "cosine":
        return cosines
    return 2 * cosines - np.sort(cosines)[:, -10:].mean(1)[:, None] - np.sort(cosines, 0)[-10:].mean(0)


@pytest.mark.parametrize("method", ["cosine", "csls"])
@pytest.mark.parametrize("seed", range(3))
def test_blocks_give_what_the_whole_matrix_gives(method, seed, monkeypatch):
    monkeypatch.setattr(retrieval, "_BLOCK", 7 * 20)
    rng = np.random.default_rng(seed)
    candidates = rng.normal(size=(90, 8)) + 0.5
    queries = candidates[:40] + rng.normal(size=(40, 8))
    scores = whole_matrix(queries, candidates, method)
    order = np.argsort(-scores)
    found = retrieval.top_k(queries * 1e-60, candidates * 1e60, 5, method=method)
    assert_array_equal(found.indices, order[:, :5])
    assert_allclose(found.scores, -np.sort(-scores)[:, :5], atol=1e-5)
    assert_array_equal(retrieval.ranks(queries, candidates, method=method), 1 + np.argsort(order).diagonal())


@pytest.mark.parametrize(
    ("count", "width", "k", "form"),
    [(100_003, 16, 10, np.asarray), (5000, 3, 1, jnp.asarray), (777, 4, 90, np.asarray)],
)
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


@pytest.mark.parametrize("method", ["cosine", "csls", "order"])
def test_top_k_under_jit_vmap_grad_and_export(method):
    queries, candidates, direction = np.random.default_rng(0).normal(size=(3, 200, 5)).astype(np.float32)

    def total_score(candidates, queries):
        matches = retrieval.top_k(queries, candidates, 3, method=method)
        return matches.scores.sum(), tuple(matches)

    def best_three(candidates):
        return -np.sort(-whole_matrix(queries.astype(float), candidates, method))[:, :3]

    mapped = jax.jit(jax.vmap(jax.grad(total_score, has_aux=True), in_axes=(None, 0)))
    both = np.stack([queries, 2 * queries])
    search = jax.jit(jax.export.export(mapped, platforms=["cpu", "cuda", "tpu"])(candidates, both).call)
    gradients, (indices, scores) = jax.device_get(search(candidates, both))
    assert_array_equal(indices[0], np.argsort(-whole_matrix(queries, candidates, method), stable=True)[:, :3])
    assert_allclose(scores, [best_three(candidates)] * 2, atol=1e-5)
    slope = reference.finite_difference(lambda x: best_three(x).sum(), candidates.astype(float), direction)
    assert_allclose((gradients[0] * direction).sum(), slope, rtol=1e-3)
    candidates[9] = np.inf
    _, (_, scores) = search(candidates, both)
    assert np.isnan(scores).all()


@pytest.mark.parametrize("value", [0, 1])
def test_vectors_that_are_all_alike_do_not_score_well(value):
    assert_array_equal(retrieval.ranks(np.full((4, 3), value), np.full((4, 3), value)), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("queries", "options", "message"),
    [
        (np.ones((2, 4)), {}, "4 columns"),
        (np.ones((2, 3)), {"k": 6}, "at most 5"),
        (np.ones((2, 3)), {"method": "dot"}, "'csls'"),
        (np.ones((2, 3)), {"reference": np.ones((2, 3))}, "would ignore reference"),
        (np.ones((0, 3)), {}, "at least one"),
        ([[1, 1, 1], [1, np.nan, 1]], {}, "row 1"),
    ],
)
def test_mistakes(queries, options, message):
    with pytest.raises(InputError, match=message):
        retrieval.top_k(queries, np.ones((5, 3)), **options)
