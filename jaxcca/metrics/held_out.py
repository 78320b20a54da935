"""Measures that fit a map between two layers. Each half of the examples judges the map that the other half gives."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxcca import linalg
from jaxcca._core.blas import one_thread_a_task
from jaxcca._core.types import Pair
from jaxcca.metrics.layers import Layers, require_examples
from jaxcca.metrics.products import Products, Units
from jaxcca.stats.sums import inverse_sqrt, nonzero
from jaxcca.stats.whitening import NULL

_VARIANCE = 0.99  # the share of a layer that SVCCA keeps


class Axes(NamedTuple):
    """A layer's principal components in the half that is fitted."""

    directions: np.ndarray
    deviations: np.ndarray
    held: np.ndarray  # their covariance in the other half


Measure = Callable[[Axes, Axes, np.ndarray, np.ndarray], float]  # with their cross-covariance in each half


def svcca(layers: Layers) -> np.ndarray:
    def mean(x: Axes, y: Axes, seen: np.ndarray, held: np.ndarray) -> float:
        return _correlations(x, y, seen, held)[0].mean()

    return _crossed(layers, mean, _VARIANCE, rows_each=2)


def pwcca(layers: Layers) -> np.ndarray:
    def weighted_mean(x: Axes, y: Axes, seen: np.ndarray, held: np.ndarray) -> float:
        if len(x.directions) > len(y.directions):  # the authors weigh by the narrower layer
            x, y, seen, held = y, x, seen.T, held.T
        rho, white_weights = _correlations(x, y, seen, held)
        weights = abs(x.directions * x.deviations @ white_weights).sum(0)  # each score's covariances with the units
        return weights @ rho / weights.sum()

    return _crossed(layers, weighted_mean, rows_each=2)


def procrustes(layers: Layers) -> np.ndarray:
    def cosine(x: Axes, y: Axes, seen: np.ndarray, held: np.ndarray) -> float:
        u, _, v = linalg.leading_svd(seen, min(seen.shape))
        return np.vdot(u, held @ v) / nonzero(np.sqrt(np.trace(x.held) * np.trace(y.held)))

    return _crossed(layers, cosine)


def _correlations(x: Axes, y: Axes, seen: np.ndarray, held: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    u, _, v = linalg.leading_svd(seen / x.deviations[:, None] / y.deviations, min(seen.shape))
    a, b = u / x.deviations[:, None], v / y.deviations[:, None]
    variances = (a * (x.held @ a)).sum(0) * (b * (y.held @ b)).sum(0)
    return (a * (held @ b)).sum(0) * inverse_sqrt(variances, NULL), u


def _crossed(layers: Layers, measure: Measure, variance: float = np.inf, rows_each: int = 1) -> np.ndarray:
    """A layer keeps the components that explain this share of its `variance`, and at most one for `rows_each` rows."""
    halves = _halves(layers)
    result = np.zeros((len(layers.rows), len(layers.columns)))
    for seen, held in (halves, halves[::-1]):
        axes = [_axes(seen, held, layer, variance, seen.count // rows_each) for layer in range(len(layers.widths))]

        def of_pair(pair: Pair, axes: list[Axes] = axes, both: tuple[Products, ...] = (seen, held)) -> float:
            x, y = (axes[layer] for layer in pair)
            if not len(x.deviations) or not len(y.deviations):
                return 0.0
            return measure(x, y, *(x.directions.T @ half.covariance(*pair) @ y.directions for half in both))

        with one_thread_a_task(result.size > 1) as run:
            result += np.reshape(list(run(of_pair, itertools.product(layers.rows, layers.columns))), result.shape) / 2
    return result.clip(-1, 1)


def _halves(layers: Layers) -> tuple[Products, ...]:
    """Of each two rows in turn, one goes to either half. A coin decides, since the rows may alternate in kind."""
    halves, units, rng = (Products(layers, 16), Products(layers, 16)), None, np.random.default_rng(0)
    for chunk in layers.chunks():
        chunk, size = [np.asarray(x) for x in chunk], len(chunk[0])
        units, sides = units or Units(chunk), (rng.integers(2, size=size).repeat(2)[:size] + np.arange(size)) % 2
        for side, half in enumerate(halves):
            half.add(units.side_by_side([x[sides == side] for x in chunk], layers.spans, float))
    require_examples(sum(half.count for half in halves))
    return halves


def _axes(seen: Products, held: Products, layer: int, variance: float, most: int) -> Axes:
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(seen.covariance(layer, layer)))
    before = np.cumsum(values) - values
    count = min(most, ((values > NULL * max(values[0], NULL)) & (before / nonzero(values.sum()) < variance)).sum())
    directions = np.ascontiguousarray(vectors[:, :count])
    return Axes(directions, np.sqrt(values[:count]), directions.T @ held.covariance(layer, layer) @ directions)
