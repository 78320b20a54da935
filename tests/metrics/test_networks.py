"""`metrics.similarity` against each measure's definition, in float64."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes
from scipy.spatial.distance import pdist, squareform
from scipy.stats import ortho_group

import jaxcca
from jaxcca import InputError, metrics
from jaxcca.metrics import similarity
from tests import reference

pytestmark = pytest.mark.tiny
METHODS = ["cka", "rbf-cka", "svcca", "pwcca", "procrustes"]


def network(size, widths, seed):
    """Layers of one input, which is the same for every seed."""
    rng, x, layers = np.random.default_rng(seed), np.random.default_rng(99).normal(size=(size, 6)), []
    for width in widths:
        x = np.tanh(x @ rng.normal(size=(x.shape[1], width)) / x.shape[1] ** 0.5 + 0.2 * rng.normal(size=(size, width)))
        layers.append((x + 3).astype(np.float32))
    return layers


def rbf(x):
    squares = pdist(x, "sqeuclidean")
    return np.exp(-squareform(squares) / (2 * np.median(squares)))


def aligned(x, y, kernel):
    """By U-centring (Székely and Rizzo 2014)."""

    def centred(layer):
        matrix, n = kernel(layer.astype(float)) * (1 - np.eye(len(layer))), len(layer)
        matrix += matrix.sum() / (n - 1) / (n - 2) - (matrix.sum(0) + matrix.sum(1)[:, None]) / (n - 2)
        np.fill_diagonal(matrix, 0)
        return matrix / np.linalg.norm(matrix)

    return np.vdot(centred(x), centred(y))


@pytest.mark.parametrize("widths", [(5, 20, 9), (300, 40, 500)])
@pytest.mark.parametrize(("method", "kernel"), [("cka", lambda x: x @ x.T), ("rbf-cka", rbf)])
def test_cka_is_its_definition(method, kernel, widths, monkeypatch):
    monkeypatch.setattr("jaxcca.metrics.products._TILE", 7)
    ours, theirs = network(200, widths, 0), network(200, widths[:2], 1)
    expected = [[aligned(x, y, kernel) for y in theirs] for x in ours]
    assert_allclose(similarity(ours, theirs, method), expected, atol=1e-5)
    assert_allclose(similarity([1e20 * x for x in ours], list(map(jnp.asarray, theirs)), method), expected, atol=1e-5)
    assert_allclose(similarity(dict(enumerate(ours + theirs)), method=method)[:3, 3:], expected, atol=1e-5)


@pytest.mark.parametrize("method", ["cka", "rbf-cka"])
def test_an_accelerator_gives_the_same(method, monkeypatch):
    ours, theirs = network(200, (5, 9), 0), network(200, (7,), 1)
    expected = similarity(ours, theirs, method), similarity(ours, method=method)
    monkeypatch.setattr("jaxcca._core.devices.place", jax.device_put)
    assert_allclose(similarity(ours, theirs, method), expected[0], atol=1e-5)
    assert_allclose(similarity(ours, method=method), expected[1], atol=1e-5)


def test_with_many_examples_the_held_out_measures_are_the_published_ones():
    x, y = network(30_000, (6, 8), 0)[1].astype(float), network(30_000, (8,), 1)[0].astype(float)
    x, y = x - x.mean(0), y - y.mean(0)
    cosine = orthogonal_procrustes(x, y)[1] / np.linalg.norm(x) / np.linalg.norm(y)
    expected = {"svcca": reference.correlations(x, y).mean(), "pwcca": metrics.pwcca(x, y), "procrustes": cosine}
    for method, value in expected.items():
        assert_allclose(similarity([x], [y], method), [[value]], atol=0.01)


def assert_noise_scores_0_and_a_rotation_1(method, shape):
    x, noise = np.random.default_rng(0).normal(size=(2, *shape))
    others = [noise, 5 * x @ ortho_group.rvs(shape[1], random_state=0) + 1, np.full((len(x), 3), 0.1)]
    assert_allclose(similarity([x], others, method), [[0, 1, 0]], atol=0.04)


@pytest.mark.parametrize("shape", [(100, 400), (600, 64)])
@pytest.mark.parametrize("method", METHODS)
def test_noise_scores_0_and_a_rotation_1(method, shape):
    assert_noise_scores_0_and_a_rotation_1(method, shape)


@pytest.mark.parametrize("method", METHODS)
def test_batches_give_what_the_whole_does(method):
    size = 2300 if method == "rbf-cka" else 4300  # more than one chunk of either kind
    ours, theirs = network(size, (5, 9), 0), network(size, (7,), 1)

    def batches(layers, buffers):
        for start in range(0, size, 100):
            for buffer, x in zip(buffers, layers, strict=True):
                buffer[:] = x[start : start + 100]
            yield buffers

    first, second = (batches(layers, [x[:100].copy() for x in layers]) for layers in (ours, theirs))
    streamed = similarity(first, jaxcca.Stream(second), method)
    assert_allclose(streamed, similarity(ours, theirs, method), atol=0.01 if method == "rbf-cka" else 1e-5)


@pytest.mark.parametrize("method", ["cka", "svcca"])
def test_a_stream_is_not_kept(method):
    def peak(count):
        tracemalloc.start()
        similarity((list(np.random.default_rng(i).random((2, 1000, 16))) for i in range(count)), method=method)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(200) < 1.2 * peak(20)


def test_maps_are_taken_by_channel():
    torch, rng = pytest.importorskip("torch"), np.random.default_rng(0)
    maps = rng.normal(size=(200, 4, 4, 6))
    smaller = maps.reshape(200, 2, 2, 2, 2, 6).mean((2, 4)) @ ortho_group.rvs(6, random_state=0)
    first = smaller.transpose(0, 3, 1, 2)
    assert_allclose(similarity([maps], [smaller, torch.tensor(first, requires_grad=True).bfloat16()]), 1, atol=1e-3)
    assert_allclose(similarity([maps.transpose(0, 3, 1, 2)], [first], channel_axis=1), 1)


def test_the_plot_shows_the_matrix():
    pytest.importorskip("matplotlib").use("agg")
    layers = dict(zip(["$a^$", "b"], network(50, (3, 4), 0), strict=True))
    ax = jaxcca.plot.similarity(matrix := similarity(layers, network(50, (3, 4, 5), 1)), layers)
    ax.figure.canvas.draw()
    assert_allclose(ax.images[0].get_array(), matrix)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(layers)


X = network(40, (3,), 0)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: similarity(iter([])), "no batches"),
        (lambda: similarity([1.0]), "list or dict of arrays"),
        (lambda: similarity([X[:, :, None]], channel_axis=0), "channel_axis=0"),
        (lambda: jax.jit(similarity)(X), "cannot be traced"),
        (lambda: similarity([X], [X[:30]]), "rows"),
        (lambda: similarity([X[:5]]), "5 examples"),
        (lambda: similarity(np.stack([X] * 12)), "one layer or many"),
        (lambda: similarity(iter([X, X])), "list of layers"),
        (lambda: similarity(iter([[X], [X]]), iter([[X]])), "more batches"),
        (lambda: similarity(iter([[X], [X[:, :2]]])), "widths"),
        (lambda: similarity([X + 1j]), "real numbers"),
        *(
            (lambda method=method: similarity([X], [np.r_[X[1:], X[:1] * np.nan]], method), "layer 1.*NaN")
            for method in METHODS
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
