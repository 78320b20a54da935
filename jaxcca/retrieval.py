"""Exact nearest-neighbour search between two sets of vectors, in bounded memory.

`top_k` and `ranks` are public, and check their inputs. Under them, `_search_in_parts` feeds a device from the host, and
`best` is the program that the device runs.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import stop_gradient
from jaxtyping import PyTree
from numpy.typing import ArrayLike

from jaxcca._core import platforms
from jaxcca._core.arrays import as_array, is_traced, namespace, on_device, pure
from jaxcca._core.blocks import in_blocks
from jaxcca._core.errors import InputError, require_choice, require_count
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Vector
from jaxcca.linalg import as_float, matmul
from jaxcca.stats.covariances import inverse_sqrt, nonzero

__all__ = ["Matches", "ranks", "top_k"]

Method = Literal["cosine", "csls", "order", "reverse-order"]

_BLOCK = 2**23  # 32 MB of float32. The allocator reuses that much, and maps anything larger afresh.
_MOST_QUERIES = 1024  # in one block. More would make the products no quicker.
_EXPORTED_QUERIES = 32  # A server often gets one query at a time, and pays for a whole block.
_GROUPED_RATIO = 16  # With no more than this many items for each one wanted, grouping them saves nothing.
_BYTES_A_MATCH = 24  # for its index and score, with the copies that merging makes
_GREATEST_CORRELATION = 0.995  # This bounds a component's weight, which would be infinite at 1.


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
    """Return each query's k best candidates. Of equal ones, the earlier comes first.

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
    queries, candidates = _read_vectors(queries, candidates, method, neighbours)
    counts_queries = method == "csls" and reference is None
    if _is_symbolic(candidates.shape[0]) or (counts_queries and _is_symbolic(queries.shape[0])):
        raise InputError('only the number of queries can be symbolic; fix the candidates, and give "csls" a reference')
    if on_device(candidates) and not on_device(queries):
        queries = jax.device_put(_as_float32(queries))
    penalty = _penalty(queries, candidates, method, neighbours, reference)
    return search(queries, candidates, k, method, penalty, neighbours)


def search(
    queries: Any, candidates: Dense, k: int, method: Method, penalty: Vector | None, neighbours: int = 10
) -> Matches:
    """Do as `top_k` does, with any `csls_penalty` worked out already. The result is where the queries are."""
    require_count("k", k)
    if k > len(candidates):
        raise InputError(f"k={k} is more than the {len(candidates)} candidates; ask for at most {len(candidates)}")
    count = queries.shape[0]
    if not _is_symbolic(count):
        needed = _BYTES_A_MATCH * count * k
        require_memory(needed, f"{k:,} matches for each of {count:,} queries", "lower k, or search in parts")
    indices, scores = _search(queries, candidates, penalty, k, method)
    if method == "csls":
        scores = 2 * scores - _crowding(queries, candidates, neighbours)[:, None]
    _require_finite(scores, queries, candidates)
    return Matches(indices, scores)


def csls_penalty(candidates: ArrayLike, reference: ArrayLike, neighbours: int = 10) -> Vector:
    """Return what CSLS subtracts from each candidate's cosine: half its mean cosine to its nearest in `reference`."""
    reference, candidates = _read_vectors(reference, candidates, "csls", neighbours)
    penalty = _crowding(candidates, reference, neighbours) / 2
    _require_finite(penalty, reference, candidates)
    return penalty


def ranks(
    queries: ArrayLike,
    candidates: ArrayLike,
    *,
    method: Method = "cosine",
    neighbours: int = 10,
    reference: ArrayLike | None = None,
) -> Any:
    """Return where each query's match comes in its `top_k` order. Copies of a candidate count as one.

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
    queries, candidates = _read_vectors(queries, candidates, method, neighbours)
    if len(queries) > len(candidates):
        raise InputError(
            f"there are {len(queries)} queries but {len(candidates)} candidates; each query needs its match"
        )
    penalty = _penalty(queries, candidates, method, neighbours, reference)
    candidates = _as_float32(candidates)
    places = match_ranks(_as_float32(queries), candidates, penalty, method, originals=_originals(candidates))
    _require_finite(places, queries, candidates)
    return namespace(queries, candidates).asarray(places).astype(np.int32)


@pure("method")
def match_ranks(
    queries: Array,
    candidates: Array,
    penalty: Array | None,
    method: Method,
    groups: Any = None,
    originals: Array | None = None,
) -> Array:
    """Return the rank of candidate i for query i, as a float that is NaN if a vector is not finite.

    `groups` has a number for each candidate, and those in the match's group are not its rivals. `originals` is the
    result of `_originals`, and with it only the first of several copies counts.
    """
    candidates = unit_rows(as_float(candidates))
    positions = jnp.arange(len(candidates))

    def rank(pair: tuple[Array, Array]) -> Array:
        query, match = pair
        scores = similarity(query[None], candidates, method)[0]
        if penalty is not None:
            scores -= penalty
        is_ahead = (scores > scores[match]) | ((scores == scores[match]) & (positions < match))
        if originals is not None:
            is_ahead &= originals == positions
        if groups is not None:
            is_ahead &= groups != groups[match]
        return jnp.where(jnp.isfinite(scores.sum()), 1 + is_ahead.sum(), jnp.nan).astype(scores.dtype)

    entries_a_query = candidates.size if "order" in method else len(candidates)
    matches = (positions if originals is None else originals)[: len(queries)]
    return jax.lax.map(rank, (unit_rows(as_float(queries)), matches), batch_size=max(1, _BLOCK // entries_a_query))


@pure()
def _originals(vectors: Array) -> Array:
    """Return for each vector the position of the first that equals it, by sorting two hashes of its bits.

    A vector of zeros is its own original, and so is each vector if all are alike.
    """
    positions = jnp.arange(len(vectors))
    bits = jax.lax.bitcast_convert_type(stop_gradient(vectors).astype(jnp.float32), jnp.uint32)
    bits ^= bits >> 16  # A product carries bits only upwards, so the high ones are folded down first.
    odd_keys = np.random.default_rng(0).integers(2**32, size=(2, vectors.shape[1]), dtype=np.uint32) | 1
    hashes = [(bits * key).sum(1, jnp.uint32) for key in odd_keys]
    first_hash, second_hash, order = jax.lax.sort((*hashes, positions), num_keys=3)
    starts_run = (first_hash != jnp.roll(first_hash, 1)) | (second_hash != jnp.roll(second_hash, 1))
    run_starts = jax.lax.cummax(jnp.where(starts_run, positions, 0))
    originals = positions.at[order].set(order[run_starts])
    return jnp.where(starts_run.any() & (vectors != 0).any(1), originals, positions)


def component_weights(correlations: Vector) -> Any:
    """Return √(ρ / (1 - ρ²)). For Gaussian scores, the log odds of a match weigh each product by the square of that."""
    rho = correlations.clip(0, _GREATEST_CORRELATION)
    return rho * inverse_sqrt(rho * (1 - rho**2))  # This form has a finite derivative at 0.


def similarity(queries: Array, candidates: Array, method: str) -> Array:
    """Return the score of each query with each candidate, for unit vectors."""
    if method in ("cosine", "csls"):
        return matmul(queries, candidates.T)
    excess = candidates[None] - queries[:, None]
    if method == "reverse-order":
        excess = -excess
    return -jnp.square(jnp.maximum(excess, 0)).sum(-1)


def unit_rows(x: Array) -> Array:
    """Scale each row to length 1. A row of zeros stays as it is."""
    return x * _inverse_lengths(x)[..., None]


def _inverse_lengths(x: Array) -> Array:
    peaks = nonzero(stop_gradient(abs(x).max(-1)))  # Dividing by these first keeps the squares in range.
    return inverse_sqrt(jnp.square(x / peaks[..., None]).sum(-1)) / peaks


def _is_symbolic(size: object) -> bool:
    """Say whether this is a dimension of an export, which is not known until the export is called."""
    return not isinstance(size, int)


def _read_vectors(queries: ArrayLike, candidates: ArrayLike, method: Method, neighbours: int) -> tuple[Dense, Dense]:
    """Check the arguments of a search, and return both sets of vectors as NumPy or JAX arrays."""
    require_choice("method", method, get_args(Method))
    require_count("neighbours", neighbours)

    def read(name: str, vectors: ArrayLike) -> Dense:
        x = vectors if isinstance(vectors, Array) else as_array(vectors)
        if x.dtype.kind == "c":
            raise InputError(f"{name} are complex; put the real and imaginary parts in columns of their own")
        if x.ndim != 2 or any(not _is_symbolic(size) and size == 0 for size in x.shape):
            raise InputError(f"{name} have shape {x.shape}; give one vector a row, and at least one")
        return x

    queries = read("queries", queries)
    candidates = read("candidates", candidates)
    if queries.shape[1] != candidates.shape[1]:
        raise InputError(
            f"queries have {queries.shape[1]} columns and candidates {candidates.shape[1]}; embed both with the same "
            "model"
        )
    return queries, candidates


def _require_finite(result: Any, queries: Dense, candidates: Dense) -> None:
    """Name the first vector that is not finite. Only a result that is not finite costs a pass over the vectors."""
    if is_traced(result) or namespace(result).isfinite(result).all():
        return
    for name, x in (("queries", queries), ("candidates", candidates)):
        is_finite = np.isfinite(np.asarray(x)).all(1)
        if not is_finite.all():
            raise InputError(f"{name} hold NaN or infinity in row {is_finite.argmin()}; remove that row")


def _as_float32(x: Any) -> Any:
    """Return vectors on the host as float32. Each is first scaled into its range, which changes no similarity."""
    if on_device(x) or x.dtype == np.float32:
        return x
    with np.errstate(invalid="ignore"):
        peaks = np.abs(x, dtype=np.result_type(x, np.float32)).max(1, keepdims=True)
        return (x / nonzero(peaks)).astype(np.float32)


def _penalty(queries: Any, candidates: Dense, method: Method, neighbours: int, reference: ArrayLike | None) -> Any:
    """Return what the method subtracts from each candidate's score, or None."""
    if method == "csls":
        return csls_penalty(candidates, queries if reference is None else reference, neighbours)
    if reference is not None:
        raise InputError(f'method={method!r} would ignore reference; leave it out, or use method="csls"')
    return None


def _crowding(x: Dense, others: Dense, neighbours: int) -> Vector:
    """Return the mean cosine of each row of x to its nearest among the others."""
    return _search(x, others, None, min(neighbours, len(others)), "cosine").scores.mean(1)


def _search(queries: Dense, candidates: Dense, penalty: Any, k: int, method: Method) -> Matches:
    """Return the k best scores less the penalty, on the host if the queries are there."""
    if on_device(queries) or is_traced(candidates):
        return best(_as_float32(queries), _as_float32(candidates), penalty, k, method, is_traced(queries, candidates))
    with jax.core.eval_context():  # Vectors on the host are constants, even inside the caller's jit.
        return _search_in_parts(_as_float32(queries), candidates, penalty, k, method)


def _search_in_parts(queries: np.ndarray, candidates: Dense, penalty: Any, k: int, method: Method) -> Matches:
    """Search for queries on the host. Candidates there go to the device a part at a time, to bound its memory."""
    # A power of two lets one program serve many numbers of queries.
    block_size = min(1 << (len(queries) - 1).bit_length(), _MOST_QUERIES)

    def search_part(part: Any, part_penalty: Any) -> Matches:
        part = jax.device_put(_as_float32(part))
        search_block = functools.partial(
            best, candidates=part, penalty=part_penalty, k=min(k, len(part)), method=method
        )
        return in_blocks(search_block, block_size, queries)

    count, width = candidates.shape
    step = max(k, _even_size(count, _BLOCK * 7 // 8 // width))  # A part stays a little under the allocator's limit.
    if on_device(candidates) or step >= count:
        return search_part(candidates, penalty)

    def search_from(start: int) -> Matches:
        rows = slice(start, start + step)
        indices, scores = search_part(candidates[rows], None if penalty is None else penalty[rows])
        return Matches(indices + start, scores)

    return functools.reduce(functools.partial(_best_of_both, k=k), map(search_from, range(0, count, step)))


def _best_of_both(earlier: Matches, later: Matches, k: int) -> Matches:
    """Return each query's k best of two sets of matches. NaN comes first, so that it is noticed."""
    indices = np.hstack([earlier.indices, later.indices])
    scores = np.hstack([earlier.scores, later.scores])
    order = np.argsort(-np.nan_to_num(scores, nan=np.inf), axis=1, kind="stable")[:, :k]
    return Matches(np.take_along_axis(indices, order, 1), np.take_along_axis(scores, order, 1))


@pure("k", "method", "differentiable")
def best(
    queries: Array, candidates: Array, penalty: Array | None, k: int, method: Method, differentiable: bool = False
) -> Matches:
    """Return each query's k best candidates, by one program on the device.

    The search itself has no gradient. If `differentiable`, the chosen scores are worked out again to give them one.
    """
    queries = unit_rows(as_float(queries))
    candidates = as_float(candidates)
    searcher = _GroupSearch(*stop_gradient((candidates, penalty)), k, method)
    indices, scores = searcher.search(stop_gradient(queries))

    def scores_of(query: Array, chosen: Array) -> Array:
        return similarity(query[None], unit_rows(candidates[chosen]), method)[0]

    if differentiable:
        again = jax.vmap(scores_of)(queries, indices)
        if penalty is not None:
            again -= penalty[indices]
        scores += again - stop_gradient(again)
    has_bad_candidate = jnp.isnan(searcher.inverse_lengths).any()
    return Matches(indices, jnp.where(has_bad_candidate, jnp.nan, scores))


class _GroupSearch:
    """An exact search that never sorts all the scores.

    The k best candidates lie in the k groups of neighbouring candidates whose maxima are highest. So it keeps only each
    group's maximum, which costs next to nothing beside the product, and then scores those k groups again. The best
    groups are found in the same way, from bundles of neighbouring groups.
    """

    def __init__(self, candidates: Array, penalty: Array | None, k: int, method: Method) -> None:
        self.candidates, self.k, self.method = candidates, k, method
        self.count, self.width = candidates.shape
        self.penalty = jnp.zeros(self.count, candidates.dtype) if penalty is None else penalty
        self.tile = platforms.current().tile  # the numbers that one product may hold
        self.inverse_lengths = _by_tiles(lambda i: _inverse_lengths(candidates[i]), self.count, self.tile // self.width)

        # A square root balances keeping all the maxima against going through k groups again.
        self.group_size = 1
        if self.count > _GROUPED_RATIO * k:
            self.group_size = min(_rough_sqrt(self.count // (k * self.width)), self.count // k)
        self.bundle_size = 1
        if self.count > _GROUPED_RATIO * k * self.group_size:
            self.bundle_size = _rough_sqrt(self.count // (k * self.group_size))

    def search(self, queries: Array) -> Matches:
        """Return the matches of unit vectors, a block of them at a time."""
        block_size = min(_MOST_QUERIES, 6 * self.tile * self.group_size // self.count)  # Its maxima fill six tiles.
        count = queries.shape[0]
        return _first_rows(_by_tiles(lambda rows: self._search_block(queries[rows]), count, block_size), count)

    def _search_block(self, queries: Array) -> Matches:
        """Return the matches of one block: first its best bundles, then their best groups, and then their members."""
        scores_a_tile = self.tile // self.width if "order" in self.method else self.tile
        group_maxima = _by_tiles(
            lambda positions: _maxima(self._scores(queries, positions), self.group_size),
            self.count,
            scores_a_tile // len(queries),
            multiple=self.group_size * self.bundle_size,
        )

        def best_groups(bundles: Array, maxima: Array) -> Matches:
            return _best_members(bundles, self.bundle_size, lambda groups: maxima[groups])

        def best_candidates(row: Array) -> Matches:
            query = queries[row][None]
            return _best_members(groups.indices[row], self.group_size, lambda i: self._scores(query, i)[:, 0])

        groups = _top(_maxima(group_maxima, self.bundle_size).T, self.k)
        if self.bundle_size > 1:
            groups = jax.vmap(best_groups, in_axes=(0, 1))(groups.indices, group_maxima)
        if self.group_size == 1:
            return groups
        entries_a_query = self.k * self.group_size * self.width
        padded = _by_tiles(jax.vmap(best_candidates), len(queries), self.tile // 4 // entries_a_query)
        return _first_rows(padded, len(queries))

    def _scores(self, queries: Array, positions: Array) -> Array:
        """Return the scores of the candidates at these positions × the queries. Past the last one they are -∞."""
        unit_candidates = self.candidates[positions] * self.inverse_lengths[positions, None]
        penalty = jnp.where(positions < self.count, self.penalty[positions], jnp.inf)
        return similarity(queries, unit_candidates, self.method).T - penalty[:, None]


def _maxima(scores: Array, size: int) -> Array:
    """Return the maxima of each `size` neighbouring rows."""
    return scores.reshape(-1, size, scores.shape[1]).max(1)


def _best_members(groups: Array, size: int, scores_of: Callable[[Array], Array]) -> Matches:
    """Return the k best members of k groups, each of `size` neighbours. The earlier wins a tie."""
    members = (jnp.sort(groups)[:, None] * size + jnp.arange(size, dtype=groups.dtype)).ravel()
    places, scores = _top(scores_of(members), len(groups))
    return Matches(members[places], scores)


def _top(scores: Array, k: int) -> Matches:
    """Return the k highest scores along the last axis."""
    values, indices = jax.lax.top_k(scores, k)
    # If XLA merges a later slice into the top-k, it sorts everything, at ten times the cost. A barrier prevents that,
    # but XLA aborts at one when it partitions a program over a mesh.
    if jax.typeof(scores).sharding.mesh.empty:
        values, indices = jax.lax.optimization_barrier((values, indices))
    return Matches(indices, values)


def _by_tiles(function: Callable[[Array], PyTree], count: int, most: int, multiple: int = 1) -> PyTree:
    """Apply a function to equal runs of the numbers up to `count`, and join the results.

    A run's length is a `multiple`, and at most about `most`. The last may pass `count`, where JAX's indexing repeats
    the last row.
    """
    if _is_symbolic(count):  # It counts the queries of an export.
        size = max(1, min(most, _EXPORTED_QUERIES))
    else:
        size = multiple * _even_size(math.ceil(count / multiple), most // multiple)
    starts = size * jnp.arange((count + size - 1) // size, dtype=jnp.int32)
    results = jax.lax.map(lambda start: function(start + jnp.arange(size, dtype=jnp.int32)), starts)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), results)


def _first_rows(matches: Matches, count: int) -> Matches:
    """Drop the rows that `_by_tiles` added. JAX cannot prove that a slice of symbolic length is in range."""
    rows = jnp.arange(count) if _is_symbolic(count) else slice(count)
    return Matches(matches.indices[rows], matches.scores[rows])


def _even_size(count: int, most: int) -> int:
    """Return the size of the fewest equal parts, of at most `most` each, that hold `count` items."""
    parts = math.ceil(count / max(most, 1))
    return math.ceil(count / parts)


def _rough_sqrt(number: int) -> int:
    """Return a power of two that is near the square root."""
    return 1 << (number.bit_length() // 2)
