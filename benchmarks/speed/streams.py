"""Training on an endless Grain data set that shifts MNIST digits at random, beside the same rows in memory.

python -m benchmarks streams

The steps' rate is taken between the second round of 100 steps and the last, and so is the growth of the process's
memory. The correlation is the mean over components, on the test images.
"""

import time

import grain
import numpy as np
import psutil

import jaxcca
from benchmarks.common import print_table
from benchmarks.quality.mnist import halves

IMAGES, BATCH, STEPS = 2000, 256, 3000


def shifting(left: np.ndarray, right: np.ndarray) -> grain.IterDataset:
    """Return endless batches, in which each image is moved by up to a pixel each way before it is cut in two."""
    images = np.concatenate([half.reshape(-1, 28, 14) for half in (left, right)], axis=2)
    padded = np.pad(images, ((0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (28, 28), axis=(1, 2))

    def batch(_: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        moved = windows[rng.integers(len(images), size=BATCH), *rng.integers(3, size=(2, BATCH))]
        return tuple(half.reshape(BATCH, -1) for half in np.split(moved, 2, axis=2))

    return grain.MapDataset.range(1).repeat().random_map(batch, seed=0).to_iter_dataset(grain.ReadOptions(0))


def measure(components: int, views) -> tuple[float, float, float]:
    """Return the steps a second, the growth of memory in MB, and the test correlation."""
    marks = []

    def note(record) -> None:
        if (step := int(record.state.step)) >= 200:
            marks.append((step, time.perf_counter(), psutil.Process().memory_info().rss / 1e6))

    fitted = jaxcca.fit(jaxcca.DCCANOI(components), views, steps=STEPS, callback=note)
    scores = (fitted.transform(x, view) for view, x in enumerate(halves("test")))
    steps, seconds, growth = np.subtract(marks[-2], marks[0])  # a last, short epoch is compiled afresh
    return steps / seconds, growth, float(jaxcca.stats.correlation(*scores).mean())


def row(components: int) -> list[str]:
    few = [half[:IMAGES] for half in halves("train")]
    # Copies give the rows in memory epochs about as long as the stream's rounds.
    fixed_rate, _, fixed = measure(components, [np.tile(half, (13, 1)) for half in few])
    rate, growth, shifted = measure(components, jaxcca.Stream(shifting(*few)))
    return [
        str(components),
        f"{rate:.0f}",
        f"{rate / fixed_rate:.2f}",
        f"{growth:.0f}",
        f"{fixed:.3f}",
        f"{shifted:.3f}",
    ]


if __name__ == "__main__":
    header = ["components", "steps a second", "× in memory", "growth, MB", "correlation, fixed", "shifted"]
    print_table(header, map(row, (10, 50)))
