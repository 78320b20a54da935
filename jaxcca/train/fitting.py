"""`fit`: the one verb for every model."""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import optax
from jax.sharding import Mesh
from scipy import sparse

from jaxcca import devices, memory
from jaxcca.data.lines import StrPath
from jaxcca.data.stream import Stream
from jaxcca.data.text import TextFeatures
from jaxcca.errors import InputError, brief
from jaxcca.protocol import DeepModel, JointModel, LinearModel, Model
from jaxcca.scatter import Scatter
from jaxcca.train import planning
from jaxcca.train.deep import train_deep
from jaxcca.train.fitted import Fitted
from jaxcca.train.head import fit_heads
from jaxcca.train.inputs import Inputs
from jaxcca.train.streaming import solve_scatter, solve_stream, stored
from jaxcca.train.validation import Monitor


def fit(
    model: Model,
    views: Sequence[Any] | Stream,
    given: Any = None,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    optimizer: optax.GradientTransformation | None = None,
    learning_rate: float | None = None,
    validation: Sequence[Any] | float | None = None,
    monitor: Monitor | None = None,
    patience: int | None = None,
    checkpoint: StrPath | None = None,
    text: TextFeatures | None = None,
    progress: bool | None = None,
    mesh: Mesh | None = None,
) -> Fitted:
    """Fit a model to paired rows.

    Args:
        model: Such as `CCA(n_components=3)`.
        views: (x, y), or more for a model that takes them. Each is an array, a sparse matrix, a data frame
            or a list of sentences. For more rows than fit in memory, a `Stream` or memory-mapped arrays.
        given: Z, in any of those forms, for a partial model.
        epochs: With no `validation`, train this long on all rows. By default, hold out a tenth of the
            rows, at most 1,000, and stop when the score on them stops rising.
        batch_size: 256 by default for most models, or all rows if there are fewer.
        seed: Fixes the first parameters, the order of the batches and the held-out rows.
        optimizer: Any optax optimiser. The default is AdamW at `learning_rate`, 2e-3 by default, with
            the parameters averaged over the last steps.
        validation: Held-out (x, y), or (x, y, z) for a partial model; or a share of the rows to hold out.
        monitor: The validation score: "retrieval" by default for text and sparse views, else "correlation".
        patience: Stop after this many epochs with no better score. By default about 500 steps' worth.
        checkpoint: A folder to save to after each epoch. A run that finds its checkpoint there resumes.
        text: How sentences become features.
        progress: Report each epoch on standard error. By default, only in a terminal or notebook.
        mesh: Devices that split each batch. If it spans processes, each passes its own rows.

    Raises:
        InputError: The data or a setting cannot be used.
        DivergenceError: Training turned non-finite. The error holds the last good state and model.
    """
    require_model(model)
    options: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "optimizer": optimizer}
    options |= {"learning_rate": learning_rate, "monitor": monitor, "patience": patience}
    sharding = devices.by_rows(mesh)
    shared = devices.spans_processes(sharding)
    source = _as_stream(model, views, given, shared)

    if isinstance(model, LinearModel):
        require_no_training(model, options | {"validation": validation, "checkpoint": checkpoint})
        if source:
            return solve_stream(model, source, shared)
        inputs = Inputs.read(model, views, given, text)
        return solve(model, inputs.gathered() if shared else inputs)

    assert isinstance(model, DeepModel)
    holds_out = validation is not None or epochs is None
    if not holds_out and (monitor or patience):
        raise InputError("monitor and patience need held-out rows; pass validation=, or leave out epochs=")
    if source and holds_out and not isinstance(validation, tuple | list):
        raise InputError("rows on disk cannot be held out; pass epochs=, or other rows as validation=(x, y)")
    with stored(model, source) if source else contextlib.nullcontext(Inputs.read(model, views, given, text)) as own:
        inputs = own.gathered() if shared else own
        train, held = planning.split(inputs, validation, seed) if holds_out else (inputs, None)
        plan = planning.plan(model, train, seed=seed, **options)
        return train_deep(model, plan, inputs, train, held, checkpoint, progress, sharding)


def _as_stream(model: Model, views: Any, given: Any, shared: bool) -> Stream | None:
    """Memory-mapped arrays stream if a copy of them would not fit."""
    if isinstance(views, Stream):
        if given is not None:
            raise InputError("given= cannot go with a stream; make Z the last part of each chunk")
        return views
    arrays = [*views, *([] if given is None else [given])] if isinstance(views, tuple | list) else []
    size = sum(x.size for x in arrays if isinstance(x, np.ndarray)) * (1 if isinstance(model, JointModel) else 12)
    if shared:  # each process would get the rows of all
        size = np.sum(devices.from_every_process(np.array([[size]], np.float64)))
    if any(isinstance(x, np.memmap) for x in arrays) and size > memory.capacity() / 4:
        model.require_inputs(len(views), given is not None and not model.has_pivot)
        return Stream.from_arrays(*arrays)
    memory.require_memory(size, "working on these rows in memory", "pass memory-mapped arrays, or a jaxcca.Stream")
    return None


def require_model(model: Any) -> None:
    if isinstance(model, Fitted):
        raise InputError("this takes a model, which it fits itself, and got the result of fit; pass fitted.model")
    if not isinstance(model, LinearModel | DeepModel):
        raise InputError(f"{brief(model)} is not a model; pass one first, as in fit(CCA(n_components=2), (x, y))")
    model.validate()


def require_no_training(model: LinearModel, options: dict[str, Any]) -> None:
    if unused := [name for name, value in options.items() if value is not None]:
        raise InputError(f"{type(model).__name__} is solved in closed form; leave out {', '.join(unused)}")


def solve(model: LinearModel, inputs: Inputs) -> Fitted:
    tall = not any(sparse.issparse(x) or x.shape[1] > inputs.rows for x in inputs.matrices)
    if isinstance(model, JointModel) and tall and inputs.present is None:
        return solve_scatter(model, Scatter.of(inputs.matrices), inputs.schemas)
    fronts = inputs.fit_fronts(model)
    data = inputs.batch(fronts, np.float64)
    found = model.solve(data)
    heads = fit_heads(found, data, inputs.views)
    # Behind a front, the structure is not that of the user's columns.
    structure = {} if any(fronts[: inputs.n_views]) else found.structure or {}
    return Fitted(model, found.correlations, found.ranks, found.params, None, inputs.schemas, fronts, heads, structure)
