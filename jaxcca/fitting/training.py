"""The fourth stage of `fit` and `sweep`: training, with checkpoints. Nothing that watches a run changes its result."""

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
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.progress import bar
from jaxcca.data.flow import Flow
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.finishing import networks_of
from jaxcca.fitting.preparing import prepare
from jaxcca.fitting.recipe import Recipe
from jaxcca.storage.checkpoint import Checkpoint
from jaxcca.train import loop
from jaxcca.train.batches import Feed, Streamed, in_memory
from jaxcca.train.flowing import Flowing
from jaxcca.train.history import Epoch, describe
from jaxcca.train.loop import Run
from jaxcca.train.runs import TrainingData
from jaxcca.train.schedule import ROUND
from jaxcca.train.step import step
from jaxcca.transforms.transform import Transforms

DISK_SAMPLE = 20_000


def training_data(recipe: Recipe, transforms: Transforms, sharding: NamedSharding | None) -> TrainingData:
    assert recipe.schedule
    seen, held = recipe.split.seen, recipe.split.held
    ready = devices.in_this_precision(functools.partial(prepare, transforms=transforms, inputs=seen))
    rows = ready(seen.rows.sample(DISK_SAMPLE) if seen.on_disk else seen.rows)
    feed: Feed
    if isinstance(seen.stream, Flow):
        feed = Flowing(seen.stream, ready, recipe.schedule, sharding)
    else:
        feed = Streamed(seen.rows, ready, sharding, seen.stream) if seen.on_disk else in_memory(rows, sharding)
    return TrainingData(rows, ready(held.rows) if held else None, feed)


def epochs(
    recipes: Sequence[Recipe],
    checkpoints: Sequence[Checkpoint | None],
    transforms: Transforms,
    data: TrainingData,
    save_seconds: float = 0,
    one_by_one: bool = False,
) -> Iterator[list[Run]]:
    """Yield the runs as they begin or resume, and then after each stretch of epochs."""
    runs = []
    for recipe, checkpoint in zip(recipes, checkpoints, strict=True):
        assert isinstance(recipe.model, DeepModel) and recipe.schedule  # noqa: PT018
        if checkpoint and checkpoint.saved:
            runs.append(checkpoint.resume(recipe.model, recipe.schedule, data))
        else:
            model = recipe.model
            if model.linear_start is None and any(map(sparse.issparse, recipe.split.seen.rows.views)):
                model = model.replace(linear_start=True)  # they have been reduced to their canonical variates
            runs.append(data.begin(model, recipe.schedule, recipe.start and recipe.start.params))
    yield runs
    writes, last_save = not (devices.spans_processes(data.feed.sharding) and jax.process_index()), time.monotonic()
    for runs in loop.epochs(runs, data.feed, one_by_one or any(checkpoints)):  # noqa: B020
        if runs[0].model.tables:
            memory.release()
        if writes and (time.monotonic() - last_save >= save_seconds or not any(run.going for run in runs)):
            for run, checkpoint in zip(runs, checkpoints, strict=True):
                if checkpoint and not run.error:
                    checkpoint.save(run, transforms, data.feed)
            last_save = time.monotonic()
        yield runs


def train(
    recipe: Recipe,
    transforms: Transforms,
    checkpoint: Checkpoint | None,
    callback: Callable[[Epoch], Any] | None,
    progress: bool | None,
    sharding: NamedSharding | None,
) -> Run:
    """One run, with its progress shown."""
    assert recipe.schedule
    # The last epoch may end finite but too large to use. Without validation to say so, keep the one before too.
    recent: deque[Run] = deque(maxlen=1 if recipe.split.held else 2)
    with bar(progress, _most_epochs(recipe)) as show:
        data, shown = training_data(recipe, transforms, sharding), None
        for (run,) in epochs([recipe], [checkpoint], transforms, data, one_by_one=callback is not None):
            if error := run.error:
                for good in reversed(recent):
                    with contextlib.suppress(InputError):
                        error.fitted = error.fitted or networks_of(good, transforms, recipe.split.everything)
                raise error
            is_watched, history = bool(recent), run.progress.history  # the first is not an epoch, but the start
            recent.append(run.ended())
            for epoch in range(len(history.loss) if shown is None else shown + 1, len(history.loss) + 1):
                show(epoch, describe(history, epoch))
            shown = len(history.loss)
            if callback and is_watched:
                record = Epoch.last_of(history, run.progress.state, functools.partial(_metrics, run, data.rows))
                if _stops(callback(record), sharding):
                    break
    return recent[-1]


def _most_epochs(recipe: Recipe) -> int:
    schedule, seen = recipe.schedule, recipe.split.seen
    assert schedule
    steps_each = ROUND if isinstance(seen.stream, Flow) else seen.rows.size // schedule.batch_size
    return schedule.epochs if schedule.steps is None else min(schedule.epochs, math.ceil(schedule.steps / steps_each))


def _metrics(run: Run, rows: Rows) -> dict[str, np.ndarray]:
    """Return those of a step on one batch of the training rows. The step itself is thrown away."""
    batch = rows.sample(run.schedule.batch_size).batch
    return jax.device_get(step(run.model, run.schedule.optimizer, run.progress.state, batch)[1].metrics)


def _stops(answer: Any, sharding: NamedSharding | None) -> bool:
    """Only True does: `file.write`, say, returns a count. Processes stop together."""
    stops = isinstance(answer, bool | np.bool_ | jax.Array) and np.asarray(answer).dtype == bool and bool(answer)
    if devices.spans_processes(sharding):
        return bool(np.any(devices.from_every_process(np.array([[stops]], float))))
    return stops
