"""CCA that withstands outliers."""

import math
from typing import Annotated, NamedTuple

import numpy as np
import scipy

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, NonNegative, Within
from jaxcca._core.model import register
from jaxcca.linear._base import LinearModel
from jaxcca.linear._solution import Solution
from jaxcca.linear._variates import variates
from jaxcca.linear.canonical import CCA
from jaxcca.stats.whitening import whitener
from jaxcca.transforms.transform import Transform

_LEVEL = 0.01  # the chance that Gaussian rows have any outlier; and if there is one, that a Gaussian row is called one
_MOST_FITS = 5  # of CCA, each to the rows that the scores of the last one kept
_MOST_STEPS = 20  # of concentration, and of reweighting
_TRIAL_STEPS = 2  # of concentration, which are enough to tell a good start (Rousseeuw and Van Driessen 1999)
_SETTLED = 1e-3  # a step that moves a smaller share of the rows, or of each direction's variance, is the last
_CLIP = 3  # median deviations, beyond which a cell has no more say in a start
_LEAST_LENGTH = 1e-9  # keeps a row that lies at the median from being divided by 0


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

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        return variates(self, rows)

    def solve(self, rows: Batch) -> Solution:
        return CCA(self.n_components, ridge=self.ridge).solve(rows)

    def inliers(self, rows: Batch) -> np.ndarray:
        """Return a mask of the rows that are outliers neither in the columns nor in the scores.

        The scores depend on the rows that are kept, so the model is refitted until those settle.
        """
        if rows.weights is not None:
            raise InputError("RobustCCA judges each row by itself, and cannot weigh them; leave out sample_weight")
        rows = to_host(rows)
        core = math.ceil((1 - self.contamination) * rows.size)
        is_near = _inliers(np.hstack(rows.views), core)
        is_kept = is_near
        for _ in range(_MOST_FITS):
            projections = self.solve(rows.take(is_kept)).projections
            scores = np.hstack([project(x[is_near]) for project, x in zip(projections, rows.views, strict=True)])
            was_kept = is_kept
            is_kept = is_near.copy()
            is_kept[is_near] = _inliers(scores, core)
            if (is_kept != was_kept).mean() < _SETTLED:
                break
        return is_kept


class _Ellipsoid(NamedTuple):
    """The mean and covariance of some rows, as a measure of all the rows.

    Attributes:
        volume: The log determinant of the covariance.
        distances: Every row's squared Mahalanobis distance.
        rank: That of the covariance.
    """

    volume: float
    distances: np.ndarray
    rank: int

    @classmethod
    def of(cls, x: np.ndarray, is_kept: np.ndarray) -> "_Ellipsoid":
        """Return the ellipsoid of the kept rows' covariance, with every row's squared distance from its centre."""
        centred = x - x[is_kept].mean(0)
        kept = centred[is_kept]
        root, rank = whitener(kept.T @ kept / (len(kept) - 1))
        root = root[:, :rank]
        white = centred @ root
        return cls(-np.linalg.slogdet(root.T @ root)[1], np.einsum("ij,ij->i", white, white), int(rank))


def _inliers(x: np.ndarray, core: int) -> np.ndarray:
    """Mark the `core` rows of least covariance determinant, and all the rows that those can explain."""
    x = x - np.median(x, 0)
    spread = np.median(np.abs(x), 0)
    # Where most rows share a value, as in an indicator, the rest would all be infinitely far.
    x = x[:, spread > 0] / spread[spread > 0]
    size, width = x.shape
    if core <= 2 * width:
        raise InputError(
            f"{size} rows are too few to find outliers among {width} columns; use over {2 * width * size // core} "
            "rows, fewer columns or a smaller contamination"
        )
    if not width or core >= size:
        return np.ones(size, bool)

    trials = [_concentrated(x, distances, core, _TRIAL_STEPS) for distances in _starts(x)]
    best = min(trials, key=lambda trial: trial.volume)
    _, distances, rank = _concentrated(x, best.distances, core, _MOST_STEPS)
    # The core is the middle of the sample, so its covariance is too small. Its farthest row shows by how much.
    distances *= scipy.stats.chi2.ppf(core / size, rank) / np.sort(distances)[core - 1]
    is_kept = distances <= scipy.stats.chi2.isf(_LEVEL, rank)
    for _ in range(_MOST_STEPS):
        chances = _chances(x, is_kept)
        was_kept = is_kept
        is_kept = chances >= min(_LEVEL, np.sort(chances)[-core])
        if (is_kept != was_kept).mean() < _SETTLED:
            break
    has_outlier = chances.min() < _LEVEL / size
    return is_kept if has_outlier else np.ones(size, bool)


def _starts(x: np.ndarray) -> list[np.ndarray]:
    """Return three guesses at how far out each row is, by measures that far rows cannot steer."""
    lengths = np.linalg.norm(x, axis=1)
    starts = [lengths]
    for bounded in (x.clip(-_CLIP, _CLIP), x / np.maximum(lengths, _LEAST_LENGTH)[:, None]):
        root = whitener(bounded.T @ bounded / len(x)).matrix
        starts.append(np.square(x @ root).sum(1))
    return starts


def _concentrated(x: np.ndarray, distances: np.ndarray, core: int, steps: int) -> _Ellipsoid:
    """Fit the `core` nearest rows, and measure again, up to `steps` times. Each step lowers the determinant."""
    ellipsoid = _Ellipsoid(np.inf, distances, 0)
    for _ in range(steps):
        volume, distances, _ = ellipsoid
        ellipsoid = _Ellipsoid.of(x, distances <= np.sort(distances)[core - 1])
        if ellipsoid.volume > volume - _SETTLED * ellipsoid.rank:
            break
    return ellipsoid


def _chances(x: np.ndarray, is_kept: np.ndarray) -> np.ndarray:
    """Return for each row the chance that a Gaussian one lies as far from the kept rows (Cerioli 2010)."""
    stats = scipy.stats
    _, distances, rank = _Ellipsoid.of(x, is_kept)
    m = is_kept.sum()
    # The kept rows lack the Gaussian's tail, so their covariance is a little too small.
    distances = distances * stats.chi2.cdf(stats.chi2.isf(_LEVEL, rank), rank + 2) / (1 - _LEVEL)
    # A kept row has drawn the estimate towards itself, and the rest have not.
    if_kept = stats.beta.sf(distances * m / (m - 1) ** 2, rank / 2, (m - rank - 1) / 2)
    if_left_out = stats.f.sf(distances * m * (m - rank) / ((m * m - 1) * rank), rank, m - rank)
    return np.where(is_kept, if_kept, if_left_out)
