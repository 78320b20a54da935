"""Quick lookups for a compiled chain: a map from pairs of small integers to integers, and reads and sums."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jaxtyping import Int

from jaxcca._core.types import AnyArray

_TRIES = 100  # random shifts for a row, before the array grows to make room for it
_FREE = -1  # the owner of a slot that no row has taken


class PairMap(NamedTuple):
    """A sparse matrix whose rows are slid along one array until no two entries meet (Tarjan and Yao 1979).

    A lookup is two reads, with no loop and no hashing. Missing pairs give 0.
    """

    shift: Int[AnyArray, " rows"]
    entries: Int[AnyArray, "slots 2"]  # a row's number and a value, side by side so that they are fetched together

    @classmethod
    def of(cls, rows: np.ndarray, columns: np.ndarray, values: np.ndarray, shape: tuple[int, int]) -> "PairMap":
        """Return the map from each (row, column) to its value. The pairs must be distinct."""
        order = np.argsort(rows, kind="stable")
        rows, columns, values = rows[order], columns[order], values[order]
        shift = _shifts(rows, columns, shape)
        entries = np.zeros((shift.max() + shape[1], 2), np.int32)
        entries[shift[rows] + columns] = np.column_stack([rows, values])
        return cls(shift.astype(np.int32), entries)

    def __call__(self, row: Array, column: Array) -> Array:
        entry = read(self.entries, read(self.shift, row) + column)
        owner, value = entry[..., 0], entry[..., 1]
        return value * (owner == row)  # not `jnp.where`, so that a map of NumPy arrays works in NumPy


def read(array: AnyArray, index: Array) -> Array:
    """Return array[index], with no check of the index, which must be in range."""
    if isinstance(array, np.ndarray):
        return array[index]
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def total(array: Array) -> Array:
    """Return the sum over the first axis, computed in one loop with the reads that made the array.

    On a CPU, XLA hands a plain `sum` to a library, and first copies out all that it reads. That is three times as slow.
    It leaves alone a sum that has a ceiling.
    """
    ceiling = np.finfo(array.dtype).max
    return jax.lax.reduce(array, np.zeros((), array.dtype), lambda a, b: jax.lax.min(a + b, ceiling), [0])


def _shifts(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> Int[np.ndarray, " rows"]:
    """Return a shift for each row, such that no two entries land in one slot. The entries are sorted by row.

    The fullest rows go first. Those of about one size all try random shifts at once, until each fits.
    """
    n_rows, n_columns = shape
    rng = np.random.default_rng(0)
    shift = np.zeros(n_rows, np.int64)
    row_sizes = np.bincount(rows, minlength=n_rows)
    size_class = np.frexp(row_sizes)[1][rows]  # for each entry, the number of bits in its row's size
    n_shifts = 2 * len(rows) + 1
    owner = np.full(n_shifts + n_columns, _FREE)
    for bits in range(size_class.max(initial=0), 1, -1):
        # These are the entries whose rows have no shift yet.
        pending_rows = rows[size_class == bits]
        pending_columns = columns[size_class == bits]
        for _ in range(_TRIES):
            if not len(pending_rows):
                break
            starts = np.flatnonzero(np.diff(pending_rows, prepend=-1))
            shift[pending_rows[starts]] = rng.integers(n_shifts, size=len(starts))
            slots = shift[pending_rows] + pending_columns
            owner[slots] = np.where(owner[slots] == _FREE, pending_rows, owner[slots])
            # A row that lost any of its slots gives back the others, and tries again.
            has_slot = owner[slots] == pending_rows
            has_failed = np.repeat(np.logical_or.reduceat(~has_slot, starts), row_sizes[pending_rows[starts]])
            owner[slots[has_failed & has_slot]] = _FREE
            pending_rows = pending_rows[has_failed]
            pending_columns = pending_columns[has_failed]
        unplaced = np.unique(pending_rows)  # these go past everything that is placed so far
        shift[unplaced] = len(owner) + n_columns * np.arange(len(unplaced))
        owner = np.pad(owner, (0, n_columns * len(unplaced)), constant_values=_FREE)
        owner[shift[pending_rows] + pending_columns] = pending_rows
        n_shifts = len(owner) - n_columns

    # A row of one entry fits any free slot that is at least as far along as its column.
    is_alone = size_class == 1
    owner = np.pad(owner, (0, is_alone.sum()), constant_values=_FREE)
    free_slots = n_columns + np.flatnonzero(owner[n_columns:] == _FREE)
    shift[rows[is_alone]] = free_slots[: is_alone.sum()] - columns[is_alone]
    return shift
