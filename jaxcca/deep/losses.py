"""Terms that several losses share."""

import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt

from jaxcca.stats import center


def mean_square(x: Array) -> Array:
    """Of the rows' lengths."""
    return jnp.square(x).sum() / len(x)


def standardized(x: Array, weights: Array | None = None) -> Array:
    """Each column to mean 0 and variance 1 within the batch."""
    x = center(x, weights)
    share = jnp.full(len(x), 1 / len(x)) if weights is None else weights / jnp.maximum(weights.sum(), 1)
    variance = (share[:, None] * jnp.square(x)).sum(0, keepdims=True)
    return x * rsqrt(variance + 1e-6 * variance.mean() + 1e-20)
