import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcca
from jaxcca import CCA, DCCANOI, PCCA, InputError, SparseCCA, fit
from jaxcca.inference import bootstrap, choose_ridge, cross_validate, permutation_test
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


def test_the_null_holds_each_permutations_first_correlation():
    x, y = np.random.default_rng(0).normal(size=(2, 200, 20))
    orders = np.random.default_rng(0).permuted(np.tile(np.arange(200), (30, 1)), axis=1)
    _, null = permutation_test(CCA(1), (x, y), permutations=orders)
    assert_allclose(permutation_test(CCA(1), (x, y), permutations=orders.T + 1).null, null)  # as PALM writes them
    assert_allclose(null, [reference.correlations(x[order], y)[0] for order in orders], atol=1e-4)


def test_mmreg_matches_r_from_python_and_the_command_line(data_folder, command):
    file = data_folder / "mmreg" / "mmreg.csv"
    table = pd.read_csv(file)
    summary = fit(CCA(1), (table.iloc[:, :3], table.iloc[:, 3:])).summary()
    line = f"fit {file} {file} --columns-a Control:Motivation --columns-b !1:3"
    printed = pd.DataFrame(json.loads(command(f"{line} --json").out)["tests"]).set_index(["test", "dimension"])
    wilks = [
        [0.4640861, 0.7543611, 11.715733, 15, 1634.653, 0],
        [0.1675092, 0.9614300, 2.944459, 8, 1186, 0.002905057],
        [0.1039911, 0.9891858, 2.164612, 3, 594, 0.091092180],
    ]
    for tests in (summary.tests, printed):
        assert_allclose(tests.loc["Wilks"], wilks, atol=1e-6, rtol=1e-6)
        assert_allclose(tests.loc["Hotelling-Lawley", "statistic"], [0.31429738, 0.03980175, 0.01093238], atol=1e-7)
        assert_allclose(tests.loc["Pillai", "statistic"], [0.25424936, 0.03887348, 0.01081416], atol=1e-7)
        assert_allclose(tests.loc["Roy", "statistic"], 0.2153759, atol=1e-7)
    assert_allclose(summary.weights(0).loc[["Control", "Concept"], 1], [1.2538339, -0.3513499], atol=1e-6)
    assert "0.7543611" in command(line).out


def confounded(seed, signal=0.0, rows=40):
    rng = np.random.default_rng(seed)
    z, shared = rng.normal(size=(rows, 12)), signal * rng.normal(size=(rows, 1))
    return [z @ rng.normal(size=(12, 3)) + shared + rng.normal(size=(rows, 3)) for _ in "xy"], z


@pytest.mark.parametrize("test", ["Wilks", "Pillai", "Hotelling-Lawley", 0.0, 0.5])
def test_independent_views_that_share_a_confound_are_rejected_at_the_stated_rate(test):
    def p(views, z, seed):
        if isinstance(test, str):
            return fit(PCCA(1), views, z).summary().tests.loc[test, "p"][1]
        return permutation_test(PCCA(1, test), views, z, permutations=199, seed=seed).table["p"][1]

    assert 0.02 <= np.mean([p(*confounded(seed), seed) <= 0.05 for seed in range(200)]) <= 0.09


def test_the_second_component_is_tested_without_the_first():
    found = np.array([permutation_test(PCCA(2), *confounded(s, 3.0), permutations=199).table["p"] for s in range(200)])
    assert (found[:, 0] <= 0.05).all()
    assert 0.02 <= (found[:, 1] <= 0.05).mean() <= 0.09


def test_permutation_p_values_agree_with_wilks_on_normal_rows():
    views, z = confounded(0, 0.3, rows=300)
    found, fitted = permutation_test(PCCA(3), views, z, permutations=4000), fit(PCCA(3), views, z)
    assert_allclose(found.table["correlation"], fitted.correlations, atol=1e-6)
    assert_allclose(found.table["p"], fitted.summary().tests.loc["Wilks", "p"].cummax(), atol=0.03)


@pytest.mark.parametrize("exchange", ["within", "whole"])
def test_blocks_keep_dependent_rows_from_looking_like_a_finding(exchange):
    blocks = np.repeat(np.arange(10), 6)

    def rate(**options):
        draws = (np.random.default_rng(seed).normal(size=(2, 70, 2)) for seed in range(60))
        pairs = (list(3 * draw[:, blocks] + draw[:, 10:]) for draw in draws)
        return np.mean([permutation_test(CCA(1), v, permutations=99, **options).table["p"][1] <= 0.05 for v in pairs])

    assert rate(dependence="independent") > 0.5
    assert rate(blocks=blocks, exchange=exchange) < 0.15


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


def test_labels_in_z_equal_their_indicators():
    site = np.array(["north", "south", "west"])[(Z[:, 0] > 0) * 1 + (Z[:, 0] > 1)]
    for z, numbers in ((pd.DataFrame({"site": site, "age": Z[:, 1]}), Z[:, 1:2]), (list(site), Z[:, :0])):
        expected = reference.correlations(X, Y, np.c_[site == "north", site == "west", numbers])
        assert_allclose((fitted := fit(PCCA(5), (X, Y), z)).correlations, expected, atol=1e-6)
    assert_allclose(fitted.transform(X[0], given=site[0]), fitted.transform(X, given=site)[0], atol=1e-6)
    with pytest.raises(InputError, match=r"'east'.*not seen"):
        fitted.transform(X[:1], given=["east"])


def test_cross_validation_splits_z_with_the_rows_and_keeps_groups_whole():
    views, z = confounded(0, rows=600)
    assert cross_validate(CCA(1), views).mean()[1] > 0.5
    assert abs(cross_validate(PCCA(1), views, z).mean()[1]) < 0.12
    twins = [np.tile(v, (4, 1)) for v in np.random.default_rng(0).normal(size=(2, 60, 20))]
    assert cross_validate(CCA(1), twins, dependence="independent").mean()[1] > 0.5
    assert cross_validate(CCA(1), twins).mean()[1] < 0.35
    assert cross_validate(CCA(1), twins, groups=np.tile(np.arange(60), 4)).mean()[1] < 0.35


def test_the_chosen_ridge_is_better_on_new_rows():
    x, y, _ = reference.views(1040, (25, 25, 1))
    model, table = choose_ridge(CCA(2), (x[:40], y[:40]), ridges=[1e-4, 1.0])
    assert (model.ridge, table.shape) == (1.0, (2, 2))


def test_bootstrap_intervals_cover_the_truth_with_signs_aligned():
    x, y, _ = reference.views(50_000, (4, 4, 1))
    truth, covered = fit(CCA(1), (x, y)).summary().loadings(0)[1].to_numpy(), []
    for rows in np.split(np.arange(6000), 20):
        table = bootstrap(CCA(1), (x[rows], y[rows]), draws=100, level=0.9).loadings[0]
        own = truth * np.sign(truth @ table["estimate"].to_numpy())
        covered += list((table["low"] <= own) & (own <= table["high"]))
        assert (table["high"] - table["low"]).max() < 0.8
    assert 0.75 < np.mean(covered) < 0.98


def test_nutrimouse_in_one_command(data_folder, command, tmp_path):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    gene, lipid, diet = (data_folder / "nutrimouse" / f"{name}.csv" for name in ("gene", "lipid", "diet"))
    options = "--components 3 --ridge cv --permutations 999 --plot loadings.png --json"
    result = json.loads(command(f"fit {gene} {lipid} --given {diet} {options}").out)
    assert result["permutation_test"][0]["p"] < 0.01
    assert max(row["1"] for row in result["cross_validation"]) > 0.7
    assert (tmp_path / "loadings.png").read_bytes().startswith(b"\x89PNG")


def test_a_deep_model_is_sent_to_cross_validation():
    with pytest.raises(InputError, match="cross_validate"):
        permutation_test(DCCANOI(2), (X, Y))


@pytest.mark.parametrize("model", [CCA(2, 0.1), CCA(2, 1.0), jaxcca.PLS(2)], ids=str)
def test_one_signal_in_wide_views_is_not_found_twice(model):
    def p(seed):
        rng = np.random.default_rng(seed)
        shared = rng.normal(size=(30, 1))
        views = [shared * rng.normal(size=width) + rng.normal(size=(30, width)) for width in (60, 15)]
        return np.sort(permutation_test(model, views, permutations=99, seed=seed).table["p"])

    first, second = (np.array([p(seed) for seed in range(60)]) <= 0.05).mean(0)
    assert second <= 0.12
    assert first >= 0.25


def test_more_components_than_can_be_removed_get_a_p_value_of_one():
    x, y = np.random.default_rng(0).normal(size=(2, 10, 30))
    assert (permutation_test(CCA(9, 1.0), (x, y), permutations=50).table["p"] == 1).sum() >= 5


def test_slips_get_short_messages():
    x, y = pd.DataFrame(X), pd.DataFrame(Y)
    for slip, message in [
        (lambda: fit((x, y), CCA(2)), "<tuple> is not a model"),
        (lambda: choose_ridge((x, y), CCA(2)), "<tuple> is not a model"),
        (lambda: fit(CCA(2), (x, y)).transform(x, y), "view=<DataFrame>"),
        (lambda: fit(CCA(2, "cv"), (x, y)), "choose_ridge"),
    ]:
        with pytest.raises(InputError, match=message):
            slip()


def test_a_model_in_place_of_a_result_and_the_reverse():
    views, model = (X, Y), CCA(1)
    for draw in (jaxcca.plot.correlations, jaxcca.plot.loadings, jaxcca.plot.history):
        with pytest.raises(InputError, match="cannot plot a CCA here; pass the result of"):
            draw(model)
    with pytest.raises(InputError, match=r"pass fitted\.model"):
        bootstrap(fit(model, views), views)
