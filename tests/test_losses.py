"""The public losses and measures of similarity, against float64 NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import InputError, losses, metrics
from tests import reference
from tests.reference import H

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("strict")]

X, Y, Z = reference.views()
F, G = X[:, :4], Y[:, :4]


def standard(x):
    return (x - x.mean(0)) / x.std(0)


def eckart_young(f, g):
    first, second = ((np.cov(f[half::2].T) + np.cov(g[half::2].T)) / 2 for half in (0, 1))
    return np.trace(first @ second) - 2 * np.trace(np.cov(f.T, g.T)[:4, 4:])


def sdl(f, g):
    penalty = sum(abs(np.corrcoef(x.T) - np.eye(4)).sum() for x in (f, g))
    return np.square(standard(f) - standard(g)).sum(1).mean() / 2 + 0.4 / 2 * penalty


def ranking(f, g):
    cosines = (f / np.linalg.norm(f, axis=1)[:, None]) @ (g / np.linalg.norm(g, axis=1)[:, None]).T
    hinges = np.maximum(0.2 + cosines - cosines.diagonal(), 0) + np.maximum(0.2 + cosines.T - cosines.diagonal(), 0)
    return (hinges.sum() - np.trace(hinges)) / len(f)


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


# Ours, the reference, and whether it is smooth where all the eigenvalues repeat.
CASES = {
    "cca": (losses.cca, lambda f, g: -reference.correlations(f, g).sum(), True),
    "cca by products": (lambda f, g: losses.cca(f, g, 0.0), lambda f, g: -reference.correlations(f, g).sum(), True),
    "pcca": (
        lambda f, g: losses.pcca(f, g, Z[: len(f)]),
        lambda f, g: -reference.correlations(f, g, Z[: len(f)]).sum(),
        True,
    ),
    "eckart_young": (losses.eckart_young, eckart_young, True),
    "correlation": (losses.correlation, lambda f, g: -(standard(f) * standard(g)).mean(), True),
    "reconstruction": (losses.reconstruction, lambda f, g: np.square(f - g).mean(), True),
    "sdl": (losses.sdl, sdl, False),
    "ranking": (losses.ranking, ranking, False),
    "svcca": (lambda f, g: metrics.svcca(f, g, 0.9), svcca, False),
    "pwcca": (metrics.pwcca, pwcca, False),
    "cka": (lambda f, g: metrics.cka(f, g, False), cka, True),
    "debiased cka": (metrics.cka, lambda f, g: cka(f, g, True), True),
}


@pytest.mark.parametrize("name", CASES)
def test_the_value_and_the_gradient(name):
    ours, exact, smooth = CASES[name]
    tied = np.tile(H, (3 if name in ("svcca", "pwcca") else 1, 1))  # those two take ten examples a unit
    for f, g, comparable in (
        (F[: len(tied)], G[: len(tied)], True),
        (tied[:, 1:5], tied[:, 1:5] + tied[:, 5:9], smooth),
    ):
        (value,), (gradient,) = jax.jit(jax.vmap(jax.value_and_grad(ours)))(f[None], g[None])
        assert np.isfinite(gradient).all()
        if comparable:
            direction = np.random.default_rng(0).normal(size=f.shape)
            assert_allclose(value, exact(f, g), rtol=2e-4)
            slope = reference.finite_difference(lambda f, g=g: exact(f, g), f, direction)
            assert_allclose((gradient * direction).sum(), slope, rtol=5e-3, atol=1e-4)


def test_the_noi_loss_holds_its_targets_fixed():
    f, g = F - F.mean(0), G - G.mean(0)
    errors = [a - b @ reference.inv_sqrt(b.T @ b / len(b)) for a, b in ((f, g), (g, f))]
    value, gradient = jax.value_and_grad(losses.noi)(F, G, ridge=0.0)
    assert_allclose(value, np.square(errors).sum() / len(f), rtol=1e-4)
    assert_allclose(gradient, 2 * errors[0] / len(f), atol=1e-5)


def test_the_cca_loss_at_any_scale_width_and_rank():
    awkward = np.c_[X * [1e-4, 1e4, 1, 1, 1, 1], X[:, 2], np.ones(300)]
    assert_allclose(losses.cca(Y, awkward), -reference.correlations(X, Y).sum(), rtol=1e-5)
    assert_allclose(losses.cca(Y, X, 1e-7), -reference.correlations(X, Y).sum(), rtol=1e-3)
    assert_allclose(losses.cca(1e-3 * F, G, 0.1), losses.cca(F, G, 0.1), rtol=1e-5)


def test_similarity_ignores_rotation_scale_and_the_shape_of_a_row():
    turned = 1e-15 * X @ np.linalg.qr(Y[:6] @ X[:5] + np.eye(6))[0]
    for measure in (metrics.svcca, metrics.pwcca, metrics.cka):
        assert_allclose(measure(X.reshape(300, 2, 3), turned), 1, atol=1e-5)
        assert measure(X, np.ones((300, 2))) == 0


def test_cka_of_layers_wider_than_the_examples():
    f, g = np.random.default_rng(0).normal(size=(2, 30, 500))
    assert_allclose([metrics.cka(f, g, debiased=False), metrics.cka(f, g)], [cka(f, g), cka(f, g, True)], atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.cca(F[:4], G[:4]), "4 rows cannot estimate 4 components"),
        (lambda: losses.noi(X, Y), "one shape"),
        (lambda: losses.eckart_young(F), "two views"),
        (lambda: metrics.pwcca(X[:6], Y[:6]), "6 units on 6 examples"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()
