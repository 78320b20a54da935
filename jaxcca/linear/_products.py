"""The views' covariances given Z, known only through their products. Each product is one pass over chunks of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.types import Dense, Matrix, Scalar, Vector
from jaxcca.encoders.sparse_rows import is_packed
from jaxcca.stats.affine import dense
from jaxcca.stats.scatter import Standardized, frame_of, standardized
from jaxcca.stats.sums import Blocks, Sums, nonzero, weighted
from jaxcca.stats.whitening import NULL, whitener

_FRAME_ROWS = 33


def is_sparse(x: Matrix) -> bool:
    return sparse.issparse(x) or is_packed(x)


class Chunk(NamedTuple):
    """Some rows, measured in their `Frame`. The regressors are a constant and then Z."""

    views: tuple[Matrix, ...]
    regressors: Dense
    weights: Vector | None


Total = Callable[[Callable[[Chunk], Any]], Any]  # makes one pass, and adds up what the function gives for each chunk


class Frame(NamedTuple):
    """A typical row and typical units, for each view and then Z. They keep offsets and extreme units out of float32.

    A sparse view has an origin of 0, and one unit for all its columns.
    """

    origins: list[Any]
    per_units: list[Any]

    @classmethod
    def of(cls, sample: Rows, centre: bool = True) -> "Frame":
        frames = [_frame_of_sparse(x) if is_sparse(x) else frame_of([x[:_FRAME_ROWS]]) for x in sample.matrices]
        return cls([origin if centre else 0.0 for origin, _ in frames], [per_unit for _, per_unit in frames])

    @formula("dtype")
    def chunk(self, rows: Rows, dtype: Any) -> Chunk:
        xp, count = namespace(self, rows), len(rows.views)
        views = tuple(_measured(*parts, dtype) for parts in zip(rows.views, self.origins, self.per_units, strict=False))
        regressors = xp.ones((rows.size, 1))
        if rows.given is not None:
            regressors = xp.hstack([regressors, (rows.given - self.origins[count]) * self.per_units[count]])
        return Chunk(views, regressors, rows.weights)


class Covariances(NamedTuple):
    """What one pass finds of the columns, by which later passes take the means and Z off the scores.

    Attributes:
        dof: The total weight, less 1.
        given: The moments of Z.
        to_white: Maps the regressors to uncorrelated columns of variance 1. The first of those is the constant.
        explained: Each view's covariance with those columns.
        variances: Of each view's columns given Z; 0 for a column that is constant then.
        scales: Each view's columns are multiplied by these. They start as 1.
    """

    dof: Scalar
    given: Standardized | None
    to_white: Dense
    explained: list[Dense]
    variances: list[Vector]
    scales: list[Vector]

    @classmethod
    def of(cls, total: Total, frame: Frame, centre: bool = True) -> "Covariances":
        """Without `centre`, these are the raw second moments."""
        return _covariances(total(_first_sums), frame, centre)

    def products(self, total: Total, directions: list[Dense]) -> Blocks:
        """Return Σᵢⱼ times the directions of view j, for every i and j."""
        sums = total(functools.partial(_chunk_products, *_score_maps(self, directions)))
        return _conditioned(self, sums, tuple(x.shape[1] for x in directions))

    def matrix(self, total: Total, i: int, j: int) -> Dense:
        """Form Σᵢⱼ after all."""
        return _matrix(self, total(functools.partial(_chunk_gram, i=i, j=j)), i, j)


@formula()
def _frame_of_sparse(x: Matrix) -> tuple[float, Scalar]:
    values = x.values if is_packed(x) else x.data
    return 0.0, 1 / nonzero(abs(values).max(initial=0).astype(float))


def _measured(x: Matrix, origin: Any, per_unit: Any, dtype: Any) -> Matrix:
    if is_sparse(x):
        return _with_values(x, lambda values: (values * per_unit).astype(dtype))
    if namespace(x, origin) is np:  # which spares a copy
        return np.multiply(x - origin, per_unit, out=np.empty(x.shape, dtype))
    return ((x - origin) * per_unit).astype(dtype)


def _with_values(x: Matrix, function: Callable[[Dense], Dense]) -> Matrix:
    """Apply a function that keeps 0 at 0 to every cell."""
    if is_packed(x):
        return x.replace(values=function(x.values), transposed=x.transposed and _with_values(x.transposed, function))
    return type(x)((function(x.data), x.indices, x.indptr), x.shape) if sparse.issparse(x) else function(x)


def _times(x: Matrix, other: Dense) -> Dense:
    return x.times(other) if is_packed(x) else x @ other


def _transposed_times(x: Matrix, other: Dense) -> Dense:
    if is_packed(x):
        return x.transposed_times(other)
    return x.T @ other if sparse.issparse(x) else (other.T @ x).T  # BLAS is faster with the narrow side first


@formula()
def _first_sums(chunk: Chunk) -> tuple[Dense, list[Dense], list[Vector]]:
    """Return the regressors' products with themselves and with each view, and each view's squares.

    Dense columns are measured from a typical row, so without Z little cancels, and their own precision serves.
    """
    regressors, crosses, squares = weighted(chunk.regressors, chunk.weights), [], []
    for x in chunk.views:
        if not is_sparse(x) and regressors.shape[1] == 1 and namespace(chunk) is np:
            weights = regressors.astype(x.dtype)
            crosses.append(_transposed_times(x, weights).astype(float))
            squares.append((weights[:, 0] @ (x * x)).astype(float))
            continue
        x = _with_values(x, lambda values: values.astype(float))
        crosses.append(_transposed_times(x, regressors))
        squares.append(_transposed_times(_with_values(x, lambda values: values * values), regressors[:, :1])[:, 0])
    return regressors.T @ chunk.regressors, crosses, squares


@formula("centre")
def _covariances(sums: tuple[Dense, list[Dense], list[Vector]], frame: Frame, centre: bool) -> Covariances:
    (gram, crosses, squares), xp = sums, namespace(sums)
    size, given = gram[0, 0], None
    to_white = xp.eye(len(gram), 1) * xp.sqrt((size - 1) / size) * centre
    if len(gram) > 1:
        given = standardized(Sums(size, gram[0, 1:], gram[1:, 1:]), frame.origins[-1], frame.per_units[-1])
        root = (given.scale / frame.per_units[-1])[:, None] * whitener(given.correlation).matrix
        to_white = xp.hstack([to_white, xp.vstack([-gram[:1, 1:] / size @ root, root])])
    explained, variances = [cross @ to_white / (size - 1) for cross in crosses], []
    for view, own in enumerate(explained):
        raw = squares[view] / (size - 1)
        # Values a few roundings apart are one constant; so is what cancellation leaves, or Z determines.
        rounding = (4e-16 * frame.origins[view] * frame.per_units[view]) ** 2 + 1e-13 * raw
        rest = raw - xp.square(own).sum(1)
        variances.append(rest * (rest > rounding + NULL * (raw - own[:, 0] ** 2)))
    return Covariances(size - 1, given, to_white, explained, variances, [xp.ones_like(own) for own in variances])


@formula()
def _score_maps(covariances: Covariances, directions: list[Dense]) -> tuple[list[Dense], Dense]:
    """Return each view's weights on its columns, and the slopes of all the scores on the regressors."""
    each = zip(covariances.scales, directions, strict=True)
    weights = [scale.astype(x.dtype)[:, None] * x for scale, x in each]
    explained = [own.T @ w for own, w in zip(covariances.explained, weights, strict=True)]
    return weights, covariances.to_white @ namespace(weights).hstack(explained)


@formula()
def _chunk_products(weights: list[Dense], slopes: Dense, chunk: Chunk) -> tuple[list[Dense], Dense]:
    """Return the products of the residual scores with each view, and with the regressors.

    With one regressor, NumPy's `dot` is several times as fast as its `@`.
    """
    xp = namespace(weights, chunk)
    scores = xp.hstack([_times(x, w) for x, w in zip(chunk.views, weights, strict=True) if w.size])
    scores = weighted(scores - xp.dot(chunk.regressors, slopes), chunk.weights).astype(scores.dtype)
    return [_transposed_times(x, scores) for x in chunk.views], chunk.regressors.T @ scores


@formula("widths")
def _conditioned(covariances: Covariances, sums: tuple[list[Dense], Dense], widths: Sequence[int]) -> Blocks:
    """Rounding leaves a little of the means in the scores, which a large mean would multiply. So it comes off again."""
    (products, left_over), xp = sums, namespace(sums)
    left_over, blocks = covariances.to_white.T @ left_over, []
    for product, explained, scale in zip(products, covariances.explained, covariances.scales, strict=True):
        product = product - xp.dot(explained.astype(product.dtype), left_over.astype(product.dtype))
        product *= (scale / covariances.dof).astype(product.dtype)[:, None]
        blocks.append(xp.split(product, np.cumsum(widths)[:-1], axis=1))
    return blocks


@formula("i", "j")
def _chunk_gram(chunk: Chunk, i: int, j: int) -> Dense:
    x, y = (x.folded(x.width) if is_packed(x) else x for x in (chunk.views[i], chunk.views[j]))
    return dense(x.T @ weighted(y, chunk.weights))


@formula("i", "j")
def _matrix(covariances: Covariances, products: Dense, i: int, j: int) -> Dense:
    explained, scales, xp = covariances.explained, covariances.scales, namespace(covariances, products)
    matrix = products / covariances.dof
    matrix -= xp.dot(explained[i], explained[j].T)  # in place on the host
    matrix *= scales[i][:, None]
    matrix *= scales[j]
    return matrix
