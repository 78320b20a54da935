"""Whitening that outliers cannot steer."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca import linalg
from jaxcca._core.arrays import is_traced, iterate, namespace, precise
from jaxcca._core.batch import Rows
from jaxcca._core.errors import require_count, require_range
from jaxcca._core.meshes import on_any_mesh
from jaxcca._core.types import Dense, Matrix, Scalar
from jaxcca.stats.affine import dense
from jaxcca.stats.dead_columns import without_faint
from jaxcca.stats.krylov import truncated_svd
from jaxcca.stats.sums import inverse_sqrt, standardizer
from jaxcca.stats.whitening import NULL
from jaxcca.transforms.transform import Clip, Rescale, Transform, as_matrix, require_finite

SAMPLE = 5000  # the rows that a transform is fitted on, however many there are
WIDTH = 512


class _Estimate(NamedTuple):
    """A round of Huber's estimate, in which a row counts as if it were no longer than `longest`."""

    axes: Dense
    longest: Any
    shrinkage: Dense
    moving: Any
    rounds: Any


def whiten(x: Any, *, ridge: Scalar | None = None, clip: bool = True, width: int = WIDTH) -> Transform:
    """Map rows to their standardised principal components, largest first, each with a variance of 1.

    It is fitted on at most 5,000 rows. Directions with no variance are left out; under jit or vmap they map to 0.

    Args:
        x: Rows × columns. The dead columns of an embedding in float32 are left out.
        ridge: Added to each variance. By default it grows with columns / rows, from nearly 0.
        clip: Bound each value at about four standard deviations, by a measure that 2% of outliers cannot move. Such a
            value may still be far out along a short axis, so the length of a whitened row is bounded too.
        width: The most components to keep.

    Returns:
        The transform.

    >>> x = np.random.default_rng(0).normal(size=(1000, 2)) @ [[1, 5], [0, 1]]
    >>> np.cov(whiten(x)(x).T).round(1) + 0
    array([[1., 0.],
           [0., 1.]])
    """
    x = as_matrix(x)
    require_count("width", width)
    require_range("ridge", ridge := default_ridge(*x.shape) if ridge is None else ridge, 0)
    sample = _sample(x)
    if is_traced(sample, ridge):
        return _whiten(jax.numpy.asarray(sample), ridge, clip, width)
    require_finite(sample := np.asarray(sample))
    return _whiten(sample, ridge, clip, width)


@functools.partial(on_any_mesh, by_row=False)
def _sample(x: Matrix) -> Dense:
    return without_faint(dense(Rows((x,)).sample(SAMPLE).views[0]))


def default_ridge(rows: int, columns: int) -> float:
    """It matters only where columns are many for the rows. Elsewhere a signal may have little variance."""
    return columns / rows * min(1, 10 * columns / rows)


@precise
@functools.partial(on_any_mesh, by_row=False)
def _whiten(x: Dense, ridge: Scalar, clip: bool, width: int) -> Transform:
    xp, x = namespace(x), x.astype(float)
    low, high = xp.quantile(x, np.array([0.02, 0.98]), axis=0)
    margin = xp.where(clip & (high > low), (high - low) / 2, np.inf)  # a column that is seldom set has no outliers
    bounds = Clip(low - margin, high + margin)
    scaler = standardizer(x := bounds(x))
    standard = scaler(x)

    def refine(old: _Estimate) -> _Estimate:
        axes = _white_axes(old.shrinkage * standard / (len(x) - 1) ** 0.5, ridge, width)
        lengths = xp.linalg.norm(standard @ axes, axis=1, keepdims=True)
        longest = 1.5 * xp.median(lengths) + 3
        shrinkage = longest / xp.maximum(lengths, longest)
        return _Estimate(axes, longest, shrinkage, (shrinkage <= 0.7 * old.shrinkage).any(), old.rounds + 1)

    first = refine(_Estimate(x, 0, xp.ones((len(x), 1)), True, 0))
    if not clip:
        return Transform((scaler.then(first.axes),))
    last = iterate(lambda estimate: estimate.moving & (estimate.rounds < 4), refine, first)
    return Transform((bounds, scaler.then(last.axes), Rescale(last.longest, last.longest)))


def _white_axes(x: Dense, ridge: Scalar, width: int) -> Dense:
    xp = namespace(x)
    if xp is np and min(x.shape) > 2 * width:
        _, values, axes = truncated_svd(np.asarray(x).dot, np.asarray(x).T.dot, x.shape[1], width)
        variances = values**2
    elif len(x) < x.shape[1]:
        _, values, axes = linalg.leading_svd(x, len(x))
        variances = values**2
    else:
        variances, axes = (part[..., ::-1] for part in linalg.eigh(x.T @ x))
    null = NULL if x.dtype == np.float64 else 1e-6 * variances[0]
    count = min(max((variances > null).sum(), 1), width) if xp is np else width
    axes, variances = axes[:, :count], variances[:count]
    return axes * inverse_sqrt(variances + ridge) * (variances > null)
