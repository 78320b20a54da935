"""Rows whose Z a fit has not seen, and rows that are alone in their level."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.quality import confounded
from jaxcca import DPCCA, PCCA, InputError, JaxccaWarning, SparseCCA, fit, inference
from tests.confounds.studies import AGE, SIZE, VIEWS, Z, moved_by, noise

pytestmark = pytest.mark.tiny


RNG = np.random.default_rng(0)
SITE, SITE_AGE = np.arange(960) % 12, RNG.normal(size=960)
OFFSETS, SIGNAL = 4 * RNG.normal(size=(12, 4))[SITE] + SITE_AGE[:, None], RNG.normal(size=(960, 1)) * [1, 0, 0, 0]
X, Y = OFFSETS + SIGNAL + RNG.normal(size=(2, 960, 4))  # the true correlation is 0.5
NEW = np.isin(SITE, (2, 5, 11))
FORMS = {
    "labels": pd.DataFrame({"age": SITE_AGE, "site": [f"site {i}" for i in SITE]}),
    "indicators": np.c_[SITE_AGE, np.eye(12)[SITE]],
    "numbers": pd.DataFrame({"age": SITE_AGE, "site": SITE}),
}


@pytest.mark.parametrize("model", [PCCA(1), DPCCA(1, invariance=0.0)], ids=["pcca", "dpcca"])
@pytest.mark.parametrize("form", FORMS)
def test_new_sites_get_offsets_from_their_own_rows(form, model):
    z = FORMS[form]
    fitted = fit(model, (X[~NEW], Y[~NEW]), z[~NEW])
    f, g = fitted.transform(X, 0, z), fitted.transform(Y, 1, z)
    assert confounded.correlations(f[NEW], g[NEW])[0] == pytest.approx(0.5, abs=0.1)
    assert_allclose(pd.Series(f[NEW, 0]).groupby(SITE[NEW]).mean(), 0, atol=1e-4)
    assert_allclose(f[~NEW], fitted.transform(X[~NEW], 0, z[~NEW]), atol=1e-5)
    assert inference.leak(fitted, (X[NEW], Y[NEW]), z[NEW])["leak given Z"][1] < 0.05
    assert_allclose(jax.jit(lambda x: fitted.transform(x, 0, z))(X), f, atol=1e-3)


@pytest.mark.parametrize("form", ["labels", "numbers"])
def test_too_few_rows_of_a_new_site_stop(form):
    z = FORMS[form]
    fitted = fit(PCCA(1), (X[~NEW], Y[~NEW]), z[~NEW])
    with pytest.raises(InputError, match=r"not seen in fit, in 9 row.*at least 10"):
        fitted.transform(X[:108], 0, z[:108])


@pytest.mark.parametrize("model", [PCCA(1), SparseCCA(1, keep=2)], ids=["pcca", "sparse"])
def test_folds_leave_out_sites_that_are_in_z(model):
    z, expected = FORMS["labels"], []
    for held in (folds := [np.flatnonzero(fold == SITE % 3) for fold in range(3)]):
        seen = np.setdiff1d(np.arange(960), held)
        fitted = fit(model, (X[seen], Y[seen]), z.iloc[seen])
        expected.append(
            confounded.correlations(*(fitted.transform(v[held], i, z.iloc[held]) for i, v in enumerate((X, Y))))
        )
    for form in ("labels", "indicators"):
        assert_allclose(inference.cross_validate(model, (X, Y), FORMS[form], folds=folds), expected, atol=1e-4)
    assert np.mean(expected) == pytest.approx(0.5, abs=0.07)
    assert len(inference.cross_validate(model, (X, Y), z, folds="loo", groups=SITE)) == 12
    assert "12 groups" in fit(model, (X, Y), z, groups=SITE).summary().held_out_method


def test_a_new_age_in_years_is_no_new_level():
    years = SITE[:, None] + 20
    views = X - OFFSETS + np.square(years - 25) / 5, Y - OFFSETS + np.square(years - 25) / 5
    fitted = fit(PCCA(1), [x[~NEW] for x in views], years[~NEW])
    assert_allclose(fitted.transform(views[0][:12], 0, years[:12]), fitted.transform(views[0], 0, years)[:12])


def test_a_column_that_the_terms_leave_out_may_have_new_levels():
    fitted = fit(PCCA(1, terms="age"), VIEWS, Z)
    assert_allclose(fitted.transform(VIEWS[0][:3], 0, Z[:3].assign(sex="x")), fitted.transform(VIEWS[0][:3], 0, Z[:3]))


@pytest.mark.parametrize("terms", [None, "site*dose"])
def test_a_new_site_gets_the_common_slope(terms):
    site, dose = Z["site"].to_numpy(), Z["dose"].to_numpy()
    views = [x + (np.array([1, 3, 1, 3, 1, 3, 1, 3, 2])[site] * dose)[:, None] for x in noise(SIZE, 1, 1)]
    z, new = pd.DataFrame({"site": [f"site {own}" for own in site], "dose": dose}), site == 8
    fitted = fit(PCCA(1, terms=terms), [x[~new] for x in views], z[~new])
    assert fitted.correlations[0] < 0.1
    assert abs(np.corrcoef(fitted.transform(views[0][new], 0, z[new])[:, 0], dose[new])[0, 1]) < 0.25
    assert abs(inference.cross_validate(PCCA(1, terms=terms), views, z, folds=[np.flatnonzero(new)])[1][0]) < 0.25


def test_predict_leaves_out_only_the_rows_of_a_new_site():
    fitted, z = fit(PCCA(1, splines=()), VIEWS, Z), Z[:208].copy()
    z.loc[:2, "sex"] = "unknown"
    with pytest.warns(JaxccaWarning, match="3 row"):
        predicted = fitted.predict(VIEWS[0][:208], 0, z)
    assert np.isnan(predicted[:3]).all()
    assert_allclose(predicted[3:], fitted.predict(VIEWS[0][3:208], 0, Z[3:208]))
    with pytest.raises(InputError, match="not seen in fit"):
        fitted.predict(VIEWS[0][:3], 0, z[:3])


def test_a_new_row_whose_confound_runs_on_past_the_curve_stops():
    rng = np.random.default_rng(0)
    z = np.r_[rng.uniform(-2, 2, 600), 2.05, 7][:, None]
    x, y = z**2 + 0.3 * rng.normal(size=(2, len(z), 1))
    fitted = fit(PCCA(1), (x[:600], y[:600]), z[:600])
    assert abs(fitted.transform(x[:601], 0, z[:601])).max() < 5
    with pytest.raises(InputError, match=r"past the training rows in row\(s\) \[601\]"):
        fitted.transform(x, 0, z)


@pytest.mark.parametrize("model", [PCCA(1), jaxcca.InvariantCCA(1)], ids=["pcca", "invariant"])
def test_a_saved_model_holds_nothing_of_a_row_that_is_alone_in_its_level(model, tmp_path):
    z = pd.DataFrame({"site": ["alone", *Z["sex"][1:100]], "age": AGE[:100]})
    predictions = []
    for first in (0.0, 9.0):
        x, y = (np.vstack([np.full(view.shape[1], first), view[1:]]) for view in moved_by(AGE[:100]))
        jaxcca.save(tmp_path, fit(model, (x, y), z))
        fitted = jaxcca.load(tmp_path)
        predictions.append([fitted.predict(np.ones((2, view.shape[1])), i, z[:2]) for i, view in enumerate((x, y))])
        assert_allclose(fitted.transform(x, 0, z)[0], 0, atol=1e-5)
    assert_allclose(*map(np.hstack, predictions), atol=1e-9)


def test_a_number_that_one_row_has_for_a_level_is_not_saved(tmp_path):
    fitted = fit(PCCA(1, terms="C(site)"), VIEWS, Z.assign(site=[11, *Z["site"][1:]]))
    with pytest.raises(InputError, match=r"'site'.*give the row away.*category"):
        jaxcca.save(tmp_path, fitted)
