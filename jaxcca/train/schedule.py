"""How a run trains, with each option checked and its default filled in."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import optax

from jaxcca._core.arrays import as_seed
from jaxcca._core.batch import Rows
from jaxcca._core.errors import (
    Count,
    InputError,
    NonNegative,
    Whole,
    require_fields,
)
from jaxcca.deep.base import DeepModel
from jaxcca.selection import Monitor
from jaxcca.train.optimizer import Optimizer, default_optimizer

MAX_EPOCHS = 300
ROUND = 100  # the steps that stand for an epoch of a stream that may never end

_default_optimizer = functools.cache(default_optimizer)  # the same object, so that a second run finds its program


@dataclasses.dataclass(frozen=True)
class Options:
    """Those of `fit` that can change its result, as the user passed them."""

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
        """Those that only networks have a use for, if they were passed."""
        names = "epochs", "steps", "batch_size", "optimizer", "learning_rate", "patience"
        return {name: value for name, value in vars(self).items() if name in names and value is not None}


class Schedule(NamedTuple):
    optimizer: Optimizer
    learning_rate: float | None  # of the default optimiser, and None for any other
    epochs: int
    batch_size: int
    patience: int
    min_gain: float | None  # a smaller rise in the validation score does not renew the patience; None is its noise
    seed: int
    monitor: Monitor
    steps: int | None = None  # the most, in all the epochs

    @classmethod
    def of(
        cls, model: DeepModel, rows: Rows, options: Options, monitor: Monitor = "correlation", is_endless: bool = False
    ) -> "Schedule":
        """The `rows` of a stream that `is_endless` are only a sample of it."""
        traits, optimizer, rate = model.traits, options.optimizer, options.learning_rate
        usual_size, min_gain = traits.batch_size, None if monitor == "correlation" and not options.patience else 0.0
        if model.tables:
            most = 1024 if rows.groups is None else 2048  # loose pairs gain from more negatives
            usual_size = max(usual_size, min(rows.size // 16, most))
            min_gain = traits.min_gain  # under Adagrad their score creeps up for ever
        batch_size = min(int(options.batch_size or usual_size), rows.size)
        steps = ROUND if is_endless else rows.size // batch_size
        return cls(
            optimizer or _default_optimizer(steps_per_epoch=steps, partial=model.needs_given),
            None if optimizer else float(traits.learning_rate if rate is None else rate),
            options.epochs if options.epochs is not None else options.steps or MAX_EPOCHS,
            batch_size,
            options.patience or _patience(model, monitor, batch_size, steps),
            min_gain,
            int(options.seed),
            monitor,
            options.steps,
        )


def _patience(model: DeepModel, monitor: Monitor, batch_size: int, steps_per_epoch: int) -> int:
    """Return the epochs that may pass with no gain."""
    if model.tables:  # they learn in far fewer steps than networks
        return max(math.ceil(50 / steps_per_epoch), 2)
    if monitor == "retrieval":
        return patience_for_any_gain(steps_per_epoch)
    # A model that also learns a regression, on Z or on its earlier components, gains more slowly.
    steps = 400 if model.needs_given or model.traits.distinct else 250
    return max(math.ceil(steps * min(256 / batch_size, 1) / steps_per_epoch), 2)


def patience_for_any_gain(steps_per_epoch: int) -> int:
    """Return enough epochs for 500 steps, but from 5 to 50."""
    return min(max(math.ceil(500 / steps_per_epoch), 5), 50)
