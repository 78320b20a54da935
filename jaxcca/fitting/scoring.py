"""The way of rows through a fitted model, once they have been read: transform, encoder and head."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxcca._core import devices
from jaxcca._core.arrays import all_finite, astype, hstack, is_traced, to_host, working_dtype
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model
from jaxcca._core.types import Dense, Matrix, Params
from jaxcca.confounds import new_levels
from jaxcca.confounds.terms import used_columns
from jaxcca.data.inputs import Inputs, Schemas
from jaxcca.data.tables.schema import Schema
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.diagnostics import Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.linalg import Affine
from jaxcca.retrieval import component_weights
from jaxcca.train.validation import encode
from jaxcca.transforms.transform import Scale, Transform, Transforms, apply, step_of

# `view_scores`, `prediction` or `embedding`. They take the same arguments, so that one routine can call any of them.
Output = Callable[..., Dense]

_ROUNDING = 1e-9  # a mean of indicators that is smaller than this is 0


class Parts(Protocol):
    """The fields of a `Fitted` that a row meets. That class documents them."""

    model: Model
    correlations: np.ndarray
    schemas: Schemas
    transforms: Transforms
    curves: Transform | None
    params: Params | None
    heads: tuple[Head, ...]
    diagnostics: Diagnostics


def encoder_inputs(rows: Batch, transforms: Transforms, schemas: Schemas, dtype: DTypeLike) -> Batch:
    """Return the rows as encoders take them: transformed, and each back in the shape that the user gave it."""
    rows = apply(transforms, rows, dtype)

    def shaped(x: Matrix, transform: Transform | None, schema: Schema | None) -> Matrix:
        stays_sparse = step_of(transform, Scale) is not None
        if x is None or schema is None or stays_sparse:
            return x
        return schema.unflatten(astype(dense(x), dtype))

    views = tuple(map(shaped, rows.views, transforms.views, schemas.views))
    return rows._replace(views=views, given=shaped(rows.given, transforms.given, schemas.given))


def prepare(rows: Batch, transforms: Transforms, inputs: Inputs) -> Batch:
    """Return the `encoder_inputs` of some rows of a fit's inputs, on the accelerator if there is one."""
    rows = encoder_inputs(rows, transforms, inputs.schemas, working_dtype(inputs.rows.views))
    views, given = devices.place((rows.views, rows.given), always=True)
    return rows._replace(views=views, given=given)


def with_curves(prepared: Batch, given: Matrix, curves: Transform | None) -> Batch:
    """Append the `curves` of Z to its features in the `prepared` rows. `given` is Z as it was read."""
    if curves is None or given is None:
        return prepared
    features = dense(prepared.given)
    return prepared._replace(given=hstack([features, curves(given, features.dtype)]))


def head_inputs(fitted: Parts, rows: Batch) -> Batch:
    """Return what the heads take: each view's outputs, and the features of Z. A view that is None stays so."""
    if isinstance(fitted.model, DeepModel):
        dtype = working_dtype(jax.tree.leaves(rows.views))
        prepared = encoder_inputs(rows, fitted.transforms, fitted.schemas, dtype)
        outputs = encode(fitted.model, fitted.params, prepared)
    else:
        outputs = apply(fitted.transforms, rows)
        outputs = outputs._replace(given=dense(outputs.given))
    return with_curves(outputs, rows.given, fitted.curves)


def features_of(fitted: Parts, given: Matrix) -> Dense:
    """Return the features of Z that the heads regress on."""
    no_views = (None,) * len(fitted.heads)
    return head_inputs(fitted, Batch(no_views, given)).given


def with_features(fitted: Parts | None, rows: Batch) -> Batch:
    """Return the rows with Z as the model regresses on it."""
    if fitted is None or rows.given is None:
        return rows
    return rows._replace(given=features_of(fitted, rows.given))


def scores_of(fitted: Parts, rows: Batch) -> tuple[list[Dense], list[Dense]]:
    """Return each view's scores on the host, twice: without Z, and with the part that Z explains removed."""
    rows = to_host(rows)
    outputs = head_inputs(fitted, rows)
    plain = []
    partial = []
    for view, head in enumerate(fitted.heads):
        plain.append(head.transform(outputs.views[view], None, None, np.float64))
        if head.direct:
            partial.append(view_scores(fitted, rows.views[view], rows.given, view, None, np.float64))
        else:
            partial.append(head.transform(outputs.views[view], outputs.given, None, np.float64))
    if rows.given is not None:
        unseen = _unused_indicators(rows.given, _first_map_of_given(fitted))
        if unseen.size:
            partial = [new_levels.without_offsets(scores, unseen) for scores in partial]
    return plain, partial


def score_rows(fitted: Parts, rows: Batch) -> Batch:
    """Return the rows on the host, with each view's scores given Z in place of the view."""
    _, partial = scores_of(fitted, rows)
    return to_host(rows._replace(views=tuple(partial), given=None))


def read_given(fitted: Parts, given: Any) -> tuple[Matrix, np.ndarray]:
    """Return Z as a matrix, and rows × indicators of the levels that the fit has not seen."""
    z, unseen = given_with_new_levels(fitted, given)
    indicators = new_levels.offset_masks(unseen)
    first_map = _first_map_of_given(fitted)
    if not is_traced(z, first_map):
        indicators.extend(_unused_indicators(z, first_map).T)
    return z, np.array(indicators, float).T


def given_with_new_levels(fitted: Parts, given: Any) -> tuple[Matrix, dict[str, np.ndarray]]:
    """Return Z as a matrix, and the rows of each level that the fit has not seen, by its name."""
    schema = fitted.schemas.flat[-1]
    z = schema.read(given, allows_new=True)
    used = used_columns(fitted.transforms.given, schema.width)
    return z, new_levels.new_levels(schema, given, z, used, fitted.diagnostics.codes)


def _first_map_of_given(fitted: Parts) -> Affine | None:
    """Return the first affine map that Z meets. It has no weight on a level that the training rows lacked."""
    has_steps = fitted.transforms.given is not None and fitted.transforms.given.steps
    if has_steps or isinstance(fitted.model, DeepModel):
        return step_of(fitted.transforms.given, Affine)
    return fitted.heads[0].explained


def _unused_indicators(z: Matrix, first_map: Affine | None) -> np.ndarray:
    """Return the columns of Z that were 0 in all the rows of the fit, and now mark some rows with a 1."""
    width = z.shape[1]
    if first_map is None or len(first_map.mean) < width:
        return np.zeros((0, 0))
    mean = np.asarray(first_map.mean)[:width]
    weights = np.asarray(first_map.weights)[:width].reshape(width, -1)
    unused = np.flatnonzero((abs(mean) < _ROUNDING) & ~weights.any(1))
    if not len(unused):
        return np.zeros((0, 0))
    columns = np.asarray(dense(to_host(z)[:, unused]))
    is_indicator = np.isin(columns, (0, 1)).all(0) & columns.any(0)
    return columns[:, is_indicator]


def _outputs_and_features(fitted: Parts, x: Matrix, z: Matrix, view: int) -> tuple[Matrix, Dense | None]:
    """Return the `head_inputs` of one view alone."""
    views = tuple(x if other == view else None for other in range(len(fitted.heads)))
    rows = head_inputs(fitted, Batch(views, z))
    return rows.views[view], rows.given


def view_scores(fitted: Parts, x: Matrix, z: Matrix, view: int, _: None, dtype: DTypeLike) -> Dense:
    """Return the canonical scores of one view, less what Z explains if z is not None."""
    head = fitted.heads[view]
    if z is not None and head.direct:
        transforms = Transforms((fitted.transforms.views[view],), fitted.transforms.given)
        prepared = with_curves(apply(transforms, Batch((x,), z)), z, fitted.curves)
        return head.direct(hstack(prepared.matrices), dtype)
    outputs, features = _outputs_and_features(fitted, x, z, view)
    return head.transform(outputs, features, None, dtype)


def prediction(fitted: Parts, x: Matrix, z: Matrix, view: int, to: int, dtype: DTypeLike) -> Dense:
    """Return the prediction of view `to` from this view, and from Z if z is not None."""
    outputs, features = _outputs_and_features(fitted, x, z, view)
    return fitted.heads[view].predict(outputs, features, fitted.schemas.columns_of(to, view), dtype)


def embedding(fitted: Parts, x: Matrix, z: None, view: int, _: None, dtype: DTypeLike) -> Dense:
    """Return vectors for retrieval: weighted scores, or the outputs if they were trained for a similarity."""
    outputs = _outputs_and_features(fitted, x, z, view)[0]
    head = fitted.heads[view]
    similarity = fitted.model.traits.similarity
    if similarity is None:
        return head.transform(outputs, None, component_weights(fitted.correlations), dtype)
    if similarity == "centred cosine":
        centre = Affine(head.scores.mean, np.ones(len(head.scores.mean)))
        return centre(outputs, dtype)
    return astype(outputs, dtype)


@functools.partial(jax.jit, static_argnames=("output", "view", "to", "dtype"))
def traced_output(
    output: Output, fitted: Parts, x: Dense, z: Dense | None, view: int, to: int | None, dtype: DTypeLike
) -> Dense:
    """Compute an output under jit, so that everything is traced in the caller's precision, whichever argument was."""
    return output(fitted, x, z, view, to, dtype)


def require_no_overflow(values: Dense) -> None:
    """Raise `InputError` for the first row whose result is not finite."""
    if not all_finite(values):
        row = np.argmin(np.isfinite(np.asarray(values)).all(1))
        raise InputError(f"row {row} is so far from the training rows that it overflows; check its units")
