"""CCA, partial CCA and generalised CCA as pure functions, for use under jit, vmap and grad."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcca import stats
from jaxcca._core.arrays import pure
from jaxcca._core.errors import InputError
from jaxcca.linear import _canonical as canonical
from jaxcca.stats.dead_columns import LEAST_WIDTH, faint, ranges, stands_out
from jaxcca.stats.sums import blocks_of, nonzero, standardizer


class Canonical(NamedTuple):
    """The result of `cca` and `pcca`.

    Attributes:
        correlations: Of the scores, in descending order; with a ridge, in the order of its objective.
        x_weights: Columns × components. The scores `center(x) @ x_weights` have variance 1.
        y_weights: The same for y.
        ranks: Of x and of y. Components beyond the smaller come last, and are zero.
    """

    correlations: Array
    x_weights: Array
    y_weights: Array
    ranks: Array


@pure("n_components", offset_free=("x", "y"))
def cca(x: ArrayLike, y: ArrayLike, n_components: int, ridge: ArrayLike = 0.0) -> Canonical:
    """The SVD of Σ_xx^(-1/2) Σ_xy Σ_yy^(-1/2) (Hotelling 1936).

    Args:
        x: Rows × columns.
        y: The same rows.
        n_components: At most the columns of the narrower view.
        ridge: Added to the diagonal of each view's correlation matrix.

    Returns:
        The correlations and weights. Each component's sign makes its largest standardised weight on x positive.

    >>> round(cca(jnp.array([1, 2, 3, 4]), jnp.array([1, 3, 2, 4]), 1).correlations.item(), 3)
    0.8
    """
    x, y = stats.center(x), stats.center(y)
    if len(x) != len(y):
        raise InputError(f"x has {len(x)} rows and y has {len(y)}; each row must be one sample of both")
    _require_width(n_components, (x, y))
    x, y = x * _alive(x, y), y * _alive(y, x)
    (wx, x_rank), (wy, y_rank) = stats.whitener(x, ridge), stats.whitener(y, ridge)
    blocks = blocks_of([x @ wx, y @ wy])
    u, v = canonical.unit_variance(blocks, canonical.cca(blocks[0][1], n_components, jnp.minimum(x_rank, y_rank))[0])
    rho, a, b = canonical.correlations(blocks, (u, v), [(0, 1)]), wx @ u, wy @ v
    (a, b), rho = canonical.arrange((a, b), rho, a / nonzero(standardizer(x).weights)[:, None], ridge)
    return Canonical(rho, a, b, jnp.stack([x_rank, y_rank]))


@pure("n_components", offset_free=("x", "y", "given"))
def pcca(x: ArrayLike, y: ArrayLike, given: ArrayLike, n_components: int, ridge: ArrayLike = 0.0) -> Canonical:
    """CCA of what is left of x and y after a linear regression on Z (Rao 1969).

    Args:
        x: Rows × columns.
        y: The same rows.
        given: Z, for those rows.
        n_components: At most the columns of the narrower view.
        ridge: As in `cca`. It does not apply to Z.

    Returns:
        The correlations given Z, and the weights on the residuals.
    """
    return cca(stats.residuals(x, given), stats.residuals(y, given), n_components, ridge)


@pure("n_components", "pairs", offset_free=("views",))
def gcca(
    views: Sequence[ArrayLike],
    n_components: int,
    ridge: ArrayLike = 0.0,
    *,
    present: ArrayLike | None = None,
    pairs: tuple[tuple[int, int], ...] | None = None,
) -> tuple[Array, ...]:
    """Scores with the greatest sum of covariances between pairs of views (Horst 1961).

    Args:
        views: Two or more, each rows × columns.
        n_components: At most the columns of the narrowest view.
        ridge: As in `cca`.
        present: Rows × views, and false where a row lacks a view.
        pairs: The pairs of views that count; by default all.

    Returns:
        Each view's weights, columns × components, for scores of variance 1. Those beyond the least rank are zero.
    """
    masks = jnp.ones((len(views), *jnp.shape(views[0])[:1]), bool) if present is None else jnp.asarray(present).T > 0
    centred = [
        stats.center(x) if present is None else stats.center(jnp.where(has, jnp.asarray(x).T, 0).T, has) * has[:, None]
        for x, has in zip(views, masks, strict=True)
    ]
    _require_width(n_components, centred)
    centred = [x * _alive(x, jnp.hstack(centred[:i] + centred[i + 1 :])) for i, x in enumerate(centred)]
    roots, ranks = zip(*(stats.whitener(x, ridge) for x in centred), strict=True)
    blocks = blocks_of(list(map(jnp.matmul, centred, roots)))
    links = canonical.links_of(pairs or list(itertools.combinations(range(len(views)), 2)), len(views))
    # With a ridge, the derivative of the weights passes through the null directions too, so none is left out.
    found = canonical.gcca(blocks, n_components, links, list(map(len, roots)))
    real = jnp.arange(n_components) < jnp.stack(ranks).min()
    return tuple(
        root @ w * ((has.sum() - 1) / (len(has) - 1)).astype(w.dtype) ** 0.5
        for root, w, has in zip(roots, canonical.unit_variance(blocks, [w * real for w in found]), masks, strict=True)
    )


def _alive(x: Array, other: Array) -> Array:
    """False for an embedding's dead columns."""
    if x.shape[1] < LEAST_WIDTH:
        return jnp.ones(x.shape[1], bool)
    x, other = lax.stop_gradient((x, other))
    suspects, other = faint(ranges(x)), other * ~faint(ranges(other))
    return lax.cond(suspects.any(), lambda: ~suspects | stands_out(x, other), lambda: ~suspects)


def _require_width(n_components: int, views: Sequence[Array]) -> None:
    if not 1 <= n_components <= (limit := min(x.shape[1] for x in views)):
        raise InputError(f"n_components={n_components} is out of range; use 1 to {limit}, the narrowest view")
