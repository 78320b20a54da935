"""KCCA and NCCA find curved dependence, and match their dense formulas."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, KCCA, NCCA, fit
from tests import reference
from tests.linear.helpers import standard

X, Y, Z = reference.views()


def held_out(fitted, x, y):
    return np.asarray(jaxcca.stats.correlation(fitted.transform(x), fitted.transform(y, 1)))


def circle(rows, seed):
    """y is x's angle doubled, so that no linear function of the one correlates with the other."""
    rng = np.random.default_rng(seed)
    angle = rng.uniform(0, 2 * np.pi, rows)
    return [np.c_[np.cos(k * angle), np.sin(k * angle)] + 0.05 * rng.normal(size=(rows, 2)) for k in (1, 2)]


@pytest.mark.parametrize(
    "model", [NCCA(2), KCCA(2, landmarks=None), KCCA(2, landmarks=40)], ids=["ncca", "kcca", "nyström"]
)
def test_a_circular_dependence_that_cca_misses(model):
    assert np.abs(held_out(fit(CCA(2), circle(1000, 0)), *circle(1000, 1))).max() < 0.15
    assert held_out(fit(model, circle(1000, 0)), *circle(1000, 1)).min() > 0.95


@pytest.mark.parametrize(
    "model", [NCCA(3), NCCA(3, neighbours=20, kernel="local"), NCCA.published(3)], ids=["global", "local", "published"]
)
def test_ncca_spans_the_singular_vectors_of_the_dense_product(model):
    kernels = []
    for view in (X, Y) if model.like_authors else map(standard, (X, Y)):
        distances = np.square(view[:, None] - view).sum(-1)
        near = distances <= np.sort(distances)[:, 19:20]
        scale = (
            (distances * near).sum(1, keepdims=True) / 20 if model.kernel == "local" else 2 * 0.5**2 * view.var(0).sum()
        )
        weights = np.exp(-distances / scale) * near
        kernels.append(weights / weights.sum(1, keepdims=True))
    product, centre, factors = kernels[0] @ kernels[1].T, np.eye(300) - 1 / 300, np.ones((300, 1))
    for _ in range(15 * model.like_authors):
        product /= product.sum(0)
        product, factors = product / product.sum(1, keepdims=True), factors * product.sum(1, keepdims=True)
    expected = factors * np.linalg.svd(centre @ product @ centre)[0][:, :3]  # a row's own weights sum to 1
    assert_allclose(reference.correlations(fit(model, (X, Y)).transform(X), expected), 1, atol=1e-3)


def test_ncca_needs_no_square_matrix():
    tracemalloc.start()
    fit(NCCA(2, neighbours=10), circle(10_000, 0))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * 10_000**2 / 2


def test_exact_kernel_cca_spans_the_dual_solution():
    centre, smoothers = np.eye(300) - 1 / 300, []
    for view in map(standard, (X, Y)):
        distances = np.square(view[:, None] - view).sum(-1)
        kernel = centre @ np.exp(-distances / np.median(distances[distances > 0])) @ centre
        smoothers.append(kernel @ np.linalg.inv(kernel + 299 * 0.01 * np.eye(300)))
    values, vectors = np.linalg.eig(smoothers[0] @ smoothers[1])
    expected = vectors[:, np.argsort(-values.real)[:3]].real
    assert_allclose(reference.correlations(fit(KCCA(3, 0.01), (X, Y)).transform(X), expected), 1, atol=1e-4)
