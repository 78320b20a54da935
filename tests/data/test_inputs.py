"""The forms that views and Z may have, how their rows and columns are matched, and the mistakes that are refused."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from jaxcca import CCA, DPCCA, PCCA, InputError, fit
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()
EXPECTED = reference.correlations(X, Y, Z)[:2]
FX, FY, FZ = pd.DataFrame(X, columns=list("abcdef")), pd.DataFrame(Y), pd.DataFrame(Z)


def spoiled(x, value):
    x = x.copy()
    x[17, 2] = value
    return x


@pytest.mark.parametrize(
    "form", [jnp.asarray, np.ndarray.tolist, pd.DataFrame, lambda x: pd.DataFrame(x, dtype="Float64")]
)
def test_every_form_of_table(form):
    assert_allclose(fit(PCCA(2), (form(X), form(Y)), form(Z)).correlations, EXPECTED, atol=1e-5)


@pytest.mark.parametrize("z", [Z[:, 0], FZ[0], Z[:, 0] > 0, sparse.csr_array(Z[:, :1])])
def test_a_single_column_of_z(z):
    column = np.asarray(z.toarray() if sparse.issparse(z) else z, float).reshape(-1, 1)
    assert_allclose(fit(PCCA(2), (X, Y), z).correlations, reference.correlations(X, Y, column)[:2], atol=1e-5)


@pytest.mark.parametrize("model", [PCCA(2), DPCCA(2)], ids=["pcca", "dpcca"])
@pytest.mark.parametrize(
    ("views", "z", "message"),
    [
        ((X, Y[:299]), Z, "view 0 has 300, view 1 has 299"),
        ((X, Y), Z[:1], "view 1 has 300, Z has 1"),
        ((X, spoiled(Y, np.nan)), Z, "view 1 holds NaN in row 17, column 2"),
        ((X, Y), spoiled(Z, -np.inf), "Z holds infinity in row 17, column 2"),
        ((sparse.csr_array(spoiled(X, np.nan)), Y), Z, "view 0 holds NaN in row 17, column 2"),
        ((np.ma.masked_equal(spoiled(X, -99), -99), Y), Z, "NaN in row 17"),
        ((pd.DataFrame(spoiled(X, np.nan), columns=FX.columns).astype("Float64"), Y), Z, r"column 2 \('c'\)"),
        ((FX.assign(site="north"), Y), Z, "'north' in row 0, column 'site'"),
        ((FX.assign(day=pd.Timestamp(0)), Y), Z, "column 'day'"),
        ((X * 1j, Y), Z, "real numbers"),
        ((X, Y), Z[:, 0].astype(str), "written as text"),
        ((X, Y), FZ.astype(str), "300 different labels"),
        ((X[:1], Y[:1]), Z[:1], "at least 2"),
        ((X[:0], Y[:0]), Z[:0], "no rows"),
        ((X, Y, Y), Z, "two views"),
        (X, Z, r"\(x, y\)"),
        (("a.csv", "b.csv"), Z, "is a str"),
        ((FX, FY[::-1]), Z, "indexes"),
        ((FX, FY.set_axis(range(1, 301))), FZ, "indexes"),
        ((np.ones((300, 2)), Y), Z, "rank"),
    ],
)
def test_mistakes(model, views, z, message):
    with pytest.raises(InputError, match=message):
        fit(model, views, z)


def test_a_closed_form_does_not_guess_how_to_flatten():
    with pytest.raises(InputError, match=r"shape \(2, 3\); reshape"):
        fit(CCA(2), (X.reshape(300, 2, 3), Y))


def test_frames_are_aligned_by_index():
    fitted = fit(PCCA(2), (FX, FY.sample(frac=1, random_state=0)), FZ[::-1])
    assert_allclose(fitted.correlations, EXPECTED, atol=1e-5)
    assert_allclose(fitted.transform(FX, given=FZ[::-1]), fitted.transform(X, given=Z))


def test_columns_are_matched_by_name():
    fitted = fit(CCA(2), (FX, FY))
    assert_allclose(fitted.transform(FX[list("fedcba")]), fitted.transform(X))
    assert_allclose(fitted.transform(FX.iloc[3][::-1]), fitted.transform(X)[3], atol=1e-6)
    with pytest.raises(InputError, match=r"lacks the columns \['a'\]"):
        fitted.transform(FX.rename(columns={"a": "z"}))


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (Y, {}, "5 columns, but had 6"),
        (X, {"view": 2}, "view=2"),
        (X, {"given": Z}, "would ignore Z"),
        (spoiled(X, np.nan), {}, "row 17"),
        (spoiled(X, 1e300), {}, "row 17 .* overflows"),
        (["a sentence"], {}, "fitted on numbers"),
    ],
)
def test_mistakes_in_transform(x, options, message):
    with pytest.raises(InputError, match=message):
        fit(CCA(2), (X, Y)).transform(x, **options)
