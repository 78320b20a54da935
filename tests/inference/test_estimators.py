import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import jaxcca
from jaxcca.estimators import DeepCCA, LinearCCA
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()
SAME_COLUMN = "its y is a column of its X, which fit refuses, since that gives a correlation of 1"
EXPECTED_FAILURES = {
    "check_sample_weights_shape": SAME_COLUMN,
    "check_sample_weights_not_overwritten": SAME_COLUMN,
    "check_sample_weight_equivalence_on_dense_data": (
        "it has more columns than rows, so a ridge is chosen on folds, which part a row's copies; and a deep model "
        "draws its batches at random"
    ),
    "check_sample_weight_equivalence_on_sparse_data": "it asks for agreement to 1e-7, and sparse rows are float32",
}


@pytest.mark.parametrize(
    "estimator", [LinearCCA(), DeepCCA(model="dcca-ey", hidden=(), epochs=1)], ids=["linear", "deep"]
)
def test_scikit_learns_own_checks(estimator):
    results = check_estimator(estimator, on_skip=None, expected_failed_checks=EXPECTED_FAILURES)  # raises on any other
    not_passed = {result["check_name"] for result in results if result["status"] != "passed"}
    assert not_passed - {"check_array_api_input"} == set(EXPECTED_FAILURES)
    assert "check_sample_weights_list" in {result["check_name"] for result in results}
    assert {"check_transformer_general", "check_fit_idempotent"} <= {result["check_name"] for result in results}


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
