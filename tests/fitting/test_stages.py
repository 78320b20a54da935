"""The public stages of `fit`, each against a reference, and together against `fit` itself."""

import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler

import jaxcca
from benchmarks.quality.confounded import Generator
from jaxcca import CCA, DCCANOI, DPCCA, Batch, InputError, InvariantCCA, encoders, fit, selection, train, transforms
from tests import reference
from tests.test_docs import ROOT, code

X, Y, Z = reference.views(600, (6, 5, 2))
KEY = jax.random.key(0)


@pytest.mark.thorough
def test_the_notebooks_lines_give_the_scores_of_fit(tmp_path, monkeypatch):
    source = "\n".join(code(ROOT / "notebooks" / "stages.ipynb"))
    assert len(source.splitlines()) <= 25
    assert "._" not in source
    x, y, z = Generator("smooth", 3000, 2, signal="curved").draw(5)[0][:3]
    names = [f"x{j}" for j in range(x.shape[1] - 2)], [f"y{j}" for j in range(y.shape[1] - 2)]
    columns = ["BMXWT", *names[0], "BPXDI1", "LBXSAL", *names[1], "LBXMPSI", "RIDAGEYR", "RIAGENDR"]
    (tmp_path / "nhanes").mkdir()
    pd.DataFrame(np.c_[x, y, z], columns=columns).to_csv(tmp_path / "nhanes" / "nhanes_2005_2018.csv.gz", index=False)
    monkeypatch.setenv("JAXCCA_DATA", str(tmp_path))
    exec(source, result := {})
    assert result["trained"].history.best_epoch > 0
    assert result["gap"] < 1e-3
    jaxcca.save(tmp_path / "model", result["staged"])
    assert_allclose(jaxcca.load(tmp_path / "model").transform(x, 0, z), result["fitted"].transform(x, 0, z), atol=1e-3)


@pytest.mark.tiny
@pytest.mark.thorough
@pytest.mark.parametrize("signal", ["curved", "linear"])
def test_a_default_fit_of_jax_arrays_compiles_few_programs(signal):
    """In a new process, where nothing is compiled yet."""
    script = f"from benchmarks.speed.first_call import count_programs; print(count_programs({signal!r}))"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert 5 < int(done.stdout) <= 25


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("rows", "options"),
    [(300, {}), (300, {"epochs": 3}), pytest.param(1500, {"patience": 1}, marks=pytest.mark.thorough)],
)
def test_watching_a_run_does_not_change_it(rows, options, tmp_path):
    x, y, z = Generator("smooth", rows, 2, signal="curved").draw(5)[0][:3]
    plain = fit(DPCCA(2), (x, y), z, **options)
    for watching in ({"callback": print, "progress": True}, {"checkpoint": tmp_path}, {"checkpoint": tmp_path}):
        watched = fit(DPCCA(2), (x, y), z, **options, **watching)
        assert (watched.model, watched.history) == (plain.model, plain.history)
        assert_array_equal(watched.transform(x, 0, z), plain.transform(x, 0, z))


@pytest.mark.tiny
def test_dpcca_falls_back_on_invariant_cca_and_says_why():
    x, y, z = Generator("smooth", 800, 3, signal="linear").draw(5)[0][:3]
    deep, linear = (fit(model, (x, y), z) for model in (DPCCA(2), InvariantCCA(2)))
    assert_allclose(deep.transform(y, 1), linear.transform(y, 1), atol=1e-4)
    assert "fell back on InvariantCCA, since 640 training rows are too few" in deep.summary().title
    assert "fell back" not in linear.summary().title
    pd.testing.assert_frame_equal(deep.summary().leak, linear.summary().leak)


def test_invariance_is_what_frees_the_scores_of_z():
    rng = np.random.default_rng(0)
    z, shared = rng.normal(size=(2, 2000, 1))
    x, y = (np.c_[shared + np.cos(2 * z), np.cos(2 * z)] + 0.3 * rng.normal(size=(2000, 2)) for _ in "xy")
    free, tied = (fit(InvariantCCA(1, strength), (x, y), z).transform(x, raw=True)[:, 0] for strength in (10.0, 0.0))
    leaks = [abs(np.corrcoef(scores, np.cos(2 * z[:, 0]))[0, 1]) for scores in (free, tied)]
    assert leaks[0] < 0.05 < 0.3 < leaks[1]


def test_standardize_is_scikit_learns():
    x = np.c_[X, np.ones(len(X))] + 1e6
    assert_allclose(transforms.standardize(x)(x[:9]), StandardScaler().fit(x).transform(x[:9]), rtol=2e-3, atol=1e-6)
    twice = transforms.standardize(np.r_[X, X[:50]])
    assert_allclose(transforms.standardize(X, 1.0 + (np.arange(len(X)) < 50))(X), twice(X))


@pytest.mark.parametrize("seed", range(3))
def test_whitening_is_that_of_pca_in_any_units(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 4))
    expected = PCA(whiten=True).fit_transform(StandardScaler().fit_transform(x))
    x = np.c_[x * 10.0 ** rng.integers(-6, 6, 4) + 5, np.zeros(400)]
    assert_allclose(abs(transforms.whiten(x, ridge=0, clip=False)(x)), abs(expected), atol=1e-4)


def test_outliers_do_not_steer_the_whitening():
    dirty = X.copy()
    dirty[:5, 0] = 1e6
    robust, plain = (np.linalg.eigvalsh(np.cov(transforms.whiten(dirty, clip=c)(X).T)) for c in (True, False))
    assert robust.min() > 0.5 > 0.01 > plain.min()
    assert abs(transforms.whiten(dirty)(dirty)).max() < 10


@pytest.mark.tiny
@pytest.mark.parametrize("fitting", [transforms.standardize, transforms.whiten])
def test_a_transform_is_a_pytree_and_its_fit_can_be_traced(fitting):
    x, transform = jnp.asarray(X, jnp.float32), fitting(X)
    assert_allclose(jax.jit(lambda t, rows: t(rows))(transform, x), transform(X), atol=1e-4)
    assert_allclose(jax.vmap(transform)(x), transform(X), atol=1e-4)
    assert_allclose(abs(jax.vmap(lambda rows: fitting(rows)(rows))(x[None])[0]), abs(transform(X)), atol=2e-3)
    step = 1e-4 * np.eye(6)
    assert_allclose(jax.jacobian(transform)(x[0]), (transform(X[0] + step) - transform(X[0])).T / 1e-4, atol=1e-3)


def test_the_features_of_z_hold_the_curve_that_it_acts_by():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(3000, 8))
    curve = np.cos(2 * z[:, 3])
    x, y = (curve[:, None] + rng.normal(size=(3000, 4)) for _ in "xy")
    features = transforms.given_features(z[:2000], (x[:2000], y[:2000]))

    def unexplained(predictors):
        return np.var(jaxcca.stats.residuals(curve[2000:], predictors)) / np.var(curve)

    assert unexplained(features(z[2000:])) < 0.1 < 0.9 < unexplained(z[2000:])
    assert_allclose(jax.jit(lambda rows: features(rows))(z), features(z), atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: transforms.whiten(np.where(X > 2, np.nan, X)), "NaN or infinity"),
        (lambda: transforms.standardize(np.where(X > 2, np.inf, X)), "NaN or infinity"),
        (lambda: transforms.whiten([["a", "b"], ["c", "d"]]), "not rows × columns"),
        (lambda: transforms.whiten(X[:1]), "at least two rows"),
        (lambda: transforms.whiten(X)(Y), "fitted on 6 columns"),
        (lambda: transforms.given_features(Z, (X, Y[:9])), "the same rows"),
        (lambda: selection.hold_out(8), "fewer than 5"),
        (lambda: selection.hold_out(100, groups=[1, 2]), "one label for each"),
        (lambda: selection.beats((X, Y), (X[:9], Y[:9])), "the same rows"),
        (lambda: train.run(DCCANOI(2), optax.sgd(0.1), Batch((sparse.csr_array(X), Y))), "to fit"),
        (lambda: train.run(DPCCA(2), optax.sgd(0.1), Batch((X, Y))), "needs Z"),
        (lambda: train.run(DCCANOI(2), optax.sgd(0.1), Batch((X, Y)), epochs=-1), "epochs=-1"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize("seed", range(3))
def test_held_out_rows_are_whole_groups_and_leave_none_out(seed):
    groups = np.random.default_rng(seed).choice(list("abcdefghijklmnop"), 200)
    seen, held = selection.hold_out(200, 0.3, groups=groups, seed=seed)
    assert sorted([*seen, *held]) == list(range(200))
    assert not set(groups[seen]) & set(groups[held])
    assert 60 <= len(held) < 90


def test_the_score_is_the_held_out_correlation_of_cca():
    fitted = fit(CCA(3), (X[:400, :3], Y[:400, :3]))
    f, g = (fitted.transform(x[400:, :3], view) for view, x in enumerate((X, Y)))
    seen, held = (Batch((X[rows, :3], Y[rows, :3])) for rows in (slice(400), slice(400, None)))
    assert selection.score(DCCANOI(3), seen, held) == pytest.approx(np.corrcoef(f.T, g.T).diagonal(3).mean(), abs=1e-5)


def test_a_rival_wins_by_a_real_gain_and_not_by_chance():
    def scores(rng, noise):
        return shared + noise * rng.normal(size=(2, 300, 2))

    shared, rngs = np.random.default_rng(100).normal(size=(300, 2)), [np.random.default_rng(i) for i in range(100)]
    assert sum(selection.beats(scores(rng, 1), scores(rng, 1)) for rng in rngs) <= 1
    assert sum(selection.beats(scores(rng, 0.6), scores(rng, 1)) for rng in rngs) >= 95


@pytest.mark.tiny
def test_encoders_compute_what_they_say():
    x, network = jnp.asarray(X, jnp.float32), nn.Dense(3, use_bias=False)
    params = encoders.LinearPlus(network).init(KEY, x)
    params["view0"]["linear"] += 1
    expected = X @ (1 + 0.1 * params["view0"]["network"]["kernel"])
    assert_allclose(encoders.LinearPlus(network).apply(params, x), expected, atol=1e-4)
    bag = encoders.EmbeddingBag(encoders.MLP((), 3), width=3)
    assert_allclose(bag.apply(params := bag.init(KEY, x), x), X @ params["sparse_tables"]["view0"], atol=1e-4)


@pytest.mark.tiny
def test_the_default_optimiser_is_adamw_for_networks_and_adagrad_for_tables():
    def descend(optimizer, params):
        state = optimizer.init(params)
        for _ in range(5):
            updates, state = optimizer.update(jax.tree.map(jnp.sin, params), state, params)
            params = optax.apply_updates(params, updates)
        return params

    start = jnp.array([[0.5], [-2.0], [1.0]])
    ours = descend(jaxcca.default_optimizer(0.01), {"view0": start, "given": start, "sparse_tables": {"view1": start}})
    assert_allclose(ours["view0"], descend(optax.adamw(0.01, b2=0.99, weight_decay=0.2), start), rtol=1e-6)
    assert_allclose(ours["given"], descend(optax.adam(0.01, b2=0.99), start), rtol=1e-6)
    assert_allclose(ours["sparse_tables"]["view1"], descend(optax.adagrad(0.25, 0.0, 1e-30), start), rtol=1e-5)
