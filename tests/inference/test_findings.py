"""What linear models report is what its definition says: weights, loadings, predictions and the order of components."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcca
from jaxcca import (
    CCA,
    GCCA,
    KCCA,
    PCCA,
    PLS,
    SGCCA,
    InputError,
    JaxccaWarning,
    SparseCCA,
    fit,
)
from jaxcca.estimators import LinearCCA
from jaxcca.inference import cross_validate, permutation_test
from tests import reference
from tests.inference.studies import (
    correlations,
    wide,
)
from tests.reference import assert_same_columns

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


@pytest.mark.parametrize("model", [PLS(10), CCA(10, 30.0), GCCA(10, 30.0), SparseCCA(10), SGCCA(10, keep=20)], ids=str)
def test_the_first_component_is_the_factor_however_many_are_asked_for(model):
    views, factor = wide(0)
    scores = fit(model, views).transform(views[0])
    assert abs(np.corrcoef(scores[:, 0], factor)[0, 1]) > 0.9
    assert_allclose(scores[:, :1], fit(model.replace(n_components=1), views).transform(views[0]), atol=1e-4)


@pytest.mark.parametrize("model", [PLS(2), SparseCCA(2, 0.6), SGCCA(2, keep=3), GCCA(2, 0.1, partial=True)], ids=str)
def test_a_fit_given_z_is_the_fit_of_the_residuals(model):
    rests = [reference.residuals(own, Z) for own in (X, Y)]
    expected = fit(model.replace(partial=None), rests)
    assert_allclose(fit(model, (X, Y), Z).transform(X, given=Z), expected.transform(rests[0]), atol=1e-4)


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


@pytest.mark.parametrize(
    ("model", "rows"), [(PCCA(2, 0.3), 300), (PCCA(2, 0.3), 20), (SparseCCA(2), 300)], ids=["tall", "wide", "sparse"]
)
def test_loadings_are_correlations_under_the_users_names(model, rows, tmp_path):
    x, y, z = reference.views(rows, (30, 5, 2))
    z = z if model.needs_given else None
    jaxcca.save(tmp_path, fit(model, (pd.DataFrame(x).add_prefix("gene"), y), z))
    summary = (fitted := jaxcca.load(tmp_path)).summary()
    rest, (f, g) = (
        x if z is None else reference.residuals(x, z),
        (fitted.transform(v, i, z) for i, v in enumerate((x, y))),
    )
    assert_allclose(summary.loadings(0), np.corrcoef(rest.T, f.T)[:30, 30:], atol=1e-5)
    assert_allclose(summary.cross_loadings(0), cross := np.corrcoef(rest.T, g.T)[:30, 30:], atol=1e-5)
    assert_allclose(summary.variance.loc["view 0: redundancy"], np.square(cross).mean(0), atol=1e-5)
    assert_allclose(
        summary.weights(0, standardized=True), summary.weights(0).mul(rest.std(0, ddof=1), axis=0), atol=1e-6
    )
    assert "gene" in repr(summary)
    assert "<th>gene" in summary._repr_html_()
    with pytest.raises(InputError, match="permutation_test"):
        _ = summary.tests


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


def test_copies_of_a_candidate_count_as_one():
    vectors = np.repeat(X[:20], 5, axis=0)
    assert_array_equal(jaxcca.retrieval.ranks(vectors, vectors), 1)
    assert_array_equal(jaxcca.retrieval.ranks(X[:4], np.ones((4, X.shape[1]))), [1, 2, 3, 4])
