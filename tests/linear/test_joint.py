"""CCA, PCCA and PLS, against references in float64."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.cross_decomposition import PLSSVD

import jaxcca
from jaxcca import CCA, PCCA, PLS, InputError, JaxccaWarning, fit
from tests import reference
from tests.linear.helpers import standard
from tests.reference import H, assert_same_columns

X, Y, Z = reference.views()
LARGE = 2100  # rows, which is just enough for 260 columns to be tried in float32


@pytest.mark.parametrize("trouble", ["none", "offset", "twins", "late twins", "late and tiny", "late and huge"])
def test_large_views_are_right_whether_or_not_float32_products_suffice(trouble):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, LARGE, 130))
    y[:, :3] += x[:, :3] * [2, 1, 0.5]
    expected, x = reference.correlations(x, y)[:3], x + 1.7e9 * (trouble == "offset")
    if trouble == "twins":
        x[:, 0] = x[:, 5] + 1e-4 * x[:, 0]
    elif trouble.startswith("late"):  # the first rows look harmless
        late = np.arange(LARGE) > 1200
        shared = 1e4 * late * rng.normal(size=LARGE)
        x[:, 0] = x[:, 0] + shared if trouble == "late twins" else x[:, 0] * late
        x[:, 5] += shared * (trouble == "late twins")
        expected = reference.correlations(x, y)[:3]
        x[:, 0] *= {"late twins": 1, "late and tiny": 1e-30, "late and huge": 1e30}[trouble]
    assert_allclose(jaxcca.fit(jaxcca.CCA(3), (x, y)).correlations, expected, atol=2e-6)


@pytest.mark.parametrize("unit", [1e-30, 1e-21, 1e-13, 1e16, 1e19, 1e60])
def test_large_views_are_right_in_any_units(unit):
    x, y = np.random.default_rng(0).normal(size=(2, LARGE, 130))
    y[:, :3] += x[:, :3] * [2, 1, 0.5]
    fitted = jaxcca.fit(jaxcca.CCA(3), (x * np.resize([unit, 1], 130), y))
    assert_allclose(fitted.correlations, reference.correlations(x, y)[:3], atol=2e-6)


@pytest.mark.parametrize("form", [np.asarray, jax.numpy.asarray])
def test_components_that_share_nothing_are_still_white(form):
    x, y = H[:, [0, 1, 1, 2, 3]], np.c_[H[:, 0], H[:, 1] + H[:, 4], H[:, 5:8]]
    found = fit(CCA(3), (form(x), form(y)))
    assert_allclose(np.cov(found.transform(x).T), np.eye(3), atol=1e-6)
    assert_allclose(found.correlations, [0.5**0.5, 0, 0], atol=1e-7)
    assert_allclose(np.cov(found.transform(y, 1).T), np.eye(3), atol=1e-6)


def test_float64_detail_is_kept():
    times = 1.7e9 + np.arange(300.0)
    x, y = np.c_[times, X[:, 0]], np.c_[times - 1.7e9 + 30 * Y[:, 0], Y[:, 1]]
    result = fit(CCA(2), (x, y))
    assert_allclose(result.correlations, reference.correlations(x, y), atol=1e-5)
    assert_allclose(result.transform(x).std(0, ddof=1), 1, atol=1e-4)


def test_the_rank_is_reported_and_limits_the_components():
    x = np.c_[X[:, :2], X[:, 0], np.ones(300)]
    assert fit(CCA(2), (x, Y)).ranks == (2, 5)
    with pytest.raises(InputError, match="n_components <= 2"):
        fit(CCA(3), (x, Y))


@pytest.mark.parametrize("seed", range(3))
def test_signs_and_order_do_not_depend_on_the_order_of_rows(seed):
    order = np.random.default_rng(seed).permutation(300)
    assert_allclose(fit(CCA(5), (X[order], Y[order])).transform(X), fit(CCA(5), (X, Y)).transform(X), atol=1e-3)


def test_forced_correlations_warn_and_a_ridge_is_the_remedy():
    x, y, _ = reference.views(21, (15, 6, 1))
    with pytest.warns(JaxccaWarning, match="forced.*ridge"):
        assert fit(CCA(2, ridge=0.0), (x, y)).correlations[0] > 0.9999
    assert fit(CCA(2, ridge=0.5), (x, y)).correlations[0] < 0.999


def test_prediction_with_all_components_is_least_squares():
    assert_allclose(fit(CCA(5), (X, Y)).predict(X), Y - reference.residuals(Y, X), atol=1e-4)
    assert_allclose(fit(CCA(5), (X, Y)).predict(Y, view=1), X - reference.residuals(X, Y), atol=1e-4)
    partial = fit(PCCA(5), (X, Y), given=Z)
    assert_allclose(partial.predict(X, given=Z), Y - reference.residuals(Y, np.c_[X, Z]), atol=1e-4)


def ridge_scores(x, y, x_ridge, y_ridge, count):
    """Unit-variance scores of x from the generalised eigenproblem."""
    x, y = x - x.mean(0), y - y.mean(0)
    xx, yy, xy = x.T @ x + np.diag(x_ridge) * (len(x) - 1), y.T @ y + np.diag(y_ridge) * (len(x) - 1), x.T @ y
    scores = x @ scipy.linalg.eigh(xy @ np.linalg.solve(yy, xy.T), xx)[1][:, ::-1][:, :count]
    return scores / scores.std(0, ddof=1)


def assert_same_components(found, expected, tolerance):
    assert_allclose(np.abs(found.T @ expected).max(1) / (len(found) - 1), 1, atol=tolerance)


@pytest.mark.parametrize("ridge", [1e-3, 1.0, 1e3])
@pytest.mark.parametrize("rows", [300, 20])
def test_ridge_solves_the_generalised_eigenproblem(ridge, rows):
    x, y, _ = reference.views(rows, (30, 5, 1))
    expected = ridge_scores(x, y, ridge * x.var(0, ddof=1), ridge * y.var(0, ddof=1), 2)
    assert_same_components(fit(CCA(2, ridge=ridge), (x, y)).transform(x), expected, 1e-3)


@pytest.mark.parametrize("columns", [40, 1300], ids=["exact", "lanczos"])
@pytest.mark.parametrize("partial", [False, True])
def test_sparse_views_match_the_dense_reference(columns, partial):
    *dense, z = reference.views(2000, (columns, columns, 2))
    x, y = (np.where(v > 4, v, 0) for v in dense)
    result = fit(
        (PCCA if partial else CCA)(2, ridge=0.5), (sparse.csr_array(x), sparse.coo_matrix(y)), z if partial else None
    )
    rx, ry = (reference.residuals(v, z) if partial else v for v in (x, y))
    expected = ridge_scores(rx, ry, *(np.full(columns, 0.5 * v.var(0, ddof=1).mean()) for v in (rx, ry)), 2)
    assert_same_components(result.transform(sparse.csr_array(x), given=z if partial else None), expected, 1e-4)


def test_sparse_beside_dense_with_no_ridge():
    x = sparse.csr_array(np.c_[X * [1e-6, 1e6, 1, 1, 1, 1], X[:, 2], np.zeros(300), np.full(300, 0.1)])
    assert_allclose(fit(CCA(3, ridge=0), (x, Y + 1e9)).correlations, reference.correlations(X, Y)[:3], atol=1e-4)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_pls_matches_scikit_learn(form):
    x, y = standard(X), standard(Y)
    ours, (f, g) = fit(PLS(3), (form(x), form(y))), PLSSVD(3).fit_transform(X, Y)
    assert_same_columns(ours.transform(x), f)
    assert_same_columns(ours.transform(y, 1), g)
