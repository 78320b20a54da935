"""Linear CCA of two dense views or more, from their joint covariance.

`of_pair`, `of_many` and `of_rows` can be traced, and so cannot raise: `checked` does that for them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxcca._core.batch import Pair, Rows
from jaxcca._core.errors import RankError, warn
from jaxcca._formulas import canonical
from jaxcca._formulas.moments import blocks_of, column_means, mean_correlations, nonzero, total
from jaxcca._formulas.whitening import whitener
from jaxcca._runtime.arrays import formula, namespace
from jaxcca.linear._base import Solution
from jaxcca.linear._joint import Joint

Pairs = tuple[Pair, ...]
Shares = tuple[float, ...] | None


@formula("count")
def of_pair(joint: Joint, count: int, ridge: Any = 0.0) -> Solution:
    """CCA. An infinite ridge gives PLS."""
    (wx, x_rank), (wy, y_rank) = (whitener(joint.blocks[i][i], ridge) for i in (0, 1))
    (u, v), spectrum = canonical.cca(wx.T @ joint.blocks[0][1] @ wy, count, namespace(wx).minimum(x_rank, y_rank))
    found = joint.solution([wx @ u, wy @ v], (x_rank, y_rank), [(0, 1)])
    return found._replace(structure={**(found.structure or {}), "spectrum": spectrum})


@formula("count", "pairs", "shares")
def of_many(
    joint: Joint, count: int, pairs: Pairs, ridge: Any = 0.0, shares: Shares = None, rows: Rows | None = None
) -> Solution:
    """Generalised CCA. The shared-target form, which pairs each view with itself, needs `rows` if some are missing."""
    roots, ranks = zip(*(whitener(own[i], ridge) for i, own in enumerate(joint.blocks)), strict=True)
    shares = shares or (1.0,) * len(roots)
    if (0, 0) in pairs and rows is not None:
        # A row's target is the mean over the views that it has.
        each = rows.present.any(1) / nonzero(rows.present @ np.divide(shares, max(shares)))
        views = [b.then(w)(x) * each[:, None] ** 0.5 for b, w, x in zip(joint.bases, roots, rows.views, strict=True)]
        white = blocks_of(views, rows.weights)
    else:
        white = [[a.T @ joint.blocks[i][j] @ b for j, b in enumerate(roots)] for i, a in enumerate(roots)]
    found = canonical.gcca(white, count, pairs, shares, ranks)
    return joint.solution([root @ w for root, w in zip(roots, found, strict=True)], ranks, pairs)


def of_rows(rows: Rows, count: int, pairs: Pairs, ridge: Any = 0.0, shares: Shares = None) -> Solution:
    """`of_many`, for views of which some rows may be missing."""
    if rows.present is None:
        return of_many(Joint.of(rows), count, pairs, ridge, shares)
    rows = _filled(rows)
    return _measured(of_many(Joint.of(rows), count, pairs, ridge, shares, rows), rows, pairs)


@formula()
def _filled(rows: Rows) -> Rows:
    """A row at the view's mean adds nothing to any sum of products."""
    means = [column_means(x, rows.pair_weights(i, i)) for i, x in enumerate(rows.views)]
    filled = (namespace(rows).where(rows.present[:, i, None], x, means[i]) for i, x in enumerate(rows.views))
    return rows._replace(views=tuple(filled))


@formula("pairs")
def _measured(found: Solution, rows: Rows, pairs: Pairs) -> Solution:
    """With the correlations and variances of the rows that are really there."""
    scores = tuple(project(x) for project, x in zip(found.projections, rows.views, strict=True))
    rho = mean_correlations(rows._replace(views=scores), pairs)
    order, everything = (-rho).argsort(), total(rows.views[0], rows.weights)
    spreads = (((rows.pair_weights(i, i).sum() - 1) / (everything - 1)) ** 0.5 for i in range(len(scores)))
    projections = (p._replace(weights=p.weights[:, order] * s) for p, s in zip(found.projections, spreads, strict=True))
    return Solution(tuple(projections), rho[order], found.ranks)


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


def solve_pair(joint: Joint, count: int, ridge: float = 0.0) -> Solution:
    dof = int(joint.dof)
    found = checked(of_pair(joint, count, ridge), count, dof < int(joint.size) - 1)
    structure, ranks = dict(found.structure or {}), found.ranks or ()
    spectrum = structure.pop("spectrum")[: min(ranks)]
    if not ridge and sum(ranks) < dof:  # then the classical tests apply
        structure.update(spectrum=np.minimum(spectrum, 1), sizes=np.array([*ranks, dof]))
    return found._replace(structure=structure)


def warn_if_forced(ranks: Sequence[int], size: int, dof: int) -> None:
    """Two subspaces that do not fit side by side in the degrees of freedom must share directions."""
    a, b = sorted(ranks)[-2:]
    if a + b > int(dof):
        warn(
            f"{int(size)} rows are too few for views of rank {' and '.join(map(str, ranks))}: correlations of 1 are "
            f"forced for {min(a + b - int(dof), a)} component(s), whatever the data; "
            "set a ridge, such as ridge=0.1, or use fewer columns"
        )
