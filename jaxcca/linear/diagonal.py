"""Uncentred CCA with diagonal whitening (Papasarantopoulos, Jiang and Cohen 2018, Figure 1)."""

import functools

import numpy as np

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, require_count
from jaxcca._core.types import Matrix
from jaxcca.linear import _passes as passes
from jaxcca.linear._by_passes import converged
from jaxcca.linear._canonical import leading_signs
from jaxcca.linear._iterative import Problem
from jaxcca.linear._lanczos import lanczos_pays
from jaxcca.linear._products import Frame
from jaxcca.stats.krylov import truncated_svd
from jaxcca.transforms.transform import as_matrix, require_finite


def diagonal_cca(x: Matrix, y: Matrix, n_components: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The SVD of D₁^(-1/2) XᵀY D₂^(-1/2), where D₁ and D₂ are the diagonals of XᵀX and YᵀY.

    XᵀY is never formed, so both views may be very wide. It runs on an accelerator if there is one, but not
    under jit.

    Args:
        x: Rows × columns, dense or sparse.
        y: The same rows.
        n_components: At most the columns of the narrower view.

    Returns:
        D₁^(-1/2) U, the singular values, and D₂^(-1/2) V. The values are not correlations, and may exceed 1.
    """
    x, y = to_host((as_matrix(x, "x"), as_matrix(y, "y")))
    require_count("n_components", n_components)
    if x.shape[0] != y.shape[0]:
        raise InputError(f"x has {x.shape[0]} rows and y has {y.shape[0]}; each row must be one sample of both")
    if n_components > (limit := min(x.shape[1], y.shape[1])):
        raise InputError(f"n_components={n_components} is out of range; use 1 to {limit}, the narrower view")
    require_finite((x, y), "a view")

    rows, ridges = Rows((x, y)), [np.inf, np.inf]
    ways, frame = functools.partial(passes.in_memory, rows), Frame.of(rows, centre=False)
    problem = Problem.by_passes(ways, rows, frame, ridges, (True, True), centre=False)
    if lanczos_pays(n_components):
        u, values, v = _by_lanczos(problem, x, y, n_components)
    else:
        found = converged(problem, n_components, ridges)
        (u, v), values = (
            (np.asarray(weights[:, :n_components]) for weights in found.weights),
            np.asarray(found.values[:n_components]),
        )
    factors = leading_signs(u) / np.sqrt(rows.size - 1)
    u, v = (np.asarray(weights * factors, np.float32) for weights in to_host(problem.on_columns([u, v])))
    return u, values, v


def _by_lanczos(problem: Problem, x: Matrix, y: Matrix, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ones = [np.full((width, 1), (x.shape[0] - 1) ** -0.5) for width in problem.widths]
    sx, sy = (inverse_lengths.astype(np.float32) for inverse_lengths in problem.on_columns(ones))
    x, y = x.astype(np.float32), y.astype(np.float32)
    v, values, u = truncated_svd(
        lambda u: sy * (y.T @ (x @ (sx * u))), lambda v: sx * (x.T @ (y @ (sy * v))), x.shape[1], count
    )
    return u, values, v
