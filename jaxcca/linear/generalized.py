"""Generalised CCA."""

from typing import ClassVar, Literal

from jaxcca._core.batch import Pair, Rows
from jaxcca._core.errors import InputError, require_choice, require_range
from jaxcca._core.model import register, static
from jaxcca._inputs.preprocessing import Preprocessor
from jaxcca.linear._base import JointModel, Solution
from jaxcca.linear._dense import checked, of_many, of_rows, warn_if_forced
from jaxcca.linear._joint import Joint
from jaxcca.linear._variates import variates


@register("gcca", "Generalised CCA: two views or more, with weights and missing rows")
class GCCA(JointModel):
    """Linear scores on which all views agree. `correlations` are means over the pairs of views.

    The form "pairwise" maximises Σ √(wᵢwⱼ) cov(Xᵢaᵢ, Xⱼaⱼ) over i ≠ j, for a fixed total variance (Horst 1961).
    "shared" minimises Σ wᵢ |G - XᵢAᵢ|² for one white target G (Rastogi, Van Durme and Arora 2015). They agree
    unless there is a `ridge`, unequal `weights` w, or a missing row: one that is all NaN, or None for text.

    Args:
        n_components: At most the least rank.
        ridge: Added to the diagonal of each view's correlation matrix.
        form: "shared" or "pairwise".
        weights: One for each view; by default equal.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> jaxcca.fit(jaxcca.GCCA(n_components=2), (left, right, digit)).transform(digit, view=2).shape
    (1797, 2)
    """

    ridge: float = 0.0
    form: Literal["shared", "pairwise"] = static(default="shared")
    weights: tuple[float, ...] | None = static(default=None)

    many_views: ClassVar[bool] = True
    allows_missing: ClassVar[bool] = True

    def validate(self) -> None:
        super().validate()
        require_range("ridge", self.ridge, 0)
        require_choice("form", self.form, ("shared", "pairwise"))
        if not isinstance(self.weights, tuple | None):
            raise InputError(f"weights={self.weights!r} is not valid; give a tuple with one number for each view")
        for weight in self.weights or ():
            require_range("a view's weight", weight, 1e-12)

    def require_inputs(self, n_views: int, has_given: bool) -> None:
        super().require_inputs(n_views, has_given)
        if self.weights is not None and len(self.weights) != n_views:
            raise InputError(f"there are {len(self.weights)} weights and {n_views} views; give one for each")

    def preprocessors(self, rows: Rows) -> tuple[Preprocessor | None, ...]:
        return variates(self, rows)

    def solve(self, rows: Rows) -> Solution:
        if rows.present is None:
            return self.solve_joint(Joint.of(rows))
        found = of_rows(rows, self.n_components, self._blocks(len(rows.views)), self.ridge, self.weights)
        solution = checked(found, self.n_components)
        for i, j in self.pairs(len(rows.views)):
            size = int((rows.present[:, i] | rows.present[:, j]).sum())
            if not self.ridge and solution.ranks and rows.n_paired(i, j):
                warn_if_forced([solution.ranks[i], solution.ranks[j]], size, size - 1)
        return solution

    def solve_joint(self, joint: Joint) -> Solution:
        found = of_many(joint, self.n_components, self._blocks(len(joint.bases)), self.ridge, self.weights)
        solution = checked(found, self.n_components)
        if not self.ridge:
            warn_if_forced(solution.ranks or (), joint.size, joint.dof)
        return solution

    def _blocks(self, n_views: int) -> tuple[Pair, ...]:
        return (*self.pairs(n_views), *((i, i) for i in range(n_views) if self.form == "shared"))
