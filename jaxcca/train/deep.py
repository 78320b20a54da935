"""Fitting a deep model from end to end: fronts, a start, the epochs, and the head."""

import contextlib
import functools
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding

from jaxcca.data.lines import StrPath
from jaxcca.devices import from_every_process, spans_processes
from jaxcca.errors import InputError, RankError
from jaxcca.front import Front
from jaxcca.memory import require_memory
from jaxcca.protocol import Batch, DeepModel, Params
from jaxcca.train import loop, validation
from jaxcca.train.checkpoint import Checkpoint, Snapshot
from jaxcca.train.feeding import Feed, Resident, Spooled
from jaxcca.train.fitted import Fitted
from jaxcca.train.head import fit_heads, network_outputs, solve_outputs
from jaxcca.train.inputs import Inputs
from jaxcca.train.loop import Lane, Plan
from jaxcca.train.progress import reporter
from jaxcca.train.streaming import head_by_chunks
from jaxcca.train.update import State, compiled_init
from jaxcca.train.validation import HEAD_ROWS, Scorer, sample

TRIAL_STEPS = 200
DISK_SAMPLE = 20_000


class Course(NamedTuple):
    """The fronts, the training and validation rows that have passed through them, and the feed of batches.

    If the training rows stay on disk, `data` is a sample of them.
    """

    fronts: tuple[Front | None, ...]
    data: Batch
    held: Batch | None
    feed: Feed

    @classmethod
    def of(
        cls,
        model: DeepModel,
        train: Inputs,
        held: Inputs | None,
        snapshot: Snapshot | None = None,
        sharding: NamedSharding | None = None,
    ) -> "Course":
        fronts = snapshot.fronts() if snapshot else train.fit_fronts(model)
        data = (train.sample(DISK_SAMPLE) if train.on_disk else train).batch(fronts)
        feed = Spooled(train, fronts, sharding) if train.on_disk else Resident.of(data, sharding)
        return cls(fronts, data, held.batch(fronts) if held else None, feed)

    def require_room(self, model: DeepModel, plan: Plan) -> None:
        state = self.shapes(model, plan)
        model.require_batch_size(plan.batch_size, state.stats)
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        # The state before and after an epoch, and the gradients.
        require_memory(2.5 * size, "training these networks", "use narrower layers, or reduce the columns first")

    def shapes(self, model: DeepModel, plan: Plan) -> State:
        return compiled_init().eval_shape(model, plan.optimizer, jax.random.PRNGKey(plan.seed), self.data)

    def lane(self, model: DeepModel, plan: Plan, snapshot: Snapshot | None = None) -> Lane:
        """A run at its first step, or where the snapshot left it."""
        seen = sample(self.data, HEAD_ROWS)
        scorer = None if self.held is None else validation.scorer(model, seen, self.held, plan.monitor)
        if scorer and spans_processes(self.feed.sharding):
            scorer = functools.partial(_agreed, scorer)
        if snapshot:
            return Lane(model, plan, scorer, snapshot.run(plan, self.shapes(model, plan)))
        state = compiled_init()(model, plan.optimizer, jax.random.PRNGKey(plan.seed), self.data)
        if plan.learning_rate is not None:
            rate = jax.device_put(np.float32(plan.learning_rate))
            state = state._replace(opt_state=optax.tree.set(state.opt_state, learning_rate=rate))
        if not scorer:  # find too many components before training, as scoring the start would
            solve_outputs(model, network_outputs(model, state.params, seen))
        return Lane(model, plan, scorer, loop.begin(state, scorer))

    def best_start(self, starts: Sequence[DeepModel], plan: Plan) -> int:
        """Train each briefly. The trial does not depend on `epochs`, so a longer run repeats a shorter one."""
        if self.held is None or len(starts) == 1:
            return 0
        short = self._replace(data=sample(self.data, TRIAL_STEPS * plan.batch_size))
        trial = plan._replace(epochs=math.ceil(TRIAL_STEPS / (len(short.data.views[0]) // plan.batch_size)))
        scores = [-math.inf] * len(starts)
        for index, model in enumerate(starts):
            with contextlib.suppress(RankError):  # the real run reports this, if all fail
                (lane,) = deque(loop.epochs([short.lane(model, trial)], Resident.of(short.data)), maxlen=1).pop()
                scores[index] = lane.run.best_score
        return int(np.argmax(scores))


def _agreed(scorer: Scorer, *params: Params) -> float:
    """The first process's score. If rounding let one process stop early, the others would wait for ever."""
    return float(from_every_process(np.array([[scorer(*params)]]))[0][0, 0])


def train_deep(
    model: DeepModel,
    plan: Plan,
    inputs: Inputs,
    train: Inputs,
    held: Inputs | None,
    folder: StrPath | None,
    progress: bool | None,
    sharding: NamedSharding | None = None,
) -> Fitted:
    checkpoint = None if folder is None else Checkpoint.of(folder, model, plan, train, held)
    snapshot = checkpoint.open() if checkpoint else None
    starts = model.starts(inputs.views)
    with reporter(progress, plan.epochs) as report:
        course = Course.of(starts[0], train, held, snapshot, sharding)
        course.require_room(starts[0], plan)
        choice = snapshot.start() if snapshot else course.best_start(starts, plan)
        recent = deque([course.lane(starts[choice], plan, snapshot)], maxlen=2)
        report(recent[0].run.history)
        for (lane,) in loop.epochs([recent[0]], course.feed):
            if error := lane.error:
                for good in reversed(recent):  # the last epoch may have ended finite, but already too large to use
                    with contextlib.suppress(InputError):
                        error.fitted = error.fitted or finish(good, inputs, course.fronts)
                raise error
            recent.append(lane)
            if checkpoint and not (spans_processes(sharding) and jax.process_index()):
                checkpoint.save(plan, choice, course.fronts, lane.run)
            report(lane.run.history)
        return finish(recent[-1], inputs, course.fronts)


def finish(lane: Lane, inputs: Inputs, fronts: tuple[Front | None, ...]) -> Fitted:
    """Fit the head on every row that was passed, the held-out share too."""
    model, (_, params, _, history) = lane.model, lane.run
    if inputs.on_disk:
        solution, heads = head_by_chunks(model, params, inputs, fronts)
    else:
        outputs = network_outputs(model, params, inputs.batch(fronts))
        solution = solve_outputs(model, outputs)
        heads = fit_heads(solution, outputs, inputs.views)
    return Fitted(model, solution.correlations, solution.ranks, params, history, inputs.schemas, fronts, heads)
