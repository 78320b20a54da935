"""A captioner's energy: its costs, less cos(u(x), v(y)) + eta × |y| + fluency × log P(y) + consensus × BLEU."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxcca._core.errors import InputError
from jaxcca._core.types import AnyArray, Scalar
from jaxcca.caption.consensus import MISSES, PRECISIONS, Output
from jaxcca.decode import Sentence
from jaxcca.decode.pairs import read, total

NORM_FLOOR = 1e-12  # added to the squared length of v(y), so that a sentence with no phrase has a cosine of 0


class Query(NamedTuple):
    """What the energy needs to know of the inputs.

    Attributes:
        u: u(x) at length 1, or 0 for an input with no known feature.
        log_length: The expected logarithm of the caption's length.
        hidden: The first layer of the network behind `consensus`, if that is used.
    """

    u: Float[AnyArray, "inputs components"]
    log_length: Float[AnyArray, " inputs"]
    hidden: Float[AnyArray, "inputs width"] | None


class Energy(flax.struct.PyTreeNode):
    """The energy of a sentence. Every field has a row for each input, so call it under `vmap`.

    `u` and `log_length` are as in `Query`, and the weights as in `Weights`. `gains` has what each phrase node is
    expected to add to BLEU, or is None if that term is not used.
    """

    u: AnyArray
    log_length: AnyArray
    eta: Array
    fluency: Array
    consensus: Array
    splice_cost: Array
    shortfall_cost: Array
    length_cost: Array
    gains: Array | None

    def __call__(self, y: Sentence) -> Array:
        if self.u.shape != y.vector.shape:
            fix = "vmap over its rows" if self.u.ndim > 1 else "decode with the same captioner's language"
            raise InputError(f"this energy has shape {self.u.shape}, and the sentence {y.vector.shape}; {fix}")
        cosine = total(y.vector * self.u) * jax.lax.rsqrt(jnp.square(y.vector).sum() + NORM_FLOOR)
        bleu = self.expected_bleu(y.phrases, y.length)
        costs = self.splice_cost * y.splice + self.shortfall_cost * y.shortfall
        costs += self.length_cost * jnp.square(jnp.log(y.length) - self.log_length)
        return costs - (cosine + self.eta * y.length + self.fluency * y.log_probability + bleu)

    def expected_bleu(self, phrases: Array, length: Array) -> Scalar:
        """Return `consensus` times the expected BLEU of a sentence with these phrase nodes and this many words."""
        if self.gains is None:
            return 0.0
        matches = sum(total(read(self.gains, nodes)) for nodes in phrases[: len(PRECISIONS)])
        return self.consensus * (matches - MISSES * length)


class Weights(NamedTuple):
    """The part of the search's objective that all inputs share. Most fields are those of `Settings`.

    The bonus for each word is either `eta`, which is in the energy, or `uncooled_eta`, which the chain adds without
    dividing by the temperature. `length_cost` weighs the squared error of the log length. `output` is the last layer
    of the network behind `consensus`, if that is used.
    """

    eta: Scalar
    uncooled_eta: Scalar
    fluency: Scalar
    consensus: Scalar
    splice_cost: Scalar
    shortfall_cost: Scalar
    length_cost: Scalar
    word_cost: Scalar
    prior: Scalar
    output: Output | None

    def energy(self, queries: Query) -> Energy:
        """Return the energy for these inputs."""
        names = ("eta", "fluency", "consensus", "splice_cost", "shortfall_cost", "length_cost")
        by_input = {name: jnp.full(len(queries.u), getattr(self, name)) for name in names}
        gains = None
        if self.output is not None and queries.hidden is not None:
            gains = self.output.gains(queries.hidden)
        return Energy(u=queries.u, log_length=queries.log_length, gains=gains, **by_input)
