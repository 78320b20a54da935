"""Generalised CCA."""

from typing import Any, ClassVar, Literal

import numpy as np

from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, require_range
from jaxcca._core.model import Traits, register, static
from jaxcca._core.types import Pair
from jaxcca.linear._base import Penalty
from jaxcca.linear._joint import Joint, gcca_of_joint, gcca_of_rows
from jaxcca.linear._solution import Links, Solution, checked_solution, warn_if_forced
from jaxcca.linear._spectral import SpectralModel
from jaxcca.linear._variates import variates
from jaxcca.linear._wide import FEW_COMPONENTS
from jaxcca.transforms.transform import Transform

_LEAST_WEIGHT = 1e-12  # a view of weight 0 would have no scores


@register("gcca", "Generalised CCA: two views or more, with weights and missing rows")
class GCCA(SpectralModel):
    """Find linear scores on which all views agree. `correlations` are means over the linked pairs of views.

    The form "pairwise" maximises Σ √(wᵢwⱼ) cov(Xᵢaᵢ, Xⱼaⱼ) over i ≠ j, for a fixed total variance (Horst 1961).
    "shared" minimises Σ wᵢ |G - XᵢAᵢ|² for one white target G (Rastogi, Van Durme and Arora 2015). They agree
    unless there is a `ridge`, unequal `weights` w, or a missing row: one that is all NaN, or None for text.

    Args:
        n_components: At most the smallest rank of any view.
        ridge: As in `CCA`. A tuple gives each view its own.
        form: "shared" or "pairwise".
        weights: One for each view; by default equal.
        design: How much each pair counts, as views × views, with 0 for no link. It makes the form "pairwise".
        pca: As in `CCA`.
        partial: As in `PLS`. False takes Z as one more view.
        splines: As in `PCCA`.
        terms: As in `PCCA`.
        spline_dof: As in `PCCA`.
        tuned: As in `CCA`.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.GCCA(n_components=2), (left, right, digit)).transform(digit, view=2).shape
    (1797, 2)
    """

    ridge: float | tuple[float, ...] | None = None
    form: Literal["shared", "pairwise"] = static(default="shared")
    weights: tuple[float, ...] | None = static(default=None)
    design: Any = static(default=None, kw_only=True)

    many_views: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        return super().traits._replace(given_as="view" if self.partial is False else "confound", allows_missing=True)

    def validate(self) -> None:
        super().validate()
        if not isinstance(self.weights, tuple | None):
            raise InputError(f"weights={self.weights!r} is not valid; give a tuple with one number for each view")
        for weight in self.weights or ():
            require_range("a view's weight", weight, _LEAST_WEIGHT)

    def pairs(self, n_views: int) -> list[Pair]:
        if self.weights is not None and len(self.weights) != n_views:
            raise InputError(f"there are {len(self.weights)} weights and {n_views} views; give one for each")
        return super().pairs(n_views)

    def transforms(self, rows: Batch) -> tuple[Transform, ...]:
        """Return the map that each view goes through before it is solved, which is usually the identity.

        The iterative solver of sparse views takes no missing rows, and is slow for many components. In those cases,
        each sparse view is first reduced to a few dense columns: its leading scores in a ridge CCA with another view.
        """
        if self._has_sparse(rows) and (rows.present is not None or self.n_components > FEW_COMPONENTS):
            return variates(self, rows)
        return super().transforms(rows)

    def couplings(self, n_views: int) -> Links:
        """Return the factor on each pair's covariance in the eigenproblem: its link, scaled by its views' weights."""
        links = np.array(self.links(n_views))
        if self.form == "shared" and self.design is None:
            links += np.eye(n_views)  # each view also predicts its own part of the shared target
        weights = np.ones(n_views) if self.weights is None else np.array(self.weights)
        couplings = links * np.sqrt(np.outer(weights, weights)) / weights.max()
        return tuple(map(tuple, couplings.tolist()))

    def components(self, rows: Batch | Joint, penalty: Penalty) -> Solution:
        """Solve dense views under `penalty`, from their rows or joint covariance, with no checks."""
        n_views = len(penalty.ridge)
        pairs = tuple(self.pairs(n_views))
        links = self.couplings(n_views)
        if isinstance(rows, Joint):
            return gcca_of_joint(rows, self.n_components, pairs, links, penalty.ridge, penalty.pca)
        return gcca_of_rows(rows, self.n_components, pairs, links, penalty.ridge, penalty.pca)

    def solve(self, rows: Batch) -> Solution:
        """Fit the rows and check the solution. If some rows lack a view, that takes the rows and not their moments."""
        if rows.present is None:
            return super().solve(rows)
        penalty = self.penalty([x.shape[1] for x in rows.views])
        solution = checked_solution(self.components(rows, penalty), self.n_components)
        for i, j in self.pairs(len(rows.views)):
            # A missing row counts as its view's mean, so the two sets of scores range over the rows of either view.
            size = int((rows.present[:, i] | rows.present[:, j]).sum())
            if solution.ranks and rows.n_paired(i, j):
                warn_if_forced([solution.ranks[i], solution.ranks[j]], size, size - 1, penalty.ridge[[i, j]])
        return solution
