"""Canonical correlation analysis."""

from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import require_range
from jaxcca._core.model import register
from jaxcca.linear._base import JointModel, Solution
from jaxcca.linear._dense import solve_pair, warn_if_forced
from jaxcca.linear._joint import Joint
from jaxcca.linear._sparse import solve_sparse


@register("cca", "Linear CCA, with an optional ridge")
class CCA(JointModel):
    """Maximise corr(Xa, Yb), each pair (a, b) uncorrelated with the earlier ones (Hotelling 1936).

    Args:
        n_components: At most the smaller rank.
        ridge: Added to the diagonal of each view's correlation matrix; by default none. For text and sparse views
            it is a share of the mean variance, by default 2 × columns / rows.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.CCA(n_components=2), (left, right)).correlations.round(2)
    array([0.82, 0.8 ], dtype=float32)
    """

    ridge: float | None = None

    def validate(self) -> None:
        super().validate()
        if self.ridge is not None:
            require_range("ridge", self.ridge, 0)

    def solve(self, rows: Rows) -> Solution:
        if not any(map(sparse.issparse, rows.views)):
            return self.solve_joint(Joint.of(rows))
        solution = solve_sparse(rows, self.n_components, self.ridge)
        if self.ridge == 0:
            used = 0 if rows.given is None else rows.given.shape[1]
            warn_if_forced([view.shape[1] for view in rows.views], rows.size, rows.size - 1 - used)
        return solution

    def solve_joint(self, joint: Joint) -> Solution:
        solution = solve_pair(joint, self.n_components, self.ridge or 0.0)
        if not self.ridge:
            warn_if_forced(solution.ranks or (), joint.size, joint.dof)
        return solution
