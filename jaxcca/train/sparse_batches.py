"""Batches of sparse views, which must be packed as `SparseRows` of a fixed capacity before a step can take them.

On a CPU the host packs them with SciPy while the last ones train, which is `Packed`. The host could not keep up with an
accelerator, so that holds the whole matrix as `ResidentRows`, and packs its own batches. On a CPU, an epoch would take
four times as long that way.
"""

import math
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Float, Int
from scipy import sparse

from jaxcca._core import devices
from jaxcca._core.batch import Batch
from jaxcca._core.types import AnyArray, Matrix, RowNumbers
from jaxcca.data.streams.stream import prefetched
from jaxcca.encoders.sparse_rows import SparseRows

Batches = Int[np.ndarray, "steps rows *views"]  # the numbers of each step's rows; with groups, for each view

_SEGMENT_STEPS = 4  # few, so that the first steps need not wait long for their batches
# Each new capacity is compiled, so the usual one has room for nearly any batch: the mean, and these to spare.
_SPARE_DEVIATIONS = 6
_SPARE_ENTRIES = 64
_TRIAL_BATCHES = 6  # from which the host estimates the mean and the deviation
_TRIAL_MARGIN = 1.02  # for the error of that mean


def _rows_of_view(batches: Batches, view: int) -> Int[np.ndarray, "steps rows"]:
    return batches if batches.ndim == 2 else batches[..., view]


def _doubled_to_hold(usual: float, needed: float) -> int:
    """Return the usual capacity, doubled as often as it takes. So there are few sizes to compile for."""
    usual = int(usual)
    doublings = math.ceil(math.log2(max(needed / usual, 1)))
    return usual * 2**doublings


# Packing on the host.


class Packed(NamedTuple):
    """A feed for which the host puts together whole batches, of dense views as well as sparse ones."""

    rows: Batch
    sharding: NamedSharding | None = None

    def segments(self, batches: Batches, dropout: float = 0.0) -> Iterator[tuple[Batch, int]]:
        """Yield stacks of batches, and how many of each are real. The last is padded, so that all have one shape."""
        usual_sizes = {
            view: _usual_sizes(x, batches.shape[1], dropout)
            for view, x in enumerate(self.rows.views)
            if sparse.issparse(x)
        }

        def stack(part: Batches) -> tuple[Batch, int]:
            rows_by_view = [_rows_of_view(part, view) for view in range(len(self.rows.views))]
            views = [
                _sparse_stack(x, rows_by_view[view], usual_sizes[view], dropout)
                if sparse.issparse(x)
                else _dense_stack(x, rows_by_view[view])
                for view, x in enumerate(self.rows.views)
            ]
            present = None
            if self.rows.present is not None:
                present = np.stack(list(map(_dense_stack, self.rows.present.T, rows_by_view)), axis=-1)
            others = self.rows.unweighted._replace(views=(), present=None)
            batch = jax.tree.map(lambda x: _dense_stack(x, rows_by_view[0]), others)
            return devices.replicate(batch._replace(views=tuple(views), present=present), self.sharding), len(part)

        parts = np.split(batches, range(_SEGMENT_STEPS, len(batches), _SEGMENT_STEPS))
        return prefetched(map(devices.in_this_precision(stack), parts))


def _dense_stack(x: np.ndarray, batches: Batches) -> np.ndarray:
    """Return a segment's batches of a dense array, with the last one repeated as padding."""
    steps = np.arange(_SEGMENT_STEPS).clip(max=len(batches) - 1)
    return x[batches[steps]]


def _sparse_stack(x: sparse.csr_array, batches: Batches, usual_sizes: np.ndarray, dropout: float) -> SparseRows:
    """Return a segment's batches of a sparse view, with the last one repeated as padding."""
    matrices = [_rows_with_dropout(x, rows, dropout) for rows in batches]
    needed_sizes = np.max(list(map(_sizes, matrices)), axis=0)
    capacity, most_used = map(_doubled_to_hold, usual_sizes, needed_sizes)
    packed = [SparseRows.for_training(matrix, capacity, min(most_used, x.shape[1])) for matrix in matrices]
    packed += [packed[-1]] * (_SEGMENT_STEPS - len(packed))
    return jax.tree.map(lambda *leaves: np.stack(leaves), *packed)


def _rows_with_dropout(x: sparse.csr_array, rows: RowNumbers, dropout: float) -> sparse.csr_array:
    """Return some rows, less a share of their non-zeros. Dropping those here spares the device a third of its work.

    The numbers of the rows seed the draw, so a resumed run repeats it.
    """
    rng = np.random.default_rng([x.nnz, zlib.crc32(rows.astype("<i8").tobytes())])
    batch = x[rows]
    mask = rng.random(batch.nnz, np.float32) >= dropout
    batch.data *= mask * batch.dtype.type(1 / (1 - dropout))
    batch.eliminate_zeros()
    return batch


def _sizes(batch: sparse.csr_array) -> tuple[int, int]:
    """Return the number of non-zeros, and the number of columns that have any."""
    return batch.nnz, int(np.count_nonzero(np.bincount(batch.indices)))


def _usual_sizes(x: sparse.csr_array, batch_size: int, dropout: float) -> np.ndarray:
    """Return `_sizes` that are enough for nearly any batch."""
    rng = np.random.default_rng(0)
    trials = [rng.choice(x.shape[0], batch_size, replace=False) for _ in range(_TRIAL_BATCHES)]
    sizes = np.array([_sizes(_rows_with_dropout(x, rows, dropout)) for rows in trials])
    return (_TRIAL_MARGIN * sizes.mean(0) + _SPARE_DEVIATIONS * sizes.std(0) + _SPARE_ENTRIES).astype(int)


# Packing on an accelerator.


class ResidentRows(struct.PyTreeNode):
    """A CSR matrix on the device, and the `capacity` for the non-zeros of one batch."""

    values: Float[AnyArray, " entries"]
    columns: Int[AnyArray, " entries"]
    row_starts: Int[AnyArray, " rows+1"]
    width: int = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)

    def batch(self, rows: Int[Array, " rows"], key: Array, dropout: float) -> SparseRows:
        """Pack these rows as `SparseRows.for_training` does, except that a non-zero that is dropped stays as a 0."""
        # Lay the rows' non-zeros end to end in the slots. The slots after them are padding.
        source_starts = self.row_starts[rows]
        row_starts = jnp.pad(jnp.cumsum(self.row_starts[rows + 1] - source_starts), (1, 0))
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        slot_rows = _count_below(row_starts[1:-1], slots + 1)
        is_real = slots < row_starts[-1]
        sources = source_starts[slot_rows] + slots - row_starts[slot_rows]
        is_kept = is_real & jax.random.bernoulli(key, 1 - dropout, slots.shape)
        values = jnp.where(is_kept, self.values[sources] / (1 - dropout), 0)
        columns = jnp.where(is_real, self.columns[sources], self.width)  # so that padding sorts last

        # The transpose has a row for each column that is used. A column's rank is its number among those.
        sorted_columns, by_column = jax.lax.sort_key_val(columns, slots)
        ranks = jnp.cumsum(jnp.diff(sorted_columns, prepend=-1) > 0, dtype=jnp.int32) - 1
        all_ranks = jnp.arange(min(self.capacity, self.width) + 1, dtype=jnp.int32)
        column_starts = jnp.minimum(_count_below(ranks, all_ranks), row_starts[-1])
        is_used = column_starts < row_starts[-1]
        used = jnp.where(is_used, sorted_columns[column_starts], self.width + all_ranks)[:-1]
        transposed = SparseRows(values[by_column], slot_rows[by_column], ranks, column_starts, len(rows))
        return SparseRows(values, columns * is_real, slot_rows, row_starts, self.width, used, transposed)


def _count_below(ascending: Array, values: Array) -> Array:
    """Return how many of `ascending` are below each value. The search is unrolled, as a CUDA graph holds no loop."""
    return jnp.searchsorted(ascending, values, method="scan_unrolled")


def as_resident(data: Batch) -> Batch:
    """Return the data with each SciPy matrix as `ResidentRows`, whose capacity `with_capacities` sets later."""

    def convert(x: Matrix) -> Matrix:
        if not sparse.issparse(x):
            return x
        return ResidentRows(x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32), x.shape[1], capacity=0)

    return jax.tree.map(convert, data)


def with_capacities(data: Batch, rows: Batch, batches: Batches) -> Batch:
    """Give each sparse view of `data` room for any of these batches. `rows` are the same rows, on the host."""
    batch_size = batches.shape[1]
    views = list(data.views)
    for view, x in enumerate(data.views):
        if isinstance(x, ResidentRows):
            lengths = np.diff(rows.views[view].indptr)
            usual = batch_size * lengths.mean() + _SPARE_DEVIATIONS * batch_size**0.5 * lengths.std() + _SPARE_ENTRIES
            needed = lengths[_rows_of_view(batches, view)].sum(1).max()
            views[view] = x.replace(capacity=_doubled_to_hold(usual, needed))
    return data._replace(views=tuple(views))
