"""Training tables on Multi30K, beside PyTorch's EmbeddingBag; and an epoch at ten times the sentences.

python -m benchmarks embedding-bag

All train on the same features, with the same loss, dropout and batch size, until R@1 of the validation sentences
reaches the target. 8,192 training sentences are distractors, since without them one epoch reaches the ceiling. Only
the epochs are timed, with their packing.
"""

import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.peers.torch_noi import DEVICE, tensor, wait
from jaxcca._core.batch import Batch
from jaxcca.data.inputs import Inputs
from jaxcca.fitting import training
from jaxcca.fitting.planning import fit_transforms, plan
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.train.optimizer import Options
from jaxcca.train.validation import encode as encode_rows

MODEL, BATCH, MOST_EPOCHS, TARGET = jaxcca.Contrastive(256), 1024, 8, 0.975
Embed = Callable[[Batch], list[np.ndarray]]


def ours(inputs: Inputs) -> Iterator[Embed]:
    """Each item follows one more epoch; the first follows none."""
    recipe = plan(MODEL, inputs, Options(epochs=MOST_EPOCHS))
    transforms = fit_transforms(recipe.model, inputs)
    for (run,) in training.epochs([recipe], [None], transforms, training.training_data(recipe, transforms, None)):
        yield lambda rows, params=run.progress.best: list(encode_rows(recipe.model, params, rows).views)


def peer(train: Batch, lazy: bool, rate: float = 1e-2) -> Iterator[Embed]:
    torch.manual_seed(0)
    rng, views = np.random.default_rng(0), train.views
    bags = [torch.nn.EmbeddingBag(x.shape[1], MODEL.n_components, mode="sum", sparse=lazy).to(DEVICE) for x in views]
    tables = [torch.nn.init.uniform_(bag.weight, -0.1, 0.1) for bag in bags]
    optimizer = torch.optim.SparseAdam(tables, rate) if lazy else torch.optim.Adam(tables, rate, fused=True)

    def encode(bag: torch.nn.Module, x: sparse.csr_array, dropout: float = 0.0) -> torch.Tensor:
        if dropout:
            x.data *= rng.random(x.nnz, np.float32) >= dropout
            x.eliminate_zeros()
        return functional.normalize(bag(tensor(x.indices), tensor(x.indptr[:-1]), tensor(x.data)))

    while True:
        yield lambda rows: [encode(*own).detach().cpu().numpy() for own in zip(bags, rows.views, strict=True)]
        for rows in rng.permutation(train.size)[: train.size // BATCH * BATCH].reshape(-1, BATCH):
            f, g = (encode(bag, x[rows], jaxcca.DeepModel.sparse_dropout) for bag, x in zip(bags, views, strict=True))
            logits, partners = (f / 0.1) @ g.T, torch.arange(BATCH, device=DEVICE)
            optimizer.zero_grad()
            (functional.cross_entropy(logits, partners) + functional.cross_entropy(logits.T, partners)).backward()
            optimizer.step()
        wait()


def race(epochs: Iterator[Embed], held: Batch, others: Batch) -> tuple[list[float], float]:
    """Each epoch's seconds, and the last R@1."""
    times, _ = [], next(epochs)
    while True:
        begun, embed = time.perf_counter(), next(epochs)
        times.append(time.perf_counter() - begun)
        (f, g), (more_f, more_g) = embed(held), embed(others)
        ranks = [jaxcca.retrieval.ranks(f, np.vstack([g, more_g])), jaxcca.retrieval.ranks(g, np.vstack([f, more_f]))]
        if (recall := jaxcca.metrics.recall_at_k(ranks)) >= TARGET or len(times) == MOST_EPOCHS:
            return times, recall


def epoch_seconds(inputs: Inputs) -> float:
    next(epochs := ours(inputs))
    next(epochs)
    begun = time.perf_counter()
    next(epochs)
    return time.perf_counter() - begun


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    train, val = (jaxcca.data.load_multi30k(data_folder("multi30k"), split).views for split in ("train", "val"))
    inputs = read_inputs(Source(train), MODEL)
    held, others = inputs.read_validation(val).rows, inputs.rows.sample(8192)
    runs = {"jaxcca, first call": ours(inputs), "PyTorch, fused Adam": peer(inputs.rows, False)}
    runs |= {"jaxcca, compiled": ours(inputs), "PyTorch, sparse Adam": peer(inputs.rows, True)}
    found = {name: race(epochs, held, others) for name, epochs in runs.items()}
    best = min(sum(times) for name, (times, _) in found.items() if name.startswith("PyTorch"))
    print_table(
        ["training", "epochs", "R@1", "seconds", "× the faster PyTorch"],
        [[name, f"{len(t)}", f"{r:.3f}", f"{sum(t):.1f}", f"{best / sum(t):.2f}"] for name, (t, r) in found.items()],
    )
    sizes = np.arange(20_480), np.arange(204_800)
    small, large = (epoch_seconds(inputs._replace(rows=inputs.rows.take(rows % inputs.rows.size))) for rows in sizes)
    rows = [[f"{small:.1f}", f"{large:.1f}", f"{large / small:.1f}"]]
    print_table(["an epoch of 20,480 sentences, s", "at ten times as many", "ratio"], rows, "growth")


if __name__ == "__main__":
    main()
