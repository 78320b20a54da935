"""Exact nearest-neighbour search between two sets of vectors, in bounded memory."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jaxcca._core import platforms
from jaxcca._core.arrays import as_array, is_traced, namespace, on_device, pure
from jaxcca._core.blocks import in_blocks
from jaxcca._core.errors import InputError, require_choice, require_count
from jaxcca._core.memory import require_memory
from jaxcca.linalg import as_float, matmul
from jaxcca.stats.sums import inverse_sqrt, nonzero

__all__ = ["Matches", "ranks", "top_k"]

Method = Literal["cosine", "csls", "order", "reverse-order"]

_BLOCK = 2**23  # 32 MB of float32: the allocator reuses that, and maps anything larger afresh
_MOST_QUERIES = 1024
_EXPORTED_QUERIES = 32  # a server often gets one at a time, and pays for a whole block


class Matches(NamedTuple):
    """The result of `top_k`, best first.

    Attributes:
        indices: Queries × k positions among the candidates.
        scores: Their similarities.
    """

    indices: Any
    scores: Any


def top_k(
    queries: ArrayLike,
    candidates: ArrayLike,
    k: int = 1,
    *,
    method: Method = "cosine",
    neighbours: int = 10,
    reference: ArrayLike | None = None,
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
        reference: For "csls", vectors of typical queries. r(c) then comes from these, and so a result does not
            depend on the other queries.

    Returns:
        Indices and similarities, as JAX arrays if either input is one.
    """
    q, c = _read(queries, candidates, method, neighbours)
    if not isinstance(c.shape[0], int) or (method == "csls" and reference is None and not isinstance(q.shape[0], int)):
        raise InputError('only the number of queries can be symbolic; fix the candidates, and give "csls" a reference')
    q = jax.device_put(_in_range(q)) if on_device(c) and not on_device(q) else q
    return search(q, c, k, method, _penalty(q, c, method, neighbours, reference), neighbours)


def search(q: Any, c: Any, k: int, method: Method, penalty: Any, neighbours: int = 10) -> Matches:
    """`top_k`, with any `csls_penalty` worked out already. The result is where the queries are."""
    require_count("k", k)
    if k > len(c):
        raise InputError(f"k={k} is more than the {len(c)} candidates; ask for at most {len(c)}")
    if isinstance(count := q.shape[0], int):  # it is not a number in an export
        require_memory(24 * count * k, f"{k:,} matches for each of {count:,} queries", "lower k, or search in parts")
    indices, scores = _search(q, c, penalty, k, method)
    if method == "csls":
        scores = 2 * scores - _crowding(q, c, neighbours)[:, None]
    _require_finite(scores, q, c)
    return Matches(indices, scores)


def csls_penalty(candidates: Any, reference: Any, neighbours: int = 10) -> Any:
    """What to subtract from each candidate's cosine: r(c) / 2."""
    reference, candidates = _read(reference, candidates, "csls", neighbours)
    _require_finite(found := _crowding(candidates, reference, neighbours) / 2, reference, candidates)
    return found


def ranks(
    queries: ArrayLike,
    candidates: ArrayLike,
    *,
    method: Method = "cosine",
    neighbours: int = 10,
    reference: ArrayLike | None = None,
) -> Any:
    """Where each query's match comes in its `top_k` order. Copies of a candidate count as one.

    Vectors of zeros are no copies, and nor are candidates that are all alike: those would make any query right.

    Args:
        queries: A vector a row.
        candidates: Candidate i is the match of query i. Any later ones are distractors.
        method: As in `top_k`.
        neighbours: As in `top_k`.
        reference: As in `top_k`.

    Returns:
        A rank for each query, counting from 1; a JAX array if either input is one.
    """
    q, c = _read(queries, candidates, method, neighbours)
    if len(q) > len(c):
        raise InputError(f"there are {len(q)} queries but {len(c)} candidates; each query needs its match")
    penalty, c = _penalty(q, c, method, neighbours, reference), _in_range(c)
    found = match_ranks(_in_range(q), c, penalty, method, originals=_originals(c))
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
def match_ranks(
    queries: Array, candidates: Array, penalty: Array | None, method: Method, groups: Any = None, originals: Any = None
) -> Array:
    """As floats, which are NaN if a vector is not finite.

    A candidate of the match's own group is no rival, and nor is one that is not among the `originals`.
    """
    candidates = unit_rows(as_float(candidates))

    def rank(pair: tuple[Array, Array]) -> Array:
        query, match = pair
        scores = similarity(query[None], candidates, method)[0] - (0 if penalty is None else penalty)
        ahead = (scores > scores[match]) | ((scores == scores[match]) & (jnp.arange(len(scores)) < match))
        ahead = ahead if originals is None else ahead & (originals == jnp.arange(len(scores)))
        return 1 + (ahead if groups is None else ahead & (groups != groups[match])).sum() + 0 * scores.sum()

    size = max(1, _BLOCK // (candidates.size if "order" in method else len(candidates)))
    matches = jnp.arange(len(queries)) if originals is None else originals[: len(queries)]
    return jax.lax.map(rank, (unit_rows(as_float(queries)), matches), batch_size=size)


@pure()
def _originals(vectors: Array) -> Array:
    """For each vector, the number of the first that equals it. Two hashes of its bits stand for it."""
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(vectors).astype(jnp.float32), jnp.uint32)
    bits, numbers = bits ^ (bits >> 16), jnp.arange(len(vectors))
    keys = np.random.default_rng(0).integers(2**32, size=(2, vectors.shape[1]), dtype=np.uint32) | 1
    first, second, order = jax.lax.sort((*((bits * key).sum(1, jnp.uint32) for key in keys), numbers), num_keys=3)
    is_new = (first != jnp.roll(first, 1)) | (second != jnp.roll(second, 1))
    originals = numbers.at[order].set(order[jax.lax.cummax(numbers * is_new)])
    return jnp.where(is_new.any() & (vectors != 0).any(1), originals, numbers)


def _read(queries: ArrayLike, candidates: ArrayLike, method: Method, neighbours: int) -> tuple[Any, Any]:
    require_choice("method", method, get_args(Method))
    require_count("neighbours", neighbours)
    q, c = (x if isinstance(x, Array) else as_array(x) for x in (queries, candidates))
    for name, x in (("queries", q), ("candidates", c)):
        if x.dtype.kind == "c":
            raise InputError(f"{name} are complex; put the real and imaginary parts in columns of their own")
        if x.ndim != 2 or any(isinstance(size, int) and not size for size in x.shape):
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


def _penalty(queries: Any, candidates: Any, method: Method, neighbours: int, reference: Any) -> Any:
    if method == "csls":
        return csls_penalty(candidates, queries if reference is None else reference, neighbours)
    if reference is not None:
        raise InputError(f'method={method!r} would ignore reference; leave it out, or use method="csls"')
    return None


def _crowding(x: Any, others: Any, neighbours: int) -> Any:
    return _search(x, others, None, min(neighbours, len(others)), "cosine").scores.mean(1)


def _search(queries: Any, candidates: Any, penalty: Any, k: int, method: Method) -> Matches:
    """Candidates on the host go to the device a part at a time, so that they are never all copied."""
    if on_device(queries) or is_traced(candidates):
        return best(_in_range(queries), _in_range(candidates), penalty, k, method, is_traced(queries, candidates))
    step = len(candidates)
    step = step if on_device(candidates) else max(k, _even(step, _BLOCK * 7 // 8 // candidates.shape[1]))
    size = min(1 << (len(queries) - 1).bit_length(), _MOST_QUERIES)
    leaders, queries = None, _in_range(queries)
    for start in range(0, len(candidates), step):
        part, cost = jax.tree.map(lambda x, at=start: x[at : at + step] if step < len(x) else x, (candidates, penalty))
        with jax.core.eval_context():  # host vectors are constants, even inside the caller's jit
            part = jax.device_put(_in_range(part))
            search = functools.partial(best, candidates=part, penalty=cost, k=min(k, len(part)), method=method)
            indices, scores = in_blocks(search, size, queries)
        del part, search
        if leaders is None:
            leaders = Matches(indices, scores)
            continue
        indices, scores = np.hstack([leaders.indices, indices + start]), np.hstack([leaders.scores, scores])
        order = np.argsort(-np.nan_to_num(scores, nan=np.inf), axis=1, kind="stable")[:, :k]
        leaders = Matches(np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1))
    assert leaders is not None
    return leaders


@pure("k", "method", "differentiable")
def best(
    queries: Array, candidates: Array, penalty: Array | None, k: int, method: Method, differentiable: bool = False
) -> Matches:
    """The k best lie in the k groups of candidates whose own best are highest. So keep only each group's maximum,
    which costs next to nothing beside the product, and then search those groups. The groups are found the same way.
    """
    (count, width), queries, candidates = candidates.shape, unit_rows(as_float(queries)), as_float(candidates)
    q, c = jax.lax.stop_gradient((queries, candidates))
    cost = jnp.zeros(count, c.dtype) if penalty is None else jax.lax.stop_gradient(penalty)
    # A group's size balances keeping all the maxima against multiplying k groups again.
    group = min(1 << (count // (k * width)).bit_length() // 2, max(1, count // k)) if count > 16 * k else 1
    outer = 1 << (count // (k * group)).bit_length() // 2 if count > 16 * k * group else 1
    room = platforms.current().tile
    size, tile = min(_MOST_QUERIES, 6 * room * group // count), room // (width if "order" in method else 1)
    scale = _by_tiles(lambda i: _inverse_lengths(c[i]), count, room // width)

    def score(block: Array, i: Array) -> Array:
        return similarity(block, c[i] * scale[i, None], method).T - jnp.where(i < count, cost[i], jnp.inf)[:, None]

    def search(block: Array) -> Matches:
        maxima = _by_tiles(lambda i: _maxima(score(block, i), group), count, tile // len(block), group * outer)
        found = _top(_maxima(maxima, outer).T, k)
        if outer > 1:
            found = jax.vmap(lambda own, column: _within(own, outer, column.__getitem__), (0, 1))(found.indices, maxima)
        if group == 1:
            return found
        again = jax.vmap(lambda j: _within(found.indices[j], group, lambda i: score(block[j][None], i)[:, 0]))
        return jax.tree.map(lambda x: x[: len(block)], _by_tiles(again, len(block), room // 4 // (k * group * width)))

    if isinstance(q.shape[0], int):
        indices, scores = (x[: len(q)] for x in _by_tiles(lambda j: search(q[j]), len(q), size))
    else:
        indices, scores = _in_symbolic_blocks(search, q, max(1, min(size, _EXPORTED_QUERIES)))
    if differentiable:
        pick = jax.vmap(lambda query, own: similarity(query[None], unit_rows(candidates[own]), method)[0])
        again = pick(queries, indices) - (0 if penalty is None else penalty[indices])
        scores += again - jax.lax.stop_gradient(again)
    return Matches(indices, jnp.where(jnp.isnan(scale).any(), jnp.nan, scores))


def _maxima(scores: Array, group: int) -> Array:
    return scores.reshape(-1, group, scores.shape[1]).max(1)


def _within(groups: Array, group: int, score: Callable[[Array], Array]) -> Matches:
    """The k best members of k groups."""
    members = (jnp.sort(groups)[:, None] * group + jnp.arange(group, dtype=groups.dtype)).ravel()
    places, scores = _top(score(members), len(groups))
    return Matches(members[places], scores)


def _top(scores: Array, k: int) -> Matches:
    # If XLA merges a later slice into this, it no longer sees a top-k, and sorts everything: ten times the cost.
    if not jax.typeof(scores).sharding.mesh.empty:  # XLA aborts at that barrier when it partitions a program
        return Matches(*jax.lax.top_k(scores, k)[::-1])
    return Matches(*jax.lax.optimization_barrier(jax.lax.top_k(scores, k))[::-1])


def _by_tiles(function: Callable[[Array], Any], count: int, most: int, multiple: int = 1) -> Any:
    """Joined results for equal runs of row numbers. The last may pass `count`, where indexing repeats the last row."""
    size = multiple * _even(math.ceil(count / multiple), most // multiple)
    found = jax.lax.map(
        lambda start: function(start + jnp.arange(size, dtype=jnp.int32)), jnp.arange(0, count, size, jnp.int32)
    )
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), found)


def _in_symbolic_blocks(function: Callable[[Array], Any], rows: Array, size: int) -> Any:
    """For an export, whose number of rows is not known until it is called."""
    count = rows.shape[0]
    numbers = jnp.arange(size * ((count + size - 1) // size), dtype=jnp.int32).reshape(-1, size)
    results = jax.lax.map(lambda picked: function(rows[picked]), numbers)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[jnp.arange(count)], results)


def _even(count: int, most: int) -> int:
    """The size of the fewest equal parts."""
    return math.ceil(count / math.ceil(count / max(most, 1)))


def _inverse_lengths(x: Array) -> Array:
    peak = nonzero(jax.lax.stop_gradient(abs(x).max(-1)))  # dividing first keeps the squares in range
    return inverse_sqrt(jnp.square(x / peak[..., None]).sum(-1)) / peak
