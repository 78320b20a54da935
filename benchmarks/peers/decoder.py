"""Proposals a second of the compiled decoder and of plain Python, on the validation scenes.

python -m benchmarks decoder
"""

import functools
import warnings

import jax
import numpy as np

import jaxcca
from benchmarks.common import data_folder, print_table, seconds
from benchmarks.peers.python_decoder import PythonDecoder
from jaxcca import decode
from jaxcca.caption import Captioner, Settings
from jaxcca.caption.search import PROPOSALS, best_starts
from jaxcca.decode.ngrams import END

ROUNDS, PYTHON_SCENES = 5, 24


def starts(captioner: Captioner, scenes: list) -> np.ndarray:
    """Scenes × chains × tokens."""
    (_, scoring, _, pool), (queries, *_) = captioner._arguments(scenes, seed=0)
    settings = captioner.settings
    picks = np.random.default_rng(0).integers(len(pool.tokens), size=(len(scenes), settings.chains))
    picks = best_starts(pool, scoring, queries, settings.chains) if settings.start == "best" else picks
    return np.asarray(pool.tokens[picks])


def in_python(captioner: Captioner, scenes: list):
    """A function that gives each scene's best score."""
    peer, energy, firsts = PythonDecoder(captioner), jax.device_get(captioner.energy(scenes)), starts(captioner, scenes)
    gains = [None] * len(scenes) if energy.gains is None else energy.gains.tolist()
    temperatures = captioner.settings.temperatures().tolist()
    return lambda: [
        max(peer.anneal(u, gain, y[y > END].tolist(), temperatures, seed)[1] for seed, y in enumerate(own))
        for u, gain, own in zip(energy.u, gains, firsts, strict=True)
    ]


def in_own_jit(captioner: Captioner, scenes: list):
    """The same chains, as a user would write them: one plain `jit`, with no options."""
    settings, tokens = captioner.settings, starts(captioner, scenes)
    eta, proposal = 0 if settings.cool_eta else settings.eta, PROPOSALS[settings.proposal]
    steering = {"eta": eta, "word_cost": settings.word_cost, "prior": settings.prior}
    anneal = functools.partial(decode.anneal, proposal=proposal, **steering)
    run = jax.jit(jax.vmap(jax.vmap(anneal, (0, None, None, 0, None)), (0, None, 0, 0, None)))
    keys = jax.random.split(jax.random.key(0), tokens.shape[:2])
    arguments = keys, captioner.language, captioner.energy(scenes), tokens, settings.temperatures()
    return lambda: jax.block_until_ready(run(*arguments))


def compare(captioner: Captioner, scenes: list) -> list[str]:
    """The captioner's time is the whole call, features and starts included. The others are given both."""
    settings, few = captioner.settings, scenes[:PYTHON_SCENES]
    first = seconds(captioner.decode, few)
    own, python = in_own_jit(captioner, scenes), in_python(captioner, few)
    own()
    times = [[seconds(captioner.decode, scenes), seconds(own), seconds(python)] for _ in range(ROUNDS)]
    rates = settings.chains * settings.steps * np.array([len(scenes), len(scenes), len(few)]) / times
    ours, own_rate, python_rate = np.median(rates, axis=0).round(-3)
    ratios = np.median(rates[:, :1] / rates[:, 1:], axis=0)
    return [
        f"{ours:,.0f}",
        f"{own_rate:,.0f}",
        f"{ratios[0]:.2f}",
        f"{python_rate:,.0f}",
        f"{ratios[1]:.1f}",
        f"{np.mean(captioner.search(few).scores):.3f} / {np.mean(python()):.3f}",
        f"{first:.1f}",
    ]


def main() -> None:
    warnings.simplefilter("ignore", jaxcca.JaxccaWarning)
    corpus = jaxcca.scenes.load(data_folder("abstract_scenes"))
    train, held = (corpus.take(corpus.split(name)) for name in ("train", "validation"))
    rows = [
        [name, *compare(jaxcca.caption.train(*train, settings), held.scenes)]
        for name, settings in (("default", Settings()), ("published", Settings.published()))
    ]
    peers = "your own `jit`", "× your own", "Python", "× Python"
    print_table(["settings", "captioner", *peers, "mean best score, both", "first call, s"], rows)


if __name__ == "__main__":
    main()
