"""The error rates of the tests, and the coverage of the intervals. tests/inference has a seeded sample of each."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.quality import null_studies
from benchmarks.quality.calibration import INTERVALS, TESTS
from jaxcca import (
    CCA,
    PCCA,
    PLS,
    fit,
)
from jaxcca.estimators import DeepCCA
from jaxcca.inference import bootstrap, permutation_test
from tests import reference
from tests.inference.studies import (
    check_invariance,
    check_scikit_learn,
    clustered_rate,
    confounded_views,
    copies,
    designed_p_values,
    labelled_views,
    noise,
    one_signal_p_values,
    rejected,
    related,
    series,
    slow_series_at_sites,
    subjects,
    survey_intervals_cover,
    uneven_sites,
)

pytestmark = pytest.mark.tiny


@pytest.mark.parametrize(
    "name", ["blocks", "whole blocks", "pairs", "ridge, blocks", "tuned", "sparse", "several blocks, a design"]
)
def test_a_true_null_is_seldom_rejected_and_a_false_one_often(name):
    design = TESTS[name]
    assert 0.35 < np.mean(p := [design.p(seed, 0) for seed in range(60)]) < 0.65
    assert np.mean(np.less_equal(p, 0.05)) <= 0.12
    assert np.mean([design.p(seed, 1.5 * design.signal) <= 0.05 for seed in range(10)]) >= 0.7


@pytest.mark.parametrize("kind", sorted(set(null_studies.DESIGNS) - {"unit roots"}))
def test_each_design_is_rejected_at_about_the_stated_rate(kind):
    p = designed_p_values(kind, 120)
    assert np.mean(np.less_equal(p, 0.05)) <= 0.12
    assert np.isnan(p).mean() < 0.05


@pytest.mark.parametrize("kind", ["periodic", "random walks", "copies", "maps", "surveys", "uneven groups"])
def test_a_real_signal_is_found_in_each_design(kind):
    studies = [null_studies.of_design(seed, kind) for seed in range(10)]
    studies = [
        own._replace(model=CCA(1), views=[own.views[0], own.views[1] + 2 * own.views[0][:, :1]]) for own in studies
    ]
    assert np.mean([study.p(0, permutations=99) <= 0.05 for study in studies]) >= 0.8


@pytest.mark.parametrize("test", ["Wilks", "Pillai", "Hotelling-Lawley", 0.0, 0.5])
def test_independent_views_that_share_a_confound_are_rejected_at_the_stated_rate(test):
    def p(views, z, seed):
        if isinstance(test, str):
            return fit(PCCA(1), views, z).summary().tests.loc[test, "p"][1]
        return permutation_test(PCCA(1, test), views, z, permutations=199, seed=seed).table["p"][1]

    assert 0.02 <= np.mean([p(*confounded_views(seed), seed) <= 0.05 for seed in range(200)]) <= 0.09


def test_the_second_component_is_tested_without_the_first():
    found = np.array(
        [permutation_test(PCCA(2), *confounded_views(s, 3.0), permutations=199).table["p"] for s in range(200)]
    )
    assert (found[:, 0] <= 0.05).all()
    assert 0.02 <= (found[:, 1] <= 0.05).mean() <= 0.09


@pytest.mark.parametrize("model", [CCA(2, 0.1), CCA(2, 1.0), jaxcca.PLS(2)], ids=str)
def test_one_signal_in_wide_views_is_not_found_twice(model):
    first, second = (np.array([one_signal_p_values(model, seed) for seed in range(60)]) <= 0.05).mean(0)
    assert second <= 0.12
    assert first >= 0.25


@pytest.mark.parametrize("exchange", ["within", "whole"])
def test_blocks_keep_dependent_rows_from_looking_like_a_finding(exchange):
    assert clustered_rate(60, dependence="independent") > 0.5
    assert clustered_rate(60, blocks=np.repeat(np.arange(10), 6), exchange=exchange) < 0.15


def test_unequal_spread_needs_no_stating():
    assert rejected(uneven_sites, PCCA(1)) <= 0.1
    assert rejected(lambda seed: uneven_sites(seed)[:1]) <= 0.1


@pytest.mark.parametrize("draw", [series, subjects, copies])
def test_folds_and_tests_allow_for_how_the_rows_depend(draw):
    model = CCA(1)
    assert rejected(draw, model) <= 0.1
    assert rejected(draw, model, 30, dependence="independent") > 0.25
    assert abs(np.mean([fit(model, *draw(seed)).summary().held_out[1] for seed in range(20)])) < 0.1


def test_a_slow_series_that_visits_sites_of_unequal_spread():
    assert rejected(slow_series_at_sites, PCCA(1)) <= 0.1
    assert rejected(lambda seed: slow_series_at_sites(seed, 0.4), PCCA(1), 10) >= 0.9


def test_a_sample_of_the_null_studies():
    p = np.array([null_studies.with_traps(seed, (40, 150, 1000)).p(seed, permutations=99) for seed in range(120)])
    assert (p <= 0.05).mean() <= 0.1
    assert np.isnan(p).mean() < 0.1


def test_clean_rows_get_the_textbooks_test_though_they_are_sorted():
    studies = [null_studies.clean(seed, 1.0, (80, 400)) for seed in range(60)]
    same = [study.p(0, permutations=99) == null_studies.unaided(study, 0, permutations=99) for study in studies]
    assert np.mean(same) >= 0.9


def test_with_a_block_of_labels_the_test_is_of_the_labels():
    model = jaxcca.SGCCA(1, keep=(3, 3, None))
    assert rejected(labelled_views, model, 40) <= 0.15
    assert rejected(lambda seed: labelled_views(seed, 1.0), model, 5) == 1


@pytest.mark.parametrize("model", [CCA(2), PLS(2)], ids=["Wilks", "objective"])
def test_early_stopping_keeps_p_values_valid_and_small_ones_exact(model):
    def test(views, seed=0, **options):
        return permutation_test(model, views, permutations=999, seed=seed, **options)

    strong = reference.views()[:2]
    nulls = [test(noise(40, 3, 3, seed=seed), seed, early_stop=True) for seed in range(150)]
    p = np.array([null.table["p"][1] for null in nulls])
    assert_allclose([(p <= level).mean() for level in (0.05, 0.25, 0.5)], [0.05, 0.25, 0.5], rtol=0.15, atol=0.03)
    assert np.median([len(null.null) for null in nulls]) < 130
    assert test(strong, early_stop=True).table["p"][1] == test(strong).table["p"][1] == 0.001


def test_strongly_related_rows_are_no_series():
    methods = [fit(CCA(1), related(200, strength=5, seed=seed)).summary().held_out_method for seed in range(40)]
    assert sum("series" in method for method in methods) <= 2


@pytest.mark.parametrize("seed", range(15))
def test_no_conclusion_depends_on_units_order_spelling_or_one_row(seed):
    check_invariance(seed)


@pytest.mark.parametrize(("name", "signal"), [("plain", 0.577), ("plain", 0), ("whole blocks", 1.0)])
def test_an_interval_covers_the_true_correlation(name, signal):
    design = INTERVALS[name][0]
    (low, high), truth = np.transpose([design.interval(seed, signal) for seed in range(50)]), design.truth(signal)
    assert np.mean((low <= truth) & (truth <= high)) >= 0.88
    assert np.mean(high - low) < (0.32 if signal else 0.5)


@pytest.mark.parametrize("has_units", [False, True])
def test_intervals_cover_under_survey_weights(has_units):
    assert np.mean([survey_intervals_cover(seed, has_units) for seed in range(100)], 0).min() >= 0.9


def test_bootstrap_intervals_cover_the_truth_with_signs_aligned():
    x, y, _ = reference.views(50_000, (4, 4, 1))
    truth, covered = fit(CCA(1), (x, y)).summary().loadings(0)[1].to_numpy(), []
    for rows in np.split(np.arange(6000), 20):
        table = bootstrap(CCA(1), (x[rows], y[rows]), draws=100, level=0.9).loadings[0]
        own = truth * np.sign(truth @ table["estimate"].to_numpy())
        covered += list((table["low"] <= own) & (own <= table["high"]))
        assert (table["high"] - table["low"]).max() < 0.8
    assert 0.75 < np.mean(covered) < 0.98


def test_scikit_learns_own_checks_of_a_deep_estimator():
    check_scikit_learn(DeepCCA(model="dcca-ey", hidden=(), epochs=1))
