"""Predictions from the scores of several views at once, whichever of them are at hand."""

from typing import NamedTuple

import numpy as np

from jaxcca._fit.heads import Head
from jaxcca._formulas.moments import nonzero
from jaxcca._formulas.whitening import least_squares
from jaxcca._inputs.schemas import Schemas


class Known(NamedTuple):
    """Some views' scores side by side. The rest is of the training rows."""

    scores: np.ndarray
    covariance: np.ndarray
    cross: np.ndarray  # the scores' covariance with the target
    first_slopes: np.ndarray  # of the target on the first view's scores alone
    target_mean: np.ndarray

    @classmethod
    def of(
        cls, scores: dict[int, np.ndarray], to: int, heads: tuple[Head, ...], schemas: Schemas, covariance: np.ndarray
    ) -> "Known":
        count, first = len(covariance) // len(heads), next(iter(scores))
        spans = {view: np.arange(view * count, (view + 1) * count) for view in scores}
        maps = {view: heads[view].other_given or heads[view].other for view in scores}
        slopes = {view: np.asarray(maps[view].weights)[:count, schemas.columns_of(to, view)] for view in scores}
        used = np.concatenate(list(spans.values()))
        return cls(
            np.hstack(list(scores.values())),
            covariance[np.ix_(used, used)],
            np.vstack([covariance[np.ix_(span, span)] @ slopes[view] for view, span in spans.items()]),
            slopes[first],
            np.asarray(heads[first].other.offset)[schemas.columns_of(to, first)],
        )

    def correction(self) -> np.ndarray:
        """To the first view's prediction, which holds the means and Z's effect: all the scores replace its own."""
        change = least_squares(self.covariance, self.cross)
        change[: len(self.first_slopes)] -= self.first_slopes
        return self.scores @ change

    def nearest_level(self) -> np.ndarray:
        """By linear discriminant analysis, for a target of indicators."""
        shares = self.target_mean
        centres = self.cross / nonzero(shares)
        # The covariance within the levels, floored: scores may part them perfectly.
        values, vectors = np.linalg.eigh(self.covariance - (centres * shares) @ centres.T)
        directions = vectors / np.maximum(values, 1e-2) @ vectors.T @ centres
        return np.where(shares > 0, self.scores @ directions - (centres * directions).sum(0) / 2, -np.inf).argmax(-1)
