"""Each deep model does its own job."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import BCN, DCCA, DCCAE, DCCAEY, DCCASDL, Batch, ImagePivot, InputError, fit
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(1024)


def recall(fitted, queries, answers, view=0, to=1):
    vectors = fitted.embed(queries, view), fitted.embed(answers, to)
    return jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*vectors, method=fitted.metric(view, to)))


@pytest.mark.parametrize("cls", [DCCA, DCCAE])
def test_a_batch_no_larger_than_the_components(cls):
    with pytest.raises(InputError, match=r"batch_size=4 cannot estimate 4 components.*DCCANOI"):
        fit(cls(4), (X, Y), batch_size=4)


@pytest.mark.parametrize("cls", [DCCA, DCCASDL, DCCAEY])
def test_a_relation_that_cca_misses(cls):
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, 2))
    y = np.abs(x) + 0.1 * noise
    fitted = fit(cls(2), (x[:1500], y[:1500]), epochs=40, batch_size=250)
    assert jaxcca.stats.correlation(fitted.transform(x[1500:]), fitted.transform(y[1500:], 1)).min() > 0.9


def test_sdl_decorrelates_the_raw_outputs():
    def overlap(weight):
        fitted = fit(DCCASDL(3, hidden=(), decorrelation=weight), (X, Y), epochs=150, learning_rate=0.01)
        outputs = fitted.model.encode(fitted.params, (X - X.mean(0)) / X.std(0), 0)
        return np.abs(np.corrcoef(outputs.T) - np.eye(3)).max()

    assert overlap(0.5) < 0.15
    assert overlap(0.0) > 0.8


def test_dccae_keeps_what_describes_a_view_though_the_other_lacks_it():
    rng = np.random.default_rng(0)
    shared, private = rng.normal(size=(2, 2000, 1))
    x, y = (np.hstack([shared] * 2 + [own] * 6 + [rng.normal(size=(2000, 6))]) for own in (private, private[::-1]))
    x, y = (view + 0.1 * rng.normal(size=view.shape) for view in (x, y))

    def kept(weight):
        fitted = fit(DCCAE(2, hidden=(), reconstruction=weight), (x, y), epochs=300, learning_rate=0.01)
        return reference.correlations(fitted.transform(x), private)[0]

    assert kept(3.0) > 0.95
    assert kept(0.0) < 0.8


def test_the_eckart_young_minimum_is_the_sum_of_squared_correlations():
    fitted = fit(DCCAEY(3, hidden=()), (X, Y), epochs=1500, batch_size=1024, optimizer=optax.adam(0.01))
    expected = reference.correlations(X, Y)[:3]
    assert_allclose(fitted.correlations, expected, atol=3e-3)
    assert_allclose(fitted.history.loss[-1], -np.square(expected).sum(), rtol=0.02)


def three_views(rows, seed):
    maps, rng = np.random.default_rng(0).normal(size=(3, 8, 16)), np.random.default_rng(seed)
    signal = rng.normal(size=(rows, 8))
    return [signal @ m + 0.3 * rng.normal(size=(rows, 16)) for m in maps]


def test_eckart_young_ties_three_views():
    fitted, new = fit(DCCAEY(8), three_views(1000, 1), epochs=30), three_views(100, 2)
    assert min(recall(fitted, new[a], new[b], a, b) for a, b in ((0, 1), (1, 2), (2, 0))) > 0.9


@pytest.mark.parametrize("pivot", [0, 2])
def test_bcn_retrieves_between_views_that_it_never_saw_paired(pivot):
    views, new, (a, b) = three_views(2000, 1), three_views(100, 2), {0, 1, 2} - {pivot}
    views[a][:1000] = views[b][1000:] = np.nan
    model = BCN(8, hidden=(), pivot=pivot, linear_start=None if pivot else False)
    fitted = fit(model, views, epochs=30, validation=0.1, learning_rate=0.01)
    assert recall(fitted, new[a], new[b], a, b) > 0.9
    assert np.square(fitted.predict(new[a], a, to=b) - new[b]).mean() < 0.2 * new[b].var()
    state = fitted.model.encode
    raw = [np.asarray(state(fitted.params, fitted._preprocessors.views[i](new[i]), i)) for i in (a, b)]
    assert jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*raw)) > 0.7  # the networks align them, not the head


@pytest.mark.parametrize("similarity", ["cosine", "order"])
def test_the_ranking_loss(similarity):
    batch = Batch(tuple(view[:5] for view in three_views(5, 1)))
    model = ImagePivot(4, hidden=(), similarity=similarity, margin=0.3)
    params, _ = model.init(jax.random.key(0), batch)
    first, second, image = map(np.asarray, model.outputs(params, batch))

    def score(a, b):
        return a @ b if similarity == "cosine" else -np.square(np.maximum(b - a, 0)).sum()

    expected = sum(
        max(0, 0.3 - score(a[i], b[i]) + score(a[j], b[i])) + max(0, 0.3 - score(a[i], b[i]) + score(a[i], b[j]))
        for a, b in ((image, first), (image, second), (first, second))
        for i in range(5)
        for j in set(range(5)) - {i}
    )
    assert_allclose(model.loss(params, (), batch, jax.random.key(0))[0], expected / 5, rtol=1e-4)
    if similarity == "order":
        table = np.array([[score(a, b) for b in second] for a in first])
        assert_array_equal(
            jaxcca.retrieval.top_k(first, second, method=model.replace(vocabularies=(0,) * 3).metric(0, 1)).indices[
                :, 0
            ],
            table.argmax(1),
        )
        assert_array_equal(jaxcca.retrieval.top_k(second, first, method="reverse-order").indices[:, 0], table.argmax(0))


@pytest.mark.parametrize("similarity", ["cosine", "order"])
def test_image_pivot_reads_the_order_of_words(similarity, tmp_path):
    picks = np.random.default_rng(0).integers(5, size=(1000, 3))
    image = np.eye(5)[picks].reshape(1000, -1)
    a, b = ([" ".join(words[i] for i in row) for row in picks] for words in ("abcde", "vwxyz"))
    model = ImagePivot(12, similarity=similarity, width=32, parallel=False)
    jaxcca.save(tmp_path, fit(model, (a, b), image, epochs=40, batch_size=50, learning_rate=0.01))
    fitted = jaxcca.load(tmp_path)
    orders = np.array([[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]])
    queries, answers = ([" ".join(words[i] for i in row) for row in orders] for words in ("abcde", "vwxyz"))
    assert recall(fitted, queries, answers) == recall(fitted, answers, queries, 1, 0) == 1
    assert_allclose(fitted.embed("a b"), fitted.embed(["a b c", "a b"])[1], atol=1e-6)
