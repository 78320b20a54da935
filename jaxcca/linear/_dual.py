"""The dual form, for a view with more columns than rows.

Every useful weight vector of such a view is a mixture of its rows. So `Joint` replaces the view by its coordinates in a
basis of the rows, and never forms a covariance of columns × columns.
"""

from typing import NamedTuple

import numpy as np

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.types import Dense, Vector
from jaxcca.linalg import Affine
from jaxcca.linear._solution import Weights
from jaxcca.stats.covariances import inverse_sqrt, nonzero, standardizer, total, weighted
from jaxcca.stats.whitening import NULL, residuals, whitener


class Dual(NamedTuple):
    """A map from a wide view to an orthonormal basis of its rows. Those directions are `rows.T @ root`, never formed.

    Attributes:
        mean: The mean of each column.
        scale: The factors that standardise the columns.
        units: The factors on the columns of `rows`. They differ from `scale` only if the model does not standardise.
        rows: The view's scaled residuals given Z.
        root: Rows × rows, which whitens their Gram matrix.
    """

    mean: Vector
    scale: Vector
    units: Vector
    rows: Dense
    root: Dense

    def then(self, weights: Weights) -> Affine:
        """Return the map from the view to the scores that have these weights on the basis."""
        return Affine(self.mean, self.units[:, None] * self._directions(weights))

    def standardized_weights(self, weights: Weights) -> Weights:
        """Turn weights on the basis into weights on the standardised columns."""
        return self._directions(weights) * (self.units / nonzero(self.scale))[:, None]

    def loadings(self, covariances: Weights) -> Weights:
        """Turn the covariances of the coordinates with some scores into those of the standardised columns."""
        return self._directions(covariances) * (self.scale / nonzero(self.units))[:, None]

    def _directions(self, coordinates: Weights) -> Weights:
        return self.rows.T @ (self.root @ coordinates)


@formula("standardize")
def dual_form(view: Dense, given: Dense | None, weights: Vector | None, standardize: bool) -> tuple[Dual, Dense]:
    """Return a basis of the view's rows given Z, and their coordinates in it, which are rows × rows."""
    xp = namespace(view, given)
    scaler = standardizer(view, weights)
    rest = scaler(view)
    scale = scaler.weights
    if given is not None:
        rest = residuals(rest, given, weights)
        variances = xp.einsum("ij,ij->j", weighted(rest, weights), rest) / (total(view, weights) - 1)
        rescale = inverse_sqrt(variances, NULL)
        rest = rest * rescale
        scale = scale * rescale
    if weights is not None:  # a row of no weight must not widen the basis
        rest = weighted(rest, weights > 0)
    units = scale
    if not standardize:
        deviations = relative_deviations(scale)
        rest = rest * deviations
        units = scale * deviations

    gram = rest @ rest.T
    width = view.shape[1]
    # The other centred rows span the last. Without it they are mostly independent, and quicker to whiten.
    is_kept = np.arange(len(gram)) < len(gram) - 1
    root = whitener(xp.where(np.outer(is_kept, is_kept), gram / width, 0)).matrix
    root = xp.where(is_kept[:, None], root / width**0.5, 0)
    return Dual(scaler.mean, scale, units, rest, root), gram @ root


def relative_deviations(scale: Vector) -> Vector:
    """Return the columns' standard deviations as shares of the largest, given the factors that standardise them."""
    deviations = (scale > 0) / nonzero(scale)
    return deviations / nonzero(deviations.max())
