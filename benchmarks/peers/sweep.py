"""A sweep of 16 settings of a 64-wide model, beside the same sweep in PyTorch, one setting after another.

python -m benchmarks sweep

Both train DCCA_NOI with 32-64-64-8 tanh networks and batch 64 on the digit halves, score every epoch on held-out
rows with the same function, and keep the best. jaxcca's first call includes its compilation.
"""

import itertools

import numpy as np
import torch

import jaxcca
from benchmarks.common import print_table, seconds
from benchmarks.peers import torch_noi
from benchmarks.peers.torch_noi import DEVICE, tensor

EPOCHS, BATCH, SPLIT = 50, 64, 1500
MODEL = jaxcca.DCCANOI.published(8, hidden=(64, 64))
GRID = {"learning_rate": [3e-4, 1e-3, 3e-3, 1e-2], "rho": [0.3, 0.75], "seed": [0, 1]}


def peer(train: list, held: list) -> float:
    scalers, best = list(map(jaxcca.transforms.standardize, train)), 0.0
    train, held = ([tensor(s(x, np.float32)) for s, x in zip(scalers, part, strict=True)] for part in (train, held))
    for rate, rho, seed in itertools.product(*GRID.values()):
        torch.manual_seed(seed)
        networks = [torch_noi.mlp([32, 64, 64, 8]) for _ in train]
        trainer = torch_noi.TorchNOI("noi", networks, tuple(train), rate, rho, fused=True)
        for _ in range(EPOCHS):
            for rows in torch.randperm(SPLIT, device=DEVICE).split(BATCH)[:-1]:
                trainer.step((train[0][rows], train[1][rows]))
            with torch.no_grad():
                outputs = [(networks[0](x).cpu().numpy(), networks[1](y).cpu().numpy()) for x, y in (train, held)]
            best = max(best, jaxcca.selection.score(MODEL, *map(jaxcca.Batch, outputs)))
    return best


def ours(train: list, held: list) -> float:
    options = {"validation": held, "epochs": EPOCHS, "patience": EPOCHS, "batch_size": BATCH}
    return jaxcca.sweep(MODEL, train, grid=GRID, **options).table["score"].max()


def main() -> None:
    order, scores = np.random.default_rng(0).permutation(1797), []
    train, held = ([x[rows] for x in jaxcca.data.digit_halves()[:2]] for rows in np.split(order, [SPLIT]))
    runs = {"jaxcca, first call": ours, "PyTorch": peer, "jaxcca, compiled": ours}
    times = [seconds(lambda run=run: scores.append(run(train, held))) for run in runs.values()]
    rows = [[n, f"{t:.1f}", f"{times[1] / t:.1f}", f"{s:.3f}"] for n, t, s in zip(runs, times, scores, strict=True)]
    print_table(["sweep", "seconds", "× PyTorch", "best validation correlation"], rows)


if __name__ == "__main__":
    main()
