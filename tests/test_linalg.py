"""Inverse square roots and the SVD, with their derivatives, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import linalg
from tests import reference
from tests.reference import H, finite_difference, spd

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("strict")]
ROOTS = [linalg.inv_sqrt, linalg.inv_sqrt_newton]


@pytest.mark.parametrize("root", ROOTS)
@pytest.mark.parametrize(("size", "condition"), [(1, 1), (8, 1), (8, 1e2), (64, 1e4), (64, 1e5)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_inverse_square_root(root, size, condition, scale):
    matrix = spd(size, condition) * scale
    expected = reference.inv_sqrt(matrix)
    assert np.abs(jax.jit(root)(matrix) - expected).max() < (3e-6 + 2e-7 * condition) * np.abs(expected).max()


@pytest.mark.parametrize("root", ROOTS)
def test_derivative_matches_finite_differences_at_repeated_and_distinct_eigenvalues(root):
    direction, weights = spd(4, 5, seed=1), np.random.default_rng(0).normal(size=(4, 4))
    gradient = jax.jit(jax.grad(lambda m: (root(m) * weights).sum()))
    for matrix in (H[:, 1:5].T @ H[:, 1:5] / 16, spd(4, 30)):
        expected = finite_difference(lambda m: (reference.inv_sqrt(m) * weights).sum(), matrix, direction)
        assert_allclose(np.vdot(gradient(matrix), direction), expected, rtol=1e-3)


def test_singular_matrix_gets_the_pseudo_inverse_and_its_derivative():
    rng = np.random.default_rng(0)
    factor, direction, weights = rng.normal(size=(5, 3)), rng.normal(size=(5, 3)), rng.normal(size=(5, 5))

    def exact(f):
        u, s, _ = np.linalg.svd(f, full_matrices=False)
        return (u / s @ u.T * weights).sum()

    value, gradient = jax.jit(jax.value_and_grad(lambda f: (linalg.inv_sqrt(f @ f.T) * weights).sum()))(factor)
    assert_allclose(value, exact(factor), rtol=1e-4)
    assert_allclose((gradient * direction).sum(), finite_difference(exact, factor, direction), rtol=1e-3)


@pytest.mark.parametrize("size", [1, 9, 131])
def test_inverse_cholesky(size):
    matrix = spd(size, 100)
    assert_allclose(jax.jit(linalg.inv_cholesky)(matrix), np.linalg.inv(np.linalg.cholesky(matrix)).T, atol=2e-4)


def test_inverse_cholesky_and_its_derivative_are_those_of_the_factorisation_that_an_accelerator_uses():
    def with_derivative(root):
        return jax.jit(lambda matrix, change: jax.jvp(root, (matrix,), (change,)))(spd(9, 50), spd(9, 3))

    ours, our_change = with_derivative(linalg.inv_cholesky)
    theirs, their_change = with_derivative(linalg._inv_cholesky_by_factor)
    assert_allclose(theirs, ours, atol=1e-4)
    assert_allclose(our_change, their_change, rtol=1e-3, atol=1e-4 * np.abs(their_change).max())


@pytest.mark.parametrize("method", ["eigh", "newton", "cholesky"])
def test_whitening_under_vmap_and_grad(method):
    stack = np.stack([reference.views(seed=seed)[0] for seed in range(3)])
    stack -= stack.mean(1, keepdims=True)

    def whiten(x):
        return linalg.whiten(x, x.T @ x / len(x), method=method)

    for white in np.asarray(jax.jit(jax.vmap(whiten))(stack)):
        assert_allclose(white.T @ white / len(white), np.eye(6), atol=1e-4)
    assert np.isfinite(jax.jit(jax.grad(lambda x: whiten(x)[0].sum()))(H[:, 1:5])).all()


def test_ridge_is_relative():
    root = jax.jit(linalg.inv_sqrt)
    assert_allclose(root(1e-6 * spd(8, 100), 0.1), 1e3 * np.asarray(root(spd(8, 100), 0.1)), atol=0.1)


def test_an_indefinite_matrix_does_not_pass_for_a_definite_one():
    assert np.isnan(jax.jit(linalg.inv_sqrt)(np.diag([1.0, -1.0] * 4))).any()


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_svd_derivative(shape):
    matrix, direction = np.random.default_rng(0).normal(size=(2, *shape))

    def exact(m):
        u, s, vt = np.linalg.svd(m, full_matrices=False)
        return np.outer(u[:, 0], vt[0]) * s[1]

    def ours(m):
        u, s, v = linalg.svd(m)
        return jnp.outer(u[:, 0], v[:, 0]) * s[1]

    tangent = jax.jit(lambda m, change: jax.jvp(ours, (m,), (change,))[1])(matrix, direction)
    assert_allclose(tangent, finite_difference(exact, matrix, direction), atol=1e-4)
