"""The phrase table: which n-grams are phrases, which sentences have them, and between which words."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import read_lines
from jaxcca.decode.ngrams import BEGIN, END, NGrams, Words, tokenize
from jaxcca.decode.splices import SEAM


class PhraseTable(NamedTuple):
    """The n-grams of the training sentences, and the `nodes` among them that are phrases."""

    grams: NGrams
    nodes: np.ndarray

    @classmethod
    def frequent(cls, sentences: Sequence[Words], longest: int, min_count: int, window: int = 1) -> "PhraseTable":
        """Every n-gram of up to `longest` words that occurs `min_count` times. `window` is for fluency."""
        grams = NGrams.of(sentences, max(longest, window, SEAM))
        return cls(grams, _unmarked(grams, (grams.frequency >= min_count) & (grams.length <= longest)))

    @classmethod
    def listed(cls, sentences: Sequence[Words], phrases: Iterable[Words], window: int = 1) -> "PhraseTable":
        """Those of the `phrases` that occur in the sentences; nothing could be learned of the others."""
        wanted = {" ".join(phrase) for phrase in phrases}
        longest = min(max(map(len, sentences)), max((phrase.count(" ") + 1 for phrase in wanted), default=1))
        grams = NGrams.of(sentences, max(longest, window, SEAM))
        candidates = cls(grams, _unmarked(grams, grams.length <= longest))
        return cls(grams, candidates.nodes[[text in wanted for text in candidates.texts()]])

    def texts(self) -> list[str]:
        return [self.grams.text(tokens) for tokens in self.grams.spelling(self.nodes)]

    def occurrences(self) -> tuple[np.ndarray, np.ndarray]:
        """Every use of a phrase: the position of its last word, and its place in `nodes`."""
        place = np.full(len(self.grams.length), -1)
        place[self.nodes] = np.arange(len(self.nodes))
        found = place[self.grams.ending]
        return np.nonzero(found >= 0)[0], found[found >= 0]

    def indicators(self) -> Any:
        """ψ: a sparse sentences × phrases matrix, in which a repeated phrase counts once."""
        ends, phrases = self.occurrences()
        shape = (self.grams.sentence[-1] + 1, len(self.nodes))
        return sparse.csr_array((np.ones(len(ends), np.float32), (self.grams.sentence[ends], phrases)), shape).sign()

    def in_context(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Every use of a phrase: the token on its left, its place in `nodes`, and the token on its right."""
        ends, phrases = self.occurrences()
        tokens = self.grams.tokens
        return tokens[ends - self.grams.length[self.nodes[phrases]]], phrases, tokens[ends + 1]


def _unmarked(grams: NGrams, chosen: np.ndarray) -> np.ndarray:
    return np.flatnonzero(chosen & (grams.first() > END) & ~np.isin(grams.tokens[grams.example], (BEGIN, END)))


def read_phrases(path: StrPath, encoding: str | None = None) -> list[str]:
    """Read a phrase table.

    Args:
        path: A file of one phrase a line, or a Moses table, of which the target side is taken.
        encoding: For a file that is not Unicode, such as "cp1252".

    Returns:
        The phrases, for `train(phrases=)`.
    """
    lines = [(number, line) for number, line in enumerate(read_lines(path, encoding), 1) if line.strip()]
    if not any("|||" in line for _, line in lines):
        return [line for _, line in lines]
    for number, line in lines:
        if "|||" not in line:
            raise InputError(f"{path}, line {number}: found {line[:60]!r}; write `source ||| target ||| scores`")
    return [" ".join(tokenize(html.unescape(line.split("|||")[1]))) for _, line in lines]
