"""`sweep`: a grid of settings, of which those with one shape train together, under vmap or on a CPU's cores."""

import dataclasses
import functools
import hashlib
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxcca.data.lines import StrPath
from jaxcca.data.text import TextFeatures
from jaxcca.devices import by_rows
from jaxcca.errors import InputError, warn
from jaxcca.protocol import DeepModel, LinearModel, Model
from jaxcca.train import loop, planning, saving
from jaxcca.train.checkpoint import Checkpoint
from jaxcca.train.deep import Course, finish
from jaxcca.train.fitted import Fitted
from jaxcca.train.fitting import require_model, require_no_training, solve
from jaxcca.train.inputs import Inputs
from jaxcca.train.progress import counter
from jaxcca.train.validation import Monitor, score_solution

Grid = Mapping[str, Sequence[Any]]

_OPTIONS = ("learning_rate", "seed", "batch_size", "epochs", "patience")
_MOST_LANES = 32
_SAVE_SECONDS = 30.0


class Outcome(NamedTuple):
    """A setting's validation score, the way to its fitted model, and how its training went."""

    score: float = math.nan
    fitted: Callable[[], Fitted] | None = None
    best_epoch: int | None = None
    error: str = ""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """`table` is a data frame with a row for each setting, in the grid's order. `best` is fitted."""

    table: Any
    best: Fitted
    best_settings: dict[str, Any]
    _outcomes: Sequence[Outcome]

    def fitted(self, row: int) -> Fitted:
        """The model of any row of the table."""
        if not (build := self._outcomes[row].fitted):
            raise InputError(f"row {row} has no model: {self._outcomes[row].error}")
        return build()

    def __repr__(self) -> str:
        return f"{self.table}\nbest: {self.best_settings}"


def sweep(
    model: Model,
    views: Sequence[Any],
    given: Any = None,
    *,
    grid: Grid | Sequence[Grid],
    validation: Sequence[Any] | float | None = None,
    monitor: Monitor | None = None,
    score: Callable[[Fitted], float] | None = None,
    checkpoint: StrPath | None = None,
    text: TextFeatures | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    **options: Any,
) -> Sweep:
    """Fit every combination in `grid`, or in each of a list of grids, and select on validation.

    A grid names settings of the model, and any of learning_rate, seed, batch_size, epochs and patience. The
    other arguments are those of `fit`. All settings share one split of the rows, which `seed=` fixes. A setting
    that diverges, or that the data cannot support, gets its error in the table and the rest go on.

    `score` replaces the validation score when settings are compared. `checkpoint` is a folder to which deep
    runs are saved twice a minute, and from which the same call resumes. The devices of a `mesh` split the settings.
    """
    import pandas as pd  # slow to import

    require_model(model)
    settings = _expand(model, grid)
    if unknown := sorted(set(options) - {*_OPTIONS, "optimizer"}):
        raise InputError(f"sweep has no option {unknown[0]}; put the model's settings in the model or the grid")
    models: list[Any] = [model.replace(**{k: v for k, v in chosen.items() if k not in _OPTIONS}) for chosen in settings]
    each = [options | {k: v for k, v in chosen.items() if k in _OPTIONS} for chosen in settings]
    inputs = Inputs.read(model, views, given, text)
    for candidate in models:
        candidate.validate()
        candidate.require_inputs(inputs.n_views, model.needs_given)
    rows = Rows(inputs, *planning.split(inputs, validation, options.get("seed", 0)), by_rows(mesh, local=True))

    outcomes: dict[int, Outcome] = {}
    with counter(progress, len(models), "settings") as advance:
        if isinstance(model, LinearModel):
            require_no_training(model, each[0] | {"seed": None, "checkpoint": checkpoint})
            for i, candidate in enumerate(models):
                outcomes[i] = _guarded(_solve_one, 1, candidate, rows, planning.choose_monitor(monitor, inputs))[0]
                advance(len(outcomes))
        else:
            jobs = [(m, planning.plan(m, rows.train, monitor=monitor, **o)) for m, o in zip(models, each, strict=True)]
            courses: dict[Any, Course] = {}
            for group in _groups(jobs):
                found = _guarded(_train_group, len(group), [jobs[i] for i in group], rows, checkpoint, courses)
                outcomes.update(zip(group, found, strict=True))
                advance(len(outcomes))

    ordered = [outcomes[i] for i in range(len(models))]
    if score:
        ordered = [o._replace(score=float(score(o.fitted()))) if o.fitted else o for o in ordered]
    table = pd.DataFrame(settings).join(pd.DataFrame(ordered).drop(columns="fitted").dropna(axis=1, how="all"))
    failed = [i for i, outcome in enumerate(ordered) if outcome.error]
    if all(math.isnan(outcome.score) for outcome in ordered):
        raise InputError(f"no setting has a score; the first says: {ordered[0].error or 'score= gave NaN'}")
    if failed:
        warn(f"{len(failed)} of {len(ordered)} settings failed, first {settings[failed[0]]}; the table says why")
    winner = int(np.nanargmax([outcome.score for outcome in ordered]))
    build = ordered[winner].fitted
    assert build
    return Sweep(table, build(), settings[winner], ordered)


class Rows(NamedTuple):
    everything: Inputs
    train: Inputs
    held: Inputs
    sharding: NamedSharding | None


def _expand(model: Model, grid: Grid | Sequence[Grid]) -> list[dict[str, Any]]:
    known, settings = [*(field.name for field in dataclasses.fields(model)), *_OPTIONS], []
    for part in [grid] if isinstance(grid, Mapping) else grid:
        for name, values in part.items():
            if name not in known:
                raise InputError(f"the grid names {name!r}, which is not a setting; use some of {', '.join(known)}")
            if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
                raise InputError(f"the grid has {name}: {values!r}; give a list of the values to try")
        settings += [dict(zip(part, values, strict=True)) for values in itertools.product(*part.values())]
    if not settings:
        raise InputError('the grid is empty; give one such as {"learning_rate": [1e-3, 1e-4]}')
    return settings


def _guarded(function: Callable[..., list[Outcome]], count: int, *arguments: Any) -> list[Outcome]:
    try:
        return function(*arguments)
    except InputError as error:
        return [Outcome(error=str(error))] * count


def _solve_one(model: LinearModel, rows: Rows, monitor: Monitor) -> list[Outcome]:
    fronts = rows.train.fit_fronts(model)
    seen, new = (part.batch(fronts, np.float64) for part in (rows.train, rows.held))
    found = score_solution(model, model.solve(seen), seen, new, monitor)
    return [Outcome(found, functools.partial(solve, model, rows.everything))]


def _groups(jobs: Sequence[tuple[Any, loop.Plan]]) -> list[list[int]]:
    """A model's tree structure holds its static settings, so jobs that share it compile to one program."""
    groups: dict[Any, list[int]] = {}
    for i, (model, plan) in enumerate(jobs):
        groups.setdefault((jax.tree.structure(model), plan.batch_size), []).append(i)
    return [group[i : i + _MOST_LANES] for group in groups.values() for i in range(0, len(group), _MOST_LANES)]


def _train_group(
    jobs: Sequence[tuple[DeepModel, loop.Plan]], rows: Rows, folder: StrPath | None, courses: dict[Any, Course]
) -> list[Outcome]:
    checkpoints = [_checkpoint(folder, model, plan, rows) for model, plan in jobs]
    snapshots = [checkpoint.open() if checkpoint else None for checkpoint in checkpoints]
    starts, plans = [model.starts(rows.everything.views) for model, _ in jobs], [plan for _, plan in jobs]
    if (key := starts[0][0].front_settings()) not in courses:
        courses.clear()
        courses[key] = Course.of(starts[0][0], rows.train, rows.held, snapshots[0], rows.sharding)
    course = courses[key]
    course.require_room(starts[0][0], plans[0])
    stats = course.shapes(starts[0][0], plans[0]).stats
    for model, plan in jobs:
        model.require_batch_size(plan.batch_size, stats)
    # Trials run alone: under vmap, rounding could tip a near tie the other way.
    choices = [
        old.start() if old else course.best_start(own, plan)
        for old, own, plan in zip(snapshots, starts, plans, strict=True)
    ]

    outcomes = [Outcome()] * len(jobs)
    for choice in set(choices):
        members = [i for i in range(len(jobs)) if choices[i] == choice]
        lanes = [course.lane(starts[i][choice], plans[i], snapshots[i]) for i in members]
        last_save = time.monotonic()
        for lanes in loop.epochs(list(lanes), course.feed):  # noqa: B020
            if time.monotonic() - last_save >= _SAVE_SECONDS or not any(lane.going for lane in lanes):
                for i, lane in zip(members, lanes, strict=True):
                    if checkpoint := checkpoints[i]:
                        checkpoint.save(lane.plan, choice, course.fronts, lane.run)
                last_save = time.monotonic()
        for i, lane in zip(members, lanes, strict=True):
            # Only the best parameters are needed from here on.
            light = lane._replace(scorer=None, run=lane.run._replace(state=None))  # type: ignore[arg-type]
            build = functools.partial(finish, light, rows.everything, course.fronts)
            ended = Outcome(lane.run.best_score, build, lane.run.history.best_epoch)
            outcomes[i] = Outcome(error=str(lane.error)) if lane.error else ended
    return outcomes


def _checkpoint(folder: StrPath | None, model: DeepModel, plan: loop.Plan, rows: Rows) -> Checkpoint | None:
    """Each setting has a subfolder that is named by its values, so a grid can grow or change its order."""
    if folder is None:
        return None
    values = repr((saving.describe(model), plan._replace(optimizer=None)))
    return Checkpoint.of(
        Path(folder, hashlib.sha256(values.encode()).hexdigest()[:16]), model, plan, rows.train, rows.held
    )
