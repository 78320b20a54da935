"""Sparse CCA: weights with an L1 bound."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.batch import Matrix, Rows
from jaxcca._core.errors import InputError, require_range, warn
from jaxcca._core.model import register
from jaxcca._formulas import canonical
from jaxcca._formulas.affine import Affine
from jaxcca._formulas.moments import center, column_means, correlation, covariance, nonzero, standardizer, weighted
from jaxcca._runtime.arrays import formula, namespace
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear.pls import PLS

_MOST_STEPS = 1000


@register("sparse-cca", "Sparse CCA: an L1 bound leaves a few columns in each component")
class SparseCCA(LinearModel):
    """Maximise cov(Xa, Yb) for |a|₂ = 1 and |a|₁ ≤ bound × √columns, and b likewise, on standardised columns.

    This is the penalised matrix decomposition of Witten, Tibshirani and Hastie (2009), started from PLS.

    Args:
        n_components: They are found one at a time.
        bound: From 0 to 1, or a pair for the two views. Roughly its square is the share of columns kept.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.SparseCCA(n_components=1, bound=0.3), (left, right))
    >>> int((fitted.weights(view=0) != 0).sum()) < 8
    True
    """

    bound: float | tuple[float, float] = 0.3

    def validate(self) -> None:
        super().validate()
        if np.shape(self.bound) not in ((), (2,)):
            raise InputError(f"bound={self.bound!r} is not valid; give one number, or one for each view")
        for bound in np.atleast_1d(self.bound).tolist():
            require_range("bound", bound, 0, 1 + 1e-12)

    def solve(self, rows: Rows) -> Solution:
        start = PLS(self.n_components).solve(rows)
        scalers = jax.device_get([_scaler(view, rows.weights) for view in rows.views])
        standard = rows._replace(
            views=tuple(
                x.astype(float) if sparse.issparse(x) else own(x) for own, x in zip(scalers, rows.views, strict=True)
            )
        )
        to_x, to_y = _cross_covariance(standard)
        limits = np.maximum(1, np.multiply(self.bound, np.sqrt([x.shape[1] for x in rows.views])))
        starts = start.projections[1].weights / nonzero(scalers[1].weights)[:, None]
        starts = starts / np.linalg.norm(starts, axis=0)
        starts = starts[:, np.argsort(-np.linalg.norm(to_x(starts), axis=0), kind="stable")]

        a, b = (np.zeros((self.n_components, x.shape[1])) for x in rows.views)
        strengths, unsettled = np.zeros(self.n_components), 0
        for k, v in enumerate(starts.T):
            for _ in range(_MOST_STEPS):
                # The earlier components are taken off the cross-covariance.
                u = _within(to_x(v) - (strengths * (b @ v))[:k] @ a[:k], limits[0])
                pull = to_y(u) - (strengths * (a @ u))[:k] @ b[:k]
                v, before = _within(pull, limits[1]), strengths[k]
                strengths[k] = pull @ v
                if strengths[k] - before <= 1e-6 * before:
                    break
            else:
                unsettled += 1
            a[k], b[k] = u, v
        if unsettled:
            warn(f"{unsettled} component(s) had not settled after {_MOST_STEPS} steps; they are weak, so ask for fewer")

        weights, rho, structure = jax.device_get(_describe(standard, [a.T, b.T]))
        projections = tuple(map(Affine.then, scalers, weights))
        return Solution(projections, rho, start.ranks, structure=start.structure and structure)


def _scaler(x: Matrix, weights: Any) -> Affine:
    """A sparse view is only centred, as elsewhere, and even that only through its scores."""
    return Affine(column_means(x, weights), np.ones(x.shape[1])) if sparse.issparse(x) else standardizer(x, weights)


def _cross_covariance(rows: Rows) -> tuple[Callable[[np.ndarray], np.ndarray], ...]:
    """Products with Σ_xy and with Σ_yx, up to a factor. The matrix is formed only if it is smaller than the rows."""
    p, q = (x.shape[1] for x in rows.views)
    if not any(map(sparse.issparse, rows.views)) and p * q <= rows.size * (p + q):
        cross = np.asarray(_covariance(rows.views[0], rows.views[1], rows.weights))
        return cross.__matmul__, cross.T.__matmul__
    x, y = jax.device_get(rows.views)

    def product(first: Matrix, second: Matrix, v: np.ndarray) -> np.ndarray:
        scores = center((second @ v).reshape(rows.size, -1), rows.weights)[1]
        return (first.T @ weighted(scores, rows.weights)).reshape(-1, *v.shape[1:])

    return lambda v: product(x, y, v), lambda u: product(y, x, u)


@formula()
def _covariance(x: Matrix, scores: Any, weights: Any) -> Any:
    return covariance(scores, x, weights).T


@formula()
def _describe(rows: Rows, weights: list[Any]) -> tuple[list[Any], Any, dict[str, Any]]:
    """Weights for scores of variance 1 and positive correlation, those correlations, and the loadings."""
    f, g = (x @ w for x, w in zip(rows.views, weights, strict=True))
    rho = correlation(f, g, rows.weights)
    a, b = (w * standardizer(scores, rows.weights).weights for w, scores in zip(weights, (f, g), strict=True))
    weights, rho = canonical.arrange([a, namespace(rho).where(rho < 0, -b, b)], abs(rho), a)
    scores, structure = [center(x @ w, rows.weights)[1] for x, w in zip(rows.views, weights, strict=True)], {}
    for i, x in enumerate(rows.views):
        structure[f"{i}/standardized"] = weights[i]
        for kind, own in (("loadings", scores[i]), ("cross_loadings", scores[1 - i])):
            structure[f"{i}/{kind}"] = _covariance(x, own, rows.weights)
    return weights, rho, structure


def _within(pull: np.ndarray, limit: float) -> np.ndarray:
    """The unit vector nearest in direction to `pull` whose L1 norm is at most `limit`: a soft threshold."""
    size = np.abs(pull)
    low, high, kept = 0.0, size.max(), size
    if size.sum() > limit * np.linalg.norm(size):
        kept = 1.0 * (np.arange(len(size)) == size.argmax())
        for _ in range(40):
            trial = np.maximum(size - (middle := (low + high) / 2), 0)
            if trial.sum() > limit * np.linalg.norm(trial):
                low = middle
            else:
                high, kept = middle, trial
    return np.sign(pull) * kept / (np.linalg.norm(kept) or 1)
