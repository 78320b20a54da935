"""Orthonormal bases of columns on the host: of a regression's predictors, and of what those leave of a view."""

import numpy as np
from scipy import sparse

from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.sums import inverse_sqrt

_NULL = 1e-9  # of the sum of squares of a column of length 1
_WIDE = 256  # columns. The leading axes of more are found from a few products
_PASSES = 3


def indicators(codes: np.ndarray) -> sparse.csr_array:
    """Return rows × levels, with a 1 at each row's level. Its transpose sums the rows of each level."""
    return sparse.csr_array((np.ones(len(codes)), codes, np.arange(len(codes) + 1)))


def unit_columns(x: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Scale each column to length 1. One whose sum of squares is at most `least` becomes 0."""
    return x * inverse_sqrt(np.einsum("ij,ij->j", x, x), least)


def beside(x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the residuals of x from its regression on an orthonormal basis."""
    return x - basis @ (basis.T @ x)


def orthonormal(x: np.ndarray, least: float = _NULL) -> np.ndarray:
    """Return a basis of the columns, without the directions whose sum of squares is at most `least`."""
    values, vectors = np.linalg.eigh(x.T @ x)
    kept = values > least
    return x @ (vectors[:, kept] / np.sqrt(values[kept]))


def regressors(z: np.ndarray | None, rows: int) -> np.ndarray:
    """Return an orthonormal basis of a constant and the columns of z."""
    if z is not None and (levels := ManyLevels.of(z)):
        sizes = levels.sizes(None)
        marks = (indicators(levels.codes) / np.sqrt(sizes[: levels.codes.max() + 1])).toarray()
        return np.hstack([marks, orthonormal(unit_columns(levels.within(standard(z[:, levels.others]), None)))])
    constant = np.full((rows, 1), rows**-0.5)
    return constant if z is None else np.hstack([constant, orthonormal(standard(z))])


def standard(x: np.ndarray) -> np.ndarray:
    """Centre each column and scale it to length 1. Measuring from a row makes a constant column exactly 0."""
    shifted = x - x[0].astype(float)
    largest = np.maximum(shifted.max(0), -shifted.min(0))
    shifted /= np.maximum(largest, np.finfo(float).tiny)  # or the squares could overflow
    shifted -= shifted.mean(0)
    return unit_columns(shifted)


def principal_scores(x: np.ndarray, basis: np.ndarray, count: int) -> np.ndarray:
    """Project x on the `count` leading principal axes of its standardised residuals.

    The scores still hold the part that `basis` explains. They do not depend on the columns' units or order.
    """
    x = standard(x)
    if x.shape[1] <= count:
        return x
    rest = beside(x, basis)
    scale = inverse_sqrt(np.square(rest).sum(0), _NULL)
    x, rest = x * scale, rest * scale
    if x.shape[1] > _WIDE:  # subspace iteration (Halko, Martinsson and Tropp 2011)
        span = np.random.default_rng(0).normal(size=(len(x), 2 * count))
        for _ in range(_PASSES):
            axes = np.linalg.qr(rest.T @ span)[0]
            span = rest @ axes
        x, rest = x @ axes, span
    return x @ np.linalg.eigh(rest.T @ rest)[1][:, -count:]
