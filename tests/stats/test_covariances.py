"""Covariances, correlations and moments, against float64 NumPy."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxcca import stats
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("strict")]
X, Y, Z = reference.views()


@pytest.mark.parametrize("seed", range(3))
def test_weighted_covariance_is_numpys(seed):
    counts = np.random.default_rng(seed).integers(0, 4, len(X))
    expected = np.cov(X.T, Y.T, fweights=counts)[:6, 6:]
    assert_allclose(jax.jit(stats.covariance)(X, Y, weights=counts), expected, atol=1e-4)


def test_covariance_survives_an_offset_and_integers():
    x = np.random.default_rng(0).normal(size=(100_000, 3)).astype(np.float32) + 10_000
    assert_allclose(stats.covariance(x), np.cov(x.T.astype(float)), atol=1e-4)
    pixels = np.array([[0, 255], [255, 0], [7, 9]], np.uint8)
    assert_allclose(stats.covariance(pixels), np.cov(pixels.T), rtol=1e-5)


def test_merged_chunks_equal_the_whole():
    cuts, weights = [1, 101, 200], np.random.default_rng(0).uniform(size=300)
    x = X + np.arange(300)[:, None] / 30
    merged = functools.reduce(stats.merge, map(stats.moments, np.split(x, cuts), np.split(weights, cuts)))
    assert_allclose(merged.mean, np.average(x, 0, weights), atol=1e-4)
    assert_allclose(merged.covariance, np.cov(x.T, aweights=weights, ddof=0), atol=1e-4)


def test_a_chunk_of_no_weight_changes_nothing():
    empty = stats.moments(X, np.zeros(300))
    merged = stats.merge(stats.merge(empty, empty), stats.moments(X))
    assert_allclose(merged.covariance, np.cov(X.T, ddof=0), atol=1e-4)


def test_running_moments_weigh_batches_exponentially():
    batches = [stats.moments(batch) for batch in np.split(X, 3)]
    state = functools.reduce(lambda old, new: stats.running(old, new, 0.8), batches)
    weights = np.repeat([0.64, 0.16, 0.2], 100)
    assert_allclose(state.covariance, np.cov(X.T, aweights=weights, ddof=0), atol=1e-4)


def test_correlation_of_columns():
    expected = [np.corrcoef(X[:, j], Y[:, j])[0, 1] for j in range(2)]
    assert_allclose(stats.correlation(np.c_[X[:, :2], np.ones(300)], Y[:, :3]), [*expected, 0], atol=1e-5)
