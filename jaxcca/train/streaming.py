"""Fitting from sums of products, which one pass over chunks of rows gives."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcca import devices
from jaxcca.affine import Affine, whitener
from jaxcca.data import stream
from jaxcca.data.pooled import require_alike
from jaxcca.data.stream import Stream
from jaxcca.data.views import Schema
from jaxcca.errors import InputError
from jaxcca.front import Front
from jaxcca.linear.dense import solve_many, solve_pair
from jaxcca.linear.joint import Joint
from jaxcca.protocol import DeepModel, JointModel, Model, Params, Solution
from jaxcca.scatter import Scatter
from jaxcca.train.fitted import Fitted
from jaxcca.train.head import Head, network_outputs, require_finite
from jaxcca.train.inputs import Inputs


def solve_stream(model: Model, source: Stream, shared: bool = False) -> Fitted:
    """If the rows are `shared` out between processes, each sums its own, and only the sums travel."""
    if not isinstance(model, JointModel):
        raise InputError(f"{type(model).__name__} needs all its rows at once; pass arrays, or a sample of the rows")
    schemas, chunks = stream.read(source, model.needs_given)
    model.require_inputs(len(schemas) - model.needs_given, model.needs_given)
    first = next(chunks)
    if shared:
        require_alike(schemas, first)
    scatter = Scatter([devices.from_every_process(x[:256])[0] for x in first] if shared else first)
    for chunk in itertools.chain([first], chunks):
        scatter.add(chunk)
    if shared:
        own = np.vstack([scatter.products, scatter.sums, np.full_like(scatter.sums, scatter.rows)])
        total = np.sum(devices.from_every_process(own), axis=0)
        scatter.products, scatter.sums, scatter.rows = total[:-2], total[-2], int(total[-1, 0])
    return solve_scatter(model, scatter, schemas)


def solve_scatter(model: JointModel, scatter: Scatter, schemas: tuple[Schema, ...]) -> Fitted:
    if scatter.rows < 2:
        raise InputError("there is 1 row, and a correlation needs at least 2; give more")
    n_views = len(schemas) - model.needs_given
    found = model.solve_joint(Joint.from_scatter(scatter, n_views))
    heads = heads_from(scatter, found, range(n_views), model.needs_given)
    fronts = (None,) * len(schemas)
    return Fitted(model, found.correlations, found.ranks, None, None, schemas, fronts, heads, found.structure or {})


def heads_from(scatter: Scatter, solution: Solution, targets: Sequence[int], partial: bool) -> tuple[Head, ...]:
    """As `fit_heads`. The scatter's parts are each view's outputs, then any features of Z; `targets` are the views."""
    mean, scale, correlation = scatter.standardized()
    spread = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0)
    columns = np.split(np.arange(len(mean)), np.cumsum(scatter.widths)[:-1])

    def regression(predictors: np.ndarray, centre: Any, unit: Any, target: np.ndarray) -> Affine:
        """`predictors` and `target` are weights on the standardised columns."""
        cross = predictors.T @ correlation
        basis = whitener(cross @ predictors)
        return Affine(centre, unit[:, None] * (basis @ (basis.T @ cross @ target)))

    def picker(chosen: np.ndarray, weights: Any) -> np.ndarray:
        out = np.zeros((len(mean), len(chosen) if weights.ndim == 1 else weights.shape[1]))
        out[chosen] = np.diag(weights) if weights.ndim == 1 else weights
        return out

    heads, ones = [], np.ones(len(solution.correlations))
    for i, project in enumerate(solution.projections):
        scores = picker(columns[i], spread[columns[i], None] * project.weights)
        others = np.concatenate([columns[part] for j, part in enumerate(targets) if j != i])
        target, offset = picker(others, spread[others]), mean[others]
        head = Head(project, regression(scores, 0 * ones, ones, target)._replace(offset=offset))
        if partial:
            z = columns[len(targets)]
            given = picker(z, np.ones(len(z)))
            both = regression(np.hstack([scores, given]), np.r_[0 * ones, mean[z]], np.r_[ones, scale[z]], target)
            head = head._replace(
                explained=regression(given, mean[z], scale[z], scores), other_given=both._replace(offset=offset)
            )
        heads.append(head)
    return tuple(heads)


def head_by_chunks(
    model: DeepModel, params: Params, inputs: Inputs, fronts: Sequence[Front | None]
) -> tuple[Solution, tuple[Head, ...]]:
    """A deep model's linear stage, from one pass over rows on disk."""
    scatter, n = None, inputs.n_views
    for start in range(0, inputs.rows, 8192):
        rows = inputs.take(np.arange(start, min(start + 8192, inputs.rows)))
        outputs = jax.tree.leaves(network_outputs(model, params, rows.batch(fronts)))
        require_finite(outputs)
        scatter = scatter or Scatter([*outputs, *rows.views])
        scatter.add([*outputs, *rows.views])
    assert scatter
    joint, first = Joint.from_scatter(scatter.first(len(outputs)), n), len(outputs)
    solution = (
        solve_pair(joint, model.n_components) if n == 2 else solve_many(joint, model.n_components, model.pairs(n))
    )
    return solution, heads_from(scatter, solution, range(first, first + n), model.needs_given)


@contextlib.contextmanager
def stored(model: Model, source: Stream) -> Iterator[Inputs]:
    """A stream's rows as inputs that stay on disk."""
    schemas, chunks = stream.read(source, model.needs_given)
    model.require_inputs(n_views := len(schemas) - model.needs_given, model.needs_given)
    with stream.on_disk(source, chunks) as arrays:
        yield Inputs(schemas, tuple(arrays), n_views, on_disk=True)
