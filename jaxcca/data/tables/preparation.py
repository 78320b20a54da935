"""Counts, logs and ranks: what `prepare=` does to a view as it is read, in `fit` and ever after."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import formula, is_traced, namespace
from jaxcca._core.errors import InputError, brief, require_choice
from jaxcca._core.types import Dense, Matrix, Vector
from jaxcca.stats.covariances import nonzero

Kind = Literal["counts", "log", "ranks"]
Prepare = Kind | Sequence[Kind | None] | None

_MOST_KNOTS = 1000  # of a column. They are saved with the model, and give its ranks to a thousandth


class Preparation(NamedTuple):
    """A way to prepare a view, with what was learned for it. It is part of a schema, which jit compares.

    Attributes:
        kind: "counts" scales each row to the `total`, and takes log(1 + x). "log" only takes that. "ranks" gives the
            share of a column's `knots` that lie below a value, with ties counted as half.
        total: The median of the training rows' sums.
        knots: Each column's training values in order, or evenly spaced ones of them.
    """

    kind: Kind
    total: float | None = None
    knots: Any = None

    @classmethod
    def of(cls, kind: Kind, x: Matrix, name: str) -> "Preparation":
        """Learn a preparation from a view's training rows. `name` is for errors."""
        if kind == "log":
            return cls(kind)
        if kind == "counts":
            totals = row_totals(x)
            positive = totals[totals > 0]
            return cls(kind, total=float(np.median(positive)) if len(positive) else 1.0)
        if sparse.issparse(x):
            raise InputError(f'{name} is sparse, and its ranks would not be; pass an array, or prepare it by "log"')
        count = min(len(x), _MOST_KNOTS)
        midpoints = (2 * np.arange(count) + 1) * len(x) // (2 * count)  # of that many equal shares of the rows
        return cls(kind, knots=np.sort(np.asarray(x), axis=0)[midpoints])

    def __call__(self, x: Matrix, name: str) -> Matrix:
        """Return the rows prepared. `name` is for errors."""
        if self.kind == "ranks":
            return _ranks(x.toarray() if sparse.issparse(x) else x, self.knots)
        if not is_traced(x):
            lowest = _lowest(x.data if sparse.issparse(x) else x)
            if lowest < 0:
                raise InputError(
                    f'{name} holds {float(lowest):g}, and "{self.kind}" needs values of 0 or more; pass the raw '
                    "values, or leave this view out of prepare= (--prepare)"
                )
        return _sparse_logs(x, self.total) if sparse.issparse(x) else _logs(x, self.total)

    # A tuple's own comparisons and hash would fail on the array of knots.
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Preparation):
            return False
        return self.kind == other.kind and self.total == other.total and np.array_equal(self.knots, other.knots)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.kind, self.total))


def kinds_of(prepare: Prepare, n_views: int) -> list[Kind | None]:
    """Return the kind of preparation of each view, from the argument `prepare`."""
    kinds: list[Any] = list(prepare) if isinstance(prepare, tuple | list) else [prepare] * n_views
    if len(kinds) != n_views:
        raise InputError(f"prepare={brief(prepare)} is not valid; give one way, or one for each of the {n_views} views")
    for kind in kinds:
        require_choice("prepare", kind, (*get_args(Kind), None))
    return kinds


def row_totals(x: Matrix) -> np.ndarray:
    """Return the sum of each row, on the host and in float64."""
    return np.asarray(jax.device_get(x).sum(1, dtype=np.float64))


@formula()
def _lowest(values: Dense) -> Any:
    return values.min(initial=0)


@formula()
def _logs(x: Dense, total: float | None) -> Dense:
    """Return log(1 + x), after scaling each row to the `total` if there is one."""
    if total is not None:
        x = x * (total / nonzero(x.sum(1, keepdims=True)))
    return namespace(x).log1p(x)


def _sparse_logs(x: sparse.csr_array, total: float | None) -> sparse.csr_array:
    """Do as `_logs` does, to the non-zeros alone."""
    values = x.data
    if total is not None:
        scales = total / nonzero(row_totals(x))
        values = values * np.repeat(scales, np.diff(x.indptr)).astype(x.dtype)
    return sparse.csr_array((np.log1p(values), x.indices, x.indptr), x.shape)


@formula()
def _ranks(x: Dense, knots: Dense) -> Dense:
    """Return for each value the share of its column's knots that lie below it, with ties counted as half."""
    xp = namespace(x)

    def twice_the_rank(values: Vector, column_knots: Vector) -> Vector:
        return xp.searchsorted(column_knots, values, "left") + xp.searchsorted(column_knots, values, "right")

    knots = knots.astype(x.dtype)  # so that a tie stays one
    if xp is np:
        doubled: Dense = np.column_stack(list(map(twice_the_rank, x.T, knots.T)))
    else:
        doubled = jax.vmap(twice_the_rank, in_axes=1, out_axes=1)(x, knots)
    return doubled.astype(x.dtype) / (2 * len(knots))
