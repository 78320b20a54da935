"""The joint covariance of dense views given Z, from which closed-form models are solved."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca import linalg
from jaxcca._core.batch import Rows
from jaxcca._core.types import Pair
from jaxcca._formulas import canonical
from jaxcca._formulas.affine import Affine
from jaxcca._formulas.moments import Blocks, inverse_sqrt, nonzero, standardizer, total, weighted
from jaxcca._formulas.scatter import Columns, Scatter, Standardized
from jaxcca._formulas.whitening import NULL, residuals, whitener
from jaxcca._runtime.arrays import formula, namespace
from jaxcca._runtime.memory import require_memory
from jaxcca.linear._base import Solution, Structure


class Joint(NamedTuple):
    """`bases` map each view to standard coordinates, whose covariances given Z are `blocks`.

    `dof`, the degrees of freedom, is the dimension that the `size` centred rows span once Z is removed.
    """

    bases: tuple[Affine, ...]
    blocks: Blocks
    size: Any
    dof: Any
    scales: dict[int, Any]  # what standardises each view whose basis is dual
    axes: tuple[Any, ...] | None = None  # each view's eigenvalues and eigenvectors, if many ridges will share them
    on_axes: Any = None  # and then the first two views' cross-covariance, on those eigenvectors

    @classmethod
    def of(cls, rows: Rows) -> "Joint":
        """A view with more columns than rows enters through a basis of its rows: the dual form."""
        wide = {i: x for i, x in enumerate(rows.views) if x.shape[1] > len(x)}
        size = sum(x.size for x in wide.values())
        require_memory(32 * size, "the dual form of these views", "keep fewer columns, such as those that vary most")
        duals = {i: _dual(x, rows.given, rows.weights) for i, x in wide.items()}
        views = tuple(duals[i][0](x) if i in duals else x for i, x in enumerate(rows.views))
        scatter = Scatter.of(rows._replace(views=views))
        joint = cls.from_moments(scatter.standardized(), scatter.columns, scatter.size)
        return _with_duals(joint, duals) if duals else joint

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

    def solution(self, weights: Sequence[Any], ranks: Sequence[Any], pairs: Sequence[Pair], ridge: Any) -> Solution:
        """From each view's weights on its coordinates."""
        weights, xp = canonical.unit_variance(self.blocks, weights), namespace(self.blocks)
        rho = canonical.correlations(self.blocks, weights, pairs)
        weights, rho = canonical.arrange(weights, rho, self._on_columns(0, weights[0]), ridge)
        with_scores = [[block @ w for block, w in zip(row, weights, strict=True)] for row in self.blocks]
        with_own = [row[i] for i, row in enumerate(with_scores)]
        with_others = [sum(row[:i] + row[i + 1 :]) / (len(row) - 1) for i, row in enumerate(with_scores)]
        scores = xp.vstack([w.T @ xp.hstack(row) for w, row in zip(weights, with_scores, strict=True)])
        tables = [tuple(map(self._on_columns, range(len(kind)), kind)) for kind in (weights, with_own, with_others)]
        structure = Structure(scores, tables[0], tables[1], tables[2])
        return Solution(tuple(map(Affine.then, self.bases, weights)), rho, tuple(ranks), structure=structure)

    def _on_columns(self, view: int, values: Any) -> Any:
        """From a view's coordinates to its standardised columns."""
        return self.bases[view].weights @ values / self.scales[view][:, None] if view in self.scales else values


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
        tuple(Affine(mean[a], scale[a]) for a in spans), [[rest[a, b] for b in spans] for a in spans], size, dof, {}
    )


@formula()
def _dual(view: Any, given: Any, weights: Any) -> tuple[Affine, Any]:
    """The map to an orthonormal basis of the standardised rows, given Z; and each column's scale."""
    scaler, xp = standardizer(view, weights), namespace(view, given)
    rest, scale = scaler(view), scaler.weights
    if given is not None:
        rest = residuals(rest, given, weights)
        rescale = inverse_sqrt(xp.einsum("ij,ij->j", weighted(rest, weights), rest) / (total(view, weights) - 1), NULL)
        rest, scale = rest * rescale, scale * rescale
    rest = rest if weights is None else weighted(rest, weights > 0)
    directions = rest.T @ (whitener(rest @ rest.T / view.shape[1]).matrix / np.sqrt(view.shape[1]))
    directions *= scale[:, None]
    return Affine(scaler.mean, directions), nonzero(scale)


@formula()
def _with_duals(joint: Joint, duals: dict[int, tuple[Affine, Any]]) -> Joint:
    """Dual coordinates get their scale back, or a ridge would change its meaning."""
    spreads = [
        (b.weights > 0) / nonzero(b.weights) if i in duals else 1 + 0 * b.weights for i, b in enumerate(joint.bases)
    ]
    return joint._replace(
        bases=tuple(duals[i][0] if i in duals else basis for i, basis in enumerate(joint.bases)),
        blocks=[[a[:, None] * joint.blocks[i][j] * b for j, b in enumerate(spreads)] for i, a in enumerate(spreads)],
        scales={i: scale for i, (_, scale) in duals.items()},
    )
