"""All that the decoder knows of a language, as arrays of fixed shape."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca.decode.fluency import charges
from jaxcca.decode.ngrams import END, NGrams
from jaxcca.decode.pairs import PairMap
from jaxcca.decode.phrases import PhraseTable
from jaxcca.decode.splices import SEAM, SHORTFALL, Splices


class Tables(flax.struct.PyTreeNode):
    """Nodes are numbered so that phrases and their endings come first, and a child follows its parent.

    The deepest node among the n-grams that end at a position is thus the one with the largest number.
    """

    extend: PairMap  # (node, the token before it) -> node
    fluency: Array  # node -> its term of the log probability
    repetition: Array  # phrase node -> the cost of repeating its last word
    vectors: Array  # phrase node -> the sum of v over it and its endings
    spelling: Array  # phrase node -> tokens
    splices: Splices
    between: PairMap  # (left token, right token) -> context
    bounds: Array  # context -> where its uses end in `uses`, how many there are, and how many of those are gaps
    uses: Array  # a phrase node for each use in training, so that a uniform draw follows Q; the gaps, of 0, come first
    counts: PairMap  # (context, phrase node) -> uses
    phrases: Array  # place in the phrase table -> phrase node
    window: int = flax.struct.field(pytree_node=False)  # the longest n-gram

    def contexts(self, left: Array, right: Array) -> Array:
        """Those of both tokens, of the left alone, of the right alone, and of neither."""
        return jnp.stack([self.between(left, right), *_looser(left, right, len(self.between.shift))])


def _looser(left: Any, right: Any, n_words: int) -> tuple[Any, ...]:
    """Context 0 is the one never seen. These come next, and then those of two tokens."""
    return 2 + left, 2 + n_words + right, 1 + 0 * left


def build(
    table: PhraseTable, vectors: np.ndarray, order: int, strictness: float = 0.0, real: int | None = None
) -> Tables:
    """`vectors` has a row for each phrase. `order` and `strictness` are for `charges`, and `real` is for `Splices`."""
    grams, n_words = table.grams, len(table.grams.words)
    phrasal = grams.length <= 1
    phrasal[table.nodes] = True
    for nodes in reversed(grams.levels()):
        phrasal[grams.parent[nodes[phrasal[nodes]]]] = True
    front = np.flatnonzero(phrasal)
    kept = np.concatenate(
        [front, np.flatnonzero(~phrasal & ((grams.length <= max(order, SHORTFALL)) | (strictness > 0)))]
    )
    number = np.zeros(len(phrasal), np.int64)
    number[kept] = np.arange(len(kept))

    summed = np.zeros((len(front), vectors.shape[1]), np.float32)
    summed[number[table.nodes]] = vectors
    for nodes in grams.levels()[1:]:
        summed[number[nodes[phrasal[nodes]]]] += summed[number[grams.parent[nodes[phrasal[nodes]]]]]

    longer, (terms, costs) = kept[n_words:], charges(grams, order, strictness)
    left, phrase, right = table.in_context()
    arrays: tuple[Any, ...] = (
        PairMap.of(number[grams.parent[longer]], grams.first()[longer], number[longer], (len(kept), n_words)),
        terms[kept].astype(np.float32),
        (costs[grams.tokens[grams.example[front]]] * (front > 0)).astype(np.float32),
        summed,
        grams.spelling(front)[:, : grams.length[table.nodes].max()].astype(np.int32),
        Splices.of(grams, kept, real),
        *_by_context(grams, left, number[table.nodes[phrase]], right, len(front)),
        number[table.nodes].astype(np.int32),
        max(int(grams.length[kept].max()), SEAM),
    )
    return jax.device_put(Tables(*arrays))


def _by_context(grams: NGrams, left: np.ndarray, nodes: np.ndarray, right: np.ndarray, n_nodes: int) -> tuple[Any, ...]:
    """`between`, `bounds`, `uses` and `counts`, from each use of a phrase and the gap between any two tokens."""
    n_words, tokens, gaps = len(grams.words), grams.tokens, np.flatnonzero(grams.tokens != END)
    left, right = np.append(left, tokens[gaps]).astype(np.int64), np.append(right, tokens[gaps + 1]).astype(np.int64)
    nodes, first = np.append(nodes, 0 * gaps), 2 + 2 * n_words
    pairs, context = np.unique(left * n_words + right, return_inverse=True)
    codes = [each * n_nodes + nodes for each in (first + context, *_looser(left, right, n_words))]
    uses = np.sort(np.concatenate([*codes, n_nodes + np.arange(END + 1, n_words)]))  # any word may stand anywhere
    starts = np.flatnonzero(np.diff(uses, prepend=-1))
    (contexts, phrases), counts = np.divmod(uses[starts], n_nodes), np.diff(starts, append=len(uses))
    sizes, empty = np.bincount(contexts, counts), np.bincount(contexts, counts * (phrases == 0))
    return (
        PairMap.of(*np.divmod(pairs, n_words), first + np.arange(len(pairs)), (n_words, n_words)),
        np.column_stack([np.cumsum(sizes).clip(1), sizes, empty]).astype(np.int32),
        np.repeat(phrases.astype(np.int32), counts),
        PairMap.of(contexts, phrases, counts, (len(sizes), n_nodes)),
    )
