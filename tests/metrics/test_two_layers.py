"""The measures of two layers that work under jit and grad, against float64 NumPy."""

import functools

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import InputError, metrics
from tests import reference
from tests.test_losses import assert_value_and_gradient

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("strict")]
X, Y, _ = reference.views()
WIDE = np.random.default_rng(0).normal(size=(300, 256))


def svcca(f, g):
    def leading(x):
        u, s, _ = np.linalg.svd(x - x.mean(0), full_matrices=False)
        return u[:, : 1 + np.searchsorted(np.cumsum(s**2) / np.sum(s**2), 0.9)]

    return reference.correlations(leading(f), leading(g)).mean()


def pwcca(f, g):
    f, g = f - f.mean(0), g - g.mean(0)
    u, rho, _ = np.linalg.svd((basis := np.linalg.qr(f)[0]).T @ np.linalg.qr(g)[0], full_matrices=False)
    return np.average(rho, weights=abs((basis @ u).T @ f).sum(1))


def cka(f, g, debiased=False):
    def hsic(a, b):
        k, m, n = a @ a.T, b @ b.T, len(a)
        if not debiased:
            return np.trace(k @ (centre := np.eye(n) - 1 / n) @ m @ centre)
        k, m = k - np.diag(k.diagonal()), m - np.diag(m.diagonal())  # Song and others 2012
        return np.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 / (n - 2) * (k @ m).sum()

    return hsic(f, g) / np.sqrt(hsic(f, f) * hsic(g, g))


@pytest.mark.parametrize(
    ("ours", "exact"), [(lambda f, g: metrics.svcca(f, g, 0.9), svcca), (metrics.pwcca, pwcca)], ids=["svcca", "pwcca"]
)
def test_the_value_and_the_gradient_of_a_canonical_measure(ours, exact):
    assert_value_and_gradient(ours, exact, is_smooth=False, copies=3)  # These need ten examples a unit.


@pytest.mark.parametrize("debiased", [False, True])
def test_the_value_and_the_gradient_of_cka(debiased):
    ours, exact = (functools.partial(measure, debiased=debiased) for measure in (metrics.cka, cka))
    assert_value_and_gradient(ours, exact, is_smooth=True)


def test_similarity_ignores_rotation_scale_and_the_shape_of_a_row():
    turned = 1e-15 * X @ np.linalg.qr(Y[:6] @ X[:5] + np.eye(6))[0]
    for measure in (metrics.svcca, metrics.pwcca, metrics.cka):
        assert_allclose(measure(X.reshape(300, 2, 3), turned), 1, atol=1e-5)
        assert measure(X.reshape(300, 2, 3), np.ones(turned.shape)) == 0


def test_cka_of_layers_wider_than_the_examples():
    f, g = np.random.default_rng(0).normal(size=(2, 30, 500))
    assert_allclose([metrics.cka(f, g, debiased=False), metrics.cka(f, g)], [cka(f, g), cka(f, g, True)], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.pwcca(X[:6], Y[:6]), "6 units on 6 examples"),
        (lambda: metrics.svcca(WIDE, WIDE), "metrics.similarity"),
        (lambda: metrics.pwcca(WIDE, WIDE), "metrics.similarity"),
        (lambda: metrics.cka([X, X, X], [X, X, X]), "lists of layers"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()
