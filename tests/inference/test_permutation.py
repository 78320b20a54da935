"""The permutation test: exact p-values, its steps, its refusals, and seeded samples of its error rates."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.quality.calibration import TESTS
from jaxcca import (
    CCA,
    DCCANOI,
    PCCA,
    PLS,
    SGCCA,
    InputError,
    fit,
)
from jaxcca.inference import choose_ridge, permutation_test
from tests import reference
from tests.inference.studies import (
    are_seldom_small,
    confounded_views,
    labelled_views,
    noise,
    one_signal_p_values,
    p_value,
    wide,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(60)


def test_the_null_holds_each_permutations_first_correlation():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 20))
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(200), (30, 1)), axis=1)
    _, null = permutation_test(CCA(1), (x, y), permutations=orders)
    assert_allclose(permutation_test(CCA(1), (x, y), permutations=orders.T + 1).null, null)  # as PALM writes them
    assert_allclose(null, [reference.correlations(x[order], y)[0] for order in orders], atol=1e-4)


def test_p_is_the_share_of_all_permutations_that_are_as_extreme():
    x, y, orders = X[:6, :2], Y[:6, :2], np.array(list(itertools.permutations(range(6))))
    strengths = np.array([np.linalg.norm(np.corrcoef(x.T, y[own].T)[:2, 2:], 2) for own in orders])
    found = permutation_test(PLS(1), (x, y), permutations=orders).table["p"][1]
    assert found == pytest.approx(np.mean(strengths >= strengths[0]), abs=0.01)


def test_permutation_p_values_agree_with_wilks_on_normal_rows():
    views, z = confounded_views(0, 0.3, rows=300)
    found, fitted = permutation_test(PCCA(3), views, z, permutations=4000), fit(PCCA(3), views, z)
    assert_allclose(found.table["correlation"], fitted.correlations, atol=1e-6)
    assert_allclose(found.table["p"], fitted.summary().tests.loc["Wilks", "p"].cummax(), atol=0.03)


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


def test_more_components_than_can_be_removed_get_a_p_value_of_one():
    x, y = np.random.default_rng(0).normal(size=(2, 10, 30))
    assert (permutation_test(CCA(9, 1.0), (x, y), permutations=50).table["p"] == 1).sum() >= 5


def test_a_deep_model_is_sent_to_cross_validation():
    with pytest.raises(InputError, match="cross_validate"):
        permutation_test(DCCANOI(2), (X, Y))


@pytest.mark.parametrize(
    "name", ["blocks", "whole blocks", "pairs", "ridge, blocks", "sparse", "several blocks, a design"]
)
def test_a_true_null_is_seldom_rejected_and_a_false_one_is(name):
    design = TESTS[name]
    assert are_seldom_small([design.p(seed, 0) for seed in range(4)])
    assert design.p(0, 1.5 * design.signal) <= 0.05


@pytest.mark.parametrize("ridge", [0.0, 0.5])
def test_independent_views_that_share_a_confound_are_seldom_rejected(ridge):
    p = [p_value(PCCA(1, ridge), *confounded_views(seed), permutations=199, seed=seed) for seed in range(10)]
    assert are_seldom_small(p)


def test_the_second_component_is_tested_without_the_first():
    tests = (permutation_test(PCCA(2), *confounded_views(seed, 3.0), permutations=199) for seed in range(10))
    first, second = np.transpose([test.table["p"] for test in tests])
    assert (first <= 0.05).all()
    assert are_seldom_small(second)


def test_one_signal_in_wide_views_is_not_found_twice():
    first, second = np.transpose([one_signal_p_values(PLS(2), seed) for seed in range(6)])
    assert np.mean(first <= 0.05) >= 0.25
    assert are_seldom_small(second)


def test_with_a_block_of_labels_the_test_is_of_the_labels():
    model = SGCCA(1, keep=(3, 3, None))
    assert are_seldom_small([p_value(model, *labelled_views(seed), permutations=99) for seed in range(5)])
    test = permutation_test(model, *labelled_views(0, 1.0), permutations=99)
    assert test.table["p"][1] <= 0.05
    assert "of the labels" in test.method


@pytest.mark.parametrize("model", [CCA(2), PLS(2)], ids=["Wilks", "objective"])
def test_early_stopping_saves_draws_and_keeps_small_p_values_exact(model):
    unrelated = noise(60, 6, 5)
    stopped, full = (permutation_test(model, unrelated, permutations=999, early_stop=stop) for stop in (True, False))
    assert len(stopped.null) < 130
    assert stopped.table["p"][1] == pytest.approx(full.table["p"][1], rel=0.5)  # two standard errors, after 20 hits
    assert (
        p_value(model, (X, Y), permutations=999, early_stop=True) == p_value(model, (X, Y), permutations=999) == 0.001
    )


def test_with_ones_own_permutations_a_regularised_model_has_only_its_first_component_tested():
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(60), (19, 1)), axis=1)
    with pytest.warns(jaxcca.JaxccaWarning, match="only the first component"):
        test = permutation_test(SGCCA(2, scheme="factorial"), (X, Y), permutations=orders)
    assert list(test.table["p"]) == [0.05]
    with pytest.raises(InputError, match="already say which rows move"):
        permutation_test(CCA(1), (X, Y), permutations=orders, groups=np.arange(60) // 2)
