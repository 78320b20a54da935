"""Splines of Z's columns, and their products."""

import functools
from collections.abc import Sequence

import numpy as np
from flax import struct
from scipy.linalg import block_diag

from jaxcca._core.types import Dense, Matrix, Vector
from jaxcca._runtime.arrays import namespace


@struct.dataclass
class Spline:
    """A function for each knot, which is 1 there and 0 at the others.

    `bends` holds their second derivatives at the knots, for a natural cubic spline, which is linear beyond its ends.
    Without, they are straight between the knots, and constant beyond.
    """

    knots: Vector
    bends: Dense | None = None

    @classmethod
    def at_quantiles(cls, x: np.ndarray, intervals: int, cubic: bool = False) -> "Spline":
        """A column with few values gets a knot at each."""
        knots = np.unique(x)
        if len(knots) > intervals + 1:
            knots = np.unique(np.quantile(x, np.linspace(0, 1, intervals + 1)))
        if not cubic:
            return cls(knots)
        from scipy.interpolate import CubicSpline  # slow to import

        return cls(knots, CubicSpline(knots, np.eye(len(knots)), bc_type="natural")(knots, 2))

    def __call__(self, x: Vector) -> Dense:
        xp = namespace(self, x)
        knots, one = xp.asarray(self.knots), xp.eye(len(self.knots), dtype=x.dtype)
        left = (x[:, None] > knots[1:-1]).sum(1)
        step = (knots[left + 1] - knots[left])[:, None]
        along = (x - knots[left])[:, None] / step
        t = along.clip(0, 1)
        if self.bends is None:
            return (1 - t) * one[left] + t * one[left + 1]
        a, b = (xp.asarray(self.bends)[knot] * step**2 / 6 for knot in (left, left + 1))
        curve = a * ((1 - t) ** 3 - (1 - t)) + b * (t**3 - t)
        slope = a * (1 - 3 * (1 - t) ** 2) + b * (3 * t**2 - 1)
        return (1 - along) * one[left] + along * one[left + 1] + curve + (along - t) * slope


@struct.dataclass
class Factor:
    """A spline of z @ `weights`; or with no spline, the columns of z @ `weights` + `offset`, such as indicators."""

    weights: Dense
    offset: Vector
    spline: Spline | None = None

    def __call__(self, z: Dense) -> Matrix:
        x = z @ self.weights + self.offset
        return x if self.spline is None else self.spline(x[:, 0])


Term = tuple[Factor, ...]  # the products of its factors' functions


def design(term: Term, z: Dense) -> Matrix:
    functions = (factor(z) for factor in term)
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(z), -1), functions)


@struct.dataclass
class Terms:
    """z -> [its `kept` columns, Σ design(term, z) @ values - mean]."""

    kept: tuple[int, ...] = struct.field(pytree_node=False)
    terms: tuple[Term, ...]
    values: tuple[Dense, ...]
    mean: Vector

    @classmethod
    def natural(cls, z: np.ndarray, columns: Sequence[int], dof: int) -> "Terms":
        """Every column, and for some what else spans a natural cubic spline with knots at quantiles: R's ns(x, df)."""
        eye, splines = np.eye(z.shape[1]), [Spline.at_quantiles(z[:, j], dof, cubic=True) for j in columns]
        terms = tuple((Factor(eye[:, [j]], np.zeros(1), spline),) for j, spline in zip(columns, splines, strict=True))
        inner = [np.eye(len(spline.knots))[:, 1:-1] for spline in splines]  # the constant and line are there already
        values = np.split(block_diag(*inner), np.cumsum(list(map(len, inner)))[:-1])
        return cls(tuple(range(z.shape[1])), terms, tuple(values), np.zeros(1))

    def __call__(self, z: Dense) -> Dense:
        def features(rows: Dense) -> Dense:
            predictions = sum(design(term, rows) @ values for term, values in zip(self.terms, self.values, strict=True))
            return xp.hstack([rows[:, np.array(self.kept, int)], predictions - self.mean])

        xp = namespace(self, z)
        return features(z) if xp is not np else np.vstack([features(z[i : i + 8192]) for i in range(0, len(z), 8192)])
