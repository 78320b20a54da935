"""The sentences that a chain can visit, and the moves between them."""

import functools
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import numpy as np

from jaxcca._core.errors import InputError, require_count
from jaxcca.data.words import without_spaces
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
        sentences: Sequence[str] | Sequence[Sequence[int]],
        *,
        max_phrase: int = 4,
        min_count: int = 1,
        order: int = 3,
        min_length: int = 1,
        max_length: int | None = None,
    ) -> "Language":
        """Learn from sentences alone.

        Args:
            sentences: Text, which is put in lower case, without punctuation. Or lists of your own tokeniser's ids, with
                no pads. The language then reads and writes ids, and `ids` maps its tokens to them.
            max_phrase: The most words that one proposal removes or adds.
            min_count: How often a phrase must occur.
            order: Of the Kneser-Ney model behind `Sentence.log_probability`.
            min_length: In words.
            max_length: In words; by default, that of the longest sentence.

        Returns:
            The language.
        """
        corpus = list(filter(None, map(_words, _listed(sentences))))
        if len({isinstance(words[0], str) for words in corpus}) > 1:
            raise InputError("some sentences are text and some are ids; give one kind")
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

    def encode(self, sentences: Any) -> np.ndarray:
        """From text, or ids, to the tokens that a chain starts at.

        Args:
            sentences: One, or a list.

        Returns:
            A row of `max_length` + 3 tokens for each: the begin marker, the words, the end marker, and pads.
        """
        spelled = self.spell(sentences)
        rows = np.full((len(spelled), self.max_length + 3), PAD, np.int32)
        for row, padded in zip(rows, spelled, strict=True):
            if not self.min_length <= len(words := padded[padded > PAD]) <= self.max_length:
                raise InputError(
                    f"{self.text(words)!r} is too short or long; use {self.min_length} to {self.max_length} words"
                )
            row[: len(words) + 2] = BEGIN, *words, END
        return rows[0] if _is_one(sentences) else rows

    def spell(self, phrases: Any) -> np.ndarray:
        """From words or phrases to the tokens that `keeping` takes.

        Args:
            phrases: A list.

        Returns:
            A row of tokens for each, padded to the longest, with no markers.
        """
        listed, number = _listed(phrases), _numbers(self.words)
        each = list(map(_words, listed))
        rows = np.full((len(each), max(map(len, each), default=0)), PAD, np.int32)
        for row, words, phrase in zip(rows, each, listed, strict=True):
            if unknown := [word for word in words if word not in number] if words else [phrase]:
                raise InputError(f"no training sentence has the word {unknown[0]!r}; use those of language.words")
            row[: len(words)] = [number[word] for word in words]
        return rows

    @property
    def ids(self) -> jax.Array:
        """For a language of ids: `ids[tokens]` gives yours, and −1 for a marker or a pad."""
        if isinstance(self.words[-1], str):
            raise InputError("this language was made from text, so it has no ids; look up language.words[token]")
        return jax.numpy.array([-1] * (END + 1) + [*self.words[END + 1 :]])

    def text(self, tokens: Any) -> Any:
        """The reverse of `encode`.

        Args:
            tokens: With any number of leading axes.

        Returns:
            A string, or lists of them. A language of ids gives a list of ids in place of each string.
        """
        if (tokens := np.asarray(tokens)).ndim > 1:
            return list(map(self.text, tokens))
        words = [self.words[token] for token in tokens.tolist() if token > END]
        return without_spaces(words) if isinstance(self.words[-1], str) else words

    def __repr__(self) -> str:
        return f"Language({len(self.words) - END - 1:,} words, sentences of {self.min_length} to {self.max_length})"


@functools.lru_cache(maxsize=1)
def _numbers(words: Words) -> dict[Any, int]:
    return {word: i for i, word in enumerate(words)}


def _is_one(sentences: Any) -> bool:
    return isinstance(sentences, str) or _are_ids(sentences)


def _are_ids(values: Any) -> bool:
    if hasattr(values, "dtype"):
        return np.ndim(values) == 1 and np.asarray(values).dtype.kind in "iu"
    return isinstance(values, Sequence) and bool(values) and all(isinstance(x, int | np.integer) for x in values)


def _listed(sentences: Any) -> list[Any]:
    return [sentences] if _is_one(sentences) else list(sentences)


def _words(sentence: Any) -> tuple[Any, ...]:
    if isinstance(sentence, str):
        return tokenize(sentence)
    if not _are_ids(sentence) and not (isinstance(sentence, list) and not sentence):
        raise InputError(f"got a {type(sentence).__name__} for a sentence; give a string, or a list of integer ids")
    return tuple(np.asarray(sentence).tolist())
