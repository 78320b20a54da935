"""GCCA, against generalised eigenproblems, with whole and with missing rows."""

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import GCCA, InputError, JaxccaWarning, fit
from tests import reference
from tests.linear.helpers import standard
from tests.reference import assert_same_columns

X, Y, Z = reference.views()
THREE = X, Y, Z + 0.3 * X[:, :3]


@pytest.mark.parametrize("form", ["shared", "pairwise"])
def test_gcca_of_two_views_is_cca(form):
    assert_allclose(fit(GCCA(4, form=form), (X, Y)).correlations, reference.correlations(X, Y)[:4], atol=1e-6)


@pytest.mark.parametrize(("ridge", "weights"), [(0.0, (1, 1, 1)), (0.3, (1, 4, 0.5))])
def test_pairwise_gcca_solves_the_generalised_eigenproblem(ridge, weights):
    views, owner = [standard(v) for v in THREE], np.repeat(range(3), [6, 5, 3])
    joint, same, root = np.cov(np.hstack(views).T), owner[:, None] == owner, np.sqrt(weights)[owner]
    vectors = scipy.linalg.eigh(joint * ~same * np.outer(root, root), joint * same + ridge * np.eye(14))[1][:, -2:]
    ours = fit(GCCA(2, ridge, "pairwise", weights), THREE)
    pure = jaxcca.linear.gcca(views, 2, ridge)
    for i, view in enumerate(views):
        assert_same_columns(ours.transform(THREE[i], i), view @ vectors[owner == i])
        if not ridge:
            assert_same_columns(view @ np.asarray(pure[i]), view @ vectors[owner == i])


@pytest.mark.parametrize(("ridge", "share"), [(0.0, 0.0), (0.2, 0.0), (0.0, 0.3)])
def test_shared_gcca_matches_the_sum_of_projections(ridge, share):
    present, weights = np.random.default_rng(0).random((3, 300)) >= share, np.array([1, 3, 0.5])
    filled = [np.where(has[:, None], (v - v[has].mean(0)), 0) for v, has in zip(THREE, present, strict=True)]
    filled = [standard(v) for v in filled]
    solvers = [np.linalg.solve(v.T @ v + ridge * 299 * np.eye(v.shape[1]), v.T) for v in filled]
    total = sum(w * v @ solver for w, v, solver in zip(weights, filled, solvers, strict=True))
    target = scipy.linalg.eigh(total, np.diag(np.maximum(weights @ present, 1e-9)))[1][:, -2:]
    gappy = [np.where(has[:, None], v, np.nan) for v, has in zip(THREE, present, strict=True)]
    ours = fit(GCCA(2, ridge, weights=tuple(weights)), gappy)
    for i, has in enumerate(present):
        scores = ours.transform(THREE[i][has], i)
        assert_same_columns(scores, (filled[i] @ solvers[i] @ target)[has])
        assert_allclose(scores.std(0, ddof=1), 1, atol=1e-5)


def test_many_views_predict_a_named_view():
    fitted = fit(GCCA(3), THREE)
    assert_allclose(fitted.predict(THREE[2], 2, to=1), Y - reference.residuals(Y, THREE[2]), atol=1e-6)
    with pytest.raises(InputError, match="to=None"):
        fitted.predict(X)


def test_missing_rows_must_be_whole_and_leave_the_views_linked():
    x, y = X.copy(), Y.copy()
    x[:150], y[150:] = np.nan, np.nan
    with pytest.raises(InputError, match="view 1 is not linked"):
        fit(GCCA(2), (x, y))
    x[200, 3] = np.nan
    with pytest.raises(InputError, match="view 0 holds NaN in row 200, column 3"):
        fit(GCCA(2), (x, Y))


def test_gcca_of_text_with_missing_sentences():
    source, target = reference.corpus(500)
    third = [None if i % 3 else sentence[::-1] for i, sentence in enumerate(source)]
    fitted = fit(GCCA(30), (source, target, third))
    queries, answers = reference.corpus(50, seed=1)
    ranks = jaxcca.retrieval.ranks(fitted.embed([q[::-1] for q in queries], 2), fitted.embed(answers, 1))
    assert jaxcca.metrics.recall_at_k(ranks) > 0.9


def test_too_few_rows():
    x, y, z = reference.views(21, (15, 6, 1))
    with pytest.warns(JaxccaWarning, match="forced"):
        fit(GCCA(2, 0.0), (x, y, z[:, [0, 0]] + y[:, :2]))
