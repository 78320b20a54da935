"""Deep CCA by the Eckart-Young loss."""

from typing import ClassVar

from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.model import register
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel


@register("dcca-ey", "Deep CCA of two views or more by the Eckart-Young loss; nothing is whitened")
class DCCAEY(DeepModel):
    """Minimise -2 tr(C) + |V|², where C averages the covariances between views and V those within.

    (Chapman, Wells and Lawry Aguila 2024.) The minimum is minus the sum of the squared canonical correlations.
    Each half of a batch gives one factor of |V|², so the gradient is unbiased at any batch size.

    It has the settings of `DeepModel`.

    >>> import jaxcca
    >>> views = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.DCCAEY(n_components=4, hidden=(32,)), views, epochs=2).ranks
    (4, 4, 4)
    """

    many_views: ClassVar[bool] = True

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        return losses.eckart_young(*self.outputs(params, batch, key)), stats
