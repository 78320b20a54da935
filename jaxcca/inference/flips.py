"""The null distributions of the permutation test: which parts of the rows change sign together, and in what basis.

If two views are unrelated given Z, the residuals of one may change sign, a unit at a time, and nothing else changes
(Hemerik, Goeman and Finos 2020). No spread is estimated, so units may have any spread and any size.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # its parts load on first use
from jaxtyping import Float, Int

from jaxcca import linalg
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca._core.types import RowNumbers
from jaxcca.data.inputs import renumbered
from jaxcca.inference.dependence import Codes, Dependence, Places
from jaxcca.inference.statistics import Draws
from jaxcca.stats.covariances import centred_unit_columns, indicators, nonzero, unit_columns
from jaxcca.stats.whitening import NULL, ManyLevels, orthonormal, project_out

Columns = Float[np.ndarray, "rows columns"]
Roots = Float[np.ndarray, " rows"]  # the square root of the weight that each row stands for

MOST_PLACES = 5000  # the time to find their modes grows with the cube
_CHANGES_IN_A_SERIES = 100  # a change is measured over this part of it
_SMALL_ROW = 0.1  # as a share of the mean square. A smaller row is not scaled up further
_AT_ONCE = 64  # draws that are held as bytes, before they are packed into bits


class Null(NamedTuple):
    """The rows, in a basis where they may change sign or places if the views are unrelated.

    Attributes:
        name: How the draws are made, in words.
        rows: The views, and as `given` everything that must come off them.
        parts: Sets of rows that are regressed apart, as their variances differ. A row in none does not count.
        units: For each row, the number of the sign that it takes. With None, the rows are moved and not flipped.
        roots: The square root of the weight that each row stands for.
    """

    name: str
    rows: Batch
    parts: list[RowNumbers]
    units: Codes | None
    roots: Roots

    def draws(self, count: int, sides: int, rng: np.random.Generator) -> Draws:
        """Return a draw that changes nothing, and then `count` of signs or cyclic shifts for each side that moves."""
        total = count + 1
        if self.units is None:
            shifts = rng.integers(self.rows.size, size=(total, sides, 1), dtype=np.int32)
            directions = rng.choice(np.array([1, -1], np.int32), shifts.shape)
            shifts[0] = 0
            directions[0] = 1
            return Draws(np.dstack([shifts, directions]), functools.partial(_shifted_orders, self.rows.size))
        packed = []
        for start in range(0, total, _AT_ONCE):
            shape = (min(_AT_ONCE, total - start), sides, self.units.max() + 1)
            packed.append(np.packbits(rng.integers(2, size=shape, dtype=np.int8), axis=2))
        bits = np.concatenate(packed)
        bits[0] = 0
        return Draws(bits, functools.partial(_unpacked_signs, self.units))

    def residuals(self, scores: Sequence[Columns] = ()) -> tuple[list[Columns], int]:
        """Return what Z and any earlier `scores` leave of each view, and its degrees of freedom.

        Residuals are correlated between rows, which a flip would undo. So, as in Theil's (1965) basis, one row becomes
        0 for each regressor, and the residuals are turned as little as possible onto the others.
        """
        z = np.hstack([self.rows.given, *scores])
        x = np.hstack(self.rows.views)
        residuals = np.zeros(x.shape)
        dof = 0
        for part in self.parts:
            basis = orthonormal(z[part])
            residuals[part] = project_out(x[part], basis)
            dof += len(part) - basis.shape[1]
            if self.units is not None and basis.size:
                residuals[part] = _vacate_rows(residuals[part], basis, self.roots[part])
        ends = np.cumsum([view.shape[1] for view in self.rows.views])
        return np.hsplit(residuals, ends[:-1]), dof


def _shifted_orders(size: int, codes: Int[np.ndarray, "draws sides 2"]) -> Int[np.ndarray, "draws sides rows"]:
    """Expand each shift and direction to a new order of the rows."""
    shifts, directions = np.dsplit(codes, 2)
    return (np.arange(size, dtype=np.int32) * directions + shifts) % size


def _unpacked_signs(units: Codes, bits: np.ndarray) -> Int[np.ndarray, "draws sides rows"]:
    """Expand a bit for each unit to a sign for each row."""
    flips = np.unpackbits(bits, axis=2).view(np.int8)
    return 1 - 2 * flips.take(units, axis=2)


def _vacate_rows(x: Columns, basis: Columns, roots: Roots) -> Columns:
    """Turn x, which has no part in `basis`, by the least rotation that leaves it 0 in one row for each regressor."""
    # What a vacated row held is spread over the others, and no longer flips as one. So small rows go first.
    _, pivots = scipy.linalg.qr((basis / roots[:, None] ** 2).T, mode="r", pivoting=True)
    vacant = pivots[: basis.shape[1]]
    u, cosines, vt = np.linalg.svd(basis[vacant])
    x = x - basis @ (vt.T / (1 + cosines) @ (u.T @ x[vacant]))
    x[vacant] = 0
    return x


def nulls(rows: Batch, dependence: Dependence) -> list[Null]:
    """Return the nulls that a finding must stand out against. A series has three, as each alone fails on some kinds."""
    blocks = dependence.blocks
    if blocks is None and dependence.is_by_row:
        levels = ManyLevels.of(rows.given)
        if levels:  # their means come off as blocks' do, far sooner than by regression
            blocks = renumbered(levels.codes)
            rows = rows._replace(given=rows.given[:, levels.others])
    rows, roots = _standardize(rows)

    if blocks is not None and dependence.is_by_row:  # blocks may be too many for an indicator each
        rows, means, _ = _to_means_and_contrasts(rows, roots, blocks)
        contrasts = np.delete(np.arange(rows.size), means)
        return [Null("sign flips of rows, less their blocks' means", rows, [contrasts], dependence.members, roots)]
    if blocks is not None:
        block_columns = unit_columns(indicators(blocks).toarray() * roots[:, None])
        rows = rows._replace(given=np.hstack([rows.given, block_columns]))

    if not dependence.is_ordered:
        return [_group_flips("rows" if dependence.groups is None else "whole groups", rows, roots, dependence.members)]
    if not dependence.is_series:
        return [_spectral_flips("spatial modes", rows, roots, dependence)]
    series_nulls = [_spectral_flips("frequencies", rows, roots, dependence), _change_flips(rows, dependence)]
    if dependence.groups is None:
        series_nulls.append(_moves("cyclic shifts", rows))
    return series_nulls


def permutation_null(rows: Batch) -> Null:
    """Return the null of the user's own permutations."""
    standardized, _ = _standardize(rows)
    return _moves("permutations", standardized)


def _standardize(rows: Batch) -> tuple[Batch, Roots]:
    """Return the rows with a constant in Z, times the roots of their weights, in columns of length 1; and the roots."""
    roots = np.ones(rows.size) if rows.weights is None else np.sqrt(rows.weights / rows.weights.mean())
    z = np.ones((rows.size, 1))
    if rows.given is not None:
        z = np.hstack([z, centred_unit_columns(rows.given)])
    centred = Batch(tuple(map(centred_unit_columns, rows.views)), z)
    return centred.map(lambda x: unit_columns(x * roots[:, None])), roots


def _moves(name: str, rows: Batch) -> Null:
    """Return a null in which rows change places, and keep their signs."""
    return Null(name, rows, [np.arange(rows.size)], None, np.ones(rows.size))


def _group_flips(name: str, rows: Batch, roots: Roots, groups: Codes) -> Null:
    """Return a null in which groups flip whole. Means vary more than contrasts, so each is a part."""
    rows, means, roots = _to_means_and_contrasts(rows, roots, groups)
    contrasts = np.delete(np.arange(rows.size), means)
    return Null(f"sign flips of {name}", rows, [means, contrasts], groups, roots)


def _to_means_and_contrasts(rows: Batch, roots: Roots, groups: Codes) -> tuple[Batch, RowNumbers, Roots]:
    """Reflect each group so that its first row holds its mean, and the others contrasts within it.

    Also return the numbers of those first rows, and the root of the weight that each row now stands for.
    """
    _, firsts = np.unique(groups, return_index=True)
    if len(firsts) == rows.size:
        return rows, firsts, roots
    members = indicators(groups)
    new_roots = roots.copy()
    new_roots[firsts] = np.sqrt(members.T @ roots**2)
    normal = roots.copy()  # of Householder's mirror, for each group
    normal[firsts] += new_roots[firsts]
    normal = (normal / np.sqrt(members.T @ normal**2)[groups])[:, None]

    def reflect(x: Columns) -> Columns:
        along_normal = members.T @ (normal * x)
        return x - 2 * normal * along_normal[groups]

    return rows.map(reflect), firsts, new_roots


def _spectral_flips(name: str, rows: Batch, roots: Roots, dependence: Dependence) -> Null:
    """Return a null that flips a series' cosines, or a map's modes (Wagner and Dray 2015).

    Neighbouring rows are alike, but the slow and fast parts of their variation are nearly independent.
    """
    null = _group_flips(name, _even_out(rows), roots, dependence.members)
    means = null.parts[0]
    modes = None if dependence.places is None else _spatial_modes(dependence.places)

    def to_spectrum(x: Columns) -> Columns:
        x = x.copy()
        x[means] = scipy.fft.dct(x[means], norm="ortho", axis=0) if modes is None else modes.T @ x[means]
        return x

    return null._replace(rows=null.rows.map(to_spectrum), roots=np.ones(rows.size))


def _spatial_modes(places: Places) -> Float[np.ndarray, "places modes"]:
    """Return the eigenvectors of the doubly centred distances. That kernel has no bandwidth to choose."""
    if len(places) > MOST_PLACES:
        raise InputError(
            f"coordinates has {len(places):,} places, and the limit is {MOST_PLACES:,}; "
            "pass regions of neighbouring places as groups= (--groups) too"
        )
    distances = scipy.spatial.distance.cdist(places, places)
    distances -= distances.mean(0)
    _, modes = linalg.eigh(distances - distances.mean(1, keepdims=True))
    return modes


def _change_flips(rows: Batch, dependence: Dependence) -> Null:
    """Return a null that flips runs of a series' changes.

    Views that jump at the same few rows, as between unlabelled runs, agree at every frequency but in few changes.
    """
    order = np.argsort(dependence.members, kind="stable")
    lag = max(rows.size // _CHANGES_IN_A_SERIES, 1)
    every_row = np.arange(rows.size)
    earlier = order[(every_row - lag).clip(0)]
    for _ in range(2):  # one pass falls short where the spreads differ much
        rows = _even_out(rows, as_z_predicts=True)
    changes = _even_out(rows.map(lambda x: x[order] - x[earlier]))
    return Null("sign flips of runs of changes", changes, [every_row], dependence.units[order], np.ones(rows.size))


def _even_out(rows: Batch, as_z_predicts: bool = False) -> Batch:
    """Scale each row's residuals to about one size, so that wild times or places that two views share do not count.

    With `as_z_predicts`, only the part of a row's size that a regression on Z explains is evened out.
    """
    basis = orthonormal(rows.given)

    def scale(x: Columns) -> Columns:
        residuals = unit_columns(project_out(x, basis), NULL)
        squares = np.square(residuals).sum(1, keepdims=True)
        log_sizes = np.log(nonzero(squares + _SMALL_ROW * squares.mean())) / 2
        if as_z_predicts:
            log_sizes = basis @ (basis.T @ (log_sizes - log_sizes.mean()))
        return unit_columns(residuals / np.exp(log_sizes))

    return rows._replace(views=tuple(map(scale, rows.views)))
