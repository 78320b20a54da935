"""A run from its first step to its last: the trial of starts, the first state, and validation."""

import contextlib
import itertools
import math
from collections import deque
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from scipy import sparse

from jaxcca import selection
from jaxcca._core.batch import Batch, Rows
from jaxcca._core.errors import InputError, RankError, brief
from jaxcca._core.types import Params
from jaxcca._formulas.sparse_rows import pack
from jaxcca._runtime import device_memory, devices
from jaxcca._runtime.arrays import astype, is_traced, on_device, to_host, working_dtype
from jaxcca._runtime.blocks import one_thread_a_task
from jaxcca._runtime.compiling import compiled
from jaxcca.deep.base import DeepModel, Task, start_rows
from jaxcca.encoders._modules import MLP
from jaxcca.linear._base import LinearModel
from jaxcca.linear.invariant import WORTHWHILE
from jaxcca.selection import HEAD_ROWS, Monitor
from jaxcca.train.batches import Feed, in_memory, shuffled
from jaxcca.train.history import History
from jaxcca.train.loop import Progress, Run, Validation, epochs
from jaxcca.train.optimizer import Optimizer
from jaxcca.train.outputs import encode, encode_each
from jaxcca.train.schedule import Options, Schedule
from jaxcca.train.step import State, as_matrices, first_state, require_usable

TRIAL_STEPS = 200


class Trained(NamedTuple):
    """The result of `run`. Pass `model` and `params` to `finish`.

    Attributes:
        model: With the start that won the trial, and its other defaults filled in.
        params: Those of the best epoch.
        history: The loss and validation score of each epoch.
    """

    model: DeepModel
    params: Params
    history: History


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
    seed: int = 0,
) -> Trained:
    """Train as `fit` does, on rows as they are: try both starts, shuffle for each epoch, and keep the best epoch.

    Args:
        model: A deep model.
        optimizer: Any optax optimiser, such as `jaxcca.default_optimizer`.
        rows: All the training rows, as dense arrays that have been through any transforms.
        validation: Held-out rows in the same form. Without them there is no trial, and the last epoch is kept.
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
    validation = validation and as_matrices(model, validation, is_like=True)[1]
    seen, held = _ready(model, rows), None if validation is None else _ready(model, validation)
    model = model.settle(Task(is_tabular=monitor == "correlation", is_flat=all(x.ndim == 2 for x in seen.views)))
    options = Options(None, monitor, seed, epochs, batch_size, optimizer, patience=patience)
    data = TrainingData(seen, held, in_memory(seen))
    result = to_end(data.begin(model, Schedule.of(model, seen, options, monitor)), data.feed)
    return Trained(result.model, result.progress.best, result.progress.history)


def _ready(model: DeepModel, batch: Batch) -> Rows:
    if is_traced(model, batch):
        raise InputError("train.run checks values, so it cannot be traced; use init and step")
    if not all(isinstance(x, np.ndarray | jax.Array) for x in jax.tree.leaves(batch)):
        raise InputError(f"{brief(batch)} holds more than arrays; convert it, or pass sparse views and text to fit")
    require_usable(model, batch)
    dtype = working_dtype(batch.views)
    rows = Rows.of(batch).map(lambda x: astype(x, dtype))
    views, given = devices.place((rows.views, rows.given), always=True)
    return to_host(rows._replace(views=(), given=None))._replace(views=views, given=given)


def to_end(start: Run, feed: Feed) -> Run:
    """Raise `DivergenceError` if it gets no further."""
    last = deque(itertools.chain([[start]], epochs([start], feed)), maxlen=1)[0][0]
    if last.error:
        raise last.error
    return last


def starts(model: DeepModel, rows: Rows) -> tuple[DeepModel, ...]:
    """The forms of a model that a short trial chooses from. The first is the default."""
    if model.linear_start is not None:
        return (model,)
    if any(map(sparse.issparse, rows.views)):
        return (model.replace(linear_start=True),)
    has_mlps = all(isinstance(model.network(view), MLP) for view in range(len(rows.views)))
    return tuple(model.replace(linear_start=choice) for choice in ((False, True) if has_mlps else (False,)))


class TrainingData(NamedTuple):
    """Rows as the networks take them. If the training rows stay on disk, `rows` is a sample of them."""

    rows: Rows
    held: Rows | None
    feed: Feed

    def begin(self, model: DeepModel, schedule: Schedule, params: Params = None) -> Run:
        """A run at its first step, from the better of its starts, or from these parameters."""
        candidates = starts(model, self.rows)
        state = self.shapes(candidates[0], schedule)
        model.require_batch_size(schedule.batch_size, state.stats)
        size = 2.5 * device_memory.size_of(state)  # the state before and after an epoch, and the gradients
        device_memory.require(size, "training these networks", "use narrower layers, or reduce the columns first")
        return self._first_step(self._best_start(candidates, schedule), schedule, params)

    def shapes(self, model: DeepModel, schedule: Schedule) -> State:
        return _compiled_start().eval_shape(model, *_start_arguments(schedule, self.rows), None)

    def validation(self, model: DeepModel, monitor: Monitor) -> Validation | None:
        if self.held is None:
            return None
        parts, sharding = [self.rows.sample(HEAD_ROWS), self.held], self.feed.sharding

        def score(outputs: list[Rows]) -> float:
            with one_thread_a_task(True):  # BLAS's threads would go on spinning, and slow the next epoch
                return _agreed(selection.score(model, outputs[0], outputs[1], monitor), sharding)

        return Validation(lambda params: encode_each(model, params, parts), score)

    def _first_step(self, model: DeepModel, schedule: Schedule, params: Params = None) -> Run:
        state, validation = initial_state(model, schedule, self.rows, params), self.validation(model, schedule.monitor)
        # Too many components should not cost a whole run. Any other validation fits a head, and so finds them.
        if not validation or (schedule.monitor == "retrieval" and model.traits.similarity):
            selection.checked_head(model, encode(model, state.params, self.rows.sample(HEAD_ROWS)))
        return Run(model, schedule, validation, Progress.at_start(state, validation))

    def _best_start(self, candidates: tuple[DeepModel, ...], schedule: Schedule) -> DeepModel:
        """Train each briefly. The trial does not depend on `epochs`, so a longer run repeats a shorter one."""
        if self.held is None or len(candidates) == 1:
            return candidates[0]
        short = self._replace(rows=self.rows.sample(TRIAL_STEPS * schedule.batch_size))
        trial = schedule._replace(epochs=math.ceil(TRIAL_STEPS / (short.rows.size // schedule.batch_size)))
        feed, linear_score = in_memory(short.rows), self._closed_form_score(candidates[0])
        scores = [-math.inf] * len(candidates)
        for number, model in enumerate(candidates):
            with contextlib.suppress(RankError):  # the real run reports this, if all fail
                for (run,) in epochs([short._first_step(model, trial)], feed):
                    scores[number] = run.progress.best_score
                    if scores[number] > linear_score + WORTHWHILE:  # so the relation is not linear
                        return model
        return candidates[int(np.argmax(scores))]

    def _closed_form_score(self, model: DeepModel) -> float:
        """Infinite if the model has no closed form. Its scores are free of Z, so their plain correlation serves."""
        closed_form, is_flat = model.traits.closed_form, all(x.ndim == 2 for x in self.rows.matrices)
        if isinstance(closed_form, LinearModel) and is_flat and self.held:
            with contextlib.suppress(RankError):
                seen, held = (rows.host_sample(HEAD_ROWS)._replace(given=None) for rows in (self.rows, self.held))
                score = selection.score_of(closed_form.solve(self.rows), model, seen, held, "correlation")
                return _agreed(score, self.feed.sharding)
        return math.inf


def initial_state(model: DeepModel, schedule: Schedule, rows: Rows, params: Params = None) -> State:
    rows = rows if rows.weights is None else rows.take(shuffled(rows, schedule.seed, 0))
    return _compiled_start()(model, *_start_arguments(schedule, rows), jax.device_put(params, devices.home(rows)))


def _compiled_start() -> Any:
    return compiled(_start, "optimizer", use="once")


def _start_arguments(schedule: Schedule, rows: Rows) -> tuple[Optimizer, np.uint32, float | None, Batch]:
    """With an embedding table there is no linear start, and so no need for all the rows."""
    if any(map(sparse.issparse, rows.views)):
        batch = pack(rows.sample(2048).batch)
    else:
        batch = rows.batch if on_device(rows) else start_rows(rows.batch)  # all the rows may not fit there
    return schedule.optimizer, np.uint32(schedule.seed % 2**32), schedule.learning_rate, batch


def _start(
    model: DeepModel, optimizer: Optimizer, seed: jax.Array, rate: jax.Array | None, batch: Batch, params: Params
) -> State:
    state = first_state(model, optimizer, jax.random.PRNGKey(seed), batch, params)
    if rate is None:
        return state
    hyperparams = jax.tree.map(lambda default: rate.astype(default.dtype), state.opt_state.hyperparams)
    return state._replace(opt_state=state.opt_state._replace(hyperparams=hyperparams))


def _agreed(score: float, sharding: NamedSharding | None) -> float:
    """The first process's score. If rounding let one process stop early, the others would wait for ever."""
    if not devices.spans_processes(sharding):
        return score
    return float(devices.from_every_process(np.array([[score]]))[0][0, 0])
