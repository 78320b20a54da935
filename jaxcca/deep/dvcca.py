"""Deep variational CCA."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import Positive, Whole
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, default_mlp, to_rebuild
from jaxcca.encoders.encoder import Encoder
from jaxcca.encoders.modules import MLP

_FIRST_LOG_DEVIATION = -2.0  # a sharp posterior lets the decoders see the means from the first step


@register("dvcca", "Deep variational CCA: each view is decoded from a shared latent and a private one")
class DVCCA(DeepModel):
    """A variational model in which each view is a network of [z, its own h], plus Gaussian noise.

    (Wang, Yan, Lee and Livescu 2016, with private latents and both directions.) The rows of a batch take turns in which
    view infers the shared z. Its mean is the encoder's output. A second MLP for each view gives its variance, and h.

    It has the settings of `DeepModel`, and these.

    Args:
        private: The size of each view's h. By default `n_components`; 0 for none.
        noise: The standard deviation of each column about its decoder's output.
        cross_decoding: Decode the views that did not infer z from z alone. Without that, the loss is the paper's
            evidence bound, under which each h can take over what the views share.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.DVCCA(n_components=4, hidden=(32,)), (left, right), epochs=2).correlations.shape
    (4,)
    """

    private: Whole | None = static(default=None)
    noise: Positive = 1.0
    cross_decoding: bool = static(default=True, kw_only=True)

    paper: ClassVar[dict[str, Any]] = {"cross_decoding": False}
    many_views: ClassVar[bool] = True
    _starts_nearly_linear: ClassVar[bool] = False  # its encoders must start level with the private networks

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        views, keys = [to_rebuild(x) for x in batch.views], jax.random.split(key, 2 + len(batch.views))
        rest = [self._posterior(params, x, view) for view, x in enumerate(views)]
        turn = jax.lax.broadcasted_iota(jnp.int32, (len(views[0]), self.n_components), 0) % len(views)
        mean = jax.lax.select_n(turn, *self.outputs(params, batch, keys[-1]))
        z, loss = _draw(keys[-2], mean, jax.lax.select_n(turn, *(own[0] for own in rest)))
        for view, x in enumerate(views):
            used = turn[:, :1] == view if self.cross_decoding else 1
            h, divergence = _draw(keys[view], rest[view][1], rest[view][2], used)
            rebuilt = self.run(params, f"decoder{view}", self.decoder(x), jnp.hstack([z, h]))
            loss += divergence + x[0].size * losses.reconstruction(rebuilt, x) / (2 * self.noise**2)
        return loss, stats

    def _posterior(self, params: Params, x: Array, view: int) -> list[Array]:
        """The log deviation of z, and the mean and log deviation of h."""
        found = self.run(params, f"private{view}", self._private_network, x)
        return jnp.split(found, [self.n_components, self.n_components + self._private], 1)

    @property
    def _private(self) -> int:
        return self.n_components if self.private is None else self.private

    @property
    def _private_network(self) -> MLP:
        return default_mlp(self, self.n_components + 2 * self._private)

    def init_params(self, key: Array, batch: Batch) -> Params:
        private, decoders, (key, *_) = jax.random.split(key, (3, len(batch.views)))
        params = super().init_params(key, batch)
        for view, x in enumerate(map(to_rebuild, batch.views)):
            params |= Encoder(self._private_network, f"private{view}").init(private[view], x)
        return self.add_decoders(params, decoders, batch, self.n_components + self._private)

    @property
    def traits(self) -> Traits:
        # The rate was chosen on held-out noisy MNIST. The likelihood's `noise` is in standard deviations.
        return super().traits._replace(learning_rate=7e-4, needs_unit_variance=True)


def _draw(key: Array, mean: Array, log_deviation: Array, used: Any = 1) -> tuple[Array, Array]:
    """A sample, and the mean over rows of the divergence from N(0, I). Both are 0 in a row that is not `used`."""
    log_deviation = jnp.minimum(log_deviation + _FIRST_LOG_DEVIATION, 3)
    deviation = jnp.exp(log_deviation)
    divergence = (used * ((jnp.square(mean) + jnp.square(deviation) - 1) / 2 - log_deviation)).sum() / len(mean)
    return used * (mean + deviation * jax.random.normal(key, mean.shape, mean.dtype)), divergence
