"""Proposals a second of the compiled decoder and of plain Python, on the validation scenes.

python -m benchmarks decoder
"""

import functools
import time
import warnings

import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table, seconds
from benchmarks.peers.python_decoder import PythonDecoder
from jaxcca.caption import Captioner, Settings
from jaxcca.caption.search import best_starts
from jaxcca.decode.ngrams import END

ROUNDS, PYTHON_SCENES = 3, 24
NO_NETWORK = Settings(epochs=0, order=3, eta=0.0, fluency=0.022, strictness=0.15)


def python_scores(peer: PythonDecoder, u: np.ndarray, starts: np.ndarray) -> list[float]:
    temperatures = peer.settings.temperatures().tolist()
    return [
        max(peer.anneal(row, tokens[tokens > END].tolist(), temperatures, seed)[1] for seed, tokens in enumerate(own))
        for row, own in zip(u, starts, strict=True)
    ]


def compare(captioner: Captioner, scenes: list) -> list[str]:
    """jaxcca's time is the whole call, features and starts included. Python is given both."""
    settings, peer, few = captioner.settings, PythonDecoder(captioner), scenes[:PYTHON_SCENES]
    begun = time.perf_counter()
    ours = np.mean(captioner.search(few).scores)
    first = time.perf_counter() - begun
    (_, scoring, _, pool), (queries, _) = captioner._arguments(few, seed=0)
    picks = np.random.default_rng(0).integers(len(pool.tokens), size=(len(few), settings.chains))
    picks = best_starts(pool, scoring, queries, settings.chains) if settings.start == "best" else picks
    python = functools.partial(python_scores, peer, queries.u, np.asarray(pool.tokens[picks]))
    times = np.array([[seconds(captioner.decode, scenes), seconds(python)] for _ in range(ROUNDS)])
    rates = settings.chains * settings.steps * np.array([len(scenes), len(few)]) / times
    return [
        *(f"{rate:,.0f}" for rate in np.median(rates, axis=0).round(-3)),
        f"{np.median(rates[:, 0] / rates[:, 1]):.1f}",
        f"{ours:.3f} / {np.mean(python()):.3f}",
        f"{first:.1f}",
    ]


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    train, held = (corpus.take(corpus.split(name)) for name in ("train", "validation"))
    rows = [
        [name, *compare(jaxcca.caption.train(*train, settings), held.scenes)]
        for name, settings in (("cosine and fluency", NO_NETWORK), ("published", Settings.published()))
    ]
    default = jaxcca.caption.train(*train)  # the Python decoder has no expected BLEU
    first, rate = seconds(default.decode, held.scenes[:1]), len(held.scenes) / seconds(default.decode, held.scenes)
    rows.append(
        [
            "default",
            f"{round(rate * default.settings.chains * default.settings.steps, -3):,.0f}",
            "",
            "",
            "",
            f"{first:.1f}",
        ]
    )
    print_table(["settings", "jaxcca", "Python", "ratio", "mean best score, both", "first call, s"], rows)


if __name__ == "__main__":
    main()
