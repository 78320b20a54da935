"""Paired rows: as a loss sees them, and as `fit` holds them."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np

from jaxcca._core.types import Matrix, RowNumbers

T = TypeVar("T")

MIN_PAIRED = 3  # with fewer rows in common, two views have no correlation to speak of
MIN_NEW_ROWS = 10  # of a level of Z that a fit has not seen, to estimate its offset
MAX_COLUMNS = 20_000  # of a view whose covariance or loadings may be formed


class Batch(NamedTuple):
    """The rows of one training step.

    Attributes:
        views: An array for each view. The first axis is the rows.
        given: Z, for a model that conditions on it.
        present: Rows × views, and false where a row lacks a view. None if no row does.
        groups: A number for each row. Rows with the same one describe the same thing. None if no two do.
    """

    views: tuple[Matrix, ...]
    given: Matrix = None
    present: Any = None
    groups: Any = None


class PerInput(NamedTuple, Generic[T]):
    """Something for each view, and for Z."""

    views: tuple[T, ...]
    given: T | None = None

    @classmethod
    def split(cls, items: Any, n_views: int) -> Self:
        """From a flat list in which Z, if there is one, follows the views: the order of files and of chunks."""
        return cls(tuple(items[:n_views]), items[n_views] if len(items) > n_views else None)

    @property
    def flat(self) -> list[T]:
        return [*self.views, *([] if self.given is None else [self.given])]


class Rows(NamedTuple):
    """A data set: the fields of `Batch`, and each row's weight if they differ."""

    views: tuple[Matrix, ...]
    given: Matrix = None
    present: Any = None
    weights: Any = None
    groups: Any = None

    @classmethod
    def of(cls, batch: "Batch | Rows") -> "Rows":
        return batch if isinstance(batch, Rows) else cls(batch.views, batch.given, batch.present, None, batch.groups)

    @property
    def size(self) -> int:
        return self.views[0].shape[0]

    @property
    def total_weight(self) -> Any:
        return self.size if self.weights is None else self.weights.sum()

    @property
    def batch(self) -> Batch:
        return Batch(self.views, self.given, self.present, self.groups)

    @property
    def matrices(self) -> list[Matrix]:
        return PerInput(self.views, self.given).flat

    def map(self, function: Callable[[Matrix], Matrix]) -> "Rows":
        """The function of each view, and of Z."""
        return self._replace(
            views=tuple(map(function, self.views)), given=None if self.given is None else function(self.given)
        )

    def take(self, index: RowNumbers | slice) -> "Rows":
        return self.take_each(index)[0]

    def take_each(self, *indexes: RowNumbers | slice) -> list["Rows"]:
        """What is on a device is picked by one program, and not copied if all of it is wanted."""
        leaves, structure = jax.tree.flatten(self)
        resident = [x for x in leaves if isinstance(x, jax.Array)]
        picked = [list(resident) for _ in indexes]
        if resident and not all(isinstance(i, slice) and len(range(self.size)[i]) == self.size for i in indexes):
            with jax.enable_x64(any(x.dtype == np.float64 for x in resident)):
                picked = _take(resident, [np.arange(self.size)[index] for index in indexes])
        return [
            jax.tree.unflatten(structure, [arrays.pop(0) if isinstance(x, jax.Array) else x[index] for x in leaves])
            for index, arrays in zip(indexes, picked, strict=True)
        ]

    def sample(self, count: int) -> "Rows":
        """At most `count` rows, the same ones each time."""
        return self.take(np.random.default_rng(0).permutation(self.size)[:count] if self.size > count else slice(count))

    def host_sample(self, count: int) -> "Rows":
        """In a random order, and as NumPy arrays. Picking from few rows there spares the device a program."""
        picked = np.random.default_rng(0).permutation(self.size)[:count]
        return jax.device_get(self.take(picked)) if self.size > count else jax.device_get(self).take(picked)

    def paired(self, i: int, j: int) -> Any:
        """An index of the rows that have both views."""
        return slice(None) if self.present is None else np.flatnonzero(self.present[:, i] & self.present[:, j])

    def n_paired(self, i: int, j: int) -> Any:
        return self.size if self.present is None else (self.present[:, i] & self.present[:, j]).sum()

    def pair_weights(self, i: int, j: int) -> Any:
        """The weights, with 0 for a row that lacks either view."""
        if self.present is None:
            return self.weights
        return (self.present[:, i] & self.present[:, j]) * (1.0 if self.weights is None else self.weights)


@jax.jit
def _take(arrays: list[jax.Array], indexes: list[RowNumbers]) -> list[list[jax.Array]]:
    return [[x[index] for x in arrays] for index in indexes]
