"""The features of Z that a partial model regresses on."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Matrix, Vector
from jaxcca._formulas.affine import Affine, dense
from jaxcca._runtime.arrays import is_traced, to_host
from jaxcca.transforms._scaling import MAX_RANGE, standardize_all
from jaxcca.transforms._search import find_terms
from jaxcca.transforms._splines import Terms
from jaxcca.transforms._transform import Transform, as_matrix, step_of
from jaxcca.transforms._whitening import SAMPLE, default_ridge, whiten


def given_features(
    given: Any, views: Sequence[Any], *, labels: Sequence[range] = (), weights: Vector | None = None
) -> Transform:
    """Standardise Z, and add the curves and interactions of it that predict the views.

    The search is over splines of single columns, of pairs, and of a few weighted sums. It runs on the host, on at most
    5,000 rows. A Z of over 256 columns of numbers, or with more columns than a third of those rows, is not searched.

    Args:
        given: Z, as rows × columns of numbers.
        views: (x, y) for the same rows.
        labels: For each label in Z, the range of its indicator columns.
        weights: A frequency for each row, for the standardising.

    Returns:
        The transform from Z to its columns that matter, followed by the leading predictions of the views.
    """
    if is_traced(given, views):
        raise InputError(
            "the number of features depends on the values, so fit them outside jit; the result can be traced"
        )
    rows = Rows(tuple(as_matrix(x, "a view") for x in views), as_matrix(given, "Z"))
    if len(views) != 2 or len({x.shape[0] for x in rows.matrices}) > 1:
        raise InputError("pass Z and two views with the same rows, as in given_features(z, (x, y))")
    scaling, sample = standardize_all(rows.given, weights, max_range=MAX_RANGE), rows.host_sample(SAMPLE)
    white = [whiten(x.astype(float), ridge=default_ridge(rows.size, x.shape[1]))(x) for x in sample.views]
    terms = find_terms(scaling(sample.given), labels, white)
    return scaling.then(terms) if terms else scaling


def given_splines(given: Matrix, columns: Sequence[int], dof: int, weights: Vector | None) -> Transform:
    """Standardise Z, and add natural cubic splines of these columns."""
    scaling = standardize_all(given, weights, max_range=MAX_RANGE)
    z = scaling(to_host(given))
    curved = [j for j in columns if len(np.unique(z[:, j])) > 2]  # a line goes through any two
    return scaling.then(Terms.natural(z, curved, dof)) if curved else scaling


def leak_predictors(transform: Transform | None, given: Matrix) -> np.ndarray:
    """What a check for leaks may predict the scores from: Z, and the first few functions of it that `fit` found."""
    if transform and (terms := step_of(transform, Terms)):
        return np.hstack([given, transform(given)[:, len(terms.kept) :][:, :4]])
    affine = step_of(transform, Affine)
    return transform(given) if transform and affine and affine.weights.ndim == 2 else dense(given)
