"""A truncated SVD, on the host, of a matrix A that is known only through its products.

It serves where hundreds of components are wanted at once: to whiten or reduce a wide view, and for the largest of the
wide solves. Canonical correlations fall slowly, which stalls power iteration; a block Krylov space copes with that.
"""

import math
from collections.abc import Callable

import numpy as np

from jaxcca.linalg import descending_eigh
from jaxcca.stats.covariances import nonzero
from jaxcca.stats.whitening import cholesky_whitener, project_out

Product = Callable[[np.ndarray], np.ndarray]

_BLOCK_WIDTH = 128  # is enough for BLAS's full speed
_DIRECTIONS_A_COMPONENT = 3  # A smaller space would leave the last components inaccurate.
_NOISE = 1e-4  # of a block's size. Once A's rank is used up, this is what gives a block new directions.


def truncated_svd(
    times: Product, transposed_times: Product, columns: int, count: int, blocks: int = 8
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the leading U, s and V of A, by block Lanczos iteration in float32.

    The result is exact when A is narrow, and otherwise least accurate in its last components.

    Args:
        times: V -> AV.
        transposed_times: U -> AᵀU.
        columns: The number of columns of A.
        count: The number of components.
        blocks: The least number of blocks in the Krylov space.
    """
    blocks = max(blocks, math.ceil(_DIRECTIONS_A_COMPONENT * count / _BLOCK_WIDTH))
    if columns <= (blocks + 1) * _BLOCK_WIDTH:  # The whole space costs no more.
        basis = np.eye(columns, dtype=np.float32)
        starts = range(0, columns, _BLOCK_WIDTH)
        images = np.vstack([times(basis[:, start : start + _BLOCK_WIDTH]).T for start in starts])
    else:
        basis, images = _krylov_space(times, transposed_times, columns, blocks)
    images = images.astype(np.float64)
    squares, vectors = descending_eigh(images @ images.T)
    s = np.sqrt(np.maximum(squares[:count], 0))
    vectors = vectors[:, :count].copy()
    u = images.T @ vectors / nonzero(s)
    v = basis.T @ vectors.astype(np.float32)
    return u.astype(np.float32), s, v


def _krylov_space(
    times: Product, transposed_times: Product, columns: int, blocks: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return orthonormal rows that span the space, and as further rows A times each."""
    rng = np.random.default_rng(0)
    basis = np.empty((blocks * _BLOCK_WIDTH, columns), np.float32)
    images: list[np.ndarray] = []
    for start in range(0, len(basis), _BLOCK_WIDTH):
        block = rng.standard_normal((columns, _BLOCK_WIDTH), np.float32)
        if images:
            product = np.asarray(transposed_times(images[-1].T), np.float32)
            block = product / nonzero(np.sqrt(np.square(product).mean())) + _NOISE * block
        for _ in range(2):  # In float32, once does not make the block orthogonal to the earlier ones.
            rest = project_out(block, basis[:start].T).astype(np.float64)
            block = (rest @ cholesky_whitener(rest.T @ rest)).astype(np.float32)
        basis[start : start + _BLOCK_WIDTH] = block.T
        images.append(times(block).T)
    return basis, np.vstack(images)
