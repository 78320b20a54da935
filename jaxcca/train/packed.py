"""Batches that the host puts together while the device trains. On a CPU, that is the fastest way for sparse views."""

import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from scipy import sparse

from jaxcca._core import devices
from jaxcca._core.batch import Batch, Rows
from jaxcca.data.stream import prefetched
from jaxcca.encoders.sparse_rows import SparseRows

SEGMENT_STEPS = 4


class Packed(NamedTuple):
    """With a `sharding`, the devices split each batch."""

    rows: Rows
    sharding: NamedSharding | None = None

    def segments(self, batches: np.ndarray, dropout: float = 0.0) -> Iterator[tuple[Batch, int]]:
        """Stacks of batches, and how many of each are real. `batches` is steps × rows, and with groups × views."""
        usual = [_usual_sizes(x, batches.shape[1], dropout) if sparse.issparse(x) else None for x in self.rows.views]

        def stack(part: np.ndarray) -> tuple[Batch, int]:
            each = [part if part.ndim == 2 else part[..., view] for view in range(len(usual))]
            views = tuple(map(_stacked, self.rows.views, each, usual, [dropout] * len(usual)))
            others = self.rows.batch._replace(views=(), present=None)
            batch = jax.tree.map(lambda x: _stacked(x, each[0]), others)._replace(views=views)
            if self.rows.present is not None:
                batch = batch._replace(present=np.stack(list(map(_stacked, self.rows.present.T, each)), -1))
            return devices.replicate(batch, self.sharding), len(part)

        parts = np.split(batches, range(SEGMENT_STEPS, len(batches), SEGMENT_STEPS))
        return prefetched(map(devices.in_this_precision(stack), parts))


def doubled_to_hold(usual: float, needed: float) -> int:
    return int(usual) << math.ceil(math.log2(max(needed / int(usual), 1)))


def _sizes(x: Any) -> tuple[int, int]:
    return x.nnz, int(np.count_nonzero(np.bincount(x.indices)))


def _thinned(x: Any, rows: np.ndarray, dropout: float) -> Any:
    """Dropout here spares the device a third of its work. The rows seed it, so a resumed run repeats it."""
    x, rng = x[rows], np.random.default_rng([x.nnz, zlib.crc32(rows.astype("<i8").tobytes())])
    x.data *= (rng.random(x.nnz, np.float32) >= dropout) * x.dtype.type(1 / (1 - dropout))
    x.eliminate_zeros()
    return x


def _usual_sizes(x: Any, batch_size: int, dropout: float) -> np.ndarray:
    """Room for the non-zeros of nearly any batch, and for the columns that it uses."""
    rng = np.random.default_rng(0)
    found = np.array([_sizes(_thinned(x, rng.choice(x.shape[0], batch_size, False), dropout)) for _ in range(6)])
    return (1.02 * found.mean(0) + 6 * found.std(0) + 64).astype(int)


def _stacked(x: Any, batches: np.ndarray, usual: Any = None, dropout: float = 0.0) -> Any:
    """Always `SEGMENT_STEPS` of them, and sizes that grow by doubling, so that there is little to compile."""
    if not sparse.issparse(x):
        return x[batches[np.arange(SEGMENT_STEPS).clip(max=len(batches) - 1)]]
    parts = [_thinned(x, own, dropout) for own in batches]
    needed = np.max(list(map(_sizes, parts)), 0)
    capacity, most_used = map(doubled_to_hold, usual, needed)
    each = [SparseRows.for_training(part, capacity, min(most_used, x.shape[1])) for part in parts]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *each, *each[-1:] * (SEGMENT_STEPS - len(each)))
