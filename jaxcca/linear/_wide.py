"""CCA, PLS and generalised CCA of dense or sparse views, without forming their covariances.

A `Problem` holds the views, ready for the iteration of `_lobpcg.py`. `affordable_passes` says whether that beats the
exact solution, and `solve_by_passes` turns its components into a checked `Solution`.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxcca import linalg
from jaxcca._core.arrays import formula, is_traced, namespace, working_dtype
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import one_blas_thread
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Pair, Vector
from jaxcca.linalg import Affine
from jaxcca.linear import _lobpcg as lobpcg
from jaxcca.linear._lobpcg import Components, Metric
from jaxcca.linear._products import Covariances, Frame, Passes, in_memory, is_sparse
from jaxcca.linear._solution import PAIR, Links, ScoreMoments, Solution, Structure, Variates, Weights
from jaxcca.stats.covariances import inverse_sqrt, nonzero
from jaxcca.stats.scatter import fits_in_memory
from jaxcca.stats.whitening import NULL, whitener

MOST_PASSES = 1000  # a problem that needs more is too badly conditioned to be worth waiting for
FEW_COMPONENTS = 32  # up to this many are read one by one. More are only used together, as for search
SMALL_RIDGE = 1e-3  # with less, float32 is too coarse
LOOSEST_TOLERANCE = 0.1  # for the last of hundreds of components
_TOLERANCE = 3e-4  # for a residual as a share of its eigenvalue. The correlations are then right to about 1e-4
_USUAL_PASSES = 30
_PASSES_TO_SET_UP = 5  # what copying the rows and checking a solution cost
_OVERHEAD = 3e7  # of a pass, in multiplications
_LEAST_SPARE = 6  # directions beyond the components. The gap to the first one left out sets the pace
_COMPONENTS_FOR_A_SPARE = 16  # many components lie closer together, and need more spare directions
_MOST_EXPLAINED = 1e3  # times a column's variance, that its mean and Z may add to its square in float32
_FAINT = 1e-3  # of the first eigenvalue. The moments resolve a weaker component better than the passes do
_NOTHING_SHARED = 1e-4  # of the first eigenvalue. A weaker component is rounding error
_FACTORING_BYTES = 48  # for each entry of a covariance, with the copies that factorising makes
_ROUNDINGS = 100  # times the precision: a direction with less of a unit variance than that is noise

# Without a ridge, a component can hide in a direction of tiny variance, where no residual shows it. And the passes
# grow as 1 / √ridge. So a view's own covariance is formed and factorised if its columns × √ridge are few.
_WORTH_FACTORING = 250
_MOST_FACTORED = 8192  # columns


def default_tolerance(count: int, has_sparse: bool = True) -> float:
    """Return the tolerance for this many components. Hundreds lie too close together to be told apart."""
    if not has_sparse:  # these could be solved from their moments instead, and the choice should not show
        return _TOLERANCE / 3
    return min(_TOLERANCE * max(count / FEW_COMPONENTS, 1) ** 3, LOOSEST_TOLERANCE)


def default_ridges(widths: Sequence[int], size: float) -> list[float]:
    """Return the ridge of each view, for views of these widths and `size` rows."""
    return [2 * width / size for width in widths]


def with_default_ridges(ridges: Sequence[float | None], widths: Sequence[int], size: float) -> list[float]:
    """Return the ridges, with the default in place of each None."""
    defaults = default_ridges(widths, size)
    return [default if ridge is None else ridge for ridge, default in zip(ridges, defaults, strict=True)]


# Costs count the multiplications that a large float64 matrix product could do in the same time. The factors for
# factorisations and copies are rough.


def _cost_of_a_pass(rows: float, columns: float, directions: int) -> float:
    """Return the cost of one pass over dense views, and of the work within the bases after it."""
    return columns * (rows * (directions + 8) + 40 * directions**2) + _OVERHEAD


def _cost_of_cross(rows: float, p: float, q: float) -> float:
    """Return the cost of forming the cross-covariance of p and q columns, and finding its leading singular vectors."""
    return p * q * (rows / 2 + 2 * min(p, q) + 200)


def _cost_of_moments(rows: int, widths: Vector) -> float:
    """Return the cost of the exact solution. A view with more columns than rows enters in its dual form."""
    wide = widths[widths > rows]
    sides = widths.clip(max=rows)
    dual_forms = (rows**2 * (wide / 2 + 2 * rows) + 200 * rows * wide).sum()
    products = rows * sides.sum() ** 2 / 2
    factorisations = 2 * (sides**3).sum() + 400 * sides.sum() ** 2
    return float(dual_forms + products + factorisations)


def affordable_passes(rows: Batch, count: int, is_pls: bool) -> int:
    """Return how many passes over dense views cost as much as their moments, or 0 if so few seldom suffice."""
    widths = np.array([x.shape[1] for x in rows.views], float)
    if not fits_in_memory(widths.clip(max=rows.size).sum()):
        return MOST_PASSES
    moments = _cost_of_moments(rows.size, widths)
    one_pass = _cost_of_a_pass(rows.size, widths.sum(), count + _LEAST_SPARE)
    passes = min(int(moments / one_pass), MOST_PASSES - 1)
    plenty = 3 * _USUAL_PASSES
    # PLS can start from its cross-covariance, which is only a part of the moments. It then needs one pass.
    if is_pls and _cost_of_cross(rows.size, *widths) + _PASSES_TO_SET_UP * one_pass < moments:
        return max(passes, plenty)
    needed = _USUAL_PASSES if is_pls else plenty
    return passes if passes >= needed else 0


class Problem(NamedTuple):
    """Views that are ready for the iteration, whatever their ridges.

    A ridge is a share of its view's mean variance, once the columns are scaled. Infinity gives PLS.

    Attributes:
        passes: The ways to read the rows.
        frame: The origin and units in which those give them.
        covariances: What the first pass found, and the scale of each column.
        dtype: The precision of the passes.
        are_sparse: Whether each view is.
    """

    passes: Passes
    frame: Frame
    covariances: Covariances
    dtype: Any
    are_sparse: list[bool]

    @classmethod
    def of(cls, rows: Batch, ridges: Sequence[float | None], standardize: bool = True) -> "Problem":
        """Set up rows that are in memory. Sparse columns are not standardised, which would inflate the rarest ones."""
        scaled = tuple(standardize and not is_sparse(x) for x in rows.views)
        return cls.by_passes(functools.partial(in_memory, rows), rows, Frame.of(rows), ridges, scaled)

    @classmethod
    def by_passes(
        cls,
        passes_of: Callable[[Frame, DTypeLike], Passes],
        sample: Batch,
        frame: Frame,
        ridges: Sequence[float | None],
        scaled: tuple[bool, ...],
        centre: bool = True,
    ) -> "Problem":
        """Set up any rows, in float32 where that suffices. The views that are `scaled` get columns of variance 1."""

        def in_precision(dtype: DTypeLike) -> Problem:
            passes = passes_of(frame, dtype)
            covariances = _with_scales(Covariances.of(passes.first, frame, centre), frame, scaled)
            return cls(passes, frame, covariances, dtype, list(map(is_sparse, sample.views)))

        if is_traced(sample):
            return in_precision(working_dtype(sample.views))
        if any(ridge is not None and ridge < SMALL_RIDGE for ridge in ridges):
            return in_precision(np.float64)
        quick = in_precision(np.float32)
        return in_precision(np.float64) if _cancels(quick.covariances) else quick

    @property
    def widths(self) -> list[int]:
        return [len(scale) for scale in self.covariances.scales]

    def on_columns(self, weights: Sequence[Weights]) -> tuple[Weights, ...]:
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
        start: list[Weights] | None = None,
    ) -> Components:
        """Iterate, and check nothing. The weights are on the scaled columns, and may `start` a like problem."""
        views = range(len(ridges))
        size = min(count + max(_LEAST_SPARE, count // _COMPONENTS_FOR_A_SPARE), *self.widths)
        copies = 8 + 5 * len(views)  # of the weights, in the bases, their images and the work on those
        n_bytes = sum(self.widths) * size * copies * np.dtype(self.dtype).itemsize
        require_memory(n_bytes, f"{count:,} components", "ask for fewer")

        metrics = [self._metric(view, ridges[view]) for view in views]
        turns = [tuple(views)] if self.passes.is_costly else [(view,) for view in views]
        if start is None and links == PAIR and min(ridges) == np.inf and self._cross_pays(size):
            # This start is exact. One pass only checks it, and finds the variances of its scores.
            start = _singular_vectors(self.covariances.matrix(self.passes.first, 0, 1), size, self.dtype)
            turns = [tuple(views)]
        if start is None:
            start = lobpcg.random_start(metrics, size)
        products = functools.partial(self.covariances.products, self.passes.repeated)
        # Idle threads of BLAS spin, and would slow the sparse products by more than they gain on few components.
        with one_blas_thread if count <= FEW_COMPONENTS else contextlib.nullcontext():
            return lobpcg.solve(
                products, metrics, links, start, count, tolerance=tolerance, most_passes=most_passes, turns=turns
            )

    def _cross_pays(self, size: int) -> bool:
        """Say whether forming the cross-covariance of two dense views costs less than the usual passes."""
        if any(self.are_sparse) or is_traced(self.covariances):
            return False
        rows = float(self.covariances.dof)
        return _cost_of_cross(rows, *self.widths) < _USUAL_PASSES * _cost_of_a_pass(rows, sum(self.widths), size)

    def _metric(self, view: int, ridge: float) -> Metric:
        """Return a view's metric, preconditioned by its whole covariance if that pays, or else by the diagonal."""
        width = self.widths[view]
        if width * ridge**0.5 <= _WORTH_FACTORING and width <= _MOST_FACTORED:
            require_memory(_FACTORING_BYTES * width**2, f"the covariance of view {view}", "give it a larger ridge")
            covariance = self.covariances.matrix(self.passes.first, view, view)
            return Metric(1.0, ridge, _exact_root(covariance, ridge, self.dtype))
        if not ridge:
            raise InputError(
                f"view {view} has {width:,} columns, and with over {_MOST_FACTORED:,} it needs a ridge; "
                "leave out ridge=0, and one is chosen"
            )
        share, ridge = (0.0, 1.0) if ridge == np.inf else (1.0, float(ridge))
        return Metric(share, ridge, _diagonal_root(self.covariances, view, share, ridge, self.dtype))


@formula()
def _on_columns(weights: Sequence[Weights], scales: list[Vector], per_units: list[Vector]) -> tuple[Weights, ...]:
    return tuple(w * (scales[view] * per_units[view])[:, None] for view, w in enumerate(weights))


@formula()
def _cancels(covariances: Covariances) -> bool:
    """Say whether the mean and Z take so much off some column that float32 would lose what is left."""
    xp = namespace(covariances)
    explained = xp.square(xp.vstack(covariances.explained)).sum(1)
    return (explained > _MOST_EXPLAINED * xp.concatenate(covariances.variances)).any()


@formula("scaled")
def _with_scales(covariances: Covariances, frame: Frame, scaled: tuple[bool, ...]) -> Covariances:
    """Give every view a mean variance of 1. One that is not `scaled` keeps the proportions of the user's units."""
    xp = namespace(covariances)
    scales = []
    for view, variances in enumerate(covariances.variances):
        if scaled[view]:
            scales.append(inverse_sqrt(variances))
        else:
            per_unit = frame.per_units[view]
            units = xp.where(variances > 0, xp.min(per_unit) / per_unit, 0)
            scales.append(units * inverse_sqrt((variances * units**2).mean()))
    return covariances._replace(scales=scales)


@formula("count", "dtype")
def _singular_vectors(cross: Dense, count: int, dtype: DTypeLike) -> list[Weights]:
    left, _, right = linalg.leading_svd(cross, count)
    return [left.astype(dtype), right.astype(dtype)]


@formula("view", "dtype")
def _diagonal_root(covariances: Covariances, view: int, share: float, ridge: float, dtype: DTypeLike) -> Vector:
    """Return the inverse root of the metric's diagonal, with 0 for a constant column."""
    variances = covariances.scaled_variances(view)
    return namespace(variances).where(variances > 0, inverse_sqrt(share * variances + ridge), 0).astype(dtype)


@formula("dtype")
def _exact_root(covariance: Dense, ridge: float, dtype: DTypeLike) -> Dense:
    """Return the matrix that whitens a covariance with this ridge."""
    xp = namespace(covariance)
    # A constant column gets a variance of 1 and then no weight, so that the quick factorisation can serve.
    varies = covariance.diagonal() > 0
    ridged = covariance + xp.diag(xp.where(varies, ridge, 1))
    scale = inverse_sqrt(ridged.diagonal())
    null = max(NULL, _ROUNDINGS * float(np.finfo(covariance.dtype).eps))
    root = whitener(scale[:, None] * ridged * scale, null=null).matrix
    return (xp.where(varies, scale, 0)[:, None] * root).astype(dtype)


def solve_by_passes(
    problem: Problem,
    count: int,
    ridges: Sequence[float | None],
    links: Links = PAIR,
    pairs: Sequence[Pair] = ((0, 1),),
    *,
    spare: int = 0,
    most_passes: int = MOST_PASSES,
) -> Solution | None:
    """Iterate to a solution. With fewer passes than the usual limit this is only a try, which may give None.

    A ridge of None gets the default. Up to `spare` more components come back, as far as the views have them.
    """
    chosen_ridges = with_default_ridges(ridges, problem.widths, float(problem.covariances.dof) + 1)
    wanted = min(count + spare, *problem.widths)
    tolerance = default_tolerance(wanted, has_sparse=any(problem.are_sparse))
    components = problem.solve(wanted, chosen_ridges, links, tolerance=tolerance, most_passes=most_passes)
    components = jax.device_get(components)
    values = components.values
    is_faint = wanted < count or values[count - 1] <= _FAINT * values[0]
    if most_passes < MOST_PASSES and (is_faint or not components.error <= tolerance):
        return None
    _require_converged(components, tolerance)
    shared = int((values[:wanted] > _NOTHING_SHARED * values[0]).sum())
    require_shared(count, shared)
    problem = problem._replace(frame=jax.device_get(problem.frame), covariances=jax.device_get(problem.covariances))
    variates = variates_of(components, problem.covariances, shared, tuple(pairs), any(chosen_ridges))
    return _as_solution(problem, variates)


def converged_components(problem: Problem, count: int, ridges: Sequence[float]) -> Components:
    """Return the components of two views on the host, or raise `InputError` if they do not converge."""
    tolerance = default_tolerance(count)
    components = jax.device_get(problem.solve(count, ridges, tolerance=tolerance))
    _require_converged(components, tolerance)
    return components


def _require_converged(components: Components, tolerance: float) -> None:
    if not components.error <= tolerance:  # the error may be NaN
        raise InputError(
            f"the components had not converged after {components.passes:,} passes over the rows, with a residual of "
            f"{components.error:.1g}; set a larger ridge (--ridge), or ask for fewer components"
        )


def require_shared(count: int, shared: int) -> None:
    """Raise `RankError` if the views share fewer than `count` components."""
    if shared < count:
        fix = f"use n_components <= {shared}, or more varied rows" if shared else "check that each varies, beyond any Z"
        cause = f"n_components={count} is more than the views share: their cross-covariance has rank {shared}"
        raise RankError(f"{cause}; {fix}", shared)


@formula("count", "pairs", "has_ridge")
def variates_of(
    components: Components, covariances: Covariances, count: int, pairs: tuple[Pair, ...], has_ridge: bool
) -> Variates:
    """Return the first `count` components in their final scale, sign and order, with weights on the scaled columns."""
    weights, images = jax.tree.map(lambda x: x[:, :count].astype(float), (components.weights, components.images))
    standardized = weights[0] * covariances.scaled_variances(0)[:, None] ** 0.5
    return Variates.of(weights, images, pairs, standardized, has_ridge)


def _as_solution(problem: Problem, variates: Variates) -> Solution:
    """Return the variates as maps from the user's columns. The problem must be on the host."""
    frame, covariances = problem.frame, problem.covariances
    # For many components of sparse views, float64 and the loadings would make the model several times as large.
    is_large = len(variates.correlations) > FEW_COMPONENTS and any(problem.are_sparse)
    projections = []
    for view, weights in enumerate(problem.on_columns(variates.weights)):
        from_origin = covariances.explained[view][:, 0] * covariances.to_white[0, 0]
        mean = frame.origins[view] + from_origin / frame.per_units[view]
        dtype = np.float32 if is_large and problem.are_sparse[view] else np.float64
        projections.append(Affine(mean, np.asarray(weights, dtype, "C")))

    def to_standardized(view: int, weights: Weights) -> Weights:
        return weights * np.sqrt(covariances.scaled_variances(view))[:, None]

    def to_loadings(view: int, with_scores: Weights) -> Weights:
        return (with_scores * inverse_sqrt(covariances.scaled_variances(view))[:, None]).clip(-1, 1)

    structure = Structure() if is_large else variates.structure(to_standardized, to_loadings)
    moments = _score_moments(frame, covariances, variates)
    return Solution(tuple(projections), variates.correlations, structure=structure, moments=moments)


def _score_moments(frame: Frame, covariances: Covariances, variates: Variates) -> ScoreMoments:
    """Return the moments in the user's units. The solver's are given Z, so the part that Z explains is put back."""
    views = range(len(variates.weights))
    with_z = [explained[:, 1:] for explained in covariances.explained]  # Z is white here
    z_with_scores = [with_z[j].T @ (covariances.scales[j][:, None] * variates.weights[j]) for j in views]
    given = covariances.given
    from_white = np.zeros((0, 0)) if given is None else whitener(given.correlation).matrix.T @ given.correlation
    with_scores, with_given = [], []
    for i in views:
        scale = nonzero(covariances.scales[i])[:, None]
        per_unit = np.reshape(frame.per_units[i], (-1, 1))
        with_scores.append(
            [(variates.with_scores[i][j] / scale + with_z[i] @ z_with_scores[j]) / per_unit for j in views]
        )
        with_given.append(with_z[i] @ from_white / per_unit)
    return ScoreMoments(given, with_scores, with_given)
