"""Measures of retrieval, and of how alike two networks' activations are."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import ArrayLike

from jaxcca import linalg, linear, retrieval, stats
from jaxcca._core.arrays import pure
from jaxcca._core.errors import InputError, require_choice, require_count
from jaxcca._core.memory import require_memory
from jaxcca._core.meshes import outside_any_mesh
from jaxcca.data.words import with_spaces
from jaxcca.metrics import alignment, held_out
from jaxcca.metrics.layers import Layers
from jaxcca.stats.functions import tables as as_tables
from jaxcca.stats.sums import inverse_sqrt, nonzero

_METHODS = {
    "cka": alignment.linear,
    "rbf-cka": alignment.rbf,
    "svcca": held_out.svcca,
    "pwcca": held_out.pwcca,
    "procrustes": held_out.procrustes,
}
_EXAMPLES_A_UNIT = 10  # with fewer, unrelated layers have a mean canonical correlation of over 0.27


def retrieval_scores(
    queries: ArrayLike,
    candidates: ArrayLike,
    sentences: Sequence[str] | None = None,
    *,
    method: retrieval.Method = "cosine",
) -> dict[str, float]:
    """The usual measures of retrieval.

    Args:
        queries: A vector a row.
        candidates: Candidate i is the match of query i.
        sentences: The candidates' text, for BLEU+1.
        method: As in `retrieval.top_k`.

    Returns:
        "R@1", "R@5", "R@10", "MRR" and, with `sentences`, "BLEU+1".
    """
    ranks = retrieval.ranks(queries, candidates, method=method)
    scores = {f"R@{k}": recall_at_k(ranks, k) for k in (1, 5, 10)} | {"MRR": mean_reciprocal_rank(ranks)}
    if sentences is not None:
        if len(texts := list(sentences)) != np.shape(candidates)[0]:
            raise InputError(f"there are {len(texts)} sentences; give one for each candidate")
        best = retrieval.top_k(queries, candidates, method=method).indices[:, 0].tolist()
        scores["BLEU+1"] = bleu_plus_one([texts[i] for i in best], texts[: len(best)])
    return scores


def recall_at_k(ranks: ArrayLike, k: int = 1) -> float:
    """R@k.

    Args:
        ranks: Of each query's match, from 1, as `retrieval.ranks` gives them.
        k: How many candidates count.

    Returns:
        The share of queries whose match is among their k best.
    """
    require_count("k", k)
    return float(np.mean(_checked(ranks) <= k))


def mean_reciprocal_rank(ranks: ArrayLike) -> float:
    """MRR.

    Args:
        ranks: Of each query's match, from 1.

    Returns:
        The mean of 1 / rank.
    """
    return float(np.mean(1 / _checked(ranks)))


def bleu_plus_one(retrieved: Sequence[str], references: Sequence[str]) -> float:
    """BLEU with one added to the counts of 2- to 4-grams (Lin and Och 2004), of letters in a script with no spaces.

    Args:
        retrieved: The sentence found for each query.
        references: The right one for each.

    Returns:
        The mean over sentences, from 0 to 100.
    """
    from sacrebleu.metrics import BLEU  # slow to import, and seldom needed

    if len(retrieved) != len(references) or not len(references):
        raise InputError(f"got {len(retrieved)} sentences and {len(references)} references; give one for each")
    bleu = BLEU(smooth_method="add-k", smooth_value=1, effective_order=True)
    pairs = zip(*([with_spaces(own, {}) for own in texts] for texts in (retrieved, references)), strict=True)
    return float(np.mean([bleu.sentence_score(found, [wanted]).score for found, wanted in pairs]))


@outside_any_mesh
def similarity(
    layers: Any,
    other_layers: Any = None,
    method: Literal["cka", "rbf-cka", "svcca", "pwcca", "procrustes"] = "cka",
    *,
    channel_axis: int | None = None,
) -> np.ndarray:
    """How alike each layer of one network is to each layer of another, on the same examples.

    Unrelated layers score near 0, however wide they are, and by chance a little below it. A layer and a rotation of it
    score 1.

    Args:
        layers: A list or dict of activations, each with a row for each example. Their widths may differ. A layer with
            more axes is taken by channel, averaged over its positions. For more examples than fit in memory, pass a
            `Stream` or an iterator of batches, each of which is such a list.
        other_layers: The same for the other network. By default the first is compared with itself.
        method: "cka" and "rbf-cka" are centred kernel alignment, debiased. "svcca", "pwcca" and "procrustes" fit a map
            on each half of the examples, and score it on the other. "pwcca" weighs by the narrower layer, or else by
            the first.
        channel_axis: Of the layers that have more than two axes. By default it is the last, or 1 in a PyTorch tensor
            of four axes or more.

    Returns:
        A matrix, with a row for each of `layers` and a column for each of `other_layers`.

    >>> x, noise = np.random.default_rng(0).normal(size=(2, 500, 300))
    >>> abs(similarity([x, noise], [x[:, ::-1]])).round(1)
    array([[1.],
           [0.]])
    """
    require_choice("method", method, _METHODS)
    return _METHODS[method](Layers.read(layers, other_layers, channel_axis))


@pure(offset_free=("x", "y"))
def svcca(x: Any, y: Any, variance: Any = 0.99) -> Array:
    """Singular vector CCA (Raghu, Gilmer, Yosinski and Sohl-Dickstein 2017). It works under jit, vmap and grad.

    Args:
        x: One layer's activations, with a row for each example. Further axes are flattened.
        y: Another's, on the same examples. There must be ten examples for each unit; with fewer, use `similarity`.
        variance: Each layer keeps the leading principal components that explain this share of its variance.

    Returns:
        The mean canonical correlation of what is kept, from 0 to 1.
    """

    def leading(activations: Array) -> Array:
        _, values, directions = linalg.svd(activations)
        before = jnp.cumsum(values**2) - values**2
        return activations @ directions * ((before < variance * (values**2).sum()) & (values > 1e-5 * values[0]))

    x, y = _activations(x, y)
    _require_examples("SVCCA", x, y)
    f, g = leading(x), leading(y)
    found = linear.cca(f, g, min(f.shape[1], g.shape[1]))
    return found.correlations.sum() / nonzero(found.ranks.min())


@pure(offset_free=("x", "y"))
def pwcca(x: Any, y: Any) -> Array:
    """Projection-weighted CCA (Morcos, Raghu and Bengio 2018). It works under jit, vmap and grad.

    Args:
        x: One layer's activations, with a row for each example. Further axes are flattened.
        y: Another's, on the same examples. There must be ten examples for each unit; with fewer, use `similarity`.

    Returns:
        The mean canonical correlation, each weighted by Σ |<score, unit>| over the units of the narrower layer, or of
        x if they are equally wide.
    """
    x, y = _activations(x, y)
    _require_examples("PWCCA", x, y)
    x, y = sorted((x, y), key=lambda layer: layer.shape[1])
    found = linear.cca(x, y, x.shape[1])
    weights = abs(x.T @ (x @ found.x_weights)).sum(0)
    return weights @ found.correlations / nonzero(weights.sum())


@pure("debiased", offset_free=("x", "y"))
def cka(x: Any, y: Any, debiased: bool = True) -> Array:
    """Linear centred kernel alignment (Kornblith, Norouzi, Lee and Hinton 2019). It works under jit, vmap and grad.

    Args:
        x: One layer's activations, with a row for each example. Further axes are flattened.
        y: Another's, on the same examples. There may be more units than examples.
        debiased: Use the unbiased estimate of each HSIC. Without it, wide and unrelated layers come near 1.

    Returns:
        |XᵀY|² / (|XᵀX| |YᵀY|) of the centred activations, in the Frobenius norm, or its debiased form, which may be a
        little below 0. It is 0 if a layer is constant.
    """
    x, y = (v * inverse_sqrt((v * v).sum()) for v in _activations(x, y))
    if debiased and len(x) < 4:
        raise InputError(f"the debiased CKA needs at least 4 examples, and got {len(x)}")

    def hsic(a: Array, b: Array) -> Array:
        n, wide = len(a), a.shape[1] * b.shape[1] > len(a) ** 2
        total = ((a @ a.T) * (b @ b.T)).sum() if wide else jnp.square(a.T @ b).sum()
        p, q = (a * a).sum(1), (b * b).sum(1)
        return total - n / (n - 2) * p @ q + p.sum() * q.sum() / (n - 1) / (n - 2) if debiased else total

    return hsic(x, y) * inverse_sqrt(hsic(x, x)) * inverse_sqrt(hsic(y, y))


def _activations(x: Any, y: Any) -> list[Array]:
    """Centred, and at most 1 in size, which keeps their products in range."""
    if any(isinstance(v, Mapping) or (isinstance(v, list | tuple) and v and np.ndim(v[0]) > 1) for v in (x, y)):
        raise InputError("this takes one layer of each network; for lists of layers use metrics.similarity")
    centred = map(stats.center, as_tables(*(jnp.reshape(jnp.asarray(v), (len(v), -1)) for v in (x, y))))
    return [v / nonzero(lax.stop_gradient(abs(v).max())) for v in centred]


def _require_examples(name: str, x: Array, y: Array) -> None:
    if len(x) < _EXAMPLES_A_UNIT * (units := max(x.shape[1], y.shape[1])):
        raise InputError(
            f"{name} of {units} units on {len(x)} examples is high whatever they are; use {_EXAMPLES_A_UNIT} examples "
            f'a unit, or score held-out ones with metrics.similarity([x], [y], method="{name.lower()}")'
        )
    require_memory(24 * units * (len(x) + units), f"{name} of {units:,} units", "reduce them first, or use cka")


def _checked(ranks: ArrayLike) -> np.ndarray:
    values = np.asarray(ranks)
    if not values.size or not (values >= 1).all():
        raise InputError("ranks are empty or not all at least 1; count from 1, the best candidate")
    return values
