"""What a chain does to a row of tokens in compiled code: parse it for an energy, edit it, and search it for phrases."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Int

from jaxcca.decode.ngrams import BEGIN, END, PAD
from jaxcca.decode.pairs import read, total
from jaxcca.decode.tables import Tables


class Sentence(NamedTuple):
    """What an energy is given. Under `jit`, whatever it does not use is never computed.

    Attributes:
        tokens: Places in `language.words`: the begin marker, the words, the end marker, and pads of 0.
        length: The number of words.
        phrases: For each length from 1, a number for the phrase that ends at each word; 0 for none, or a repeat.
        vector: v(y), the sum of a captioner's vectors over the distinct phrases.
        log_probability: The log probability by the language model, less any charges for `strictness`.
        splice: The signs that it is no whole sentence, from 0. It grows if no training sentence has the same classes of
            words in the same order, and with any words in a row that are unseen, or far rarer than their parts predict.
        shortfall: In nats, how much rarer than their parts predict its runs of words are, and how much rarer its first
            and last words are in those places than elsewhere. It tells of a fragment even in open text.
    """

    tokens: Array
    length: Array
    phrases: Array
    vector: Array
    log_probability: Array
    splice: Array
    shortfall: Array


class Edit(NamedTuple):
    """An edit replaces `removed` words, from position `start`, with the first `added` of `tokens`."""

    start: Array
    removed: Array
    added: Array
    tokens: Array


def apply(tokens: Array, edit: Edit) -> Array:
    """Return the row of tokens after an edit, at the same size."""
    position = jnp.arange(len(tokens))
    last = len(tokens) - 1  # always a pad
    old_position = jnp.where(position < edit.start, position, position - edit.added + edit.removed)
    offset = position - edit.start
    is_new = (offset >= 0) & (offset < edit.added)
    source = jnp.where(is_new, last + 1 + offset, jnp.minimum(old_position, last))
    return read(jnp.concatenate([tokens, edit.tokens]), source)


def parse(tables: Tables, tokens: Array) -> Sentence:
    """Return all that an energy may ask of a row of tokens.

    It starts from scratch. At a caption's length, that is faster than carrying each part through an edit.
    """
    # levels[k] has the node of the k + 1 tokens that end at each word and at the end marker, or 0 for an unknown one.
    size = len(tokens) - 2
    history = jnp.pad(tokens, (tables.window, 0))
    levels = [tokens[1:-1]]
    for k in range(1, tables.window):
        tokens_before = history[tables.window + 1 - k :][:size]
        levels.append(tables.extend(levels[-1], tokens_before))

    phrases = jnp.stack(levels[: tables.longest_phrase])[:, :-1]  # phrase lengths × words
    phrases = jnp.where(phrases < len(tables.vectors), phrases, 0)
    is_earlier = np.tri(size - 1, k=-1, dtype=bool)
    is_repeat = ((phrases[:, :, None] == phrases[:, None]) & is_earlier[None]).any(2)
    longest = phrases.max(0)
    longest_repeat = jnp.where(is_repeat, phrases, 0).max(0)

    # A node's vector includes those of its endings, so each word adds that of its longest phrase, less that of its
    # longest repeat. Written out, the additions become vector instructions on a CPU, and fuse with the reads.
    vectors_by_word = (read(tables.vectors, pair) for pair in jnp.stack([longest, longest_repeat], 1))
    sums = functools.reduce(operator.add, vectors_by_word)
    vector = total(sums * np.array([[1], [-1]], np.float32))

    terms = read(tables.fluency, functools.reduce(jnp.maximum, levels))
    log_probability = tables.fluency[BEGIN] + total(terms) - total(read(tables.repetition, longest_repeat))
    distinct_phrases = jnp.where(is_repeat, 0, phrases)
    length = (tokens > END).sum()
    splice, shortfall = tables.splices(tokens, levels)
    return Sentence(tokens, length, distinct_phrases, vector, log_probability, splice, shortfall)


def contains(tokens: Array, phrases: Int[Array, "phrases tokens"]) -> Bool[Array, " phrases"]:
    """Return whether the sentence has each of the phrases, which are padded rows."""
    size = len(tokens)
    longest = phrases.shape[1]
    padded = jnp.pad(tokens, (0, longest))
    starts_here = jnp.ones((len(phrases), size), bool)
    for k in range(longest):
        starts_here &= (padded[None, k : k + size] == phrases[:, k, None]) | (phrases[:, k, None] == PAD)
    return starts_here.any(1)
