"""Predictions from the scores of several views at once, whichever of them are at hand."""

from typing import NamedTuple

import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.types import Dense
from jaxcca.data.schemas import Schemas
from jaxcca.fitting.heads import Head
from jaxcca.stats.sums import nonzero
from jaxcca.stats.whitening import least_squares


class Known(NamedTuple):
    """Some views' scores side by side. The rest is of the training rows."""

    scores: Dense
    covariance: Dense  # over the number of rows, as the shares of labels are
    cross: Dense  # the scores' covariance with the target
    first_slopes: Dense  # of the target on the first view's scores alone
    target_mean: Dense

    @classmethod
    def of(
        cls, scores: dict[int, Dense], to: int, heads: tuple[Head, ...], schemas: Schemas, covariance: Dense
    ) -> "Known":
        xp = namespace(scores, heads, covariance)
        count, first = len(covariance) // len(heads), next(iter(scores))
        spans = {view: np.arange(view * count, (view + 1) * count) for view in scores}
        maps = {view: heads[view].other_given or heads[view].other for view in scores}
        slopes = {view: maps[view].weights[:count, np.array(schemas.columns_of(to, view))] for view in scores}
        used = np.concatenate(list(spans.values()))
        return cls(
            xp.hstack(list(scores.values())),
            covariance[np.ix_(used, used)],
            xp.vstack([covariance[np.ix_(span, span)] @ slopes[view] for view, span in spans.items()]),
            slopes[first],
            heads[first].other.offset[np.array(schemas.columns_of(to, first))],
        )

    def correction(self) -> np.ndarray:
        """To the first view's prediction, which holds the means and Z's effect: all the scores replace its own."""
        change = least_squares(self.covariance, self.cross)
        change[: len(self.first_slopes)] -= self.first_slopes
        return self.scores @ change

    @formula()
    def probabilities(self) -> Dense:
        """By linear discriminant analysis, for a target of indicators. Every level is equally likely beforehand."""
        xp, shares = namespace(self), self.target_mean
        centres = self.cross / nonzero(shares)
        # The covariance within the levels, floored: scores may part them perfectly.
        values, vectors = xp.linalg.eigh(self.covariance - (centres * shares) @ centres.T)
        directions = vectors / xp.maximum(values, 1e-2) @ vectors.T @ centres
        logits = xp.where(shares > 0, self.scores @ directions - (centres * directions).sum(0) / 2, -np.inf)
        odds = xp.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)
