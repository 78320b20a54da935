"""Deep variational CCA."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import Positive, Whole
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, Outputs, decoder_target, default_mlp
from jaxcca.encoders.encoder import MLP, Encoder

_FIRST_LOG_DEVIATION = -2.0  # a sharp posterior lets the decoders see the means from the first step
_MOST_LOG_DEVIATION = 3  # keeps its exponential from overflowing
_LEARNING_RATE = 7e-4  # chosen on held-out noisy MNIST


class _Latents(NamedTuple):
    """What a view's second network infers: the spread of the shared latent z, and all of its private latent h."""

    z_log_deviation: Outputs
    h_mean: Float[Array, "rows private"]
    h_log_deviation: Float[Array, "rows private"]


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

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return the errors of rebuilding the views from drawn latents, plus those latents' divergences from the prior.

        The shared latent z is inferred from one view in each row, and the views take turns. Each view also has a
        private latent h.
        """
        views = [decoder_target(x) for x in batch.views]
        keys = jax.random.split(key, 2 + len(views))  # for each view's h, then for z, then for the encoders
        posteriors = [self._posterior(params, x, view) for view, x in enumerate(views)]

        row_numbers = jax.lax.broadcasted_iota(jnp.int32, (len(views[0]), self.n_components), 0)
        inferring_view = row_numbers % len(views)
        z_mean = jax.lax.select_n(inferring_view, *self.outputs(params, batch, keys[-1]))
        z_log_deviation = jax.lax.select_n(inferring_view, *(posterior.z_log_deviation for posterior in posteriors))
        z, loss = _draw(keys[-2], z_mean, z_log_deviation)

        for view, x in enumerate(views):
            mask = inferring_view[:, :1] == view if self.cross_decoding else 1
            h, divergence = _draw(keys[view], posteriors[view].h_mean, posteriors[view].h_log_deviation, mask)
            rebuilt = self.run(params, f"decoder{view}", self.decoder(x), jnp.hstack([z, h]))
            squared_error = x[0].size * losses.reconstruction(rebuilt, x)
            loss += divergence + squared_error / (2 * self.noise**2)
        return loss, stats

    def _posterior(self, params: Params, x: Array, view: int) -> _Latents:
        outputs = self.run(params, f"private{view}", self._private_network, x)
        return _Latents(*jnp.split(outputs, [self.n_components, self.n_components + self._private_size], 1))

    @property
    def _private_size(self) -> int:
        return self.n_components if self.private is None else self.private

    @property
    def _private_network(self) -> MLP:
        return default_mlp(self, self.n_components + 2 * self._private_size)

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Return the shared encoders' parameters, with a private encoder and a decoder for each view."""
        private_keys, decoder_keys, (key, *_) = jax.random.split(key, (3, len(batch.views)))
        params = super().init_params(key, batch)
        for view, x in enumerate(map(decoder_target, batch.views)):
            params |= Encoder(self._private_network, f"private{view}").init(private_keys[view], x)
        return self.add_decoders(params, decoder_keys, batch, self.n_components + self._private_size)

    def _init_encoder(self, encoder: Encoder, key: Array, x: Array) -> Params:
        """Draw an encoder at the usual scale, so that it starts level with the private networks."""
        return encoder.init(key, x)

    @property
    def traits(self) -> Traits:
        # The likelihood's `noise` is in standard deviations.
        return super().traits._replace(learning_rate=_LEARNING_RATE, needs_unit_variance=True)


def _draw(key: Array, mean: Array, log_deviation: Array, mask: Array | int = 1) -> tuple[Array, Array]:
    """Return a sample of a Gaussian latent, and the mean over rows of its divergence from N(0, I).

    Both are 0 in a row whose `mask` is 0.
    """
    log_deviation = jnp.minimum(log_deviation + _FIRST_LOG_DEVIATION, _MOST_LOG_DEVIATION)
    deviation = jnp.exp(log_deviation)
    divergences = (jnp.square(mean) + jnp.square(deviation) - 1) / 2 - log_deviation
    divergence = (mask * divergences).sum() / len(mean)
    sample = mean + deviation * jax.random.normal(key, mean.shape, mean.dtype)
    return mask * sample, divergence
