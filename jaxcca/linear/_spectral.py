"""The models that one eigenproblem solves, after each view is whitened as far as its ridge allows."""

from typing import Any

from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import settings, static
from jaxcca.linear._base import JointModel, Solution
from jaxcca.linear._dense import of_pair, solve_pair, warn_if_forced
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel, Penalty
from jaxcca.linear._sparse import solve_sparse


class SpectralModel(PenalizedModel, JointModel):
    """Of two views. One with no `ridge` among its settings has an infinite one."""

    pca: Any = static(default=None, kw_only=True)

    def components(self, rows: Rows | Joint, penalty: Penalty) -> Solution:
        """Their joint covariance serves as well as the rows."""
        joint = rows if isinstance(rows, Joint) else Joint.of(rows)
        return of_pair(joint, self.n_components, penalty.ridge, penalty.pca)

    def solve(self, rows: Rows) -> Solution:
        if not self._has_sparse(rows):
            return self.solve_joint(Joint.of(rows))
        ridges = self._each("ridge", 2, None if "ridge" in settings(self) else float("inf"))
        solution = solve_sparse(rows, self.n_components, ridges)
        if ridges == [0, 0]:
            used = 0 if rows.given is None else rows.given.shape[1]
            warn_if_forced([view.shape[1] for view in rows.views], rows.size, rows.size - 1 - used)
        return solution

    def solve_joint(self, joint: Joint) -> Solution:
        penalty = self.penalty([len(row[0]) for row in joint.blocks])
        solution = solve_pair(joint, self.n_components, penalty.ridge, penalty.pca)
        warn_if_forced(solution.ranks or (), joint.size, joint.dof, penalty.ridge)
        return solution

    def _has_sparse(self, rows: Rows) -> bool:
        if (found := any(map(sparse.issparse, rows.views))) and self.pca is not None:
            raise InputError("pca needs dense views; leave it out, or pass arrays")
        return found
