"""The loop over epochs, for one run or several in step, with early stopping and a guard against divergence."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcca._core.batch import Rows
from jaxcca._core.errors import DivergenceError, InputError
from jaxcca._core.types import Params
from jaxcca._runtime import device_memory, devices, platforms
from jaxcca.deep.base import DeepModel
from jaxcca.train.batches import Feed, InMemory, partners, shuffled
from jaxcca.train.epoch import compiled_epoch
from jaxcca.train.history import History
from jaxcca.train.schedule import Schedule
from jaxcca.train.step import State, final_params

_LESS_MEMORY = "use a smaller batch_size, narrower layers, dtype=jnp.bfloat16, or a mesh"


class Validation(NamedTuple):
    """From parameters to the outputs on some training rows and on the held-out rows; and from those to a score."""

    encode: Callable[[Params], list[Rows]]
    score: Callable[[list[Rows]], float]


class Progress(NamedTuple):
    """Everything that a checkpoint needs in order to go on exactly."""

    state: State
    best: Params
    best_score: float
    history: History

    @classmethod
    def at_start(cls, state: State, validation: Validation | None) -> "Progress":
        """The start competes too, so training cannot end below it on validation."""
        scores = (validation.score(validation.encode(state.params)),) if validation else ()
        return cls(state, state.params, max(scores, default=0.0), History(score=scores))


class Run(NamedTuple):
    """The training of one model, and the error that has stopped it, if any."""

    model: DeepModel
    schedule: Schedule
    validation: Validation | None
    progress: Progress
    error: DivergenceError | None = None
    best_outputs: list[Rows] | None = None  # kept, since a partial model scores them again

    @property
    def going(self) -> bool:
        loss, score, best_epoch = self.progress.history
        if self.schedule.min_gain and score:
            best_epoch = int(np.argmax(np.array(score) >= max(score) - self.schedule.min_gain))
        return not self.error and len(loss) < self.schedule.epochs and len(loss) - best_epoch < self.schedule.patience

    def ended(self) -> "Run":
        """With only what a fitted model needs, so that the rest can be freed."""
        return self._replace(validation=None, best_outputs=None, progress=self.progress._replace(state=None))  # type: ignore[arg-type]

    def batches(self, feed: Feed) -> np.ndarray:
        """The next epoch's, as steps × rows; and with groups, × views."""
        seed, epoch, size = self.schedule.seed, len(self.progress.history.loss) + 1, self.schedule.batch_size
        order = shuffled(feed.rows, seed, epoch)
        batches = order[: len(order) - len(order) % size].reshape(-1, size)
        return batches if feed.rows.groups is None else partners(feed.rows, seed, epoch)[batches]


def epochs(runs: Sequence[Run], feed: Feed) -> Iterator[list[Run]]:
    """Yield the runs after each epoch, until none is going. They must share their batch size and optimiser."""
    while any(run.going for run in runs):
        yield (runs := _train(runs, feed))


def _train(runs: Sequence[Run], feed: Feed) -> list[Run]:
    def alone(run: Run) -> Run:
        return _conclude(run, feed, *_advance(run, run.progress.state, feed, run.batches(feed))) if run.going else run

    if len(runs) == 1 or not isinstance(feed, InMemory):
        return list(map(alone, runs))
    if not platforms.current().is_accelerator and not feed.sharding:
        # XLA runs small products on one core, mapped or not, so here a thread for each core beats vmap.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(devices.in_this_precision(alone), runs))
    results: dict[int, tuple[State, float]] = {}
    for start in {run.model.linear_start for run in runs if run.going}:  # trials may have chosen differently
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
    state, train = jax.device_put(state, may_alias=False) if donate else state, compiled_epoch(donate=donate)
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
    history = run.progress.history._replace(loss=(*run.progress.history.loss, loss))
    return _keep_best(run._replace(progress=run.progress._replace(state=state, history=history)))


def _keep_best(run: Run) -> Run:
    (state, best, best_score, history), outputs = run.progress, None
    params = final_params(state)
    if validation := run.validation:
        outputs, score = validation.encode(params), -1.0
        with contextlib.suppress(InputError):  # outputs that have collapsed or overflowed cannot be the best
            score = float(np.nan_to_num(validation.score(outputs), nan=score))
            if run.model.needs_given and score <= best_score:
                # An early epoch can score well on a confound that the model had yet to learn to remove.
                run = run._replace(best_outputs=(earlier := run.best_outputs or validation.encode(best)))
                rescored = [old._replace(given=new.given) for old, new in zip(earlier, outputs, strict=True)]
                best_score = min(best_score, validation.score(rescored))
        history = history._replace(score=(*history.score, score))
        if score <= best_score:
            return run._replace(progress=Progress(state, best, best_score, history))
        best_score = score
    history = history._replace(best_epoch=len(history.loss))
    return run._replace(progress=Progress(state, params, best_score, history), best_outputs=outputs)


def _divergence(run: Run, feed: Feed) -> DivergenceError:
    """Replay the epoch to find the last finite state. A guard inside the scan would slow every step."""
    state = run.progress.state
    for batch in run.batches(feed):
        following, loss = _advance(run, state, feed, batch[None])
        if not math.isfinite(loss):
            break
        state = following
    step, epoch = int(state.step) + 1, len(run.progress.history.loss) + 1
    return DivergenceError(
        f"the loss or the parameters turned non-finite at step {step}, in epoch {epoch}. The likely cause is "
        "too large a learning rate, or too small a ridge for a nearly singular covariance; lower the one or "
        "raise the other",
        step,
        state,
    )
