"""Refitting a linear model under many weightings of its rows: folds, bootstrap draws or halves."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxcca._core import devices, platforms
from jaxcca._core.arrays import formula, on_device
from jaxcca._core.batch import Rows
from jaxcca.linear._base import Solution
from jaxcca.linear._penalized import PenalizedModel, Penalty, unpenalized
from jaxcca.linear._spectral import SpectralModel, joint_of

# From a model, its solution, its weighted rows and the weights of the held-out rows, to what is wanted of a draw.
Collect = Callable[[PenalizedModel, Solution, Rows, Any], Any]

_COMPILING = 4.0  # seconds; less work than this stays on the host


def is_solved_from_moments(model: PenalizedModel, rows: Rows) -> bool:
    return isinstance(model, SpectralModel) and all(x.shape[1] <= rows.size for x in rows.views)


def refits(
    models: Sequence[PenalizedModel], rows: Rows, draws: Iterable[Any], count: int, collect: Collect
) -> Iterator[Any]:
    """For each of `count` draws, what `collect` finds, with a first axis for the models.

    A draw is the weights to fit with and those to judge on. The models differ only in their penalties.
    """
    widths = [x.shape[1] for x in rows.views]
    model, penalties = unpenalized(models[0]), Penalty.stack([own.penalty(widths) for own in models])
    width, side = sum(widths), min(sum(widths), rows.size)
    seconds = 1e-3 + rows.size * width * side / 5e9
    seconds += model.selects * model.n_components * (3e-3 * len(widths) + rows.size * width / 5e7)
    platform = platforms.current()
    is_quick = isinstance(model, SpectralModel) or count * len(models) * seconds <= _COMPILING
    if devices.wanted(rows) or (platform.has_float64 and not is_quick):
        rows = devices.put(rows, devices.home(rows))
    numbers = rows.size * width + len(models) * (side**2 + (width + rows.size) * model.n_components)
    size = int(np.clip(8 * platform.batched_numbers // numbers, 1, platform.batched_draws // 4))
    size = -(-count // -(-count // size)) if on_device(rows) else 1  # so that the last batch is nearly full
    draws = iter(draws)
    while batch := list(itertools.islice(draws, size)):
        weights = np.array(batch + batch[-1:] * (size - len(batch)), float)
        found = jax.device_get(_refit(model, collect, rows, penalties, weights))
        yield from (jax.tree.map(lambda x, i=i: x[i], found) for i in range(len(batch)))


@formula("model", "collect")
def _refit(model: PenalizedModel, collect: Collect, rows: Rows, penalties: Penalty, weights: Any) -> Any:
    def draw(weights: Any) -> Any:
        seen = rows._replace(weights=weights[0])
        fitted: Any = seen
        if not on_device(seen) and isinstance(model, SpectralModel):  # a third of a draw's rows have no weight
            fitted = seen.take(np.flatnonzero(seen.weights))
        # What does not depend on the penalty, such as the covariance, is computed once for them all.
        if isinstance(model, SpectralModel) and not on_device(seen) and len(penalties.ridge) > 1:
            fitted = joint_of(model, fitted).with_axes()
        return _each(lambda penalty: collect(model, model.components(fitted, penalty), seen, weights[1]), penalties)

    return _each(draw, weights)


def _each(function: Callable[[Any], Any], items: Any) -> Any:
    if on_device(items):
        return jax.vmap(function)(items)
    found = [function(jax.tree.map(lambda x, i=i: x[i], items)) for i in range(len(jax.tree.leaves(items)[0]))]
    return jax.tree.map(lambda *parts: np.stack(parts), *found)
