"""The joint covariance of dense views, in float64 on the host, from which closed-form models are solved.

One pass over the rows gives it, nothing is compiled, and float64 resolves nearly equal columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxcca.affine import NULL, Affine, any_whitener, leading_signs, orthonormalizer, standardizer, whitener
from jaxcca.errors import RankError
from jaxcca.memory import require_memory
from jaxcca.protocol import Pair, Solution
from jaxcca.scatter import Scatter


class Joint(NamedTuple):
    """`bases` map each view to standard coordinates, whose covariance, given Z, is `covariance`.

    `room` is the dimension that the centred rows span once Z is removed.
    """

    bases: tuple[Affine, ...]
    covariance: np.ndarray
    rows: int
    room: int
    scales: dict[int, np.ndarray] | None = None  # what standardises each view whose basis is dual

    @classmethod
    def of(cls, views: Sequence[np.ndarray], given: np.ndarray | None = None) -> "Joint":
        """A view with more columns than rows enters through a basis of its rows: the dual form."""
        wide = sum(view.size for view in views if view.shape[1] > len(view))
        require_memory(32 * wide, "the dual form of these views", "keep fewer columns, such as those that vary most")
        found = {i: _dual(view, given) for i, view in enumerate(views) if view.shape[1] > len(view)}
        duals = {i: basis for i, (basis, _) in found.items()}
        parts = [duals[i](view, np.float64) if i in duals else view for i, view in enumerate(views)]
        joint = cls.from_scatter(Scatter.of([*parts, *([] if given is None else [given])]), len(views))
        # The coordinates of a dual basis must keep their scale, or a ridge would change its meaning.
        undo = [
            np.divide(1, basis.weights, out=np.zeros_like(basis.weights), where=basis.weights > 0)
            if i in duals
            else np.ones_like(basis.weights)
            for i, basis in enumerate(joint.bases)
        ]
        scale, bases = np.concatenate(undo), tuple(duals.get(i, basis) for i, basis in enumerate(joint.bases))
        scales = {i: own for i, (_, own) in found.items()}
        return joint._replace(bases=bases, covariance=scale[:, None] * joint.covariance * scale, scales=scales)

    @classmethod
    def from_scatter(cls, scatter: Scatter, n_views: int) -> "Joint":
        """A part of the scatter after the views is Z."""
        width, room = sum(scatter.widths[:n_views]), scatter.rows - 1
        mean, scale, correlation = scatter.standardized()
        rest = correlation[:width, :width]
        if len(scatter.widths) > n_views:
            explained = correlation[:width, width:] @ whitener(correlation[width:, width:])
            rest, room = rest - explained @ explained.T, room - explained.shape[1]
        # What is left of a column that Z determines is rounding error, which whitening would blow up.
        rescale = (rest.diagonal() > NULL) / np.sqrt(np.maximum(rest.diagonal(), NULL))
        cuts = np.cumsum(scatter.widths[: n_views - 1], dtype=int)
        bases = map(Affine, np.split(mean[:width], cuts), np.split(scale[:width] * rescale, cuts))
        return cls(tuple(bases), rescale[:, None] * rest * rescale, scatter.rows, room)

    def block(self, i: int, j: int) -> np.ndarray:
        edges = np.cumsum([0, *(basis.weights.shape[-1] for basis in self.bases)])
        return self.covariance[edges[i] : edges[i + 1], edges[j] : edges[j + 1]]

    def whiteners(self, n_components: int, ridge: float = 0.0) -> list[np.ndarray]:
        """Each has a column for each dimension of its view. Too few of those for the components is an error."""
        blocks = (self.block(i, i) for i in range(len(self.bases)))
        found = [whitener(block, ridge) if ridge else any_whitener(block) for block in blocks]
        if n_components > (limit := min(ranks := [w.shape[1] for w in found])):
            fix = f"use n_components <= {limit}" if limit else "a view has no variation left to correlate"
            raise RankError(
                f"n_components={n_components} is more than the smaller rank: the views have ranks "
                f"{' and '.join(map(str, ranks))}{' once Z is removed' * (self.room < self.rows - 1)}; {fix}",
                limit,
            )
        return found

    def solution(
        self, weights: Sequence[np.ndarray], ranks: Sequence[int], pairs: Sequence[Pair] = ((0, 1),)
    ) -> Solution:
        """Scale weights on the coordinates to scores of variance 1, order them, and fix their signs."""

        def covariances(i: int, j: int) -> np.ndarray:
            return (weights[i] * (self.block(i, j) @ weights[j])).sum(0)

        weights = [w / np.sqrt(np.maximum(covariances(i, i), 1e-300)) for i, w in enumerate(weights)]
        correlations = np.clip(np.mean([covariances(*pair) for pair in pairs], axis=0), -1, 1)
        order = np.argsort(-correlations.round(10), kind="stable")
        signs = leading_signs(self._on_columns(0, weights[0]))
        weights, structure = [(w * signs)[:, order] for w in weights], {}
        for i, own in enumerate(weights):
            cross = np.mean([self.block(i, j) @ w for j, w in enumerate(weights) if j != i], axis=0)
            for kind, value in (("standardized", own), ("loadings", self.block(i, i) @ own), ("cross_loadings", cross)):
                structure[f"{i}/{kind}"] = self._on_columns(i, value)
        projections = tuple(map(Affine.then, self.bases, weights))
        return Solution(projections, correlations[order].astype(np.float32), tuple(ranks), structure=structure)

    def _on_columns(self, view: int, values: np.ndarray) -> np.ndarray:
        """From a view's coordinates to its standardised columns."""
        if not self.scales or view not in self.scales:
            return values
        return self.bases[view].weights @ values / self.scales[view][:, None]


def _dual(view: np.ndarray, given: np.ndarray | None) -> tuple[Affine, np.ndarray]:
    """The map to the principal components of the standardised view, given Z; and each column's scale."""
    scaler = standardizer(view)
    rest, scale = scaler(view, np.float64), np.ones(view.shape[1])
    if given is not None:
        white = orthonormalizer(given)(given, np.float64)
        rest -= white @ (white.T @ rest / (len(view) - 1))
        variances = np.einsum("ij,ij->j", rest, rest) / (len(view) - 1)
        scale = (variances > NULL) / np.sqrt(np.maximum(variances, NULL))
        rest *= scale
    directions = rest.T @ whitener(rest @ rest.T / view.shape[1]) / np.sqrt(view.shape[1])
    directions *= (scale := scaler.weights * scale)[:, None]
    basis = Affine(scaler.mean, directions if directions.size else np.zeros((view.shape[1], 1)))
    return basis, np.where(scale > 0, scale, 1)
