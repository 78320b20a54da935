"""Choosing a penalty by cross-validation inside `fit`: where correlations of 1 would be forced, or views are wide."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca._core.model import M, Model, settings
from jaxcca._core.types import Dense
from jaxcca.data.inputs import Inputs
from jaxcca.data.tables.screening import DIGESTED, row_digests, spaced
from jaxcca.inference.cross_fitting import mean_held_out
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.folds import Folds, make_folds
from jaxcca.linear._base import PenalizedModel, chosen_from, unpenalized
from jaxcca.linear._joint import Joint
from jaxcca.linear._solution import count_forced
from jaxcca.linear._spectral import allowed_passes, rough_solver
from jaxcca.linear._wide import FEW_COMPONENTS, default_ridges
from jaxcca.selection import choose, tuning_scores
from jaxcca.stats.covariances import mean_and_centred, mean_correlations
from jaxcca.stats.whitening import residuals

_RIDGES_WHEN_FORCED = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)  # a smaller one would leave correlations near 1
_FEW_COLUMNS = 64  # mostly enough to show that rows differ
_MOST_COUNTED = 100_000  # rows. No covariance that fits in memory could force correlations on more

# For the iterative solver.
_FACTORS = (1 / 27, 1 / 9, 1 / 3, 1, 3, 9, 27)  # on its default ridges
_ROWS_PER_COLUMN = 20  # with more, the default ridge is small, and its exact value hardly matters
_LEAST_ROWS = 200  # with fewer, one fold is too small to choose by


def with_ridge(model: M, inputs: Inputs, rows: Batch) -> M:
    """Return the model with a chosen ridge, if it needs one and has none. The `rows` have the features of Z."""
    if _leaves_ridge_open(model) and allowed_passes(model, rows):
        return _with_ridge_by_warm_starts(model, inputs, rows)
    if not lacks_ridge(model, inputs, rows):
        return model
    try:
        folds = make_folds(inputs, Dependence.of(inputs))
        if rows.present is not None:
            raise InputError("some rows lack a view")
    except InputError as error:
        raise InputError(
            f"with {rows.size} rows, correlations of 1 are forced whatever the data, and no ridge can be chosen by "
            f"cross-validation, since {str(error).partition(';')[0]}; set one, such as ridge=1.0 (--ridge)"
        ) from None
    grid = [{"ridge": ridge} for ridge in _RIDGES_WHEN_FORCED]
    models = [model.replace(**point) for point in grid]
    return chosen_from(best_by_folds(models, rows, folds), grid)


def best_by_folds(models: Sequence[Any], rows: Batch, folds: Folds) -> Any:
    """Return the linear model with the best held-out correlations. Those that differ only in penalties run together."""
    are_alike = len(set(map(unpenalized, models))) == 1
    batches = [models] if are_alike else [[model] for model in models]
    scores = [tuning_scores(mean_held_out(batch, rows, folds)) for batch in batches]
    return models[choose(np.concatenate(scores))]


def lacks_ridge(model: Model, inputs: Inputs, rows: Batch) -> bool:
    """Say whether the user gave no ridge, and correlations of 1 are forced without one."""
    if not (isinstance(model, PenalizedModel) and _leaves_ridge_open(model) and inputs.is_dense):
        return False
    widths = [x.shape[1] for x in rows.views]
    z_width = 0 if rows.given is None else rows.given.shape[1]
    # Equal rows add no degree of freedom. A glance at a few rows and columns mostly shows that enough of them differ.
    glance = 2 * (sum(widths) + z_width), _FEW_COLUMNS
    for n_rows, n_columns in (glance, (_MOST_COUNTED, DIGESTED)):
        picked = spaced(rows.size, n_rows)
        n_distinct = len(picked)
        if rows.present is None:
            n_distinct = len(np.unique(row_digests(rows.views, picked, n_columns)))
        if not count_forced(widths, n_distinct - 1 - z_width):  # ranks can only be lower than widths
            return False
    if allowed_passes(model, rows):  # finding the ranks would cost more than the fit
        return True
    joint = Joint.of(rows._replace(present=None))
    _, ranks = joint.whiteners(0.0, model.penalty(widths).pca)
    n_copies = rows.size - n_distinct
    return bool(count_forced(ranks, int(joint.dof) - n_copies))


def _leaves_ridge_open(model: Model) -> bool:
    return settings(model).get("ridge", 0) is None


def _with_ridge_by_warm_starts(model: Any, inputs: Inputs, rows: Batch) -> Any:
    """Return the model with ridges found by going up or down from the defaults while one fold's correlations rise.

    It is for views that only the iterative solver can afford. Each rough solution starts from the one before.
    """
    if not inputs.is_dense and not _is_worth_tuning(model, inputs, rows):
        return model
    defaults = default_ridges([x.shape[1] for x in rows.views], float(rows.total_weight))
    try:
        first_split = next(make_folds(inputs, Dependence.of(inputs)).splits())
    except InputError:  # no rows can be held out
        return model.replace(ridge=tuple(defaults))
    seen, held = rows.take_each(*first_split)
    held = to_host(held)
    solve = rough_solver(model, seen)

    ladder = [tuple(float(f"{factor * ridge:.2g}") for ridge in defaults) for factor in _FACTORS]
    middle = len(ladder) // 2
    weights, start = solve(ladder[middle], None)
    best = middle
    best_score = _held_out_score(model, weights, held)
    for rungs in (range(middle + 1, len(ladder)), reversed(range(middle))):
        for rung in rungs:
            weights, next_start = solve(ladder[rung], start)
            score = _held_out_score(model, weights, held)
            if choose([best_score, score]) == 0:
                break
            best = rung
            best_score = score
            start = next_start
        if best != middle:  # going up helped, so going down will not
            break
    return chosen_from(model.replace(ridge=ladder[best]), [{"ridge": ridges} for ridges in ladder])


def _is_worth_tuning(model: Model, inputs: Inputs, rows: Batch) -> bool:
    """Say whether sparse views are wide tables, with few enough components and enough rows to choose a ridge by."""
    is_text = any(schema.vocabulary for schema in inputs.schemas.views)
    most_rows = _ROWS_PER_COLUMN * max(x.shape[1] for x in rows.views)
    return not is_text and model.n_components <= FEW_COMPONENTS and _LEAST_ROWS <= rows.size <= most_rows


def _held_out_score(model: Model, weights: Sequence[Dense], held: Batch) -> float:
    """Return the tuning score of each view's weights on the held-out rows, given Z."""
    scores = [x @ view_weights for x, view_weights in zip(held.views, weights, strict=True)]
    scores = [mean_and_centred(x, held.weights)[1] for x in scores]
    if held.given is not None:
        scores = [residuals(x, held.given, held.weights) for x in scores]
    rho = mean_correlations(held._replace(views=tuple(scores)), tuple(model.pairs(len(scores))))
    return float(tuning_scores([rho])[0])
