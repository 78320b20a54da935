"""The steps of the permutation test: each component's statistic in every draw, with the earlier components removed.

Plain CCA of two views follows Winkler, Renaud, Smith and Nichols (2020). Any other linear model is tested by its own
objective. `flips.py` gives the rows and the draws, and `statistics.py` measures them.
"""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, JaxccaWarning
from jaxcca._core.model import settings
from jaxcca._core.types import Vector
from jaxcca.inference.flips import Columns, Null
from jaxcca.inference.statistics import (
    Draws,
    Measured,
    Objective,
    Sparsity,
    measure_best,
    measure_until,
    objective_measure,
    wilks_measure,
)
from jaxcca.linear._base import PenalizedModel, Penalty, candidates
from jaxcca.linear._solution import count_forced
from jaxcca.stats.covariances import unit_columns
from jaxcca.stats.whitening import NULL, axis_scales, orthonormal, principal_components, project_out


def wilks_steps(model: PenalizedModel, null: Null, draws: Draws, enough: int | None) -> Iterator[Measured]:
    """Yield Wilks's statistic for each component of plain CCA. Step k leaves out each view's first k variates.

    One factorisation gives every step of a draw. With `enough`, the draws stop early, as in `measure_until`.
    """
    residuals, dof = null.residuals()
    white = []
    for x, most in zip(residuals, model.penalty([1, 1]).pca, strict=True):
        scores, variances = principal_components(unit_columns(x, NULL))
        axes = scores * axis_scales(variances, 0.0, most=most)
        white.append(axes[:, axes.any(0)])
    f, g = white
    _require_room_to_flip([f.shape[1], g.shape[1]], null, dof, 0)
    u, _, vt = np.linalg.svd(f.T @ g)
    # No later component can have a lower p-value, so the first says when to stop.
    values, correlations = measure_until(wilks_measure(f @ u, g @ vt.T), draws, enough, lambda steps: steps[:, 0])
    for step in values.T:
        yield Measured(step, correlations)


def objective_steps(
    model: PenalizedModel,
    null: Null,
    draws: Draws,
    enough: int | None,
    sides: tuple[int, ...],
    column_scales: Sequence[np.ndarray] | None,
) -> Iterator[Measured]:
    """Yield the model's objective for each component, at the best of all the settings that it was chosen from.

    Later scores are not orthogonal to earlier ones here, so all views' earlier scores come off, as if they were in Z.
    The steps end early if that leaves no degrees of freedom.

    Args:
        model: Any penalised linear model.
        null: The rows, with columns of length 1.
        draws: Their flips or moves.
        enough: As in `measure_until`.
        sides: For each view, the number of the side that it moves with.
        column_scales: Each view's relative spreads, which are put back if the model does not standardise.
    """
    if column_scales:
        views = tuple(map(np.multiply, null.rows.views, column_scales))
        null = null._replace(rows=null.rows._replace(views=views))
    widths = [x.shape[1] for x in null.rows.views]
    family = candidates(model)
    penalties = [candidate.penalty(widths) for candidate in family]
    most_kept = Penalty.stack(penalties).most
    objectives = [_objective_of(candidate, sides, most_kept) for candidate in family]

    scores: list[Columns] = []
    for step in range(model.n_components):
        if step == 1:  # a test that ends at the first component never needs them
            scores = _fit_scores(model, null)
        residuals, dof = null.residuals([x[:, :step] for x in scores])
        if step > 0 and dof < 2:
            return
        if not column_scales:
            residuals = [unit_columns(x, NULL) for x in residuals]
        components = [principal_components(x) for x in residuals]

        measures = []
        for penalty, objective in zip(penalties, objectives, strict=True):
            axes = [
                x * axis_scales(variances, ridge, most=most)
                for (x, variances), ridge, most in zip(components, penalty.ridge, penalty.pca, strict=True)
            ]
            if step == 0 and penalty is penalties[0]:
                _require_room_to_flip([x.any(0).sum() for x in axes], null, dof, penalty.ridge)
            sparsity = Sparsity(residuals, penalty.limit, penalty.keep[:, step]) if model.selects else None
            measures.append(objective_measure(axes, sparsity, objective))
        yield measure_best(measures, draws, enough)


def _objective_of(model: PenalizedModel, sides: tuple[int, ...], most_kept: int) -> Objective:
    """Return the model's objective, without the links between views that move together, which no draw breaks."""
    links = np.where(np.equal.outer(sides, sides), 0.0, model.links(len(sides)))
    return Objective(sides, tuple(map(tuple, links.tolist())), settings(model).get("scheme", "horst"), most_kept)


def _fit_scores(model: PenalizedModel, null: Null) -> list[Columns]:
    """Fit the model to the rows of this null, and return each view's scores, in columns of length 1."""
    rows = null.rows
    is_counted = np.isin(np.arange(rows.size), np.concatenate(null.parts))[:, None]
    basis = orthonormal(np.where(is_counted, rows.given, 0))
    residuals = [project_out(np.where(is_counted, x, 0), basis) for x in rows.views]
    # The model centres its rows. These are centred already, in another basis; with their negatives they are in any.
    mirrored = Batch(tuple(np.vstack([x, -x]) for x in residuals))
    with warnings.catch_warnings(action="ignore", category=JaxccaWarning):  # the fit of the study has given them
        projections = model.solve(mirrored).projections
    return [unit_columns(project(x)) for project, x in zip(projections, residuals, strict=True)]


def _require_room_to_flip(ranks: Sequence[int], null: Null, dof: int, ridges: float | Vector) -> None:
    """Refuse a test in which every draw would give the same statistic."""
    if dof < 2 or not min(ranks):
        raise InputError(
            "no valid test exists: once Z and the blocks' means are removed, nothing of a view is left to flip; "
            "check groups= and blocks=, since each column of Z uses up one group's mean"
        )
    if count_forced(ranks, dof, ridges):
        raise InputError(
            f"with {null.rows.size} rows, and {dof} degrees of freedom, correlations of 1 are forced in every draw; "
            "set a ridge"
        )
