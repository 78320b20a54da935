"""The photographs of Multi30K that are also in Flickr8k, with their sentences."""

import functools

import numpy as np

from benchmarks.common import data_folder
from jaxcca.data import read_lines

ROWS = {"train": slice(6000), "validation": slice(6000, 6478), "test": slice(6478, None)}


@functools.cache
def _stored() -> dict[str, np.ndarray]:
    return dict(np.load(data_folder("flickr8k") / "resnet50.npz"))


def features(part: str) -> np.ndarray:
    return _stored()["features"][ROWS[part]].astype(np.float32)


def _sentences(part: str, pattern: str) -> list[str]:
    splits, lines = (_stored()[name][ROWS[part]].tolist() for name in ("split", "line"))
    folder = data_folder("multi30k")
    files = {split: read_lines(next(folder.glob(pattern.format(split)))) for split in set(splits)}
    return [files[split][line] for split, line in zip(splits, lines, strict=True)]


def translations(part: str, language: str) -> list[str]:
    """Return one sentence for each photograph. Those of any two languages translate each other."""
    return _sentences(part, f"task1/raw/{{}}*{language}.gz")


def descriptions(part: str, language: str) -> list[list[str]]:
    """Return five independent descriptions of each photograph."""
    each = [_sentences(part, f"task2/raw/{{}}.{number}.{language}.gz") for number in range(1, 6)]
    return [list(five) for five in zip(*each, strict=True)]
