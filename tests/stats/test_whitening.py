"""The whiteners whiten, and a regression by the means of many levels gives what the dense one gives."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxcca import GCCA, PCCA, fit, inference
from jaxcca.stats import whitening
from tests import reference


@pytest.mark.parametrize("ridge", [0, 0.3])
@pytest.mark.parametrize("extra", ["none", "constant", "repeated"])
def test_each_route_whitens_within_the_span(extra, ridge):
    x = np.random.default_rng(0).normal(size=(400, 70)) / 20
    x = np.c_[{"none": x[:, :0], "constant": 0 * x[:, :1], "repeated": x[:, :1]}[extra], x]
    covariance = x.T @ x
    matrix, rank = whitening.whitener(covariance, ridge)
    assert rank == 70
    assert not matrix[:, rank:].any()
    for root in (matrix[:, :rank], whitening.white_axes(covariance, whitening.NULL, ridge)):
        assert_allclose(root.T @ covariance @ root + ridge * root.T @ root, np.eye(70), atol=1e-10)


def study(seed, shared=0.7):
    """Families of two to five, with an offset in both views; a column that only they set; and two other columns."""
    rng = np.random.default_rng(seed)
    family = rng.permutation(np.repeat(np.arange(150), rng.integers(2, 6, 150)))
    size, offsets = len(family), 3 * rng.normal(size=(150, 4))
    z = pd.DataFrame(
        {
            "sex": rng.choice(["f", "m"], size),
            "family": pd.Categorical(family),
            "age": rng.normal(50, 10, size),
            "income": offsets[family, 0] + 1e3,
        }
    )
    signal = shared * rng.normal(size=(size, 1)) + 0.1 * z[["age"]].to_numpy()
    x, y = (signal + offsets[family] + rng.normal(size=(size, 4)) for _ in "xy")
    return np.c_[x, offsets[family, 1]], y + 100, z


@pytest.mark.parametrize("model", [PCCA(2, splines=()), GCCA(2, ridge=0.1, splines=()), PCCA(2, splines=("age",))])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_the_fit_is_that_of_the_dense_regression(model, is_weighted, monkeypatch):
    x, y, z = study(0)
    options = {"sample_weight": np.arange(len(x)) % 3 + 1.0 if is_weighted else None, "dependence": "independent"}

    def results():
        fitted = fit(model, (x, y), z, **options)
        predictions = fitted.predict(x, given=z), fitted.predict(x)
        return fitted.correlations, fitted.diagnostics.structure, fitted.transform(y, 1, z), predictions

    assert len(whitening.ManyLevels.of(pd.get_dummies(z).to_numpy(float)).columns) == 150
    by_means = results()
    monkeypatch.setattr(whitening, "_MANY_LEVELS", 10**6)
    jax.tree.map(lambda ours, theirs: assert_allclose(ours, theirs, atol=1e-4), by_means, results())


def test_folds_and_intervals_are_those_of_the_dense_regression(monkeypatch):
    x, y, z = study(1)

    def results():
        model = PCCA(1, splines=())
        intervals = inference.bootstrap(model, (x, y), z, draws=5)
        return inference.cross_validate(model, (x, y), z), intervals.correlations, intervals.loadings[0]

    by_means = results()
    monkeypatch.setattr(whitening, "_MANY_LEVELS", 10**6)
    for ours, theirs in zip(by_means, results(), strict=True):
        assert_allclose(ours, theirs, atol=1e-4)


def p_value(seed, shared):
    x, y, z = study(seed, shared)
    options = {"permutations": 99, "dependence": "independent"}
    return inference.permutation_test(PCCA(1, splines=()), (x, y), z, **options).table["p"].item()


def test_the_test_has_power_and_passes_a_few_null_studies():
    """benchmarks/simulations measures its level."""
    assert sum(p_value(seed, 0) <= 0.05 for seed in range(4)) <= 1
    assert p_value(0, 0.5) == 0.01


def test_the_label_may_be_all_of_z():
    x, y, z = study(2)
    rests = [view - pd.DataFrame(view).groupby(z["family"]).transform("mean").to_numpy() for view in (x[:, :4], y)]
    tested = inference.permutation_test(PCCA(2), (x, y), z["family"], permutations=99)
    assert_allclose(tested.table["correlation"], reference.correlations(*rests)[:2], atol=1e-6)
    assert tested.table["p"][1] == 0.01
    assert tested.fitted.summary().held_out.iloc[0] > 0.5
