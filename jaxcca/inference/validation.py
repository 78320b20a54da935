"""Cross-validation, and tuning by it."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core.batch import PerInput
from jaxcca._core.errors import InputError, require_choice, require_count
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca._fit.fit import require_model
from jaxcca._fit.reading import Source
from jaxcca._fit.sweep import Grid, expand
from jaxcca._inputs import cells
from jaxcca._inputs.cells import Missing
from jaxcca._inputs.inputs import Views, in_order, read_weights
from jaxcca._inputs.schema import paired
from jaxcca.inference.folds import Folds, Held, at_once, label_codes, one_by_one
from jaxcca.inference.study import Study, labels
from jaxcca.linear._penalized import PenalizedModel, chosen_from, for_given, unpenalized
from jaxcca.train.reporting import counter

RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
KEEPS = (5, 10, 20, 50, 100, 200)
BOUNDS = (0.1, 0.15, 0.2, 0.3, 0.5, 0.7)


def cross_validate(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    folds: int | str = 5,
    groups: Any = None,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """Correlations on rows that the model has not seen. Z's effect on them is removed as estimated on the others.

    Args:
        model: Any model.
        views: As in `fit`.
        given: As in `fit`.
        folds: How many parts the rows are split into, or "loo" to leave out one row or group at a time.
        groups: A label for each row. Rows with one label stay in one fold.
        seed: Fixes the folds, and each fit.
        options: For `fit`. A `sample_weight` is split with the rows, and weighs the held-out ones too.

    Returns:
        A data frame of folds × components. If a fold has under three rows, its one row is "pooled": the correlation
        of all the held-out scores together.
    """
    require_model(model)
    return _tables([model], views, given, folds=folds, groups=groups, seed=seed, **options)[0]


def tune(
    model: Model, views: Views, given: Any = None, *, grid: Grid | Sequence[Grid] | None = None, **options: Any
) -> tuple[Model, pd.DataFrame]:
    """Choose settings by cross-validation. The winner's held-out correlations are a little optimistic, for having won.

    The score is the sum of their squares, with their signs, so that components of noise count for little.

    Args:
        model: Any model.
        views: As in `fit`.
        given: As in `fit`.
        grid: Lists of values by setting, as in `sweep`. By default `keep` for a sparse model, and otherwise `ridge`.
        options: Those of `cross_validate`.

    Returns:
        The best model, which records the grid for `permutation_test`; and a data frame of the mean held-out
        correlations, settings × components.
    """
    require_model(model)
    points = expand(model, _default_grid(model) if grid is None else grid)
    if any("n_components" in point for point in points):
        raise InputError("the table has a column for each component, so leave n_components out of the grid")
    models = [model.replace(**point) for point in points]
    table = pd.DataFrame([own.mean() for own in _tables(models, views, given, **options)])
    names = list(dict.fromkeys(name for point in points for name in point))
    columns = [pd.Index([settings(tried)[name] for tried in models], name=name, tupleize_cols=False) for name in names]
    table.index = columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)
    best = models[int(tuning_scores(table).argmax())]
    return chosen_from(best, points), table


def tuning_scores(table: pd.DataFrame) -> np.ndarray:
    return (table * table.abs()).sum(axis=1).to_numpy()


def choose_ridge(
    model: Model, views: Views, given: Any = None, *, ridges: Sequence[float] = RIDGES, **options: Any
) -> tuple[Model, pd.DataFrame]:
    """`tune`, for the ridge.

    Args:
        model: One that has a `ridge`.
        views: As in `fit`.
        given: As in `fit`.
        ridges: The values to try. Each is a number, or a tuple with one for each view.
        options: Those of `cross_validate`.

    Returns:
        The best model, and a data frame of the mean held-out correlations, ridges × components.
    """
    require_model(model)
    if "ridge" not in settings(model) or not len(ridges):
        raise InputError(f"there is no ridge to choose for {type(model).__name__}; use CCA, PCCA, GCCA or KCCA")
    values = [own if isinstance(own, tuple | list | str | None) else float(own) for own in ridges]
    return tune(model, views, given, grid={"ridge": values}, **options)


def _default_grid(model: Model) -> Grid:
    if "ridge" in settings(model):
        return {"ridge": RIDGES}
    if "keep" not in settings(model) or not isinstance(model, PenalizedModel):
        raise InputError(f'{type(model).__name__} has no ridge or sparsity; pass a grid, such as {{"pca": [5, 20]}}')
    keep = settings(model)["keep"]
    if settings(model)["bound"] != settings(type(model)(1))["bound"]:
        return {"bound": BOUNDS}
    if isinstance(keep, tuple):  # a view that keeps every column goes on doing so
        return {"keep": [tuple(kept and count for kept in keep) for count in KEEPS]}
    return {"keep": KEEPS}


def _tables(
    models: Sequence[Any],
    views: Any,
    given: Any,
    *,
    folds: Any = 5,
    groups: Any = None,
    seed: int = 0,
    missing: Missing = "error",
    sample_weight: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> list[pd.DataFrame]:
    require_count("seed", seed, 0)
    require_choice("missing", missing, ("error", "drop", "mean"))
    views, models = in_order(views), [for_given(model, given is not None) for model in models]
    for model in models:
        model.validate()
        is_view = given is not None and model.traits.given_as == "view"
        require_inputs(model, len(views) + is_view, given is not None and not is_view)
    parts = paired({f"view {i}": x for i, x in enumerate(views)} | ({} if given is None else {"Z": given}))
    kept = cells.complete_rows(parts) if missing == "drop" else None
    weights = None if sample_weight is None else read_weights(sample_weight, parts[0])
    units = None if groups is None else labels(groups, "groups", parts[0], kept)
    if kept is not None:
        parts, weights = [cells.take(x, kept) for x in parts], None if weights is None else weights[kept]
    size = cells.count_rows(parts[0])
    parts[-1], codes = label_codes(parts[-1], size, model)
    split = Folds.of(np.arange(size) if units is None else units, folds, seed, list(codes))

    each: Iterator[Held]
    if not options and missing != "mean" and (study := _dense(models, parts, len(views))):
        each = at_once(models, study.rows._replace(weights=weights), split)
    else:
        options |= {"seed": seed, "sample_weight": weights, "missing": "mean" if missing == "mean" else "error"}
        each = one_by_one(models, parts, len(views), split, **options)
    found = []
    with counter(progress, split.size, "folds") as advance:
        for own in each:
            found.append(own)
            advance(len(found))
    held = Held(*map(np.stack, zip(*found, strict=True)))
    rho = held.pooled().correlations()[None] if split.are_small else held.correlations()
    index = pd.Index(["pooled"] if split.are_small else range(split.size), name="fold")
    return [
        pd.DataFrame(own, index, pd.RangeIndex(1, rho.shape[2] + 1, name="component")) for own in rho.swapaxes(0, 1)
    ]


def _dense(models: Sequence[Any], parts: list[Any], n_views: int) -> Study | None:
    """If all the folds and models can be fitted at once."""
    if not isinstance(models[0], PenalizedModel) or any(map(sparse.issparse, parts)):
        return None
    if any(unpenalized(model) != unpenalized(models[0]) for model in models):
        return None
    inputs = Source(*PerInput.split(parts, n_views)).read(models[0])
    is_text = inputs.schemas.given and inputs.schemas.given.vocabulary
    return (
        Study(models[0], inputs, parts[0]) if inputs.is_dense and inputs.rows.present is None and not is_text else None
    )
