import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import CCA, DCCANOI, DPCCA, DivergenceError, InputError, fit
from jaxcca.train import loop
from jaxcca.train.step import final_params
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(400)
SMALL = DCCANOI(3, hidden=(16,))


class Dropped(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.width)(nn.Dropout(0.2, deterministic=not train)(nn.gelu(nn.Dense(16)(x))))


def test_a_deep_model_finds_what_a_linear_one_cannot():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, 2))
    y = np.abs(x) + 0.1 * noise
    deep = fit(DCCANOI(2), (x[:1500], y[:1500]))
    assert reference.correlations(x, y)[0] < 0.15
    assert jaxcca.stats.correlation(deep.transform(x[1500:]), deep.transform(y[1500:], 1)).min() > 0.9
    assert deep.model.linear_start is False


def test_the_linear_start_is_the_linear_solution():
    x, y, z = reference.views(4000)
    start = fit(DPCCA(3, variant="a", linear_start=True), (x, y), z, epochs=0)
    assert_allclose(start.correlations, reference.correlations(x, y, z)[:3], atol=3e-3)


def test_on_linear_data_the_default_is_no_worse_than_cca():
    x, y, _ = reference.views(3000, (40, 40, 3))

    def held_out(model):
        fitted = fit(model, (x[:1000], y[:1000]))
        return jaxcca.stats.correlation(fitted.transform(x[1000:]), fitted.transform(y[1000:], 1)).mean()

    assert held_out(DCCANOI(6)) > held_out(CCA(6)) - 0.003


def test_more_components_than_columns():
    assert fit(DCCANOI(4, linear_start=True), (X[:, :2], Y[:, :2]), epochs=2).ranks == (4, 4)


def test_early_stopping_keeps_the_best_epoch(capsys):
    model, views = DCCANOI(3, linear_start=False), (X[:100], Y[:100])
    stopped = fit(model, views, validation=(X[100:], Y[100:]), patience=4, learning_rate=0.01, progress=True)
    loss, score, best = stopped.history
    assert 0 < best == np.argmax(score) == len(loss) - 4
    assert_array_equal(stopped.transform(X), fit(model, views, epochs=best, learning_rate=0.01).transform(X))
    held_out = jaxcca.stats.correlation(stopped.transform(X[100:]), stopped.transform(Y[100:], 1))
    assert_allclose(score[best], held_out.mean(), atol=1e-4)
    output = capsys.readouterr()
    assert f"epoch {len(loss)}  loss" in output.err
    assert not output.out


def test_a_second_fit_compiles_nothing(caplog):
    fit(SMALL.replace(rho=0.2), (X, Y), epochs=1).transform(X)
    with jax.log_compiles():
        fit(SMALL.replace(rho=0.5), (X + 1, Y), epochs=3, seed=1, learning_rate=0.01).transform(X[:77])
    assert "Compiling" not in caplog.text


def test_bfloat16_networks_keep_float32_statistics():
    x, y, _ = reference.views(600)
    encoder = nn.Dense(2, dtype=jax.numpy.bfloat16)
    model, optimizer = jaxcca.DCCANOI(2, encoders=(encoder, encoder), standardize=True), optax.adam(1e-2)
    state = jax.eval_shape(lambda: jaxcca.init(model, optimizer, jax.random.key(0), jaxcca.Batch((x, y))))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.stats))} == {"float32"}
    fitted = jaxcca.fit(model, (x, y), epochs=60, batch_size=100, optimizer=optimizer)
    assert_allclose(fitted.correlations, reference.correlations(x, y)[:2], atol=0.01)


def test_own_encoders_and_optimiser(tmp_path):
    model = DPCCA(3, encoders=[Dropped(), Dropped()], given_encoder=Dropped(8), invariance=0.0)
    options = {"batch_size": 50, "optimizer": optax.chain(optax.clip(1.0), optax.lion(3e-3))}
    whole = fit(model, (X, Y), Z, epochs=20, **options)
    assert whole.correlations[0] > reference.correlations(X, Y, Z)[0] - 0.03
    fit(model, (X, Y), Z, epochs=18, checkpoint=tmp_path, **options)
    jaxcca.save(tmp_path, fit(model, (X, Y), Z, epochs=20, checkpoint=tmp_path, **options))
    assert_array_equal(jaxcca.load(tmp_path, model).transform(X, given=Z), whole.transform(X, given=Z))
    with pytest.raises(InputError, match="model="):
        jaxcca.load(tmp_path)
    with pytest.raises(InputError, match="not the model"):
        jaxcca.load(tmp_path, DPCCA(3))


def test_unusable_encoders_are_refused():
    with pytest.raises(InputError, match="width n_components=2"):
        fit(DCCANOI(2, encoders=(Dropped(), Dropped())), (X, Y))
    with pytest.raises(InputError, match="rank of the networks' outputs, which is 2"):
        fit(DCCANOI(3, hidden=(2,)), (X, Y), epochs=10**6)


def test_divergence_names_the_step_and_keeps_the_last_good_state():
    def breaking(at):
        return optax.sgd(lambda count: jnp.where(count + 1 == at, jnp.inf, 0.01))

    with pytest.raises(DivergenceError, match=r"step 11, in epoch 3.*learning rate") as caught:
        fit(SMALL, (X, Y), epochs=5, batch_size=100, optimizer=breaking(11))
    assert caught.value.state.step == 10
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(caught.value.state.params))
    two_epochs = fit(SMALL, (X, Y), epochs=2, batch_size=100, optimizer=breaking(11))
    assert_array_equal(caught.value.fitted.transform(X), two_epochs.transform(X))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (CCA, {}, "not a model"),
        (CCA(0), {}, "n_components=0"),
        (CCA(2.5), {}, "whole number"),
        (CCA(2, ridge=-1), {}, "ridge=-1"),
        (CCA(2), {"epochs": 3}, "leave out epochs"),
        (DCCANOI(2, rho=1.0), {}, "below 1"),
        (DCCANOI(2, hidden=64), {}, r"\(64, 64\)"),
        (DCCANOI(2, activation="step"), {}, "'tanh'"),
        (DPCCA(2, variant="c"), {"given": Z}, "'predictive'"),
        (SMALL, {"batch_size": 0}, "batch_size=0"),
        (SMALL, {"learning_rate": float("nan")}, "learning_rate=nan"),
        (SMALL, {"optimizer": optax.adam}, "not an optax"),
        (SMALL, {"optimizer": optax.adam(1.0), "learning_rate": 1.0}, "default optimiser only"),
        (SMALL, {"validation": (X, Y, Z)}, r"pass \(x, y\)"),
        (SMALL, {"validation": (X, Y[:9])}, "validation view 1 has 9"),
        (SMALL, {"validation": 0.001}, "holding out 0 of 400"),
        (SMALL, {"epochs": 3, "patience": 2}, "held-out rows"),
    ],
)
def test_bad_settings(model, options, message):
    with pytest.raises(InputError, match=message):
        fit(model, (X, Y), **options)


def test_a_network_that_cannot_beat_ridge_cca_computes_it():
    x, y, _ = reference.views(600, (40, 40, 3))
    held = x[300:], y[300:]
    fitted = fit(DCCANOI(3), (x[:300], y[:300]), validation=held, epochs=1, learning_rate=1e-6)
    scores = fitted.transform(held[0])
    with_constant = np.c_[held[0], np.ones(300)]
    assert fitted.history.best_epoch == 0
    assert_allclose(with_constant @ np.linalg.lstsq(with_constant, scores)[0], scores, atol=1e-4)
    linear = fit(CCA(3, ridge=0.03), (x[:300], y[:300]))
    wanted = jaxcca.stats.correlation(linear.transform(held[0]), linear.transform(held[1], 1)).mean()
    assert jaxcca.stats.correlation(scores, fitted.transform(held[1], 1)).mean() > wanted - 1e-4


@pytest.mark.parametrize("model", [SMALL, DPCCA(2, hidden=(8,))], ids=["plain", "partial"])
def test_watching_each_epoch_changes_neither_the_stop_nor_the_result(model, tmp_path, monkeypatch):
    z, calls, train = Z if model.needs_given else None, [], loop._train
    monkeypatch.setattr(loop, "_train", lambda *arguments: calls.append(1) or train(*arguments))
    monkeypatch.setattr(loop, "_STRETCH_SECONDS", np.inf)
    alone = fit(model, (X, Y), z, batch_size=40)
    assert len(calls) < len(alone.history.loss) / 4 < 300 / 4

    fit(model, (X, Y), z, batch_size=40, checkpoint=tmp_path, callback=lambda record: record.epoch == 20)
    resumed = fit(model, (X, Y), z, batch_size=40, checkpoint=tmp_path, progress=True)
    assert resumed.history == alone.history
    assert_array_equal(resumed.transform(X, given=z), alone.transform(X, given=z))


def test_the_score_inside_the_program_is_that_of_the_host():
    model, records = DPCCA(2, hidden=(8,), adapt=False, distinct=True, standardize=False), []
    seen, held = (tuple(np.float32(x[rows]) for x in (X, Y, Z)) for rows in (slice(300), slice(300, None)))
    fit(model, seen[:2], seen[2], validation=held, epochs=3, callback=records.append)
    params = final_params(records[-1].state)
    outputs = [
        jaxcca.Batch(model.outputs(params, jaxcca.Batch(part[:2])), model.condition(params, part[2]))
        for part in (seen, held)
    ]
    assert records[-1].score == pytest.approx(jaxcca.selection.score(model, *jax.device_get(outputs)), abs=2e-3)


def test_gains_within_the_noise_of_the_score_do_not_prolong_training():
    options = {"validation": 0.25, "batch_size": 30, "learning_rate": 1e-6, "seed": 1}  # the score creeps up
    model = SMALL.replace(linear_start=False)
    by_default, by_any_gain = (fit(model, (X, Y), patience=own, **options).history for own in (None, 25))
    assert len(by_default.loss) == 25
    assert len(by_any_gain.loss) > 50


def test_a_pixel_that_is_seldom_lit_is_not_inflated():
    rng = np.random.default_rng(0)
    x = rng.uniform(100, 255, (2000, 3)) * (rng.random((2000, 3)) < [1, 0.5, 0.01])
    scaled = jaxcca.transforms.standardize(x, by_use=True)(x)
    assert_allclose(scaled.std(0, ddof=1), (x > 0).mean(0))
    assert_allclose(jaxcca.transforms.standardize(1 - x / 255, by_use=True)(1 - x / 255), -scaled, atol=1e-9)


def test_the_first_example_keeps_networks_that_beat_the_closed_form():
    (*views, age), (*new, _) = jaxcca.data.simulated_study(), jaxcca.data.simulated_study(2000, seed=1)
    deep, linear = (fit(model, views, age) for model in (DPCCA(2), jaxcca.InvariantCCA(2)))
    ours, theirs = (jaxcca.stats.correlation(own.transform(new[0]), own.transform(new[1], 1)) for own in (deep, linear))
    assert deep.history.best_epoch > 0
    assert ours.mean() > theirs.mean() + 0.3


def test_a_small_fit_has_one_blas_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}

    during, eigh = set(), np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: during.update(threads()) or eigh(matrix))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        fit(jaxcca.PCCA(2), (X, Y), Z)
        assert (during, threads()) == ({1}, before)
