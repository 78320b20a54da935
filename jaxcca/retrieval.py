"""Exact nearest-neighbour search between two sets of vectors, in bounded memory."""

import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcca._core.errors import InputError, require_choice, require_count
from jaxcca._formulas.moments import inverse_sqrt, nonzero
from jaxcca._runtime.arrays import is_traced, namespace, on_device, pure
from jaxcca._runtime.blocks import in_blocks
from jaxcca.linalg import as_float, matmul

__all__ = ["Matches", "ranks", "top_k"]

Method = Literal["cosine", "csls", "order", "reverse-order"]

_BLOCK = 2**23  # 32 MB of float32: the allocator reuses that, and maps anything larger afresh
_TILE = 2**20  # the similarities of one product, few enough to stay in a CPU's cache
_MOST_QUERIES = 1024


class Matches(NamedTuple):
    """The result of `top_k`, best first.

    Attributes:
        indices: Queries × k positions among the candidates.
        scores: Their similarities.
    """

    indices: Any
    scores: Any


def top_k(
    queries: ArrayLike, candidates: ArrayLike, k: int = 1, *, method: Method = "cosine", neighbours: int = 10
) -> Matches:
    """Each query's k best candidates. Of equal ones, the earlier comes first.

    It works under jit, vmap and grad. Traced code cannot raise, so there a vector that is not finite gives NaN.

    Args:
        queries: A vector a row.
        candidates: Vectors of the same length.
        k: At most the number of candidates.
        method: "cosine". Or "csls", 2 cos(q, c) - r(q) - r(c), where r is the mean cosine to the nearest on the
            other side (Conneau et al. 2018): it discounts candidates that are near everything, and makes each result
            depend on the other queries. Or "order", -|max(0, c - q)|² of the unit vectors (Vendrov et al. 2016), or
            "reverse-order", which swaps q and c.
        neighbours: How many nearest r averages.

    Returns:
        Indices and similarities, as JAX arrays if either input is one.
    """
    require_count("k", k)
    q, c = _read(queries, candidates, method, neighbours)
    if k > len(c):
        raise InputError(f"k={k} is more than the {len(c)} candidates; ask for at most {len(c)}")
    indices, scores = _search(q, c, _penalty(q, c, method, neighbours), k, method)
    if method == "csls":
        scores = 2 * scores - _crowding(q, c, neighbours)[:, None]
    _require_finite(scores, q, c)
    return Matches(indices, scores)


def ranks(queries: ArrayLike, candidates: ArrayLike, *, method: Method = "cosine", neighbours: int = 10) -> Any:
    """Where each query's match comes in its `top_k` order.

    Args:
        queries: A vector a row.
        candidates: Candidate i is the match of query i. Any later ones are distractors.
        method: As in `top_k`.
        neighbours: As in `top_k`.

    Returns:
        A rank for each query, counting from 1; a JAX array if either input is one.
    """
    q, c = _read(queries, candidates, method, neighbours)
    if len(q) > len(c):
        raise InputError(f"there are {len(q)} queries but {len(c)} candidates; each query needs its match")
    found = match_ranks(_in_range(q), _in_range(c), _penalty(q, c, method, neighbours), method)
    _require_finite(found, q, c)
    return namespace(q, c).asarray(found).astype(np.int32)


def component_weights(correlations: Any) -> Any:
    """√(ρ / (1 - ρ²)): for Gaussian scores, the log odds of a match weigh each product by its square."""
    rho = correlations.clip(0, 0.995)
    return rho * inverse_sqrt(rho * (1 - rho**2))


def similarity(queries: Array, candidates: Array, method: str) -> Array:
    """Every query against every candidate, for unit vectors."""
    if method in ("cosine", "csls"):
        return matmul(queries, candidates.T)
    excess = (candidates[None] - queries[:, None]) * (1 if method == "order" else -1)
    return -jnp.square(jnp.maximum(excess, 0)).sum(-1)


def unit_rows(x: Array) -> Array:
    """A zero vector stays zero."""
    return x * _inverse_lengths(x)[..., None]


@pure("method")
def match_ranks(queries: Array, candidates: Array, penalty: Array | None, method: Method) -> Array:
    """As floats, which are NaN if a vector is not finite."""
    candidates = unit_rows(as_float(candidates))

    def rank(pair: tuple[Array, Array]) -> Array:
        query, match = pair
        scores = similarity(query[None], candidates, method)[0] - (0 if penalty is None else penalty)
        ahead = (scores > scores[match]) | ((scores == scores[match]) & (jnp.arange(len(scores)) < match))
        return 1 + ahead.sum() + 0 * scores.sum()

    size = max(1, _BLOCK // (candidates.size if "order" in method else len(candidates)))
    return jax.lax.map(rank, (unit_rows(as_float(queries)), jnp.arange(len(queries))), batch_size=size)


def _read(queries: ArrayLike, candidates: ArrayLike, method: Method, neighbours: int) -> tuple[Any, Any]:
    require_choice("method", method, get_args(Method))
    require_count("neighbours", neighbours)
    q, c = (x if isinstance(x, Array) else np.asarray(x) for x in (queries, candidates))
    for name, x in (("queries", q), ("candidates", c)):
        if x.ndim != 2 or not x.size:
            raise InputError(f"{name} have shape {x.shape}; give one vector a row, and at least one")
    if q.shape[1] != c.shape[1]:
        raise InputError(
            f"queries have {q.shape[1]} columns and candidates {c.shape[1]}; embed both with the same model"
        )
    return q, c


def _require_finite(result: Any, queries: Any, candidates: Any) -> None:
    if is_traced(result) or namespace(result).isfinite(result).all():
        return
    for name, x in (("queries", queries), ("candidates", candidates)):
        if not (finite := np.isfinite(np.asarray(x)).all(1)).all():
            raise InputError(f"{name} hold NaN or infinity in row {finite.argmin()}; remove that row")


def _in_range(x: Any) -> Any:
    """Host vectors as float32. Wider ones are scaled first, which changes no similarity."""
    if on_device(x) or x.dtype == np.float32:
        return x
    with np.errstate(invalid="ignore"):
        return (x / nonzero(np.abs(x, dtype=np.result_type(x, np.float32)).max(1, keepdims=True))).astype(np.float32)


def _penalty(queries: Any, candidates: Any, method: Method, neighbours: int) -> Any:
    """What to subtract from each candidate's cosine."""
    return _crowding(candidates, queries, neighbours) / 2 if method == "csls" else None


def _crowding(x: Any, others: Any, neighbours: int) -> Any:
    return _search(x, others, None, min(neighbours, len(others)), "cosine").scores.mean(1)


def _search(queries: Any, candidates: Any, penalty: Any, k: int, method: Method) -> Matches:
    """Candidates on the host go to the device a part at a time, so that they are never all copied."""
    if on_device(queries, candidates):
        return _best(_in_range(queries), _in_range(candidates), penalty, k, method, is_traced(queries, candidates))
    step, size = max(k, 2 * _BLOCK // candidates.shape[1]), min(1 << (len(queries) - 1).bit_length(), _MOST_QUERIES)
    best, queries = None, _in_range(queries)
    for start in range(0, len(candidates), step):
        part, own = jax.tree.map(lambda x, at=start: x[at : at + step], (candidates, penalty))
        with jax.core.eval_context():  # host vectors are constants, even inside the caller's jit
            part = jax.device_put(_in_range(part))
            search = functools.partial(_best, candidates=part, penalty=own, k=min(k, len(part)), method=method)
            indices, scores = in_blocks(search, size, queries)
        del part, search
        if best is None:
            best = Matches(indices, scores)
            continue
        indices, scores = np.hstack([best.indices, indices + start]), np.hstack([best.scores, scores])
        order = np.argsort(-np.nan_to_num(scores, nan=np.inf), axis=1, kind="stable")[:, :k]
        best = Matches(np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1))
    assert best is not None
    return best


@pure("k", "method", "differentiable")
def _best(
    queries: Array, candidates: Array, penalty: Array | None, k: int, method: Method, differentiable: bool = False
) -> Matches:
    """The k best lie in the k groups of candidates whose own best are highest. So keep only each group's maximum,
    which costs next to nothing beside the product, and then search those groups.
    """
    (count, width), queries, candidates = candidates.shape, unit_rows(as_float(queries)), as_float(candidates)
    q, c = jax.lax.stop_gradient((queries, candidates))
    cost = jnp.zeros(count, c.dtype) if penalty is None else jax.lax.stop_gradient(penalty)
    # The group's size balances ranking all the groups against searching k of them.
    group = 1 << max(0, (2 * count // (k * width)).bit_length() // 2) if count > 8 * k else 1
    group, size = min(group, max(1, count // k)), min(len(q), _MOST_QUERIES)
    size = max(1, min(size, 2 * _BLOCK * group // count))
    tile = group * max(
        1, _TILE * (1 if jax.default_backend() == "cpu" else 32) // size // group // (width if "order" in method else 1)
    )
    scale = _by_tiles(_inverse_lengths, max(1, _TILE // width), c)

    def search(block: Array) -> Matches:
        def maxima(part: Array, own: Array, less: Array) -> Array:
            scores = similarity(block, part * own[:, None], method).T - less[:, None]
            scores = jnp.pad(scores, ((0, -len(part) % group), (0, 0)), constant_values=-jnp.inf)
            return scores.reshape(-1, group, len(block)).max(1)

        def within(pair: tuple[Array, Array]) -> Matches:
            query, groups = pair
            members = (jnp.sort(groups)[:, None] * group + jnp.arange(group)).ravel()
            scores = similarity(query[None], c[members] * scale[members, None], method)[0] - cost[members]
            scores, places = jax.lax.top_k(jnp.where(members < count, scores, -jnp.inf), k)
            return Matches(members[places].astype(jnp.int32), scores)

        highest, groups = jax.lax.top_k(_by_tiles(maxima, tile, c, scale, cost).T, k)
        if group == 1:
            return Matches(groups, highest)
        return jax.lax.map(within, (block, groups), batch_size=max(1, _TILE // 4 // (k * group * width)))

    indices, scores = _by_tiles(search, size, q)
    if differentiable:
        pick = jax.vmap(lambda query, own: similarity(query[None], unit_rows(candidates[own]), method)[0])
        again = pick(queries, indices) - (0 if penalty is None else penalty[indices])
        scores += again - jax.lax.stop_gradient(again)
    return Matches(indices, jnp.where(jnp.isnan(scale).any(), jnp.nan, scores))


def _by_tiles(function: Callable[..., Any], size: int, *arrays: Array) -> Any:
    """The function's results on `size` rows at a time, joined. The arrays are neither padded nor copied."""
    whole, rest = divmod(len(arrays[0]), size)
    if len(arrays[0]) <= size:
        return function(*arrays)
    found = jax.lax.map(
        lambda start: function(*(jax.lax.dynamic_slice_in_dim(x, start, size) for x in arrays)),
        size * jnp.arange(whole),
    )
    found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)
    if not rest:
        return found
    return jax.tree.map(lambda a, b: jnp.concatenate([a, b]), found, function(*(x[-rest:] for x in arrays)))


def _inverse_lengths(x: Array) -> Array:
    peak = nonzero(jax.lax.stop_gradient(abs(x).max(-1)))  # dividing first keeps the squares in range
    return inverse_sqrt(jnp.square(x / peak[..., None]).sum(-1)) / peak
