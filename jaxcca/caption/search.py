"""The training captions that a captioner's chains start from, and annealing for a block of inputs."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jaxtyping import Float, Int, PyTree, UInt32

from jaxcca._core import platforms
from jaxcca._core.blocks import in_blocks
from jaxcca._core.devices import in_this_precision
from jaxcca._core.errors import InputError
from jaxcca.caption.energy import NORM_FLOOR, Energy, Query, Weights
from jaxcca.caption.required import starts_with_required, with_more_fluency
from jaxcca.decode import Annealed, Language, anneal, backoff_proposal, keeping, published_proposal
from jaxcca.decode.fluency import log_probabilities
from jaxcca.decode.ngrams import EXTRA_TOKENS
from jaxcca.decode.phrases import PhraseTable

PROPOSALS = {"backoff": backoff_proposal, "published": published_proposal}
_SHORTLIST = 256  # training captions whose expected BLEU is worked out, which costs far more than the other terms
_LANES = 8  # a block has a multiple of this many inputs, to fill vector instructions


class Pool(NamedTuple):
    """The distinct training captions whose length is allowed, with what the energy needs of each.

    `directions` has v(y) at length 1. The other fields are as in `Sentence`, except that `phrases` has one row for
    phrases of all lengths.
    """

    tokens: Int[Array, "captions tokens"]
    phrases: Int[Array, "captions 1 phrases"]
    directions: Float[Array, "captions components"]
    length: Float[Array, " captions"]
    log_probability: Float[Array, " captions"]
    splice: Float[Array, " captions"]
    shortfall: Float[Array, " captions"]

    @classmethod
    def of(
        cls, language: Language, table: PhraseTable, n_real: int, vectors: np.ndarray, order: int, strictness: float
    ) -> "Pool":
        """Return the pool of the table's first `n_real` sentences, on the device.

        It is worked out from the counts in NumPy, so that no program is compiled to parse them.
        """
        grams = table.grams
        tokens = grams.rows(language.max_length + EXTRA_TOKENS)
        length = np.bincount(grams.sentence)[:n_real] - 2  # without the markers
        allowed = np.flatnonzero((length >= language.min_length) & (length <= language.max_length))
        if not len(allowed):
            raise InputError(
                f"no training caption has {language.min_length} to {language.max_length} words; widen the limits"
            )
        kept = allowed[_distinct_rows(tokens[allowed])]

        indicators = table.indicators()[kept]
        n_phrases = np.diff(indicators.indptr)
        is_filled = np.arange(n_phrases.max()) < n_phrases[:, None]
        phrases = np.zeros(is_filled.shape, np.int32)
        phrases[is_filled] = np.asarray(language._tables.phrases)[indicators.indices]
        directions = indicators @ vectors
        directions /= np.sqrt(np.einsum("ij,ij->i", directions, directions) + NORM_FLOOR)[:, None]

        splice, shortfall = language._tables.splices.of_training(grams)
        measures = length, log_probabilities(grams, order, strictness), splice, shortfall
        arrays = tokens[kept], phrases[:, None], directions, *(values[kept].astype(np.float32) for values in measures)
        return cls(*jax.device_put(arrays))


def _distinct_rows(tokens: np.ndarray) -> np.ndarray:
    """Return where each distinct row first occurs, in the order of their tokens."""
    big_endian = tokens.astype(">i4")  # whose bytes sort as the numbers do, and far faster than rows of numbers
    as_bytes = big_endian.view(f"V{big_endian[0].nbytes}")
    return np.unique(as_bytes, return_index=True)[1]


def _rough_scores(pool: Pool, weights: Weights, queries: Query) -> Float[Array, "inputs captions"]:
    """Return the score of each caption of the pool for each input, without the expected BLEU."""
    by_caption = (weights.eta + weights.uncooled_eta) * pool.length + weights.fluency * pool.log_probability
    by_caption -= weights.splice_cost * pool.splice + weights.shortfall_cost * pool.shortfall
    length_costs = weights.length_cost * jnp.square(jnp.log(pool.length)[None] - queries.log_length[:, None])
    cosines = jnp.matmul(queries.u, pool.directions.T, precision="highest")
    return cosines + by_caption[None] - length_costs


def best_starts(pool: Pool, weights: Weights, queries: Query, count: int) -> Int[Array, "inputs count"]:
    """Return the rows of the pool that score best for each input. They repeat if the pool has fewer than `count`."""
    scores = _rough_scores(pool, weights, queries)
    n_best = min(count, len(pool.tokens))
    if weights.output is None:
        _, picks = jax.lax.top_k(scores, n_best)
    else:
        scores, shortlist = jax.lax.top_k(scores, min(max(count, _SHORTLIST), len(pool.tokens)))
        expected_bleu = jax.vmap(jax.vmap(Energy.expected_bleu, (None, 0, 0)))
        scores += expected_bleu(weights.energy(queries), pool.phrases[shortlist], pool.length[shortlist])
        _, ranks = jax.lax.top_k(scores, n_best)
        picks = jnp.take_along_axis(shortlist, ranks, axis=1)
    return picks[:, np.arange(count) % n_best]


def search(
    language: Language,
    weights: Weights,
    temperatures: Float[Array, " proposals"],
    pool: Pool,
    queries: Query,
    seeds: UInt32[Array, "inputs 3"],
    required: Int[Array, "inputs phrases tokens"] | None,
    chains: int,
    start: str,
    proposal: str,
    n_best: int,
    trace: bool,
) -> Annealed:
    """Choose the first sentences and anneal, as one program. The results begin with the axes inputs × chains."""

    def keys_of(seed: Array) -> Array:
        key = functools.reduce(jax.random.fold_in, seed, jax.random.key(0))
        return jax.random.split(key, chains + 1)

    keys = jax.vmap(keys_of)(seeds)  # one for each chain, and a last one for the starts
    if start == "best":
        starts = best_starts(pool, weights, queries, chains)
    else:
        starts = jax.vmap(lambda key: jax.random.randint(key, (chains,), 0, len(pool.tokens)))(keys[:, -1])
    tokens = pool.tokens[starts]
    energies = weights.energy(queries)
    if required is not None:
        has_required = required.any((1, 2))
        energies = with_more_fluency(language, energies, has_required)
        starts_of = functools.partial(starts_with_required, language, captions=pool.tokens, count=chains)
        by_input = energies, required, _rough_scores(pool, weights, queries)
        with_required = jax.lax.map(lambda row: starts_of(*row), by_input)
        tokens = jnp.where(has_required[:, None, None], with_required, tokens)

    def run_chain(energy: Energy, required: Array | None, key: Array, tokens: Array) -> Annealed:
        propose = PROPOSALS[proposal] if required is None else keeping(required, PROPOSALS[proposal])
        steering = {"eta": weights.uncooled_eta, "word_cost": weights.word_cost, "prior": weights.prior}
        annealed = anneal(key, language, energy, tokens, temperatures, n_best=n_best, proposal=propose, **steering)
        return annealed if trace else annealed._replace(trace=None)  # type: ignore[arg-type]

    run_chains = jax.vmap(run_chain, (None, None, 0, 0))
    return jax.vmap(run_chains)(energies, required, keys[:, :-1], tokens)


def block_size(n_inputs: int, chains: int, sharding: NamedSharding | None = None) -> int:
    """Return how many inputs to decode at once: the least of the platform's sizes that holds them all, or its largest.

    There are only a few sizes, so that there is little to compile and little padding.
    """
    n_devices = sharding.num_devices if sharding else 1
    sizes = []
    for chains_at_once in platforms.current().chains:
        inputs_per_device = _LANES * max(1, chains_at_once // chains // _LANES)
        sizes.append(inputs_per_device * n_devices)
    return next((size for size in sizes if size >= n_inputs), sizes[-1])


def by_inputs(
    function: Callable[[PyTree], PyTree], size: int, rows: PyTree, sharding: NamedSharding | None = None
) -> PyTree:
    """Apply a compiled function to blocks of `size` inputs.

    XLA runs a loop of small steps on one core, so on a CPU the blocks share the cores.
    """
    threads = os.cpu_count()
    if threads is None or platforms.current().is_accelerator or sharding:
        threads = 1
    return in_blocks(in_this_precision(function), size, rows, threads=threads)
