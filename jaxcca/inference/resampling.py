"""Cross-validation and the bootstrap. Z is always split or drawn with its rows."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import linear_sum_assignment

from jaxcca.data.views import paired
from jaxcca.errors import InputError, JaxccaWarning, RankError, require_count, require_range, warn
from jaxcca.inference.rows import labels
from jaxcca.linear.dense import mean_correlations
from jaxcca.protocol import Batch, JointModel, Model
from jaxcca.train.fitting import fit, require_model, solve
from jaxcca.train.inputs import Inputs

RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)


def cross_validate(
    model: Model,
    views: Sequence[Any],
    given: Any = None,
    *,
    folds: int = 5,
    groups: Any = None,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """Each component's correlation on each held-out fold. Rows with one label in `groups` stay in one fold.

    Other options go to `fit`. Z's effect on the held-out rows is removed as it was estimated on the others.
    """
    require_model(model)
    require_count("folds", folds, 2)
    require_count("seed", seed, 0)
    if not isinstance(views, tuple | list):
        raise InputError("pass the views together, as in cross_validate(model, (x, y))")
    parts = paired({f"view {i}": x for i, x in enumerate(views)} | ({} if given is None else {"Z": given}))
    rows = len(parts[0]) if isinstance(parts[0], list | tuple) else parts[0].shape[0]
    unit = np.arange(rows) if groups is None else labels(groups, "groups", views, rows)
    fold = np.random.default_rng(seed).permutation(unit.max() + 1)[unit] % folds
    if (smallest := np.bincount(fold, minlength=folds).min()) < 3:
        raise InputError(f"a fold has {smallest} rows, and a correlation needs 3; use fewer folds")
    found = []
    for held in range(folds):
        seen, new = ([_take(x, np.flatnonzero(chosen)) for x in parts] for chosen in (fold != held, fold == held))
        fitted = fit(model, seen[: len(views)], *seen[len(views) :], seed=seed, **options)
        z = new[-1] if model.needs_given else None
        scores = Batch(tuple(fitted.transform(x, view, z) for view, x in enumerate(new[: len(views)])))
        found.append(dict(enumerate(mean_correlations(scores, model.pairs(len(views))), 1)))
    return pd.DataFrame(found).rename_axis(index="fold", columns="component")


def choose_ridge(
    model: Model, views: Sequence[Any], given: Any = None, *, ridges: Sequence[float] = RIDGES, **options: Any
) -> tuple[Model, pd.DataFrame]:
    """The model with the ridge of the best mean held-out correlation, and those correlations for each ridge.

    The options are those of `cross_validate`. The winner's figures are a little optimistic, for having won.
    """
    require_model(model)
    if not hasattr(model, "ridge") or not len(ridges):
        raise InputError(f"there is no ridge to choose for {type(model).__name__}; use CCA, PCCA, GCCA or KCCA")
    rows = {ridge: cross_validate(model.replace(ridge=ridge), views, given, **options).mean() for ridge in ridges}
    table = pd.DataFrame(rows).T.rename_axis(index="ridge")
    return model.replace(ridge=float(table.mean(axis=1).idxmax())), table


def _take(x: Any, rows: np.ndarray) -> Any:
    return [x[i] for i in rows] if isinstance(x, list | tuple) else x.iloc[rows] if hasattr(x, "iloc") else x[rows]


class Intervals(NamedTuple):
    """Data frames of estimate, low and high. The last two have one for each view; the weights are standardised."""

    correlations: pd.DataFrame
    loadings: list[pd.DataFrame]
    weights: list[pd.DataFrame]


def bootstrap(
    model: Model,
    views: Sequence[Any],
    given: Any = None,
    *,
    draws: int = 1000,
    level: float = 0.95,
    groups: Any = None,
    seed: int = 0,
) -> Intervals:
    """Percentile intervals for a linear model, from draws of rows or of whole `groups`.

    Each draw's components are matched to the original ones in order and sign. Sample correlations are biased
    upwards, and so are their intervals: one that excludes zero is not a test.
    """
    require_model(model)
    require_count("draws", draws, 2)
    require_count("seed", seed, 0)
    require_range("level", level, 1e-6, 1)
    inputs = Inputs.read(model, views, given)
    if not isinstance(model, JointModel) or not inputs.is_dense or inputs.present is not None:
        raise InputError("the bootstrap is for CCA, PCCA, GCCA and PLS of whole, dense views; use cross_validate")
    whole = solve(model, inputs)
    unit = np.arange(inputs.rows) if groups is None else labels(groups, "groups", views, inputs.rows)
    keys = [f"{view}/{kind}" for kind in ("loadings", "standardized") for view in range(inputs.n_views)]
    rng, found = np.random.default_rng(seed), []
    for _ in range(draws):
        times = np.bincount(rng.integers(unit.max() + 1, size=unit.max() + 1), minlength=unit.max() + 1)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", JaxccaWarning)
            try:
                draw = solve(model, inputs.take(np.repeat(np.arange(inputs.rows), times[unit])))
            except RankError:
                continue
        # The drawn scores' covariances with the original ones, summed over the views.
        match: Any = sum(
            whole._structure[a].T @ draw._structure[b] for a, b in zip(keys, keys[inputs.n_views :], strict=False)
        )
        own, order = linear_sum_assignment(np.abs(match), maximize=True)
        signs = np.where(match[own, order] < 0, -1, 1)
        found.append([draw.correlations[order], *(draw._structure[key][:, order] * signs for key in keys)])
    if len(found) < draws / 2:
        raise InputError("most draws have too low a rank for these components; use fewer")
    if len(found) < draws:
        warn(f"{draws - len(found)} of {draws} draws had too low a rank for these components, and were left out")

    summary, span = whole.summary(), [(1 - level) / 2, (1 + level) / 2]
    estimates = [
        summary.correlations,
        *(summary._table(int(key.split("/")[0]), key.split("/")[1]).stack() for key in keys),
    ]
    tables = [
        pd.DataFrame(
            np.c_[estimate, np.quantile(drawn, span, axis=0).reshape(2, -1).T],
            estimate.index,
            ["estimate", "low", "high"],
        )
        for estimate, drawn in zip(estimates, zip(*found, strict=True), strict=True)
    ]
    return Intervals(tables[0], tables[1 : 1 + inputs.n_views], tables[1 + inputs.n_views :])
