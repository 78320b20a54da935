"""Exact CCA of dense views, from their joint covariance given Z.

`Joint` is that covariance. The functions after it solve CCA and generalised CCA from it: for two views, for many, for
views that lack some rows, and for the outputs of a deep model's encoders. The solvers can be traced, and check nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca import linalg
from jaxcca._core.arrays import all_finite, formula, namespace, on_device
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Pair, Scalar, Vector
from jaxcca.linalg import Affine
from jaxcca.linear._dual import Dual, dual_form, relative_deviations
from jaxcca.linear._solution import (
    Integer,
    Links,
    Solution,
    Structure,
    Variates,
    Weights,
    cca,
    checked_solution,
    decorrelate_in_order,
    gcca,
    links_of,
    repeated_shares,
)
from jaxcca.stats.covariances import (
    Blocks,
    blocks_of,
    column_means,
    inverse_sqrt,
    mean_correlations,
    nonzero,
    total,
    weighted,
)
from jaxcca.stats.scatter import Columns, Scatter, Standardized
from jaxcca.stats.whitening import NULL, ManyLevels, residuals, whitener

Pairs = tuple[Pair, ...]
PerView = Scalar | Vector  # one number for all the views, or one for each

_DUAL_BYTES = 16  # for each cell of a wide view: two copies in float64
_REPEAT_ROWS = 4096  # enough to see whether one score repeats another
_LESS_REPEATED = 0.02  # the fall in repetition for which the outputs keep their trained order; less may be chance


class Joint(NamedTuple):
    """The covariances of some dense views, given Z.

    Attributes:
        bases: For each view, the `Affine` that standardises its columns, or if it is wide a `Dual`.
        blocks: The covariance given Z of the coordinates that basis i gives with those that basis j gives.
        size: The number of rows.
        dof: The degrees of freedom: the dimension that the centred rows span once Z is removed.
        axes: Each view's eigenvalues and eigenvectors, if many ridges will share them.
        on_axes: With `axes`, the first two views' cross-covariance on those eigenvectors.
    """

    bases: tuple[Any, ...]
    blocks: Blocks
    size: Any  # these two may be traced
    dof: Any
    axes: tuple[tuple[Vector, Dense], ...] | None = None
    on_axes: Dense | None = None

    @classmethod
    def of(cls, rows: Batch, standardize: bool = True) -> "Joint":
        """Return the joint covariance of these rows. A view with more columns than rows enters in its dual form.

        The dual basis is that of the standardised rows, unless the model does not `standardize` them.
        """
        levels = ManyLevels.of(rows.given)
        if levels:
            return cls._within_levels(levels, rows, standardize)

        views = list(rows.views)
        wide = [i for i, x in enumerate(views) if x.shape[1] > len(x)]
        size = _DUAL_BYTES * sum(views[i].size for i in wide)
        require_memory(size, "the dual form of these views", "keep fewer columns, such as those that vary most")
        duals = {}
        for i in wide:
            duals[i], views[i] = dual_form(views[i], rows.given, rows.weights, standardize)
        scatter = Scatter.of(rows._replace(views=tuple(views)))
        joint = cls.from_moments(scatter.standardized(), scatter.columns, scatter.size)
        return joint._with_duals(duals) if duals else joint

    @staticmethod
    @formula("columns")
    def from_moments(moments: Standardized, columns: Columns, size: Integer) -> "Joint":
        """Return the joint covariance given Z, from the moments of the views and Z side by side."""
        mean, scale, correlation = moments
        dof = size - 1
        if columns.given:
            views = slice(columns.given.start)
            z = slice(columns.given.start, columns.given.stop)
            root, rank = whitener(correlation[z, z])
            explained = correlation[views, z] @ root
            rest = correlation[views, views] - explained @ explained.T
            # What is left of a column that Z determines is rounding error, which whitening would blow up.
            rescale = inverse_sqrt(rest.diagonal(), NULL)
            correlation = rescale[:, None] * rest * rescale
            scale = scale[views] * rescale
            dof = dof - rank
        spans = [slice(view.start, view.stop) for view in columns.views]
        bases = tuple(Affine(mean[span], scale[span]) for span in spans)
        return Joint(bases, [[correlation[a, b] for b in spans] for a in spans], size, dof)

    @classmethod
    def _within_levels(cls, levels: ManyLevels, rows: Batch, standardize: bool) -> "Joint":
        """Remove a label with many levels by subtracting their means, which spares a covariance of its indicators."""
        weights = rows.weights
        views = tuple(levels.within(x, weights) for x in rows.views)
        others = rows.given[:, levels.others]
        given = levels.within(others, weights) if others.size else None
        joint = cls.of(Batch(views, given, weights=weights), standardize)
        bases = (
            basis._replace(mean=column_means(x, weights)) for basis, x in zip(joint.bases, rows.views, strict=True)
        )
        n_levels = np.count_nonzero(levels.sizes(weights))
        return joint._replace(bases=tuple(bases), dof=joint.dof - (n_levels - 1))

    @formula()
    def _with_duals(self, duals: dict[int, Dual]) -> "Joint":
        """Put in these views' dual bases. Their coordinates get their scale back, or a ridge would change meaning."""
        bases = list(self.bases)
        deviations = [namespace(self).ones_like(basis.weights) for basis in bases]
        for i, dual in duals.items():
            scale = bases[i].weights
            deviations[i] = (scale > 0) / nonzero(scale)
            bases[i] = dual
        views = range(len(bases))
        blocks = [[deviations[i][:, None] * self.blocks[i][j] * deviations[j] for j in views] for i in views]
        return self._replace(bases=tuple(bases), blocks=blocks)

    @formula()
    def with_axes(self) -> "Joint":
        """Return this with each view's principal axes, on which a ridge only rescales."""
        axes = tuple(tuple(linalg.eigh(row[i])) for i, row in enumerate(self.blocks))
        (_, x_axes), (_, y_axes) = axes[:2]
        return self._replace(axes=axes, on_axes=x_axes.T @ self.blocks[0][1] @ y_axes)

    def whiteners(self, ridge: PerView, pca: PerView) -> tuple[tuple[Dense, ...], tuple[Integer, ...]]:
        """Return each view's whitening matrix under its ridge, and each view's rank within `pca` components."""
        n_views = len(self.blocks)
        ridges, limits = (_for_each_view(setting, n_views) for setting in (ridge, pca))
        axes = self.axes or [None] * n_views
        whiteners = [whitener(self.blocks[i][i], ridges[i], most=limits[i], axes=axes[i]) for i in range(n_views)]
        roots, ranks = zip(*whiteners, strict=True)
        return roots, ranks

    def white_cross(self, x_root: Dense, y_root: Dense) -> Dense:
        """Return the cross-covariance of the first two views after their `whiteners`."""
        if self.axes is None or self.on_axes is None:
            return x_root.T @ self.blocks[0][1] @ y_root
        # The whiteners only reverse and rescale the axes, so no product of matrices is needed.
        (_, x_axes), (_, y_axes) = self.axes[:2]
        x_scale = (x_axes[:, ::-1] * x_root).sum(0)
        y_scale = (y_axes[:, ::-1] * y_root).sum(0)
        return x_scale[:, None] * self.on_axes[::-1, ::-1] * y_scale

    def solution(
        self, weights: Sequence[Weights], ranks: Sequence[Any], pairs: Sequence[Pair], ridge: PerView
    ) -> Solution:
        """Return the solution that has these weights on each view's coordinates, scaled, turned and sorted."""

        def to_standardized(view: int, values: Weights) -> Weights:
            basis = self.bases[view]
            return basis.standardized_weights(values) if isinstance(basis, Dual) else values

        def to_loadings(view: int, covariances: Weights) -> Weights:
            basis = self.bases[view]
            return basis.loadings(covariances) if isinstance(basis, Dual) else covariances

        variates = Variates.from_blocks(weights, self.blocks, pairs, to_standardized(0, weights[0]), ridge)
        structure = variates.structure(to_standardized, to_loadings)
        return Solution(self.projections(variates.weights), variates.correlations, tuple(ranks), structure=structure)

    def projections(self, weights: Sequence[Weights]) -> tuple[Affine, ...]:
        """Return the maps from the views to the scores that have these weights on their coordinates."""
        return tuple(basis.then(w) for basis, w in zip(self.bases, weights, strict=True))


def _for_each_view(setting: Any, n_views: int) -> Sequence[Scalar]:
    return setting if np.ndim(setting) else [setting] * n_views


@formula("count", "standardize")
def cca_of_joint(
    joint: Joint, count: int, ridge: PerView = 0.0, pca: PerView = np.inf, standardize: bool = True
) -> Solution:
    """Solve CCA of two views. An infinite ridge gives PLS, which need not `standardize` the columns."""
    xp = namespace(joint)
    whiteners, ranks = joint.whiteners(ridge, pca)
    roots = list(whiteners)
    if not standardize:
        joint = joint._replace(axes=None)
        for view, basis in enumerate(joint.bases):
            if not isinstance(basis, Dual):  # a dual basis is in the columns' own units already
                roots[view] = xp.diag(relative_deviations(basis.weights))
    (u, v), spectrum = cca(joint.white_cross(*roots), count, xp.minimum(*ranks))
    solution = joint.solution([roots[0] @ u, roots[1] @ v], ranks, [(0, 1)], ridge)
    return solution._replace(structure=solution.structure._replace(spectrum=spectrum))


def checked_against(joint: Joint, solution: Solution, count: int, ridge: PerView = 0.0) -> Solution:
    """Return a solution of this joint covariance on the host, or raise `RankError`.

    It keeps its spectrum, and gains the sizes that go with that, only if the classical tests apply.
    """
    dof = int(joint.dof)
    solution = checked_solution(solution, count, given=dof < int(joint.size) - 1)
    structure = solution.structure
    ranks = solution.ranks or ()
    if structure.spectrum is None or np.any(ridge) or sum(ranks) >= dof:
        return solution._replace(structure=structure._replace(spectrum=None))
    spectrum = structure.spectrum[: min(ranks)].clip(max=1)
    return solution._replace(structure=structure._replace(spectrum=spectrum, sizes=np.array([*ranks, dof])))


@formula("count", "pairs", "links")
def gcca_of_joint(
    joint: Joint,
    count: int,
    pairs: Pairs,
    links: Links | None = None,
    ridge: PerView = 0.0,
    pca: PerView = np.inf,
    rows: Batch | None = None,
) -> Solution:
    """Solve generalised CCA. By default the `links` are 1 for the `pairs`.

    The shared-target form, which links each view to itself, also needs the `rows` if some of them lack a view.
    """
    views = range(len(joint.bases))
    roots, ranks = joint.whiteners(ridge, pca)
    if links is None:
        links = links_of(pairs, len(views))
    if links[0][0] and rows is not None:
        # A row's target is the mean over the views that it has.
        shares = rows.present.any(1) / nonzero(rows.present @ np.diag(links))
        to_white = joint.projections(roots)
        white = blocks_of([to_white[i](rows.views[i]) * shares[:, None] ** 0.5 for i in views], rows.weights)
    else:
        white = [[roots[i].T @ joint.blocks[i][j] @ roots[j] for j in views] for i in views]
    vectors = gcca(white, count, links, ranks)
    return joint.solution([roots[i] @ vectors[i] for i in views], ranks, pairs, ridge)


def gcca_of_rows(
    rows: Batch, count: int, pairs: Pairs, links: Links | None = None, ridge: PerView = 0.0, pca: PerView = np.inf
) -> Solution:
    """Solve generalised CCA of rows, of which some may lack a view."""
    if rows.present is None:
        return gcca_of_joint(Joint.of(rows), count, pairs, links, ridge, pca)
    rows = _filled_with_means(rows)
    solution = gcca_of_joint(Joint.of(rows), count, pairs, links, ridge, pca, rows)
    return _measured_where_present(solution, rows, pairs, ridge)


@formula()
def _filled_with_means(rows: Batch) -> Batch:
    """Remove Z's effect, and put each view's mean in its missing rows, where it adds nothing to any sum of products."""
    views = []
    for i, x in enumerate(rows.views):
        weights = rows.pair_weights(i, i)
        mean = column_means(x, weights)
        if rows.given is not None:
            x = mean + residuals(x - mean, rows.given, weights)
        views.append(namespace(rows).where(rows.present[:, i, None], x, mean))
    return rows._replace(views=tuple(views), given=None)


@formula("pairs")
def _measured_where_present(solution: Solution, rows: Batch, pairs: Pairs, ridge: PerView) -> Solution:
    """Return a solution of filled rows with the correlations and variances of the rows that are really there."""
    xp = namespace(solution, rows)
    views = range(len(rows.views))
    scores = [solution.projections[i](rows.views[i]) for i in views]
    correlations = mean_correlations(rows._replace(views=tuple(scores)), pairs)
    has_ridge = xp.any(xp.asarray(ridge))
    order = xp.argsort(xp.where(has_ridge, 0, -correlations), stable=True)
    correlations = correlations[order]

    dofs = [[total(rows.views[i], rows.pair_weights(i, j)) - 1 for j in views] for i in views]
    projections = []
    for i, projection in enumerate(solution.projections):
        rescale = (dofs[i][i] / (total(rows.views[i], rows.weights) - 1)) ** 0.5
        scores[i] = scores[i][:, order] * rescale
        projections.append(projection._replace(weights=projection.weights[:, order] * rescale))

    def score_covariance(i: int, j: int) -> Dense:
        """Views that are seldom or never paired are taken to meet in the shared space."""
        measured = weighted(scores[i], rows.weights).T @ scores[j] / nonzero(dofs[i][j])
        is_measurable = (i == j) | (rows.n_paired(i, j) > 2 * len(correlations))
        return xp.where(is_measurable, measured, xp.diag(correlations))

    structure = Structure(xp.block([[score_covariance(i, j) for j in views] for i in views]))
    return Solution(tuple(projections), correlations, solution.ranks, structure=structure)


@formula("count", "pairs", "distinct")
def cca_of_outputs(outputs: Batch, count: int, pairs: Pairs, distinct: bool = False) -> Solution:
    """Solve the CCA that orders and decorrelates the outputs of a deep model's encoders.

    It can be traced, and then checks nothing, so follow it with `require_output_rank`. Outputs that were trained to be
    `distinct` keep their own order if their scores then repeat each other less.
    """
    if not on_device(outputs):
        require_finite_outputs(outputs)
    if outputs.present is not None:
        return gcca_of_rows(outputs, count, pairs)._replace(structure=Structure())
    joint = Joint.of(outputs)
    solution = cca_of_output_joint(joint, count, pairs)
    if not distinct:
        return solution

    # CCA may turn or swap components that correlate about equally, and so undo what the training did.
    unturned = in_trained_order(joint, solution)
    stride = max(outputs.size // _REPEAT_ROWS, 1)
    sample = jax.tree.map(lambda x: x[::stride], outputs)
    is_better = _repetition(unturned, sample) < _repetition(solution, sample) - _LESS_REPEATED
    return jax.tree.map(lambda a, b: namespace(outputs).where(is_better, a, b), unturned, solution)


def cca_of_output_joint(joint: Joint, count: int, pairs: Pairs) -> Solution:
    """Solve that CCA from the outputs' joint covariance. Loadings on them would mean nothing, so there are none."""
    solution = cca_of_joint(joint, count) if len(joint.bases) == 2 else gcca_of_joint(joint, count, pairs)
    return solution._replace(structure=Structure())


def in_trained_order(joint: Joint, solution: Solution) -> Solution:
    """Return the solution with its components replaced by the outputs, decorrelated in their own order."""
    weights, correlations = decorrelate_in_order(joint.blocks)
    return solution._replace(projections=joint.projections(weights), correlations=correlations)


def _repetition(solution: Solution, rows: Batch) -> Scalar:
    """Return the share of each score that the earlier ones predict given Z, summed over the scores and views."""
    repetition: Scalar = 0.0
    for project, x in zip(solution.projections, rows.views, strict=True):
        scores = project(x)
        if rows.given is not None:
            scores = residuals(scores, rows.given, rows.weights)
        repetition += repeated_shares(scores).clip(min=0).sum()
    return repetition


def require_output_rank(count: int, rank: Scalar, outputs: Batch | None = None) -> None:
    """Raise an error if the rank of the networks' outputs is under `count`."""
    rank = int(rank)
    if rank < count:
        require_finite_outputs(outputs)
        raise RankError(
            f"n_components={count} is more than the rank of the networks' outputs, which is {rank}; "
            "use fewer components, wider layers, more rows or a lower learning rate",
            rank,
        )


def require_finite_outputs(outputs: Batch | None) -> None:
    if outputs is not None and not all_finite(outputs):
        raise InputError("the networks' outputs are not finite; lower the learning rate, or check your encoders")
