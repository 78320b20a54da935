"""Findings that hold: tests at their stated rate, intervals that cover, and components in a fixed order."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import LeaveOneOut, cross_val_score

import jaxcca
from benchmarks.quality.calibration import INTERVALS, TESTS
from jaxcca import CCA, DCCANOI, GCCA, KCCA, PCCA, PLS, SGCCA, InputError, JaxccaWarning, SparseCCA, fit
from jaxcca._core.batch import Rows
from jaxcca.estimators import LinearCCA
from jaxcca.inference import bootstrap, choose_ridge, cross_validate, flips, permutation_test, stability, tune
from jaxcca.inference.dependence import Dependence
from tests import reference
from tests.reference import assert_same_columns

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


def wide(seed, signal=1.0):
    rng = np.random.default_rng(seed)
    shared = rng.normal(size=(60, 1))
    loads = [signal * (np.arange(width) < count) for width, count in ((500, 50), (30, 10))]
    return [shared * own + rng.normal(size=(60, len(own))) for own in loads], shared[:, 0]


@pytest.mark.parametrize(
    "name", ["blocks", "whole blocks", "pairs", "ridge, blocks", "tuned", "sparse", "several blocks, a design"]
)
def test_a_true_null_is_seldom_rejected_and_a_false_one_often(name):
    design = TESTS[name]
    assert 0.35 < np.mean(p := [design.p(seed, 0) for seed in range(60)]) < 0.65
    assert np.mean(np.less_equal(p, 0.05)) <= 0.12
    assert np.mean([design.p(seed, 1.5 * design.signal) <= 0.05 for seed in range(10)]) >= 0.7


@pytest.mark.parametrize("seed", range(12))
def test_residuals_of_different_groups_are_uncorrelated_so_that_they_may_flip(seed):
    rng = np.random.default_rng(seed)
    family = rng.permutation(np.repeat(np.arange(24), 3))
    z = np.c_[rng.normal(size=(72, 2)), rng.normal(size=24)[family]]
    (null,) = flips.nulls(Rows((np.eye(72),), z), Dependence(72, family, family % 2))
    (turn,), dof = null.residuals()
    covariance = turn @ (np.eye(72) + 4 * np.equal.outer(family, family)) @ turn.T
    assert_allclose(turn @ np.c_[z, family % 2], 0, atol=1e-9)
    assert np.linalg.matrix_rank(turn, 1e-6) == dof > 5
    codes, expand = null.draws(5, 1, rng)
    for (signs,) in expand(codes):
        assert_allclose(covariance * np.outer(signs, signs), covariance, atol=1e-9)
        assert (pd.Series(signs).groupby(family).nunique() == 1).all()


def test_p_is_the_share_of_all_permutations_that_are_as_extreme():
    x, y, orders = X[:6, :2], Y[:6, :2], np.array(list(itertools.permutations(range(6))))
    strengths = np.array([np.linalg.norm(np.corrcoef(x.T, y[own].T)[:2, 2:], 2) for own in orders])
    found = permutation_test(PLS(1), (x, y), permutations=orders).table["p"][1]
    assert found == pytest.approx(np.mean(strengths >= strengths[0]), abs=0.01)


@pytest.mark.parametrize(
    ("model", "views", "options", "message"),
    [
        (PCCA(1), (X, Y), {"given": Z, "permutations": [np.arange(60)[::-1]]}, "no valid test.*blocks="),
        (CCA(1), (X, Y[np.arange(60) // 10]), {"blocks": np.arange(60) // 10}, "no valid test"),
        (SGCCA(1, np.eye(4, k=1) + np.eye(4, k=-1)), (X, Y, Z, Z), {}, "no valid test.*not linked"),
        (CCA(1), (X, Y), {"permutations": [np.zeros(60)]}, "every row number once"),
        (CCA(1), (X, Y), {"permutations": 10**9}, "at most 1,000,000"),
        (CCA(1, (0, 1.0)), wide(0)[0], {}, "forced"),
    ],
)
def test_a_design_with_no_valid_test_is_refused(model, views, options, message):
    with pytest.raises(InputError, match=message):
        permutation_test(model, views, **options)


def test_a_tuned_ridge_finds_a_strong_factor_and_its_record_is_saved(tmp_path):
    for seed in range(3):
        model = choose_ridge(CCA(5), views := wide(seed)[0])[0]
        p = permutation_test(model, views, permutations=99).table["p"]
        assert p[1] == 0.01 < p[3]
    jaxcca.save(tmp_path, fit(model, views))
    assert "among 9 settings" in repr(permutation_test(jaxcca.load(tmp_path).model, views, permutations=19))
    assert "among" not in repr(permutation_test(model.replace(ridge=7.0), views, permutations=19))


@pytest.mark.parametrize("model", [PLS(10), CCA(10, 30.0), GCCA(10, 30.0), SparseCCA(10), SGCCA(10, keep=20)], ids=str)
def test_the_first_component_is_the_factor_however_many_are_asked_for(model):
    views, factor = wide(0)
    scores = fit(model, views).transform(views[0])
    assert abs(np.corrcoef(scores[:, 0], factor)[0, 1]) > 0.9
    assert_allclose(scores[:, :1], fit(model.replace(n_components=1), views).transform(views[0]), atol=1e-4)


@pytest.mark.parametrize(("name", "signal"), [("plain", 0.577), ("plain", 0), ("whole blocks", 1.0)])
def test_an_interval_covers_the_true_correlation(name, signal):
    design = INTERVALS[name][0]
    (low, high), truth = np.transpose([design.interval(seed, signal) for seed in range(50)]), design.truth(signal)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.88
    assert np.mean(high - low) < (0.32 if signal else 0.5)


def test_gcca_removes_z_unless_it_is_to_be_a_view():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 1))
    views = [4 * z + rng.normal(size=(500, 3)) for _ in range(3)]
    assert fit(GCCA(1, partial=False), views, z).correlations[0] > 0.9
    assert fit(GCCA(1), views, z).correlations[0] < 0.15
    views[2][::3] = np.nan
    assert fit(GCCA(1, partial=True), views, z).correlations[0] < 0.15
    assert abs(cross_validate(GCCA(1, partial=True), views, z).mean()[1]) < 0.15


MODELS = [PCCA(2, (1.0, 0.01)), PCCA(2, pca=(4, None)), PLS(2), SparseCCA(2, 0.6), SGCCA(2, keep=3)]


@pytest.mark.parametrize("model", [*MODELS[2:], GCCA(2, 0.1, partial=True)], ids=str)
def test_a_fit_given_z_is_the_fit_of_the_residuals(model):
    rests = [reference.residuals(own, Z) for own in (X, Y)]
    expected = fit(model.replace(partial=None), rests)
    assert_allclose(fit(model, (X, Y), Z).transform(X, given=Z), expected.transform(rests[0]), atol=1e-4)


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


def correlations(f, g):
    return [np.corrcoef(a, b)[0, 1] for a, b in zip(f.T, g.T, strict=True)]


@pytest.mark.parametrize("model", MODELS, ids=str)
def test_folds_fitted_at_once_match_separate_fits_on_the_host_and_the_device(model, device_path):
    fold = np.arange(60) % 3
    f, g = held_out(model, fold)
    expected = np.sort([correlations(f[fold == k], g[fold == k]) for k in range(3)], axis=0)
    for views in ((X, Y), (jnp.asarray(X), jnp.asarray(Y))):
        assert_allclose(np.sort(cross_validate(model, views, Z, groups=fold, folds=3), axis=0), expected, atol=2e-3)


def test_leave_one_out_pools_the_scores():
    expected = correlations(*held_out(CCA(1), np.arange(60), None))
    assert_allclose(cross_validate(CCA(1), (X, Y), folds=60).loc["pooled"], expected, atol=1e-5)
    assert_allclose(cross_validate(CCA(1), (X, Y), folds="loo", missing="mean").mean(), expected, atol=1e-5)
    assert cross_val_score(LinearCCA(), X, Y, cv=LeaveOneOut()).mean() == pytest.approx(expected[0], abs=0.1)
    assert choose_ridge(CCA(1), (X[:12], Y[:12]))[1].notna().all(axis=None)


def test_each_views_ridge_and_pca_match_their_definitions():
    r = np.corrcoef(X.T, Y.T)
    a = np.linalg.solve(r[:6, :6] + np.eye(6), r[:6, 6:]) @ np.linalg.solve(r[6:, 6:] + 0.01 * np.eye(5), r[6:, :6])
    values, vectors = np.linalg.eig(a)
    found = fit(CCA(1, (1.0, 0.01)), (X, Y)).summary().weights(0, standardized=True)[1]
    assert abs(found @ vectors[:, values.argmax()].real) == pytest.approx(np.linalg.norm(found))
    leading = np.linalg.svd((X - X.mean(0)) / X.std(0), full_matrices=False)[0][:, :3]
    assert_allclose(fit(CCA(3, pca=(3, None)), (X, Y)).correlations, reference.correlations(leading, Y), atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_weights_meet_their_bound_or_their_count(seed):
    views, rng = wide(seed)[0], np.random.default_rng(seed)
    weights = fit(SparseCCA(2, bound := rng.uniform(0.06, 0.4)), views).summary().weights(0, standardized=True)
    assert_allclose(weights.abs().sum() / np.linalg.norm(weights, axis=0), bound * 500**0.5, rtol=1e-4)
    for model in (SparseCCA(2, keep=((20, 3), None)), SGCCA(2, keep=((20, 3), None))):
        summary = fit(model, views).summary()
        assert [list((summary.selected(view) != 0).sum()) for view in (0, 1)] == [[20, 3], [30, 30]]


def test_many_components_of_sparse_views_are_as_strong_as_those_found_one_at_a_time():
    x, y = (sparse.random_array((400, 300), density=0.05, rng=0, format="csr")[:, k::2] for k in (0, 1))
    together, apart = (fit(SparseCCA(count), (x, y + x)).correlations[:32].mean() for count in (40, 32))
    assert together == pytest.approx(apart, abs=0.02)


def test_stability_parts_the_factors_columns_from_the_rest():
    views = dict(zip("ab", wide(0, 1.5)[0], strict=True))
    shares = stability(SparseCCA(1, keep=(50, 10)), views, draws=20)
    assert shares[0][1][:50].mean() > 0.8 > 0.05 > shares[0][1][50:].mean()
    assert (shares[1].index.name, shares[1][1].sum()) == ("b", pytest.approx(10))
    assert tune(SparseCCA(1), views, grid={"keep": [(2, 2), (50, 10)]})[0].keep == (50, 10)
    with pytest.raises(InputError, match="keeps every column"):
        stability(PLS(1), views)


def test_draws_on_the_device_match_those_on_the_host(device_path):
    views = [own.astype(np.float32) for own in (X, Y)]
    found, expected = (bootstrap(PLS(2), own, Z, draws=10) for own in (list(map(jnp.asarray, views)), views))
    assert_allclose(
        pd.concat([found.correlations, *found.loadings]),
        pd.concat([expected.correlations, *expected.loadings]),
        atol=1e-4,
    )


def test_several_views_predict_by_least_squares_on_their_scores():
    views = {"x": X, "y": Y, "w": (w := X[:, :2] + Y[:, :2] + Z[:, :2] ** 2)}
    fitted = fit(GCCA(2, 0.1, partial=True), views, Z)
    design = np.c_[np.ones(60), fitted.transform(X, "x", raw=True), fitted.transform(Y, "y", raw=True), Z]
    assert_allclose(fitted.predict({"y": Y, "x": X}, given=Z), design @ np.linalg.lstsq(design, w)[0], atol=1e-4)
    f, g = fitted.transform(X, "x", Z), fitted.transform(w, "w", Z)
    assert_allclose(fitted.summary().pairs.loc["x", "w"], correlations(f, g), atol=1e-5)


def test_a_design_leaves_out_the_views_that_it_does_not_link():
    views, star = (X, X + Z[:, :1], Z), [[0, 0, 1], [0, 0, 1], [1, 1, 0]]
    linked, full = (fit(GCCA(1, 0.1, design=own), views).summary().pairs[1] for own in (star, None))
    assert linked.iloc[1:].sum() > full.iloc[1:].sum()
    with pytest.raises(InputError, match="does not connect view 2"):
        fit(SGCCA(1, [[0, 1, 0], [1, 0, 0], [0, 0, 0]]), views)


def test_labels_are_a_view_and_are_classified_as_by_lda(tmp_path):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    kind = np.array(["low", "mid", "high"])[np.digitize(Y[:, 0], np.quantile(Y[:, 0], [1 / 3, 2 / 3]))]
    jaxcca.save(tmp_path, fit(CCA(2), {"x": X, "kind": list(kind)}))
    fitted = jaxcca.load(tmp_path)
    assert_allclose(fitted.correlations, reference.correlations(X, np.c_[kind == "low", kind == "mid"]), atol=1e-6)
    assert np.mean(fitted.classify(X) == LinearDiscriminantAnalysis().fit(X, kind).predict(X)) > 0.97
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(X, kind).predict_proba(X)
    for predict in (fitted.predict, jax.jit(fitted.predict), lambda x: fitted.predict({"x": x})):
        assert_allclose(predict(X), expected, atol=1e-4)
    mixed = fit(CCA(1), (X, pd.DataFrame({"kind": kind, "y": Y[:, 1]})))
    assert list(mixed.summary().loadings(1).index) == ["kind=high", "kind=low", "kind=mid", "y"]


def test_missing_cells_and_empty_columns(tmp_path):
    gappy = np.where(np.arange(360).reshape(60, 6) % 61 == 0, np.nan, X)
    filled, whole = np.where(np.isnan(gappy), np.nanmean(gappy, 0), X), ~np.isnan(gappy).any(1)
    with pytest.warns(JaxccaWarning, match="filled"):
        jaxcca.save(tmp_path, fit(CCA(2), (gappy, Y), missing="mean"))
    assert_allclose(
        jaxcca.load(tmp_path).transform(gappy[:3]), fit(CCA(2), (filled, Y)).transform(filled[:3]), atol=1e-5
    )
    for run in (cross_validate, lambda *given, groups, **more: permutation_test(*given, blocks=groups, **more).table):
        with pytest.warns(JaxccaWarning, match="6 of 60 rows.*dropped"):
            found = run(PCCA(1), (gappy, Y), Z, groups=np.arange(60) % 5, missing="drop")
        assert_allclose(found, run(PCCA(1), (X[whole], Y[whole]), Z[whole], groups=np.arange(60)[whole] % 5))
    masked = np.c_[X, np.full(60, np.nan)]
    for build in (lambda x: fit(CCA(2), (x, Y)), lambda x: LinearCCA(2).fit(x, Y), lambda x: fit(KCCA(2), (x, Y))):
        with pytest.warns(JaxccaWarning, match="no values"):
            assert_same_columns(build(masked).transform(masked), build(X).transform(X))
    assert_allclose(
        LinearCCA(2, 0.0).fit(sparse.csr_array(X), Y).correlations_, reference.correlations(X, Y)[:2], atol=1e-3
    )


def test_a_deep_model_of_four_rows_gets_a_warning():
    with pytest.warns(JaxccaWarning, match="any 4 rows"):
        fit(DCCANOI(1, hidden=(4,)), (X[:4], Y[:4]), epochs=0)
