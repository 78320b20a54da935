"""Counting n-grams. Each distinct word is analysed once, and the sentences' counts follow by array operations."""

import array
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca.data.words import Lexicon, normalize, tokenizer, with_spaces

Numbering = Callable[[str], int]  # an n-gram's column, or -1 to leave it out


class Lists(NamedTuple):
    """Lists of numbers, end to end. List i is `items[starts[i] : starts[i + 1]]`."""

    items: np.ndarray
    starts: np.ndarray

    @classmethod
    def of(cls, lists: Iterable[Iterable[str]], number: Numbering) -> "Lists":
        items, starts = array.array("q"), [0]
        for own in lists:
            items.extend(map(number, own))
            starts.append(len(items))
        return cls(np.array(items, np.int64), np.array(starts))

    @property
    def owners(self) -> np.ndarray:
        """The list that each item is in."""
        return np.repeat(np.arange(len(self.starts) - 1), np.diff(self.starts))

    def expand(self, parts: "Lists") -> "Lists":
        """With list j of `parts` in place of each item j."""
        sizes = np.diff(parts.starts)[self.items]
        edges = np.concatenate([[0], np.cumsum(sizes)])
        places = np.arange(edges[-1]) + np.repeat(parts.starts[self.items] - edges[:-1], sizes)
        return Lists(parts.items[places], edges[self.starts])


def new_numbers() -> dict[str, int]:
    """It gives the next number to each key that it has not seen."""
    return defaultdict(itertools.count().__next__)


class Sentences:
    """Split at white space."""

    def __init__(self, sentences: Sequence[str], lexicon: Lexicon) -> None:
        self.words, self.tokenize = new_numbers(), tokenizer(lexicon)
        self.lists = Lists.of(
            (with_spaces(normalize(own), lexicon).split() for own in sentences), self.words.__getitem__
        )

    def count(self, analyzer: str, lengths: Sequence[int], number: Numbering, width: int = 0) -> Any:
        """Sentences × n-grams, in at least `width` columns. `analyzer` is "word" or "char_wb".

        With no `width` the vocabulary is being learned, and a run of words that occurs once is left out.
        """
        sizes, rows = range(lengths[0], lengths[1] + 1), len(self.lists.starts) - 1
        if analyzer == "word":
            return _counts(*self._of_tokens(sizes, number, 1 if width else 2), rows, width)
        pieces = Lists.of((_of_characters(word, sizes) for word in self.words), number)
        in_words = _counts(pieces.owners, pieces.items, len(self.words), width)
        return _counts(self.lists.owners, self.lists.items, rows, len(self.words)) @ in_words

    def _of_tokens(self, sizes: range, number: Numbering, least: int) -> tuple[np.ndarray, np.ndarray]:
        """The sentence and the column of each occurrence."""
        known = new_numbers()
        tokens = self.lists.expand(Lists.of(map(self.tokenize, self.words), known.__getitem__))
        names, owners, ends = list(known), tokens.owners, np.arange(len(tokens.items))
        terms, codes, found = names, tokens.items, []
        for size in range(1, sizes.stop):
            if size > 1:  # each n-gram that does not end its sentence grows by the next token
                grows = ends + 1 < tokens.starts[owners[ends] + 1]
                ends = ends[grows] + 1
                pairs, codes = np.unique(codes[grows] * len(names) + tokens.items[ends], return_inverse=True)
                common = np.bincount(codes) >= least
                ends, codes = ends[common[codes]], (np.cumsum(common) - 1)[codes[common[codes]]]
                terms = [f"{terms[pair // len(names)]} {names[pair % len(names)]}" for pair in pairs[common].tolist()]
            if size in sizes:
                found.append((owners[ends], np.fromiter(map(number, terms), np.int64, len(terms))[codes]))
        rows, columns = map(np.concatenate, zip(*found, strict=True))
        return rows, columns


def _of_characters(word: str, sizes: range) -> list[str]:
    """A space marks each end. A word that is too short for a size counts once, whole."""
    padded, length = f" {word} ", len(word) + 2
    found = [padded[start : start + size] for size in sizes for start in range(length - size + 1)]
    return found or [padded]


def _counts(rows: np.ndarray, columns: np.ndarray, height: int, width: int) -> Any:
    kept, shape = columns >= 0, (height, max(width, int(columns.max(initial=-1)) + 1))
    places = rows[kept].astype(np.int32), columns[kept].astype(np.int32)
    return sparse.csr_array((np.ones(kept.sum(), np.float32), places), shape)
