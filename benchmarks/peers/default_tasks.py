"""Images, tables and embeddings on which default deep fits are compared. Rows are in a random order."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxcca
from benchmarks.common import data_folder
from benchmarks.quality import confounded, mnist


class Task(NamedTuple):
    """The first `rows` train, and up to 10,000 of the others test. Pixels are from 0 to 1."""

    views: Callable[[], list[np.ndarray]]
    rows: int
    components: int
    are_pixels: bool = False

    def split(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        views = [np.asarray(x, np.float32) for x in self.views()]
        order = np.random.default_rng(0).permutation(len(views[0]))
        return [x[order[: self.rows]] for x in views], [x[order[self.rows :][:10_000]] for x in views]


def mnist_halves() -> list[np.ndarray]:
    return [np.vstack(parts) for parts in zip(mnist.halves("train"), mnist.halves("test"), strict=True)]


def whole(task: Callable) -> Callable[[], list[np.ndarray]]:
    return lambda: [np.vstack(parts) for parts in zip(*(part[:2] for part in task(0)), strict=True)]


def mfeat(*names: str) -> Callable[[], list[np.ndarray]]:
    files = (f"mfeat-{name}.csv" for name in names)
    return lambda: [np.loadtxt(data_folder("mfeat") / file, delimiter=",", skiprows=1)[:, :-1] for file in files]


def word_vectors() -> list[np.ndarray]:
    """Return the vectors of English words, and of their Russian translations."""
    folder = data_folder("words")
    english, russian = (jaxcca.words.read_vectors(next(folder.glob(f"{name}_*.npz"))) for name in ("en", "ru"))
    files = sorted(folder.glob("yacle.*en-ru.tsv"))
    pairs = [line.lower().split("\t") for file in files for line in file.read_text("utf-8").splitlines()]
    words = zip(*((a, b) for a, b in pairs if a in english and b in russian), strict=True)
    return [vectors[list(own)] for vectors, own in zip((english, russian), words, strict=True)]


def photographs() -> list[np.ndarray]:
    """Return ResNet's features of each photograph, and the mean word vector of its English caption."""
    file = np.load(data_folder("flickr8k") / "resnet50.npz")
    vectors = jaxcca.words.read_vectors(data_folder("words") / "en_glove6B_50d.npz")
    splits = {name: name.removesuffix("_flickr") for name in set(file["split"])}
    text = {name: jaxcca.data.load_multi30k(data_folder("multi30k"), own).views[0] for name, own in splits.items()}
    captions = (
        text[name][line].lower().rstrip(".").split() for name, line in zip(file["split"], file["line"], strict=True)
    )
    return [file["features"], [vectors[[word for word in words if word in vectors]].mean(0) for words in captions]]


TUNED_ON = {
    "MNIST halves, 2,000": Task(mnist_halves, 2000, 10, True),
    "MNIST halves, 10,000": Task(mnist_halves, 10_000, 10, True),
    "MNIST halves, 60,000": Task(mnist_halves, 60_000, 50, True),
    "NHANES": Task(whole(confounded.nhanes), 16_000, 4),
    "Fourier and Karhunen features": Task(mfeat("fou", "kar"), 1500, 5),
    "word vectors": Task(word_vectors, 3000, 20),
}
# The start, the scaling and the learning rates were settled before these were first run.
UNSEEN = {
    "face halves": Task(whole(confounded.faces), 1700, 20, True),
    "hemispheres": Task(whole(confounded.impac), 1000, 2),
    "photographs and captions": Task(photographs, 6000, 30),
}
TASKS = TUNED_ON | UNSEEN
