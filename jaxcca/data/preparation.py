"""Counts, logs and ranks: what `prepare=` does to a view as it is read, in `fit` and ever after."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import formula, is_traced, namespace
from jaxcca._core.errors import InputError, brief, require_choice
from jaxcca._core.types import Dense, Matrix, Vector
from jaxcca.stats.sums import nonzero

Kind = Literal["counts", "log", "ranks"]
Prepare = Kind | Sequence[Kind | None] | None

_MOST_KNOTS = 1000  # of a column's ranks


class Preparation(NamedTuple):
    """It is part of a schema, which jit compares.

    Attributes:
        kind: "counts" scales each row to the `total`, and takes log(1 + x). "log" only takes that. "ranks" gives the
            share of a column's `knots` that lie below a value, with ties counted as half.
        total: The median of the training rows' sums.
        knots: Each column's training values in order, or evenly spaced ones of them.
    """

    kind: Kind
    total: float | None = None
    knots: np.ndarray | None = None

    @classmethod
    def of(cls, kind: Kind, x: Matrix, name: str) -> "Preparation":
        if kind == "counts":
            return cls.of_totals(row_totals(x))
        if kind == "log":
            return cls(kind)
        if sparse.issparse(x):
            raise InputError(f'{name} is sparse, and its ranks would not be; pass an array, or prepare it by "log"')
        count = min(len(x), _MOST_KNOTS)
        return cls(kind, knots=np.sort(np.asarray(x), axis=0)[(2 * np.arange(count) + 1) * len(x) // (2 * count)])

    @classmethod
    def of_totals(cls, totals: Vector) -> "Preparation":
        return cls("counts", float(np.median(totals[totals > 0])) if (totals > 0).any() else 1.0)

    def __call__(self, x: Matrix, name: str) -> Matrix:
        if self.knots is not None:
            return _ranks(x.toarray() if sparse.issparse(x) else x, self.knots)
        if not is_traced(x) and (lowest := _lowest(x.data if sparse.issparse(x) else x)) < 0:
            raise InputError(
                f'{name} holds {float(lowest):g}, and "{self.kind}" needs values of 0 or more; pass the raw values, '
                "or leave this view out of prepare= (--prepare)"
            )
        if not sparse.issparse(x):
            return _logs(x, self.total)
        values = x.data
        if self.total is not None:
            values = values * np.repeat(self.total / nonzero(row_totals(x)), np.diff(x.indptr)).astype(x.dtype)
        return sparse.csr_array((np.log1p(values), x.indices, x.indptr), x.shape)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Preparation) and self[:2] == other[:2] and np.array_equal(self.knots, other.knots)  # type: ignore[arg-type]

    def __ne__(self, other: Any) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self[:2])


def kinds_of(prepare: Prepare, n_views: int) -> list[Kind | None]:
    """Return one for each view."""
    kinds: list[Any] = list(prepare) if isinstance(prepare, tuple | list) else [prepare] * n_views
    if len(kinds) != n_views:
        raise InputError(f"prepare={brief(prepare)} is not valid; give one way, or one for each of the {n_views} views")
    for kind in kinds:
        require_choice("prepare", kind, (*get_args(Kind), None))
    return kinds


def row_totals(x: Matrix) -> np.ndarray:
    return np.asarray(jax.device_get(x).sum(1, dtype=np.float64))


@formula()
def _lowest(values: Dense) -> Any:
    return values.min(initial=0)


@formula()
def _logs(x: Dense, total: float | None) -> Dense:
    return namespace(x).log1p(x if total is None else x * (total / nonzero(x.sum(1, keepdims=True))))


@formula()
def _ranks(x: Dense, knots: Dense) -> Dense:
    xp = namespace(x)

    def of_column(values: Vector, ordered: Vector) -> Vector:
        return xp.searchsorted(ordered, values, "left") + xp.searchsorted(ordered, values, "right")

    knots = knots.astype(x.dtype)  # so that a tie stays one
    doubled = np.column_stack(list(map(of_column, x.T, knots.T))) if xp is np else jax.vmap(of_column, 1, 1)(x, knots)
    return doubled.astype(x.dtype) / (2 * len(knots))
