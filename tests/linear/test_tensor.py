"""TCCA finds what only all the views share."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

from jaxcca import GCCA, TCCA, fit
from tests import reference

X, Y, Z = reference.views(1000)


def parity(rows, seed=0):
    """The third view's signal is the product of the others', so no two views correlate."""
    rng, turns = np.random.default_rng(seed), np.random.default_rng(9).normal(size=(3, 5, 5))
    a, b = rng.choice([-1.0, 1.0], (2, rows, 1))
    return [
        np.c_[s + 0.2 * rng.normal(size=s.shape), rng.normal(size=(rows, 4))] @ turn
        for s, turn in zip((a, b, a * b), turns, strict=True)
    ]


@pytest.mark.parametrize("form", [np.asarray, jax.numpy.asarray])
def test_tcca_finds_what_no_pair_of_views_shows(form):
    def moment(fitted):
        return np.prod([fitted.transform(x, i) for i, x in enumerate(parity(2000, 1))], 0).mean()

    fitted = fit(TCCA(1), list(map(form, parity(2000))))
    assert abs(moment(fitted)) > 0.9
    assert_allclose(fitted.params["moments"], moment(fitted), atol=0.03)
    assert abs(moment(fit(GCCA(1), parity(2000)))) < 0.5


def test_tcca_of_two_views_is_cca():
    assert_allclose(fit(TCCA(4), (X, Y)).correlations, reference.correlations(X, Y)[:4], atol=1e-6)


def test_tcca_minimises_the_distance_to_the_tensor_itself():
    rng = np.random.default_rng(0)
    signal, counts = rng.exponential(size=(600, 2)), rng.integers(1, 4, 600)
    views = [signal @ rng.normal(size=(2, w)) + 0.5 * rng.normal(size=(600, w)) for w in (3, 4, 5)]
    fitted, views = fit(TCCA(2), views, sample_weight=counts), [x.repeat(counts, 0) for x in views]
    white = [(x - x.mean(0)) @ reference.inv_sqrt(np.cov(x.T)) for x in views]
    tensor = np.einsum("ni,nj,nk->ijk", *white) / counts.sum()

    def error(flat):
        return (np.einsum("ir,jr,kr->ijk", *np.split(flat.reshape(12, 2), [3, 7])) - tensor).ravel()

    best = min((scipy.optimize.least_squares(error, rng.normal(size=24)) for _ in range(5)), key=lambda own: own.cost)
    for i, factor in enumerate(np.split(best.x.reshape(12, 2), [3, 7])):
        agreement = np.corrcoef(fitted.transform(views[i], i).T, (white[i] @ factor).T)[:2, 2:]
        assert_allclose(np.abs(agreement).max(1), 1, atol=1e-3)
