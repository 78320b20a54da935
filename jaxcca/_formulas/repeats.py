"""What the earlier scores predict of each later one, by least squares on fixed curves and products of them."""

import numpy as np

from jaxcca._core.types import Dense, Vector
from jaxcca._formulas.moments import standardizer
from jaxcca._runtime.arrays import formula, namespace

MOST_COMPONENTS = 10  # for which components are distinct by default, and that serve to predict later ones
_DEGREE = 6


def features(scores: Dense) -> Dense:
    """Of standardised scores. Those of the first j are the first `count_features(j)` columns."""
    xp, columns = namespace(scores), []
    bounded = xp.tanh(scores.T[:MOST_COMPONENTS] / 2)
    for j, x in enumerate(bounded):
        curves = [x, 2 * x * x - 1]
        while len(curves) < _DEGREE:  # Chebyshev's polynomials, which are far from repeating each other
            curves.append(2 * x * curves[-1] - curves[-2])
        columns += [scores[:, j], *curves, *(bounded[:j] * x)]
    return xp.stack(columns).T


def count_features(earlier: Vector) -> Vector:
    earlier = np.minimum(earlier, MOST_COMPONENTS)
    return earlier * (1 + _DEGREE) + earlier * (earlier - 1) // 2


@formula()
def unrepeated(seen: Dense, new: Dense | None = None) -> Dense:
    """The `new` scores, standardised, less what their earlier columns predict by a regression on the `seen`.

    By default they are the same.
    """
    xp, scale = namespace(seen, new), standardizer(seen)
    seen = scale(seen)
    new = seen if new is None else scale(new)
    known = features(seen[:, :-1])
    known -= (mean := known.mean(0))
    # The features are nested, so one triangular factor whitens them for every regression.
    root = xp.linalg.inv(xp.linalg.cholesky(known.T @ known / len(known) + 1e-4 * xp.eye(known.shape[1]))).T
    is_earlier = np.arange(len(root))[:, None] < count_features(np.arange(seen.shape[1]))
    slopes = root @ (is_earlier * (root.T @ (known.T @ seen)) / len(seen))
    return new - (known if new is seen else features(new[:, :-1]) - mean) @ slopes


@formula()
def repeated_shares(scores: Dense) -> Vector:
    """Each score's R² from the earlier ones, less what chance might give."""
    count, rest = count_features(np.arange(scores.shape[1])), unrepeated(scores)
    chance = (count + 4 * np.sqrt(2 * count)) / len(scores)
    return (scores.var(0) > 0) * (1 - rest.var(0)) - chance
