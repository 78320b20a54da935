"""The data sets of the examples: Multi30K from a folder, bundled digits, and a simulated study."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxcca._core.errors import InputError, require_choice, require_count
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import parallel, read_lines


class Multi30K(NamedTuple):
    """One list of sentences for each language, and a stand-in for the image that they describe.

    `given` joins the image's five independent German descriptions. The English ones would leak: they
    include the sentence that was translated. It is None if the folder has no `task2`.
    """

    views: tuple[list[str], ...]
    given: list[str] | None


def load_multi30k(folder: StrPath, split: str = "train", languages: tuple[str, ...] = ("en", "de")) -> Multi30K:
    """Read Multi30K (Elliott, Frank, Sima'an and Specia 2016), as github.com/multi30k/dataset lays it out.

    Args:
        folder: The data set's root, or its `data` folder.
        split: "train", "val" or "test_2016".
        languages: Any of "en", "de", "fr" and "cs".

    Returns:
        `views`, the sentences of each language; and `given`, a stand-in for each image: its German descriptions.
    """
    require_choice("split", split, ("train", "val", "test_2016"))
    root = Path(folder)
    if not (root / "task1").is_dir():
        root = root / "data"
    if not (root / "task1").is_dir():
        raise InputError(f"{folder} has no task1 folder; give the path of a clone of multi30k/dataset")
    stem = "test_2016_flickr" if split == "test_2016" else split
    paths = [root / "task1" / "raw" / f"{stem}.{language}.gz" for language in languages]
    if (root / "task2").is_dir():
        paths += [root / "task2" / "raw" / f"{split}.{number}.de.gz" for number in (1, 2, 3, 4, 5)]
    files = parallel(paths, list(map(read_lines, paths)))
    views = tuple(files[: len(languages)])
    descriptions = files[len(languages) :]
    if not descriptions:
        return Multi30K(views, None)
    return Multi30K(views, [" ".join(five) for five in zip(*descriptions, strict=True)])


def digit_halves() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Load 1,797 handwritten digits of 8 × 8 pixels, which scikit-learn bundles.

    Returns:
        The left halves and the right halves, each with 32 columns; and each digit as a one-hot row.
    """
    from sklearn.datasets import load_digits  # slow to import, and seldom needed

    digits = load_digits()
    left, right = (half.reshape(len(half), -1) for half in np.split(digits.images, 2, axis=2))
    return left, right, np.eye(10)[digits.target]


def simulated_study(rows: int = 6000, seed: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulate two views that share a confound and two factors, one of which no linear model can find.

    Age moves both views along a curve, and adds to the first factor. The second view has only the size of the second
    factor, and not its sign. Each view is a fixed rotation of those three sources and five columns of noise.

    Args:
        rows: How many people to simulate.
        seed: Fixes the people. Any two seeds give samples of the same population.

    Returns:
        The two views, each with 8 columns; and age in years, as one column.

    >>> [part.shape for part in simulated_study(100)]
    [(100, 8), (100, 8), (100, 1)]
    """
    require_count("rows", rows)
    require_count("seed", seed, 0)
    rng = np.random.default_rng([seed, 1])
    age = rng.uniform(20, 80, rows)
    first, second = rng.normal(size=(2, rows))
    ageing = 1.4 * np.sin((age - 40) / 15)
    noise_scales = [0.2, 0.8, 0.2, 1, 1, 1, 1, 1]
    # The rotations belong to the population, so they do not depend on the seed.
    rotations, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(2, 8, 8)))

    views = []
    for second_as_seen, rotation in zip((second, 1.7 * abs(second)), rotations, strict=True):
        sources = rng.normal(size=(rows, 8)) * noise_scales
        sources[:, :3] += np.column_stack([ageing, first + 1.5 * ageing, second_as_seen])
        views.append(sources @ rotation)
    return views[0], views[1], age[:, None]
