"""The rows of several processes as one matrix, while each process keeps only its own."""

import zlib
from typing import Any

import numpy as np

from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.devices import from_every_process
from jaxcca._core.errors import InputError
from jaxcca.data.schema import Schema


class Pooled:
    """Every operation is an exchange, so all processes must do the same ones in the same order, on one thread."""

    ndim = 2

    def __init__(self, own: np.ndarray, process: int) -> None:
        self.own, self.process, self.dtype = own, process, own.dtype
        self.counts = self._stacked([len(own)])[:, 0].astype(int)
        self.shape = int(self.counts.sum()), own.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            if rows == slice(None):
                return self
            rows = np.arange(*rows.indices(len(self)))
        starts = np.cumsum(self.counts) - self.counts
        owners = np.searchsorted(starts, rows, side="right") - 1
        parts = from_every_process(self.own[rows[owners == self.process] - starts[self.process]])
        found = np.empty((len(rows), self.shape[1]), self.dtype)
        found[np.argsort(owners, kind="stable")] = np.vstack(parts)
        return found

    def mean(self, axis: int, dtype: type) -> np.ndarray:
        return self.counts @ self._stacked(self.own.mean(axis, dtype)) / len(self)

    def min(self, axis: int) -> np.ndarray:
        return self._stacked(self.own.min(axis)).min(0)

    def max(self, axis: int) -> np.ndarray:
        return self._stacked(self.own.max(axis)).max(0)

    @staticmethod
    def _stacked(row: Any) -> np.ndarray:
        return np.vstack(from_every_process(np.array([row], np.float64)))


def require_alike(schemas: PerInput[Schema], rows: Rows) -> None:
    """Columns meet by position, so their names, and the levels of a categorical Z, must agree everywhere."""
    code = zlib.crc32(repr((schemas, [x.dtype for x in rows.matrices])).encode())
    if len(np.unique(from_every_process(np.array([[code]], np.float64)))) > 1:
        raise InputError(
            "the processes' inputs differ in their columns, their type or the categories of Z; give each the same "
            "columns in the same order, and code categories as numbers first"
        )
