"""`sweep`: a grid of settings, of which those with one shape train together, under vmap or on a CPU's cores."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxcca import selection
from jaxcca._core.devices import by_rows
from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca._core.progress import counter
from jaxcca._core.types import StrPath
from jaxcca.data.inputs import Stated, Views
from jaxcca.data.text import TextFeatures
from jaxcca.fitting import closed_form, training
from jaxcca.fitting.fit import finished, open_checkpoint, require_model, require_no_training, solve, transforms_of
from jaxcca.fitting.preparing import fit_transforms
from jaxcca.fitting.reading import Source
from jaxcca.fitting.recipe import Recipe, Split, held_out, monitor_of, plan, settled
from jaxcca.fitting.result import Fitted
from jaxcca.linear._base import LinearModel
from jaxcca.linear._penalized import chosen_from, for_given
from jaxcca.selection import Monitor
from jaxcca.storage.checkpoint import Checkpoint, as_begun, options_as_begun
from jaxcca.storage.earlier_runs import with_split_as_begun
from jaxcca.storage.settings import describe
from jaxcca.train.schedule import Options
from jaxcca.transforms.transform import Transforms, apply

Grid = Mapping[str, Sequence[Any]]

_OPTIONS = ("learning_rate", "seed", "batch_size", "epochs", "patience")
_MOST_AT_ONCE = 32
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


@outside_any_mesh
def sweep(
    model: Model,
    views: Views,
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
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    **options: Any,
) -> Sweep:
    """Fit every combination of some settings, and select on validation.

    A setting that diverges, or that the data cannot support, gets its error in the table, and the rest go on.

    Args:
        model: It gives the settings that the grid does not.
        views: As in `fit`.
        given: As in `fit`.
        grid: Values for settings of the model, and for any of learning_rate, seed, batch_size, epochs and patience.
            A list of grids is their union.
        validation: As in `fit`. All settings share one split of the rows, which `seed=` fixes.
        monitor: As in `fit`.
        score: A function of a fitted model, to compare the settings by in place of the validation score.
        checkpoint: A folder to which deep runs are saved twice a minute, and from which the same call resumes.
        text: As in `fit`.
        progress: As in `fit`.
        mesh: Devices that split the settings.
        sample_weight: As in `fit`.
        groups: As in `fit`.
        blocks: As in `fit`.
        coordinates: As in `fit`.
        dependence: As in `fit`.
        options: Any of epochs, batch_size, seed, optimizer, learning_rate and patience, for all settings.

    Returns:
        The `table` of scores, the `best` model and its `best_settings`; and `fitted(row)` for any other.
    """
    import pandas as pd  # slow to import

    require_model(model)
    model = as_begun(for_given(model, given is not None), checkpoint)
    points = expand(model, grid, _OPTIONS)
    if unknown := sorted(set(options) - {*_OPTIONS, "optimizer"}):
        raise InputError(f"sweep has no option {unknown[0]}; put the model's settings in the model or the grid")
    models = [model.replace(**{k: v for k, v in point.items() if k not in _OPTIONS}) for point in points]
    models = [chosen_from(candidate, points) for candidate in models]
    common = options_as_begun(Options(validation, monitor, **options), checkpoint)
    each = [dataclasses.replace(common, **{k: v for k, v in point.items() if k in _OPTIONS}) for point in points]
    # All settings share their features, so these must suit any that has no embedding table.
    plainest = min(models, key=lambda candidate: candidate.traits.embeds_sparse)
    source = Source(views, given, text, sample_weight, groups, dependence=dependence, blocks=blocks)
    source = source._replace(coordinates=coordinates, shuffles_pairs=monitor == "retrieval")
    inputs = source.as_begun(checkpoint).read(plainest)
    for candidate in models:
        candidate.validate()
        require_inputs(candidate, len(inputs.rows.views), model.needs_given)
    split, sharding = held_out(settled(models[0], inputs, common), inputs, common), by_rows(mesh, local=True)

    outcomes: dict[int, Outcome] = {}
    with counter(progress, len(models), "settings") as advance:
        if isinstance(model, LinearModel):
            require_no_training(model, each[0].of_training | {"checkpoint": checkpoint})
            for i, candidate in enumerate(models):
                outcomes[i] = _guarded(_solve_one, 1, candidate, split, common)[0]
                advance(len(outcomes))
        else:
            split = with_split_as_begun(plan(models[0], inputs, common, split=split), checkpoint).split
            recipes = [plan(m, inputs, chosen, split=split) for m, chosen in zip(models, each, strict=True)]
            fitted_transforms: dict[Any, Transforms] = {}
            for group in _groups(recipes):
                members = [recipes[i] for i in group]
                results = _guarded(_train_group, len(group), members, sharding, checkpoint, fitted_transforms)
                outcomes.update(zip(group, results, strict=True))
                advance(len(outcomes))

    ordered = [outcomes[i] for i in range(len(models))]
    if score:
        ordered = [o._replace(score=float(score(o.fitted()))) if o.fitted else o for o in ordered]
    table = pd.DataFrame(points).join(pd.DataFrame(ordered).drop(columns="fitted").dropna(axis=1, how="all"))
    failed = [i for i, outcome in enumerate(ordered) if outcome.error]
    if all(math.isnan(outcome.score) for outcome in ordered):
        raise InputError(f"no setting has a score; the first says: {ordered[0].error or 'score= gave NaN'}")
    if failed:
        warn(f"{len(failed)} of {len(ordered)} settings failed, first {points[failed[0]]}; the table says why")
    winner = int(np.nanargmax([outcome.score for outcome in ordered]))
    build = ordered[winner].fitted
    assert build
    return Sweep(table, build(), points[winner], ordered)


def expand(model: Model, grid: Grid | Sequence[Grid], options: Sequence[str] = ()) -> list[dict[str, Any]]:
    known, points = [*settings(model), *options], list[dict[str, Any]]()
    for part in [grid] if isinstance(grid, Mapping) else grid:
        for name, values in part.items():
            if name not in known:
                raise InputError(f"the grid names {name!r}, which is not a setting; use some of {', '.join(known)}")
            if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
                raise InputError(f"the grid has {name}: {values!r}; give a list of the values to try")
        require_count("the size of the grid", len(points) + math.prod(map(len, part.values())), most=10_000)
        points += [dict(zip(part, values, strict=True)) for values in itertools.product(*part.values())]
    if not points:
        raise InputError('the grid is empty; give one such as {"learning_rate": [1e-3, 1e-4]}')
    return points


def _guarded(function: Callable[..., list[Outcome]], count: int, *arguments: Any) -> list[Outcome]:
    try:
        return function(*arguments)
    except InputError as error:
        return [Outcome(error=str(error))] * count


def _solve_one(model: LinearModel, split: Split, options: Options) -> list[Outcome]:
    assert split.held
    transforms = fit_transforms(model, split.seen)
    seen, held = apply(transforms, split.seen.rows), apply(transforms, split.held.rows)
    solution = closed_form.solve_rows(model, seen)[0]
    score = selection.score_of(solution, model, seen, held, monitor_of(split.everything, options))
    return [Outcome(score, functools.partial(solve, model, split.everything, options))]


def _groups(recipes: Sequence[Recipe]) -> list[list[int]]:
    """A model's tree structure holds its static settings, so recipes that share it compile to one program."""
    groups: dict[Any, list[int]] = {}
    for i, (model, _, schedule, *_) in enumerate(recipes):
        assert schedule
        groups.setdefault((jax.tree.structure(model), schedule.batch_size, _transforms_key(model)), []).append(i)
    return [group[i : i + _MOST_AT_ONCE] for group in groups.values() for i in range(0, len(group), _MOST_AT_ONCE)]


def _transforms_key(model: Model) -> str:
    """Models that differ only in other settings get the same transforms."""
    names = (
        "n_components",
        "encoders",
        "given_encoder",
        "linear_start",
        "standardize",
        "tables",
        "pivot",
        "parallel",
        "splines",
        "terms",
    )
    return repr((model.traits.closed_form, [settings(model).get(name) for name in names]))


def _train_group(
    recipes: Sequence[Recipe], sharding: NamedSharding | None, folder: StrPath | None, known: dict[Any, Transforms]
) -> list[Outcome]:
    checkpoints = [None if folder is None else _checkpoint(folder, recipe) for recipe in recipes]
    if (key := _transforms_key(recipes[0].model)) not in known:
        known[key] = transforms_of(recipes[0], checkpoints[0])
    data = training.training_data(recipes[0], transforms := known[key], sharding)
    (runs,) = deque(training.epochs(recipes, checkpoints, transforms, data, _SAVE_SECONDS), maxlen=1)
    outcomes = []
    for recipe, run in zip(recipes, runs, strict=True):
        build = functools.partial(finished, recipe, transforms, run.ended())
        ended = Outcome(float(run.progress.tally.best_score), build, run.progress.history.best_epoch)
        outcomes.append(Outcome(error=str(run.error)) if run.error else ended)
    return outcomes


def _checkpoint(folder: StrPath, recipe: Recipe) -> Checkpoint:
    """Each setting has a subfolder that is named by its values, so a grid can grow or change its order."""
    assert recipe.schedule
    values = describe(recipe.model), tuple(recipe.schedule._replace(optimizer=None))
    checkpoint = open_checkpoint(Path(folder, hashlib.sha256(repr(values).encode()).hexdigest()[:16]), recipe)
    return checkpoint if checkpoint.saved else checkpoint.from_earlier_sweep(folder)
