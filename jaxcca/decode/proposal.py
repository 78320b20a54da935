"""Proposals: a span drawn uniformly, and a phrase for it from those that training had between the same words."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Int

from jaxcca._core.arrays import is_traced
from jaxcca._core.errors import InputError
from jaxcca._core.types import AnyArray, Scalar
from jaxcca.decode.language import Language
from jaxcca.decode.ngrams import END
from jaxcca.decode.pairs import read
from jaxcca.decode.sentence import Edit, apply, contains
from jaxcca.decode.tables import Tables

Proposal = Callable[[Array, Language, Array], tuple[Array, Scalar]]

# How often a phrase is drawn from those that share both of the span's neighbours, the left, the right, and neither.
BACKOFF = (0.8, 0.08, 0.08, 0.04)
# Floors for two divisors that are 0 only when there is no phrase to propose. Each is below any value that is not 0.
_LEAST_TOTAL_SHARE = 1e-9
_LEAST_PROBABILITY = 1e-30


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
    """Replace some words with a phrase from Q(p | left word, right word), as the paper does. Where Q has none, stay.

    Args:
        key: A JAX random key.
        language: The words and phrases.
        tokens: The current sentence.

    Returns:
        The proposed sentence, and the log of P(the move back) / P(this move).
    """
    return _propose(key, language, tokens, (1.0,), shortest=1)


def keeping(required: Int[AnyArray, "phrases tokens"], proposal: Proposal = backoff_proposal) -> Proposal:
    """Return a proposal that never removes some words. The chain then samples only the sentences that have them all.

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
    """A proposal that stays where it is whenever another proposal would lose one of the required phrases."""

    required: Int[AnyArray, "phrases tokens"]
    proposal: Proposal

    def __call__(self, key: Array, language: Language, tokens: Array) -> tuple[Array, Scalar]:
        proposed, log_ratio = self.proposal(key, language, tokens)
        return jnp.where(contains(proposed, jnp.asarray(self.required)).all(), proposed, tokens), log_ratio


def require_start(proposal: Proposal, tokens: AnyArray) -> None:
    """Raise `InputError` if a chain starts without the required words, since it would stay there."""
    if isinstance(proposal, Keeping) and not is_traced((tokens, proposal.required)):
        with jax.ensure_compile_time_eval():
            if not contains(jnp.asarray(tokens), jnp.asarray(proposal.required)).all():
                raise InputError("the first sentence lacks a required word; start from one that has them all")


def _propose(
    key: Array, language: Language, tokens: Array, shares: tuple[float, ...], shortest: int
) -> tuple[Array, Array]:
    """Replace a random span with a random phrase, and return the new tokens and the log of the Hastings ratio.

    A span has at least `shortest` words, and no more than a phrase could put back. The phrase is a use in training,
    drawn uniformly from one of the span's contexts. `shares` weighs those, in the order of `Tables.contexts`.
    """
    tables = language._tables
    uniforms = jax.random.uniform(key, (3,), jnp.float32)  # for the span, the context and the phrase
    sizes = np.arange(shortest, tables.longest_phrase + 1)
    length = (tokens > END).sum()

    # Draw a span. They are numbered by size, and then from the left.
    spans_up_to = _cumulative_spans(length, sizes)
    span = _integer_below(spans_up_to[-1], uniforms[0])
    removed = shortest + (span >= spans_up_to).sum()
    start = 1 + span - jnp.where(span >= spans_up_to, spans_up_to, 0).max()
    # These are the span's right neighbour, and then its own words from the last to the first.
    leftwards = read(tokens, jnp.maximum(start + removed - jnp.arange(sizes[-1] + 1), 0))
    contexts = tables.contexts(read(tokens, start - 1), leftwards[0])[: len(shares)]
    ends, n_uses, n_gaps = read(tables.bounds, contexts).T

    def mixture(span_size: Array) -> tuple[Array, Array]:
        """Return each context's probability, and how many of its uses may be drawn for a span of this size."""
        may_delete = span_size * (1 - shortest) > 0  # only where spans may be empty, and this one is not
        n_choices = jnp.where(may_delete, n_uses, n_uses - n_gaps)
        weights = jnp.where(n_choices > 0, np.array(shares, np.float32), 0)
        return weights / jnp.maximum(weights.sum(), _LEAST_TOTAL_SHARE), n_choices

    def probability_of(phrase: Array, span_size: Array) -> Array:
        """Return the probability of drawing a phrase in these contexts, for a span of this size."""
        weights, n_choices = mixture(span_size)
        return (weights * tables.counts(contexts, phrase) / jnp.maximum(n_choices, 1)).sum()

    # Draw a context, and then one of its uses. They are counted from the last, since the gaps come first.
    weights, n_choices = mixture(removed)
    weight_before = (np.tri(len(shares), k=-1, dtype=np.float32) * weights[None]).sum(1)
    context = jnp.where((weight_before <= uniforms[1]) & (weights > 0), np.arange(len(shares)), 0).max()
    use = read(ends, context) - 1 - _integer_below(read(n_choices, context), uniforms[2])
    phrase = read(tables.uses, use)
    spelling = read(tables.spelling, phrase)
    added = (spelling > 0).sum()

    # The move back draws the new phrase as its span, and the removed words as its phrase, if they are one.
    replaced = _node_of_span(tables, leftwards, removed)
    is_phrase = (removed == 0) | ((replaced > 0) & (replaced < len(tables.spelling)))
    backward = jnp.where(is_phrase, probability_of(jnp.where(is_phrase, replaced, 0), added), 0)
    backward /= _cumulative_spans(length + added - removed, sizes)[-1]
    forward = jnp.maximum(probability_of(phrase, removed), _LEAST_PROBABILITY)
    log_ratio = jnp.log(backward * spans_up_to[-1] / forward)

    proposed = apply(tokens, Edit(start, removed, added, spelling))
    return jnp.where(weights.any(), proposed, tokens), log_ratio


def _node_of_span(tables: Tables, leftwards: Array, size: Array) -> Array:
    """Return the n-gram of the `size` tokens from `leftwards[1]` on, or 0 if it is empty or training never had it."""
    node = jnp.where(size > 0, leftwards[1], 0)
    for k in range(1, tables.longest_phrase):
        node = jnp.where(k < size, tables.extend(node, leftwards[k + 1]), node)
    return node


def _cumulative_spans(length: Array, sizes: np.ndarray) -> Array:
    """Return how many spans of a sentence of this length have at most each of these sizes."""
    spans_of_size = jnp.maximum(length + 1 - sizes, 0)
    return (np.tri(len(sizes), dtype=np.int32) * spans_of_size[None]).sum(1)


def _integer_below(count: Array, uniform: Array) -> Array:
    """Turn a uniform number into a uniform integer from 0 to `count` − 1, or into 0 if `count` is 0."""
    return jnp.maximum(jnp.minimum((uniform * count).astype(jnp.int32), count - 1), 0)
