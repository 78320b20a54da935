"""Sums of products of pairs of layers, in one pass over the examples."""

from typing import Any

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Pair
from jaxcca._formulas.moments import nonzero
from jaxcca._runtime.arrays import namespace, on_device
from jaxcca._runtime.blocks import one_thread_a_task
from jaxcca._runtime.memory import require_memory
from jaxcca._similarity.layers import Layers


class Units:
    """Measures each layer from its first rows' mean, in units of their spread. No similarity depends on either."""

    def __init__(self, first: list[Dense]) -> None:
        with np.errstate(invalid="ignore"):
            self.origins = [x[0] + (x[:256] - x[0]).mean(0) for x in first]  # exact for a constant unit
            self.spreads = [nonzero(abs(x[:256] - mean).max()) for x, mean in zip(first, self.origins, strict=True)]

    def __call__(self, layer: int, x: Dense) -> Dense:
        with np.errstate(invalid="ignore"):
            shifted = x - self.origins[layer]
            shifted /= self.spreads[layer]
        return shifted


class Products:
    """Of rows that have been through `Units`."""

    def __init__(self, layers: Layers, bytes_each: int) -> None:
        size = bytes_each * sum(layers.widths[i] * layers.widths[j] for i, j in layers.pairs)
        require_memory(2 * size, "the products of these layers", "compare fewer at once, or pool their units")
        self.count = 0
        self.sums: list[Any] = [0] * len(layers.widths)
        self.products: dict[Pair, Any] = dict.fromkeys(layers.pairs, 0)

    def add(self, chunk: list[Dense]) -> None:
        def add_pair(pair: Pair) -> None:
            self.products[pair] += chunk[pair[0]].T @ chunk[pair[1]]

        self.count += len(chunk[0])
        ones = namespace(chunk).ones(len(chunk[0]), np.float32)
        with np.errstate(invalid="ignore"):
            self.sums = [total + ones @ x for total, x in zip(self.sums, chunk, strict=True)]
        require_finite(self.sums)
        with one_thread_a_task(not on_device(chunk) and len(self.products) > 8) as run:
            list(run(add_pair, self.products))

    def covariance(self, i: int, j: int) -> np.ndarray:
        if i > j:
            return self.covariance(j, i).T
        return (self.products[i, j] - np.outer(self.sums[i], self.sums[j]) / self.count) / self.count


def require_finite(by_layer: Any) -> None:
    for layer, values in enumerate(by_layer):
        if not np.isfinite(values).all():
            raise InputError(f"layer {layer}, from 0 through both lists, holds NaN or infinity; drop those rows")
