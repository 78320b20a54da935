"""How soon does DPCCA, from its linear start, match the best that the published recipe reaches in PyTorch?

python -m benchmarks time-to-quality

Both train on the same n-gram features of Multi30K, and are scored by R@1 on its validation set, averaged
over the two directions. The published recipe is Variant A with three tanh layers of 500 from a random
start, 128 outputs, batch 128, Adam at 1e-4 and the cosine of the raw outputs. Building the features is
timed for neither side, and scoring is not timed for PyTorch. jaxcca's time includes its compilation.
"""

import argparse
import time

import numpy as np
import torch

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.peers import torch_noi
from jaxcca.fitting.planning import given_transform
from jaxcca.fitting.reading import Source, read_inputs

BATCH, WIDTHS = 128, [500, 500, 500, 128]


def recall(f: np.ndarray, g: np.ndarray) -> float:
    return jaxcca.metrics.recall_at_k([jaxcca.retrieval.ranks(f, g), jaxcca.retrieval.ranks(g, f)])


def features() -> tuple[list, list]:
    """x, y and the stand-in Z for training; x and y for validation."""
    train, val = (jaxcca.data.load_multi30k(data_folder("multi30k"), split) for split in ("train", "val"))
    inputs = read_inputs(Source(train.views, train.given), jaxcca.DPCCA(1, tables=False))
    held = inputs.read_validation([*val.views, val.given])
    return [*inputs.rows.views, given_transform(None, inputs)(inputs.rows.given, np.float32)], list(held.rows.views)


def published(train: list, held: list, patience: int, limit: int) -> tuple[float, int, float, float]:
    """The best R@1, its epoch, the seconds until then, and the seconds until early stopping."""

    def batch(rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(torch.from_numpy(x[rows] if isinstance(x, np.ndarray) else x[rows].toarray()) for x in train)

    torch.manual_seed(0)
    rng, count = np.random.default_rng(0), train[0].shape[0]
    networks = [torch_noi.mlp([x.shape[1], *WIDTHS]) for x in train[:2]]
    trainer = torch_noi.TorchNOI("a", networks, batch(np.arange(1024)), fused=True)
    best, seconds = (0.0, 0, 0.0), 0.0
    for epoch in range(1, limit + 1):
        begun = time.perf_counter()
        for rows in rng.permutation(count)[: count - count % BATCH].reshape(-1, BATCH):
            trainer.step(batch(rows))
        seconds += time.perf_counter() - begun
        with torch.no_grad():
            outputs = [network(torch.from_numpy(x.toarray())) for network, x in zip(networks, held, strict=True)]
        score = recall(*((output - output.mean(0)).numpy() for output in outputs))
        print(f"PyTorch, epoch {epoch}: R@1 {score:.3f} after {seconds:.0f} s", flush=True)
        if score > best[0]:
            best = (score, epoch, seconds)
        if epoch - best[1] >= patience:
            break
    return *best, seconds


def default(train: list, held: list, epochs: int | None) -> tuple[float, float]:
    begun = time.perf_counter()
    fitted = jaxcca.fit(jaxcca.DPCCA(WIDTHS[-1], tables=False), train[:2], train[2], epochs=epochs)
    seconds = time.perf_counter() - begun
    return recall(*(fitted.embed(x, view) for view, x in enumerate(held))), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patience", type=int, default=5, help="of the PyTorch run, as in jaxcca's default")
    parser.add_argument("--max-epochs", type=int, default=100)
    options = parser.parse_args()
    train, held = features()
    start = default(train, held, epochs=0)  # first, so that nothing is compiled yet
    best, epoch, until_best, until_stop = published(train, held, options.patience, options.max_epochs)
    rows = [
        [f"PyTorch, to its best epoch ({epoch})", best, until_best],
        ["PyTorch, until it stops", best, until_stop],
        ["jaxcca, to epoch 0: the linear start", *start],
    ]
    print_table(
        ["recipe", "validation R@1", "seconds", "share of PyTorch's time to its best"],
        [[name, f"{score:.3f}", f"{seconds:.0f}", f"{seconds / until_best:.2f}"] for name, score, seconds in rows],
    )


if __name__ == "__main__":
    main()
