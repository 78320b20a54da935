"""The loop: early stopping, stretches of epochs, the linear rival, and divergence."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import CCA, DCCANOI, DPCCA, Batch, DivergenceError, InputError, fit
from jaxcca._core import memory
from jaxcca.train import loop
from jaxcca.train.step import final_params
from tests import reference

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(400)
SMALL = DCCANOI(3, hidden=(16,))
# The tests of a partial model share these, and so one program.
PARTIAL = DPCCA(2, hidden=(8,), adapt=False, distinct=True, standardize=False)
SEEN, HELD = (tuple(np.float32(x[rows]) for x in (X, Y, Z)) for rows in (slice(300), slice(300, None)))


def fit_partial(**options):
    return fit(PARTIAL, SEEN[:2], SEEN[2], validation=HELD, **options)


def test_a_deep_model_finds_what_a_linear_one_cannot():
    x, noise = np.random.default_rng(0).normal(size=(2, 2000, 2))
    y = np.abs(x) + 0.1 * noise
    deep = fit(DCCANOI(2), (x[:1500], y[:1500]))
    assert reference.correlations(x, y)[0] < 0.15
    assert jaxcca.stats.correlation(deep.transform(x[1500:]), deep.transform(y[1500:], 1)).min() > 0.9
    assert deep.model.linear_start is False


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


@pytest.mark.thorough
def test_a_second_fit_compiles_nothing(caplog):
    fit(SMALL.replace(rho=0.2), (X, Y), epochs=1).transform(X)
    with jax.log_compiles():
        fit(SMALL.replace(rho=0.5), (X + 1, Y), epochs=3, seed=1, learning_rate=0.01).transform(X[:77])
    assert "Compiling" not in caplog.text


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


@pytest.mark.thorough
def test_watching_each_epoch_changes_neither_the_stop_nor_the_result(tmp_path, monkeypatch):
    stretches = []
    train = loop._train
    monkeypatch.setattr(loop, "_train", lambda *arguments: stretches.append(1) or train(*arguments))
    monkeypatch.setattr(loop, "_STRETCH_SECONDS", np.inf)
    options = {"patience": 20, "learning_rate": 0.05}
    alone = fit_partial(**options)
    assert len(stretches) < len(alone.history.loss) / 4 < 300 / 4

    fit_partial(checkpoint=tmp_path, callback=lambda record: record.epoch == 20, **options)
    resumed = fit_partial(checkpoint=tmp_path, progress=True, **options)
    assert resumed.history == alone.history
    assert_array_equal(resumed.transform(X, given=Z), alone.transform(X, given=Z))


def test_the_score_inside_the_program_is_that_of_the_host():
    records = []
    fit_partial(epochs=3, patience=20, callback=records.append)
    params = final_params(records[-1].state)

    @jax.jit
    def outputs(x, y, z):
        return Batch(PARTIAL.outputs(params, Batch((x, y))), PARTIAL.condition(params, z))

    expected = jaxcca.selection.score(PARTIAL, *jax.device_get([outputs(*SEEN), outputs(*HELD)]))
    assert records[-1].score == pytest.approx(expected, abs=2e-3)


def test_gains_within_the_noise_of_the_score_do_not_prolong_training():
    options = {"validation": 0.25, "batch_size": 30, "learning_rate": 1e-6, "seed": 1}  # the score creeps up
    model = SMALL.replace(linear_start=False)
    by_default, by_any_gain = (fit(model, (X, Y), patience=own, **options).history for own in (None, 25))
    assert len(by_default.loss) == 25
    assert len(by_any_gain.loss) > 50


def test_an_epoch_takes_over_its_state_and_a_callback_may_keep_one():
    model, optimizer, data = SMALL, jaxcca.default_optimizer(), Batch(SEEN[:2])
    state = jaxcca.init(model, optimizer, jax.random.key(0), data)
    loop.compiled_epoch()(model, optimizer, state, data, np.arange(128).reshape(2, -1))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.params))
    states = []
    fit(model, (X, Y), epochs=3, callback=lambda record: states.append(record.state))
    assert [int(state.step) for state in states] == [1, 2, 3]


def test_networks_that_cannot_fit_are_refused_with_the_way_out(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(memory, "device_capacity", lambda: 2e9)
        with pytest.raises(InputError, match=r"about \d+\.\d GB, and the accelerator has 2.0; use narrower"):
            fit(DCCANOI(2, hidden=(8000, 8000)), (X, Y))

    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 90GiB")

    exhausted.lower = loop.compiled_epochs().lower
    monkeypatch.setattr(loop, "compiled_epochs", lambda: exhausted)
    monkeypatch.setattr(loop, "compiled_epoch", lambda **_: exhausted)
    for mesh in (None, jax.make_mesh((1,), ("rows",))):
        with pytest.raises(InputError, match=r"step of 256 rows does not fit.*smaller batch_size"):
            fit(SMALL, (X, Y), epochs=1, mesh=mesh)


def test_a_pixel_that_is_seldom_lit_is_not_inflated():
    rng = np.random.default_rng(0)
    x = rng.uniform(100, 255, (2000, 3)) * (rng.random((2000, 3)) < [1, 0.5, 0.01])
    scaled = jaxcca.transforms.standardize(x, by_use=True)(x)
    assert_allclose(scaled.std(0, ddof=1), (x > 0).mean(0))
    assert_allclose(jaxcca.transforms.standardize(1 - x / 255, by_use=True)(1 - x / 255), -scaled, atol=1e-9)


def test_a_small_fit_has_one_blas_thread_and_gives_the_others_back(monkeypatch):
    def threads():
        return {library["num_threads"] for library in threadpoolctl.threadpool_info() if library["user_api"] == "blas"}

    during, eigh = set(), np.linalg.eigh
    monkeypatch.setattr(np.linalg, "eigh", lambda matrix: during.update(threads()) or eigh(matrix))
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        fit(jaxcca.PCCA(2), (X, Y), Z)
        assert (during, threads()) == ({1}, before)
