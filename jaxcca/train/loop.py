"""The training loop, with early stopping and a guard against divergence.

`TrainingData.begin` makes a `Run`, and `epochs` takes it to its end.

`run_epoch` is the one loop over steps, and is compiled. `epochs` drives it from the host, in stretches of epochs.
Where the device needs nothing from the host between epochs, `run_epochs` compiles a whole stretch, with its validation.
That is only for speed: on one CPU core, an epoch of 10 small steps takes 5.4 ms in place of 7.5.
"""

import contextlib
import math
import operator
import os
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Float, Int, PyTree
from scipy import sparse

from jaxcca import selection
from jaxcca._core import devices, memory, platforms
from jaxcca._core.arrays import on_device
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import one_blas_thread
from jaxcca._core.errors import DivergenceError, InputError, RankError
from jaxcca._core.platforms import Use, compiled
from jaxcca._core.types import Params, Scalar
from jaxcca.deep.base import DeepModel, start_rows
from jaxcca.encoders.sparse_rows import pack
from jaxcca.selection import HEAD_ROWS
from jaxcca.train.batches import Feed, Flowing, InMemory, Streamed, gather, partners, shuffled
from jaxcca.train.linear_rival import linear_rival
from jaxcca.train.optimizer import Optimizer, Schedule, skips_rows
from jaxcca.train.sparse_batches import Batches
from jaxcca.train.sparse_step import step_on_used_rows
from jaxcca.train.step import State, final_params, first_state, take_step
from jaxcca.train.validation import NO_SCORE, History, Tally, Validation, encode

_STATE_COPIES = 2.5  # that training holds: the state before and after an epoch, and the gradients
_SPARSE_START_ROWS = 2048  # an embedding table has no linear start, so these only give the first stats
_STRETCH_SECONDS = 1.0  # at most about this long, so that progress shows and an interrupt is heard
_MOST_STRETCH_EPOCHS = 64
_MOST_ROW_NUMBERS = 2**20  # that are sent to the device for one stretch
_MOST_COPIED_ENTRIES = 2**20  # of one array, in the check that it is finite. A larger one is summed by row first
_LESS_MEMORY = "use a smaller batch_size, narrower layers, dtype=jnp.bfloat16, or a mesh"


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
    def steps_left(self) -> int:
        return sys.maxsize if self.schedule.steps is None else self.schedule.steps - self.progress.steps

    @property
    def epochs_left(self) -> int:
        if self.error or self.progress.tally.waited >= self.schedule.patience or self.steps_left <= 0:
            return 0
        return self.schedule.epochs - len(self.progress.history.loss)

    @property
    def going(self) -> bool:
        return self.epochs_left > 0

    def ended(self) -> "Run":
        """Return the run with only what a fitted model needs, so that the rest can be freed."""
        return self._replace(validation=None, progress=self.progress._replace(state=None))  # type: ignore[arg-type]

    def batches(self, feed: Feed, ahead: int = 1) -> Batches:
        """Return the batches of the next epoch, or of one further ahead."""
        if isinstance(feed, Flowing):
            return feed.batches(self.progress.steps)[: self.steps_left]
        batch_size = self.schedule.batch_size
        steps_per_epoch = feed.rows.size // batch_size
        epoch = len(self.progress.history.loss) + ahead
        if steps_per_epoch == 0:
            raise InputError(
                f"the stream gave {feed.rows.size} rows in epoch {epoch}; give at least a batch of {batch_size}"
            )
        steps_done = 0
        if self.schedule.steps is not None:  # a shorter run may have stopped within an epoch
            whole_epochs, steps_done = divmod(self.progress.steps, steps_per_epoch)
            epoch = whole_epochs + ahead
        order = shuffled(feed.rows, self.schedule.seed, epoch)
        batches = order[: steps_per_epoch * batch_size].reshape(steps_per_epoch, batch_size)
        batches = batches[steps_done:][: self.steps_left]
        if feed.rows.groups is None:
            return batches
        return partners(feed.rows, self.schedule.seed, epoch)[batches]


def epochs(runs: Sequence[Run], feed: Feed, one_by_one: bool = False) -> Iterator[list[Run]]:
    """Yield the runs after each stretch of epochs, until none is going. They must share their batch size and optimiser.

    The stretches grow while they are quick, unless the epochs are wanted `one_by_one`. Their length changes no result.
    """
    most_epochs = 1
    while any(run.going for run in runs):
        begun = time.monotonic()
        with one_blas_thread:  # its threads would go on spinning after each score, and slow the steps
            runs = _train(runs, feed, most_epochs)
        if not one_by_one and time.monotonic() - begun < _STRETCH_SECONDS / 2:
            most_epochs = min(2 * most_epochs, _MOST_STRETCH_EPOCHS)
        yield runs
        if isinstance(feed, Streamed) and any(run.going for run in runs):
            feed = feed.renewed()


def to_end(start: Run, feed: Feed) -> Run:
    """Train until the run is over, and return it. Raise `DivergenceError` if that is what ended it."""
    last = start
    for runs in epochs([start], feed):
        last = runs[0]
    if last.error:
        raise last.error
    return last


def _train(runs: Sequence[Run], feed: Feed, most_epochs: int) -> list[Run]:
    """Train each run for a stretch. The runs of a sweep train at the same time, if they can share the rows."""

    def train_one(run: Run) -> Run:
        if not run.going:
            return run
        if _is_one_program(feed, run):
            return _train_in_one_program(run, feed, most_epochs)
        state, loss = _take_steps(run, run.progress.state, feed, run.batches(feed))
        return _end_epoch(run, feed, state, loss)

    if len(runs) == 1 or not isinstance(feed, InMemory) or not feed.is_dense:
        return list(map(train_one, runs))
    if platforms.current().is_accelerator or feed.sharding:
        return _train_by_vmap(runs, feed)
    # XLA runs small products on one core, mapped or not, so on a CPU a thread for each core beats vmap.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(devices.in_this_precision(train_one), runs))


# The start of a run.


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
        size = _STATE_COPIES * memory.size_of(shapes)
        memory.require_on_device(size, "training these networks", "use narrower layers, or reduce the columns first")

        run = Run(model, schedule, self.validation(model, schedule), Progress(shapes, shapes.params))
        with one_blas_thread, compiling_meanwhile(run, self.feed):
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


# One epoch.


def run_epoch(
    model: DeepModel,
    optimizer: Optimizer,
    state: State,
    data: Batch,
    rows: Array,
    sharding: NamedSharding | None = None,
) -> tuple[State, Array]:
    """Take a step on each batch. Return the last state and the mean loss, which is NaN if anything diverged.

    Args:
        model: A deep model.
        optimizer: That of the state.
        state: That before the first step.
        data: The rows that the batches are picked from.
        rows: The numbers of each batch's rows. If it is one number, `data` is a stack of batches, and so many are real.
        sharding: With one, the devices split each batch. The step is the same program, so its covariances are global.
    """
    is_stacked = jnp.ndim(rows) == 0
    steps = rows if is_stacked else len(rows)

    def advance(number: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, mean_loss = carry
        if is_stacked:
            batch = jax.tree.map(lambda x: x[number], data)
        else:
            batch = gather(data, rows[number], state, model.sparse_dropout)
        if sharding:
            batch = jax.lax.with_sharding_constraint(batch, sharding)
        if skips_rows(state.opt_state):
            state, loss = step_on_used_rows(model, optimizer, state, batch)
        else:
            state, loss, _ = take_step(model, optimizer, state, batch)
        return state, mean_loss + (loss / steps).astype(mean_loss.dtype)

    state, loss = jax.lax.fori_loop(0, steps, advance, (state, jnp.zeros(())))
    loss = jnp.where(_is_finite((state.params, state.stats)), loss, jnp.nan)
    if sharding:
        return jax.lax.with_sharding_constraint((state, loss), NamedSharding(sharding.mesh, PartitionSpec()))
    return state, loss


def _is_finite(tree: PyTree) -> Array:
    leaves = [x.sum(1) if x.ndim == 2 and x.size > _MOST_COPIED_ENTRIES else x for x in jax.tree.leaves(tree)]
    return jnp.isfinite(jnp.concatenate([x.ravel() for x in leaves])).all()


def compiled_epoch(mapped: bool = False, donate: bool = True, tables: bool = False) -> Any:
    """Return `run_epoch`, compiled.

    Args:
        mapped: It takes a stack of models, of states and of batches, and no sharding.
        donate: It uses up the state that it is given, and so needs no memory for a second.
        tables: The model has embedding tables.
    """
    if mapped:
        return compiled(_run_epoch_of_each, "optimizer", use="steps", donate="states" if donate else None)
    use: Use = "table steps" if tables else "steps"
    return compiled(run_epoch, "optimizer", "sharding", use=use, donate="state" if donate else None)


def _take_steps(run: Run, state: State, feed: Feed, batches: Batches) -> tuple[State, float]:
    """Return the state after these batches, and their mean loss. The state that is passed stays usable."""
    # On a CPU, one program that does not use up its state copies that faster than Python does, leaf by leaf.
    donate = platforms.current().is_accelerator or not isinstance(feed, InMemory)
    if donate:
        state = jax.device_put(state, may_alias=False)
    if feed.sharding:
        state = devices.replicate(state, feed.sharding)
    train = compiled_epoch(donate=donate, tables=bool(run.model.tables))
    losses = []
    with memory.naming_exhaustion(f"a step of {batches.shape[1]:,} rows", _LESS_MEMORY):
        for data, rows in feed.segments(batches, run.model.sparse_dropout):
            state, loss = train(run.model, run.schedule.optimizer, state, data, rows, feed.sharding)
            steps = rows if isinstance(rows, int) else len(rows)
            losses.append(float(loss) * (steps / len(batches)))
    if feed.sharding:  # between epochs there is one copy, so that validating and saving need no other process
        state = devices.one_copy(state, devices.home(feed.rows))
    return state, sum(losses)


def _end_epoch(run: Run, feed: Feed, state: State, loss: float) -> Run:
    """Score the state that an epoch has ended with, and record the epoch."""
    if not math.isfinite(loss):
        return run._replace(error=_divergence(run, feed))
    _, best, tally, history, _ = run.progress
    params = final_params(state)
    history = history._replace(loss=(*history.loss, loss))
    is_best: Array | bool = True
    if run.validation:
        try:
            with np.errstate(all="ignore"):
                scores = run.validation.scores(run.model, params, best)
        except (InputError, np.linalg.LinAlgError):  # the outputs have overflowed
            scores = NO_SCORE, np.inf
        score, best_rescored = agreed_scores(scores, feed.sharding)
        tally, is_best = run.validation.tallied(tally, score, best_rescored)
        history = history._replace(score=(*history.score, score))
    if is_best:
        best = params
        history = history._replace(best_epoch=len(history.loss))
    return run._replace(progress=Progress(state, best, tally, history, int(state.step)))


def agreed_scores(scores: Sequence[Scalar], sharding: NamedSharding | None) -> list[float]:
    """Return the first process's scores. If rounding let one process stop early, the others would wait for ever."""
    if devices.spans_processes(sharding):
        return devices.of_first_process(np.array(scores, float)).tolist()
    return [float(score) for score in scores]


def _divergence(run: Run, feed: Feed) -> DivergenceError:
    """Replay the next epoch to find the last finite state. A guard inside the loop would slow every step."""
    state = run.progress.state
    can_replay = not isinstance(feed, Flowing)
    if can_replay:
        for batch in run.batches(feed):
            next_state, loss = _take_steps(run, state, feed, batch[None])
            if not math.isfinite(loss):
                break
            state = next_state
    step = int(state.step) + 1
    epoch = len(run.progress.history.loss) + 1
    return DivergenceError(
        f"the loss or the parameters turned non-finite at step {step}{'' if can_replay else ' or later'}, in epoch "
        f"{epoch}. The likely cause is too large a learning rate, or too small a ridge for a nearly singular "
        "covariance; lower the one or raise the other",
        step,
        state,
    )


# A stretch of epochs as one program.


class Stretch(NamedTuple):
    """Where a stretch of epochs has got to. Epochs count from its first, and a `best_epoch` of 0 is an earlier one."""

    state: State
    best: Params
    tally: Tally
    epochs: Array
    best_epoch: Array
    losses: Float[Array, " epochs"]
    scores: Float[Array, " epochs"]


def run_epochs(
    model: DeepModel,
    optimizer: Optimizer,
    start: tuple[State, Params, Tally],
    data: Batch,
    validation: Validation | None,
    batches: Int[Array, "epochs steps rows *views"],
    most_epochs: Array,
    patience: Array,
) -> Stretch:
    """Train until `most_epochs` are done, the patience runs out, or the loss is not finite.

    Args:
        model: A deep model.
        optimizer: That of the state.
        start: The state, the best parameters so far, and their tally.
        data: All the training rows.
        validation: Without it, the last epoch is the best.
        batches: The numbers of the rows. It may have room for more epochs than `most_epochs`, so that one program
            serves a stretch of any length, and gives the same result however a run is cut into stretches.
        most_epochs: The length of the stretch.
        patience: The epochs with no gain after which to stop.
    """

    def is_going(now: Stretch) -> Array:
        return (now.epochs < most_epochs) & (now.tally.waited < patience) & jnp.isfinite(now.losses).all()

    def epoch(now: Stretch) -> Stretch:
        state, loss = run_epoch(model, optimizer, now.state, data, batches[now.epochs])
        params = final_params(state)
        number = now.epochs + 1
        now = now._replace(state=state, epochs=number, losses=now.losses.at[now.epochs].set(loss))
        if validation is None:
            return now._replace(best=params, best_epoch=number)
        score, best_rescored = map(jnp.float32, validation.scores(model, params, now.best))
        tally, is_best = validation.tallied(now.tally, score, best_rescored)
        best, best_epoch = jax.lax.cond(is_best, lambda: (params, number), lambda: (now.best, now.best_epoch))
        scores = now.scores.at[number - 1].set(score.astype(now.scores.dtype))
        return now._replace(best=best, best_epoch=best_epoch, tally=tally, scores=scores)

    zero = jnp.int32(0)
    zeros = jnp.zeros(len(batches))
    return jax.lax.while_loop(is_going, epoch, Stretch(*start, zero, zero, zeros, zeros))


def compiled_epochs() -> Any:
    return compiled(run_epochs, "optimizer", use="steps")


def _is_one_program(feed: Feed, run: Run) -> TypeGuard[InMemory]:
    """Say whether whole epochs can stay on the device. Otherwise the host has batches to make, or rows to pick."""
    if not isinstance(feed, InMemory) or not feed.is_dense or feed.sharding:
        return False
    if run.validation and (run.validation.seen.present is not None or run.validation.held.present is not None):
        return False
    steps_per_epoch = feed.rows.size // run.schedule.batch_size
    return run.steps_left >= steps_per_epoch and run.progress.steps % steps_per_epoch == 0


def _stretch_arguments(run: Run, feed: InMemory, most_epochs: int) -> tuple[Any, ...]:
    """Return the arguments of `run_epochs` for the next stretch. Their shapes do not depend on its length."""
    first_epoch = run.batches(feed)
    room = np.clip(_MOST_ROW_NUMBERS // first_epoch.size, 1, _MOST_STRETCH_EPOCHS)
    most_epochs = min(most_epochs, room, run.epochs_left, run.steps_left // len(first_epoch))
    batches = np.zeros((room, *first_epoch.shape), np.int32)
    batches[0] = first_epoch
    for number in range(1, most_epochs):
        batches[number] = run.batches(feed, ahead=1 + number)
    start = run.progress.state, run.progress.best, run.progress.tally.for_program()
    patience = np.int32(min(run.schedule.patience, np.iinfo(np.int32).max))
    return run.model, run.schedule.optimizer, start, feed.data, run.validation, batches, np.int32(most_epochs), patience


def _train_in_one_program(run: Run, feed: InMemory, most_epochs: int) -> Run:
    """Train for a stretch by `run_epochs`, and record its epochs."""
    with memory.naming_exhaustion(f"a step of {run.schedule.batch_size:,} rows", _LESS_MEMORY):
        stretch = compiled_epochs()(*_stretch_arguments(run, feed, most_epochs))
        tally, count, best_epoch, losses, scores = jax.device_get(stretch[2:])  # the parameters stay on the device
    if not np.isfinite(losses).all():
        if count > 1:  # go back, so that the run ends with its last good epoch
            return _train_in_one_program(run, feed, 1)
        return run._replace(error=_divergence(run, feed))
    before = run.progress.history
    history = History(
        loss=(*before.loss, *losses[:count].tolist()),
        score=(*before.score, *scores[:count].tolist()) if run.validation else (),
        best_epoch=len(before.loss) + int(best_epoch) if best_epoch else before.best_epoch,
    )
    steps = run.progress.steps + int(count) * (feed.rows.size // run.schedule.batch_size)
    return run._replace(progress=Progress(stretch.state, stretch.best, tally, history, steps))


@contextlib.contextmanager
def compiling_meanwhile(run: Run, feed: Feed) -> Iterator[None]:
    """Compile the program of a run's stretches on another thread. The run's state may hold shapes only."""
    if not run.going or not _is_one_program(feed, run):
        yield
        return
    lowered = compiled_epochs().lower(*_stretch_arguments(run, feed, most_epochs=0))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(devices.in_this_precision(lowered.compile))  # the first call repeats any error
        yield


# An epoch of several runs as one program.


def _train_by_vmap(runs: Sequence[Run], feed: InMemory) -> list[Run]:
    """Train the runs for one epoch. One that has stopped rides along, since a narrower vmap would compile again."""
    results: dict[int, tuple[State, float]] = {}
    # Only models of one structure can be stacked, and those of an earlier release's runs may differ.
    structures: list[object] = [jax.tree.structure(run.model) for run in runs]
    for structure in {own for own, run in zip(structures, runs, strict=True) if run.going}:
        alike = {number: run for number, run in enumerate(runs) if structures[number] == structure}
        results.update(zip(alike, _take_steps_together(list(alike.values()), feed), strict=True))
    return [_end_epoch(run, feed, *results[number]) if run.going else run for number, run in enumerate(runs)]


def _take_steps_together(runs: Sequence[Run], feed: InMemory) -> list[tuple[State, float]]:
    """Return each run's state and mean loss after its next epoch."""
    arguments = [(run.model, run.progress.state, run.batches(feed)) for run in runs]
    if feed.sharding:  # the devices split the runs, and each keeps its batches whole
        arguments += [arguments[-1]] * (-len(runs) % feed.sharding.num_devices)
    home = devices.home(feed.rows)
    if home is None:
        home = jax.local_devices()[0]
    models, states, batches = jax.device_put(_stack(jax.device_put(arguments, home)), feed.sharding)
    train = compiled_epoch(mapped=True)
    with memory.naming_exhaustion(f"training {len(runs)} settings together", "sweep fewer at a time"):
        states, losses = train(models, runs[0].schedule.optimizer, states, feed.data, batches)
    return list(zip(_unstack(jax.device_put(states, home)), losses.tolist(), strict=True))[: len(runs)]


def _run_epoch_of_each(
    models: DeepModel, optimizer: Optimizer, states: State, data: Batch, batches: Array
) -> tuple[State, Array]:
    return jax.vmap(lambda model, state, rows: run_epoch(model, optimizer, state, data, rows))(models, states, batches)


@jax.jit
def _stack(trees: list[PyTree]) -> PyTree:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)


@jax.jit
def _unstack(states: State) -> list[State]:
    return [jax.tree.map(operator.itemgetter(number), states) for number in range(len(states.step))]
