"""Sentences as tokens, and every n-gram in them as a node of one trie. All the decoder's counts start from here."""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import regex
from jaxtyping import Int

from jaxcca._core.errors import InputError
from jaxcca.data.text.words import with_spaces

# The most words in a sentence and in an n-gram. The size of a compiled chain grows with each.
LONGEST_SENTENCE = 1000
LONGEST_NGRAM = 30

PAD, BEGIN, END = range(3)  # the first tokens; the words follow
MARKERS = ("<pad>", "<begin>", "<end>")
EXTRA_TOKENS = 3  # in a row of tokens, besides the words: the two markers, and a pad that is always last

_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+(?:['-][\p{L}\p{M}\p{N}]+)*")
_SPACE_BEFORE_CLITIC = re.compile(r" (?=n't\b|'(?:s|t|re|ve|ll|d|m)\b)")
_QUOTED_WORDS = 8  # of a sentence, in an error
# A sentence is unusual if it is this many times as long as that quantile of the lengths.
_UNUSUAL_FACTOR = 3
_UNUSUAL_QUANTILE = 0.9

Words = tuple[str, ...]


def tokenize(sentence: str) -> Words:
    """Return the words in lower case, without punctuation. In a script with no spaces, each letter is a word.

    >>> tokenize("Mike isn't at Jenny 's see-saw.")
    ('mike', "isn't", 'at', "jenny's", 'see-saw')
    """
    text = unicodedata.normalize("NFKC", sentence).lower().replace("’", "'")
    text = _SPACE_BEFORE_CLITIC.sub("", text)
    return tuple(_WORD.findall(with_spaces(text, {})))


def require_short(sentences: Sequence[Words]) -> None:
    """Raise `InputError` if a sentence has more words than the decoder allows."""
    longest = max(sentences, key=len, default=())
    if len(longest) > LONGEST_SENTENCE:
        opening = " ".join(map(str, longest[:_QUOTED_WORDS]))
        raise InputError(
            f"the sentence that starts {opening!r} has {len(longest):,} words, "
            f"and the limit is {LONGEST_SENTENCE:,}; split it, or leave it out"
        )


def usual_lengths(sentences: Sequence[Words]) -> np.ndarray:
    """Return the sentences' lengths, without any that are far above the rest, such as that of a pasted paragraph."""
    lengths = np.array([len(words) for words in sentences])
    return lengths[lengths <= _UNUSUAL_FACTOR * np.quantile(lengths, _UNUSUAL_QUANTILE, method="lower")]


class NGrams(NamedTuple):
    """Every n-gram of some sentences, up to a length, numbered as a node.

    Node 0 stands for no n-gram, and the node of a single word is its token. Longer n-grams come later. A position
    counts along the sentences, which lie end to end, each between its markers.

    Attributes:
        words: The word that each token stands for.
        ending: `ending[position, k]` is the node of the k + 1 tokens that end there, or 0 if the sentence has fewer.
        sentence: The number of the sentence that each position is in.
        parent: Each node without its first token.
        length: The number of tokens in each node.
        frequency: How often each node occurs.
        example: A position at which each node ends.
    """

    words: Words
    ending: Int[np.ndarray, "positions longest"]
    sentence: Int[np.ndarray, " positions"]
    parent: Int[np.ndarray, " nodes"]
    length: Int[np.ndarray, " nodes"]
    frequency: Int[np.ndarray, " nodes"]
    example: Int[np.ndarray, " nodes"]

    @classmethod
    def of(cls, sentences: Sequence[Words], longest: int) -> "NGrams":
        """Return the n-grams of up to `longest` tokens."""
        words = (*MARKERS, *sorted({word for sentence in sentences for word in sentence}))
        token_of = {word: token for token, word in enumerate(words)}
        marked = ((BEGIN, *map(token_of.get, sentence), END) for sentence in sentences)
        tokens = np.array([token for sentence in marked for token in sentence], np.int64)

        ending = np.zeros((len(tokens), longest), np.int32)
        ending[:, 0] = tokens
        parents_by_length = [np.zeros(len(words), np.int64)]
        for k in range(1, longest):
            # An n-gram grows by the token before it, unless it already starts at the beginning of its sentence.
            growing = np.flatnonzero((ending[:, k - 1] > 0) & (np.roll(tokens, k - 1) != BEGIN))
            codes = ending[growing, k - 1] * np.int64(len(words)) + tokens[growing - k]
            distinct_codes, ranks = np.unique(codes, return_inverse=True)
            ending[growing, k] = sum(map(len, parents_by_length)) + ranks
            parents_by_length.append(distinct_codes // len(words))

        parent = np.concatenate(parents_by_length)
        length = np.repeat(np.arange(1, longest + 1), [len(level) for level in parents_by_length])
        length[0] = 0
        frequency = np.bincount(ending.ravel(), minlength=len(parent))
        frequency[0] = 0
        example = np.zeros(len(parent), np.int64)
        example[ending] = np.arange(len(tokens))[:, None]
        sentence = np.cumsum(tokens == BEGIN) - 1
        return cls(words, ending, sentence, parent, length, frequency, example)

    @property
    def tokens(self) -> Int[np.ndarray, " positions"]:
        return self.ending[:, 0]

    @property
    def n_sentences(self) -> int:
        return self.sentence[-1] + 1

    def levels(self) -> list[np.ndarray]:
        """Return the nodes of each length, shortest first, so that parents come before children."""
        return [np.flatnonzero(self.length == k + 1) for k in range(self.ending.shape[1])]

    def first(self) -> Int[np.ndarray, " nodes"]:
        """Return each node's first token."""
        start = self.example - np.maximum(self.length - 1, 0)
        return np.where(self.length > 0, self.tokens[start], PAD)

    def last(self) -> Int[np.ndarray, " nodes"]:
        """Return each node's last token. That of node 0 is arbitrary."""
        return self.tokens[self.example]

    def spelling(self, nodes: np.ndarray) -> Int[np.ndarray, "nodes longest"]:
        """Return the tokens of these nodes, padded."""
        offset = np.arange(self.ending.shape[1])
        length = self.length[nodes, None]
        positions = self.example[nodes, None] - length + 1 + offset
        return np.where(offset < length, self.tokens.take(positions, mode="clip"), PAD)

    def text(self, tokens: np.ndarray) -> str:
        """Return the words of a row of tokens, with spaces between them."""
        return " ".join(self.words[token] for token in tokens.tolist() if token > END)

    def offsets(self) -> Int[np.ndarray, " positions"]:
        """Return how far each position is from the begin marker of its sentence."""
        starts = np.flatnonzero(self.tokens == BEGIN)
        return np.arange(len(self.tokens)) - starts[self.sentence]

    def rows(self, size: int) -> Int[np.ndarray, "sentences size"]:
        """Return the tokens of each sentence, padded or cut to `size`."""
        offsets = self.offsets()
        fits = offsets < size
        rows = np.zeros((self.n_sentences, size), np.int32)
        rows[self.sentence[fits], offsets[fits]] = self.tokens[fits]
        return rows
