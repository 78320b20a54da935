"""Throughput of the main jobs on the default device, on synthetic data."""

import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import sparse

from jaxcca import caption, retrieval, scenes
from jaxcca._core.batch import Batch, Rows
from jaxcca._core.types import Params, Stats
from jaxcca._fit.fit import fit
from jaxcca._formulas.sparse_rows import pack
from jaxcca.deep.base import DeepModel
from jaxcca.deep.contrastive import Contrastive
from jaxcca.deep.dcca_noi import DCCANOI
from jaxcca.deep.dpcca import DPCCA
from jaxcca.deep.dpcca_online import OnlineDPCCA
from jaxcca.linear.canonical import CCA
from jaxcca.train.epoch import compiled_epoch
from jaxcca.train.optimizer import default_optimizer
from jaxcca.train.packed import Packed
from jaxcca.train.step import init


class Result(NamedTuple):
    """`share` is of the best matrix-product rate. `peak_gb` is the most memory in use up to this job.

    `times_bare` is a step's time over that of two bare networks, as the median over rounds.
    """

    job: str
    unit: str
    per_second: float
    first_call_extra_s: float
    share: float | None
    peak_gb: float | None
    times_bare: float | None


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
        f, g = self.outputs(params, batch)
        return jnp.square(f - g).mean(), stats


def product_rate(small: bool = False) -> float:
    """The best FLOP/s on a large float32 product, at the device's default precision."""
    size = 256 if small else 2048 if jax.default_backend() == "cpu" else 8192
    a = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32))
    return 2 * size**3 / min(_seconds(lambda: a @ a) for _ in range(8))


def measure(rate: float, small: bool = False) -> Iterator[Result]:
    """The jobs of a group take turns, so that a slow spell of the machine falls on all of them."""
    for group, rounds in ((_steps, 21), (_others, 5)):
        jobs = list(group(small))
        firsts, peaks = zip(*((_seconds(job.call), _peak()) for job in jobs), strict=True)
        times = np.array([[_seconds(job.call) for job in jobs] for _ in range(rounds)]).T
        for job, first, peak, own in zip(jobs, firsts, peaks, times, strict=True):
            seconds, ratio = float(np.median(own)), float(np.median(own / times[0])) if group is _steps else None
            share = job.flops and job.flops / seconds / rate
            yield Result(job.name, job.unit, job.units / seconds, max(first - seconds, 0), share, peak, ratio)


def _steps(small: bool) -> Iterator[Job]:
    on_cpu = jax.default_backend() == "cpu"
    widths, size, steps = ((16, 16, 4), 32, 4) if small else ((500, 500, 500, 500, 128), 256, 10 if on_cpu else 100)
    x, y, z = jax.device_put(np.random.default_rng(0).standard_normal((3, size * steps, widths[0]), np.float32))
    settings: Any = {"hidden": widths[1:-1], "activation": "tanh", "linear_start": False}
    models: dict[str, DeepModel] = {
        "bare networks": Bare(widths[-1], **settings),
        "dcca-noi step": DCCANOI(widths[-1], rho=0.75, **settings),
        "dpcca-a step": DPCCA(widths[-1], rho=0.75, variant="a", **settings),
        "dpcca-online step": OnlineDPCCA(widths[-1], rho=0.75, **settings),
        "dpcca-b step": DPCCA(widths[-1], rho=0.75, variant="b", **settings),
    }
    layers, optimizer = [2 * size * a * b for a, b in itertools.pairwise(widths)], optax.adam(1e-4)
    rows = jnp.arange(len(x)).reshape(steps, size)
    for name, model in models.items():
        data = Batch((x, x + y), z if model.needs_given else None)
        state = init(model, optimizer, jax.random.key(0), data)
        flops = steps * len(state.params) * (3 * sum(layers) - layers[0])
        yield Job(name, "steps", functools.partial(compiled_epoch(), model, optimizer, state, data, rows), steps, flops)


def sparse_steps(size: int, width: int, components: int, steps: int = 8) -> tuple[Job, Rows]:
    """Contrastive steps on tables, with their packing. Rows have up to 100 non-zeros, in columns as uneven as words."""
    rng, count = np.random.default_rng(0), size * steps
    columns = (width ** rng.random((2, 100 * count))).astype(np.int32) - 1
    places = np.arange(count, dtype=np.int32).repeat(100)
    rows = Rows(tuple(sparse.csr_array((np.ones(len(own), "f"), (places, own)), (count, width)) for own in columns))
    model, optimizer = Contrastive(components, tables=True), default_optimizer(steps_per_epoch=steps)
    states = [init(model, optimizer, jax.random.key(0), pack(rows.sample(size).batch))]

    def train() -> Any:
        for data, real in Packed(rows).segments(np.arange(count).reshape(steps, size), model.sparse_dropout):
            states[0], loss = compiled_epoch(in_place=True)(model, optimizer, states[0], data, real)
        return loss

    return Job("sparse step", "steps", train, steps), rows


def _others(small: bool) -> Iterator[Job]:
    rows, width, queries, candidates, count = (200, 8, 8, 100, 8) if small else (29_000, 500, 1000, 100_000, 256)
    yield sparse_steps(*((32, 100, 4) if small else (1024, 40_000, 256)))[0]
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, rows, width), np.float32)
    yield Job("linear fit", "rows", lambda: fit(CCA(width // 4), (x, y)), rows, rows * (2 * width) ** 2)
    vectors = rng.standard_normal((candidates, 128), np.float32)
    flops = 2 * queries * vectors.size
    yield Job("retrieval", "queries", lambda: retrieval.top_k(vectors[:queries], vectors, 10), queries, flops)
    settings = caption.Settings(n_components=32, **({"history": 0, "max_phrase": 2} if small else {}))  # type: ignore[arg-type]
    captioner, new = caption.train(*scenes.synthetic(300), settings), scenes.synthetic(count, seed=1).scenes
    yield Job("decoder", "proposals", lambda: captioner.decode(new), count * settings.chains * settings.steps)


def _seconds(call: Callable[[], Any]) -> float:
    begun = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - begun


def _peak() -> float | None:
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
