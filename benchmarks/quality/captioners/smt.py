"""SMT (Ortiz, Wolff and Lapata 2015): choose a pair of objects, encode its relation, and translate that by phrases.

A classifier chooses the pair, since their integer program has nothing more to do for one sentence. IBM Model 1 and a
monotone beam search stand in for GIZA++ and Moses.
"""

import functools
import heapq
import itertools
import math
from collections import Counter, defaultdict

import numpy as np

from benchmarks.quality.captioners.choosing import grounded, selector, tuned
from jaxcca.caption.scoring import grouped
from jaxcca.decode.fluency import fluency_terms
from jaxcca.decode.ngrams import NGrams
from jaxcca.scenes import Scene, features

ORDER, BEAM, OPTIONS = 4, 12, 12
WEIGHTS = np.array([1, 0.3, 0.5, 0.3, 0])  # log p(target | source), the reverse, language model, words, phrases


@functools.cache
def encode(a, b):
    """The source sentence, such as: mike, kicking, smiling, just in front, soccer ball."""
    found = [name.split(": ") for name in features(Scene((a, b)), False)]
    own = {family: text for family, text in found if family in ("pose", "expression") and text.startswith(a.name)}
    attitude = [own[family].split(maxsplit=1)[1] for family in ("pose", "expression") if family in own]
    touch = [family for family, _ in found if family in ("head", "hand")]
    facing = [
        text.removeprefix(b.name).removesuffix(a.name)
        for family, text in found
        if family == "facing" and text.endswith(a.name)
    ]
    place = ("near " if math.dist((a.x, a.y), (b.x, b.y)) < 130 else "far ") + ("below" if b.y > a.y else "above")
    return a.name, *attitude, [*touch[::-1], *facing, place][0], b.name


def model_one(corpus, rounds=5):
    """For each pair of sentences, the source position of each target word, or -1 for none."""
    t = defaultdict(lambda: 1.0)
    for _ in range(rounds):
        counts, totals = defaultdict(float), defaultdict(float)
        for source, target in corpus:
            for word in target:
                whole = sum(t[own, word] for own in ("", *source))
                for own in ("", *source):
                    counts[own, word] += (share := t[own, word] / whole)
                    totals[own] += share
        t = {pair: count / totals[pair[0]] for pair, count in counts.items()}
    return [
        [int(np.argmax([t[own, word] for own in ("", *source)])) - 1 for word in target] for source, target in corpus
    ]


def phrase_table(corpus):
    """The pairs of phrases that no link leaves, by the intersection of both directions' alignments."""
    pairs = Counter()
    for (source, target), forth, back in zip(
        corpus, model_one(corpus), model_one([own[::-1] for own in corpus]), strict=True
    ):
        links = [(i, j) for j, i in enumerate(forth) if i >= 0 and back[i] == j]
        for (a, b), (c, d) in itertools.product(
            *(itertools.combinations(range(len(own) + 1), 2) for own in (source, target))
        ):
            edges_agree = (a == 0) == (c == 0) and (b == len(source)) == (d == len(target))  # decoding is monotone
            inside = [(a <= i < b, c <= j < d) for i, j in links] if edges_agree and d - c <= 7 else []
            if (True, True) in inside and all(x == y for x, y in inside):
                pairs[source[a:b], target[c:d]] += 1
    totals, table = Counter(), defaultdict(list)
    for (source, target), count in pairs.items():
        totals.update({(0, source): count, (1, target): count})
    for (source, target), count in pairs.most_common():
        if len(table[source]) < OPTIONS:
            # The discount keeps a pair that was seen once from being certain.
            table[source].append(
                (target, *(math.log((count - 0.7) / totals[key]) for key in ((0, source), (1, target))))
            )
    return table


def language_model(sentences):
    """log P of some words after a history, in the form whose terms need no state."""
    grams = NGrams.of(sentences, ORDER)
    spelled = (tuple(grams.words[i] for i in row if i) for row in grams.spelling(np.arange(len(grams.length))).tolist())
    terms = dict(zip(spelled, fluency_terms(grams, ORDER).tolist(), strict=True))

    @functools.cache
    def score(history, words):
        y, ends = history + words, range(len(history) + 1, len(history + words) + 1)
        return sum(next(terms[y[i:end]] for i in range(max(0, end - ORDER), end) if y[i:end] in terms) for end in ends)

    return score


def smt(train, validation, scenes, seed):
    table = phrase_table(
        [(encode(*own), tuple(words)) for _, words, _, own in grounded(train) if len(set(own)) == len(own) == 2]
    )
    fluency = language_model([tuple(text.split()) for group in grouped(train.captions) for text in group])
    select = selector(train, (2,), 4)

    @functools.cache
    def translate(source):
        stacks = [[(("<begin>",), np.zeros(len(WEIGHTS)))]]
        for end in range(1, len(source) + 1):
            found, last = {}, ("<end>",) * (end == len(source))
            for start in range(end):
                for (y, values), (words, forth, back) in itertools.product(stacks[start], table[source[start:end]]):
                    own = values + np.array([forth, back, fluency(y[1 - ORDER :], words + last), len(words), 1])
                    found[y + words] = max(own, found.get(y + words, own), key=WEIGHTS.dot)
            stacks.append(heapq.nlargest(BEAM, found.items(), key=lambda item: WEIGHTS @ item[1]))
        return stacks[-1]

    def candidates(scene):
        return [
            (" ".join(y[1:]), [*values, salience])
            for pair, salience in select(scene)
            for y, values in translate(encode(*pair))
        ]

    return tuned(lambda scenes: list(map(candidates, scenes)), train, validation, scenes, [*WEIGHTS, 2])
