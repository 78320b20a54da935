"""Deep CCA on large batches."""

from typing import Any, ClassVar

from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, NonNegative
from jaxcca._core.model import Traits, register
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import PAPER_NETWORKS, DeepModel, default_hidden

_LARGE_BATCH = 1024  # smaller ones bias the gradient
_ROWS_PER_COMPONENT = 16  # the default networks are narrow, and do as well with this many in a batch
_RATE_TIMES_WIDTH = 0.512  # a unit's input moves by the rate times the width of the layer before it


@register("dcca", "Deep CCA, which whitens each large batch")
class DCCA(DeepModel):
    """Maximise the sum of the canonical correlations of F(X) and G(Y) within each batch.

    (Andrew, Arora, Bilmes and Livescu 2013; on batches as in Wang, Arora, Livescu and Bilmes 2015.) Small
    batches bias the gradient, so a batch has 1,024 rows. The default networks are narrow, and do as well with 16
    for each component, or at least 256.

    It has the settings of `DeepModel`, and these.

    Args:
        ridge: A share of each output's mean variance to add to its diagonal.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.DCCA(n_components=4, hidden=(32,)), (left, right), epochs=2).correlations.shape
    (4,)
    """

    ridge: NonNegative = 1e-4

    paper: ClassVar[dict[str, Any]] = PAPER_NETWORKS

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        f, g = self.outputs(params, batch, key)
        return losses.cca(f, g, self.ridge), stats

    def correlations(self, params: Params, stats: Stats, batch: Batch, key: Array) -> Array:
        f, g = self.outputs(params, batch, key)
        return losses.matched_correlations(f, g, self.ridge)

    @property
    def traits(self) -> Traits:
        """Ask for batches that are large enough to estimate the covariances, and a learning rate to suit."""
        usual = super().traits
        batch_size = _LARGE_BATCH
        if _has_default_networks(self):
            enough = max(usual.batch_size, _ROWS_PER_COMPONENT * self.n_components)
            batch_size = min(enough, _LARGE_BATCH)
        return usual._replace(batch_size=batch_size, learning_rate=whitened_rate(self))

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        if batch_size <= self.n_components:
            raise InputError(
                f"batch_size={batch_size} cannot estimate {self.n_components} components; "
                f"use batch_size > {self.n_components} or DCCANOI, which averages over batches"
            )


def whitened_rate(model: DeepModel) -> float:
    """Return the learning rate for a loss that whitens the outputs. Narrow default MLPs bear a higher one."""
    usual = Traits().learning_rate
    if not _has_default_networks(model):
        return usual
    width = int(default_hidden(model)[0])
    return max(usual, _RATE_TIMES_WIDTH / width)


def _has_default_networks(model: DeepModel) -> bool:
    return model.hidden is None and not (model.encoders or model.tables or model.linear_start)
