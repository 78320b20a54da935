"""The estimators for scikit-learn."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcca
from jaxcca.estimators import DeepCCA, LinearCCA
from tests import reference
from tests.inference.studies import check_scikit_learn

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


def test_scikit_learns_own_checks():
    check_scikit_learn(LinearCCA())


def test_a_deep_estimator_gives_what_fit_does():
    """The simulations put it through all of scikit-learn's checks, each of which compiles for rows of its own."""
    x = sparse.csr_array(X[:40])
    estimator = DeepCCA(model="dcca-ey", hidden=(), epochs=1, seed=3).fit(x, Y[:40, 0])
    fitted = jaxcca.fit(jaxcca.DCCAEY(1, hidden=()), (x, Y[:40, 0]), epochs=1, seed=3)
    assert_allclose(estimator.transform(x), fitted.transform(x))
    assert_allclose(estimator.predict(x), fitted.predict(x)[:, 0])


def test_a_closed_form_is_no_deep_estimator():
    with pytest.raises(ValueError, match="use LinearCCA"):
        DeepCCA(model="cca").fit(*reference.views()[:2])


def test_z_is_routed_through_a_pipeline_and_a_search():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), LinearCCA(2)).set_output(transform="pandas")
        search = GridSearchCV(pipeline, {"linearcca__ridge": [0.0, 100.0]}, cv=KFold(2)).fit(X, Y, given=Z)
        scores = search.best_estimator_.transform(X, given=Z)
    assert list(scores.columns) == ["linearcca0", "linearcca1"]
    assert_allclose(np.corrcoef(scores.T, Z.T)[:2, 2:], 0, atol=1e-5)
    fitted = jaxcca.fit(jaxcca.PCCA(2), (X[150:], Y[150:]), Z[150:])
    expected = jaxcca.stats.correlation(*(fitted.transform(v[:150], i, Z[:150]) for i, v in enumerate((X, Y))))
    assert_allclose(search.cv_results_["split0_test_score"][0], expected.mean(), atol=1e-5)


def test_frames_in_different_orders_are_refused():
    with pytest.raises(ValueError, match="indexes differ"):
        LinearCCA().fit(pd.DataFrame(X), pd.DataFrame(Y)[::-1])
