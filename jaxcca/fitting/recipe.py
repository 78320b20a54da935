"""The second stage of `fit`: every default that depends on the data, settled once."""

from typing import Any, NamedTuple

from scipy import sparse

from jaxcca import selection
from jaxcca._core import devices
from jaxcca._core.errors import InputError, warn
from jaxcca._core.model import Model
from jaxcca.data.flow import Flow
from jaxcca.data.inputs import Inputs
from jaxcca.deep.base import DeepModel, Task, with_layouts
from jaxcca.fitting.result import Fitted
from jaxcca.inference.dependence import Dependence
from jaxcca.selection import Monitor
from jaxcca.train.schedule import Options, Schedule

_FEW_ROWS = 8
NOT_HELD_OUT = "rows on disk cannot be held out; pass epochs= or steps=, or other rows as validation=(x, y)"


class Split(NamedTuple):
    everything: Inputs  # the last linear stage is fitted to these
    seen: Inputs
    held: Inputs | None
    dependence: Dependence | None = None  # of the rows that the held ones are from


class Recipe(NamedTuple):
    model: Model
    split: Split
    schedule: Schedule | None  # None in closed form
    start: Fitted | None
    is_checked: bool  # for a leak of Z
    options: Options


def plan(
    model: Model, inputs: Inputs, options: Options, start: Fitted | None = None, split: Split | None = None
) -> Recipe:
    """A `split` that is passed is used, whatever the options say."""
    model, monitor = settled(model, inputs, options, start), monitor_of(inputs, options)
    is_checked = model.needs_given and _is_tabular(inputs, options)
    if not isinstance(model, DeepModel):
        return Recipe(model, held_out(model, inputs, options), None, None, is_checked, options)
    holds_out = options.validation is not None or not options.is_bounded
    has_other_use = options.monitor == "retrieval" and inputs.rows.groups is not None
    if not holds_out and not split and ((options.monitor and not has_other_use) or options.patience):
        raise InputError("monitor and patience need held-out rows; pass validation=, or leave out epochs= and steps=")
    split = split or (held_out(model, inputs, options) if holds_out else Split(inputs, inputs, None))
    schedule = Schedule.of(model, split.seen.rows, options, monitor, isinstance(inputs.stream, Flow))
    if split.seen.rows.size <= max(_FEW_ROWS, 2 * model.n_components):
        warn(
            f"networks can bring any {split.seen.rows.size} rows to a correlation of 1, whatever the data; "
            "use more rows, or a linear model with a ridge"
        )
    return Recipe(model, split, schedule, start, is_checked, options)


def settled(model: Model, inputs: Inputs, options: Options, start: Fitted | None = None) -> Model:
    if not isinstance(model, DeepModel):
        return model
    each = zip(inputs.rows.views, inputs.schemas.views, strict=True)
    widths = [x.shape[1] for x in inputs.rows.views if not sparse.issparse(x) and not inputs.began_earlier]
    return with_layouts(model, [schema.layout for schema in inputs.schemas.views]).settle(
        Task(
            sparse_columns=max((x.shape[1] for x in inputs.rows.views if sparse.issparse(x)), default=0),
            dense_columns=min(widths, default=0),
            vocabularies=tuple(int(x.max()) + 1 if schema.is_tokens else 0 for x, schema in each),
            is_tabular=_is_tabular(inputs, options),
            is_flat=not any(schema.shape for schema in inputs.schemas.views),
            start=start.model if start and isinstance(start.model, DeepModel) else None,
        )
    )


def _is_tabular(inputs: Inputs, options: Options) -> bool:
    """A Z of text, or retrieval, means that Z is no mere confound."""
    is_text = inputs.schemas.given is not None and inputs.schemas.given.vocabulary is not None
    return inputs.is_dense and not is_text and options.monitor != "retrieval"


def monitor_of(inputs: Inputs, options: Options) -> Monitor:
    return options.monitor or ("correlation" if inputs.is_dense else "retrieval")


def held_out(model: Model, inputs: Inputs, options: Options) -> Split:
    """`validation` is other rows, a share of these, or None for the default."""
    if isinstance(options.validation, tuple | list):
        held = inputs.read_validation(options.validation)
        if held.rows.size < selection.MIN_ROWS:
            raise InputError(f"validation has {held.rows.size} rows; a score needs at least {selection.MIN_ROWS}")
        views, given = devices.beside((held.rows.views, held.rows.given), inputs.rows)
        held = held._replace(rows=held.rows._replace(views=views, given=given))
        return Split(inputs, inputs, held, Dependence.of(held))
    if inputs.on_disk:
        raise InputError(NOT_HELD_OUT)
    return split_by(model, inputs, options, Dependence.of(inputs))


def split_by(model: Model, inputs: Inputs, options: Options, dependence: Dependence) -> Split:
    """Hold out whole units of rows."""
    one_in = 5 if model.traits.closed_form else 10  # a choice among models needs more rows to judge by
    most = 3000 if model.traits.closed_form and model.traits.distinct else 1000  # without repeats, gains are small
    share: Any = options.validation
    units = None if dependence.is_by_row else dependence.units
    parts = selection.hold_out(inputs.rows.size, share, one_in=one_in, most=most, groups=units, seed=options.seed)
    seen, held = inputs._replace(units=units).take_each(*parts)
    return Split(inputs, seen, held, dependence)
