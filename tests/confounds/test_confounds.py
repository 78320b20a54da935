"""Confounds as users bring them: what DPCCA removes, what the checks say, and how Z is read."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline, CubicSpline
from scipy.linalg import eigh
from sklearn.neighbors import KNeighborsClassifier

import jaxcca
from benchmarks.quality import confound, confounded
from benchmarks.quality.confounded import Generator
from jaxcca import CCA, DPCCA, PCCA, InputError, JaxccaWarning, Stream, fit
from jaxcca.confounds.evidence import Evidence
from jaxcca.confounds.terms import Spline
from jaxcca.inference import cross_validate, held_out_test, leak, permutation_test
from jaxcca.linear._invariant import invariant_cca
from tests import reference

pytestmark = pytest.mark.filterwarnings("error::jaxcca.JaxccaWarning")


def scores_of(fitted):
    return lambda data, given: [
        fitted.transform(data[view], view, data.z if given else None, raw=not given) for view in (0, 1)
    ]


def largest_correlation(fitted, new):
    return max(np.abs(confound.correlations(*scores_of(fitted)(new, given))).max() for given in (False, True))


@pytest.fixture(scope="module")
def small():
    seen, new = Generator("labels", 1000, 10, signal="linear").draw(5, 1000)
    return fit(DPCCA(2), seen[:2], seen.z), seen, new


@pytest.mark.parametrize("shape", confounded.SHAPES)
def test_no_false_finding_among_idle_columns(shape):
    seen, new = Generator(shape, 800, 30, heavy=shape in ("stepped", "index")).draw(5)
    assert largest_correlation(fit(DPCCA(2), seen[:2], seen.z), new) < 0.1
    if shape != "linear":
        assert largest_correlation(fit(PCCA(2, splines=()), seen[:2], seen.z), new) > 0.5


@pytest.mark.parametrize("options", [{}, {"epochs": 40}], ids=["held out", "all rows"])
def test_networks_find_nothing_either(options):
    seen, new = Generator("smooth", 2000, 10).draw(5)
    assert largest_correlation(fit(DPCCA(2), seen[:2], seen.z, **options), new) < 0.1


def test_networks_are_kept_for_a_curved_signal_and_their_scores_need_no_z():
    seen, new = Generator("smooth", 4000, 10, signal="curved").draw(5)
    fitted = fit(DPCCA(2), seen[:2], seen.z)
    assert fitted.model.hidden is None
    assert confound.correlations(*scores_of(fitted)(new, False)).min() > 0.4
    assert confound.leak(scores_of(fitted), seen, new) < 0.03
    assert (fitted.summary().leak["p"] < 1e-4).all()


def test_without_invariance_the_scores_leak():
    seen, new = Generator("linear", 1000, 2, signal="linear").draw(5, 1000)
    seen, new = (data._replace(x=np.c_[data.x, data.truth + 3 * data.z].astype(float)) for data in (seen, new))
    free, plain = (fit(DPCCA(2, invariance=own), seen[:2], seen.z) for own in (None, 0.0))
    assert confound.leak(scores_of(free), seen, new) < 0.05 < 0.5 < confound.leak(scores_of(plain), seen, new)


def test_few_rows_get_linear_encoders_that_keep_the_signal(small):
    fitted, seen, new = small
    assert confound.signal_kept(scores_of(fitted), seen, new) > 0.95
    assert "the encoders are linear" in str(fitted.summary())
    assert_allclose(fitted.summary().leak["surviving"], 0.67, atol=0.12)
    assert "On the held-out rows" in str(fitted.summary())


@pytest.mark.tiny
def test_an_option_of_training_is_not_ignored_where_rows_are_few(small):
    fitted, seen, _ = small
    assert not fitted.history.loss
    assert fit(DPCCA(2), seen[:2], seen.z, patience=1).history.loss


def test_correlated_columns_and_outliers_need_no_care():
    seen, new = Generator("smooth", 1200, 2, signal="linear").draw(5)
    mixing = np.eye(10) + 3  # the columns correlate at 0.99
    seen, new = (data._replace(x=data.x @ mixing, y=data.y @ mixing) for data in (seen, new))
    x, y = seen.x.copy(), seen.y.copy()
    x[:3, 0] = y[:3, 4] = 1e6
    assert confound.signal_kept(scores_of(fit(DPCCA(2), (x, y), seen.z)), seen, new) > 0.85


def test_with_z_at_hand_it_is_as_good_as_pcca_where_z_acts_linearly(tmp_path):
    rng = np.random.default_rng(0)
    z, size = pd.DataFrame({"age": rng.normal(size=2000)}), rng.normal(size=(2000, 1))
    x, y = (np.c_[size + z + 0.2 * rng.normal(size=size.shape), rng.normal(size=(2000, 4))] for _ in "xy")
    seen, new = confounded.Data(x, y, z).split(1000)
    fitted, peer = (fit(model, seen[:2], seen.z) for model in (DPCCA(1, invariance=1e3), PCCA(1)))
    found, expected = (confound.correlations(*scores_of(own)(new, True)) for own in (fitted, peer))
    assert found > expected - 0.005 > 0.9
    assert confound.leak(scores_of(fitted), seen, new) < 0.05
    jaxcca.save(tmp_path, fitted)
    traced = jax.jit(lambda own, x, z: own.transform(x, 0, z))(jaxcca.load(tmp_path), new.x, new.z.to_numpy())
    assert_allclose(traced, fitted.transform(new.x, 0, new.z), atol=1e-4)


def test_an_adapted_model_saves_traces_and_goes_on(small, tmp_path):
    fitted, seen, new = small
    jaxcca.save(tmp_path, fitted)
    loaded = jaxcca.load(tmp_path)
    assert_allclose(loaded.transform(new.x, 0, new.z), fitted.transform(new.x, 0, new.z), atol=1e-6)
    pd.testing.assert_frame_equal(loaded.summary().leak, fitted.summary().leak)
    assert_allclose(jax.jit(lambda own, x: own.transform(x))(loaded, new.x), fitted.transform(new.x), atol=1e-4)
    further = fit(DPCCA(2), seen[:2], seen.z, start=fitted, epochs=2)
    assert confound.signal_kept(scores_of(further), seen, new) > 0.9


@pytest.mark.tiny
def test_a_published_variant_warns_and_gives_no_p_value():
    seen, new = Generator("smooth", 1000, 2).draw(5, 500)
    with pytest.warns(JaxccaWarning, match="Z may still be in both views"):
        fitted = fit(DPCCA(2, variant="a", linear_start=True, splines=()), seen[:2], seen.z, epochs=1, validation=0.2)
    assert "p" not in fitted.summary().leak
    with pytest.warns(JaxccaWarning, match="no p-value is valid"):
        assert list(held_out_test(fitted, new[:2], new.z)) == ["correlation"]


def test_more_components_than_are_free_of_z_need_z(small):
    with pytest.raises(InputError, match="pass given="):
        fit(DPCCA(10), small[1][:2], small[1].z).transform(small[1].x)


def test_leak_measures_known_shares():
    rng = np.random.default_rng(0)
    z, signal = rng.uniform(-2, 2, (6000, 3)), rng.normal(size=(6000, 1))
    wave = np.cos(2 * z[:, :1]) / np.cos(2 * z[:, 0]).std()
    x, y = wave + signal, wave + signal + 2**0.5 * rng.normal(size=signal.shape)
    table = leak(fit(CCA(1), (x[:2000], y[:2000])), (x[2000:], y[2000:]), z[2000:]).loc[1]
    expected = {"leak 0": 1 / 2, "leak 1": 1 / 4, "correlation": 0.5**0.5, "surviving": 3**-0.5}
    assert_allclose(table[list(expected)], list(expected.values()), atol=0.04)


def test_the_held_out_test_rejects_at_its_rate_with_heavy_tails_and_groups():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(40), 5)
    draws = [[rng.standard_t(3, (40, 1))[groups] + rng.normal(size=(200, 1)) for _ in "fg"] for _ in range(600)]
    grouped, ignored = (
        np.mean([Evidence.of(own, None, None, groups=labels).p[0] <= 0.05 for own in draws])
        for labels in (groups, None)
    )
    assert 0.025 < grouped < 0.075 < ignored


def test_checks_name_what_is_wrong(small):
    fitted, _, new = small
    for arguments, message in [
        ((fitted.model, new[:2], new.z), "is not fitted"),
        ((fitted, new.x, new.z), "pass them together"),
        ((fitted, new[:2], None), "pass given="),
        ((fitted, (new.x[:9], new.y[:9]), new.z[:9]), "too few rows"),
        ((fitted, new[:2], new.z[:50]), "row counts differ"),
    ]:
        with pytest.raises(InputError, match=message):
            leak(*arguments)


def test_the_plot_picks_the_column_that_leaks():
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    seen = Generator("linear", 500, 1).draw(5)[0]
    z = seen.z.rename(columns={"z0": "$age_{"}).assign(site=["$a", "b$"] * 250, noise=np.sin(np.arange(500)))
    fitted = fit(CCA(1), seen[:2])
    for column, name in ((None, "$age_{"), ("site", "site"), (2, "noise")):
        ax = jaxcca.plot.leak(fitted, seen[:2], z, column=column)
        ax.figure.canvas.draw()
        assert ax.get_xlabel() == name


def test_invariant_cca_solves_its_generalised_eigenproblem():
    x, y, z = (v - v.mean(0) for v in reference.views(300, (5, 4, 3)))
    views = np.hstack([x / x.std(0), y / y.std(0)])
    rest = views - z @ np.linalg.lstsq(z, views)[0]
    limit, cross = (rest.T @ rest + 7 * (views - rest).T @ (views - rest)) / 300, rest.T @ rest / 300
    same = (np.arange(9) < 5) == (np.arange(9) < 5)[:, None]
    expected = eigh(cross * ~same, limit * same)[1][:, :-3:-1] * 2**0.5
    found = np.vstack(invariant_cca(np.cov(np.c_[views, z].T, ddof=0), (5, 4), 2, 7.0)[0])
    assert_allclose(found * np.sign(found[0] * expected[0]), expected, atol=1e-4)


def test_a_natural_spline_is_scipys_inside_and_straight_beyond():
    spline = Spline.at_quantiles(np.random.default_rng(0).exponential(size=200), 5, runs_on=True)
    peer, points = CubicSpline(spline.knots, np.eye(6), bc_type="natural"), np.linspace(-3, 12, 99)
    inside = points.clip(*spline.knots[[0, -1]])
    assert_allclose(spline(points), peer(inside) + (points - inside)[:, None] * peer(inside, 1), atol=1e-10)


def test_pcca_with_splines_is_pcca_on_rs_basis(tmp_path):
    seen, new = Generator("smooth", 600, 1, signal="linear").draw(5)
    age = seen.z["z0"].to_numpy()
    # As in R's ns: the B-splines' combinations whose second derivative is 0 at both ends.
    basis = BSpline(np.pad(np.quantile(age, np.linspace(0, 1, 7)), 3, "edge"), np.eye(9), 3)
    natural = basis(age) @ np.linalg.svd(basis([age.min(), age.max()], 2))[2][2:].T
    model = PCCA(2, splines=["z0"], spline_dof=6)
    fitted = fit(model, seen[:2], seen.z)
    assert_allclose(fitted.correlations, reference.correlations(seen.x, seen.y, natural)[:2], atol=1e-5)
    assert_allclose(
        permutation_test(model, seen[:2], seen.z, permutations=9).table["correlation"], fitted.correlations, 1e-5
    )
    jaxcca.save(tmp_path, fitted)
    traced = jax.jit(lambda own, x, z: own.transform(x, 0, z))(jaxcca.load(tmp_path), new.x, new.z.to_numpy())
    assert_allclose(traced, fitted.transform(new.x, 0, new.z), atol=1e-4)
    for name in ("z1", 1, "site"):
        with pytest.raises(InputError, match="not a column of numbers"):
            fit(PCCA(2, splines=[name]), seen[:2], seen.z.assign(site=["a", "b"] * 300))


def by_site(sites, rows):
    """Views whose only link is their site, and the correlation that is left within sites."""
    rng = np.random.default_rng(0)
    site = rng.permutation(rows) % sites
    effect = 4 * rng.normal(size=(sites, 1))[site]
    views = [effect + rng.normal(size=(rows, 1)) for _ in "xy"]
    rest = [x - np.bincount(site, x[:, 0])[site, None] / np.bincount(site)[site, None] for x in views]
    return views, site, abs(np.corrcoef(rest[0].T, rest[1].T)[0, 1])


@pytest.mark.parametrize("form", ["family{}", "St Mary clinic {}"])
def test_a_list_of_over_a_thousand_labels_is_labels(form):
    views, site, expected = by_site(1100, 3300)
    assert_allclose(fit(PCCA(1), views, list(map(form.format, site))).correlations, expected, atol=1e-5)


def test_a_list_of_ids_is_refused():
    views, site, _ = by_site(90, 100)
    with pytest.raises(InputError, match="90 different labels in 100 rows"):
        fit(PCCA(1), views, [f"family{number}" for number in site])


def test_a_stream_takes_labels_that_its_first_chunk_lacks():
    (x, y), site, expected = by_site(30, 600)
    z = pd.DataFrame({"site": pd.Categorical(site)})
    for given in (z, z["site"]):
        chunks = [(x[own], y[own], given.iloc[own]) for own in np.split(np.argsort(site), 6)]
        assert_allclose(fit(PCCA(1), Stream(chunks)).correlations, expected, atol=1e-5)


def test_whole_numbers_in_z_can_be_marked_as_labels():
    views, site, expected = by_site(12, 300)
    z = pd.DataFrame({"site": site, "sex": site % 2})
    assert_allclose(fit(PCCA(1), views, z.astype({"site": "category"})).correlations, expected, atol=1e-5)
    assert_allclose(fit(PCCA(1, splines=["site"], spline_dof=11), views, z).correlations, expected, atol=1e-5)


def test_cross_validation_takes_a_constant_z_and_a_level_that_occurs_once():
    views, site, _ = by_site(3, 300)
    for constant in (np.ones(300), ["one"] * 300, pd.DataFrame({"a": ["one"] * 300, "b": 2.0})):
        assert_allclose(cross_validate(PCCA(1), views, constant), cross_validate(CCA(1), views), atol=1e-5)
    with pytest.warns(JaxccaWarning, match=r"1 row\(s\) were not scored"):
        assert abs(cross_validate(PCCA(1), views, ["rare", *(f"site {own}" for own in site[1:])])[1].mean()) < 0.2


@pytest.mark.parametrize("task", ["faces", "impac"])
def test_real_data(task, data_folder):
    seen, new = getattr(confounded, task)(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*whole numbers")
        fitted, peer = (fit(model(confound.COMPONENTS[task]), seen[:2], seen.z) for model in (DPCCA, PCCA))
    assert confound.leak(scores_of(fitted), seen, new, given=task == "impac") < 0.05
    if task == "faces":
        assert (
            KNeighborsClassifier(5).fit(fitted.transform(seen.x), seen.truth).score(fitted.transform(new.x), new.truth)
            > 0.8
        )
    else:
        ours, theirs = (confound.correlations(*scores_of(own)(new, True)).mean() for own in (fitted, peer))
        assert ours > theirs - 0.005
