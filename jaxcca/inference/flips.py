"""The null distributions of the test: which parts of the rows change sign together, and in what basis.

If two views are unrelated given Z, the residuals of one may change sign, a unit at a time, and nothing else changes
(Hemerik, Goeman and Finos 2020). No spread is estimated, so units may have any spread and any size.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca.data.inputs import renumbered
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.statistics import Draws
from jaxcca.stats.bases import beside, indicators, orthonormal, standard, unit_columns
from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.sums import nonzero
from jaxcca.stats.whitening import NULL

MOST_PLACES = 5000  # the time to find their modes grows with the cube
_CHANGES = 100  # a change is measured over this part of a series
_SMALL_ROW = 0.1  # as a share of the mean square. A smaller row is not scaled up further
_AT_ONCE = 64  # draws that are held as bytes, before they are packed into bits


class Null(NamedTuple):
    """Rows in a basis where they may change sign, or else places.

    Attributes:
        name: How the draws are made, in words.
        rows: The views, and as `given` everything that must come off them.
        parts: Sets of rows that are regressed apart, as their variances differ. A row in none does not count.
        units: For each row, the number of the sign that it takes. With None, the rows are moved and not flipped.
        sizes: How much data each row stands for.
    """

    name: str
    rows: Rows
    parts: list[np.ndarray]
    units: np.ndarray | None
    sizes: np.ndarray

    def draws(self, count: int, sides: int, rng: np.random.Generator) -> Draws:
        """Draw signs, or cyclic shifts. The first draw changes nothing."""
        if self.units is None:
            shifts = rng.integers(self.rows.size, size=(count + 1, sides, 1), dtype=np.int32)
            directions = rng.choice(np.array([1, -1], np.int32), shifts.shape)
            shifts[0], directions[0] = 0, 1
            return Draws(np.dstack([shifts, directions]), functools.partial(_shifted_rows, self.rows.size))
        shapes = (
            (min(_AT_ONCE, count + 1 - done), sides, self.units.max() + 1) for done in range(0, count + 1, _AT_ONCE)
        )
        bits = np.concatenate([np.packbits(rng.integers(2, size=shape, dtype=np.int8), axis=2) for shape in shapes])
        bits[0] = 0
        return Draws(bits, functools.partial(_signs, self.units))

    def residuals(self, views: Sequence[np.ndarray], scores: Sequence[np.ndarray] = ()) -> tuple[list[np.ndarray], int]:
        """Return what Z and any earlier `scores` leave of the views, and its degrees of freedom.

        Residuals are correlated between rows, which a flip would undo. So, as in Theil's (1965) basis, one row becomes
        0 for each regressor, and the residuals are turned as little as possible onto the others.
        """
        z, x = np.hstack([self.rows.given, *scores]), np.hstack(views)
        rests, dof = np.zeros(x.shape), 0
        for part in self.parts:
            basis = orthonormal(z[part])
            rests[part] = beside(x[part], basis)
            dof += len(part) - basis.shape[1]
            if self.units is not None and basis.size:
                rests[part] = _vacated(rests[part], basis, self.sizes[part])
        return np.hsplit(rests, np.cumsum([view.shape[1] for view in views])[:-1]), dof


def _shifted_rows(size: int, codes: np.ndarray) -> np.ndarray:
    shifts, directions = np.dsplit(codes, 2)
    return (np.arange(size, dtype=np.int32) * directions + shifts) % size


def _signs(units: np.ndarray, bits: np.ndarray) -> np.ndarray:
    return 1 - 2 * np.unpackbits(bits, axis=2).view(np.int8).take(units, axis=2)


def nulls(rows: Rows, dependence: Dependence) -> list[Null]:
    """Return the nulls that a finding must stand out against. A series has three, as each alone fails on some kinds."""
    blocks = dependence.blocks
    if blocks is None and dependence.is_by_row and (levels := ManyLevels.of(rows.given)):
        blocks, rows = renumbered(levels.codes), rows._replace(given=rows.given[:, levels.others])
    rows, roots = prepared(rows)
    if blocks is not None and dependence.is_by_row:  # blocks may be too many for an indicator each
        rows, firsts, _ = _by_group(rows, roots, blocks)
        others = np.delete(np.arange(rows.size), firsts)
        return [Null("sign flips of rows, less their blocks' means", rows, [others], dependence.members, roots)]
    if blocks is not None:
        rows = rows._replace(given=np.hstack([rows.given, unit_columns(indicators(blocks).toarray() * roots[:, None])]))
    if not dependence.is_ordered:
        return [_flips("rows" if dependence.groups is None else "whole groups", rows, roots, dependence.members)]
    if not dependence.is_series:
        return [_spectral("spatial modes", rows, roots, dependence)]
    each = [_spectral("frequencies", rows, roots, dependence), _of_changes(rows, dependence)]
    return each + [unflipped("cyclic shifts", rows)] * (dependence.groups is None)


def prepared(rows: Rows) -> tuple[Rows, np.ndarray]:
    """Return the rows with a constant in Z, times the root of their weights; and those roots. Columns have length 1."""
    roots = np.ones(rows.size) if rows.weights is None else np.sqrt(rows.weights / rows.weights.mean())
    constant = np.ones((rows.size, 1))
    z = constant if rows.given is None else np.hstack([constant, standard(rows.given)])
    return Rows(tuple(map(standard, rows.views)), z).map(lambda x: unit_columns(x * roots[:, None])), roots


def unflipped(name: str, rows: Rows) -> Null:
    return Null(name, rows, [np.arange(rows.size)], None, np.ones(rows.size))


def _flips(name: str, rows: Rows, roots: np.ndarray, groups: np.ndarray) -> Null:
    """A group's mean varies more than the contrasts within it, so the two are regressed apart."""
    rows, firsts, sizes = _by_group(rows, roots, groups)
    return Null(f"sign flips of {name}", rows, [firsts, np.delete(np.arange(rows.size), firsts)], groups, sizes)


def _by_group(rows: Rows, roots: np.ndarray, groups: np.ndarray) -> tuple[Rows, np.ndarray, np.ndarray]:
    """Reflect each group so that its first row holds its mean, and the others contrasts.

    Also return the numbers of those first rows, and the root of the weight that each row now stands for.
    """
    firsts = np.unique(groups, return_index=True)[1]
    if len(firsts) == rows.size:
        return rows, firsts, roots
    members, sizes = indicators(groups), roots.copy()
    sizes[firsts] = np.sqrt(members.T @ roots**2)
    normal = roots.copy()  # of Householder's mirror
    normal[firsts] += sizes[firsts]
    normal = (normal / np.sqrt(members.T @ normal**2)[groups])[:, None]
    return rows.map(lambda x: x - 2 * normal * (members.T @ (normal * x))[groups]), firsts, sizes


def _spectral(name: str, rows: Rows, roots: np.ndarray, dependence: Dependence) -> Null:
    """Slow and fast parts are nearly independent: a series' cosines, or a map's modes (Wagner and Dray 2015)."""
    null = _flips(name, _of_one_size(rows), roots, dependence.members)
    means = null.parts[0]
    modes = None if dependence.places is None else _modes(dependence.places)

    def turned(x: np.ndarray) -> np.ndarray:
        x = x.copy()
        x[means] = scipy.fft.dct(x[means], norm="ortho", axis=0) if modes is None else modes.T @ x[means]
        return x

    return null._replace(rows=null.rows.map(turned), sizes=np.ones(rows.size))


def _modes(places: np.ndarray) -> np.ndarray:
    """Return the eigenvectors of the doubly centred distances. That kernel has no bandwidth to choose."""
    if len(places) > MOST_PLACES:
        raise InputError(
            f"coordinates has {len(places):,} places, and the limit is {MOST_PLACES:,}; "
            "pass regions of neighbouring places as groups= (--groups) too"
        )
    distances = scipy.spatial.distance.cdist(places, places)
    distances -= distances.mean(0)
    return np.linalg.eigh(distances - distances.mean(1, keepdims=True))[1]


def _of_changes(rows: Rows, dependence: Dependence) -> Null:
    """Views that jump at the same few rows, as between unlabelled runs, agree at every frequency but in few changes."""
    order = np.argsort(dependence.members, kind="stable")
    earlier = order[(np.arange(rows.size) - max(rows.size // _CHANGES, 1)).clip(0)]
    for _ in range(2):  # one pass falls short where the spreads differ much
        rows = _of_one_size(rows, as_z_predicts=True)
    changes = rows.map(lambda x: x[order] - x[earlier])
    every_row, runs = np.arange(rows.size), dependence.units[order]
    return Null("sign flips of runs of changes", _of_one_size(changes), [every_row], runs, np.ones(rows.size))


def _of_one_size(rows: Rows, as_z_predicts: bool = False) -> Rows:
    """Scale each row's residuals to about one size, so that wild times or places that two views share do not count.

    With `as_z_predicts`, only the part of a row's size that a regression on Z explains is evened out.
    """
    basis = orthonormal(rows.given)

    def scaled(x: np.ndarray) -> np.ndarray:
        x = unit_columns(beside(x, basis), NULL)
        squares = np.square(x).sum(1, keepdims=True)
        logs = np.log(nonzero(squares + _SMALL_ROW * squares.mean())) / 2
        if as_z_predicts:
            logs = basis @ (basis.T @ (logs - logs.mean()))
        return unit_columns(x / np.exp(logs))

    return rows._replace(views=tuple(map(scaled, rows.views)))


def _vacated(x: np.ndarray, basis: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Turn x, which has no part in `basis`, by the least rotation that leaves it 0 in one row for each regressor."""
    # What a vacated row held is spread over the others, and no longer flips as one. So small rows go first.
    pivots = scipy.linalg.qr((basis / sizes[:, None] ** 2).T, mode="r", pivoting=True)[1]
    vacant = pivots[: basis.shape[1]]
    u, cosines, vt = np.linalg.svd(basis[vacant])
    x = x - basis @ (vt.T / (1 + cosines) @ (u.T @ x[vacant]))
    x[vacant] = 0
    return x
