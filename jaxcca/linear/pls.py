"""Partial least squares."""

import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.model import register
from jaxcca.linear._base import JointModel, Solution
from jaxcca.linear._dense import solve_pair
from jaxcca.linear._joint import Joint
from jaxcca.linear._sparse import solve_sparse


@register("pls", "Partial least squares: greatest covariance, stable with few rows")
class PLS(JointModel):
    """Maximise cov(Xa, Yb) for |a| = |b| = 1, on standardised columns: the SVD of the cross-correlations.

    This is CCA with an infinite ridge. The components with the most covariance are kept, and then ordered
    by correlation like every model's. A view's scores need not be uncorrelated.

    Args:
        n_components: At most the smaller rank.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.PLS(n_components=2), (left, right)).weights(view=0).shape
    (32, 2)
    """

    def solve(self, rows: Rows) -> Solution:
        if any(map(sparse.issparse, rows.views)):
            return solve_sparse(rows, self.n_components, np.inf)
        return self.solve_joint(Joint.of(rows))

    def solve_joint(self, joint: Joint) -> Solution:
        return solve_pair(joint, self.n_components, np.inf)
