"""What the earlier scores predict of each later one, by least squares on fixed curves and products of them."""

import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.types import Dense, Vector
from jaxcca.stats.sums import inverse_sqrt

MOST_COMPONENTS = 10  # for which components are distinct by default, and that serve to predict later ones
_DEGREE = 6


def features(scores: Dense) -> Dense:
    """Of standardised scores. Those of the first j are the first `count_features(j)` columns."""
    xp, scores = namespace(scores), scores[:, :MOST_COMPONENTS]
    bounded, count = xp.tanh(scores / 2), scores.shape[1]
    curves = [bounded, 2 * bounded * bounded - 1]
    while len(curves) < _DEGREE:  # Chebyshev's polynomials, which are far from repeating each other
        curves.append(2 * bounded * curves[-1] - curves[-2])
    later, earlier = np.tril_indices(count, -1)
    columns = xp.hstack([scores, *curves, bounded[:, later] * bounded[:, earlier]])
    last_score = np.concatenate([np.tile(np.arange(count), 1 + _DEGREE), later])
    return columns[:, np.argsort(last_score, stable=True)]


def count_features(earlier: Vector) -> Vector:
    earlier = np.minimum(earlier, MOST_COMPONENTS)
    return earlier * (1 + _DEGREE) + earlier * (earlier - 1) // 2


@formula()
def unrepeated(seen: Dense, new: Dense | None = None) -> Dense:
    """The `new` scores, standardised, less what their earlier columns predict by a regression on the `seen`.

    By default they are the same.
    """
    xp, size = namespace(seen, new), len(seen)
    scores = xp.vstack([seen] if new is None else [seen, new], dtype=float)
    scores = scores - scores[0]  # which makes a constant column exactly 0
    scores -= scores[:size].mean(0)
    scores *= inverse_sqrt(xp.square(scores[:size]).sum(0) / (size - 1))
    predictors = features(scores[:, :-1])
    predictors -= predictors[:size].mean(0)
    known = predictors[:size]
    # The features are nested, so one triangular factor whitens them for every regression.
    root = xp.linalg.inv(xp.linalg.cholesky(known.T @ known / len(known) + 1e-4 * xp.eye(known.shape[1]))).T
    is_earlier = np.arange(len(root))[:, None] < count_features(np.arange(seen.shape[1]))
    slopes = root @ (is_earlier * (root.T @ (known.T @ scores[:size])) / size)
    return (scores - predictors @ slopes)[0 if new is None else size :]


@formula()
def repeated_shares(scores: Dense) -> Vector:
    """Each score's R² from the earlier ones, less what chance might give."""
    count, rest = count_features(np.arange(scores.shape[1])), unrepeated(scores)
    chance = (count + 4 * np.sqrt(2 * count)) / len(scores)
    return (scores.var(0) > 0) * (1 - rest.var(0)) - chance
