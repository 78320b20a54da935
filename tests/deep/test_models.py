"""Each deep model does its own job."""

import itertools

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import BCN, DCCA, DCCAE, DCCAEY, DCCANOI, DCCASDL, DPCCA, Batch, ImagePivot, InputError, fit
from tests import reference
from tests.deep.helpers import save_quickly
from tests.marks import thorough

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(1024)


def recall(fitted, queries, answers, view=0, to=1):
    vectors = fitted.embed(queries, view), fitted.embed(answers, to)
    return jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*vectors, method=fitted.metric(view, to)))


@pytest.mark.parametrize("cls", [DCCA, DCCAE])
def test_a_batch_no_larger_than_the_components(cls):
    with pytest.raises(InputError, match=r"batch_size=4 cannot estimate 4 components.*DCCANOI"):
        fit(cls(4), (X, Y), batch_size=4)


@pytest.mark.parametrize("cls", [DCCA, *thorough(DCCASDL, DCCAEY, jaxcca.BarlowTwins, jaxcca.VICReg)])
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


@pytest.mark.parametrize("cls", [DCCA, DCCAE, DCCASDL, DCCANOI, DPCCA, BCN])
def test_a_published_form_has_the_authors_networks(cls):
    model = cls.published(2, variant="b") if cls is DPCCA else cls.published(2)
    inputs = {"view0": X, "view1": Y, "given": Z} if cls is DPCCA else {"view0": X, "view1": Y}
    params = jax.eval_shape(model.init_params, jax.random.key(0), Batch((X, Y), inputs.get("given")))
    hidden_layers = 0 if cls is BCN else 3
    for name, x in inputs.items():
        shapes = [leaf.shape for leaf in jax.tree.leaves(params[name]) if leaf.ndim == 2]
        assert shapes == [(x.shape[1],) * 2] * hidden_layers + [(x.shape[1], 2)]


@pytest.mark.parametrize("model", [DCCASDL.published(2), BCN.published(2)], ids=["sdl", "bcn"])
def test_a_published_form_trains_and_opens_again(model, tmp_path):
    fitted = fit(model, (X, Y), epochs=2)
    save_quickly(tmp_path, fitted)
    loaded = jaxcca.load(tmp_path)
    assert loaded.model == fitted.model
    assert_array_equal(loaded.transform(X, raw=True), fitted.transform(X, raw=True))


def loss_at_random(model, views):
    """Return the loss at parameters of which none is 0, and those parameters in float64."""
    rng = np.random.default_rng(0)
    key = jax.random.key(0)
    batch = Batch(tuple(x.astype(np.float32) for x in views))
    params = jax.tree.map(lambda x: 0.1 * rng.normal(size=x.shape), jax.eval_shape(model.init_params, key, batch))
    return jax.jit(model.loss)(params, (), batch, key)[0], params


def linear_outputs(params, views):
    return [x @ params[f"view{i}"]["network"]["Dense_0"]["kernel"] for i, x in enumerate(views)]


def test_the_authors_bridge_objective():
    found, params = loss_at_random(BCN.published(3), views := (X, Y, Z))
    inputs, biases, expected = linear_outputs(params, views), params["biases"], 0
    for own in (0, 1):
        codes = [1 / (1 + np.exp(-a - biases["code"])) for a in (inputs[own], inputs[2], inputs[own] + inputs[2])]
        expected -= 5 * np.corrcoef(codes[0].T, codes[1].T).diagonal(3).sum()
        for code, view in itertools.product(codes, (own, 2)):
            rebuilt = code @ params[f"decoder{view}"]["Dense_0"]["kernel"] + biases[f"decoder{view}"]
            expected += np.square(rebuilt - views[view]).sum(1).mean()
    assert_allclose(found, expected, rtol=1e-4)


def test_the_barlow_twins_and_vicreg_losses():
    found, params = loss_at_random(jaxcca.BarlowTwins(4, hidden=(), redundancy=0.6), views := (X, Y, Z))
    outputs, apart = linear_outputs(params, views), 1 - np.eye(4)
    crosses = [np.corrcoef(f.T, g.T)[:4, 4:] for f, g in itertools.combinations(outputs, 2)]
    assert_allclose(found, sum(((c - np.eye(4)) ** 2 * (1 - 0.7 * apart)).sum() for c in crosses), rtol=1e-4)
    f, g = outputs[:2]
    spread = sum(np.maximum(1 - np.sqrt(x.var(0, ddof=1) + 1e-4), 0).mean() / 2 for x in (f, g))
    paper = 25 * np.square(f - g).mean() + 25 * spread + sum(((np.cov(x.T) * apart) ** 2).sum() / 4 for x in (f, g))
    assert_allclose(25 * loss_at_random(jaxcca.VICReg.published(4, hidden=()), (X, Y))[0], paper, rtol=1e-4)


def test_many_views_do_not_collapse_vicreg():
    rng = np.random.default_rng(0)
    views = rng.normal(size=(1000, 3)) + 0.7 * rng.normal(size=(6, 1000, 3))
    views = [(x - x.mean(0)) / x.std(0) for x in views]
    fitted = fit(jaxcca.VICReg(3, hidden=(), variance=1.2), views, epochs=60, learning_rate=0.01)
    assert fitted.model.encode(fitted.params, views[0], 0).std(0).min() > 0.8


@pytest.mark.parametrize("cross_decoding", [False, True])
def test_with_cross_decoding_a_row_pays_for_one_private_latent_only(cross_decoding):
    """The decoders are 0, so the loss is the divergences and a constant."""
    model = jaxcca.DVCCA(1, hidden=(), cross_decoding=cross_decoding)
    views = X[:8], Y[:8]
    params = loss_at_random(model, views)[1]
    params |= jax.tree.map(np.zeros_like, {name: params[name] for name in ("decoder0", "decoder1")})

    def divergence(mean, log_deviation):
        return (mean**2 + np.exp(2 * (log_deviation - 2)) - 1) / 2 - (log_deviation - 2)

    expected = 0
    for view, (x, z_mean) in enumerate(zip(views, linear_outputs(params, views), strict=True)):
        z_log_deviation, *h = (x @ params[f"private{view}"]["Dense_0"]["kernel"]).T
        expected += divergence(z_mean[:, 0], z_log_deviation)[view::2].sum() + np.square(x).sum() / 2
        expected += divergence(*h)[view::2].sum() if cross_decoding else divergence(*h).sum()
    assert_allclose(jax.jit(model.loss)(params, (), Batch(views), jax.random.key(0))[0], expected / 8, rtol=1e-4)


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


@pytest.mark.parametrize("pivot", [0, *thorough(2)])
def test_bcn_retrieves_between_views_that_it_never_saw_paired(pivot):
    views, new, (a, b) = three_views(2000, 1), three_views(100, 2), {0, 1, 2} - {pivot}
    views[a][:1000] = views[b][1000:] = np.nan
    model = BCN(8, hidden=(), pivot=pivot, linear_start=None if pivot else False)
    fitted = fit(model, views, epochs=30, validation=0.1, learning_rate=0.01)
    assert recall(fitted, new[a], new[b], a, b) > 0.9
    assert np.square(fitted.predict(new[a], a, to=b) - new[b]).mean() < 0.2 * new[b].var()
    state = fitted.model.encode
    raw = [np.asarray(state(fitted.params, fitted.transforms.views[i](new[i]), i)) for i in (a, b)]
    assert jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*raw)) > 0.7  # the networks align them, not the head


@pytest.mark.parametrize("similarity", ["cosine", "order"])
def test_the_ranking_loss(similarity):
    batch = Batch(tuple(view[:5].astype(np.float32) for view in three_views(5, 1)))
    model = ImagePivot(4, hidden=(), similarity=similarity, margin=0.3)
    params = model.init_params(jax.random.key(0), batch)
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
        method = jaxcca.selection.retrieval_method(model, 3, view=0, to=1)
        assert_array_equal(jaxcca.retrieval.top_k(first, second, method=method).indices[:, 0], table.argmax(1))
        assert_array_equal(jaxcca.retrieval.top_k(second, first, method="reverse-order").indices[:, 0], table.argmax(0))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_order_embeddings_of_few_components_have_full_rank(count):
    model = ImagePivot(count, similarity="order")
    key = jax.random.key(0)
    outputs = jax.jit(lambda batch: model.outputs(model.init_params(key, batch), batch))(Batch((X, Y)))
    for f in map(np.asarray, outputs):
        assert np.linalg.matrix_rank(f - f.mean(0), rtol=1e-4) == count


def test_image_pivot_tells_orders_of_words_apart_and_ignores_padding(tmp_path):
    picks = np.random.default_rng(0).integers(5, size=(100, 3))
    sentences = [" ".join("abcde"[i] for i in row) for row in picks]
    image = np.eye(5)[picks].reshape(100, -1)
    save_quickly(tmp_path, fit(ImagePivot(4, similarity="order", width=8), (sentences, image), epochs=2))
    fitted = jaxcca.load(tmp_path)
    forward, backward, shorter = fitted.embed(["a b c", "c b a", "a b"])
    assert np.abs(forward - backward).max() > 1e-4
    assert_allclose(fitted.embed("a b"), shorter, atol=1e-6)
