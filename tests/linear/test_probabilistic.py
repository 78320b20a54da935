"""PPCCA matches its likelihood, and its Bayesian forms find the number of components."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

from jaxcca import PCCA, PPCCA, InputError, fit
from jaxcca.linear import probabilistic
from jaxcca.linear.probabilistic import _variational
from tests import reference
from tests.linear.helpers import standard
from tests.reference import assert_same_columns

X, Y, Z = reference.views()


def test_maximum_likelihood_ppcca_reproduces_the_conditional_covariance():
    fitted = fit(PPCCA(5), (X, Y), Z)
    assert_same_columns(fitted.transform(X, given=Z), fit(PCCA(5), (X, Y), Z).transform(X, given=Z))
    (wx, factor), (wy, _) = ((part["loadings"], part["posterior"]) for part in fitted.params.values())
    x, y = reference.residuals(X, Z), reference.residuals(Y, Z)
    assert_allclose(wx @ wy.T, x.T @ y / 299, atol=1e-5)
    assert_allclose(fitted.transform(X, given=Z) * factor, x @ np.linalg.solve(np.cov(x.T), wx), atol=1e-5)


def latent(count, seed, rows=500):
    rng = np.random.default_rng(seed)
    t, z = rng.normal(size=(rows, count)), rng.normal(size=(rows, 3))
    mixed = [np.c_[0.5 * t, 2 * z, rng.normal(size=(rows, w))] for w in (12, 10)]
    return [
        np.c_[m[:, : count + 3] @ rng.normal(size=(count + 3, w)) + m[:, count + 3 :]] @ rng.normal(size=(w, w))
        for m, w in zip(mixed, (12, 10), strict=True)
    ], z


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("count", [1, 2, 4])
def test_bayesian_ppcca_finds_the_number_of_components(count, seed):
    fitted = fit(PPCCA(9, bayesian=True), *latent(count, seed))
    assert len(fitted.correlations) == count
    assert_allclose(fitted.summary().pairs.iloc[0], fitted.correlations, atol=1e-5)


def assert_the_authors_form_finds(count):
    (x, y), z = latent(count, 0, 2000)
    fitted = fit(PPCCA.published(9), (np.c_[x, np.ones(2000)], y), z)
    assert_allclose(fitted.correlations, reference.correlations(x, y, z)[:count], atol=0.01)


def test_the_authors_bayesian_ppcca_finds_the_number_of_components():
    assert_the_authors_form_finds(2)


def test_the_authors_posterior_is_where_their_updates_on_the_rows_stand_still(monkeypatch):
    monkeypatch.setattr(probabilistic, "_TOLERANCE", 1e-8)
    views, z, n = [standard(own) for own in (X, Y)], standard(Z), 299
    weights = [fit(PCCA(2), views, z).weights(view) for view in (0, 1)]
    spans = np.split(np.arange(14), [6, 11])
    found = probabilistic._posteriors(np.cov(np.hstack([*views, z]).T), spans, weights, np.array([0.8, 0.6]), n)
    square = np.eye(5) * n
    for _ in range(200):  # the variances of t and of W depend on each other
        rows = [[np.linalg.inv(np.diag(v.alpha) + own * square) for own in v.noise.diagonal()] for v in found]
        both = sum(
            v.w.T @ v.noise @ v.w + np.tensordot(v.noise.diagonal(), r, 1) for v, r in zip(found, rows, strict=True)
        )
        spread = np.linalg.inv(np.eye(2) + both[3:, 3:])
        t = (sum(x @ v.noise @ v.w[:, 3:] for x, v in zip(views, found, strict=True)) - z @ both[:3, 3:]) @ spread
        square = np.c_[z, t].T @ np.c_[z, t] + scipy.linalg.block_diag(np.zeros((3, 3)), n * spread)
    for x, (w, noise, alpha, *_), each in zip(views, found, rows, strict=True):
        cross = x.T @ np.c_[z, t]
        others = noise @ w - noise.diagonal()[:, None] * w
        assert_allclose(np.einsum("ij,ijk->ik", noise @ cross - others @ square, each), w, atol=1e-3)
        assert_allclose(len(w) / np.diag(w.T @ w + sum(each)), alpha, rtol=1e-2)
        rest = x.T @ x - w @ cross.T - cross @ w.T + w @ square @ w.T + np.diag([np.sum(own * square) for own in each])
        assert_allclose(rest / (n + len(w)), np.linalg.inv(noise), atol=1e-3)


def test_bayesian_ppcca_says_so_when_nothing_is_shared():
    with pytest.raises(InputError, match="no component beyond chance"):
        fit(PPCCA(9, bayesian=True), *latent(0, 0))


def test_the_diagonal_updates_equal_variational_bayes_with_full_matrices():
    rho, widths, n = np.array([0.8, 0.4, 0.1]), (4, 3), 200
    turns = [np.linalg.qr(np.random.default_rng(d).normal(size=(d, d)))[0][:, :3] for d in widths]
    cross = turns[0] * rho @ turns[1].T
    data, parts = np.block([[np.eye(4), cross], [cross.T, np.eye(3)]]), (slice(4), slice(4, 7))
    w = np.vstack(turns) * np.sqrt(rho)
    noise = scipy.linalg.block_diag(*(np.linalg.inv((data - w @ w.T)[p, p]) for p in parts))
    spread = np.zeros((7, 3, 7, 3))
    for _ in range(3000):
        latent_covariance = np.linalg.inv(np.eye(3) + w.T @ noise @ w + np.einsum("ij,ikjl->kl", noise, spread))
        gain = latent_covariance @ w.T @ noise
        products, square = data @ gain.T, latent_covariance + gain @ data @ gain.T
        alpha = (1e-6 + 3.5) / (1e-6 + ((w**2).sum(0) + np.einsum("ikik->k", spread)) / 2)
        covariance = np.linalg.inv(np.kron(np.eye(7), np.diag(alpha)) + n * np.kron(noise, square))
        w, spread = (covariance @ (n * noise @ products).ravel()).reshape(7, 3), covariance.reshape(7, 3, 7, 3)
        rest = data - w @ products.T - products @ w.T + w @ square @ w.T + np.einsum("ikjl,kl->ij", spread, square)
        blocks = ((d + n) * np.linalg.inv(d * np.eye(d) + n * rest[p, p]) for d, p in zip(widths, parts, strict=True))
        noise = scipy.linalg.block_diag(*blocks)
    assert_allclose(_variational(rho, widths, n)[0], [np.linalg.norm(w[p], axis=0) for p in parts], atol=2e-3)


def test_too_few_rows():
    x, y, z = reference.views(21, (15, 6, 1))
    with pytest.raises(InputError, match="forced"):
        fit(PPCCA(2), (x, y), z)
