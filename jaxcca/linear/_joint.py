"""The joint covariance of dense views given Z, from which closed-form models are solved."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca import linalg
from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Pair
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import Solution, Structure
from jaxcca.stats.affine import Affine
from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.scatter import Columns, Scatter, Standardized
from jaxcca.stats.sums import Blocks, column_means, inverse_sqrt, nonzero, standardizer, total, weighted
from jaxcca.stats.whitening import NULL, residuals, whitener


class Dual(NamedTuple):
    """A map from a wide view to an orthonormal basis of its rows. Those directions are `rows.T @ root`, never formed.

    Attributes:
        scale: The factors that standardise the columns.
        units: The factors on the columns of `rows`. They differ from `scale` only if the model does not standardise.
    """

    mean: Any
    scale: Any
    units: Any
    rows: Any
    root: Any

    def directions(self, coordinates: Any) -> Any:
        return self.rows.T @ (self.root @ coordinates)

    def then(self, weights: Any) -> Affine:
        return Affine(self.mean, self.units[:, None] * self.directions(weights))


class Joint(NamedTuple):
    """`bases` map each view to standard coordinates, whose covariances given Z are `blocks`.

    `dof`, the degrees of freedom, is the dimension that the `size` centred rows span once Z is removed.
    """

    bases: tuple[Any, ...]  # each is an `Affine` or a `Dual`
    blocks: Blocks
    size: Any
    dof: Any
    axes: tuple[Any, ...] | None = None  # each view's eigenvalues and eigenvectors, if many ridges will share them
    on_axes: Any = None  # and then the first two views' cross-covariance, on those eigenvectors

    @classmethod
    def of(cls, rows: Rows, standardize: bool = True) -> "Joint":
        """A view with more columns than rows enters through a basis of its rows: the dual form.

        That basis is of the standardised rows, unless the model does not `standardize` them.
        """
        if levels := ManyLevels.of(rows.given):
            return cls._within(levels, rows, standardize)
        wide = {i: x for i, x in enumerate(rows.views) if x.shape[1] > len(x)}
        size = sum(x.size for x in wide.values())
        require_memory(16 * size, "the dual form of these views", "keep fewer columns, such as those that vary most")
        duals = {i: _dual(x, rows.given, rows.weights, standardize) for i, x in wide.items()}
        views = tuple(duals[i][1] if i in duals else x for i, x in enumerate(rows.views))
        scatter = Scatter.of(rows._replace(views=views))
        joint = cls.from_moments(scatter.standardized(), scatter.columns, scatter.size)
        return _with_duals(joint, {i: dual for i, (dual, _) in duals.items()}) if duals else joint

    @classmethod
    def _within(cls, levels: ManyLevels, rows: Rows, standardize: bool) -> "Joint":
        """Take the means of the levels off the views, and off the rest of Z."""
        others, weights = rows.given[:, levels.others], rows.weights
        views = tuple(levels.within(x, weights) for x in rows.views)
        joint = cls.of(
            Rows(views, levels.within(others, weights) if others.size else None, weights=weights), standardize
        )
        each = zip(joint.bases, rows.views, strict=True)
        bases = tuple(basis._replace(mean=column_means(x, weights)) for basis, x in each)
        return joint._replace(bases=bases, dof=joint.dof - np.count_nonzero(levels.sizes(weights)) + 1)

    @classmethod
    def from_moments(cls, moments: Standardized, columns: Columns, size: int) -> "Joint":
        return _conditioned(moments, columns, size)

    @formula()
    def with_axes(self) -> "Joint":
        axes = tuple(tuple(linalg.eigh(row[i])) for i, row in enumerate(self.blocks))
        return self._replace(axes=axes, on_axes=axes[0][1].T @ self.blocks[0][1] @ axes[1][1])

    def white_cross(self, wx: Any, wy: Any) -> Any:
        """Of the first two views, from their `whiteners`. Those only reverse and rescale the axes."""
        if self.axes is None:
            return wx.T @ self.blocks[0][1] @ wy
        x, y = ((vectors[:, ::-1] * w).sum(0) for (_, vectors), w in zip(self.axes, (wx, wy), strict=False))
        return x[:, None] * self.on_axes[::-1, ::-1] * y

    def whiteners(self, ridge: Any, pca: Any) -> tuple[Any, Any]:
        """Each view's matrix, and its rank. `ridge` and `pca` are one number, or one for each view."""
        ridge, pca = (x if np.ndim(x) else [x] * len(self.blocks) for x in (ridge, pca))
        axes = self.axes or [None] * len(self.blocks)
        each = (whitener(row[i], ridge[i], most=pca[i], axes=axes[i]) for i, row in enumerate(self.blocks))
        roots, ranks = zip(*each, strict=True)
        return roots, ranks

    def in_own_units(self, view: int, axes: Any) -> Any:
        """Return what takes the place of a view's orthonormal `axes` in PLS, if its columns are not standardised."""
        if isinstance(self.bases[view], Dual):  # a dual basis has those units already
            return axes
        return namespace(axes).diag(_relative_deviations(self.bases[view].weights))

    def solution(self, weights: Sequence[Any], ranks: Sequence[Any], pairs: Sequence[Pair], ridge: Any) -> Solution:
        """From each view's weights on its coordinates."""
        weights, xp = canonical.unit_variance(self.blocks, weights), namespace(self.blocks)
        rho = canonical.correlations(self.blocks, weights, pairs)
        weights, rho = canonical.arrange(weights, rho, self._on_columns(0, weights[0]), ridge)
        with_scores = [[block @ w for block, w in zip(row, weights, strict=True)] for row in self.blocks]
        with_own = [row[i] for i, row in enumerate(with_scores)]
        with_others = [sum(row[:i] + row[i + 1 :]) / (len(row) - 1) for i, row in enumerate(with_scores)]
        scores = xp.vstack([w.T @ xp.hstack(row) for w, row in zip(weights, with_scores, strict=True)])
        standardized = tuple(itertools.starmap(self._on_columns, enumerate(weights)))
        loadings = tuple(itertools.starmap(self._loadings, enumerate(with_own)))
        cross_loadings = tuple(itertools.starmap(self._loadings, enumerate(with_others)))
        structure = Structure(scores, standardized, loadings, cross_loadings)
        return Solution(
            tuple(basis.then(w) for basis, w in zip(self.bases, weights, strict=True)),
            rho,
            tuple(ranks),
            structure=structure,
        )

    def _on_columns(self, view: int, values: Any) -> Any:
        """From a view's coordinates to its standardised columns."""
        if not isinstance(basis := self.bases[view], Dual):
            return values
        return basis.directions(values) * (basis.units / nonzero(basis.scale))[:, None]

    def _loadings(self, view: int, covariances: Any) -> Any:
        """From the covariances of a view's coordinates with some scores, to those of its standardised columns."""
        if not isinstance(basis := self.bases[view], Dual):
            return covariances
        return basis.directions(covariances) * (basis.scale / nonzero(basis.units))[:, None]


def _relative_deviations(scale: Any) -> Any:
    """From the factors that standardise some columns, to their standard deviations as shares of the largest."""
    deviations = (scale > 0) / nonzero(scale)
    return deviations / nonzero(deviations.max())


@formula("columns")
def _conditioned(moments: Standardized, columns: Columns, size: Any) -> Joint:
    (mean, scale, rest), dof = moments, size - 1
    if columns.given:
        views, z = slice(columns.given.start), slice(columns.given.start, columns.given.stop)
        root, rank = whitener(rest[z, z])
        explained = rest[views, z] @ root
        rest, dof = rest[views, views] - explained @ explained.T, dof - rank
        # What is left of a column that Z determines is rounding error, which whitening would blow up.
        rescale = inverse_sqrt(rest.diagonal(), NULL)
        scale, rest = scale[views] * rescale, rescale[:, None] * rest * rescale
    spans = [slice(own.start, own.stop) for own in columns.views]
    return Joint(
        tuple(Affine(mean[a], scale[a]) for a in spans), [[rest[a, b] for b in spans] for a in spans], size, dof
    )


@formula("standardize")
def _dual(view: Any, given: Any, weights: Any, standardize: bool) -> tuple[Dual, Any]:
    """Return a basis of the rows given Z, and their coordinates in it."""
    scaler, xp = standardizer(view, weights), namespace(view, given)
    rest, scale = scaler(view), scaler.weights
    if given is not None:
        rest = residuals(rest, given, weights)
        rescale = inverse_sqrt(xp.einsum("ij,ij->j", weighted(rest, weights), rest) / (total(view, weights) - 1), NULL)
        rest, scale = rest * rescale, scale * rescale
    rest = rest if weights is None else weighted(rest, weights > 0)
    units = scale
    if not standardize:
        deviations = _relative_deviations(scale)
        rest, units = rest * deviations, scale * deviations
    gram = rest @ rest.T
    # The other centred rows span the last. Without it they are mostly independent, and quicker to whiten.
    is_kept = np.arange(len(gram)) < len(gram) - 1
    root = whitener(gram * (is_kept[:, None] * is_kept / view.shape[1])).matrix * (
        is_kept[:, None] / view.shape[1] ** 0.5
    )
    return Dual(scaler.mean, scale, units, rest, root), gram @ root


@formula()
def _with_duals(joint: Joint, duals: dict[int, Dual]) -> Joint:
    """Dual coordinates get their scale back, or a ridge would change its meaning."""
    spreads = [
        (b.weights > 0) / nonzero(b.weights) if i in duals else 1 + 0 * b.weights for i, b in enumerate(joint.bases)
    ]
    return joint._replace(
        bases=tuple(duals.get(i, basis) for i, basis in enumerate(joint.bases)),
        blocks=[[a[:, None] * joint.blocks[i][j] * b for j, b in enumerate(spreads)] for i, a in enumerate(spreads)],
    )
