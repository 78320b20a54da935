"""Fitting a model in closed form: to rows in memory, or to sums of products from one pass over a stream."""

import itertools

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import require_inputs
from jaxcca._core.types import RowNumbers
from jaxcca._fit import heads
from jaxcca._fit.heads import Head
from jaxcca._fit.preparing import fit_transforms
from jaxcca._fit.result import Fitted, assemble, without_tests
from jaxcca._formulas.moments import Sums
from jaxcca._formulas.scatter import Scatter
from jaxcca._inputs import stream
from jaxcca._inputs.inputs import Inputs
from jaxcca._inputs.pooled import require_alike
from jaxcca._inputs.schemas import Schemas
from jaxcca._runtime import devices
from jaxcca._runtime.arrays import to_host
from jaxcca.linear._base import JointModel, LinearModel, Solution, Structure
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel
from jaxcca.transforms._transform import Transform, Transforms, apply, identities


def solve(model: LinearModel, inputs: Inputs) -> Fitted:
    rows = inputs.rows
    is_tall = not any(sparse.issparse(x) or x.shape[1] > rows.size for x in rows.matrices)
    if isinstance(model, JointModel) and is_tall and rows.present is None and not model.traits.splines:
        return _from_scatter(model, Scatter.of(rows), inputs.schemas, rows.weights is not None)
    transforms = fit_transforms(model, inputs)
    solution, kept = solve_rows(model, prepared := apply(transforms, rows))
    if any(transform.steps for transform in transforms.views):  # then the loadings are not of the user's columns
        solution = solution._replace(structure=Structure())
    if kept is not None:
        prepared, rows = prepared.take(kept), rows.take(kept)
    fitted = assemble(model, solution, inputs.schemas, transforms, heads_of(solution, prepared, rows))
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


def solve_stream(model: LinearModel, source: stream.Stream, shared: bool = False) -> Fitted:
    """If the rows are `shared` out between processes, each sums its own, and only the sums travel."""
    if model.traits.splines:
        raise InputError("the knots of splines need all the rows at once; pass arrays, or put the splines in Z")
    if not isinstance(model, JointModel):
        raise InputError(f"{type(model).__name__} needs all its rows at once; pass arrays, or a sample of the rows")
    schemas, chunks = stream.read(source, model.needs_given)
    require_inputs(model, len(schemas.views), model.needs_given)
    schemas.require_flat()
    first = next(chunks)
    if shared:
        require_alike(schemas, first)
    sample = first.map(lambda x: devices.from_every_process(x[:256])[0]) if shared else first
    scatter = Scatter(sample, device=devices.wanted(first, always=True))
    for chunk in itertools.chain([first], chunks):
        scatter.add(chunk if devices.wanted(scatter.sums) else jax.device_get(chunk))
    if shared:
        weight, sums, products = jax.device_get(scatter.sums)
        total = np.sum(devices.from_every_process(np.vstack([products, sums, np.full_like(sums, weight)])), axis=0)
        scatter.sums, scatter.size = Sums(total[-1, 0], total[-2], total[:-2]), int(total[-1, 0])
    if scatter.size < 2:
        raise InputError("there is 1 row, and a correlation needs at least 2; give more")
    return _from_scatter(model, scatter, schemas)


def _from_scatter(model: JointModel, scatter: Scatter, schemas: Schemas, weighted: bool = False) -> Fitted:
    moments = scatter.standardized()
    solution = model.solve_joint(Joint.from_moments(moments, scatter.columns, scatter.size))
    transforms: Transforms = identities(len(schemas.views), schemas.given and Transform())
    maps = heads.from_scatter(solution.projections, moments, scatter.columns)
    return _with_valid_tests(assemble(model, solution, schemas, transforms, maps), weighted)


def _with_valid_tests(fitted: Fitted, weighted: bool) -> Fitted:
    """The classical tests count independent rows, which weights may not be, and know nothing of tuning."""
    is_tuned = isinstance(fitted.model, PenalizedModel) and fitted.model.tuned
    return without_tests(fitted) if weighted or is_tuned else fitted
