"""CCA and generalised CCA of whitened views, and the scale, sign and order of their components."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcca import linalg
from jaxcca._core.arrays import constant, namespace
from jaxcca._core.types import Pair
from jaxcca.stats.sums import Blocks, inverse_sqrt


def cca(cross: Any, count: int, rank: Any) -> tuple[list[Any], Any]:
    """Each view's weights, and every singular value, from the SVD of Σ_xx^(-1/2) Σ_xy Σ_yy^(-1/2).

    `rank` is the smaller of the views'. Components beyond it are zero.
    """
    xp = namespace(cross)
    # A real direction that shares nothing must still come before the null ones.
    nudge = xp.finfo(cross.dtype).eps ** 0.8 * xp.maximum(constant(abs(cross).max()), 1e-20)
    real = xp.eye(*cross.shape, dtype=cross.dtype) * (xp.arange(cross.shape[1]) < rank)
    u, spectrum, v = linalg.leading_svd(cross + nudge * real, count)
    return [w * (xp.arange(w.shape[1]) < rank) for w in (u, v)], spectrum


def links_of(pairs: Sequence[Pair], n_views: int) -> tuple[tuple[float, ...], ...]:
    return tuple(tuple(float((i, j) in pairs or (j, i) in pairs) for j in range(n_views)) for i in range(n_views))


def gcca(white: Blocks, count: int, links: Any, ranks: Sequence[Any]) -> list[Any]:
    """Each view's weights, from the leading eigenvectors of the whitened covariances, times `links` of at most 1.

    Linking each view to itself too gives the shared-target form. Coordinates beyond a view's rank are never used.
    """
    xp, views = namespace(white), range(len(white))
    matrix = xp.block([[links[i][j] * white[i][j] for j in views] for i in views])
    real = xp.concatenate([xp.arange(len(white[i][i])) < ranks[i] for i in views])
    # The shift makes the real directions positive, and leaves the null ones at 0.
    vectors = linalg.leading_eigenvectors(matrix + len(white) * xp.diag(real.astype(matrix.dtype)), count)
    return xp.split(vectors, np.cumsum([len(white[i][i]) for i in views])[:-1])


def in_order(blocks: Blocks) -> tuple[list[Any], Any]:
    """Weights that take from each of two views' columns what its earlier ones explain; and the correlations then."""
    xp, eye = namespace(blocks), np.eye(len(blocks[0][0]))
    a, b = (xp.linalg.inv(xp.linalg.cholesky(blocks[i][i] + 1e-9 * eye)).T for i in (0, 1))
    rho = (a * (blocks[0][1] @ b)).sum(0)
    return [a, xp.where(rho < 0, -b, b)], abs(rho).clip(max=1)


def unit_variance(blocks: Blocks, weights: Sequence[Any]) -> list[Any]:
    return [w * inverse_sqrt((w * (blocks[i][i] @ w)).sum(0)) for i, w in enumerate(weights)]


def correlations(blocks: Blocks, weights: Sequence[Any], pairs: Sequence[Pair]) -> Any:
    """Of scores of variance 1, averaged over the pairs."""
    each = [(weights[i] * (blocks[i][j] @ weights[j])).sum(0) for i, j in pairs if i != j]
    mean: Any = sum(each) / len(each)
    # Only rounding takes it past 1, and a plain clip would cut the gradient there.
    return mean - constant(mean - mean.clip(-1, 1))


def arrange(weights: Sequence[Any], rho: Any, standardized: Any, ridge: Any = 0) -> tuple[list[Any], Any]:
    """With the largest of the first view's `standardized` weights positive, and in descending order of correlation.

    With any `ridge` they stay in the order of the objective, since noise then often has the highest correlation.
    """
    xp, signs = namespace(rho, ridge), leading_signs(standardized)
    key = xp.where(xp.any(xp.asarray(ridge)), 0, -constant(rho).round(10))
    order = xp.argsort(xp.where(standardized.any(0), key, 2), stable=True)
    return [(w * signs)[:, order] for w in weights], rho[order]


def leading_signs(weights: Any) -> Any:
    """The sign of each column's largest entry. The first wins a near tie, so that rounding cannot."""
    size = abs(weights)
    leader = (size >= 0.999 * size.max(0, keepdims=True)).argmax(0)
    return 1 - 2 * (weights[leader, np.arange(weights.shape[1])] < 0).astype(weights.dtype)
