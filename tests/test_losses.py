"""The public losses, against float64 NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import InputError, losses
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
}


def assert_value_and_gradient(ours, exact, is_smooth, copies=1):
    """Compare on ordinary rows, and on rows whose eigenvalues all repeat. There are 16 rows times `copies`."""
    tied = np.tile(H, (copies, 1))
    value_and_gradient = jax.jit(jax.vmap(jax.value_and_grad(ours)))
    for f, g, is_comparable in (
        (F[: len(tied)], G[: len(tied)], True),
        (tied[:, 1:5], tied[:, 1:5] + tied[:, 5:9], is_smooth),
    ):
        (value,), (gradient,) = jax.device_get(value_and_gradient(f[None], g[None]))
        assert np.isfinite(gradient).all()
        if is_comparable:
            direction = np.random.default_rng(0).normal(size=f.shape)
            assert_allclose(value, exact(f, g), rtol=2e-4)
            slope = reference.finite_difference(lambda f, g=g: exact(f, g), f, direction)
            assert_allclose((gradient * direction).sum(), slope, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize("name", CASES)
def test_the_value_and_the_gradient(name):
    assert_value_and_gradient(*CASES[name])


def test_the_noi_loss_holds_its_targets_fixed():
    f, g = F - F.mean(0), G - G.mean(0)
    errors = [a - b @ reference.inv_sqrt(b.T @ b / len(b)) for a, b in ((f, g), (g, f))]
    value, gradient = jax.jit(jax.value_and_grad(losses.noi))(F, G, ridge=0.0)
    assert_allclose(value, np.square(errors).sum() / len(f), rtol=1e-4)
    assert_allclose(gradient, 2 * errors[0] / len(f), atol=1e-5)


def test_the_cca_loss_at_any_scale_width_and_rank():
    awkward = np.c_[X * [1e-4, 1e4, 1, 1, 1, 1], X[:, 2], np.ones(300)]
    assert_allclose(losses.cca(Y, awkward), -reference.correlations(X, Y).sum(), rtol=1e-5)
    assert_allclose(losses.cca(Y, X, 1e-7), -reference.correlations(X, Y).sum(), rtol=1e-3)
    assert_allclose(losses.cca(1e-3 * Y, X, 0.1), losses.cca(Y, X, 0.1), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.cca(F[:4], G[:4]), "4 rows cannot estimate 4 components"),
        (lambda: losses.noi(X, Y), "one shape"),
        (lambda: losses.eckart_young(F), "two views"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(InputError, match=message):
        call()
