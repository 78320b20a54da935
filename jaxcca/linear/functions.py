"""The pure functions of `jaxcca.linear`. They take arrays and return weights, with none of the checks of `fit`.

`cca`, `pcca` and `gcca` work under jit, vmap and grad. `iterative_cca` and `diagonal_cca` serve very wide views.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxcca import stats
from jaxcca._core.arrays import is_traced, on_any_mesh, on_device, precise, pure, to_host
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError, require_count, require_range
from jaxcca._core.types import AnyArray, Matrix, Vector
from jaxcca.data.tables.screening import LEAST_WIDTH, faint, ranges, stands_out
from jaxcca.encoders.sparse_rows import SparseRows, pack
from jaxcca.linear import _solution
from jaxcca.linear._lanczos import lanczos_pays
from jaxcca.linear._products import Frame, in_memory
from jaxcca.linear._solution import Integer, Variates, Weights, leading_signs, links_of, unit_variance
from jaxcca.linear._wide import MOST_PASSES, Problem, converged_components, variates_of
from jaxcca.stats.covariances import blocks_of, nonzero, standardizer
from jaxcca.stats.krylov import truncated_svd
from jaxcca.transforms.transform import as_matrix, require_finite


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
    """Solve CCA, by the SVD of Σ_xx^(-1/2) Σ_xy Σ_yy^(-1/2) (Hotelling 1936).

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
    x = stats.center(x)
    y = stats.center(y)
    _require_same_rows(x, y)
    _require_width(n_components, (x, y))
    x, y = _without_dead_columns([x, y])
    x_root, x_rank = stats.whitener(x, ridge)
    y_root, y_rank = stats.whitener(y, ridge)
    blocks = blocks_of([x @ x_root, y @ y_root])
    vectors, _ = _solution.cca(blocks[0][1], n_components, jnp.minimum(x_rank, y_rank))
    standardized = x_root @ vectors[0] / nonzero(standardizer(x).weights)[:, None]
    (u, v), _, correlations = Variates.from_blocks(vectors, blocks, [(0, 1)], standardized, jnp.asarray(ridge))
    return Canonical(jnp.asarray(correlations), x_root @ u, y_root @ v, jnp.stack([x_rank, y_rank]))


@pure("n_components", offset_free=("x", "y", "given"))
def pcca(x: ArrayLike, y: ArrayLike, given: ArrayLike, n_components: int, ridge: ArrayLike = 0.0) -> Canonical:
    """Solve CCA of what is left of x and y after a linear regression on Z (Rao 1969).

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
    """Find the scores with the greatest sum of covariances between pairs of views (Horst 1961).

    Args:
        views: Two or more, each rows × columns.
        n_components: At most the columns of the narrowest view.
        ridge: As in `cca`.
        present: Rows × views, and false where a row lacks a view.
        pairs: The pairs of views that count; by default all.

    Returns:
        Each view's weights, columns × components, for scores of variance 1. Those beyond the least rank are zero.
    """
    n_views = len(views)
    if present is None:
        centred = [stats.center(x) for x in views]
        shares = [1.0] * n_views
    else:
        centred, shares = [], []
        for x, has_row in zip(views, jnp.asarray(present).T > 0, strict=True):
            filled = jnp.where(has_row, jnp.asarray(x).T, 0).T  # transposed, since x may be one column
            centred.append(jnp.where(has_row[:, None], stats.center(filled, has_row), 0))
            shares.append((has_row.sum() - 1) / (len(has_row) - 1))
    _require_width(n_components, centred)
    centred = _without_dead_columns(centred)
    roots, ranks = zip(*(stats.whitener(x, ridge) for x in centred), strict=True)
    blocks = blocks_of(list(map(jnp.matmul, centred, roots)))
    links = links_of(pairs or _all_pairs(n_views), n_views)
    # With a ridge, the derivative of the weights passes through the null directions too, so none is left out.
    vectors = _solution.gcca(blocks, n_components, links, list(map(len, roots)))
    is_real = jnp.arange(n_components) < jnp.stack(ranks).min()
    vectors = unit_variance(blocks, [jnp.where(is_real, w, 0) for w in vectors])
    # The scores get a variance of 1 on the rows that the view has.
    return tuple(roots[i] @ w * jnp.asarray(shares[i], w.dtype) ** 0.5 for i, w in enumerate(vectors))


def _all_pairs(n_views: int) -> tuple[tuple[int, int], ...]:
    return tuple(itertools.combinations(range(n_views), 2))


def _without_dead_columns(views: list[Array]) -> list[Array]:
    """Return centred views with 0 in the dead columns of any embedding among them."""
    others = (jnp.hstack(views[:i] + views[i + 1 :]) for i in range(len(views)))
    return [jnp.where(_is_dead(x, other), 0, x) for x, other in zip(views, others, strict=True)]


def _is_dead(x: Array, other: Array) -> Array:
    """Mark the columns of x that are very faint, and have no clear relation to the `other` views."""
    if x.shape[1] < LEAST_WIDTH:
        return jnp.zeros(x.shape[1], bool)
    x, other = lax.stop_gradient((x, other))
    is_faint = faint(ranges(x))
    other = jnp.where(faint(ranges(other)), 0, other)
    return lax.cond(is_faint.any(), lambda: is_faint & ~stands_out(x, other), lambda: is_faint)


def _require_same_rows(x: Matrix, y: Matrix) -> None:
    if x.shape[0] != y.shape[0]:
        raise InputError(f"x has {x.shape[0]} rows and y has {y.shape[0]}; each row must be one sample of both")


def _require_width(n_components: int, views: Sequence[Matrix]) -> None:
    limit = min(x.shape[1] for x in views)
    if not 1 <= n_components <= limit:
        raise InputError(f"n_components={n_components} is out of range; use 1 to {limit}, the narrowest view")


class Iterated(NamedTuple):
    """The result of `iterative_cca`.

    Attributes:
        correlations: Of the scores given Z, as a mean over the pairs of views. With a ridge, they are in the order of
            its objective.
        weights: Columns × components for each view. The scores have variance 1 given Z.
        converged: Whether every component is within the tolerance. If it is false, the rest is only an estimate.
        passes: Over the rows.
    """

    correlations: Vector
    weights: tuple[Weights, ...]
    converged: bool | AnyArray
    passes: Integer


@precise
@on_any_mesh
def iterative_cca(
    views: Sequence[Matrix],
    n_components: int,
    ridge: float | Sequence[float],
    *,
    given: Matrix | None = None,
    weights: ArrayLike | None = None,
    tolerance: float = 3e-4,
    max_passes: int = MOST_PASSES,
) -> Iterated:
    """Find the leading components from products with the rows alone, by LOBPCG (Knyazev 2001).

    It works under jit and vmap, but not grad. The settings must be Python numbers.

    Args:
        views: Two or more, each dense, a SciPy matrix or `SparseRows`. Dense columns are standardised.
        n_components: At most the columns of the narrowest view.
        ridge: A share of a view's mean variance: one number, or one for each view. Infinity gives PLS. A view with few
            columns or a small ridge has its own covariance formed. One of over 8,192 columns needs a ridge.
        given: Z, whose linear effect is removed.
        weights: A frequency for each row.
        tolerance: For the length of each component's residual, as a share of its eigenvalue.
        max_passes: When to give up.

    Returns:
        The components, and whether they converged. They are JAX arrays if any input is.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> result = iterative_cca((left, right), 2, ridge=0.1)
    >>> bool(result.converged), result.correlations.round(2)
    (True, array([0.81, 0.8 ]))
    """
    ridges: list[Any] = list(ridge) if isinstance(ridge, tuple | list) else [ridge] * len(views)
    if len(views) < 2 or len(ridges) != len(views):
        raise InputError("pass two views or more, as in (x, y), with one ridge or one for each")
    for value in ridges:
        if value != np.inf:
            require_range("ridge", value, 0)
    rows = _checked_rows(views, given, weights)
    require_count("n_components", n_components, most=min(x.shape[1] for x in rows.views))

    pairs = _all_pairs(len(views))
    links = links_of(pairs, len(views))
    problem = Problem.of(rows, ridges)
    components = problem.solve(n_components, ridges, links, tolerance=tolerance, most_passes=max_passes)
    variates = variates_of(components, problem.covariances, n_components, pairs, any(ridges))
    has_converged = components.error <= tolerance
    result = Iterated(variates.correlations, problem.on_columns(variates.weights), has_converged, components.passes)
    if is_traced(result):
        return result
    result = jax.device_get(result)  # so that a float64 result comes back in the precision that JAX is set to
    return jax.device_put(result) if on_device(rows) else result


def _checked_rows(views: Sequence[Matrix], given: Matrix | None, weights: Matrix | None) -> Batch:
    """Return the inputs of `iterative_cca` as rows. If any of them is on a device, they all go there."""
    matrices = tuple(x if isinstance(x, SparseRows) else as_matrix(x, f"view {i}") for i, x in enumerate(views))
    if given is not None:
        given = dense(as_matrix(given, "Z"))
    if weights is not None:
        weights = as_matrix(weights, "weights")[:, 0]
    if len({x.shape[0] for x in (*matrices, given, weights) if x is not None}) > 1:
        raise InputError("the inputs have different numbers of rows; row i of each must be the same sample")
    rows = Batch(matrices, given, weights=weights)
    if on_device(rows) or any(isinstance(x, SparseRows) for x in matrices):
        return jax.device_put(pack(rows))
    require_finite(rows, "an input")
    return rows


def diagonal_cca(x: Matrix, y: Matrix, n_components: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Solve uncentred CCA with diagonal whitening (Papasarantopoulos, Jiang and Cohen 2018, Figure 1).

    This is the SVD of D₁^(-1/2) XᵀY D₂^(-1/2), where D₁ and D₂ are the diagonals of XᵀX and YᵀY. XᵀY is never formed,
    so both views may be very wide. It runs on an accelerator if there is one, but not under jit.

    Args:
        x: Rows × columns, dense or sparse.
        y: The same rows.
        n_components: At most the columns of the narrower view.

    Returns:
        D₁^(-1/2) U, the singular values, and D₂^(-1/2) V. The values are not correlations, and may exceed 1.
    """
    x, y = to_host((as_matrix(x, "x"), as_matrix(y, "y")))
    require_count("n_components", n_components)
    _require_same_rows(x, y)
    _require_width(n_components, (x, y))
    require_finite((x, y), "a view")

    # This is PLS of columns that are scaled, but not centred.
    rows = Batch((x, y))
    ridges = [np.inf, np.inf]
    frame = Frame.of(rows, centre=False)
    problem = Problem.by_passes(functools.partial(in_memory, rows), rows, frame, ridges, (True, True), centre=False)
    if lanczos_pays(n_components):
        u, values, v = _diagonal_by_lanczos(problem, x, y, n_components)
    else:
        components = converged_components(problem, n_components, ridges)
        u, v = (np.asarray(weights[:, :n_components]) for weights in components.weights)
        values = np.asarray(components.values[:n_components])
    factors = leading_signs(u) / np.sqrt(rows.size - 1)
    u, v = (np.asarray(weights * factors, np.float32) for weights in to_host(problem.on_columns([u, v])))
    return u, values, v


def _diagonal_by_lanczos(problem: Problem, x: Matrix, y: Matrix, count: int) -> tuple[np.ndarray, ...]:
    """Return the U, singular values and V of `diagonal_cca`, by the way that is quicker for many components."""
    ones = [np.full((width, 1), (x.shape[0] - 1) ** -0.5) for width in problem.widths]
    x_scale, y_scale = (inverse_lengths.astype(np.float32) for inverse_lengths in problem.on_columns(ones))
    x = x.astype(np.float32)
    y = y.astype(np.float32)
    v, values, u = truncated_svd(
        lambda u: y_scale * (y.T @ (x @ (x_scale * u))),
        lambda v: x_scale * (x.T @ (y @ (y_scale * v))),
        x.shape[1],
        count,
    )
    return u, values, v
