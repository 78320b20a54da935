"""Levels of Z that a fit has not seen."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.quality import confounded
from jaxcca import DPCCA, PCCA, InputError, SparseCCA, fit, inference

pytestmark = pytest.mark.tiny

RNG = np.random.default_rng(0)
SITE, AGE = np.arange(960) % 12, RNG.normal(size=960)
OFFSETS, SIGNAL = 4 * RNG.normal(size=(12, 4))[SITE] + AGE[:, None], RNG.normal(size=(960, 1)) * [1, 0, 0, 0]
X, Y = OFFSETS + SIGNAL + RNG.normal(size=(2, 960, 4))  # the true correlation is 0.5
NEW = np.isin(SITE, (2, 5, 11))
FORMS = {
    "labels": pd.DataFrame({"age": AGE, "site": [f"site {i}" for i in SITE]}),
    "indicators": np.c_[AGE, np.eye(12)[SITE]],
    "numbers": pd.DataFrame({"age": AGE, "site": SITE}),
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


def test_impac_with_each_site_left_out(data_folder):
    """Each site has its own curve of age, which must not go wild on rows that a fit has not seen."""
    seen, new = confounded.impac(0)
    views, z = list(map(np.vstack, zip(seen[:2], new[:2], strict=True))), pd.concat([seen.z, new.z], ignore_index=True)
    by_site = inference.cross_validate(PCCA(4), views, z, folds="loo", groups=z["site"])
    training = fit(PCCA(4), views, z).correlations
    assert by_site.shape == (34, 4)
    for table in (by_site, inference.cross_validate(PCCA(4), views, z)):
        assert (table.mean() < training).all()
        assert (table.mean() > training - 0.2).all()


def test_a_new_age_in_years_is_no_new_level():
    years = SITE[:, None] + 20
    views = X - OFFSETS + np.square(years - 25) / 5, Y - OFFSETS + np.square(years - 25) / 5
    fitted = fit(PCCA(1), [x[~NEW] for x in views], years[~NEW])
    assert_allclose(fitted.transform(views[0][:12], 0, years[:12]), fitted.transform(views[0], 0, years)[:12])
