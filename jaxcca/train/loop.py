"""The loop over epochs, for one run or several in step, with early stopping and a guard against divergence."""

import contextlib
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxcca._core import blas, device_memory, devices, platforms
from jaxcca._core.errors import DivergenceError, InputError
from jaxcca._core.types import Params, Scalar
from jaxcca.deep.base import DeepModel
from jaxcca.train.batches import Feed, InMemory, Streamed, partners, shuffled
from jaxcca.train.epoch import compiled_epoch
from jaxcca.train.flowing import Flowing
from jaxcca.train.history import History
from jaxcca.train.program import compiled_epochs
from jaxcca.train.schedule import Schedule
from jaxcca.train.step import State, final_params
from jaxcca.train.validation import NO_SCORE, Tally, Validation

_LESS_MEMORY = "use a smaller batch_size, narrower layers, dtype=jnp.bfloat16, or a mesh"
_STRETCH_SECONDS, _MOST_EPOCHS = 1.0, 64
_MOST_ROW_NUMBERS = 2**20  # that are sent to the device for one stretch


class Progress(NamedTuple):
    """Everything that a checkpoint needs in order to go on exactly."""

    state: State
    best: Params
    tally: Tally = Tally()
    history: History = History()
    steps: int = 0  # taken so far. `Run.ended` drops the state, which has the same count


class Run(NamedTuple):
    """The training of one model, and the error that has stopped it, if any."""

    model: DeepModel
    schedule: Schedule
    validation: Validation | None
    progress: Progress
    error: DivergenceError | None = None

    @property
    def epochs_left(self) -> int:
        is_over = self.error or self.progress.tally.waited >= self.schedule.patience or self.steps_left <= 0
        return 0 if is_over else self.schedule.epochs - len(self.progress.history.loss)

    @property
    def steps_left(self) -> int:
        return sys.maxsize if self.schedule.steps is None else self.schedule.steps - self.progress.steps

    @property
    def going(self) -> bool:
        return self.epochs_left > 0

    def ended(self) -> "Run":
        """With only what a fitted model needs, so that the rest can be freed."""
        return self._replace(validation=None, progress=self.progress._replace(state=None))  # type: ignore[arg-type]

    def batches(self, feed: Feed, ahead: int = 1) -> np.ndarray:
        """Return those of an epoch to come, as steps × rows; and with groups, × views."""
        seed, epoch, size = self.schedule.seed, len(self.progress.history.loss) + ahead, self.schedule.batch_size
        if isinstance(feed, Flowing):
            return feed.batches(self.progress.steps)[: self.steps_left]
        if (count := feed.rows.size // size) < 1:
            raise InputError(f"the stream gave {feed.rows.size} rows in epoch {epoch}; give at least a batch of {size}")
        done = 0
        if self.schedule.steps is not None:  # a shorter run may have stopped within an epoch
            whole, done = divmod(self.progress.steps, count)
            epoch = whole + ahead
        batches = shuffled(feed.rows, seed, epoch)[: count * size].reshape(count, size)[done:][: self.steps_left]
        return batches if feed.rows.groups is None else partners(feed.rows, seed, epoch)[batches]


def epochs(runs: Sequence[Run], feed: Feed, one_by_one: bool = False) -> Iterator[list[Run]]:
    """Yield the runs after each stretch of epochs, until none is going. They must share their batch size and optimiser.

    A stretch grows until it takes a good part of a second, so that progress shows and an interrupt is heard. Its
    length changes no result.
    """
    most = 1
    while any(run.going for run in runs):
        begun = time.monotonic()
        with blas.one_thread:  # its threads would go on spinning after each score, and slow the steps
            runs = _train(runs, feed, most)
        if not one_by_one and time.monotonic() - begun < _STRETCH_SECONDS / 2:
            most = min(2 * most, _MOST_EPOCHS)
        yield runs
        if isinstance(feed, Streamed) and any(run.going for run in runs):
            feed = feed.renewed()


def is_one_program(run: Run, feed: Feed) -> bool:
    """Say whether whole epochs can stay on the device. Otherwise the host has batches to make, or rows to pick."""
    validation, count = run.validation, feed.rows.size // run.schedule.batch_size
    if run.steps_left < count or run.progress.steps % max(count, 1):
        return False
    is_whole = validation is None or (validation.seen.present is None and validation.held.present is None)
    return isinstance(feed, InMemory) and feed.sharding is None and is_whole


def program_arguments(run: Run, feed: InMemory, most: int) -> tuple[Any, ...]:
    """Return the arguments of `run_epochs` for the next stretch. Their shapes do not depend on its length."""
    first, (state, best, tally, *_) = run.batches(feed), run.progress
    batches = np.zeros((np.clip(_MOST_ROW_NUMBERS // first.size, 1, _MOST_EPOCHS), *first.shape), np.int32)
    most = min(most, len(batches), run.epochs_left, run.steps_left // len(first))
    for number in range(most):
        batches[number] = run.batches(feed, 1 + number) if number else first
    start = state, best, tally.for_program()
    limits = np.int32(most), np.int32(min(run.schedule.patience, np.iinfo(np.int32).max))
    return run.model, run.schedule.optimizer, start, feed.data, run.validation, batches, *limits


def _in_one_program(run: Run, feed: InMemory, most: int) -> Run:
    with device_memory.naming_exhaustion(f"a step of {run.schedule.batch_size:,} rows", _LESS_MEMORY):
        stretch = compiled_epochs()(*program_arguments(run, feed, most))
        tally, count, best_epoch, losses, scores = jax.device_get(stretch[2:])
    if not np.isfinite(losses).all():  # go back, to end with the last good epoch
        return _in_one_program(run, feed, 1) if count > 1 else run._replace(error=_divergence(run, feed))
    before = run.progress.history
    history = History(
        loss=(*before.loss, *losses[:count].tolist()),
        score=(*before.score, *scores[:count].tolist()) if run.validation else (),
        best_epoch=len(before.loss) + int(best_epoch) if best_epoch else before.best_epoch,
    )
    steps = run.progress.steps + int(count) * (feed.rows.size // run.schedule.batch_size)
    return run._replace(progress=Progress(stretch.state, stretch.best, tally, history, steps))


def _train(runs: Sequence[Run], feed: Feed, most: int) -> list[Run]:
    def alone(run: Run) -> Run:
        if not run.going:
            return run
        if isinstance(feed, InMemory) and is_one_program(run, feed):
            return _in_one_program(run, feed, most)
        return _conclude(run, feed, *_advance(run, run.progress.state, feed, run.batches(feed)))

    if len(runs) == 1 or not isinstance(feed, InMemory):
        return list(map(alone, runs))
    if not platforms.current().is_accelerator and not feed.sharding:
        # XLA runs small products on one core, mapped or not, so here a thread for each core beats vmap.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(devices.in_this_precision(alone), runs))
    results: dict[int, tuple[State, float]] = {}
    for start in {run.model.linear_start for run in runs if run.going}:  # runs of an earlier release may differ
        alike = {number: run for number, run in enumerate(runs) if run.model.linear_start == start}
        results.update(zip(alike, _advance_together(list(alike.values()), feed), strict=True))
    return [_conclude(run, feed, *results[number]) if run.going else run for number, run in enumerate(runs)]


def _advance_together(runs: Sequence[Run], feed: InMemory) -> list[tuple[State, float]]:
    # A run that has stopped rides along, because a narrower vmap would have to compile again.
    each = [(run.model, run.progress.state, run.batches(feed)) for run in runs]
    if feed.sharding:  # the devices split the runs, and each keeps its batches whole
        each += each[-1:] * (-len(each) % feed.sharding.num_devices)
    home = devices.home(feed.rows) or jax.local_devices()[0]
    models, states, batches = jax.device_put(_stack(jax.device_put(each, home)), feed.sharding)
    with device_memory.naming_exhaustion(f"training {len(runs)} settings together", "sweep fewer at a time"):
        states, losses = compiled_epoch(mapped=True)(models, runs[0].schedule.optimizer, states, feed.data, batches)
    return list(zip(_unstack(jax.device_put(states, home)), losses.tolist(), strict=True))[: len(runs)]


@jax.jit
def _stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _unstack(states: State) -> list[State]:
    return [jax.tree.map(lambda leaf, i=i: leaf[i], states) for i in range(len(states.step))]


def _advance(run: Run, state: State, feed: Feed, batches: np.ndarray) -> tuple[State, float]:
    """The state after these batches, and their mean loss."""
    losses, sharding = [], feed.sharding
    # The run keeps its last good state. On a CPU, one program copies that faster than Python does, leaf by leaf.
    donate = platforms.current().is_accelerator or not isinstance(feed, InMemory)
    train = compiled_epoch(donate=donate, tables=bool(run.model.tables))
    state = jax.device_put(state, may_alias=False) if donate else state
    state = devices.replicate(state, sharding) if sharding else state
    with device_memory.naming_exhaustion(f"a step of {batches.shape[1]:,} rows", _LESS_MEMORY):
        for data, rows in feed.segments(batches, run.model.sparse_dropout):
            state, loss = train(run.model, run.schedule.optimizer, state, data, rows, sharding)
            losses.append(float(loss) * ((rows if isinstance(rows, int) else len(rows)) / len(batches)))
    # Between epochs there is one copy, so that validating and saving need no other process.
    return devices.one_copy(state, devices.home(feed.rows)) if sharding else state, sum(losses)


def _conclude(run: Run, feed: Feed, state: State, loss: float) -> Run:
    if not math.isfinite(loss):
        return run._replace(error=_divergence(run, feed))
    _, best, tally, history, _ = run.progress
    params, is_best, history = final_params(state), True, history._replace(loss=(*history.loss, loss))
    if run.validation:
        scores: Sequence[Scalar] = NO_SCORE, np.inf
        with contextlib.suppress(InputError, np.linalg.LinAlgError), np.errstate(all="ignore"):  # outputs overflowed
            scores = run.validation.scores(run.model, params, best)
        score, best_again = agreed(scores, feed.sharding)
        tally, is_better = run.validation.tallied(tally, score, best_again)
        is_best = bool(is_better)
        history = history._replace(score=(*history.score, score))
    if is_best:
        best, history = params, history._replace(best_epoch=len(history.loss))
    return run._replace(progress=Progress(state, best, tally, history, int(state.step)))


def agreed(scores: Sequence[Scalar], sharding: NamedSharding | None) -> list[float]:
    """Return the first process's scores. If rounding let one process stop early, the others would wait for ever."""
    if not devices.spans_processes(sharding):
        return [float(score) for score in scores]
    return devices.from_every_process(np.array([scores], float))[0][0].tolist()


def _divergence(run: Run, feed: Feed) -> DivergenceError:
    """Replay the epoch to find the last finite state. A guard inside the scan would slow every step."""
    state, can_replay = run.progress.state, not isinstance(feed, Flowing)
    for batch in run.batches(feed) if can_replay else ():
        following, loss = _advance(run, state, feed, batch[None])
        if not math.isfinite(loss):
            break
        state = following
    step, epoch = int(state.step) + 1, len(run.progress.history.loss) + 1
    return DivergenceError(
        f"the loss or the parameters turned non-finite at step {step}{'' if can_replay else ' or later'}, in epoch "
        f"{epoch}. The likely cause is too large a learning rate, or too small a ridge for a nearly singular "
        "covariance; lower the one or raise the other",
        step,
        state,
    )
