"""Measures of similarity that fit a map between two layers: SVCCA, PWCCA and Procrustes.

`svcca` and `pwcca` are the published measures, which fit and score on the same examples, and so need many. The held-out
forms serve `similarity`. In those, each half of the examples judges the map that the other half gives.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca import linalg, linear
from jaxcca._core.arrays import pure
from jaxcca._core.blocks import one_thread_a_task
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Pair
from jaxcca.metrics.layers import Layers, centred_pair, require_examples
from jaxcca.metrics.products import LayerProducts, LayerScales
from jaxcca.stats.covariances import inverse_sqrt, nonzero
from jaxcca.stats.whitening import NULL

_EXAMPLES_A_UNIT = 10  # With fewer, unrelated layers have a mean canonical correlation of over 0.27.
_SVCCA_VARIANCE = 0.99  # the share of a layer that SVCCA's authors keep
_LEAST_SINGULAR_VALUE = 1e-5  # of the largest. In float32 a smaller one is rounding error.
_ROWS_A_COMPONENT = 2  # With fewer, any two layers would have canonical correlations of 1.


@pure(offset_free=("x", "y"))
def svcca(x: Any, y: Any, variance: Any = 0.99) -> Array:
    """Return the singular vector CCA of two layers (Raghu, Gilmer, Yosinski and Sohl-Dickstein 2017).

    It works under jit, vmap and grad.

    Args:
        x: One layer's activations, with a row for each example. Further axes are flattened.
        y: Another's, on the same examples. There must be ten examples for each unit; with fewer, use `similarity`.
        variance: Each layer keeps the leading principal components that explain this share of its variance.

    Returns:
        The mean canonical correlation of what is kept, from 0 to 1.
    """

    def leading_scores(layer: Array) -> Array:
        _, values, axes = linalg.svd(layer)
        squares = values**2
        is_needed = jnp.cumsum(squares) - squares < variance * squares.sum()
        is_resolved = values > _LEAST_SINGULAR_VALUE * values[0]
        return layer @ axes * (is_needed & is_resolved)  # Traced code must keep its shapes, so the rest become 0.

    x, y = centred_pair(x, y)
    _require_many_examples("SVCCA", x, y)
    solution = linear.cca(leading_scores(x), leading_scores(y), min(x.shape[1], y.shape[1]))
    return solution.correlations.sum() / nonzero(solution.ranks.min())


@pure(offset_free=("x", "y"))
def pwcca(x: Any, y: Any) -> Array:
    """Return the projection-weighted CCA of two layers (Morcos, Raghu and Bengio 2018).

    It works under jit, vmap and grad.

    Args:
        x: One layer's activations, with a row for each example. Further axes are flattened.
        y: Another's, on the same examples. There must be ten examples for each unit; with fewer, use `similarity`.

    Returns:
        The mean canonical correlation, each weighted by Σ |<score, unit>| over the units of the narrower layer, or of
        x if they are equally wide.
    """
    x, y = centred_pair(x, y)
    _require_many_examples("PWCCA", x, y)
    if x.shape[1] > y.shape[1]:
        x, y = y, x
    solution = linear.cca(x, y, x.shape[1])
    weights = abs(x.T @ (x @ solution.x_weights)).sum(0)
    return weights @ solution.correlations / nonzero(weights.sum())


def _require_many_examples(name: str, x: Array, y: Array) -> None:
    """Stop if chance alone would make the measure high, or if it would not fit in memory."""
    units = max(x.shape[1], y.shape[1])
    if len(x) < _EXAMPLES_A_UNIT * units:
        raise InputError(
            f"{name} of {units} units on {len(x)} examples is high whatever they are; use {_EXAMPLES_A_UNIT} examples "
            f'a unit, or score held-out ones with metrics.similarity([x], [y], method="{name.lower()}")'
        )
    require_memory(24 * units * (len(x) + units), f"{name} of {units:,} units", "reduce them first, or use cka")


class _Components(NamedTuple):
    """A layer's principal components, fitted on one half of the examples."""

    axes: np.ndarray  # units × components
    deviations: np.ndarray  # in the fitted half
    held_covariance: np.ndarray  # in the other half


# A measure takes two layers' components, and their cross-covariance in the fitted half and in the other.
_Measure = Callable[[_Components, _Components, np.ndarray, np.ndarray], float]


def held_out_svcca(layers: Layers) -> np.ndarray:
    """Return the mean held-out canonical correlation of the leading components of each pair of layers."""

    def mean_correlation(x: _Components, y: _Components, fitted: np.ndarray, held: np.ndarray) -> float:
        correlations, _ = _held_out_cca(x, y, fitted, held)
        return correlations.mean()

    return _cross_fitted(layers, mean_correlation, _SVCCA_VARIANCE, _ROWS_A_COMPONENT)


def held_out_pwcca(layers: Layers) -> np.ndarray:
    """Return the mean held-out canonical correlation of each pair of layers, weighted as in `pwcca`."""

    def weighted_mean(x: _Components, y: _Components, fitted: np.ndarray, held: np.ndarray) -> float:
        if len(x.axes) > len(y.axes):  # The authors weigh by the narrower layer.
            return weighted_mean(y, x, fitted.T, held.T)
        correlations, white_weights = _held_out_cca(x, y, fitted, held)
        covariances_with_units = x.axes * x.deviations @ white_weights
        weights = abs(covariances_with_units).sum(0)
        return weights @ correlations / weights.sum()

    return _cross_fitted(layers, weighted_mean, np.inf, _ROWS_A_COMPONENT)


def held_out_procrustes(layers: Layers) -> np.ndarray:
    """Return the held-out cosine between each pair of layers, once one is rotated to match the other."""

    def cosine(x: _Components, y: _Components, fitted: np.ndarray, held: np.ndarray) -> float:
        u, _, v = linalg.leading_svd(fitted, min(fitted.shape))
        lengths = np.sqrt(np.trace(x.held_covariance) * np.trace(y.held_covariance))
        return np.vdot(u, held @ v) / nonzero(lengths)

    return _cross_fitted(layers, cosine, np.inf, rows_a_component=1)


def _held_out_cca(
    x: _Components, y: _Components, fitted: np.ndarray, held: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit CCA on one half. Return its correlations in the other half, and its weights on x's white components."""
    u, _, v = linalg.leading_svd(fitted / x.deviations[:, None] / y.deviations, min(fitted.shape))
    x_weights = u / x.deviations[:, None]
    y_weights = v / y.deviations[:, None]
    x_variances = (x_weights * (x.held_covariance @ x_weights)).sum(0)
    y_variances = (y_weights * (y.held_covariance @ y_weights)).sum(0)
    covariances = (x_weights * (held @ y_weights)).sum(0)
    return covariances * inverse_sqrt(x_variances * y_variances, NULL), u


def _cross_fitted(layers: Layers, measure: _Measure, variance: float, rows_a_component: int) -> np.ndarray:
    """Return the measure of each pair of layers, averaged over the two choices of the half to fit.

    A layer keeps the components that explain the share `variance` of it, but no more than its rows can support.
    """

    def of_pair(components: list[_Components], fitted: LayerProducts, held: LayerProducts, pair: Pair) -> float:
        x, y = (components[layer] for layer in pair)
        if not len(x.deviations) or not len(y.deviations):  # A constant layer is like no other.
            return 0.0
        fitted_cross = x.axes.T @ fitted.covariance(*pair) @ y.axes
        held_cross = x.axes.T @ held.covariance(*pair) @ y.axes
        return measure(x, y, fitted_cross, held_cross)

    first, second = _halves(layers)
    pairs = list(itertools.product(layers.rows, layers.columns))
    scores = []
    for fitted, held in ((first, second), (second, first)):
        most = fitted.count // rows_a_component
        components = [_components(fitted, held, layer, variance, most) for layer in range(len(layers.widths))]
        with one_thread_a_task(len(pairs) > 1) as run:
            scores.append(list(run(functools.partial(of_pair, components, fitted, held), pairs)))
    return np.mean(scores, axis=0).reshape(len(layers.rows), len(layers.columns)).clip(-1, 1)


def _halves(layers: Layers) -> list[LayerProducts]:
    """Return the products of each half of the examples."""
    halves = [LayerProducts(layers, np.float64, sets=2) for _ in range(2)]
    rng = np.random.default_rng(0)
    scales = None
    for chunk in layers.chunks():
        chunk = [np.asarray(x) for x in chunk]
        if scales is None:
            scales = LayerScales(chunk)
        # Of each two rows in turn, one goes to either half. A coin decides, since the rows may alternate in kind.
        size = len(chunk[0])
        coins = rng.integers(2, size=size).repeat(2)[:size]
        sides = (coins + np.arange(size)) % 2
        for side, half in enumerate(halves):
            half.add(scales.side_by_side([x[sides == side] for x in chunk], layers.spans, float))
    require_examples(sum(half.count for half in halves))
    return halves


def _components(fitted: LayerProducts, held: LayerProducts, layer: int, variance: float, most: int) -> _Components:
    """Return at most `most` principal components of a layer: the fewest that explain the share `variance` of it."""
    variances, axes = linalg.descending_eigh(fitted.covariance(layer, layer))
    is_resolved = variances > NULL * max(variances[0], NULL)
    is_needed = (np.cumsum(variances) - variances) / nonzero(variances.sum()) < variance
    count = min(most, np.count_nonzero(is_resolved & is_needed))
    axes = np.ascontiguousarray(axes[:, :count])
    return _Components(axes, np.sqrt(variances[:count]), axes.T @ held.covariance(layer, layer) @ axes)
