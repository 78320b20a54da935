"""The decoder's lookup tables: all that a compiled chain knows of a language, as arrays of fixed shape."""

from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float, Int

from jaxcca._core.types import AnyArray
from jaxcca.decode.fluency import charges
from jaxcca.decode.ngrams import END, NGrams
from jaxcca.decode.pairs import PairMap
from jaxcca.decode.phrases import PhraseTable
from jaxcca.decode.splices import SEAM, SHORTFALL, Splices

# A context is what stands around a phrase. Context 0 is any pair of tokens that training never had, and the next is no
# condition at all. Then come each token on the left, each token on the right, and each pair that training had.
_ANYWHERE = 1
_FIRST_ONE_SIDED = 2


class Tables(flax.struct.PyTreeNode):
    """The n-grams, phrases and contexts of a language.

    The nodes of `NGrams` are numbered afresh. The "phrase nodes" come first: the words, the phrases and all their
    endings. A node follows its parent, so the longest n-gram that ends at a position has the largest number.

    Attributes:
        extend: Maps a node and the token before it to the longer node.
        fluency: Each node's term of the log probability.
        repetition: The cost of repeating each phrase node's last word.
        vectors: The sum of v over each phrase node and its endings.
        spelling: Each phrase node's tokens.
        splices: What tells a splice from a sentence.
        between: Maps a left and a right token to their context.
        bounds: Where each context's uses end in `uses`, how many it has, and how many of those are gaps.
        uses: A phrase node for each use in training, by context, so that a uniform draw follows the paper's Q. The gap
            between two adjacent tokens is a use of node 0, and comes first.
        counts: Maps a context and a phrase node to its number of uses there.
        phrases: The node of each phrase of the phrase table.
        window: The number of tokens in the longest n-gram.
    """

    extend: PairMap
    fluency: Float[AnyArray, " nodes"]
    repetition: Float[AnyArray, " phrase_nodes"]
    vectors: Float[AnyArray, "phrase_nodes components"]
    spelling: Int[AnyArray, "phrase_nodes longest_phrase"]
    splices: Splices
    between: PairMap
    bounds: Int[AnyArray, "contexts 3"]
    uses: Int[AnyArray, " uses"]
    counts: PairMap
    phrases: Int[AnyArray, " phrases"]
    window: int = flax.struct.field(pytree_node=False)

    @property
    def longest_phrase(self) -> int:
        return self.spelling.shape[1]

    def contexts(self, left: Array, right: Array) -> Int[Array, " 4"]:
        """Return the contexts of both tokens, of the left alone, of the right alone, and of neither."""
        n_words = len(self.between.shift)
        return jnp.stack([self.between(left, right), *_looser_contexts(left, right, n_words)])


def _looser_contexts(left: Any, right: Any, n_words: int) -> tuple[Any, Any, Any]:
    """Return the contexts of the left tokens alone, of the right alone, and of neither, in NumPy or in JAX."""
    return _FIRST_ONE_SIDED + left, _FIRST_ONE_SIDED + n_words + right, _ANYWHERE + 0 * left


def build(
    table: PhraseTable,
    vectors: Float[np.ndarray, "phrases components"],
    order: int,
    strictness: float = 0.0,
    n_real: int | None = None,
) -> Tables:
    """Return the lookup tables of a phrase table, on the device.

    `order` and `strictness` are those of the language model. Sentences past the first `n_real` are altered copies.
    """
    grams = table.grams
    n_words = len(grams.words)
    is_phrase_node = _phrases_and_endings(table)
    # Only the charge for unseen history looks at any other n-gram that is longer than this.
    is_needed = (grams.length <= max(order, SHORTFALL)) | (strictness > 0)
    phrase_nodes = np.flatnonzero(is_phrase_node)
    kept = np.concatenate([phrase_nodes, np.flatnonzero(is_needed & ~is_phrase_node)])
    renumbered = np.zeros(len(grams.length), np.int64)
    renumbered[kept] = np.arange(len(kept))

    summed_vectors = np.zeros((len(phrase_nodes), vectors.shape[1]), np.float32)
    summed_vectors[renumbered[table.nodes]] = vectors
    for level in grams.levels()[1:]:
        nodes = level[is_phrase_node[level]]
        summed_vectors[renumbered[nodes]] += summed_vectors[renumbered[grams.parent[nodes]]]

    longer = kept[n_words:]
    parents = renumbered[grams.parent[longer]]
    extend = PairMap.of(parents, grams.first()[longer], renumbered[longer], (len(kept), n_words))
    terms, repetition_costs = charges(grams, order, strictness)
    repetition = np.where(phrase_nodes > 0, repetition_costs[grams.last()[phrase_nodes]], 0)
    longest_phrase = grams.length[table.nodes].max()
    left, phrase, right = table.in_context()
    between, bounds, uses, counts = _by_context(grams, left, renumbered[table.nodes[phrase]], right, len(phrase_nodes))
    tables = Tables(
        extend=extend,
        fluency=terms[kept].astype(np.float32),
        repetition=repetition.astype(np.float32),
        vectors=summed_vectors,
        spelling=grams.spelling(phrase_nodes)[:, :longest_phrase].astype(np.int32),
        splices=Splices.of(grams, kept, n_real),
        between=between,
        bounds=bounds,
        uses=uses,
        counts=counts,
        phrases=renumbered[table.nodes].astype(np.int32),
        window=max(int(grams.length[kept].max()), SEAM),
    )
    return jax.device_put(tables)


def _phrases_and_endings(table: PhraseTable) -> Bool[np.ndarray, " nodes"]:
    """Mark the nodes that are a single token, a phrase, or the ending of a phrase."""
    grams = table.grams
    is_marked = grams.length <= 1
    is_marked[table.nodes] = True
    for level in reversed(grams.levels()):
        is_marked[grams.parent[level[is_marked[level]]]] = True
    return is_marked


def _by_context(
    grams: NGrams, left: np.ndarray, nodes: np.ndarray, right: np.ndarray, n_nodes: int
) -> tuple[PairMap, np.ndarray, np.ndarray, PairMap]:
    """Return `between`, `bounds`, `uses` and `counts` of `Tables`, from the node and the neighbours of each use."""
    n_words = len(grams.words)
    before_gaps = np.flatnonzero(grams.tokens != END)
    left = np.append(left, grams.tokens[before_gaps]).astype(np.int64)
    right = np.append(right, grams.tokens[before_gaps + 1]).astype(np.int64)
    nodes = np.append(nodes, np.zeros_like(before_gaps))

    first_two_sided = _FIRST_ONE_SIDED + 2 * n_words
    pairs, pair_of_use = np.unique(left * n_words + right, return_inverse=True)
    between = PairMap.of(*np.divmod(pairs, n_words), first_two_sided + np.arange(len(pairs)), (n_words, n_words))

    # Each use counts in four contexts. One code for a context and a node lets one sort group them by both.
    contexts_of_uses = (first_two_sided + pair_of_use, *_looser_contexts(left, right, n_words))
    codes = [context * n_nodes + nodes for context in contexts_of_uses]
    codes.append(_ANYWHERE * n_nodes + np.arange(END + 1, n_words))  # any word may stand anywhere
    distinct_codes, counts = np.unique(np.concatenate(codes), return_counts=True)
    contexts, phrases = np.divmod(distinct_codes, n_nodes)

    n_uses = np.bincount(contexts, counts)
    n_gaps = np.bincount(contexts, np.where(phrases == 0, counts, 0))
    ends = np.cumsum(n_uses).clip(1)  # a draw from a context with no uses must still read within the array
    bounds = np.column_stack([ends, n_uses, n_gaps]).astype(np.int32)
    uses = np.repeat(phrases.astype(np.int32), counts)
    return between, bounds, uses, PairMap.of(contexts, phrases, counts, (len(n_uses), n_nodes))
