"""An exact map from pairs of small integers to integers, in two arrays that a compiled loop can index."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array

_TRIES = 100


class PairMap(NamedTuple):
    """A sparse table whose rows are slid along one array until no two entries meet (Tarjan and Yao 1979).

    A lookup is two reads, with no loop and no hashing. Missing pairs give 0.
    """

    shift: Array
    entries: Array  # a row's number and a value, side by side so that they are fetched together

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> "PairMap":
        """The pairs (rows, columns) must be distinct."""
        order = np.argsort(rows, kind="stable")
        rows, columns, values = rows[order], columns[order], values[order]
        shift = _shifts(rows, columns, shape)
        entries = np.zeros((shift.max() + shape[1], 2), np.int32)
        entries[shift[rows] + columns] = np.column_stack([rows, values])
        return cls(shift.astype(np.int32), entries)  # type: ignore[arg-type]

    def __call__(self, row: Array, column: Array) -> Array:
        entry = read(self.entries, read(self.shift, row) + column)
        return entry[..., 1] * (entry[..., 0] == row)


def read(table: Array, index: Array) -> Array:
    """table[index], for an index that is known to be in range."""
    if isinstance(table, np.ndarray):
        return table[index]
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def total(array: Array) -> Array:
    """The sum over the first axis, in one loop with the reads that made it.

    On a CPU, XLA hands a plain `sum` to a library, and first copies out all that it reads. That is three times as slow.
    It leaves alone a sum that has a ceiling.
    """
    ceiling = np.finfo(array.dtype).max
    return jax.lax.reduce(array, np.zeros((), array.dtype), lambda a, b: jax.lax.min(a + b, ceiling), [0])


def _shifts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """The fullest rows go first. Those of about one size all try random shifts at once, until each fits."""
    rng, sizes, shift = np.random.default_rng(0), np.bincount(rows, minlength=shape[0]), np.zeros(shape[0], np.int64)
    room, rank = 2 * len(rows) + 1, np.frexp(sizes)[1][rows]
    owner = np.full(room + shape[1], -1)
    for level in range(rank.max(initial=0), 1, -1):
        own, column = rows[rank == level], columns[rank == level]
        for _ in range(_TRIES):
            if not len(own):
                break
            starts = np.flatnonzero(np.diff(own, prepend=-1))
            shift[own[starts]] = rng.integers(room, size=len(starts))
            before = owner[slots := shift[own] + column]
            owner[slots] = np.where(before < 0, own, before)
            lost = np.repeat(np.logical_or.reduceat(owner[slots] != own, starts), sizes[own[starts]])
            owner[slots[lost & (owner[slots] == own)]] = -1
            own, column = own[lost], column[lost]
        late = np.unique(own)  # these go past everything that is placed so far
        shift[late] = len(owner) + shape[1] * np.arange(len(late))
        owner = np.pad(owner, (0, shape[1] * len(late)), constant_values=-1)
        owner[shift[own] + column], room = own, len(owner) - shape[1]
    # A row of one entry fits any free slot that is at least as far along as its column.
    single = rank == 1
    free = np.flatnonzero(np.pad(owner, (0, single.sum()), constant_values=-1)[shape[1] :] < 0) + shape[1]
    shift[rows[single]] = free[: single.sum()] - columns[single]
    return shift
