"""The user's own networks: any input, any state and any training flag."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import DCCAEY, DCCANOI, DPCCA, Batch, InputError, JaxccaWarning, fit
from tests import reference
from tests.deep.helpers import save_quickly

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
    save_quickly(tmp_path, resumed := fit(model, (IMAGES, Y), z, epochs=2, checkpoint=tmp_path, **options))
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


class Dropped(nn.Module):
    width: int = 3

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(self.width)(nn.Dropout(0.2, deterministic=not train)(nn.gelu(nn.Dense(16)(x))))


def test_own_encoders_and_optimiser(tmp_path):
    x, y, z = reference.views(400)
    model = DPCCA(3, encoders=[Dropped(), Dropped()], given_encoder=Dropped(8), invariance=0.0, distinct=False)
    options = {"batch_size": 50, "optimizer": optax.chain(optax.clip(1.0), optax.lion(3e-3))}
    whole = fit(model, (x, y), z, epochs=20, **options)
    assert whole.correlations[0] > reference.correlations(x, y, z)[0] - 0.03
    fit(model, (x, y), z, epochs=18, checkpoint=tmp_path, **options)
    save_quickly(tmp_path, fit(model, (x, y), z, epochs=20, checkpoint=tmp_path, **options))
    assert_array_equal(jaxcca.load(tmp_path, model).transform(x, given=z), whole.transform(x, given=z))
    with pytest.raises(InputError, match="model="):
        jaxcca.load(tmp_path)
    with pytest.raises(InputError, match="not the model"):
        jaxcca.load(tmp_path, DPCCA(3))


def test_unusable_encoders_are_refused():
    with pytest.raises(InputError, match="width n_components=2"):
        fit(DCCANOI(2, encoders=(Dropped(), Dropped())), (X, Y))
    with pytest.raises(InputError, match="rank of the networks' outputs, which is 2"):
        fit(DCCANOI(3, hidden=(2,)), (X, Y), epochs=10**6)


def test_bfloat16_networks_keep_float32_statistics():
    x, y, _ = reference.views(600)
    encoder = nn.Dense(2, dtype=jax.numpy.bfloat16)
    model, optimizer = jaxcca.DCCANOI(2, encoders=(encoder, encoder), standardize=True), optax.adam(1e-2)
    state = jax.eval_shape(lambda: jaxcca.init(model, optimizer, jax.random.key(0), jaxcca.Batch((x, y))))
    assert {leaf.dtype.name for leaf in jax.tree.leaves((state.params, state.stats))} == {"float32"}
    fitted = jaxcca.fit(model, (x, y), epochs=60, batch_size=100, optimizer=optimizer)
    assert_allclose(fitted.correlations, reference.correlations(x, y)[:2], atol=0.01)
