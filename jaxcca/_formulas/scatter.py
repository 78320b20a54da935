"""The joint moments of views and Z, gathered a chunk of rows at a time in float64."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca import linalg
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix
from jaxcca._formulas.affine import Affine
from jaxcca._formulas.moments import Sums, inverse_sqrt, nonzero
from jaxcca._formulas.whitening import least_squares
from jaxcca._runtime import device_memory, devices, memory
from jaxcca._runtime.arrays import all_finite, fold, formula, is_traced, namespace, on_device
from jaxcca._runtime.blocks import one_thread_a_task

_QUICK_WIDTH = 256  # with fewer columns, the products are not what takes the time
_THREADED_WIDTH = 2048  # with more, a chunk for each core would take too much memory


class Columns(NamedTuple):
    """Where each part starts and stops. `targets` are further columns to predict, such as a network's inputs."""

    views: tuple[range, ...]
    given: range
    targets: tuple[range, ...]


class Standardized(NamedTuple):
    """Each column's mean and inverse standard deviation, which is 0 for a constant; and their correlations."""

    mean: Any
    scale: Any
    correlation: Any

    def regression(self, count: int) -> Affine:
        """Of the first `count` columns on the rest."""
        mean, scale, gram = self
        deviation = (scale[:count] > 0) / nonzero(scale[:count])
        slopes = least_squares(gram[count:, count:], gram[count:, :count]) * deviation
        return Affine(mean[count:], scale[count:, None] * slopes, mean[:count])


class Scatter:
    """Rows are measured from a typical one, in typical units, so that offsets cannot cancel nor squares overflow.

    The sums are on a device if `first` is or `device` is true, and then chunks go there as they come.
    """

    def __init__(self, first: Rows, targets: Sequence[Matrix] = (), device: bool = False, scaled: bool = True) -> None:
        parts = [*first.matrices, *targets]
        edges = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        size = 48 * edges[-1] ** 2
        memory.require_memory(size, f"the covariance of {edges[-1]:,} columns", "reduce them first, as by PCA")
        spans, n = tuple(map(range, edges, edges[1:])), len(first.views)
        self.columns = Columns(spans[:n], range(0) if first.given is None else spans[n], spans[len(first.matrices) :])
        sample, device = [part[:256] for part in parts], device and size < device_memory.capacity()
        self.origin, self.per_unit, self.sums = _start(devices.put(sample) if device else sample, scaled)
        self.size = 0

    @classmethod
    def of(cls, rows: Rows) -> "Scatter":
        """Float32 products take half the time. Large inputs get them, unless they prove too coarse."""
        width = sum(part.shape[1] for part in rows.matrices)
        device = not on_device(rows) and devices.wanted(rows)
        if width >= _QUICK_WIDTH and rows.size >= 16 * width and not is_traced(rows):
            quick = cls(rows, device=device, scaled=False)  # extreme units fail the check, and get float64
            with one_thread_a_task(not on_device(quick.sums) and width <= _THREADED_WIDTH) as run:
                for piece in (range(4 * width), range(4 * width, rows.size)):  # most failures show in the first rows
                    quick.add(rows, dtype=np.float32, among=piece, run=run)
                    if not _far_from_singular(quick.sums):
                        break
                else:
                    return quick
        scatter = cls(rows, device=device)
        scatter.add(rows)
        return scatter

    def add(
        self, rows: Rows, targets: Sequence[Matrix] = (), dtype: Any = float, among: range | None = None, run: Any = map
    ) -> None:
        """`dtype` is that of the products within a chunk, and `run` maps a function over the chunks."""
        among, width = range(rows.size) if among is None else among, len(self.origin)
        size = max(2048, 2 * width, 2**20 // width) * (1 + 7 * on_device(self.sums))
        arrays = [*rows.matrices, *targets], rows.weights

        def of_chunk(start: int) -> Sums:
            picked = slice(start, min(start + size, among.stop))
            return _sums(jax.tree.map(lambda x: x[picked], arrays), self.origin, self.per_unit, dtype)

        def add_traced(sums: Sums, start: Any) -> Sums:
            chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), arrays)
            return _added(sums, _sums(chunk, self.origin, self.per_unit, dtype))

        starts = among[::size]
        if is_traced(rows) and len(starts) > 2:  # a loop, so that the program does not grow with the rows
            self.sums, starts = fold(add_traced, self.sums, jax.numpy.array(starts[:-1])), starts[-1:]
        self.sums = functools.reduce(_added, run(of_chunk, starts), self.sums)
        self.size += len(among)

    def standardized(self) -> Standardized:
        if not is_traced(self.sums) and not all_finite(self.sums):
            raise InputError("a column holds values over 1e150 times its first ones; check it for a sentinel value")
        return _standardized(self.sums, self.origin, self.per_unit)


@formula("scaled")
def _start(sample: list[Any], scaled: bool) -> tuple[Any, Any, Sums]:
    xp = namespace(sample)
    rows = xp.hstack(sample, dtype=float)
    peak, width = abs(rows).max(0), rows.shape[1]
    per_unit = 1 / xp.where(peak > 1e-300, peak, 1) if scaled else None
    median = xp.sort(rows, axis=0)[len(rows) // 2]
    return median, per_unit, Sums(xp.zeros((), float), xp.zeros(width), xp.zeros((width, width)))


@formula("dtype")
def _sums(chunk: tuple[list[Any], Any], origin: Any, per_unit: Any, dtype: Any) -> Sums:
    parts, weights = chunk
    with np.errstate(over="ignore", invalid="ignore"):
        return Sums.of(_shifted(parts, origin, per_unit, dtype), None if weights is None else weights.astype(dtype))


@formula()
def _added(sums: Sums, new: Sums) -> Sums:
    weight, rows, products = sums
    with np.errstate(over="ignore", invalid="ignore"):
        products += new.products  # in place on the host
        return Sums(weight + new.weight, rows + new.rows, products)


def _shifted(parts: list[Any], origin: Any, per_unit: Any, dtype: Any) -> Any:
    """(parts side by side - origin) × per_unit. The host writes straight into the result, to spare copies."""
    if (xp := namespace(parts, origin)) is not np:
        return ((xp.hstack(parts) - origin) * (1 if per_unit is None else per_unit)).astype(dtype)
    out, start = np.empty((len(parts[0]), len(origin)), dtype), 0
    for part in parts:
        own = slice(start, start := start + part.shape[1])
        np.subtract(part, origin[own], out=out[:, own])
    return out if per_unit is None else np.multiply(out, per_unit, out=out)


@formula()
def _far_from_singular(sums: Sums) -> Any:
    """Whether every direction keeps a hundredth of its columns' squares. Then float32 errs by under 1e-5."""
    xp = namespace(sums)
    with np.errstate(over="ignore", invalid="ignore"):
        margin = xp.diag(0.01 * sums.products.diagonal() / xp.maximum(sums.weight, 1) + 1e-28)
        return linalg.is_positive_definite(sums.moments().covariance - margin)


@formula()
def _standardized(sums: Sums, origin: Any, per_unit: Any) -> Standardized:
    (_, shift, covariance), per_unit = sums.moments(), 1 if per_unit is None else per_unit
    mean = origin + shift / per_unit
    # Values a few roundings apart, such as 0.1 + 0.2 and 0.3, are one constant; so is what cancellation leaves.
    scale = inverse_sqrt(covariance.diagonal(), (4e-16 * mean * per_unit) ** 2 + 1e-13 * shift**2)
    unbiased = ((sums.weight - 1) / sums.weight) ** 0.5
    return Standardized(mean, scale * per_unit * unbiased, scale[:, None] * covariance * scale)
