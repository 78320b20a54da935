"""Sparse views that stay on an accelerator, which packs its own batches. The host could not keep up with it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from jax.sharding import NamedSharding
from scipy import sparse

from jaxcca._core import devices
from jaxcca._core.batch import Batch, Rows
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.train.packed import doubled_to_hold


class ResidentRows(struct.PyTreeNode):
    """A CSR matrix, and the room for the non-zeros of one batch."""

    values: Array
    columns: Array
    row_starts: Array
    width: int = struct.field(pytree_node=False)
    capacity: int = struct.field(pytree_node=False)

    def batch(self, rows: Array, key: Array, dropout: float) -> SparseRows:
        """As `SparseRows.for_training` packs these rows, but a non-zero that is dropped stays as a 0."""
        first = self.row_starts[rows]
        starts = jnp.pad(jnp.cumsum(self.row_starts[rows + 1] - first), (1, 0))
        slots = jnp.arange(self.capacity, dtype=jnp.int32)
        owners, is_real = _search(starts[1:-1], slots + 1), slots < starts[-1]
        sources = first[owners] + slots - starts[owners]
        is_kept = is_real & jax.random.bernoulli(key, 1 - dropout, slots.shape)
        values = jnp.where(is_kept, self.values[sources] / (1 - dropout), 0)
        columns = jnp.where(is_real, self.columns[sources], self.width)  # padding sorts last

        in_order, order = jax.lax.sort_key_val(columns, slots)
        ranks = jnp.cumsum(jnp.diff(in_order, prepend=-1) > 0, dtype=jnp.int32) - 1
        places = jnp.arange(min(self.capacity, self.width) + 1, dtype=jnp.int32)
        column_starts = jnp.minimum(_search(ranks, places), starts[-1])
        used = jnp.where(column_starts < starts[-1], in_order[column_starts], self.width + places)[:-1]
        transposed = SparseRows(values[order], owners[order], ranks, column_starts, len(rows))
        return SparseRows(values, columns * is_real, owners, starts, self.width, used, transposed)


def _search(ascending: Array, values: Array) -> Array:
    """How many are below each value. A loop would fall out of a CUDA graph."""
    return jnp.searchsorted(ascending, values, method="scan_unrolled")


class Resident(NamedTuple):
    """All the `rows` are on every device, as `data`. With a `sharding`, the devices split each batch."""

    rows: Rows
    data: Batch
    sharding: NamedSharding | None = None

    @classmethod
    def of(cls, rows: Rows, sharding: NamedSharding | None = None) -> "Resident":
        def unpacked(x: Any) -> Any:
            if not sparse.issparse(x):
                return x
            return ResidentRows(x.data, x.indices.astype(np.int32), x.indptr.astype(np.int32), x.shape[1], capacity=0)

        return cls(rows, devices.replicate(jax.tree.map(unpacked, rows.batch), sharding), sharding)

    def segments(self, batches: np.ndarray, _: float) -> Iterator[tuple[Batch, np.ndarray]]:
        """The room is that for nearly any batch, so that there is seldom more to compile."""

        def with_room(view: int, x: Any) -> Any:
            if not isinstance(x, ResidentRows):
                return x
            lengths, size = np.diff(self.rows.views[view].indptr), batches.shape[1]
            usual = size * lengths.mean() + 6 * size**0.5 * lengths.std() + 64
            needed = lengths[batches if batches.ndim == 2 else batches[..., view]].sum(1).max()
            return x.replace(capacity=doubled_to_hold(usual, needed))

        yield self.data._replace(views=tuple(with_room(*pair) for pair in enumerate(self.data.views))), batches
