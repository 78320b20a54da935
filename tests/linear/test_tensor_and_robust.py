"""TCCA finds what only all the views share, and RobustCCA leaves out the rows that would mislead it."""

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, GCCA, TCCA, InputError, RobustCCA, fit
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


@pytest.mark.parametrize(("rows", "widths"), [(60, (3, 2, 1)), (150, (12, 10, 1)), (2000, (6, 5, 1))])
def test_gaussian_rows_seldom_lose_any(rows, widths):
    samples = [reference.views(rows, widths, seed)[:2] for seed in range(40)]
    whole = [own for own in samples if fit(RobustCCA(2), own).params["inliers"].all()]
    assert len(whole) >= 36
    assert_allclose(fit(RobustCCA(2), whole[0]).correlations, reference.correlations(*whole[0])[:2], atol=1e-6)


@pytest.mark.parametrize(
    "fault",
    [
        lambda x, y: (x + 1e9 * np.cos(1e3 * x), y),
        lambda x, y: (x / 100 + 9, y / 100 - 9),
        lambda x, y: (x, -y),
        lambda x, y: (0 * x - 999, y),
    ],
    ids=["far", "cluster", "reversed", "code for missing"],
)
@pytest.mark.parametrize("bad", [10, 250])
def test_bad_rows_change_neither_the_scores_nor_the_predictions(fault, bad):
    x, y, clean = X.copy(), Y.copy(), fit(CCA(2), (X[bad:], Y[bad:]))
    x[:bad], y[:bad] = fault(x[:bad], y[:bad])
    fitted = fit(RobustCCA(2), (x, y))
    assert fitted.params["inliers"][:bad].mean() < 0.5  # a reversed row near the mean is like any other
    assert fitted.params["inliers"][bad:].mean() > 0.95
    scores = fitted.transform(X[bad:], 0), fitted.transform(Y[bad:], 1)
    assert_allclose(jaxcca.stats.correlation(*scores), clean.correlations, atol=0.015)
    assert np.square(fitted.predict(X) - clean.predict(X)).mean() < 0.03 * Y.var(0).mean()
    assert np.abs(fit(CCA(2), (x, y)).correlations - clean.correlations).max() > 0.015


def test_a_rare_label_is_no_outlier():
    assert fit(RobustCCA(2), (np.c_[X, Z[:, 0] > 1.5], Y)).params["inliers"].all()


def test_robust_mistakes():
    with pytest.raises(InputError, match="30 rows are too few to find outliers among 11 columns"):
        fit(RobustCCA(2), (X[:30], Y[:30]))
    with pytest.raises(InputError, match="sample_weight"):
        fit(RobustCCA(2), (X, Y), sample_weight=np.arange(1000))
    with pytest.raises(InputError, match="contamination"):
        jaxcca.fit(RobustCCA(2, contamination=0.6), (X, Y))
