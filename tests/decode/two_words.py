"""A language of two words, which is small enough to enumerate, and its scores by brute force."""

import functools
import itertools
import math
from collections import Counter

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxcca import decode
from jaxcca.caption.energy import Energy
from jaxcca.decode import Language, tables
from jaxcca.decode.phrases import PhraseTable

MAX_LENGTH, ETA, FLUENCY, ORDER = 4, 0.15, 0.1, 3
SPACE = [y for n in range(1, MAX_LENGTH + 1) for y in itertools.product("ab", repeat=n)]
# Every sentence occurs, so that every edit has a reverse. Uneven counts make Q far from symmetric.
CORPUS = [y for y in SPACE for _ in range(1 + 4 * y.count("a") ** 2)]
TABLE = PhraseTable.frequent(CORPUS, longest=2, min_count=1, window=ORDER)
VECTORS = np.random.default_rng(0).normal(size=(len(TABLE.nodes), 4)).astype(np.float32)
U = np.array([0.5, -0.5, 0.5, 0.5], np.float32)
ENERGY = Energy(U, 0.0, ETA, FLUENCY, 0.0, 0.0, 0.0, 0.0, None)
LANGUAGE = Language(tables.build(TABLE, VECTORS, ORDER), TABLE.grams.words, 1, MAX_LENGTH)
ROWS, LENGTHS = LANGUAGE.encode(list(map(" ".join, SPACE))), np.array(list(map(len, SPACE)))
KEY = jax.random.key(0)


def kneser_ney(corpus, order):
    """log P(sentence), straight from the recursion of Chen and Goodman."""
    marked = [("<", *y, ">") for y in corpus]
    raw = Counter(y[i : i + n] for y in marked for n in range(1, order + 1) for i in range(len(y) - n + 1))
    before = Counter(gram[1:] for gram in raw)
    count = {g: c if len(g) == order or g[0] == "<" else before[g] for g, c in raw.items() if g != ("<",)}

    @functools.cache
    def probability(gram):
        if not gram:
            return 1 / sum(len(g) == 1 for g in count)
        level = {g: c for g, c in count.items() if len(g) == len(gram)}
        once, twice = (1 + list(level.values()).count(n) for n in (1, 2))
        discount, rivals = once / (once + 2 * twice), [c for g, c in level.items() if g[:-1] == gram[:-1]]
        if not rivals:
            return probability(gram[1:])
        return (max(count.get(gram, 0) - discount, 0) + discount * len(rivals) * probability(gram[1:])) / sum(rivals)

    return lambda y: sum(math.log(probability(("<", *y, ">")[max(0, e - order) : e])) for e in range(2, len(y) + 3))


def vector(table, vectors, y):
    text = f" {' '.join(y)} "
    return sum((v for phrase, v in zip(table.texts(), vectors, strict=True) if f" {phrase} " in text), 0 * vectors[0])


@functools.cache
def exact_scores():
    log_probability = kneser_ney(CORPUS, ORDER)
    cosines = [U @ (v := vector(TABLE, VECTORS, y)) / np.linalg.norm(v) for y in SPACE]
    return np.array([c + ETA * len(y) + FLUENCY * log_probability(y) for c, y in zip(cosines, SPACE, strict=True)])


def distance_from_target(energy, log_target, language=LANGUAGE, chains=2000, steps=300, **options):
    def run(keys):
        def advance(state, key):
            state = decode.step(key, state, language, energy, 0.5, **options)[0]
            return state, state.tokens

        return jax.lax.scan(advance, decode.init(language, energy, ROWS[1]), keys)[1][steps // 2 :: 3]

    drawn = np.concatenate(jax.jit(jax.vmap(run))(jax.random.split(KEY, (chains, steps))))
    shares = np.array([(drawn == row).all(1).mean() for row in ROWS])
    assert_allclose(shares.sum(), 1)
    return np.abs(shares - np.exp(log_target) / np.exp(log_target).sum()).sum() / 2
