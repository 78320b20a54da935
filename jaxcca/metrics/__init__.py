"""Measures of retrieval, and of how alike two networks' activations are."""

from jaxcca.metrics.functions import (
    bleu_plus_one,
    cka,
    mean_reciprocal_rank,
    pwcca,
    recall_at_k,
    retrieval_scores,
    similarity,
    svcca,
)

__all__ = [
    "bleu_plus_one",
    "cka",
    "mean_reciprocal_rank",
    "pwcca",
    "recall_at_k",
    "retrieval_scores",
    "similarity",
    "svcca",
]
