"""`sweep`: fit a grid of settings to one split of the rows, and keep the best.

Deep settings that compile to the same program train together, under vmap or on a CPU's cores.
"""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxcca import selection
from jaxcca._core.arrays import outside_any_mesh
from jaxcca._core.devices import by_rows
from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca._core.progress import counter
from jaxcca._core.types import StrPath
from jaxcca.data.inputs import Stated, Views
from jaxcca.data.text.vocabulary import TextFeatures
from jaxcca.fitting import training
from jaxcca.fitting.fit import finished, open_checkpoint, require_model, require_no_training, solve, transforms_of
from jaxcca.fitting.planning import Recipe, Split, fit_transforms, held_out, monitor_of, plan, settled
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.solving import solve_rows
from jaxcca.linear._base import LinearModel, chosen_from, for_given
from jaxcca.selection import Monitor
from jaxcca.storage.checkpoint import Checkpoint
from jaxcca.storage.fingerprints import describe
from jaxcca.storage.migrations import earlier_run
from jaxcca.train.optimizer import Options
from jaxcca.transforms.transform import Transforms, apply

Grid = Mapping[str, Sequence[Any]]
Point = dict[str, Any]  # one value for each name of a grid

_OPTIONS = ("learning_rate", "seed", "batch_size", "epochs", "patience")  # of `fit`, that a grid may name
# Models that agree in these settings, and in their closed form, get the same transforms.
_TRANSFORM_SETTINGS = (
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
_MOST_POINTS = 10_000  # a larger grid would take days, and is more likely a slip
_MOST_AT_ONCE = 32  # runs, whose states are all in memory together
_SAVE_SECONDS = 30.0  # between saves. Saving every run after each epoch could take longer than the epoch
_FOLDER_NAME_LENGTH = 16  # hexadecimal digits, which are too many to collide


class Outcome(NamedTuple):
    """What came of one setting: its score, a function that finishes its fit, its best epoch, or its error."""

    score: float = math.nan
    fitted: Callable[[], Fitted] | None = None
    best_epoch: int | None = None
    error: str = ""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """The result of `sweep`.

    Attributes:
        table: A data frame with a row for each setting, in the grid's order.
        best: The fitted model with the highest score.
        best_settings: Its values from the grid.
    """

    table: Any
    best: Fitted
    best_settings: dict[str, Any]
    _outcomes: Sequence[Outcome]

    def fitted(self, row: int) -> Fitted:
        """Return the fitted model of any row of the table."""
        outcome = self._outcomes[row]
        if outcome.fitted is None:
            raise InputError(f"row {row} has no model: {outcome.error}")
        return outcome.fitted()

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
    require_model(model)
    model = for_given(model, given is not None)
    points = expand(model, grid, _OPTIONS)
    unknown = sorted(set(options) - {*_OPTIONS, "optimizer"})
    if unknown:
        raise InputError(f"sweep has no option {unknown[0]}; put the model's settings in the model or the grid")
    common = Options(validation, monitor, **options)
    source = Source(
        views,
        given,
        text=text,
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        shuffles_pairs=monitor == "retrieval",
    )
    earlier = None if checkpoint is None else earlier_run(checkpoint)
    if earlier:
        model = earlier.model(model)
        common = earlier.options(common)
        source = earlier.source(source)

    models = []
    run_options = []
    for point in points:
        of_model = {name: value for name, value in point.items() if name not in _OPTIONS}
        of_run = {name: value for name, value in point.items() if name in _OPTIONS}
        models.append(chosen_from(model.replace(**of_model), points))
        run_options.append(dataclasses.replace(common, **of_run))

    # All settings share their features, so these must suit any that has no embedding table.
    inputs = read_inputs(source, min(models, key=lambda candidate: candidate.traits.embeds_sparse))
    for candidate in models:
        candidate.validate()
        require_inputs(candidate, len(inputs.rows.views), model.needs_given)
    split = held_out(settled(models[0], inputs, common), inputs, common)
    sharding = by_rows(mesh, local=True)

    batches: Iterable[dict[int, Outcome]]
    if isinstance(model, LinearModel):
        require_no_training(model, run_options[0].of_training | {"checkpoint": checkpoint})
        batches = ({row: _solve(candidate, split, common)} for row, candidate in enumerate(models))
    else:
        if earlier:
            split = earlier.recipe(plan(models[0], inputs, common, split=split)).split
        pairs = zip(models, run_options, strict=True)
        recipes = [plan(candidate, inputs, of_run, split=split) for candidate, of_run in pairs]
        batches = _train_in_groups(recipes, sharding, checkpoint)
    outcomes: dict[int, Outcome] = {}
    with counter(progress, len(models), "settings") as advance:
        for batch in batches:
            outcomes |= batch
            advance(len(outcomes))
    return _conclude(points, [outcomes[row] for row in range(len(points))], score)


def expand(model: Model, grid: Grid | Sequence[Grid], options: Sequence[str] = ()) -> list[Point]:
    """Return every combination of a grid's values, in order. It may name the model's settings, and these `options`."""
    known = [*settings(model), *options]
    parts = [grid] if isinstance(grid, Mapping) else grid
    points: list[Point] = []
    for part in parts:
        for name, values in part.items():
            if name not in known:
                raise InputError(f"the grid names {name!r}, which is not a setting; use some of {', '.join(known)}")
            if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
                raise InputError(f"the grid has {name}: {values!r}; give a list of the values to try")
        require_count("the size of the grid", len(points) + math.prod(map(len, part.values())), most=_MOST_POINTS)
        points += [dict(zip(part, values, strict=True)) for values in itertools.product(*part.values())]
    if not points:
        raise InputError('the grid is empty; give one such as {"learning_rate": [1e-3, 1e-4]}')
    return points


def _conclude(points: list[Point], outcomes: list[Outcome], score: Callable[[Fitted], float] | None) -> Sweep:
    """Tabulate the outcomes, by the user's `score` if there is one, and fit the winner."""
    import pandas as pd  # slow to import

    if score:
        for row, outcome in enumerate(outcomes):
            if outcome.fitted:
                outcomes[row] = outcome._replace(score=float(score(outcome.fitted())))
    scores = [outcome.score for outcome in outcomes]
    if np.isnan(scores).all():
        raise InputError(f"no setting has a score; the first says: {outcomes[0].error or 'score= gave NaN'}")
    failed = [point for point, outcome in zip(points, outcomes, strict=True) if outcome.error]
    if failed:
        warn(f"{len(failed)} of {len(outcomes)} settings failed, first {failed[0]}; the table says why")

    results = pd.DataFrame(outcomes).drop(columns="fitted").dropna(axis=1, how="all")
    winner = selection.choose(scores)
    fit_winner = outcomes[winner].fitted
    assert fit_winner
    return Sweep(pd.DataFrame(points).join(results), fit_winner(), points[winner], outcomes)


def _solve(model: Any, split: Split, options: Options) -> Outcome:
    """Score a linear model on the held-out rows. It is fitted to all the rows only if someone asks for it."""
    assert split.held
    try:
        transforms = fit_transforms(model, split.seen)
        seen = apply(transforms, split.seen.rows)
        held = apply(transforms, split.held.rows)
        solution, _ = solve_rows(model, seen)
        score = selection.score_of(solution, model, seen, held, monitor_of(split.everything, options))
    except InputError as error:
        return Outcome(error=str(error))
    return Outcome(score, functools.partial(solve, model, split.everything, options))


def _train_in_groups(
    recipes: Sequence[Recipe], sharding: NamedSharding | None, folder: StrPath | None
) -> Iterator[dict[int, Outcome]]:
    """Train the recipes that share a program together, and yield each such group's outcomes by row."""
    groups: dict[Hashable, list[int]] = {}
    for row, recipe in enumerate(recipes):
        assert recipe.schedule
        # A model's tree structure holds its static settings.
        program = jax.tree.structure(recipe.model), recipe.schedule.batch_size, _transforms_key(recipe.model)
        groups.setdefault(program, []).append(row)

    known_transforms: dict[str, Transforms] = {}
    for group in groups.values():
        for start in range(0, len(group), _MOST_AT_ONCE):
            rows = group[start : start + _MOST_AT_ONCE]
            try:
                outcomes = _train_together([recipes[row] for row in rows], sharding, folder, known_transforms)
            except InputError as error:
                outcomes = [Outcome(error=str(error))] * len(rows)
            yield dict(zip(rows, outcomes, strict=True))


def _transforms_key(model: Model) -> str:
    """Return a text that two models share if they get the same transforms."""
    return repr((model.traits.closed_form, [settings(model).get(name) for name in _TRANSFORM_SETTINGS]))


def _train_together(
    recipes: Sequence[Recipe],
    sharding: NamedSharding | None,
    folder: StrPath | None,
    known_transforms: dict[str, Transforms],
) -> list[Outcome]:
    """Train recipes that share a program. Their transforms are added to the known ones, if they are new."""
    checkpoints = [None if folder is None else _open_subfolder(folder, recipe) for recipe in recipes]
    key = _transforms_key(recipes[0].model)
    if key not in known_transforms:
        known_transforms[key] = transforms_of(recipes[0], checkpoints[0])
    transforms = known_transforms[key]
    data = training.training_data(recipes[0], transforms, sharding)
    (last_runs,) = deque(training.epochs(recipes, checkpoints, transforms, data, _SAVE_SECONDS), maxlen=1)

    outcomes = []
    for recipe, run in zip(recipes, last_runs, strict=True):
        if run.error:
            outcomes.append(Outcome(error=str(run.error)))
        else:
            fitted = functools.partial(finished, recipe, transforms, run.ended())
            outcomes.append(Outcome(float(run.progress.tally.best_score), fitted, run.progress.history.best_epoch))
    return outcomes


def _open_subfolder(folder: StrPath, recipe: Recipe) -> Checkpoint:
    """Return one setting's checkpoint. Its subfolder is named by its values, so a grid can grow or change its order."""
    assert recipe.schedule
    values = describe(recipe.model), tuple(recipe.schedule._replace(optimizer=None))
    name = hashlib.sha256(repr(values).encode()).hexdigest()[:_FOLDER_NAME_LENGTH]
    checkpoint = open_checkpoint(Path(folder, name), recipe)
    return checkpoint if checkpoint.saved else checkpoint.from_earlier_sweep(folder)
