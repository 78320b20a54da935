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
from jaxtyping import Bool, Float, Int, UInt32
from scipy import sparse
from scipy.cluster import hierarchy

from jaxcca._core.types import AnyArray
from jaxcca.decode.ngrams import BEGIN, END, EXTRA_TOKENS, LONGEST_SENTENCE, MARKERS, PAD, NGrams
from jaxcca.decode.pairs import read, total

LIKENESS = (0.8, 0.7, 0.6, 0.5, 0.4, 0.3)  # how alike the words of a class are, from the finest classes to the coarsest
SEAM = 3  # the longest n-gram whose absence is a seam
SHORTFALL = 4  # the longest n-gram whose count is compared with what its parts predict
TOLERANCE = 1.5  # the log of how much rarer than predicted an n-gram may be
_MOST_CLUSTERED = 2000  # words; the cost is quadratic, so any rarer word joins the class of the one most like it
_REACH = 2  # a word is described by this many neighbours on each side
_BLOCK = 4096  # words whose likeness to all the clustered ones is held at once
_DISTANCE_DECIMALS = 9  # distances are rounded, so that rounding errors break no tie

# A frame's hash is the sum, modulo 2³², of a random code for each word's class times a random odd number for its place.
_HASH_BITS = 32
_PLACE_FACTORS = (
    np.random.RandomState(0).randint(2**_HASH_BITS, size=(LONGEST_SENTENCE + EXTRA_TOKENS, 1), dtype="u4") | 1
)


class Splices(NamedTuple):
    """What a chain needs to measure the three signs.

    A frame has two hashes at each fineness. The first chooses a bucket, and the second is kept in it.

    Each sign weighs −log of the chance that a real new sentence shows it, which Good and Turing estimate from those
    seen once. Where real sentences are all unlike each other, the signs thus count for nothing.

    Attributes:
        codes: A random number for each word's class at each fineness, for the first hash and then for the second.
        buckets: The second hashes of the training frames.
        weights: The weight of an unseen frame at each fineness, and then of an unseen n-gram of each length from 2.
        log_counts: log(1 + frequency) of each node of `Tables`.
        edges: Each word's shortfall as the first word of a sentence, and as the last.
    """

    codes: UInt32[AnyArray, "words hashes"]
    buckets: UInt32[AnyArray, "buckets depth"]
    weights: Float[AnyArray, " signs"]
    log_counts: Float[AnyArray, " nodes"]
    edges: Float[AnyArray, "words 2"]

    @classmethod
    def of(cls, grams: NGrams, kept: np.ndarray, n_real: int | None = None) -> "Splices":
        """Learn the signs from the training sentences. `kept` lists the nodes of `grams` that `Tables` has.

        Sentences past the first `n_real` are altered copies, and do not set the weights.
        """
        classes = np.tile(word_classes(grams), 2)
        random_numbers = np.random.RandomState(1).randint(2**_HASH_BITS, size=classes.shape, dtype="u4")
        codes = np.take_along_axis(random_numbers, classes, axis=0)
        codes[PAD] = 0
        starts = np.flatnonzero(grams.tokens == BEGIN)
        hashes = np.add.reduceat(codes[grams.tokens] * _PLACE_FACTORS[grams.offsets()], starts, dtype=np.uint32)
        buckets, frames = _hash_set(*np.hsplit(hashes.astype(np.int64), 2))

        real_starts = starts[:n_real]
        ngrams = grams.ending[grams.sentence < len(real_starts), 1:SEAM]
        n_with_new_frame = _occurs_once(frames[:n_real]).sum(0)
        n_with_seam = np.logical_or.reduceat(_occurs_once(ngrams), real_starts).sum(0)
        chances = (np.append(n_with_new_frame, n_with_seam) + 1) / (len(real_starts) + 1)
        weights = -np.log(chances, dtype=np.float32)
        return cls(codes, buckets, weights, _log_counts(grams)[kept], _edge_shortfalls(grams))

    def __call__(self, tokens: Array, levels: Sequence[Array]) -> tuple[Array, Array]:
        """Return the weighted signs of one sentence, and its whole shortfall.

        `levels[k]` has the nodes of the k + 1 tokens that end at each word and at the end marker.
        """
        hashes = (read(self.codes, tokens) * _PLACE_FACTORS[: len(tokens)]).sum(0, dtype=np.uint32)
        first_hash, second_hash = hashes.reshape(2, -1)
        is_new_frame = (read(self.buckets, first_hash % len(self.buckets)) != second_hash[:, None]).all(1)
        n_seams = []
        for k in range(1, SEAM):
            is_unseen = (levels[0] > PAD) & (levels[k] == 0)
            n_seams.append(is_unseen[k - 1 :].sum(keepdims=True))  # before that, the sentence has too few tokens
        shortfall = total(_shortfalls([read(self.log_counts, nodes) for nodes in levels[:SHORTFALL]]))
        signs = jnp.concatenate([is_new_frame, *n_seams]).astype(np.float32)
        splice = (signs * self.weights).sum() + self.weights[-1] * shortfall

        last_word = jnp.where(tokens[1:] == END, tokens[:-1], 0).sum()
        first_edges, last_edges = read(self.edges, jnp.stack([tokens[1], last_word]))
        return splice, shortfall + first_edges[0] + last_edges[1]

    def of_training(self, grams: NGrams) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted signs and the whole shortfall of each training sentence, which can have no other sign."""
        by_position = _shortfalls(list(_log_counts(grams)[grams.ending.T[:SHORTFALL]]))
        shortfall = np.bincount(grams.sentence[1:], by_position)
        first_words, last_words = _outer_words(grams)
        edges = np.asarray(self.edges)
        return float(self.weights[-1]) * shortfall, shortfall + edges[first_words, 0] + edges[last_words, 1]

    def likeness(self, word: Array) -> Float[Array, " words"]:
        """Return, for each word of the language, the total weight of the classes that it shares with this one."""
        is_shared = (self.codes == self.codes[word][None])[:, : len(LIKENESS)]
        return jnp.where(is_shared, self.weights[None, : len(LIKENESS)], 0).sum(1)


def _hash_set(first_hashes: np.ndarray, second_hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return buckets that hold the distinct frames, and a number for each frame that is the same for equal ones."""
    n_buckets = len(np.unique(second_hashes)) | 1  # odd, so that every bit of a hash counts
    keys = ((first_hashes % n_buckets) << _HASH_BITS) + second_hashes
    distinct_keys, frames = np.unique(keys, return_inverse=True)
    bucket, second_hash = np.divmod(distinct_keys, 2**_HASH_BITS)
    depth = np.arange(len(bucket)) - np.searchsorted(bucket, bucket)
    buckets = np.zeros((n_buckets, depth.max() + 1), np.uint32)
    buckets[bucket, depth] = second_hash
    return buckets, frames


def _occurs_once(numbers: Int[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    return np.bincount(numbers.ravel())[numbers] == 1


def openness(grams: NGrams, n_real: int) -> float:
    """Return by how much a new sentence like the first `n_real` is likelier to have a seam than none, from 0 to 1."""
    is_real = grams.sentence < n_real
    is_seam = _occurs_once(grams.ending[is_real, SEAM - 1])
    n_with_seam = len(np.unique(grams.sentence[is_real][is_seam]))
    return max(0.0, 2 * n_with_seam / n_real - 1)


def _outer_words(grams: NGrams) -> tuple[np.ndarray, np.ndarray]:
    """Return the first word of each sentence, and the last."""
    tokens = grams.tokens
    return tokens[1:][tokens[:-1] == BEGIN], tokens[:-1][tokens[1:] == END]


def _edge_shortfalls(grams: NGrams) -> Float[np.ndarray, "words 2"]:
    """Return how much less often each word opens, and closes, a sentence than it would if it stood anywhere alike."""
    n_words = len(grams.words)
    predicted = np.bincount(grams.tokens, minlength=n_words) * grams.n_sentences / (grams.tokens > END).sum()
    counts = np.column_stack([np.bincount(words, minlength=n_words) for words in _outer_words(grams)])
    return (np.log1p(predicted)[:, None] - np.log1p(counts) - TOLERANCE).clip(0).astype(np.float32)


def _log_counts(grams: NGrams) -> np.ndarray:
    return np.log1p(grams.frequency, dtype=np.float32)


def _shortfalls(log_counts: Sequence[AnyArray]) -> Any:
    """Return the shortfall at each position but the first, in NumPy or in JAX.

    `log_counts[k]` is of the k + 1 tokens that end at each position. The counts ab × bc / b predict that of abc.
    """
    shortfall: Any = 0
    for k in range(2, len(log_counts)):
        predicted = log_counts[k - 1][1:] + log_counts[k - 1][:-1] - log_counts[k - 2][:-1]
        shortfall = shortfall + (predicted - log_counts[k][1:] - TOLERANCE).clip(0)
    return shortfall


def word_classes(grams: NGrams) -> Int[np.ndarray, "words fineness"]:
    """Return each token's class at each fineness. A marker is a class of its own.

    Words are alike as far as the same words stand near them, by Bhattacharyya's coefficient.
    """
    n_words = len(grams.words)
    counts = np.bincount(grams.tokens[grams.tokens > END], minlength=n_words)
    profiles = _neighbour_profiles(grams, counts)
    common = np.argsort(-counts, kind="stable")[: min(_MOST_CLUSTERED, n_words - len(MARKERS))]
    common_profiles = profiles[common].T.tocsr()

    labels = np.ones((len(common), len(LIKENESS)), np.int64)
    if len(common) > 1:
        distances = 1 - (profiles[common] @ common_profiles).toarray()[np.triu_indices(len(common), 1)]
        tree = hierarchy.linkage(distances.clip(0).round(_DISTANCE_DECIMALS), "average")
        labels = np.column_stack([hierarchy.fcluster(tree, 1 - likeness, "distance") for likeness in LIKENESS])

    blocks = (profiles[start : start + _BLOCK] @ common_profiles for start in range(0, n_words, _BLOCK))
    nearest = np.concatenate([block.toarray().argmax(1) for block in blocks])
    nearest[common] = np.arange(len(common))
    classes = END + labels[nearest]
    classes[: len(MARKERS)] = np.arange(len(MARKERS))[:, None]
    return classes


def _neighbour_profiles(grams: NGrams, counts: Int[np.ndarray, " words"]) -> sparse.csr_array:
    """Return a row for each word: the square roots of the distribution of its neighbours, at each offset in turn."""
    tokens = grams.tokens
    positions = np.flatnonzero(tokens > END)
    shape = (len(counts), len(counts))
    by_offset = []
    for offset in {*range(-_REACH, _REACH + 1)} - {0}:
        nearby = (positions + offset).clip(0, len(tokens) - 1)
        neighbours = np.where(grams.sentence[nearby] == grams.sentence[positions], tokens[nearby], PAD)
        by_offset.append(sparse.csr_array((np.ones(len(positions)), (tokens[positions], neighbours)), shape))
    totals = len(by_offset) * counts.clip(1)
    return sparse.csr_array(sparse.hstack(by_offset) / totals[:, None]).sqrt()
