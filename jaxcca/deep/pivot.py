"""The base class of `BCN` and `ImagePivot`, which tie each view to one of the views, the pivot."""

from typing import ClassVar

from jaxcca._core.errors import require_choice
from jaxcca._core.model import Traits, static
from jaxcca._core.types import Pair
from jaxcca.deep.base import DeepModel


class PivotModel(DeepModel):
    """A model whose loss joins each view to the pivot, so that a row may lack some of the views.

    `pivot` is a view's number, by default the last. Z, if given, is the last view.
    """

    pivot: int = static(default=-1)

    many_views: ClassVar[bool] = True

    @property
    def traits(self) -> Traits:
        return super().traits._replace(given_as="view", allows_missing=True)

    def pairs(self, n_views: int) -> list[Pair]:
        """Return the pivot paired with each other view."""
        super().pairs(n_views)  # it checks the number of views
        require_choice("pivot", self.pivot, range(-1, n_views))
        pivot = self.pivot % n_views
        return [(pivot, view) for view in range(n_views) if view != pivot]
