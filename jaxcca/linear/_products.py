"""The views' covariances given Z, for views too wide to form them: they are known only through their products.

Each product is one pass over the rows. A `Frame` turns rows into `Chunk`s that float32 can hold, `Passes` adds up a
function of every chunk, and `Covariances` takes the means and Z off the sums. `_lobpcg.py` solves from the products.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike
from scipy import sparse

from jaxcca._core import devices, memory, platforms
from jaxcca._core.arrays import formula, namespace, on_device
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import THREADS, dense, one_thread_a_task
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.linear._solution import Weights
from jaxcca.stats.covariances import Blocks, nonzero, weighted
from jaxcca.stats.scatter import Standardized, Sums, frame_of, standardized
from jaxcca.stats.whitening import NULL, whitener

_FRAME_ROWS = 33  # enough for a median that an odd row cannot move
_CACHED_NUMBERS = 2**20  # of a dense chunk on the host, so that its second product finds it in the cache
_THREADED_NUMBERS = 2**17  # with fewer in all, threads cost more than they save
_LEAST_ROWS = 256  # of a chunk. With fewer, adding up the chunks' products would cost as much as making them
_DEVICE_NUMBERS = 2**23  # non-zeros of a chunk on a device, whose product takes that many rows of memory
_DEVICE_COPIES = 8  # the room that the passes need on a device, in copies of the rows
_ROUNDING = 4e-16  # values that differ by this share of their size, a few roundings, are one constant
_CANCELLATION = 1e-13  # the share of a raw square that rounding can leave when the mean comes off it


def is_sparse(x: Matrix) -> bool:
    """Say whether x is a SciPy matrix or `SparseRows`."""
    return sparse.issparse(x) or isinstance(x, SparseRows)


class Chunk(NamedTuple):
    """Some rows, measured in their `Frame`. The regressors are a constant and then Z."""

    views: tuple[Matrix, ...]
    regressors: Dense
    weights: Vector | None


class Frame(NamedTuple):
    """A typical row and typical units, for each view and then Z. They keep offsets and extreme units out of float32.

    A sparse view has an origin of 0, and one unit for all its columns.
    """

    origins: list[Any]  # each is a vector, or one number for a sparse view
    per_units: list[Any]

    @classmethod
    def of(cls, sample: Batch, centre: bool = True) -> "Frame":
        """Return a frame that suits these rows. Without `centre`, every origin is 0."""
        frames = [_frame_of_sparse(x) if is_sparse(x) else frame_of([x[:_FRAME_ROWS]]) for x in sample.matrices]
        origins = [origin if centre else 0.0 for origin, _ in frames]
        return cls(origins, [per_unit for _, per_unit in frames])

    @formula("dtype")
    def chunk(self, rows: Batch, dtype: DTypeLike) -> Chunk:
        """Return the rows measured in this frame, with the views in the precision `dtype`."""
        xp = namespace(self, rows)
        views = tuple(self._measured(x, i, dtype) for i, x in enumerate(rows.views))
        regressors = xp.ones((rows.size, 1))
        if rows.given is not None:
            regressors = xp.hstack([regressors, (rows.given - self.origins[-1]) * self.per_units[-1]])
        return Chunk(views, regressors, rows.weights)

    def _measured(self, x: Matrix, view: int, dtype: DTypeLike) -> Matrix:
        """Return a view's rows in this frame's units and, if they are dense, from its origin."""
        origin = self.origins[view]
        per_unit = self.per_units[view]
        if is_sparse(x):
            return _map_cells(x, lambda values: (values * per_unit).astype(dtype))
        if on_device(x, origin):
            return ((x - origin) * per_unit).astype(dtype)
        return np.multiply(x - origin, per_unit, out=np.empty(x.shape, dtype))  # which spares a copy


@formula()
def _frame_of_sparse(x: Matrix) -> tuple[float, Scalar]:
    values = x.values if isinstance(x, SparseRows) else x.data
    return 0.0, 1 / nonzero(namespace(values).abs(values).max(initial=0).astype(float))


OfChunk = Callable[[Chunk], Any]  # gives a tree of arrays
Pass = Callable[[OfChunk], Any]  # reads all the rows once, and adds up what the function gives for each chunk


class Passes(NamedTuple):
    """Ways to read all the rows once.

    Attributes:
        first: For the few passes that set a problem up.
        repeated: For the iteration. It runs on a device if that pays.
        is_costly: Whether reading the rows costs more than multiplying them.
    """

    first: Pass
    repeated: Pass
    is_costly: bool = False


def in_memory(rows: Batch, frame: Frame, dtype: DTypeLike) -> Passes:
    """Return the passes over rows that are in memory. Their chunks are made once, and kept."""
    if on_device(rows):
        whole = functools.partial(_sum_over, [frame.chunk(rows, dtype)])
        return Passes(whole, whole)

    arrays = [x.data if sparse.issparse(x) else x for x in rows.matrices]
    is_moved = devices.wanted(rows) and memory.fits_on_device(arrays, copies=_DEVICE_COPIES)
    n_chunks = _count_chunks(rows, is_moved)
    size = -(-rows.size // n_chunks)

    def chunk_at(start: int) -> Chunk:
        return frame.chunk(rows.take(slice(start, start + size)), dtype)

    with one_thread_a_task(n_chunks > 1) as run:
        chunks = list(run(chunk_at, range(0, rows.size, size)))
    on_host = functools.partial(_sum_in_threads, chunks)
    if not is_moved:
        return Passes(on_host, on_host)
    return Passes(on_host, functools.partial(_sum_over, [_to_device(chunk) for chunk in chunks]))


def streamed(read: Callable[[], Iterable[Batch]], frame: Frame, dtype: DTypeLike, shared: bool) -> Passes:
    """Return the passes over a stream, which `read` starts afresh.

    If the rows are `shared` out between processes, each reads its own, and only the sums travel.
    """

    def one_pass(function: OfChunk, is_moved: bool = False) -> Any:
        chunks = (frame.chunk(jax.device_get(rows), dtype) for rows in read())
        sums = _sum_over(map(_to_device, chunks) if is_moved else chunks, function)
        return devices.sum_over_processes(sums) if shared else sums

    platform = platforms.current()
    repeated = functools.partial(one_pass, is_moved=platform.is_accelerator and platform.has_float64)
    return Passes(one_pass, repeated, is_costly=True)


def _count_chunks(rows: Batch, for_device: bool) -> int:
    """Return how many chunks to cut the rows into. On the host, sparse rows need only a chunk for each thread."""
    numbers = sum(x.size for x in rows.views)
    if for_device:
        return numbers // _DEVICE_NUMBERS + 1
    count = sum(x.size for x in rows.views if not sparse.issparse(x)) // _CACHED_NUMBERS
    if numbers > _THREADED_NUMBERS:
        count = max(count, THREADS)
    return max(min(count, rows.size // _LEAST_ROWS), 1)


def _to_device(chunk: Chunk) -> Chunk:
    """Move a chunk to the device. Room for the non-zeros is a power of two, so that chunks share their programs."""
    views = list(chunk.views)
    for i, x in enumerate(views):
        if sparse.issparse(x):
            views[i] = SparseRows.for_training(x, 2 ** x.nnz.bit_length(), x.shape[1])
    return devices.put(chunk._replace(views=tuple(views)))


def _sum_over(chunks: Iterable[Chunk], function: OfChunk) -> Any:
    return functools.reduce(_add_trees, map(function, chunks))


def _sum_in_threads(chunks: list[Chunk], function: OfChunk) -> Any:
    shares = [chunks[thread::THREADS] for thread in range(min(THREADS, len(chunks)))]
    with one_thread_a_task(len(shares) > 1) as run:
        return functools.reduce(_add_trees, run(lambda share: _sum_over(share, function), shares))


@formula()
def _add_trees(sums: Any, more: Any) -> Any:
    return jax.tree.map(operator.iadd, sums, more)  # in place on the host


class Covariances(NamedTuple):
    """What one pass finds of the columns, by which later passes take the means and Z off the scores.

    Attributes:
        dof: The total weight, less 1.
        given: The moments of Z.
        to_white: Maps the regressors to uncorrelated columns of variance 1. The first of those is the constant.
        explained: Each view's covariance with those columns.
        variances: Those of each view's columns given Z; 0 for a column that is constant then.
        scales: Each view's columns are multiplied by these. They start as 1.
    """

    dof: Scalar
    given: Standardized | None
    to_white: Dense
    explained: list[Dense]
    variances: list[Vector]
    scales: list[Vector]

    @classmethod
    def of(cls, one_pass: Pass, frame: Frame, centre: bool = True) -> "Covariances":
        """Make the first pass. Without `centre`, the products will be those of the raw second moments."""
        gram, crosses, squares = one_pass(_first_sums)
        return _from_first_sums(gram, crosses, squares, frame, centre)

    def scaled_variances(self, view: int) -> Vector:
        """Return the variances of a view's columns, given Z and after their `scales`."""
        return self.variances[view] * self.scales[view] ** 2

    def products(self, one_pass: Pass, directions: list[Weights]) -> Blocks:
        """Return Σᵢⱼ times the directions of view j, for every i and j."""
        weights, slopes = self._score_maps(directions)
        with_views, with_regressors = one_pass(functools.partial(_chunk_products, weights, slopes))
        return self._products_given_z(with_views, with_regressors, tuple(x.shape[1] for x in directions))

    def matrix(self, one_pass: Pass, i: int, j: int) -> Dense:
        """Return Σᵢⱼ itself, for views that are narrow enough."""
        return self._matrix_given_z(one_pass(functools.partial(_chunk_gram, i=i, j=j)), i, j)

    @formula()
    def _score_maps(self, directions: list[Weights]) -> tuple[list[Weights], Dense]:
        """Return each view's weights on its columns, and the slopes of all the scores on the regressors."""
        weights = [self.scales[i].astype(x.dtype)[:, None] * x for i, x in enumerate(directions)]
        explained = [self.explained[i].T @ w for i, w in enumerate(weights)]
        return weights, self.to_white @ namespace(weights).hstack(explained)

    @formula("widths")
    def _products_given_z(self, with_views: list[Dense], with_regressors: Dense, widths: Sequence[int]) -> Blocks:
        """Turn the sums of `_chunk_products` into covariances, and split those by the view of the scores."""
        xp = namespace(with_views)
        # Rounding leaves a little of the means in the scores, which a large mean would multiply. It comes off again.
        left_over = self.to_white.T @ with_regressors
        blocks = []
        for i, product in enumerate(with_views):
            dtype = product.dtype
            product = product - xp.dot(self.explained[i].astype(dtype), left_over.astype(dtype))
            product *= (self.scales[i] / self.dof).astype(dtype)[:, None]
            blocks.append(xp.split(product, np.cumsum(widths)[:-1], axis=1))
        return blocks

    @formula("i", "j")
    def _matrix_given_z(self, products: Dense, i: int, j: int) -> Dense:
        """Turn the sums of `_chunk_gram` into a covariance."""
        matrix = products / self.dof
        matrix -= namespace(self, products).dot(self.explained[i], self.explained[j].T)  # in place on the host
        matrix *= self.scales[i][:, None]
        matrix *= self.scales[j]
        return matrix


@formula()
def _first_sums(chunk: Chunk) -> tuple[Dense, list[Dense], list[Vector]]:
    """Return the regressors' products with themselves and with each view, and the squares of each view's columns."""
    regressors = weighted(chunk.regressors, chunk.weights)
    has_given = regressors.shape[1] > 1
    crosses, squares = [], []
    for x in chunk.views:
        # Dense columns are measured from a typical row, so without Z little cancels, and their own precision serves.
        if has_given or is_sparse(x) or on_device(chunk):
            x = _map_cells(x, lambda values: values.astype(float))
            others = regressors
        else:
            others = regressors.astype(x.dtype)
        squared = _map_cells(x, lambda values: values * values)
        crosses.append(_transposed_times(x, others).astype(float))
        squares.append(_transposed_times(squared, others[:, :1])[:, 0].astype(float))
    return regressors.T @ chunk.regressors, crosses, squares


@formula("centre")
def _from_first_sums(
    gram: Dense, crosses: list[Dense], squares: list[Vector], frame: Frame, centre: bool
) -> Covariances:
    """Whiten the regressors, and find what they leave of each column's variance."""
    xp = namespace(gram)
    size = gram[0, 0]
    dof = size - 1
    to_white = xp.eye(len(gram), 1) * (xp.sqrt(dof / size) if centre else 0)
    given = None
    if len(gram) > 1:
        given = standardized(Sums(size, gram[0, 1:], gram[1:, 1:]), frame.origins[-1], frame.per_units[-1])
        root = (given.scale / frame.per_units[-1])[:, None] * whitener(given.correlation).matrix
        intercepts = -gram[:1, 1:] / size @ root
        to_white = xp.hstack([to_white, xp.vstack([intercepts, root])])

    explained = [cross @ to_white / dof for cross in crosses]
    variances = []
    for view, by_regressors in enumerate(explained):
        raw = squares[view] / dof
        about_mean = raw - by_regressors[:, 0] ** 2
        rest = raw - xp.square(by_regressors).sum(1)
        rounding = (_ROUNDING * frame.origins[view] * frame.per_units[view]) ** 2 + _CANCELLATION * raw
        variances.append(xp.where(rest <= rounding + NULL * about_mean, 0, rest))
    return Covariances(dof, given, to_white, explained, variances, list(map(xp.ones_like, variances)))


@formula()
def _chunk_products(weights: list[Weights], slopes: Dense, chunk: Chunk) -> tuple[list[Dense], Dense]:
    """Return the products of all the views' residual scores with each view, and with the regressors."""
    xp = namespace(weights, chunk)
    scores = xp.hstack([_times(x, w) for x, w in zip(chunk.views, weights, strict=True) if w.size])
    predicted = xp.dot(chunk.regressors, slopes)  # with one regressor, NumPy's `@` takes several times as long
    scores = weighted(scores - predicted, chunk.weights).astype(scores.dtype)
    return [_transposed_times(x, scores) for x in chunk.views], chunk.regressors.T @ scores


@formula("i", "j")
def _chunk_gram(chunk: Chunk, i: int, j: int) -> Dense:
    """Return the products of the columns of view i with those of view j."""
    x, y = (
        view.folded(view.width) if isinstance(view, SparseRows) else view for view in (chunk.views[i], chunk.views[j])
    )
    return dense(x.T @ weighted(y, chunk.weights))


def _map_cells(x: Matrix, function: Callable[[Dense], Dense]) -> Matrix:
    """Apply a function that keeps 0 at 0 to every cell."""
    if isinstance(x, SparseRows):
        transposed = None if x.transposed is None else _map_cells(x.transposed, function)
        return x.replace(values=function(x.values), transposed=transposed)
    if sparse.issparse(x):
        return type(x)((function(x.data), x.indices, x.indptr), x.shape)
    return function(x)


def _times(x: Matrix, other: Any) -> Dense:
    return x.times(other) if isinstance(x, SparseRows) else x @ other


def _transposed_times(x: Matrix, other: Any) -> Dense:
    """Return xᵀ times `other`, for dense or sparse rows."""
    if isinstance(x, SparseRows):
        return x.transposed_times(other)
    if sparse.issparse(x):
        return x.T @ other
    return (other.T @ x).T  # BLAS is faster with the narrow side first
