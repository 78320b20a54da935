"""The training captions that a captioner's chains start from, and annealing for a block of inputs."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxcca._core import platforms
from jaxcca._core.blocks import in_blocks
from jaxcca._core.devices import in_this_precision
from jaxcca._core.errors import InputError
from jaxcca.caption.energy import Energy, Query, Scoring
from jaxcca.caption.required import planted, with_more_fluency
from jaxcca.decode import Annealed, Language, anneal, backoff_proposal, keeping, published_proposal
from jaxcca.decode.fluency import log_probabilities
from jaxcca.decode.phrases import PhraseTable

PROPOSALS = {"backoff": backoff_proposal, "published": published_proposal}
_SHORTLIST = 256


class Pool(NamedTuple):
    """The distinct training captions of a length that is allowed, with v(y) at length 1."""

    tokens: Array
    phrases: Array  # nodes, padded with 0
    directions: Array
    length: Array
    log_probability: Array
    splice: Array
    shortfall: Array

    @classmethod
    def of(
        cls, language: Language, table: PhraseTable, count: int, vectors: np.ndarray, order: int, strictness: float
    ) -> "Pool":
        """From the table's first `count` sentences."""
        grams, tokens = table.grams, table.grams.rows(language.max_length + 3)
        length = np.bincount(grams.sentence)[:count] - 2
        fits = np.flatnonzero((length >= language.min_length) & (length <= language.max_length))
        if not len(fits):
            raise InputError(
                f"no training caption has {language.min_length} to {language.max_length} words; widen the limits"
            )
        kept = fits[np.unique(tokens[fits].astype(">i4").view(f"V{4 * tokens.shape[1]}"), return_index=True)[1]]
        psi = table.indicators()[kept]
        v, counts = psi @ vectors, np.diff(psi.indptr)
        phrases = np.zeros((len(kept), 1, counts.max()), np.int32)
        phrases[:, 0][np.arange(counts.max()) < counts[:, None]] = np.asarray(language._tables.phrases)[psi.indices]
        v /= np.sqrt(np.einsum("ij,ij->i", v, v) + 1e-12)[:, None]
        fluency = log_probabilities(grams, order, strictness)[kept]
        splice, shortfall = (sign[kept] for sign in language._tables.splices.of_training(grams))
        arrays = phrases, v, *(own.astype(np.float32) for own in (length[kept], fluency, splice, shortfall))
        return cls(*jax.device_put((tokens[kept], *arrays)))


def _rough_scores(pool: Pool, scoring: Scoring, queries: Query) -> Array:
    """Inputs × captions, without expected BLEU."""
    own = (scoring.eta + scoring.uncooled_eta) * pool.length + scoring.fluency * pool.log_probability
    own -= scoring.splice_cost * pool.splice + scoring.shortfall_cost * pool.shortfall
    misfit = scoring.length_cost * jnp.square(jnp.log(pool.length)[None] - queries.log_length[:, None])
    return jnp.matmul(queries.u, pool.directions.T, precision="highest") + own[None] - misfit


def best_starts(pool: Pool, scoring: Scoring, queries: Query, count: int) -> Array:
    """For each input, the places in the pool of the captions that score best. Expected BLEU reranks a shortlist."""
    scores, size = _rough_scores(pool, scoring, queries), len(pool.tokens)
    scores, picks = jax.lax.top_k(scores, min(count if scoring.output is None else max(count, _SHORTLIST), size))
    if scoring.output is not None:
        each = jax.vmap(jax.vmap(Energy.expected_bleu, (None, 0, 0)))
        scores += each(scoring.energy(queries), pool.phrases[picks], pool.length[picks])
        picks = jnp.take_along_axis(picks, jax.lax.top_k(scores, min(count, size))[1], 1)
    return picks[:, np.arange(count) % picks.shape[1]]


def search(
    language: Language,
    scoring: Scoring,
    temperatures: Array,
    pool: Pool,
    queries: Query,
    seeds: Array,
    required: Array | None,
    chains: int,
    start: str,
    proposal: str,
    n_best: int,
    trace: bool,
) -> Annealed:
    """All of the decoder, from a row of `seeds` for each input. The results begin with the axes inputs × chains."""
    keys = jax.vmap(lambda words: functools.reduce(jax.random.fold_in, words, jax.random.key(0)))(seeds)
    keys = jax.vmap(lambda key: jax.random.split(key, chains + 1))(keys)
    if start == "best":
        starts = best_starts(pool, scoring, queries, chains)
    else:
        starts = jax.vmap(lambda key: jax.random.randint(key, (chains,), 0, len(pool.tokens)))(keys[:, -1])
    tokens, energies = pool.tokens[starts], scoring.energy(queries)
    if required is not None:
        energies = with_more_fluency(language, energies, required.any((1, 2)))
        plant = functools.partial(planted, language, stored=pool.tokens, count=chains)
        fitted = jax.lax.map(lambda row: plant(*row), (energies, required, _rough_scores(pool, scoring, queries)))
        tokens = jnp.where(required.any((1, 2))[:, None, None], fitted, tokens)

    def run(energy: Energy, required: Array | None, key: Array, tokens: Array) -> Annealed:
        propose = PROPOSALS[proposal] if required is None else keeping(required, PROPOSALS[proposal])
        options = {
            "n_best": n_best,
            "eta": scoring.uncooled_eta,
            "word_cost": scoring.word_cost,
            "prior": scoring.prior,
        }
        annealed = anneal(key, language, energy, tokens, temperatures, proposal=propose, **options)
        return annealed if trace else annealed._replace(trace=None)  # type: ignore[arg-type]

    return jax.vmap(jax.vmap(run, (None, None, 0, 0)))(energies, required, keys[:, :-1], tokens)


def block_size(inputs: int, chains: int, sharding: NamedSharding | None = None) -> int:
    """The least of the platform's few sizes that holds them, so that there is little to compile and little padding."""
    cards = sharding.num_devices if sharding else 1
    sizes = [8 * max(1, room // chains // 8) * cards for room in platforms.current().chains]
    return next((size for size in sizes if size >= inputs), sizes[-1])


def by_inputs(function: Callable[[Any], Any], size: int, rows: Any, sharding: NamedSharding | None = None) -> Any:
    """XLA runs a loop of small steps on one core, so on a CPU the blocks share the cores."""
    threads = 1 if platforms.current().is_accelerator or sharding else os.cpu_count() or 1
    return in_blocks(in_this_precision(function), size, rows, threads=threads)
