"""A captioner's energy: its costs, less cos(u(x), v(y)) + eta × |y| + fluency × log P(y) + consensus × BLEU."""

from typing import Any, NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array

from jaxcca._core.errors import InputError
from jaxcca.caption.consensus import MISSES, PRECISIONS, gains
from jaxcca.decode import Sentence
from jaxcca.decode.pairs import read, total


class Query(NamedTuple):
    """What the energy needs of the inputs: u(x) at length 1 or 0, the expected log |y|, and any network's layer."""

    u: Any
    log_length: Any
    hidden: Any


class Energy(flax.struct.PyTreeNode):
    """Every field has a row for each input."""

    u: Array
    log_length: Array
    eta: Array
    fluency: Array
    consensus: Array
    splice_cost: Array
    shortfall_cost: Array
    length_cost: Array
    gains: Array | None  # by phrase node

    def __call__(self, y: Sentence) -> Array:
        if self.u.shape != y.vector.shape:
            fix = "vmap over its rows" if self.u.ndim > 1 else "decode with the same captioner's language"
            raise InputError(f"this energy has shape {self.u.shape}, and the sentence {y.vector.shape}; {fix}")
        cosine = total(y.vector * self.u) * jax.lax.rsqrt(jnp.square(y.vector).sum() + 1e-12)
        bleu = self.expected_bleu(y.phrases, y.length)
        costs = self.splice_cost * y.splice + self.shortfall_cost * y.shortfall
        costs += self.length_cost * jnp.square(jnp.log(y.length) - self.log_length)
        return costs - (cosine + self.eta * y.length + self.fluency * y.log_probability + bleu)

    def expected_bleu(self, phrases: Array, length: Array) -> Any:
        """The expected BLEU, times `consensus`."""
        if self.gains is None:
            return 0.0
        matches = sum(total(read(self.gains, nodes)) for nodes in phrases[: len(PRECISIONS)])
        return self.consensus * (matches - MISSES * length)


class Scoring(NamedTuple):
    """What all inputs share. `output` is from `Consensus.by_node`."""

    eta: Any
    uncooled_eta: Any
    fluency: Any
    consensus: Any
    splice_cost: Any
    shortfall_cost: Any
    length_cost: Any
    word_cost: Any
    prior: Any
    output: Any

    def energy(self, queries: Query) -> Energy:
        weights = self.eta, self.fluency, self.consensus, self.splice_cost, self.shortfall_cost, self.length_cost
        by_input = (jnp.full(len(queries.u), weight) for weight in weights)
        phrase_gains = None if self.output is None else gains(queries.hidden, *self.output)
        return Energy(queries.u, queries.log_length, *by_input, phrase_gains)  # type: ignore[call-arg]
