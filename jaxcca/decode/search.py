"""Annealing for many inputs: a vmap over inputs and chains, in blocks of one fixed size."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from jaxcca._runtime.blocks import in_blocks
from jaxcca.decode.anneal import Best, Objective, Trace, anneal
from jaxcca.decode.sentence import parse
from jaxcca.decode.tables import Tables


@functools.partial(jax.jit, static_argnames=("n_best", "trace"))
def search(
    tables: Tables, objective: Objective, starts: Array, temperatures: Array, key: Array, n_best: int, trace: bool
) -> tuple[Best, Trace | None]:
    """`objective.u` is inputs × m, and `starts` is inputs × chains × tokens.

    A chain's random numbers depend on the key and its own number, never on the input's place in the batch.
    """

    def chain(u: Array, tokens: Array, key: Array) -> tuple[Best, Trace | None]:
        own = objective._replace(u=u)
        best, steps = anneal(tables, own, tokens, temperatures, key, n_best)
        exact = jax.vmap(lambda tokens: own(parse(tables, tokens)))(best.tokens)  # free of the edits' rounding
        return Best(best.tokens, jnp.where(best.scores > -jnp.inf, exact, -jnp.inf)), steps if trace else None

    keys = jax.random.split(key, starts.shape[1])
    return jax.vmap(jax.vmap(chain, (None, 0, 0)), (0, 0, None))(objective.u, starts, keys)


class Pool(NamedTuple):
    """Sentences to start from, with v(y) at length 1."""

    tokens: Array
    directions: Array
    length: Array
    log_probability: Array

    @classmethod
    def of(cls, tables: Tables, tokens: np.ndarray) -> "Pool":
        return jax.device_put(in_blocks(functools.partial(_describe, tables), 1024, tokens))


@jax.jit
def _describe(tables: Tables, tokens: Array) -> Pool:
    y = jax.vmap(parse, (None, 0))(tables, tokens)
    directions = y.vector * jax.lax.rsqrt(jnp.square(y.vector).sum(1, keepdims=True) + 1e-12)
    return Pool(tokens, directions, y.length, y.log_probability)


@functools.partial(jax.jit, static_argnames=("chains", "best"))
def choose_starts(pool: Pool, objective: Objective, key: Array, chains: int, best: bool) -> Array:
    """For each input, the sentences of the pool that score best, or random ones."""
    if not best:
        picks = jax.random.randint(jax.random.fold_in(key, 1), (chains,), 0, len(pool.tokens))
        return jnp.tile(pool.tokens[picks], (len(objective.u), 1, 1))
    prior = objective.eta * pool.length + objective.fluency * pool.log_probability
    scores = jnp.matmul(objective.u, pool.directions.T, precision="highest") + prior[None]
    picks = jax.lax.top_k(scores, min(chains, len(prior)))[1]
    return pool.tokens[picks[:, np.arange(chains) % picks.shape[1]]]


def by_inputs(function: Callable[[Any], Any], u: np.ndarray, chains: int, sharding: NamedSharding | None = None) -> Any:
    """Map over rows of u. One block size means one program, so a row's result is the same in any batch."""
    on_cpu = jax.default_backend() == "cpu"
    size = 8 * max(1, (128 if on_cpu else 4096) // chains // 8) * (sharding.num_devices if sharding else 1)
    # XLA runs a loop of small steps on one core, so on a CPU the blocks share the cores.
    threads = (os.cpu_count() or 1) if on_cpu and not sharding else 1
    return in_blocks(lambda block: function(jax.device_put(block, sharding)), size, u, threads=threads)
