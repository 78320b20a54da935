"""Erasing a concept, against the paper's formula and its authors' package."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import pinvh, sqrtm

from jaxcca import stats
from jaxcca.transforms import erase, erase_by_moments
from tests import reference
from tests.transforms.test_embeddings import embeddings

pytestmark = pytest.mark.tiny
X, _, Z = reference.views(300, (6, 5, 2))
KINDS = np.digitize(X[:, 0] + Z[:, 0], np.quantile(X[:, 0] + Z[:, 0], [0.3, 0.7]))


@jax.jit
def erased_under_jit(x, z):
    return erase(x, z)(x)


def leace(x, z):
    """Theorem 4.2 of the paper."""
    covariance = np.cov(x.T, z.T)
    root = sqrtm(covariance[: x.shape[1], : x.shape[1]]).real
    white = pinvh(root) @ covariance[: x.shape[1], x.shape[1] :]
    return x - (x - x.mean(0)) @ (root @ white @ np.linalg.pinv(white, 1e-8) @ pinvh(root)).T


@pytest.mark.parametrize(
    ("given", "numbers"),
    [
        (Z, Z),
        (KINDS, np.eye(3)[KINDS]),
        (np.eye(3)[KINDS], np.eye(3)[KINDS]),
        ([f"kind {'abc'[i]}" for i in KINDS], np.eye(3)[KINDS]),
        (KINDS > 0, 1.0 * (KINDS > 0)[:, None]),
    ],
)
def test_erase_is_leace(given, numbers):
    assert_allclose(erase(X, given)(X), leace(X, numbers), atol=1e-7)
    assert_allclose(erased_under_jit(X, numbers), leace(X, numbers), atol=1e-4)


@pytest.mark.parametrize("shrink", [False, True])
def test_erase_equals_concept_erasure(shrink):
    torch, peer = pytest.importorskip("torch"), pytest.importorskip("concept_erasure")
    x, z = torch.tensor(X), torch.tensor(np.eye(3)[KINDS])
    expected = peer.LeaceEraser.fit(x, z, shrinkage=shrink)(x)
    assert_allclose(erase(x, z, shrink=shrink)(x), expected, atol=1e-4)


def test_erase_under_vmap_and_grad_and_in_batches():
    erased = jax.jit(jax.vmap(lambda x: erase(x, Z)(x)))(np.stack([X, 2 * X]))
    assert_allclose(erased, [leace(X, Z), leace(2 * X, Z)], atol=2e-4)
    step, indicators = np.random.default_rng(0).normal(size=X.shape), np.eye(3)[KINDS]
    slope = jax.jit(jax.grad(lambda x: jnp.sin(erase(x, indicators)(x)).sum()))(X)
    ends = [np.sin(leace(X + side * 1e-5 * step, indicators)).sum() for side in (1, -1)]
    assert_allclose(np.vdot(slope, step), (ends[0] - ends[1]) / 2e-5, rtol=1e-3)
    moments = stats.merge(*map(stats.moments, np.split(np.c_[X, Z], 2)))
    assert_allclose(erase_by_moments(moments, 6)(X), leace(X, Z), atol=1e-4)


def test_traced_integers_may_take_two_values():
    erased = jax.jit(lambda z: erase(X, z)(X))
    assert_allclose(erased(KINDS // 2), erase(X, KINDS // 2)(X), atol=1e-4)
    assert np.isnan(erased(KINDS)).all()


@pytest.mark.parametrize("size", [640, 1200])
def test_erase_clears_every_column_of_an_embedding_and_is_stable(size):
    x, y = embeddings(size)
    transform = erase(x, concept := y[:, 0] > 0)
    erased = transform(x)
    assert_allclose((erased[concept].mean(0) - erased[~concept].mean(0)) / x.astype(float).std(0), 0, atol=1e-6)
    assert_allclose(transform(x + 1e-6), erased, atol=1e-4)
