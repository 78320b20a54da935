"""Word similarity on multilingual SimLex-999, by the supplement's grid and two-fold protocol.

python -m benchmarks simlex-LANGUAGE -- [MODEL ...] [--vectors ENGLISH OTHER THIRD] [--settings 6] [--epochs 20]

LANGUAGE is de, it or ru. Models train on word translations. There are no word images, so Z is a stand-in: the word's
vector in a third language. Each of `--vectors` is a file of vectors, or the name or folder of a spaCy pipeline, which
needs `pip install spacy`. The whole grid is `--settings 144 --epochs 300`.
"""

import argparse
import functools
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table
from benchmarks.quality import zoo
from jaxcca import DCCA, DCCANOI, DPCCA
from jaxcca.deep.pivot import PivotModel
from jaxcca.words import Vectors

LANGUAGES = {"de": ("german", "it"), "it": ("italian", "de"), "ru": ("russian", "de")}  # and Z's language
PIPELINES = {"en": "en_core_web_lg", "de": "de_core_news_lg", "it": "it_core_news_md", "ru": "ru_core_news_lg"}
PARTS, SIZES = ("adjectives", "verbs", "nouns"), (128, 256)
GRID = {
    "hidden": [("input",) * layers for layers in (2, 3, 4, 5)],
    "activation": ["tanh", "sigmoid", "relu"],
    "batch_size": [64, 128, 256],
    "learning_rate": [1e-3, 1e-4],
    "n_components": SIZES,
}
LINEAR_GRID = {"ridge": [0.0, 0.1, 1.0], "n_components": SIZES}
MODELS = {
    "cca": jaxcca.CCA(1),
    "pcca": jaxcca.PCCA(1),
    "gcca": jaxcca.GCCA(1, partial=False),
    "dcca": DCCA.published(1),
    "dcca-noi": DCCANOI.published(1),
    "dpcca-a": DPCCA.published(1, variant="a"),
    "dpcca-b": DPCCA.published(1, variant="b"),
}


def translations(language: str) -> dict[str, str]:
    files = sorted(data_folder("words").glob(f"yacle.*.en-{language}.tsv"))
    return dict(line.split("\t") for file in files for line in jaxcca.data.read_lines(file))


def vectors(source: str, words: list[str]) -> Vectors:
    """Of those of the words that it has, at unit length."""
    if Path(source).is_file():
        space = jaxcca.words.read_vectors(source)
        found = {word: space[word] for word in words if word in space}
    else:
        import spacy

        known = spacy.load(source, exclude=spacy.util.get_model_meta(_folder(source))["components"]).vocab
        # German nouns are capitalised there, and not in the lists.
        forms = {word: [own for own in (word, word.capitalize()) if known.has_vector(own)] for word in words}
        found = {
            word: known.get_vector(min(own, key=lambda w: known.vectors.find(key=w)))
            for word, own in forms.items()
            if own
        }
    values = np.array(list(found.values()), np.float32)
    return Vectors(list(found), values / np.linalg.norm(values, axis=1, keepdims=True))


def _folder(source: str) -> Path:
    import spacy

    return Path(source) if Path(source).is_dir() else spacy.util.get_package_path(source)


def sample(grid: dict, count: int, width: int) -> list[dict]:
    """The same for every model, and a smaller sample is the start of a larger one."""
    settings = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    chosen = [settings[i] for i in np.random.default_rng(0).permutation(len(settings))[:count]]
    return [own | {"n_components": min(own["n_components"], width)} for own in chosen]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("language", choices=LANGUAGES)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--vectors", nargs=3)
    parser.add_argument("--settings", type=int, default=6, help="how many of the grid each model tries")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    language, (spelled, third) = options.language, LANGUAGES[options.language]
    tests = [jaxcca.words.read_simlex(data_folder("simlex") / f"simlex-{own}.txt") for own in ("english", spelled)]
    foreign, other = translations(language), translations(third)
    sources = options.vectors or [PIPELINES[own] for own in ("en", language, third)]
    needed = [*foreign, *tests[0].words()], [*foreign.values(), *tests[1].words()], [*other.values()]
    spaces = list(map(vectors, sources, needed))
    triples = [(word, foreign[word], other[word]) for word in foreign if word in other]
    triples = [own for own in triples if all(word in space for word, space in zip(own, spaces, strict=True))]
    x, y, z = (space[words] for space, words in zip(spaces, zip(*triples, strict=True), strict=True))
    covered = [[word for word in test.words() if word in space] for test, space in zip(tests, spaces, strict=False)]
    inputs = [Vectors(words, space[words]) for words, space in zip(covered, spaces, strict=False)]

    def key(name: str) -> tuple:
        return language, sources, options.epochs, name

    def run(name: str) -> list:
        model = MODELS[name]
        is_deep, views = isinstance(model, jaxcca.DeepModel), (x, y, z)[: 2 + isinstance(model, PivotModel)]
        settings = sample(GRID if is_deep else LINEAR_GRID, options.settings, min(x.shape[1], y.shape[1]))
        grid = [{key: [value] for key, value in own.items()} for own in settings]
        training = {"epochs": options.epochs, "checkpoint": zoo.path_for(key(name))} if is_deep else {}
        found = jaxcca.sweep(model, views, z if model.needs_given else None, grid=grid, monitor="retrieval", **training)
        fitted = [found.fitted(row) for row in found.table.dropna(subset="score").index]
        each = [[Vectors(own.words, f.embed(own.values, view)) for f in fitted] for view, own in enumerate(inputs)]
        return [gains[part] for gains in map(jaxcca.words.gain, each, inputs, tests) for part in PARTS]

    start = list(map(jaxcca.words.similarity, inputs, tests))
    rows = [["INIT_EMB", *(f"{own[part]:.3f}" for own in start for part in PARTS)]]
    for name in options.models:
        found = zoo.remembered((key(name), options.settings), functools.partial(run, name))
        rows.append([name, *("{:+.2f} ({:+.2f}, {:+.2f})".format(*own) for own in found)])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(f"{len(x):,} training pairs; coverage {start[0]['coverage']:.0%} and {start[1]['coverage']:.0%}\n")
    print_table(["model", *(f"{own.upper()} {part}" for own in ("en", language) for part in PARTS)], rows)


if __name__ == "__main__":
    main()
