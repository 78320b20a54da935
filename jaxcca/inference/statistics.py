"""The statistics of the test, for many draws at once.

A draw is an array of sides × rows. It holds signs as int8, or else the row numbers of a new order.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._core import devices, platforms
from jaxcca._core.arrays import formula, namespace, on_device, precise
from jaxcca._core.blocks import THREADS, in_blocks
from jaxcca._core.compiling import compiled
from jaxcca._core.types import Dense
from jaxcca.linalg import unbatched
from jaxcca.linear._thresholds import View, shrunk, sweep, unit
from jaxcca.stats.sums import nonzero

# Any function of the rows gives a valid test, so the ascent need not converge.
_STEPS, _SPARSE_STEPS = 16, 5
_FIRST_ROUND = 64
_SQUARINGS = 12
_JITTER = 1e-5  # keeps a correlation of 1, in float32, from a singular matrix


class Draws(NamedTuple):
    """Short `codes`, of which only a few at a time are expanded to draws."""

    codes: np.ndarray
    expand: Callable[[np.ndarray], np.ndarray] = np.asarray

    def between(self, start: int, stop: int | None) -> "Draws":
        return self._replace(codes=self.codes[start:stop])


Measure = Callable[[Draws], tuple[np.ndarray, np.ndarray]]  # from draws to their statistics and correlations


def strengths(axes: Sequence[np.ndarray], selection: Any, **static: Any) -> Measure:
    """Measure the `strength` in each draw. Rows of zeros round the size up, so that tables share their programs."""
    size, step = len(axes[0]), 1 << max(len(axes[0]).bit_length() - 3, 0)
    spare = -size % step
    cost = size + spare + (max(x.shape[1] for x in selection[0]) if selection else 0)
    run = compiled(_mapped, "static")
    threads = 1 if platforms.current().is_accelerator else THREADS

    def padded(views: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [np.pad(x.astype(np.float32), ((0, spare), (0, 0))) for x in views]

    def measure(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        arrays = padded(axes), selection and (padded(selection[0]), selection[1].astype(np.float32), selection[2])
        placed = jax.device_put(arrays)

        def of_block(codes: np.ndarray) -> Any:
            block = np.pad(draws.expand(codes), ((0, 0), (0, 0), (0, spare)))
            block[..., size:] = 0 if block.dtype == np.int8 else np.arange(size, size + spare)
            return run(block, placed, tuple(static.items()))

        return in_blocks(of_block, _at_once(cost), draws.codes, threads)

    return measure


def wilks(f: np.ndarray, g: np.ndarray) -> Measure:
    """Measure -log Λ of each pair of orthonormal variates and all later ones, in each draw."""
    pair = devices.place((f.astype(np.float32), g.astype(np.float32)))
    size = _at_once(max(f.size, g.size) // 4 + (f.shape[1] + g.shape[1]) ** 2)

    def measure(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        return in_blocks(
            lambda block: _wilks(draws.expand(block)[:, 0], *pair), min(size, len(draws.codes)), draws.codes
        )

    return measure


def _at_once(cost: int) -> int:
    platform = platforms.current()
    return int(np.clip(platform.batched_numbers // cost, 1, platform.batched_draws))


def p_value(values: np.ndarray, enough: int | None) -> float:
    """Of the first value among the rest. If `enough` of them reach it, only as many count as that took."""
    reached = _reaching(values)
    return enough / reached[enough - 1] if enough and len(reached) >= enough else (1 + len(reached)) / len(values)


def _reaching(values: np.ndarray) -> np.ndarray:
    return 1 + np.flatnonzero(values[1:] >= values[0] - 1e-5 * abs(values[0]))


def until(measure: Measure, draws: Draws, enough: int | None, statistic: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Measure the draws, in rounds that double, until `enough` have reached the `statistic` of the first."""
    values, correlations = measure(draws.between(0, _FIRST_ROUND if enough else None))
    while enough and (done := len(values)) < len(draws.codes) and len(_reaching(statistic(values))) < enough:
        values, correlations = map(
            np.concatenate, zip((values, correlations), measure(draws.between(done, 2 * done)), strict=True)
        )
    return values, correlations


def best_of(measures: Sequence[Measure], draws: Draws, enough: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The best of some settings, each measured against its own null, in the first's units; and its correlations."""

    def measure(draws: Draws) -> tuple[np.ndarray, np.ndarray]:
        values, correlations = zip(*(each(draws) for each in measures), strict=True)
        return np.array(values, float).T, correlations[0]

    def best(values: np.ndarray) -> np.ndarray:
        null = values[: _FIRST_ROUND if enough else None]  # so that no later round changes an earlier value
        mean, spread = null.mean(0), np.maximum(null.std(0), 1e-4 * abs(null.mean(0)) + 1e-30)
        return mean[0] + spread[0] * ((values - mean) / spread).max(1)

    values, correlations = until(measure, draws, enough, best)
    return best(values), correlations


@precise
def _mapped(draws: Array, arrays: Any, static: Any) -> Any:
    return jax.vmap(lambda draw: strength(draw, *arrays, **dict(static)))(draws)


@formula()
def _wilks(draws: Dense, f: Dense, g: Dense) -> tuple[Dense, Dense]:
    xp, (p, q) = namespace(f, g), (f.shape[1], g.shape[1])
    if draws.dtype != np.int8:
        cross = f.take(draws, axis=0).mT @ g
    else:  # the narrower view takes the signs, and one product serves all the draws
        narrow, wide = (f, g) if p <= q else (g, f)
        flipped = xp.array(narrow.T, order="C" if xp is np else None) * draws.astype(f.dtype)[:, None]
        cross = (flipped.reshape(-1, len(f)) @ wide).reshape(len(draws), min(p, q), -1)
        cross = cross if p <= q else cross.mT
    identities = [xp.broadcast_to(xp.eye(width), (len(draws), width, width)) for width in (p, q)]
    joint = xp.block([[identities[0], cross], [cross.mT, identities[1]]]) + _JITTER * xp.eye(p + q)
    # With the last components first, one Cholesky factor holds the determinant of every step.
    component = np.r_[np.arange(p), np.arange(q)]
    backwards = np.argsort(-component, kind="stable")
    cholesky = jax.vmap(unbatched(jnp.linalg.cholesky)) if on_device(joint) else np.linalg.cholesky
    pivots = cholesky(joint[:, backwards][:, :, backwards]).diagonal(axis1=1, axis2=2)
    logs = -xp.log(pivots**2 / (1 + _JITTER))
    is_later = component[backwards, None] >= np.arange(min(p, q))
    return logs @ is_later.astype(float), _largest_singular_values(cross if p <= q else cross.mT)


def _largest_singular_values(matrices: Dense) -> Dense:
    """Find them by repeated squaring, which for many small matrices beats a decomposition."""
    xp = namespace(matrices)
    power = squares = matrices @ matrices.mT
    for _ in range(_SQUARINGS):
        power = power / nonzero(xp.linalg.trace(power))[:, None, None]
        power = power @ power
    return xp.sqrt((power * squares).sum((1, 2)) / nonzero(xp.linalg.trace(power)))


def strength(
    draw: Array, axes: Sequence[Array], selection: Any, *, sides: Sequence[int], links: Any, scheme: str, most: int
) -> tuple[Array, Array]:
    """The objective of one component, and its correlation. Views on one of the `sides` move together.

    `axes` are each view's whitened principal components. A sparse model goes on from there with its `selection`:
    the views' columns, and each one's limit and count.
    """

    def view(i: int, x: Array, choose: Callable[[Array], Array]) -> View:
        if not sides[i]:
            return View(lambda w: x @ w, lambda target: choose(target @ x))
        if draw.dtype == np.int8:
            signs = draw[sides[i] - 1].astype(x.dtype)
            return View(lambda w: (x @ w) * signs, lambda target: choose((target * signs) @ x))
        order = draw[sides[i] - 1]
        back = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)
        return View(lambda w: (x @ w)[order], lambda target: choose(target[back] @ x))

    def climb(views: list[View], scores: list[Array], steps: int) -> tuple[list[Array], Array]:
        start = scores, jnp.zeros((), jnp.float32)
        return jax.lax.fori_loop(0, steps, lambda _, state: sweep(views, state[0], links, scheme)[1:], start)

    views = [view(i, x, unit) for i, x in enumerate(axes)]
    starts = [own.scores(unit(jnp.ones(x.shape[1], x.dtype))) for own, x in zip(views, axes, strict=True)]
    scores, objective = climb(views, starts, _STEPS)
    if selection:
        columns, limit, keep = selection
        views = [view(i, x, lambda pull, i=i: shrunk(pull, limit[i], keep[i], most)) for i, x in enumerate(columns)]  # type: ignore[misc]
        scores, objective = climb(views, scores, _SPARSE_STEPS)
    each = [abs(unit(f) @ unit(scores[j])) for i, f in enumerate(scores) for j in range(i) if links[i][j]]
    return objective ** (0.5 if scheme == "factorial" else 1), sum(each) / nonzero(len(each))
