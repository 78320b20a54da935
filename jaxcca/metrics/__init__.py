"""Measures of retrieval, and of how alike two networks' activations are."""

from jaxcca.metrics.alignment import cka
from jaxcca.metrics.canonical import pwcca, svcca
from jaxcca.metrics.networks import similarity
from jaxcca.metrics.ranking import bleu_plus_one, mean_reciprocal_rank, recall_at_k, retrieval_scores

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
