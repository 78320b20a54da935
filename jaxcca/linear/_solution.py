"""What every linear solver returns, and the steps that all of them share.

A solver whitens the views in its own way. `cca` or `gcca` then finds the components, and `Variates` gives them their
scale, sign and order. `repeated_shares` measures whether they are distinct, since uncorrelated scores may still be
functions of each other. Those steps can be traced, and so cannot raise: the checks at the end run later, on the host.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxcca import linalg
from jaxcca._core.arrays import constant, formula, namespace
from jaxcca._core.errors import RankError, warn
from jaxcca._core.types import AnyArray, Dense, Pair, Params, Scalar, Vector
from jaxcca.linalg import Affine
from jaxcca.stats.covariances import Blocks, inverse_sqrt
from jaxcca.stats.scatter import Standardized
from jaxcca.stats.whitening import cholesky_whitener

Weights = Float[AnyArray, "columns components"]
Integer = int | jax.Array  # it may be traced
Links = tuple[tuple[float, ...], ...]  # how much view i counts with view j, from 0 to 1
ViewMap = Callable[[int, Weights], Weights]  # takes a view's number, and values on that view's coordinates

PAIR: Links = ((0, 1), (1, 0))  # two views, each linked only to the other

_NEAR_TIE = 0.999  # weights this close to the largest could change places with it by rounding
_EQUAL_DECIMALS = 10  # correlations that agree this far keep the order that they came in
_JITTER = 1e-9  # of a unit variance, so that a repeated column can be factorised
_TINY = 1e-20  # stands for the size of a cross-covariance that is all 0

MOST_DISTINCT = 10  # components, for which they are distinct by default, and that serve to predict later ones
_DEGREE = 6  # of the polynomial in each earlier score
_RIDGE = 1e-4  # the features of a score with few values repeat each other
_CHANCE_DEVIATIONS = 4  # an R² counts only by what it has over this many standard deviations above chance


class Structure(NamedTuple):
    """How a model's scores relate to the columns. Each tuple has an entry for each view.

    Attributes:
        scores: The covariance of all the views' scores, side by side.
        standardized: The weights on standardised columns.
        loadings: The correlations of a view's columns with its own scores.
        cross_loadings: Their mean correlations with the other views' scores.
        selected: A sparse model's weights.
        spectrum: Every canonical correlation, where the classical tests apply.
        sizes: For those tests, the two ranks and the degrees of freedom.
        kurtosis: Each component's kurtosis, in the view where it is greatest.
    """

    scores: Dense | None = None
    standardized: tuple[Weights, ...] | None = None
    loadings: tuple[Weights, ...] | None = None
    cross_loadings: tuple[Weights, ...] | None = None
    selected: tuple[Weights, ...] | None = None
    spectrum: Vector | None = None
    sizes: Vector | None = None
    kurtosis: Vector | None = None


class ScoreMoments(NamedTuple):
    """The moments from which `fit` can predict one view from another with no further pass over the rows.

    Attributes:
        given: The moments of Z.
        with_scores: The covariance of the columns of view i with the scores of view j.
        with_given: The covariance of each view's columns with the standardised columns of Z.
    """

    given: Standardized | None
    with_scores: Blocks
    with_given: list[Dense]


class Solution(NamedTuple):
    """A linear fit.

    Attributes:
        projections: The map from each view to its scores.
        correlations: One for each component, as a mean over the linked pairs of views.
        ranks: Each view's rank, if the solver found it.
        params: Whatever else the model learned, which becomes `fitted.params`.
        structure: What the summary shows.
        unsettled: The number of components whose iteration stopped at its limit.
        moments: Those that the solver found on its way, if any.
    """

    projections: tuple[Affine, ...]
    correlations: Vector
    ranks: tuple[Any, ...] | None = None  # whole numbers, which may be traced
    params: Params = None
    structure: Structure = Structure()
    unsettled: Integer = 0
    moments: ScoreMoments | None = None


def cca(cross: Dense, count: int, rank: Integer) -> tuple[list[Weights], Vector]:
    """Return two whitened views' weights, and every singular value, from the SVD of their cross-covariance.

    `rank` is the smaller of the views' ranks. The components beyond it are zero.
    """
    xp = namespace(cross)
    # A real direction that shares nothing must still come before the null ones, so it gets a little over rounding.
    nudge = xp.finfo(cross.dtype).eps ** 0.8 * xp.maximum(constant(xp.abs(cross).max()), _TINY)
    real_diagonal = xp.eye(*cross.shape, dtype=cross.dtype) * (xp.arange(cross.shape[1]) < rank)
    u, spectrum, v = linalg.leading_svd(cross + nudge * real_diagonal, count)
    is_real = xp.arange(u.shape[1]) < rank
    return [xp.where(is_real, u, 0), xp.where(is_real, v, 0)], spectrum


def gcca(white: Blocks, count: int, links: Links, ranks: Sequence[Integer]) -> list[Weights]:
    """Return each whitened view's weights, from the leading eigenvectors of the covariances times their `links`.

    Linking each view to itself too gives the shared-target form. Coordinates beyond a view's rank are never used.
    """
    xp = namespace(white)
    views = range(len(white))
    widths = [len(white[i][i]) for i in views]
    matrix = xp.block([[links[i][j] * white[i][j] for j in views] for i in views])
    is_real = xp.concatenate([xp.arange(widths[i]) < ranks[i] for i in views])
    # The shift makes the real directions positive, and leaves the null ones at 0.
    shift = len(white) * xp.diag(is_real.astype(matrix.dtype))
    vectors = linalg.leading_eigenvectors(matrix + shift, count)
    return xp.split(vectors, np.cumsum(widths)[:-1])


def links_of(pairs: Sequence[Pair], n_views: int) -> Links:
    """Return links of 1 for these pairs of views, and of 0 for the rest."""
    views = range(n_views)
    return tuple(tuple(float((i, j) in pairs or (j, i) in pairs) for j in views) for i in views)


def decorrelate_in_order(blocks: Blocks) -> tuple[list[Weights], Vector]:
    """Return weights that take from each column of two views what its earlier columns explain, and the correlations.

    This is Gram-Schmidt, so unlike any other whitening it keeps component k made of the first k columns.
    """
    xp = namespace(blocks)
    jitter = _JITTER * np.eye(len(blocks[0][0]))
    a, b = (cholesky_whitener(blocks[i][i] + jitter) for i in (0, 1))
    correlations = (a * (blocks[0][1] @ b)).sum(0)
    return [a, xp.where(correlations < 0, -b, b)], abs(correlations).clip(max=1)


def unit_variance(blocks: Blocks, weights: Sequence[Weights]) -> list[Weights]:
    """Return each view's weights, scaled so that its scores have variance 1."""
    return [w * inverse_sqrt((w * (blocks[i][i] @ w)).sum(0)) for i, w in enumerate(weights)]


def leading_signs(weights: Weights) -> Vector:
    """Return the sign of each column's largest entry. The first entry wins a near tie."""
    xp = namespace(weights)
    sizes = xp.abs(weights)
    leaders = (sizes >= _NEAR_TIE * sizes.max(0, keepdims=True)).argmax(0)
    is_negative = weights[leaders, np.arange(weights.shape[1])] < 0
    return xp.where(is_negative, -1, 1).astype(weights.dtype)


def signs_and_order(standardized: Weights, correlations: Vector, ridge: Scalar | Vector) -> tuple[Vector, Vector]:
    """Return the signs that make the first view's largest `standardized` weights positive, and the components' order.

    They descend by correlation, and any that are zero come last. With a ridge they stay in the order of the objective,
    since noise then often has the highest correlation.
    """
    xp = namespace(correlations, ridge)
    has_ridge = xp.any(xp.asarray(ridge))
    keys = xp.where(has_ridge, 0, -constant(correlations).round(_EQUAL_DECIMALS))
    keys = xp.where(standardized.any(0), keys, np.inf)
    return leading_signs(standardized), xp.argsort(keys, stable=True)


class Variates(NamedTuple):
    """Components in their final scale, sign and order.

    Attributes:
        weights: Each view's weights on the solver's coordinates. The scores have variance 1.
        with_scores: The covariance of the coordinates of view i with the scores of view j, Σᵢⱼ times weights j.
        correlations: One for each component, as a mean over the pairs of views.
    """

    weights: list[Weights]
    with_scores: Blocks
    correlations: Vector

    @classmethod
    def of(
        cls,
        weights: Sequence[Weights],
        with_scores: Blocks,
        pairs: Sequence[Pair],
        standardized: Weights,
        ridge: Scalar | Vector,
    ) -> "Variates":
        """Scale, turn and sort any components. `standardized` is the first view's weights on standardised columns."""
        views = range(len(weights))
        scales = [inverse_sqrt((weights[i] * with_scores[i][i]).sum(0)) for i in views]
        by_pair = [(weights[i] * with_scores[i][j]).sum(0) * scales[i] * scales[j] for i, j in pairs if i != j]
        correlations = namespace(by_pair).stack(by_pair).mean(0)
        # Only rounding takes a correlation past 1, and a plain clip would cut the gradient there.
        correlations = correlations - constant(correlations - correlations.clip(-1, 1))
        signs, order = signs_and_order(standardized * scales[0], correlations, ridge)

        def arranged(columns: Sequence[Weights]) -> list[Weights]:
            return [(columns[j] * (scales[j] * signs))[:, order] for j in views]

        return cls(arranged(weights), [arranged(row) for row in with_scores], correlations[order])

    @classmethod
    def from_blocks(
        cls,
        weights: Sequence[Weights],
        blocks: Blocks,
        pairs: Sequence[Pair],
        standardized: Weights,
        ridge: Scalar | Vector,
    ) -> "Variates":
        """Do as `of` does, given the covariances of the views' coordinates."""
        with_scores = [[block @ w for block, w in zip(row, weights, strict=True)] for row in blocks]
        return cls.of(weights, with_scores, pairs, standardized, ridge)

    def structure(self, to_standardized: ViewMap, to_loadings: ViewMap) -> Structure:
        """Return the structure, given the maps that carry weights and covariances to a view's standardised columns."""
        xp = namespace(self)
        scores, standardized, loadings, cross_loadings = [], [], [], []
        for view, row in enumerate(self.with_scores):
            others = row[:view] + row[view + 1 :]
            scores.append(self.weights[view].T @ xp.hstack(row))
            standardized.append(to_standardized(view, self.weights[view]))
            loadings.append(to_loadings(view, row[view]))
            cross_loadings.append(to_loadings(view, xp.stack(others).mean(0)))
        return Structure(xp.vstack(scores), tuple(standardized), tuple(loadings), tuple(cross_loadings))


def score_features(scores: Dense) -> Dense:
    """Return standardised scores, their curves, and the products of their pairs.

    The features of the first j scores are the first `_count_features(j)` columns.
    """
    xp = namespace(scores)
    scores = scores[:, :MOST_DISTINCT]
    count = scores.shape[1]
    bounded = xp.tanh(scores / 2)
    curves = [bounded, 2 * bounded * bounded - 1]
    while len(curves) < _DEGREE:  # These are Chebyshev's polynomials, which are far from repeating each other.
        curves.append(2 * bounded * curves[-1] - curves[-2])
    later, earlier = np.tril_indices(count, -1)
    columns = xp.hstack([scores, *curves, bounded[:, later] * bounded[:, earlier]])
    last_score_used = np.concatenate([np.tile(np.arange(count), 1 + _DEGREE), later])
    return columns[:, np.argsort(last_score_used, stable=True)]


def _count_features(earlier: np.ndarray) -> np.ndarray:
    """Return the number of `score_features` of this many scores."""
    earlier = np.minimum(earlier, MOST_DISTINCT)
    return earlier * (1 + _DEGREE) + earlier * (earlier - 1) // 2


@formula()
def unrepeated(seen: Dense, new: Dense | None = None) -> Dense:
    """Return the `new` scores, standardised, less what their earlier columns predict of each.

    The scales and the regression are fitted on the `seen` scores, which are also the default for `new`.
    """
    xp = namespace(seen, new)
    size, count = seen.shape
    scores = xp.vstack([seen] if new is None else [seen, new], dtype=float)
    scores = scores - scores[0]  # This makes a constant column exactly 0.
    scores -= scores[:size].mean(0)
    scores *= inverse_sqrt(xp.square(scores[:size]).sum(0) / (size - 1))
    predictors = score_features(scores[:, :-1])
    predictors -= predictors[:size].mean(0)
    seen_predictors = predictors[:size]

    # The features are nested, so one triangular whitener serves the regression of every score.
    width = predictors.shape[1]
    root = cholesky_whitener(seen_predictors.T @ seen_predictors / size + _RIDGE * xp.eye(width))
    white_slopes = root.T @ (seen_predictors.T @ scores[:size]) / size
    is_earlier = np.arange(width)[:, None] < _count_features(np.arange(count))
    rest = scores - predictors @ (root @ xp.where(is_earlier, white_slopes, 0))
    return rest if new is None else rest[size:]


@formula()
def repeated_shares(scores: Dense) -> Vector:
    """Return each score's R² from the earlier ones, less what chance might give. A constant score repeats nothing."""
    counts = _count_features(np.arange(scores.shape[1]))
    chance = (counts + _CHANCE_DEVIATIONS * np.sqrt(2 * counts)) / len(scores)
    explained = 1 - unrepeated(scores).var(0)
    return namespace(scores).where(scores.var(0) > 0, explained, 0) - chance


def checked_solution(solution: Solution, count: int, given: bool = False) -> Solution:
    """Return the solution on the host, or raise `RankError` if the views have fewer than `count` components."""
    solution = jax.device_get(solution)
    ranks = tuple(map(int, solution.ranks or ()))
    require_ranks(ranks, count, given)
    return solution._replace(ranks=ranks)


def require_ranks(ranks: Sequence[Integer], count: int, given: bool) -> None:
    """Raise `RankError` if a rank is under `count`. `given` says that the ranks are those once Z is removed."""
    limit = min(map(int, ranks))
    if count <= limit:
        return
    condition = " once Z is removed" if given else ""
    fix = f"use n_components <= {limit}" if limit else "a view has no variation left to correlate"
    raise RankError(
        f"n_components={count} is more than the smaller rank: the views have ranks "
        f"{' and '.join(map(str, ranks))}{condition}; {fix}",
        limit,
    )


def count_forced(ranks: Sequence[Integer], dof: int, ridges: Scalar | Sequence[float] | Vector = 0.0) -> int:
    """Return how many correlations must be 1 whatever the data, for views of these ranks.

    Two subspaces that do not fit side by side in the degrees of freedom must overlap. A view with a ridge can still be
    matched by one without, if that fills the degrees of freedom by itself.
    """
    sizes = np.array(ranks, int)
    unridged = np.sort(sizes[np.broadcast_to(ridges, len(sizes)) == 0])
    if len(unridged) >= 2:
        overlap = unridged[-1] + unridged[-2] - dof
        return int(np.clip(overlap, 0, unridged[-2]))
    if len(unridged) == 1 and unridged[0] >= dof:
        return int(sizes.min())
    return 0


def warn_if_forced(
    ranks: Sequence[Integer], size: Integer, dof: Integer, ridges: Scalar | Sequence[float] | Vector = 0.0
) -> None:
    """Warn if `size` rows are so few that some correlations must be 1."""
    count = count_forced(ranks, int(dof), ridges)
    if count:
        warn(
            f"{int(size)} rows are too few for views of rank {' and '.join(map(str, ranks))}: correlations of 1 are "
            f"forced for {count} component(s), whatever the data; set a ridge, such as ridge=0.1, or use fewer columns"
        )
