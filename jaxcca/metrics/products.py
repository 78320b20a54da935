"""Sums of products of pairs of layers, in one pass over the examples."""

import itertools
from typing import Any

import numpy as np

from jaxcca._core.arrays import namespace, on_device
from jaxcca._core.blas import one_thread_a_task
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense
from jaxcca.metrics.layers import Layers
from jaxcca.stats.sums import nonzero

_TILE = 2400  # columns: large enough for BLAS's full speed, and small enough for the allocator to reuse a product


class Units:
    """Measures each layer from its first rows' mean, in units of their spread. No similarity depends on either."""

    def __init__(self, first: list[Dense]) -> None:
        with np.errstate(invalid="ignore"):
            self.origins = [x[0] + (x[:256] - x[0]).mean(0) for x in first]  # exact for a constant unit
            self.spreads = [nonzero(abs(x[:256] - mean).max()) for x, mean in zip(first, self.origins, strict=True)]

    def __call__(self, layer: int, x: Dense) -> Dense:
        with np.errstate(invalid="ignore"):
            return (x - self.origins[layer]) / self.spreads[layer]

    def side_by_side(self, chunk: list[Dense], spans: list[slice], dtype: Any) -> Dense:
        if on_device(chunk):
            return namespace(chunk).hstack(list(map(self, range(len(chunk)), chunk)))
        width = spans[-1].stop  # rows that lie a multiple of 4 KB apart would compete for the same lines of cache
        matrix = np.empty((len(chunk[0]), width + 16 * (width % 256 == 0)), dtype)[:, :width]

        def fill(layer: int) -> None:
            with np.errstate(invalid="ignore"):
                part = np.subtract(chunk[layer], self.origins[layer].astype(dtype), out=matrix[:, spans[layer]])
                part /= self.spreads[layer]

        with one_thread_a_task(matrix.size > 2**20) as run:
            list(run(fill, range(len(chunk))))
        return matrix


class Products:
    """Of rows that `Units` has put side by side. One large product is faster than one for each pair of layers."""

    def __init__(self, layers: Layers, bytes_each: int) -> None:
        spans = self.spans = layers.spans
        self.left, self.right = (
            slice(spans[side[0]].start, spans[side[-1]].stop) for side in (layers.rows, layers.columns)
        )
        size = self.left.stop * (self.right.stop - self.right.start) + sum(width**2 for width in layers.widths)
        require_memory(2 * bytes_each * size, "the products of these layers", "compare fewer at once, or pool them")
        self.count = 0
        self.sums: Any = 0
        self.cross: Any = None
        self.own: list[Any] = [] if self.left == self.right else [0] * len(spans)

    def add(self, matrix: Dense) -> None:
        self.count += len(matrix)
        with np.errstate(invalid="ignore"):
            self.sums += namespace(matrix).ones(len(matrix), matrix.dtype) @ matrix
        sums = np.asarray(self.sums)
        require_finite(sums[span] for span in self.spans)
        x, y = matrix[:, self.left], matrix[:, self.right]

        def add_own(layer: int) -> None:
            self.own[layer] += matrix[:, self.spans[layer]].T @ matrix[:, self.spans[layer]]

        def add_tile(tile: tuple[slice, slice]) -> None:
            self.cross[tile] += (product := x[:, tile[0]].T @ y[:, tile[1]])
            if not self.own and tile[0] != tile[1]:
                self.cross[tile[::-1]] += product.T

        if on_device(matrix):
            self.cross, tiles = x.T @ y + (0 if self.cross is None else self.cross), []
        else:
            self.cross = np.zeros((x.shape[1], y.shape[1]), matrix.dtype) if self.cross is None else self.cross
            tiles = [(a, b) for a in _tiles(x.shape[1]) for b in _tiles(y.shape[1]) if self.own or a.start <= b.start]
        with one_thread_a_task(len(tiles) > 8) as run:
            list(run(add_tile, tiles))
            list(run(add_own, range(len(self.own))))

    def of(self, i: int, j: int) -> np.ndarray:
        """Of two layers, in float64."""
        if i > j:
            return self.of(j, i).T
        if i == j and self.own:
            return np.asarray(self.own[i], float)
        start, stop = self.spans[j].start - self.right.start, self.spans[j].stop - self.right.start
        return np.asarray(self.cross[self.spans[i], start:stop], float)

    def total(self, layer: int) -> np.ndarray:
        return np.asarray(self.sums, float)[self.spans[layer]]

    def covariance(self, i: int, j: int) -> np.ndarray:
        return (self.of(i, j) - np.outer(self.total(i), self.total(j)) / self.count) / self.count


def _tiles(width: int) -> list[slice]:
    edges = np.linspace(0, width, -(-width // _TILE) + 1).astype(int).tolist()
    return list(itertools.starmap(slice, itertools.pairwise(edges)))


def require_finite(by_layer: Any) -> None:
    for layer, values in enumerate(by_layer):
        if not np.isfinite(values).all():
            raise InputError(f"layer {layer}, from 0 through both lists, holds NaN or infinity; drop those rows")
