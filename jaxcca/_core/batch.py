"""Paired rows as arrays. `Batch` carries them everywhere, be they one training step's or a whole data set."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxcca._core.types import Matrix, RowNumbers, Vector

T = TypeVar("T")

MIN_PAIRED = 3  # with fewer rows in common, two views have no correlation to speak of
MIN_NEW_ROWS = 10  # of a level of Z that a fit has not seen, to estimate its offset
MAX_COLUMNS = 20_000  # of a view whose covariance or loadings may be formed


class PerInput(NamedTuple, Generic[T]):
    """Something for each view, and for Z."""

    views: tuple[T, ...]
    given: T | None = None

    @classmethod
    def split(cls, items: Sequence[T], n_views: int) -> Self:
        """Build one from a list in which Z, if there is one, follows the views. Files and chunks have that order."""
        given = items[n_views] if len(items) > n_views else None
        return cls(tuple(items[:n_views]), given)

    @property
    def flat(self) -> list[T]:
        """The views' items, and then Z's if there is one."""
        if self.given is None:
            return list(self.views)
        return [*self.views, self.given]


class Batch(NamedTuple):
    """Paired rows: those of one training step, or a whole data set.

    Attributes:
        views: An array for each view. The first axis is the rows.
        given: Z, for a model that conditions on it.
        present: Rows × views, and false where a row lacks a view. None if no row does.
        groups: A number for each row. Rows with the same one describe the same thing. None if no two do.
        weights: A weight for each row of a data set, or None if they are equal. Training draws its batches in
            proportion to them, so `step` and the losses do not read them.
    """

    views: tuple[Matrix, ...]
    given: Matrix = None
    present: Any = None
    groups: Any = None
    weights: Any = None

    @property
    def size(self) -> int:
        """The number of rows."""
        return self.views[0].shape[0]

    @property
    def total_weight(self) -> Any:
        """The sum of the weights, which is the number of rows if there are none."""
        return self.size if self.weights is None else self.weights.sum()

    @property
    def unweighted(self) -> "Batch":
        """The same rows with no weights, as a training step takes them."""
        return self._replace(weights=None)

    @property
    def matrices(self) -> list[Matrix]:
        """The views, and then Z if there is one."""
        return PerInput(self.views, self.given).flat

    def map(self, function: Callable[[Matrix], Matrix]) -> "Batch":
        """Apply a function to each view, and to Z.

        Args:
            function: From a matrix to a matrix.

        Returns:
            The results, with this batch's other fields.
        """
        views = tuple(map(function, self.views))
        given = None if self.given is None else function(self.given)
        return self._replace(views=views, given=given)

    def take(self, index: RowNumbers | slice) -> "Batch":
        """Pick some rows.

        Args:
            index: Their numbers, or a slice.

        Returns:
            Those rows of every field.
        """
        return self.take_each(index)[0]

    def take_each(self, *indexes: RowNumbers | slice) -> list["Batch"]:
        """Pick several sets of rows. All that is on a device is picked by one program.

        Args:
            indexes: For each set, the numbers of its rows, or a slice.

        Returns:
            A batch for each set.
        """
        leaves, structure = jax.tree.flatten(self)
        on_device = {place: x for place, x in enumerate(leaves) if isinstance(x, jax.Array)}
        batches = []
        for index, picked in zip(indexes, _take_on_device(on_device, indexes, self), strict=True):
            arrays = [picked[place] if place in picked else x[index] for place, x in enumerate(leaves)]
            batches.append(jax.tree.unflatten(structure, arrays))
        return batches

    def sample(self, count: int) -> "Batch":
        """Pick a random sample, which is the same each time.

        Args:
            count: The most rows to pick.

        Returns:
            The sample; or all the rows in their order, if there are no more than that.
        """
        if self.size <= count:
            return self.take(slice(count))
        return self.take(_random_rows(self.size, count))

    def host_sample(self, count: int) -> "Batch":
        """Pick the same sample as `sample`, and bring it to the host.

        Args:
            count: The most rows to pick.

        Returns:
            The sample as NumPy arrays. Its order is random, even if it has all the rows.
        """
        picked = _random_rows(self.size, count)
        if self.size <= count:  # shuffling on the host spares the device a program
            return jax.device_get(self).take(picked)
        return jax.device_get(self.take(picked))

    def paired(self, i: int, j: int) -> RowNumbers | slice:
        """Find the rows that have both of two views.

        Args:
            i: The number of one view.
            j: The number of the other, which may be the same.

        Returns:
            An index of those rows, for `take`.
        """
        if self.present is None:
            return slice(None)
        return np.flatnonzero(self._has_both(i, j))

    def n_paired(self, i: int, j: int) -> Any:
        """Count the rows that have both of two views.

        Args:
            i: The number of one view.
            j: The number of the other, which may be the same.

        Returns:
            The count, which may be traced.
        """
        if self.present is None:
            return self.size
        return self._has_both(i, j).sum()

    def pair_weights(self, i: int, j: int) -> Vector | None:
        """Weigh the rows for a statistic of two views.

        Args:
            i: The number of one view.
            j: The number of the other, which may be the same.

        Returns:
            The weights, with 0 for a row that lacks either view. None if all rows count alike.
        """
        if self.present is None:
            return self.weights
        weights = 1.0 if self.weights is None else self.weights
        return self._has_both(i, j) * weights

    def _has_both(self, i: int, j: int) -> Any:
        return self.present[:, i] & self.present[:, j]


def _random_rows(size: int, count: int) -> RowNumbers:
    return np.random.default_rng(0).permutation(size)[:count]


def _take_on_device(
    arrays: dict[int, jax.Array], indexes: Sequence[RowNumbers | slice], rows: Batch
) -> list[dict[int, jax.Array]]:
    """Return each set of rows of some of a batch's arrays. Nothing is copied if every set is all the rows."""
    if not arrays or all(isinstance(i, slice) and len(range(rows.size)[i]) == rows.size for i in indexes):
        return [arrays] * len(indexes)
    numbers = [np.arange(rows.size)[index] for index in indexes]
    with jax.enable_x64(any(x.dtype == np.float64 for x in arrays.values())):
        picked = _take(list(arrays.values()), numbers)
    return [dict(zip(arrays, parts, strict=True)) for parts in picked]


@jax.jit
def _take(arrays: list[jax.Array], indexes: list[RowNumbers]) -> list[list[jax.Array]]:
    return [[x[index] for x in arrays] for index in indexes]
