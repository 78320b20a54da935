"""The third stage of `fit`: the transforms that suit a model and its inputs, and rows as its encoders take them."""

import flax.linen as nn
import jax
import numpy as np
import scipy.linalg
from jax.typing import DTypeLike
from scipy import sparse

from jaxcca import selection
from jaxcca._core import devices
from jaxcca._core.arrays import astype, hstack, to_host, vstack, working_dtype
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, warn
from jaxcca._core.model import Model, Traits
from jaxcca._core.types import Matrix
from jaxcca.confounds.terms import Covariates
from jaxcca.data.inputs import Inputs
from jaxcca.data.schema import Schema
from jaxcca.data.schemas import Schemas
from jaxcca.deep.base import DeepModel, encoder_of
from jaxcca.encoders.modules import MLP
from jaxcca.linear._base import LinearModel
from jaxcca.linear._variates import SATURATION_GAIN, variates
from jaxcca.stats.affine import Affine, dense
from jaxcca.stats.sums import standardizer
from jaxcca.transforms.given import found_features, stated_features
from jaxcca.transforms.scaling import scale_sparse, standardize_or_reduce, standardize_view
from jaxcca.transforms.transform import Scale, Transform, Transforms, apply, identities, step_of
from jaxcca.transforms.whitening import WIDTH, whiten

_TEXT_GIVEN_WIDTH = 128
_GIVEN_COMPONENTS = 500  # the width of the inputs in the DPCCA paper


def fit_transforms(model: Model, inputs: Inputs) -> Transforms:
    rows, schemas, closed_form = inputs.rows, inputs.schemas, model.traits.closed_form
    unchanged = _unchanged(model, inputs)
    given = Transform() if unchanged[-1] and schemas.given else given_transform(model, inputs)
    are_tables = inputs.is_dense and not any(schema.shape for schema in schemas.views)
    if isinstance(closed_form, LinearModel) and given and are_tables and not any(unchanged):
        return Transforms(selection.best_whitening(closed_form, rows.views, rows.given, given), given)
    conditioned = identities(len(rows.views), given)
    if isinstance(model, LinearModel):
        return Transforms(model.transforms(apply(conditioned, rows)), given)

    assert isinstance(model, DeepModel)
    if model.tied:
        return Transforms((_tied_transform(model, inputs, unchanged[0]),) * len(rows.views), given)
    reduced = conditioned.views
    if model.tables:
        reduced = tuple(scale_sparse(x) if sparse.issparse(x) else Transform() for x in rows.views)
    elif model.linear_start is not False and any(map(sparse.issparse, rows.views)):
        reduced = variates(model, apply(conditioned, rows), SATURATION_GAIN)
    by_use = not model.traits.needs_unit_variance
    views = (t if t.steps or unchanged[i] else standardize_view(rows, i, by_use) for i, t in enumerate(reduced))
    return Transforms(tuple(views), given)


def _tied_transform(model: DeepModel, inputs: Inputs, is_unchanged: bool) -> Transform:
    """Of all the views' rows together."""
    if is_unchanged:
        return Transform()
    rows = inputs.rows.sample(selection.HEAD_ROWS) if inputs.on_disk else inputs.rows
    schemas = inputs.schemas.views
    kinds = {(sparse.issparse(x), x.shape[1], bool(s.vocabulary)) for x, s in zip(rows.views, schemas, strict=True)}
    orders = {tuple(schema.columns) for schema in schemas if schema.columns}
    if len(kinds) > 1 or len(set(map(frozenset, orders))) < len(orders):
        raise InputError("tied views need the same columns in the same order, or all to be text; leave out tied")
    parts = [rows.take(rows.paired(view, view)).views[view] for view in range(len(rows.views))]
    pooled = sparse.vstack(parts, "csr") if sparse.issparse(parts[0]) else vstack(parts)
    by_use = not model.traits.needs_unit_variance
    return scale_sparse(pooled) if model.tables else standardize_or_reduce(pooled, by_use=by_use)


def continued_transforms(model: Model, inputs: Inputs, earlier: Transforms) -> Transforms:
    """The networks of a start must see what they saw before. Z is new to a start that had none."""
    earlier = to_host(earlier)
    if inputs.schemas.given is None or earlier.given is not None:
        return earlier._replace(given=earlier.given if inputs.schemas.given else None)
    return earlier._replace(given=Transform() if _unchanged(model, inputs)[-1] else given_transform(model, inputs))


def given_transform(model: Model | None, inputs: Inputs) -> Transform | None:
    """Z standardised, with any curves. Text is cut to its main topics: all its n-grams would explain anything."""
    rows, schema = inputs.rows, inputs.schemas.given
    if schema is None:
        return None
    traits = model.traits if model else Traits()
    if traits.terms or traits.splines:
        if not inputs.has_table_z:
            raise InputError("terms and splines name columns of Z, which is text or images; leave them out")
        covariates = Covariates(rows.given, schema, rows.weights)
        return stated_features(covariates, traits.terms, traits.splines or (), traits.spline_dof)
    if schema.vocabulary is not None:
        # Finding the topics in all the rows would take as long as several epochs of embedding tables.
        rows = rows.sample(selection.HEAD_ROWS) if isinstance(model, DeepModel) and model.tables else rows
        return standardize_or_reduce(rows.given, rows.weights, min(_TEXT_GIVEN_WIDTH, max(rows.size // 20, 16)))
    if traits.closed_form and inputs.is_dense and not schema.shape and isinstance(traits.given_network, MLP | None):
        # Images only guide the search, and need not bring every column.
        each = zip(rows.views, inputs.schemas.views, strict=True)
        views = [x[:, :: -(-view.width // WIDTH)] if view.shape else x for x, view in each]
        return found_features(rows._replace(views=tuple(views), groups=inputs.units), schema)
    if _has_wide_given(model, inputs):
        return whiten(rows.given, clip=False, width=_GIVEN_COMPONENTS)
    return standardize_or_reduce(rows.given, rows.weights)


def _has_wide_given(model: Model | None, inputs: Inputs) -> bool:
    """Say whether networks of text train on the principal components of Z, as they do for a photograph's features.

    A step inverts the covariance of what it regresses on, so all the columns would take most of its time.
    """
    if not isinstance(model, DeepModel) or not isinstance(model.traits.given_network, MLP | None):
        return False
    z, is_text = inputs.rows.given, any(schema.vocabulary for schema in inputs.schemas.views)
    is_numbers = inputs.has_table_z and not inputs.schemas.flat[-1].levels and not sparse.issparse(z)
    return is_text and is_numbers and z.shape[1] > _GIVEN_COMPONENTS


def rest_of_given(model: Model, inputs: Inputs, transforms: Transforms) -> Transform | None:
    """Return the map to the directions of a wide Z that the networks did not get. The head removes those too."""
    components = step_of(to_host(transforms.given), Affine)
    if not _has_wide_given(model, inputs) or components is None or components.weights.ndim == 1:
        return None
    scaler = standardizer(to_host(inputs.rows.given))
    varies = scaler.weights > 0
    axes = components.weights[varies] / scaler.weights[varies, None]
    complement = scipy.linalg.qr(axes)[0][:, axes.shape[1] :]
    weights = np.zeros((len(varies), complement.shape[1]))
    weights[varies] = complement
    return Transform((scaler.then(weights),))


def _unchanged(model: Model, inputs: Inputs) -> list[bool]:
    """For each view, and last for Z: whether it reaches its network as it is."""
    if not isinstance(model, DeepModel):
        return [False] * (len(inputs.rows.views) + 1)

    def is_unchanged(network: nn.Module | None, x: Matrix, schema: Schema | None) -> bool:
        if schema is None or sparse.issparse(x) or schema.is_tokens or schema.layout:
            return bool(schema and (schema.is_tokens or schema.layout))
        if model.standardize is not None:
            return not model.standardize
        if is_users := network is not None and not isinstance(network, MLP):
            _warn_of_offset(x, schema.name)
        return is_users

    rows, schemas = inputs.rows, inputs.schemas
    networks = [encoder_of(model, view, embeds=False).network for view in range(len(rows.views))]
    views = map(is_unchanged, networks, rows.views, schemas.views)
    return [*views, is_unchanged(model.traits.given_network, rows.given, schemas.given)]


def _warn_of_offset(x: Matrix, name: str) -> None:
    mean, scale, _ = jax.device_get(standardizer(x))
    if (far := (np.abs(mean) > 1e5) & (np.abs(mean) * scale > 1e3)).any():
        warn(
            f"your encoder gets {name} unchanged, and column {far.argmax()} varies by little around "
            f"{mean[far.argmax()]:.3g}; set standardize=True, or standardize=False to keep it so"
        )


def encoder_inputs(rows: Rows, transforms: Transforms, schemas: Schemas, dtype: DTypeLike) -> Rows:
    """Transformed, and with each row back in its own shape."""
    rows = apply(transforms, rows, dtype)

    def shaped(x: Matrix, transform: Transform | None, schema: Schema | None) -> Matrix:
        if x is None or schema is None or step_of(transform, Scale) is not None:
            return x
        return schema.unflatten(astype(dense(x), dtype))

    views = tuple(map(shaped, rows.views, transforms.views, schemas.views))
    return rows._replace(views=views, given=shaped(rows.given, transforms.given, schemas.given))


def prepare(rows: Rows, transforms: Transforms, inputs: Inputs) -> Rows:
    """As `encoder_inputs`, for some rows of these inputs; and on the accelerator if there is one."""
    rows = encoder_inputs(rows, transforms, inputs.schemas, working_dtype(inputs.rows.views))
    views, given = devices.place((rows.views, rows.given), always=True)
    return rows._replace(views=views, given=given)


def with_curves(prepared: Rows, given: Matrix, curves: Transform | None) -> Rows:
    """With the `curves` of Z, as it was read, after its other features."""
    if curves is None or given is None:
        return prepared
    return prepared._replace(given=hstack([dense(prepared.given), curves(given, prepared.given.dtype)]))
