"""A label of Z that has many levels. Regressing on its indicators takes each level's mean, and nothing more."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.types import Vector
from jaxcca.stats.sums import nonzero

_MANY = 100  # levels. With fewer, the plain regression is as quick
_NULL = 1e-10  # of a column's variance. With less of it left, the levels determine the column


class ManyLevels(NamedTuple):
    """Neighbouring columns of Z that each take two values, and of which at most one is high in any row.

    Attributes:
        columns: Where they are.
        others: Where Z's other columns are, but for constant ones.
        steps: From each one's low value to its high one.
        codes: For each row, which of them is high. A row with none gets the number after the last.
    """

    columns: np.ndarray
    others: np.ndarray
    steps: Vector
    codes: np.ndarray

    @classmethod
    def of(cls, z: Any) -> "ManyLevels | None":
        """Return the longest such run of columns, if Z is on the host and the run is long."""
        if not isinstance(z, np.ndarray) or min(z.shape) < _MANY:
            return None
        if np.count_nonzero(np.diff(z[:3], axis=0).all(0) & (z[0] != z[2])) > z.shape[1] - _MANY:
            return None  # too many columns have three values in the first rows alone
        low, high = z.min(0), z.max(0)
        is_high = z == high
        candidates = np.flatnonzero((low < high) & (is_high | (z == low)).all(0))
        if len(candidates) < _MANY:
            return None
        is_high &= np.isin(np.arange(z.shape[1]), candidates)
        rows, columns = np.divmod(np.flatnonzero(is_high), z.shape[1])
        places = np.searchsorted(candidates, columns)

        # A run that ends at some column must start after the last earlier one that shares a row with any of it.
        shares_row, starts = rows[1:] == rows[:-1], np.zeros(len(candidates), int)
        np.maximum.at(starts, places[1:][shares_row], places[:-1][shares_row] + 1)
        starts = np.maximum.accumulate(starts)
        last = int((np.arange(len(starts)) - starts).argmax())
        columns = candidates[starts[last] : last + 1]
        if len(columns) < _MANY:
            return None
        codes, is_inside = np.full(len(z), len(columns)), (starts[last] <= places) & (places <= last)
        codes[rows[is_inside]] = places[is_inside] - starts[last]
        return cls(
            columns, np.setdiff1d(np.flatnonzero(low < high), columns), (high - low)[columns].astype(float), codes
        )

    def sizes(self, weights: Vector | None) -> np.ndarray:
        return np.bincount(self.codes, weights, len(self.columns) + 1)

    def means(self, x: np.ndarray, weights: Vector | None) -> np.ndarray:
        """Return levels × columns. A level with no weight gets 0."""
        size = len(self.codes)
        shares = np.ones(size) if weights is None else weights
        members = sparse.csr_array((shares, self.codes, np.arange(size + 1)), (size, len(self.columns) + 1))
        return members.T @ x / nonzero(self.sizes(weights))[:, None]

    def within(self, x: np.ndarray, weights: Vector | None) -> np.ndarray:
        """Return what the levels' means leave of x. Of a column that they determine, that is exactly 0."""
        if not x.size:
            return x
        shifted = x - np.average(x, 0, weights)
        rest = shifted - self.means(shifted, weights)[self.codes]
        is_left = np.average(abs(rest), 0, weights) > _NULL**0.5 * np.average(abs(shifted), 0, weights)
        return rest * is_left
