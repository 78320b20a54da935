"""Sentences as word numbers, and every n-gram in them as a node of one trie."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex

from jaxcca._core.errors import InputError
from jaxcca.data.words import with_spaces

LONGEST_SENTENCE, LONGEST_NGRAM = 1000, 30  # in words
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:['-][\p{L}\p{M}\p{N}]+)*")

PAD, BEGIN, END = range(3)
MARKERS = ("<pad>", "<begin>", "<end>")

Words = tuple[str, ...]


def tokenize(sentence: str) -> Words:
    """Words in lower case, without punctuation. In a script with no spaces, each letter is one.

    >>> tokenize("Mike isn't at Jenny 's see-saw.")
    ('mike', "isn't", 'at', "jenny's", 'see-saw')
    """
    text = unicodedata.normalize("NFKC", sentence).lower().replace("’", "'")
    text = re.sub(r" (?=n't\b|'(?:s|t|re|ve|ll|d|m)\b)", "", text)
    return tuple(_WORD.findall(with_spaces(text, {})))


def require_short(sentences: Sequence[Words]) -> None:
    if len(longest := max(sentences, key=len, default=())) > LONGEST_SENTENCE:
        raise InputError(
            f"the sentence that starts {' '.join(map(str, longest[:8]))!r} has {len(longest):,} words, "
            f"and the limit is {LONGEST_SENTENCE:,}; split it, or leave it out"
        )


def usual_lengths(sentences: Sequence[Words]) -> np.ndarray:
    """Without those of a few that are far longer than the rest, such as a pasted paragraph."""
    lengths = np.array([len(words) for words in sentences])
    return lengths[lengths <= 3 * np.quantile(lengths, 0.9, method="lower")]


class NGrams(NamedTuple):
    """Node 0 stands for no n-gram, and a single word's node is its number. Longer n-grams come later.

    The sentences lie end to end, each between its markers. `ending[e, k]` is the node of the k + 1 tokens
    that end at position e. A node's `parent` is the node without its first token.
    """

    words: Words
    ending: np.ndarray
    sentence: np.ndarray  # of each position
    parent: np.ndarray
    length: np.ndarray
    frequency: np.ndarray
    example: np.ndarray  # a position at which the node ends

    @classmethod
    def of(cls, sentences: Sequence[Words], longest: int) -> "NGrams":
        words = (*MARKERS, *sorted({word for sentence in sentences for word in sentence}))
        number = {word: i for i, word in enumerate(words)}
        tokens = np.array([i for sentence in sentences for i in (BEGIN, *map(number.get, sentence), END)], np.int64)
        ending = np.zeros((len(tokens), longest), np.int32)
        ending[:, 0], parents = tokens, [np.zeros(len(words), np.int64)]
        for k in range(1, longest):
            live = np.flatnonzero((ending[:, k - 1] > 0) & (np.roll(tokens, k - 1) != BEGIN))
            codes, inverse = np.unique(ending[live, k - 1] * np.int64(len(words)) + tokens[live - k], False, True)
            ending[live, k] = sum(map(len, parents)) + inverse
            parents.append(codes // len(words))
        length = np.repeat(np.arange(1, longest + 1), [len(level) for level in parents])
        count, example = np.bincount(ending.ravel(), minlength=len(length)), np.zeros(len(length), np.int64)
        example[ending] = np.arange(len(tokens))[:, None]
        count[0] = length[0] = 0
        return cls(words, ending, np.cumsum(tokens == BEGIN) - 1, np.concatenate(parents), length, count, example)

    @property
    def tokens(self) -> np.ndarray:
        return self.ending[:, 0]

    def levels(self) -> list[np.ndarray]:
        """The nodes of each length, shortest first, so that parents come before children."""
        return [np.flatnonzero(self.length == k + 1) for k in range(self.ending.shape[1])]

    def first(self) -> np.ndarray:
        """Each node's first token."""
        return np.where(self.length > 0, self.tokens[self.example - np.maximum(self.length - 1, 0)], PAD)

    def spelling(self, nodes: np.ndarray) -> np.ndarray:
        """Each node's tokens, padded."""
        offset, length = np.arange(self.ending.shape[1]), self.length[nodes, None]
        return np.where(
            offset < length, self.tokens.take(self.example[nodes, None] - length + 1 + offset, mode="clip"), PAD
        )

    def text(self, tokens: np.ndarray) -> str:
        return " ".join(self.words[token] for token in tokens.tolist() if token > END)

    def rows(self, size: int) -> np.ndarray:
        """The tokens of each sentence, padded or cut to `size`."""
        place = np.arange(len(self.tokens)) - np.flatnonzero(self.tokens == BEGIN)[self.sentence]
        rows, fits = np.zeros((self.sentence[-1] + 1, size), np.int32), place < size
        rows[self.sentence[fits], place[fits]] = self.tokens[fits]
        return rows
