"""The DPCCA paper's experiment: retrieve translations of descriptions, having trained with their photographs.

python -m benchmarks multi30k -- [MODEL ...]
python -m benchmarks multi30k-unpaired -- [MODEL ...]

In the first, each of 6,000 photographs has an English sentence and its German translation. In the second, half have
only the English sentence and half only the German. Both test on the translations of 1,000 other photographs.
"""

import contextlib
import math
import sys
from unittest import mock

import jax
import numpy as np
from scipy import sparse

import jaxcca
from benchmarks.quality import flickr8k, zoo
from jaxcca.fitting.zoo import registry
from jaxcca.linear import _variates
from jaxcca.storage.folder import digest

COMPONENTS, PATIENCE = 128, 5
WRONG = ", wrong photographs"

OF_THE_PAPER = "dpcca-a dpcca-b dcca-noi dcca-sdl dcca dccae img-pivot img-pivot-asym bcn pcca cca gcca ncca ppcca"
PAIRED = {name: zoo.build(name, COMPONENTS) for name in (*OF_THE_PAPER.split(), *registry())} | {
    "bcn, English pivot": zoo.build("bcn", COMPONENTS, pivot=0),
    "sgcca": zoo.build("sgcca", 64),  # it finds components one at a time, in seconds each
    "dpcca" + WRONG: zoo.build("dpcca", COMPONENTS),
    "dpcca-b" + WRONG: zoo.build("dpcca-b", COMPONENTS),
}
UNPAIRED = {name: zoo.build(name, COMPONENTS) for name in ("gcca", "bcn", "img-pivot", "img-pivot-asym")}


def published(name: str, model):
    """Return the paper's form of a model in its table, or None if the default is that form or it has no other."""
    if name.split(",")[0] not in OF_THE_PAPER.split() or not model.paper:
        return None
    # The authors' LSTM of 1,024 units would take hours on two cores.
    narrower = {"width": model.width} if isinstance(model, jaxcca.ImagePivot) else {}
    return model.replace(**model.paper | narrower)


def rows_of(part: str, is_paired: bool, is_wrong: bool) -> tuple[tuple[list, list], np.ndarray]:
    """Return the two languages' sentences, and the photographs' features."""
    english, german = (flickr8k.translations(part, language) for language in ("en", "de"))
    photographs = flickr8k.features(part)
    if not is_paired:
        english = [None if row % 2 else sentence for row, sentence in enumerate(english)]
        german = [sentence if row % 2 else None for row, sentence in enumerate(german)]
    if is_wrong:
        photographs = np.random.default_rng(0).permutation(photographs)
    return (english, german), photographs


def figures(model, seed: int, is_paired: bool, is_wrong: bool) -> list[float]:
    """Return R@1 from English to German, R@1 back, and the mean BLEU+1, on the test sentences."""
    if model is None:
        return [math.nan] * 3
    held_views, held_photographs = rows_of("validation", is_paired, is_wrong)
    training = {"patience": PATIENCE, "validation": (*held_views, held_photographs)}
    views, photographs = rows_of("train", is_paired, is_wrong)
    if isinstance(model, jaxcca.PPCCA) and model.like_authors:  # each of its rounds costs the cube of Z's width
        photographs = jaxcca.transforms.whiten(photographs, width=COMPONENTS)(photographs)
    fitted = zoo.fit(model, views, photographs, seed, **training)
    forth, back = zoo.both_ways(fitted, *rows_of("test", True, False)[0], sentences=True)
    return [forth["R@1"], back["R@1"], zoo.mean_of("BLEU+1", [forth, back])]


def remembering_variates() -> contextlib.AbstractContextManager:
    """The sentences' canonical variates depend on neither the model nor the seed, so compute each once."""
    original, results = _variates.ridge_cca, {}

    def cached(rows, count, spare):
        key = digest(x.data if sparse.issparse(x) else x for x in jax.tree.leaves(rows)), count, spare
        if key not in results:
            results[key] = original(rows, count, spare)
        return results[key]

    return mock.patch.object(_variates, "ridge_cca", cached)


def main() -> None:
    setting, *arguments = sys.argv[1:]
    is_paired = setting == "paired"

    def run(name: str, model, seed: int) -> list[float]:
        forms = [figures(form, seed, is_paired, name.endswith(WRONG)) for form in (model, published(name, model))]
        return [0.0, *forms[0], *forms[1]]  # nothing is tuned, so no validation score is needed

    columns = {"EN→DE": ".3f", "DE→EN": ".3f", "BLEU+1": ".1f"}
    columns |= {f"published, {name}": form for name, form in columns.items()}
    with remembering_variates():
        models = PAIRED if is_paired else UNPAIRED
        zoo.experiment(__doc__ + setting, models, columns, run, seeds=3, budget=1, arguments=arguments)


if __name__ == "__main__":
    main()
