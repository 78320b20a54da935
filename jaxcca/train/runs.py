"""A run from its first step to its last: the first state, and the loop as a public function."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

from jaxcca import selection
from jaxcca._core import blas, device_memory, devices
from jaxcca._core.arrays import astype, is_traced, on_device, to_host, working_dtype
from jaxcca._core.batch import Batch, Rows
from jaxcca._core.compiling import compiled
from jaxcca._core.errors import InputError, RankError, brief
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.types import Params
from jaxcca.deep.base import DeepModel, Task, start_rows
from jaxcca.encoders.sparse_rows import pack
from jaxcca.selection import HEAD_ROWS, Monitor
from jaxcca.train.batches import Feed, InMemory, in_memory, shuffled
from jaxcca.train.history import History
from jaxcca.train.linear_rival import linear_rival
from jaxcca.train.loop import Progress, Run, agreed, epochs, is_one_program, program_arguments
from jaxcca.train.optimizer import Optimizer
from jaxcca.train.outputs import encode
from jaxcca.train.program import compiled_epochs
from jaxcca.train.schedule import Options, Schedule
from jaxcca.train.step import State, as_matrices, first_state, require_usable
from jaxcca.train.validation import Tally, Validation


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
    validation = validation and as_matrices(model, validation, is_like=True)[1]
    seen, held = _ready(model, rows), None if validation is None else _ready(model, validation)
    model = model.settle(Task(is_tabular=monitor == "correlation", is_flat=all(x.ndim == 2 for x in seen.views)))
    options = Options(None, monitor, seed, epochs, batch_size, optimizer, patience=patience)  # type: ignore[arg-type]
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


class TrainingData(NamedTuple):
    """Rows as the networks take them. If the training rows stay on disk, `rows` is a sample of them."""

    rows: Rows
    held: Rows | None
    feed: Feed

    def begin(self, model: DeepModel, schedule: Schedule, params: Params = None) -> Run:
        """Return a run at its first step, from the model's own start or from these parameters."""
        has_rival = model.linear_start is None and params is None and not model.traits.falls_back
        model = model.replace(linear_start=bool(model.linear_start))
        shapes, validation = self.shapes(model, schedule), self.validation(model, schedule)
        model.require_batch_size(schedule.batch_size, shapes.stats)
        size = 2.5 * device_memory.size_of(shapes)  # the state before and after an epoch, and the gradients
        device_memory.require(size, "training these networks", "use narrower layers, or reduce the columns first")

        with blas.one_thread, self._compiling(Run(model, schedule, validation, Progress(shapes, shapes.params))):
            state = initial_state(model, schedule, self.rows, params)
            if self.held is None or validation is None:  # too many components should not cost a whole run
                selection.checked_head(model, encode(model, state.params, self.rows.sample(HEAD_ROWS)))
                return Run(model, schedule, None, Progress(state, state.params))

            # The start competes too, so training cannot end below it on the held-out rows; nor below its rival.
            best = state.params
            level = best_score = self._checked_score(model, best, validation)
            with contextlib.suppress(RankError):
                rival = linear_rival(model, best, self.rows, self.held) if has_rival else None
                if rival is not None and (score := self._checked_score(model, rival, validation)) > best_score:
                    best, best_score = jax.device_put(rival, devices.home(best)), score
        progress = Progress(state, best, Tally(best_score, level), History(score=(best_score,)))
        return Run(model, schedule, validation, progress)

    def shapes(self, model: DeepModel, schedule: Schedule) -> State:
        return _compiled_start().eval_shape(model, *_start_arguments(schedule, self.rows), None)

    def validation(self, model: DeepModel, schedule: Schedule) -> Validation | None:
        if self.held is None:
            return None
        return Validation.of(model, self.rows, self.held, schedule.min_gain, schedule.monitor)

    def _checked_score(self, model: DeepModel, params: Params, validation: Validation) -> float:
        seen, held = validation.outputs(model, params)
        if validation.monitor == "retrieval":  # which may need no head, though the fitted model does
            selection.checked_head(model, seen)
        return agreed([selection.score(model, seen, held, validation.monitor)], self.feed.sharding)[0]

    @contextlib.contextmanager
    def _compiling(self, run: Run) -> Iterator[None]:
        """Compile the run's program on another thread meanwhile. Of its state it needs only the shapes."""
        if not (run.going and isinstance(self.feed, InMemory) and is_one_program(run, self.feed)):
            yield
            return
        lowered = compiled_epochs().lower(*program_arguments(run, self.feed, most=0))
        with ThreadPoolExecutor(1) as pool:
            pool.submit(devices.in_this_precision(lowered.compile))  # the first call repeats any error
            yield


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
