"""Cross-validation of any model, and tuning by it. This reads the user's rows; `cross_fitting.py` runs the folds."""

import functools
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from jaxcca._core.arrays import outside_any_mesh
from jaxcca._core.batch import Batch, PerInput
from jaxcca._core.blocks import blas_threads_for
from jaxcca._core.errors import InputError, require_choice, require_count, warn
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca._core.progress import counter
from jaxcca._core.types import AnyArray, RowNumbers
from jaxcca.confounds.adjusting import with_terms_of
from jaxcca.data.inputs import Inputs, Stated, Views, count_rows, in_order, paired
from jaxcca.data.tables.labels import as_categorical
from jaxcca.data.tables.missing import Missing, has_rows, take_rows
from jaxcca.data.tables.preparation import Prepare
from jaxcca.fitting.fit import fit, require_model
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import with_features
from jaxcca.inference.correlations import MARKED_ROWS, N_SUMS, SHARED_ROWS_FACTOR, HeldOut, sums_of
from jaxcca.inference.cross_fitting import features_by_fold, refit_folds, run_folds
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.folds import Folds, make_folds
from jaxcca.inference.labels import balanced_error, count_labels, label_view
from jaxcca.inference.ridges import lacks_ridge
from jaxcca.inference.study import Study
from jaxcca.linear._base import PenalizedModel, chosen_from, for_given, for_labels, unpenalized
from jaxcca.selection import choose, tuning_scores
from jaxcca.train.sweep import Grid, expand

T = TypeVar("T")
Score = Literal["correlation", "balanced_error"]

ERROR = "balanced error"  # the name of its column

# The default grids.
RIDGES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0)
KEEPS = (5, 10, 20, 50, 100, 200)
BOUNDS = (0.1, 0.15, 0.2, 0.3, 0.5, 0.7)

_UPPER_TAIL = 0.975  # of a 95% interval
_NORMAL_REACH = 1.96  # of a 95% interval, in standard errors


@outside_any_mesh
def cross_validate(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    folds: Any = 5,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    seed: int = 0,
    **options: Any,
) -> pd.DataFrame:
    """Return the correlations on rows that the model has not seen, less Z's effect as estimated on the others.

    Args:
        model: Any model.
        views: As in `fit`.
        given: As in `fit`.
        folds: How many parts the rows are split into; or "loo", to leave out one row or group at a time. Or a splitter
            of scikit-learn, or a list with each fold's held-out row numbers, or its (training, held-out) ones.
        sample_weight: As in `fit`. It is split with the rows, and weighs the held-out ones too.
        groups: As in `fit`. A group stays in one fold.
        blocks: As in `fit`. Each is spread over the folds.
        coordinates: As in `fit`. The folds are regions of the map.
        dependence: As in `fit`. The folds of a series are runs, with a gap between each and its training rows.
        seed: Fixes the folds, and each fit.
        options: For `fit`.

    Returns:
        A data frame of folds × components. If a fold has under three rows, its one row is "pooled": the correlation
        of all the held-out scores together. Its `attrs["method"]` says how the rows depend on each other.
    """
    require_model(model)
    comparison = _read(
        [model],
        views,
        given,
        folds=folds,
        sample_weight=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        seed=seed,
        **options,
    )
    table = _correlations_by_fold(comparison)[0]
    table.attrs["method"] = comparison.method
    return table


@outside_any_mesh
def tune(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    grid: Grid | Sequence[Grid] | None = None,
    score: Score = "correlation",
    **options: Any,
) -> tuple[Model, pd.DataFrame]:
    """Choose settings by cross-validation. The winner's held-out correlations are a little optimistic, for having won.

    Args:
        model: Any model.
        views: As in `fit`.
        given: As in `fit`.
        grid: Lists of values by setting, as in `sweep`. By default `keep` for a sparse model, and otherwise `ridge`.
        score: "correlation" is the sum of their squares, with their signs, so that components of noise count for
            little. "balanced_error" is that of `classify`, for a view of labels, in folds that spread the labels.
        options: Those of `cross_validate`.

    Returns:
        The best model, which records the grid for `permutation_test`; and a data frame of the mean held-out
        correlations, settings × components, or of the "balanced error". Its `attrs["reach"]` has how far a 95%
        interval reaches either side of each.
    """
    require_model(model)
    points = expand(model, _default_grid(model) if grid is None else grid)
    if any("n_components" in point for point in points):
        raise InputError("the table has a column for each component, so leave n_components out of the grid")
    models = [model.replace(**point) for point in points]
    require_choice("score", score, ("correlation", "balanced_error"))

    comparison = _read(models, views, given, **options)
    table, reach = _mean_correlations(comparison) if score == "correlation" else _balanced_errors(comparison)
    table.attrs = {"method": comparison.method, "reach": reach.tolist()}
    names = dict.fromkeys(name for point in points for name in point)
    levels = [pd.Index([settings(tried)[name] for tried in models], name=name, tupleize_cols=False) for name in names]
    table.index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    return chosen_from(models[best_row(table)], points), table


def best_row(table: pd.DataFrame) -> int:
    """Return the position of the winner in a table from `tune`."""
    return choose(-table[ERROR] if ERROR in table else tuning_scores(table))


@outside_any_mesh
def choose_ridge(
    model: Model, views: Views, given: Any = None, *, ridges: Sequence[float] = RIDGES, **options: Any
) -> tuple[Model, pd.DataFrame]:
    """Choose the ridge by cross-validation, as `tune` does.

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
    values = [ridge if isinstance(ridge, tuple | list | str | None) else float(ridge) for ridge in ridges]
    return tune(model, views, given, grid={"ridge": values}, **options)


def _default_grid(model: Model) -> Grid:
    """Return a grid of ridges, or for a sparse model of whichever of `bound` and `keep` it uses."""
    current = settings(model)
    if "ridge" in current:
        return {"ridge": RIDGES}
    if "keep" not in current or not isinstance(model, PenalizedModel):
        raise InputError(f'{type(model).__name__} has no ridge or sparsity; pass a grid, such as {{"pca": [5, 20]}}')
    default_bound = settings(type(model)(1))["bound"]
    if current["bound"] != default_bound:
        return {"bound": BOUNDS}
    if isinstance(current["keep"], tuple):  # a view that keeps every column goes on doing so
        return {"keep": [tuple(None if kept is None else count for kept in current["keep"]) for count in KEEPS]}
    return {"keep": KEEPS}


class _Comparison(NamedTuple):
    """Some models, and the rows and folds on which to cross-validate them.

    Attributes:
        models: One for each setting.
        inputs: The rows, as they were read.
        passed: The views and Z as the user passed them, less any rows that were dropped.
        folds: The rows that each fold holds out.
        method: How the folds were made, in words.
        searched: The fit of all the rows whose terms of Z the models have, if they are linear and partial.
        options: The arguments of each `fit`.
        row_options: Those of its arguments that have a value for each row, and so are split with the rows.
        progress: As in `fit`.
    """

    models: list[Any]
    inputs: Inputs
    passed: PerInput[Any]
    folds: Folds
    method: str
    searched: Fitted | None
    options: dict[str, Any]
    row_options: dict[str, np.ndarray]
    progress: bool | None

    def collect(self, results: Iterable[T]) -> list[T]:
        """Work out each fold's result, and report the progress."""
        done = []
        with blas_threads_for(self.inputs.rows), counter(self.progress, self.folds.size, "folds") as advance:
            for result in results:
                done.append(result)
                advance(len(done))
        return done

    def refit(self, model: Model, rows: RowNumbers) -> Fitted:
        """Fit these rows as the user passed them, so that vocabularies and fillings are learned from them alone."""
        views, given = self.take(rows)
        row_options: dict[str, Any] = {name: values[rows] for name, values in self.row_options.items()}
        return fit(model, views, given, **row_options, **self.options)

    def take(self, rows: RowNumbers) -> PerInput[Any]:
        """Return these rows of the views and Z, as the user passed them."""
        return PerInput.split([take_rows(x, rows) for x in self.passed.flat], len(self.passed.views))

    def take_for_scoring(self, model: Model, rows: RowNumbers) -> PerInput[Any]:
        """Return these rows as the fitted model takes them. To one that is not partial, any Z is the last view."""
        parts = self.take(rows)
        return parts if model.needs_given else PerInput(tuple(parts.flat))


def _read(
    models: Sequence[Any],
    views: Views,
    given: Any,
    *,
    folds: Any = 5,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    seed: int = 0,
    missing: Missing = "error",
    sample_weight: Any = None,
    prepare: Prepare = None,
    progress: bool | None = None,
    **options: Any,
) -> _Comparison:
    """Check the arguments of `cross_validate`, read the rows, search Z, and make the folds."""
    require_count("seed", seed, 0)
    require_choice("missing", missing, ("error", "drop", "mean"))
    views = in_order(views)
    models = [for_given(model, given is not None) for model in models]
    for model in models:
        model.validate()
        z_is_a_view = given is not None and model.traits.given_as == "view"
        require_inputs(model, len(views) + int(z_is_a_view), given is not None and not z_is_a_view)

    source = Source(
        views,
        given,
        text=options.get("text"),
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        missing=missing,
        prepare=prepare,
        keeps_rare=True,  # no fit of all the rows is kept, and the folds tell of any row that they cannot score
    )
    inputs = read_inputs(source, models[0])
    passed = _as_passed(views, given, inputs)
    models = [for_labels(model, [schema.is_labels for schema in inputs.schemas.views]) for model in models]

    searched = None
    if inputs.rows.given is not None and all(isinstance(model, PenalizedModel) for model in models):
        # One search of Z serves every fold and setting. The most regularised scores show best what Z still predicts.
        study = Study.of_inputs(models[-1], inputs)
        searched = study.fitted
        models = [with_terms_of(searched, model) for model in models]
        row_dependence = study.dependence
    else:
        row_dependence = Dependence.of(inputs)

    split = make_folds(inputs, row_dependence, seed, folds)
    if split.unscored:
        warn(f"{split.unscored} row(s) were not scored, since their label in Z is rare, and in no other fold")
    method = row_dependence.describe() if isinstance(folds, str | Integral) else "the folds are yours"

    options |= {"seed": seed, "dependence": dependence}
    if missing == "mean":  # rows to "drop" are gone already
        options["missing"] = missing
    if prepare:
        options["prepare"] = prepare
    by_row = {"sample_weight": inputs.rows.weights, "blocks": inputs.blocks, "coordinates": inputs.coordinates}
    if groups is not None:  # those of an index go with the frames
        by_row["groups"] = inputs.units
    row_options = {name: values for name, values in by_row.items() if values is not None}
    return _Comparison(models, inputs, passed, split, method, searched, options, row_options, progress)


def _as_passed(views: Sequence[Any], given: Any, inputs: Inputs) -> PerInput[Any]:
    """Return the user's views and Z, with the rows of `inputs`. Labels declare every level, which a fold may lack."""
    named = {f"view {i}": x for i, x in enumerate(views)}
    if given is not None:
        named["Z"] = given
    parts = paired(named)
    if inputs.kept is not None:
        parts = [take_rows(x, inputs.kept) for x in parts]
    for i, schema in enumerate(inputs.schemas.flat):
        if schema.levels:
            parts[i] = as_categorical(parts[i], schema.levels)
    return PerInput.split(parts, len(views))


def _correlations_by_fold(comparison: _Comparison) -> list[pd.DataFrame]:
    """Return each model's held-out correlations, as folds × components."""
    models = comparison.models
    inputs = comparison.inputs
    folds = comparison.folds
    rows = with_features(comparison.searched, inputs.rows)
    if _can_solve_together(comparison, rows):
        results = run_folds(models, rows, folds, features=features_by_fold(comparison.searched, inputs, folds))
    else:
        results = run_folds(models, rows, folds, refit=functools.partial(_fit_and_score, comparison))
    rho = HeldOut.stack(comparison.collect(results)).correlations(pooled=folds.are_small)
    index = pd.Index(["pooled"] if folds.are_small else range(folds.size), name="fold")
    columns = pd.RangeIndex(1, rho.shape[-1] + 1, name="component")
    return [pd.DataFrame(of_model, index, columns) for of_model in rho.swapaxes(0, 1)]


def _can_solve_together(comparison: _Comparison, rows: Batch) -> bool:
    """Say whether the models are linear and differ only in penalties, and no fold has anything else to learn."""
    models = comparison.models
    inputs = comparison.inputs
    if not isinstance(models[0], PenalizedModel) or comparison.options.keys() != {"seed", "dependence"}:
        return False
    z_is_text = inputs.schemas.given and inputs.schemas.given.vocabulary
    if z_is_text or not inputs.is_dense or inputs.rows.present is not None:
        return False
    if any(unpenalized(model) != unpenalized(models[0]) for model in models):
        return False
    return not any(lacks_ridge(model, inputs, rows) for model in models)


def _fit_and_score(comparison: _Comparison, model: Model, seen: RowNumbers, scored: RowNumbers) -> HeldOut:
    """Fit a model to the `seen` rows, and return the sums of its scores on the `scored` ones."""
    fitted = comparison.refit(model, seen)
    pairs = fitted.model.pairs(fitted.n_views)
    count = len(fitted.correlations)
    sums: AnyArray = np.zeros((len(pairs), N_SUMS, count))
    if len(scored):
        scores = _transform(fitted, comparison.take_for_scoring(model, scored))
        weights = comparison.inputs.rows.weights
        sums = sums_of(scores._replace(weights=None if weights is None else weights[scored]), pairs)
    if not comparison.folds.are_small:  # only folds that are pooled need marks
        return HeldOut(sums, np.zeros((0, count)))
    first_view = comparison.passed.views[0]
    marked = take_rows(first_view, np.flatnonzero(_has_view(model, first_view))[:MARKED_ROWS])
    return HeldOut(sums, np.asarray(fitted.transform(marked, raw=True)))


def _transform(fitted: Fitted, parts: PerInput[Any]) -> Batch:
    """Return every view's scores, with zeros where a row lacks the view."""
    present = np.column_stack([_has_view(fitted.model, x) for x in parts.views])
    scores = np.zeros((len(parts.views), len(present), len(fitted.correlations)))
    for view, x in enumerate(parts.views):
        rows = np.flatnonzero(present[:, view])
        if len(rows):
            z = None if parts.given is None else take_rows(parts.given, rows)
            scores[view, rows] = fitted.transform(take_rows(x, rows), view, z)
    return Batch(tuple(scores), present=present)


def _has_view(model: Model, x: Any) -> np.ndarray:
    """Mark the rows that have this view, which is as the user passed it."""
    return has_rows(x) if model.traits.allows_missing else np.ones(count_rows(x), bool)


def _mean_correlations(comparison: _Comparison) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the mean held-out correlations as models × components, and how far a 95% interval reaches from each."""
    tables = _correlations_by_fold(comparison)
    means = pd.DataFrame([by_fold.mean() for by_fold in tables])
    n_folds = len(tables[0])
    if n_folds == 1:  # there is no spread between folds, so take that of normal rows
        errors = (1 - means.to_numpy() ** 2) * np.sqrt(SHARED_ROWS_FACTOR / comparison.inputs.rows.size)
        return means, _NORMAL_REACH * errors
    errors = np.array([by_fold.std() for by_fold in tables]) * np.sqrt(SHARED_ROWS_FACTOR / n_folds)
    return means, stdtrit(n_folds - 1, _UPPER_TAIL) * errors


def _balanced_errors(comparison: _Comparison) -> tuple[pd.DataFrame, np.ndarray]:
    """Return each model's balanced error over all the folds, and how far a 95% interval reaches from it."""
    schemas = comparison.inputs.schemas
    levels = schemas.views[label_view(schemas)].names
    weights = comparison.inputs.rows.weights
    if weights is not None:  # so that they add up to what they are worth in equal rows (Kish 1965)
        weights = weights * weights.sum() / np.square(weights).sum()

    def fit_and_count(model: Model, seen: RowNumbers, scored: RowNumbers) -> np.ndarray:
        fitted = comparison.refit(model, seen)
        if not len(scored):
            return np.zeros((len(levels), len(levels)))
        views, given = comparison.take_for_scoring(model, scored)
        table = count_labels(fitted, views, given, None, None if weights is None else weights[scored])
        return table.reindex(index=levels, columns=levels, fill_value=0).to_numpy()

    by_fold = comparison.collect(refit_folds(comparison.models, comparison.folds, fit_and_count))
    errors, standard_errors = np.transpose([balanced_error(counts) for counts in np.sum(by_fold, 0)])
    return pd.DataFrame({ERROR: errors}), _NORMAL_REACH * standard_errors[:, None]
