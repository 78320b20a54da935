"""The default device beside PyTorch on the same one, if that is installed. It needs no data and no network.

python -m benchmarks accelerator

A CPU gets small sizes. Every input is on the device before the clock starts, and rounds are interleaved. A ratio is
the median over rounds, so that a slow spell of the machine falls on both sides.
"""

import functools
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU

import jax
import jax.numpy as jnp
import numpy as np

import jaxcca
from benchmarks.common import print_table, seconds
from jaxcca.cli.throughput import jobs
from jaxcca.cli.throughput.timing import product_rate
from jaxcca.train.loop import compiled_epoch

ON_CPU, ROUNDS, COLUMNS, COMPONENTS = jax.default_backend() == "cpu", 5, 500, 128
BEST = "× compiled" if ON_CPU else "× CUDA graphs"
HEADER = ["job", "size", "jaxcca, ms", "× eager", BEST, "share of rate", "compile, s"]

torch_jobs = importlib.import_module("benchmarks.peers.torch_jobs") if importlib.util.find_spec("torch") else None
if not torch_jobs or not (ON_CPU or torch_jobs.DEVICE == "cuda"):
    print("PyTorch is missing, or cannot use this device, so there are no ratios.", file=sys.stderr)
    torch_jobs = None


@functools.cache
def rate(dtype: str, precision: str | None = None) -> float:
    """Each job is held to the products that it may use: bfloat16, TF32 on a GPU, or full float32."""
    with jax.default_matmul_precision(precision):
        return max(product_rate(dtype) for _ in range(3))


def row(job: str, size: str, ours: Callable, peers: list[Callable], units: int, floor: float | None) -> list[str]:
    """Each of the `peers` builds a call. `floor` is the seconds of the unavoidable products at the best rate."""
    calls = [lambda: jax.block_until_ready(ours())]
    first = seconds(calls[0])
    for build in peers if torch_jobs else ():
        try:
            (call := build())()
        except Exception:  # the other figures are still wanted
            traceback.print_exc()
            break
        calls.append(call)
    our_times, *others = np.transpose([[seconds(call) for call in calls] for _ in range(ROUNDS)])
    ratios, usual = [f"{np.median(times / our_times):.2f}" for times in others] + [""] * 2, np.median(our_times)
    share = f"{floor / usual:.0%}" if floor else ""
    return [job, size, f"{1e3 * usual / units:.4g}", *ratios[:2], share, f"{max(first - usual, 0):.1f}"]


def draw(rows: int) -> list[np.ndarray]:
    """x, y and z. The views share 128 signals, and 32 more with z."""
    rng = np.random.default_rng(0)
    maps, shared = rng.standard_normal((3, 160, COLUMNS), "f") / 160**0.5, rng.standard_normal((rows, 160), "f")
    maps[2, :128] = 0
    return [0.7 * (shared @ weights + rng.standard_normal((rows, COLUMNS), "f")) for weights in maps]


def steps(
    job: str, variant: str, count: int, batch: int = 256, width: int = 500, members: int = 1, dtype: str = "float32"
) -> list[str]:
    """Of Algorithm 1 with Adam. The members of an ensemble train under vmap."""
    networks, data = {"hidden": (width,) * 3, "dtype": dtype}, draw(count * batch)[: 2 if variant == "noi" else 3]
    if variant == "noi":
        model = jaxcca.DCCANOI.published(COMPONENTS, **networks)
    else:
        model = jaxcca.DPCCA.published(COMPONENTS, variant=variant, like_authors=False, **networks)
    rows = jax.device_put(jaxcca.Batch(tuple(data[:2]), *data[2:]))
    batches = np.arange(count * batch).reshape(count, batch)
    first = jax.tree.map(lambda x: x[:batch], rows)
    each = [(model, jaxcca.init(model, jobs.ADAM, jax.random.key(seed), first), batches) for seed in range(members)]
    start = jax.tree.map(np.array, each[0][1].params)
    model, state, batches = jax.tree.map(lambda *parts: jnp.stack(parts), *each) if members > 1 else each[0]

    def train() -> None:
        nonlocal state
        state, loss = compiled_epoch(mapped=members > 1)(model, jobs.ADAM, state, rows, batches)
        assert np.isfinite(loss).all(), "training diverged, so its time means nothing"

    def peer(best: bool) -> Callable:
        return torch_jobs.steps(variant, start, data, batch, members, dtype == "bfloat16", best)

    size = f"{members} × " * (members > 1) + f"batch {batch:,}, width {width:,}" + ", bfloat16" * (dtype != "float32")
    floor = members * count * jobs.step_flops(start, batch) / rate(dtype)
    return row(job, size, train, [functools.partial(peer, best) for best in (False, True)], count, floor)


def of_arrays(job: str, size: str, function: Callable, arrays: list[np.ndarray], flops: float) -> list[str]:
    ours = functools.partial(function, *jax.block_until_ready(jax.device_put(arrays)))
    floor = flops / rate("float32", "highest")
    return row(job, size, ours, [lambda: torch_jobs.of_arrays(job, arrays, ours())], 1, floor)


def rows() -> Iterator[list[str]]:
    """The rows with targets come first, in case time runs out."""
    count, wide = (20, (2, 1024, 1024)) if ON_CPU else (200, (10, 16_384, 4096))
    yield steps("DCCA_NOI step", "noi", count)
    yield steps("wide step", "noi", *wide, dtype="float32" if ON_CPU else "bfloat16")
    yield steps("DPCCA A step", "a", count)
    yield steps("DPCCA B step", "b", count)
    yield steps("ensemble step", "noi", 5, members=4 if ON_CPU else 64)
    sparse = jobs.SparseTraining.of()
    peers = [lambda: torch_jobs.sparse_steps(sparse.feed.rows)]
    yield row("sparse step", "batch 1,024, 40,000 columns", sparse.job().call, peers, len(sparse.batches), None)

    size, queries, candidates = (29_000, 1000, 100_000) if ON_CPU else (1_000_000, 10_000, 1_000_000)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, size, COLUMNS), np.float32)
    y[:, :10] += x[:, :10]

    def correlations(*views: jax.Array) -> np.ndarray:
        return jaxcca.fit(jaxcca.CCA(10), views).correlations

    def top_ten(*vectors: jax.Array) -> jax.Array:
        return jaxcca.retrieval.top_k(*vectors, 10).scores

    yield of_arrays("linear fit", f"{size:,} × (500 + 500)", correlations, [x, y], size * 1000**2)
    vectors = [rng.standard_normal((count, 128), np.float32) for count in (queries, candidates)]
    yield of_arrays("`top_k`", f"{queries:,} × {candidates:,} × 128", top_ten, vectors, 256 * queries * candidates)


if __name__ == "__main__":
    print_table(HEADER, rows(), part="" if ON_CPU else jax.default_backend())
