"""The sentences that a chain can visit, and the moves between them."""

from collections.abc import Sequence
from typing import Any

import flax.struct
import numpy as np

from jaxcca._core.errors import InputError, require_count
from jaxcca._inputs.words import without_spaces
from jaxcca.decode import tables
from jaxcca.decode.ngrams import BEGIN, END, LONGEST_NGRAM, LONGEST_SENTENCE, PAD, Words, require_short, tokenize
from jaxcca.decode.phrases import PhraseTable


class Language(flax.struct.PyTreeNode):
    """A phrase table and a language model, as a pytree. Make one with `Language.of`, or take `captioner.language`.

    Attributes:
        words: By token. The first three are the pad and the markers of the beginning and the end.
        min_length: The fewest words in a sentence.
        max_length: The most.
    """

    _tables: tables.Tables
    words: Words = flax.struct.field(pytree_node=False)
    min_length: int = flax.struct.field(pytree_node=False)
    max_length: int = flax.struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        sentences: Sequence[str],
        *,
        max_phrase: int = 4,
        min_count: int = 1,
        order: int = 3,
        min_length: int = 1,
        max_length: int | None = None,
    ) -> "Language":
        """Learn from sentences alone.

        Args:
            sentences: They are put in lower case, without punctuation.
            max_phrase: The most words that one proposal removes or adds.
            min_count: How often a phrase must occur.
            order: Of the Kneser-Ney model behind `Sentence.log_probability`.
            min_length: In words.
            max_length: In words; by default, that of the longest sentence.

        Returns:
            The language.
        """
        corpus = list(filter(None, map(tokenize, _texts(sentences))))
        require_short(corpus)
        for name, count in {"max_phrase": max_phrase, "order": order}.items():
            require_count(name, count, most=LONGEST_NGRAM)
        for name, count in {"min_count": min_count, "min_length": min_length}.items():
            require_count(name, count)
        if not corpus or not len((table := PhraseTable.frequent(corpus, max_phrase, min_count, order)).nodes):
            raise InputError(f"no phrase occurs {min_count} time(s); give more sentences, or lower min_count")
        require_count("max_length", max_length := max_length or max(map(len, corpus)), min_length, LONGEST_SENTENCE)
        return cls(
            tables.build(table, np.zeros((len(table.nodes), 0)), order), table.grams.words, min_length, max_length
        )

    def encode(self, sentences: str | Sequence[str]) -> np.ndarray:
        """From text to the tokens that a chain starts at.

        Args:
            sentences: One, or a list.

        Returns:
            A row of `max_length` + 3 tokens for each: the begin marker, the words, the end marker, and pads.
        """
        texts, number = _texts(sentences), {word: i for i, word in enumerate(self.words)}
        rows = np.full((len(texts), self.max_length + 3), PAD, np.int32)
        for row, words in zip(rows, map(tokenize, texts), strict=True):
            if unknown := [word for word in words if word not in number]:
                raise InputError(f"the language has no word {unknown[0]!r}; use those of language.words")
            if not self.min_length <= len(words) <= self.max_length:
                raise InputError(
                    f"{' '.join(words)!r} is too short or long; use {self.min_length} to {self.max_length} words"
                )
            row[: len(words) + 2] = BEGIN, *(number[word] for word in words), END
        return rows[0] if isinstance(sentences, str) else rows

    def text(self, tokens: Any) -> Any:
        """The reverse of `encode`.

        Args:
            tokens: With any number of leading axes.

        Returns:
            A string, or lists of them.
        """
        if (tokens := np.asarray(tokens)).ndim > 1:
            return list(map(self.text, tokens))
        return without_spaces(self.words[token] for token in tokens.tolist() if token > END)

    def __repr__(self) -> str:
        return f"Language({len(self.words) - END - 1:,} words, sentences of {self.min_length} to {self.max_length})"


def _texts(sentences: Any) -> list[str]:
    texts = [sentences] if isinstance(sentences, str) else list(sentences)
    if not all(isinstance(own, str) for own in texts):
        raise InputError("the sentences are not all text; give a list of strings")
    return texts
