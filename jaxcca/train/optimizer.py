"""How a run optimises: the default optimiser, and the schedule, which settles each option that the user left open."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxcca._core.arrays import as_seed
from jaxcca._core.batch import Batch
from jaxcca._core.errors import Count, InputError, NonNegative, Whole, require_count, require_fields
from jaxcca._core.types import Params, Scalar
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.encoder import EARLIER, GIVEN, TABLES
from jaxcca.selection import Monitor

Optimizer = Any  # an Optax gradient transformation, or `optax.MultiSteps`

_TABLE_RATE = 25  # times the learning rate, since Adagrad's steps shrink and most rows are seldom used
_ADAM_B2 = 0.99  # Optax's 0.999 would remember the first gradients for all of a short run
# The weight decay is this much an epoch, up to the most for one step. Few rows make short epochs, and overfit sooner.
_EPOCH_DECAY, _MOST_DECAY = 20, 0.5
_PARTIAL_EPOCH_DECAY, _PARTIAL_MOST_DECAY = 50, 1.5
# The running average of the weights spans a few epochs, but not so many steps that it lags far behind.
_AVERAGED_EPOCHS = 4
_MOST_AVERAGED_STEPS = 200
_EARLY_AVERAGE = 10  # early in a run it spans one in this many of the steps
_SQUARED_COLUMNS = 32  # no column of an embedding table is special, so these stand for all, at a fraction of the cost
_TINY_SQUARE = 1e-30  # for a row that has never had a gradient


class Average(NamedTuple):
    """The part of the default optimiser's state that holds the running average of the weights."""

    steps: Array
    average: Params


class RowSquares(NamedTuple):
    """Adagrad's state: for each row of an embedding table, the sum over steps of its mean squared gradient."""

    squares: Params


def default_optimizer(
    learning_rate: optax.ScalarOrSchedule = 2e-3, steps_per_epoch: int = 100, *, partial: bool = False
) -> optax.GradientTransformation:
    """Return AdamW with a running average of the weights, which `finish` takes; and Adagrad for embedding tables.

    Averaging removes the noise that a falling rate would, without knowing when the run ends, so a run can stop early
    or be extended. The network of Z is not decayed: what it is too weak to predict leaks into the scores.

    Args:
        learning_rate: A number or a schedule. Embedding tables get 25 times as much.
        steps_per_epoch: Rows // batch size. Fewer rows overfit sooner, and get more weight decay.
        partial: Whether the model takes Z. It gets more decay again: its loss is blind to functions of Z that twist
            the signal, and only decay picks the plain encoder.

    Returns:
        The optimiser. Its state holds the learning rate, so runs that differ in that can share a program.
    """
    require_count("steps_per_epoch", steps_per_epoch)
    if partial:
        decay = min(_PARTIAL_MOST_DECAY, _PARTIAL_EPOCH_DECAY / steps_per_epoch)
    else:
        decay = min(_MOST_DECAY, _EPOCH_DECAY / steps_per_epoch)
    window = min(_AVERAGED_EPOCHS * steps_per_epoch, _MOST_AVERAGED_STEPS)

    def build(learning_rate: Scalar) -> optax.GradientTransformation:
        networks = optax.chain(
            optax.scale_by_adam(b2=_ADAM_B2),
            _applied_to(lambda name: name not in (TABLES, GIVEN, EARLIER), _add_decay(decay)),
            optax.scale_by_learning_rate(learning_rate),
            _keep_average(window),
        )
        tables = optax.chain(_scale_by_row_squares(), optax.scale_by_learning_rate(_TABLE_RATE * learning_rate))
        return optax.chain(
            _applied_to(lambda name: name != TABLES, networks),
            _applied_to(lambda name: name == TABLES, tables),
        )

    return optax.inject_hyperparams(build)(learning_rate=learning_rate)


def _applied_to(
    is_wanted: Callable[[str], bool], transformation: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Restrict a transformation to some parts of the parameters, which are picked by their outermost key."""

    def mask(params: Params) -> Params:
        return jax.tree.map_with_path(lambda keys, _: is_wanted(jax.tree_util.keystr(keys[:1], simple=True)), params)

    return optax.masked(transformation, mask)


def _add_decay(rate: float) -> optax.GradientTransformation:
    """Return weight decay that spares any weight that gets no gradient, since such a weight is frozen."""
    return optax.stateless_with_tree_map(lambda update, weight: jnp.where(update == 0, 0, update + rate * weight))


def _keep_average(window: int) -> optax.GradientTransformation:
    """Return a transformation that changes no update, and averages the weights over about `window` steps."""

    def init(params: Params) -> Average:
        # In half precision, a small share of a small change would round to nothing.
        wide = jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), params)
        return Average(jnp.zeros((), jnp.int32), wide)

    def update(updates: Params, state: Average, params: Params = None) -> tuple[Params, Average]:
        share = jnp.maximum(1 / window, _EARLY_AVERAGE / (_EARLY_AVERAGE + state.steps))
        moved = optax.apply_updates(params, updates)
        # In this form a weight that does not move keeps every bit.
        average = jax.tree.map(lambda new, old: (old + share * (new - old)).astype(old.dtype), moved, state.average)
        return updates, Average(state.steps + 1, average)

    return optax.GradientTransformation(init, update)


def _scale_by_row_squares() -> optax.GradientTransformation:
    """Return Adagrad with one sum for each row. A row with no gradient stays as it is, so a step can skip it."""

    def init(tables: Params) -> RowSquares:
        return RowSquares(jax.tree.map(lambda table: jnp.zeros((len(table), 1), table.dtype), tables))

    def add_square(total: Array, gradient: Array) -> Array:
        return total + jnp.square(gradient[:, :_SQUARED_COLUMNS]).mean(1)[:, None]

    def update(gradients: Params, state: RowSquares, _: Params = None) -> tuple[Params, RowSquares]:
        squares = jax.tree.map(add_square, state.squares, gradients)
        scaled = jax.tree.map(lambda g, total: jax.lax.rsqrt(total + _TINY_SQUARE) * g, gradients, squares)
        return scaled, RowSquares(squares)

    return optax.GradientTransformation(init, update)


def propose(
    optimizer: Optimizer,
    gradients: Params,
    opt_state: optax.OptState,
    params: Params,
    loss: Array,
    loss_at: Callable[[Params], Array],
) -> tuple[Params, optax.OptState]:
    """Return any optimiser's updates and next state. A line search or a plateau schedule takes the loss too."""
    if isinstance(optimizer, optax.MultiSteps):  # it passes such arguments on, but is not marked as taking them
        optimizer = optax.GradientTransformationExtraArgs(optimizer.init, optimizer.update)
    update = optax.with_extra_args_support(optimizer).update
    return update(gradients, opt_state, params, value=loss, grad=gradients, value_fn=loss_at)


def averaged(params: Params, opt_state: optax.OptState) -> Params:
    """Return the parameters with each weight's running average in its place, where the optimiser keeps one."""
    averages = _states_of_type(opt_state, Average)
    if not averages:
        return params

    def pick(weight: Array, average: Array | optax.MaskedNode) -> Array:
        return weight if isinstance(average, optax.MaskedNode) else average.astype(weight.dtype)

    return jax.tree.map(pick, params, averages[0].average)


def skips_rows(opt_state: optax.OptState) -> bool:
    """Say whether the rows of an embedding table that a batch does not use can be left out of a step."""
    return bool(jax.tree.leaves(_states_of_type(opt_state, RowSquares)))


def _states_of_type(opt_state: optax.OptState, cls: type) -> list[optax.OptState]:
    parts = jax.tree.leaves(opt_state, is_leaf=lambda part: isinstance(part, cls))
    return [part for part in parts if isinstance(part, cls)]


# The schedule.

ROUND = 100  # the steps that stand for an epoch of a stream that may never end

_MOST_EPOCHS = 300  # early stopping nearly always ends a run sooner
# Embedding tables gain from many negatives in a batch, and loose pairs from more again; but an epoch keeps some steps.
_TABLE_BATCH = 1024
_GROUPED_TABLE_BATCH = 2048
_LEAST_TABLE_STEPS = 16
# The steps that may pass with no gain before a run stops.
_TABLE_PATIENCE = 50  # embedding tables learn in far fewer steps than networks
_NETWORK_PATIENCE = 250
_REGRESSION_PATIENCE = 400  # a model that also learns a regression, on Z or on earlier components, gains more slowly
_PATIENCE_BATCH = 256  # those two are for batches of up to this size. Larger ones get fewer steps, in proportion
_ANY_GAIN_PATIENCE = 500
_ANY_GAIN_EPOCHS = (5, 50)  # the least and the most that those steps may come to
_LEAST_PATIENCE = 2  # epochs. One could be bad luck

_cached_optimizer = functools.cache(default_optimizer)  # the same object, so that a second run finds its program


@dataclasses.dataclass(frozen=True)
class Options:
    """The options of `fit` that can change its result, as the user passed them."""

    validation: Sequence[Any] | float | None = None
    monitor: Monitor | None = None
    seed: Whole = 0
    epochs: Whole | None = None
    batch_size: Count | None = None
    optimizer: Optimizer = None
    learning_rate: NonNegative | None = None
    patience: Count | None = None
    steps: Count | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", as_seed(self.seed))
        require_fields(self)
        if self.learning_rate is not None and self.optimizer is not None:
            raise InputError("learning_rate sets the default optimiser only; give the rate to your own optimizer")
        if not isinstance(self.optimizer, optax.GradientTransformation | optax.MultiSteps | None):
            raise InputError(
                f"optimizer={self.optimizer!r} is not an optax optimiser; pass one such as optax.adam(1e-3)"
            )

    @property
    def is_bounded(self) -> bool:
        """Whether the user has said how long to train."""
        return self.epochs is not None or self.steps is not None

    @property
    def of_training(self) -> dict[str, Any]:
        """The options that were passed and that only networks have a use for, by name."""
        names = "epochs", "steps", "batch_size", "optimizer", "learning_rate", "patience"
        return {name: value for name, value in vars(self).items() if name in names and value is not None}


class Schedule(NamedTuple):
    """How a run trains and when it stops, with every default filled in."""

    optimizer: Optimizer
    learning_rate: float | None  # of the default optimiser, and None for any other
    epochs: int  # at most
    batch_size: int
    patience: int  # the epochs that may pass with no gain
    min_gain: float | None  # a smaller rise in the validation score is no gain. None stands for the score's noise
    seed: int
    monitor: Monitor
    steps: int | None = None  # at most, in all the epochs

    @classmethod
    def of(
        cls, model: DeepModel, rows: Batch, options: Options, monitor: Monitor = "correlation", is_endless: bool = False
    ) -> "Schedule":
        """Settle the options for this model and these training rows, which are a sample if the stream `is_endless`."""
        batch_size = _default_batch_size(model, rows) if options.batch_size is None else int(options.batch_size)
        batch_size = min(batch_size, rows.size)
        steps_per_epoch = ROUND if is_endless else rows.size // batch_size

        optimizer = options.optimizer
        rate = None
        if optimizer is None:
            optimizer = _cached_optimizer(steps_per_epoch=steps_per_epoch, partial=model.needs_given)
            rate = float(model.traits.learning_rate if options.learning_rate is None else options.learning_rate)

        epochs = options.epochs
        if epochs is None:
            epochs = _MOST_EPOCHS if options.steps is None else options.steps  # an epoch has at least one step

        patience = options.patience
        if patience is None:
            patience = _default_patience(model, monitor, batch_size, steps_per_epoch)

        min_gain: float | None = 0.0
        if model.tables:  # under Adagrad the score creeps up for ever
            min_gain = model.traits.min_gain
        elif monitor == "correlation" and options.patience is None:
            min_gain = None
        return cls(optimizer, rate, epochs, batch_size, patience, min_gain, int(options.seed), monitor, options.steps)


def _default_batch_size(model: DeepModel, rows: Batch) -> int:
    """Return the model's usual batch size, or a larger one for embedding tables on many rows."""
    usual = model.traits.batch_size
    if not model.tables:
        return usual
    most = _TABLE_BATCH if rows.groups is None else _GROUPED_TABLE_BATCH
    return max(usual, min(rows.size // _LEAST_TABLE_STEPS, most))


def _default_patience(model: DeepModel, monitor: Monitor, batch_size: int, steps_per_epoch: int) -> int:
    """Return the epochs that may pass with no gain."""
    steps: float
    if model.tables:
        steps = _TABLE_PATIENCE
    elif monitor == "retrieval":
        return patience_for_any_gain(steps_per_epoch)
    else:
        steps = _REGRESSION_PATIENCE if model.needs_given or model.traits.distinct else _NETWORK_PATIENCE
        steps *= min(_PATIENCE_BATCH / batch_size, 1)
    return max(math.ceil(steps / steps_per_epoch), _LEAST_PATIENCE)


def patience_for_any_gain(steps_per_epoch: int) -> int:
    """Return the epochs that may pass with no gain, in a run that counts any rise of the score as one."""
    least, most = _ANY_GAIN_EPOCHS
    return min(max(math.ceil(_ANY_GAIN_PATIENCE / steps_per_epoch), least), most)
