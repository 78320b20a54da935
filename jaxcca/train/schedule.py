"""How a run trains, with each option checked and its default filled in."""

import functools
import math
from typing import NamedTuple

import optax

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, require_choice, require_count, require_range
from jaxcca.deep.base import DeepModel
from jaxcca.selection import Monitor
from jaxcca.train.optimizer import Optimizer, default_optimizer

MAX_EPOCHS = 300

_default_optimizer = functools.cache(default_optimizer)  # the same object, so that a second run finds its program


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
    def of(
        cls,
        model: DeepModel,
        rows: Rows,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        optimizer: Optimizer = None,
        learning_rate: float | None = None,
        monitor: Monitor = "correlation",
        patience: int | None = None,
    ) -> "Schedule":
        require_count("seed", seed, 0)
        require_choice("monitor", monitor, ("correlation", "retrieval"))
        for name, value, least in (("epochs", epochs, 0), ("batch_size", batch_size, 1), ("patience", patience, 1)):
            if value is not None:
                require_count(name, value, least)
        if learning_rate is not None:
            require_range("learning_rate", learning_rate, 0)
            if optimizer is not None:
                raise InputError("learning_rate sets the default optimiser only; give the rate to your own optimizer")
        if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps | None):
            raise InputError(f"optimizer={optimizer!r} is not an optax optimiser; pass one such as optax.adam(1e-3)")

        traits = model.traits
        usual_size, patient_steps, patient_epochs, min_gain = traits.batch_size, 500, 5, 0.0
        if model.tables:
            # Embedding tables learn in far fewer steps, and under Adagrad their score creeps up for ever.
            most = 1024 if rows.groups is None else 2048  # loose pairs gain from more negatives
            usual_size = max(usual_size, min(rows.size // 16, most))
            patient_steps, patient_epochs, min_gain = 50, 2, traits.min_gain
        batch_size = min(int(batch_size or usual_size), rows.size)
        steps = rows.size // batch_size
        return cls(
            optimizer or _default_optimizer(steps_per_epoch=steps, partial=model.needs_given),
            None if optimizer else float(traits.learning_rate if learning_rate is None else learning_rate),
            MAX_EPOCHS if epochs is None else epochs,
            batch_size,
            patience or min(max(math.ceil(patient_steps / steps), patient_epochs), 50),
            min_gain,
            int(seed),
            monitor,
        )
