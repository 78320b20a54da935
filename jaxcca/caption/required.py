"""Words that a caption must have: reading the `require` argument, and making first sentences that have them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxcca._core.errors import InputError
from jaxcca.caption.energy import Energy
from jaxcca.decode import Language
from jaxcca.decode.ngrams import BEGIN, END, EXTRA_TOKENS, PAD
from jaxcca.decode.pairs import read
from jaxcca.decode.sentence import Edit, apply, contains, parse
from jaxcca.decode.splices import SEAM
from jaxcca.decode.tables import Tables

_CANDIDATES = 1024  # training captions that are tried with the required words
_FIT_WEIGHT = 0.1  # the weight of having places for them, against a caption's own score
_EXTRA_FLUENCY = 0.5  # the extra weight of the log probability, as a share of an unseen frame's cost

Required = Int[Array, "phrases tokens"]  # one input's phrases; both axes are padded


def read_required(language: Language, require: Any, n_inputs: int) -> Int[np.ndarray, "inputs phrases tokens"] | None:
    """Return each input's required phrases as padded tokens, or None if no input has any."""
    if require is None:
        return None
    is_single = isinstance(require, str) or not np.iterable(require)
    groups = [require] if is_single else list(require)
    if all(isinstance(phrase, str) for phrase in groups):  # one list holds for all the inputs
        groups = [groups] * n_inputs
    if len(groups) != n_inputs or not all(isinstance(group, list | tuple | set | np.ndarray) for group in groups):
        raise InputError(f"require needs a list of words for each of the {n_inputs} inputs, or one list for them all")
    groups = [tuple(sorted(set(group), key=str)) for group in groups]
    spelled = {group: _spell(language, group) for group in dict.fromkeys(groups)}
    largest_shape = np.max([rows.shape for rows in spelled.values()], axis=0)
    required = np.zeros((n_inputs, *largest_shape), np.int32)
    for i, group in enumerate(groups):
        n_phrases, n_tokens = spelled[group].shape
        required[i, :n_phrases, :n_tokens] = spelled[group]
    return required if required.size else None


def _spell(language: Language, phrases: Sequence[str]) -> Int[np.ndarray, "phrases tokens"]:
    """Return the tokens of the distinct phrases, provided that one caption has room for them all."""
    if not phrases:
        return np.zeros((0, 0), np.int32)
    rows = np.unique(language.spell(phrases), axis=0)
    n_words = np.count_nonzero(rows)
    if n_words > language.max_length:
        raise InputError(
            f"{', '.join(phrases)} are {n_words} words, and max_length is {language.max_length}; "
            "raise it, or require fewer"
        )
    return rows


def with_more_fluency(language: Language, energy: Energy, has_required: Bool[Array, " inputs"]) -> Energy:
    """Return the energy with more weight on fluency, for the inputs that have required words.

    Those words may leave no caption free of the signs of a splice, and fluency must then choose among the rest.
    """
    extra = _EXTRA_FLUENCY * energy.splice_cost * language._tables.splices.weights[0]
    return energy.replace(fluency=energy.fluency + jnp.where(has_required, extra, 0))


def starts_with_required(
    language: Language,
    energy: Energy,
    required: Required,
    scores: Float[Array, " captions"],
    captions: Int[Array, "captions tokens"],
    count: int,
) -> Int[Array, "count tokens"]:
    """Return the `count` best first sentences for one input, all of which have its required phrases.

    They come of putting each phrase in place of one word of a training caption. `scores` rates those for the input.
    """
    tables = language._tables

    def energy_if_valid(tokens: Array) -> Array:
        sentence = parse(tables, tokens)
        fits = (sentence.length <= language.max_length) & (tokens == END).any()
        return jnp.where(fits & contains(tokens, required).all(), energy(sentence), jnp.inf)

    promise = scores + _FIT_WEIGHT * _total_fit(tables, captions, required)
    _, promising = jax.lax.top_k(promise, min(_CANDIDATES, len(captions)))
    candidates = jax.vmap(functools.partial(_insert, tables, required))(captions[promising])
    candidates = jnp.vstack([candidates, _in_a_row(required, language)])

    ranked_scores, ranking = jax.lax.top_k(-jax.vmap(energy_if_valid)(candidates), len(candidates))
    is_new = ranked_scores != jnp.append(jnp.nan, ranked_scores[:-1])  # copies tie
    is_usable = jnp.isfinite(ranked_scores) & is_new
    usable_first = jnp.argsort(~is_usable)
    picks = usable_first[jnp.arange(count) % is_usable.sum()]
    return candidates[ranking[picks]]


def _best_place(tables: Tables, tokens: Array, is_free: Array, phrase: Array) -> tuple[Array, Array]:
    """Return the free position in each row of tokens where a phrase fits best, and how well it fits.

    It fits where a word stands that is like its last word, between two words that training had beside it.
    """
    size = (phrase > PAD).sum()
    last_word = phrase[jnp.maximum(size - 1, 0)]
    words = jnp.arange(len(tables.splices.codes))
    seam_weight = tables.splices.weights[1 - SEAM :].sum()
    fit_before = jnp.where(tables.extend(phrase[0], words) > 0, seam_weight, 0)
    fit_after = jnp.where(tables.extend(words, last_word) > 0, seam_weight, 0)
    fit_instead = tables.splices.likeness(last_word)
    fit = read(fit_before, tokens[..., :-2]) + read(fit_instead, tokens[..., 1:-1]) + read(fit_after, tokens[..., 2:])
    fit = jnp.where(is_free[..., 1:-1], fit, -1.0)
    return 1 + fit.argmax(-1), jnp.where(size > 0, fit.max(-1), 0)


def _total_fit(tables: Tables, captions: Array, required: Required) -> Float[Array, " captions"]:
    """Return how well all the phrases fit into each caption, when each takes the best place that is left."""

    def take_place(is_free: Array, phrase: Array) -> tuple[Array, Array]:
        place, fit = _best_place(tables, captions, is_free, phrase)
        return is_free & (jnp.arange(captions.shape[1])[None] != place[:, None]), fit

    _, fits = jax.lax.scan(take_place, captions > END, required)
    return fits.sum(0)


def _insert(tables: Tables, required: Required, caption: Array) -> Array:
    """Return a caption with each phrase that it lacks in place of one word."""

    def insert_phrase(carry: tuple[Array, Array], phrase: Array) -> tuple[tuple[Array, Array], None]:
        tokens, fixed = carry  # `fixed` is 0 except at the words of earlier phrases, which must stay
        place, _ = _best_place(tables, tokens, (tokens > END) & (fixed == 0), phrase)
        edit = Edit(start=place, removed=jnp.int32(1), added=(phrase > PAD).sum(), tokens=phrase)
        is_there = contains(tokens, phrase[None])[0]
        fixed_if_there = jnp.where((tokens[:, None] == phrase[None]).any(1), tokens, fixed)
        tokens = jnp.where(is_there, tokens, apply(tokens, edit))
        fixed = jnp.where(is_there, fixed_if_there, apply(fixed, edit))
        return (tokens, fixed), None

    (tokens, _), _ = jax.lax.scan(insert_phrase, (caption, jnp.zeros_like(caption)), required)
    return tokens


def _in_a_row(required: Required, language: Language) -> Array:
    """Return the phrases one after another, repeated up to the least length. It is a start when no caption has room."""
    words = required.ravel()
    n_words = (words > PAD).sum()
    words = words[jnp.argsort(words == PAD)]  # the pads go last
    length = jnp.maximum(n_words, language.min_length)
    place = jnp.arange(language.max_length + EXTRA_TOKENS) - 1  # among the words
    markers = jnp.select([place < 0, place == length], [BEGIN, END], PAD)
    is_word = (place >= 0) & (place < length)
    return jnp.where(is_word, words[place % jnp.maximum(n_words, 1)], markers).astype(jnp.int32)
