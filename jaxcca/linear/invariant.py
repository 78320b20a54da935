"""Partial CCA whose scores Z cannot predict.

`invariant_cca` is the formula, which `DPCCA` also starts from. The model then solves again any component that only
repeats the earlier ones. A covariance here is that of the columns of X, Y and Z side by side.
"""

from typing import ClassVar

import jax
import numpy as np
from scipy.linalg import block_diag

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Batch
from jaxcca._core.errors import NonNegative
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Dense, Scalar, Vector
from jaxcca.linalg import Affine
from jaxcca.linear._base import LinearModel
from jaxcca.linear._solution import (
    MOST_DISTINCT,
    Solution,
    Weights,
    cca,
    decorrelate_in_order,
    leading_signs,
    repeated_shares,
    require_ranks,
    score_features,
)
from jaxcca.linear._variates import saturated_variates
from jaxcca.stats.covariances import Blocks, inverse_sqrt, nonzero, standardizer
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.whitening import least_squares, orthonormalizer, residuals, whitener
from jaxcca.transforms.scaling import SAMPLE
from jaxcca.transforms.transform import Transform

INVARIANCE = 10.0  # the default weight on what Z predicts of a score
WORTHWHILE = 0.02  # the gain in mean correlation for which a model may grow more complex
_REPEATED = 0.03  # the share of a score that the earlier ones may predict
_PENALTIES = (0.0, 0.3, 1.0, 3.0, 10.0)  # on that share; the least that serves costs the least correlation
_REPEAT_ROWS = 4 * SAMPLE  # on which that share is measured
_MOST_CURVED = 0.25  # the variance of the splines' part of a score, for each unit that Z leaves
_CONSTANT = 1e-12  # a feature of Z with less variance than this is a constant
_FLOAT32_NULL = 1e-6  # the columns may have been rounded to float32, which cannot resolve a smaller variance
_NO_SCORE = 1e-14  # the variance of a component that the views do not have
_WIDEST = 0.4  # columns for each row. Beyond a half, chance alone would reach a correlation of 1


@register("invariant-cca", "Linear partial CCA whose scores are free of Z, curved effects too, without Z")
class InvariantCCA(LinearModel):
    """Maximise cov(Xa, Yb | Z), where var(Xa | Z) + `invariance` × var(E[Xa | Z]) = 1, and the same for Yb.

    It is `DPCCA`'s objective for linear encoders, in closed form, and what `DPCCA` falls back on. `fit` gives it the
    same whitened views, the same curves and interactions of Z, and the same check on held-out rows.

    Args:
        n_components: At most the smaller rank.
        invariance: How hard the scores are kept free of Z, so that `transform` needs no Z. At 0 this is partial CCA.
        splines: As in `PCCA`.
        terms: As in `PCCA`.
        distinct: Whether a component that the earlier scores predict is solved again, given curves and products of
            those. By default it is, for up to 10 components.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.InvariantCCA(n_components=2), (left, right), given=digit).transform(left).shape
    (1797, 2)
    """

    invariance: NonNegative = INVARIANCE
    splines: tuple[str | int, ...] | None = static(default=None, kw_only=True)
    terms: str | None = static(default=None, kw_only=True)
    distinct: bool | None = static(default=None, kw_only=True)

    needs_given: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        distinct = self.n_components <= MOST_DISTINCT if self.distinct is None else self.distinct
        distinct &= self.n_components > 1
        return super().traits._replace(closed_form=self, invariance=self.invariance, distinct=distinct)

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        return saturated_variates(self, rows)

    def solve(self, rows: Batch) -> Solution:
        """Find the components from the joint covariance of the views and Z, and check that there are enough."""
        mean, covariance = _host_moments(rows)
        (a, b), correlations = _components(self, rows, covariance, self.invariance)
        ranks = int(a.any(0).sum()), int(b.any(0).sum())
        require_ranks(ranks, self.n_components, given=True)
        x, y, _ = _spans(_widths(rows))
        return Solution((Affine(mean[x], a), Affine(mean[y], b)), correlations, ranks)


@formula("widths", "count", "earlier")
def invariant_cca(
    covariance: Dense, widths: tuple[int, int], count: int, strength: Scalar, earlier: int = 0, penalty: Scalar = 0.0
) -> tuple[list[Weights], Blocks]:
    """Maximise cov(Xa, Yb | Z), with var(Xa | Z) + `strength` × var(E[Xa | Z]) = 1, and the same for Yb.

    Args:
        covariance: That of [X, Y, Z], with X and Y whitened under a ridge. What that took from a column's variance of
            1 is its ridge here.
        widths: The numbers of columns of X and Y.
        count: The number of components.
        strength: The weight on what Z predicts.
        earlier: How many of the last columns of Z are features of earlier scores.
        penalty: The weight on what those add, in place of `strength`.

    Returns:
        Each view's weights, and the views' covariances given Z.
    """
    x, y, z = _spans(widths)
    views = slice(z.start)
    by_z = _explained(covariance, z.start)
    rest = covariance[views, views] - by_z
    ridges = (1 - covariance.diagonal()[views]).clip(_FLOAT32_NULL)
    constraint = rest + strength * by_z + namespace(covariance).diag(ridges)
    if earlier:
        by_earlier = by_z - _explained(covariance, z.start, -earlier)
        constraint += (penalty - strength) * by_earlier
    x_root = whitener(constraint[x, x]).matrix
    y_root = whitener(constraint[y, y]).matrix
    (u, v), _ = cca(x_root.T @ rest[x, y] @ y_root, count, min(widths))
    return [x_root @ u, y_root @ v], [[rest[i, j] for j in (x, y)] for i in (x, y)]


def for_use_with_given(
    model: LinearModel, rows: Batch, free: Solution, n_linear: int
) -> tuple[Solution, list[Affine]] | None:
    """Try encoders that keep what Z predicts, to subtract it later, in place of those that are `free` of Z.

    Return None unless they correlate clearly better, and Z's effect is nearly linear: in its first `n_linear` features.
    Otherwise return the free solution turned to match them, and each view's map from [view, Z] to its scores given Z.
    """
    mean, covariance = _host_moments(rows)
    x, y, z = _spans(_widths(rows))
    weights, correlations = _components(model, rows, covariance, invariance=0.0)
    by_curves = _explained(covariance, z.start) - _explained(covariance, z.start, z.start + n_linear)
    both = block_diag(*weights)
    is_curved = (both * (by_curves @ both)).sum(0).max() >= _MOST_CURVED
    if is_curved or correlations.mean() <= free.correlations.mean() + 2 * WORTHWHILE:
        return None

    overlap = np.zeros((len(correlations), len(correlations)))
    direct = []
    for span, projection, w in zip((x, y), free.projections, weights, strict=True):
        overlap += projection.weights.T @ covariance[span, span] @ w
        slopes = least_squares(covariance[z, z], covariance[z, span] @ w)
        direct.append(Affine(np.concatenate([mean[span], mean[z]]), np.vstack([w, -slopes])))
    u, _, vt = np.linalg.svd(overlap)  # the nearest rotation (Procrustes)
    turned = tuple(projection.then(u @ vt) for projection in free.projections)
    return free._replace(projections=turned, correlations=correlations), direct


def _components(model: LinearModel, rows: Batch, covariance: Dense, invariance: float) -> tuple[list[Weights], Vector]:
    """Return each view's weights and the correlations, with distinct components if the model asks for those."""
    widths = _widths(rows)
    weights, correlations = _canonical_components(covariance, widths, model.n_components, invariance)
    if not model.traits.distinct or not _is_complete(weights):
        return weights, correlations
    distinct = _without_repeats(rows.host_sample(_REPEAT_ROWS), weights, invariance)
    if distinct is weights:
        return weights, correlations

    # Components from different solutions may correlate, so each loses what the earlier ones explain of it.
    width = sum(widths)
    both = block_diag(*distinct)
    of_scores = both.T @ (covariance[:width, :width] - _explained(covariance, width)) @ both
    turns, correlations = decorrelate_in_order([np.hsplit(row, 2) for row in np.vsplit(of_scores, 2)])
    return list(map(np.matmul, distinct, turns)), correlations


def _canonical_components(
    covariance: Dense, widths: tuple[int, int], count: int, invariance: float, earlier: int = 0, penalty: float = 0.0
) -> tuple[list[Weights], Vector]:
    """Return the weights of `invariant_cca`, mixed so that the scores given Z are canonical, and the correlations."""
    weights, rest = invariant_cca(covariance, widths, count, float(invariance), earlier, penalty)
    a, b = (w @ whitener(w.T @ rest[i][i] @ w, null=_NO_SCORE).matrix for i, w in enumerate(weights))
    u, correlations, vt = np.linalg.svd(a.T @ rest[0][1] @ b)
    signs = leading_signs(a @ u)
    return [a @ u * signs, b @ vt.T * signs], correlations.clip(max=1)


def _without_repeats(rows: Batch, weights: list[Weights], invariance: float) -> list[Weights]:
    """Return weights whose scores do not repeat earlier ones: the same list, if that is so already.

    From a component that does repeat them, the rest are solved again with features of the earlier scores added to Z.
    """
    count = weights[0].shape[1]
    scores, shares = _scores_and_repeats(rows, weights)
    for k in range(1, count):
        if not shares[k] > _REPEATED:
            continue
        features = np.hstack([score_features(standardizer(x)(x)[:, :k]) for x in scores])
        earlier = _within_reach(features, rows)
        _, covariance = _host_moments(rows._replace(given=np.hstack([rows.given, earlier])))
        for penalty in _PENALTIES:
            later, _ = _canonical_components(
                covariance, _widths(rows), count - k, invariance, earlier.shape[1], penalty
            )
            if _is_complete(later):  # or else the views have nothing more to give
                weights = [np.hstack([old[:, :k], new]) for old, new in zip(weights, later, strict=True)]
                scores, shares = _scores_and_repeats(rows, weights)
            if shares[k] <= _REPEATED:
                break
    return weights


def _is_complete(weights: list[Weights]) -> bool:
    """Say whether no component is zero in either view."""
    return all(w.any(0).all() for w in weights)


def _scores_and_repeats(rows: Batch, weights: list[Weights]) -> tuple[list[Dense], Vector]:
    """Return each view's scores given Z, and the most of each component that the earlier ones predict in any view."""
    raw = (x @ w for x, w in zip(rows.views, weights, strict=True))
    scores = [residuals(x - x.mean(0), rows.given) for x in raw]
    return scores, np.max([repeated_shares(x) for x in scores], 0)


def _within_reach(columns: Dense, rows: Batch) -> Dense:
    """Return the mixtures of these columns that a view predicts beyond chance. Avoiding the rest would cost signal."""

    def white_given_z(x: Dense) -> Dense:
        rest = residuals(x - x.mean(0), rows.given)
        to_white, rank = orthonormalizer(rest)
        return to_white(rest)[:, :rank]

    white = white_given_z(columns)
    kept = []
    for x in map(white_given_z, rows.views):
        directions, correlations, _ = np.linalg.svd(white.T @ x / (rows.size - 1), full_matrices=False)
        p = min(x.shape[1] / rows.size, _WIDEST)
        q = min(white.shape[1] / rows.size, _WIDEST)
        by_chance = np.sqrt(p * (1 - q)) + np.sqrt(q * (1 - p))  # the edge of Wachter's law
        kept.append(directions[:, correlations > by_chance])
    return white @ np.hstack(kept)


def _explained(covariance: Dense, start: int, stop: int | None = None) -> Dense:
    """Return the covariance of what columns `start` to `stop` predict of those before them."""
    z = slice(start, stop)
    scale = inverse_sqrt(covariance[z, z].diagonal(), _CONSTANT)
    root = whitener(scale[:, None] * covariance[z, z] * scale, null=_FLOAT32_NULL).matrix
    with_white = covariance[:start, z] * scale @ root
    return with_white @ with_white.T


def _widths(rows: Batch) -> tuple[int, int]:
    return rows.views[0].shape[1], rows.views[1].shape[1]


def _spans(widths: tuple[int, int]) -> tuple[slice, slice, slice]:
    """Return where X, Y and Z lie among the columns."""
    p, q = widths
    return slice(0, p), slice(p, p + q), slice(p + q, None)


def _host_moments(rows: Batch) -> tuple[Vector, Dense]:
    """Return the mean and covariance of [X, Y, Z]. The columns keep their scale, which holds the whitening's ridge."""
    return jax.device_get(_moments(rows._replace(groups=None)))


@formula()
def _moments(rows: Batch) -> tuple[Vector, Dense]:
    mean, scale, correlation = Scatter.of(rows).standardized()
    deviations = (scale > 0) / nonzero(scale)
    return mean, deviations[:, None] * correlation * deviations
