"""NNX modules as encoders."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxcca
from jaxcca import DCCA, DCCANOI, Batch, fit
from tests import reference
from tests.deep.helpers import save_quickly

pytestmark = [pytest.mark.tiny, pytest.mark.usefixtures("unrounded")]

X, Y, _ = (v.astype(np.float32) for v in reference.views(256))
KEY, ADAM = jax.random.key(0), optax.adam(1e-2)


@pytest.fixture
def nnx():
    return pytest.importorskip("flax.nnx", reason="this Flax's NNX does not work with this JAX", exc_type=Exception)


@pytest.mark.parametrize("bridged", [False, True])
def test_an_nnx_module(nnx, bridged, tmp_path):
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
    save_quickly(tmp_path, fitted)
    assert_array_equal(jaxcca.load(tmp_path, model).transform(X), fitted.transform(X))
    if not bridged:  # it starts from the instance's weights, and leaves them alone
        module.eval()
        assert_allclose(model.encode(model.init_params(KEY, Batch((X, Y))), X, 0), module(X), atol=1e-5)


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
