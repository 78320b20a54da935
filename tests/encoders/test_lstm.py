"""The LSTM's own forward and backward passes, which a CPU takes."""

import chex
import jax
import numpy as np
import pytest

from jaxcca._core import platforms
from jaxcca.encoders import lstm

pytestmark = pytest.mark.tiny


def test_the_lstm_that_skips_padding_equals_flaxs(unrounded):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 20, (150, 9)) * (np.arange(9) < rng.integers(0, 10, (150, 1)))
    encoder = lstm.LSTM(20, 6, 4)
    params = jax.tree.map(
        lambda x: 0.5 * rng.normal(size=x.shape), jax.eval_shape(encoder.init, jax.random.key(0), tokens)
    )

    def run():
        return jax.jit(jax.value_and_grad(lambda own: jax.numpy.sin(encoder.apply(own, tokens)).sum()))(params)

    with platforms.assumed(platforms.CPU):
        tiled = run()
    with platforms.assumed(platforms.GPU):
        chex.assert_trees_all_close(tiled, run(), atol=1e-3)
