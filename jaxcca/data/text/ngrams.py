"""Counting n-grams. Each distinct word is analysed once, and the sentences' counts follow by array operations.

A word here is whatever stands between spaces. Its tokens are the true words and the marks of punctuation in it.
"""

import array
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxcca.data.text.words import Lexicon, normalize, tokenizer, with_spaces

Numbering = Callable[[str], int]  # an n-gram's column, or -1 to leave it out


class Lists(NamedTuple):
    """Lists of numbers, end to end. List i is `items[starts[i] : starts[i + 1]]`."""

    items: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, lists: Iterable[Iterable[str]], number: Numbering) -> "Lists":
        """Return lists of strings as lists of their numbers."""
        items = array.array("q")
        starts = [0]
        for strings in lists:
            items.extend(map(number, strings))
            starts.append(len(items))
        return cls(np.array(items, np.int64), np.array(starts))

    @property
    def n_lists(self) -> int:
        return len(self.starts) - 1

    @property
    def owners(self) -> np.ndarray:
        """The number of the list that each item is in."""
        return np.repeat(np.arange(self.n_lists), np.diff(self.starts))

    def expand(self, parts: "Lists") -> "Lists":
        """Return these lists with all of list j of `parts` in place of each item j."""
        sizes = np.diff(parts.starts)[self.items]
        edges = np.concatenate([[0], np.cumsum(sizes)])
        shifts = parts.starts[self.items] - edges[:-1]  # from an item's place in the result to its place in `parts`
        places = np.arange(edges[-1]) + np.repeat(shifts, sizes)
        return Lists(parts.items[places], edges[self.starts])


def new_numbering() -> dict[str, int]:
    """Return a dict that gives the next number from 0 to each key that it has not seen."""
    return defaultdict(itertools.count().__next__)


class Sentences:
    """Sentences that have been split at white space, each as a list of the numbers of its `words`."""

    def __init__(self, sentences: Sequence[str], lexicon: Lexicon) -> None:
        self.words = new_numbering()
        self.tokenize = tokenizer(lexicon)
        split = (with_spaces(normalize(sentence), lexicon).split() for sentence in sentences)
        self.lists = Lists.of(split, self.words.__getitem__)

    def count(self, analyzer: str, lengths: Sequence[int], number: Numbering, width: int = 0) -> sparse.csr_array:
        """Return the counts as sentences × n-grams, in at least `width` columns. `analyzer` is "word" or "char_wb".

        With no `width` the vocabulary is being learned, and a run of words that occurs once is left out.
        """
        sizes = range(lengths[0], lengths[1] + 1)
        if analyzer == "word":
            rows, columns = self._word_ngrams(sizes, number, least_count=1 if width else 2)
            return _counts(rows, columns, self.lists.n_lists, width)
        ngrams = Lists.of((_character_ngrams(word, sizes) for word in self.words), number)
        words_by_ngrams = _counts(ngrams.owners, ngrams.items, len(self.words), width)
        sentences_by_words = _counts(self.lists.owners, self.lists.items, self.lists.n_lists, len(self.words))
        return sentences_by_words @ words_by_ngrams

    def _word_ngrams(self, sizes: range, number: Numbering, least_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the sentence and the column of each occurrence of a run of tokens.

        The runs grow by one token at a time. `terms` are the distinct runs of the present size. For each occurrence,
        `codes` has its place among them, and `ends` the place of its last token among all the tokens.
        """
        token_numbers = new_numbering()
        tokens = self.lists.expand(Lists.of(map(self.tokenize, self.words), token_numbers.__getitem__))
        spellings = list(token_numbers)
        n_tokens = len(spellings)
        sentence_of = tokens.owners

        terms = spellings
        codes = tokens.items
        ends = np.arange(len(tokens.items))
        rows = []
        columns = []
        for size in range(1, sizes.stop):
            if size > 1:
                next_sentence_start = tokens.starts[sentence_of[ends] + 1]
                can_grow = ends + 1 < next_sentence_start
                ends = ends[can_grow] + 1
                # A longer run is a pair of a shorter one and a token, which is coded as one number.
                pairs, codes = np.unique(codes[can_grow] * n_tokens + tokens.items[ends], return_inverse=True)
                is_common = np.bincount(codes) >= least_count
                stays = is_common[codes]
                ends = ends[stays]
                codes = (np.cumsum(is_common) - 1)[codes[stays]]
                terms = [
                    f"{terms[pair // n_tokens]} {spellings[pair % n_tokens]}" for pair in pairs[is_common].tolist()
                ]
            if size in sizes:
                term_columns = np.fromiter(map(number, terms), np.int64, len(terms))
                rows.append(sentence_of[ends])
                columns.append(term_columns[codes])
        return np.concatenate(rows), np.concatenate(columns)


def _character_ngrams(word: str, sizes: range) -> list[str]:
    """Return the n-grams of a word with a space at each end. One that is too short for any size counts once, whole."""
    padded = f" {word} "
    if len(padded) < sizes.start:
        return [padded]
    return [padded[start : start + size] for size in sizes for start in range(len(padded) - size + 1)]


def _counts(rows: np.ndarray, columns: np.ndarray, height: int, least_width: int) -> sparse.csr_array:
    """Return how often each pair of a row and a column occurs. A column of -1 is left out."""
    is_kept = columns >= 0
    width = max(least_width, int(columns.max(initial=-1)) + 1)
    places = rows[is_kept].astype(np.int32), columns[is_kept].astype(np.int32)
    return sparse.csr_array((np.ones(is_kept.sum(), np.float32), places), (height, width))
