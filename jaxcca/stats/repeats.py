"""How much a later score repeats the earlier ones, as a curve of them or a product of two.

Uncorrelated scores may still be functions of each other. Least squares on fixed features of the earlier scores finds
that, and takes it out.
"""

from typing import Any

import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.types import Dense, Vector
from jaxcca.stats.covariances import inverse_sqrt
from jaxcca.stats.whitening import cholesky_whitener

MOST_COMPONENTS = 10  # for which components are distinct by default, and that serve to predict later ones
_DEGREE = 6  # of the polynomial in each score
_RIDGE = 1e-4  # The features of a score with few values repeat each other.
_CHANCE_DEVIATIONS = 4  # An R² counts only by what it has over this many standard deviations above chance.


def features(scores: Dense) -> Dense:
    """Return standardised scores, their curves, and the products of their pairs.

    The features of the first j scores are the first `count_features(j)` columns.
    """
    xp = namespace(scores)
    scores = scores[:, :MOST_COMPONENTS]
    count = scores.shape[1]
    bounded = xp.tanh(scores / 2)
    curves = [bounded, 2 * bounded * bounded - 1]
    while len(curves) < _DEGREE:  # These are Chebyshev's polynomials, which are far from repeating each other.
        curves.append(2 * bounded * curves[-1] - curves[-2])
    later, earlier = np.tril_indices(count, -1)
    columns = xp.hstack([scores, *curves, bounded[:, later] * bounded[:, earlier]])
    last_score_used = np.concatenate([np.tile(np.arange(count), 1 + _DEGREE), later])
    return columns[:, np.argsort(last_score_used, stable=True)]


def count_features(earlier: Any) -> Any:
    """Return the number of `features` of this many scores."""
    earlier = np.minimum(earlier, MOST_COMPONENTS)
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
    predictors = features(scores[:, :-1])
    predictors -= predictors[:size].mean(0)
    seen_predictors = predictors[:size]

    # The features are nested, so one triangular whitener serves the regression of every score.
    width = predictors.shape[1]
    root = cholesky_whitener(seen_predictors.T @ seen_predictors / size + _RIDGE * xp.eye(width))
    white_slopes = root.T @ (seen_predictors.T @ scores[:size]) / size
    is_earlier = np.arange(width)[:, None] < count_features(np.arange(count))
    rest = scores - predictors @ (root @ xp.where(is_earlier, white_slopes, 0))
    return rest if new is None else rest[size:]


@formula()
def repeated_shares(scores: Dense) -> Vector:
    """Return each score's R² from the earlier ones, less what chance might give. A constant score repeats nothing."""
    counts = count_features(np.arange(scores.shape[1]))
    chance = (counts + _CHANCE_DEVIATIONS * np.sqrt(2 * counts)) / len(scores)
    explained = 1 - unrepeated(scores).var(0)
    return namespace(scores).where(scores.var(0) > 0, explained, 0) - chance
