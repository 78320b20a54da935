"""Fitting a model in closed form to rows in memory."""

import functools
import operator
from typing import cast

import numpy as np
from scipy import sparse

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.types import RowNumbers
from jaxcca.confounds.adjusting import adjusted
from jaxcca.data.inputs import Inputs
from jaxcca.data.schemas import Schemas
from jaxcca.fitting import heads
from jaxcca.fitting.assembling import assemble, with_diagnostics, without_tests
from jaxcca.fitting.heads import Head
from jaxcca.fitting.preparing import fit_transforms, with_curves
from jaxcca.fitting.result import Fitted
from jaxcca.inference.ridges import with_ridge
from jaxcca.linear._base import JointModel, LinearModel, Solution, Structure
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel, candidates, for_labels
from jaxcca.linear._spectral import allowed_passes
from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.scatter import Scatter
from jaxcca.transforms.transform import Transform, Transforms, apply, identities


def solve(model: LinearModel, inputs: Inputs) -> Fitted:
    model = for_labels(model, [schema.is_labels for schema in inputs.schemas.views])
    fitted = _solve(model, inputs)
    return fitted if model.traits.splines == () else adjusted(fitted, functools.partial(_solve, model, inputs), inputs)


def _solve(model: LinearModel, inputs: Inputs, curves: Transform | None = None) -> Fitted:
    rows, kept = inputs.rows, None
    is_tall = not any(sparse.issparse(x) or x.shape[1] > rows.size for x in rows.matrices)
    is_plain = rows.present is None and not (model.traits.splines or model.traits.terms or curves)
    has_cheaper_way = allowed_passes(model, rows) or ManyLevels.of(rows.given)
    if isinstance(model, JointModel) and is_tall and is_plain and not has_cheaper_way:
        chosen: LinearModel = (joint := with_ridge(model, inputs, rows))
        fitted = from_scatter(joint, Scatter.of(rows), inputs.schemas)
    else:
        transforms = fit_transforms(model, inputs)
        prepared = with_curves(apply(transforms, rows), rows.given, curves)
        solution, kept = solve_rows(chosen := with_ridge(model, inputs, prepared), prepared)
        is_text = solution.moments and any(schema.vocabulary for schema in inputs.schemas.views)
        if is_text or any(transform.steps for transform in transforms.views):
            solution = solution._replace(structure=Structure())  # the loadings are not of the user's columns
        if kept is not None:
            prepared, rows = prepared.take(kept), rows.take(kept)
        fitted = assemble(chosen, solution, inputs.schemas, transforms, heads_of(solution, prepared, rows), curves)
    if chosen is not model and len(candidates(cast(PenalizedModel, chosen))) > 1:
        fitted = with_diagnostics(fitted, chose_ridge=True)
    return with_valid_tests(fitted, rows.weights is not None or kept is not None)


def solve_rows(model: LinearModel, rows: Rows) -> tuple[Solution, RowNumbers | None]:
    """And the rows that count, if the model left any out."""
    if (inliers := model.inliers(rows)) is None:
        return model.solve(rows), None
    kept = None if inliers.all() else np.flatnonzero(inliers)
    return model.solve(rows if kept is None else rows.take(kept))._replace(params={"inliers": inliers}), kept


def heads_of(solution: Solution, prepared: Rows, original: Rows) -> tuple[Head, ...]:
    if solution.moments and all(map(operator.is_, prepared.views, original.views)):
        return heads.from_moments(solution.projections, solution.moments)
    if any(map(sparse.issparse, original.views)):
        prepared = to_host(prepared)
    bare = Solution(solution.projections, solution.correlations)
    return heads.from_rows(bare, prepared, original.views, heads.seldom_paired(original, len(solution.correlations)))


def from_scatter(model: JointModel, scatter: Scatter, schemas: Schemas, curves: Transform | None = None) -> Fitted:
    moments = scatter.standardized()
    solution = model.solve_joint(Joint.from_moments(moments, scatter.columns, scatter.size))
    transforms: Transforms = identities(len(schemas.views), schemas.given and Transform())
    maps = heads.from_scatter(solution.projections, moments, scatter.columns)
    return assemble(model, solution, schemas, transforms, maps, curves)


def with_valid_tests(fitted: Fitted, weighted: bool) -> Fitted:
    """The classical tests count independent rows, which weights may not be, and know nothing of tuning."""
    is_tuned = isinstance(fitted.model, PenalizedModel) and fitted.model.tuned
    return without_tests(fitted) if weighted or is_tuned else fitted
