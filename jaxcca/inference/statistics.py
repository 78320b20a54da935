"""The statistics of the permutation test, measured for many draws at once, and the p-values that they give.

A draw is an array of sides × rows, where a side is a set of views that move together. It holds signs as int8, or else
the row numbers of a new order. The first draw always leaves the rows as they are, and so gives the observed statistic.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int

from jaxcca._core import devices, platforms
from jaxcca._core.arrays import formula, namespace, on_device, precise
from jaxcca._core.blocks import THREADS, in_blocks
from jaxcca._core.platforms import compiled
from jaxcca._core.types import AnyArray, Dense, Vector
from jaxcca.linalg import unbatched
from jaxcca.linear._sparsity import View, shrunk, sweep, unit
from jaxcca.stats.covariances import nonzero

# Any function of the rows gives a valid test, so the ascent need not converge.
_STEPS = 16
_SPARSE_STEPS = 5
_FIRST_ROUND = 64  # draws, which are enough to stop early on most components of noise
_SIZE_BITS = 3  # a padded number of rows has this many leading bits, so at most a fifth of them are padding
_SQUARINGS = 12  # the power 4096 parts singular values that differ by a thousandth
_JITTER = 1e-5  # keeps a correlation of 1, in float32, from a singular matrix
_TIE = 1e-5  # a draw that falls short by this share has reached the statistic, but for rounding in float32
_LEAST_SPREAD = 1e-4  # of a null, as a share of its mean. Any less is rounding
_TINY = 1e-30  # keeps a null that is all 0 from dividing by 0


class Draws(NamedTuple):
    """Draws as short `codes`, of which only a few at a time are expanded to their full size."""

    codes: np.ndarray
    expand: Callable[[np.ndarray], Int[np.ndarray, "draws sides rows"]] = np.asarray

    def between(self, start: int, stop: int) -> "Draws":
        """Return the draws with these numbers, as a slice does."""
        return self._replace(codes=self.codes[start:stop])


class Measured(NamedTuple):
    """Each draw's statistic, or several of them, and its first correlation."""

    values: Float[np.ndarray, "draws ..."]
    correlations: Float[np.ndarray, " draws"]


Measure = Callable[[Draws], Measured]


def p_value(values: Float[np.ndarray, " draws"], enough: int | None) -> float:
    """Return the p-value of the first value among the rest.

    If `enough` of them reach it, only as many draws count as that took (Besag and Clifford 1991).
    """
    reaching = _reaching(values)
    if enough and len(reaching) >= enough:
        return enough / reaching[enough - 1]
    return (1 + len(reaching)) / len(values)


def _reaching(values: Float[np.ndarray, " draws"]) -> np.ndarray:
    """Return the numbers of the draws whose statistic is at least the observed one."""
    observed = values[0]
    return 1 + np.flatnonzero(values[1:] >= observed - _TIE * abs(observed))


def measure_until(
    measure: Measure, draws: Draws, enough: int | None, statistic: Callable[[np.ndarray], np.ndarray]
) -> Measured:
    """Measure all the draws; or in rounds that double, until `enough` have reached the observed `statistic`."""
    if not enough:
        return measure(draws)
    values, correlations = measure(draws.between(0, _FIRST_ROUND))
    while len(values) < len(draws.codes) and len(_reaching(statistic(values))) < enough:
        more = measure(draws.between(len(values), 2 * len(values)))
        values = np.concatenate([values, more.values])
        correlations = np.concatenate([correlations, more.correlations])
    return Measured(values, correlations)


def measure_best(measures: Sequence[Measure], draws: Draws, enough: int | None) -> Measured:
    """Measure the best of some settings in each draw. Each is judged against its own null.

    The result is in the units of the first setting, and has its correlations.
    """

    def measure_each(draws: Draws) -> Measured:
        results = [measure(draws) for measure in measures]
        return Measured(np.array([result.values for result in results], float).T, results[0].correlations)

    def best(values: Float[np.ndarray, "draws settings"]) -> np.ndarray:
        null = values[:_FIRST_ROUND] if enough else values  # so that no later round changes an earlier value
        mean = null.mean(0)
        spread = np.maximum(null.std(0), _LEAST_SPREAD * abs(mean) + _TINY)
        return mean[0] + spread[0] * ((values - mean) / spread).max(1)

    values, correlations = measure_until(measure_each, draws, enough, best)
    return Measured(best(values), correlations)


def _draws_at_once(numbers_per_draw: int) -> int:
    platform = platforms.current()
    return int(np.clip(platform.batched_numbers // numbers_per_draw, 1, platform.batched_draws))


def wilks_measure(f: Dense, g: Dense) -> Measure:
    """Return the measure of plain CCA. It gives each draw -log Λ for every step, from the orthonormal variates."""
    variates = devices.place((f.astype(np.float32), g.astype(np.float32)))
    # A draw holds one flipped copy of a view, which is read only once and so counts for less, and a joint covariance.
    at_once = _draws_at_once(max(f.size, g.size) // 4 + (f.shape[1] + g.shape[1]) ** 2)

    def measure(draws: Draws) -> Measured:
        def of_block(codes: np.ndarray) -> tuple[Dense, Vector]:
            return _wilks(draws.expand(codes)[:, 0], *variates)

        return Measured(*in_blocks(of_block, min(at_once, len(draws.codes)), draws.codes))

    return measure


@formula()
def _wilks(draws: Int[AnyArray, "draws rows"], f: Dense, g: Dense) -> tuple[Float[AnyArray, "draws steps"], Vector]:
    """Return -log Λ of each pair of variates and all later ones, and the largest correlation, in each draw."""
    xp = namespace(f, g)
    p = f.shape[1]
    q = g.shape[1]
    cross = _cross_products(draws, f, g)
    within_f = xp.broadcast_to(xp.eye(p), (len(draws), p, p))
    within_g = xp.broadcast_to(xp.eye(q), (len(draws), q, q))
    joint = xp.block([[within_f, cross], [cross.mT, within_g]]) + _JITTER * xp.eye(p + q)

    # With the last components first, one Cholesky factor holds the determinant of every step.
    components = np.concatenate([np.arange(p), np.arange(q)])
    backwards = np.argsort(-components, kind="stable")
    cholesky = jax.vmap(unbatched(jnp.linalg.cholesky)) if on_device(joint) else np.linalg.cholesky
    pivots = cholesky(joint[:, backwards][:, :, backwards]).diagonal(axis1=1, axis2=2)
    logs = -xp.log(pivots**2 / (1 + _JITTER))
    is_in_step = components[backwards, None] >= np.arange(min(p, q))
    return logs @ is_in_step.astype(float), _largest_singular_values(cross if p <= q else cross.mT)


def _cross_products(draws: Int[AnyArray, "draws rows"], f: Dense, g: Dense) -> Float[AnyArray, "draws p q"]:
    """Return fᵀg in each draw."""
    if draws.dtype != np.int8:
        return f.take(draws, axis=0).mT @ g
    if f.shape[1] > g.shape[1]:  # either view may take the signs, and the narrower is cheaper
        return _cross_products(draws, g, f).mT
    xp = namespace(f, g)
    columns = np.ascontiguousarray(f.T) if xp is np else f.T
    flipped = columns * draws.astype(f.dtype)[:, None]
    products = flipped.reshape(-1, len(f)) @ g  # one product serves all the draws
    return products.reshape(len(draws), f.shape[1], -1)


def _largest_singular_values(matrices: Float[AnyArray, "draws short long"]) -> Vector:
    """Find them by repeated squaring, which for many small matrices beats a decomposition."""
    xp = namespace(matrices)
    gram = matrices @ matrices.mT
    power = gram
    for _ in range(_SQUARINGS):
        power = power / nonzero(xp.linalg.trace(power))[:, None, None]
        power = power @ power
    return xp.sqrt((power * gram).sum((1, 2)) / nonzero(xp.linalg.trace(power)))


class Objective(NamedTuple):
    """What a regularised model maximises. Each different one compiles a program.

    Attributes:
        sides: For each view, the number of the side that it moves with. Side 0 stays still.
        links: How much each pair of views counts.
        scheme: The function of each pair's covariance that is summed.
        most_kept: The most columns that any sparse setting keeps.
    """

    sides: tuple[int, ...]
    links: tuple[tuple[float, ...], ...]
    scheme: str
    most_kept: int


class Sparsity(NamedTuple):
    """Each view's columns, with the limit on the L1 norm of its weights, and how many it may keep."""

    columns: Sequence[Dense]
    limit: Vector
    keep: Vector


def objective_measure(axes: Sequence[Dense], sparsity: Sparsity | None, objective: Objective) -> Measure:
    """Return the measure of a regularised model. It gives each draw the objective of one component.

    `axes` are each view's whitened principal components. A sparse model goes on from their solution to its columns.
    """
    # Rows of zeros round the size up, so that tables of about one size share their programs.
    size = len(axes[0])
    n_spare = -size % 2 ** max(size.bit_length() - _SIZE_BITS, 0)
    widest = max(x.shape[1] for x in sparsity.columns) if sparsity else 0
    at_once = _draws_at_once(size + n_spare + widest)
    threads = 1 if platforms.current().is_accelerator else THREADS
    maximise = compiled(_maximise_each, "objective")

    def padded(views: Sequence[Dense]) -> list[np.ndarray]:
        return [np.pad(x.astype(np.float32), ((0, n_spare), (0, 0))) for x in views]

    def measure(draws: Draws) -> Measured:
        padded_sparsity = None
        if sparsity:
            padded_sparsity = Sparsity(padded(sparsity.columns), sparsity.limit.astype(np.float32), sparsity.keep)
        arrays = jax.device_put((padded(axes), padded_sparsity))

        def of_block(codes: np.ndarray) -> tuple[Array, Array]:
            block = np.pad(draws.expand(codes), ((0, 0), (0, 0), (0, n_spare)))
            if block.dtype != np.int8:  # the spare rows stay where they are
                block[..., size:] = np.arange(size, size + n_spare)
            return maximise(block, *arrays, objective)

        return Measured(*in_blocks(of_block, at_once, draws.codes, threads))

    return measure


@precise
def _maximise_each(
    draws: Int[Array, "draws sides rows"], axes: Sequence[Array], sparsity: Sparsity | None, objective: Objective
) -> tuple[Array, Array]:
    """Run `_maximise` on a block of draws at once."""
    return jax.vmap(lambda draw: _maximise(draw, axes, sparsity, objective))(draws)


def _maximise(
    draw: Int[Array, "sides rows"], axes: Sequence[Array], sparsity: Sparsity | None, objective: Objective
) -> tuple[Array, Array]:
    """Return the objective of one component in one draw, after some steps of ascent, and its mean correlation."""
    links = objective.links
    moves = [draw[side - 1] if side else None for side in objective.sides]

    def ascend(views: list[View], scores: list[AnyArray], steps: int) -> tuple[list[AnyArray], Array]:
        def step(number: Array, state: tuple[list[AnyArray], Array]) -> tuple[list[AnyArray], Array]:
            _, new_scores, value = sweep(views, state[0], links, objective.scheme)
            return new_scores, value

        return jax.lax.fori_loop(0, steps, step, (scores, jnp.zeros((), jnp.float32)))

    views = [_moved_view(x, move, unit) for x, move in zip(axes, moves, strict=True)]
    starts = [view.scores(unit(jnp.ones(x.shape[1], x.dtype))) for view, x in zip(views, axes, strict=True)]
    scores, value = ascend(views, starts, _STEPS)
    if sparsity:
        views = []
        for i, x in enumerate(sparsity.columns):
            shrink = functools.partial(shrunk, limit=sparsity.limit[i], keep=sparsity.keep[i], most=objective.most_kept)
            views.append(_moved_view(x, moves[i], shrink))
        scores, value = ascend(views, scores, _SPARSE_STEPS)
    if objective.scheme == "factorial":  # it sums squares, and the others are in the units of a covariance
        value = value**0.5
    linked = [(i, j) for i in range(len(scores)) for j in range(i) if links[i][j]]
    correlations = [jnp.abs(unit(scores[i]) @ unit(scores[j])) for i, j in linked]
    return value, jnp.array(correlations).sum() / nonzero(len(correlations))


def _moved_view(x: AnyArray, move: Int[Array, " rows"] | None, constrain: Callable[[AnyArray], AnyArray]) -> View:
    """Return a view's part in the ascent, as if its rows had these signs or this order.

    Only the scores are moved, so no draw copies the view. `constrain` turns a gradient into allowed weights.
    """
    if move is None:
        return View(lambda weights: x @ weights, lambda target: constrain(target @ x))
    if move.dtype == np.int8:
        signs = move.astype(x.dtype)
        return View(lambda weights: (x @ weights) * signs, lambda target: constrain((target * signs) @ x))
    back = jnp.zeros_like(move).at[move].set(jnp.arange(len(move), dtype=move.dtype), unique_indices=True)
    return View(lambda weights: (x @ weights)[move], lambda target: constrain(target[back] @ x))
