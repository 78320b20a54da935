"""Linear CCA of two dense views or more, from their joint covariance."""

from collections.abc import Sequence

import numpy as np

from jaxcca.affine import column_means, standardizer
from jaxcca.errors import warn
from jaxcca.linear.joint import Joint
from jaxcca.protocol import Batch, Pair, Solution

MIN_PAIRED = 3  # with fewer rows in common, two views have no correlation to speak of


def solve_pair(joint: Joint, n_components: int, ridge: float = 0.0) -> Solution:
    """The SVD of the whitened cross-covariance. An infinite ridge gives PLS."""
    wx, wy = joint.whiteners(n_components, ridge)
    u, spectrum, v = _leading(wx.T @ joint.block(0, 1) @ wy, n_components)
    ranks = [wx.shape[1], wy.shape[1]]
    found = joint.solution([wx @ u, wy @ v], ranks)
    if not ridge and sum(ranks) < joint.room and found.structure:  # then the classical tests apply
        found.structure.update(spectrum=np.minimum(spectrum, 1), sizes=np.array([*ranks, joint.room]))
    return found


def _leading(matrix: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first left vectors, all the singular values, and the first right vectors."""
    if len(matrix) > matrix.shape[1]:
        return _leading(matrix.T, count)[::-1]
    squares, u = np.linalg.eigh(matrix @ matrix.T)  # a third of the time of an SVD, but blind to tiny values
    if squares[-count] > 1e-6 * squares[-1]:
        u, spectrum = u[:, : -count - 1 : -1], np.sqrt(np.maximum(squares[::-1], 0))
        return u, spectrum, matrix.T @ u / spectrum[:count]
    u, spectrum, vt = np.linalg.svd(matrix, full_matrices=False)
    return u[:, :count], spectrum, vt[:count].T


def solve_many(
    joint: Joint,
    n_components: int,
    pairs: Sequence[Pair],
    ridge: float = 0.0,
    weights: Sequence[float] | None = None,
    data: Batch | None = None,
) -> Solution:
    """The leading eigenvectors of the whitened views' covariances, of which only the `pairs` count.

    A view paired with itself gives the shared-target form. That needs the `data`, if rows are missing.
    """
    whiteners = joint.whiteners(n_components, ridge)
    ranks, shares = [w.shape[1] for w in whiteners], np.ones(len(whiteners)) if weights is None else np.array(weights)
    if (0, 0) in pairs and data and data.present is not None:
        # A row's target is the mean over the views that it has.
        white = [basis.then(w)(x, np.float64) for basis, w, x in zip(joint.bases, whiteners, data.views, strict=True)]
        rows = np.hstack(white) / np.sqrt(np.maximum(data.present @ shares, 1e-300))[:, None]
        blocks = (rows := rows * data.present.any(1)[:, None]).T @ rows
    else:
        blocks = np.block(
            [
                [a.T @ joint.block(i, j) @ b * ((i, j) in pairs or (j, i) in pairs) for j, b in enumerate(whiteners)]
                for i, a in enumerate(whiteners)
            ]
        )
    scale = np.repeat(np.sqrt(shares), ranks)
    vectors = np.linalg.eigh(scale[:, None] * blocks * scale)[1][:, : -n_components - 1 : -1]
    found = [w @ part for w, part in zip(whiteners, np.split(vectors, np.cumsum(ranks)[:-1]), strict=True)]
    return joint.solution(found, ranks, [(i, j) for i, j in pairs if i != j])


def solve_rows(
    data: Batch, n_components: int, pairs: Sequence[Pair], ridge: float = 0.0, weights: Sequence[float] | None = None
) -> Solution:
    """`solve_many`, for views of which some rows may be missing."""
    if (present := data.present) is None:
        return solve_many(Joint.of(data.views), n_components, pairs, ridge, weights)
    # A row at the view's mean adds nothing to any sum of products.
    filled = (np.where(has[:, None], x, column_means(x[has])) for x, has in zip(data.views, present.T, strict=True))
    data = data._replace(views=tuple(filled))
    found = solve_many(Joint.of(data.views), n_components, pairs, ridge, weights, data)
    scores = tuple(project(x, np.float64) for project, x in zip(found.projections, data.views, strict=True))
    correlations = mean_correlations(data._replace(views=scores), pairs)
    order, spreads = np.argsort(-correlations), np.sqrt((present.sum(0) - 1) / (len(present) - 1))
    projections = (p._replace(weights=p.weights[:, order] * s) for p, s in zip(found.projections, spreads, strict=True))
    return Solution(tuple(projections), correlations[order].astype(np.float32), found.ranks)


def mean_correlations(scores: Batch, pairs: Sequence[Pair]) -> np.ndarray:
    """Each component's correlation on the rows that a pair of views has, averaged over the pairs."""
    found = []
    for i, j in pairs:
        f, g = (scores.views[k][scores.paired(i, j)] for k in (i, j))
        if i != j and len(f) >= MIN_PAIRED:
            found.append((standardizer(f)(f, np.float64) * standardizer(g)(g, np.float64)).sum(0) / (len(f) - 1))
    return np.mean(found, axis=0)


def warn_if_forced(ranks: Sequence[int], rows: int, room: int) -> None:
    """Two subspaces that do not fit side by side in the `room` of the rows must share directions."""
    a, b = sorted(ranks)[-2:]
    if a + b > room:
        warn(
            f"{rows} rows are too few for views of rank {' and '.join(map(str, ranks))}: correlations of 1 are "
            f"forced for {min(a + b - room, a)} component(s), whatever the data; "
            "set a ridge, such as ridge=0.1, or use fewer columns"
        )
