"""Modules that come with their weights, frozen or not."""

import chex
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import DCCANOI, InputError, Pretrained, fit
from tests import reference
from tests.deep.helpers import save_quickly
from tests.encoders.test_encoder import Convolutional

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, Z = (v.astype(np.float32) for v in reference.views(256))
IMAGES = X.reshape(256, 3, 2, 1)
KEY = jax.random.key(0)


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
    save_quickly(tmp_path, end)
    assert_array_equal(jaxcca.load(tmp_path, model).transform(IMAGES), end.transform(IMAGES))
    with pytest.raises(InputError, match="Pretrained"):
        fit(DCCANOI(2, encoders=(Convolutional().bind(variables), HalfFrozen())), (IMAGES, Y))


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
