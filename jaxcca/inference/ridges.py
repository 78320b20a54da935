"""Choosing among penalties by cross-validation, as `fit` does where correlations of 1 would be forced."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, RankError
from jaxcca._core.model import M, Model, settings
from jaxcca._core.types import Dense
from jaxcca.data.copies import DIGESTED, row_digests, spaced
from jaxcca.data.inputs import Inputs
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.folds import Folds, Held
from jaxcca.inference.held import held_out
from jaxcca.linear._dense import forced
from jaxcca.linear._iterative import FEW_COMPONENTS, default_ridges
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel, chosen_from
from jaxcca.linear._spectral import allowed_passes, rough_solver
from jaxcca.stats.scatter import Scatter
from jaxcca.stats.sums import center, mean_correlations
from jaxcca.stats.whitening import residuals

RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
_WHEN_FORCED = (0.01, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
_MOST_COUNTED, _FEW_COLUMNS = 100_000, 64
_FACTORS = (1 / 27, 1 / 9, 1 / 3, 1, 3, 9, 27)  # on the default ridges of the iterative solver
_WIDE_ROWS = 20  # for each column. With more, the default ridge is small, and its exact value hardly matters
_LEAST_ROWS = 200  # with fewer, one fold is too small to choose by


def tuning_scores(correlations: Any) -> np.ndarray:
    """Of settings × components: the sum of squares, with their signs, so that components of noise count for little."""
    return (np.asarray(correlations) * np.abs(np.asarray(correlations))).sum(1)


def folds_of(inputs: Inputs, dependence: Dependence, seed: int = 0, count: int = 5) -> Folds:
    labels = inputs.label_codes()
    return Folds.of(dependence, count, seed, labels, inputs.view_labels()).scorable(labels)


def mean_held_out(
    models: Sequence[PenalizedModel], rows: Rows, folds: Folds, whole: Scatter | None = None
) -> np.ndarray:
    """Models × components. A fold has fewer rows than all, so its rank may allow fewer components."""
    try:
        return Held.stack(held_out(models, rows, folds, whole)).by_fold(folds).mean(0)
    except RankError as error:
        if not error.limit:
            raise
        return mean_held_out([model.replace(n_components=error.limit) for model in models], rows, folds, whole)


def with_ridge(model: M, inputs: Inputs, rows: Rows) -> M:
    """Choose a ridge if the model needs one and has none. The `rows` have the features of Z."""
    if settings(model).get("ridge", 0) is None and allowed_passes(model, rows):
        return _by_warm_starts(model, inputs, rows)
    if not lacks_ridge(model, inputs, rows):
        return model
    try:
        folds = folds_of(inputs, Dependence.of(inputs))
        if rows.present is not None:
            raise InputError("some rows lack a view")
    except InputError as error:
        raise InputError(
            f"with {rows.size} rows, correlations of 1 are forced whatever the data, and no ridge can be chosen by "
            f"cross-validation, since {str(error).partition(';')[0]}; set one, such as ridge=1.0 (--ridge)"
        ) from None
    models: list[Any] = [model.replace(ridge=ridge) for ridge in _WHEN_FORCED]
    best = models[int(tuning_scores(mean_held_out(models, rows, folds)).argmax())]
    return chosen_from(best, [{"ridge": ridge} for ridge in _WHEN_FORCED])


def _by_warm_starts(model: Any, inputs: Inputs, rows: Rows) -> Any:
    """Go up or down from the default ridges, for as long as one fold's correlations rise."""
    widths, count = [x.shape[1] for x in rows.views], model.n_components
    is_text = any(schema.vocabulary for schema in inputs.schemas.views)
    is_worth_it = not is_text and count <= FEW_COMPONENTS and rows.size <= _WIDE_ROWS * max(widths)
    if not inputs.is_dense and not (is_worth_it and rows.size >= _LEAST_ROWS):
        return model
    defaults = default_ridges(widths, float(rows.total_weight))
    ladder = [tuple(float(f"{factor * ridge:.2g}") for ridge in defaults) for factor in _FACTORS]
    try:
        is_seen, is_held = next(folds_of(inputs, Dependence.of(inputs)).masks())
    except InputError:  # no rows can be held out
        return model.replace(ridge=tuple(defaults))
    seen, held = rows.take_each(np.flatnonzero(is_seen), np.flatnonzero(is_held))
    solve = rough_solver(model, seen)

    def tried(rung: int, start: Any) -> tuple[float, Any]:
        weights, next_start = solve(ladder[rung], start)
        return _held_out_score(model, weights, to_host(held)), next_start

    best = middle = len(ladder) // 2
    score, start = tried(best, None)
    for step in (1, -1):
        while 0 <= best + step < len(ladder):
            next_score, next_start = tried(best + step, start)
            if next_score <= score:
                break
            best, score, start = best + step, next_score, next_start
        if best != middle:
            break
    return chosen_from(model.replace(ridge=ladder[best]), [{"ridge": ridges} for ridges in ladder])


def _held_out_score(model: Model, weights: Sequence[Dense], held: Rows) -> float:
    scores = [center(x @ w, held.weights)[1] for x, w in zip(held.views, weights, strict=True)]
    if held.given is not None:
        scores = [residuals(x, held.given, held.weights) for x in scores]
    rho = mean_correlations(held._replace(views=tuple(scores)), tuple(model.pairs(len(scores))))
    return float(tuning_scores([rho])[0])


def lacks_ridge(model: Model, inputs: Inputs, rows: Rows) -> bool:
    """Whether none was given, and correlations of 1 are forced without one."""
    if not isinstance(model, PenalizedModel) or settings(model).get("ridge", 0) is not None or not inputs.is_dense:
        return False
    widths, in_z = [x.shape[1] for x in rows.views], 0 if rows.given is None else rows.given.shape[1]
    # Equal rows add no degree of freedom. A few rows and columns mostly show that there are enough different ones.
    for count, columns in ((2 * (sum(widths) + in_z), _FEW_COLUMNS), (_MOST_COUNTED, DIGESTED)):
        picked = spaced(rows.size, count)
        distinct = len(np.unique(row_digests(rows.views, picked, columns))) if rows.present is None else len(picked)
        if not forced(widths, distinct - 1 - in_z):  # ranks can only be lower
            return False
    if allowed_passes(model, rows):  # the ranks would cost more than the fit
        return True
    copies = rows.size - distinct
    joint = Joint.of(rows._replace(present=None))
    return bool(forced(joint.whiteners(0.0, model.penalty(widths).pca)[1], int(joint.dof) - copies))
