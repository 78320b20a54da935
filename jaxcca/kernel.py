"""Functions that are weighted sums of Gaussian bumps at stored points."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca.linalg import matmul
from jaxcca.retrieval import by_queries


class Expansion(NamedTuple):
    """x -> Σ exp(-gamma |x - point|²) × value.

    With `neighbours`, it is the mean over that many nearest points, by `neighbour_weights`.
    """

    points: np.ndarray
    values: np.ndarray
    gamma: float
    neighbours: int | None = None

    def __call__(self, x: Any) -> Any:
        function = functools.partial(_expand, *jax.device_put((self.points, self.values)), self.gamma, self.neighbours)
        return function(x) if isinstance(x, jax.core.Tracer) else by_queries(function, len(self.points), x)


def squared_distances(x: Array, points: Array) -> Array:
    return jnp.maximum(jnp.square(x).sum(1)[:, None] - 2 * matmul(x, points.T) + jnp.square(points).sum(1)[None], 0)


def neighbour_weights(distances: Any, gamma: float) -> Array:
    """Gaussian weights that sum to 1. Each row has its own unit of distance, or an outlier would see only itself."""
    return jax.nn.softmax(-gamma * distances / (distances.mean(1, keepdims=True) + 1e-4))


def nearest(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's squared distances to its nearest rows, itself included, and their indices."""
    return by_queries(functools.partial(_nearest, jnp.asarray(x), count), len(x), x)


@functools.partial(jax.jit, static_argnames="count")
def _nearest(points: Array, count: int, x: Array) -> tuple[Array, Array]:
    closeness, indices = jax.lax.top_k(-squared_distances(x, points), count)
    return -closeness, indices


@functools.partial(jax.jit, static_argnames="neighbours")
def _expand(points: Array, values: Array, gamma: float, neighbours: int | None, x: Array) -> Array:
    if neighbours is None:
        return matmul(jnp.exp(-gamma * squared_distances(x, points)), values)
    distances, indices = _nearest(points, neighbours, x)
    return (neighbour_weights(distances, gamma)[..., None] * values[indices]).sum(1)
