"""Functions of Z's columns and their products, as a fitted model holds them."""

import functools
from collections.abc import Iterable

import numpy as np
from flax import struct

from jaxcca._core.arrays import namespace
from jaxcca._core.types import Dense, Matrix, Vector


@struct.dataclass
class Spline:
    """A function for each knot, which is 1 there and 0 at the others.

    `bends` holds their second derivatives at the knots, for a natural cubic spline. Past its ends that `runs_on` in a
    straight line, or else stays level. Without `bends` they are straight between the knots, and level past them.
    """

    knots: Vector
    bends: Dense | None = None
    runs_on: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def at_quantiles(cls, x: np.ndarray, dof: int, runs_on: bool = False) -> "Spline":
        """Return a natural cubic spline, as R's ns(x, df) does. A column with few values gets a knot at each."""
        knots = np.unique(x)
        if len(knots) > dof + 1:
            knots = np.unique(np.quantile(x, np.linspace(0, 1, dof + 1)))
        if len(knots) == 1:
            return cls(knots + np.array([0.0, 1.0]))
        # The slopes must agree at each inner knot (Green and Silverman 1994, theorem 2.1).
        gaps = np.diff(knots)
        kinks = np.diff(np.diff(np.eye(len(knots)), axis=0) / gaps[:, None], axis=0)
        coupling = np.diag(gaps[:-1] + gaps[1:]) / 3
        if len(knots) > 3:
            coupling += (np.diag(gaps[1:-1], 1) + np.diag(gaps[1:-1], -1)) / 6
        return cls(knots, np.pad(np.linalg.solve(coupling, kinks), ((1, 1), (0, 0))), runs_on)

    def __call__(self, x: Vector) -> Dense:
        xp = namespace(self, x)
        knots, one = xp.asarray(self.knots), xp.eye(len(self.knots), dtype=x.dtype)
        left = (x[:, None] > knots[1:-1]).sum(1) if xp is not np else np.searchsorted(knots[1:-1], x)
        step = (knots[left + 1] - knots[left])[:, None]
        along = (x - knots[left])[:, None] / step
        t = along.clip(0, 1)
        along = along if self.runs_on and self.bends is not None else t
        line = (1 - along) * one[left] + along * one[left + 1]
        if self.bends is None:
            return line
        # How much the bend at either end of the interval adds, with its slope carried past the last knot.
        of_left = (1 - t) ** 3 - (1 - t) + (along - t) * (1 - 3 * (1 - t) ** 2)
        of_right = t**3 - t + (along - t) * (3 * t**2 - 1)
        bends = xp.asarray(self.bends)
        return line + bends[left] * (of_left * step**2 / 6) + bends[left + 1] * (of_right * step**2 / 6)


@struct.dataclass
class Levels:
    """An indicator for each of a column's standardised `values`. The `codes` are those values in Z's own units."""

    values: Vector
    codes: Vector

    def __call__(self, x: Vector) -> Dense:
        xp = namespace(self, x)
        tolerance = xp.min(xp.diff(self.values), initial=1.0) / 4
        return (abs(x[:, None] - self.values) < tolerance).astype(x.dtype)


@struct.dataclass
class Factor:
    """Functions of z @ `weights`; or with no `spline`, the columns of z @ `weights` + `offset`, such as indicators."""

    weights: Dense
    offset: Vector
    spline: Spline | Levels | None = None

    def __call__(self, z: Dense) -> Matrix:
        x = z @ self.weights + self.offset
        return x if self.spline is None else self.spline(x[:, 0])


def products(functions: Iterable[Dense]) -> Dense:
    """Return every product of one column from each."""
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), functions)


def design(term: tuple[Factor, ...], z: Dense) -> Dense:
    return products(factor(z) for factor in term)


@struct.dataclass
class Terms:
    """z -> [its `kept` columns, Σ design(term, z) @ values - mean]. Terms that a search found have `names`."""

    kept: tuple[int, ...] = struct.field(pytree_node=False)
    terms: tuple[tuple[Factor, ...], ...]
    values: tuple[Dense, ...]
    mean: Vector
    names: tuple[str, ...] = struct.field(pytree_node=False, default=())

    def __call__(self, z: Dense) -> Dense:
        def features(rows: Dense) -> Dense:
            linear = rows[:, np.array(self.kept, int)]
            if not self.terms:
                return linear
            predictions = sum(design(term, rows) @ values for term, values in zip(self.terms, self.values, strict=True))
            return xp.hstack([linear, predictions - self.mean])

        xp = namespace(self, z)
        return features(z) if xp is not np else np.vstack([features(z[i : i + 8192]) for i in range(0, len(z), 8192)])
