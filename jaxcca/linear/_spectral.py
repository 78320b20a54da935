"""The base of the models that one eigenproblem solves: CCA, PCCA, PLS and GCCA.

This file chooses the solver: `_joint.py` for the exact solution of dense views, `_wide.py` where passes over the rows
cost less, and `_lanczos.py` for many components of two sparse views.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, settings, static
from jaxcca.linear import _lanczos
from jaxcca.linear._base import JointModel, PenalizedModel, Penalty
from jaxcca.linear._joint import Joint, cca_of_joint, checked_against
from jaxcca.linear._products import Frame, Passes
from jaxcca.linear._solution import PAIR, Links, Solution, Weights, count_forced, warn_if_forced
from jaxcca.linear._wide import LOOSEST_TOLERANCE, MOST_PASSES, SMALL_RIDGE, Problem, affordable_passes, solve_by_passes

# Held-out correlations settle long before the weights do, so a rough solution serves to compare ridges.
_ROUGH_TOLERANCE = 0.03
_ROUGH_PASSES = 60

Start = list[Weights] | None
RoughSolver = Callable[[Sequence[float], Start], tuple[list[Weights], Start]]


class SpectralModel(PenalizedModel, JointModel):
    """A model whose components are eigenvectors, once each view is whitened as far as its ridge allows.

    As it stands this is CCA of two views, or PLS if the subclass has no `ridge` among its settings.
    """

    pca: Any = static(default=None, kw_only=True)

    def couplings(self, n_views: int) -> Links:
        """Return the factor on each pair's covariance in the eigenproblem."""
        return PAIR

    def components(self, rows: Batch | Joint, penalty: Penalty) -> Solution:
        """Solve dense views under `penalty`, from the rows or their joint covariance."""
        joint = rows if isinstance(rows, Joint) else joint_of(self, rows)
        return cca_of_joint(joint, self.n_components, penalty.ridge, penalty.pca, standardizes(self))

    def solve(self, rows: Batch) -> Solution:
        """Solve by an iteration if that should cost less and it converges, and otherwise from the joint covariance."""
        passes = allowed_passes(self, rows)
        if passes:
            ridges = self.ridges(len(rows.views))
            if self.couplings(len(ridges)) == PAIR and _lanczos.suits(rows, self.n_components, ridges):
                by_lanczos, residual = _lanczos.solve(rows, self.n_components, ridges)
                if residual <= LOOSEST_TOLERANCE:
                    return by_lanczos
            by_passes = solve_problem(self, Problem.of(rows, ridges, standardizes(self)), passes)
            if by_passes is not None:
                return by_passes
        return self.solve_joint(joint_of(self, rows))

    def solve_joint(self, joint: Joint) -> Solution:
        """Solve exactly and check the solution, with a warning if correlations of 1 are forced."""
        penalty = self.penalty([len(row[0]) for row in joint.blocks])
        solution = checked_against(joint, self.components(joint, penalty), self.n_components, penalty.ridge)
        warn_if_forced(solution.ranks or (), joint.size, joint.dof, penalty.ridge)
        return solution

    def _has_sparse(self, rows: Batch) -> bool:
        """Say whether any view is sparse, or raise `InputError` if this model then cannot take it."""
        has_sparse = any(map(sparse.issparse, rows.views))
        if has_sparse and self.pca is not None:
            raise InputError("pca needs dense views; leave it out, or pass arrays")
        return has_sparse


def standardizes(model: Model) -> bool:
    """Say whether each column of a dense view gets a variance of 1."""
    return settings(model).get("standardize", True)


def joint_of(model: SpectralModel, rows: Batch) -> Joint:
    """Return the joint covariance from which this model is solved."""
    return Joint.of(rows, standardizes(model))


def allowed_passes(model: Model, rows: Batch) -> int:
    """Return how many passes the iterative solver may try, or 0 if another way is better from the start."""
    if not isinstance(model, SpectralModel) or rows.present is not None:
        return 0
    if model._has_sparse(rows):
        return MOST_PASSES
    # A ridge that is left open is chosen if correlations of 1 would be forced, and is otherwise 0.
    is_forced = count_forced([x.shape[1] for x in rows.views], rows.size - 1) > 0
    ridges = model.ridges(len(rows.views), default=SMALL_RIDGE if is_forced else 0.0)
    # A view with no ridge needs its covariance in any case, and then the exact solution costs little more.
    if model.pca is not None or min(ridges) < SMALL_RIDGE:
        return 0
    is_pls = ridges == [np.inf, np.inf]
    return affordable_passes(rows, model.n_components, is_pls)


def streamed_problem(model: SpectralModel, passes_of: Callable[..., Passes], sample: Batch, frame: Frame) -> Problem:
    """Return the model's problem for rows that are read afresh in each pass. `sample` has the first of them."""
    scaled = tuple(standardizes(model) and not sparse.issparse(x) for x in sample.views)
    return Problem.by_passes(passes_of, sample, frame, model.ridges(len(scaled)), scaled)


def solve_problem(model: SpectralModel, problem: Problem, most_passes: int = MOST_PASSES) -> Solution | None:
    """Solve the model by passes. Return None if fewer than the usual limit were allowed, and did not suffice."""
    n_views = len(problem.widths)
    ridges = model.ridges(n_views)
    solution = solve_by_passes(
        problem, model.n_components, ridges, model.couplings(n_views), model.pairs(n_views), most_passes=most_passes
    )
    size = round(float(problem.covariances.dof)) + 1
    n_regressors = len(problem.covariances.to_white)
    has_ridge = [ridge is None or ridge > 0 for ridge in ridges]
    warn_if_forced(problem.widths, size, size - n_regressors, has_ridge)
    return solution


def rough_solver(model: SpectralModel, rows: Batch) -> RoughSolver:
    """Return a function from ridges and a start, or None, to rough weights and the start for a like problem."""
    n_views = len(rows.views)
    problem = Problem.of(rows, model.ridges(n_views))
    links = model.couplings(n_views)
    count = min(model.n_components, *problem.widths)

    def solve(ridges: Sequence[float], start: Start) -> tuple[list[Weights], Start]:
        rough = problem.solve(count, ridges, links, tolerance=_ROUGH_TOLERANCE, most_passes=_ROUGH_PASSES, start=start)
        return [weights[:, :count] for weights in to_host(problem.on_columns(rough.weights))], rough.weights

    return solve
