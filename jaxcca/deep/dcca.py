"""Deep CCA on large batches."""

from typing import Any, ClassVar

from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, NonNegative
from jaxcca._core.model import Traits, register
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import PAPER_NETWORKS, DeepModel, has_default_networks, whitened_rate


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

    @property
    def traits(self) -> Traits:
        batch_size = min(max(256, 16 * self.n_components), 1024) if has_default_networks(self) else 1024
        return super().traits._replace(batch_size=batch_size, learning_rate=whitened_rate(self))

    def require_batch_size(self, batch_size: int, stats: Stats) -> None:
        if batch_size <= self.n_components:
            raise InputError(
                f"batch_size={batch_size} cannot estimate {self.n_components} components; "
                f"use batch_size > {self.n_components} or DCCANOI, which averages over batches"
            )

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        f, g = self.outputs(params, batch, key)
        return losses.cca(f, g, self.ridge), stats

    def correlations(self, params: Params, stats: Stats, batch: Batch, key: Array) -> Array:
        f, g = self.outputs(params, batch, key)
        return losses.matched_correlations(f, g, self.ridge)
