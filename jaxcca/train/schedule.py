"""How a run trains, with each option checked and its default filled in."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import optax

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

    def __post_init__(self) -> None:
        require_fields(self)
        if self.learning_rate is not None and self.optimizer is not None:
            raise InputError("learning_rate sets the default optimiser only; give the rate to your own optimizer")
        if not isinstance(self.optimizer, optax.GradientTransformation | optax.MultiSteps | None):
            raise InputError(
                f"optimizer={self.optimizer!r} is not an optax optimiser; pass one such as optax.adam(1e-3)"
            )

    @property
    def of_training(self) -> dict[str, Any]:
        """Those that only networks have a use for, if they were passed."""
        names = "epochs", "batch_size", "optimizer", "learning_rate", "patience"
        return {name: value for name, value in vars(self).items() if name in names and value is not None}


class Schedule(NamedTuple):
    optimizer: Optimizer
    learning_rate: float | None  # of the default optimiser, and None for any other
    epochs: int
    batch_size: int
    patience: int
    min_gain: float  # a smaller rise in the validation score does not renew the patience
    seed: int
    monitor: Monitor

    @classmethod
    def of(cls, model: DeepModel, rows: Rows, options: Options, monitor: Monitor = "correlation") -> "Schedule":
        traits, optimizer, rate = model.traits, options.optimizer, options.learning_rate
        usual_size, patient_steps, patient_epochs, min_gain = traits.batch_size, 500, 5, 0.0
        if model.tables:
            # Embedding tables learn in far fewer steps, and under Adagrad their score creeps up for ever.
            most = 1024 if rows.groups is None else 2048  # loose pairs gain from more negatives
            usual_size = max(usual_size, min(rows.size // 16, most))
            patient_steps, patient_epochs, min_gain = 50, 2, traits.min_gain
        batch_size = min(int(options.batch_size or usual_size), rows.size)
        steps = rows.size // batch_size
        return cls(
            optimizer or _default_optimizer(steps_per_epoch=steps, partial=model.needs_given),
            None if optimizer else float(traits.learning_rate if rate is None else rate),
            MAX_EPOCHS if options.epochs is None else options.epochs,
            batch_size,
            options.patience or min(max(math.ceil(patient_steps / steps), patient_epochs), 50),
            min_gain,
            int(options.seed),
            monitor,
        )
