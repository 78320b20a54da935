"""Cross-lingual retrieval of descriptions on Multi30K test 2016, by every model, with no trained tables.

python -m benchmarks multi30k -- [MODEL ...]

Z is a stand-in for the image: its five German descriptions. A deep model trains until two epochs bring no gain on the
validation set.
"""

import contextlib
import math
from unittest import mock

import jaxcca
from benchmarks.common import data_folder
from benchmarks.quality import zoo
from jaxcca._fit import preparing
from jaxcca._fit.zoo import registry
from jaxcca._inputs import text
from jaxcca._storage.folder import digest
from jaxcca.linear import _variates

COMPONENTS = 256
MODELS = {name: zoo.build(name, COMPONENTS) for name in registry()} | {
    **{name: zoo.build(name, COMPONENTS, tables=False) for name in ("contrastive", "dcca-noi", "dpcca")},
    "bcn, English pivot": zoo.build("bcn", COMPONENTS, pivot=0),
    **{name: zoo.build(name, 128) for name in ("img-pivot", "img-pivot-asym")},
    "sgcca": zoo.build("sgcca", 64),  # it finds components one at a time, in seconds each
    "kcca": zoo.build("kcca", COMPONENTS, landmarks=2000, bandwidth=2.0, ridge=1e-4),
    "ncca, local": zoo.build("ncca", COMPONENTS, kernel="local"),
}


def remember(module, name: str, key) -> contextlib.AbstractContextManager:
    """The features and their reductions depend on neither the model nor the seed, so compute each once."""
    original, results = getattr(module, name), {}

    def cached(*arguments, **options):
        if (found := key(*arguments, **options)) not in results:
            results[found] = original(*arguments, **options)
        return results[found]

    return mock.patch.object(module, name, cached)


def main() -> None:
    train, held, test = (jaxcca.data.load_multi30k(data_folder("multi30k"), s) for s in ("train", "val", "test_2016"))

    def run(name: str, model, seed: int, **options) -> list[float]:
        fitted = zoo.fit(model, *train, seed, patience=2, validation=(*held.views, held.given), **options)
        forth, back = zoo.both_ways(fitted, *test.views, sentences=True)
        tuning, epoch = (
            zoo.mean_of("MRR", zoo.both_ways(fitted, *held.views)),
            fitted.history and fitted.history.best_epoch,
        )
        return [
            tuning,
            forth["R@1"],
            back["R@1"],
            zoo.mean_of("BLEU+1", [forth, back]),
            math.nan if epoch is None else epoch,
        ]

    def problem(rows, count, spare):
        return digest(view.data for view in rows.views), rows.given is None, count

    with (
        remember(text, "learn", lambda sentences, *_: tuple(sentences)),
        remember(_variates, "ridge_cca", problem),
        remember(preparing, "standardize_or_reduce", lambda z, weights, width: width),
    ):
        columns = {"R@1 EN→DE": ".3f", "R@1 DE→EN": ".3f", "BLEU+1": ".1f", "best epoch": ".0f"}
        zoo.experiment(__doc__, MODELS, columns, run, seeds=1)


if __name__ == "__main__":
    main()
