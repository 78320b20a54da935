"""Throughput on the default device."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcca._core import device_memory, platforms
from jaxcca.cli.throughput import jobs
from jaxcca.cli.throughput.jobs import Job, Sizes
from jaxcca.deep.base import DeepModel
from jaxcca.linear.canonical import CCA

_SECONDS = 30  # for the rounds of one group of jobs, if they are slow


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


def product_rate(dtype: str = "float32", small: bool = False) -> float:
    """The best FLOP/s on a large product, at the device's default precision."""
    size = 256 if small else 8192 if platforms.current().is_accelerator else 2048
    a = jnp.asarray(np.random.default_rng(0).standard_normal((size, size), np.float32), dtype)
    return 2 * size**3 / min(_seconds(lambda: a @ a) for _ in range(8))


def of_models(names: Sequence[str], sizes: Sizes, rate: float) -> Iterator[Result]:
    """A step of each deep model, beside bare networks; and a fit of `sizes.batch` rows by each of the others."""
    models = {name: jobs.model_of(name, sizes) for name in (jobs.BARE, *names)}
    most = 100 if platforms.current().is_accelerator else 10
    flops = (
        12 * sizes.batch * sizes.width * (max(sizes.inputs) + max(sizes.depth - 1, 0) * sizes.width + sizes.components)
    )
    count = int(np.clip(rate / flops, 1, most))  # a round of at most a second or so
    deep = {name: model for name, model in models.items() if isinstance(model, DeepModel)}
    if len(deep) > 1:
        with device_memory.naming_exhaustion("a step of these sizes", "use a smaller --batch or --width"):
            yield from _in_turns([jobs.steps(*pair, sizes, count) for pair in deep.items()], rate, rounds=21)
    fits = [jobs.closed_form(*pair, sizes.batch, sizes.inputs) for pair in models.items() if pair[0] not in deep]
    yield from _in_turns(fits, rate, rounds=5) if fits else ()


def of_other_jobs(rate: float, small: bool) -> Iterator[Result]:
    rows, columns, queries, candidates, inputs = (200, 8, 8, 100, 8) if small else (29_000, 500, 1000, 100_000, 256)
    group = [
        (jobs.SparseTraining.of(32, 100, 4) if small else jobs.SparseTraining.of()).job(),
        jobs.closed_form("linear", CCA(columns // 4), rows, (columns,) * 3),
        jobs.search(queries, candidates),
        jobs.decoder(jobs.small_captioner(**{"history": 0, "max_phrase": 2} if small else {}), inputs),
    ]
    with jax.default_matmul_precision("highest"):  # these jobs do not round to TF32
        rate = max(product_rate(small=small), 0 if platforms.current().is_accelerator else rate)
    yield from _in_turns(group, rate, rounds=5)


def _in_turns(group: Sequence[Job], rate: float, rounds: int) -> Iterator[Result]:
    """So that a slow spell of the machine falls on all of them."""
    firsts, peaks = zip(*((_seconds(job.call), _peak()) for job in group), strict=True)
    each: list[list[float]] = []
    while len(each) < 3 or (len(each) < rounds and np.sum(each) < _SECONDS):
        each.append([_seconds(job.call) for job in group])
    bare = np.transpose(each)[0] if group[0].name == jobs.BARE else None
    for job, first, peak, times in zip(group, firsts, peaks, np.transpose(each), strict=True):
        seconds, ratio = float(np.median(times)), None if bare is None else float(np.median(times / bare))
        share = job.flops and job.flops / seconds / rate
        yield Result(job.name, job.unit, job.units / seconds, max(first - seconds, 0), share, peak, ratio)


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
