"""The phrase table: which n-grams are phrases, which sentences have them, and between which words."""

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.files.lines import read_lines
from jaxcca.decode.ngrams import BEGIN, END, NGrams, Words, tokenize
from jaxcca.decode.splices import SEAM


class PhraseTable(NamedTuple):
    """The n-grams of the training sentences, and the numbers, or `nodes`, of those that are phrases."""

    grams: NGrams
    nodes: Int[np.ndarray, " phrases"]

    @classmethod
    def frequent(cls, sentences: Sequence[Words], longest: int, min_count: int, window: int = 1) -> "PhraseTable":
        """Return the table of every n-gram of up to `longest` words that occurs at least `min_count` times.

        The n-grams are counted up to `window` words in any case, for the language model, and up to `SEAM` for the
        signs of a splice.
        """
        grams = NGrams.of(sentences, max(longest, window, SEAM))
        return cls(grams, _without_markers(grams, (grams.frequency >= min_count) & (grams.length <= longest)))

    @classmethod
    def listed(cls, sentences: Sequence[Words], phrases: Iterable[Words], window: int = 1) -> "PhraseTable":
        """Return the table of those `phrases` that occur in the sentences. Nothing could be learned of the others."""
        wanted = {" ".join(phrase) for phrase in phrases}
        longest_wanted = max((phrase.count(" ") + 1 for phrase in wanted), default=1)
        longest = min(longest_wanted, max(map(len, sentences)))
        grams = NGrams.of(sentences, max(longest, window, SEAM))
        candidates = cls(grams, _without_markers(grams, grams.length <= longest))
        is_wanted = [text in wanted for text in candidates.texts()]
        return cls(grams, candidates.nodes[is_wanted])

    def texts(self) -> list[str]:
        """Return each phrase as text."""
        return [self.grams.text(tokens) for tokens in self.grams.spelling(self.nodes)]

    def _uses(self) -> tuple[np.ndarray, np.ndarray]:
        """Return, for every use of a phrase, the position of its last word and its index in `nodes`."""
        index_of_node = np.full(len(self.grams.length), -1)
        index_of_node[self.nodes] = np.arange(len(self.nodes))
        indices = index_of_node[self.grams.ending]
        is_phrase = indices >= 0
        return np.nonzero(is_phrase)[0], indices[is_phrase]

    def indicators(self) -> sparse.csr_array:
        """Return the features ψ of captions: sentences × phrases, with 1 where a sentence has a phrase at all."""
        ends, phrases = self._uses()
        shape = (self.grams.n_sentences, len(self.nodes))
        ones = np.ones(len(ends), np.float32)
        return sparse.csr_array((ones, (self.grams.sentence[ends], phrases)), shape).sign()

    def in_context(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return, for every use of a phrase, the token before it, its index in `nodes`, and the token after it."""
        ends, phrases = self._uses()
        lengths = self.grams.length[self.nodes[phrases]]
        return self.grams.tokens[ends - lengths], phrases, self.grams.tokens[ends + 1]


def _without_markers(grams: NGrams, is_chosen: Bool[np.ndarray, " nodes"]) -> np.ndarray:
    """Return those of the chosen nodes that hold only words, and neither end of a sentence."""
    # The tokens of words are numbered after those of the markers, of which END is the last.
    return np.flatnonzero(is_chosen & (grams.first() > END) & ~np.isin(grams.last(), (BEGIN, END)))


def read_phrases(path: StrPath, encoding: str | None = None) -> list[str]:
    """Read a list of phrases from a file.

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
    targets = [line.split("|||")[1] for _, line in lines]
    return [" ".join(tokenize(html.unescape(target))) for target in targets]
