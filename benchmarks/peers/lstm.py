"""The gradient of ImagePivot's sentence encoder, beside Flax's LSTM and PyTorch's. Needs the extra `peers`.

python -m benchmarks lstm

Batches are 256 English sentences of Multi30K, padded to the longest of all. PyTorch gets each batch cut to its own
longest, or packed. Rounds are interleaved.
"""

import time

import jax
import numpy as np
import torch
from torch import nn

import jaxcca
from benchmarks.common import data_folder, print_table, seconds
from jaxcca._core import platforms
from jaxcca.encoders import lstm

BATCH, BATCHES, ROUNDS, WIDTHS = 256, 4, 5, (128,)


def tokens() -> np.ndarray:
    """Batches × rows × positions."""
    sentences = [own.lower().split() for own in jaxcca.data.load_multi30k(data_folder("multi30k")).views[0]]
    numbers = {word: i for i, word in enumerate(sorted({word for own in sentences for word in own}), 1)}
    found = np.zeros((len(sentences), max(map(len, sentences))), np.int32)
    for row, own in zip(found, sentences, strict=True):
        row[: len(own)] = [numbers[word] for word in own]
    return np.random.default_rng(0).permutation(found)[: BATCHES * BATCH].reshape(BATCHES, BATCH, -1)


def ours(batches: np.ndarray, width: int, plain: bool):
    encoder, begun = lstm.LSTM(int(batches.max()) + 1, width, 128), time.perf_counter()
    params, gradient = (
        encoder.init(jax.random.key(0), batches[0]),
        jax.grad(lambda p, x: encoder.apply(p, x).mean() ** 2),
    )
    with platforms.assumed(platforms.GPU if plain else platforms.CPU):
        step = jax.jit(gradient).lower(params, batches[0]).compile()
    return lambda: [jax.block_until_ready(step(params, x)) and None for x in batches], time.perf_counter() - begun


def peer(batches: np.ndarray, width: int, packed: bool):
    parts = nn.Embedding(int(batches.max()) + 1, width), nn.LSTM(width, width, batch_first=True), nn.Linear(width, 128)
    (words, cell, out), whole = parts, nn.ModuleList(parts)

    def run() -> None:
        for x in torch.from_numpy(batches).long():
            whole.zero_grad()
            vectors = words(x[:, : (lengths := (x > 0).sum(1)).max()])
            if packed:
                last = cell(nn.utils.rnn.pack_padded_sequence(vectors, lengths, True, enforce_sorted=False))[1][0][0]
            else:
                last = cell(vectors)[0][torch.arange(len(x)), lengths - 1]
            out(last).mean().square().backward()

    return run, None


def main() -> None:
    batches, rows = tokens(), []
    for width in WIDTHS:
        runs = {"jaxcca": ours(batches, width, False), "Flax's RNN": ours(batches, width, True)}
        runs |= {"PyTorch, cut": peer(batches, width, False), "PyTorch, packed": peer(batches, width, True)}
        times = np.median([[seconds(run) for run, _ in runs.values()] for _ in range(ROUNDS)], 0) / BATCHES
        rows.append([str(width), *(f"{1e3 * own:.0f}" for own in times), f"{times[2:].min() / times[0]:.2f}"])
        rows[-1].append(f"{runs['jaxcca'][1]:.1f}")
    print_table(["units", *(f"{name}, ms" for name in runs), "× the faster PyTorch", "compile, s"], rows)


if __name__ == "__main__":
    main()
