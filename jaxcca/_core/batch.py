"""Paired rows as matrices. `Batch` carries them everywhere, be they one training step's or a whole data set.

A view that is a pytree, such as token ids and a mask, travels as one matrix too, with its leaves side by side. Its
encoder gets the tree back, by its layout. That is nested tuples, so that jit can hash it and a manifest can hold it:

- a leaf is ("array", its type, the shape of one row), where the type is "float", "int32" or "bool";
- a branch is (its kind, its parts' names, its parts' layouts), where the kind is "dict", "record" or "tuple".
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import numpy as np
from jaxtyping import PyTree

from jaxcca._core.arrays import as_array, is_traced, namespace, on_device
from jaxcca._core.errors import InputError
from jaxcca._core.types import AnyArray, Dense, Matrix, RowNumbers, Vector

T = TypeVar("T")

MIN_PAIRED = 3  # with fewer rows in common, two views have no correlation to speak of
MIN_NEW_ROWS = 10  # of a level of Z that a fit has not seen, to estimate its offset
MAX_COLUMNS = 20_000  # of a view whose covariance or loadings may be formed

Layout = tuple[Any, ...]

_LARGEST_ID = 2**24  # float32 holds every integer up to this
_MOST_TUPLE_PARTS = 7  # a longer tuple is taken for a sequence of rows, such as images
_LEAF_TYPES = {"b": "bool", "i": "int32", "u": "int32"}  # by NumPy's kind. The rest are "float"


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


# Views that are pytrees.


def is_tree(view: object) -> bool:
    """Say whether a view is a pytree. A plain tuple is one only if it holds a few arrays, each with its rows."""
    if type(view) is tuple:
        if len(view) > _MOST_TUPLE_PARTS:
            return False
        return any(getattr(part, "ndim", 0) > 1 or isinstance(part, Mapping) for part in view)
    if isinstance(view, tuple):
        return hasattr(view, "_fields")
    is_matrix = isinstance(getattr(type(view), "shape", None), property)  # as `SparseRows` is, though it is a dataclass
    return isinstance(view, Mapping) or (dataclasses.is_dataclass(view) and not is_matrix)


def flatten(view: Any, name: str) -> tuple[Any, Layout | None]:
    """Return a pytree's leaves side by side, and their layout. Any other view is returned as it is, with None."""
    if not is_tree(view):
        return view, None
    leaves: list[AnyArray] = []
    layout = _collect_leaves(view, leaves, name)
    if len({leaf.shape[0] for leaf in leaves}) != 1:
        shapes = [leaf.shape for leaf in leaves]
        raise InputError(f"the parts of {name} have shapes {shapes}; give each the same rows, on its first axis")
    dtype = np.dtype(np.float64 if any(leaf.dtype == np.float64 for leaf in leaves) else np.float32)
    if on_device(leaves):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    matrices = [leaf.reshape(leaf.shape[0], math.prod(leaf.shape[1:])).astype(dtype) for leaf in leaves]
    return namespace(leaves).concatenate(matrices, axis=1), layout


def unflatten(layout: Layout, matrix: Dense) -> PyTree:
    """Return the pytree that `flatten` turned into this matrix. A record comes back as a named tuple."""
    start = 0

    def build(part: Layout) -> PyTree:
        nonlocal start
        if part[0] == "array":
            _, dtype, row_shape = part
            stop = start + math.prod(row_shape)
            leaf = matrix[:, start:stop].reshape(matrix.shape[0], *row_shape)
            start = stop
            return leaf if dtype == "float" else leaf.astype(dtype)
        kind, names, layouts = part
        parts = list(map(build, layouts))
        if kind == "dict":
            return dict(zip(names, parts, strict=True))
        if kind == "record":
            return _record_class(names)(*parts)
        return tuple(parts)

    return build(layout)


def outline(layout: Layout, path: str = "") -> list[str]:
    """Describe each leaf, as in "tokens/ids: 2-d int32". Lengths are left out, since padding may change them."""
    if layout[0] == "array":
        _, dtype, row_shape = layout
        return [f"{path.removeprefix('/')}: {len(row_shape) + 1}-d {dtype}"]
    _, names, layouts = layout
    return [line for name, part in zip(names, layouts, strict=True) for line in outline(part, f"{path}/{name}")]


def _collect_leaves(tree: Any, leaves: list[AnyArray], name: str) -> Layout:
    """Append a tree's leaves to `leaves`, and return its layout."""
    if isinstance(tree, Mapping):
        kind = "dict"
        parts = dict(sorted(tree.items()))
    elif dataclasses.is_dataclass(tree):
        kind = "record"
        parts = {field.name: getattr(tree, field.name) for field in dataclasses.fields(tree)}
    elif isinstance(tree, tuple) and hasattr(tree, "_fields"):
        kind = "record"
        parts = dict(zip(tree._fields, tree, strict=True))
    elif isinstance(tree, tuple):
        kind = "tuple"
        parts = dict(enumerate(tree))
    else:
        leaf = _checked_leaf(tree, name)
        leaves.append(leaf)
        return "array", _LEAF_TYPES.get(leaf.dtype.kind, "float"), tuple(leaf.shape[1:])
    return kind, tuple(parts), tuple(_collect_leaves(part, leaves, name) for part in parts.values())


def _checked_leaf(part: object, name: str) -> AnyArray:
    """Return a part of a view as an array whose values a matrix of float32 can hold."""
    try:
        leaf = part if isinstance(part, jax.Array) else as_array(part)
    except ValueError as error:
        raise InputError(f"a part of {name} has rows of unequal length; pad them to one") from error
    if not leaf.ndim or leaf.dtype.kind not in "biufV":  # the kind of bfloat16 is "V"
        raise InputError(f"a part of {name} is not an array of real numbers with a row for each sample; leave it out")
    holds_ids = leaf.dtype.kind in "iu" and not is_traced(leaf) and leaf.size > 0
    if holds_ids and max(int(leaf.max()), -int(leaf.min())) > _LARGEST_ID:
        raise InputError(f"a part of {name} holds an integer over {_LARGEST_ID:,}; number the ids from 0")
    return leaf


@functools.cache  # one class, so that jit sees one kind of tree
def _record_class(names: tuple[str, ...]) -> type:
    return collections.namedtuple("Record", names)
