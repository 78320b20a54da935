"""Exact search by `top_k`, beside faiss's exact inner-product index and the bare matrix product. Needs `peers`.

python -m benchmarks search

The vectors are NumPy arrays of unit length, so all three get the same work. faiss's index is built beforehand.
"""

import resource
import sys

import numpy as np

from benchmarks.common import measure, print_table, seconds
from jaxcca.retrieval import top_k

SIZES = [(1000, 1000, 300), (1024, 100_000, 128), (10_000, 29_000, 300), (1000, 1_000_000, 128)]
K, ROUNDS = 10, 3


def unit_vectors(count: int, width: int, seed: int) -> np.ndarray:
    x = np.random.default_rng(seed).standard_normal((count, width), np.float32)
    x /= np.sqrt(np.einsum("ij,ij->i", x, x))[:, None]
    return x


def product(queries: np.ndarray, candidates: np.ndarray) -> None:
    """Every similarity, by BLAS, into a buffer that is used again."""
    out = np.empty((1024, 4096), np.float32)
    for q in np.split(queries, range(1024, len(queries), 1024)):
        for c in np.split(candidates, range(4096, len(candidates), 4096)):
            np.matmul(q, c.T, out=out[: len(q), : len(c)])


def extra_megabytes(queries: int, candidates: int, width: int) -> float:
    """What a search adds to the peak of a process that holds the vectors, and has searched once before."""
    q, c = unit_vectors(queries, width, 0), unit_vectors(candidates, width, 1)
    top_k(q[:2], c[:20], K)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    top_k(q, c, K)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / (1e6 if sys.platform == "darwin" else 1e3)


def compare(queries: int, candidates: int, width: int) -> list[str]:
    import faiss

    q, c = unit_vectors(queries, width, 0), unit_vectors(candidates, width, 1)
    index = faiss.IndexFlatIP(width)
    index.add(c)
    first = seconds(top_k, q, c, K)
    rounds = [[seconds(top_k, q, c, K), seconds(index.search, q, K), seconds(product, q, c)] for _ in range(ROUNDS)]
    ours, theirs, bare = np.median(rounds, axis=0)
    same = np.mean(top_k(q, c, K).indices == index.search(q, K)[1])
    times = [f"{time:.3f}" for time in (first, ours, theirs)]
    return [*times, f"{theirs / ours:.2f}", f"{bare / ours:.0%}", f"{same:.2%}"]


def main() -> None:
    # A child inherits its parent's peak, so these come first.
    memory = [measure(list(map(str, size)), [sys.executable, "-m", __spec__.name])[2].strip() for size in SIZES]
    rows = [["{:,} × {:,} × {}".format(*size), *compare(*size), own] for size, own in zip(SIZES, memory, strict=True)]
    header = ["queries × candidates × width", "first call, s", "`top_k`, s", "faiss, s", "× faiss"]
    print_table([*header, "of the product's rate", "same matches", "extra MB"], rows)


if __name__ == "__main__":
    print(round(extra_megabytes(*map(int, sys.argv[1:])))) if sys.argv[1:] else main()
