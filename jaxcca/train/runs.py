"""What users see of a run: the public `run`, its result, and what a callback is told."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxcca._core import devices
from jaxcca._core.arrays import astype, is_traced, outside_any_mesh, to_host, working_dtype
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, brief
from jaxcca._core.types import Params
from jaxcca.deep.base import DeepModel, Task
from jaxcca.selection import Monitor
from jaxcca.train.batches import in_memory
from jaxcca.train.loop import TrainingData, to_end
from jaxcca.train.optimizer import Optimizer, Options, Schedule
from jaxcca.train.step import State, as_matrices, require_usable
from jaxcca.train.validation import History


class Trained(NamedTuple):
    """The result of `run`. Pass `model` and `params` to `finish`.

    Attributes:
        model: With its defaults filled in.
        params: Those of the best epoch.
        history: The loss and validation score of each epoch.
    """

    model: DeepModel
    params: Params
    history: History


@outside_any_mesh
def run(
    model: DeepModel,
    optimizer: Optimizer,
    rows: Batch,
    validation: Batch | None = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    patience: int | None = None,
    monitor: Monitor = "correlation",
    seed: int | jax.Array = 0,
) -> Trained:
    """Train as `fit` does, on rows as they are: shuffle for each epoch, stop early, and keep the best epoch.

    Args:
        model: A deep model.
        optimizer: Any optax optimiser, such as `jaxcca.default_optimizer`.
        rows: All the training rows, as dense arrays that have been through any transforms.
        validation: Held-out rows in the same form. Without them the last epoch is kept.
        epochs: At most this many; by default 300.
        batch_size: As in `fit`.
        patience: As in `fit`.
        monitor: As in `selection.score`.
        seed: Fixes the first parameters and the order of the batches.

    Returns:
        The trained parameters, and how they came about.

    Raises:
        DivergenceError: Training turned non-finite.
    """
    model, rows = as_matrices(model, rows)
    seen = _as_rows(model, rows)
    held = None
    if validation is not None:
        held_model, validation = as_matrices(model, validation)
        if held_model.layouts != model.layouts:
            raise InputError("the validation rows are laid out otherwise than the training rows; pad them alike")
        held = _as_rows(model, validation)

    model = model.settle(Task(is_tabular=monitor == "correlation", is_flat=all(x.ndim == 2 for x in seen.views)))
    options = Options(None, monitor, seed, epochs, batch_size, optimizer, patience=patience)  # type: ignore[arg-type]
    data = TrainingData(seen, held, in_memory(seen))
    result = to_end(data.begin(model, Schedule.of(model, seen, options, monitor)), data.feed)
    return Trained(result.model, result.progress.best, result.progress.history)


def _as_rows(model: DeepModel, batch: Batch) -> Batch:
    """Check the rows that a user has passed, and put their views and Z where training wants them."""
    if is_traced(model, batch):
        raise InputError("train.run checks values, so it cannot be traced; use init and step")
    if not all(isinstance(x, np.ndarray | jax.Array) for x in jax.tree.leaves(batch)):
        raise InputError(f"{brief(batch)} holds more than arrays; convert it, or pass sparse views and text to fit")
    require_usable(model, batch)
    dtype = working_dtype(batch.views)
    rows = batch.map(lambda x: astype(x, dtype))
    views, given = devices.place((rows.views, rows.given), always=True)
    others = to_host(rows._replace(views=(), given=None))
    return others._replace(views=views, given=given)


@dataclasses.dataclass(frozen=True)
class Epoch:
    """What `fit` passes to its callback. `score` is the validation score, or None without validation."""

    epoch: int
    loss: float
    score: float | None
    best_epoch: int
    state: State = dataclasses.field(repr=False, compare=False)
    _measure: Callable[[], dict[str, np.ndarray]] = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        """The metrics of `step`, at this state and on one fixed batch of training rows, measured when first read."""
        return self._measure()

    @classmethod
    def last_of(cls, history: History, state: State, measure: Callable[[], dict[str, np.ndarray]]) -> "Epoch":
        """Return the record of a history's last epoch."""
        score = history.score[-1] if history.score else None
        return cls(len(history.loss), history.loss[-1], score, history.best_epoch, state, measure)
