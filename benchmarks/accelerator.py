"""Test the default device, then time it beside PyTorch on the same one. It needs no data.

make accelerator

A CPU gets small sizes. Every input is on the device before the clock starts, and rounds are interleaved.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch and the tests' workers share the GPU

import jax
import numpy as np
import torch

import jaxcca
from benchmarks import table_peer
from benchmarks.common import machine, print_table, seconds
from benchmarks.noi_step import COMPILED, EAGER, Ours, Peer, Size, draw, race
from benchmarks.torch_noi import DEVICE, tensor, wait
from jaxcca.cli.throughput import product_rate, sparse_steps

TESTS = ["contract", "device", "linalg", "linear", "losses", "noi", "retrieval", "stats", "tables"]
ROUNDS = 5
HEADER = ["job", "size", "jaxcca, ms", "× eager", "× compiled", "share of rate", "compile, s"]


def run_tests() -> int:
    """In other processes, before this one takes the device: a TPU admits only one."""
    ask = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    workers = 0 if "tpu" in subprocess.check_output(ask, text=True) else min(8, os.cpu_count() or 1)
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"-n{workers}", "--dist=worksteal"]
    with tempfile.TemporaryDirectory() as cache:
        shared = {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}
        files = [f"tests/test_{name}.py" for name in TESTS]
        return subprocess.run([*command, *files], cwd=Path(__file__).parent.parent, env=os.environ | shared).returncode


def row(job: str, size: str, times: dict[str, np.ndarray], floor: float | None, compiling: float) -> list[str]:
    """`floor` is the seconds that the unavoidable products would take at the best rate."""
    ours = times["jaxcca"]
    ratios = [f"{np.median(times[form] / ours):.2f}" if form in times else "" for form in (EAGER, COMPILED)]
    share = f"{floor / np.median(ours):.0%}" if floor else ""
    return [job, size, f"{1e3 * np.median(ours):.4g}", *ratios, share, f"{compiling:.1f}"]


def steps(small: bool, rate: float, compiled: bool) -> Iterator[list[str]]:
    paper = Size(steps=10 if small else 200)
    wide = Size(1024, 1024, steps=2) if small else Size(16_384, 4096, steps=10)
    ensemble = Size(members=4, steps=3) if small else Size(members=64, steps=5)
    jobs = [("DCCA_NOI step", "noi", paper), ("DPCCA A step", "a", paper), ("DPCCA B step", "b", paper)]
    for job, variant, size in [*jobs, ("wide step", "noi", wide), ("ensemble step", "noi", ensemble)]:
        data = draw(size.batch * size.steps, seed=2)
        ours = Ours(variant, data, size)
        peers = {form: Peer(variant, ours.start, data, size, form) for form in (EAGER, COMPILED)[: 1 + compiled]}
        times = race({"jaxcca": ours} | peers, [data] * (ROUNDS + 1), size)
        shape = f"{size.members} × " * (size.members > 1) + f"batch {size.batch:,}, width {size.hidden:,}"
        yield row(job, shape, times, size.flops(variant) / rate, ours.compile_seconds)


def tables(*_: object) -> Iterator[list[str]]:
    """PyTorch's is EmbeddingBag with fused Adam. Both pack their batches on the host, and that is timed."""
    job, rows = sparse_steps(table_peer.BATCH, 40_000, table_peer.MODEL.n_components)
    next(epochs := table_peer.peer(rows, lazy=False))
    jobs = {"jaxcca": lambda: jax.block_until_ready(job.call()), EAGER: lambda: next(epochs)}
    times, extra = in_turns(jobs)
    times = {name: own / job.units for name, own in times.items()}
    yield row("sparse step", f"batch {table_peer.BATCH:,}, 40,000 columns", times, None, extra)


def in_turns(jobs: dict[str, Callable]) -> tuple[dict[str, np.ndarray], float]:
    """Each one's seconds, and the extra of jaxcca's first call."""
    first, *later = ([seconds(job) for job in jobs.values()] for _ in range(ROUNDS + 1))
    times = dict(zip(jobs, np.transpose(later), strict=True))
    return times, max(first[0] - np.median(times["jaxcca"]), 0)


def torch_cca(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """The correlations alone, with no check of rank or of rounding."""
    width, covariance = x.shape[1], torch.cov(torch.hstack([x, y]).T).double()
    first, second = torch.linalg.cholesky(covariance[:width, :width]), torch.linalg.cholesky(covariance[width:, width:])
    half = torch.linalg.solve_triangular(first, covariance[:width, width:], upper=False)
    return torch.linalg.svd(torch.linalg.solve_triangular(second, half.T, upper=False)).S[:10]


def torch_search(queries: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    queries, candidates = map(torch.nn.functional.normalize, (queries, candidates))
    return torch.vstack([torch.topk(block @ candidates.T, 10).values for block in queries.split(1024)])


def calls(ours: Callable, theirs: Callable, arrays: list[np.ndarray], compiled: bool) -> tuple[dict, float]:
    """`in_turns`, for functions whose results must agree."""
    here, there = jax.block_until_ready(jax.device_put(arrays)), list(map(tensor, arrays))
    peers = {EAGER: theirs} | ({COMPILED: torch.compile(theirs)} if compiled else {})
    jobs = {"jaxcca": lambda: jax.block_until_ready(ours(*here))}
    jobs |= {form: lambda peer=peer: (peer(*there), wait()) for form, peer in peers.items()}
    found = in_turns(jobs)
    np.testing.assert_allclose(ours(*here), theirs(*there).cpu(), atol=1e-4)
    return found


def others(small: bool, rate: float, compiled: bool) -> Iterator[list[str]]:
    torch.backends.cuda.matmul.allow_tf32 = False  # statistics and similarities are full float32 in jaxcca too
    rows, queries, candidates = (29_000, 1000, 100_000) if small else (1_000_000, 10_000, 1_000_000)
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, rows, 500), np.float32)
    y[:, :10] += x[:, :10]
    times, extra = calls(lambda *views: jaxcca.fit(jaxcca.CCA(10), views).correlations, torch_cca, [x, y], compiled)
    yield row("linear fit", f"{rows:,} × (500 + 500)", times, rows * 1000**2 / rate, extra)
    vectors = [rng.standard_normal((count, 128), np.float32) for count in (queries, candidates)]
    times, extra = calls(lambda q, c: jaxcca.retrieval.top_k(q, c, 10).scores, torch_search, vectors, compiled)
    yield row("`top_k`", f"{queries:,} × {candidates:,} × 128", times, 2 * queries * candidates * 128 / rate, extra)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which needs a C++ compiler")
    options = parser.parse_args()
    failed = not options.no_tests and run_tests()
    small, rate = jax.default_backend() == "cpu", max(product_rate() for _ in range(3))
    print(f"\n{machine()}; torch {torch.__version__} on {DEVICE}; best product rate {rate / 1e9:,.0f} GFLOP/s\n")
    if not small and DEVICE == "cpu":
        print("PyTorch cannot use this device and runs on the CPU, so the ratios do not compare like with like.\n")
    groups = steps, tables, others
    print_table(HEADER, (found for group in groups for found in group(small, rate, not options.no_compile)))
    sys.exit("Some tests failed on this device; see above." if failed else 0)


if __name__ == "__main__":
    main()
