"""How rows depend on each other: what is stated, and the two questions that are asked where nothing is."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks.quality import null_studies
from jaxcca import (
    CCA,
    GCCA,
    PCCA,
    InputError,
    fit,
)
from jaxcca.inference import bootstrap, cross_validate, permutation_test
from tests import reference
from tests.inference.studies import (
    are_seldom_small,
    check_invariance,
    copies,
    moved_by,
    noise,
    p_value,
    related,
    series,
    subjects,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


@pytest.mark.parametrize(("draw", "said"), [(series, "a series"), (subjects, "30 groups"), (copies, "50 groups")])
def test_folds_and_tests_allow_for_how_the_rows_depend(draw, said):
    model = CCA(1)
    assert are_seldom_small([p_value(model, *draw(seed), permutations=99) for seed in range(10)])
    summary = fit(model, *draw(0)).summary()
    with pytest.raises(InputError, match=f"withheld.*{said}"):
        _ = summary.tests
    assert said in summary.held_out_method
    assert said in permutation_test(model, *draw(0), permutations=19).method
    assert said in cross_validate(model, *draw(0)).attrs["method"]
    assert said in bootstrap(model, *draw(0), draws=2).correlations.attrs["method"]
    assert len(fit(model, *draw(0), dependence="independent").summary().tests)


def test_rounded_rows_that_are_equal_by_chance_are_no_copies():
    views = [x.round(1) for x in noise(2000, 1, 1)]
    assert "independent" in fit(CCA(1), views).summary().held_out_method


@pytest.mark.parametrize("scale", [1, 0.1])
def test_rows_that_were_entered_twice_are_groups_in_any_units(scale):
    rng = np.random.default_rng(0)
    views = [scale * rng.integers(1, 6, (60, 8))[np.arange(120) * 7 % 60] for _ in "xy"]
    assert "60 groups of copies" in fit(CCA(1), views).summary().held_out_method


@pytest.mark.parametrize("recode", [lambda x: (x - x.mean(0)) / x.std(0), np.log1p, lambda x: x / 10 + 0.5])
def test_the_coding_of_discrete_items_changes_nothing(recode):
    views = [1.0 * (x > 0) for x in related(1000, (2, 2), 1.3)]
    before, after = (fit(CCA(1), own).summary() for own in (views, list(map(recode, views))))
    assert "the rows are independent" in after.held_out_method
    assert_allclose(after.held_out_interval, before.held_out_interval, atol=1e-6)
    assert after.held_out[1] > 0.45
    assert p_value(CCA(1), list(map(recode, views)), permutations=199) == 0.005


def test_a_series_is_still_one_if_two_rows_share_a_label():
    views = [pd.DataFrame(x.cumsum(0), np.arange(300).clip(1)) for x in noise(300, 3, 3)]
    assert "299 groups that are a series" in permutation_test(CCA(1), views, permutations=19).method


def test_rows_in_the_order_of_a_few_classes_are_a_series_unless_the_classes_are_stated():
    classes = np.arange(90) // 30
    views, labels = moved_by(np.random.default_rng(0).normal(size=3)[classes]), pd.Categorical(classes)
    assert 'a series, since their order matters in two views (if they are only sorted, state dependence="indep' in str(
        fit(CCA(1), views).summary()
    )
    for fitted in (fit(PCCA(1), views, labels), fit(GCCA(1), (*views, labels)), fit(CCA(1), views, blocks=classes)):
        assert "the rows are independent" in fitted.summary().held_out_method


def test_whole_numbers_in_z_make_no_blocks():
    z = np.random.default_rng(0).integers(5, size=(400, 7))
    test = permutation_test(PCCA(1, splines=()), related(400, strength=0.2), z, permutations=3999)
    assert "block" not in test.method
    assert test.table["p"][1] == pytest.approx(test.fitted.summary().tests.loc["Wilks", "p"][1], abs=0.03)


def test_copies_of_rows_do_not_pass_for_an_effect_of_z():
    rows = np.random.default_rng(1).permutation(np.arange(900) % 300)
    fitted = fit(PCCA(1), (X[rows], Y[rows]), Z[rows])
    assert_allclose(fitted.correlations, reference.correlations(X, Y, Z)[:1], atol=0.02)


def test_strongly_related_rows_are_no_series():
    for seed in range(5):
        assert "series" not in fit(CCA(1), related(200, strength=5, seed=seed)).summary().held_out_method


def test_clean_rows_get_the_textbooks_test_though_they_are_sorted():
    for seed in range(5):
        study = null_studies.clean(seed, 1.0, (80, 400))
        assert study.p(0, permutations=99) == null_studies.unaided(study, 0, permutations=99)


def test_the_data_are_asked_once_for_a_test_and_its_summary(monkeypatch):
    calls = []
    monkeypatch.setattr("jaxcca.inference.dependence._order_matters", lambda *_: calls.append(1))
    test = permutation_test(CCA(1), (X, Y), permutations=19)
    assert "the rows are independent" in test.fitted.summary().held_out_method
    assert len(calls) == 1


@pytest.mark.parametrize("seed", range(5))  # one for each kind of rows
def test_no_conclusion_depends_on_units_order_spelling_or_one_row(seed):
    check_invariance(seed)


def test_groups_on_a_map_are_held_out_whole_by_region():
    rows = np.arange(len(X))
    table = cross_validate(CCA(1), (X, Y), groups=rows // 3, coordinates=np.c_[rows // 30, rows % 30])
    assert table.attrs["method"] == "the rows are in 100 groups that are places on a map"
    assert len(table) == 5
