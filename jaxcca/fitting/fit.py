"""`fit`: the one verb for every model.

Its stages are these, each in a file of this package:

1. `reading` turns what the user passed into matrices.
2. `planning` fills in the defaults, holds rows out, and fits the transforms.
3. `training` trains the networks, if the model has any.
4. `solving` fits the last linear stage, and sees that Z has gone.

A linear model of a stream has no rows in memory to plan with, and `streaming` solves it as the chunks arrive.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding

from jaxcca._core import devices
from jaxcca._core.arrays import outside_any_mesh
from jaxcca._core.blocks import blas_threads_for
from jaxcca._core.errors import InputError, brief
from jaxcca._core.model import Model
from jaxcca._core.types import StrPath
from jaxcca.confounds.adjusting import with_terms_of
from jaxcca.data.inputs import Inputs, Stated, Views
from jaxcca.data.streams.stream import Stream
from jaxcca.data.tables.missing import Missing
from jaxcca.data.tables.preparation import Prepare
from jaxcca.data.text.vocabulary import TextFeatures
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.planning import NOT_HELD_OUT, Recipe, is_solved_directly, plan, shared_transforms
from jaxcca.fitting.reading import Source, as_stream, read_for_training, read_inputs
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.solving import conclude, too_few_rows
from jaxcca.fitting.streaming import solve_stream
from jaxcca.fitting.training import train
from jaxcca.inference import assessing
from jaxcca.linear._base import LinearModel, for_given
from jaxcca.selection import Monitor
from jaxcca.storage.checkpoint import Checkpoint
from jaxcca.storage.migrations import earlier_run
from jaxcca.train.loop import Run
from jaxcca.train.optimizer import Optimizer, Options
from jaxcca.train.runs import Epoch
from jaxcca.transforms.transform import Transforms


@outside_any_mesh
def fit(
    model: Model,
    views: Views | Stream,
    given: Any = None,
    *,
    epochs: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    seed: int | jax.Array = 0,
    optimizer: Optimizer = None,
    learning_rate: float | None = None,
    validation: Sequence[Any] | float | None = None,
    monitor: Monitor | None = None,
    patience: int | None = None,
    checkpoint: StrPath | None = None,
    text: TextFeatures | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
    start: Fitted | None = None,
    callback: Callable[[Epoch], Any] | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    missing: Missing = "error",
    dependence: Stated = None,
    prepare: Prepare = None,
) -> Fitted:
    """Fit a model to paired rows.

    Args:
        model: Such as `CCA(n_components=3)`.
        views: (x, y), or more for a model that takes them. Each is an array, a sparse matrix, a data frame,
            an AnnData or a list of sentences. JAX arrays stay on their accelerator. A deep model takes rows of any
            shape, such as images. For more rows than fit in memory, pass a `Stream`, memory-mapped arrays or backed
            AnnData. A dict names the views. A frame's columns of words or categories are labels, with an indicator
            for each level.
        given: Z, in any of those forms, for a partial model.
        epochs: With no `validation`, train this long on all rows. By default, hold out a tenth of the
            rows, at most 1,000, and stop when the score on them stops rising. `DPCCA` of tables holds out a fifth, and
            if it is `distinct` up to 3,000.
        steps: The same bound, in batches. A `Stream` may then be endless, and each 100 steps count as an epoch.
        batch_size: 256 by default for most models and up to 2,048 with tables, or all rows if there are fewer.
        seed: Fixes the first parameters, the order of the batches and the held-out rows. An integer or a JAX key.
        optimizer: Any optax optimiser. By default `jaxcca.default_optimizer`.
        learning_rate: That of the default optimiser; 2e-3 for most models.
        validation: Held-out (x, y), or (x, y, z) for a partial model; or a share of the rows to hold out.
        monitor: The validation score: "retrieval" by default for text and sparse views, else "correlation".
        patience: Stop after this many epochs with no better score. By default, after about 250 steps with no
            gain over the noise of the score.
        checkpoint: A folder to save to after each epoch. A run that finds its checkpoint there resumes.
        text: How sentences become features.
        progress: Report each epoch on standard error. By default, only in a terminal or notebook.
        mesh: Devices that split each batch. If it spans processes, each passes its own rows.
        start: A fitted deep model to go on from. Its networks, vocabularies and scaling are kept, and the
            optimiser starts afresh.
        callback: Called after each epoch with a record of `epoch`, `loss`, `score`, `best_epoch`, `state` and
            `metrics`. If it returns True, training stops.
        sample_weight: A weight for each row, such as a survey's. In the fit, one of weight 2 counts twice; in intervals
            and tests, each row is one observation. Weights whose mean is below 1 are scaled up to that. A deep model
            draws its batches in proportion.
        groups: A label for each row, such as a subject or a sampling unit; by default a frame's index, if that repeats.
            Rows with one label are held out together, and count as one. For retrieval, which is with text, with
            `monitor="retrieval"` or by a model such as `Contrastive`, those that you pass describe the same thing: in
            each epoch a deep model pairs their views afresh, and they are never each other's negatives.
        blocks: A label for each row, such as a survey's stratum; or several columns of them. Each block is spread
            over the folds. To remove the blocks' means from the fit, put them in Z.
        coordinates: Rows × axes, if the rows are places. Regions of the map are then held out whole.
        missing: For a missing cell: "error"; "drop" its row from every input; or fill in its column's "mean", as
            `transform` then does too. Z is never filled in. A view's column with no values is left out, with a warning.
        dependence: "independent", or a "series" in the order of the rows. By default, one test of the rows tells.
        prepare: What to do to each view first, or one way for all: "counts" scales each row to the median total and
            takes log(1 + x); "log" only takes that; "ranks" ranks each column, from 0 to 1; None does nothing. The
            model keeps what it learned for that, so later rows are passed raw. `predict` gives prepared values.

    Returns:
        The fitted model.

    Raises:
        InputError: The data or a setting cannot be used; or Z stays in, and then it holds the `fitted` model.
        DivergenceError: Training turned non-finite. The error holds the last good state and model.
    """
    require_model(model)
    sharding = devices.by_rows(mesh)
    options = Options(validation, monitor, seed, epochs, batch_size, optimizer, learning_rate, patience, steps)  # type: ignore[arg-type]
    source = Source(
        views=views,
        given=given,
        text=text,
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        missing=missing,
        prepare=prepare,
        shared=devices.spans_processes(sharding),
        shuffles_pairs=monitor == "retrieval",
    )

    earlier = None
    if isinstance(model, LinearModel):
        model = for_given(model, given is not None)
        unused: dict[str, Any] = {"monitor": monitor, "checkpoint": checkpoint, "start": start, "callback": callback}
        if is_solved_directly(model):
            unused["validation"] = validation
        require_no_training(model, options.of_training | unused)
        stream = as_stream(source, model)
        if stream is not None:
            return assessing.of_stream(*solve_stream(model, stream, source.shared, dependence), options.seed)
        inputs = read_inputs(source, model)
    else:
        _require_training_options(views, options, start, callback)
        if checkpoint is not None:
            earlier = earlier_run(checkpoint)
        if earlier is not None:  # a run that an earlier release began keeps that release's defaults
            model = earlier.model(model)
            source = earlier.source(source)
            options = earlier.options(options)
        inputs = read_for_training(source, model, start.schemas if start else None, by_steps=steps is not None)

    with blas_threads_for(inputs.rows):
        recipe = plan(model, inputs, options, start)
        if earlier is not None:
            recipe = earlier.recipe(recipe)
        folder = None if checkpoint is None else open_checkpoint(checkpoint, recipe)
        transforms, run = _transform_and_train(recipe, folder, callback, progress, sharding)
        return finished(recipe, transforms, run)


def solve(model: LinearModel, inputs: Inputs, options: Options) -> Fitted:
    """Fit a model in closed form to inputs that have been read already."""
    recipe = plan(model, inputs, options)
    return finished(recipe, transforms_of(recipe), None)


def _transform_and_train(
    recipe: Recipe,
    checkpoint: Checkpoint | None = None,
    callback: Callable[[Epoch], Any] | None = None,
    progress: bool | None = False,
    sharding: NamedSharding | None = None,
) -> tuple[Transforms, Run | None]:
    """Return the transforms, and the training run if the model has networks that are worth training."""
    transforms = transforms_of(recipe, checkpoint)
    is_resumed = checkpoint is not None and checkpoint.saved
    if recipe.schedule is None or (too_few_rows(recipe, transforms) and not is_resumed):
        return transforms, None
    return transforms, train(recipe, transforms, checkpoint, callback, progress, sharding)


def transforms_of(recipe: Recipe, checkpoint: Checkpoint | None = None) -> Transforms:
    """Return the transforms that a checkpoint holds, or else new ones."""
    if checkpoint is not None and checkpoint.saved:
        return checkpoint.transforms
    return shared_transforms(recipe)


def finished(recipe: Recipe, transforms: Transforms, run: Run | None) -> Fitted:
    """Return the fitted model, with what its summary will need to find the held-out correlations."""
    fitted, trial = conclude(recipe, transforms, run)
    model, split, _, start, _, options = recipe
    if is_solved_directly(model):
        refit = functools.partial(_refit, with_terms_of(fitted, model), options, None)
        return assessing.by_folds(fitted, split.everything, refit, options.seed)
    refit = functools.partial(_refit, model, options, start)
    return assessing.of_training(fitted, trial, split, refit, options.seed)


def _refit(model: Model, options: Options, start: Fitted | None, inputs: Inputs) -> Fitted:
    """Fit the model to the rows of one fold, in silence."""
    recipe = plan(model, inputs, options, start)
    transforms, run = _transform_and_train(recipe)
    fitted, _ = conclude(recipe, transforms, run)
    return fitted


def open_checkpoint(path: StrPath, recipe: Recipe) -> Checkpoint:
    """Return the checkpoint of this recipe's run. If the folder holds another run's, raise `InputError`."""
    assert recipe.schedule
    first_params = None if recipe.start is None else recipe.start.params
    return Checkpoint.of(path, recipe.model, recipe.schedule, recipe.split.seen, recipe.split.held, first_params)


def _require_training_options(views: Views | Stream, options: Options, start: Any, callback: Any) -> None:
    """Check a deep model's options before its rows are read, which for a stream may take long or never end."""
    if callback is not None and not callable(callback):
        raise InputError(f"callback={brief(callback)} cannot be called; pass a function of one record, such as print")
    if start is not None and not (isinstance(start, Fitted) and isinstance(start.model, DeepModel)):
        raise InputError("start is not a fitted deep model; pass one, or for a start from CCA set linear_start=True")
    has_validation_rows = isinstance(options.validation, tuple | list)
    if isinstance(views, Stream) and not has_validation_rows and not options.is_bounded:
        raise InputError(NOT_HELD_OUT)


def require_model(model: Any) -> None:
    """Raise `InputError` unless this is a model that has not been fitted, with valid settings."""
    if isinstance(model, Fitted):
        raise InputError("this takes a model, which it fits itself, and got the result of fit; pass fitted.model")
    if not isinstance(model, LinearModel | DeepModel):
        raise InputError(f"{brief(model)} is not a model; pass one first, as in fit(CCA(n_components=2), (x, y))")
    model.validate()


def require_no_training(model: LinearModel, chosen: dict[str, Any]) -> None:
    """Raise `InputError` if any of these options of training was passed for a model in closed form."""
    unused = [name for name, value in chosen.items() if value is not None]
    if unused:
        raise InputError(f"{type(model).__name__} is solved in closed form; leave out {', '.join(unused)}")
