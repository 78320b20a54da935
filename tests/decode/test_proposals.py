"""Each proposal from every sentence of a small language, most of whose contexts training never had."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.sparse import csgraph

from jaxcca import decode

SPACE = [" ".join(y) for n in (1, 2, 3) for y in itertools.product("abc", repeat=n)]
LANGUAGE = decode.Language.of(["a b", "a b", "a b", "a b c", "a a b", "c", "a c", "b b"], max_phrase=2)
ROWS, DRAWS = LANGUAGE.encode(SPACE), 20_000
ENERGIES = np.random.default_rng(0).normal(size=len(SPACE)).astype(np.float32)


def number(tokens):
    return (jnp.asarray(ROWS) == tokens[None]).all(1).argmax()


def energy(y):
    return jnp.asarray(ENERGIES)[number(y.tokens)]


def moves(proposal, setting=None):
    """Count how often one step leads from each sentence to each. With a `setting`, `proposal(setting)` proposes."""
    keys = jax.random.split(jax.random.key(0), (len(SPACE), DRAWS))
    ends = (compiled_steps(proposal)(own, tokens, setting) for own, tokens in zip(keys, ROWS, strict=True))
    return np.array([np.bincount(numbers, minlength=len(SPACE)) for numbers in ends])


@functools.cache
def compiled_steps(proposal):
    def step(key, tokens, setting):
        propose = proposal if setting is None else proposal(setting)
        chain = decode.init(LANGUAGE, energy, tokens)
        return number(decode.step(key, chain, LANGUAGE, energy, 2.0, word_cost=0.3, proposal=propose)[0].tokens)

    return jax.jit(jax.vmap(step, (0, None, None)))


def imbalance(counts, allowed=slice(None)):
    """The largest departure from detailed balance of any two sentences, in standard errors."""
    target = np.exp(-ENERGIES / 2 - 0.3 * np.array([len(text.split()) for text in SPACE]))[allowed, None]
    counts = counts[allowed][:, allowed]
    flow, variance = target * counts, target**2 * (counts + 1)
    return (abs(flow - flow.T) / np.sqrt(variance + variance.T)).max()


def parts(counts):
    return csgraph.connected_components(counts, connection="strong")[0]


def test_backing_off_is_balanced_and_joins_all_sentences():
    counts = moves(decode.backoff_proposal)
    assert imbalance(counts) < 4.5
    assert parts(counts) == 1


def test_the_published_proposal_is_balanced_but_cannot_leave_some():
    counts = moves(decode.published_proposal)
    assert imbalance(counts) < 4.5
    assert 1 < parts(counts) < len(SPACE) - 5


@pytest.mark.parametrize("required", [["c"], ["b", "c"], ["b a"]])
def test_keeping_is_balanced_among_the_sentences_that_have_the_words(required):
    spelled = LANGUAGE.spell(required)
    padded = np.pad(spelled, [(0, 2 - size) for size in spelled.shape])  # so that the cases share a program
    counts = moves(decode.keeping, padded)
    has = np.array([all(phrase in text for phrase in required) for text in SPACE])
    assert not counts[has][:, ~has].any()
    assert imbalance(counts, has) < 4.5
    assert parts(counts[has][:, has]) == 1


def with_wrong_ratio(factor):
    def propose(key, language, tokens):
        proposed, log_ratio = decode.backoff_proposal(key, language, tokens)
        return proposed, factor * log_ratio

    return propose


@pytest.mark.parametrize("factor", [-1.0, 0.0, 0.8])
def test_a_wrong_hastings_ratio_would_be_caught(factor):
    assert imbalance(moves(with_wrong_ratio, factor)) > 6


def test_a_proposal_of_your_own_cannot_leave_the_language():
    def any_token(key, language, tokens):
        place, token = jax.random.randint(key, (2,), 0, len(tokens) + 2)
        return tokens.at[place].set(token), 0.0

    counts = moves(any_token)
    assert imbalance(counts) < 4.5
    assert parts(counts) == 3  # one for each length
