"""Proposals: a span drawn uniformly, and a phrase for it from those that training had between the same words."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._core.arrays import is_traced
from jaxcca._core.errors import InputError
from jaxcca.decode.language import Language
from jaxcca.decode.ngrams import END
from jaxcca.decode.pairs import read
from jaxcca.decode.sentence import Edit, apply, contains

Proposal = Callable[[Array, Language, Array], tuple[Array, Any]]

BACKOFF = (0.8, 0.08, 0.08, 0.04)  # the shares of both neighbours, the left, the right, and neither


def backoff_proposal(key: Array, language: Language, tokens: Array) -> tuple[Array, Array]:
    """Replace, insert or delete a phrase. It is the default, and can lead from any sentence to any other.

    Most phrases are drawn from those that training had between the same two words. The rest, and all of them if it
    never had those two, need share only one neighbour or none.

    Args:
        key: A JAX random key.
        language: The words and phrases.
        tokens: The current sentence.

    Returns:
        The proposed sentence, and the log of P(the move back) / P(this move).
    """
    return _propose(key, language, tokens, BACKOFF, shortest=0)


def published_proposal(key: Array, language: Language, tokens: Array) -> tuple[Array, Array]:
    """The paper's: replace some words with a phrase from Q(p | left word, right word). Where Q has none, stay.

    Args:
        key: A JAX random key.
        language: The words and phrases.
        tokens: The current sentence.

    Returns:
        The proposed sentence, and the log of P(the move back) / P(this move).
    """
    return _propose(key, language, tokens, (1.0,), shortest=1)


def keeping(required: Any, proposal: Proposal = backoff_proposal) -> Proposal:
    """A proposal that never removes some words. The chain then samples only the sentences that have them all.

    Args:
        required: Words or phrases, from `language.spell`. The first sentence must have them.
        proposal: The one to restrict.

    Returns:
        The new proposal.
    """
    if not hasattr(required, "dtype") or required.ndim != 2:
        raise InputError("keeping takes a row of tokens for each word or phrase; use language.spell([word, ...])")
    return Keeping(required, proposal)


@dataclasses.dataclass(frozen=True, eq=False)
class Keeping:
    required: Any
    proposal: Proposal

    def __call__(self, key: Array, language: Language, tokens: Array) -> tuple[Array, Any]:
        proposed, log_ratio = self.proposal(key, language, tokens)
        return jnp.where(contains(proposed, self.required).all(), proposed, tokens), log_ratio


def require_start(proposal: Proposal, tokens: Any) -> None:
    """A chain that starts without the required words would stay there."""
    if isinstance(proposal, Keeping) and not is_traced((tokens, proposal.required)):
        with jax.ensure_compile_time_eval():
            if not contains(jnp.asarray(tokens), jnp.asarray(proposal.required)).all():
                raise InputError("the first sentence lacks a required word; start from one that has them all")


def _propose(
    key: Array, language: Language, tokens: Array, shares: tuple[float, ...], shortest: int
) -> tuple[Array, Array]:
    """A span has at least `shortest` words, and no more than a phrase could put back."""
    tables, uniforms = language._tables, jax.random.uniform(key, (3,), jnp.float32)
    sizes, length = np.arange(shortest, tables.spelling.shape[1] + 1), (tokens > END).sum()
    spans = _spans(length, sizes)
    pick = _below(spans[-1], uniforms[0])
    removed, start = shortest + (pick >= spans).sum(), 1 + pick - jnp.where(pick >= spans, spans, 0).max()

    around = read(tokens, jnp.maximum(start + removed - jnp.arange(sizes[-1] + 1), 0))  # leftwards from the right word
    contexts = tables.contexts(read(tokens, start - 1), around[0])[: len(shares)]
    ends, uses, gaps = read(tables.bounds, contexts).T

    def mixture(span: Array) -> tuple[Array, Array]:
        """Each context's chance, and the uses to draw from. An empty span is never replaced with nothing."""
        choices = jnp.where(span * (1 - shortest) > 0, uses, uses - gaps)
        chances = (choices > 0) * np.array(shares, np.float32)
        return chances / jnp.maximum(chances.sum(), 1e-9), choices

    def chance(span: Array, phrase: Array) -> Array:
        chances, choices = mixture(span)
        return (chances * tables.counts(contexts, phrase) / jnp.maximum(choices, 1)).sum()

    chances, choices = mixture(removed)
    is_reached = (np.tri(len(shares), k=-1, dtype=np.float32) * chances[None]).sum(1) <= uniforms[1]
    context = (np.arange(len(shares)) * (is_reached & (chances > 0))).max()
    phrase = read(tables.uses, read(ends, context) - 1 - _below(read(choices, context), uniforms[2]))
    spelling = read(tables.spelling, phrase)
    added = (spelling > 0).sum()

    replaced = jnp.where(removed > 0, around[1], 0)
    for k in range(1, sizes[-1]):
        replaced = jnp.where(k < removed, tables.extend(replaced, around[k + 1]), replaced)
    is_phrase = (removed == 0) | ((replaced > 0) & (replaced < len(tables.spelling)))
    back = is_phrase * chance(added, replaced * is_phrase) / _spans(length + added - removed, sizes)[-1]
    log_ratio = jnp.log(back * spans[-1] / jnp.maximum(chance(removed, phrase), 1e-30))
    return jnp.where(chances.any(), apply(tokens, Edit(start, removed, added, spelling)), tokens), log_ratio


def _spans(length: Array, sizes: np.ndarray) -> Array:
    """How many spans have at most each of these sizes."""
    return (np.tri(len(sizes), dtype=np.int32) * jnp.maximum(length + 1 - sizes, 0)[None]).sum(1)


def _below(count: Array, uniform: Array) -> Array:
    return jnp.maximum(jnp.minimum((uniform * count).astype(jnp.int32), count - 1), 0)
