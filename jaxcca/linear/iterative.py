"""CCA of views that are too wide for a covariance, as a pure function."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca._core.arrays import is_traced, on_device, precise
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, require_count, require_range
from jaxcca._core.meshes import on_any_mesh
from jaxcca.encoders.sparse_rows import is_packed, pack
from jaxcca.linear import _canonical as canonical
from jaxcca.linear._iterative import MOST_PASSES, Problem, Variates
from jaxcca.stats.affine import dense
from jaxcca.transforms.transform import as_matrix, require_finite


class Iterated(NamedTuple):
    """The result of `iterative_cca`.

    Attributes:
        correlations: Of the scores given Z, as a mean over the pairs of views. With a ridge, they are in the order of
            its objective.
        weights: Columns × components for each view. The scores have variance 1 given Z.
        converged: Whether every component is within the tolerance. If it is false, the rest is only an estimate.
        passes: Over the rows.
    """

    correlations: Any
    weights: tuple[Any, ...]
    converged: Any
    passes: Any


@precise
@on_any_mesh
def iterative_cca(
    views: Sequence[Any],
    n_components: int,
    ridge: float | Sequence[float],
    *,
    given: Any = None,
    weights: Any = None,
    tolerance: float = 3e-4,
    max_passes: int = MOST_PASSES,
) -> Iterated:
    """Find the leading components from products with the rows alone, by LOBPCG (Knyazev 2001).

    It works under jit and vmap, but not grad. The settings must be Python numbers.

    Args:
        views: Two or more, each dense, a SciPy matrix or `SparseRows`. Dense columns are standardised.
        n_components: At most the columns of the narrowest view.
        ridge: A share of a view's mean variance: one number, or one for each view. Infinity gives PLS. A view with few
            columns or a small ridge has its own covariance formed. One of over 8,192 columns needs a ridge.
        given: Z, whose linear effect is removed.
        weights: A frequency for each row.
        tolerance: For the length of each component's residual, as a share of its eigenvalue.
        max_passes: When to give up.

    Returns:
        The components, and whether they converged. They are JAX arrays if any input is.

    >>> import jaxcca
    >>> left, right, _ = jaxcca.data.digit_halves()
    >>> found = iterative_cca((left, right), 2, ridge=0.1)
    >>> bool(found.converged), found.correlations.round(2)
    (True, array([0.81, 0.8 ]))
    """
    ridges: list[Any] = list(ridge) if isinstance(ridge, tuple | list) else [ridge] * len(views)
    if len(views) < 2 or len(ridges) != len(views):
        raise InputError("pass two views or more, as in (x, y), with one ridge or one for each")
    for value in ridges:
        if value != np.inf:
            require_range("ridge", value, 0)
    rows = _checked_rows(views, given, weights)
    require_count("n_components", n_components, most=min(x.shape[1] for x in rows.views))

    pairs = tuple(itertools.combinations(range(len(views)), 2))
    links, problem = canonical.links_of(pairs, len(views)), Problem.of(rows, ridges)
    found = problem.solve(n_components, ridges, links, tolerance=tolerance, most_passes=max_passes)
    variates = Variates.of(found, problem.covariances, n_components, pairs, any(ridges))
    result = Iterated(
        variates.correlations, problem.on_columns(variates.weights), found.error <= tolerance, found.passes
    )
    if is_traced(result):
        return result
    return jax.device_put(jax.device_get(result)) if on_device(rows) else jax.device_get(result)


def _checked_rows(views: Sequence[Any], given: Any, weights: Any) -> Rows:
    matrices = tuple(x if is_packed(x) else as_matrix(x, f"view {view}") for view, x in enumerate(views))
    given = None if given is None else dense(as_matrix(given, "Z"))
    weights = None if weights is None else as_matrix(weights, "weights")[:, 0]
    rows = Rows(matrices, given, weights=weights)
    if len({x.shape[0] for x in (*matrices, given, weights) if x is not None}) > 1:
        raise InputError("the inputs have different numbers of rows; row i of each must be the same sample")
    if on_device(rows) or any(map(is_packed, matrices)):
        return jax.device_put(pack(rows))
    require_finite(rows, "an input")
    return rows
