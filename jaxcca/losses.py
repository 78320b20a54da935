"""Losses on embeddings, for a `DeepModel` or a loop of your own. Each takes rows × components, and gives a scalar.

All work under jit, vmap and grad, on any mesh, with gradients that are finite at repeated eigenvalues.
"""

import itertools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import rsqrt, stop_gradient
from jax.typing import ArrayLike

from jaxcca import stats
from jaxcca._core.arrays import AxisName, precise, pure, summed
from jaxcca._core.errors import InputError, require_choice
from jaxcca.linalg import Whitening, as_float, inv_sqrt_newton, svd, whiten_each
from jaxcca.retrieval import similarity, unit_rows
from jaxcca.stats.covariances import as_tables, nonzero

__all__ = ["cca", "contrastive", "correlation", "eckart_young", "noi", "pcca", "ranking", "reconstruction", "sdl"]

Arrays = TypeVar("Arrays")  # any tree of arrays that have a row for each example

_ROTATION_RIDGE = 1e-6  # This keeps the rotation finite where a canonical correlation is 0.
# A column's variance is raised by this share of the mean variance, so that a nearly constant one is not blown up.
_VARIANCE_RIDGE = 1e-6
_LEAST_VARIANCE = 1e-20  # This serves when every column is constant.


@pure("axis_name", offset_free=("f", "g"))
def cca(f: ArrayLike, g: ArrayLike, ridge: ArrayLike | None = None, *, axis_name: AxisName = None) -> Array:
    """Return DCCA's loss (Andrew, Arora, Bilmes and Livescu 2013).

    Args:
        f: One view's embeddings. There must be more rows than columns.
        g: The other's.
        ridge: A share of each view's mean variance to add to its diagonal, such as 1e-4. With one, the loss takes
            matrix products alone, which suits accelerators. Without, it is exact at any scale and rank.
        axis_name: That of a `shard_map` or `vmap` which splits the rows. The result is then of all of them.

    Returns:
        Minus the sum of the canonical correlations: the singular values of Σ_ff^(-1/2) Σ_fg Σ_gg^(-1/2).

    >>> round(float(cca(jnp.array([1, 2, 3, 4]), jnp.array([1, 3, 2, 4]))), 3)
    -0.8
    """
    f, g = as_tables(f, g)
    if f.shape[1] < g.shape[1]:
        f, g = g, f
    rows = summed(len(f), axis_name)
    if rows <= f.shape[1]:
        raise InputError(
            f"a batch of {rows} rows cannot estimate {f.shape[1]} components; use more rows than that, or "
            "losses.noi with running covariances"
        )
    if ridge is not None:
        return -matched_correlations(f, g, ridge, axis_name).sum()

    def whitened(x: Array) -> Array:
        root, _ = stats.whitener(x, axis_name=axis_name)
        return stats.center(x, axis_name=axis_name) @ root

    _, correlations, _ = svd(stats.covariance(whitened(f), whitened(g), axis_name=axis_name))
    return -correlations.sum()


@precise
def matched_correlations(f: Array, g: Array, ridge: ArrayLike, axis_name: AxisName = None) -> Array:
    """Return each column's correlation, once both views are white and f is turned to match g.

    They add up to the sum of the canonical correlations, and take matrix products alone. f is the wider view.
    """
    f_root = inv_sqrt_newton(stats.covariance(f, axis_name=axis_name), ridge)
    g_root = inv_sqrt_newton(stats.covariance(g, axis_name=axis_name), ridge)
    white_cross = f_root @ stats.covariance(f, g, axis_name=axis_name) @ g_root
    # The sum is the largest tr(Rᵀ white_cross) over rotations R, so its gradient needs none through the best R.
    fixed = stop_gradient(white_cross)
    identity = jnp.eye(g.shape[1], dtype=fixed.dtype)
    rotation = fixed @ inv_sqrt_newton(fixed.T @ fixed + _ROTATION_RIDGE * identity)
    return (white_cross * rotation).sum(0)


def pcca(
    f: ArrayLike, g: ArrayLike, given: ArrayLike, ridge: ArrayLike | None = None, *, axis_name: AxisName = None
) -> Array:
    """Return `cca` of what a linear regression on Z, within the batch, leaves of each view.

    Args:
        f: One view's embeddings.
        g: The other's.
        given: Z, or features of it.
        ridge: As in `cca`.
        axis_name: As in `cca`.

    Returns:
        Minus the sum of the partial canonical correlations.
    """
    f, g = (stats.residuals(x, given, axis_name=axis_name) for x in (f, g))
    return cca(f, g, ridge, axis_name=axis_name)


@pure("whitening", "axis_name")
def noi(
    f: ArrayLike,
    g: ArrayLike,
    ff: ArrayLike | None = None,
    gg: ArrayLike | None = None,
    ridge: ArrayLike = 1e-4,
    whitening: Whitening = "newton",
    *,
    axis_name: AxisName = None,
) -> Array:
    """Regress each view on the other's whitened output, held fixed (Wang, Arora, Livescu and Srebro 2015).

    Args:
        f: One view's embeddings, centred if `ff` is given.
        g: The other's, of the same shape.
        ff: A running covariance of f. By default f is centred, and the batch's own is used.
        gg: The same for g.
        ridge: A share of each view's mean variance to add to its diagonal.
        whitening: As in `linalg.whiten`.
        axis_name: As in `cca`.

    Returns:
        The mean over rows of |f - Σ_gg^(-1/2) g|² + |g - Σ_ff^(-1/2) f|².
    """
    f, g = _alike(f, g)

    def with_covariance(x: Array, running: ArrayLike | None) -> tuple[Array, Array]:
        if running is not None:
            return x, as_float(running)
        return stats.center(x, axis_name=axis_name), stats.covariance(x, ddof=0, axis_name=axis_name)

    f, ff = with_covariance(f, ff)
    g, gg = with_covariance(g, gg)
    others, covariances, ridge = stop_gradient(((g, f), (gg, ff), ridge))
    f_target, g_target = whiten_each(others, covariances, ridge, whitening)
    return _mean_over_shards(mean_square(f - f_target) + mean_square(g - g_target), axis_name)


@pure("axis_name")
def eckart_young(*views: ArrayLike, axis_name: AxisName = None) -> Array:
    """Return the Eckart-Young loss (Chapman, Wells and Lawry Aguila 2024).

    It needs no whitening, and its gradient is unbiased at any batch size.

    Args:
        views: The embeddings of two views or more, of one shape, with at least 4 rows.
        axis_name: As in `cca`.

    Returns:
        -2 tr(C) + |V|², where C averages the covariances between views and V those within. Each half of the rows
        gives one factor of |V|². The minimum is minus the sum of the squared canonical correlations.
    """
    tables = _alike(*views)
    rows = summed(len(tables[0]), axis_name) if tables else 0
    if len(tables) < 2 or len(tables[0]) < 2 or rows < 4:
        raise InputError("eckart_young needs two views or more, as in eckart_young(f, g), and at least 4 rows")
    centred = [stats.center(x, axis_name=axis_name) for x in tables]
    pairs = list(itertools.combinations(centred, 2))
    products = sum((f * g).sum() for f, g in pairs)
    between = summed(products, axis_name) / len(pairs) / (rows - 1)

    def within(half: int) -> Array:
        return jnp.stack([stats.covariance(x[half::2], axis_name=axis_name) for x in tables]).mean(0)

    return (within(0) * within(1)).sum() - 2 * between


@pure("penalty", "axis_name")
def sdl(
    f: ArrayLike,
    g: ArrayLike,
    decorrelation: ArrayLike = 0.4,
    running: ArrayLike | None = None,
    penalty: str = "absolute",
    *,
    axis_name: AxisName = None,
) -> Array:
    """Return the views' distance, with a soft penalty in place of whitening (Chang, Xiang and Hospedales 2017).

    Args:
        f: One view's embeddings, with k columns.
        g: The other's, of the same shape.
        decorrelation: The penalty's weight, which is divided by √k.
        running: Running estimates of each view's own correlation matrix, 2 × k × k. They set the penalty's value
            and signs, and the batch carries the whole gradient. By default, the batch's own.
        penalty: "absolute" is the paper's |r| for each correlation r, which lets components repeat. "squared" is 2r².
        axis_name: As in `cca`.

    Returns:
        Half the mean of |f - g|² for standardised columns, plus the weighted penalty on those matrices' off-diagonals.
    """
    require_choice("penalty", penalty, ("absolute", "squared"))
    f, g = _alike(f, g)
    within = own_correlations(f, g, axis_name=axis_name)
    if running is not None:
        within += stop_gradient(running - within)
    overlap = off_diagonal(jnp.abs(within) if penalty == "absolute" else 2 * jnp.square(within))
    distance = mean_square(standardized(f, None, axis_name) - standardized(g, None, axis_name))
    return _mean_over_shards(distance, axis_name) / 2 + decorrelation / f.shape[1] ** 0.5 * overlap


@pure("axis_name")
def correlation(f: ArrayLike, g: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None) -> Array:
    """Return the term that aligns the views in a correlational network. Alone, it lets components repeat.

    Args:
        f: One view's embeddings.
        g: The other's, of the same shape.
        weights: A frequency for each row, such as 0 where a view is missing.
        axis_name: As in `cca`.

    Returns:
        Minus the mean correlation of matching columns.
    """
    f, g = (standardized(x, weights, axis_name) for x in _alike(f, g))
    return -_row_mean((f * g).mean(1), weights, axis_name)


@pure("axis_name")
def reconstruction(
    rebuilt: ArrayLike, x: ArrayLike, weights: ArrayLike | None = None, *, axis_name: AxisName = None
) -> Array:
    """Return a decoder's error.

    Args:
        rebuilt: The decoder's output.
        x: What it should be, with as many numbers in each row.
        weights: A frequency for each row.
        axis_name: As in `cca`.

    Returns:
        The mean squared error, over rows and columns.
    """
    flattened = [as_float(array).reshape(jnp.shape(array)[0], -1) for array in (rebuilt, x)]
    rebuilt, x = _alike(*flattened)
    return _row_mean(jnp.square(rebuilt - x).mean(1), weights, axis_name)


@pure("method", "axis_name")
def ranking(
    f: ArrayLike,
    g: ArrayLike,
    margin: ArrayLike = 0.2,
    method: str = "cosine",
    weights: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
) -> Array:
    """Ask each row's partner to beat the rest of the batch (Gella, Sennrich, Keller and Lapata 2017).

    Args:
        f: One view's embeddings; under "order", the more specific view.
        g: The other's, of the same shape.
        margin: By how much.
        method: "cosine" or "order", as in `retrieval.top_k`.
        weights: A frequency for each row.
        axis_name: As in `cca`.

    Returns:
        The mean over rows of the sum of the hinge losses against every other row, in both directions.
    """
    require_choice("method", method, ("cosine", "order"))
    (f, g), weights = _gathered((_alike(f, g), weights), axis_name)
    scores = similarity(unit_rows(f), unit_rows(g), method)
    partners = scores.diagonal()
    hinges = jnp.maximum(margin + scores - partners[:, None], 0) + jnp.maximum(margin + scores - partners, 0)
    hinges *= 1 - jnp.eye(len(f), dtype=f.dtype)  # A partner is not its own rival.
    if weights is not None:
        hinges *= as_float(weights)
    return _mean_over_shards(_row_mean(hinges.sum(1), weights), axis_name)


@pure("axis_name")
def contrastive(
    f: ArrayLike,
    g: ArrayLike,
    temperature: ArrayLike = 0.1,
    groups: ArrayLike | None = None,
    *,
    axis_name: AxisName = None,
) -> Array:
    """Return symmetric InfoNCE (van den Oord, Li and Vinyals 2018): each row must pick its partner out of the batch.

    Args:
        f: One view's embeddings.
        g: The other's, of the same shape.
        temperature: It divides the cosines.
        groups: A number for each row. Rows with the same one are not each other's negatives.
        axis_name: As in `cca`.

    Returns:
        The cross-entropy of the partner under a softmax of the cosines, averaged over rows and both directions.
    """
    f, g = _alike(f, g)
    f, g, groups = _gathered((unit_rows(f), unit_rows(g), groups), axis_name)
    if len(f) < 2:
        raise InputError("a batch of 1 row has no negatives; use at least 2 rows")
    logits = (f / temperature) @ g.T
    if groups is not None:
        if jnp.shape(groups) != (len(f),):
            raise InputError(f"groups has shape {jnp.shape(groups)}; give one number for each of the {len(f)} rows")
        labels = jnp.asarray(groups)
        is_groupmate = (labels[:, None] == labels) & ~jnp.eye(len(f), dtype=bool)
        logits = jnp.where(is_groupmate, -jnp.inf, logits)
    normalizers = (jax.nn.logsumexp(logits, 0) + jax.nn.logsumexp(logits, 1)) / 2
    partner_logits = (f * g).sum(1) / temperature
    return _mean_over_shards((normalizers - partner_logits).mean(), axis_name)


def off_diagonal(x: Array) -> Array:
    """Return the sum of the entries off the diagonal, over a square matrix or a stack of them."""
    is_diagonal = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=bool), x.shape)
    return jnp.where(is_diagonal, 0, x).sum()


def mean_square(x: Array) -> Array:
    """Return the mean squared length of the rows."""
    return jnp.square(x).sum() / len(x)


@precise
def standardized(x: Array, weights: ArrayLike | None = None, axis_name: AxisName = None) -> Array:
    """Give each column a mean of 0 and a variance of 1 within the batch, smoothly enough to train through."""
    x = stats.center(x, weights, axis_name=axis_name)
    variances = _row_mean(jnp.square(x).T, weights, axis_name)
    return x * rsqrt(variances + _VARIANCE_RIDGE * variances.mean() + _LEAST_VARIANCE)


@precise
def own_correlations(*views: Array, axis_name: AxisName = None) -> Array:
    """Return the correlation matrix of each view's columns, as views × k × k."""
    scores = [standardized(x, None, axis_name) for x in views]
    return _mean_over_shards(jnp.stack([x.T @ x / len(x) for x in scores]), axis_name)


def _mean_over_shards(x: Array, axis_name: AxisName) -> Array:
    return x if axis_name is None else jax.lax.pmean(x, axis_name)


def _gathered(arrays: Arrays, axis_name: AxisName) -> Arrays:
    """Return the rows of all the shards, for a loss in which every other row is a negative."""
    return arrays if axis_name is None else jax.lax.all_gather(arrays, axis_name, tiled=True)


def _row_mean(values: Array, weights: ArrayLike | None, axis_name: AxisName = None) -> Array:
    """Return the weighted mean over the last axis, which has an entry for each row; or 0 if no row has any weight."""
    if weights is None:
        return _mean_over_shards(values.mean(-1), axis_name)
    weights = as_float(weights)
    sums, total = summed(((values * weights).sum(-1), weights.sum()), axis_name)
    return sums / nonzero(total)


def _alike(*views: ArrayLike) -> list[Array]:
    """Return the views as rows × columns of floats, which must all have one shape."""
    tables = as_tables(*views)
    if len({x.shape for x in tables}) > 1:
        raise InputError(f"the embeddings have shapes {[x.shape for x in tables]}; this loss needs one shape for all")
    return tables
