"""The annealing decoder in plain Python with dictionaries: the peer that the compiled one is timed against.

It has the same proposals and the same score. It rescores only the n-grams that an edit touches, and scores nothing for
a proposal that is out of bounds or changes nothing.
"""

import functools
import math
import random
from collections import Counter, defaultdict

import numpy as np

from jaxcca.caption.consensus import MISSES
from jaxcca.decode import fluency, proposal, splices
from jaxcca.decode.ngrams import BEGIN, END


class PythonProposal:
    """A context is a pair of words, with None for one that may be any."""

    def __init__(self, table, phrases: list[tuple], sentences: list[tuple], backs_off: bool, max_length: int) -> None:
        uses = [(left, phrases[i], right) for left, i, right in np.column_stack(table.in_context()).tolist()]
        if backs_off:
            uses += [(y[i], (), y[i + 1]) for y in sentences for i in range(len(y) - 1)]
        self.shares, self.uses = proposal.BACKOFF if backs_off else (1.0,), defaultdict(list)
        for left, phrase, right in uses:  # the gaps come last
            for context in self.contexts(left, right):
                self.uses[context].append(phrase)
        self.uses[None, None][:0] = [(word,) for word in range(END + 1, len(table.grams.words))]
        self.counts = {context: Counter(own) for context, own in self.uses.items()}
        sizes = range(not backs_off, max(map(len, phrases)) + 1)
        self.spans = [[(i, i + k) for k in sizes for i in range(1, n - k + 2)] for n in range(max_length + 1)]

    def contexts(self, left: int, right: int) -> tuple:
        return ((left, right), (left, None), (None, right), (None, None))[: len(self.shares)]

    def _sources(self, contexts: tuple, old: tuple) -> list[tuple]:
        """Each context that has something to offer: its share, its counts, its uses, and how many may be drawn."""
        return [
            (share, counts, uses, size)
            for share, context in zip(self.shares, contexts, strict=True)
            if (counts := self.counts.get(context))
            and (size := len(uses := self.uses[context]) - (0 if old else counts.get((), 0)))
        ]

    def draw(self, rng: random.Random, y: tuple) -> tuple[int, int, tuple]:
        start, stop = rng.choice(self.spans[len(y) - 2])
        sources = self._sources(self.contexts(y[start - 1], y[stop]), y[start:stop])
        point = rng.random() * sum([source[0] for source in sources])
        for share, _, uses, size in sources:
            if (point := point - share) < 0:
                return start, stop, uses[int(rng.random() * size)]
        return start, stop, y[start:stop]

    def chance(self, y: tuple, start: int, stop: int, new: tuple) -> float:
        total = shares = 0.0
        for share, counts, _, size in self._sources(self.contexts(y[start - 1], y[stop]), y[start:stop]):
            total, shares = total + share * counts.get(new, 0) / size, shares + share
        return total / shares / len(self.spans[len(y) - 2])


class PythonDecoder:
    def __init__(self, captioner) -> None:
        table, self.settings = captioner._table, (settings := captioner.settings)
        grams, tables = table.grams, captioner.language._tables
        self.lengths = range(captioner.min_length, captioner.max_length + 1)
        self.longest, self.longest_phrase = grams.ending.shape[1], int(grams.length[table.nodes].max())
        spelled = [tuple(filter(None, row)) for row in grams.spelling(np.arange(len(grams.length))).tolist()]
        phrases = [spelled[node] for node in table.nodes]
        sentences = [tuple(y.tolist()) for y in np.split(grams.tokens, np.flatnonzero(grams.tokens == BEGIN)[1:])]
        backs_off = settings.proposal == "backoff"
        self.proposal = PythonProposal(table, phrases, sentences, backs_off, captioner.max_length)
        self.vectors = dict(zip(phrases, captioner._vectors[:, : captioner.n_components].copy(), strict=True))
        self.nodes = dict(zip(phrases, np.asarray(tables.phrases).tolist(), strict=True))

        terms, costs = fluency.charges(grams, settings.order, captioner._strictness)
        self.terms, self.repetition = dict(zip(spelled, terms.tolist(), strict=True)), costs.tolist()
        self.log_counts = dict(zip(spelled, np.log1p(grams.frequency).tolist(), strict=True))
        *frames, self.pair, self.triple = np.asarray(tables.splices.weights).tolist()
        self.frames = [
            (weight, classes.__getitem__, {tuple(map(classes.__getitem__, y)) for y in sentences})
            for weight, classes in zip(frames, splices.word_classes(grams).T.tolist(), strict=True)
        ]
        self.signs = functools.lru_cache(2**20)(self._signs)

    def _signs(self, last: tuple) -> float:
        """The seams and shortfalls that end at the last of up to four tokens."""
        total = self.pair * (last[-2:] not in self.terms) + self.triple * (
            len(last) > 2 and last[-3:] not in self.terms
        )
        for gram in (last[-size:] for size in range(3, min(len(last), self.longest) + 1)):
            left, right, middle, whole = (
                self.log_counts.get(own, 0) for own in (gram[:-1], gram[1:], gram[1:-1], gram)
            )
            total += self.triple * max(0, left + right - middle - whole - splices.TOLERANCE)
        return total

    def _scan(self, y: tuple, start: int, stop: int, sign: int, change: dict) -> tuple[float, float]:
        """Add the phrases that overlap y[start:stop] to `change`. Return those positions' fluency and signs."""
        total = signs = 0.0
        for end in range(start + 1, min(stop + self.longest, len(y) + 1)):
            for begin in range(max(0, end - self.longest_phrase), min(end, stop)):
                if (gram := y[begin:end]) in self.vectors:
                    change[gram] = change.get(gram, 0) + sign
            if self.settings.fluency:
                for begin in range(max(0, end - self.longest), end):
                    if (term := self.terms.get(y[begin:end])) is not None:
                        total += term
                        break
            if self.settings.splice_cost and end < stop + splices.SHORTFALL:
                signs += self.signs(y[max(0, end - splices.SHORTFALL) : end])
        return total, signs

    def _score(self, u: np.ndarray, y: tuple, vector: np.ndarray, terms: float, signs: float, gain: float) -> tuple:
        """The score and the log probability, from the parts that an edit updates."""
        settings = self.settings
        if settings.fluency:
            terms -= sum(self.repetition[word] for i, word in enumerate(y) if word in y[:i])
        for weight, class_of, frames in self.frames if settings.splice_cost else ():
            if tuple(map(class_of, y)) in frames:  # and so are the coarser ones
                break
            signs += weight
        score = float(u @ vector) / math.sqrt(float(vector @ vector) + 1e-12) + settings.eta * (len(y) - 2)
        score += settings.consensus * (gain - MISSES * (len(y) - 2)) - settings.splice_cost * signs
        return score + settings.fluency * terms, terms

    def anneal(self, u: np.ndarray, gains: list | None, words: list, temperatures: list[float], seed: int) -> tuple:
        """The best sentence that the chain meets, without markers, and its score. `gains` are by node."""
        rng, y, held, settings = random.Random(seed), (BEGIN, *words, END), {}, self.settings
        terms, signs = self._scan(y, 0, len(y), 1, held)
        gain = sum(gains[self.nodes[phrase]] for phrase in held) if gains else 0
        vector = sum((self.vectors[phrase] for phrase in held), np.zeros_like(u))
        score, log_probability = self._score(u, y, vector, terms, signs, gain)
        best, best_score = y, score
        for temperature in temperatures:
            start, stop, new = self.proposal.draw(rng, y)
            old, offer = y[start:stop], y[:start] + new + y[stop:]
            if new == old or len(offer) - 2 not in self.lengths:
                continue
            change: dict = {}
            added, lost = self._scan(offer, start, start + len(new), 1, change), self._scan(y, start, stop, -1, change)
            moved, gained = vector.copy(), gain
            for phrase, count in change.items():
                if count and (before := held.get(phrase, 0)) in (0, -count):
                    (np.subtract if before else np.add)(moved, self.vectors[phrase], out=moved)
                    if gains:
                        gained += (-1 if before else 1) * gains[self.nodes[phrase]]
            parts = moved, terms + added[0] - lost[0], signs + added[1] - lost[1], gained
            offered, likely = self._score(u, offer, *parts)
            if offered > best_score:
                best, best_score = offer, offered
            growth = len(new) - len(old)
            uncooled = 0 if settings.cool_eta else settings.eta * growth
            log_alpha = (offered - score - uncooled) / temperature + uncooled - settings.word_cost * growth
            log_alpha += settings.prior * (likely - log_probability)
            back = self.proposal.chance(offer, start, start + len(new), old)
            if rng.random() * self.proposal.chance(y, start, stop, new) < back * math.exp(min(50, log_alpha)):
                y, score, log_probability, (vector, terms, signs, gain) = offer, offered, likely, parts
                for phrase, count in change.items():
                    held[phrase] = held.get(phrase, 0) + count
        return best[1:-1], best_score
