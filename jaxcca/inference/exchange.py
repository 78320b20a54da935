"""Which rows may change places, and a basis in which residuals still may."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.linalg
from scipy import sparse

from jaxcca._core.errors import InputError, require_choice
from jaxcca._resampling.dependence import Dependence

_NULL = 1e-5  # of a singular value, for columns of length 1
_LEAST_ALIKE = 8  # groups of one size


class Units(NamedTuple):
    """Sets of rows, all of one shape, that move as wholes. One changes places only with those of its class."""

    members: np.ndarray  # units × their rows
    classes: np.ndarray


class Design(NamedTuple):
    """`fixed` numbers the blocks that no row leaves. A series keeps its order, and is only shifted or reversed."""

    shapes: list[Units]
    fixed: np.ndarray
    is_series: bool = False

    @classmethod
    def of_dependence(cls, dependence: Dependence, n_given: int = 0) -> "Design":
        """Each of Z's `n_given` columns will use up one group of each size."""
        size, groups = dependence.size, dependence.groups
        fixed = np.zeros(size, int) if dependence.series or dependence.blocks is None else dependence.blocks
        if groups is None:
            return cls([Units(np.arange(size)[:, None], fixed)], fixed, dependence.series is not None)
        members = list(pd.Series(groups).groupby(groups).indices.values())
        fixed = fixed * all(np.ptp(fixed[rows]) == 0 for rows in members)  # labels that vary in a group are only Z's
        # A group moves among those of its size. Where a size is rare, its last rows are left out to match a smaller.
        shapes, waiting = [], []
        for length in sorted(set(map(len, members)), reverse=True):
            waiting += [rows for rows in members if len(rows) == length]
            if len(waiting) >= _LEAST_ALIKE + 3 * (
                n_given + len({fixed[rows[0]] for rows in waiting})
            ) or length == min(map(len, members)):
                alike, waiting = np.array([rows[:length] for rows in waiting]), []
                shapes.append(Units(alike, fixed[alike[:, 0]]))
        return cls(shapes, fixed)

    @classmethod
    def of(cls, blocks: np.ndarray, exchange: Any) -> "Design":
        """`blocks` is rows × levels, outermost first. The first level that moves whole gives the units.

        Shuffling within those units too would add little, and any subgroup of the permutations gives a valid test.
        """
        depth = blocks.shape[1]
        ways = list(exchange) if isinstance(exchange, tuple | list) else ["within"] * (depth - 1) + [exchange]
        for way in ways:
            require_choice("exchange", way, ("within", "whole"))
        if len(ways) != depth:
            raise InputError(f"exchange has {len(ways)} entries and blocks has {depth} column(s); give one for each")
        first = ways.index("whole") if "whole" in ways else depth
        fixed = np.unique(np.c_[0 * blocks[:, :1], blocks[:, :first]], axis=0, return_inverse=True)[1].ravel()
        if first == depth:
            return cls([Units(np.arange(len(blocks))[:, None], fixed)], fixed)
        found: dict[Any, list[list[int]]] = {}
        for rows in pd.DataFrame(blocks).groupby(list(range(first + 1))).indices.values():
            shape, members = _layout(rows, blocks[:, first + 1 :])
            found.setdefault(shape, []).append(members)
        return cls([Units(own, fixed[own[:, 0]]) for own in map(np.array, found.values())], fixed)

    @property
    def dof(self) -> int:
        """The dimension of what the permutations move."""
        return sum(own.members.shape[1] * (len(own.classes) - len(np.unique(own.classes))) for own in self.shapes)

    def orders(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """The rows as they are, and then `count` permutations."""
        orders = np.tile(np.arange(len(self.fixed), dtype=np.int32), (count + 1, 1))
        if self.is_series:
            rows = self.shapes[0].members[:, 0]
            for order, shift, way in zip(
                orders[1:], rng.integers(len(rows), size=count), rng.choice([1, -1], count), strict=True
            ):
                order[rows] = np.roll(rows[::way], shift)
            return orders
        for members, classes in self.shapes:
            for alike in pd.Series(classes).groupby(classes).indices.values():
                orders[1:, members[alike]] = members[rng.permuted(np.tile(alike.astype(np.int32), (count, 1)), axis=1)]
        return orders

    def without(self, nuisance: np.ndarray, views: Sequence[np.ndarray]) -> tuple["Design", list[np.ndarray]]:
        """The views less the `nuisance` columns and each class's mean, and the design that is left.

        Residuals are correlated between rows, which a permutation would undo. So, as in Theil's basis, one unit goes
        for each regressor, and the residuals are turned as little as possible onto the others. A unit's mean and each
        contrast among its rows have their own variance, so each is regressed apart. The rows that go become zero.
        """
        both = np.hstack([nuisance, *views])
        shapes, out = [], np.zeros((len(both), both.shape[1] - nuisance.shape[1]))
        for members, classes in self.shapes:
            strata = np.tensordot(scipy.linalg.helmert(members.shape[1], full=True), both[members.T], 1)
            parts = [np.hsplit(centred(own, classes), [nuisance.shape[1]]) for own in strata]
            bases = [_basis(z) for z, _ in parts]
            widest = max(bases, key=np.size)
            going = scipy.linalg.qr(widest.T, mode="r", pivoting=True)[1][: widest.shape[1]] if widest.size else []
            is_going = np.arange(len(classes))[:, None] == np.array(going, int)
            vacant, stays = _basis(centred(1.0 * is_going, classes)), ~is_going.any(1)
            for rows, basis, (_, x) in zip(members.T, bases, parts, strict=True):
                out[rows] = _turned(x - basis @ (basis.T @ x), basis, vacant)
            shapes.append(Units(members[stays], classes[stays]))
        return self._replace(shapes=shapes), np.hsplit(out, np.cumsum([x.shape[1] for x in views])[:-1])


def centred(x: np.ndarray, classes: np.ndarray) -> np.ndarray:
    _, codes, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    return x - (sparse.csr_array((1 / sizes[codes], (codes, np.arange(len(x))))) @ x)[codes]


def _layout(rows: np.ndarray, inner: np.ndarray) -> tuple[Any, list[int]]:
    """A unit's shape, and its rows in an order that matches those of any other unit of that shape."""
    if not inner.shape[1]:
        return len(rows), rows.tolist()
    parts = (_layout(rows[inner[rows, 0] == label], inner[:, 1:]) for label in pd.unique(inner[rows, 0]))
    shapes, members = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
    return shapes, [row for own in members for row in own]


def _basis(x: np.ndarray) -> np.ndarray:
    u, values, _ = np.linalg.svd(x, full_matrices=False)
    return u[:, values > _NULL]


def _turned(x: np.ndarray, source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """x has no part in `source`. Under the least rotation that takes that into `target`, it has none there."""
    u, cosines, vt = np.linalg.svd(target.T @ source, full_matrices=False)
    x = x - (target @ u + source @ vt.T) / (1 + cosines) @ ((target @ u).T @ x)
    return x - target @ (target.T @ x)
