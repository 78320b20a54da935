"""`metrics.similarity` of all pairs of layers, beside loops over the pairs in PyTorch. Needs the extra `bench`.

python -m benchmarks similarity

All compute the debiased linear CKA in float32. The plain loop calls a function of one pair, as such code is usually
written. The careful one centres each layer and takes its own term once. The error is from a float64 loop.
"""

import resource
import sys

import numpy as np

from benchmarks.common import measure, print_table, seconds
from jaxcca.metrics import similarity

LAYERS, ROWS, WIDTH, BATCH = 12, 10_000, 768, 500
ROUNDS = 3


def network(rows: int, seed: int) -> list[np.ndarray]:
    """A residual stream, which starts from the same rows in both networks."""
    rng, layers = np.random.default_rng(seed), [np.random.default_rng(0).standard_normal((rows, WIDTH), np.float32)]
    for _ in range(LAYERS):
        layers.append(layers[-1] + np.maximum(layers[-1] @ rng.standard_normal((WIDTH, WIDTH), np.float32), 0) / 40)
    return layers[1:]


def hsic(x, y, p, q):
    n = len(x)
    return (x.T @ y).square().sum() - n / (n - 2) * p @ q + p.sum() * q.sum() / (n - 1) / (n - 2)


def prepared(x):
    x = x - x.mean(0)
    lengths = x.square().sum(1)
    return x, lengths, hsic(x, x, lengths, lengths).sqrt()


def cka(first, second) -> float:
    (x, p, x_norm), (y, q, y_norm) = first, second
    return float(hsic(x, y, p, q) / x_norm / y_norm)


def plain_loop(ours, theirs) -> np.ndarray:
    return np.array([[cka(prepared(x), prepared(y)) for y in theirs] for x in ours])


def careful_loop(ours, theirs) -> np.ndarray:
    ours, theirs = list(map(prepared, ours)), list(map(prepared, theirs))
    return np.array([[cka(x, y) for y in theirs] for x in ours])


def streamed_peak(rows: int) -> float:
    batches = [network(BATCH, seed) for seed in (1, 2)]
    similarity(*((batch for _ in range(rows // BATCH)) for batch in batches))
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def main() -> None:
    # A child inherits its parent's peak, so these come first.
    command = [sys.executable, "-m", __spec__.name]
    peaks = [[f"{rows:,}", measure([str(rows)], command)[2].strip()] for rows in (ROWS, 10 * ROWS)]
    print_table(["rows, in batches of 500", "peak, GB"], peaks, "memory")
    import torch

    layers = [network(ROWS, seed) for seed in (1, 2)]
    tensors, results = [list(map(torch.from_numpy, each)) for each in layers], {}
    calls = {
        "jaxcca": lambda: similarity(*layers),
        "PyTorch, plain loop": lambda: plain_loop(*tensors),
        "PyTorch, careful loop": lambda: careful_loop(*tensors),
    }
    rounds = [
        [seconds(lambda name=name: results.update({name: calls[name]()})) for name in calls] for _ in range(ROUNDS)
    ]
    times = {"jaxcca, first call": rounds[0][0]} | dict(zip(calls, np.median(rounds, 0), strict=True))
    results["jaxcca, first call"] = results["jaxcca"]
    exact = careful_loop(*([x.double() for x in each] for each in tensors))
    rows = [
        [name, f"{time:.1f}", f"{times['PyTorch, plain loop'] / time:.2f}", f"{abs(results[name] - exact).max():.0e}"]
        for name, time in times.items()
    ]
    print_table(["", "seconds", "× the plain loop", "largest error"], rows)


if __name__ == "__main__":
    print(f"{streamed_peak(int(sys.argv[1])):.2f}") if sys.argv[1:] else main()
