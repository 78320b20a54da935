"""With nothing but the defaults, a finding is right, or the call stops and names the cause."""

import copy
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, sparse
from sklearn import model_selection

import jaxcca
from benchmarks.quality import confounded, null_studies
from jaxcca import CCA, GCCA, PCCA, PLS, InputError, fit, inference
from jaxcca.estimators import LinearCCA
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views()


def noise(rows, *widths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rows, width)) for width in widths]


def moved_by(effect, seed=0):
    """Two views that share nothing else."""
    return [x + 2 * effect[:, None] / effect.std() for x in noise(len(effect), 4, 3, seed=seed)]


def rejected(draw, model=None, count=100, **options):
    tests = (
        inference.permutation_test(model or CCA(1), *draw(seed), permutations=99, **options) for seed in range(count)
    )
    return np.mean([test.table["p"][1] <= 0.05 for test in tests])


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
    assert_allclose(result["held_out"], inference.cross_validate(PCCA(2), (X, Y), Z).mean(), atol=1e-5)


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


def uneven_sites(seed):
    site = np.arange(200) // 50
    return [x * (1 + (site == 0))[:, None] for x in noise(200, 6, 6, seed=seed)], pd.Categorical(site)


def test_unequal_spread_needs_no_stating():
    assert rejected(uneven_sites, PCCA(1)) <= 0.1
    assert rejected(lambda seed: uneven_sites(seed)[:1]) <= 0.1


def series(seed):
    return ([signal.lfilter([1], [1, -0.9], x, axis=0) for x in noise(300, 6, 6, seed=seed)],)


def subjects(seed):
    subject = np.arange(150) // 5
    return ([pd.DataFrame(x[subject] + x[30:], subject) for x in noise(180, 3, 3, seed=seed)],)


def copies(seed):
    rows = np.random.default_rng(seed).permutation(150) % 50
    return ([x[rows] for x in noise(50, 3, 3, seed=seed)],)


@pytest.mark.parametrize(
    ("draw", "model", "said"),
    [
        (series, CCA(1), "a series"),
        (subjects, CCA(1), "30 groups"),
        (copies, CCA(1), "50 groups"),
    ],
)
def test_folds_and_tests_allow_for_how_the_rows_depend(draw, model, said):
    assert rejected(draw, model) <= 0.1
    assert rejected(draw, model, 30, dependence="independent") > 0.25
    assert abs(np.mean([fit(model, *draw(seed)).summary().held_out[1] for seed in range(20)])) < 0.1
    summary = fit(model, *draw(0)).summary()
    with pytest.raises(InputError, match=f"withheld.*{said}"):
        _ = summary.tests
    assert said in summary.held_out_method
    assert said in inference.permutation_test(model, *draw(0), permutations=19).method
    assert said in inference.cross_validate(model, *draw(0)).attrs["method"]
    assert said in inference.bootstrap(model, *draw(0), draws=2).correlations.attrs["method"]
    assert len(fit(model, *draw(0), dependence="independent").summary().tests)


@pytest.mark.parametrize("draw", [series, subjects])
def test_a_real_signal_in_dependent_rows_is_still_found(draw):
    def with_signal(seed):
        (x, y), *_ = draw(seed)
        return ((x, y + 0.7 * np.asarray(x)),)

    assert rejected(with_signal, count=10) >= 0.9


def test_a_slow_series_that_visits_sites_of_unequal_spread():
    def draw(seed, shared=0.0):
        site = np.random.default_rng(seed).integers(4, size=150)
        x, y = (signal.lfilter([1], [1, -0.98], x, axis=0) for x in noise(150, 6, 6, seed=seed))
        return [view * 1.5 ** site[:, None] for view in (x, y + shared * x)], pd.Categorical(site)

    assert rejected(draw, PCCA(1)) <= 0.1
    assert rejected(lambda seed: draw(seed, 0.4), PCCA(1), 10) >= 0.9


def test_rounded_rows_that_are_equal_by_chance_are_no_copies():
    views = [x.round(1) for x in noise(2000, 1, 1)]
    assert "independent" in fit(CCA(1), views).summary().held_out_method


def test_a_sample_of_the_null_studies():
    p = np.array([null_studies.with_traps(seed, (40, 150, 1000)).p(seed, permutations=99) for seed in range(120)])
    assert (p <= 0.05).mean() <= 0.1
    assert np.isnan(p).mean() < 0.1


def test_clean_rows_get_the_textbooks_test_though_they_are_sorted():
    studies = [null_studies.clean(seed, 1.0, (80, 400)) for seed in range(60)]
    same = [study.p(0, permutations=99) == null_studies.unaided(study, 0, permutations=99) for study in studies]
    assert np.mean(same) >= 0.9


def test_a_test_on_the_training_rows_stops():
    fitted = fit(CCA(1), (X[:200], Y[:200]))
    for rows in (slice(200), slice(100, None), slice(199, None, -3)):
        with pytest.raises(InputError, match="fitted to some of these rows"):
            inference.held_out_test(fitted, (X[rows], Y[rows]))
    assert inference.held_out_test(fitted, (X[200:], Y[200:]))["p"][1] < 0.01


def test_with_a_block_of_labels_the_test_is_of_the_labels():
    def draw(seed, effect=0.0):
        (x, y), labels = noise(60, 8, 8, seed=seed), np.random.default_rng(seed).integers(3, size=60)
        return ((x + effect * labels[:, None], x + y, pd.Categorical(labels)),)

    model = jaxcca.SGCCA(1, keep=(3, 3, None))
    assert rejected(draw, model, 40) <= 0.15
    assert rejected(lambda seed: draw(seed, 1.0), model, 5) == 1


@pytest.mark.parametrize(
    ("model", "shape"),
    [(CCA(1), (40, 120, 21)), (CCA(1, 0.1), (40, 120, 21)), (CCA(1), (50, 24, 24)), (PLS(1), (40, 120, 21))]
    + [(model, (100, 20, 20)) for model in (jaxcca.SparseCCA(1), jaxcca.KCCA(1), jaxcca.NCCA(1), jaxcca.DCCANOI(1))],
    ids=lambda value: type(value).__name__,
)
def test_the_first_figure_for_noise_is_near_zero(model, shape):
    summary = fit(model, noise(*shape)).summary()
    rho, low, high = summary.held_out_interval.loc[1]
    assert low < 0 < high < 0.75
    assert repr(summary).index(f"{rho:.4f}") < repr(summary).index("training rows")


def test_a_ridge_is_chosen_where_correlations_of_one_are_forced():
    x, y, _ = reference.views(1040, (50, 25, 1))
    fitted = fit(CCA(1), (x[:40], y[:40]))
    assert f"cross-validation chose ridge={fitted.model.ridge:g}" in fitted.summary().title
    with pytest.warns(jaxcca.JaxccaWarning, match="forced"):
        without = fit(CCA(1, 0.0), (x[:40], y[:40]))
    new = [reference.correlations(model.transform(x[40:]), model.transform(y[40:], 1)) for model in (fitted, without)]
    assert new[0] > new[1] + 0.05


def test_copies_of_rows_do_not_hide_forced_correlations():
    x, y, _ = reference.views(40, (30, 25, 1))
    once, thrice = (fit(CCA(1), (np.tile(x, (times, 1)), np.tile(y, (times, 1)))) for times in (1, 3))
    assert thrice.model.ridge >= once.model.ridge / 10
    assert thrice.correlations[0] < 0.999
    assert fit(CCA(1), (np.tile(x[:, :5], (3, 1)), np.tile(y[:, :5], (3, 1)))).model.ridge is None


def test_held_out_correlations_are_of_the_rows_as_they_were_fitted():
    x, expected = X.copy(), inference.cross_validate(CCA(2), (X, Y)).mean()
    fitted = fit(CCA(2), (x, Y))
    x[:] = 0
    assert_allclose(copy.deepcopy(fitted).summary().held_out, expected, atol=1e-6)


@pytest.mark.parametrize("column", [X[:, 0], 32 - 1.8 * X[:, 0]])
def test_one_column_in_both_views_stops_the_fit(column):
    with pytest.raises(InputError, match="'column 1' of view 0 and 'copy' of view 1 are one column"):
        fit(CCA(1), (X, pd.DataFrame(Y).assign(copy=column)))


def test_copies_of_a_candidate_count_as_one():
    vectors = np.repeat(X[:20], 5, axis=0)
    assert_array_equal(jaxcca.retrieval.ranks(vectors, vectors), 1)
    assert_array_equal(jaxcca.retrieval.ranks(X[:4], np.ones((4, X.shape[1]))), [1, 2, 3, 4])


@pytest.mark.parametrize(
    "folds",
    [model_selection.TimeSeriesSplit(3), model_selection.ShuffleSplit(12, random_state=0), model_selection.KFold(4)],
)
@pytest.mark.parametrize("place", [np.asarray, jax.device_put])
def test_folds_from_moments_equal_refits(folds, place, device_path):
    x, y, z = (np.float32(part) for part in (np.c_[X, np.arange(len(X)) == 290], Y, Z))  # a column that some folds lack
    splits, expected = list(folds.split(x)), []
    for seen, new in splits:
        fitted = fit(PCCA(2, 0.1, splines=()), (x[seen], y[seen]), z[seen])
        expected.append(jaxcca.stats.correlation(*(fitted.transform(v[new], i, z[new]) for i, v in enumerate((x, y)))))
    for given in (folds, splits):
        assert_allclose(
            inference.cross_validate(PCCA(2, 0.1), (place(x), place(y)), place(z), folds=given), expected, atol=1e-4
        )


def test_folds_that_cannot_be_used_are_refused():
    for folds, message in [
        ([[0, 1, 999]], "row numbers"),
        ([([0, 1], [1, 2])], "trains on"),
        (model_selection.GroupKFold(), "groups="),
    ]:
        with pytest.raises(InputError, match=message):
            inference.cross_validate(CCA(1), (X, Y), folds=folds)
    with pytest.raises(InputError, match="limit of 20,000"):
        inference.cross_validate(CCA(1), noise(20_001, 2, 2), folds="loo")


@pytest.mark.parametrize("model", [CCA(2), PLS(2)], ids=["Wilks", "objective"])
def test_early_stopping_keeps_p_values_valid_and_small_ones_exact(model):
    def test(views, seed=0, **options):
        return inference.permutation_test(model, views, permutations=999, seed=seed, **options)

    nulls = [test(noise(40, 3, 3, seed=seed), seed, early_stop=True) for seed in range(150)]
    p = np.array([null.table["p"][1] for null in nulls])
    assert_allclose([(p <= level).mean() for level in (0.05, 0.25, 0.5)], [0.05, 0.25, 0.5], rtol=0.15, atol=0.03)
    assert np.median([len(null.null) for null in nulls]) < 130
    assert test((X, Y), early_stop=True).table["p"][1] == test((X, Y)).table["p"][1] == 0.001


def test_rows_in_the_order_of_a_few_classes_are_a_series_unless_the_classes_are_stated():
    classes = np.arange(90) // 30
    views, labels = moved_by(np.random.default_rng(0).normal(size=3)[classes]), pd.Categorical(classes)
    assert 'a series, since their order matters in two views (if they are only sorted, state dependence="indep' in str(
        fit(CCA(1), views).summary()
    )
    for fitted in (fit(PCCA(1), views, labels), fit(GCCA(1), (*views, labels)), fit(CCA(1), views, blocks=classes)):
        assert "the rows are independent" in fitted.summary().held_out_method


def test_copies_of_rows_do_not_pass_for_an_effect_of_z():
    rows = np.random.default_rng(1).permutation(np.arange(900) % 300)
    fitted = fit(PCCA(1), (X[rows], Y[rows]), Z[rows])
    assert_allclose(fitted.correlations, reference.correlations(X, Y, Z)[:1], atol=0.02)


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
