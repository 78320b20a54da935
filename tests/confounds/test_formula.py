"""The terms of Z as the user states them."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.interpolate import BSpline, CubicSpline

import jaxcca
from benchmarks.quality.confounded import Generator
from jaxcca import DPCCA, PCCA, PLS, InputError, fit
from jaxcca.inference import permutation_test
from tests import reference
from tests.confounds.studies import AGE, EFFECTS, IS_MALE, MASS, SITES, VIEWS, Z, moved_by

pytestmark = pytest.mark.tiny


def natural(x, dof):
    return CubicSpline(np.quantile(x, np.linspace(0, 1, dof + 1)), np.eye(dof + 1), bc_type="natural")(x)[:, 1:]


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
        ("s(age, 1e999)", "cannot be read"),
        pytest.param(f"s(age, {10**400})", "cannot be read", id="a huge integer"),
        pytest.param("age + " * 30 + "*".join(["age"] * 30), "too many products", id="a long sum and a long product"),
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


def test_levels_of_a_column_of_labels_are_that_column():
    as_levels, as_it_is = (fit(PCCA(1, terms=terms), VIEWS, Z) for terms in ("C(sex)", "sex"))
    assert_allclose(as_levels.correlations, as_it_is.correlations)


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
