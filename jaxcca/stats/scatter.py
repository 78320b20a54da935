"""The joint moments of views and Z, gathered a chunk of rows at a time in float64."""

import copy
import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca import linalg
from jaxcca._core import device_memory, devices, memory
from jaxcca._core.arrays import all_finite, fold, formula, is_traced, namespace, on_device
from jaxcca._core.batch import Rows
from jaxcca._core.blas import one_thread_a_task
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix, RowNumbers
from jaxcca.stats.affine import Affine
from jaxcca.stats.sums import Sums, inverse_sqrt, nonzero
from jaxcca.stats.whitening import least_squares

_QUICK_WIDTH = 256  # with fewer columns, the products are not what takes the time
_THREADED_WIDTH = 2048  # with more, a chunk for each core would take too much memory
_BYTES = 48  # for each entry of a covariance, with the copies that solving makes
_PICKED_ROWS = 8192  # that are copied at once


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
        size = _BYTES * edges[-1] ** 2
        memory.require_memory(size, f"the covariance of {edges[-1]:,} columns", "reduce them first, as by PCA")
        spans, n = tuple(map(range, edges, edges[1:])), len(first.views)
        self.columns = Columns(spans[:n], range(0) if first.given is None else spans[n], spans[len(first.matrices) :])
        sample, device = [part[:256] for part in parts], device and size < device_memory.capacity()
        self.origin, self.per_unit, self.sums = _start(devices.put(sample) if device else sample, scaled)
        self.size = 0

    @classmethod
    def of(cls, rows: Rows) -> "Scatter":
        """Float32 products take half the time. Large inputs get them, unless they prove too coarse."""
        width, device = _width(rows), not on_device(rows) and devices.wanted(rows)
        if _is_large(rows):
            quick = cls(rows, device=device, scaled=False)  # extreme units fail the check, and get float64
            with one_thread_a_task(not on_device(quick.sums) and width <= _THREADED_WIDTH) as run:
                for piece in (range(4 * width), range(4 * width, rows.size)):  # most failures show in the first rows
                    quick.add(rows, dtype=np.float32, among=piece, run=run)
                    if not _far_from_singular(quick.sums):
                        break
                else:
                    return quick
        scatter = cls(rows, device=device)
        is_long = not on_device(scatter.sums) and width <= _THREADED_WIDTH and rows.size >= 4 * _chunk_rows(width)
        with one_thread_a_task(is_long) as run:
            scatter.add(rows, run=run)
        return scatter

    @classmethod
    def of_parts(cls, rows: Rows, parts: Sequence[RowNumbers]) -> tuple["Scatter", list[Sums]]:
        """As `of`, and the sums of each part, for parts that hold every row once."""
        device = not on_device(rows) and devices.wanted(rows)
        for dtype in (np.float32, float) if _is_large(rows) else (float,):
            scatter = cls(rows, device=device, scaled=dtype is float)
            with one_thread_a_task(not on_device(scatter.sums) and 100 < _width(rows) <= _THREADED_WIDTH) as run:
                each = list(run(functools.partial(scatter.sums_of, rows, dtype=dtype), parts))
            scatter.sums, scatter.size = functools.reduce(_added, each, scatter.sums), rows.size
            if dtype is float or _far_from_singular(scatter.sums):
                break
        return scatter, each

    def sums_of(self, rows: Rows, picked: RowNumbers, dtype: Any = float) -> Sums:
        """Of some rows, measured as these are. They are not added."""
        part = copy.copy(self)
        part.sums = _zeros(self.origin)
        for start in range(0, len(picked), _PICKED_ROWS):
            part.add(rows.take(picked[start : start + _PICKED_ROWS]), dtype=dtype)
        return part.sums

    def without(self, absent: Sums) -> Standardized:
        """As `standardized`, for the other rows."""
        return _without(self.sums, absent, self.origin, self.per_unit)

    def add(
        self, rows: Rows, targets: Sequence[Matrix] = (), dtype: Any = float, among: range | None = None, run: Any = map
    ) -> None:
        """`dtype` is that of the products within a chunk, and `run` maps a function over the chunks."""
        among, width = range(rows.size) if among is None else among, len(self.origin)
        size = _chunk_rows(width) * (1 + 7 * on_device(self.sums))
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
        return standardized(self.sums, self.origin, self.per_unit)


def fits_in_memory(width: float) -> bool:
    """Say whether the covariance of this many columns does, with the work on it."""
    return _BYTES * width**2 <= memory.capacity()


def _chunk_rows(width: int) -> int:
    return max(2048, 2 * width, 2**20 // width)


def _width(rows: Rows) -> int:
    return sum(part.shape[1] for part in rows.matrices)


def _is_large(rows: Rows) -> bool:
    return _QUICK_WIDTH <= _width(rows) <= rows.size / 8 and not is_traced(rows)


@formula()
def frame_of(sample: list[Any]) -> tuple[Any, Any]:
    """Return a typical row of these parts side by side, and the inverse of each column's typical size."""
    xp = namespace(sample)
    rows = xp.hstack(sample, dtype=float)
    peak = abs(rows).max(0)
    return xp.sort(rows, axis=0)[len(rows) // 2], 1 / xp.where(peak > 1e-300, peak, 1)


@formula("scaled")
def _start(sample: list[Any], scaled: bool) -> tuple[Any, Any, Sums]:
    origin, per_unit = frame_of(sample)
    return origin, per_unit if scaled else None, _zeros(origin)


@formula()
def _zeros(origin: Any) -> Sums:
    xp, width = namespace(origin), len(origin)
    return Sums(xp.zeros((), float), xp.zeros(width), xp.zeros((width, width)))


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
        weight, rows, products = (xp.asarray(part).astype(np.float32) for part in sums)  # the margin is wide enough
        margin = xp.diag(0.01 * products.diagonal() + 1e-28 * xp.maximum(weight, 1))
        return linalg.is_positive_definite(products - rows[:, None] * (rows / nonzero(weight)) - margin)


@formula()
def _without(sums: Sums, absent: Sums, origin: Any, per_unit: Any) -> Standardized:
    rounding = 1e-12 * sums.products.diagonal() / sums.weight  # all that is left of a column that only those rows vary
    return standardized(jax.tree.map(operator.sub, sums, absent), origin, per_unit, rounding)


@formula()
def standardized(sums: Sums, origin: Any, per_unit: Any, rounding: Any = 0.0) -> Standardized:
    (_, shift, covariance), per_unit = sums.moments(), 1 if per_unit is None else per_unit
    mean = origin + shift / per_unit
    # Values a few roundings apart, such as 0.1 + 0.2 and 0.3, are one constant; so is what cancellation leaves.
    scale = inverse_sqrt(covariance.diagonal(), (4e-16 * mean * per_unit) ** 2 + 1e-13 * shift**2 + rounding)
    unbiased = ((sums.weight - 1) / sums.weight) ** 0.5
    covariance *= scale[:, None]  # in place on the host
    covariance *= scale
    return Standardized(mean, scale * per_unit * unbiased, covariance)
