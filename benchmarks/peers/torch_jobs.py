"""The jobs of `accelerator` in PyTorch. Each function gives a call that ends when the device has finished."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.peers import embedding_bag, torch_noi
from benchmarks.peers.torch_noi import DEVICE, tensor, wait


def steps(variant: str, params: dict, data: list, batch: int, members: int, half: bool, best: bool) -> Callable:
    """At its `best` it has fused Adam, and is one CUDA graph on a GPU, or compiled on a CPU."""
    data = [tensor(x) for x in data]
    batches = torch.arange(len(data[0]), device=DEVICE).split(batch)
    rows = batches[0].clone()
    trainer = torch_noi.twin(variant, params, tuple(x[rows] for x in data), fused=best, half=half)

    def step() -> None:
        trainer.step(tuple(x[rows] for x in data))

    def train() -> None:
        for picked in batches * members:  # an ensemble takes one member's round that many times
            rows.copy_(picked)
            step()
        wait()

    if best:
        train()  # to learn which roots need their second run
        trainer.frozen = True
        if DEVICE == "cuda":
            step = _captured(step)
        else:
            torch.compiler.reset()  # after a few shapes it would stop compiling
            trainer.forward, trainer.loss = torch.compile(trainer.forward), torch.compile(trainer.loss)
    return train


def _captured(step: Callable) -> Callable:
    """PyTorch asks for a few steps on another stream first."""
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    wait()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        step()
    return graph.replay


def sparse_steps(rows) -> Callable:
    """EmbeddingBag with fused Adam."""
    next(epochs := embedding_bag.peer(rows, lazy=False))
    return lambda: next(epochs)


def _correlations(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """With no check of rank or of rounding."""
    width, covariance = x.shape[1], torch.cov(torch.hstack([x, y]).T).double()
    first, second = torch.linalg.cholesky(covariance[:width, :width]), torch.linalg.cholesky(covariance[width:, width:])
    half = torch.linalg.solve_triangular(first, covariance[:width, width:], upper=False)
    return torch.linalg.svd(torch.linalg.solve_triangular(second, half.T, upper=False)).S[:10]


def _top_ten(queries: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
    queries, candidates = map(torch.nn.functional.normalize, (queries, candidates))
    return torch.vstack([torch.topk(block @ candidates.T, 10).values for block in queries.split(1024)])


def of_arrays(job: str, arrays: list[np.ndarray], expected: np.ndarray) -> Callable:
    function, tensors = {"linear fit": _correlations, "`top_k`": _top_ten}[job], list(map(tensor, arrays))
    np.testing.assert_allclose(function(*tensors).cpu(), expected, atol=1e-4)
    return lambda: (function(*tensors), wait())
