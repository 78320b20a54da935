"""The annealing decoder in plain Python with dictionaries: the peer that the compiled one is timed against.

It has the same proposal and score, but for expected BLEU. It rescores only the n-grams that an edit touches.
"""

import math
import random
from collections import Counter, defaultdict

import numpy as np

from jaxcca.decode import fluency
from jaxcca.decode.ngrams import BEGIN, END


class PythonDecoder:
    def __init__(self, captioner) -> None:
        table, self.settings = captioner._table, captioner.settings
        grams, strictness = table.grams, captioner._strictness
        self.lengths = range(captioner.min_length, captioner.max_length + 1)
        self.longest, self.longest_phrase = grams.ending.shape[1], int(grams.length[table.nodes].max())
        spelled = [tuple(filter(None, row)) for row in grams.spelling(np.arange(len(grams.length))).tolist()]
        phrases = [spelled[node] for node in table.nodes]
        terms, costs = fluency.charges(grams, self.settings.order, strictness)
        self.terms, self.repetition = dict(zip(spelled, terms.tolist(), strict=True)), costs.tolist()
        self.vectors = dict(zip(phrases, captioner._vectors[:, : captioner.n_components].copy(), strict=True))
        self.uses: dict[tuple, list] = defaultdict(list)
        for left, phrase, right in zip(*(part.tolist() for part in table.in_context()), strict=True):
            self.uses[left, right].append(phrases[phrase])
        self.counts = {context: Counter(uses) for context, uses in self.uses.items()}
        self.spans = [
            [(i, i + k) for k in range(1, self.longest_phrase + 1) for i in range(1, n - k + 2)]
            for n in range(captioner.max_length + 1)
        ]

    def _scan(self, y: tuple, start: int, stop: int, sign: int, change: dict) -> float:
        """Add the phrases that overlap y[start:stop] to `change`, and return those positions' fluency."""
        total = 0.0
        for end in range(start + 1, min(stop + self.longest, len(y) + 1)):
            for begin in range(max(0, end - self.longest_phrase), min(end, stop)):
                if (gram := y[begin:end]) in self.vectors:
                    change[gram] = change.get(gram, 0) + sign
            if self.settings.fluency:
                for begin in range(max(0, end - self.longest), end):
                    if (term := self.terms.get(y[begin:end])) is not None:
                        total += term
                        break
        return total

    def _score(self, u: np.ndarray, y: tuple, vector: np.ndarray, log_probability: float) -> float:
        cosine = float(u @ vector) / math.sqrt(float(vector @ vector) + 1e-12)
        if self.settings.fluency:
            log_probability -= sum(self.repetition[word] for i, word in enumerate(y) if word in y[:i])
        return cosine + self.settings.eta * (len(y) - 2) + self.settings.fluency * log_probability

    def anneal(self, u: np.ndarray, words: list[int], temperatures: list[float], seed: int) -> tuple[tuple, float]:
        """The best sentence that the chain meets, without markers, and its score."""
        rng, y, held = random.Random(seed), (BEGIN, *words, END), {}
        log_probability = self._scan(y, 0, len(y), 1, held)
        vector = sum((self.vectors[phrase] for phrase in held), np.zeros_like(u))
        best, score = y, self._score(u, y, vector, log_probability)
        best_score = score
        for temperature in temperatures:
            start, stop = rng.choice(self.spans[len(y) - 2])
            if (context := (y[start - 1], y[stop])) not in self.uses:
                continue
            old, new = y[start:stop], rng.choice(self.uses[context])
            offer = y[:start] + new + y[stop:]
            if new == old or len(offer) - 2 not in self.lengths:
                continue
            change: dict = {}
            gain = self._scan(offer, start, start + len(new), 1, change) - self._scan(y, start, stop, -1, change)
            moved = vector.copy()
            for phrase, count in change.items():
                if count and (before := held.get(phrase, 0)) in (0, -count):
                    (np.subtract if before else np.add)(moved, self.vectors[phrase], out=moved)
            offered = self._score(u, offer, moved, log_probability + gain)
            if offered > best_score:
                best, best_score = offer, offered
            counts = self.counts[context]
            hastings = counts[old] * len(self.spans[len(y) - 2]) / (counts[new] * len(self.spans[len(offer) - 2]))
            uncooled = 0 if self.settings.cool_eta else self.settings.eta * (len(offer) - len(y))
            log_alpha = (offered - score - uncooled) / temperature + uncooled
            if rng.random() < hastings * math.exp(min(50, log_alpha - self.settings.word_cost * (len(offer) - len(y)))):
                y, vector, score, log_probability = offer, moved, offered, log_probability + gain
                for phrase, count in change.items():
                    held[phrase] = held.get(phrase, 0) + count
        return best[1:-1], best_score
