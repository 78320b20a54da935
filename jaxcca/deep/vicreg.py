"""Variance-invariance-covariance regularisation."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative
from jaxcca._core.model import register
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel
from jaxcca.stats import covariance

_VARIANCE_FLOOR = 1e-4  # the paper's ε, which keeps the gradient of the square root finite


@register("vicreg", "Brings two views or more together, with penalties that keep the components spread and distinct")
class VICReg(DeepModel):
    """Minimise the mean squared distance between each pair of views' outputs, plus two penalties on each view.

    (Bardes, Ponce and LeCun 2022.)

    It has the settings of `DeepModel`, and these.

    Args:
        variance: The weight of the mean over components of max(0, 1 - standard deviation).
        covariance: The weight of the sum of the squared covariances between components, over `n_components`.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.VICReg(n_components=4, hidden=(32,)), (left, right), epochs=2).correlations.shape
    (4,)
    """

    variance: NonNegative = 0.5
    covariance: NonNegative = 0.15

    many_views: ClassVar[bool] = True
    paper: ClassVar[dict[str, Any]] = {"variance": 0.5, "covariance": 0.04}

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return the distance between the views' outputs, with penalties for low variance and for covariance."""
        outputs = self.outputs(params, batch, key)
        distance = sum(jnp.square(outputs[i] - outputs[j]).mean() for i, j in self.pairs(len(outputs)))
        # Summed over many views, the distance would outweigh the penalties, and the outputs would collapse.
        distance_per_view = distance / (len(outputs) - 1)
        covariances = jnp.stack([covariance(f) for f in outputs])  # views × components × components
        deviations = jnp.sqrt(covariances.diagonal(axis1=1, axis2=2) + _VARIANCE_FLOOR)
        shortfall = jnp.maximum(1 - deviations, 0).sum()
        overlap = losses.off_diagonal(jnp.square(covariances))
        penalties = self.variance * shortfall + self.covariance * overlap
        return distance_per_view + penalties / self.n_components, stats
