"""Telling a splice from a sentence, by three signs that the training text alone defines.

- Its frame, the sequence of its words' classes, is unseen. Every few words of "the cat is a helicopter" are common, so
  an n-gram model accepts it, but no training sentence has its frame.
- It has a seam: two or three words in a row that training never had.
- It has a shortfall: words in a row that are far rarer than their parts predict, as in "wearing a baseball bat".
  So has a sentence whose first or last word is far rarer in that place than elsewhere, as in "sitting at a table in a".
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy import sparse
from scipy.cluster import hierarchy

from jaxcca.decode.ngrams import BEGIN, END, LONGEST_SENTENCE, PAD, NGrams
from jaxcca.decode.pairs import read, total

LIKENESS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3)  # of the words in a class, for each fineness
SEAM, SHORTFALL = 3, 4  # the longest n-grams of each sign
TOLERANCE = 1.5  # the log of how much rarer than predicted an n-gram may be
_CLUSTERED = 2000  # the commonest words; any other joins the most like it
_REACH = 2
_BY_PLACE = np.random.RandomState(0).randint(2**32, size=(LONGEST_SENTENCE + 3, 1), dtype=np.uint32) | 1


class Splices(NamedTuple):
    """The training frames are a set of hashes: one half is the bucket, and the other is kept in it.

    Each sign weighs −log of the chance that a real new sentence shows it, which Good and Turing estimate from those
    seen once. Where real sentences are all unlike each other, the signs thus count for nothing.
    """

    codes: Array  # word -> a random number of its class at each fineness, and then another
    buckets: Array
    weights: Array  # of the frames, and then of the n-grams from length 2
    log_counts: Array  # by node
    edges: Array  # word -> its shortfall as the first of a sentence, and as the last

    @classmethod
    def of(cls, grams: NGrams, kept: np.ndarray, real: int | None = None) -> "Splices":
        """`kept` lists the nodes. Sentences past the first `real` are altered copies, and do not set the weights."""
        classes, starts = np.tile(word_classes(grams), 2), np.flatnonzero(grams.tokens == BEGIN)
        codes = np.take_along_axis(np.random.RandomState(1).randint(2**32, size=classes.shape, dtype="u4"), classes, 0)
        codes[PAD] = 0
        terms = codes[grams.tokens] * _BY_PLACE[np.arange(len(grams.tokens)) - starts[grams.sentence]]
        first, second = np.hsplit(np.add.reduceat(terms, starts, dtype=np.uint32).astype(np.int64), 2)
        size = len(np.unique(second)) | 1
        hashes, frames = np.unique((first % size << 32) + second, return_inverse=True)
        bucket, half = np.divmod(hashes, 2**32)
        place = np.arange(len(bucket)) - np.searchsorted(bucket, bucket)
        buckets = np.zeros((size, place.max() + 1), np.uint32)
        buckets[bucket, place] = half
        frames, starts = frames[:real], starts[:real]
        nodes = grams.ending[grams.sentence < len(starts), 1:SEAM]
        is_alone = [np.bincount(own.ravel())[own] == 1 for own in (frames, nodes)]
        chances = (np.append(is_alone[0].sum(0), np.logical_or.reduceat(is_alone[1], starts).sum(0)) + 1) / (
            len(starts) + 1
        )
        return cls(codes, buckets, -np.log(chances, dtype=np.float32), _log_counts(grams)[kept], _edges(grams))  # type: ignore[arg-type]

    def __call__(self, tokens: Array, levels: Sequence[Array]) -> tuple[Array, Array]:
        """Return the weighted signs, and the whole shortfall.

        `levels[k]` has the nodes of the k + 1 tokens that end at each word and at the end marker.
        """
        bucket, kept = (read(self.codes, tokens) * _BY_PLACE[: len(tokens)]).sum(0, dtype=np.uint32).reshape(2, -1)
        frames = (read(self.buckets, bucket % len(self.buckets)) != kept[:, None]).all(1)
        seams = [((levels[0] > PAD) & (levels[k] == 0))[k - 1 :].sum(keepdims=True) for k in range(1, SEAM)]
        shortfall = total(_shortfalls([read(self.log_counts, nodes) for nodes in levels[:SHORTFALL]]))
        splice = (jnp.concatenate([frames, *seams]).astype(np.float32) * self.weights).sum()
        first, last = read(self.edges, jnp.stack([tokens[1], (tokens[:-1] * (tokens[1:] == END)).sum()]))
        return splice + self.weights[-1] * shortfall, shortfall + first[0] + last[1]

    def of_training(self, grams: NGrams) -> tuple[np.ndarray, np.ndarray]:
        """Return the same for each training sentence, where only a shortfall is possible."""
        each = _shortfalls(list(_log_counts(grams)[grams.ending.T[:SHORTFALL]]))
        shortfall, (first, last) = np.bincount(grams.sentence[1:], each), _outer_words(grams)
        edges = np.asarray(self.edges)
        return float(self.weights[-1]) * shortfall, shortfall + edges[first, 0] + edges[last, 1]

    def likeness(self, word: Array) -> Array:
        """For each word of the language, the weight of the classes that it shares with this one."""
        shares = (self.codes == self.codes[word][None])[:, : len(LIKENESS)]
        return (shares * self.weights[None, : len(LIKENESS)]).sum(1)


def openness(grams: NGrams, real: int) -> float:
    """Return by how much a new sentence like the first `real` is likelier to have a seam than none, from 0 to 1."""
    is_real = grams.sentence < real
    nodes = grams.ending[is_real, SEAM - 1]
    with_a_seam = np.unique(grams.sentence[is_real][np.bincount(nodes)[nodes] == 1])
    return max(0.0, 2 * len(with_a_seam) / real - 1)


def _outer_words(grams: NGrams) -> tuple[np.ndarray, np.ndarray]:
    """Return the first word of each sentence, and the last."""
    tokens = grams.tokens
    return tokens[1:][tokens[:-1] == BEGIN], tokens[:-1][tokens[1:] == END]


def _edges(grams: NGrams) -> np.ndarray:
    """Compare how often each word opens or closes a sentence with how often it would, if it stood anywhere alike."""
    size, sentences = len(grams.words), grams.sentence[-1] + 1
    predicted = np.bincount(grams.tokens, minlength=size) * sentences / (grams.tokens > END).sum()
    counts = np.column_stack([np.bincount(words, minlength=size) for words in _outer_words(grams)])
    return (np.log1p(predicted)[:, None] - np.log1p(counts) - TOLERANCE).clip(0).astype(np.float32)


def _log_counts(grams: NGrams) -> np.ndarray:
    return np.log1p(grams.frequency, dtype=np.float32)


def _shortfalls(logs: Sequence[Any]) -> Any:
    """At each place but the first, from the log counts of the n-grams that end there. ab × bc / b predicts abc."""
    gaps = (logs[k - 1][1:] + logs[k - 1][:-1] - logs[k - 2][:-1] - logs[k][1:] for k in range(2, len(logs)))
    return sum((gap - TOLERANCE).clip(0) for gap in gaps)


def word_classes(grams: NGrams) -> np.ndarray:
    """Words × fineness. Words are alike as far as the same words stand near them, by Bhattacharyya's coefficient."""
    size, tokens = len(grams.words), grams.tokens
    places, parts = np.flatnonzero(tokens > END), []
    for offset in {*range(-_REACH, _REACH + 1)} - {0}:
        near = (places + offset).clip(0, len(tokens) - 1)
        neighbours = tokens[near] * (grams.sentence[near] == grams.sentence[places])
        parts.append(sparse.csr_array((np.ones(len(places)), (tokens[places], neighbours)), (size, size)))
    counts = np.bincount(tokens[places], minlength=size)
    profiles = sparse.csr_array(sparse.hstack(parts) / (len(parts) * counts.clip(1))[:, None]).sqrt()
    common = np.argsort(-counts, kind="stable")[: min(_CLUSTERED, size - END - 1)]
    theirs = profiles[common].T.tocsr()
    distances = 1 - (profiles[common] @ theirs).toarray()[np.triu_indices(len(common), 1)]
    labels = np.ones((len(common), len(LIKENESS)), np.int64)
    if len(common) > 1:
        tree = hierarchy.linkage(distances.clip(0).round(9), "average")
        labels = np.column_stack([hierarchy.fcluster(tree, 1 - least, "distance") for least in LIKENESS])
    blocks = (profiles[start : start + 4096] @ theirs for start in range(0, size, 4096))
    nearest = np.concatenate([block.toarray().argmax(1) for block in blocks])
    nearest[common] = np.arange(len(common))
    classes = END + labels[nearest]
    classes[: END + 1] = np.arange(END + 1)[:, None]
    return classes
