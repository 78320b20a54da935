"""Metropolis-Hastings with annealing (Papasarantopoulos, Jiang and Cohen 2018, Figure 3), as one scan."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._core.arrays import is_traced
from jaxcca._core.errors import InputError, require_count, warn
from jaxcca._core.types import AnyArray, Scalar
from jaxcca.decode.language import Language
from jaxcca.decode.ngrams import BEGIN, END, EXTRA_TOKENS, PAD
from jaxcca.decode.proposal import Proposal, backoff_proposal, require_start
from jaxcca.decode.sentence import Sentence, parse

Energy = Callable[[Sentence], Scalar]


class Chain(NamedTuple):
    """The state of one chain. A sentence's score is eta × its length − its energy.

    Attributes:
        tokens: The current sentence.
        length: Its number of words.
        energy: Its energy.
        best: The tokens of the best distinct sentences so far, in no order.
        scores: The scores of those; −inf for a place that is not yet filled.
        log_probability: The log probability of the current sentence, by the language model.
    """

    tokens: Array
    length: Array
    energy: Array
    best: Array
    scores: Array
    log_probability: Array


class Info(NamedTuple):
    """What became of a proposal.

    Attributes:
        accepted: The sentence changed.
        non_finite: It was rejected because its energy was NaN or infinite.
    """

    accepted: Array
    non_finite: Array


class Trace(NamedTuple):
    """A chain after each proposal.

    Attributes:
        temperature: The temperature of the proposal.
        score: The score of the current sentence.
        accepted: Whether the sentence changed.
    """

    temperature: Array
    score: Array
    accepted: Array


class Annealed(NamedTuple):
    """The result of `anneal`.

    Attributes:
        tokens: The best distinct sentences that were proposed, best first.
        scores: Their scores; −inf past the last that was found.
        non_finite: How many sentences were rejected for a NaN or infinite energy.
        trace: The course of the chain.
    """

    tokens: Array
    scores: Array
    non_finite: Array
    trace: Trace


def _draws(key: Array) -> tuple[Array, Array]:
    """Return a key for the proposal, and the logarithm of a uniform number for the test of acceptance."""
    for_proposal, for_test = jax.random.split(key)
    return for_proposal, jnp.log(jax.random.uniform(for_test, (), jnp.float32))


def _transition(
    draws: Any, chain: Chain, language: Language, energy: Energy, proposal: Proposal, t: Scalar, weights: Any
) -> tuple[Chain, Info]:
    """Propose one sentence, and accept or reject it. This is the body of Figure 3's loop, at the temperature t."""
    (key, log_uniform), (eta, word_cost, prior) = draws, weights
    tokens, log_alpha1 = _proposed(proposal, key, language, chain.tokens)  # choose i, j, and p from Q; α₁
    y = parse(language._tables, tokens)  # let y have p in place of words i to j
    possible = y.length >= language.min_length
    own = jnp.where(possible, _evaluate(energy, y), jnp.inf)  # −ρ(u(x), v(y)), or any other energy
    best, scores = _remember(chain, y.tokens, eta * y.length - own)  # keep y* up to date, even if y is rejected
    log_alpha0 = (chain.energy - own) / t + (eta - word_cost) * (y.length - chain.length)  # α₀
    log_alpha0 += prior * (y.log_probability - chain.log_probability)
    passes = (log_uniform < log_alpha0 + log_alpha1) | jnp.isinf(chain.energy)  # α = min(1, α₀α₁)
    accepted = passes & jnp.isfinite(own) & (y.tokens != chain.tokens).any()
    moved = Chain(y.tokens, y.length, own, chain.best, chain.scores, y.log_probability)
    kept = jax.tree.map(functools.partial(jnp.where, accepted), moved, chain)  # let y′ be y
    return kept._replace(best=best, scores=scores), Info(accepted, possible & jnp.isinf(own))


def init(language: Language, energy: Energy, tokens: Any, *, n_best: int = 1, eta: Scalar = 0.0) -> Chain:
    """Start a chain.

    Args:
        language: The words, and the phrases to propose.
        energy: Any JAX function from a `Sentence` to a number. Lower is better.
        tokens: The first sentence, from `language.encode`.
        n_best: How many sentences to remember.
        eta: A bonus for each word that is not divided by the temperature, as in the paper.

    Returns:
        The state.
    """
    require_count("n_best", n_best)
    _require_sentence(language, tokens)
    sentence = parse(language._tables, jnp.asarray(tokens, jnp.int32))
    first_energy = _evaluate(energy, sentence)
    is_first = jnp.arange(n_best) == 0
    best = jnp.where(is_first[:, None], sentence.tokens[None], PAD)
    scores = jnp.where(is_first, eta * sentence.length - first_energy, -jnp.inf)
    return Chain(sentence.tokens, sentence.length, first_energy, best, scores, sentence.log_probability)


def step(
    key: Array,
    chain: Chain,
    language: Language,
    energy: Energy,
    temperature: Scalar = 1.0,
    *,
    eta: Scalar = 0.0,
    word_cost: Scalar = 0.0,
    prior: Scalar = 0.0,
    proposal: Proposal = backoff_proposal,
) -> tuple[Chain, Info]:
    """Make one proposal, and accept or reject it.

    This leaves exp((eta − word_cost) × length + prior × log P − energy / temperature) invariant.

    Args:
        key: A JAX random key.
        chain: From `init`, or the last step.
        language: As in `init`.
        energy: As in `init`.
        temperature: Positive.
        eta: As in `init`.
        word_cost: Steers the chain, and is no part of a score. Sentences multiply with each word, so without it a hot
            chain runs to `max_length`.
        prior: Steers it likewise, by `Sentence.log_probability`. With 1, a hot chain wanders among likely sentences,
            and not among all strings of words. That finds better ones in a large language.
        proposal: Any JAX function of a key, the language and the tokens. It returns the tokens of a sentence to try,
            and the log of P(the move back) / P(this move).

    Returns:
        The new state, and what happened.
    """
    _require_temperatures(temperature, 0)
    require_start(proposal, chain.tokens)
    return _transition(_draws(key), chain, language, energy, proposal, temperature, (eta, word_cost, prior))


def anneal(
    key: Array,
    language: Language,
    energy: Energy,
    tokens: Any,
    temperatures: Any,
    *,
    n_best: int = 1,
    eta: Scalar = 0.0,
    word_cost: Scalar = 0.0,
    prior: Scalar = 0.0,
    proposal: Proposal = backoff_proposal,
) -> Annealed:
    """Run one chain through a schedule of temperatures. For many chains, vmap it.

    This is `init`, and then a scan of `step` over `jax.random.split(key, len(temperatures))`.

    Args:
        key: A JAX random key.
        language: As in `init`.
        energy: As in `init`.
        tokens: As in `init`.
        temperatures: The schedule: one for each proposal.
        n_best: As in `init`.
        eta: As in `init`.
        word_cost: As in `step`.
        prior: As in `step`.
        proposal: As in `step`.

    Returns:
        The best sentences. Under `jit` or `vmap` nothing can warn, so look at its `non_finite`.

    >>> import jax, numpy as np
    >>> from jaxcca import decode
    >>> language = decode.Language.of(["a dog runs", "a big dog runs", "a dog runs far"], max_length=5)
    >>> start, longest = language.encode("a dog runs"), lambda y: -y.length - 0.1 * y.log_probability
    >>> language.text(decode.anneal(jax.random.key(0), language, longest, start, np.ones(200), prior=1.0).tokens)
    ['a big dog runs far']
    """
    _require_temperatures(temperatures, 1)
    draws = jax.vmap(_draws)(jax.random.split(key, len(temperatures)))  # in the loop, they would cost a fifth of it

    def advance(chain: Chain, inputs: Any) -> tuple[Chain, Any]:
        draw, temperature = inputs
        chain, info = _transition(draw, chain, language, energy, proposal, temperature, (eta, word_cost, prior))
        return chain, (eta * chain.length - chain.energy, info)

    start = init(language, energy, tokens, n_best=n_best, eta=eta)
    require_start(proposal, tokens)
    temperatures = jnp.asarray(temperatures, start.energy.dtype)
    end, (scores, infos) = jax.lax.scan(advance, start, (draws, temperatures))
    order = jnp.argsort(-end.scores) if n_best > 1 else slice(None)
    non_finite = infos.non_finite.sum() + jnp.isinf(start.energy).sum()
    if not is_traced(non_finite) and non_finite:
        warn(f"{non_finite} sentence(s) had a NaN or infinite energy, and were rejected; check the energy")
    return Annealed(end.best[order], end.scores[order], non_finite, Trace(temperatures, scores, infos.accepted))


def _proposed(proposal: Proposal, key: Array, language: Language, tokens: Array) -> tuple[Array, Scalar]:
    """Return the proposed tokens and the log ratio. If the tokens are no sentence, the current ones stand in."""
    result = proposal(key, language, tokens) if callable(proposal) else None
    if not isinstance(result, tuple) or tuple(map(np.shape, result)) != (tokens.shape, ()):
        raise InputError(
            "the proposal must be a function of (key, language, tokens) that returns tokens of the same shape and one "
            "log ratio, as decode.backoff_proposal does"
        )
    proposed, log_ratio = result
    proposed = jnp.asarray(proposed, jnp.int32)
    return jnp.where(_is_sentence(language, proposed), proposed, tokens), log_ratio


def _is_sentence(language: Language, tokens: AnyArray) -> AnyArray:
    """Return whether a row is the begin marker, from 1 to `max_length` words, the end marker, and then only pads."""
    position = np.arange(len(tokens))
    is_word = (tokens > END) & (tokens < len(language.words))
    length = is_word.sum()
    markers = BEGIN * (position == 0) + END * (position == length + 1)  # and PAD, which is 0, elsewhere
    is_in_place = (tokens == markers) | ((position > 0) & (position <= length) & is_word)
    return is_in_place.all() & (length > 0) & (length <= len(tokens) - EXTRA_TOKENS)


def _evaluate(energy: Energy, y: Sentence) -> Array:
    """Return a sentence's energy, with infinity for any value that is not finite."""
    if not callable(energy):
        raise InputError(f"the energy is a {type(energy).__name__}; give a function from a Sentence to a number")
    value = energy(y)
    is_number = isinstance(value, jax.Array | np.ndarray | np.number | int | float)
    if not is_number or np.ndim(value) or jnp.iscomplexobj(value):
        raise InputError(
            f"the energy gave {jax.tree.map(np.shape, value)}, not one real number; sum over the words, "
            "and for several inputs vmap the decoder"
        )
    value = jnp.asarray(value, float)
    return jnp.where(jnp.isfinite(value), value, jnp.inf)


def _remember(chain: Chain, tokens: Array, score: Array) -> tuple[Array, Array]:
    """Return the best sentences and their scores, with this one in place of the worst if it is new and better."""
    is_known = (chain.best == tokens[None]).all(1).any()
    replaces = (score > chain.scores) & ~is_known
    if len(replaces) > 1:
        replaces &= jnp.arange(len(replaces)) == chain.scores.argmin()
    return jnp.where(replaces[:, None], tokens[None], chain.best), jnp.where(replaces, score, chain.scores)


def _require_sentence(language: Language, tokens: Any) -> None:
    """Raise `InputError` unless the tokens are one sentence of the language. Traced ones show only their shape."""
    if not isinstance(language, Language):
        raise InputError(f"got a {type(language).__name__} for the language; use Language.of or captioner.language")
    is_row = np.shape(tokens) == (language.max_length + EXTRA_TOKENS,) and jnp.issubdtype(
        jnp.result_type(tokens), jnp.integer
    )
    if not is_row or not (is_traced(tokens) or _is_sentence(language, np.asarray(tokens))):
        raise InputError("the start is not one sentence of this language; use language.encode(text), and vmap for more")


def _require_temperatures(values: Any, ndim: int) -> None:
    """Raise `InputError` unless the temperatures are positive, and have this many axes."""
    if callable(values) or np.ndim(values) != ndim or not (is_traced(values) or np.all(np.asarray(values) > 0)):
        wanted = "an array with one for each proposal, such as np.geomspace(1, 0.01, 500)" if ndim else "one number"
        raise InputError(f"the temperature must be positive; give {wanted}")
