"""With nothing but the defaults, a partial model's finding is free of Z, or the call stops and names the cause."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxcca
from benchmarks.quality import confounded
from jaxcca import (
    GCCA,
    PCCA,
    PLS,
    InputError,
    fit,
)
from jaxcca.estimators import LinearCCA
from jaxcca.inference import cross_validate
from tests import reference
from tests.inference.studies import (
    moved_by,
    noise,
)

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


AGE, DOSE = np.random.default_rng(1).uniform(-1, 1, (2, 600))


CURVED = moved_by(AGE**2)


@pytest.mark.parametrize(
    ("effect", "named"), [(AGE**2, "s(age, "), (AGE * DOSE, "age:dose"), (AGE > 0.3, "step(age, 0.3")]
)
def test_what_z_still_predicts_is_removed_and_named(effect, named, tmp_path):
    views, z = moved_by(1.0 * effect), pd.DataFrame({"age": AGE, "dose": DOSE})
    jaxcca.save(tmp_path, fit(PCCA(1), views, z))
    summary = (fitted := jaxcca.load(tmp_path)).summary()
    assert fitted.correlations[0] < 0.2
    assert abs(summary.held_out[1]) < 0.12
    assert named in summary.title
    traced = jax.jit(lambda model, x, z: model.transform(x, 0, z))(fitted, views[0], z.to_numpy())
    assert_allclose(traced, fitted.transform(views[0], 0, z), atol=1e-3)
    for textbook in (PCCA(1, splines=()), PCCA.published(1)):
        assert_allclose(
            fit(textbook, views, z).correlations, reference.correlations(*views, z.to_numpy())[:1], atol=1e-6
        )


@pytest.mark.parametrize(
    "model",
    [
        PLS(1),
        GCCA(1),
        jaxcca.SparseCCA(1),
        jaxcca.PPCCA(1),
        jaxcca.InvariantCCA(1),
        jaxcca.DPCCA(1),
        jaxcca.OnlineDPCCA(1),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_partial_model_removes_sites_that_are_numbers(model):
    site = np.arange(1200) % 60
    effect = np.random.default_rng(0).normal(size=60)[site]
    fitted, new = fit(model, moved_by(effect), site), moved_by(effect, seed=1)
    assert abs(reference.correlations(*(fitted.transform(x, i, site) for i, x in enumerate(new)))[0]) < 0.12


@pytest.mark.parametrize(("sites", "rows"), [(12, 600), (12, 48), (60, 1200)])
def test_sites_as_numbers_give_what_labels_do(sites, rows):
    site = np.arange(rows) * sites // rows
    views = moved_by(np.random.default_rng(0).normal(size=sites)[site])
    expected = reference.correlations(*views, np.eye(sites)[site, 1:])[:1]
    assert_allclose(fit(PCCA(1), views, site).correlations, expected, atol=1e-5)


def test_labels_in_z_equal_their_indicators():
    site = np.array(["north", "south", "west"])[(Z[:, 0] > 0) * 1 + (Z[:, 0] > 1)]
    for z, numbers in ((pd.DataFrame({"site": site, "age": Z[:, 1]}), Z[:, 1:2]), (list(site), Z[:, :0])):
        expected = reference.correlations(X, Y, np.c_[site == "north", site == "west", numbers])
        assert_allclose((fitted := fit(PCCA(5), (X, Y), z)).correlations, expected, atol=1e-6)
    assert_allclose(fitted.transform(X[0], given=site[0]), fitted.transform(X, given=site)[0], atol=1e-6)
    with pytest.raises(InputError, match=r"'east'.*not seen"):
        fitted.transform(X[:1], given=["east"])


def test_a_stream_is_read_again_for_its_curves_or_stops():
    def chunks():
        return ((CURVED[0][i : i + 100], CURVED[1][i : i + 100], AGE[i : i + 100]) for i in range(0, 600, 100))

    streamed, whole = fit(PCCA(1), jaxcca.Stream(chunks)), fit(PCCA(1), CURVED, AGE)
    assert_allclose(streamed.correlations, whole.correlations, atol=1e-5)
    assert_allclose(streamed.summary().held_out, whole.summary().held_out, atol=1e-5)
    with pytest.raises(InputError, match="another pass"):
        fit(PCCA(1), jaxcca.Stream(chunks()))


def test_an_effect_that_no_term_fits_stops_the_fit():
    z = np.random.default_rng(0).uniform(-1, 1, (3000, 3))
    with pytest.raises(InputError, match=r"Z still predicts both views.*splines=\(\)") as stop:
        fit(PCCA(1), moved_by(np.sign(z).prod(1)), z)
    assert stop.value.fitted.correlations[0] > 0.5


def test_nhanes_shuffled_within_age_and_sex_has_nothing_left(data_folder):
    x, y, z, _ = confounded.nhanes(0)[0]
    rng, order = np.random.default_rng(0), np.arange(len(z))
    for rows in z.groupby(list(z), observed=True).indices.values():
        order[rows] = rng.permutation(rows)
    assert fit(PCCA(1, splines=()), (x, y[order]), z).correlations[0] > 0.3
    assert abs(fit(PCCA(1), (x, y[order]), z).summary().held_out[1]) < 0.03


def test_scores_are_free_of_z_unless_raw_ones_are_asked_for(command):
    fitted, estimator = fit(PCCA(2), (X, Y), Z), LinearCCA(2).fit(X, Y, given=Z)
    for call in (lambda: fitted.transform(X), lambda: estimator.score(X, Y), lambda: estimator.transform(X)):
        with pytest.raises(InputError, match=r"pass given=.*raw=True"):
            call()
    assert_allclose(fitted.transform(X, raw=True), (X - X.mean(0)) @ fitted.weights(), atol=1e-5)
    assert fitted.embed(X).shape == (len(X), 2)
    jaxcca.save("model", fitted)
    np.save("x.npy", X)
    assert "--raw" in command("transform model x.npy", 2).err
    assert len(command("transform model x.npy --raw").out.splitlines()) == len(X) + 1


def test_given_is_a_confound_to_gcca(command):
    for name, x in zip("xyz", (X, Y, Z), strict=True):
        np.save(f"{name}.npy", x)
    result = json.loads(command("fit x.npy y.npy --given z.npy --model gcca --components 2 --json").out)
    assert_allclose(result["correlations"], reference.correlations(X, Y, Z)[:2], atol=1e-5)
    assert_allclose(result["held_out"], cross_validate(PCCA(2), (X, Y), Z).mean(), atol=1e-5)


def test_gcca_removes_z_unless_it_is_to_be_a_view():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(500, 1))
    views = [4 * z + rng.normal(size=(500, 3)) for _ in range(3)]
    assert fit(GCCA(1, partial=False), views, z).correlations[0] > 0.9
    assert fit(GCCA(1), views, z).correlations[0] < 0.15
    views[2][::3] = np.nan
    assert fit(GCCA(1, partial=True), views, z).correlations[0] < 0.15
    assert abs(cross_validate(GCCA(1, partial=True), views, z).mean()[1]) < 0.15


def test_a_sparse_z_is_removed_in_full():
    family = np.arange(3300) // 3
    views, z = moved_by(np.random.default_rng(0).normal(size=1100)[family]), sparse.eye(1100, format="csr")[family]
    rests = [x - x.reshape(1100, 3, -1).mean(1)[family] for x in views]
    assert_allclose(fit(PCCA(1), views, z).correlations, reference.correlations(*rests)[:1], atol=1e-5)


def test_a_z_that_cannot_be_removed_stops_the_fit():
    names = ["".join(np.random.default_rng(i % 180).choice(list("abcdefgh"), 7)) for i in range(330)]
    for z, options, message in [
        (names, {}, "180 different labels"),
        (pd.DataFrame({"age": np.nan, "dose": DOSE[:330]}), {}, "'age' of Z has no values"),
        (np.where(DOSE > 0.6, np.nan, AGE)[:330], {"missing": "mean"}, 'missing="drop"'),
        (sparse.eye(330, 20_000, format="csr"), {}, "limit is 10,000"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(PCCA(1), noise(330, 3, 3), z, **options)


@pytest.mark.parametrize(("rows", "columns", "seed"), [(5000, 25, 0), (500, 50, 1)])
def test_curves_of_sums_of_many_columns_are_removed(rows, columns, seed):
    seen, new = confounded.Generator("index", rows, columns).draw(seed)
    fitted = fit(PCCA(1), seen[:2], seen.z)
    f, g = (fitted.transform(new[view], view, new.z)[:, 0] for view in (0, 1))
    assert abs(np.corrcoef(f, g)[0, 1]) < 0.1


def test_a_leak_in_two_of_many_columns_stops_the_fit():
    seen = confounded.Generator("interaction", 2000, 50, heavy=True).draw(0)[0]
    with pytest.raises(InputError, match="Z still predicts both views"):
        fit(PCCA(2), seen[:2], seen.z)


@pytest.mark.parametrize(("shape", "seed"), [("labels", 0), ("interaction", 1), ("smooth", 3)])
def test_a_few_rows_of_far_z_stop_the_fit(shape, seed):
    seen = confounded.Generator(shape, 500, 1, heavy=True).draw(seed)[0]
    with pytest.raises(InputError, match="most extreme is a guess"):
        fit(PCCA(2), seen[:2], seen.z)
