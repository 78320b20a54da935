"""Expected BLEU: a network that gives each phrase's chance of being in some caption of an input.

To first order, a phrase adds its chance / BLEU's precision at its length, less 1, to the logarithm of corpus BLEU
(Tromble, Kumar, Och and Macherey 2008). That is a sum over phrases, so it can be a term of the energy.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from scipy import sparse, special

from jaxcca._core.batch import Batch, Rows
from jaxcca._core.types import Dense, Matrix, Params, Stats
from jaxcca.decode.phrases import PhraseTable
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.sparse_rows import is_packed
from jaxcca.stats.affine import Affine
from jaxcca.stats.sums import column_means, standardizer
from jaxcca.train.batches import in_memory
from jaxcca.train.loop import Progress, Run
from jaxcca.train.runs import initial_state, to_end
from jaxcca.train.schedule import Options, Schedule

# These, and the optimiser's settings, were chosen on validation scenes.
PRECISIONS = (0.85, 0.62, 0.46, 0.33)
MISSES = 3.0  # a word starts four n-grams; the brevity penalty pays for one
_WIDTH, _BATCH, _DROPOUT, _PHRASE_SHARE, _LENGTH = 128, 128, 0.4, 0.06, 9.0
_FEWEST_STEPS, _MOST_STEPS = 100, 1000


class Consensus(NamedTuple):
    """The chances are sigmoid(output(gelu(hidden(x)))), in the order of the phrase table."""

    hidden: Affine
    output: Affine

    def by_node(self, table: PhraseTable, nodes: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
        """The output's weights and offset, and a match's worth, for `size` nodes, of which `nodes` are the phrases."""
        worth = np.append(1 / np.array(PRECISIONS), 0).take(table.grams.length[table.nodes] - 1, mode="clip")
        placed = np.zeros((len(self.output.weights) + 2, size), np.float32)
        placed[:, nodes] = np.vstack([self.output.weights, self.output.offset, worth])
        return placed[:-2], placed[-2], placed[-1]


def gains(hidden: Any, weights: Any, offset: Any, worth: Any) -> Any:
    """Inputs × nodes, from the inputs' first layer and `by_node`."""
    # With the inputs along the last axis, each takes one vector lane, and is rounded alike anywhere in its block.
    logits = jax.lax.optimization_barrier(jnp.matmul(weights.T, jax.nn.gelu(hidden).T, precision="highest")).T
    return jax.nn.sigmoid(logits + offset[None]) * worth[None]


class _PhraseChances(DeepModel):
    """The objective: the first view is the scaled inputs, and the second marks their phrases.

    A phrase's weights are mostly the sum of its words', so rare ones learn too.
    """

    words: Array = None  # type: ignore[assignment]  # phrases × their first words' numbers
    prior: Array = None  # type: ignore[assignment]  # each phrase's log odds
    centre: Array = None  # type: ignore[assignment]
    vocabulary: int = 0

    def init_params(self, key: Array, batch: Batch) -> Params:
        first, second = jax.random.split(key)
        return {
            "first": 0.03 * jax.random.normal(first, (len(self.centre), _WIDTH), jnp.float32),
            "bias": jnp.zeros((1, _WIDTH), jnp.float32),
            "words": 0.01 * jax.random.normal(second, (self.vocabulary, _WIDTH), jnp.float32),
            "phrases": jnp.zeros((len(self.words), _WIDTH), jnp.float32),
            "offset": jnp.zeros((1, len(self.words)), jnp.float32),
        }

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        x, present = batch.views
        values = x.values if is_packed(x) else x
        values *= jax.random.bernoulli(key, 1 - _DROPOUT, values.shape) / (1 - _DROPOUT)  # of the features that fire
        x = x.replace(values=values).folded(x.width) if is_packed(x) else values
        hidden = jax.nn.gelu((x - self.centre[None]) @ params["first"] + params["bias"])
        logits = hidden @ _output(params, self.words).T + params["offset"] + self.prior[None]
        # This has the cross-entropy's gradient, without its logarithms.
        errors = jax.lax.stop_gradient(jax.nn.sigmoid(logits)) - present.folded(present.width)
        return (errors * logits).sum() / len(x), stats


def learn(x: Matrix, present: Matrix, table: PhraseTable, epochs: int, seed: int) -> Consensus:
    """`present` is inputs × phrases."""
    scaler, prior = _scaler(x), special.logit((present.sum(0) + 0.5) / (x.shape[0] + 1)).astype(np.float32)
    vocabulary, words = np.unique(table.grams.spelling(table.nodes)[:, : len(PRECISIONS)], return_inverse=True)
    if sparse.issparse(x):  # it is centred a batch at a time
        x, centre = sparse.csr_array(x * scaler.weights[0], dtype=np.float32), scaler.mean * scaler.weights
    else:
        x, centre = scaler(x, np.float32), 0 * scaler.mean
    arrays = jax.device_put({"words": words.astype(np.int32), "prior": prior, "centre": centre.astype(np.float32)})
    model = _PhraseChances(_WIDTH, sparse_dropout=0.0, vocabulary=len(vocabulary), **arrays)

    steps, size = int(np.clip(epochs * x.shape[0] // _BATCH, _FEWEST_STEPS, _MOST_STEPS)), min(_BATCH, x.shape[0])
    rows = Rows((x, sparse.csr_array(present, dtype=np.float32))).sample(steps * size)
    epochs = round(steps / (rows.size // size))
    optimizer = _optimizer(epochs * (rows.size // size))
    schedule = Schedule.of(model, rows, Options(seed=seed, epochs=epochs, batch_size=size, optimizer=optimizer))
    state = initial_state(model, schedule, rows)
    start = Run(model, schedule, None, Progress(state, state.params))
    params = jax.device_get(to_end(start, in_memory(rows)).progress.best)

    hidden = scaler.then(params["first"])
    output = Affine(np.zeros(_WIDTH, np.float32), _output(params, words).T, params["offset"][0] + prior)
    return Consensus(Affine(hidden.mean, hidden.weights.astype(np.float32), params["bias"][0]), output)


def _scaler(x: Matrix) -> Affine:
    """Centred rows of a typical length that suits the optimiser. Sparse columns keep their relative scale."""
    if not sparse.issparse(x):
        scaler = standardizer(x)
        return scaler._replace(weights=scaler.weights * _LENGTH / np.sqrt(x.shape[1]))
    mean = column_means(x)
    variance = max(np.square(x.data, dtype=float).sum() / x.shape[0] - mean @ mean, 1e-30)
    return Affine(mean, np.full(len(mean), _LENGTH / np.sqrt(variance)))


def _output(params: Params, words: Dense) -> Dense:
    return sum((params["words"][numbers] for numbers in words.T), _PHRASE_SHARE * params["phrases"])


@functools.cache  # the same object, so that a second run finds its program
def _optimizer(steps: int) -> optax.GradientTransformation:
    def rate(count: Array) -> Array:
        share = (count + 1) / steps
        return 5e-3 * jnp.minimum(10 * share, (1 + jnp.cos(jnp.pi * share)) / 2)

    return optax.adamw(rate, weight_decay=0.8)
