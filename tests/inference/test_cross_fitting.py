"""Folds, and the engine that runs them: each of its routes must give what separate fits do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import model_selection
from sklearn.model_selection import LeaveOneOut, cross_val_score

import jaxcca
from jaxcca import (
    CCA,
    PCCA,
    PLS,
    SGCCA,
    InputError,
    SparseCCA,
    fit,
)
from jaxcca.estimators import LinearCCA
from jaxcca.inference import choose_ridge, cross_validate
from tests import reference
from tests.inference.studies import (
    confounded_views,
    correlations,
    noise,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


MODELS = [PCCA(2, (1.0, 0.01)), PCCA(2, pca=(4, None)), PLS(2), SparseCCA(2, 0.6), SGCCA(2, keep=3)]


def held_out(model, fold, z=Z):
    """Fitted without each fold in turn, and turned to agree with the fit of all rows."""
    scores, whole = np.zeros((2, len(X), model.n_components)), fit(model, (X, Y), z).transform(X, raw=True)
    for own in (fold == k for k in np.unique(fold)):
        fitted = fit(model, (X[~own], Y[~own]), None if z is None else z[~own])
        signs = np.sign((fitted.transform(X, raw=True) * whole).sum(0))
        scores[:, own] = [
            fitted.transform(x[own], i, None if z is None else z[own]) * signs for i, x in enumerate((X, Y))
        ]
    return scores


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_folds_fitted_at_once_match_separate_fits_on_the_host_and_the_device(model, device_path):
    fold = np.arange(60) % 3
    f, g = held_out(model, fold)
    expected = np.sort([correlations(f[fold == k], g[fold == k]) for k in range(3)], axis=0)
    for views in ((X, Y), (jnp.asarray(X), jnp.asarray(Y))):
        assert_allclose(np.sort(cross_validate(model, views, Z, groups=fold, folds=3), axis=0), expected, atol=2e-3)


@pytest.mark.parametrize(
    "folds",
    [model_selection.TimeSeriesSplit(3), model_selection.ShuffleSplit(12, random_state=0), model_selection.KFold(4)],
)
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_folds_from_moments_equal_refits(folds, place, device_path):
    x, y, z = map(np.float32, reference.views())
    x = np.c_[x, np.arange(len(x)) == 290].astype(np.float32)  # a column that some folds lack
    splits, expected = list(folds.split(x)), []
    for seen, new in splits:
        fitted = fit(PCCA(2, 0.1, splines=()), (x[seen], y[seen]), z[seen])
        expected.append(jaxcca.stats.correlation(*(fitted.transform(v[new], i, z[new]) for i, v in enumerate((x, y)))))
    for given in (folds, splits):
        assert_allclose(cross_validate(PCCA(2, 0.1), (place(x), place(y)), place(z), folds=given), expected, atol=1e-4)


def test_leave_one_out_pools_the_scores():
    expected = correlations(*held_out(CCA(1), np.arange(60), None))
    assert_allclose(cross_validate(CCA(1), (X, Y), folds=60).loc["pooled"], expected, atol=1e-5)
    assert_allclose(cross_validate(CCA(1), (X, Y), folds="loo", missing="mean").mean(), expected, atol=1e-5)
    assert cross_val_score(LinearCCA(), X, Y, cv=LeaveOneOut()).mean() == pytest.approx(expected[0], abs=0.1)
    assert choose_ridge(CCA(1), (X[:12], Y[:12]))[1].notna().all(axis=None)


def test_cross_validation_splits_z_with_the_rows_and_keeps_groups_whole():
    views, z = confounded_views(0, rows=600)
    assert cross_validate(CCA(1), views).mean()[1] > 0.5
    assert abs(cross_validate(PCCA(1), views, z).mean()[1]) < 0.12
    twins = [np.tile(v, (4, 1)) for v in np.random.default_rng(0).normal(size=(2, 60, 20))]
    assert cross_validate(CCA(1), twins, dependence="independent").mean()[1] > 0.5
    assert cross_validate(CCA(1), twins).mean()[1] < 0.35
    assert cross_validate(CCA(1), twins, groups=np.tile(np.arange(60), 4)).mean()[1] < 0.35


def test_folds_that_cannot_be_used_are_refused():
    for folds, message in [
        ([[0, 1, 999]], "row numbers"),
        ([], "folds is empty"),
        ([np.arange(60) > 0], "too few to hold some out"),
        ([([0, 1], [1, 2])], "trains on"),
        (model_selection.GroupKFold(), "groups="),
    ]:
        with pytest.raises(InputError, match=message):
            cross_validate(CCA(1), (X, Y), folds=folds)
    with pytest.raises(InputError, match="limit of 20,000"):
        cross_validate(CCA(1), noise(20_001, 2, 2), folds="loo")
