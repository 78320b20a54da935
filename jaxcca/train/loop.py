"""The loop over epochs, for one run or several in step, with early stopping and a guard against divergence."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import optax

from jaxcca import devices
from jaxcca.errors import DivergenceError, InputError
from jaxcca.protocol import DeepModel, Params
from jaxcca.train.feeding import Feed, Resident
from jaxcca.train.fitted import History
from jaxcca.train.optimizer import averaged
from jaxcca.train.update import Info, State, compiled_epoch
from jaxcca.train.validation import Monitor, Scorer


class Plan(NamedTuple):
    """`learning_rate` is for the default optimiser, which keeps it in its state. It is None for any other."""

    optimizer: optax.GradientTransformation
    learning_rate: float | None
    epochs: int
    batch_size: int
    patience: int
    seed: int
    monitor: Monitor


class Run(NamedTuple):
    """Everything that a checkpoint needs in order to go on exactly."""

    state: State
    best: Params
    best_score: float
    history: History


class Lane(NamedTuple):
    """A run, what drives it, and the error that has stopped it, if any."""

    model: DeepModel
    plan: Plan
    scorer: Scorer | None
    run: Run
    error: DivergenceError | None = None

    @property
    def going(self) -> bool:
        done = len(self.run.history.loss)
        return not self.error and done < self.plan.epochs and done - self.run.history.best_epoch < self.plan.patience

    def batches(self, rows: int) -> np.ndarray:
        """The next epoch's. They depend on nothing but the seed and the epoch, so a resumed run repeats them."""
        order = np.random.default_rng([self.plan.seed, len(self.run.history.loss) + 1]).permutation(rows)
        return order[: rows - rows % self.plan.batch_size].reshape(-1, self.plan.batch_size)


def begin(state: State, scorer: Scorer | None) -> Run:
    """The start competes too, so training cannot end below the linear solution on validation."""
    scores = () if scorer is None else (scorer(state.params, state.params),)
    return Run(state, state.params, max(scores, default=0.0), History(score=scores))


def epochs(lanes: Sequence[Lane], feed: Feed) -> Iterator[list[Lane]]:
    """Yield the lanes after each epoch, until none is going. They must share their shapes and optimiser."""
    while any(lane.going for lane in lanes):
        yield (lanes := _train(lanes, feed))


def _train(lanes: Sequence[Lane], feed: Feed) -> list[Lane]:
    def alone(lane: Lane) -> Lane:
        if not lane.going:
            return lane
        return _conclude(lane, feed, *_advance(lane, lane.run.state, feed, lane.batches(feed.rows)))

    if len(lanes) == 1:
        return [alone(lanes[0])]
    if jax.default_backend() == "cpu" and not feed.sharding:
        # XLA runs small products on one core, mapped or not, so here a thread for each core beats vmap.
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(alone, lanes))
    results = _advance_together(lanes, feed)
    return [_conclude(lane, feed, *got) if lane.going else lane for lane, got in zip(lanes, results, strict=True)]


def _advance_together(lanes: Sequence[Lane], feed: Feed) -> list[tuple[State, Info]]:
    assert isinstance(feed, Resident)
    # A lane that has stopped rides along, because a narrower vmap would have to compile again.
    each = [(lane.model, lane.run.state, lane.batches(feed.rows)) for lane in lanes]
    if feed.sharding:  # the devices split the lanes, and each keeps its batches whole
        each += each[-1:] * (-len(each) % feed.sharding.num_devices)
    models, states, batches = jax.device_put(jax.tree.map(lambda *leaves: np.stack(leaves), *each), feed.sharding)
    results = jax.device_get(compiled_epoch(mapped=True)(models, lanes[0].plan.optimizer, states, feed.data, batches))
    return [jax.tree.map(lambda leaf, i=i: leaf[i].copy(), results) for i in range(len(lanes))]


def _advance(lane: Lane, state: State, feed: Feed, batches: np.ndarray) -> tuple[State, Info]:
    losses, sharding = [], feed.sharding
    state = devices.replicate(state, sharding) if sharding else state
    for data, rows in feed.segments(batches):
        state, info = compiled_epoch()(lane.model, lane.plan.optimizer, state, data, rows, sharding)
        losses.append(np.asarray(info.loss))
    # Between epochs a sharded state lives on the host, where scoring and saving need no other process.
    return jax.device_get(state) if sharding else state, Info(np.concatenate(losses))  # type: ignore[arg-type]


def _conclude(lane: Lane, feed: Feed, state: State, info: Info) -> Lane:
    if not np.isfinite(info.loss).all():
        return lane._replace(error=_divergence(lane, feed))
    history = lane.run.history._replace(loss=(*lane.run.history.loss, float(np.asarray(info.loss).mean())))
    run = _select(lane.run._replace(state=state, history=history), lane.scorer, lane.model.needs_given)
    return lane._replace(run=run)


def _select(run: Run, scorer: Scorer | None, partial: bool) -> Run:
    params, history, best_score = averaged(run.state.params, run.state.opt_state), run.history, run.best_score
    if scorer is not None:
        score = -1.0
        with contextlib.suppress(InputError):  # outputs that have collapsed or overflowed cannot be the best
            score = float(np.nan_to_num(scorer(params, params), nan=score))
            if partial and score <= best_score:
                # An early epoch can score well on a confound that the model had yet to learn to remove.
                best_score = min(best_score, scorer(run.best, params))
        history = history._replace(score=(*history.score, score))
        if score <= best_score:
            return run._replace(best_score=best_score, history=history)
        best_score = score
    return Run(run.state, params, best_score, history._replace(best_epoch=len(history.loss)))


def _divergence(lane: Lane, feed: Feed) -> DivergenceError:
    """Replay the epoch to find the last finite state. A guard inside the scan would slow every step."""
    state = lane.run.state
    for batch in lane.batches(feed.rows):
        following, info = _advance(lane, state, feed, batch[None])
        if not np.isfinite(info.loss).all():
            break
        state = following
    step, epoch = int(state.step) + 1, len(lane.run.history.loss) + 1
    return DivergenceError(
        f"the loss or the parameters turned non-finite at step {step}, in epoch {epoch}. The likely cause is "
        "too large a learning rate, or too small a ridge for a nearly singular covariance; lower the one or "
        "raise the other",
        step,
        state,
    )
