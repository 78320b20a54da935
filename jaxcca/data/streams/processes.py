"""The rows of several processes as one data set, when a mesh spans processes and each has passed its own rows.

Rows in memory are copied to every process. Rows on disk stay where they are, and are fetched as they are needed.
"""

import zlib
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Batch
from jaxcca._core.devices import from_every_process
from jaxcca._core.errors import InputError
from jaxcca._core.types import RowNumbers
from jaxcca.data.inputs import Inputs, Schemas


def gathered(inputs: Inputs) -> Inputs:
    """Return the rows of every process in memory, in the order of the processes."""
    rows = inputs.rows
    if not inputs.is_dense or sparse.issparse(rows.given):
        raise InputError("several processes can share dense numbers only; embed text first, or use one process")
    if inputs.units is not None or inputs.blocks is not None or inputs.coordinates is not None:
        raise InputError(
            "several processes cannot share groups, blocks, coordinates or a repeated index; use one process"
        )
    require_alike(inputs.schemas, rows)
    # Every process must take part in every exchange, whether or not it has gaps or weights of its own.
    present = np.ones((rows.size, len(rows.views))) if rows.present is None else rows.present
    weights = np.ones(rows.size) if rows.weights is None else rows.weights
    everyone = Batch(rows.views, rows.given).map(_of_all_processes)
    present = _of_all_processes(present.astype(np.float32)) > 0
    weights = _of_all_processes(weights[:, None])[:, 0]
    if not present.all():
        everyone = everyone._replace(present=present)
    if (weights != 1).any():
        everyone = everyone._replace(weights=weights)
    return inputs._replace(rows=everyone)


def pooled(schemas: Schemas, rows: Batch) -> Batch:
    """Return the rows of every process as `Pooled` matrices. This process's `rows` are on its disk."""
    require_alike(schemas, rows)
    return rows.map(Pooled)


def require_alike(schemas: Schemas, rows: Batch) -> None:
    """Stop unless all processes have the same columns, types and levels, since columns meet by position."""
    dtypes = [x.dtype for x in rows.matrices]
    checksum = zlib.crc32(repr((schemas, dtypes)).encode())
    if len(np.unique(_row_of_each_process([checksum]))) > 1:
        raise InputError(
            "the processes' inputs differ in their columns, their type or the categories of Z; give each the same "
            "columns in the same order, and code categories as numbers first"
        )


class Pooled:
    """A matrix whose rows are those of all the processes in turn, while each keeps only its `local` ones.

    Every operation is an exchange, so all processes must do the same ones in the same order, on one thread.
    """

    ndim = 2

    def __init__(self, local: np.ndarray) -> None:
        self.local = local
        self.dtype = local.dtype
        self.counts = _row_of_each_process([len(local)])[:, 0].astype(int)
        self.shape = (int(self.counts.sum()), local.shape[1])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: RowNumbers | slice) -> Any:
        """Fetch these rows from the processes that hold them. Asking for `[:]` fetches nothing."""
        if isinstance(rows, slice):
            if rows == slice(None):
                return self
            rows = np.arange(*rows.indices(len(self)))
        process = jax.process_index()
        starts = np.cumsum(self.counts) - self.counts
        owners = np.searchsorted(starts, rows, side="right") - 1
        local_rows = rows[owners == process] - starts[process]
        fetched = np.empty((len(rows), self.shape[1]), self.dtype)
        fetched[np.argsort(owners, kind="stable")] = _of_all_processes(self.local[local_rows])
        return fetched

    def mean(self, axis: int, dtype: type) -> np.ndarray:
        return self.counts @ _row_of_each_process(self.local.mean(axis, dtype)) / len(self)

    def min(self, axis: int) -> np.ndarray:
        return _row_of_each_process(self.local.min(axis)).min(0)

    def max(self, axis: int) -> np.ndarray:
        return _row_of_each_process(self.local.max(axis)).max(0)


def _of_all_processes(x: np.ndarray) -> np.ndarray:
    """Return each process's matrix, one below another."""
    return np.vstack(from_every_process(x))


def _row_of_each_process(row: Any) -> np.ndarray:
    """Return a row of numbers from each process, as processes × numbers."""
    return _of_all_processes(np.array([row], np.float64))
