"""A run from its first step to its last: how it begins, what a callback is told, and the public `run`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca import selection
from jaxcca._core import blas, device_memory, devices
from jaxcca._core.arrays import astype, is_traced, on_device, to_host, working_dtype
from jaxcca._core.batch import Batch
from jaxcca._core.compiling import compiled
from jaxcca._core.errors import InputError, RankError, brief
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.types import Params
from jaxcca.deep.base import DeepModel, Task, start_rows
from jaxcca.encoders.sparse_rows import pack
from jaxcca.selection import HEAD_ROWS, Monitor
from jaxcca.train.batches import Feed, in_memory, shuffled
from jaxcca.train.linear_rival import linear_rival
from jaxcca.train.loop import Progress, Run, agreed_scores, compiling_meanwhile, epochs
from jaxcca.train.optimizer import Optimizer, Options, Schedule
from jaxcca.train.step import State, as_matrices, first_state, require_usable
from jaxcca.train.validation import History, Tally, Validation, encode

_STATE_COPIES = 2.5  # that training holds: the state before and after an epoch, and the gradients
_SPARSE_START_ROWS = 2048  # an embedding table has no linear start, so these only give the first stats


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


def to_end(start: Run, feed: Feed) -> Run:
    """Train until the run is over, and return it. Raise `DivergenceError` if that is what ended it."""
    last = start
    for runs in epochs([start], feed):
        last = runs[0]
    if last.error:
        raise last.error
    return last


class TrainingData(NamedTuple):
    """Rows as the networks take them. If the training rows stay on disk, `rows` is a sample of them."""

    rows: Batch
    held: Batch | None
    feed: Feed

    def begin(self, model: DeepModel, schedule: Schedule, params: Params = None) -> Run:
        """Return a run at its first step, from the model's own start or from these parameters."""
        has_rival = model.linear_start is None and params is None and not model.traits.falls_back
        model = model.replace(linear_start=bool(model.linear_start))
        shapes = self.shapes(model, schedule)
        model.require_batch_size(schedule.batch_size, shapes.stats)
        size = _STATE_COPIES * device_memory.size_of(shapes)
        device_memory.require(size, "training these networks", "use narrower layers, or reduce the columns first")

        run = Run(model, schedule, self.validation(model, schedule), Progress(shapes, shapes.params))
        with blas.one_thread, compiling_meanwhile(run, self.feed):
            state = initial_state(model, schedule, self.rows, params)
            if run.validation:
                return run._replace(progress=self._scored_start(model, state, run.validation, has_rival))
            # Too many components should not cost a whole run.
            selection.checked_head(model, encode(model, state.params, self.rows.sample(HEAD_ROWS)))
            return run._replace(progress=Progress(state, state.params))

    def shapes(self, model: DeepModel, schedule: Schedule) -> State:
        """Return the shapes and types of a run's state."""
        return _compiled_start().eval_shape(model, *_start_arguments(schedule, self.rows), None)

    def validation(self, model: DeepModel, schedule: Schedule) -> Validation | None:
        """Return what a run's epochs are scored by, if there are held-out rows."""
        if self.held is None:
            return None
        return Validation.of(model, self.rows, self.held, schedule.min_gain, schedule.monitor)

    def _scored_start(self, model: DeepModel, state: State, validation: Validation, has_rival: bool) -> Progress:
        """Score the start, and any linear rival. The better is the best so far, so training cannot end below it."""
        candidates = [state.params]
        scores = [self._checked_score(model, state.params, validation)]
        with contextlib.suppress(RankError):  # the views are too narrow for a linear solution
            rival = linear_rival(model, state.params, self.rows, validation.held) if has_rival else None
            if rival is not None:
                scores.append(self._checked_score(model, rival, validation))
                candidates.append(jax.device_put(rival, devices.home(state.params)))
        winner = selection.choose(scores)
        tally = Tally(best_score=scores[winner], level=scores[0])
        return Progress(state, candidates[winner], tally, History(score=(scores[winner],)))

    def _checked_score(self, model: DeepModel, params: Params, validation: Validation) -> float:
        """Return the validation score. Raise `InputError` if no head can be fitted to the outputs."""
        seen, held = validation.outputs(model, params)
        if validation.monitor == "retrieval":  # which may need no head, though the fitted model does
            selection.checked_head(model, seen)
        score = selection.score(model, seen, held, validation.monitor)
        return agreed_scores([score], self.feed.sharding)[0]


def initial_state(model: DeepModel, schedule: Schedule, rows: Batch, params: Params = None) -> State:
    """Return the state before a run's first step, with the schedule's seed and learning rate."""
    if rows.weights is not None:
        rows = rows.take(shuffled(rows, schedule.seed, 0))
    params = jax.device_put(params, devices.home(rows))
    return _compiled_start()(model, *_start_arguments(schedule, rows), params)


def _compiled_start() -> Any:
    return compiled(_start, "optimizer", use="once")


def _start_arguments(schedule: Schedule, rows: Batch) -> tuple[Optimizer, np.uint32, float | None, Batch]:
    """Return the arguments of `_start` that stand between the model and the parameters."""
    if any(map(sparse.issparse, rows.views)):
        batch = pack(rows.sample(_SPARSE_START_ROWS).unweighted)
    elif on_device(rows):
        batch = rows.unweighted
    else:  # all the rows may not fit on the device
        batch = start_rows(rows.unweighted)
    return schedule.optimizer, np.uint32(schedule.seed % 2**32), schedule.learning_rate, batch


def _start(
    model: DeepModel, optimizer: Optimizer, seed: jax.Array, rate: jax.Array | None, batch: Batch, params: Params
) -> State:
    """Return the first state. The seed and the default optimiser's rate are traced, so that runs share this program."""
    state = first_state(model, optimizer, jax.random.PRNGKey(seed), batch, params)
    if rate is None:
        return state
    hyperparams = jax.tree.map(lambda default: rate.astype(default.dtype), state.opt_state.hyperparams)
    return state._replace(opt_state=state.opt_state._replace(hyperparams=hyperparams))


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
