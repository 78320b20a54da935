"""How rows depend on each other: in groups, blocks, a series or a map. Folds, draws and tests all take a `Dependence`.

What the user stated is taken as it is. Where they are silent, the data are asked two questions: whether some rows are
copies of others, and whether the order of the rows matters.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcca._core.devices import peek
from jaxcca._core.types import Dense, Matrix, RowNumbers
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.data.tables.screening import originals, spaced
from jaxcca.stats.covariances import centred_unit_columns, indicators
from jaxcca.stats.whitening import orthonormal, principal_scores, project_out, regressors

Codes = Int[np.ndarray, " rows"]  # a number from 0 for each row, which the rows of one group or level share
Places = Float[np.ndarray, "places axes"]
Features = Callable[[Matrix], Dense]  # from Z to what a model regresses on

_STRETCHES = 20  # of a series or a map. Fewer would cost power, and more would depend on each other

# The test of order.
_SHUFFLES = 199
_REACHED = 2  # if fewer shuffles reach the statistic, p ≤ 0.01
_TIE = 1e-6  # a shuffle that falls short by this share has reached it, but for rounding
_LEAST_DOF = 10  # with fewer, no order can stand out
_MOST_AXES = 32  # of each view, which bounds the time of a shuffle
_ROWS_PER_AXIS = 4  # with more axes than that, every view would span nearly the same space
_RUNS = 16  # of consecutive rows, which are all that is read of a long series
_RUN_LENGTH = 1024
_MOST_NUMBERS = 2**21  # the runs of wide views are shorter, so that they hold about this many
_SHORTEST_RUN = 128  # a shorter one would miss slow changes


class Dependence(NamedTuple):
    """How the rows of a study depend on each other. With no field set but `size`, they are independent.

    Attributes:
        size: The number of rows.
        groups: A number for each row. Those with one number describe one subject, and go everywhere together.
        blocks: A number for each row, of the stratum that it was sampled in.
        places: The coordinates of each group, or of each row if there are no groups.
        is_series: Whether each group, or else each row, may resemble those before it.
        finding: What the data showed and how to overrule it, if the user did not state it.
    """

    size: int
    groups: Codes | None = None
    blocks: Codes | None = None
    places: Places | None = None
    is_series: bool = False
    finding: str = ""

    @classmethod
    def stated(cls, inputs: Inputs) -> "Dependence":
        """Return what the user stated, by an argument or by an index. The data are not looked at."""
        groups = inputs.units
        places = inputs.coordinates
        if groups is not None and places is not None:  # a group's place is the mean of its rows'
            totals = np.column_stack([np.bincount(groups, axis) for axis in places.T])
            places = totals / np.bincount(groups)[:, None]
        return cls(inputs.rows.size, groups, inputs.blocks, places, inputs.dependence == "series")

    @classmethod
    def unordered(cls, inputs: Inputs) -> "Dependence":
        """Return what was `stated`. If the user is silent, the copies of a row are a group too."""
        dependence = cls.stated(inputs)
        if not _is_left_to_the_data(inputs) or dependence.groups is not None:
            return dependence
        copies = originals(inputs.rows.views[:2])
        if copies is None:
            return dependence
        finding = ' of copies (if they are equal by chance, state dependence="independent")'
        return dependence._replace(groups=renumbered(copies), finding=finding)

    @classmethod
    def of(cls, inputs: Inputs, features: Features | None = None) -> "Dependence":
        """Return the `unordered` dependence. If the user is silent, rows whose order matters are a series too.

        The order is judged by what these `features` of Z leave of the views, or by default Z itself.
        """
        dependence = cls.unordered(inputs)
        if not (_is_left_to_the_data(inputs) and inputs.is_dense):
            return dependence
        if not _order_matters(inputs, dependence.groups, features):
            return dependence
        finding = ', since their order matters in two views (if they are only sorted, state dependence="independent")'
        return dependence._replace(is_series=True, finding=finding)

    def take(self, rows: RowNumbers) -> "Dependence":
        """Return the dependence among these rows alone."""
        kept_groups, groups = np.unique(self.members[rows], return_inverse=True)
        return self._replace(
            size=len(rows),
            groups=None if self.groups is None else groups,
            blocks=None if self.blocks is None else renumbered(self.blocks[rows]),
            places=None if self.places is None else self.places[kept_groups],
        )

    @property
    def members(self) -> Codes:
        """The number of each row's group. Without groups, each row is a group of one."""
        return np.arange(self.size) if self.groups is None else self.groups

    @property
    def is_ordered(self) -> bool:
        """Whether neighbours in time or space may be alike."""
        return self.is_series or self.places is not None

    @property
    def is_by_row(self) -> bool:
        """Whether each row is a unit by itself."""
        return self.groups is None and not self.is_ordered

    @property
    def units(self) -> Codes:
        """The unit of each row: its group, or its stretch of a series or map. Units are nearly independent."""
        if not self.is_ordered:
            return self.members
        return self.stretches(max(_STRETCHES, round(np.cbrt(self.members.max()))))

    def stretches(self, count: int) -> Codes:
        """Number the rows by `count` runs of a series, or regions of a map, of about one size."""
        n_groups = self.members.max() + 1
        count = min(count, n_groups)
        if self.places is not None:
            return _regions(self.places, count)[self.members]
        return self.members * np.int64(count) // n_groups

    @property
    def strata(self) -> Int[np.ndarray, " units"]:
        """The block of each unit. Blocks of one unit are pooled, and those that cut through units do not count."""
        units = self.units
        strata = np.zeros(units.max() + 1, int)
        if self.blocks is None:
            return strata
        strata[units] = self.blocks
        if not np.array_equal(strata[units], self.blocks):
            return np.zeros_like(strata)
        is_alone = np.bincount(strata)[strata] == 1
        return renumbered(np.where(is_alone, -1, strata))

    @property
    def dof(self) -> int:
        """The degrees of freedom of a variance between units."""
        strata = self.strata
        return max(len(strata) - strata.max() - 1, 1)

    def describe(self) -> str:
        """Return a clause such as "the rows are in 30 groups, within 4 blocks"."""
        kinds = []
        if self.groups is not None:
            kinds.append(f"in {self.groups.max() + 1:,} groups")
        if self.is_ordered:
            kinds.append("a series" if self.is_series else "places on a map")
        kind = " that are ".join(kinds) if kinds else "independent"
        within = "" if self.blocks is None else f", within {self.blocks.max() + 1:,} blocks"
        return f"the rows are {kind}{self.finding}{within}"


def _is_left_to_the_data(inputs: Inputs) -> bool:
    """Say whether the user has not said how the rows depend, and they are whole tables in memory that can tell."""
    is_silent = inputs.dependence is None and inputs.coordinates is None
    is_text = any(schema.vocabulary for schema in inputs.schemas.views)
    return is_silent and not is_text and not inputs.on_disk and inputs.rows.present is None


def _regions(places: Places, count: int) -> Int[np.ndarray, " places"]:
    """Cut the places across their longest axis, and each part again, until there are `count` parts. Number those."""
    numbers = np.zeros(len(places), int)
    if count <= 1:
        return numbers
    centred = places - places.mean(0)
    _, _, axes = np.linalg.svd(centred, full_matrices=False)
    along = centred @ axes[0]
    if along[0] >= 0:  # an axis has no sign of its own, so the first place fixes it
        along = -along
    half = count // 2
    first, second = np.split(np.argsort(along, kind="stable"), [len(places) * half // count])
    numbers[first] = _regions(places[first], half)
    numbers[second] = half + _regions(places[second], count - half)
    return numbers


def _order_matters(inputs: Inputs, groups: Codes | None, features: Features | None) -> bool:
    """Test whether two views vary at the same frequencies along the rows, or along the groups.

    The statistic is the inner product of their periodograms. It is the sum of their squared cross-correlations at
    every lag, and so measures how far the order inflates a chance correlation. It must stand out against shuffles
    of whole rows, which makes the test exact. It must also stand out against shuffles of either view alone, since one
    exchangeable view is enough for valid sign flips, as when the rows are sorted by a column of the other.
    """
    views, basis = _views_and_regressors(inputs, groups, features)
    size, n_regressors = basis.shape
    if size - n_regressors < _LEAST_DOF:
        return False

    # Regression takes power from the same frequencies in every view, as when the rows are sorted by a label of Z.
    share_left = 1 - _periodogram(basis) / size
    n_axes = int(np.clip((size - n_regressors) // _ROWS_PER_AXIS, 1, _MOST_AXES))
    white_views = []
    excess_powers = []
    for x, schema in zip(views, inputs.schemas.views, strict=True):
        if schema.is_labels:  # it is among the regressors, so it would have no residuals
            axes = centred_unit_columns(x)
            expected = np.ones(len(share_left))
        else:
            axes = project_out(principal_scores(x, basis, n_axes), basis)
            expected = share_left
        white_views.append(orthonormal(axes)[:, -_MOST_AXES:].astype(np.float32))
        power = _periodogram(white_views[-1])
        excess_powers.append(power - expected * power.sum() / expected.sum())
    return _stands_out_from_shuffles(white_views, np.array(excess_powers))


def _stands_out_from_shuffles(views: list[np.ndarray], observed: Float[np.ndarray, "views frequencies"]) -> bool:
    """Say whether the centred periodograms of some pair of views agree more than under each of three shuffles."""
    statistics = observed @ observed.T
    threshold = statistics - _TIE * abs(statistics)
    first, second = np.triu_indices(len(views), 1)
    reached = np.zeros((3, len(first)), int)  # for shuffles of both views, of the first and of the second
    rng = np.random.default_rng(0)
    for _ in range(_SHUFFLES):
        order = rng.permutation(len(views[0]))
        shuffled = np.array([_periodogram(x[order]) for x in views])
        shuffled -= shuffled.mean(1, keepdims=True)
        of_both = shuffled @ shuffled.T
        of_one = shuffled @ observed.T
        reached += (np.array([of_both, of_one, of_one.T]) >= threshold)[:, first, second]
        if reached.max(0).min() >= _REACHED:
            return False
    return True


def _views_and_regressors(
    inputs: Inputs, groups: Codes | None, features: Features | None
) -> tuple[list[np.ndarray], Float[np.ndarray, "rows regressors"]]:
    """Return the views with a row for each group, and an orthonormal basis of all that the user has stated.

    That is Z, the blocks, and any view of labels. An order that those explain does not make a series.
    """
    rows = _rows_to_read(inputs)

    def by_group(x: np.ndarray) -> np.ndarray:
        if groups is None:
            return x
        members = indicators(renumbered(groups[rows]))
        return members.T @ centred_unit_columns(x) / np.sqrt(members.sum(0))[:, None]

    views = [by_group(peek(x, rows)) for x in inputs.rows.views]
    stated = [x for x, schema in zip(views, inputs.schemas.views, strict=True) if schema.is_labels]
    if inputs.has_table_z:
        z = peek(inputs.rows.given, rows)
        stated.append(by_group(np.asarray(features(z)) if features else z))
    if inputs.blocks is not None:
        stated.append(by_group(indicators(renumbered(inputs.blocks[rows])).toarray()))
    return views, regressors(np.hstack(stated) if stated else None, len(views[0]))


def _rows_to_read(inputs: Inputs) -> RowNumbers:
    """Return all the rows, or of a long series some evenly spaced runs."""
    size = inputs.rows.size
    width = sum(x.shape[1] for x in inputs.rows.views)
    length = min(max(_MOST_NUMBERS // _RUNS // width, _SHORTEST_RUN), _RUN_LENGTH)
    if size <= _RUNS * length:
        return np.arange(size)
    starts = spaced(size - length + 1, _RUNS)
    return (starts[:, None] + np.arange(length)).ravel()


def _periodogram(x: np.ndarray) -> Float[np.ndarray, " frequencies"]:
    """Return the power at each frequency above 0, summed over the columns."""
    transform = np.fft.rfft(x, axis=0)[1:]
    return (transform.real**2 + transform.imag**2).sum(1, dtype=float)
