"""Retrieval on both tasks of Multi30K, with default settings and 256 components.

python -m benchmarks translations -- [MODEL ...]
python -m benchmarks descriptions -- [MODEL ...]

Each figure is R@1, as the mean of both directions. Descriptions train on all five of each image, in groups, and are
tested on the first. "minilm" needs the extra `encoder`.
"""

import sys

import numpy as np

import jaxcca
from benchmarks.common import data_folder
from benchmarks.quality import zoo
from jaxcca.data import read_lines

COMPONENTS, LANGUAGES = 256, ("en", "de")
TESTS = {"2016": "2016_flickr", "2017": "2017_flickr", "MSCOCO": "2017_mscoco", "2018": "2018_flickr"}


def read(*names: str) -> list[list[str]]:
    folder = data_folder("multi30k")
    return [[line for name in names for line in read_lines(folder / f"{name}.{own}.gz")] for own in LANGUAGES]


def recall(f: np.ndarray, g: np.ndarray) -> float:
    return jaxcca.metrics.recall_at_k([jaxcca.retrieval.ranks(f, g), jaxcca.retrieval.ranks(g, f)])


def main() -> None:
    task, *arguments = sys.argv[1:] or [""]
    models = {name: zoo.build(name, COMPONENTS) for name in ("contrastive", "dcca-noi", "cca")}
    if task == "translations":
        views, groups = read("task1/raw/train"), None
        held = read("task1/raw/val")
        tests = {name: read(f"task1/raw/test_{stem}") for name, stem in TESTS.items()}
    elif task == "descriptions":
        views = read(*(f"task2/raw/train.{number}" for number in range(1, 6)))
        groups, tests = np.tile(np.arange(len(views[0]) // 5), 5), {"2016": read("task2/raw/test_2016.1")}
        held, models = read("task2/raw/val.1"), {name: models[name] for name in ("contrastive", "cca")}
    else:
        sys.exit(__doc__)

    def run(name: str, model, seed: int, **options) -> list[float]:
        if model is None:
            from sentence_transformers import SentenceTransformer

            encode = SentenceTransformer("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2").encode
            return [recall(*map(encode, own)) for own in (held, *tests.values())]
        fitted = zoo.fit(model, views, None, seed, groups=groups, **options)
        return [recall(fitted.embed(x, 0), fitted.embed(y, 1)) for x, y in (held, *tests.values())]

    columns = dict.fromkeys(tests, ".4f")
    zoo.experiment(__doc__ + task, models | {"minilm": None}, columns, run, seeds=3, budget=1, arguments=arguments)


if __name__ == "__main__":
    main()
