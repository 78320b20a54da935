"""Barlow Twins."""

from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from jaxcca import losses
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative
from jaxcca._core.model import register
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel
from jaxcca.linalg import matmul


@register("barlow-twins", "Pushes the cross-correlation matrix of two views or more towards the identity")
class BarlowTwins(DeepModel):
    """Minimise Σ (1 - Cᵢᵢ)² + λ Σ Cᵢⱼ² over i ≠ j, for the cross-correlations C of each pair of views' outputs.

    (Zbontar, Jing, Misra, LeCun and Deny 2021.)

    It has the settings of `DeepModel`, and this.

    Args:
        redundancy: λ times √n_components. The paper has λ = 0.005 for 8,192 components.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.BarlowTwins(n_components=4, hidden=(32,)), (left, right), epochs=2).correlations.shape
    (4,)
    """

    redundancy: NonNegative = 0.45

    many_views: ClassVar[bool] = True

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return how far each pair's matrix of correlations is from the identity."""
        outputs = [losses.standardized(f) for f in self.outputs(params, batch, key)]
        products = [matmul(outputs[i].T, outputs[j]) for i, j in self.pairs(len(outputs))]
        correlations = jnp.stack(products) / len(outputs[0])  # pairs × components × components
        invariance = jnp.square(1 - correlations.diagonal(axis1=1, axis2=2)).sum()
        redundancy = losses.off_diagonal(jnp.square(correlations))
        return invariance + self.redundancy / self.n_components**0.5 * redundancy, stats
