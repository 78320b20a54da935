"""The parts work inside the user's own JAX code, and `fit` takes the user's own parts."""

from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcca
from jaxcca import CCA, DCCA, DCCAEY, DCCANOI, DPCCA, GCCA, KCCA, PCCA, PLS, PPCCA, Batch, InputError, SparseCCA, fit
from jaxcca.fitting.result import column_means
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = reference.views(400)
KEY, SMALL = jax.random.key(0), DCCANOI(2, hidden=(8,), linear_start=False)
BEST = reference.correlations(X, Y)[:2]


class Gains(NamedTuple):
    layers: list


class Mine(jaxcca.DeepModel):
    """Settings of every kind, none of them marked; stats; and parameters that are not a dict."""

    weight: float = 1.0
    kind: str = "ey"
    repeats: int = 1
    squash: object = jnp.asarray

    def loss(self, params, stats, batch, key):
        f, g = (self.squash(x * params["gains"].layers[0]) for x in self.outputs(params, batch, key))
        terms = [{"ey": jaxcca.losses.eckart_young}[self.kind](f, g) for _ in range(self.repeats)]
        return self.weight * sum(terms), stats + 1

    def init_stats(self, params, batch):
        return jnp.zeros(())

    def init_params(self, key, batch):
        return super().init_params(key, batch) | {"gains": Gains([jnp.ones(())])}


def test_a_users_model_trains_saves_loads_sweeps_and_shards(tmp_path):
    model, options = (
        Mine(2, hidden=(), linear_start=False, repeats=2),
        {"epochs": 80, "batch_size": 100, "learning_rate": 0.05},
    )
    fitted = fit(model, (X, Y), checkpoint=tmp_path, **options)
    assert_allclose(fitted.correlations, BEST, atol=0.02)
    jaxcca.save(tmp_path, fitted)
    loaded = jaxcca.load(tmp_path, Mine(1))
    assert (loaded.model, type(loaded.params["gains"])) == (model, Gains)
    assert_array_equal(loaded.transform(X), fitted.transform(X))
    with pytest.raises(InputError, match="code of your own"):
        jaxcca.load(tmp_path)
    sharded = fit(model, (X, Y), mesh=jax.make_mesh((jax.device_count(),), ("rows",)), **options)
    assert_allclose(sharded.transform(X), fitted.transform(X), atol=1e-2)
    swept = jaxcca.sweep(model, (X, Y), grid={"weight": [0.0, 1.0]}, validation=0.2, **options)
    assert swept.best_settings == {"weight": 1.0}


def test_a_users_class_is_not_mistaken_for_ours_of_the_same_name(tmp_path):
    class DCCAEY(jaxcca.DCCAEY):
        def encode(self, params, x, view, key=None):
            return jnp.tanh(super().encode(params, x, view, key))

    jaxcca.save(tmp_path, fit(DCCAEY(2, hidden=()), (X, Y), epochs=0))
    with pytest.raises(InputError, match="code of your own"):
        jaxcca.load(tmp_path)
    with pytest.raises(InputError, match="compute something else"):
        jaxcca.load(tmp_path, jaxcca.DCCAEY(2))


def test_models_that_differ_only_in_code_never_share_a_compiled_program():
    kinds = [type("Mine", (jaxcca.DeepModel,), {"number": number}) for number in range(3)]
    number = jax.jit(lambda model: model.number)
    assert [int(number(kind(2))) for kind in kinds] == list(range(3))
    assert jax.tree.structure(kinds[0](2)) != jax.tree.structure(kinds[1](2))


def test_a_users_partial_model_of_three_views():
    class Partial(jaxcca.DeepModel):
        needs_given = many_views = True

        def loss(self, params, stats, batch, key):
            return jaxcca.losses.eckart_young(
                *(jaxcca.stats.residuals(f, batch.given) for f in self.outputs(params, batch))
            )

    fitted = fit(Partial(2, hidden=(), linear_start=False), (X, Y, X[::-1]), Z, epochs=2, validation=0.2)
    scores = fitted.transform(X, given=Z)
    assert_allclose(np.cov(scores.T, Z.T)[:2, 2:], 0, atol=1e-4)
    assert_allclose(
        fitted.predict(X, given=Z, to=2), X[::-1] - reference.residuals(X[::-1], np.c_[scores, Z]), atol=1e-3
    )


def test_finish_makes_a_model_of_ones_own_loop(tmp_path):
    model, optimizer, batch = DPCCA(2, hidden=(8,), variant="b"), optax.adam(1e-2), Batch((X, Y), Z)
    state = jaxcca.init(model, optimizer, KEY, batch)
    for _ in range(20):
        state, _ = jaxcca.step(model, optimizer, state, batch)
    fitted = jaxcca.finish(model, state, (X, Y), given=Z)
    f, g = model.outputs(state.params, batch)
    h = np.asarray(model.condition(state.params, jnp.asarray(Z)), float)
    assert_allclose(fitted.correlations, reference.correlations(f, g, h), atol=1e-3)
    jaxcca.save(tmp_path, fitted)
    assert_array_equal(jaxcca.load(tmp_path).transform(X, given=Z), fitted.transform(X, given=Z))
    assert_allclose(column_means(fitted, 0) + column_means(fitted, -1), np.r_[X.mean(0), Z.mean(0)], atol=1e-5)
    with pytest.raises(InputError, match="one state"):
        jaxcca.finish(model, jax.tree.map(lambda x: x[None], state), (X, Y), Z)
    with pytest.raises(InputError, match="other shapes"):
        jaxcca.finish(model, state, (Y, X), Z)


@pytest.mark.parametrize(
    "model", [PCCA(2, ridge=0), DPCCA(2, hidden=(8,)), KCCA(2, landmarks=30)], ids=lambda m: type(m).__name__
)
def test_a_fitted_model_goes_through_grad_and_export(model):
    z = Z if model.needs_given else None
    fitted = fit(model, (X, Y), z, **({"epochs": 1} if isinstance(model, DPCCA) else {}))
    direction = np.random.default_rng(0).normal(size=X.shape)
    by_rows = jax.grad(lambda x: jnp.square(fitted.predict(x, given=z)).mean())(X)
    expected = reference.finite_difference(lambda x: np.square(fitted.predict(x, given=z)).mean(), X, direction, 1e-2)
    assert_allclose((by_rows * direction).sum(), expected, atol=2e-3, rtol=2e-2)

    def error(own):
        return jnp.square(own.transform(X, raw=True) - 1).mean()

    by_model = jax.jit(jax.grad(error))(fitted)
    assert error(jax.tree.map(lambda w, g: w - 1e-3 * g, fitted, by_model)) < error(fitted)

    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 6"), jnp.float32)
    exported = jax.export.export(jax.jit(fitted.embed), platforms=["cpu", "cuda", "tpu"])(rows)
    assert_allclose(exported.call(X[:9].astype(np.float32)), fitted.embed(X[:9]), atol=1e-4)


def test_an_ensemble_is_a_stack_of_fitted_models_and_compiles_once():
    members = [fit(SMALL, (X, Y), epochs=2, seed=seed) for seed in (0, 1)]
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *members)
    assert_allclose(jax.vmap(lambda own: own.transform(X))(stack), [own.transform(X) for own in members], atol=1e-4)
    chex.clear_trace_counter()
    identity = jax.jit(chex.assert_max_traces(lambda own: own, n=1))
    for member in members:
        assert_allclose(identity(member).history.loss, member.history.loss, rtol=1e-6)
        assert_allclose(identity(member).transform(X), member.transform(X), atol=1e-4)


def test_inside_jit_the_result_is_that_of_outside_or_an_error():
    levels = np.arange(400) % 3
    for z in (np.eye(3)[levels], np.eye(3, dtype=bool)[levels], levels):
        fitted = fit(PCCA(2), (X + 1000, Y), z)
        expected = fitted.transform(X + 1000, given=z)
        assert_allclose(jax.jit(lambda z, own=fitted: own.transform(X + 1000, given=z))(z), expected, atol=1e-3)
        assert_allclose(
            jax.jit(jax.vmap(fitted.transform, (0, None, 0)), static_argnums=1)(X + 1000, 0, z), expected, atol=1e-3
        )
    with pytest.raises(InputError, match="labels, which cannot be traced"):
        jax.jit(fit(PCCA(2), (X, Y), np.array(list("abc"))[levels]).transform, static_argnums=1)(
            X, 0, np.eye(3)[levels]
        )
    times = np.c_[1.7e9 + np.arange(400.0), X]
    for fitted in (fit(CCA(2), (times, Y)), fit(SMALL, (times, Y), epochs=0)):
        for call in (jax.jit(fitted.transform), jax.jit(lambda own: own)(fitted).transform):
            with pytest.raises(InputError, match="Unix times"):
                call(times)
        assert_array_equal(jax.jit(lambda own=fitted: own.transform(times))(), expected := fitted.transform(times))
        with jax.enable_x64(True):
            assert_allclose(jax.jit(lambda own, x: own.transform(x))(fitted, times), expected, atol=1e-4)


def test_init_checks_the_settings():
    with pytest.raises(InputError, match="variant='A'"):
        jaxcca.init(DPCCA(2, variant="A"), optax.sgd(1), KEY, Batch((X, Y), Z))
    with pytest.raises(InputError, match=r"rho=1\.5"):
        jaxcca.init(DCCANOI(2, rho=1.5), optax.sgd(1), KEY, Batch((X, Y)))


def test_start_goes_on_from_a_fitted_model(tmp_path):
    options = {"batch_size": 50, "validation": (X, Y)}
    jaxcca.save(tmp_path, first := fit(SMALL, (X, Y), epochs=5, **options))
    again = fit(DCCA(2, hidden=(8,)), (X, Y), epochs=5, start=jaxcca.load(tmp_path), **options)
    assert_allclose(again.history.score[0], max(first.history.score), atol=1e-5)
    assert max(again.history.score) > max(first.history.score)
    # On other rows the networks still see the scaling that they learned on, and Z's network is new.
    partial = fit(DPCCA(2, hidden=(8,)), (X[:99] + 3, Y[:99]), Z[:99], epochs=0, start=first)
    assert_allclose(reference.correlations(partial.transform(X, raw=True), first.transform(X, raw=True)), 1, atol=1e-5)
    for model, start, message in [
        (DCCANOI(2, hidden=(9,)), first, "differ in view0"),
        (SMALL, fit(CCA(2), (X, Y)), "linear_start"),
    ]:
        with pytest.raises(InputError, match=message):
            fit(model, (X, Y), epochs=1, start=start)


def test_start_keeps_the_vocabulary():
    source, target = reference.corpus(300)
    first = fit(DCCANOI(3, hidden=(8,)), (source, target), epochs=0)
    again = fit(DCCANOI(3, hidden=(8,)), (source[:100], target[:100]), epochs=0, start=first)
    assert_allclose(reference.correlations(again.transform(source), first.transform(source)), 1, atol=1e-5)


def test_the_callback_gets_a_record_an_epoch_and_can_stop_the_run(capsys):
    records = []
    loss, score, _ = fit(SMALL, (X, Y), epochs=3, validation=0.2, callback=records.append).history
    assert [(r.epoch, r.loss, r.score, r.state.step) for r in records] == [
        (e, loss[e - 1], score[e], e) for e in (1, 2, 3)
    ]
    stopped = fit(SMALL, (X, Y), epochs=9, callback=lambda record: print(record) or record.epoch == 2)
    assert len(stopped.history.loss) == capsys.readouterr().out.count("\n") == 2


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (PCCA(3), np.asarray),
        (PCCA(3, 0.5), lambda x: np.hstack([np.sin(k * x) for k in range(1, 70)])),
        (PCCA(3), jnp.asarray),
        (PCCA(3, 0.1), sparse.csr_array),
        (PLS(2), np.asarray),
        (GCCA(2), lambda x: np.where(x[:, :1] > 2, np.nan, x)),
        (SparseCCA(2, 0.7), np.asarray),
        (PPCCA(5, bayesian=True), np.asarray),
    ],
    ids=["pcca", "dual", "device", "sparse", "pls", "missing", "sparse-cca", "ppcca"],
)
def test_whole_weights_are_repeated_rows(model, form):
    counts = np.random.default_rng(0).integers(4, size=400)
    rows, x, z = np.repeat(np.arange(400), counts), form(X), Z if model.needs_given else None
    weighted = fit(model, (x, Y), z, sample_weight=counts)
    repeated = fit(model, (x[rows], Y[rows]), z if z is None else z[rows])
    assert_allclose(weighted.correlations, repeated.correlations, atol=1e-5)
    for method in ("transform", "predict"):
        assert_allclose(*(getattr(own, method)(Y, 1, z) for own in (weighted, repeated)), atol=2e-4)
    with pytest.raises(InputError, match="classical tests"):
        _ = weighted.summary().tests


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (DCCAEY(1, hidden=(), linear_start=False), {"epochs": 60, "batch_size": 100, "learning_rate": 0.02}),
        (KCCA(1, 0.01, bandwidth=5.0), {}),
    ],
    ids=["deep", "kernel"],
)
def test_weights_decide_which_rows_a_nonlinear_model_learns_from(model, options):
    x, y = np.random.default_rng(0).normal(size=(2, 600, 2))
    y[:300, 0], y[300:, 1] = x[:300, 0], x[300:, 1]
    for column, half in enumerate((np.arange(600) < 300, np.arange(600) >= 300)):
        fitted = fit(model, (x, y), sample_weight=np.where(half, 1e-3, 1e-5), **options)
        assert abs(np.corrcoef(fitted.transform(x)[:, 0], x[:, column])[0, 1]) > 0.95
        assert fitted.correlations[0] > 0.95


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.ones(9), "sample_weight has 9"),
        (X[:, 0], "negative in row"),
        (0 * X[:, 0], "zero in every"),
        (abs(X), "one number"),
        (np.nan * X[:, 0], "NaN"),
    ],
)
def test_bad_weights(weights, message):
    with pytest.raises(InputError, match=message):
        fit(CCA(1), (X, Y), sample_weight=weights)


def test_accumulated_gradients_equal_one_step_on_their_mean():
    model, halves = DCCAEY(2, hidden=()), [Batch((X[i::2], Y[i::2])) for i in (0, 1)]
    optimizer = optax.MultiSteps(optax.sgd(0.01), 2)
    state = start = jaxcca.init(model, optimizer, KEY, halves[0])
    for half in halves:
        state, _ = jaxcca.step(model, optimizer, state, half)
    gradient = jax.grad(lambda params: sum(model.loss(params, (), half, KEY)[0] for half in halves) / 2)(start.params)
    chex.assert_trees_all_close(
        state.params, jax.tree.map(lambda w, g: w - 0.01 * g, start.params, gradient), atol=1e-5
    )


@pytest.mark.parametrize(
    ("model", "optimizer", "batch_size"),
    [
        (DCCANOI, optax.MultiSteps(optax.adam(0.05), 2), 50),
        (DCCANOI, optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(0.5, patience=8)), 100),
        pytest.param(DCCA, optax.lbfgs(), 400, marks=pytest.mark.thorough),
        (DCCANOI, optax.lbfgs(), 400),
    ],
    ids=["multisteps", "plateau", "lbfgs", "lbfgs-noi"],
)
def test_optimisers_that_need_more_than_a_gradient(model, optimizer, batch_size, tmp_path):
    records, options = [], {"optimizer": optimizer, "batch_size": batch_size, "checkpoint": tmp_path}
    fit(model(2, hidden=()), (X, Y), epochs=1, **options)
    resumed = fit(model(2, hidden=()), (X, Y), epochs=2, **options)
    whole = fit(model(2, hidden=()), (X, Y), epochs=40, callback=records.append, **options | {"checkpoint": None})
    assert resumed.history.loss == whole.history.loss[:2]
    assert_allclose(whole.correlations, BEST, atol=0.01)
    if batch_size == 100:
        assert optax.tree.get(records[-1].state.opt_state, "scale") < 0.5


@pytest.mark.thorough
def test_float64_from_the_rows_to_the_scores(tmp_path):
    with jax.enable_x64(True):
        fitted = fit(DCCA(2, hidden=(), ridge=1e-12), (X, Y), epochs=150, optimizer=optax.lbfgs())
        assert {leaf.dtype.name for leaf in jax.tree.leaves(fitted.params)} == {"float64"}
        assert_allclose(fitted.correlations, BEST, atol=1e-9, rtol=0)
        assert_allclose(np.cov(jax.jit(fitted.transform)(X).T), np.eye(2), atol=1e-12)
        assert_allclose(
            jaxcca.linear.pcca(X, Y, Z, 5).correlations, reference.correlations(X, Y, Z), atol=1e-12, rtol=0
        )
        assert_allclose(fit(CCA(2), (X, Y)).correlations, BEST, atol=1e-12, rtol=0)
        swept = jaxcca.sweep(DPCCA(2, hidden=(4,), linear_start=True), (X, Y), Z, grid={"rho": [0.5, 0.6]}, epochs=1)
        jaxcca.save(tmp_path, swept.best)
        expected = swept.best.transform(X)
        assert expected.dtype == np.float64
        assert (
            fit(SMALL, (X.astype(np.float32), Y.astype(np.float32)), epochs=1).transform(X.astype(np.float32)).dtype
            == np.float32
        )
    assert_allclose(jaxcca.load(tmp_path).transform(X), expected, atol=1e-4)
