"""Sums and cross-products of rows, gathered a chunk at a time in float64."""

import copy
from collections.abc import Sequence

import numpy as np

from jaxcca.errors import InputError
from jaxcca.memory import require_memory

_QUICK_WIDTH = 256  # with fewer columns, the products are not what takes the time


class Scatter:
    """The joint moments of several parts, such as two views and Z, side by side."""

    def __init__(self, first: Sequence[np.ndarray]) -> None:
        width = sum(part.shape[1] for part in first)
        require_memory(48 * width**2, f"the covariance of {width:,} columns", "reduce the columns first, as by PCA")
        # Measuring from a typical row, in typical units, keeps offsets from cancelling and squares in range.
        sample = np.hstack([part[:256] for part in first], dtype=np.float64)
        self.origin, peak = np.median(sample, axis=0), np.abs(sample).max(0)
        self.per_unit = np.where(peak > 1e-300, 1 / np.maximum(peak, 1e-300), 1)
        self.widths, self.rows = [part.shape[1] for part in first], 0
        self.sums, self.products = np.zeros(len(peak)), np.zeros((len(peak),) * 2)

    @classmethod
    def of(cls, parts: Sequence[np.ndarray]) -> "Scatter":
        """Float32 products take half the time. Large inputs get them, unless they prove too coarse."""
        rows, width = len(parts[0]), sum(part.shape[1] for part in parts)
        if width >= _QUICK_WIDTH and rows >= 16 * width:
            quick = cls(parts)
            quick.per_unit[:] = 1  # saves a pass over the rows; extreme units fail the check, and get float64
            for piece in (slice(4 * width), slice(4 * width, None)):  # most failures show in the first rows
                quick.add([part[piece] for part in parts], np.float32)
                if not quick._far_from_singular():
                    break
            else:
                return quick
        scatter = cls(parts)
        scatter.add(parts)
        return scatter

    def add(self, parts: Sequence[np.ndarray], dtype: type = np.float64) -> None:
        """`dtype` is that of the products within a chunk."""
        size, edges = max(4096, 2**20 // len(self.sums)), np.cumsum([0, *self.widths])
        space: np.ndarray = np.empty((min(size, len(parts[0])), len(self.sums)), dtype)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(parts[0]), size):
                chunk = space[: len(parts[0]) - start]
                for part, own in zip(parts, map(slice, edges, edges[1:]), strict=True):
                    rows, step = part[start : start + size], max(1, 2**15 // max(part.shape[1], 1))
                    if (self.per_unit == 1).all():
                        np.subtract(rows, self.origin[own], out=chunk[:, own])
                        continue
                    for at in range(0, len(rows), step):  # a few rows at a time stay in the cache
                        block = rows[at : at + step] - self.origin[own]
                        np.multiply(block, self.per_unit[own], out=chunk[at : at + step, own])
                self.sums += np.ones(len(chunk), dtype) @ chunk
                self.products += chunk.T @ chunk
        self.rows += len(parts[0])

    def _far_from_singular(self) -> bool:
        """Whether every direction keeps a hundredth of its columns' squares. Then float32 errs by under 1e-5."""
        if not np.isfinite(self.products).all():
            return False
        margin = self.products - np.outer(self.sums, self.sums / self.rows)
        margin[np.diag_indices_from(margin)] -= 0.01 * self.products.diagonal() + 1e-28 * self.rows
        try:
            np.linalg.cholesky(margin)
        except np.linalg.LinAlgError:
            return False
        return True

    def first(self, count: int) -> "Scatter":
        """That of the first few parts."""
        part, width = copy.copy(self), sum(self.widths[:count])
        part.origin, part.per_unit, part.sums = self.origin[:width], self.per_unit[:width], self.sums[:width]
        part.widths, part.products = self.widths[:count], self.products[:width, :width]
        return part

    def standardized(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each column's mean and inverse standard deviation, which is 0 for a constant; and the correlations."""
        if not np.isfinite(self.products).all():
            raise InputError("a column holds values over 1e150 times its first ones; check it for a sentinel value")
        shift = self.sums / self.rows
        covariance = (self.products - self.rows * np.outer(shift, shift)) / (self.rows - 1)
        mean, spread = self.origin + shift / self.per_unit, np.sqrt(np.maximum(covariance.diagonal(), 0))
        # Values a few float64 roundings apart, such as 0.1 + 0.2 and 0.3, are one constant.
        live = spread > 2 * np.finfo(np.float64).eps * np.abs(mean * self.per_unit)
        scale = live / np.where(live, spread, 1)
        return mean, scale * self.per_unit, scale[:, None] * covariance * scale
