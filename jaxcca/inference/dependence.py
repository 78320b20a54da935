"""How rows depend on each other. Folds, draws and tests all take it."""

from typing import NamedTuple

import numpy as np

from jaxcca.data.copies import originals
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.inference.order import Features, order_matters

_STRETCHES = 20  # of a series or a map. Fewer would cost power, and more would depend on each other


class Dependence(NamedTuple):
    """With no field set but `size`, the rows are independent.

    Attributes:
        groups: A number for each row. Those with one number describe one subject, and go everywhere together.
        blocks: A number for each row, of the stratum that it was sampled in.
        places: The coordinates of each group, or of each row if there are no groups.
        is_series: Whether each group, or else each row, may resemble those before it.
        finding: What the data showed and how to overrule it, if the user did not state it.
    """

    size: int
    groups: np.ndarray | None = None
    blocks: np.ndarray | None = None
    places: np.ndarray | None = None
    is_series: bool = False
    finding: str = ""

    @classmethod
    def stated(cls, inputs: Inputs) -> "Dependence":
        """Take what the user stated, by an argument or by an index."""
        groups, places = inputs.units, inputs.coordinates
        if groups is not None and places is not None:
            places = np.column_stack([np.bincount(groups, axis) for axis in places.T]) / np.bincount(groups)[:, None]
        return cls(inputs.rows.size, groups, inputs.blocks, places, inputs.dependence == "series")

    @classmethod
    def unordered(cls, inputs: Inputs) -> "Dependence":
        """Where the user is silent, take copies of a row for a group too."""
        dependence = cls.stated(inputs)
        if (
            not _is_open(inputs)
            or dependence.groups is not None
            or (copies := originals(inputs.rows.views[:2])) is None
        ):
            return dependence
        finding = ' of copies (if they are equal by chance, state dependence="independent")'
        return dependence._replace(groups=renumbered(copies), finding=finding)

    @classmethod
    def of(cls, inputs: Inputs, features: Features | None = None) -> "Dependence":
        """Where the user is silent, ask also whether the order of the rows matters, given these features of Z."""
        dependence = cls.unordered(inputs)
        if not _is_open(inputs) or not inputs.is_dense or not order_matters(inputs, dependence.groups, features):
            return dependence
        finding = ', since their order matters in two views (if they are only sorted, state dependence="independent")'
        return dependence._replace(is_series=True, finding=finding)

    def take(self, rows: np.ndarray) -> "Dependence":
        members, places = self.members[rows], self.places
        return self._replace(
            size=len(rows),
            groups=None if self.groups is None else np.unique(members, return_inverse=True)[1],
            blocks=None if self.blocks is None else renumbered(self.blocks[rows]),
            places=None if places is None else places[np.unique(members)],
        )

    @property
    def members(self) -> np.ndarray:
        """The number of each row's group. Without groups, each row is its own."""
        return np.arange(self.size) if self.groups is None else self.groups

    @property
    def is_ordered(self) -> bool:
        """Whether neighbours in time or space may be alike."""
        return self.is_series or self.places is not None

    @property
    def is_by_row(self) -> bool:
        return self.groups is None and not self.is_ordered

    @property
    def units(self) -> np.ndarray:
        """A number for each row, from 0. Rows with different ones are nearly independent."""
        if not self.is_ordered:
            return self.members
        return self.stretches(max(_STRETCHES, round(np.cbrt(self.members.max()))))

    def stretches(self, count: int) -> np.ndarray:
        """Number the rows by `count` runs of a series, or regions of a map, of about one size."""
        size = self.members.max() + 1
        count = min(count, size)
        numbers = np.arange(size) * count // size if self.places is None else _regions(self.places, count)
        return numbers[self.members]

    @property
    def strata(self) -> np.ndarray:
        """The block of each unit. Blocks of one unit are pooled, and those that cut through units do not count."""
        units = self.units
        strata = np.zeros(units.max() + 1, int)
        if self.blocks is None:
            return strata
        strata[units] = self.blocks
        if not np.array_equal(strata[units], self.blocks):
            return 0 * strata
        return renumbered(np.where(np.bincount(strata)[strata] > 1, strata, -1))

    @property
    def dof(self) -> int:
        """The degrees of freedom of a variance between units."""
        return max(len(self.strata) - self.strata.max() - 1, 1)

    def describe(self) -> str:
        rows = "the rows are" if self.groups is None else f"the rows are in {self.groups.max() + 1:,} groups"
        if self.is_ordered:
            rows += " that are" * (self.groups is not None) + (" a series" if self.is_series else " places on a map")
        rows += " independent" * self.is_by_row
        return rows + self.finding + ("" if self.blocks is None else f", within {self.blocks.max() + 1:,} blocks")


def _is_open(inputs: Inputs) -> bool:
    """Whether the user has left the question to the data, and these are whole tables that can answer it."""
    is_silent = inputs.dependence is None and inputs.coordinates is None
    is_text = any(schema.vocabulary for schema in inputs.schemas.views)
    return is_silent and not is_text and not inputs.on_disk and inputs.rows.present is None


def _regions(places: np.ndarray, count: int) -> np.ndarray:
    """Cut the places across their longest axis, and each part again, until there are `count` parts."""
    numbers = np.zeros(len(places), int)
    if count > 1:
        centred = places - places.mean(0)
        axis = np.linalg.svd(centred, full_matrices=False)[2][0]
        along = centred @ axis
        order = np.argsort(along if along[0] < 0 else -along, kind="stable")  # the axis has no sign of its own
        first, second = np.split(order, [len(places) * (count // 2) // count])
        numbers[first] = _regions(places[first], count // 2)
        numbers[second] = _regions(places[second], count - count // 2) + count // 2
    return numbers
