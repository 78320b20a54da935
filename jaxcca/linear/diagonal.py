"""Uncentred CCA with diagonal whitening (Papasarantopoulos, Jiang and Cohen 2018, Figure 1)."""

import numpy as np
from scipy import sparse

from jaxcca._core.errors import InputError, require_count
from jaxcca._core.types import Matrix
from jaxcca._formulas.canonical import leading_signs
from jaxcca._formulas.krylov import truncated_svd


def diagonal_cca(x: Matrix, y: Matrix, n_components: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The SVD of D₁^(-1/2) XᵀY D₂^(-1/2), where D₁ and D₂ are the diagonals of XᵀX and YᵀY.

    This runs on the host. XᵀY is never formed, so both views may be very wide if they are sparse.

    Args:
        x: Rows × columns, dense or sparse.
        y: The same rows.
        n_components: At most the columns of the narrower view.

    Returns:
        D₁^(-1/2) U, the singular values, and D₂^(-1/2) V. The values are not correlations, and may exceed 1.
    """
    x, y = (sparse.csr_array(view, dtype=np.float32) for view in (x, y))
    require_count("n_components", n_components)
    if x.shape[0] != y.shape[0]:
        raise InputError(f"x has {x.shape[0]} rows and y has {y.shape[0]}; each row must be one sample of both")
    if n_components > (limit := min(x.shape[1], y.shape[1])):
        raise InputError(f"n_components={n_components} is out of range; use 1 to {limit}, the narrower view")
    if not (np.isfinite(x.data).all() and np.isfinite(y.data).all()):
        raise InputError("a view holds NaN or infinity; fill those values in, or drop their rows")
    sx, sy = _inverse_lengths(x), _inverse_lengths(y)
    v, values, u = truncated_svd(
        lambda u: sy * (y.T @ (x @ (sx * u))), lambda v: sx * (x.T @ (y @ (sy * v))), x.shape[1], n_components
    )
    signs = leading_signs(u)
    return sx * u * signs, values, sy * v * signs


def _inverse_lengths(x: Matrix) -> np.ndarray:
    """Of each column; 0 for one that never fires."""
    squares = x.astype(np.float64).power(2).sum(0)
    return ((squares > 0) / np.sqrt(np.where(squares > 0, squares, 1))).astype(np.float32)[:, None]
