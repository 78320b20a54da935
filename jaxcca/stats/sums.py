"""Means, scales, covariances and correlations. `weights` are frequencies, one for each row, or None for all 1."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import constant, formula, namespace
from jaxcca._core.batch import MIN_PAIRED, Rows
from jaxcca._core.types import Matrix, Pair
from jaxcca.stats.affine import Affine, row_chunks

Blocks = list[list[Any]]  # the covariance of view i with view j


class Moments(NamedTuple):
    """A summary of some rows.

    Attributes:
        weight: Their total weight, which is their number if they have none.
        mean: Of each column.
        covariance: Divided by `weight`.
    """

    weight: Any
    mean: Any
    covariance: Any


class Sums(NamedTuple):
    """Of rows measured from some origin. Those of several chunks add up."""

    weight: Any
    rows: Any
    products: Any

    @classmethod
    def of(cls, shifted: Any, weights: Any = None) -> "Sums":
        each = namespace(shifted).ones(len(shifted), shifted.dtype) if weights is None else weights
        if weights is not None and namespace(shifted, weights) is np:  # a matrix times itself takes half the time
            rooted = weighted(shifted, np.sqrt(weights))
            return cls(weights.sum(), weights @ shifted, rooted.T @ rooted)
        return cls(total(shifted, weights), each @ shifted, weighted(shifted, weights).T @ shifted)

    def moments(self, origin: Any = 0) -> Moments:
        shift = self.rows / nonzero(self.weight)
        covariance = self.products / nonzero(self.weight)
        covariance -= shift[:, None] * shift  # in place on the host
        return Moments(self.weight, origin + shift, covariance)


def nonzero(x: Any) -> Any:
    """1 in place of 0, for a divisor whose quotient is 0 or is not used."""
    return x + (x == 0)


def total(x: Matrix, weights: Any) -> Any:
    return x.shape[0] if weights is None else weights.sum()


def weighted(x: Any, weights: Any) -> Any:
    return x if weights is None else x * weights[:, None]


@formula()
def column_means(x: Matrix, weights: Any = None) -> Any:
    if weights is None and not sparse.issparse(x):
        return x.mean(0, dtype=float)
    weights = np.ones(x.shape[0]) if weights is None else weights
    return x.T @ weights / nonzero(weights.sum())


def center(x: Any, weights: Any = None) -> tuple[Any, Any]:
    """The mean, and x less it. Measuring from a row keeps an offset out of the sum, and makes a constant exactly 0."""
    origin = constant(x[0 if weights is None else weights.argmax()])
    shift = weighted(x - origin, weights).sum(0) / nonzero(total(x, weights))
    return origin + shift, x - origin - shift


def covariance(x: Any, y: Any, weights: Any = None, ddof: Any = 1) -> Any:
    """Of centred rows."""
    return weighted(x, weights).T @ y / (total(x, weights) - ddof)


def blocks_of(views: Sequence[Any], weights: Any = None) -> Blocks:
    """Of centred views."""
    upper = {(i, j): covariance(x, y, weights) for i, x in enumerate(views) for j, y in enumerate(views) if i <= j}
    return [[upper[i, j] if i <= j else upper[j, i].T for j in range(len(views))] for i in range(len(views))]


def inverse_sqrt(variance: Any, floor: Any = 0) -> Any:
    """0 up to the floor, with a finite derivative there. NaN stays NaN."""
    xp, null = namespace(variance), variance <= floor
    return xp.where(null, 0, 1 / xp.sqrt(xp.where(null, 1, variance)))


@formula()
def standardizer(x: Matrix, weights: Any = None) -> Affine:
    """The map to mean 0 and variance 1. A constant column maps to 0."""
    xp, mean = namespace(x, weights), column_means(x, weights)
    low, high = (constant(extreme.astype(mean.dtype)) for extreme in (x.min(0), x.max(0)))
    # Values a few float64 roundings apart, such as 0.1 + 0.2 and 0.3, are one constant.
    fixed = high - low <= 4 * np.finfo(np.float64).eps * xp.maximum(abs(low), abs(high))
    span = xp.where(fixed, 1, high - low)  # dividing first keeps the squares in range
    squares = sum(
        weighted(xp.square((x[rows] - mean) / span), None if weights is None else weights[rows]).sum(0)
        for rows in row_chunks(x)
    )
    return Affine(mean, inverse_sqrt(xp.where(fixed, 0, squares) / nonzero(total(x, weights) - 1), 1e-30) / span)


@formula()
def correlation(x: Any, y: Any, weights: Any = None) -> Any:
    """Of each column of x with the same column of y; 0 where either is constant."""
    f, g = (standardizer(v, weights)(v) for v in (x, y))
    return weighted(f * g, weights).sum(0) / nonzero(total(x, weights) - 1)


@formula("pairs")
def mean_correlations(scores: Rows, pairs: tuple[Pair, ...]) -> Any:
    """Each component's correlation on the rows that a pair of views has, averaged over the pairs."""
    counted = {(i, j): 1 * (scores.n_paired(i, j) >= MIN_PAIRED) for i, j in pairs if i != j}
    found = (correlation(scores.views[i], scores.views[j], scores.pair_weights(i, j)) for i, j in counted)
    return sum(count * rho for count, rho in zip(counted.values(), found, strict=True)) / sum(counted.values())
