"""The features of Z that a partial model regresses on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcca._core.arrays import is_traced
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix, Vector
from jaxcca.confounds import formula as _formula
from jaxcca.confounds.search import find_terms, leading_axes, simplified
from jaxcca.confounds.splines import Terms
from jaxcca.confounds.terms import Covariates, Part, Term
from jaxcca.data.schema import Schema
from jaxcca.stats.affine import Affine, dense
from jaxcca.stats.bases import beside, orthonormal, regressors
from jaxcca.stats.sums import nonzero
from jaxcca.transforms.scaling import MAX_RANGE, standardize_all
from jaxcca.transforms.transform import Transform, as_matrix, step_of
from jaxcca.transforms.whitening import SAMPLE

_MOST_PREDICTIONS = 32


def given_features(
    given: Any, views: Sequence[Any], *, labels: Sequence[range] = (), weights: Vector | None = None
) -> Transform:
    """Standardise Z, and add the curves and interactions of it that predict either view.

    The search is that of `fit`. It runs on the host, on at most 5,000 rows.

    Args:
        given: Z, as rows × columns of numbers.
        views: (x, y) for the same rows.
        labels: For each label in Z, the range of its indicator columns.
        weights: A frequency for each row, for the standardising.

    Returns:
        The transform from Z to its columns, followed by the leading predictions of the views.
    """
    if is_traced(given, views):
        raise InputError(
            "the number of features depends on the values, so fit them outside jit; the result can be traced"
        )
    rows = Rows(tuple(as_matrix(x, "a view") for x in views), as_matrix(given, "Z"), weights=weights)
    if len(views) != 2 or len({x.shape[0] for x in rows.matrices}) > 1:
        raise InputError("pass Z and two views with the same rows, as in given_features(z, (x, y))")
    width, starts = rows.given.shape[1], {span.start: list(map(str, span)) for span in labels}
    inner = {j for span in labels for j in span[1:]}
    return found_features(rows, Schema("Z", width, levels=[starts.get(j) for j in range(width) if j not in inner]))


def found_features(rows: Rows, schema: Schema) -> Transform:
    """Search before a model is trained. A network that gets fifty columns seldom finds the two that matter."""
    sample = rows.host_sample(SAMPLE).map(dense)
    basis, units = regressors(sample.given, sample.size), np.arange(sample.size)
    views = [leading_axes(x, basis) for x in sample.views]
    if sample.groups is not None:
        units = np.unique(sample.groups, return_inverse=True)[1]
    found = simplified(list(find_terms(Covariates(sample.given, schema), views, basis, units, needed=1)))
    if not found:
        return standardize_all(rows.given, rows.weights, MAX_RANGE)
    features = with_terms(Covariates(rows.given, schema, rows.weights), found)
    scaling, terms = features.steps
    functions = features(sample.given)[:, schema.width :]
    weights = _leading_predictions(functions, basis, np.hstack(views))
    values = tuple(own @ weights for own in terms.values)
    return Transform((scaling, terms.replace(values=values, mean=functions.mean(0) @ weights)))


def _leading_predictions(functions: np.ndarray, basis: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Return weights on the functions: their canonical variates with the views, given Z, that stand above noise."""
    rest, white = beside(functions, basis), orthonormal(beside(views, basis))
    # The ridge is worth half a row of a function's own scale. It tames one that few rows reach, and a new row may.
    values, vectors = np.linalg.eigh(rest.T @ rest)
    root = vectors / np.sqrt(values.clip(0) + 0.5)
    u, rho, _ = np.linalg.svd((rest @ root).T @ white, full_matrices=False)
    p, q = (min(x.shape[1] / max(len(basis) - basis.shape[1], 1), 0.5) for x in (rest, white))
    count = (rho > np.sqrt(p * (1 - q)) + np.sqrt(q * (1 - p))).sum()  # the edge of Wachter's law
    weights = root @ u[:, : np.clip(count, 1, _MOST_PREDICTIONS)]
    return weights / nonzero((functions @ weights).std(0))


def with_terms(covariates: Covariates, found: Sequence[Term]) -> Transform:
    """Return the map from Z to its columns and the terms that a search found, which keep their names."""
    scaling, terms = covariates.features([*covariates.linear, *found]).steps
    return Transform((scaling, terms.replace(names=tuple(_formula.written(term, covariates.schema) for term in found))))


def stated_features(covariates: Covariates, terms: str | None, splines: Sequence[str | int], dof: int) -> Transform:
    """Return the map from Z to the user's `terms`; or else to every column, and `splines` of some."""
    schema = covariates.schema
    if terms is not None:
        return covariates.features(_formula.parse(terms, schema, dof))
    starts = [span.start for span in schema.spans]
    columns = sorted({starts.index(schema.position(name, "splines")) for name in splines})
    return covariates.features([*covariates.linear, *((Part("ns", (column,), dof),) for column in columns)])


def leak_predictors(transform: Transform | None, given: Matrix) -> np.ndarray:
    """Return what the forests may predict the scores from: Z, and the first few functions of it that `fit` found."""
    if transform and (terms := step_of(transform, Terms)):
        return np.hstack([given, transform(given)[:, len(terms.kept) :][:, :4]])
    affine = step_of(transform, Affine)
    return transform(given) if transform and affine and affine.weights.ndim == 2 else dense(given)
