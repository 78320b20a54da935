"""A truncated SVD, on the host, of a matrix that is known only through its products."""

from collections.abc import Callable

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]


def truncated_svd(
    times: Product, transposed_times: Product, columns: int, count: int, blocks: int = 8
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The `count` leading U, s, V of A, given V -> AV and U -> AᵀU, by block Lanczos iteration in float32.

    Canonical correlations fall slowly, which stalls power iteration; a Krylov space copes with that.
    The result is exact when A is narrow, and otherwise least accurate in its last components.
    """
    width = 128
    blocks = max(blocks, -(-3 * count // width))
    if columns <= (blocks + 1) * width:
        basis = np.eye(columns, dtype=np.float32)
        images = np.vstack([times(basis[:, start : start + width]).T for start in range(0, columns, width)])
    else:
        basis, images = _krylov_space(times, transposed_times, columns, blocks, width)
    images = images.astype(np.float64)
    values, vectors = np.linalg.eigh(images @ images.T)
    s, vectors = np.sqrt(np.maximum(values[::-1][:count], 0)), vectors[:, ::-1][:, :count].copy()
    u, v = images.T @ vectors / np.where(s > 0, s, 1), basis.T @ vectors.astype(np.float32)
    return u.astype(np.float32), s, v


def _krylov_space(
    times: Product, transposed_times: Product, columns: int, blocks: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Orthonormal rows that span the space, and A times each."""
    rng, basis = np.random.default_rng(0), np.empty((blocks * width, columns), np.float32)
    images: list[np.ndarray] = []
    for start in range(0, len(basis), width):
        block = noise = rng.standard_normal((columns, width), np.float32)
        if images:
            block = np.asarray(transposed_times(images[-1].T), np.float32)
            # Once A's rank is used up, the noise is what gives the block new directions.
            block = block / (np.sqrt(np.square(block).mean()) or 1) + 1e-4 * noise
        for _ in range(2):  # once is not enough in float32
            rest = (block - basis[:start].T @ (basis[:start] @ block)).astype(np.float64)
            block = (rest @ np.linalg.inv(np.linalg.cholesky(rest.T @ rest)).T).astype(np.float32)
        basis[start : start + width] = block.T
        images.append(times(block).T)
    return basis, np.vstack(images)
