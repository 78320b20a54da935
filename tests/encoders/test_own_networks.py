"""Encoders and loops as people write them: pytrees, tied weights, NNX, sparse rows, meshes and saved states."""

import subprocess
import sys
from typing import Literal, NamedTuple

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxcca
from jaxcca import DCCANOI, Batch, InputError, fit
from tests import reference

pytestmark = pytest.mark.tiny
X, Y, Z = (x.astype(np.float32) for x in reference.views(300, (6, 5, 2)))
KEY, ADAM, RNG = jax.random.key(0), optax.adam(1e-2), np.random.default_rng(0)
TOKENS = {"ids": RNG.integers(20, size=(300, 7)), "mask": np.arange(7) < RNG.integers(1, 8, (300, 1))}
MEANING = (RNG.normal(size=(20, 4))[TOKENS["ids"]] * TOKENS["mask"][..., None]).sum(1)


class Tokens(NamedTuple):
    ids: np.ndarray
    mask: np.ndarray


class Bag(nn.Module):
    @nn.compact
    def __call__(self, x):
        ids, mask = (x["ids"], x["mask"]) if isinstance(x, dict) else (x.ids, x.mask)
        assert (ids.dtype.kind, mask.dtype.kind) == ("i", "b")
        return (nn.Embed(20, 2)(ids) * mask[..., None]).sum(1)


@pytest.mark.parametrize("form", [dict, lambda tokens: Tokens(**tokens)])
def test_a_view_may_be_a_pytree(form, tmp_path):
    model = DCCANOI(2, encoders=(Bag(), nn.Dense(2)))
    fitted = fit(model, (form(TOKENS), MEANING), learning_rate=0.05, batch_size=64)
    assert fitted.correlations.min() > 0.98
    assert fitted.summary().held_out.to_numpy().min() > 0.9
    jaxcca.save(tmp_path, fitted)
    longer = form({name: np.pad(x, ((0, 0), (0, 3))) for name, x in TOKENS.items()})
    for call in (fitted.transform, jax.jit(fitted.transform), jaxcca.load(tmp_path, model).transform):
        assert_allclose(call(longer), fitted.transform(form(TOKENS)), atol=1e-5)
    assert fitted.predict(longer).shape == MEANING.shape
    assert_allclose(fitted.heads[0].scores(fitted.encoder(0)(longer)), fitted.transform(longer), atol=1e-5)
    with pytest.raises(InputError, match="same parts"):
        fitted.transform({"ids": TOKENS["ids"]})


def test_a_pytree_in_your_own_loop():
    model, batch = DCCANOI(2, encoders=(Bag(), nn.Dense(2))), Batch((TOKENS, MEANING))
    state = jaxcca.init(model, ADAM, KEY, batch)
    state, _ = jax.lax.scan(lambda state, _: jaxcca.step(model, ADAM, state, batch), state, length=300)
    assert jaxcca.finish(model, state, batch.views).correlations.min() > 0.98
    assert model.encode(state.params, TOKENS, 0).shape == (300, 2)


@pytest.mark.parametrize(
    ("model", "view", "message"),
    [
        (jaxcca.CCA(1), TOKENS, "pytree"),
        (DCCANOI(1), TOKENS, "encoders="),
        (DCCANOI(2, encoders=(Bag(), nn.Dense(2))), TOKENS | {"mask": TOKENS["mask"][1:]}, "same rows"),
        (DCCANOI(2, encoders=(Bag(), nn.Dense(2))), TOKENS | {"ids": TOKENS["ids"] + 2**30}, "number the ids"),
        (DCCANOI(2, tied=True), X, "same columns"),
        (DCCANOI(2, tied=True, encoders=(nn.Dense(2), nn.Dense(3))), X, "one encoder"),
    ],
)
def test_bad_input(model, view, message):
    with pytest.raises(InputError, match=message):
        fit(model, (view, Y))


@pytest.mark.parametrize("cls", [jaxcca.VICReg, jaxcca.Contrastive, jaxcca.DPCCA, jaxcca.DVCCA])
def test_tied_views_share_one_encoder(cls, tmp_path):
    views = X, 2 * X + RNG.normal(size=X.shape)
    jaxcca.save(tmp_path, fit(cls(2, hidden=(8,), tied=True), views, Z if cls.needs_given else None, epochs=2))
    fitted = jaxcca.load(tmp_path)
    assert "view1" not in fitted.params
    assert_array_equal(*(fitted.encoder(view)(fitted.transforms.views[view](X)) for view in (0, 1)))


@pytest.mark.filterwarnings("ignore:.*unknown words")
def test_tied_text_needs_fewer_pairs():
    words = ["".join(RNG.choice(list("abcdefgh"), 6)) for _ in range(200)]
    first = [list(RNG.choice(words, 4)) for _ in range(500)]
    views = [" ".join(own) for own in first], [" ".join([*own[:3], RNG.choice(words)]) for own in first]

    def recall(tied):
        fitted = fit(jaxcca.Contrastive(32, tied=tied), [x[:300] for x in views], epochs=3)
        return jaxcca.metrics.retrieval_scores(fitted.embed(views[0][300:]), fitted.embed(views[1][300:], 1))["R@1"]

    assert recall(True) > max(0.7, recall(False) + 0.2)


def test_a_tied_table_moves_as_with_a_dense_gradient():
    from jaxcca.encoders import SparseRows
    from jaxcca.train.epoch import _step_on_used_rows

    views = [sparse.random_array((20, 90), density=0.03, rng=seed, dtype=np.float32).tocsr() for seed in (0, 1)]
    model, optimizer = jaxcca.Contrastive(3, tied=True), jaxcca.default_optimizer()
    state = jaxcca.init(model, optimizer, KEY, Batch(tuple(views)))
    quick, _ = _step_on_used_rows(
        model, optimizer, state, Batch(tuple(SparseRows.for_training(x, 99, 60) for x in views))
    )
    plain, _ = jaxcca.step(model, optimizer, state, Batch(tuple(views)))
    assert not np.allclose(plain.params["sparse_tables"]["view0"], state.params["sparse_tables"]["view0"])
    chex.assert_trees_all_close(quick.params, plain.params, atol=1e-6)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", reason="this Flax's NNX does not work with this JAX", exc_type=Exception)


def test_an_nnx_instance_keeps_its_weights_and_a_bridged_class_draws_them_for_each_seed(nnx):
    def kernels(encoder):
        model = DCCANOI(2, encoders=(encoder, nn.Dense(2)))
        states = jax.vmap(lambda key: jaxcca.init(model, ADAM, key, Batch((X, Y))))(jax.random.split(KEY, 40))
        return states.params["view0"]["network"]["nnx"]["kernel"]

    module = nnx.Linear(6, 2, use_bias=False, rngs=nnx.Rngs(0))
    assert_array_equal(kernels(module), [module.kernel[...]] * 40)
    assert_allclose(kernels(nnx.bridge.ToLinen(nnx.Linear, args=(6, 2))).std(0).mean(), 6**-0.5, rtol=0.1)
    start = fit(DCCANOI(2, encoders=(module, nn.Dense(2))), (X, Y), epochs=0, seed=1)
    assert_array_equal(start.encoder(0).kernel[...], module.kernel[...])


def test_only_the_nnx_batch_statistics_that_are_not_frozen_move(nnx):
    rngs = nnx.Rngs(0)
    frozen, free = (nnx.BatchNorm(6, use_running_average=is_frozen, rngs=rngs) for is_frozen in (True, False))
    alone = nnx.BatchNorm(2, use_running_average=True, rngs=rngs)
    model = DCCANOI(2, encoders=(nnx.Sequential(frozen, free, nnx.Linear(6, 2, rngs=rngs)), alone))
    fitted = fit(model, (X + 3, Y[:, :2] + 3), epochs=3, seed=1)
    trained = fitted.encoder(0)
    assert isinstance(trained, nnx.Sequential)
    for norm in (trained.layers[0], fitted.encoder(1)):
        assert_array_equal(norm.mean[...], 0)
        assert_array_equal(norm.var[...], 1)
    assert trained.layers[1].mean[...].all()
    assert_allclose(fitted.heads[0].scores(trained(X)), fitted.transform(X), atol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax.adamw(1e-2, weight_decay=0.1),
        optax.noisy_sgd(1e-2, key=0),
        optax.MultiSteps(optax.lion(1e-2), 2),
        optax.chain(optax.add_decayed_weights(0.1), jaxcca.default_optimizer()),
    ],
)
def test_no_optimiser_moves_frozen_weights(optimizer):
    variables = nn.Dense(6).init(KEY, X)
    inner = nn.Sequential([jaxcca.Pretrained(nn.Dense(6), variables, frozen=True), nn.Dense(2)])
    start = inner.init(KEY, X)
    model = DCCANOI(2, encoders=(jaxcca.Pretrained(inner, start), nn.Dense(2)))
    trained = fit(model, (X, Y), epochs=2, batch_size=64, optimizer=optimizer).params["view0"]["network"]["pretrained"]
    chex.assert_trees_all_equal(trained["layers_0"]["pretrained"], variables["params"])
    assert (trained["layers_1"]["kernel"] != start["params"]["layers_1"]["kernel"]).all()


def test_sparse_rows_in_your_own_loop():
    x = sparse.csr_matrix(X * (X > 0))
    model, batch = DCCANOI(2, hidden=()), Batch((x, Y))
    state = jaxcca.init(model, ADAM, KEY, batch)
    for _ in range(400):
        state, _ = jaxcca.step(model, ADAM, state, batch)
    fitted = jaxcca.finish(model, state, (x, Y))
    assert_allclose(fitted.correlations, reference.correlations(x.toarray(), Y)[:2], atol=0.02)
    assert_allclose(fitted.transform(x).std(0), 1, atol=0.01)
    packed = Batch((jaxcca.encoders.SparseRows.of(x), Y))
    loss = jax.jit(lambda batch: jaxcca.step(model, ADAM, state, batch)[1].loss)(packed)
    assert_allclose(loss, jaxcca.step(model, ADAM, state, batch)[1].loss, rtol=1e-5)


ON_A_MESH = """
import contextlib, jax, numpy as np, optax, jaxcca
from jax.sharding import NamedSharding, PartitionSpec
jax.config.update("jax_num_cpu_devices", 4)
x, y, z = np.random.default_rng(0).normal(size=(3, 64, 5)).astype(np.float32)
mesh, sgd, key = jax.make_mesh((4,), ("d",)), optax.sgd(1e-3), jax.random.key(0)
for model in (jaxcca.DPCCA(2, hidden=(8,)), jaxcca.Contrastive(2, hidden=(8,))):
    batch = jaxcca.Batch((x, x + y), z if model.needs_given else None)
    split = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("d")))
    def losses(start, rows):
        state, _ = jaxcca.step(model, sgd, jaxcca.init(model, sgd, key, start), rows)
        return jax.lax.scan(lambda state, _: jaxcca.step(model, sgd, state, rows), state, length=2), state
    expected = losses(batch, batch)[0][1].loss
    for start, context in ((batch, contextlib.nullcontext), (split, lambda: jax.set_mesh(mesh))):
        with context():
            (_, info), state = losses(start, split)
        np.testing.assert_allclose(info.loss, expected, rtol=1e-4)
    assert jaxcca.finish(model, state, split.views, split.given).correlations.shape == (2,)
"""


def test_step_on_a_mesh_of_explicit_axes():
    result = subprocess.run([sys.executable, "-c", ON_A_MESH], capture_output=True, text=True)
    assert not result.returncode, result.stderr[-3000:]


@pytest.mark.parametrize("optimizer", [ADAM, jaxcca.default_optimizer(), optax.MultiSteps(optax.adamw(1e-2), 2)])
def test_a_saved_state_goes_on_with_the_same_bits(optimizer, tmp_path):
    model, batch = jaxcca.DPCCA(2, hidden=(8,)), Batch((X, Y), Z)
    state, _ = jaxcca.step(model, optimizer, jaxcca.init(model, optimizer, KEY, batch), batch)
    jaxcca.save(tmp_path, state)
    for loaded in (jaxcca.load(tmp_path), jaxcca.load(tmp_path, state)):
        chex.assert_trees_all_equal(
            *(jaxcca.step(model, optimizer, s, batch)[0]._replace(key=0) for s in (loaded, state))
        )
        assert loaded.key == state.key


def test_a_state_with_your_own_classes_needs_one_like_it(tmp_path):
    state = jaxcca.init(DCCANOI(2, hidden=()), ADAM, KEY, Batch((X, Y)))
    jaxcca.save(tmp_path, own := state._replace(stats=Tokens(X, Y)))
    assert_array_equal(jaxcca.load(tmp_path, own).stats.mask, Y)
    with pytest.raises(InputError, match="classes of your own"):
        jaxcca.load(tmp_path)
    with pytest.raises(InputError, match="differs"):
        jaxcca.load(tmp_path, state)
    with pytest.raises(InputError, match="holds a state"):
        jaxcca.save(tmp_path, fit(jaxcca.CCA(1), (X, Y)))


def test_a_literal_setting_is_static():
    class Own(DCCANOI):
        precision: Literal["float32", "bfloat16"] = "float32"

    assert jaxcca.init(Own(2, precision="bfloat16"), ADAM, KEY, Batch((X, Y))).step == 0


@pytest.mark.parametrize("count", [2, 3, 8])
def test_order_embeddings_of_few_components_fit(count):
    assert len(fit(jaxcca.ImagePivot(count, similarity="order"), (X, Y), Z, epochs=2).correlations) == count
