"""What a model in closed form provides."""

from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.batch import Rows
from jaxcca._core.model import Model
from jaxcca._core.types import Dense, Params, Vector
from jaxcca.stats.affine import Affine
from jaxcca.stats.scatter import Standardized
from jaxcca.stats.sums import Blocks
from jaxcca.transforms.transform import Transform


class Structure(NamedTuple):
    """How a model's scores relate to the columns. Each tuple has columns × components for each view."""

    scores: Dense | None = None  # the covariance of all the views' scores, side by side
    standardized: tuple[Dense, ...] | None = None  # the weights on standardised columns
    loadings: tuple[Dense, ...] | None = None
    cross_loadings: tuple[Dense, ...] | None = None
    selected: tuple[Dense, ...] | None = None  # a sparse model's weights
    spectrum: Vector | None = None  # every canonical correlation, where the classical tests apply
    sizes: Vector | None = None  # for those tests: the two ranks, and the degrees of freedom
    kurtosis: Vector | None = None  # of each component, in the view where it is greatest


class ScoreMoments(NamedTuple):
    """The covariances of each view's columns with each view's scores, and with the standardised columns of Z."""

    given: Standardized | None
    with_scores: Blocks
    with_given: list[Dense]


class Solution(NamedTuple):
    """A linear fit: the map from each view to its scores, their correlations, and each view's rank."""

    projections: tuple[Affine, ...]
    correlations: Vector
    ranks: tuple[Any, ...] | None = None
    params: Params = None
    structure: Structure = Structure()
    unsettled: Any = 0  # components whose iteration stopped at its limit
    moments: ScoreMoments | None = None  # which spare the heads a pass over the rows


class LinearModel(Model):
    """A model that is linear in its views, or in what its transforms make of them."""

    def transforms(self, rows: Rows) -> tuple[Transform, ...]:
        return (Transform(),) * len(rows.views)

    def inliers(self, rows: Rows) -> np.ndarray | None:
        """Marks the transformed rows to fit, if the model leaves any out."""
        return None

    def solve(self, rows: Rows) -> Solution:
        """The rows may be on a device. The solution is on the host."""
        raise NotImplementedError


class JointModel(LinearModel):
    """A model that needs only the joint covariance of dense views, and so can fit a stream in one pass."""

    def solve_joint(self, joint: Any) -> Solution:
        raise NotImplementedError
