"""Functions that are weighted sums of Gaussian bumps at stored points, as the kernel and nonparametric models have."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jaxtyping import PyTree

from jaxcca._core.arrays import formula, is_traced, namespace, pure
from jaxcca._core.blocks import in_blocks
from jaxcca._core.types import Dense

_MOST_ROWS = 1024  # in one block. More would make the products no quicker.
_MOST_DISTANCES = 2**23  # in one block: 32 MB of float32, which the allocator reuses
_LEAST_UNIT = 1e-4  # of squared distance, for a row whose neighbours are all copies of it


@struct.dataclass
class Expansion:
    """The step x -> Σ exp(-gamma |x - point|²) × value.

    With `neighbours`, it is instead the mean value of that many nearest points, weighted by `neighbour_weights`.
    """

    points: Dense
    values: Dense  # points × outputs
    gamma: float
    neighbours: int | None = struct.field(pytree_node=False, default=None)
    local: bool = struct.field(pytree_node=False, default=True)

    def __call__(self, x: Dense) -> Dense:
        expansion = self if is_traced(self) else jax.device_put(self)  # The points go once, and not with each block.
        return _by_blocks(functools.partial(_expand, expansion), len(self.points), x.astype(np.float32))


def _squared_distances(x: Dense, points: Dense) -> Any:
    """Return the squared distances of rows × points."""
    squares = (x * x).sum(1)[:, None] - 2 * x @ points.T + (points * points).sum(1)
    return namespace(x, points).maximum(squares, 0)  # Rounding can make one negative.


@formula()
def gaussian(x: Dense, points: Dense, gamma: float) -> Any:
    """Return the Gaussian kernel of rows × points."""
    return namespace(x, points).exp(-gamma * _squared_distances(x.astype(float), points.astype(float)))


def neighbour_weights(distances: Dense, gamma: float, local: bool) -> Array:
    """Return Gaussian weights that sum to 1 in each row, from the squared distances of rows × neighbours.

    If `local`, each row's unit is its mean squared distance to its neighbours.
    """
    unit = distances.mean(1, keepdims=True) + _LEAST_UNIT if local else 1
    return jax.nn.softmax(-gamma * distances / unit)


def nearest(x: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's squared distances to its `count` nearest rows, itself included, and their indices."""
    return _by_blocks(functools.partial(_nearest, jnp.asarray(x), count), len(x), x)


def _by_blocks(function: Callable[[Array], PyTree], n_points: int, x: Dense) -> PyTree:
    """Apply a function to blocks of rows whose distances to all the points fit in little memory."""
    size = max(1, min(_MOST_ROWS, _MOST_DISTANCES // n_points))
    if not is_traced(x):  # A power of two lets one program serve many numbers of rows.
        size = min(size, 1 << (len(x) - 1).bit_length())
    return in_blocks(function, size, x)


@pure("count")
def _nearest(points: Dense, count: int, x: Array) -> tuple[Array, Array]:
    closeness, indices = jax.lax.top_k(-_squared_distances(x, points), count)
    return -closeness, indices


@pure()
def _expand(expansion: Expansion, x: Array) -> Array:
    """Return the expansion's value at one block of rows."""
    if expansion.neighbours is None:
        return gaussian(x, expansion.points, expansion.gamma) @ expansion.values
    distances, indices = _nearest(expansion.points, expansion.neighbours, x)
    weights = neighbour_weights(distances, expansion.gamma, expansion.local)
    return (weights[..., None] * expansion.values[indices]).sum(1)
