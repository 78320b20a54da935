"""The user's own networks: any input, any state, any training flag, and weights that they bring."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import BCN, DCCA, DCCAE, DCCAEY, DCCANOI, DPCCA, Batch, InputError, JaxccaWarning, Pretrained, fit
from tests import reference

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = (v.astype(np.float32) for v in reference.views(256))
IMAGES = X.reshape(256, 3, 2, 1)
KEY = jax.random.key(0)


class Convolutional(nn.Module):
    activation: object = nn.relu

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(nn.Conv(4, (2, 2))(x))
        return nn.Dense(2)(self.activation(x).reshape(len(x), -1))


def flagged(name, on):
    """A module that drops when its argument of this name is `on`, and by default does not."""
    names = {"nn": nn}
    exec(f"def call(self, x, {name}={not on}): return nn.Dropout(0.5, deterministic={name} != {on})(x)", names)
    return type("Flagged", (nn.Module,), {"__call__": nn.compact(names["call"])})()


class AsField(nn.Module):
    training: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dropout(0.5)(x, deterministic=not self.training)


class Noisy(nn.Module):
    always: bool = False

    @nn.compact
    def __call__(self, x, train=False):
        return x + jax.random.normal(self.make_rng("noise"), x.shape) if train or self.always else x


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "module",
    [
        flagged("train", True),
        flagged("training", True),
        flagged("deterministic", False),
        flagged("a_name_of_my_own", True),
        AsField(),
        nn.Dropout(0.5),
        nn.Dropout(0.5, deterministic=True),
        nn.Dropout(0.5, deterministic=False),
        Noisy(),
    ],
    ids=["train", "training", "deterministic", "unknown", "field", "bare", "off", "on", "stream"],
)
def test_randomness_is_on_in_training_and_off_in_use(module, nested):
    encoder = nn.Sequential([nn.Sequential([module]), jnp.asarray]) if nested else module
    model = DCCAEY(6, encoders=(encoder, encoder))
    params = model.init_params(KEY, Batch((X, X)))
    assert_array_equal(model.encode(params, X, 0), X)
    first, second = (model.encode(params, X, 0, key) for key in jax.random.split(KEY))
    assert min(np.mean(first != X), np.mean(first != second)) > 0.4


def test_randomness_that_cannot_be_switched_off_is_refused():
    with pytest.raises(InputError, match="outside training"):
        fit(DCCAEY(6, encoders=(Noisy(always=True),) * 2), (X, X))


def test_batch_statistics_follow_flax_by_hand():
    model, optimizer, batch = DCCAEY(2, encoders=(Convolutional(), nn.Dense(2))), optax.sgd(0.1), Batch((IMAGES, Y))
    before = jaxcca.init(model, optimizer, KEY, batch)
    variables = {"params": before.params["view0"]["network"], **before.params["network_state"]["view0"]}

    def loss(weights):
        f, state = Convolutional().apply(variables | {"params": weights}, IMAGES, True, mutable="batch_stats")
        return jaxcca.losses.eckart_young(f, model.encode(before.params, Y, 1)), state

    gradient, state = jax.grad(loss, has_aux=True)(variables["params"])
    after = jaxcca.step(model, optimizer, before, batch)[0].params
    expected = jax.tree.map(lambda w, g: w - 0.1 * g, variables["params"], gradient)
    chex.assert_trees_all_close(
        (after["view0"]["network"], after["network_state"]["view0"]), (expected, state), atol=1e-5
    )


def test_images_and_batch_statistics_resume_save_and_load(tmp_path):
    model = DPCCA(2, encoders=(Convolutional(), nn.Dense(2)), given_encoder=Convolutional(), invariance=0.0)
    z, options = Z.reshape(256, 3, 1, 1), {"batch_size": 32, "learning_rate": 0.01}
    whole = fit(model, (IMAGES, Y), z, epochs=30, **options)
    assert whole.correlations[0] > reference.correlations(X, Y, Z)[0] - 0.05
    assert set(whole.params["network_state"]) == {"view0", "given"}
    assert_allclose(whole.transform(IMAGES[7], given=z[7]), whole.transform(IMAGES, given=z)[7], atol=1e-5)
    assert whole.predict(Y, view=1).shape == IMAGES.shape
    with pytest.raises(InputError, match=r"shape \(2, 3, 1\), but had \(3, 2, 1\)"):
        whole.transform(IMAGES.reshape(256, 2, 3, 1), raw=True)

    fit(model, (IMAGES, Y), z, epochs=1, checkpoint=tmp_path, **options)
    jaxcca.save(tmp_path, resumed := fit(model, (IMAGES, Y), z, epochs=2, checkpoint=tmp_path, **options))
    assert resumed.history.loss == whole.history.loss[:2]
    assert_array_equal(jaxcca.load(tmp_path, model).transform(IMAGES, given=z), resumed.transform(IMAGES, given=z))
    for other in (
        model.replace(encoders=(Convolutional(nn.gelu), nn.Dense(2))),
        model.replace(given_encoder=Convolutional(nn.gelu)),
    ):
        with pytest.raises(InputError, match="another activation"):
            jaxcca.load(tmp_path, other)
        with pytest.raises(InputError, match="another activation"):
            fit(other, (IMAGES, Y), z, epochs=3, checkpoint=tmp_path, **options)


@pytest.mark.parametrize("model", [DPCCA, DCCAE, BCN])
def test_the_zoos_own_networks_flatten_images(model):
    model, z = model(2, hidden=(4,), linear_start=True), Z if model.needs_given else None
    model = model.replace(adapt=False) if model.needs_given else model  # it whitens tables, and not images
    found, expected = (fit(model, (x, Y), z, epochs=1).transform(x, raw=True) for x in (IMAGES, X))
    assert_allclose(found, expected, atol=1e-4)


def test_a_pretrained_encoder_sees_the_pixels_and_is_what_gets_trained():
    pixels, backbone = jax.nn.sigmoid(X), nn.Sequential([nn.Dense(5), nn.tanh, nn.Dense(2)])
    variables = backbone.init(KEY, pixels)
    model, views = DCCANOI(2, encoders=(Pretrained(backbone, variables), nn.Dense(2))), (np.asarray(pixels), Y)
    start, trained = (fit(model, views, epochs=epochs, batch_size=32) for epochs in (0, 20))
    original = backbone.apply(variables, pixels)
    assert_allclose(reference.correlations(start.transform(views[0]), original), 1, atol=1e-6)
    tuned = backbone.apply({"params": trained.params["view0"]["network"]["pretrained"]}, pixels)
    assert_allclose(reference.correlations(trained.transform(views[0]), tuned), 1, atol=1e-6)
    assert reference.correlations(tuned, original).min() < 0.999


class HalfFrozen(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(2, name="top")(jax.lax.stop_gradient(nn.Dense(5, name="base")(x)))


def test_frozen_parts_keep_every_bit(tmp_path):
    variables = Convolutional().init(KEY, IMAGES, False)
    frozen = nn.Sequential([Pretrained(Convolutional(), variables, frozen=True), nn.Dense(2)])
    model = DCCANOI(2, encoders=(frozen, HalfFrozen()))
    start, end = (fit(model, (IMAGES, Y), epochs=epochs, batch_size=32) for epochs in (0, 10))
    before, after = (own.params["view1"]["network"] for own in (start, end))
    chex.assert_trees_all_equal(before["base"], after["base"])
    assert abs(before["top"]["kernel"] - after["top"]["kernel"]).max() > 0.01
    kept = end.params["view0"]["network"], end.params["network_state"]["view0"]["batch_stats"]
    chex.assert_trees_all_equal(
        [own["layers_0"]["pretrained"] for own in kept], [variables["params"], variables["batch_stats"]]
    )
    jaxcca.save(tmp_path, end)
    assert_array_equal(jaxcca.load(tmp_path, model).transform(IMAGES), end.transform(IMAGES))
    with pytest.raises(InputError, match="Pretrained"):
        fit(DCCANOI(2, encoders=(Convolutional().bind(variables), HalfFrozen())), (IMAGES, Y))


def test_an_embedding_gets_integers():
    ids = np.random.default_rng(0).integers(5, size=(256, 1))
    encoder = nn.Sequential([nn.Embed(5, 2), lambda x: x.mean(1)])
    fitted = fit(
        DCCAEY(2, encoders=(encoder, nn.Dense(2))), (ids, np.eye(5)[ids[:, 0]]), epochs=100, learning_rate=0.03
    )
    assert fitted.correlations.min() > 0.99


def test_an_offset_that_would_swamp_an_encoder_warns():
    model, times = DCCANOI(2, encoders=(nn.Dense(2), nn.Dense(2))), X + 1.7e9 * np.eye(6)[0]
    with pytest.raises(JaxccaWarning, match=r"column 0 .*standardize=True"):
        fit(model, (times, Y))
    found, expected = (fit(model.replace(standardize=True), (x, Y), epochs=1).transform(x) for x in (times, X))
    assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("bridged", [False, True])
def test_an_nnx_module(bridged, tmp_path):
    nnx = pytest.importorskip("flax.nnx", reason="this Flax's NNX does not work with this JAX", exc_type=Exception)

    class Own(nnx.Module):
        def __init__(self, rngs):
            self.norm, self.drop = nnx.BatchNorm(6, momentum=0.5, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
            self.layers = nnx.List([nnx.Linear(6, 2, rngs=rngs)])

        def __call__(self, x):
            return self.layers[0](self.drop(self.norm(x)))

    module = Own(nnx.Rngs(1))
    model = DCCA(2, encoders=(nnx.bridge.to_linen(Own) if bridged else module, nn.Dense(2)))
    fitted = fit(model, (X + 5, Y), epochs=40, batch_size=64, learning_rate=0.02)
    assert_allclose(fitted.correlations, reference.correlations(X, Y)[:2], atol=0.05)
    assert_allclose(
        fitted.params["network_state"]["view0"]["batch_stats"]["nnx"]["norm"]["mean"], X.mean(0) + 5, atol=1
    )
    first, second = (fitted.model.encode(fitted.params, X, 0, key) for key in jax.random.split(KEY))
    assert np.mean(first != second) > 0.4
    jaxcca.save(tmp_path, fitted)
    assert_array_equal(jaxcca.load(tmp_path, model).transform(X), fitted.transform(X))
    if not bridged:  # it starts from the instance's weights, and leaves them alone
        module.eval()
        assert_allclose(model.encode(model.init_params(KEY, Batch((X, Y))), X, 0), module(X), atol=1e-5)
