"""How the scores of networks, or of whitened views, relate to the columns of a table."""

from collections.abc import Sequence

from jaxcca._core.arrays import formula, namespace
from jaxcca._core.batch import MAX_COLUMNS, Rows
from jaxcca._core.types import Dense
from jaxcca.data.inputs import Inputs
from jaxcca.linear._base import Structure
from jaxcca.stats.sums import column_means, inverse_sqrt, standardizer
from jaxcca.stats.whitening import NULL, cross_covariance, orthonormalizer, residuals


def are_tables(inputs: Inputs) -> bool:
    is_whole = inputs.is_dense and inputs.rows.present is None
    return is_whole and not any(schema.shape or schema.width > MAX_COLUMNS for schema in inputs.schemas.views)


@formula()
def structure_of(scores: Rows, tables: Sequence[Dense]) -> Structure:
    """All of it is given any features of Z that are beside the scores."""
    xp, z, weights = namespace(scores, tables), scores.given, scores.weights
    both = xp.hstack(scores.views)
    both -= column_means(both, weights)
    both = both if z is None else residuals(both, z, weights)
    both = standardizer(both, weights)(both)
    count, basis = both.shape[1], both if z is None else xp.hstack([both, orthonormalizer(z, weights)[0](z)])
    loadings, cross_loadings = [], []
    for view, x in enumerate(tables):
        correlations = cross_covariance(basis, x, weights) * standardizer(x, weights).weights
        correlations = correlations[:count] * inverse_sqrt(1 - xp.square(correlations[count:]).sum(0), NULL**0.5)
        each = xp.hsplit(correlations.T.clip(-1, 1), len(tables))
        loadings.append(each.pop(view))
        cross_loadings.append(xp.stack(each).mean(0))
    kurtosis = column_means(xp.square(both * both), weights).reshape(len(tables), -1).max(0)
    return Structure(loadings=tuple(loadings), cross_loadings=tuple(cross_loadings), kurtosis=kurtosis)
