"""RobustCCA leaves out the rows that would mislead it, and no others."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, InputError, RobustCCA, fit
from tests import reference

X, Y, Z = reference.views(1000)


def assert_gaussian_rows_seldom_lose_any(rows, widths):
    samples = [reference.views(rows, widths, seed)[:2] for seed in range(40)]
    whole = [own for own in samples if fit(RobustCCA(2), own).params["inliers"].all()]
    assert len(whole) >= 36
    assert_allclose(fit(RobustCCA(2), whole[0]).correlations, reference.correlations(*whole[0])[:2], atol=1e-6)


def test_gaussian_rows_seldom_lose_any():
    assert_gaussian_rows_seldom_lose_any(60, (3, 2, 1))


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
