"""What every registered model must do. A new model joins by `@register` alone."""

import dataclasses
import functools

import chex
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import DeepModel
from jaxcca.deep.noi import NOIModel
from jaxcca.fitting.zoo import registry
from tests import reference
from tests.marks import sampled
from tests.reference import H

pytestmark = pytest.mark.tiny

X, Y, Z = reference.views(256)
SGD = optax.sgd(0.01)
KEY = jax.random.key(0)
DEEP = [name for name, entry in registry().items() if issubclass(entry.cls, DeepModel)]
LINEAR = [name for name in registry() if name not in DEEP]
OBLIQUE = ["pls", "sparse-cca", "sgcca"]  # they maximise covariance, and so have neither order nor orthogonality
MAY_BE_PARTIAL = [*OBLIQUE, "gcca"]

# With this scope and the same order in both, a model's tests run together, while its programs are still compiled.
every_model = pytest.mark.parametrize("name", DEEP + LINEAR, scope="module")
deep_models = pytest.mark.parametrize("name", DEEP, scope="module")
# These tests compile a program of their own for each model, so `make test` has a few that differ most.
sampled_deep_models = pytest.mark.parametrize(
    "name", sampled(DEEP, ["contrastive", "dcca", "dcca-noi", "dpcca", "dvcca"]), scope="module"
)


def build(name, n_components=3):
    cls, _, settings = registry()[name]
    small = {"hidden": (16,)} if "hidden" in {field.name for field in dataclasses.fields(cls)} else {}
    if issubclass(cls, NOIModel):
        small["rho"] = 0.5  # a number, so that it can be swept
    return cls(n_components=n_components, **settings, **small)


def given(name, z=Z):
    return z if build(name).needs_given else None


def fit(name, x=X, z=Z, **options):
    options = {"epochs": 4, "batch_size": 64, **options} if name in DEEP else {}
    return jaxcca.fit(build(name), (x, Y), given(name, z), **options)


fitted = functools.cache(fit)


@functools.cache
def start(name):
    batch = jax.tree.map(jnp.asarray, jaxcca.Batch((X / X.std(0), Y / Y.std(0)), given(name)))
    return build(name), jaxcca.init(build(name), SGD, KEY, batch), batch


@every_model
def test_training_scores_are_ordered_uncorrelated_and_described(name):
    model = fitted(name)
    f, g = model.transform(X, 0, given(name)), model.transform(Y, 1, given(name))
    cross, eye = np.diag(model.correlations), np.eye(len(model.correlations))
    found, expected = np.cov(f.T, g.T), np.block([[eye, cross], [cross, eye]])
    assert_allclose(found * (expected != 0) if name in OBLIQUE else found, expected, atol=1e-4)
    assert name in OBLIQUE or (np.diff(model.correlations) <= 0).all()
    if given(name) is not None:
        assert_allclose(np.cov(f.T, Z.T)[: len(eye), len(eye) :], 0, atol=1e-4)


@every_model
def test_a_row_does_not_depend_on_its_neighbours(name):
    model = fitted(name)
    whole = model.transform(X, raw=True)
    assert_allclose(model.transform(X[7:8], raw=True), whole[7:8], atol=1e-5)
    assert_allclose(model.transform(X[7], raw=True), whole[7], atol=1e-5)
    assert_allclose(model.transform(np.tile(X, (9, 1)), raw=True)[-256:], whole, atol=1e-5)


@every_model
def test_transform_works_under_jit_and_vmap(name):
    model = fitted(name)
    as_argument = jax.jit(lambda fitted, rows: jax.vmap(functools.partial(fitted.transform, raw=True))(rows))
    assert_allclose(as_argument(model, X), model.transform(X, raw=True), atol=1e-4)


@every_model
def test_the_same_data_gives_the_same_result(name):
    assert_array_equal(fit(name).transform(X, raw=True), fitted(name).transform(X, raw=True))


@every_model
def test_units_and_offsets_do_not_matter(name):
    other = fit(name, X * [1e-6, 1e6, 1, 1, 1, 1] + [0, 0, 1.7e9, 0, 0, 0], Z * [1e6, 1, 1e-6])
    assert_allclose(other.correlations, fitted(name).correlations, atol=1e-3)


@every_model
def test_constant_and_repeated_columns_are_harmless(name):
    x, z_alone = X[:, :4], Z[:, :1]  # the shapes stay those of the other tests, which share their programs
    rows, z = np.c_[x, x[:, 0], np.ones(256)], np.c_[z_alone, z_alone, np.zeros(256)]
    awkward = fit(name, rows, z)
    # Nothing was learned about the constant, and the copy's rounding error is no signal.
    assert_allclose(
        awkward.transform(rows + 1e3 * np.eye(6)[5], raw=True), awkward.transform(rows, raw=True), atol=1e-4
    )
    rounded = fit(name, np.c_[x, x[:, 0] / 3 + 1e3, np.full(256, 0.1)], z)
    assert_allclose(rounded.correlations, awkward.correlations, atol=1e-3)
    if name in ("cca", "gcca", "pcca", "ppcca"):  # these depend on the span of the columns alone
        assert_allclose(awkward.correlations, reference.correlations(x, Y, given(name, z_alone))[:3], atol=1e-5)


@every_model
def test_save_then_load_changes_nothing(name, tmp_path):
    before = fitted(name)
    jaxcca.save(tmp_path, before)
    after = jaxcca.load(tmp_path)
    assert (after.model, after.ranks, after.history) == (before.model, before.ranks, before.history)
    assert_array_equal(after.correlations, before.correlations)
    for view, rows in enumerate((X, Y)):
        for z in (None, given(name)):
            assert_array_equal(*(model.transform(rows, view, z, raw=z is None) for model in (after, before)))
            assert_array_equal(after.predict(rows, view, z), before.predict(rows, view, z))


@every_model
def test_z_is_neither_ignored_nor_missed(name):
    model = build(name).replace(partial=True) if name in MAY_BE_PARTIAL else build(name)
    if model.traits.given_as == "view":
        assert jaxcca.fit(model, (X, Y), Z, epochs=0).n_views == 3
        return
    with pytest.raises(jaxcca.InputError, match="needs Z" if model.needs_given else "would ignore Z"):
        jaxcca.fit(model, (X, Y), None if model.needs_given else Z)


@every_model
def test_mistakes_are_named(name):
    with pytest.raises(jaxcca.InputError, match="view 0 has 255, view 1 has 256"):
        fit(name, X[1:])
    with pytest.raises(jaxcca.InputError, match="view 0 holds NaN in row 7, column 2"):
        fit(name, np.where(X[7, 2] == X, np.nan, X))
    with pytest.raises(jaxcca.InputError, match="indexes"):
        jaxcca.fit(build(name), (pd.DataFrame(X), pd.DataFrame(Y, range(1, 257))), given(name))
    frame = pd.DataFrame(X, columns=list("abcdef"))
    assert_allclose(
        fit(name, frame).transform(frame.iloc[:, ::-1], raw=True), fitted(name).transform(X, raw=True), atol=1e-3
    )


@pytest.mark.parametrize("name", LINEAR)
def test_a_closed_form_ignores_the_order_of_rows_and_names_its_limit(name):
    held = {"validation": (X, Y, Z)} if build(name).traits.closed_form else {}  # or the order would pick them
    forward, backward = (jaxcca.fit(build(name), (X[::s], Y[::s]), given(name, Z[::s]), **held) for s in (1, -1))
    assert_allclose(backward.transform(X, raw=True), forward.transform(X, raw=True), atol=2e-2)
    with pytest.raises(jaxcca.InputError, match=r"n_components <= \d+"):
        jaxcca.fit(build(name, 300), (X, Y), given(name))


@deep_models
def test_divergence_names_the_step_and_keeps_a_finite_state(name):
    with pytest.raises(jaxcca.DivergenceError, match=r"at step \d.*learning rate") as caught:
        fit(name, learning_rate=1e30)
    chex.assert_tree_all_finite(caught.value.state.params)


@deep_models
def test_resume_is_exact(name, tmp_path):
    fit(name, epochs=2, checkpoint=tmp_path)
    resumed = fit(name, checkpoint=tmp_path)
    assert resumed.history == fitted(name).history
    assert_array_equal(resumed.transform(X, raw=True), fitted(name).transform(X, raw=True))


@deep_models
def test_the_step_traces_once(name, strict):
    model, state, batch = start(name)
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(model, state):
        return jaxcca.step(model, SGD, state, batch)[0]

    for factor in (1.0, 0.9, 0.8):
        state = step.eval_shape(jax.tree.map(lambda leaf, factor=factor: leaf * factor, model), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(state, start(name)[1])


@sampled_deep_models
def test_vmap_equals_a_loop(name):
    model, _, batch = start(name)
    model = model.replace(invariance=1.0) if name == "dpcca" else model  # as a leaf, which is then mapped too
    if name == "img-pivot-asym":  # three outputs are a direction in a plane, whose gradient magnifies rounding
        model = model.replace(n_components=8)

    def begin(factor, key):
        varied = jax.tree.map(lambda leaf: leaf * factor, model)
        return varied, jaxcca.init(varied, SGD, key, batch)

    def scanned(factor, key):
        varied, state = begin(factor, key)
        return jax.lax.scan(lambda s, _: jaxcca.step(varied, SGD, s, batch), state, length=3)[0].params

    def stepped(factor, key):
        varied, state = begin(factor, key)
        for _ in range(3):
            state, _ = jaxcca.step(varied, SGD, state, batch)
        assert state.step == 3
        return state.params

    factors, keys = [1.0, 0.5], jax.random.split(KEY)
    looped = jax.tree.map(lambda *leaves: np.stack(leaves), *map(stepped, factors, keys))
    chex.assert_trees_all_close(jax.jit(jax.vmap(scanned))(jnp.array(factors), keys), looped, atol=1e-4)


@sampled_deep_models
def test_sharded_equals_unsharded(name):
    model, state, batch = start(name)
    if jax.device_count() < 2:
        pytest.skip("needs two devices")
    mesh = jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices()[:2])
    sharded = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("rows")))
    (split, _), (whole, _) = (jaxcca.step(model, SGD, state, rows) for rows in (sharded, batch))
    chex.assert_trees_all_close((split.params, split.stats), (whole.params, whole.stats), atol=1e-4)


def products(jaxpr):
    for equation in jaxpr.eqns:
        yield from [equation] * (equation.primitive.name == "dot_general")
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from products(inner)


@deep_models
def test_the_step_lowers_for_accelerators_with_statistics_at_full_precision(name):
    model, state, batch = start(name)
    step = jax.jit(lambda state, batch: jaxcca.step(model, SGD, state, batch))
    module = jax.export.export(step, platforms=["cuda", "tpu"])(state, batch).mlir_module()
    rounded = [e for e in products(jax.make_jaxpr(step)(state, batch).jaxpr) if e.params["precision"] is None]
    assert rounded
    assert all("Dense" in str(e.source_info.name_stack) for e in rounded)
    assert not any(call in module for call in ("callback", "syevd", "@Eigh"))


CORRELATING = [name for name in DEEP if not build(name).traits.similarity]  # the rest only rank


@pytest.mark.parametrize("name", sampled(CORRELATING, ["dcca", "dcca-noi", "dpcca"]))
def test_a_step_at_repeated_eigenvalues_is_the_limit_of_steps_near_them(name):
    model = build(name, 4).replace(hidden=())
    model = model.replace(decorrelation=0.0) if name == "dcca-sdl" else model  # its L1 penalty has a kink there

    def moved(gap):
        x, y = H[:, 1:5] * (1 + gap * np.arange(4)), H[:, 1:5] + H[:, 9:13] * (1 + gap * np.arange(4))
        x = np.c_[x, H[:, 9:11]]  # unused as yet, and what there is to learn
        batch = jax.tree.map(jnp.asarray, jaxcca.Batch((x, y), given(name, H[:, 5:9])))
        state = jaxcca.init(model, SGD, KEY, batch)
        identity = jax.tree.map(lambda leaf: jnp.eye(*leaf.shape) if leaf.ndim == 2 else leaf, state.params)
        for _ in range(40):  # until the running statistics, too, are multiples of the identity
            state, _ = jaxcca.step(model, SGD, state._replace(params=identity), batch)
        return ravel_pytree(state.params)[0] - ravel_pytree(identity)[0]

    at, near = moved(0.0), moved(1e-3)
    assert np.linalg.norm(at - near) < 0.02 * np.linalg.norm(near)
