"""The second stage of `fit`: the choices that depend on the data, each made once.

`plan` fills in the model's defaults, holds rows out and sets the schedule. `shared_transforms` then fits the maps
that bring each input to the scale and width that the model needs.
"""

import math
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import scipy.linalg
from scipy import sparse

from jaxcca import selection
from jaxcca._core import devices
from jaxcca._core.arrays import to_host, vstack
from jaxcca._core.errors import InputError, warn
from jaxcca._core.model import Model, Traits
from jaxcca._core.types import Matrix
from jaxcca.confounds.formula import stated_features
from jaxcca.confounds.search import searched_features
from jaxcca.confounds.terms import Covariates
from jaxcca.data.inputs import Inputs
from jaxcca.data.streams.flow import Flow
from jaxcca.data.tables.schema import Schema
from jaxcca.deep.base import DeepModel, Task, encoder_of, with_layouts
from jaxcca.encoders.encoder import MLP
from jaxcca.fitting.result import Fitted
from jaxcca.inference.dependence import Dependence
from jaxcca.linalg import Affine
from jaxcca.linear._base import LinearModel, for_labels
from jaxcca.linear._variates import SATURATION_GAIN, variates
from jaxcca.selection import Monitor
from jaxcca.stats.covariances import standardizer
from jaxcca.train.optimizer import Options, Schedule
from jaxcca.transforms.scaling import WIDTH, scale_sparse, standardize_or_reduce, standardize_view, whiten
from jaxcca.transforms.transform import Transform, Transforms, apply, identities, step_of

NOT_HELD_OUT = "rows on disk cannot be held out; pass epochs= or steps=, or other rows as validation=(x, y)"

_FEW_ROWS = 8  # networks can match any so few rows exactly
# One row in so many is held out, up to a limit. A choice among models needs more rows than a choice of the epoch,
# and most of all for distinct components, whose gains are small.
_HELD_ONE_IN = 10
_HELD_ONE_IN_FOR_CHOICE = 5
_MOST_HELD = 1000
_MOST_HELD_FOR_DISTINCT = 3000
# A Z of text is cut to its main topics, since all its n-grams would explain anything.
_FEWEST_TOPICS = 16
_MOST_TOPICS = 128
_ROWS_PER_TOPIC = 20
_GIVEN_COMPONENTS = 500  # the width of the inputs in the DPCCA paper
# In float32, a column with so large a mean, and so many deviations from 0, reaches a network with few digits left.
_LARGE_MEAN = 1e5
_MANY_DEVIATIONS = 1e3


class Split(NamedTuple):
    """The rows of a fit, and the parts of them that train and that validate."""

    everything: Inputs  # the last linear stage is fitted to these
    seen: Inputs
    held: Inputs | None
    dependence: Dependence | None = None  # of the rows that the held ones are from


class Recipe(NamedTuple):
    """All that the later stages of `fit` need."""

    model: Model  # with its defaults filled in
    split: Split
    schedule: Schedule | None  # None for a model in closed form
    start: Fitted | None
    is_checked: bool  # whether the held-out rows are checked for a leak of Z
    options: Options


def is_solved_directly(model: Model) -> bool:
    """Say whether a model is solved from all the rows at once, with no choice for held-out rows to make."""
    return isinstance(model, LinearModel) and model.traits.closed_form is None


def plan(
    model: Model, inputs: Inputs, options: Options, start: Fitted | None = None, split: Split | None = None
) -> Recipe:
    """Return the recipe of a fit. A `split` that is passed is used, whatever the options say."""
    whole = Split(inputs, inputs, None)
    if is_solved_directly(model):
        model = for_labels(model, [schema.is_labels for schema in inputs.schemas.views])
        return Recipe(model, whole, None, None, False, options)

    model = settled(model, inputs, options, start)
    is_checked = model.needs_given and _is_tabular(inputs, options)
    if not isinstance(model, DeepModel):
        return Recipe(model, held_out(model, inputs, options), None, None, is_checked, options)

    if split is None and options.validation is None and options.is_bounded:
        _require_no_validation_options(inputs, options)
        split = whole
    elif split is None:
        split = held_out(model, inputs, options)
    monitor = monitor_of(inputs, options)
    schedule = Schedule.of(model, split.seen.rows, options, monitor, isinstance(inputs.stream, Flow))
    if split.seen.rows.size <= max(_FEW_ROWS, 2 * model.n_components):
        warn(
            f"networks can bring any {split.seen.rows.size} rows to a correlation of 1, whatever the data; "
            "use more rows, or a linear model with a ridge"
        )
    return Recipe(model, split, schedule, start, is_checked, options)


def _require_no_validation_options(inputs: Inputs, options: Options) -> None:
    """Refuse the options that would do nothing when no rows are held out."""
    monitor_shuffles_pairs = options.monitor == "retrieval" and inputs.rows.groups is not None
    if options.patience or (options.monitor and not monitor_shuffles_pairs):
        raise InputError("monitor and patience need held-out rows; pass validation=, or leave out epochs= and steps=")


def settled(model: Model, inputs: Inputs, options: Options, start: Fitted | None = None) -> Model:
    """Return the model with the defaults that suit these inputs. Only a deep model has any."""
    if not isinstance(model, DeepModel):
        return model
    views = inputs.rows.views
    schemas = inputs.schemas.views
    sparse_widths = [x.shape[1] for x in views if sparse.issparse(x)]
    dense_widths = [x.shape[1] for x in views if not sparse.issparse(x)]
    vocabularies = [int(x.max()) + 1 if schema.is_tokens else 0 for x, schema in zip(views, schemas, strict=True)]
    task = Task(
        sparse_columns=max(sparse_widths, default=0),
        dense_columns=0 if inputs.began_earlier else min(dense_widths, default=0),
        vocabularies=tuple(vocabularies),
        is_tabular=_is_tabular(inputs, options),
        is_flat=not any(schema.shape for schema in schemas),
        start=start.model if start and isinstance(start.model, DeepModel) else None,
    )
    return with_layouts(model, [schema.layout for schema in schemas]).settle(task)


def _is_tabular(inputs: Inputs, options: Options) -> bool:
    """Say whether this is a study of dense views. With a Z of text, or for retrieval, Z is no mere confound."""
    given_is_text = inputs.schemas.given is not None and inputs.schemas.given.vocabulary is not None
    return inputs.is_dense and not given_is_text and options.monitor != "retrieval"


def monitor_of(inputs: Inputs, options: Options) -> Monitor:
    """Return the validation score that the user asked for, or else the one that suits the views."""
    if options.monitor is not None:
        return options.monitor
    return "correlation" if inputs.is_dense else "retrieval"


def held_out(model: Model, inputs: Inputs, options: Options) -> Split:
    """Split the rows as `options.validation` says: it is other rows, a share of these, or None for the default."""
    if not isinstance(options.validation, tuple | list):
        if inputs.on_disk:
            raise InputError(NOT_HELD_OUT)
        return split_by(model, inputs, options, Dependence.of(inputs))
    held = inputs.read_validation(options.validation)
    if held.rows.size < selection.MIN_ROWS:
        raise InputError(f"validation has {held.rows.size} rows; a score needs at least {selection.MIN_ROWS}")
    views, given = devices.beside((held.rows.views, held.rows.given), inputs.rows)
    held = held._replace(rows=held.rows._replace(views=views, given=given))
    return Split(inputs, inputs, held, Dependence.of(held))


def split_by(model: Model, inputs: Inputs, options: Options, dependence: Dependence) -> Split:
    """Hold out a share of the rows, in whole units of those that depend on each other."""
    chooses_model = model.traits.closed_form is not None
    one_in = _HELD_ONE_IN_FOR_CHOICE if chooses_model else _HELD_ONE_IN
    most = _MOST_HELD_FOR_DISTINCT if chooses_model and model.traits.distinct else _MOST_HELD
    share: Any = options.validation
    units = None if dependence.is_by_row else dependence.units
    parts = selection.hold_out(inputs.rows.size, share, one_in=one_in, most=most, groups=units, seed=options.seed)
    seen, held = inputs._replace(units=units).take_each(*parts)
    return Split(inputs, seen, held, dependence)


def shared_transforms(recipe: Recipe) -> Transforms:
    """Return the transforms that training and every candidate share.

    A model that is solved directly shares nothing, and fits its own only if its way of solving needs them.
    """
    model = recipe.model
    inputs = recipe.split.seen
    if is_solved_directly(model):
        return identities(len(inputs.rows.views))
    if recipe.start is None:
        return fit_transforms(model, inputs)
    # The networks of a start must see what they saw before. Z is new to a start that had none.
    earlier = to_host(recipe.start.transforms)
    if inputs.schemas.given is None:
        return earlier._replace(given=None)
    if earlier.given is not None:
        return earlier
    given_is_unchanged = _are_unchanged(model, inputs)[-1]
    return earlier._replace(given=Transform() if given_is_unchanged else given_transform(model, inputs))


def fit_transforms(model: Model, inputs: Inputs) -> Transforms:
    """Fit the transform of each view, and of Z."""
    rows = inputs.rows
    unchanged = _are_unchanged(model, inputs)
    given = Transform() if unchanged[-1] else given_transform(model, inputs)

    closed_form = model.traits.closed_form
    are_tables = inputs.is_dense and not any(schema.shape for schema in inputs.schemas.views)
    if isinstance(closed_form, LinearModel) and given and are_tables and not any(unchanged):
        return Transforms(selection.best_whitening(closed_form, rows.views, rows.given, given), given)

    of_given_alone = identities(len(rows.views), given)
    if isinstance(model, LinearModel):
        return Transforms(model.transforms(apply(of_given_alone, rows)), given)

    assert isinstance(model, DeepModel)
    if model.tied:
        shared = Transform() if unchanged[0] else _tied_transform(model, inputs)
        return Transforms((shared,) * len(rows.views), given)

    # Sparse views are scaled for an embedding table, or else reduced. Each view that is left is standardised.
    views = list(of_given_alone.views)
    if model.tables:
        views = [scale_sparse(x) if sparse.issparse(x) else Transform() for x in rows.views]
    elif model.linear_start is not False and any(map(sparse.issparse, rows.views)):
        views = list(variates(model, apply(of_given_alone, rows), SATURATION_GAIN))
    for view, transform in enumerate(views):
        if not transform.steps and not unchanged[view]:
            views[view] = standardize_view(rows, view, not model.traits.needs_unit_variance)
    return Transforms(tuple(views), given)


def _tied_transform(model: DeepModel, inputs: Inputs) -> Transform:
    """Fit the one transform of tied views, to the rows of all the views together."""
    rows = inputs.rows.sample(selection.HEAD_ROWS) if inputs.on_disk else inputs.rows
    schemas = inputs.schemas.views
    kinds = {
        (sparse.issparse(x), x.shape[1], bool(schema.vocabulary)) for x, schema in zip(rows.views, schemas, strict=True)
    }
    orders = {tuple(schema.columns) for schema in schemas if schema.columns}
    are_reordered = len(set(map(frozenset, orders))) < len(orders)
    if len(kinds) > 1 or are_reordered:
        raise InputError("tied views need the same columns in the same order, or all to be text; leave out tied")
    present = [rows.take(rows.paired(view, view)).views[view] for view in range(len(rows.views))]
    pooled = sparse.vstack(present, "csr") if sparse.issparse(present[0]) else vstack(present)
    if model.tables:
        return scale_sparse(pooled)
    return standardize_or_reduce(pooled, by_use=not model.traits.needs_unit_variance)


def given_transform(model: Model | None, inputs: Inputs) -> Transform | None:
    """Fit the map from Z to the features that the model regresses on. Without a model, Z is only standardised."""
    rows = inputs.rows
    schema = inputs.schemas.given
    if schema is None:
        return None
    traits = Traits() if model is None else model.traits

    if traits.terms or traits.splines:
        if not inputs.has_table_z:
            raise InputError("terms and splines name columns of Z, which is text or images; leave them out")
        covariates = Covariates(rows.given, schema, rows.weights)
        return stated_features(covariates, traits.terms, traits.splines or (), traits.spline_dof)

    if schema.vocabulary is not None:
        # Finding the topics in all the rows would take as long as several epochs of embedding tables.
        if isinstance(model, DeepModel) and model.tables:
            rows = rows.sample(selection.HEAD_ROWS)
        n_topics = min(_MOST_TOPICS, max(rows.size // _ROWS_PER_TOPIC, _FEWEST_TOPICS))
        return standardize_or_reduce(rows.given, rows.weights, n_topics)

    if traits.closed_form and inputs.is_dense and not schema.shape and _is_ours(traits.given_network):
        views = tuple(map(_thinned, rows.views, inputs.schemas.views))
        return searched_features(rows._replace(views=views, groups=inputs.units), schema)

    if _has_wide_given(model, inputs):
        return whiten(rows.given, clip=False, width=_GIVEN_COMPONENTS)
    return standardize_or_reduce(rows.given, rows.weights)


def _thinned(x: Matrix, schema: Schema) -> Matrix:
    """Return evenly spaced columns of images, which only guide the search for terms of Z; or all those of a table."""
    if not schema.shape:
        return x
    return x[:, :: math.ceil(schema.width / WIDTH)]


def _is_ours(network: nn.Module | None) -> bool:
    """Say whether a network is jaxcca's MLP or the default, and so takes whatever columns it is given."""
    return network is None or isinstance(network, MLP)


def _has_wide_given(model: Model | None, inputs: Inputs) -> bool:
    """Say whether networks of text train on the principal components of Z, as they do for a photograph's features.

    A step inverts the covariance of what it regresses on, so all the columns would take most of its time.
    """
    if not isinstance(model, DeepModel) or not _is_ours(model.traits.given_network):
        return False
    z = inputs.rows.given
    views_are_text = any(schema.vocabulary for schema in inputs.schemas.views)
    given_is_numbers = inputs.has_table_z and not inputs.schemas.flat[-1].levels and not sparse.issparse(z)
    return views_are_text and given_is_numbers and z.shape[1] > _GIVEN_COMPONENTS


def rest_of_given(model: Model, inputs: Inputs, transforms: Transforms) -> Transform | None:
    """Return the map to the directions of a wide Z that the networks did not get. The head removes those too."""
    components = step_of(to_host(transforms.given), Affine)
    if not _has_wide_given(model, inputs) or components is None or components.weights.ndim == 1:
        return None
    scaler = standardizer(to_host(inputs.rows.given))
    varies = scaler.weights > 0
    axes = components.weights[varies] / scaler.weights[varies, None]
    basis, _ = scipy.linalg.qr(axes)
    complement = basis[:, axes.shape[1] :]
    weights = np.zeros((len(varies), complement.shape[1]))
    weights[varies] = complement
    return Transform((scaler.then(weights),))


def _are_unchanged(model: Model, inputs: Inputs) -> list[bool]:
    """Say for each view, and last for Z, whether it reaches its network as it is."""
    n_views = len(inputs.rows.views)
    if not isinstance(model, DeepModel):
        return [False] * (n_views + 1)

    def is_unchanged(network: nn.Module | None, x: Matrix, schema: Schema | None) -> bool:
        if schema is None:
            return False
        if schema.is_tokens or schema.layout:
            return True
        if sparse.issparse(x):
            return False
        if model.standardize is not None:
            return not model.standardize
        if _is_ours(network):
            return False
        _warn_of_offset(x, schema.name)
        return True

    networks = [encoder_of(model, view, embeds=False).network for view in range(n_views)]
    views = map(is_unchanged, networks, inputs.rows.views, inputs.schemas.views)
    return [*views, is_unchanged(model.traits.given_network, inputs.rows.given, inputs.schemas.given)]


def _warn_of_offset(x: Matrix, name: str) -> None:
    """Warn if a column that a user's network gets unchanged varies by little around a large mean."""
    scaler = jax.device_get(standardizer(x))
    size = np.abs(scaler.mean)
    is_far = (size > _LARGE_MEAN) & (size * scaler.weights > _MANY_DEVIATIONS)
    if is_far.any():
        column = is_far.argmax()
        warn(
            f"your encoder gets {name} unchanged, and column {column} varies by little around "
            f"{scaler.mean[column]:.3g}; set standardize=True, or standardize=False to keep it so"
        )
