"""Affine maps of dense or sparse rows. Offsets and units come off here, before float32 can erase what is beneath."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import astype, formula, on_device
from jaxcca._core.blocks import THREADS, in_threads
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix


class Affine(NamedTuple):
    """x -> (x - mean) @ weights + offset. One-dimensional weights scale each column."""

    mean: Any
    weights: Any
    offset: Any = np.zeros(1, np.float32)

    @formula("dtype")
    def __call__(self, x: Matrix, dtype: Any = np.float64) -> Any:
        return astype(self._apply(x), dtype) if on_device(self, x) else by_chunks(self._apply, x, dtype)

    @formula()
    def then(self, weights: Any) -> "Affine":
        """This map, which has no offset, followed by a linear one."""
        return Affine(self.mean, self.weights[:, None] * weights if self.weights.ndim == 1 else self.weights @ weights)

    def _apply(self, x: Matrix) -> Any:
        if self.weights.ndim == 1:
            return (dense(x) - self.mean) * self.weights + self.offset
        if sparse.issparse(x):
            return x @ self.weights - (self.mean @ self.weights - self.offset)
        return (x - self.mean) @ self.weights + self.offset


def rounds_away(affine: Affine | None) -> bool:
    """Whether rounding its input to float32 would move an output of variance 1 by over 0.001, or overflow."""
    if affine is None:
        return False
    mean, weights = np.asarray(affine.mean), np.asarray(affine.weights)
    with np.errstate(over="ignore"):
        if weights.ndim == 1:
            moved = np.abs(mean * weights)
        else:
            moved = np.sqrt(np.einsum("i,ij,i,ij->j", mean, weights, mean, weights))
    return bool(2**-24 * moved.max(initial=0) > 1e-3 or max(np.abs(weights).max(initial=0), np.abs(mean).max()) > 1e30)


def require_float32_suffices(suffices: bool) -> None:
    if not suffices:
        raise InputError(
            "an input's offset is so much larger than its spread, as with Unix times, that JAX's float32 would "
            "round the detail away; subtract the offset before fit, enable jax_enable_x64, or keep the model "
            "and the rows out of jit"
        )


def dense(x: Matrix) -> Any:
    return x.toarray() if sparse.issparse(x) else x


def as_csr(x: Matrix) -> sparse.csr_array:
    """Return sparse rows with one entry for each cell, so that a function of the entries is one of the cells."""
    x = sparse.csr_array(x)
    if not x.has_canonical_format:
        x = x.copy()
        x.sum_duplicates()
    return x


def sparse_product(x: Matrix, other: np.ndarray, order: Any = "C") -> np.ndarray:
    """SciPy's sparse products use one thread, so give each thread some of the columns."""
    count = max(THREADS, other.shape[1] // 64)
    out = np.empty((x.shape[0], other.shape[1]), np.result_type(x.dtype, other.dtype), order)
    parts = zip(np.array_split(out, count, axis=1), np.array_split(other, count, axis=1), strict=True)
    in_threads(lambda pair: np.copyto(pair[0], x @ pair[1]), parts)
    return out


def by_chunks(function: Callable[[Matrix], Any], x: Matrix, dtype: Any) -> np.ndarray:
    """A function of each row, on the host, with only a few rows in float64 at a time."""
    chunks = list(row_chunks(x))
    if len(chunks) <= 1 and isinstance(x, np.ndarray):
        return np.asarray(function(x)).astype(dtype, order="C", copy=False)
    out = np.empty((x.shape[0], function(x[:1]).shape[1]), dtype)

    def fill(rows: slice) -> None:
        out[rows] = function(x[rows])

    each = in_threads if sparse.issparse(x) and x.nnz > 2**20 else map  # a dense product has its own threads
    list(each(fill, chunks))
    return out


def row_chunks(x: Matrix) -> Iterator[slice]:
    """Slices of rows whose float64 copies stay small on the host. A device takes all the rows at once."""
    size = x.shape[0] if on_device(x) else 8192 if sparse.issparse(x) else max(16, 2**19 // max(x.shape[1], 1))
    return (slice(start, start + size) for start in range(0, x.shape[0], max(size, 1)))
