"""The way of rows that have been read through a fitted model: transform, encoder and head."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxcca._core.arrays import all_finite, astype, hstack, to_host, working_dtype
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model
from jaxcca._core.types import Dense, Matrix, Params
from jaxcca.confounds import new_levels
from jaxcca.data.schemas import Schemas
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.diagnostics import Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.fitting.preparing import encoder_inputs, with_curves
from jaxcca.retrieval import component_weights
from jaxcca.stats.affine import Affine, dense
from jaxcca.train.outputs import encode
from jaxcca.transforms.transform import Transform, Transforms, apply, step_of


class Parts(Protocol):
    """The fields of a `Fitted` that a row meets."""

    model: Model
    correlations: np.ndarray
    schemas: Schemas
    transforms: Transforms
    curves: Transform | None
    params: Params | None
    heads: tuple[Head, ...]
    diagnostics: Diagnostics


def scores_of(fitted: Parts, rows: Rows) -> tuple[list[Matrix], list[Matrix]]:
    """Each view's scores on the host, for rows that have been read: without Z, and with it."""
    rows = to_host(rows)
    outputs, plain, given = head_inputs(fitted, rows), [], []
    for view, (head, x) in enumerate(zip(fitted.heads, outputs.views, strict=True)):
        plain.append(head.transform(x, None, None, np.float64))
        if head.direct:
            given.append(view_scores(fitted, rows.views[view], rows.given, view, None, np.float64))
        else:
            given.append(head.transform(x, outputs.given, None, np.float64))
    if rows.given is not None:
        new = new_levels.unused_indicators(rows.given, _first_map(fitted))
        given = [new_levels.without_offsets(scores, new) for scores in given]
    return plain, given


def score_rows(fitted: Parts, rows: Rows) -> Rows:
    """Return the rows on the host, with each view's scores given Z in place of the view."""
    return to_host(rows._replace(views=tuple(scores_of(fitted, rows)[1]), given=None))


def read_given(fitted: Parts, given: Any) -> tuple[Matrix, np.ndarray]:
    """Return Z as a matrix, and rows × indicators of the levels that the fit has not seen."""
    z, named = given_with_new_levels(fitted, given)
    return z, new_levels.indicators_of(named, z, _first_map(fitted))


def given_with_new_levels(fitted: Parts, given: Any) -> tuple[Matrix, dict[str, np.ndarray]]:
    schema = fitted.schemas.flat[-1]
    z, used = schema.read(given, allows_new=True), new_levels.used_columns(fitted.transforms.given, schema.width)
    return z, new_levels.new_levels(schema, given, z, used, fitted.diagnostics.codes)


def _first_map(fitted: Parts) -> Affine | None:
    has_steps = fitted.transforms.given is not None and fitted.transforms.given.steps
    if has_steps or isinstance(fitted.model, DeepModel):
        return step_of(fitted.transforms.given, Affine)
    return fitted.heads[0].explained


def head_inputs(fitted: Parts, rows: Rows) -> Rows:
    """What the head of each view that is not None takes, and the features of Z."""
    if isinstance(fitted.model, DeepModel):
        dtype = working_dtype(jax.tree.leaves(rows.views))
        outputs = encode(fitted.model, fitted.params, encoder_inputs(rows, fitted.transforms, fitted.schemas, dtype))
    else:
        outputs = apply(fitted.transforms, rows)
        outputs = outputs._replace(given=dense(outputs.given))
    return with_curves(outputs, rows.given, fitted.curves)


def features_of(fitted: Parts, given: Matrix) -> Dense:
    """What the heads regress on."""
    return head_inputs(fitted, Rows((None,) * len(fitted.heads), given)).given


def with_features(fitted: Parts | None, rows: Rows) -> Rows:
    """Return the rows with Z as the model regresses on it."""
    return rows if fitted is None or rows.given is None else rows._replace(given=features_of(fitted, rows.given))


def _outputs(fitted: Parts, x: Matrix, z: Matrix, view: int) -> tuple[Matrix, Dense | None]:
    rows = head_inputs(fitted, Rows(tuple(x if other == view else None for other in range(len(fitted.heads))), z))
    return rows.views[view], rows.given


def view_scores(fitted: Parts, x: Matrix, z: Matrix, view: int, _: None, dtype: DTypeLike) -> Dense:
    if z is not None and (direct := fitted.heads[view].direct):
        transforms = Transforms((fitted.transforms.views[view],), fitted.transforms.given)
        return direct(hstack(with_curves(apply(transforms, Rows((x,), z)), z, fitted.curves).matrices), dtype)
    return fitted.heads[view].transform(*_outputs(fitted, x, z, view), None, dtype)


def prediction(fitted: Parts, x: Matrix, z: Matrix, view: int, to: int, dtype: DTypeLike) -> Dense:
    return fitted.heads[view].predict(*_outputs(fitted, x, z, view), fitted.schemas.columns_of(to, view), dtype)


def embedding(fitted: Parts, x: Matrix, z: None, view: int, _: None, dtype: DTypeLike) -> Dense:
    outputs, head, traits = _outputs(fitted, x, z, view)[0], fitted.heads[view], fitted.model.traits
    if not traits.similarity:
        return head.transform(outputs, None, component_weights(fitted.correlations), dtype)
    if traits.centres_outputs:
        return Affine(head.scores.mean, np.ones(len(head.scores.mean)))(outputs, dtype)
    return astype(outputs, dtype)


@functools.partial(jax.jit, static_argnames=("stage", "view", "to", "dtype"))
def traced_stage(
    stage: Callable[..., Dense], fitted: Parts, x: Dense, z: Dense | None, view: int, to: int | None, dtype: DTypeLike
) -> Dense:
    """Through jit, everything is traced and in the caller's precision, whichever argument was."""
    return stage(fitted, x, z, view, to, dtype)


def require_no_overflow(values: Dense) -> None:
    if not all_finite(values):
        row = np.argmin(np.isfinite(np.asarray(values)).all(1))
        raise InputError(f"row {row} is so far from the training rows that it overflows; check its units")
