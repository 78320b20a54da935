"""Expected BLEU: a network that gives each phrase's chance of being in some caption of an input.

To first order, a phrase adds its chance / BLEU's precision at its length, less 1, to the logarithm of corpus BLEU
(Tromble, Kumar, Och and Macherey 2008). That is a sum over phrases, so it can be a term of the energy.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jaxtyping import Float, Int
from scipy import sparse, special

from jaxcca._core.batch import Batch
from jaxcca._core.types import AnyArray, Dense, Matrix, Params, Stats
from jaxcca.decode.phrases import PhraseTable
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.sparse_rows import SparseRows
from jaxcca.linalg import Affine
from jaxcca.stats.covariances import column_means, standardizer
from jaxcca.train.batches import in_memory
from jaxcca.train.loop import Progress, Run, initial_state, to_end
from jaxcca.train.optimizer import Options, Schedule

# All of these were chosen on validation scenes.
PRECISIONS = (0.85, 0.62, 0.46, 0.33)  # BLEU's usual precision for phrases of 1 to 4 words
MISSES = 3.0  # a word starts four n-grams; the brevity penalty pays for one
_WIDTH = 128  # of the hidden layer
_BATCH_SIZE = 128
_DROPOUT = 0.4  # of the inputs
_PHRASE_SHARE = 0.06  # how much a phrase's own weights count, beside those of its words
_INPUT_NORM = 9.0  # the typical length of an input row, once it is scaled
_INPUT_WEIGHT_SCALE = 0.03  # the deviation of the first layer's initial weights
_WORD_WEIGHT_SCALE = 0.01  # the deviation of the words' initial weights
_FEWEST_STEPS = 100
_MOST_STEPS = 1000
_LEARNING_RATE = 5e-3
_WARM_UP_SPEED = 10  # the rate reaches its peak in about a tenth of the steps
_WEIGHT_DECAY = 0.8

_LEAST_VARIANCE = 1e-30  # keeps inputs that never vary from dividing by zero


class Output(NamedTuple):
    """The network's last layer with a column for each phrase node of the decoder, and what a match of each is worth."""

    weights: Float[AnyArray, "width nodes"]
    offset: Float[AnyArray, " nodes"]
    worth: Float[AnyArray, " nodes"]

    def gains(self, hidden: Float[AnyArray, "inputs width"]) -> Float[Array, "inputs nodes"]:
        """Return what each phrase is expected to add to BLEU, from the first layer before its activation."""
        # With the inputs along the last axis, each takes one vector lane, and is rounded alike anywhere in its block.
        transposed = jnp.matmul(self.weights.T, jax.nn.gelu(hidden).T, precision="highest")
        logits = jax.lax.optimization_barrier(transposed).T + self.offset[None]
        return jax.nn.sigmoid(logits) * self.worth[None]


class Consensus(NamedTuple):
    """The trained network. The chances are sigmoid(output(gelu(hidden(x)))), in the order of the phrase table."""

    hidden: Affine
    output: Affine

    def by_node(self, table: PhraseTable, nodes: Int[np.ndarray, " phrases"], n_nodes: int) -> Output:
        """Return the last layer with each phrase's column moved to its node. Any other node is worth nothing."""

        def placed(by_phrase: AnyArray) -> np.ndarray:
            by_node = np.zeros((*by_phrase.shape[:-1], n_nodes), np.float32)
            by_node[..., nodes] = by_phrase
            return by_node

        worth_by_length = np.append(1 / np.array(PRECISIONS), 0)  # BLEU ignores longer phrases
        worth = worth_by_length.take(table.grams.length[table.nodes] - 1, mode="clip")
        return Output(placed(self.output.weights), placed(self.output.offset), placed(worth))


class _PhraseChances(DeepModel):
    """The network as a model for jaxcca's training loop. The first view is the inputs; the second marks their phrases.

    A phrase's weights are mostly the sum of its words', so rare ones learn too.
    """

    words: Array = None  # type: ignore[assignment]  # phrases × the numbers of their first words
    prior: Array = None  # type: ignore[assignment]  # each phrase's log odds
    centre: Array = None  # type: ignore[assignment]  # the mean of sparse inputs, which is taken from each batch
    vocabulary: int = 0

    def init_params(self, key: Array, batch: Batch) -> Params:
        """Return small random weights for the input and the words, and zeros for the rest."""
        input_key, word_key = jax.random.split(key)
        return {
            "first": _INPUT_WEIGHT_SCALE * jax.random.normal(input_key, (len(self.centre), _WIDTH), jnp.float32),
            "bias": jnp.zeros((1, _WIDTH), jnp.float32),
            "words": _WORD_WEIGHT_SCALE * jax.random.normal(word_key, (self.vocabulary, _WIDTH), jnp.float32),
            "phrases": jnp.zeros((len(self.words), _WIDTH), jnp.float32),
            "offset": jnp.zeros((1, len(self.words)), jnp.float32),
        }

    def loss(self, params: Params, stats: Stats, batch: Batch, key: Array) -> tuple[Array, Stats]:
        """Return a number that has the gradient of the cross-entropy, and needs none of its logarithms."""
        x, present = batch.views
        if isinstance(x, SparseRows):  # only the features that fire need a random number
            x = x.replace(values=_dropout(key, x.values))
            x = x.folded(x.width)
        else:
            x = _dropout(key, x)
        hidden = jax.nn.gelu((x - self.centre[None]) @ params["first"] + params["bias"])
        logits = hidden @ _phrase_weights(params, self.words).T + params["offset"] + self.prior[None]
        errors = jax.lax.stop_gradient(jax.nn.sigmoid(logits)) - present.folded(present.width)
        return (errors * logits).sum() / len(x), stats


def _dropout(key: Array, values: AnyArray) -> Array:
    is_kept = jax.random.bernoulli(key, 1 - _DROPOUT, values.shape)
    return is_kept / (1 - _DROPOUT) * values


def _phrase_weights(params: Params, words: Int[AnyArray, "phrases words"]) -> Dense:
    """Return the last layer's weights, as phrases × width."""
    weights = _PHRASE_SHARE * params["phrases"]
    for numbers in words.T:
        weights = weights + params["words"][numbers]
    return weights


def learn(x: Matrix, present: sparse.csr_array, table: PhraseTable, epochs: int, seed: int) -> Consensus:
    """Train the network. `present` is inputs × phrases, and marks the phrases that some caption of an input has."""
    scaler = _scaler(x)
    if sparse.issparse(x):  # centring would make it dense, so that is done a batch at a time
        x = sparse.csr_array(x * scaler.weights[0], dtype=np.float32)
        centre = scaler.mean * scaler.weights
    else:
        x = scaler(x, np.float32)
        centre = np.zeros_like(scaler.mean)
    prior = special.logit((present.sum(0) + 0.5) / (x.shape[0] + 1)).astype(np.float32)
    first_words = table.grams.spelling(table.nodes)[:, : len(PRECISIONS)]
    vocabulary, words = np.unique(first_words, return_inverse=True)
    arrays = jax.device_put({"words": words.astype(np.int32), "prior": prior, "centre": centre.astype(np.float32)})
    model = _PhraseChances(_WIDTH, sparse_dropout=0.0, vocabulary=len(vocabulary), **arrays)
    params = _train(model, Batch((x, sparse.csr_array(present, dtype=np.float32))), epochs, seed)

    first_layer = scaler.then(params["first"])
    hidden = Affine(first_layer.mean, first_layer.weights.astype(np.float32), params["bias"][0])
    output = Affine(np.zeros(_WIDTH, np.float32), _phrase_weights(params, words).T, params["offset"][0] + prior)
    return Consensus(hidden, output)


def _train(model: _PhraseChances, rows: Batch, epochs: int, seed: int) -> Params:
    """Return the parameters after about this many epochs, within the limits on the number of steps."""
    steps = int(np.clip(epochs * rows.size // _BATCH_SIZE, _FEWEST_STEPS, _MOST_STEPS))
    batch_size = min(_BATCH_SIZE, rows.size)
    rows = rows.sample(steps * batch_size)
    steps_per_epoch = rows.size // batch_size
    epochs = round(steps / steps_per_epoch)
    optimizer = _optimizer(epochs * steps_per_epoch)
    schedule = Schedule.of(model, rows, Options(seed=seed, epochs=epochs, batch_size=batch_size, optimizer=optimizer))
    state = initial_state(model, schedule, rows)
    start = Run(model, schedule, None, Progress(state, state.params))
    return jax.device_get(to_end(start, in_memory(rows)).progress.best)


def _scaler(x: Matrix) -> Affine:
    """Return the map to centred rows of a length that suits the optimiser. Sparse columns keep their relative scale."""
    if not sparse.issparse(x):
        scaler = standardizer(x)
        return scaler._replace(weights=scaler.weights * _INPUT_NORM / np.sqrt(x.shape[1]))
    mean = column_means(x)
    total_variance = np.square(x.data, dtype=float).sum() / x.shape[0] - mean @ mean
    return Affine(mean, np.full(len(mean), _INPUT_NORM / np.sqrt(max(total_variance, _LEAST_VARIANCE))))


@functools.cache  # the same object, so that a second run finds its program
def _optimizer(steps: int) -> optax.GradientTransformation:
    """Return AdamW, with a rate that rises in a line and then falls along a cosine."""

    def rate(count: Array) -> Array:
        progress = (count + 1) / steps
        return _LEARNING_RATE * jnp.minimum(_WARM_UP_SPEED * progress, (1 + jnp.cos(jnp.pi * progress)) / 2)

    return optax.adamw(rate, weight_decay=_WEIGHT_DECAY)
