"""One view's own persistence, and its own spread in each block, by maximum likelihood.

Filtering a slow series magnifies any error in those. If two views shared the error, it would pass for a correlation.
"""

import numpy as np
from scipy import sparse

from jaxcca._formulas.moments import nonzero
from jaxcca._inputs.copies import spaced
from jaxcca._resampling.dependence import Dependence, indicators

_COLUMNS, _LEAST_BLOCK, _MOST_BLOCKS, _ROUNDS = 48, 3, 200, 20


def refitted(dependence: Dependence, view: np.ndarray, z: np.ndarray) -> Dependence:
    """Turns of generalised least squares on `z`, and of the likeliest parameters for its residuals."""
    assert dependence.series
    size, x, series = len(view), view[:, spaced(view.shape[1], _COLUMNS)], dependence.series
    blocks = np.zeros(size, int) if dependence.blocks is None else dependence.blocks
    is_own = np.bincount(blocks)[blocks] >= max(_LEAST_BLOCK, size / _MOST_BLOCKS)
    _, blocks, counts = np.unique(np.where(is_own, blocks, -1), return_inverse=True, return_counts=True)
    spread = np.ones(size) if dependence.spread is None else dependence.spread
    members, gains = indicators(blocks), np.ones(len(counts))
    for _ in range(_ROUNDS):
        even_x, even_z = dependence.evened(x), dependence.evened(z)
        slopes = np.linalg.lstsq(even_z.T @ even_z, even_z.T @ even_x, 1e-12)[0]
        noise = np.square(even_x - even_z @ slopes).mean(0)
        if not (is_left := noise > 1e-10 * np.square(even_x).mean(0)).any():
            break
        rest = (x - z @ slopes)[:, is_left] / np.sqrt(noise[is_left]) / spread[:, None]
        squares, lagged, gain = np.square(rest).mean(1), (rest[1:] * rest[:-1]).mean(1), gains[blocks]
        ratio = lagged @ (gain[1:] * gain[:-1]) / nonzero((squares * gain**2)[1:-1].sum())
        persistence = float(np.clip(ratio * (1 + 3 / size), -0.99, 0.99))
        # The innovations' sum of squares is a quadratic form in the gains. Take a Newton step, and stay above 0.
        squares[1:-1] *= 1 + persistence**2
        between = members[1:].T @ sparse.diags_array(-persistence * lagged) @ members[:-1]
        form = np.diag(members.T @ squares) + (between + between.T).toarray()
        step = np.linalg.solve(form + np.diag(counts / gains**2), form @ gains - counts / gains)
        gains = np.clip(gains - step, gains / 2, 100)
        dependence = dependence._replace(spread=spread / gains[blocks], series=series._replace(persistence=persistence))
    return dependence
