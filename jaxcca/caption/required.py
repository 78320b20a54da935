"""Required words, and first sentences that have them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._core.errors import InputError
from jaxcca.caption.energy import Energy
from jaxcca.decode import Language
from jaxcca.decode.ngrams import BEGIN, END, PAD
from jaxcca.decode.pairs import read
from jaxcca.decode.sentence import Edit, apply, contains, parse
from jaxcca.decode.splices import SEAM

_PLANTED = 1024  # training captions that are tried with the required words
_FIT = 0.1  # the weight of having places for them, against a caption's own score
_FLUENCY = 0.5  # the extra weight of the log probability, as a share of an unseen frame's cost


def read_required(language: Language, require: Any, count: int) -> np.ndarray | None:
    """Inputs × phrases × tokens, padded. One list of words holds for all `count` inputs."""
    if require is None:
        return None
    groups = [require] if isinstance(require, str) or not np.iterable(require) else list(require)
    if all(isinstance(phrase, str) for phrase in groups):
        groups = [groups] * count
    if len(groups) != count or not all(isinstance(group, list | tuple | set | np.ndarray) for group in groups):
        raise InputError(f"require needs a list of words for each of the {count} inputs, or one list for them all")
    distinct = dict.fromkeys(keys := [tuple(sorted({*group}, key=str)) for group in groups])
    spelled = {key: _spelled(language, key) for key in distinct}
    required = np.zeros((count, *np.max([rows.shape for rows in spelled.values()], 0)), np.int32)
    for place, key in zip(required, keys, strict=True):
        place[tuple(map(slice, spelled[key].shape))] = spelled[key]
    return required if required.size else None


def _spelled(language: Language, phrases: Sequence[str]) -> np.ndarray:
    rows = np.unique(language.spell(phrases), axis=0) if phrases else np.zeros((0, 0), np.int32)
    if (words := np.count_nonzero(rows)) > language.max_length:
        raise InputError(
            f"{', '.join(phrases)} are {words} words, and max_length is {language.max_length}; "
            "raise it, or require fewer"
        )
    return rows


def with_more_fluency(language: Language, energy: Energy, has_required: Array) -> Energy:
    """Required words may leave no caption free of the signs of a splice. Fluency must then choose among the rest."""
    extra = _FLUENCY * energy.splice_cost * language._tables.splices.weights[0]
    return energy.replace(fluency=energy.fluency + has_required * extra)


def planted(language: Language, energy: Energy, required: Array, scores: Array, stored: Array, count: int) -> Array:
    """The best `count` sentences that come of putting the phrases into `stored` ones, each in place of one word."""
    tables, sizes, words = language._tables, (required > PAD).sum(1), jnp.arange(len(language.words))
    pair_weight = tables.splices.weights[1 - SEAM :].sum()

    def best_place(tokens: Array, is_free: Array, phrase: Array, size: Array) -> tuple[Array, Array]:
        """Where a word stands that is like the phrase's last, between two that training had beside the phrase."""
        last = phrase[jnp.maximum(size - 1, 0)]
        left, right = (
            pair_weight * (pairs > 0) for pairs in (tables.extend(phrase[0], words), tables.extend(words, last))
        )
        fit = (
            read(left, tokens[..., :-2])
            + read(tables.splices.likeness(last), tokens[..., 1:-1])
            + read(right, tokens[..., 2:])
        )
        fit = jnp.where(is_free[..., 1:-1], fit, -1.0)
        return 1 + fit.argmax(-1), fit.max(-1) * (size > 0)

    def reserve(is_free: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
        place, fit = best_place(stored, is_free, *given)
        return is_free & (jnp.arange(stored.shape[1])[None] != place[:, None]), fit

    def plant(carry: tuple[Array, Array], given: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
        (tokens, fixed), (phrase, size) = carry, given
        edit = Edit(best_place(tokens, (tokens > END) & (fixed == 0), phrase, size)[0], jnp.int32(1), size, phrase)
        changed = apply(tokens, edit), apply(fixed, edit._replace(tokens=phrase))
        is_there = contains(tokens, phrase[None])[0]
        held = jnp.where((tokens[:, None] == phrase[None]).any(1), tokens, fixed)
        return jax.tree.map(functools.partial(jnp.where, is_there), (tokens, held), changed), None

    def rated(tokens: Array) -> Array:
        sentence = parse(tables, tokens)
        fits = (sentence.length <= language.max_length) & (tokens == END).any() & contains(tokens, required).all()
        return jnp.where(fits, energy(sentence), jnp.inf)

    fits = jax.lax.scan(reserve, stored > END, (required, sizes))[1].sum(0)
    near = stored[jax.lax.top_k(scores + _FIT * fits, min(_PLANTED, len(stored)))[1]]
    grown = jax.vmap(lambda tokens: jax.lax.scan(plant, (tokens, 0 * tokens), (required, sizes))[0][0])(near)
    grown = jnp.vstack([grown, _in_a_row(required, language)])
    energies, picks = jax.lax.top_k(-jax.vmap(rated)(grown), len(grown))
    is_usable = jnp.isfinite(energies) & (energies != jnp.append(jnp.nan, energies[:-1]))  # copies tie
    return grown[picks[jnp.argsort(~is_usable)[jnp.arange(count) % is_usable.sum()]]]


def _in_a_row(required: Array, language: Language) -> Array:
    """The phrases one after another, repeated up to the least length: a start even where no caption has room."""
    words, place = required.ravel(), jnp.arange(language.max_length + 3) - 1
    words, count = words[jnp.argsort(words == PAD)], (words > PAD).sum()
    length = jnp.maximum(count, language.min_length)
    marks = jnp.select([place < 0, place == length], [BEGIN, END], PAD)
    return jnp.where((place >= 0) & (place < length), words[place % jnp.maximum(count, 1)], marks).astype(jnp.int32)
