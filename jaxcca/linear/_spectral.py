"""The models that one eigenproblem solves, after each view is whitened as far as its ridge allows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, settings, static
from jaxcca._core.types import Dense
from jaxcca.linear import _by_passes, _lanczos
from jaxcca.linear._base import JointModel, Solution
from jaxcca.linear._dense import forced, of_pair, solve_pair, warn_if_forced
from jaxcca.linear._iterative import LOOSEST, MOST_PASSES, PAIR, SMALL_RIDGE, Problem
from jaxcca.linear._joint import Joint
from jaxcca.linear._lobpcg import Links
from jaxcca.linear._penalized import PenalizedModel, Penalty

_ROUGH, _ROUGH_PASSES = 0.03, 60  # held-out correlations settle long before the weights do


class SpectralModel(PenalizedModel, JointModel):
    """Of two views. One with no `ridge` among its settings has an infinite one.

    It is solved exactly from the moments, or by passes over the rows, whichever costs less.
    """

    pca: Any = static(default=None, kw_only=True)

    def couplings(self, n_views: int) -> Links:
        """Return the factor on each pair's covariance in the eigenproblem."""
        return PAIR

    def components(self, rows: Rows | Joint, penalty: Penalty) -> Solution:
        """Their joint covariance serves as well as the rows."""
        joint = rows if isinstance(rows, Joint) else joint_of(self, rows)
        return of_pair(joint, self.n_components, penalty.ridge, penalty.pca, standardizes(self))

    def solve(self, rows: Rows) -> Solution:
        if passes := allowed_passes(self, rows):
            ridges = ridges_of(self, len(rows.views))
            if self.couplings(len(ridges)) == PAIR and _lanczos.suits(rows, self.n_components, ridges):
                quick, residual = _lanczos.solve(rows, self.n_components, ridges)
                if residual <= LOOSEST:
                    return quick
            problem = Problem.of(rows, ridges, standardizes(self))
            if (solution := solve_problem(self, problem, passes)) is not None:
                return solution
        return self.solve_joint(joint_of(self, rows))

    def solve_joint(self, joint: Joint) -> Solution:
        penalty = self.penalty([len(row[0]) for row in joint.blocks])
        solution = solve_pair(joint, self.n_components, penalty.ridge, penalty.pca, standardizes(self))
        warn_if_forced(solution.ranks or (), joint.size, joint.dof, penalty.ridge)
        return solution

    def _has_sparse(self, rows: Rows) -> bool:
        if (found := any(map(sparse.issparse, rows.views))) and self.pca is not None:
            raise InputError("pca needs dense views; leave it out, or pass arrays")
        return found


def standardizes(model: Model) -> bool:
    """Say whether each column of a dense view gets a variance of 1."""
    return settings(model).get("standardize", True)


def ridges_of(model: SpectralModel, n_views: int) -> list[float | None]:
    return model._each("ridge", n_views, None if "ridge" in settings(model) else np.inf)


def joint_of(model: SpectralModel, rows: Rows) -> Joint:
    return Joint.of(rows, standardizes(model))


def allowed_passes(model: Model, rows: Rows) -> int:
    """Return how long the iterative solver may try, or 0 if another way is better from the start."""
    if not isinstance(model, SpectralModel) or rows.present is not None:
        return 0
    if model._has_sparse(rows):
        return MOST_PASSES
    ridges, widths = ridges_of(model, len(rows.views)), [x.shape[1] for x in rows.views]
    gets_ridge = forced(widths, rows.size - 1) > 0
    # A view with no ridge needs its covariance in any case, and then the exact solution costs little more.
    if model.pca is not None or not all(gets_ridge if ridge is None else ridge >= SMALL_RIDGE for ridge in ridges):
        return 0
    return _by_passes.affordable_passes(rows, model.n_components, ridges == [np.inf, np.inf])


def solve_problem(model: SpectralModel, problem: Problem, most_passes: int = MOST_PASSES) -> Solution | None:
    """Return None if fewer passes than the usual limit were allowed, and did not suffice."""
    n_views, size = len(problem.widths), round(float(problem.covariances.dof)) + 1
    ridges, links, pairs = ridges_of(model, n_views), model.couplings(n_views), model.pairs(n_views)
    solution = _by_passes.solve(problem, model.n_components, ridges, links, pairs, most_passes=most_passes)
    has_ridge = [ridge is None or ridge > 0 for ridge in ridges]
    warn_if_forced(problem.widths, size, size - len(problem.covariances.to_white), has_ridge)
    return solution


def rough_solver(model: SpectralModel, rows: Rows) -> Callable[[Sequence[float], Any], tuple[Sequence[Dense], Any]]:
    """Return a function from ridges and a start, or None, to rough weights and the start for a like problem."""
    problem, links = Problem.of(rows, ridges_of(model, len(rows.views))), model.couplings(len(rows.views))
    count = min(model.n_components, *problem.widths)

    def solve(ridges: Sequence[float], start: Any) -> tuple[Sequence[Dense], Any]:
        found = problem.solve(count, ridges, links, tolerance=_ROUGH, most_passes=_ROUGH_PASSES, start=start)
        return [weights[:, :count] for weights in to_host(problem.on_columns(found.weights))], found.weights

    return solve
