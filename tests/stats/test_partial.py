"""Partial statistics, against float64 NumPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import stats
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("strict")]
X, Y, Z = reference.views()


def test_rows_never_broadcast():
    with pytest.raises(ValueError, match=r"\(300, 6\) and \(1, 3\)"):
        stats.residuals(X, Z[:1])


def test_partial_statistics_with_awkward_z():
    z = np.c_[Z * [1e-6, 1, 1e6], Z[:, 1], np.ones(300)]
    fx, fy = reference.residuals(X, Z), reference.residuals(Y, Z)
    assert_allclose(stats.residuals(X, z), fx, atol=1e-4)
    assert_allclose(stats.conditional_covariance(X, Y, given=z), fx.T @ fy / 299, atol=1e-4)
    assert_allclose(np.dot(stats.center(z), stats.regress(X, z)), X - X.mean(0) - fx, atol=1e-4)


def test_gradient_through_z_under_vmap():
    direction = np.random.default_rng(1).normal(size=Z.shape)
    gradient = jax.grad(lambda z: stats.conditional_covariance(X, Y, given=z).sum())
    expected = reference.finite_difference(
        lambda z: (reference.residuals(X, z).T @ reference.residuals(Y, z)).sum() / 299, Z, direction
    )
    both = jax.jit(jax.vmap(gradient))(np.stack([Z, 2 * Z]))
    assert_allclose((np.asarray(both) * direction).sum((1, 2)), [expected, expected / 2], rtol=2e-3)
