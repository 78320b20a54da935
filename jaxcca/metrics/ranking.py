"""Measures of retrieval: how near the top each query's match comes, and how close the top sentence is."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxcca import retrieval
from jaxcca._core.errors import InputError, require_count
from jaxcca.data.text.words import with_spaces


def retrieval_scores(
    queries: ArrayLike,
    candidates: ArrayLike,
    sentences: Sequence[str] | None = None,
    *,
    method: retrieval.Method = "cosine",
) -> dict[str, float]:
    """Return the usual measures of retrieval.

    Args:
        queries: A vector a row.
        candidates: Candidate i is the match of query i.
        sentences: The candidates' text, for BLEU+1.
        method: As in `retrieval.top_k`.

    Returns:
        "R@1", "R@5", "R@10", "MRR" and, with `sentences`, "BLEU+1".
    """
    ranks = retrieval.ranks(queries, candidates, method=method)
    scores = {f"R@{k}": recall_at_k(ranks, k) for k in (1, 5, 10)}
    scores["MRR"] = mean_reciprocal_rank(ranks)
    if sentences is not None:
        texts = list(sentences)
        if len(texts) != np.shape(candidates)[0]:
            raise InputError(f"there are {len(texts)} sentences; give one for each candidate")
        best = retrieval.top_k(queries, candidates, method=method).indices[:, 0].tolist()
        scores["BLEU+1"] = bleu_plus_one([texts[i] for i in best], texts[: len(best)])
    return scores


def recall_at_k(ranks: ArrayLike, k: int = 1) -> float:
    """Return the recall at k, R@k.

    Args:
        ranks: Of each query's match, from 1, as `retrieval.ranks` gives them.
        k: How many candidates count.

    Returns:
        The share of queries whose match is among their k best.
    """
    require_count("k", k)
    return float(np.mean(_checked_ranks(ranks) <= k))


def mean_reciprocal_rank(ranks: ArrayLike) -> float:
    """Return the mean reciprocal rank, MRR.

    Args:
        ranks: Of each query's match, from 1.

    Returns:
        The mean of 1 / rank.
    """
    return float(np.mean(1 / _checked_ranks(ranks)))


def bleu_plus_one(retrieved: Sequence[str], references: Sequence[str]) -> float:
    """Return BLEU with one added to the counts of 2- to 4-grams (Lin and Och 2004).

    In a script with no spaces, the n-grams are of letters.

    Args:
        retrieved: The sentence found for each query.
        references: The right one for each.

    Returns:
        The mean over sentences, from 0 to 100.
    """
    from sacrebleu.metrics import BLEU  # It is slow to import, and seldom needed.

    if len(retrieved) != len(references) or not len(references):
        raise InputError(f"got {len(retrieved)} sentences and {len(references)} references; give one for each")
    bleu = BLEU(smooth_method="add-k", smooth_value=1, effective_order=True)
    scores = [
        bleu.sentence_score(with_spaces(sentence, {}), [with_spaces(reference, {})]).score
        for sentence, reference in zip(retrieved, references, strict=True)
    ]
    return float(np.mean(scores))


def _checked_ranks(ranks: ArrayLike) -> np.ndarray:
    """Return the ranks as an array. Raise `InputError` unless there are some, and they count from 1."""
    values = np.asarray(ranks)
    if not values.size or not (values >= 1).all():
        raise InputError("ranks are empty or not all at least 1; count from 1, the best candidate")
    return values
