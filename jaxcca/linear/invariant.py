"""Partial CCA whose scores Z cannot predict."""

from typing import ClassVar, NamedTuple

import jax
import numpy as np
from scipy.linalg import block_diag

from jaxcca._core.arrays import formula
from jaxcca._core.batch import Rows
from jaxcca._core.errors import NonNegative
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Dense, Vector
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._dense import require_ranks
from jaxcca.linear._invariant import explained, invariant_cca
from jaxcca.linear._variates import saturated_variates
from jaxcca.stats import repeats
from jaxcca.stats.affine import Affine
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.sums import nonzero, standardizer
from jaxcca.stats.whitening import least_squares, orthonormalizer, residuals, whitener
from jaxcca.transforms import given as _given
from jaxcca.transforms.transform import Transform

INVARIANCE = 10.0
WORTHWHILE = 0.02  # the gain in mean correlation for which a model may grow more complex
_REPEATED = 0.03  # the share of a score that the earlier ones may predict
_PENALTIES = (0.0, 0.3, 1.0, 3.0, 10.0)  # on that share; the least that serves costs the least correlation
_MOST_CURVED = 0.25  # the variance of the splines' part of a score, for each unit that Z leaves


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

    def solve(self, rows: Rows) -> Solution:
        joint = _Joint.of(rows)
        weights, correlations = _solved(rows, joint, self, self.invariance)
        require_ranks(ranks := tuple(int(w.any(0).sum()) for w in weights), self.n_components, given=True)
        return Solution(tuple(map(Affine, (joint.mean[span] for span in joint.spans), weights)), correlations, ranks)

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        return saturated_variates(self, rows)

    @property
    def traits(self) -> Traits:
        distinct = self.n_components <= repeats.MOST_COMPONENTS if self.distinct is None else self.distinct
        distinct &= self.n_components > 1
        return super().traits._replace(closed_form=self, invariance=self.invariance, distinct=distinct)


def for_use_with_given(
    model: LinearModel, rows: Rows, free: Solution, n_linear: int
) -> tuple[Solution, list[Affine]] | None:
    """Encoders that keep what Z predicts, to subtract it later, if they correlate better than the `free` ones.

    That is safe only if Z's effect is nearly linear, in its first `n_linear` features. The result is the free solution,
    turned to match them, and for each view the map from its rows beside Z's to the scores given Z.
    """
    joint = _Joint.of(rows)
    (x, y, z), covariance = joint.spans, joint.covariance
    weights, correlations = _solved(rows, joint, model, invariance=0.0)
    curved = explained(covariance, z.start) - explained(covariance, z.start, z.start + n_linear)
    both = block_diag(*weights)
    if (both * (curved @ both)).sum(0).max() >= _MOST_CURVED:
        return None
    if correlations.mean() <= free.correlations.mean() + 2 * WORTHWHILE:
        return None
    overlap, direct = np.zeros((len(correlations),) * 2), []
    for span, project, w in zip((x, y), free.projections, weights, strict=True):
        overlap += project.weights.T @ covariance[span, span] @ w
        slopes = least_squares(covariance[z, z], covariance[z, span] @ w)
        direct.append(Affine(np.concatenate([joint.mean[span], joint.mean[z]]), np.vstack([w, -slopes])))
    u, _, vt = np.linalg.svd(overlap)
    turned = tuple(project.then(u @ vt) for project in free.projections)
    return free._replace(projections=turned, correlations=correlations), direct


def _solved(rows: Rows, joint: "_Joint", model: LinearModel, invariance: float) -> tuple[list[np.ndarray], np.ndarray]:
    """From a component that repeats earlier ones, the rest are solved again with those among the features of Z."""
    count = model.n_components
    weights, correlations = first = joint.solve(count, invariance)
    if not model.traits.distinct or not all(w.any(0).all() for w in weights):
        return first
    sample = rows.host_sample(4 * _given.SAMPLE)
    current, shares = _scores_and_repeats(sample, weights)
    for j in range(1, count):
        if shares[j] > _REPEATED:
            earlier = np.hstack([repeats.features(standardizer(x)(x)[:, :j]) for x in current])
            earlier = _within_reach(earlier, sample)
            wider = _Joint.of(sample._replace(given=np.hstack([sample.given, earlier])))
            for penalty in _PENALTIES:
                later = wider.solve(count - j, invariance, earlier.shape[1], penalty)[0]
                if all(w.any(0).all() for w in later):  # or else the views have nothing more to give
                    weights = [np.hstack([w[:, :j], new]) for w, new in zip(weights, later, strict=True)]
                    current, shares = _scores_and_repeats(sample, weights)
                if shares[j] <= _REPEATED:
                    break
    if weights is first[0]:
        return first
    views, both = joint.spans[2].start, block_diag(*weights)
    rest = both.T @ (joint.covariance[:views, :views] - explained(joint.covariance, views)) @ both
    turns, correlations = canonical.in_order([np.hsplit(row, 2) for row in np.vsplit(rest, 2)])
    return list(map(np.matmul, weights, turns)), correlations


def _scores_and_repeats(rows: Rows, weights: list[np.ndarray]) -> tuple[list[Dense], Vector]:
    """Each view's scores given Z, and the most of each component that the earlier ones predict."""
    each = (x @ w for x, w in zip(rows.views, weights, strict=True))
    scores = [residuals(x - x.mean(0), rows.given) for x in each]
    return scores, np.max([repeats.repeated_shares(x) for x in scores], 0)


def _within_reach(features: np.ndarray, rows: Rows) -> np.ndarray:
    """The mixtures of them that a view predicts beyond chance. Avoiding the rest too would only cost signal."""

    def white(x: np.ndarray) -> np.ndarray:
        rest = residuals(x - x.mean(0), rows.given)
        basis, rank = orthonormalizer(rest)
        return basis(rest)[:, :rank]

    features, kept = white(features), []
    for x in map(white, rows.views):
        directions, rho, _ = np.linalg.svd(features.T @ x / (rows.size - 1), full_matrices=False)
        p, q = np.minimum(np.array([x.shape[1], features.shape[1]]) / rows.size, 0.4)
        kept.append(directions[:, rho > np.sqrt(p * (1 - q)) + np.sqrt(q * (1 - p))])  # the edge of Wachter's law
    return features @ np.hstack(kept)


class _Joint(NamedTuple):
    """The moments of [X, Y, Z], on the host. Columns keep their scale, which holds the whitening's ridge."""

    mean: np.ndarray
    covariance: np.ndarray
    widths: tuple[int, int]

    @classmethod
    def of(cls, rows: Rows) -> "_Joint":
        mean, covariance = jax.device_get(_moments(rows._replace(groups=None)))
        return cls(mean, covariance, (rows.views[0].shape[1], rows.views[1].shape[1]))

    @property
    def spans(self) -> tuple[slice, slice, slice]:
        p, q = self.widths
        return slice(0, p), slice(p, p + q), slice(p + q, None)

    def solve(
        self, count: int, invariance: float, earlier: int = 0, penalty: float = 0.0
    ) -> tuple[list[np.ndarray], np.ndarray]:
        """Each view's weights, scaled so that the outputs given Z are canonical scores; and their correlations."""
        weights, rest = invariant_cca(self.covariance, self.widths, count, float(invariance), earlier, penalty)
        a, b = (w @ whitener(w.T @ rest[view][view] @ w, null=1e-14).matrix for view, w in enumerate(weights))
        u, correlations, vt = np.linalg.svd(a.T @ rest[0][1] @ b)
        signs = canonical.leading_signs(a @ u)
        return [a @ u * signs, b @ vt.T * signs], correlations.clip(max=1)


@formula()
def _moments(rows: Rows) -> tuple[Vector, Dense]:
    mean, scale, correlation = Scatter.of(rows).standardized()
    deviation = (scale > 0) / nonzero(scale)
    return mean, deviation[:, None] * correlation * deviation
