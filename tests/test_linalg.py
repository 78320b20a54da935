import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import linalg
from jaxcca.stats.krylov import truncated_svd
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
@pytest.mark.parametrize("matrix", [H[:, 1:5].T @ H[:, 1:5] / 16, spd(4, 30)], ids=["repeated", "distinct"])
def test_derivative_matches_finite_differences(root, matrix):
    direction, weights = spd(4, 5, seed=1), np.random.default_rng(0).normal(size=(4, 4))
    gradient = jax.grad(lambda m: (root(m) * weights).sum())(jnp.asarray(matrix))
    expected = finite_difference(lambda m: (reference.inv_sqrt(m) * weights).sum(), matrix, direction)
    assert_allclose((gradient * direction).sum(), expected, rtol=1e-3)


def test_singular_matrix_gets_the_pseudo_inverse_and_its_derivative():
    rng = np.random.default_rng(0)
    factor, direction, weights = rng.normal(size=(5, 3)), rng.normal(size=(5, 3)), rng.normal(size=(5, 5))

    def exact(f):
        u, s, _ = np.linalg.svd(f, full_matrices=False)
        return (u / s @ u.T * weights).sum()

    value, gradient = jax.value_and_grad(lambda f: (linalg.inv_sqrt(f @ f.T) * weights).sum())(factor)
    assert_allclose(value, exact(factor), rtol=1e-4)
    assert_allclose((gradient * direction).sum(), finite_difference(exact, factor, direction), rtol=1e-3)


@pytest.mark.parametrize("size", [1, 7, 301])
def test_inverse_cholesky(size):
    matrix = spd(size, 100)
    assert_allclose(jax.jit(linalg.inv_cholesky)(matrix), np.linalg.inv(np.linalg.cholesky(matrix)).T, atol=2e-4)


def test_the_derivative_of_inverse_cholesky_is_that_of_the_factorisation():
    matrix, change = jnp.asarray(spd(9, 50)), jnp.asarray(spd(9, 3))
    ours, theirs = (
        jax.jvp(root, (matrix,), (change,))[1] for root in (linalg.inv_cholesky, linalg._inv_cholesky_by_factor)
    )
    assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4 * abs(theirs).max())


def test_accelerator_branch_of_inverse_cholesky():
    assert_allclose(linalg._inv_cholesky_by_factor(jnp.asarray(spd(9, 50))), linalg.inv_cholesky(spd(9, 50)), atol=1e-4)


@pytest.mark.parametrize("method", ["eigh", "newton", "cholesky"])
def test_whitening_under_vmap_and_grad(method):
    stack = np.stack([reference.views(seed=seed)[0] for seed in range(3)])
    stack -= stack.mean(1, keepdims=True)

    def whiten(x):
        return linalg.whiten(x, x.T @ x / len(x), method=method)

    for white in np.asarray(jax.jit(jax.vmap(whiten))(stack)):
        assert_allclose(white.T @ white / len(white), np.eye(6), atol=1e-4)
    assert np.isfinite(jax.grad(lambda x: whiten(x)[0].sum())(H[:, 1:5])).all()


def test_ridge_is_relative():
    assert_allclose(linalg.inv_sqrt(1e-6 * spd(5, 100), 0.1), 1e3 * linalg.inv_sqrt(spd(5, 100), 0.1), atol=0.1)


def test_an_indefinite_matrix_does_not_pass_for_a_definite_one():
    assert np.isnan(linalg.inv_sqrt(np.diag([1.0, -1.0]))).any()


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_svd_derivative(shape):
    matrix, direction = np.random.default_rng(0).normal(size=(2, *shape))

    def exact(m):
        u, s, vt = np.linalg.svd(m, full_matrices=False)
        return np.outer(u[:, 0], vt[0]) * s[1]

    def ours(m):
        u, s, v = linalg.svd(m)
        return jnp.outer(u[:, 0], v[:, 0]) * s[1]

    tangent = jax.jvp(ours, (jnp.asarray(matrix),), (jnp.asarray(direction),))[1]
    assert_allclose(tangent, finite_difference(exact, matrix, direction), atol=1e-4)


@pytest.mark.parametrize("rank", [1300, 40])
def test_truncated_svd_of_a_slowly_falling_spectrum(rank):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(rows, rank)))[0] for rows in (1400, 1300))
    values = 0.995 ** np.arange(rank)
    matrix = jnp.asarray(u * values @ v.T)
    left, found, right = truncated_svd(lambda b: matrix @ b, lambda b: matrix.T @ b, 1300, 20)
    assert_allclose(found, values[:20], atol=1e-4)
    assert_allclose(left.T @ matrix @ right, np.diag(values[:20]), atol=1e-4)
