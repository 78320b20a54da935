"""The third stage of `fit` and `sweep`: training, with checkpoints. Nothing that watches a run changes its result."""

import contextlib
import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from scipy import sparse

from jaxcca._core import devices, memory
from jaxcca._core.batch import Batch
from jaxcca._core.errors import DivergenceError, InputError
from jaxcca._core.progress import bar
from jaxcca.data.streams.flow import Flow
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.planning import Recipe
from jaxcca.fitting.scoring import prepare
from jaxcca.fitting.solving import solve_networks
from jaxcca.storage.checkpoint import Checkpoint
from jaxcca.train import loop
from jaxcca.train.batches import Feed, Flowing, Streamed, in_memory
from jaxcca.train.loop import Run, TrainingData
from jaxcca.train.optimizer import ROUND
from jaxcca.train.runs import Epoch
from jaxcca.train.step import step
from jaxcca.train.validation import describe
from jaxcca.transforms.transform import Transforms

DISK_SAMPLE = 20_000  # rows on disk that are held in memory, to start the networks and to score them


def training_data(recipe: Recipe, transforms: Transforms, sharding: NamedSharding | None) -> TrainingData:
    """Return the training and held-out rows as the networks take them, and the source of the batches."""
    assert recipe.schedule
    seen = recipe.split.seen
    held = recipe.split.held
    ready = devices.in_this_precision(functools.partial(prepare, transforms=transforms, inputs=seen))
    rows = ready(seen.rows.sample(DISK_SAMPLE) if seen.on_disk else seen.rows)
    feed: Feed
    if isinstance(seen.stream, Flow):
        feed = Flowing(seen.stream, ready, recipe.schedule, sharding)
    elif seen.on_disk:
        feed = Streamed(seen.rows, ready, sharding, seen.stream)
    else:
        feed = in_memory(rows, sharding)
    return TrainingData(rows, ready(held.rows) if held else None, feed)


def epochs(
    recipes: Sequence[Recipe],
    checkpoints: Sequence[Checkpoint | None],
    transforms: Transforms,
    data: TrainingData,
    save_seconds: float = 0,
    one_by_one: bool = False,
) -> Iterator[list[Run]]:
    """Train one run for each recipe, in step. Yield the runs as they begin, and then after each stretch of epochs.

    A stretch is one epoch if there are checkpoints, or with `one_by_one`. Saves are at least `save_seconds` apart.
    """
    first_runs = [_begin(recipe, checkpoint, data) for recipe, checkpoint in zip(recipes, checkpoints, strict=True)]
    yield first_runs
    is_writer = not devices.spans_processes(data.feed.sharding) or jax.process_index() == 0
    last_save = time.monotonic()
    stretches = loop.epochs(first_runs, data.feed, one_by_one or any(checkpoints))
    del first_runs  # or their parameters would stay in memory
    for runs in stretches:
        if runs[0].model.tables:
            memory.release()
        is_due = time.monotonic() - last_save >= save_seconds
        is_last = not any(run.going for run in runs)
        if is_writer and (is_due or is_last):
            for run, checkpoint in zip(runs, checkpoints, strict=True):
                if checkpoint and not run.error:
                    checkpoint.save(run, transforms, data.feed)
            last_save = time.monotonic()
        yield runs


def _begin(recipe: Recipe, checkpoint: Checkpoint | None, data: TrainingData) -> Run:
    """Return a run before its first epoch, or as its checkpoint left it."""
    model = recipe.model
    assert isinstance(model, DeepModel)
    assert recipe.schedule
    if checkpoint and checkpoint.saved:
        return checkpoint.resume(model, recipe.schedule, data)
    if model.linear_start is None and any(map(sparse.issparse, recipe.split.seen.rows.views)):
        model = model.replace(linear_start=True)  # the views have been reduced to their canonical variates
    return data.begin(model, recipe.schedule, None if recipe.start is None else recipe.start.params)


def train(
    recipe: Recipe,
    transforms: Transforms,
    checkpoint: Checkpoint | None,
    callback: Callable[[Epoch], Any] | None,
    progress: bool | None,
    sharding: NamedSharding | None,
) -> Run:
    """Train one run to its end, showing its progress and calling the user's callback after each epoch."""
    # The last epoch may end finite but too large to use. Without validation to say so, keep the one before too.
    recent: deque[Run] = deque(maxlen=1 if recipe.split.held else 2)
    with bar(progress, _most_epochs(recipe)) as show:
        data = training_data(recipe, transforms, sharding)
        for (run,) in epochs([recipe], [checkpoint], transforms, data, one_by_one=callback is not None):
            if run.error:
                _keep_last_good_model(run.error, recent, transforms, recipe)
                raise run.error
            history = run.progress.history
            has_trained = bool(recent)  # the first yield is the start, and no epoch
            first_unshown = len(recent[-1].progress.history.loss) + 1 if has_trained else len(history.loss)
            recent.append(run.ended())
            for epoch in range(first_unshown, len(history.loss) + 1):
                show(epoch, describe(history, epoch))
            if callback and has_trained:
                record = Epoch.last_of(history, run.progress.state, functools.partial(_metrics, run, data.rows))
                if _asks_to_stop(callback(record), sharding):
                    break
    return recent[-1]


def _keep_last_good_model(
    error: DivergenceError, recent: Sequence[Run], transforms: Transforms, recipe: Recipe
) -> None:
    """Give the error the model of the latest run from which one can be made."""
    for run in reversed(recent):
        if error.fitted is None:
            with contextlib.suppress(InputError):
                error.fitted = solve_networks(run, transforms, recipe.split.everything)


def _most_epochs(recipe: Recipe) -> int:
    """Return the number of epochs that the run takes if it does not stop early."""
    schedule = recipe.schedule
    assert schedule
    if schedule.steps is None:
        return schedule.epochs
    seen = recipe.split.seen
    steps_per_epoch = ROUND if isinstance(seen.stream, Flow) else seen.rows.size // schedule.batch_size
    return min(schedule.epochs, math.ceil(schedule.steps / steps_per_epoch))


def _metrics(run: Run, rows: Batch) -> dict[str, np.ndarray]:
    """Return the metrics of a step on one batch of the training rows. The step itself is thrown away."""
    batch = rows.sample(run.schedule.batch_size).unweighted
    _, info = step(run.model, run.schedule.optimizer, run.progress.state, batch)
    return jax.device_get(info.metrics)


def _asks_to_stop(answer: Any, sharding: NamedSharding | None) -> bool:
    """Say whether the callback of any process returned True. No other value counts: `file.write` returns a number."""
    is_boolean = isinstance(answer, bool | np.bool_ | jax.Array) and np.asarray(answer).dtype == bool
    stops = is_boolean and bool(answer)
    if devices.spans_processes(sharding):
        return bool(np.any(devices.from_every_process(np.array([[stops]], float))))
    return stops
