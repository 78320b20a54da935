"""How fluent a sentence is: a Kneser-Ney language model, and charges for what a search exploits in it.

Each function gives a number for every n-gram or word, in NumPy. A chain only looks those up and adds them.
"""

import numpy as np
from jaxtyping import Float, Int

from jaxcca.decode.ngrams import BEGIN, END, NGrams

ByNode = Float[np.ndarray, " nodes"]
ByWord = Float[np.ndarray, " words"]

_END_WEIGHT = 4  # unseen history counts this many times at the end of a sentence, where it leaves a fragment


def charges(grams: NGrams, order: int, strictness: float) -> tuple[ByNode, ByWord]:
    """Return each node's term of the log probability, and the cost of repeating each word.

    A term loses `strictness` for each word of unseen history. With no strictness, repeats cost nothing either.
    """
    terms = fluency_terms(grams, order) - strictness * _unseen_history(grams)
    if strictness > 0:
        return terms, _repetition_costs(grams)
    return terms, np.zeros(len(grams.words))


def log_probabilities(grams: NGrams, order: int, strictness: float) -> Float[np.ndarray, " sentences"]:
    """Return the log probability of each training sentence, with those charges."""
    terms, costs = charges(grams, order, strictness)
    by_position = terms[grams.ending.max(1)] - costs[grams.tokens]
    _, first_uses = np.unique(grams.sentence * len(grams.words) + grams.tokens, return_index=True)
    by_position[first_uses] += costs[grams.tokens[first_uses]]  # a word's first use in a sentence is no repeat
    return np.bincount(grams.sentence, by_position)


def fluency_terms(grams: NGrams, order: int) -> ByNode:
    """Return numbers whose sum, over the longest known n-gram that ends at each position, is log P(sentence).

    Each n-gram pays in advance for backing off from it, and the next is refunded what it did not use
    (Heafield, Koehn and Lavie 2012). A position thus needs no state from the one before.
    """
    without_last_token = grams.ending[grams.example - 1, np.maximum(grams.length - 2, 0)]
    context = np.where(grams.length > 1, without_last_token, 0)
    levels = grams.levels()
    probability, backoff = _kneser_ney(grams, levels[:order], context, order)

    terms = np.zeros(len(context))
    advance = np.zeros(len(context))
    for nodes in levels[:order]:
        advance[nodes] = np.log(backoff[nodes]) + advance[grams.parent[nodes]]
        terms[nodes] = np.log(probability[nodes]) + advance[nodes] - advance[context[nodes]]
    for nodes in levels[order:]:
        terms[nodes] = terms[grams.parent[nodes]]
    return terms


def _kneser_ney(grams: NGrams, levels: list[np.ndarray], context: np.ndarray, order: int) -> tuple[ByNode, ByNode]:
    """Return P(last token | context) for each node of these levels, and each node's backoff weight as a context."""
    n_nodes = len(context)
    # Below the top order, an n-gram counts the distinct words that precede it, if any can.
    n_preceding = np.bincount(grams.parent, minlength=n_nodes)
    count = np.where((grams.length == order) | (grams.first() == BEGIN), grams.frequency, n_preceding)
    count[BEGIN] = 0

    probability = np.zeros(n_nodes)
    probability[0] = 1 / (len(grams.words) - 2)  # uniform over all tokens but the pad and the begin marker
    backoff = np.ones(n_nodes)
    for level in levels:
        nodes = level[count[level] > 0]
        seen_once = (count[nodes] == 1).sum() + 1
        seen_twice = (count[nodes] == 2).sum() + 1
        discount = seen_once / (seen_once + 2 * seen_twice)
        contexts = context[nodes]
        context_count = np.bincount(contexts, count[nodes], minlength=n_nodes)[contexts]
        n_following = np.bincount(contexts, minlength=n_nodes)[contexts]
        backoff[contexts] = discount * n_following / context_count
        lower_order = probability[grams.parent[nodes]]
        probability[nodes] = (count[nodes] - discount) / context_count + backoff[contexts] * lower_order
    probability[BEGIN] = 1
    return probability, backoff


def _unseen_history(grams: NGrams) -> Int[np.ndarray, " nodes"]:
    """Return how many words of history each node lacks, where it is the longest known n-gram at a position.

    This is 0 all along a training sentence. A search exploits a smoothed model's backing off, and writes
    "there is a dog is in the sky". Charging for these words stops that.
    """
    lacking = np.where(grams.first() > BEGIN, grams.ending.shape[1] - grams.length, 0)
    return lacking * np.where(grams.last() == END, _END_WEIGHT, 1)


def _repetition_costs(grams: NGrams) -> ByWord:
    """Return the log of how much less often a sentence repeats each word than has it at all, or 0 if it is not less.

    An n-gram model cannot see that "jenny kicks the ball to jenny" is odd.
    """
    n_words = len(grams.words)
    sentence_and_word, uses = np.unique(grams.sentence * n_words + grams.tokens, return_counts=True)
    words = sentence_and_word % n_words
    n_having = np.bincount(words, minlength=n_words) + 0.5
    n_repeating = np.bincount(words[uses > 1], minlength=n_words) + 0.5
    costs = np.maximum(np.log(n_having / grams.n_sentences) - np.log(n_repeating / n_having), 0)
    costs[: END + 1] = 0
    return costs
