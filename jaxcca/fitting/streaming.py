"""Fitting a linear model to a stream: from the sums of one pass, or if it is sparse or very wide, by many passes."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca._core import devices
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca._core.model import require_inputs
from jaxcca.confounds.adjusting import adjusted
from jaxcca.data.inputs import Inputs, Schemas, Stated
from jaxcca.data.streams.processes import require_alike
from jaxcca.data.streams.stream import Sampler, Stream, read_again, read_stream, require_repeatable, unchanging
from jaxcca.data.tables.screening import require_no_shared_column
from jaxcca.fitting import heads
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import with_curves
from jaxcca.fitting.solving import assemble, no_transforms, solve_moments, with_valid_tests
from jaxcca.linear._base import JointModel, LinearModel
from jaxcca.linear._products import Frame, streamed
from jaxcca.linear._spectral import SpectralModel, solve_problem, streamed_problem
from jaxcca.stats.scatter import Scatter, fits_in_memory
from jaxcca.transforms.transform import Transform

_ORIGIN_ROWS = 256  # of the first process, from which all take the origin of their sums


class Streamed(NamedTuple):
    """A model of a stream, and what its summary needs."""

    fitted: Fitted
    scatter: Scatter | None  # the moments that it was solved from; None if it was solved by many passes
    sample: Inputs  # of the rows
    size: int  # the number of all the rows


def solve_stream(model: LinearModel, source: Stream, shared: bool, dependence: Stated) -> Streamed:
    """Fit a linear model to a stream, and check on a sample of its rows that Z has gone.

    If the rows are `shared` out between processes, each sums its own, and only the sums travel.
    """
    if model.traits.splines or model.traits.terms:
        raise InputError("splines and terms need all the rows at once; pass arrays, or put their columns in Z")
    if not isinstance(model, JointModel):
        raise InputError(f"{type(model).__name__} needs all its rows at once; pass arrays, or a sample of the rows")
    latest = _solve(model, source, shared)
    sample = latest.sample._replace(dependence=dependence)
    require_no_shared_column(sample.schemas.views, sample.rows)

    def refit(curves: Transform) -> Fitted:
        nonlocal latest
        if shared or not source.is_repeatable:
            raise InputError(
                "Z still predicts both views once its linear effect is removed, and its curves take another pass; give "
                "Stream a function that returns the chunks, in one process, or put the curves in Z. To remove the "
                "linear effect alone, set splines=()"
            )
        latest = _solve(model, source, shared, curves)
        return latest.fitted

    fitted = latest.fitted
    if model.traits.splines != ():
        fitted = adjusted(fitted, refit, sample)
    return latest._replace(fitted=fitted, sample=sample)


def _solve(model: JointModel, source: Stream, shared: bool, curves: Transform | None = None) -> Streamed:
    """Read the stream and fit the model, which regresses on any further `curves` of Z too."""
    schemas, chunks = read_stream(source, model.needs_given, allows_sparse=isinstance(model, SpectralModel))
    require_inputs(model, len(schemas.views), model.needs_given)
    schemas.require_flat()
    first = next(chunks)
    if shared:
        require_alike(schemas, first)
    sampler = Sampler()
    chunks = sampler.watching(itertools.chain([first], chunks))
    n_columns = sum(x.shape[1] for x in first.matrices)
    is_wide = any(map(sparse.issparse, first.views)) or not fits_in_memory(n_columns)
    if is_wide and isinstance(model, SpectralModel):
        fitted, size = _by_passes(model, source, schemas, first, chunks, shared, curves)
        return Streamed(fitted, None, Inputs(schemas, sampler.rows), size)
    scatter = _scatter(first, chunks, shared, curves)
    fitted = with_valid_tests(solve_moments(model, scatter, schemas, curves), weighted=False)
    return Streamed(fitted, scatter, Inputs(schemas, sampler.rows), scatter.size)


def _scatter(first: Batch, chunks: Iterator[Batch], shared: bool, curves: Transform | None) -> Scatter:
    """Gather the moments of all the chunks in one pass. The `first` of them sets the shapes and the origin."""
    sample = first
    if shared:
        sample = first.map(lambda x: devices.from_every_process(x[:_ORIGIN_ROWS])[0])
    scatter = Scatter(with_curves(sample, sample.given, curves), device=devices.wanted(first, always=True))
    for chunk in chunks:
        curved = with_curves(chunk, chunk.given, curves)
        scatter.add(curved if devices.wanted(scatter.sums) else jax.device_get(curved))
    if shared:
        scatter.sums = devices.sum_over_processes(scatter.sums)
        scatter.size = int(scatter.sums.weight)
    _require_rows(scatter.size)
    return scatter


def _by_passes(
    model: SpectralModel,
    source: Stream,
    schemas: Schemas,
    first: Batch,
    chunks: Iterator[Batch],
    shared: bool,
    curves: Transform | None,
) -> tuple[Fitted, int]:
    """Solve by the iterative solver, and return the model and the number of rows. `chunks` is the first pass."""
    require_repeatable(source, "sparse or very wide views take many passes")
    if model.pca is not None:
        raise InputError("pca needs dense views that have a covariance in memory; leave it out")
    later = (read_again(source, schemas) for _ in itertools.count())
    readings = unchanging(itertools.chain([chunks], later))

    def read() -> Iterator[Batch]:
        return (with_curves(chunk, chunk.given, curves) for chunk in next(readings))

    sample = jax.device_get(with_curves(first, first.given, curves))
    frame = Frame.of(sample)
    if shared:
        frame = devices.of_first_process(frame)
    passes_of = functools.partial(streamed, read, shared=shared)
    problem = streamed_problem(model, passes_of, sample, frame)
    size = int(np.round(problem.covariances.dof)) + 1
    _require_rows(size)
    solution = solve_problem(model, problem)
    assert solution and solution.moments  # noqa: PT018
    maps = heads.from_moments(solution.projections, solution.moments)
    return assemble(model, solution, schemas, no_transforms(schemas), maps, curves), size


def _require_rows(size: int) -> None:
    if size < 2:
        raise InputError("there is 1 row, and a correlation needs at least 2; give more")
