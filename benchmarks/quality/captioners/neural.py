"""LBL, MLBL and SEQ2SEQ: language models of captions, read out by beam search.

LBL (Mnih and Hinton 2007) does not see the scene. MLBL is the factored form of Kiros, Salakhutdinov and Zemel (2014),
with their additive term too. SEQ2SEQ is a GRU. Both see the scene's features, in place of pixels or a sequence.
"""

import functools
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.quality.captioners.choosing import tuned
from jaxcca import TextFeatures
from jaxcca._core.blocks import in_blocks
from jaxcca.caption import Settings
from jaxcca.caption.inputs import Reader
from jaxcca.caption.scoring import grouped

WIDTH, EMBEDDING, CONTEXT, BATCH, BEAM, DROPOUT = 192, 64, 5, 256, 4, 0.3
LENGTHS = (6, 8, 13)  # batches are padded to one of these
PAD, BEGIN, END, RARE = range(4)


class Reading(nn.Module):
    """From the state, a word and the scene's vector to the next state, and the next word's logits."""

    kind: str
    vocabulary: int

    @nn.compact
    def __call__(self, state, token, scene):
        embed = nn.Embed(self.vocabulary, EMBEDDING)
        if self.kind == "seq2seq":
            state, out = nn.GRUCell(WIDTH)(state, jnp.hstack([embed(token), scene]))
            return state, nn.Dense(self.vocabulary)(out)
        state = jnp.hstack([embed(token), state[:, :-EMBEDDING]])
        guess = nn.Dense(WIDTH)(state)
        if self.kind == "mlbl":
            guess = (guess + nn.Dense(WIDTH)(scene)) * (1 + nn.Dense(WIDTH)(scene))
        return state, nn.Dense(self.vocabulary)(guess)


def epoch(buckets, lengths, rng):
    """Batches of captions that are about equally long, each with its length."""
    each = (rng.permutation(np.flatnonzero(buckets == bucket)) for bucket in range(len(lengths)))
    split = (ids[: len(ids) // BATCH * BATCH].reshape(-1, BATCH) for ids in each)
    batches = [(ids, length) for own, length in zip(split, lengths, strict=True) for ids in own]
    return [batches[i] for i in rng.permutation(len(batches))]


def caption(kind, epochs, train, validation, scenes, seed, lengths=LENGTHS):
    reader, x = Reader.learn(train.scenes, Settings(), Settings().min_count, TextFeatures())
    sentences = [(i, text.split()) for i, group in enumerate(grouped(train.captions)) for text in group]
    counts = Counter(word for _, words in sentences for word in words)
    words = ["", "", "", "", *(word for word, count in counts.items() if count >= 5)]
    number, rng = {word: i for i, word in enumerate(words)}, np.random.default_rng(seed)
    rows = [[BEGIN, *(number.get(word, RARE) for word in own), END] + [PAD] * lengths[-1] for _, own in sentences]
    tokens, owners = np.array([row[: lengths[-1] + 1] for row in rows]), np.array([i for i, _ in sentences])
    buckets = np.searchsorted(lengths, (tokens > 0).sum(1) - 1)

    cell, encoder = Reading(kind, len(words)), nn.Sequential([nn.Dense(2 * EMBEDDING), nn.gelu])
    blank = np.zeros((1, WIDTH if kind == "seq2seq" else CONTEXT * EMBEDDING), np.float32)
    keys, mean = jax.random.split(jax.random.key(seed)), x.mean(0)
    params = encoder.init(keys[0], mean[None]), cell.init(keys[1], blank, tokens[:1, 0], np.zeros((1, 2 * EMBEDDING)))
    batches = [own for _ in range(epochs) for own in epoch(buckets, lengths, rng)]
    optimizer = optax.adamw(optax.cosine_onecycle_schedule(len(batches), 6e-3, 0.1), weight_decay=0.3)

    def loss(params, x, tokens):
        read = functools.partial(cell.apply, params[1], scene=encoder.apply(params[0], x - mean))
        logits = jax.lax.scan(read, blank.repeat(BATCH, 0), tokens.T[:-1], unroll=True)[1]
        return (
            optax.softmax_cross_entropy_with_integer_labels(logits, tokens.T[1:]) * (tokens.T[1:] > 0)
        ).sum() / BATCH

    @jax.jit
    def step(params, state, *batch):
        updates, state = optimizer.update(jax.grad(loss)(params, *batch), state, params)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for ids, length in batches:
        own = x[owners[ids]]
        own.data *= (rng.random(own.nnz) > DROPOUT) / (1 - DROPOUT)
        params, state = step(jax.block_until_ready(params), state, own.toarray(), tokens[ids, : length + 1])

    def beam_search(x):
        scene = encoder.apply(params[0], x[None] - mean).repeat(BEAM, 0)

        def extend(carry, position):
            state, written, scores = carry
            state, logits = cell.apply(params[1], state, last := written[:, position], scene)
            chances = nn.log_softmax(logits).at[:, np.array([PAD, BEGIN, RARE])].set(-jnp.inf)
            chances = jnp.where(
                ((last == END) | (last == PAD))[:, None], jnp.log(jnp.arange(len(words)) == PAD), chances
            )
            scores, picks = jax.lax.top_k((scores[:, None] + chances).ravel(), BEAM)
            parent, token = jnp.divmod(picks, len(words))
            return (state[parent], written[parent].at[:, position + 1].set(token), scores), None

        first = blank.repeat(BEAM, 0), jnp.full((BEAM, lengths[-1] + 1), BEGIN), jnp.log(jnp.arange(BEAM) == 0)
        return jax.lax.scan(extend, first, jnp.arange(lengths[-1]))[0][1:]

    def candidates(scenes):
        written, scores = in_blocks(search, 100, reader.read(scenes, Settings()).toarray())
        texts = [[[words[i] for i in row if i > RARE] for row in beam] for beam in written.tolist()]
        return [
            [(" ".join(y), [score, len(y)]) for y, score in zip(*own, strict=True)]
            for own in zip(texts, scores, strict=True)
        ]

    search = jax.jit(jax.vmap(beam_search))
    return tuned(candidates, train, validation, scenes, [1, 0])


lbl, mlbl, seq2seq = (functools.partial(caption, *own) for own in (("lbl", 2), ("mlbl", 6), ("seq2seq", 6)))
