"""The sentences that a chain can visit, and the moves between them."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import numpy as np

from jaxcca._core.errors import InputError, require_count
from jaxcca.data.text.words import without_spaces
from jaxcca.decode import tables
from jaxcca.decode.ngrams import (
    BEGIN,
    END,
    EXTRA_TOKENS,
    LONGEST_NGRAM,
    LONGEST_SENTENCE,
    MARKERS,
    PAD,
    Words,
    require_short,
    tokenize,
)
from jaxcca.decode.phrases import PhraseTable


class Language(flax.struct.PyTreeNode):
    """A phrase table and a language model, as a pytree. Make one with `Language.of`, or take `captioner.language`.

    Attributes:
        words: The word that each token stands for. The first three are the pad, and the begin and end markers.
        min_length: The fewest words in a sentence.
        max_length: The most words in a sentence.
    """

    _tables: tables.Tables
    words: Words = flax.struct.field(pytree_node=False)
    min_length: int = flax.struct.field(pytree_node=False)
    max_length: int = flax.struct.field(pytree_node=False)

    @classmethod
    def of(
        cls,
        sentences: Sequence[str] | Sequence[Sequence[int]],
        *,
        max_phrase: int = 4,
        min_count: int = 1,
        order: int = 3,
        min_length: int = 1,
        max_length: int | None = None,
    ) -> "Language":
        """Learn a language from sentences alone.

        Args:
            sentences: Text, which is put in lower case, without punctuation. Or lists of your own tokeniser's ids, with
                no pads. The language then reads and writes ids, and `ids` maps its tokens to them.
            max_phrase: The most words that one proposal removes or adds.
            min_count: How often a phrase must occur.
            order: The order of the Kneser-Ney model behind `Sentence.log_probability`.
            min_length: The fewest words in a sentence.
            max_length: The most words in a sentence; by default, as many as in the longest sentence.

        Returns:
            The language.
        """
        corpus = [words for words in map(_words, _as_list(sentences)) if words]
        if len({isinstance(words[0], str) for words in corpus}) > 1:
            raise InputError("some sentences are text and some are ids; give one kind")
        require_short(corpus)
        require_count("max_phrase", max_phrase, most=LONGEST_NGRAM)
        require_count("order", order, most=LONGEST_NGRAM)
        require_count("min_count", min_count)
        require_count("min_length", min_length)
        table = PhraseTable.frequent(corpus, max_phrase, min_count, order) if corpus else None
        if table is None or not len(table.nodes):
            raise InputError(f"no phrase occurs {min_count} time(s); give more sentences, or lower min_count")
        if not max_length:
            max_length = max(map(len, corpus))
        require_count("max_length", max_length, min_length, LONGEST_SENTENCE)
        no_vectors = np.zeros((len(table.nodes), 0))
        return cls(tables.build(table, no_vectors, order), table.grams.words, min_length, max_length)

    def encode(self, sentences: Any) -> np.ndarray:
        """Turn text, or ids, into the tokens that a chain starts at.

        Args:
            sentences: One sentence, or a list of them.

        Returns:
            A row of `max_length` + 3 tokens for each: the begin marker, the words, the end marker, and pads.
        """
        spelled = self.spell(sentences)
        rows = np.full((len(spelled), self.max_length + EXTRA_TOKENS), PAD, np.int32)
        for row, padded in zip(rows, spelled, strict=True):
            words = padded[padded > PAD]
            if not self.min_length <= len(words) <= self.max_length:
                raise InputError(
                    f"{self.text(words)!r} is too short or long; use {self.min_length} to {self.max_length} words"
                )
            row[: len(words) + 2] = BEGIN, *words, END
        return rows[0] if _is_one_sentence(sentences) else rows

    def spell(self, phrases: Any) -> np.ndarray:
        """Turn words or phrases into the tokens that `keeping` takes.

        Args:
            phrases: A list of words or phrases.

        Returns:
            A row of tokens for each, padded to the longest, with no markers.
        """
        phrases = _as_list(phrases)
        token_of = _tokens_by_word(self.words)
        split_phrases = [_words(phrase) for phrase in phrases]
        longest = max(map(len, split_phrases), default=0)
        rows = np.full((len(phrases), longest), PAD, np.int32)
        for row, words, phrase in zip(rows, split_phrases, phrases, strict=True):
            unknown = [word for word in words if word not in token_of]
            if unknown or not words:
                culprit = unknown[0] if unknown else phrase
                raise InputError(f"no training sentence has the word {culprit!r}; use those of language.words")
            row[: len(words)] = [token_of[word] for word in words]
        return rows

    @property
    def ids(self) -> jax.Array:
        """The id that each token stands for, in a language of ids. It is −1 for a marker or a pad."""
        if isinstance(self.words[-1], str):
            raise InputError("this language was made from text, so it has no ids; look up language.words[token]")
        return jax.numpy.array([-1] * len(MARKERS) + [*self.words[len(MARKERS) :]])

    def text(self, tokens: Any) -> Any:
        """Turn tokens back into text, or ids.

        Args:
            tokens: Rows as `encode` gives them, with any number of leading axes.

        Returns:
            A string, or lists of them. A language of ids gives a list of ids in place of each string.
        """
        tokens = np.asarray(tokens)
        if tokens.ndim > 1:
            return list(map(self.text, tokens))
        words = [self.words[token] for token in tokens.tolist() if token > END]
        return without_spaces(words) if isinstance(self.words[-1], str) else words

    def __repr__(self) -> str:
        return (
            f"Language({len(self.words) - len(MARKERS):,} words, sentences of {self.min_length} to {self.max_length})"
        )


@functools.lru_cache(maxsize=1)
def _tokens_by_word(words: Words) -> dict[str, int]:
    return {word: token for token, word in enumerate(words)}


def _is_one_sentence(sentences: Any) -> bool:
    return isinstance(sentences, str) or _are_ids(sentences)


def _are_ids(values: Any) -> bool:
    """Return whether this is one sentence of ids: a vector or a non-empty sequence of integers."""
    if hasattr(values, "dtype"):
        return np.ndim(values) == 1 and np.asarray(values).dtype.kind in "iu"
    return isinstance(values, Sequence) and bool(values) and all(isinstance(x, int | np.integer) for x in values)


def _as_list(sentences: Any) -> list[Any]:
    return [sentences] if _is_one_sentence(sentences) else list(sentences)


def _words(sentence: Any) -> tuple[Any, ...]:
    """Return the words of a string, or the ids of a sentence of ids."""
    if isinstance(sentence, str):
        return tokenize(sentence)
    is_empty = isinstance(sentence, list) and not sentence
    if not is_empty and not _are_ids(sentence):
        raise InputError(f"got a {type(sentence).__name__} for a sentence; give a string, or a list of integer ids")
    return tuple(np.asarray(sentence).tolist())
