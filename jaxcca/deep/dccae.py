"""Deep canonically correlated autoencoders."""

import jax
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative
from jaxcca._core.model import register
from jaxcca._core.types import Params, Scalar, Stats
from jaxcca.deep.base import decoder_target
from jaxcca.deep.dcca import DCCA


@register("dccae", "Deep CCA plus a decoder for each view, which keeps what describes it")
class DCCAE(DCCA):
    """DCCA, plus the squared error of rebuilding each view from its outputs (Wang et al. 2015).

    It has the settings of `DCCA`, and these.

    Args:
        reconstruction: The weight of the mean squared error. At 1, rebuilding both views perfectly is worth as much
            as making every correlation 1.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> sorted(jaxcca.fit(jaxcca.DCCAE(n_components=4, hidden=(32,)), (left, right), epochs=2).params)
    ['decoder0', 'decoder1', 'view0', 'view1']
    """

    reconstruction: NonNegative = 0.1

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return the CCA loss of the outputs, plus the errors of rebuilding each view from its own."""
        outputs = self.outputs(params, batch, key)
        error: Scalar = 0
        for view, x in enumerate(map(decoder_target, batch.views)):
            rebuilt = self.run(params, f"decoder{view}", self.decoder(x), outputs[view])
            error += losses.reconstruction(rebuilt, x)
        f, g = outputs
        return losses.cca(f, g, self.ridge) + self.reconstruction * self.n_components / 2 * error, stats

    def init_params(self, key: Array, batch: Batch) -> Params:
        key, *decoder_keys = jax.random.split(key, 3)
        return self.add_decoders(super().init_params(key, batch), decoder_keys, batch, self.n_components)
