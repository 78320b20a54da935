"""The check that Z has gone. Rows of like Z have like scores only by way of Z, in whatever shape that acts."""

import itertools
from collections.abc import Sequence

import numpy as np
from scipy import special

from jaxcca._core.types import Pair
from jaxcca.stats.bases import beside, indicators, orthonormal, standard, unit_columns
from jaxcca.stats.sums import nonzero

MIN_ROWS = 20
NOTICEABLE = 0.05  # a share of a score's variance
_NEIGHBOURS, _AT_ONCE = 8, 256
_SURE = 4.0  # standard errors
_EDGE = 0.1  # the share of the rows that are at an edge of Z
_OUTLYING = 0.01  # the chance that some error of normal noise counts
_JITTER = 0.01  # standard deviations, so that rows of equal Z do not all have the same neighbours


def leaks(
    scores: Sequence[np.ndarray], pairs: Sequence[Pair], spaces: Sequence[np.ndarray], units: np.ndarray
) -> np.ndarray:
    """Return the correlation that Z gives each component, as pairs × components; or 0 where it could be chance.

    For a view that is paired with itself, that is the share of its score that Z predicts.

    Args:
        scores: Each view's.
        pairs: Of views.
        spaces: Columns of Z in which to look for neighbours. Among many columns, no row is near another in a few.
        units: A number for each row. Rows with one number are alike for that reason, and are not neighbours.
    """
    scores = [standard(x) * len(x) ** 0.5 for x in scores]
    members, shares = indicators(units).T, np.zeros((len(pairs), scores[0].shape[1]))
    for neighbours in (_neighbours(z, units) for z in spaces):
        # Clipped scores are the surer evidence, but would understate a leak that lies in the tails.
        clipped = [x.clip(-3, 3) - x.clip(-3, 3).mean(0) for x in scores]
        for share, (i, j) in zip(shares, pairs, strict=True):
            products, whole = (own[i] * own[j][neighbours].mean(1) for own in (clipped, scores))
            # Two rows may each be the other's neighbour, which at most doubles the variance.
            error = np.sqrt(2 * np.square(members @ (products - products.mean(0))).sum(0))
            is_sure = products.sum(0) / nonzero(error) > _SURE
            np.maximum(share, is_sure * np.maximum(products.mean(0), whole.mean(0)), out=share)
    return shares * (shares > NOTICEABLE)


def at_the_edges(views: Sequence[np.ndarray], basis: np.ndarray, spaces: Sequence[np.ndarray]) -> float:
    """Return the correlation that the rows at the edges of Z give two views, each when it is held out.

    Those rows have no near neighbours. A curve can fit them all, and still be a guess for the next such row. `basis`
    spans the features of Z, and `spaces` are the columns that its terms are of.
    """
    leverage = np.square(basis).sum(1).clip(max=1 - 1e-9)
    distance = np.max([np.square(standard(z)).max(1) for z in spaces], 0)
    is_edge = distance > np.quantile(distance, 1 - _EDGE)
    errors = []
    for x in views:
        rest = orthonormal(beside(unit_columns(x), basis)) * np.sqrt(len(basis) - basis.shape[1])
        # An error counts if it is beyond what the noise of its prediction could give.
        is_large = np.square(rest).sum(1) / (1 - leverage) > special.chdtri(
            max(rest.shape[1], 1), _OUTLYING / len(rest)
        )
        errors.append(rest * (is_large / (1 - leverage))[:, None])

    def covariance(rows: np.ndarray) -> float:
        products = (f[rows].T @ g[rows] for f, g in itertools.combinations(errors, 2))
        return max(np.linalg.svd(own, compute_uv=False).max(initial=0) for own in products) / len(rows)

    excess = max(covariance(is_edge) - covariance(~is_edge), 0)  # the other rows show how heavy the noise's tails are
    return excess / (1 + excess)


def _neighbours(z: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Deal the rows into random hands, and return each row's nearest in every hand. That needs no sorting."""
    rng = np.random.default_rng(2**61 - 1)  # a common seed could repeat the very numbers of a user's simulation
    z = (standard(z) * len(z) ** 0.5).astype(np.float32)
    z = np.hstack([z, _JITTER * rng.standard_normal((len(z), 2), np.float32)])
    hands = rng.permutation(len(z))[: len(z) // _NEIGHBOURS * _NEIGHBOURS]
    # Beside a column of ones, one product gives each squared distance less the row's own square.
    others = np.vstack([-2 * z[hands].T, np.square(z[hands]).sum(1)])
    z = np.hstack([z, np.ones((len(z), 1), np.float32)])
    related = indicators(units) @ indicators(units)[hands].T

    def nearest(first: int) -> np.ndarray:
        distances = z[first : first + _AT_ONCE] @ others
        distances[related[first : first + _AT_ONCE].nonzero()] = np.inf
        return distances.reshape(len(distances), _NEIGHBOURS, -1).argmin(2)

    places = np.vstack(list(map(nearest, range(0, len(z), _AT_ONCE))))
    return hands.reshape(_NEIGHBOURS, -1)[np.arange(_NEIGHBOURS), places]
