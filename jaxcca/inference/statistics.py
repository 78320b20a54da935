"""The statistics of a permutation test, for many permutations at once on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca._formulas.moments import nonzero
from jaxcca._formulas.selection import View, shrunk, sweep, unit
from jaxcca._runtime import platforms
from jaxcca._runtime.arrays import precise
from jaxcca._runtime.blocks import THREADS, in_blocks
from jaxcca._runtime.compiling import compiled
from jaxcca.linalg import unbatched

# Any function of the rows gives a valid test, so the ascent need not converge.
_STEPS, _SPARSE_STEPS = 16, 5
_FIRST_ROUND = 64

Measure = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # from orders to their statistics and correlations


def measurer(function: Callable[..., Any], cost: int, arrays: Any, **static: Any) -> Measure:
    """The function of the arrays under each order. One order takes `cost` numbers of memory."""
    platform, run = platforms.current(), compiled(_mapped, "function", "static")
    size = int(np.clip(platform.batched_numbers // cost, 1, platform.batched_draws))
    threads = 1 if platform.is_accelerator else THREADS

    def measure(orders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        placed = jax.device_put(jax.tree.map(lambda x: x.astype(np.float32) if x.dtype.kind == "f" else x, arrays))
        return in_blocks(lambda block: run(function, block, placed, tuple(static.items())), size, orders, threads)

    return measure


def p_value(values: np.ndarray, enough: int | None) -> float:
    """Of the first value among the rest. If `enough` of them reach it, only as many count as that took."""
    reached = _reaching(values)
    return enough / reached[enough - 1] if enough and len(reached) >= enough else (1 + len(reached)) / len(values)


def _reaching(values: np.ndarray) -> np.ndarray:
    return 1 + np.flatnonzero(values[1:] >= values[0] - 1e-5 * abs(values[0]))


def until(measure: Measure, orders: np.ndarray, enough: int | None, statistic: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Measure the orders, in rounds that double, until `enough` have reached the `statistic` of the first."""
    values, correlations = measure(orders[: _FIRST_ROUND if enough else None])
    while enough and (done := len(values)) < len(orders) and len(_reaching(statistic(values))) < enough:
        values, correlations = map(
            np.concatenate, zip((values, correlations), measure(orders[done : 2 * done]), strict=True)
        )
    return values, correlations


def best_of(measures: Sequence[Measure], orders: np.ndarray, enough: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The best of some settings, each measured against its own null, in the first's units; and its correlations."""

    def measure(orders: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, correlations = zip(*(each(orders) for each in measures), strict=True)
        return np.array(values, float).T, correlations[0]

    def best(values: np.ndarray) -> np.ndarray:
        null = values[: _FIRST_ROUND if enough else None]  # so that no later round changes an earlier value
        mean, spread = null.mean(0), np.maximum(null.std(0), 1e-4 * abs(null.mean(0)) + 1e-30)
        return mean[0] + spread[0] * ((values - mean) / spread).max(1)

    values, correlations = until(measure, orders, enough, best)
    return best(values), correlations


@precise
def _mapped(function: Callable[..., Any], orders: Array, arrays: Any, static: Any) -> Any:
    return jax.vmap(lambda own: function(own, *arrays, **dict(static)))(orders)


def wilks(orders: Array, f: Array, g: Array) -> tuple[Array, Array]:
    """For orthonormal variates: -log Λ of each component and all later ones, and the first correlation."""
    p, q, cross = f.shape[1], g.shape[1], f[orders[1]].T @ g
    component = np.r_[np.arange(p), np.arange(q)]
    backwards = np.argsort(-component, kind="stable")
    later = (component[backwards, None] >= np.arange(min(p, q))).astype(np.float32)
    # With the last components first, one Cholesky factor holds the determinant of every step.
    joint = jnp.block([[jnp.eye(p), cross], [cross.T, jnp.eye(q)]])[backwards][:, backwards]
    pivots = jnp.diagonal(unbatched(jnp.linalg.cholesky)(joint + 1e-6 * jnp.eye(p + q)))
    logs = jnp.nan_to_num(-2 * jnp.log(pivots / jnp.sqrt(1 + 1e-6)), nan=1e30)  # NaN where a correlation is 1
    cross = cross if p <= q else cross.T
    return logs @ later, jnp.linalg.norm(unit(_leading(cross @ cross.T)) @ cross)


def _leading(matrix: Array) -> Array:
    """The top eigenvector, up to scale, by repeated squaring. For many small matrices that beats eigh."""

    def square(_: int, power: Array) -> Array:
        power /= jnp.maximum(jnp.trace(power), 1e-30)
        return power @ power

    power = jax.lax.fori_loop(0, 12, square, matrix)
    return power[jnp.diagonal(power).argmax()]


def strength(
    orders: Array, axes: Sequence[Array], selection: Any, *, sides: Sequence[int], links: Any, scheme: str, most: int
) -> tuple[Array, Array]:
    """The objective of one component, and its correlation. Views on one of the `sides` share an order.

    `axes` are each view's whitened principal components. A sparse model goes on from there with its `selection`:
    the views' columns, and each one's limit and count.
    """

    def view(i: int, x: Array, choose: Callable[[Array], Array]) -> View:
        if not sides[i]:
            return View(lambda w: x @ w, lambda target: choose(target @ x))
        order = orders[sides[i]]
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
