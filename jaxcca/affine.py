"""Affine maps that are fitted and applied on the host, in float64, to dense or sparse rows.

Offsets and units come off here, before rounding to float32 can erase the detail beneath them.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca.linalg import matmul

# Rows × columns, as a NumPy array or a SciPy CSR array.
Matrix = Any

NULL = 1e-10  # a direction of standardised data with less variance than this has none


class Affine(NamedTuple):
    """x -> (x - mean) @ weights + offset. One-dimensional weights scale each column."""

    mean: np.ndarray
    weights: np.ndarray
    offset: np.ndarray = np.zeros(1)

    def __call__(self, x: Matrix, dtype: type = np.float32) -> Any:
        if isinstance(x, jax.core.Tracer):
            x = x - self.mean[None]
            mapped = x * self.weights[None] if self.weights.ndim == 1 else matmul(x, self.weights)
            return mapped + self.offset[None]
        out = np.empty((x.shape[0], self.weights.shape[-1]), dtype)
        for rows in row_chunks(x):
            out[rows] = self._apply(x[rows]) + self.offset
        return out

    def then(self, weights: np.ndarray) -> "Affine":
        """This map, which has no offset, followed by a linear one."""
        return Affine(self.mean, self.weights[:, None] * weights if self.weights.ndim == 1 else self.weights @ weights)

    def _apply(self, x: Matrix) -> np.ndarray:
        if self.weights.ndim == 1:
            return (dense(x) - self.mean) * self.weights
        if sparse.issparse(x):
            return x @ self.weights - self.mean @ self.weights
        return (x - self.mean) @ self.weights


def dense(x: Matrix) -> np.ndarray:
    return x.toarray() if sparse.issparse(x) else x


def leading_signs(weights: Any) -> Any:
    """The sign of each column's largest entry. The first wins a near tie, so that rounding cannot."""
    size = abs(weights)
    leader = (size >= 0.999 * size.max(0, keepdims=True)).argmax(0)
    return 1 - 2 * (weights[leader, np.arange(weights.shape[1])] < 0).astype(weights.dtype)


def row_chunks(x: Matrix) -> Iterator[slice]:
    """Slices of rows whose float64 copies stay small."""
    size = 8192 if sparse.issparse(x) else max(16, 2**19 // max(x.shape[1], 1))
    return (slice(start, start + size) for start in range(0, x.shape[0], size))


def column_means(x: Matrix) -> np.ndarray:
    if sparse.issparse(x):
        return x.T @ np.ones(x.shape[0]) / x.shape[0]
    return x.mean(0, dtype=np.float64)


def standardizer(x: np.ndarray) -> Affine:
    """The map to mean 0 and variance 1. A constant column maps to 0."""
    mean, low, high = column_means(x), x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    # Values a few float64 roundings apart, such as 0.1 + 0.2 and 0.3, are one constant.
    live = high - low > 4 * np.finfo(np.float64).eps * np.maximum(np.abs(low), np.abs(high))
    span = np.where(live, high - low, 1)
    squares = sum(np.square((x[rows] - mean) / span).sum(0) for rows in row_chunks(x))
    return Affine(mean, live / (span * np.sqrt(np.where(live, squares / (len(x) - 1), 1))))


def whitener(covariance: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    """W with Wᵀ(Σ + ridge I)W = I, within the span of Σ. An infinite ridge leaves the scale alone."""
    values, vectors = np.linalg.eigh(covariance)
    keep = values > NULL
    return vectors[:, keep] / (1 if ridge == np.inf else np.sqrt(values[keep] + ridge))


def any_whitener(covariance: np.ndarray) -> np.ndarray:
    """As `whitener`, in any basis. A Cholesky factor takes less than half the time, if no direction is near null."""
    with contextlib.suppress(np.linalg.LinAlgError), np.errstate(over="ignore"):
        root = np.linalg.inv(np.linalg.cholesky(covariance)).T
        if np.square(root).sum() < 1e-3 / NULL:  # the sum of the inverse eigenvalues
            return root
    return whitener(covariance)


def orthonormalizer(x: np.ndarray) -> Affine:
    """The map to uncorrelated columns of variance 1, as many as x has independent ones."""
    scaler = standardizer(x)
    standard = scaler(x, np.float64)
    return scaler.then(whitener(standard.T @ standard / (len(x) - 1)))


def regression(target: Matrix, predictors: np.ndarray) -> Affine:
    """The least-squares map from predictors to target."""
    basis, mean = orthonormalizer(predictors), column_means(target)
    white = basis(predictors, np.float64)
    if sparse.issparse(target):
        products = (target.T @ white).T
    else:
        products = sum(white[rows].T @ (target[rows] - mean) for rows in row_chunks(target))
    return Affine(basis.mean, basis.weights @ products / (len(white) - 1), mean)
