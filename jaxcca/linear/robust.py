"""CCA that withstands outliers."""

import math
from typing import Annotated, Any

import numpy as np
import scipy

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, NonNegative, Within
from jaxcca._core.model import register
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._variates import variates
from jaxcca.linear.canonical import CCA
from jaxcca.stats.whitening import whitener
from jaxcca.transforms.transform import Transform

_LEVEL = 0.01  # the chance that Gaussian rows have any outlier; and if there is one, that a Gaussian row is called one
_MOST_STEPS, _MOST_FITS = 20, 5


@register("robust-cca", "CCA of the rows that are neither far out nor mismatched")
class RobustCCA(LinearModel):
    """CCA from the reweighted minimum covariance determinant (Rousseeuw and Van Driessen 1999; Croux and Dehon 2002).

    Rows are judged in all the columns, and then in the scores, where a mismatched pair stands out. None is left out
    unless one is too far for the whole sample (Cerioli 2010), so on Gaussian rows this is CCA.
    `fitted.params["inliers"]` marks the rows that were kept, and `correlations` are theirs. A mismatched row near the
    mean looks like any other, so many such rows lower those, though they hardly turn the components.

    Args:
        n_components: At most the smaller rank.
        contamination: The largest share of bad rows to allow for, below 0.5.
        ridge: As in `CCA`, for the rows that are kept.

    >>> import jaxcca, numpy as np
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500, 2))
    >>> y = np.vstack([100 + noise[:50], x[50:] + 0.3 * noise[50:]])
    >>> bool(jaxcca.fit(jaxcca.RobustCCA(n_components=1), (x, y)).params["inliers"][:50].any())
    False
    """

    contamination: Annotated[float, Within(0, 0.5)] = 0.4
    ridge: NonNegative = 0.0

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        return variates(self, rows)

    def solve(self, rows: Rows) -> Solution:
        return CCA(self.n_components, ridge=self.ridge).solve(rows)

    def inliers(self, rows: Rows) -> Any:
        if rows.weights is not None:
            raise InputError("RobustCCA judges each row by itself, and cannot weigh them; leave out sample_weight")
        rows, core = to_host(rows), math.ceil((1 - self.contamination) * rows.size)
        kept = near = _inliers(np.hstack(rows.views), core)
        for _ in range(_MOST_FITS):
            maps = self.solve(rows.take(kept)).projections
            scores = np.hstack([project(x[near]) for project, x in zip(maps, rows.views, strict=True)])
            before, kept = kept, near.copy()
            kept[near] = _inliers(scores, core)
            if (kept != before).mean() < 1e-3:
                break
        return kept


def _inliers(x: np.ndarray, core: int) -> np.ndarray:
    """The `core` rows of least covariance determinant, and all that those can explain."""
    x = x - np.median(x, 0)
    spread = np.median(np.abs(x), 0)
    # Where most rows share a value, as in an indicator, the rest would all be infinitely far.
    x = x[:, spread > 0] / spread[spread > 0]
    (size, width), everything = x.shape, np.ones(len(x), bool)
    if core <= 2 * width:
        raise InputError(
            f"{size} rows are too few to find outliers among {width} columns; use over {2 * width * size // core} "
            "rows, fewer columns or a smaller contamination"
        )
    if not width or core >= size:
        return everything
    lengths = np.linalg.norm(x, axis=1, keepdims=True)
    guesses = x.clip(-3, 3), x / np.maximum(lengths, 1e-9)  # correlations that far rows cannot steer
    starts = [lengths[:, 0], *(np.square(x @ whitener(own.T @ own / size).matrix).sum(1) for own in guesses)]
    trials = [_concentrated(x, own, core, 2) for own in starts]
    _, distances, rank = _concentrated(x, min(trials, key=lambda own: own[0])[1], core, _MOST_STEPS)
    distances *= scipy.stats.chi2.ppf(core / size, rank) / np.sort(distances)[core - 1]
    kept = distances <= scipy.stats.chi2.isf(_LEVEL, rank)
    for _ in range(_MOST_STEPS):
        chances = _chances(x, kept)
        before, kept = kept, chances >= min(_LEVEL, np.sort(chances)[-core])
        if (kept != before).mean() < 1e-3:
            break
    return kept if chances.min() < _LEVEL / size else everything


def _concentrated(x: np.ndarray, distances: np.ndarray, core: int, steps: int) -> tuple[float, np.ndarray, int]:
    """Each step keeps the rows that are nearest by the last step's covariance, which lowers its determinant."""
    volume = np.inf
    for _ in range(steps):
        before, (volume, distances, rank) = volume, _distances(x, distances <= np.sort(distances)[core - 1])
        if volume > before - 1e-3 * rank:
            break
    return volume, distances, rank


def _distances(x: np.ndarray, kept: np.ndarray) -> tuple[float, np.ndarray, int]:
    """The log determinant of the kept rows' covariance, every row's squared Mahalanobis distance, and the rank."""
    own = (x := x - x[kept].mean(0))[kept]
    root, rank = whitener(own.T @ own / (len(own) - 1))
    white = x @ (root := root[:, :rank])
    return -np.linalg.slogdet(root.T @ root)[1], np.einsum("ij,ij->i", white, white), int(rank)


def _chances(x: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """That a Gaussian row lies as far out. A kept row has drawn the estimate towards itself, and the rest have not."""
    (_, distances, rank), m, stats = _distances(x, kept), kept.sum(), scipy.stats
    distances = distances * stats.chi2.cdf(stats.chi2.isf(_LEVEL, rank), rank + 2) / (1 - _LEVEL)  # for the lost tail
    inside = stats.beta.sf(distances * m / (m - 1) ** 2, rank / 2, (m - rank - 1) / 2)
    return np.where(kept, inside, stats.f.sf(distances * m * (m - rank) / ((m * m - 1) * rank), rank, m - rank))
