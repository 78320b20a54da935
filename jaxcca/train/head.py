"""The last stage of every model: linear maps from its outputs to canonical scores, and on to predictions."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca.affine import Affine, Matrix, regression
from jaxcca.blocks import in_blocks
from jaxcca.compiling import compiled
from jaxcca.errors import InputError, RankError
from jaxcca.linear.dense import solve_pair, solve_rows
from jaxcca.linear.joint import Joint
from jaxcca.protocol import Batch, DeepModel, Params, Solution


class Head(NamedTuple):
    """One view's maps. The last two are for partial models, where c is the model's features of Z."""

    scores: Affine  # outputs -> scores
    other: Affine  # scores -> the other views, side by side
    explained: Affine | None = None  # c -> the part of the scores that Z explains
    other_given: Affine | None = None  # [scores, c] -> the other view


def fit_heads(solution: Solution, outputs: Batch, views: tuple[Matrix, ...]) -> tuple[Head, ...]:
    scores = [project(x, np.float64) for project, x in zip(solution.projections, outputs.views, strict=True)]

    def predictor(i: int, j: int) -> Affine:
        target = views[j] if views[j].dtype.kind == "f" else np.zeros(views[j].shape)  # word numbers have no mean
        rows = outputs.paired(i, j)
        if outputs.present is None or len(rows) > 2 * len(solution.correlations):
            return regression(target[rows], scores[i][rows])
        # Views that are seldom or never paired meet in the shared space.
        own = regression(target[outputs.paired(j, j)], scores[j][outputs.paired(j, j)])
        return own._replace(weights=solution.correlations[:, None] * own.weights)

    heads = []
    for i, project in enumerate(solution.projections):
        others = [predictor(i, j) for j in range(len(views)) if j != i]
        offset = np.concatenate([other.offset - other.mean @ other.weights for other in others])
        head = Head(project, Affine(np.zeros(scores[i].shape[1]), np.hstack([o.weights for o in others]), offset))
        if (given := outputs.given) is not None:
            both = regression(views[1 - i], np.hstack([scores[i], given]))
            head = head._replace(explained=regression(scores[i], given), other_given=both)
        heads.append(head)
    return tuple(heads)


def require_finite(outputs: Any) -> None:
    if not all(np.isfinite(output).all() for output in jax.tree.leaves(outputs)):
        raise InputError("the networks' outputs are not finite; lower the learning rate, or check your encoders")


def solve_outputs(model: DeepModel, outputs: Batch) -> Solution:
    """The linear CCA that orders and decorrelates the networks' outputs."""
    require_finite(outputs)
    try:
        if len(outputs.views) == 2 and outputs.present is None:
            return solve_pair(Joint.of(outputs.views, outputs.given), model.n_components)
        return solve_rows(outputs, model.n_components, model.pairs(len(outputs.views)))
    except RankError as error:
        raise RankError(
            f"n_components={model.n_components} is more than the rank of the networks' outputs, which is "
            f"{error.limit}; use fewer components, wider layers, more rows or a lower learning rate",
            error.limit,
        ) from None


def network_outputs(model: DeepModel, params: Params, data: Batch, judge: Params = None) -> Batch:
    """Each view encoded, and the features of Z, for which `judge` may give other parameters."""
    *views, given = encode(model, params, (*data.views, data.given), judge)
    return Batch(tuple(views), given, data.present)


def encode(model: DeepModel, params: Params, parts: tuple[Any, ...], judge: Params = None) -> tuple[Any, ...]:
    """`parts` are the views and then Z, with None for any that is not wanted."""
    arrays, judge = jax.tree.leaves(parts), judge or params
    if any(isinstance(x, jax.core.Tracer) for x in arrays):
        return _encode(model, params, judge, parts)
    # With only three sizes of block, a new number of rows needs no new compilation.
    size = 64 if len(arrays[0]) <= 64 else 512 if len(arrays[0]) <= 1536 else 2048
    return in_blocks(functools.partial(compiled(_encode), model, params, judge), size, jax.device_get(parts))


def _encode(model: DeepModel, params: Params, judge: Params, parts: tuple[Any, ...]) -> tuple[Any, ...]:
    *views, given = parts
    # Training may round products to TF32 or bfloat16. The head would magnify that, and differently in each batch.
    with jax.default_matmul_precision("highest"):
        outputs = [None if x is None else model.encode(params, x, view) for view, x in enumerate(views)]
        return *outputs, None if given is None else model.condition(judge, given)
