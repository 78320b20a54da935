"""Fitting a model in closed form: to rows in memory, or to sums of products from one pass over a stream."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import require_inputs
from jaxcca._core.types import RowNumbers
from jaxcca._fit import heads
from jaxcca._fit.adjusting import adjusted
from jaxcca._fit.assembling import assemble, with_diagnostics, without_tests
from jaxcca._fit.heads import Head
from jaxcca._fit.preparing import fit_transforms, with_curves
from jaxcca._fit.result import Fitted
from jaxcca._fit.ridges import with_ridge_if_forced
from jaxcca._formulas.moments import Sums
from jaxcca._formulas.scatter import Scatter
from jaxcca._inputs import stream
from jaxcca._inputs.copies import require_no_shared_column
from jaxcca._inputs.inputs import Inputs, Stated
from jaxcca._inputs.pooled import require_alike
from jaxcca._inputs.schemas import Schemas
from jaxcca._runtime import devices
from jaxcca._runtime.arrays import to_host
from jaxcca.linear._base import JointModel, LinearModel, Solution, Structure
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel, for_labels
from jaxcca.transforms._transform import Transform, Transforms, apply, identities


def solve(model: LinearModel, inputs: Inputs) -> Fitted:
    model = for_labels(model, [schema.is_labels for schema in inputs.schemas.views])
    fitted = _solve(model, inputs)
    return fitted if model.traits.splines == () else adjusted(fitted, functools.partial(_solve, model, inputs), inputs)


def _solve(model: LinearModel, inputs: Inputs, curves: Transform | None = None) -> Fitted:
    rows, kept = inputs.rows, None
    is_tall = not any(sparse.issparse(x) or x.shape[1] > rows.size for x in rows.matrices)
    if (
        isinstance(model, JointModel)
        and is_tall
        and rows.present is None
        and not (model.traits.splines or model.traits.terms or curves)
    ):
        chosen: LinearModel = (joint := with_ridge_if_forced(model, inputs, rows))
        fitted = _from_scatter(joint, Scatter.of(rows), inputs.schemas)
    else:
        transforms = fit_transforms(model, inputs)
        prepared = with_curves(apply(transforms, rows), rows.given, curves)
        solution, kept = solve_rows(chosen := with_ridge_if_forced(model, inputs, prepared), prepared)
        if any(transform.steps for transform in transforms.views):  # then the loadings are not of the user's columns
            solution = solution._replace(structure=Structure())
        if kept is not None:
            prepared, rows = prepared.take(kept), rows.take(kept)
        fitted = assemble(chosen, solution, inputs.schemas, transforms, heads_of(solution, prepared, rows), curves)
    fitted = fitted if chosen is model else with_diagnostics(fitted, chose_ridge=True)
    return _with_valid_tests(fitted, rows.weights is not None or kept is not None)


def solve_rows(model: LinearModel, rows: Rows) -> tuple[Solution, RowNumbers | None]:
    """And the rows that count, if the model left any out."""
    if (inliers := model.inliers(rows)) is None:
        return model.solve(rows), None
    kept = None if inliers.all() else np.flatnonzero(inliers)
    return model.solve(rows if kept is None else rows.take(kept))._replace(params={"inliers": inliers}), kept


def heads_of(solution: Solution, prepared: Rows, original: Rows) -> tuple[Head, ...]:
    if any(map(sparse.issparse, original.views)):
        prepared = to_host(prepared)
    bare = Solution(solution.projections, solution.correlations)
    return heads.from_rows(bare, prepared, original.views, heads.seldom_paired(original, len(solution.correlations)))


class Pass(NamedTuple):
    """What one pass over a stream gives."""

    fitted: Fitted
    scatter: Scatter
    sample: Inputs


def solve_stream(model: LinearModel, source: stream.Stream, shared: bool, dependence: Stated) -> Pass:
    """If the rows are `shared` out between processes, each sums its own, and only the sums travel."""
    if model.traits.splines or model.traits.terms:
        raise InputError("splines and terms need all the rows at once; pass arrays, or put their columns in Z")
    if not isinstance(model, JointModel):
        raise InputError(f"{type(model).__name__} needs all its rows at once; pass arrays, or a sample of the rows")
    passes = [_one_pass(model, source, shared)]
    sample = passes[0].sample._replace(dependence=dependence)
    require_no_shared_column(sample.schemas.views, sample.rows)

    def again(curves: Transform) -> Fitted:
        if shared or isinstance(source.chunks, Iterator):
            raise InputError(
                "Z still predicts both views once its linear effect is removed, and its curves take another pass; give "
                "Stream a function that returns the chunks, in one process, or put the curves in Z. To remove the "
                "linear effect alone, set splines=()"
            )
        passes.append(_one_pass(model, source, shared, curves))
        return passes[-1].fitted

    fitted = passes[0].fitted if model.traits.splines == () else adjusted(passes[0].fitted, again, sample)
    return Pass(fitted, passes[-1].scatter, sample)


def _one_pass(model: JointModel, source: stream.Stream, shared: bool, curves: Transform | None = None) -> Pass:
    schemas, chunks = stream.read(source, model.needs_given)
    require_inputs(model, len(schemas.views), model.needs_given)
    schemas.require_flat()
    first = next(chunks)
    if shared:
        require_alike(schemas, first)
    sample = first.map(lambda x: devices.from_every_process(x[:256])[0]) if shared else first
    sampler = stream.Sampler()
    scatter = Scatter(with_curves(sample, sample.given, curves), device=devices.wanted(first, always=True))
    for chunk in itertools.chain([first], chunks):
        sampler.add(chunk)
        curved = with_curves(chunk, chunk.given, curves)
        scatter.add(curved if devices.wanted(scatter.sums) else jax.device_get(curved))
    if shared:
        weight, sums, products = jax.device_get(scatter.sums)
        total = np.sum(devices.from_every_process(np.vstack([products, sums, np.full_like(sums, weight)])), axis=0)
        scatter.sums, scatter.size = Sums(total[-1, 0], total[-2], total[:-2]), int(total[-1, 0])
    if scatter.size < 2:
        raise InputError("there is 1 row, and a correlation needs at least 2; give more")
    fitted = _with_valid_tests(_from_scatter(model, scatter, schemas, curves), weighted=False)
    return Pass(fitted, scatter, Inputs(schemas, sampler.rows))


def _from_scatter(model: JointModel, scatter: Scatter, schemas: Schemas, curves: Transform | None = None) -> Fitted:
    moments = scatter.standardized()
    solution = model.solve_joint(Joint.from_moments(moments, scatter.columns, scatter.size))
    transforms: Transforms = identities(len(schemas.views), schemas.given and Transform())
    maps = heads.from_scatter(solution.projections, moments, scatter.columns)
    return assemble(model, solution, schemas, transforms, maps, curves)


def _with_valid_tests(fitted: Fitted, weighted: bool) -> Fitted:
    """The classical tests count independent rows, which weights may not be, and know nothing of tuning."""
    is_tuned = isinstance(fitted.model, PenalizedModel) and fitted.model.tuned
    return without_tests(fitted) if weighted or is_tuned else fitted
