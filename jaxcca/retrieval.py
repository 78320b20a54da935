"""Nearest-neighbour search between two sets of vectors, a block of queries at a time."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcca.blocks import in_blocks
from jaxcca.compiling import compiled
from jaxcca.errors import InputError, require_choice, require_count
from jaxcca.linalg import matmul

__all__ = ["Matches", "ranks", "top_k"]

Method = Literal["cosine", "csls", "order", "reverse-order"]

_BLOCK_SCORES = 2**23  # 32 MB of float32: the allocator reuses that, and maps anything larger afresh


class Matches(NamedTuple):
    """For each query, the positions of its best candidates and their scores, best first."""

    indices: np.ndarray
    scores: np.ndarray


def top_k(
    queries: ArrayLike, candidates: ArrayLike, k: int = 1, *, method: Method = "cosine", neighbours: int = 10
) -> Matches:
    """Each query's k best candidates. Of equal ones, the earlier comes first.

    "csls" scores 2 cos(q, c) - r(q) - r(c), where r is the mean cosine to the `neighbours` nearest on the
    other side (Conneau et al. 2018). It discounts candidates that are near everything, and it makes each
    result depend on the other queries. "order" scores -|max(0, c - q)|² of the unit vectors (Vendrov et al.
    2016), and "reverse-order" swaps q and c.
    """
    require_count("k", k)
    q, c, penalty = _prepare(queries, candidates, method, neighbours)
    if k > len(c):
        raise InputError(f"k={k} is more than the {len(c)} candidates; ask for at most {len(c)}")
    scores, indices = _search(q, c, penalty, k, method)
    if method == "csls":
        scores = 2 * scores - _crowding(q, c, neighbours)[:, None]
    return Matches(indices, scores)


def ranks(queries: ArrayLike, candidates: ArrayLike, *, method: Method = "cosine", neighbours: int = 10) -> np.ndarray:
    """Where candidate i comes in query i's `top_k` order, counting from 1. Later candidates are distractors."""
    q, c, penalty = _prepare(queries, candidates, method, neighbours)
    if len(q) > len(c):
        raise InputError(f"there are {len(q)} queries but {len(c)} candidates; each query needs its match")
    rank = functools.partial(compiled(_rank, "method"), c, penalty, method)
    return by_queries(rank, _cost(c, method), q, np.arange(len(q)))


def component_weights(correlations: ArrayLike) -> np.ndarray:
    """√(ρ / (1 - ρ²)): for Gaussian scores, the log odds of a match weigh each product by its square."""
    rho = np.clip(correlations, 0, 0.995)
    return np.sqrt(rho / (1 - rho**2)).astype(np.float32)


def _prepare(
    queries: ArrayLike, candidates: ArrayLike, method: Method, neighbours: int
) -> tuple[np.ndarray, Array, Array]:
    """Unit vectors, and what to subtract from each candidate's cosine."""
    require_choice("method", method, get_args(Method))
    require_count("neighbours", neighbours)
    q, c = _unit_rows("queries", queries), _unit_rows("candidates", candidates)
    if q.shape[1] != c.shape[1]:
        raise InputError(
            f"queries have {q.shape[1]} columns and candidates {c.shape[1]}; embed both with the same model"
        )
    penalty = _crowding(c, q, neighbours) / 2 if method == "csls" else np.zeros(len(c), np.float32)
    return q, jnp.asarray(c), jnp.asarray(penalty)


def _cost(candidates: Array, method: Method) -> int:
    """The numbers that one query may need at once."""
    return candidates.size if "order" in method else len(candidates)


def _unit_rows(name: str, vectors: ArrayLike) -> np.ndarray:
    x = np.asarray(vectors)
    x = x.astype(np.result_type(x, np.float32), copy=False)
    if x.ndim != 2 or not x.size:
        raise InputError(f"{name} have shape {x.shape}; give one vector a row, and at least one")
    peak = np.abs(x).max(1, keepdims=True)
    if not np.isfinite(peak).all():
        raise InputError(f"{name} hold NaN or infinity in row {np.argmin(np.isfinite(peak))}; remove that row")
    x = (x / np.where(peak > 0, peak, 1)).astype(np.float32, copy=False)
    x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1)  # a zero vector stays zero
    return x


def _crowding(x: Any, others: Any, neighbours: int) -> np.ndarray:
    count, penalty = min(neighbours, len(others)), jnp.zeros(len(others), jnp.float32)
    return _search(np.asarray(x), jnp.asarray(others), penalty, count, "cosine")[0].mean(1)


def _search(queries: np.ndarray, candidates: Array, penalty: Array, k: int, method: Method) -> Any:
    best = functools.partial(compiled(_best, "k", "method"), candidates, penalty, k, method)
    return by_queries(best, _cost(candidates, method), queries)


def by_queries(function: Callable[..., Any], cost: int, *arrays: np.ndarray) -> Any:
    """Apply a function to blocks of queries that fit in memory, if each needs `cost` numbers."""
    size = min(1 << (len(arrays[0]) - 1).bit_length(), 1024, _BLOCK_SCORES // cost)
    return in_blocks(lambda block: function(*block), max(1, size), arrays)


def similarity(queries: Array, candidates: Array, method: str) -> Array:
    """Every query against every candidate, for unit vectors."""
    if method in ("cosine", "csls"):
        return matmul(queries, candidates.T)
    excess = (candidates[None] - queries[:, None]) * (1 if method == "order" else -1)
    return -jnp.square(jnp.maximum(excess, 0)).sum(-1)


def _best(candidates: Array, penalty: Array, k: int, method: Method, queries: Array) -> tuple[Array, Array]:
    return jax.lax.top_k(similarity(queries, candidates, method) - penalty[None], k)


def _rank(candidates: Array, penalty: Array, method: Method, queries: Array, match: Array) -> Array:
    scores = similarity(queries, candidates, method) - penalty[None]
    own = jnp.take_along_axis(scores, match[:, None], axis=1)
    earlier = jnp.arange(len(candidates))[None] < match[:, None]
    return 1 + ((scores > own) | ((scores == own) & earlier)).sum(1)
