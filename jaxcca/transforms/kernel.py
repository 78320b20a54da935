"""Functions that are weighted sums of Gaussian bumps at stored points."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcca._core.arrays import formula, is_traced, namespace, pure
from jaxcca._core.blocks import in_blocks
from jaxcca._core.types import Dense


@struct.dataclass
class Expansion:
    """x -> Σ exp(-gamma |x - point|²) × value.

    With `neighbours`, it is the mean over that many nearest points, by `neighbour_weights`.
    """

    points: Dense
    values: Dense  # points × outputs
    gamma: float
    neighbours: int | None = struct.field(pytree_node=False, default=None)
    local: bool = struct.field(pytree_node=False, default=True)

    def __call__(self, x: Any) -> Any:
        expansion = self if is_traced(self) else jax.device_put(self)
        return _by_blocks(functools.partial(_expand, expansion), len(self.points), x.astype(np.float32))


def squared_distances(x: Any, points: Any) -> Any:
    return namespace(x, points).maximum((x * x).sum(1)[:, None] - 2 * x @ points.T + (points * points).sum(1), 0)


@formula()
def gaussian(x: Any, points: Any, gamma: float) -> Any:
    return namespace(x, points).exp(-gamma * squared_distances(x.astype(float), points.astype(float)))


def neighbour_weights(distances: Any, gamma: float, local: bool) -> Array:
    """Gaussian weights that sum to 1. If `local`, a row's unit of distance is that to its own neighbours."""
    return jax.nn.softmax(-gamma * distances / (distances.mean(1, keepdims=True) + 1e-4 if local else 1))


def nearest(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's squared distances to its nearest rows, itself included, and their indices."""
    return _by_blocks(functools.partial(_nearest, jnp.asarray(x), count), len(x), x)


def _by_blocks(function: Callable[[Any], Any], points: int, x: Any) -> Any:
    most = max(1, min(1024, 2**23 // points))
    return in_blocks(function, most if is_traced(x) else min(1 << (len(x) - 1).bit_length(), most), x)


@pure("count")
def _nearest(points: Dense, count: int, x: Array) -> tuple[Array, Array]:
    closeness, indices = jax.lax.top_k(-squared_distances(x, points), count)
    return -closeness, indices


@pure()
def _expand(expansion: Expansion, x: Array) -> Array:
    if expansion.neighbours is None:
        return gaussian(x, expansion.points, expansion.gamma) @ expansion.values
    distances, indices = _nearest(expansion.points, expansion.neighbours, x)
    weights = neighbour_weights(distances, expansion.gamma, expansion.local)
    return (weights[..., None] * expansion.values[indices]).sum(1)
