"""The terms of Z: as the user states them, as the search finds them, and the check that Z has gone."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.interpolate import CubicSpline

import jaxcca
from jaxcca import DPCCA, PCCA, PLS, InputError, JaxccaWarning, fit, inference
from jaxcca.confounds import adjusting
from jaxcca.transforms import given_features
from tests import reference

pytestmark = pytest.mark.tiny

RNG, SIZE = np.random.default_rng(3), 900
Z = pd.DataFrame(
    {"age": RNG.uniform(20, 80, SIZE), "body mass": RNG.normal(25, 3, SIZE), "dose": RNG.normal(size=SIZE)}
)
Z = Z.assign(sex=RNG.choice(["f", "m"], SIZE), site=RNG.integers(9, size=SIZE))
AGE, MASS, IS_MALE, SITES = (
    Z["age"].to_numpy(),
    Z["body mass"].to_numpy(),
    1.0 * (Z["sex"] == "m"),
    np.eye(9)[Z["site"]],
)
EFFECTS = {
    "curve": np.sin(AGE / 10),
    "step": MASS > 26,
    "interaction": (AGE - 50) * (IS_MALE - 0.5),
    "codes": SITES @ RNG.normal(size=9),
    "surface": np.sin(AGE / 15) * np.tanh(Z["dose"]),
    "sum": np.cos((AGE - 50) / 17 + (MASS - 25) / 3 - Z["dose"]),
}


def noise(rows, *widths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rows, width)) for width in widths]


def moved_by(effect, seed=0):
    effect = np.asarray(effect, float)
    return [x + effect[:, None] / effect.std() for x in noise(len(effect), 4, 3, seed=seed)]


def natural(x, dof):
    return CubicSpline(np.quantile(x, np.linspace(0, 1, dof + 1)), np.eye(dof + 1), bc_type="natural")(x)[:, 1:]


VIEWS = moved_by(sum(np.asarray(effect, float) / np.std(effect) for effect in EFFECTS.values()))


@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("age", [AGE]),
        ("s(age) + sex*age + C(site)", [natural(AGE, 5), IS_MALE, IS_MALE * AGE, SITES[:, 1:]]),
        ("s(age, 3) + s(`body mass`, df=4)", [natural(AGE, 3), natural(MASS, 4)]),
        ("age:`body mass`", [AGE * MASS]),
        ("step(`body mass`, 26) + site", [MASS > 26, Z["site"]]),
        ("s(0.5*age - 2*`body mass`, 2)", [natural(AGE / 2 - 2 * MASS, 2)]),
        (". - site", [AGE, MASS, Z["dose"], IS_MALE]),
    ],
)
def test_stated_terms_are_removed_and_no_others(terms, columns, tmp_path):
    expected = reference.correlations(*VIEWS, np.column_stack(columns).astype(float))[:2]
    jaxcca.save(tmp_path, fit(PCCA(2, terms=terms), VIEWS, Z))
    fitted = jaxcca.load(tmp_path)
    assert_allclose(fitted.correlations, expected, atol=1e-5)
    assert fitted.terms == terms
    f, g = (fitted.transform(x, view, Z) for view, x in enumerate(VIEWS))
    assert_allclose(reference.correlations(f, g), expected, atol=1e-5)
    assert_allclose(jax.jit(lambda x: fitted.transform(x, 0, Z))(VIEWS[0]), f, atol=1e-3)


@pytest.mark.parametrize(
    "model", [PLS(1), jaxcca.GCCA(1), jaxcca.SparseCCA(1), jaxcca.PPCCA(1), jaxcca.InvariantCCA(1), DPCCA(1)], ids=str
)
def test_every_partial_model_takes_terms(model):
    views = moved_by(EFFECTS["curve"])
    curved, straight = (fit(model.replace(terms=terms), views, Z) for terms in ("s(age)", "dose"))
    assert curved.correlations[0] < 0.2 < 0.5 < straight.correlations[0]


def test_what_stated_terms_leave_in_is_in_the_first_lines():
    summary = fit(PCCA(1, terms="age"), moved_by(EFFECTS["curve"]), Z).summary()
    assert summary.notes[0].startswith("Z still predicts both views")


def test_a_column_that_the_terms_leave_out_may_have_new_levels():
    fitted = fit(PCCA(1, terms="age"), VIEWS, Z)
    assert_allclose(fitted.transform(VIEWS[0][:3], 0, Z[:3].assign(sex="x")), fitted.transform(VIEWS[0][:3], 0, Z[:3]))


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("__import__('pathlib').Path('ran').touch()", "cannot be read"),
        ("s(open('ran', 'w'))", "cannot be read"),
        ("{open('ran', 'w')}", "cannot be read"),
        ("s(age, open('ran', 'w'))", "cannot be read"),
        ("y ~ age", "cannot be read"),
        ("age +", "cannot be read"),
        ("age^2", "power"),
        ("weight", "not a column of Z; use some of age, `body mass`"),
        ("s(sex)", "column of labels"),
        ("s(age, 1000)", "1 to 100 degrees"),
        ("1", "names no column"),
        (["age"], "give a formula"),
    ],
)
def test_a_formula_is_never_run_and_a_bad_one_is_explained(terms, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        fit(PCCA(1, terms=terms), VIEWS, Z)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", EFFECTS)
def test_found_terms_remove_the_effect_and_can_be_pasted_back(name):
    views = moved_by(EFFECTS[name])
    fitted = fit(PCCA(1), views, Z)
    (pasted,) = re.findall('terms="(.*?)"', str(fitted.summary()))
    again = fit(PCCA(1, terms=pasted), views, Z)
    assert fitted.correlations[0] < 0.2
    assert_allclose(again.transform(views[0], 0, Z), fitted.transform(views[0], 0, Z), atol=1e-4)


def test_a_curve_is_level_past_the_training_rows():
    fitted = fit(PCCA(1, terms="s(age)"), moved_by(EFFECTS["curve"]), Z)
    rows = np.zeros((2, 4))
    at_the_end, far_out = fitted.transform(rows, 0, Z[:2].assign(age=[AGE.max(), 800]))
    assert_allclose(far_out, at_the_end, atol=1e-6)


def test_a_new_row_whose_confound_runs_on_past_the_curve_stops():
    rng = np.random.default_rng(0)
    z = np.r_[rng.uniform(-2, 2, 600), 2.05, 7][:, None]
    x, y = z**2 + 0.3 * rng.normal(size=(2, len(z), 1))
    fitted = fit(PCCA(1), (x[:600], y[:600]), z[:600])
    assert abs(fitted.transform(x[:601], 0, z[:601])).max() < 5
    with pytest.raises(InputError, match=r"past the training rows in row\(s\) \[601\]"):
        fitted.transform(x, 0, z)


@pytest.mark.parametrize("terms", [None, "site*dose"])
def test_a_new_site_gets_the_common_slope(terms):
    site, dose = Z["site"].to_numpy(), Z["dose"].to_numpy()
    views = [x + (np.array([1, 3, 1, 3, 1, 3, 1, 3, 2])[site] * dose)[:, None] for x in noise(SIZE, 1, 1)]
    z, new = pd.DataFrame({"site": [f"site {own}" for own in site], "dose": dose}), site == 8
    fitted = fit(PCCA(1, terms=terms), [x[~new] for x in views], z[~new])
    assert fitted.correlations[0] < 0.1
    assert abs(np.corrcoef(fitted.transform(views[0][new], 0, z[new])[:, 0], dose[new])[0, 1]) < 0.25
    assert abs(inference.cross_validate(PCCA(1, terms=terms), views, z, folds=[np.flatnonzero(new)])[1][0]) < 0.25


def test_impac_at_a_new_site(data_folder):
    files = (data_folder / "impac" / name for name in ("anatomy.csv.gz", "participants.csv"))
    table = pd.merge(*(pd.read_csv(file, dtype={"subject_id": str}) for file in files))
    views = table.filter(regex="^[lr]h_"), table.filter(regex="^(Left|Right)-").loc[:, lambda frame: frame.std() > 0]
    z, new = table[["site", "sex", "age", "eTIV"]].astype({"site": "category", "sex": "category"}), table["site"] == 7
    seen = ~new & (np.random.default_rng(0).random(len(table)) > 0.15)
    fitted = fit(PLS(1), [x[seen] for x in views], z[seen])
    f, g = (fitted.transform(x[new], view, z[new])[:, 0] for view, x in enumerate(views))
    assert_allclose(np.corrcoef([f, g, z["eTIV"][new]])[0, 1:], [0.11, 0], atol=0.1)
    by_site = inference.cross_validate(PLS(1), views, z, groups=z["site"], folds="loo")
    assert by_site[1].mean() == pytest.approx(0.41, abs=0.03)


@pytest.mark.parametrize(("rows", "columns"), [(150, 80), (60, 1), (400, 5), (400, 30)])
def test_a_linear_z_seldom_gets_a_term(rows, columns):
    def has_terms(seed):
        z, shared, *views = noise(rows, columns, 1, 4, 4, seed=seed)
        slopes = np.random.default_rng([seed, 1]).normal(size=(2, columns, 4))
        return bool(fit(PCCA(2), [x + shared + z @ own for x, own in zip(views, slopes, strict=True)], z).terms)

    assert sum(map(has_terms, range(100))) <= 2


@pytest.mark.parametrize(("columns", "form"), [(258, np.asarray), (1, sparse.csr_array)], ids=["wide Z", "sparse"])
def test_a_square_is_removed_from_sparse_views_and_among_many_columns(columns, form):
    z = np.random.default_rng(1).uniform(-1, 1, (2000, columns))
    x, y = moved_by(z[:, -1] ** 2)
    assert fit(PCCA(1), (form(x), y), z).correlations[0] < 0.15


@pytest.mark.parametrize("groups", [np.arange(3000).clip(1), np.arange(3000) // 3], ids=["one pair", "triples"])
def test_a_confound_stops_the_fit_of_grouped_rows_too(groups):
    z = np.random.default_rng(0).uniform(-1, 1, (3000, 3))
    with pytest.raises(InputError, match="Z still predicts both views"):
        fit(PCCA(1), moved_by(np.sign(z).prod(1)), z, groups=groups)


def test_what_subjects_share_is_no_effect_of_their_z():
    subject = np.arange(1000) // 20
    shared, age = noise(50, 1, 1, seed=1)
    fitted = fit(PCCA(1), [x + shared[subject] for x in noise(1000, 3, 3)], age[subject], groups=subject)
    assert fitted.terms is None
    assert fitted.correlations[0] > 0.6


def test_the_summary_says_first_that_a_z_of_text_was_not_checked():
    text = [f"note {i % 7} of the ward {i % 11} on day {i}" for i in range(200)]
    summary = fit(PCCA(1), noise(200, 3, 3), text, text=jaxcca.TextFeatures()).summary()
    assert str(summary).split("\n\n")[1].startswith("Z was not searched or checked, since it is text")


@pytest.mark.parametrize("model", [PCCA(1), PLS(1), jaxcca.PPCCA(1)], ids=str)
def test_refits_reuse_the_search(model, monkeypatch):
    searches, search = [], adjusting._searched
    monkeypatch.setattr(adjusting, "_searched", lambda *arguments: searches.append(1) or search(*arguments))
    views = moved_by(EFFECTS["curve"])
    assert abs(fit(model, views, Z).summary().held_out[1]) < 0.12
    assert len(searches) == 1
    if not isinstance(model, jaxcca.PPCCA):
        assert abs(inference.cross_validate(model, views, Z, missing="mean")[1].mean()) < 0.12
        assert len(searches) == 2


def test_the_forests_grow_only_for_their_table(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("jaxcca.confounds.evidence._out_of_bag")
        summary = fit(DPCCA(2), moved_by(EFFECTS["curve"]), Z).summary()
        assert "Held-out correlations" in str(summary)
    assert summary.leak["leak given Z"].max() < 0.05


@pytest.mark.parametrize("model", [PCCA(3), jaxcca.InvariantCCA(3)], ids=str)
def test_a_saved_model_holds_nothing_of_a_row_that_is_alone_in_its_level(model, tmp_path):
    z = pd.DataFrame({"site": ["alone", *Z["sex"][1:]], "age": AGE})
    predictions = []
    for first in (0.0, 9.0):
        x, y = (np.vstack([np.full(view.shape[1], first), view[1:]]) for view in moved_by(AGE))
        jaxcca.save(tmp_path, fit(model, (x, y), z))
        fitted = jaxcca.load(tmp_path)
        predictions.append([fitted.predict(np.ones((2, view.shape[1])), i, z[:2]) for i, view in enumerate((x, y))])
        assert_allclose(fitted.transform(x, 0, z)[0], 0, atol=1e-5)
    assert_allclose(*map(np.hstack, predictions), atol=1e-9)


def test_a_number_that_one_row_has_for_a_level_is_not_saved(tmp_path):
    fitted = fit(PCCA(1, terms="C(site)"), VIEWS, Z.assign(site=[11, *Z["site"][1:]]))
    with pytest.raises(InputError, match=r"'site'.*give the row away.*category"):
        jaxcca.save(tmp_path, fitted)


def test_predict_leaves_out_only_the_rows_of_a_new_site():
    fitted, z = fit(PCCA(1, splines=()), VIEWS, Z), Z[:208].copy()
    z.loc[:2, "sex"] = "unknown"
    with pytest.warns(JaxccaWarning, match="3 row"):
        predicted = fitted.predict(VIEWS[0][:208], 0, z)
    assert np.isnan(predicted[:3]).all()
    assert_allclose(predicted[3:], fitted.predict(VIEWS[0][3:208], 0, Z[3:208]))
    with pytest.raises(InputError, match="not seen in fit"):
        fitted.predict(VIEWS[0][:3], 0, z[:3])


def test_the_command_takes_terms_and_its_report_states_them(command):
    pytest.importorskip("matplotlib", reason="install the extra 'plot'")
    for name, x in zip("xy", views := moved_by(EFFECTS["curve"]), strict=True):
        np.save(f"{name}.npy", x)
    Z.to_csv("z.csv", index=False)
    line = "fit x.npy y.npy --given z.csv --components 1 --json"
    stated = json.loads(command(f"{line} --terms s(age)+sex").out)
    assert_allclose(stated["correlations"], fit(PCCA(1, terms="s(age) + sex"), views, Z).correlations, atol=1e-6)
    found = json.loads(command(f"{line} --permutations 99 --report report").out)
    (methods,) = re.findall("<h2>Methods</h2><p>(.*?)</p>", Path("report/report.html").read_text("utf-8"))
    assert f"adjusted by regression on {found['terms']}, where s(x) is a natural cubic spline" in methods
    assert "We treated the observations as independent." in methods
    assert "against 99 sign flips of rows." in methods


def test_rounding_does_not_choose_the_features_of_z_for_views_of_unequal_width():
    rng = np.random.default_rng(0)
    z, x, y = rng.uniform(-2, 2, (2000, 1)), rng.normal(size=(2000, 2)), rng.normal(size=(2000, 20))
    y += 0.15 * np.cos(z * np.arange(1, 21) / 2)
    first, *others = (given_features(z, (x, y[:, rng.permutation(20)]))(z) for _ in range(4))
    for other in others:
        assert_allclose(abs(other), abs(first), atol=1e-4)
