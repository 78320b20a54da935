"""The check that Z has gone from a model's scores. It is quick, so every partial fit runs it.

Two rows with nearly the same Z have like scores only by way of Z, in whatever shape that acts. So `neighbour_leaks`
compares each row's score with those of its neighbours in Z. The outermost rows have no near neighbours, and
`leak_at_the_edges` holds them out instead.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from jaxcca._core.blocks import dense
from jaxcca._core.types import Matrix, Pair
from jaxcca.confounds.terms import Basis, Column, Columns, Terms, Units, terms_of, used_columns
from jaxcca.linalg import Affine
from jaxcca.stats.covariances import centred_unit_columns, indicators, nonzero, unit_columns
from jaxcca.stats.whitening import orthonormal, project_out
from jaxcca.transforms.transform import Transform, step_of

MIN_ROWS = 20  # with fewer, a check could show nothing
NOTICEABLE = 0.05  # the share of a score's variance from which a leak is reported
CLIP = 3  # standard deviations. A test clips the scores there, so that no row decides it
LEADING_TERMS = 4  # that each get a search for neighbours, or give the forests a feature

_SURE = 4.0  # standard errors. That is many, since a false alarm stops a fit
_NEIGHBOURS = 8  # of each row. The mean of their scores has little noise, and they are still near
_CHUNK_ROWS = 256  # whose distances to all the others are in memory at once
_JITTER = 0.01  # standard deviations, so that rows of equal Z do not all have the same neighbours
_SEED = 2**61 - 1  # a common seed could repeat the very numbers of a user's simulation
_EDGE = 0.1  # the share of the rows that are at an edge of Z
_OUTLYING = 0.01  # the chance that any error of normal noise counts as large
_MOST_LEVERAGE = 1 - 1e-9  # a row that is fitted exactly must still have a finite held-out error


def neighbour_spaces(given: Matrix, transform: Transform | None, curves: Transform | None) -> list[Columns]:
    """Return the sets of columns in which to seek neighbours: all that the model uses, and then `term_spaces`.

    Among many columns, a row's nearest neighbours are not near it in the few that matter.
    """
    z = np.asarray(dense(given))
    return [z[:, used_columns(transform, z.shape[1])], *term_spaces(z, transform, curves)]


def term_spaces(given: Matrix, transform: Transform | None, curves: Transform | None) -> list[Columns]:
    """Return the columns or sums that each leading term of these transforms of Z is a function of."""
    spaces = {}  # by their weights, since several terms may be of the same columns
    for scaling, terms in terms_of(transform, curves):
        for term in terms.terms:
            weights = np.hstack([factor.weights for factor in term])
            spaces[weights.tobytes()] = scaling, weights
    leading = itertools.islice(spaces.values(), LEADING_TERMS)
    return [scaling(dense(given)) @ weights for scaling, weights in leading]


def leak_predictors(transform: Transform | None, given: Matrix) -> Columns:
    """Return what forests may predict the scores from: Z, and the first few functions of it that the model uses."""
    terms = step_of(transform, Terms)
    affine = step_of(transform, Affine)
    if transform and terms:
        functions = transform(given)[:, len(terms.kept) :]
        return np.hstack([given, functions[:, :LEADING_TERMS]])
    if transform and affine and affine.weights.ndim == 2:  # the model took a wide Z by its components
        given = transform(given)
    return np.asarray(dense(given))


def neighbour_leaks(
    scores: Sequence[Columns], pairs: Sequence[Pair], spaces: Sequence[Columns], units: Units
) -> Float[np.ndarray, "pairs components"]:
    """Return the correlation that Z gives each component of each pair of views, or 0 where it is small or unsure.

    For a view that is paired with itself, that is the share of its score that Z predicts.

    Args:
        scores: Rows × components, for each view.
        pairs: The views to compare.
        spaces: From `neighbour_spaces`. The result is the largest in any of them.
        units: A number for each row. Rows with the same one are alike for that reason, and are not neighbours.
    """
    scores = [_standardized(x) for x in scores]
    # Clipped scores are the surer evidence, but would understate a leak that lies in the tails.
    clipped = [x.clip(-CLIP, CLIP) for x in scores]
    clipped = [x - x.mean(0) for x in clipped]
    by_unit = indicators(units).T
    leaks = np.zeros((len(pairs), scores[0].shape[1]))
    for z in spaces:
        neighbours = _neighbours(z, units)
        for place, (i, j) in enumerate(pairs):
            products = clipped[i] * clipped[j][neighbours].mean(1)
            whole_products = scores[i] * scores[j][neighbours].mean(1)
            # Two rows may each be the other's neighbour, which at most doubles the variance.
            variance = 2 * np.square(by_unit @ (products - products.mean(0))).sum(0)
            is_sure = products.sum(0) / nonzero(np.sqrt(variance)) > _SURE
            leak = np.maximum(products.mean(0), whole_products.mean(0))
            leaks[place] = np.maximum(leaks[place], np.where(is_sure, leak, 0))
    return np.where(leaks > NOTICEABLE, leaks, 0)


def _standardized(x: Columns) -> Columns:
    return centred_unit_columns(x) * len(x) ** 0.5


def _neighbours(z: Columns, units: Units) -> Int[np.ndarray, "rows neighbours"]:
    """Return the numbers of some rows of other units that are near each row.

    The rows are dealt into random hands, and each row gets its nearest in every hand. That needs no sorting.
    """
    rng = np.random.default_rng(_SEED)
    jitter = _JITTER * rng.standard_normal((len(z), 2), np.float32)
    z = np.hstack([_standardized(z).astype(np.float32), jitter])
    dealt = rng.permutation(len(z))[: len(z) // _NEIGHBOURS * _NEIGHBOURS]
    # The product of [a, 1] and [-2b, b·b] is the squared distance from a to b, less a·a, which is the same for all b.
    queries = np.hstack([z, np.ones((len(z), 1), np.float32)])
    keys = np.vstack([-2 * z[dealt].T, np.square(z[dealt]).sum(1)])
    membership = indicators(units)
    share_a_unit = membership @ membership[dealt].T

    def nearest_in_hands(start: int) -> np.ndarray:
        # As a function, this frees each chunk's distances before the next are made, so that their memory is reused.
        chunk = slice(start, start + _CHUNK_ROWS)
        distances = queries[chunk] @ keys
        distances[share_a_unit[chunk].nonzero()] = np.inf
        return distances.reshape(len(distances), _NEIGHBOURS, -1).argmin(2)

    places_in_hands = [nearest_in_hands(start) for start in range(0, len(z), _CHUNK_ROWS)]
    hands = dealt.reshape(_NEIGHBOURS, -1)
    return hands[np.arange(_NEIGHBOURS), np.vstack(places_in_hands)]


def leak_at_the_edges(views: Sequence[Columns], basis: Basis, spaces: Sequence[Columns]) -> float:
    """Return the correlation that the rows at the edges of Z give two views, when each such row is held out.

    A curve can fit all those rows, and still be a guess for the next one. `basis` spans the features of Z, and
    `spaces` are the columns that its terms are functions of.
    """
    distance = np.max([np.square(centred_unit_columns(z)).max(1) for z in spaces], 0)
    is_edge = distance > np.quantile(distance, 1 - _EDGE)
    leverage = np.square(basis).sum(1).clip(max=_MOST_LEVERAGE)
    errors = [_large_held_out_errors(x, basis, leverage) for x in views]

    def covariance(mask: np.ndarray) -> float:
        """Return the largest that these rows add to any direction of one view with any of another."""
        crosses = [f[mask].T @ g[mask] for f, g in itertools.combinations(errors, 2)]
        return max(np.linalg.svd(cross, compute_uv=False).max(initial=0) for cross in crosses) / len(basis)

    excess = max(covariance(is_edge) - covariance(~is_edge), 0)  # the other rows show how heavy the noise's tails are
    return excess / (1 + excess)


def _large_held_out_errors(x: Columns, basis: Basis, leverage: Column) -> Columns:
    """Return the whitened leave-one-out errors of x, with 0 for a row whose error the noise could have given."""
    residuals = orthonormal(project_out(unit_columns(x), basis)) * np.sqrt(len(basis) - basis.shape[1])
    chi_square = np.square(residuals).sum(1) / (1 - leverage)
    is_large = chi_square > special.chdtri(max(residuals.shape[1], 1), _OUTLYING / len(residuals))
    return np.where(is_large[:, None], residuals / (1 - leverage)[:, None], 0)
