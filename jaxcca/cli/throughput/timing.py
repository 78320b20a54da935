"""Timing the jobs of `jobs` on the default device, against the best rate of a plain matrix product."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxcca._core import memory, platforms
from jaxcca.cli.throughput import jobs
from jaxcca.cli.throughput.jobs import Job, Sizes
from jaxcca.deep.base import DeepModel
from jaxcca.linear.canonical import CCA

_BUDGET_SECONDS = 30  # for the rounds of one group of jobs, if they are slow
_FEWEST_ROUNDS = 3  # that have a median
_STEP_ROUNDS = 21  # steps are quick, and their ratio to the bare networks' must be steady
_OTHER_ROUNDS = 5
_PRODUCT_ROUNDS = 8  # of which the best counts
# The sides of a matrix whose product keeps the device busy, and the most steps that one call needs to hide its cost.
_CPU_SIDE, _ACCELERATOR_SIDE, _SMALL_SIDE = 2048, 8192, 256
_CPU_STEPS, _ACCELERATOR_STEPS = 10, 100
_FLOPS_PER_WEIGHT = 12  # for a row: two networks, three products for each layer, and a multiplication and an addition


class Result(NamedTuple):
    """The figures of one job.

    Attributes:
        first_call_extra_s: How much longer the first call took, which is mostly compiling.
        share: Of the best rate of a matrix product.
        peak_gb: The most memory in use up to this job.
        times_bare: A step's time over that of two bare networks, as the median over rounds.
    """

    job: str
    unit: str
    per_second: float
    first_call_extra_s: float
    share: float | None
    peak_gb: float | None
    times_bare: float | None


def product_rate(dtype: str = "float32", small: bool = False) -> float:
    """Return the best FLOP/s of a large product, at the device's default precision."""
    side = _ACCELERATOR_SIDE if platforms.current().is_accelerator else _CPU_SIDE
    if small:
        side = _SMALL_SIDE
    a = jnp.asarray(np.random.default_rng(0).standard_normal((side, side), np.float32), dtype)
    return 2 * side**3 / min(_seconds(lambda: a @ a) for _ in range(_PRODUCT_ROUNDS))


def time_models(names: Sequence[str], sizes: Sizes, rate: float) -> list[Result]:
    """Time a step of each deep model beside bare networks, and a fit of `sizes.batch` rows by each of the others."""
    models = {name: jobs.model_of(name, sizes) for name in (jobs.BARE, *names)}
    deep = {name: model for name, model in models.items() if isinstance(model, DeepModel)}
    results = []
    if len(deep) > 1:  # the bare networks are always among them
        count = _steps_in_a_round(sizes, rate)
        with memory.naming_exhaustion("a step of these sizes", "use a smaller --batch or --width"):
            steps = [jobs.steps(name, model, sizes, count) for name, model in deep.items()]
            results += _time_in_turns(steps, rate, _STEP_ROUNDS)
    fits = [
        jobs.closed_form(name, model, sizes.batch, sizes.inputs) for name, model in models.items() if name not in deep
    ]
    if fits:
        results += _time_in_turns(fits, rate, _OTHER_ROUNDS)
    return results


def _steps_in_a_round(sizes: Sizes, rate: float) -> int:
    """Return a number of steps that takes at most a second or so."""
    weights = sizes.width * (max(sizes.inputs) + max(sizes.depth - 1, 0) * sizes.width + sizes.components)
    most = _ACCELERATOR_STEPS if platforms.current().is_accelerator else _CPU_STEPS
    return int(np.clip(rate / (_FLOPS_PER_WEIGHT * sizes.batch * weights), 1, most))


def time_other_jobs(rate: float, small: bool) -> list[Result]:
    """Time the sparse step, a linear fit, retrieval and the decoder."""
    if small:
        group = [
            jobs.SparseTraining.of(batch=32, columns=100, components=4).job(),
            jobs.closed_form("linear", CCA(2), rows=200, widths=(8, 8, 8)),
            jobs.search(queries=8, candidates=100),
            jobs.decoder(jobs.small_captioner(history=0, max_phrase=2), count=8),
        ]
    else:
        group = [
            jobs.SparseTraining.of().job(),
            jobs.closed_form("linear", CCA(125), rows=29_000, widths=(500, 500, 500)),
            jobs.search(queries=1000, candidates=100_000),
            jobs.decoder(jobs.small_captioner(), count=256),
        ]
    with jax.default_matmul_precision("highest"):  # these jobs do not round to TF32
        exact_rate = product_rate(small=small)
    if not platforms.current().is_accelerator:  # a CPU never does, so both rates measure the same thing
        exact_rate = max(exact_rate, rate)
    return _time_in_turns(group, exact_rate, _OTHER_ROUNDS)


def _time_in_turns(group: Sequence[Job], rate: float, most_rounds: int) -> list[Result]:
    """Time the jobs in turns, so that a slow spell of the machine falls on all of them."""
    first_calls = [(_seconds(job.call), _peak_gb()) for job in group]
    rounds: list[list[float]] = []
    while len(rounds) < _FEWEST_ROUNDS or (len(rounds) < most_rounds and np.sum(rounds) < _BUDGET_SECONDS):
        rounds.append([_seconds(job.call) for job in group])

    times_by_job = np.transpose(rounds)
    results = []
    for job, (first_call, peak), times in zip(group, first_calls, times_by_job, strict=True):
        seconds = float(np.median(times))
        share = None if job.flops is None else job.flops / seconds / rate
        times_bare = float(np.median(times / times_by_job[0])) if group[0].name == jobs.BARE else None
        extra = max(first_call - seconds, 0)
        results.append(Result(job.name, job.unit, job.units / seconds, extra, share, peak, times_bare))
    return results


def _seconds(call: Callable[[], Any]) -> float:
    """Return how long a call takes, until its arrays are ready."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _peak_gb() -> float | None:
    """Return the most memory that the device, or else the process, has had in use."""
    stats = jax.devices()[0].memory_stats()
    if stats:
        return stats["peak_bytes_in_use"] / 1e9
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
