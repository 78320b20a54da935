"""The programs of the main jobs, compiled for a card by `cards.inspect`. Each function returns what it counts."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, PartitionSpec
from scipy import sparse

from jaxcca import retrieval, scenes, stats
from jaxcca._core import devices, platforms
from jaxcca._core.arrays import precise
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca.caption.search import search
from jaxcca.cli.throughput import jobs
from jaxcca.cli.throughput.cards import Facts, inspect
from jaxcca.cli.throughput.jobs import Sizes
from jaxcca.deep.base import DeepModel, Task
from jaxcca.deep.dpcca import DPCCA
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.linear._base import Solution
from jaxcca.linear._joint import Joint, cca_of_joint
from jaxcca.linear.functions import iterative_cca
from jaxcca.stats.scatter import Scatter
from jaxcca.train.loop import Stretch, run_epoch, run_epochs
from jaxcca.train.optimizer import Optimizer, default_optimizer
from jaxcca.train.step import State
from jaxcca.train.validation import Tally, Validation

_STEPS = 2  # the fewest that make a loop, so that the rows add little to the memory
_STEPS_IN_AN_EPOCH = 8  # of the default fit, which is enough rows to validate on


def step(name: str, sizes: Sizes, mesh: Mesh) -> Facts:
    """Compile a model's step as `fit` takes it, with the default optimiser. Several cards split the batch."""
    model = jobs.model_of(name, sizes)
    if not isinstance(model, DeepModel):
        raise InputError(f"{name} is solved in closed form, and has no step to compile; choose a deep model")
    optimizer = default_optimizer(partial=model.needs_given)
    state, data = jobs.shapes_of(model, optimizer, sizes, _STEPS)
    job = f"{name} step, {mesh.size} cards" if mesh.size > 1 else f"{name} step"
    return _epoch(job, mesh, model, optimizer, state, data, np.zeros((_STEPS, sizes.batch), np.int32))


def _epoch(job: str, mesh: Mesh, model: DeepModel, optimizer: Optimizer, state: State, data: Batch, rows: Any) -> Facts:
    """Compile an epoch whose batches are these steps × batch row numbers, and count one of its steps."""
    sharding = devices.by_rows(mesh) if mesh.size > 1 else None

    def epoch(model: DeepModel, state: State, data: Batch, rows: jax.Array) -> tuple[State, jax.Array]:
        return run_epoch(model, optimizer, state, data, rows, sharding)

    return inspect(job, mesh, epoch, model, state, data, rows, donated=1)


def training(mesh: Mesh) -> Iterator[Facts]:
    """Compile the whole program of a default `DPCCA(4)` of tables, and count one of its epochs and one of its steps."""
    model = DPCCA(4).settle(Task())
    optimizer = default_optimizer(partial=True)
    sizes = Sizes(columns=32)
    state, data = jobs.shapes_of(model, optimizer, sizes, steps=_STEPS_IN_AN_EPOCH)
    validation = Validation(data, data, None, _STEPS_IN_AN_EPOCH * sizes.batch, "correlation")
    batches = np.zeros((_STEPS, _STEPS_IN_AN_EPOCH, sizes.batch), np.int32)
    limit = np.int32(_STEPS)

    def epochs(model: DeepModel, *arguments: Any) -> Stretch:
        return run_epochs(model, optimizer, *arguments)

    arguments = model, (state, state.params, Tally().for_program()), data, validation, batches, limit, limit
    yield inspect("default fit, an epoch", mesh, epochs, *arguments)
    yield inspect("default fit, a step", mesh, epochs, *arguments, loops=2)


def statistics(mesh: Mesh) -> Iterator[Facts]:
    """Compile the statistics of rows that the cards split: on automatic axes, on explicit ones, and by `shard_map`."""
    by_rows = PartitionSpec("rows")
    explicit = mesh.update(axis_types=(AxisType.Explicit,))
    rows = jax.ShapeDtypeStruct((4096, 500), np.float32)

    def conditional_moments(x: jax.Array, axis_name: str | None = None) -> stats.Conditional:
        return stats.condition(stats.moments(x, axis_name=axis_name), given=slice(400, None), ridge=1e-4)

    functions: dict[str, Any] = {
        "covariance": lambda x, **axis: stats.covariance(x, jnp.tanh(x), **axis),
        "correlation": lambda x, **axis: stats.correlation(x, jnp.tanh(x), **axis),
        "conditional moments": conditional_moments,
    }
    for name, function in functions.items():
        mapped = functools.partial(function, axis_name="rows")
        mapped = jax.shard_map(mapped, mesh=mesh, in_specs=by_rows, out_specs=PartitionSpec())
        forms = {"automatic": (mesh, function), "explicit": (explicit, function), "`shard_map`": (mesh, mapped)}
        for form, (form_mesh, program) in forms.items():
            yield inspect(f"{name}, {form}, {mesh.size} cards", form_mesh, program, rows, loops=0, layout=by_rows)


def other_jobs(mesh: Mesh) -> Iterator[Facts]:
    """Compile every job but the dense steps."""
    for job in (_sparse_step, _linear_fit, _iterative_solver, _search, _decoder):
        with platforms.assumed(platforms.GPU):
            facts = job(mesh)
        yield facts
    yield from training(mesh)


def _sparse_step(mesh: Mesh) -> Facts:
    """Compile a step on embedding tables."""
    model, optimizer, state, feed, batches = jobs.SparseTraining.of()
    data, rows = next(feed.segments(batches, model.sparse_dropout))
    return _epoch("sparse step", mesh, model, optimizer, state, data, rows)


def _linear_fit(mesh: Mesh) -> Facts:
    """Compile the moments and the solve of a linear CCA, in float64."""

    @precise
    def solve(x: jax.Array, y: jax.Array) -> Solution:
        scatter = Scatter.of(Batch((x, y)))
        return cca_of_joint(Joint.from_moments(scatter.standardized(), scatter.columns, scatter.size), count=10)

    with jax.enable_x64(True):
        rows = jax.ShapeDtypeStruct((1_000_000, 500), np.float32)
        return inspect("linear fit", mesh, solve, rows, rows, loops=0)


def _iterative_solver(mesh: Mesh) -> Facts:
    """Compile one round of passes over sparse views, with the small problem in float64."""
    rng = np.random.default_rng(0)
    widths = 20_000, 200_000
    views = [sparse.random_array((10_000, p), density=100 / p, format="csr", dtype=np.float32, rng=rng) for p in widths]
    packed = [SparseRows.for_training(x, x.nnz, x.shape[1]) for x in views]
    with jax.enable_x64(True):
        return inspect("iterative solver, a round", mesh, lambda *views: iterative_cca(views, 10, 1.0), *packed)


def _search(mesh: Mesh) -> Facts:
    """Compile a search of a million candidates."""
    vectors = (jax.ShapeDtypeStruct((count, 128), np.float32) for count in (1024, 1_000_000))
    top_ten = functools.partial(retrieval.best, penalty=None, k=10, method="cosine")
    return inspect("retrieval", mesh, top_ten, *vectors, loops=0)


def _decoder(mesh: Mesh) -> Facts:
    """Compile the sampler of captions, and count one of its proposals."""
    with platforms.assumed(platforms.CPU):
        captioner = jobs.small_captioner()
    shared, rows = captioner._arguments(scenes.synthetic(1024, seed=1).scenes, seed=0)
    options: Any = {"start": "best", "proposal": "backoff", "n_best": 1, "trace": False}
    decode = functools.partial(search, chains=captioner.settings.chains, **options)
    return inspect("decoder", mesh, decode, *shared, *rows)
