"""The jobs that `jaxcca bench` measures, on synthetic data of any size: training steps, fits, search and decoding."""

import dataclasses
import math
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import sparse

from jaxcca import caption, retrieval, scenes
from jaxcca._core import memory
from jaxcca._core.batch import Batch
from jaxcca._core.errors import Count, InputError, Whole, require_count, require_fields
from jaxcca._core.model import Model
from jaxcca._core.types import Params, Stats
from jaxcca.deep.base import DeepModel, Task
from jaxcca.deep.contrastive import Contrastive
from jaxcca.deep.noi import NOIModel
from jaxcca.encoders.sparse_rows import pack
from jaxcca.fitting.fit import fit
from jaxcca.fitting.zoo import lookup
from jaxcca.train.batches import Feed, in_memory
from jaxcca.train.loop import compiled_epoch
from jaxcca.train.optimizer import Optimizer, default_optimizer
from jaxcca.train.step import State, by_path, first_state, init, require_usable

BARE = "bare networks"
USUAL_MODELS = ("dcca-noi", "dpcca-a", "dpcca-online", "dpcca-b")
ADAM = optax.adam(1e-4)
_PAPERS_RHO = 0.75  # the memory of NOI's running covariances
_WORDS_IN_A_ROW = 100  # of a sparse view, about as many as a sentence has features
_VECTOR_WIDTH = 128  # of the candidates of a search, as the paper's networks give


@dataclasses.dataclass(frozen=True)
class Sizes:
    """The sizes of a step, by default the DPCCA paper's. The networks have `depth` tanh layers of `width`.

    `columns` is the width of every input, or those of x, y and Z in turn. Without its own, Z has that of y.
    """

    batch: Count = 256
    width: Count = 500
    components: Count = 128
    columns: int | tuple[int, ...] = 500
    dtype: Literal["float32", "bfloat16"] = "float32"
    depth: Whole = 3

    def __post_init__(self) -> None:
        require_fields(self)
        require_count("the number of widths in --columns", np.size(self.columns), 1, 3)
        for width in self.inputs:
            require_count("columns", width)

    @property
    def inputs(self) -> tuple[int, ...]:
        """The widths of x, y and Z."""
        widths = self.columns if isinstance(self.columns, tuple) else (self.columns,)
        return widths + widths[-1:] * (3 - len(widths))


class Job(NamedTuple):
    """A call that does some `units` of work, with `flops` of arithmetic that nothing could avoid."""

    name: str
    unit: str
    call: Callable[[], Any]
    units: int
    flops: float | None = None


class Bare(DeepModel):
    """The networks' gradient and update with no statistics: the floor under a step."""

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return the mean squared difference of the two networks' outputs."""
        f, g = self.outputs(params, batch)
        return jnp.square(f - g).mean(), stats


def model_of(name: str, sizes: Sizes) -> Model:
    """Build a model by its name in the zoo, or by its import path. One that is built already keeps its settings."""
    cls: Any = Bare
    fixed: dict[str, Any] = {}
    if "." in name or ":" in name:
        cls = _import_model(name)
    elif name != BARE:
        cls, _, fixed = lookup(name)
    if isinstance(cls, Model):
        return cls.settle(Task()) if isinstance(cls, DeepModel) else cls
    if not issubclass(cls, DeepModel):
        return cls(sizes.components, **fixed)
    model = cls(sizes.components, (sizes.width,) * sizes.depth, "tanh", linear_start=False, dtype=sizes.dtype, **fixed)
    if isinstance(model, NOIModel):
        model = model.replace(rho=_PAPERS_RHO)
    return model.settle(Task())


def _import_model(path: str) -> Model | type[Model]:
    """Return the model or the class of models that module:name stands for."""
    sys.path.append("")  # the user's own file is most likely in the working folder
    try:
        model = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"cannot import {path}: {error}; give a path such as my_module:MyModel") from error
    finally:
        sys.path.remove("")
    cls = model if isinstance(model, type) else type(model)
    if not issubclass(cls, Model):
        raise InputError(f"{path} is not a model; name a subclass of jaxcca.DeepModel, or an instance of one")
    return model


def batch_of(model: Model, x: Any, y: Any, z: Any) -> Batch:
    """Return the inputs as this model takes them: with Z as a third view, as a confound, or not at all."""
    if model.traits.given_as == "view":
        return Batch((x, y, z))
    return Batch((x, y), z if model.needs_given else None)


def shapes_of(model: DeepModel, optimizer: Optimizer, sizes: Sizes, steps: int) -> tuple[State, Batch]:
    """Return the shapes of the state, and of the rows for this many steps. Refuse sizes that cannot train."""
    inputs = (jax.ShapeDtypeStruct((steps * sizes.batch, width), np.float32) for width in sizes.inputs)
    data = batch_of(model, *inputs)
    require_usable(model, data)
    state = jax.eval_shape(lambda batch: first_state(model, optimizer, jax.random.PRNGKey(0), batch), data)
    model.require_batch_size(sizes.batch, state.stats)
    return state, data


def step_flops(params: Params, batch: int) -> int:
    """Count the arithmetic of each layer's product and its two gradients. A first layer needs none for its input."""
    flops = 0
    for path, kernel in by_path(params).items():
        if path.endswith("kernel"):
            products = 2 if "Dense_0" in path else 3
            flops += products * 2 * batch * math.prod(kernel.shape)
    return flops


def _draw(rows: int, widths: tuple[int, ...]) -> tuple[np.ndarray, ...]:
    """Draw x, y and Z, of which the first two are correlated."""
    rng = np.random.default_rng(0)
    shared = min(widths[:2])
    x, y, z = (rng.standard_normal((rows, width), np.float32) for width in widths)
    y[:, :shared] += x[:, :shared]
    return x, y, z


def _epochs(model: DeepModel, optimizer: Optimizer, state: State, feed: Feed, batches: np.ndarray) -> Callable[[], Any]:
    """Return a function that trains for one more epoch at each call."""

    def train() -> Array:
        nonlocal state
        for data, rows in feed.segments(batches, model.sparse_dropout):
            state, loss = compiled_epoch(tables=bool(model.tables))(model, optimizer, state, data, rows)
        return loss

    return train


def steps(name: str, model: DeepModel, sizes: Sizes, count: int) -> Job:
    """Return the job of taking this many training steps, on rows that are on the device already."""
    shapes, rows = shapes_of(model, ADAM, sizes, count)
    size = 2 * memory.size_of((shapes, rows))
    memory.require_on_device(size, f"these {name} steps", "use a smaller --batch or --width")
    data = jax.device_put(batch_of(model, *_draw(count * sizes.batch, sizes.inputs)))
    feed = in_memory(data)
    state = init(model, ADAM, jax.random.PRNGKey(0), data)
    batches = np.arange(count * sizes.batch).reshape(count, -1)
    flops = count * step_flops(shapes.params, sizes.batch)
    job = name if name == BARE else f"{name} step"
    return Job(job, "steps", _epochs(model, ADAM, state, feed, batches), count, flops)


class SparseTraining(NamedTuple):
    """Contrastive steps on embedding tables. Rows have up to 100 non-zeros, in columns as uneven as words."""

    model: DeepModel
    optimizer: Optimizer
    state: State
    feed: Feed
    batches: np.ndarray

    @classmethod
    def of(cls, batch: int = 1024, columns: int = 40_000, components: int = 256, count: int = 8) -> "SparseTraining":
        """Draw the rows of `count` batches, and start the model."""
        size = batch * count
        row_numbers = np.arange(size, dtype=np.int32).repeat(_WORDS_IN_A_ROW)
        ones = np.ones(len(row_numbers), np.float32)
        exponents = np.random.default_rng(0).random((2, len(row_numbers)))
        words_by_view = (columns**exponents).astype(np.int32) - 1  # by Zipf's law
        rows = Batch(tuple(sparse.csr_array((ones, (row_numbers, words)), (size, columns)) for words in words_by_view))
        model = Contrastive(components).settle(Task(sparse_columns=columns))
        optimizer = default_optimizer(steps_per_epoch=count)
        state = init(model, optimizer, jax.random.PRNGKey(0), pack(rows.sample(batch).unweighted))
        return cls(model, optimizer, state, in_memory(rows), np.arange(size).reshape(count, batch))

    def job(self) -> Job:
        """Return the job of one epoch, which includes packing the batches."""
        return Job("sparse step", "steps", _epochs(*self), len(self.batches))


def closed_form(name: str, model: Model, rows: int, widths: tuple[int, ...]) -> Job:
    """Return the job of a whole fit. Only for plain CCA of tall data is the least arithmetic known."""
    memory.require_on_device(8 * rows * sum(widths), f"these {rows:,} rows", "use a smaller --batch or --columns")
    data = batch_of(model, *_draw(rows, widths))
    columns = sum(widths[:2])
    flops = rows * columns**2 if name in ("linear", "cca") and rows > columns else None
    return Job(f"{name} fit", "rows", lambda: fit(model, data.views, data.given), rows, flops)


def search(queries: int, candidates: int) -> Job:
    """Return the job of finding each query's ten best candidates."""
    vectors = np.random.default_rng(0).standard_normal((candidates, _VECTOR_WIDTH), np.float32)
    flops = 2 * queries * vectors.size
    return Job("retrieval", "queries", lambda: retrieval.top_k(vectors[:queries], vectors, 10), queries, flops)


def small_captioner(**settings: Any) -> caption.Captioner:
    """Train a captioner on a few synthetic scenes."""
    return caption.train(*scenes.synthetic(300), caption.Settings(n_components=32, **settings))


def decoder(captioner: caption.Captioner, count: int) -> Job:
    """Return the job of captioning this many new scenes."""
    new_scenes = scenes.synthetic(count, seed=1).scenes
    proposals = count * captioner.settings.chains * captioner.settings.steps
    return Job("decoder", "proposals", lambda: captioner.decode(new_scenes), proposals)
