"""Choosing settings by cross-validation: `tune`, `choose_ridge`, and the ridge that `fit` chooses."""

import numpy as np
import pandas as pd
import pytest

import jaxcca
from jaxcca import (
    CCA,
    PLS,
    InputError,
    SparseCCA,
    fit,
    inference,
    selection,
)
from jaxcca.inference import choose_ridge
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


@pytest.mark.parametrize(("scores", "winner"), [([0.1, 0.5, 0.5], 1), ([np.nan, -1.0], 1), ([0.3, np.nan], 0)])
def test_the_first_of_the_highest_scores_wins_and_nan_loses(scores, winner):
    assert selection.choose(scores) == winner


def test_the_chosen_ridge_is_better_on_new_rows():
    x, y, _ = reference.views(1040, (25, 25, 1))
    model, table = choose_ridge(CCA(2), (x[:40], y[:40]), ridges=[1e-4, 1.0])
    assert (model.ridge, table.shape) == (1.0, (2, 2))


def test_tuning_by_the_balanced_error_counts_each_label_alike():
    from sklearn.metrics import balanced_accuracy_score

    views = {
        "x": X,
        "kind": pd.Series(np.where(X[:, 0] + Y[:, 1] > np.quantile(X[:, 0] + Y[:, 1], 0.75), "rare", "usual")),
    }
    folds, keeps = [np.arange(fold, 60, 3) for fold in range(3)], [1, 6]
    model, table = inference.tune(SparseCCA(1), views, grid={"keep": keeps}, score="balanced_error", folds=folds)
    for keep in keeps:
        predicted = np.empty(60, object)
        for held in folds:
            seen = np.delete(X, held, 0), views["kind"].drop(held)
            predicted[held] = fit(SparseCCA(1, keep=keep), seen).classify(X[held])
        assert table["balanced error"][keep] == pytest.approx(1 - balanced_accuracy_score(views["kind"], predicted))
    assert model.keep == table["balanced error"].idxmin()


def test_a_ridge_is_chosen_where_correlations_of_one_are_forced():
    x, y, _ = reference.views(1040, (50, 25, 1))
    fitted = fit(CCA(1), (x[:40], y[:40]))
    assert f"cross-validation chose ridge={fitted.model.ridge:g}" in fitted.summary().title
    with pytest.warns(jaxcca.JaxccaWarning, match="forced"):
        without = fit(CCA(1, 0.0), (x[:40], y[:40]))
    new = [reference.correlations(model.transform(x[40:]), model.transform(y[40:], 1)) for model in (fitted, without)]
    assert new[0] > new[1] + 0.05


def test_copies_of_rows_do_not_hide_forced_correlations():
    x, y, _ = reference.views(40, (30, 25, 1))
    once, thrice = (fit(CCA(1), (np.tile(x, (times, 1)), np.tile(y, (times, 1)))) for times in (1, 3))
    assert thrice.model.ridge >= once.model.ridge / 10
    assert thrice.correlations[0] < 0.999
    assert fit(CCA(1), (np.tile(x[:, :5], (3, 1)), np.tile(y[:, :5], (3, 1)))).model.ridge is None


@pytest.mark.parametrize(
    ("model", "setting", "first_value"),
    [(CCA(1), "ridge", 0.001), (SparseCCA(1, 0.9), "bound", 0.1), (SparseCCA(1, keep=(2, None)), "keep", (5, None))],
)
def test_the_default_grid_is_of_the_setting_that_the_model_uses(model, setting, first_value):
    _, table = inference.tune(model, (X, Y), folds=2)
    assert (table.index.name, table.index[0]) == (setting, first_value)


def test_what_cannot_be_tuned_is_refused():
    for call, message in [
        (lambda: inference.tune(PLS(1), (X, Y)), "no ridge or sparsity"),
        (lambda: inference.tune(CCA(1), (X, Y), grid={"n_components": [1, 2]}), "leave n_components out"),
        (lambda: inference.tune(CCA(1), (X, Y), score="balanced_error"), "one view of labels"),
        (lambda: choose_ridge(PLS(1), (X, Y)), "no ridge to choose"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
