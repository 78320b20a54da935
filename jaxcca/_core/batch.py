"""Paired rows: as a loss sees them, and as `fit` holds them."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

# Rows × columns, as a NumPy or JAX array or a SciPy CSR array.
Matrix = Any
Pair = tuple[int, int]
T = TypeVar("T")

MIN_PAIRED = 3  # with fewer rows in common, two views have no correlation to speak of
MAX_COLUMNS = 20_000  # of a sparse view whose covariance is formed


class Batch(NamedTuple):
    """The rows of one training step.

    Attributes:
        views: An array for each view. The first axis is the rows.
        given: Z, for a model that conditions on it.
        present: Rows × views, and false where a row lacks a view. None if no row does.
        groups: A number for each row. Rows with the same one describe the same thing. None if no two do.
    """

    views: tuple[Matrix, ...]
    given: Any = None
    present: Any = None
    groups: Any = None


class PerInput(NamedTuple, Generic[T]):
    """Something for each view, and for Z."""

    views: tuple[T, ...]
    given: T | None = None

    @classmethod
    def split(cls, items: Any, n_views: int) -> "PerInput[T]":
        """From a flat list in which Z, if there is one, follows the views: the order of files and of chunks."""
        return cls(tuple(items[:n_views]), items[n_views] if len(items) > n_views else None)

    @property
    def flat(self) -> list[T]:
        return [*self.views, *([] if self.given is None else [self.given])]


class Rows(NamedTuple):
    """A data set: the fields of `Batch`, and each row's weight if they differ."""

    views: tuple[Matrix, ...]
    given: Any = None
    present: Any = None
    weights: Any = None
    groups: Any = None

    @property
    def size(self) -> int:
        return self.views[0].shape[0]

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

    def take(self, index: Any) -> "Rows":
        return jax.tree.map(lambda x: x[index], self)

    def sample(self, count: int) -> "Rows":
        """At most `count` rows, the same ones each time."""
        return self.take(np.random.default_rng(0).permutation(self.size)[:count])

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
