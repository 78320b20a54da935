"""What a researcher's own JAX code passes and expects."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import jaxcca
from jaxcca import CCA, DCCA, DCCANOI, DPCCA, Batch, InputError, fit, linear, metrics, stats, transforms
from jaxcca.estimators import LinearCCA
from jaxcca.train.optimizer import averaged
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = reference.views(400)


@pytest.mark.parametrize("x", [(1e11 * X).astype(np.int64), X + 1e9], ids=["int64", "offset"])
def test_64_bit_rows_keep_their_detail(x):
    assert_allclose(linear.cca(x, Y, 2).correlations, reference.correlations(X, Y)[:2], atol=1e-4)
    assert_allclose(stats.correlation(x[:, 0], Y[:, 0]), np.corrcoef(X[:, 0], Y[:, 0])[0, 1], atol=1e-5)
    found = stats.moments(x)
    assert_allclose(found.covariance, np.cov(x.T, ddof=0), rtol=1e-3)
    assert_allclose(found.mean, x.mean(0), rtol=1e-3)


@pytest.mark.parametrize("repeats", [0, 1])
def test_condition_is_least_squares(repeats):
    z = np.hstack([Z * [1e-3, 1, 1e3], Z[:, :repeats]])
    joint = stats.moments(np.hstack([z, X]))
    slopes, rest = jax.jit(lambda moments: stats.condition(moments, given=slice(z.shape[1])))(joint)
    centred = z - z.mean(0)
    explained = centred @ np.linalg.lstsq(centred, X, rcond=1e-12)[0]
    assert_allclose(centred @ slopes, explained, atol=1e-3)
    assert_allclose(rest.covariance, np.cov((X - explained).T, ddof=0), atol=1e-4)
    assert_allclose(rest.mean, X.mean(0), atol=1e-5)


@pytest.mark.parametrize("cls", [DCCANOI, DCCA, DPCCA])
def test_a_step_reports_its_correlations_and_its_gradients_norm(cls):
    model, optimizer = cls(2, hidden=(), linear_start=True), optax.sgd(1.0)
    model, batch = model.replace(variant="a") if cls is DPCCA else model, Batch((X, Y), Z if cls is DPCCA else None)
    state = jaxcca.init(model, optimizer, jax.random.key(0), batch)
    following, info = jaxcca.step(model, optimizer, state, batch)
    moved = optax.tree.norm(optax.tree.sub(following.params, state.params))
    assert_allclose(info.metrics["gradient_norm"], moved, rtol=1e-3)
    f, g = (np.asarray(x, float) for x in model.outputs(state.params, batch))
    if cls is DCCA:
        assert_allclose(info.metrics["correlations"].sum(), reference.correlations(f, g).sum(), atol=2e-3)
        return
    basis = np.c_[np.ones(400), Z] if cls is DPCCA else np.ones((400, 1))
    f, g = (x - basis @ np.linalg.lstsq(basis, x)[0] for x in (f, g))
    assert_allclose(info.metrics["correlations"], np.corrcoef(f.T, g.T).diagonal(2), atol=1e-3)


@pytest.mark.parametrize("views", [(X, Y), reference.corpus(100)], ids=["tables", "text"])
def test_a_callback_gets_the_metrics_and_changes_nothing(views):
    records, model, options = [], DCCANOI(2), {"epochs": 6, "batch_size": 50}
    watched = fit(model, views, callback=lambda record: records.append(record.metrics), **options)
    chex.assert_trees_all_equal(watched.params, fit(model, views, **options).params)
    assert records[-1]["correlations"].mean() > records[0]["correlations"].mean()
    assert records[-1]["gradient_norm"] > 0


def test_a_transform_can_be_jitted():
    assert_allclose(jax.jit(transforms.standardize(X))(X).std(0, ddof=1), 1, atol=1e-5)


def test_a_copy_of_a_model_has_its_own_held_out_figures_or_none():
    first, second = fit(CCA(2), (X[:200], Y[:200])), fit(CCA(2), (X[200:], Y[200:]))
    assert_allclose(jax.device_get(fit(CCA(2), (X[:200], Y[:200]))).summary().held_out, first.summary().held_out)
    stacked = jax.tree.map(lambda *parts: np.stack(parts), first, second)
    with pytest.raises(InputError, match="no held-out"):
        jax.tree.map(lambda x: x[1], stacked).summary().held_out  # noqa: B018


@pytest.mark.parametrize("offset", [0, 1e8])
def test_similarity_on_an_accelerators_path(offset, device_path):
    x, noise = np.random.default_rng(0).normal(size=(2, 4200, 256))
    assert metrics.similarity([x + offset], [x + noise]).item() == pytest.approx(0.5, abs=0.01)


def test_pwcca_weighs_by_the_narrower_layer():
    rng = np.random.default_rng(0)
    narrow = rng.normal(size=(3000, 3))
    wide = np.hstack([30 * narrow[:, :1], rng.normal(size=(3000, 9))])
    found = [metrics.pwcca(wide, narrow), metrics.similarity([wide], [narrow], "pwcca").item()]
    assert_allclose(found, 1 / 3, atol=0.07)


def test_erase_takes_ages_for_a_quantity_and_class_numbers_for_labels():
    rng = np.random.default_rng(0)
    numbers, noise = rng.integers(20, 80, 4000), rng.normal(size=(4000, 64))
    by_age = noise + np.outer(np.sin(numbers / 30), rng.normal(size=64))
    assert_allclose(*(transforms.erase(by_age, z)(by_age) for z in (numbers, numbers.astype(float))))
    by_class = noise + 0.3 * rng.normal(size=(80, 64))[numbers]
    assert pd.DataFrame(transforms.erase(by_class, numbers)(by_class)).groupby(numbers).mean().std().max() < 1e-6


def test_erase_stops_where_a_probe_of_new_rows_would_succeed():
    rng = np.random.default_rng(0)
    side = rng.integers(2, size=12_000)
    x = rng.normal(size=(12_000, 256)) + np.outer(side, rng.normal(size=256))
    with pytest.raises(InputError, match="at least 1,024 rows"):
        transforms.erase(x[:200], side[:200])
    new, labels = transforms.erase(x[:10_000], side[:10_000])(x[10_000:]), side[10_000:]
    assert LogisticRegression().fit(new[:1000], labels[:1000]).score(new[1000:], labels[1000:]) < 0.56


def test_the_summary_names_a_column_that_is_left_out():
    rng = np.random.default_rng(0)
    shared, nuisance = rng.normal(size=(2, 2000, 1))
    x = np.hstack([1e-6 * shared, 2 * shared + 1.5 * nuisance + rng.normal(size=(2000, 129))])
    assert "left out" in (note := fit(CCA(1), (x, shared + 0.1 * rng.normal(size=(2000, 1)))).summary().notes[0])
    assert "'column 1'" in note


def test_a_search_that_withholds_z_stops_and_y_is_read_by_name():
    with pytest.raises(ValueError, match="enable_metadata_routing"):
        GridSearchCV(LinearCCA(2), {"ridge": [0.0, 1.0]}).fit(X, Y, given=Z)
    y = pd.DataFrame(Y).add_prefix("y")
    estimator = LinearCCA(2).fit(X, y)
    assert estimator.score(X, y.iloc[:, ::-1]) == estimator.score(X, y)


def test_the_average_of_half_precision_weights_follows_them():
    params, optimizer = {"view0": {"network": {"kernel": jnp.ones(1, jnp.bfloat16)}}}, jaxcca.default_optimizer()
    state = optimizer.init(params)
    moved = jax.tree.map(lambda w: w + 0.03125, params)
    state = jax.lax.fori_loop(
        0, 2000, lambda _, s: optimizer.update(jax.tree.map(jnp.zeros_like, params), s, params)[1], state
    )
    state = jax.lax.fori_loop(
        0, 2000, lambda _, s: optimizer.update(jax.tree.map(jnp.zeros_like, params), s, moved)[1], state
    )
    chex.assert_trees_all_equal(averaged(moved, state), moved)


def test_bench_takes_widths_a_depth_and_a_model_of_the_users_own(command, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxcca.cli.throughput.timing.product_rate", lambda *_: 1e11)
    (tmp_path / "mine.py").write_text(
        "import jaxcca\n"
        "class Mine(jaxcca.DCCAEY):\n"
        "    def loss(self, params, stats, batch, key):\n"
        "        assert [x.shape[1] for x in batch.views] == [7, 5] and len(params['view0']['network']) == 2\n"
        "        return super().loss(params, stats, batch, key)\n"
    )
    assert "mine:Mine step" in command("bench --model mine:Mine --small --columns 7,5 --depth 1").out
    assert "my_module:MyModel" in command("bench --model mine:Yours --small", status=2).err
