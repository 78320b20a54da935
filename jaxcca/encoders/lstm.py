"""An LSTM over rows of word numbers, which on a CPU spends no work on their padding."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxcca._core import platforms
from jaxcca._core.types import Params

_CELL = "OptimizedLSTMCell_0"
_TILE = 64  # rows in a step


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
        words = nn.Embed(self.vocabulary, self.width, embedding_init=nn.initializers.normal(0.3))
        if self.is_initializing() or self.dtype or platforms.current().is_accelerator:  # few, large steps
            start = nn.initializers.lecun_uniform()
            cell = nn.OptimizedLSTMCell(self.width, recurrent_kernel_init=start, dtype=self.dtype, name=_CELL)
            states: Any = nn.RNN(cell)(words(tokens))
            last = jnp.arange(tokens.shape[1])[None] == (tokens > 0).sum(1, keepdims=True) - 1
            return nn.Dense(self.outputs)((states * last[..., None]).sum(1))
        weights = self.variables["params"][_CELL]
        kernel = jnp.block([[weights[source + gate]["kernel"] for gate in "ifgo"] for source in "ih"])
        bias = jnp.concatenate([weights["h" + gate]["bias"] for gate in "ifgo"])
        return nn.Dense(self.outputs)(last_states(words.embedding, kernel, bias[None], tokens))


def as_a_sum(params: Params) -> Params:
    """A new encoder's, so that it starts by adding up its words. A word that is seldom seen then adds little noise."""
    cell = {name: own if name == "ig" else own | {"kernel": 0.1 * own["kernel"]} for name, own in params[_CELL].items()}
    cell["hf"]["bias"] += 5  # forget nothing
    return params | {_CELL: cell, "Embed_0": {"embedding": 0.03 * params["Embed_0"]["embedding"]}}


def last_states(words: Array, kernel: Array, bias: Array, tokens: Array) -> Array:
    """Sentences of like length share a tile, which stops at its longest. `kernel` maps [word, state] to the gates."""
    size, tokens = len(tokens), jnp.pad(tokens, ((0, -len(tokens) % _TILE), (0, 0)))
    order = jnp.argsort((tokens > 0).sum(1))
    found = _run(words, kernel, bias, tokens[order].reshape(-1, _TILE, tokens.shape[1]).transpose(0, 2, 1))
    return found.reshape(len(tokens), -1)[jnp.argsort(order)[:size]]


def _gates(z: Array, c: Array) -> tuple[Array, Array]:
    i, f, g, o = jnp.hsplit(z, 4)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def _schedule(tiles: Array) -> tuple[Array, Array, Array, Array]:
    """The number of steps; each one's tile and position; and the sentences' lengths, as tiles × rows × 1."""
    lengths = (tiles > 0).sum(1)[..., None]
    needed = (jnp.arange(tiles.shape[1])[None] < lengths.max(1)).ravel()
    return needed.sum(), *jnp.divmod(jnp.flatnonzero(needed, size=needed.size), tiles.shape[1]), lengths


def _forward(words: Array, kernel: Array, bias: Array, tiles: Array) -> tuple[Array, Any]:
    (count, tile, position, lengths), width = _schedule(tiles), words.shape[1]

    def step(k: Array, carry: Any) -> Any:
        state, last, saved = carry
        h, c = (jnp.where(position[k] == 0, 0, own) for own in state)
        z = (x := jnp.hstack([words[tiles[tile[k], position[k]]], h])) @ kernel + bias
        state, saved = _gates(z, c), tuple(own.at[k].set(new) for own, new in zip(saved, (x, z, c), strict=True))
        return state, last.at[tile[k]].add(jnp.where(lengths[tile[k]] == position[k] + 1, state[0], 0)), saved

    # Most of these are never written, and so never cost memory.
    saved = tuple(jax.lax.empty((len(tile), _TILE, n * width), words.dtype) for n in (2, 4, 1))
    last = jnp.zeros((len(tiles), _TILE, width), words.dtype)
    _, last, saved = jax.lax.fori_loop(0, count, step, ((last[0], last[0]), last, saved))
    return last, (words, kernel, tiles, saved)


def _backward(residuals: Any, d_last: Array) -> tuple[Array | None, ...]:
    """JAX cannot differentiate a loop whose length depends on the data."""
    words, kernel, tiles, (xs, zs, cs) = residuals
    (count, tile, position, lengths), transposed = _schedule(tiles), kernel.T

    def step(done: Array, carry: Any) -> Any:
        k, (d_h, d_c, d_words, d_kernel, d_bias) = count - 1 - done, carry
        d_h += jnp.where(lengths[tile[k]] == position[k] + 1, d_last[tile[k]], 0)
        d_z, d_c = jax.vjp(_gates, zs[k], cs[k])[1]((d_h, d_c))
        d_word, d_h = jnp.hsplit(d_z @ transposed, 2)
        d_h, d_c = (jnp.where(position[k] == 0, 0, own) for own in (d_h, d_c))
        d_words = d_words.at[tiles[tile[k], position[k]]].add(d_word)
        return d_h, d_c, d_words, d_kernel + xs[k].T @ d_z, d_bias + d_z.sum(0, keepdims=True)

    zeros = tuple(map(jnp.zeros_like, (d_last[0], d_last[0], words, kernel, kernel[:1])))
    return *jax.lax.fori_loop(0, count, step, zeros)[2:], None


@jax.custom_vjp
def _run(words: Array, kernel: Array, bias: Array, tiles: Array) -> Array:
    """`tiles` is tiles × positions × rows."""
    return _forward(words, kernel, bias, tiles)[0]


_run.defvjp(_forward, _backward)
