"""Predicting one view from the scores of several others at once, whichever of them are at hand."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.types import AnyArray, Dense, Vector
from jaxcca.data.inputs import Schemas
from jaxcca.fitting.heads import Head
from jaxcca.stats.covariances import nonzero
from jaxcca.stats.whitening import least_squares

# Scores have unit variance, and may part the levels of a label perfectly. Their variance within a level is floored.
_LEAST_VARIANCE_WITHIN = 1e-2


class KnownScores(NamedTuple):
    """The scores of some views side by side, and their moments with a target view on the training rows."""

    scores: Float[AnyArray, "rows scores"]
    covariance: Float[AnyArray, "scores scores"]  # divided by the number of rows, as the shares of labels are
    with_target: Float[AnyArray, "scores target"]  # a covariance too
    first_slopes: Float[AnyArray, "components target"]  # of the target on the first view's scores alone
    target_mean: Vector

    @classmethod
    def of(
        cls, scores: dict[int, Dense], to: int, heads: tuple[Head, ...], schemas: Schemas, covariance: Dense
    ) -> "KnownScores":
        """Gather the moments for target view `to`. The `covariance` is that of all the views' scores."""
        xp = namespace(scores, heads, covariance)
        n_components = len(covariance) // len(heads)
        spans = []
        slopes = []
        with_target = []
        for view in scores:
            span = np.arange(view * n_components, (view + 1) * n_components)
            head = heads[view]
            to_others = head.other if head.other_given is None else head.other_given
            view_slopes = to_others.weights[:n_components, np.array(schemas.columns_of(to, view))]
            spans.append(span)
            slopes.append(view_slopes)
            with_target.append(covariance[np.ix_(span, span)] @ view_slopes)
        known = np.concatenate(spans)
        first = next(iter(scores))
        return cls(
            scores=xp.hstack(list(scores.values())),
            covariance=covariance[np.ix_(known, known)],
            with_target=xp.vstack(with_target),
            first_slopes=slopes[0],
            target_mean=heads[first].other.offset[np.array(schemas.columns_of(to, first))],
        )

    def correction(self) -> Float[np.ndarray, "rows target"]:
        """Return what to add to the first view's prediction, to make it the regression on all the scores.

        That prediction already holds the target's mean and the effect of Z.
        """
        change = least_squares(self.covariance, self.with_target)
        change[: len(self.first_slopes)] -= self.first_slopes
        return self.scores @ change

    @formula()
    def probabilities(self) -> Float[AnyArray, "rows levels"]:
        """Return each level's probability by linear discriminant analysis, with all equally likely beforehand.

        The target must be the indicators of one label, so that its mean is each level's share of the rows.
        """
        xp = namespace(self)
        shares = self.target_mean
        centres = self.with_target / nonzero(shares)
        within = self.covariance - (centres * shares) @ centres.T
        variances, axes = xp.linalg.eigh(within)
        directions = axes / xp.maximum(variances, _LEAST_VARIANCE_WITHIN) @ axes.T @ centres
        logits = self.scores @ directions - (centres * directions).sum(0) / 2
        logits = xp.where(shares > 0, logits, -np.inf)
        odds = xp.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)
