"""Retrieval between real photographs and their descriptions, in English and in German, with default settings.

python -m benchmarks photograph-search

Models learn from the five descriptions of 6,000 photographs. Each of the five sets of test descriptions is ranked in
turn against the 1,000 test photographs.
"""

import time
import warnings

import numpy as np

import jaxcca
from benchmarks.common import print_table
from benchmarks.quality import flickr8k

COMPONENTS, SEEDS = 128, 3


def recalls(model, language: str, seed: int) -> list[float]:
    """Return R@1 from photographs to descriptions and back, and the seconds of the fit."""
    x, descriptions = flickr8k.features("train"), flickr8k.descriptions("train", language)
    owners = np.repeat(np.arange(len(x)), 5)
    begun = time.perf_counter()
    fitted = jaxcca.fit(model, (x[owners], [text for five in descriptions for text in five]), groups=owners, seed=seed)
    seconds = time.perf_counter() - begun
    photographs = fitted.embed(flickr8k.features("test"), 0)
    texts = [fitted.embed(list(one), 1) for one in zip(*flickr8k.descriptions("test", language), strict=True)]
    ways = [((photographs, y), (y, photographs)) for y in texts]
    both = [[jaxcca.metrics.recall_at_k(jaxcca.retrieval.ranks(*way)) for way in pair] for pair in ways]
    return [*np.mean(both, axis=0), seconds]


def row(language: str, model) -> list[str]:
    is_deep = isinstance(model, jaxcca.DeepModel)
    runs = np.array([recalls(model, language, seed) for seed in range(SEEDS if is_deep else 1)])
    figures = [f"{each.mean():.3f}" + (f" ± {each.std(ddof=1):.3f}" if is_deep else "") for each in runs.T[:2]]
    return [language, type(model).__name__, *figures, f"{runs[0, 2]:.0f}"]


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    models = jaxcca.CCA(COMPONENTS), jaxcca.Contrastive(COMPONENTS)
    rows = (row(language, model) for language in ("en", "de") for model in models)
    print_table(["language", "model", "photograph → description", "description → photograph", "seconds"], rows)


if __name__ == "__main__":
    main()
