"""A study as its author states it, and the two questions that are asked where nothing is stated."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from benchmarks.quality import null_studies
from jaxcca import CCA, DCCANOI, PCCA, InputError, JaxccaWarning, SparseCCA, fit, inference
from tests import reference

pytestmark = pytest.mark.tiny


def noise(rows, *widths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rows, width)) for width in widths]


def related(rows, widths=(3, 3), strength=1.0, seed=0):
    shared, *views = noise(rows, 1, *widths, seed=seed)
    return [x + strength * shared for x in views]


def p_value(model, views, given=None, **options):
    return inference.permutation_test(model, views, given, **options).table["p"][1]


@pytest.mark.parametrize("kind", sorted(set(null_studies.DESIGNS) - {"unit roots"}))
def test_each_design_is_rejected_at_about_the_stated_rate(kind):
    studies = (null_studies.of_design(seed, kind) for seed in range(5000, 5120))
    p = [study._replace(model=(CCA if study.given is None else PCCA)(1)).p(0, permutations=99) for study in studies]
    assert np.mean(np.less_equal(p, 0.05)) <= 0.12
    assert np.isnan(p).mean() < 0.05


@pytest.mark.parametrize("kind", ["periodic", "random walks", "copies", "maps", "surveys", "uneven groups"])
def test_a_real_signal_is_found_in_each_design(kind):
    studies = [null_studies.of_design(seed, kind) for seed in range(10)]
    studies = [
        own._replace(model=CCA(1), views=[own.views[0], own.views[1] + 2 * own.views[0][:, :1]]) for own in studies
    ]
    assert np.mean([study.p(0, permutations=99) <= 0.05 for study in studies]) >= 0.8


def test_p_is_the_share_of_all_sign_flips_that_are_as_extreme():
    """With nothing but group means to go by, a flip of the groups' contrasts changes nothing else."""
    groups, (f, g) = np.arange(40) // 5, related(40, (1, 1), 0.4)
    f, g = (x[:, 0] - x.reshape(8, 5).mean(1)[groups] for x in (f, g))
    sums = np.bincount(groups, f * g)
    signs = 1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)
    expected = np.mean(abs(signs @ sums) >= abs(sums.sum()) - 1e-12)
    found = p_value(CCA(1), (f, g), groups=groups, permutations=20_000, dependence="independent")
    assert found == pytest.approx(expected, abs=0.01)


def test_strongly_related_rows_are_no_series():
    methods = [fit(CCA(1), related(200, strength=5, seed=seed)).summary().held_out_method for seed in range(40)]
    assert sum("series" in method for method in methods) <= 2


@pytest.mark.parametrize("recode", [lambda x: (x - x.mean(0)) / x.std(0), np.log1p, lambda x: x / 10 + 0.5])
def test_the_coding_of_discrete_items_changes_nothing(recode):
    views = [1.0 * (x > 0) for x in related(1000, (2, 2), 1.3)]
    before, after = (fit(CCA(1), own).summary() for own in (views, list(map(recode, views))))
    assert "the rows are independent" in after.held_out_method
    assert_allclose(after.held_out_interval, before.held_out_interval, atol=1e-6)
    assert after.held_out[1] > 0.45
    assert p_value(CCA(1), list(map(recode, views)), permutations=199) == 0.005


@pytest.mark.parametrize("scale", [1, 0.1])
def test_rows_that_were_entered_twice_are_groups_in_any_units(scale):
    rng = np.random.default_rng(0)
    views = [scale * rng.integers(1, 6, (60, 8))[np.arange(120) * 7 % 60] for _ in "xy"]
    assert "60 groups of copies" in fit(CCA(1), views).summary().held_out_method


def test_a_subject_with_one_row_changes_nothing():
    subject, views = np.r_[np.arange(500) // 50, 10], related(501)
    with_it = p_value(CCA(1), views, groups=subject)
    without = p_value(CCA(1), [x[:500] for x in views], groups=subject[:500])
    assert max(with_it, without) < 0.01


def test_a_series_is_still_one_if_two_rows_share_a_label():
    views = [pd.DataFrame(x.cumsum(0), np.arange(300).clip(1)) for x in noise(300, 3, 3)]
    assert "299 groups that are a series" in inference.permutation_test(CCA(1), views, permutations=19).method


def test_whole_numbers_in_z_make_no_blocks():
    z = np.random.default_rng(0).integers(5, size=(400, 7))
    test = inference.permutation_test(PCCA(1, splines=()), related(400, strength=0.2), z, permutations=3999)
    assert "block" not in test.method
    assert test.table["p"][1] == pytest.approx(test.fitted.summary().tests.loc["Wilks", "p"][1], abs=0.03)


def test_few_groups_of_many_rows_give_the_interval_of_a_cluster_bootstrap():
    unit, (f, g) = np.arange(3600) % 30, related(3600, (1, 1), 0.37)
    rng = np.random.default_rng(0)
    draws = (np.concatenate([np.flatnonzero(unit == u) for u in rng.integers(30, size=30)]) for _ in range(300))
    width = np.ptp(np.quantile([np.corrcoef(f[rows, 0], g[rows, 0])[0, 1] for rows in draws], [0.025, 0.975]))
    _, low, high = fit(CCA(1), (f, g), groups=unit).summary().held_out_interval.loc[1]
    assert width < high - low < 2 * width


@pytest.mark.parametrize("has_units", [False, True])
def test_intervals_cover_under_survey_weights(has_units):
    def covers(seed):
        rng, unit = np.random.default_rng(seed), np.arange(600) % 12
        shared, *views = (x + has_units * 0.4 * rng.normal(size=(12, 1))[unit] for x in noise(600, 1, 1, 1, seed=seed))
        views = [x + shared for x in views]  # the true correlation is 0.5
        design = {
            "sample_weight": np.random.default_rng([seed, 1]).lognormal(size=600),
            "groups": unit if has_units else None,
        }
        drawn = inference.bootstrap(CCA(1), views, draws=2, **design).correlations
        held = fit(CCA(1), views, **design).summary().held_out_interval
        return [table["low"][1] < 0.5 < table["high"][1] for table in (drawn, held)]

    assert np.mean([covers(seed) for seed in range(100)], 0).min() >= 0.9


def test_weights_change_what_is_tested():
    (x, y), counts = noise(600, 1, 1), np.arange(600) < 300
    y = y + np.where(counts, 0.4, -0.4)[:, None] * x
    weights = np.where(counts, 20.0, 1.0)
    assert p_value(CCA(1), (x, y), sample_weight=weights) < 0.005 < 0.05 < p_value(CCA(1), (x, y))
    assert_allclose(
        inference.bootstrap(CCA(1), (x, y), sample_weight=weights, draws=2).correlations["estimate"],
        fit(CCA(1), (x, y), sample_weight=weights).correlations,
    )


ROWS = np.arange(240)
DESIGNS = {
    "sample_weight": (1.0 + ROWS % 3, "independent"),
    "groups": (ROWS % 40, "40 groups"),
    "blocks": (ROWS % 4, "within 4 blocks"),
    "coordinates": (np.c_[ROWS % 15, ROWS // 15], "places on a map"),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_every_function_takes_the_study(name):
    (values, said), (x, y), z = DESIGNS[name], related(480), noise(480, 2, seed=1)[0]
    views, given, design = (x[:240], y[:240]), z[:240], {name: values}
    other = fit(PCCA(1), (x[240:], y[240:]), z[240:])
    methods = [
        fit(PCCA(1), views, given, **design).summary().held_out_method,
        inference.permutation_test(PCCA(1), views, given, permutations=19, **design).method,
        inference.bootstrap(PCCA(1), views, given, draws=5, **design).correlations.attrs["method"],
        inference.cross_validate(PCCA(1), views, given, **design).attrs["method"],
        inference.choose_ridge(PCCA(1), views, given, ridges=[0.1, 1], **design)[1].attrs["method"],
        inference.held_out_test(other, views, given, **design).attrs["method"],
        inference.leak(other, views, given, **design).attrs["method"],
    ]
    assert all(said in method for method in methods)
    assert inference.stability(SparseCCA(1, keep=1), views, draws=4, **design)[0][1].sum() == pytest.approx(1)
    assert (inference.importance(other, views, given, **design)[0][1] > 0).all()
    labelled = (x[:240], pd.Categorical(y[:240, 0] > 0))
    counts = inference.confusion(fit(CCA(1), labelled), labelled, **design)
    assert counts.to_numpy().sum() == (480 if name == "sample_weight" else 240)
    for call in (fit, inference.permutation_test):
        with pytest.raises(InputError, match="row counts differ"):
            call(PCCA(1), views, given, **{name: values[:-1]})


def test_the_command_takes_the_study(command):
    x, y = related(240)
    columns = {"w": DESIGNS["sample_weight"][0], "east": ROWS % 15, "north": ROWS // 15, "stratum": ROWS % 4}
    pd.DataFrame(x).add_prefix("x").assign(**columns).to_csv("x.csv", index=False)
    pd.DataFrame(y).add_prefix("y").to_csv("y.csv", index=False)
    pd.DataFrame({"weight": columns["w"]}).to_csv("w.csv", index=False)
    design = {name: DESIGNS[name][0] for name in ("sample_weight", "blocks", "coordinates")}
    expected = inference.permutation_test(CCA(2), (x, y), permutations=99, **design)
    line = "fit x.csv y.csv --components 2 --coordinates east,north --blocks stratum --permutations 99 --json"
    for options in ("--weights w", "--weights w.csv --columns-a x0:x2"):
        found = json.loads(command(f"{line} {options}").out)
        assert_allclose(found["correlations"], expected.table["correlation"], atol=1e-6)
        assert_allclose([row["p"] for row in found["permutation_test"]], expected.table["p"])


def test_designs_that_cannot_be_tested_say_so():
    views = noise(5001, 1, 1)
    for design, message in [
        ({"coordinates": np.arange(5001)}, "limit is 5,000"),
        ({"coordinates": np.zeros(5001)}, "not a place for each row"),
        ({"coordinates": np.arange(5001), "dependence": "series"}, "leave out dependence"),
    ]:
        with pytest.raises(InputError, match=message):
            inference.permutation_test(CCA(1), views, **design)
    unit = np.arange(5001) % 30
    with pytest.warns(JaxccaWarning, match="2 groups.*start again in each block"):
        inference.permutation_test(CCA(1), views, groups=unit % 2, blocks=unit // 2, permutations=19)


def test_groups_do_not_shuffle_the_pairs_of_a_table():
    shared, x, y = noise(2000, 1, 3, 3)
    x, y = np.c_[shared**2, x], np.c_[shared, y]
    fitted = fit(DCCANOI(1, hidden=(32,)), (x[:1500], y[:1500]), groups=np.arange(1500) % 20, epochs=60)
    assert reference.correlations(fitted.transform(x[1500:]), fitted.transform(y[1500:], 1))[0] > 0.7


@pytest.mark.parametrize("items", [6, 30])
def test_training_rows_of_likert_items_are_known_and_new_ones_are_not_mistaken(items):
    rows = np.random.default_rng(1).integers(1, 6, (600, items))
    rows[1], rows[301] = rows[0], rows[300]
    seen, new = (np.hsplit(part, 2) for part in np.split(rows, 2))
    fitted = fit(CCA(1), seen)
    with pytest.raises(InputError, match="fitted to some of these rows"):
        inference.held_out_test(fitted, seen)
    assert inference.held_out_test(fitted, new)["p"][1] > 0.01


def test_the_summary_names_the_rows_that_a_component_rests_on(tmp_path):
    x, y = noise(200, 3, 3)
    assert not fit(CCA(2), (x, y)).summary().notes
    x[[17, 40], 0], y[[17, 40], 1] = 15, 15
    fitted = fit(CCA(2), (pd.DataFrame(x, [f"p{i:03}" for i in range(200)]), y))
    assert "Component 1 rests on a few rows: 17 (p017), 40 (p040)" in str(fitted.summary())
    jaxcca.save(tmp_path, fitted)
    assert "p017" not in (tmp_path / "model.json").read_text()
    assert "rests on a few rows: 17, 40" in str(jaxcca.load(tmp_path).summary())


def test_z_that_is_changed_in_place_before_the_summary_gives_no_figure(monkeypatch):
    monkeypatch.setattr("jaxcca.inference.assessing._COPIED_BYTES", 0)
    x, y, z = reference.views()
    fitted = fit(PCCA(1), (x, y), z)
    z[:] = z[::-1]
    with pytest.raises(InputError, match="changed since the fit"):
        _ = fitted.summary().held_out


def random_study(seed):
    """Some have a signal, a curved confound, sites, a series, copies or discrete items."""
    rng, size = np.random.default_rng(seed), 300
    z = pd.DataFrame(
        {"age": rng.uniform(20, 80, size), "dose": rng.normal(size=size), "sex": rng.choice(["f", "m"], size)}
    )
    z["site"] = rng.choice(list("abcde"), size)
    effect = [z.age / 20, np.square(z.age - 50) / 300, z.dose * (z.sex == "f")][seed % 3].to_numpy()[:, None]
    views = related(size, (4, 3), seed % 2, seed=[seed, 1])
    views = [x.cumsum(0) / 3 if seed % 5 == 4 else x.round() if seed % 5 == 3 else x for x in views]
    rows = np.arange(size) % (size // 2 if seed % 5 == 2 else size)
    return [(x + effect)[rows] for x in views], z.iloc[rows].reset_index(drop=True)


def conclusions(views, z):
    test = inference.permutation_test(PCCA(1), views, z, permutations=199)
    summary = test.fitted.summary()
    return summary.held_out_method, test.fitted.correlations[0], summary.held_out[1], test.table["p"][1]


@pytest.mark.parametrize("seed", range(15))
def test_no_conclusion_depends_on_units_order_spelling_or_one_row(seed):
    (views, z), rng = random_study(seed), np.random.default_rng([seed, 2])
    method, *figures = conclusions(views, z)
    rescaled = [x * rng.lognormal(0, 3, x.shape[1]) * rng.choice([-1, 1], x.shape[1]) + 7 for x in views]
    respelled = z.assign(
        sex=z.sex.map({"f": "woman", "m": "man"}), site=z.site.map(dict(zip("abcde", "zyxwv", strict=True)))
    )
    for changed in [
        (rescaled, z.assign(age=12 * z.age, dose=32 + 1.8 * z.dose)),
        ([x[:, ::-1] for x in views], z.iloc[:, ::-1]),
        (views, respelled),
    ]:
        other, *found = conclusions(*changed)
        assert other == method
        assert_allclose(found[:2], figures[:2], atol=1e-4)
        assert (found[2] <= 0.05) == (figures[2] <= 0.05)
    longer = [np.vstack([x, x[-1] + rng.normal(size=x.shape[1])]) for x in views]
    other, rho, _, p = conclusions(longer, pd.concat([z, z[-1:].assign(age=z.age.iloc[-1] + 0.5)], ignore_index=True))
    assert [kind in other for kind in ("series", "groups")] == [kind in method for kind in ("series", "groups")]
    assert rho == pytest.approx(figures[0], abs=0.05)
    assert max(p, figures[2]) <= 0.05 or min(p, figures[2]) > 0.01
