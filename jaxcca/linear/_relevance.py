"""Bayesian partial CCA as Mukuta and Harada (2014, section 4.1) have it, from the data's correlation matrix alone.

A view is [Z, t] Wᵀ + noise. Its noise precision has a Wishart prior, and each column of its W a Gaussian prior with a
precision α of its own. The posterior factorises over t, the noise, α and the rows of W.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from jaxcca._core.batch import Rows
from jaxcca.linear._base import Solution
from jaxcca.linear._joint import Joint
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.sums import nonzero

_VAGUE, _MOST_STEPS, _TOLERANCE = 1e-14, 1000, 1e-6
_FLOOR = 1e-6  # of a column's noise variance, for one that repeats another


class View(NamedTuple):
    """Posterior means, and what the variance of W adds to WᵀW and to Wᵀ noise W."""

    w: np.ndarray
    noise: np.ndarray
    alpha: np.ndarray
    spread: Any = 0.0
    weighted_spread: Any = 0.0


def solve(rows: Rows, joint: Joint, start: Solution, n: int) -> tuple[Solution, np.ndarray]:
    """From maximum likelihood. Each score is along the mean of t given its view and Z; and the factor that gives it."""
    scatter, joint = Scatter.of(rows), jax.device_get(joint)
    _, scale, data = jax.device_get(scatter.standardized())
    spans = [np.array(own)[scale[own] > 0] for own in (*scatter.columns.views, scatter.columns.given)]
    places = [own - first.start for own, first in zip(spans, scatter.columns.views, strict=False)]
    first = [own.weights[i] / scale[span, None] for own, i, span in zip(start.projections, places, spans, strict=False)]
    views = posterior(data, spans, first, np.clip(start.correlations, 0, 0.999), n)

    # The directions in which both views have loadings left, as weights on the joint's coordinates.
    loadings = [own.w[:, len(spans[2]) :] for own in views]
    roots = [np.linalg.cholesky(w @ w.T + np.linalg.inv(own.noise)) for w, own in zip(loadings, views, strict=True)]
    a, b = map(np.linalg.solve, roots, loadings)
    u, rho, vt = np.linalg.svd(a @ b.T, full_matrices=False)
    count, weights = int((rho[: a.shape[1]] > 0.01 * start.correlations[: len(rho)]).sum()), []
    if not count:
        return start, np.zeros((2, 0))
    for root, own, i, span, basis in zip(roots, (u, vt.T), places, spans, joint.bases, strict=False):
        weights.append(np.zeros((len(basis.mean), count)))
        weights[-1][i] = np.linalg.solve(root.T, own[:, :count]) * (scale[span] / nonzero(basis.weights[i]))[:, None]
    found = joint.solution(weights, start.ranks or (), [(0, 1)], ridge=1)  # in the model's order
    return found, np.sqrt([rho[:count]] * 2)


def posterior(data: np.ndarray, spans: list[np.ndarray], weights: list[np.ndarray], rho: Any, n: int) -> list[View]:
    """Coordinate ascent. `spans` are the views' and Z's columns in `data`, and `weights` give canonical scores."""
    *columns, z = spans
    views, t = [], slice(len(z), None)
    for own, canonical in zip(columns, weights, strict=True):
        slopes = np.linalg.lstsq(data[np.ix_(z, z)], data[np.ix_(z, own)], 1e-9)[0].T
        rest = data[np.ix_(own, own)] - slopes @ data[np.ix_(z, own)]
        w = np.hstack([slopes, rest @ canonical * np.sqrt(rho)])
        noise = np.linalg.inv(rest - w[:, t] @ w[:, t].T + _FLOOR * np.eye(len(own)))
        views.append(View(w, noise, len(own) / (np.square(w).sum(0) + 1e-9)))
    for _ in range(_MOST_STEPS):
        both: Any = sum(own.w.T @ own.noise @ own.w + own.weighted_spread for own in views)
        covariance = np.linalg.inv(np.eye(len(rho)) + both[t, t])  # of t
        gain = np.zeros((len(data), len(both)))  # from a row to the mean of [Z, t]
        gain[z] = np.hstack([np.eye(len(z)), -both[: len(z), t] @ covariance])
        for own, view in zip(columns, views, strict=True):
            gain[own, t] = view.noise @ view.w[:, t] @ covariance
        square = gain.T @ (cross := data @ gain)
        square[t, t] += covariance
        turn = scipy.linalg.block_diag(np.eye(len(z)), _rotation(square[t, t], views, t, n))
        views, back = [_turned(own, turn) for own in views], np.linalg.inv(turn)
        cross, square, before = cross @ back.T, back @ square @ back.T, views
        views = [
            _updated(v, data[np.ix_(own, own)], cross[own], square, n) for own, v in zip(columns, views, strict=True)
        ]
        old, new = (a.w[:, t] @ b.w[:, t].T for a, b in (before, views))
        if np.abs(new - old).max() < _TOLERANCE * max(np.abs(new).max(), 1e-6):
            break
    return views


def _updated(view: View, own: np.ndarray, cross: np.ndarray, square: np.ndarray, n: int) -> View:
    """W, then α, then the noise. The authors sweep over the rows of W; this solves for where those sweeps end."""
    scale, diagonal = view.alpha**-0.5, view.noise.diagonal()[:, None]
    values, basis = np.linalg.eigh(n * scale[:, None] * square * scale)
    values, basis = values.clip(0), scale[:, None] * basis  # it makes α the identity, and the square diagonal
    precisions, axes = np.linalg.eigh(view.noise)
    w = axes @ (n * precisions[:, None] * (axes.T @ cross @ basis) / (1 + np.outer(precisions, values))) @ basis.T
    variances = 1 / (1 + diagonal * values)  # of each row of W, in that basis
    residual = own - w @ cross.T - cross @ w.T + w @ square @ w.T + np.diag(variances @ values / n + _FLOOR)
    noise = (len(w) + n) / n * np.linalg.inv(residual)
    spreads = (basis * each @ basis.T for each in (variances.sum(0), noise.diagonal() @ variances))
    return _turned(View(w, noise, view.alpha, *spreads), np.eye(len(square)))


def _turned(view: View, turn: np.ndarray) -> View:
    """With the α that is best for W times `turn`."""
    if np.isscalar(view.spread):
        return view
    w, spread, weighted = view.w @ turn, turn.T @ view.spread @ turn, turn.T @ view.weighted_spread @ turn
    alpha = (_VAGUE + len(w) / 2) / (_VAGUE + (np.square(w).sum(0) + spread.diagonal()) / 2)
    return View(w, view.noise, alpha, spread, weighted)


def _rotation(square: np.ndarray, views: list[View], t: slice, n: int) -> np.ndarray:
    """The R that raises the bound when W becomes WR and t becomes R⁻¹t, a move that the other steps make slowly."""
    if np.isscalar(views[0].spread):
        return np.eye(len(square))
    grams, sizes = [(own.w.T @ own.w + own.spread)[t, t] for own in views], [len(own.w) / n for own in views]

    def cost(flat: np.ndarray) -> tuple[float, np.ndarray]:
        inverse = np.linalg.inv(turn := flat.reshape(square.shape))
        turned = inverse @ square @ inverse.T
        value = np.trace(turned) / 2 + (1 - sum(sizes)) * np.linalg.slogdet(turn)[1]
        slope = (1 - sum(sizes)) * inverse.T - inverse.T @ turned
        for size, gram in zip(sizes, grams, strict=True):
            lengths = (turn * (product := gram @ turn)).sum(0)
            value, slope = value + size / 2 * np.log(lengths).sum(), slope + size * product / lengths
        return value, slope.ravel()

    found = scipy.optimize.minimize(
        cost, np.eye(len(square)).ravel(), jac=True, method="L-BFGS-B", options={"maxiter": 10}
    )
    return found.x.reshape(square.shape)
