"""CCA, PLS and generalised CCA of dense or sparse views, without forming their covariances."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca import linalg
from jaxcca._core import blas
from jaxcca._core.arrays import formula, is_traced, namespace, working_dtype
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Pair, Vector
from jaxcca.linear import _canonical as canonical
from jaxcca.linear import _lobpcg as lobpcg
from jaxcca.linear import _passes as passes
from jaxcca.linear._lobpcg import Components, Links, Metric
from jaxcca.linear._passes import Passes
from jaxcca.linear._products import Covariances, Frame, is_sparse
from jaxcca.stats.sums import Blocks, inverse_sqrt
from jaxcca.stats.whitening import NULL, whitener

PAIR: Links = ((0, 1), (1, 0))
MOST_PASSES, USUAL_PASSES = 1000, 30
FEW_COMPONENTS = 32

# Without a ridge, a component can hide in a direction of tiny variance, where no residual shows it. And the passes
# grow as 1 / √ridge. So a view's own covariance is formed and factorised if its columns × √ridge are few.
_WORTH_FACTORING, _MOST_FACTORED = 250, 8192
SMALL_RIDGE = 1e-3  # with less, float32 is too coarse
_TOLERANCE, LOOSEST = 3e-4, 0.1
_MOST_EXPLAINED = 1e3  # times a column's variance, that its mean and Z may add to its square in float32
_OVERHEAD = 3e7  # of a pass, in multiplications
_LEAST_SPARE = 6  # directions beyond the components. The gap to the first one left out sets the pace


def default_tolerance(count: int, has_sparse: bool = True) -> float:
    """Hundreds of components lie too close together to be told apart, and are only used together.

    Dense views could be solved from their moments instead, and the choice should not show in the result.
    """
    if not has_sparse:
        return _TOLERANCE / 3
    return min(_TOLERANCE * max(count / FEW_COMPONENTS, 1) ** 3, LOOSEST)


def cost_of_a_pass(rows: float, columns: float, directions: int) -> float:
    """Of dense views, as the multiplications that a large float64 matrix product could do in that time."""
    return columns * (rows * (directions + 8) + 40 * directions**2) + _OVERHEAD


def cost_of_cross(rows: float, p: float, q: float) -> float:
    """Of forming the cross-covariance of p and q columns, and finding its leading singular vectors."""
    return p * q * (rows / 2 + 2 * min(p, q) + 200)


def default_ridges(widths: Sequence[int], size: float) -> list[float]:
    return [2 * width / size for width in widths]


def with_defaults(ridges: Sequence[float | None], widths: Sequence[int], size: float) -> list[float]:
    """Return the ridges, with the default in place of each None."""
    each = zip(ridges, default_ridges(widths, size), strict=True)
    return [default if ridge is None else ridge for ridge, default in each]


class Variates(NamedTuple):
    """Weights on the scaled columns that give scores of variance 1, each Σᵢⱼ times weights j, and the correlations."""

    weights: list[Dense]
    images: Blocks
    correlations: Vector

    @staticmethod
    @formula("count", "pairs", "has_ridge")
    def of(
        found: Components, covariances: Covariances, count: int, pairs: tuple[Pair, ...], has_ridge: bool
    ) -> "Variates":
        views = range(len(found.weights))
        weights, images = jax.tree.map(lambda x: x[:, :count].astype(float), (found.weights, found.images))
        factors = [inverse_sqrt((weights[i] * images[i][i]).sum(0)) for i in views]
        weights = [w * factor for w, factor in zip(weights, factors, strict=True)]
        images = [[images[i][j] * factors[j] for j in views] for i in views]
        each = [(weights[i] * images[i][j]).sum(0) for i, j in pairs]
        rho = namespace(each).stack(each).mean(0).clip(-1, 1)
        parts, structure = jax.tree.flatten((weights, images))
        deviations = covariances.variances[0] ** 0.5 * covariances.scales[0]
        parts, rho = canonical.arrange(parts, rho, weights[0] * deviations[:, None], has_ridge)
        weights, images = jax.tree.unflatten(structure, parts)
        return Variates(weights, images, rho)


class Problem(NamedTuple):
    """Views that are ready for the iteration, whatever their ridges.

    A ridge is a share of its view's mean variance, once the columns are scaled. Infinity gives PLS.
    """

    passes: Passes
    frame: Frame
    covariances: Covariances
    dtype: Any
    are_sparse: list[bool]

    @classmethod
    def of(cls, rows: Rows, ridges: Sequence[float | None], standardize: bool = True) -> "Problem":
        """Sparse columns are not standardised, which would inflate the rarest ones."""
        scaled = tuple(standardize and not is_sparse(x) for x in rows.views)
        return cls.by_passes(functools.partial(passes.in_memory, rows), rows, Frame.of(rows), ridges, scaled)

    @classmethod
    def by_passes(
        cls,
        passes_of: Callable[[Frame, Any], Passes],
        sample: Rows,
        frame: Frame,
        ridges: Sequence[float | None],
        scaled: tuple[bool, ...],
        centre: bool = True,
    ) -> "Problem":
        """The views that are `scaled` get columns of variance 1, given Z."""
        widest = working_dtype(sample.views) if is_traced(sample) else np.float64

        def in_precision(dtype: Any) -> Problem:
            ways = passes_of(frame, dtype)
            covariances = _with_scales(Covariances.of(ways.first, frame, centre), frame, scaled)
            return cls(ways, frame, covariances, dtype, list(map(is_sparse, sample.views)))

        if is_traced(sample) or any(ridge is not None and ridge < SMALL_RIDGE for ridge in ridges):
            return in_precision(widest)
        quick = in_precision(np.float32)
        return in_precision(widest) if _cancels(quick.covariances) else quick

    @property
    def widths(self) -> list[int]:
        return [len(scale) for scale in self.covariances.scales]

    def on_columns(self, weights: Sequence[Dense]) -> tuple[Dense, ...]:
        """Turn weights on the scaled columns into weights on the user's."""
        return _on_columns(weights, self.covariances.scales, self.frame.per_units)

    def solve(
        self,
        count: int,
        ridges: Sequence[float],
        links: Links = PAIR,
        *,
        tolerance: float,
        most_passes: int = MOST_PASSES,
        start: list[Dense] | None = None,
    ) -> Components:
        """The weights are on the scaled columns. Those of another solution serve as a `start`."""
        size, views = min(count + max(_LEAST_SPARE, count // 16), *self.widths), range(len(ridges))
        numbers = sum(self.widths) * size * (8 + 5 * len(views))
        require_memory(numbers * np.dtype(self.dtype).itemsize, f"{count:,} components", "ask for fewer")
        metrics = [self._metric(view, ridge) for view, ridge in enumerate(ridges)]
        is_direct = start is None and links == PAIR and min(ridges) == np.inf and self._cross_pays(size)
        if is_direct:  # then one pass only checks the solution, and finds the variances of its scores
            start = _singular_vectors(self.covariances.matrix(self.passes.first, 0, 1), size, self.dtype)
        start = start or lobpcg.random_start(metrics, size)
        turns = [tuple(views)] if is_direct or self.passes.is_costly else [(view,) for view in views]
        products = functools.partial(self.covariances.products, self.passes.repeated)
        # Idle threads of BLAS spin, and would slow the sparse products by more than they gain on few components.
        with blas.one_thread if count <= FEW_COMPONENTS else contextlib.nullcontext():
            return lobpcg.solve(
                products, metrics, links, start, count, tolerance=tolerance, most_passes=most_passes, turns=turns
            )

    def _cross_pays(self, size: int) -> bool:
        """Say whether forming the cross-covariance of two dense views costs less than the usual passes."""
        if any(self.are_sparse) or is_traced(self.covariances):
            return False
        rows, (p, q) = float(self.covariances.dof), self.widths
        return cost_of_cross(rows, p, q) < USUAL_PASSES * cost_of_a_pass(rows, p + q, size)

    def _metric(self, view: int, ridge: float) -> Metric:
        width = self.widths[view]
        if width * ridge**0.5 <= _WORTH_FACTORING and width <= _MOST_FACTORED:
            require_memory(48 * width**2, f"the covariance of view {view}", "give it a larger ridge")
            return Metric(
                1.0, ridge, _exact_root(self.covariances.matrix(self.passes.first, view, view), ridge, self.dtype)
            )
        if not ridge:
            raise InputError(
                f"view {view} has {width:,} columns, and with over {_MOST_FACTORED:,} it needs a ridge; "
                "leave out ridge=0, and one is chosen"
            )
        share, ridge = (0.0, 1.0) if ridge == np.inf else (1.0, float(ridge))
        return Metric(share, ridge, _diagonal_root(self.covariances, view, share, ridge, self.dtype))


@formula()
def _on_columns(weights: Sequence[Dense], scales: list[Vector], per_units: list[Any]) -> tuple[Dense, ...]:
    return tuple(w * (scales[view] * per_units[view])[:, None] for view, w in enumerate(weights))


@formula()
def _cancels(covariances: Covariances) -> Any:
    """Say whether so much comes off some column that float32 would lose what is left."""
    each = zip(covariances.explained, covariances.variances, strict=True)
    is_lost = [(explained**2).sum(1) > _MOST_EXPLAINED * rest for explained, rest in each]
    return namespace(is_lost).concatenate(is_lost).any()


@formula("scaled")
def _with_scales(covariances: Covariances, frame: Frame, scaled: tuple[bool, ...]) -> Covariances:
    """Every view gets a mean variance of 1. One that is not `scaled` keeps the proportions of the user's units."""
    xp = namespace(covariances)

    def scale_of(variances: Vector, per_unit: Any, is_scaled: bool) -> Vector:
        if is_scaled:
            return inverse_sqrt(variances)
        units = (variances > 0) * (xp.min(per_unit) / per_unit)
        return units * inverse_sqrt((variances * units**2).mean())

    return covariances._replace(scales=list(map(scale_of, covariances.variances, frame.per_units, scaled)))


@formula("count", "dtype")
def _singular_vectors(cross: Dense, count: int, dtype: Any) -> list[Dense]:
    left, _, right = linalg.leading_svd(cross, count)
    return [left.astype(dtype), right.astype(dtype)]


@formula("view", "dtype")
def _diagonal_root(covariances: Covariances, view: int, share: float, ridge: float, dtype: Any) -> Vector:
    variances = covariances.variances[view] * covariances.scales[view] ** 2
    return ((variances > 0) * inverse_sqrt(share * variances + ridge)).astype(dtype)


@formula("dtype")
def _exact_root(covariance: Dense, ridge: float, dtype: Any) -> Dense:
    """A constant column gets a variance of 1 and then no weight, so that the quick factorisation can serve."""
    xp, is_live = namespace(covariance), covariance.diagonal() > 0
    ridged = covariance + xp.diag(xp.where(is_live, ridge, 1))
    scale = inverse_sqrt(ridged.diagonal())
    null = max(NULL, 100 * float(np.finfo(covariance.dtype).eps))
    return ((scale * is_live)[:, None] * whitener(scale[:, None] * ridged * scale, null=null).matrix).astype(dtype)
