"""The accumulator of moments: the joint covariance of the views and Z, gathered a chunk of rows at a time.

Closed-form fits, streams and folds all go through `Scatter`. It keeps plain `Sums` while it gathers, since merging
`Moments` takes half as long again for chunks of 256 rows × 1,000 columns. It gives its result as `Standardized`, since
the covariance of columns in extreme units may not fit in float64.
"""

import copy
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxcca import linalg
from jaxcca._core import devices, memory
from jaxcca._core.arrays import all_finite, fold, formula, is_traced, namespace, on_device
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import one_thread_a_task
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Matrix, RowNumbers, Scalar, Vector
from jaxcca.linalg import Affine
from jaxcca.stats.covariances import Moments, inverse_sqrt, nonzero, weighted
from jaxcca.stats.whitening import least_squares

_BYTES_AN_ENTRY = 48  # of a covariance, with the copies that solving makes
_FRAME_ROWS = 256  # are enough to find a typical row and typical units
_PICKED_ROWS = 8192  # are copied at once
_DEVICE_CHUNKS = 8  # A device takes this many of the host's chunks at once, since each launch has its cost.

_FLOAT32_WIDTH = 256  # With fewer columns, the products are not what takes the time.
_FLOAT32_ROWS_A_COLUMN = 8  # With fewer rows, the check of float32 costs what it saves.
_TRIAL_ROWS_A_COLUMN = 4  # If float32 is too coarse, this many rows usually show it.
_FLOAT32_SHARE = 0.01  # If every direction has this share of its columns' squares, float32 errs by under 1e-5.
_FLOAT32_LEAST_SQUARE = 1e-28  # Smaller squares are near the end of float32's range.

_LEAST_THREADED_WIDTH = 100  # With fewer columns, a part is done before a thread has started.
_MOST_THREADED_WIDTH = 2048  # With more, a chunk for each core would take too much memory.
_LEAST_THREADED_CHUNKS = 4

# A variance under any of these is rounding error, and its column is constant.
_ROUNDING_OF_MEAN = 4e-16  # A deviation of this share of the mean is that of 0.1 + 0.2 against 0.3.
_ROUNDING_OF_SHIFT = 1e-13  # of the squared distance from the origin, which cancels out of the sums
_ROUNDING_OF_REMOVAL = 1e-12  # of the mean square, once the sums of some rows have been taken off


class Columns(NamedTuple):
    """Where each part starts and stops. `targets` are further columns to predict, such as a network's inputs."""

    views: tuple[range, ...]
    given: range
    targets: tuple[range, ...]


class Sums(NamedTuple):
    """Sums over rows that are measured from some origin.

    Attributes:
        weight: Of their weights.
        rows: Of the rows themselves.
        products: Of their outer products.
    """

    weight: Any
    rows: Any
    products: Any

    @classmethod
    def of(cls, shifted: Dense, weights: Any = None) -> "Sums":
        """Return the sums of these rows, in their own precision."""
        xp = namespace(shifted, weights)
        if weights is None:
            return cls(len(shifted), xp.ones(len(shifted), shifted.dtype) @ shifted, shifted.T @ shifted)
        if xp is np:  # A matrix times its own transpose takes BLAS half the time.
            rooted = weighted(shifted, np.sqrt(weights))
            return cls(weights.sum(), weights @ shifted, rooted.T @ rooted)
        return cls(weights.sum(), weights @ shifted, weighted(shifted, weights).T @ shifted)

    @formula()
    def plus(self, other: "Sums") -> "Sums":
        """Return the sums of both sets of rows. On the host this overwrites these `products`, to spare a copy."""
        products = self.products
        with np.errstate(over="ignore", invalid="ignore"):
            products += other.products
            return Sums(self.weight + other.weight, self.rows + other.rows, products)

    def moments(self, origin: Any = 0) -> Moments:
        """Return the moments of the rows, which were measured from this origin."""
        shift = self.rows / nonzero(self.weight)
        covariance = self.products / nonzero(self.weight)
        covariance -= shift[:, None] * shift
        return Moments(self.weight, origin + shift, covariance)


class Standardized(NamedTuple):
    """The moments of some columns, with their units set apart.

    Attributes:
        mean: Of each column.
        scale: The inverse of each column's standard deviation, or 0 for a constant column.
        correlation: Columns × columns.
    """

    mean: Any
    scale: Any
    correlation: Any

    def regression(self, count: int) -> Affine:
        """Return the least-squares map to the first `count` columns from the rest."""
        targets, predictors = slice(count), slice(count, None)
        scale = self.scale[targets]
        deviations = namespace(self).where(scale > 0, 1 / nonzero(scale), 0)
        slopes = least_squares(self.correlation[predictors, predictors], self.correlation[predictors, targets])
        return Affine(self.mean[predictors], self.scale[predictors, None] * (slopes * deviations), self.mean[targets])


class Scatter:
    """Sums in float64 over the rows of the views, Z and any targets, which stand side by side.

    Rows are measured from a typical one, in typical units, so that offsets cannot cancel nor squares overflow.

    Attributes:
        columns: Where each part is.
        origin: The typical row.
        per_unit: The inverse of each column's typical size, or None if the columns keep their units.
        sums: Of (row - origin) × per_unit.
        size: The number of rows so far.
    """

    def __init__(self, first: Batch, targets: Sequence[Matrix] = (), device: bool = False, scaled: bool = True) -> None:
        """Start with no rows, and take the origin and units from `first`.

        The sums are on a device if `first` is or `device` is true, and then chunks go there as they come.
        """
        parts = [*first.matrices, *targets]
        edges = np.cumsum([0, *(part.shape[1] for part in parts)]).tolist()
        needed = _BYTES_AN_ENTRY * edges[-1] ** 2
        memory.require_memory(needed, f"the covariance of {edges[-1]:,} columns", "reduce them first, as by PCA")
        spans = tuple(map(range, edges, edges[1:]))
        n_views = len(first.views)
        given = range(0) if first.given is None else spans[n_views]
        self.columns = Columns(spans[:n_views], given, spans[len(first.matrices) :])

        sample = [part[:_FRAME_ROWS] for part in parts]
        if device and needed < memory.device_capacity():
            sample = devices.put(sample)
        self.origin, self.per_unit, self.sums = _frame_and_zeros(sample, scaled)
        self.size = 0

    @classmethod
    def of(cls, rows: Batch) -> "Scatter":
        """Return the scatter of all the rows. Large inputs get float32 products, unless those prove too coarse."""
        width = _width(rows)
        device = not on_device(rows) and devices.wanted(rows)
        if _float32_pays(rows):
            scatter = cls(rows, device=device, scaled=False)  # Extreme units then fail the check, and get float64.
            if scatter._try_in_float32(rows):
                return scatter
        scatter = cls(rows, device=device)
        is_long = rows.size >= _LEAST_THREADED_CHUNKS * _chunk_rows(width)
        with scatter._threads(is_long) as run:
            scatter.add(rows, run=run)
        return scatter

    @classmethod
    def of_parts(cls, rows: Batch, parts: Sequence[RowNumbers]) -> tuple["Scatter", list[Sums]]:
        """Return what `of` does, and the sums of each part, for parts that hold every row once."""
        device = not on_device(rows) and devices.wanted(rows)

        def gather(dtype: DTypeLike) -> tuple[Scatter, list[Sums]]:
            scatter = cls(rows, device=device, scaled=dtype is float)
            with scatter._threads(_width(rows) > _LEAST_THREADED_WIDTH) as run:
                part_sums = list(run(functools.partial(scatter.sums_of, rows, dtype=dtype), parts))
            scatter.sums = functools.reduce(Sums.plus, part_sums, scatter.sums)
            scatter.size = rows.size
            return scatter, part_sums

        if _float32_pays(rows):
            scatter, part_sums = gather(np.float32)
            if _float32_sufficed(scatter.sums):
                return scatter, part_sums
            del scatter, part_sums  # They are as large as what is gathered next.
        return gather(float)

    def add(
        self,
        rows: Batch,
        targets: Sequence[Matrix] = (),
        dtype: DTypeLike = float,
        among: range | None = None,
        run: Callable[..., Any] = map,
    ) -> None:
        """Add the rows, or those `among` them. `dtype` is that of a chunk's products, and `run` maps over chunks."""
        picked = range(rows.size) if among is None else among
        size = _chunk_rows(len(self.origin))
        if on_device(self.sums):
            size *= _DEVICE_CHUNKS
        arrays = [*rows.matrices, *targets], rows.weights

        def sums_of_chunk(start: int) -> Sums:
            parts, weights = jax.tree.map(lambda x: x[start : min(start + size, picked.stop)], arrays)
            return _measured_sums(parts, weights, self.origin, self.per_unit, dtype)

        def add_traced_chunk(sums: Sums, start: jax.Array) -> Sums:
            parts, weights = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size), arrays)
            return sums.plus(_measured_sums(parts, weights, self.origin, self.per_unit, dtype))

        starts = picked[::size]
        if is_traced(rows) and len(starts) > 2:  # Without a loop, the program would grow with the rows.
            self.sums = fold(add_traced_chunk, self.sums, jax.numpy.array(starts[:-1]))
            starts = starts[-1:]
        self.sums = functools.reduce(Sums.plus, run(sums_of_chunk, starts), self.sums)
        self.size += len(picked)

    def sums_of(self, rows: Batch, picked: RowNumbers, dtype: DTypeLike = float) -> Sums:
        """Return the sums of the picked rows, from this origin and in these units, without adding them."""
        part = copy.copy(self)
        part.sums = _zeros(self.origin)
        for start in range(0, len(picked), _PICKED_ROWS):
            part.add(rows.take(picked[start : start + _PICKED_ROWS]), dtype=dtype)
        return part.sums

    def standardized(self) -> Standardized:
        """Return the moments of the rows so far."""
        if not is_traced(self.sums) and not all_finite(self.sums):
            raise InputError("a column holds values over 1e150 times its first ones; check it for a sentinel value")
        return standardized(self.sums, self.origin, self.per_unit)

    def without(self, absent: Sums) -> Standardized:
        """Return the moments of the rows so far, less those whose `sums_of` are `absent`."""
        return _standardized_without(self.sums, absent, self.origin, self.per_unit)

    def _try_in_float32(self, rows: Batch) -> bool:
        """Add the rows with float32 products, which take half the time, and say whether those were accurate enough."""
        trial_size = _TRIAL_ROWS_A_COLUMN * len(self.origin)
        with self._threads(True) as run:
            for among in (range(trial_size), range(trial_size, rows.size)):
                self.add(rows, dtype=np.float32, among=among, run=run)
                if not _float32_sufficed(self.sums):
                    return False
        return True

    def _threads(self, is_worth_it: bool) -> Any:
        """Return a context that gives a `map`, which has a thread for each core where that helps."""
        return one_thread_a_task(is_worth_it and not on_device(self.sums) and len(self.origin) <= _MOST_THREADED_WIDTH)


def fits_in_memory(width: float) -> bool:
    """Say whether the covariance of this many columns fits in memory, with the work on it."""
    return _BYTES_AN_ENTRY * width**2 <= memory.capacity()


def _chunk_rows(width: int) -> int:
    """Return enough rows for BLAS's full speed, for a product to outweigh adding it up, and for a million entries."""
    return max(2048, 2 * width, 2**20 // width)


def _width(rows: Batch) -> int:
    return sum(part.shape[1] for part in rows.matrices)


def _float32_pays(rows: Batch) -> bool:
    """Say whether the rows are large enough to try float32. Traced code could not act on the check."""
    return _FLOAT32_WIDTH <= _width(rows) <= rows.size / _FLOAT32_ROWS_A_COLUMN and not is_traced(rows)


@formula()
def _float32_sufficed(sums: Sums) -> Any:
    """Say whether the covariance is so far from singular that the rounding of float32 products does no harm."""
    xp = namespace(sums)
    with np.errstate(over="ignore", invalid="ignore"):
        # The margin is so wide that the check itself can be in float32.
        weight, rows, products = (xp.asarray(part).astype(np.float32) for part in sums)
        margin = _FLOAT32_SHARE * products.diagonal() + _FLOAT32_LEAST_SQUARE * xp.maximum(weight, 1)
        # `astype` made a copy, which NumPy changes in place. That spares two more matrices of this size.
        products -= rows[:, None] * (rows / nonzero(weight))
        products -= xp.diag(margin)
        return linalg.is_positive_definite(products)


@formula()
def frame_of(sample: list[Dense]) -> tuple[Any, Any]:
    """Return a typical row of these parts side by side, and the inverse of each column's typical size."""
    xp = namespace(sample)
    rows = xp.hstack(sample, dtype=float)
    medians = xp.sort(rows, axis=0)[len(rows) // 2]
    peaks = abs(rows).max(0)
    return medians, 1 / xp.where(peaks > 1e-300, peaks, 1)  # The inverse of a smaller size could overflow.


@formula("scaled")
def _frame_and_zeros(sample: list[Dense], scaled: bool) -> tuple[Any, Any, Sums]:
    """Return the origin, the inverse units and the empty sums of a new `Scatter`, by one program."""
    origin, per_unit = frame_of(sample)
    return origin, per_unit if scaled else None, _zeros(origin)


@formula()
def _zeros(origin: Vector) -> Sums:
    """Return the sums of no rows, in the place where the origin is."""
    xp = namespace(origin)
    width = len(origin)
    return Sums(xp.zeros((), float), xp.zeros(width), xp.zeros((width, width)))


@formula("dtype")
def _measured_sums(
    parts: list[Dense], weights: Vector | None, origin: Vector, per_unit: Vector | None, dtype: DTypeLike
) -> Sums:
    """Return the sums of (the parts side by side - origin) × per_unit, with products in `dtype`."""
    xp = namespace(parts, origin)
    with np.errstate(over="ignore", invalid="ignore"):
        if xp is np:  # Writing straight into the result spares copies.
            measured = np.empty((len(parts[0]), len(origin)), dtype)
            start = 0
            for part in parts:
                stop = start + part.shape[1]
                np.subtract(part, origin[start:stop], out=measured[:, start:stop])
                start = stop
        else:
            measured = xp.hstack(parts) - origin
        if per_unit is not None:
            measured *= per_unit
        return Sums.of(measured.astype(dtype, copy=False), None if weights is None else weights.astype(dtype))


@formula()
def _standardized_without(sums: Sums, absent: Sums, origin: Vector, per_unit: Vector | None) -> Standardized:
    # Of a column that varies only in the absent rows, the subtraction leaves rounding error.
    rounding = _ROUNDING_OF_REMOVAL * sums.products.diagonal() / sums.weight
    return standardized(jax.tree.map(operator.sub, sums, absent), origin, per_unit, rounding)


@formula()
def standardized(sums: Sums, origin: Vector, per_unit: Any, rounding: Vector | Scalar = 0.0) -> Standardized:
    """Return the moments of rows, from the sums of (row - origin) × per_unit. A variance of `rounding` counts as 0."""
    if per_unit is None:
        per_unit = 1
    weight, shift, covariance = sums.moments()
    mean = origin + shift / per_unit
    floor = (_ROUNDING_OF_MEAN * mean * per_unit) ** 2 + _ROUNDING_OF_SHIFT * shift**2 + rounding
    scale = inverse_sqrt(covariance.diagonal(), floor)
    covariance *= scale[:, None]  # On the host this is in place, which spares two copies.
    covariance *= scale
    unbiased = ((weight - 1) / weight) ** 0.5
    return Standardized(mean, scale * per_unit * unbiased, covariance)
