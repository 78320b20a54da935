"""An LSTM over rows of word numbers, which is the sentence encoder of `ImagePivot`.

An accelerator runs Flax's LSTM over the padded rows. On a CPU the padding would be most of the work, so the second half
of this file computes the same states from the same parameters, and skips it.
"""

from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxcca._core import platforms
from jaxcca._core.types import Params

WordVectors = Float[Array, "vocabulary width"]
Kernel = Float[Array, "2*width 4*width"]  # from a word's vector and the state to the four gates
Bias = Float[Array, "1 4*width"]
Tiles = Int[Array, "tiles positions rows"]  # word numbers
LastStates = Float[Array, "tiles rows width"]

_CELL = "OptimizedLSTMCell_0"  # the name of the cell's parameters
_GATES = "ifgo"  # in Flax's order: input, forget, candidate and output
_TILE_ROWS = 64  # few enough to be of like length, and enough for a fast product
_WORD_DEVIATION = 0.3  # of the first word vectors

# To start as a sum of words, the gates barely depend on their inputs, nothing is forgotten, and words are small.
_GATE_SCALE = 0.1
_FORGET_BIAS = 5
_WORD_SCALE = 0.03


class LSTM(nn.Module):
    """Word vectors, an LSTM, and a linear map of its state after the last word. It takes rows of word numbers.

    Args:
        vocabulary: How many word numbers there are. 0 is padding.
        width: Of the word vectors and the state.
        outputs: The width of the output.
        dtype: That of the gates' products, as in `MLP`.
    """

    vocabulary: int
    width: int
    outputs: int
    dtype: DTypeLike | None = None

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        tokens = tokens.astype(jnp.int32)
        words = nn.Embed(self.vocabulary, self.width, embedding_init=nn.initializers.normal(_WORD_DEVIATION))
        if self.is_initializing() or self.dtype or platforms.current().is_accelerator:
            start = nn.initializers.lecun_uniform()
            cell = nn.OptimizedLSTMCell(self.width, recurrent_kernel_init=start, dtype=self.dtype, name=_CELL)
            states = jnp.asarray(nn.RNN(cell)(words(tokens)))
            is_last = jnp.arange(tokens.shape[1])[None] == (tokens > 0).sum(1, keepdims=True) - 1
            last_states = (states * is_last[..., None]).sum(1)
        else:
            weights = self.variables["params"][_CELL]
            kernel = jnp.block([[weights[source + gate]["kernel"] for gate in _GATES] for source in "ih"])
            bias = jnp.concatenate([weights["h" + gate]["bias"] for gate in _GATES])
            last_states = _last_states(words.embedding, kernel, bias[None], tokens)
        return nn.Dense(self.outputs)(last_states)


def as_a_sum(params: Params) -> Params:
    """Change a new LSTM's parameters so that it starts by adding up its words. A rare word then adds little noise."""
    cell = dict(params[_CELL])
    for name, layer in params[_CELL].items():
        if name != "ig":  # which carries the word into the cell
            cell[name] = layer | {"kernel": _GATE_SCALE * layer["kernel"]}
    cell["hf"]["bias"] += _FORGET_BIAS
    return params | {_CELL: cell, "Embed_0": {"embedding": _WORD_SCALE * params["Embed_0"]["embedding"]}}


def _last_states(
    words: WordVectors, kernel: Kernel, bias: Bias, tokens: Int[Array, "rows positions"]
) -> Float[Array, "rows width"]:
    """Return each sentence's last state. Sentences of like length share a tile, which stops at its longest."""
    rows, positions = tokens.shape
    tokens = jnp.pad(tokens, ((0, -rows % _TILE_ROWS), (0, 0)))
    by_length = jnp.argsort((tokens > 0).sum(1))
    tiles = tokens[by_length].reshape(-1, _TILE_ROWS, positions).transpose(0, 2, 1)
    states = _run_tiles(words, kernel, bias, tiles).reshape(len(tokens), -1)
    return states[jnp.argsort(by_length)[:rows]]


class _Steps(NamedTuple):
    """The steps that the tiles need, one tile after another. Each step reads one position of one tile."""

    total: Int[Array, ""]
    tile: Int[Array, " steps"]
    position: Int[Array, " steps"]
    lengths: Int[Array, "tiles rows 1"]  # of the sentences

    @classmethod
    def of(cls, tiles: Tiles) -> "_Steps":
        """List the steps to run: for each tile of sentences, the positions up to the end of its longest."""
        positions = tiles.shape[1]
        lengths = (tiles > 0).sum(1)[..., None]
        is_needed = (jnp.arange(positions)[None] < lengths.max(1)).ravel()
        total = is_needed.sum()
        tile, position = jnp.divmod(jnp.flatnonzero(is_needed, size=is_needed.size), positions)
        return cls(total, tile, position, lengths)

    def tokens(self, tiles: Tiles, k: Array) -> Int[Array, " rows"]:
        return tiles[self.tile[k], self.position[k]]

    def ends_sentence(self, k: Array) -> Array:
        """Return a column that is true for each row whose last word step k reads."""
        return self.lengths[self.tile[k]] == self.position[k] + 1

    def cleared_at_start(self, k: Array, x: Array) -> Array:
        """Return x, or zeros if step k begins a tile."""
        return jnp.where(self.position[k] == 0, 0, x)


def _cell(gates: Array, c: Array) -> tuple[Array, Array]:
    """Return the next state h and memory c, from the gates' inputs and the memory."""
    i, f, g, o = jnp.hsplit(gates, 4)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


@jax.custom_vjp
def _run_tiles(words: WordVectors, kernel: Kernel, bias: Bias, tiles: Tiles) -> LastStates:
    """Return the last states. JAX cannot differentiate a loop whose length depends on the data, so `_backward` does."""
    return _forward(words, kernel, bias, tiles)[0]


def _forward(words: WordVectors, kernel: Kernel, bias: Bias, tiles: Tiles) -> tuple[LastStates, tuple]:
    """Return the last states, and what `_backward` needs: above all each step's inputs, gates and memory."""
    steps = _Steps.of(tiles)
    width = words.shape[1]

    def step(k: Array, carry: tuple) -> tuple:
        h, c, last, (all_inputs, all_gates, all_memories) = carry
        h = steps.cleared_at_start(k, h)
        c = steps.cleared_at_start(k, c)
        inputs = jnp.hstack([words[steps.tokens(tiles, k)], h])
        gates = inputs @ kernel + bias
        next_h, next_c = _cell(gates, c)
        saved = all_inputs.at[k].set(inputs), all_gates.at[k].set(gates), all_memories.at[k].set(c)
        last = last.at[steps.tile[k]].add(jnp.where(steps.ends_sentence(k), next_h, 0))
        return next_h, next_c, last, saved

    # Most of these are never written, and so never cost memory.
    saved = tuple(jax.lax.empty((len(steps.tile), _TILE_ROWS, n * width), words.dtype) for n in (2, 4, 1))
    last = jnp.zeros((len(tiles), _TILE_ROWS, width), words.dtype)
    _, _, last, saved = jax.lax.fori_loop(0, steps.total, step, (last[0], last[0], last, saved))
    return last, (words, kernel, tiles, saved)


def _backward(residuals: tuple, d_last: LastStates) -> tuple[WordVectors, Kernel, Bias, None]:
    """Go through the steps in reverse, and return the gradients. Here d_x is the gradient with respect to x."""
    words, kernel, tiles, (all_inputs, all_gates, all_memories) = residuals
    steps = _Steps.of(tiles)
    transposed_kernel = kernel.T

    def step(done: Array, carry: tuple) -> tuple:
        d_h, d_c, d_words, d_kernel, d_bias = carry
        k = steps.total - 1 - done
        d_h += jnp.where(steps.ends_sentence(k), d_last[steps.tile[k]], 0)
        _, cell_backward = jax.vjp(_cell, all_gates[k], all_memories[k])
        d_gates, d_c = cell_backward((d_h, d_c))
        d_word, d_h = jnp.hsplit(d_gates @ transposed_kernel, 2)
        d_h = steps.cleared_at_start(k, d_h)
        d_c = steps.cleared_at_start(k, d_c)
        d_words = d_words.at[steps.tokens(tiles, k)].add(d_word)
        d_kernel += all_inputs[k].T @ d_gates
        d_bias += d_gates.sum(0, keepdims=True)
        return d_h, d_c, d_words, d_kernel, d_bias

    zeros = tuple(map(jnp.zeros_like, (d_last[0], d_last[0], words, kernel, kernel[:1])))
    _, _, d_words, d_kernel, d_bias = jax.lax.fori_loop(0, steps.total, step, zeros)
    return d_words, d_kernel, d_bias, None


_run_tiles.defvjp(_forward, _backward)
