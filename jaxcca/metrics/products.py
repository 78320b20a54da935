"""Sums of products of the units of pairs of layers, gathered in one pass over the examples.

`stats.scatter` would gather the products of every unit with every other. Two networks need only those between the
networks and those within each layer, which takes about half the time for two networks of six layers.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxcca._core.arrays import namespace, on_device
from jaxcca._core.blocks import one_thread_a_task
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense
from jaxcca.metrics.layers import Layers
from jaxcca.stats.covariances import nonzero

_TILE = 2400  # columns: enough for BLAS's full speed, and few enough for the allocator to reuse a product
_SCALE_ROWS = 256  # are enough to find a layer's typical row and spread
# Less work than this is done before threads would have started.
_THREADED_ENTRIES = 2**20
_THREADED_TILES = 8


class LayerScales:
    """An origin and a unit for each layer, from its first rows. They keep sums in range, and change no similarity."""

    def __init__(self, first: list[Dense]) -> None:
        self.origins = []
        self.spreads = []
        with np.errstate(invalid="ignore"):
            for x in first:
                sample = x[:_SCALE_ROWS]
                origin = x[0] + (sample - x[0]).mean(0)  # Going by way of a row makes this exact for a constant unit.
                self.origins.append(origin)
                self.spreads.append(nonzero(abs(sample - origin).max()))

    def each(self, chunk: list[Dense]) -> list[Dense]:
        """Return each layer, measured from its origin in its unit."""
        with np.errstate(invalid="ignore"):
            return [(x - origin) / spread for x, origin, spread in zip(chunk, self.origins, self.spreads, strict=True)]

    def side_by_side(self, chunk: list[Dense], spans: list[slice], dtype: DTypeLike) -> Dense:
        """Return the result of `each` as one matrix, in which the layers have these `spans` of columns."""
        if on_device(chunk):
            return namespace(chunk).hstack(self.each(chunk))
        width = spans[-1].stop
        padding = 16 if width % 256 == 0 else 0  # Rows a multiple of 1 KB apart compete for the same lines of cache.
        matrix = np.empty((len(chunk[0]), width + padding), dtype)[:, :width]

        def fill(layer: int) -> None:
            part = matrix[:, spans[layer]]
            with np.errstate(invalid="ignore"):
                np.subtract(chunk[layer], self.origins[layer].astype(dtype), out=part)
                part /= self.spreads[layer]

        with one_thread_a_task(matrix.size > _THREADED_ENTRIES) as run:
            list(run(fill, range(len(chunk))))
        return matrix


class LayerProducts:
    """Sums over examples whose layers stand side by side. One large product is quicker than one for each pair.

    Attributes:
        count: The number of examples so far.
        sums: Of each unit.
        cross: The products of the first network's units × the second's.
        within: The products within each layer. If a network is compared with itself, `cross` has those, and this is
            empty.
    """

    def __init__(self, layers: Layers, dtype: DTypeLike, sets: int = 1) -> None:
        """Start with no examples, if there is room for this many `sets` of sums in `dtype`."""
        self.spans = layers.spans
        self.first_units = slice(0, self.spans[layers.rows[-1]].stop)
        self.second_units = slice(self.spans[layers.columns[0]].start, self.spans[-1].stop)
        self.is_one_network = self.first_units == self.second_units
        cross_entries = self.first_units.stop * (self.second_units.stop - self.second_units.start)
        entries = cross_entries + sum(width**2 for width in layers.widths)
        needed = 2 * sets * np.dtype(dtype).itemsize * entries  # A chunk's products are as large as the sums.
        require_memory(needed, "the products of these layers", "compare fewer at once, or pool them")
        self.count = 0
        self.sums: Any = 0
        self.cross: Any = None
        self.within: list[Any] = [] if self.is_one_network else [0] * len(self.spans)

    def add(self, matrix: Dense) -> None:
        """Add examples × all the layers' units."""
        self.count += len(matrix)
        with np.errstate(invalid="ignore"):
            self.sums += namespace(matrix).ones(len(matrix), matrix.dtype) @ matrix
        sums = np.asarray(self.sums)
        require_finite(sums[span] for span in self.spans)
        x = matrix[:, self.first_units]
        y = matrix[:, self.second_units]

        def add_within(layer: int) -> None:
            units = matrix[:, self.spans[layer]]
            self.within[layer] += units.T @ units

        def add_tile(tile: tuple[slice, slice]) -> None:
            rows, columns = tile
            product = x[:, rows].T @ y[:, columns]
            self.cross[rows, columns] += product
            if self.is_one_network and rows != columns:
                self.cross[columns, rows] += product.T

        tiles = []
        if on_device(matrix):
            self.cross = x.T @ y if self.cross is None else self.cross + x.T @ y
        else:
            if self.cross is None:
                self.cross = np.zeros((x.shape[1], y.shape[1]), matrix.dtype)
            tiles = list(itertools.product(_tiles(x.shape[1]), _tiles(y.shape[1])))
            if self.is_one_network:  # The products are symmetric.
                tiles = [(rows, columns) for rows, columns in tiles if rows.start <= columns.start]
        with one_thread_a_task(len(tiles) > _THREADED_TILES) as run:
            list(run(add_tile, tiles))
            list(run(add_within, range(len(self.within))))

    def between(self, i: int, j: int) -> np.ndarray:
        """Return the sums of products of layer i's units × layer j's, in float64."""
        if i > j:
            return self.between(j, i).T
        if i == j and not self.is_one_network:
            return np.asarray(self.within[i], float)
        offset = self.second_units.start
        columns = slice(self.spans[j].start - offset, self.spans[j].stop - offset)
        return np.asarray(self.cross[self.spans[i], columns], float)

    def sums_of(self, layer: int) -> np.ndarray:
        """Return the sums of one layer's units, in float64."""
        return np.asarray(self.sums, float)[self.spans[layer]]

    def covariance(self, i: int, j: int) -> np.ndarray:
        """Return the covariance of layer i's units with layer j's."""
        return (self.between(i, j) - np.outer(self.sums_of(i), self.sums_of(j)) / self.count) / self.count


def _tiles(width: int) -> list[slice]:
    """Cut this many columns into the fewest equal tiles."""
    edges = np.linspace(0, width, math.ceil(width / _TILE) + 1).astype(int).tolist()
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def require_finite(sums: Iterable[Any]) -> None:
    """Stop at the first layer whose sums are not finite."""
    for layer, values in enumerate(sums):
        if not np.isfinite(values).all():
            raise InputError(f"layer {layer}, from 0 through both lists, holds NaN or infinity; drop those rows")
