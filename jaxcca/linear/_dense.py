"""Linear CCA of two dense views or more, from their joint covariance.

`of_pair`, `of_many` and `of_rows` can be traced, and so cannot raise: `checked` does that for them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.errors import RankError, warn
from jaxcca._core.types import Pair
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._base import Solution, Structure
from jaxcca.linear._joint import Joint
from jaxcca.stats.sums import blocks_of, column_means, mean_correlations, nonzero, total, weighted
from jaxcca.stats.whitening import residuals

Pairs = tuple[Pair, ...]


@formula("count", "standardize")
def of_pair(joint: Joint, count: int, ridge: Any = 0.0, pca: Any = np.inf, standardize: bool = True) -> Solution:
    """CCA. An infinite ridge gives PLS, which need not `standardize` the columns."""
    (wx, wy), ranks = joint.whiteners(ridge, pca)
    if not standardize:
        joint = joint._replace(axes=None)
        wx, wy = (joint.in_own_units(view, axes) for view, axes in enumerate((wx, wy)))
    (u, v), spectrum = canonical.cca(joint.white_cross(wx, wy), count, namespace(wx).minimum(*ranks))
    solution = joint.solution([wx @ u, wy @ v], ranks, [(0, 1)], ridge)
    return solution._replace(structure=solution.structure._replace(spectrum=spectrum))


@formula("count", "pairs", "links")
def of_many(
    joint: Joint, count: int, pairs: Pairs, links: Any = None, ridge: Any = 0.0, pca: Any = np.inf, rows: Any = None
) -> Solution:
    """Generalised CCA. The shared-target form, which `links` each view to itself, needs `rows` if some are missing."""
    (roots, ranks), links = joint.whiteners(ridge, pca), links or canonical.links_of(pairs, len(joint.bases))
    if links[0][0] and rows is not None:
        # A row's target is the mean over the views that it has.
        each = rows.present.any(1) / nonzero(rows.present @ np.diag(links))
        views = [b.then(w)(x) * each[:, None] ** 0.5 for b, w, x in zip(joint.bases, roots, rows.views, strict=True)]
        white = blocks_of(views, rows.weights)
    else:
        white = [[a.T @ joint.blocks[i][j] @ b for j, b in enumerate(roots)] for i, a in enumerate(roots)]
    found = canonical.gcca(white, count, links, ranks)
    return joint.solution([root @ w for root, w in zip(roots, found, strict=True)], ranks, pairs, ridge)


def of_rows(rows: Rows, count: int, pairs: Pairs, links: Any = None, ridge: Any = 0.0, pca: Any = np.inf) -> Solution:
    """`of_many`, for views of which some rows may be missing."""
    if rows.present is None:
        return of_many(Joint.of(rows), count, pairs, links, ridge, pca)
    rows = _filled(rows)
    return _measured(of_many(Joint.of(rows), count, pairs, links, ridge, pca, rows), rows, pairs, ridge)


@formula()
def _filled(rows: Rows) -> Rows:
    """Less Z's effect, where a view has the row. A row at the view's mean adds nothing to any sum of products."""

    def filled(i: int, x: Any) -> Any:
        mean = column_means(x, weights := rows.pair_weights(i, i))
        x = x if rows.given is None else mean + residuals(x - mean, rows.given, weights)
        return namespace(rows).where(rows.present[:, i, None], x, mean)

    return rows._replace(views=tuple(filled(*own) for own in enumerate(rows.views)), given=None)


@formula("pairs")
def _measured(found: Solution, rows: Rows, pairs: Pairs, ridge: Any) -> Solution:
    """With the correlations and variances of the rows that are really there."""
    xp, scores = namespace(found, rows), [project(x) for project, x in zip(found.projections, rows.views, strict=True)]
    rho, views = mean_correlations(rows._replace(views=tuple(scores)), pairs), range(len(scores))
    order = xp.argsort(xp.where(xp.any(xp.asarray(ridge)), 0, -rho), stable=True)
    sizes = [[rows.pair_weights(i, j).sum() - 1 for j in views] for i in views]
    spreads = [(sizes[i][i] / (total(rows.views[0], rows.weights) - 1)) ** 0.5 for i in views]
    scores = [t[:, order] * own for t, own in zip(scores, spreads, strict=True)]

    def between(i: int, j: int) -> Any:
        """Views that are seldom or never paired meet in the shared space."""
        measured = weighted(scores[i], rows.weights).T @ scores[j] / nonzero(sizes[i][j])
        return xp.where((i == j) | (rows.n_paired(i, j) > 2 * len(rho)), measured, xp.diag(rho[order]))

    projections = (p._replace(weights=p.weights[:, order] * s) for p, s in zip(found.projections, spreads, strict=True))
    structure = Structure(xp.block([[between(i, j) for j in views] for i in views]))
    return Solution(tuple(projections), rho[order], found.ranks, structure=structure)


def checked(found: Solution, count: int, given: bool = False) -> Solution:
    """On the host."""
    found = jax.device_get(found)
    require_ranks(ranks := tuple(map(int, found.ranks or ())), count, given)
    return found._replace(ranks=ranks)


def require_ranks(ranks: Sequence[int], count: int, given: bool) -> None:
    if count > (limit := min(ranks)):
        fix = f"use n_components <= {limit}" if limit else "a view has no variation left to correlate"
        raise RankError(
            f"n_components={count} is more than the smaller rank: the views have ranks "
            f"{' and '.join(map(str, ranks))}{' once Z is removed' * given}; {fix}",
            int(limit),
        )


def solve_pair(joint: Joint, count: int, ridge: Any = 0.0, pca: Any = np.inf, standardize: bool = True) -> Solution:
    dof = int(joint.dof)
    solution = checked(of_pair(joint, count, ridge, pca, standardize), count, dof < int(joint.size) - 1)
    structure, ranks = solution.structure, solution.ranks or ()
    if np.any(ridge) or sum(ranks) >= dof:  # then the classical tests do not apply
        return solution._replace(structure=structure._replace(spectrum=None))
    spectrum = np.asarray(structure.spectrum)[: min(ranks)].clip(max=1)
    return solution._replace(structure=structure._replace(spectrum=spectrum, sizes=np.array([*ranks, dof])))


def forced(ranks: Sequence[int], dof: int, ridges: Any = 0.0) -> int:
    """Two subspaces that do not fit side by side in the degrees of freedom must share this many directions.

    A view with a ridge can still be matched by one with none that fills them.
    """
    free = sorted(
        int(rank) for rank, ridge in zip(ranks, np.broadcast_to(ridges, len(ranks)), strict=True) if not ridge
    )
    if len(free) == 1:
        return int(min(ranks)) * (free[0] >= dof)
    return max(0, min(sum(free[-2:]) - dof, free[-2])) if free else 0


def warn_if_forced(ranks: Sequence[int], size: int, dof: int, ridges: Any = 0.0) -> None:
    if count := forced(ranks, int(dof), ridges):
        warn(
            f"{int(size)} rows are too few for views of rank {' and '.join(map(str, ranks))}: correlations of 1 are "
            f"forced for {count} component(s), whatever the data; set a ridge, such as ridge=0.1, or use fewer columns"
        )
