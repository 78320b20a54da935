"""Long simulations of the deep models and of training. The test suite has a quick sample of each."""

import jax
import numpy as np
import optax
import pytest
import scipy.stats
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

import jaxcca
from benchmarks.quality import confounded, distinct
from jaxcca import (
    BCN,
    CCA,
    DCCA,
    DCCAE,
    DCCANOI,
    DCCASDL,
    DPCCA,
    ImagePivot,
    InvariantCCA,
    fit,
    inference,
)
from jaxcca.train import loop
from tests import reference
from tests.deep.helpers import twenty_steps
from tests.deep.test_models import recall
from tests.deep.test_noi import VARIANTS, networks
from tests.train import test_processes


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize(("family", "settings"), [("normal", {"distinct": True}), ("smooth", {"hidden": (64, 64)})])
def test_each_factor_is_recovered_once(family, settings):
    seen, new = distinct.draw(family, 20)
    fitted = distinct.fit(seen, 4, 0, **settings)
    assert distinct.recovery(fitted, seen, new).min() >= 0.85
    assert confounded.repeated(distinct.scores(fitted, seen), scores := distinct.scores(fitted, new)).max() <= 0.05
    assert abs(confounded.correlations(*scores)[3]) < 0.07
    assert (inference.held_out_test(fitted, new[:2], new.z)["p"][:3] < 1e-6).all()


def test_without_it_networks_repeat_the_strongest_factor_and_the_repeats_are_no_findings():
    seen, new = distinct.draw("normal", 20)
    fitted = fit(DCCANOI(3, linear_start=False), seen[:2], epochs=60)
    table = inference.leak(fitted, new[:2], noise(0, 2000, 1))
    expected = confounded.repeated(distinct.scores(fitted, seen), distinct.scores(fitted, new))
    assert_allclose(table["repeated"], [0, *expected], atol=0.06)
    assert table["correlation"][2] > 0.6
    assert table["repeated"][2] > 0.8
    assert table["p"][1] < 1e-6 < 0.05 < table["p"][2]


def test_nhanes(data_folder):
    seen, new = confounded.nhanes(20, 16_000)
    fitted = fit(DPCCA(4), seen[:2], seen.z)
    before, after = distinct.scores(fitted, seen), distinct.scores(fitted, new)
    linear = distinct.scores(fit(InvariantCCA(4), seen[:2], seen.z), new)
    assert confounded.repeated(before, after).max() <= 0.1
    assert max(confounded.forest_r2(seen.z, a, new.z, b).max() for a, b in zip(before, after, strict=True)) <= 0.03
    assert confounded.correlations(*after)[0] > confounded.correlations(*linear)[0]


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_pytorch_peer_takes_the_same_steps(variant):
    torch = pytest.importorskip("torch", reason="install the extra 'bench'")
    from benchmarks.peers import torch_noi

    with jax.default_matmul_precision("highest"):  # a GPU would round to TF32
        batches, start, end, losses = twenty_steps(variant, optax.adam(1e-3))
    first, *rest = (tuple(map(torch.tensor, batch)) for batch in batches)
    peer = torch_noi.twin(variant, start, first, learning_rate=1e-3)
    assert_allclose([peer.step(batch).item() for batch in rest], losses, rtol=1e-4)
    for ours, theirs in zip(networks(end), peer.networks.values(), strict=False):
        assert_allclose(ours["Dense_0"]["kernel"], theirs[0].weight.detach().numpy().T, atol=2e-5)


def test_only_the_absolute_penalty_lets_components_repeat():
    views = jaxcca.data.digit_halves()[:2]

    def overlap(penalty):
        fitted = fit(DCCASDL(24, hidden=(64,), penalty=penalty), views, epochs=40, learning_rate=0.01)
        outputs = fitted.model.encode(fitted.params, fitted.transforms.views[0](views[0], np.float32), 0)
        return np.abs(np.corrcoef(outputs.T) - np.eye(24)).max()

    assert overlap("squared") < 0.3
    assert overlap("absolute") > 0.9


def test_cross_decoding_keeps_what_is_shared_out_of_the_private_latents():
    images, labels = load_digits(return_X_y=True)
    partners = np.empty(len(labels), int)  # other images of the same digits
    partners[np.argsort(labels)] = np.lexsort((np.random.default_rng(0).random(len(labels)), labels))

    def error(cross):  # little noise stands for many columns
        model = jaxcca.DVCCA(8, hidden=(64,), noise=0.3, cross_decoding=cross)
        scores = fit(model, (images, images[partners]), epochs=40, learning_rate=3e-3).transform(images)
        return 1 - LinearDiscriminantAnalysis().fit(scores, labels).score(scores, labels)

    assert error(True) < 0.75 * error(False)


def test_the_variational_loss_bounds_the_exact_likelihood():
    """Linear decoders make the model Gaussian. With no shared signal to miss, the trained bound is tight."""
    rng = np.random.default_rng(0)
    views = [rng.normal(size=(4000, 1)) * [1, -2, 1] + 0.5 * rng.normal(size=(4000, 3)) for _ in range(2)]
    model = jaxcca.DVCCA(1, hidden=(8,), noise=0.5, standardize=False, cross_decoding=False)
    fitted = fit(model, views, epochs=100, learning_rate=3e-3)
    covariance = np.outer([1, -2, 1], [1, -2, 1]) + 0.25 * np.eye(3)
    exact = sum(-scipy.stats.multivariate_normal(cov=covariance).logpdf(x).mean() for x in views)
    assert 0 < fitted.history.loss[-1] + 3 * np.log(2 * np.pi * 0.25) - exact < 0.3


@pytest.mark.parametrize("cls", [DCCA, DCCAE, DCCASDL, jaxcca.DCCANOI, jaxcca.DPCCA, BCN])
def test_a_published_form_trains_and_opens_again(cls, tmp_path):
    x, y, z = reference.views(1024)
    partial = cls is jaxcca.DPCCA
    fitted = fit(cls.published(2, **{"variant": "b"} if partial else {}), (x, y), z if partial else None, epochs=2)
    for name, rows in {"view0": x, "view1": y, **({"given": z} if partial else {})}.items():
        shapes = [own.shape for own in jax.tree.leaves(fitted.params[name]) if own.ndim == 2]
        assert shapes == [(rows.shape[1],) * 2] * (0 if cls is BCN else 3) + [(rows.shape[1], 2)]
    jaxcca.save(tmp_path, fitted)
    loaded = jaxcca.load(tmp_path)
    assert loaded.model == fitted.model
    assert_array_equal(loaded.transform(x, raw=True), fitted.transform(x, raw=True))


@pytest.mark.parametrize("count", [2, 3, 8])
def test_order_embeddings_of_few_components_fit(count):
    x, y, z = (v.astype(np.float32) for v in reference.views(300, (6, 5, 2)))
    assert len(fit(jaxcca.ImagePivot(count, similarity="order"), (x, y), z, epochs=2).correlations) == count


@pytest.mark.parametrize("model", [DPCCA(2, adapt=False), DCCAE(2), BCN(2)], ids=["dpcca", "dccae", "bcn"])
def test_the_built_in_networks_flatten_images(model):
    x, y, z = (v.astype(np.float32) for v in reference.views(256))
    model = model.replace(hidden=(4,), linear_start=True)
    z = z if model.needs_given else None
    of_images, of_rows = (fit(model, (v, y), z, epochs=1).transform(v, raw=True) for v in (x.reshape(256, 3, 2, 1), x))
    assert_allclose(of_images, of_rows, atol=1e-4)


def test_on_linear_data_the_default_is_no_worse_than_cca():
    x, y, _ = reference.views(3000, (40, 40, 3))

    def held_out(model):
        fitted = fit(model, (x[:1000], y[:1000]))
        return jaxcca.stats.correlation(fitted.transform(x[1000:]), fitted.transform(y[1000:], 1)).mean()

    assert held_out(DCCANOI(6)) > held_out(CCA(6)) - 0.003


def test_the_first_example_keeps_networks_that_beat_the_closed_form():
    (*views, age), (*new, _) = jaxcca.data.simulated_study(), jaxcca.data.simulated_study(2000, seed=1)
    deep, linear = (fit(model, views, age) for model in (DPCCA(2), jaxcca.InvariantCCA(2)))
    ours, theirs = (jaxcca.stats.correlation(own.transform(new[0]), own.transform(new[1], 1)) for own in (deep, linear))
    assert deep.history.best_epoch > 0
    assert ours.mean() > theirs.mean() + 0.3


@pytest.mark.parametrize("model", [DCCANOI(3, hidden=(16,)), DPCCA(2, hidden=(8,))], ids=["plain", "partial"])
def test_watching_each_epoch_changes_neither_the_stop_nor_the_result(model, tmp_path, monkeypatch):
    x, y, z = reference.views(400)
    z, calls, train = z if model.needs_given else None, [], loop._train
    monkeypatch.setattr(loop, "_train", lambda *arguments: calls.append(1) or train(*arguments))
    monkeypatch.setattr(loop, "_STRETCH_SECONDS", np.inf)
    alone = fit(model, (x, y), z, batch_size=40)
    assert len(calls) < len(alone.history.loss) / 4 < 300 / 4

    fit(model, (x, y), z, batch_size=40, checkpoint=tmp_path, callback=lambda record: record.epoch == 20)
    resumed = fit(model, (x, y), z, batch_size=40, checkpoint=tmp_path, progress=True)
    assert resumed.history == alone.history
    assert_array_equal(resumed.transform(x, given=z), alone.transform(x, given=z))


def test_eight_devices_give_the_result_of_one(tmp_path):
    with test_processes.launched(1, tmp_path) as (worker,):
        assert worker.wait(240) == 0
    test_processes.assert_as_on_one_device(tmp_path, process=0)


def test_private_latents_keep_what_one_view_has_out_of_the_shared_ones():
    rng = np.random.default_rng(0)
    shared, *private = rng.normal(size=(3, 3000, 1))
    views = [np.hstack([shared] * 3 + [own] * 12) + 0.3 * rng.normal(size=(3000, 15)) for own in private]

    def found(size):
        fitted = fit(jaxcca.DVCCA(1, hidden=(), private=size, noise=0.3), views, epochs=80, learning_rate=0.01)
        return reference.correlations(fitted.transform(views[0]), shared)[0]

    assert found(1) > 0.95
    assert found(0) < 0.8


@pytest.mark.parametrize("similarity", ["cosine", "order"])
def test_image_pivot_reads_the_order_of_words(tmp_path, similarity):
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
