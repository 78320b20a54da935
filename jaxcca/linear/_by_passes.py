"""The iterative solver as a model uses it: whether it pays, and its components as a checked `Solution`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.types import Pair
from jaxcca.linear._base import ScoreMoments, Solution, Structure
from jaxcca.linear._iterative import (
    FEW_COMPONENTS,
    MOST_PASSES,
    PAIR,
    USUAL_PASSES,
    Problem,
    Variates,
    cost_of_a_pass,
    cost_of_cross,
    default_tolerance,
    with_defaults,
)
from jaxcca.linear._lobpcg import Components, Links
from jaxcca.linear._products import Covariances, Frame
from jaxcca.stats.affine import Affine
from jaxcca.stats.scatter import fits_in_memory
from jaxcca.stats.sums import inverse_sqrt, nonzero
from jaxcca.stats.whitening import whitener

_PASSES_TO_SET_UP = 5  # what copying the rows and checking a solution cost
_FAINT, _NOTHING_SHARED = 1e-3, 1e-4  # of the first eigenvalue


def affordable_passes(rows: Rows, count: int, is_pls: bool) -> int:
    """Return how many passes over dense views cost as much as their moments, or 0 if so few seldom suffice.

    The costs count multiplications, with rough factors for factorisations and copies. PLS can always start from its
    cross-covariance, which is a part of the moments. It then needs one pass.
    """
    widths = np.array([x.shape[1] for x in rows.views], float)
    sides = widths.clip(max=rows.size)  # a wider view enters through a basis of its rows
    if not fits_in_memory(sides.sum()):
        return MOST_PASSES
    bases = (rows.size**2 * (widths / 2 + 2 * rows.size) + 200 * rows.size * widths)[widths > rows.size].sum()
    moments = bases + rows.size * sides.sum() ** 2 / 2 + 2 * (sides**3).sum() + 400 * sides.sum() ** 2
    one_pass = cost_of_a_pass(rows.size, widths.sum(), count + 6)
    passes = min(int(moments / one_pass), MOST_PASSES - 1)
    if is_pls and cost_of_cross(rows.size, *widths) + _PASSES_TO_SET_UP * one_pass < moments:
        return max(passes, 3 * USUAL_PASSES)
    return passes if passes >= (1 if is_pls else 3) * USUAL_PASSES else 0


def solve(
    problem: Problem,
    count: int,
    ridges: Sequence[float | None],
    links: Links = PAIR,
    pairs: Sequence[Pair] = ((0, 1),),
    *,
    spare: int = 0,
    most_passes: int = MOST_PASSES,
) -> Solution | None:
    """Iterate to a solution. With fewer passes than the usual limit this is only a try, which may give None.

    Up to `spare` more components come back, as far as the views have them.
    """
    settled = with_defaults(ridges, problem.widths, float(problem.covariances.dof) + 1)
    wanted = min(count + spare, *problem.widths)
    tolerance = default_tolerance(wanted, has_sparse=any(problem.are_sparse))
    found = jax.device_get(problem.solve(wanted, settled, links, tolerance=tolerance, most_passes=most_passes))
    is_faint = wanted < count or found.values[count - 1] <= _FAINT * found.values[0]  # the moments resolve that better
    if most_passes < MOST_PASSES and (is_faint or not found.error <= tolerance):
        return None
    _require_converged(found, tolerance)
    shared = int((found.values[:wanted] > _NOTHING_SHARED * found.values[0]).sum())
    require_shared(count, shared)
    variates = Variates.of(found, jax.device_get(problem.covariances), shared, tuple(pairs), any(settled))
    return as_solution(problem, variates)


def require_shared(count: int, shared: int) -> None:
    if shared < count:
        fix = f"use n_components <= {shared}, or more varied rows" if shared else "check that each varies, beyond any Z"
        cause = f"n_components={count} is more than the views share: their cross-covariance has rank {shared}"
        raise RankError(f"{cause}; {fix}", shared)


def converged(problem: Problem, count: int, ridges: Sequence[float]) -> Components:
    """Return the components of two views on the host, or stop."""
    tolerance = default_tolerance(count)
    found = jax.device_get(problem.solve(count, ridges, tolerance=tolerance))
    _require_converged(found, tolerance)
    return found


def _require_converged(found: Components, tolerance: float) -> None:
    if not found.error <= tolerance:
        raise InputError(
            f"the components had not converged after {found.passes:,} passes over the rows, with a residual of "
            f"{found.error:.1g}; set a larger ridge (--ridge), or ask for fewer components"
        )


def as_solution(problem: Problem, variates: Variates) -> Solution:
    frame, covariances = jax.device_get((problem.frame, problem.covariances))
    # For many components of sparse views, float64 and the loadings would make the model several times as large.
    is_large = len(variates.correlations) > FEW_COMPONENTS and any(problem.are_sparse)
    projections = []
    for view, weights in enumerate(problem.on_columns(variates.weights)):
        shift = covariances.explained[view][:, 0] * covariances.to_white[0, 0]
        dtype = np.float32 if is_large and problem.are_sparse[view] else np.float64
        projections.append(Affine(frame.origins[view] + shift / frame.per_units[view], np.asarray(weights, dtype, "C")))
    structure = Structure() if is_large else _structure(covariances, variates)
    moments = _score_moments(frame, covariances, variates)
    return Solution(tuple(projections), variates.correlations, structure=structure, moments=moments)


def _structure(covariances: Covariances, variates: Variates) -> Structure:
    standardized, loadings, cross_loadings, scores = [], [], [], []
    for view, (weights, images) in enumerate(zip(variates.weights, variates.images, strict=True)):
        variances = (covariances.variances[view] * covariances.scales[view] ** 2)[:, None]
        correlations = [(image * inverse_sqrt(variances)).clip(-1, 1) for image in images]
        standardized.append(weights * np.sqrt(variances))
        loadings.append(correlations.pop(view))
        cross_loadings.append(np.mean(correlations, 0))
        scores.append(weights.T @ np.hstack(images))
    return Structure(np.vstack(scores), tuple(standardized), tuple(loadings), tuple(cross_loadings))


def _score_moments(frame: Frame, covariances: Covariances, variates: Variates) -> ScoreMoments:
    """The solver's covariances are given Z, so the part that Z explains is put back."""
    by_z = [explained[:, 1:] for explained in covariances.explained]
    scores_by_z = [by_z[j].T @ (covariances.scales[j][:, None] * w) for j, w in enumerate(variates.weights)]
    given = covariances.given
    from_white: Any = np.zeros((0, 0)) if given is None else whitener(given.correlation).matrix.T @ given.correlation
    with_scores, with_given = [], []
    for view, images in enumerate(variates.images):
        scale, per_unit = nonzero(covariances.scales[view])[:, None], np.reshape(frame.per_units[view], (-1, 1))
        each = zip(images, scores_by_z, strict=True)
        with_scores.append([(image / scale + by_z[view] @ explained) / per_unit for image, explained in each])
        with_given.append(by_z[view] @ from_white / per_unit)
    return ScoreMoments(given, with_scores, with_given)
