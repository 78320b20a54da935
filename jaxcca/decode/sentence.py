"""A sentence with all that an energy may ask of it, and an edit."""

import functools
import operator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca.decode.ngrams import BEGIN, END, PAD
from jaxcca.decode.pairs import read, total
from jaxcca.decode.tables import Tables


class Sentence(NamedTuple):
    """What an energy is given. Under `jit`, whatever it does not use is never computed.

    Attributes:
        tokens: Places in `language.words`: the begin marker, the words, the end marker, and pads of 0.
        length: In words.
        phrases: For each length from 1, a number for the phrase that ends at each word; 0 for none, or a repeat.
        vector: v(y), the sum of a captioner's vectors over the distinct phrases.
        log_probability: By the language model, less any charges for `strictness`.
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
    """Replace `removed` words, from position `start`, with the first `added` of `tokens`."""

    start: Array
    removed: Array
    added: Array
    tokens: Array


def apply(tokens: Array, edit: Edit) -> Array:
    position, last = jnp.arange(len(tokens)), len(tokens) - 1  # the last is always a pad
    moved = jnp.where(position < edit.start, position, position - edit.added + edit.removed)
    offset = position - edit.start
    is_new = (offset >= 0) & (offset < edit.added)
    return read(jnp.concatenate([tokens, edit.tokens]), jnp.where(is_new, last + 1 + offset, jnp.minimum(moved, last)))


def parse(tables: Tables, tokens: Array) -> Sentence:
    """From scratch: at a caption's length, that is faster than carrying each part through an edit."""
    history, size = jnp.pad(tokens, (tables.window, 0)), len(tokens) - 2
    levels = [tokens[1:-1]]  # the nodes of the n-grams that end at each word, and at the end marker
    for k in range(1, tables.window):
        levels.append(tables.extend(levels[-1], history[tables.window + 1 - k :][:size]))
    own = jnp.stack(levels[: tables.spelling.shape[1]])[:, :-1]
    own = jnp.where(own < len(tables.vectors), own, 0)
    is_repeat = ((own[:, :, None] == own[:, None]) & np.tri(size - 1, k=-1, dtype=bool)[None]).any(2)
    longest, repeated = own.max(0), jnp.where(is_repeat, own, 0).max(0)
    # Written out, the additions become vector instructions on a CPU, and fuse with the reads.
    rows = functools.reduce(operator.add, (read(tables.vectors, pair) for pair in jnp.stack([longest, repeated], 1)))
    vector = total(rows * np.array([[1], [-1]], np.float32))
    terms = read(tables.fluency, functools.reduce(jnp.maximum, levels))
    fluency = tables.fluency[BEGIN] + total(terms) - total(read(tables.repetition, repeated))
    phrases = jnp.where(is_repeat, 0, own)
    return Sentence(tokens, (tokens > END).sum(), phrases, vector, fluency, *tables.splices(tokens, levels))


def contains(tokens: Array, phrases: Array) -> Array:
    """Whether the sentence has each of the phrases, which are padded rows."""
    size, longest = len(tokens), phrases.shape[1]
    padded = jnp.pad(tokens, (0, longest))
    matches = (
        (padded[None, k : k + size] == phrases[:, k, None]) | (phrases[:, k, None] == PAD) for k in range(longest)
    )
    return functools.reduce(operator.and_, matches, jnp.ones((len(phrases), size), bool)).any(1)
