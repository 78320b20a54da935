"""Cross-validation, and tuning by it."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from jaxcca._core import blas
from jaxcca._core.errors import InputError, require_choice, require_count, warn
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca._core.progress import counter
from jaxcca.confounds.adjusting import with_terms_of
from jaxcca.data import categories, cells
from jaxcca.data.cells import Missing
from jaxcca.data.inputs import Inputs, Stated, Views, in_order
from jaxcca.data.preparation import Prepare
from jaxcca.data.schema import paired
from jaxcca.fitting.fit import require_model
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import with_features
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.fold_terms import held_out_scores
from jaxcca.inference.folds import Folds, Held
from jaxcca.inference.labels import balanced_error, label_view
from jaxcca.inference.refitting import confusions, one_by_one
from jaxcca.inference.ridges import RIDGES, lacks_ridge, tuning_scores
from jaxcca.inference.study import Study
from jaxcca.linear._penalized import PenalizedModel, chosen_from, for_given, for_labels, unpenalized
from jaxcca.train.sweep import Grid, expand

Score = Literal["correlation", "balanced_error"]

ERROR = "balanced error"
KEEPS = (5, 10, 20, 50, 100, 200)
BOUNDS = (0.1, 0.15, 0.2, 0.3, 0.5, 0.7)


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
    """Correlations on rows that the model has not seen. Z's effect on them is removed as estimated on the others.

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
    options |= {"folds": folds, "sample_weight": sample_weight, "groups": groups, "blocks": blocks}
    options |= {"coordinates": coordinates, "dependence": dependence, "seed": seed}
    return _tables(_Problem.of([model], views, given, **options))[0]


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
    table = (_by_correlation if score == "correlation" else _by_error)(_Problem.of(models, views, given, **options))
    names = list(dict.fromkeys(name for point in points for name in point))
    columns = [pd.Index([settings(tried)[name] for tried in models], name=name, tupleize_cols=False) for name in names]
    table.index = columns[0] if len(columns) == 1 else pd.MultiIndex.from_arrays(columns)
    return chosen_from(models[best_row(table)], points), table


def best_row(table: pd.DataFrame) -> int:
    """Of a table from `tune`. The first wins a tie."""
    return int(np.argmin(table[ERROR]) if ERROR in table else tuning_scores(table).argmax())


@outside_any_mesh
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


class _Problem(NamedTuple):
    """Some models, and their rows: as read, and in `parts` as the user passed them, less any that were dropped."""

    models: list[Any]
    inputs: Inputs
    parts: list[Any]
    n_views: int
    folds: Any
    progress: bool | None
    options: dict[str, Any]  # for `fit`
    by_row: dict[str, Any]  # those of its arguments that are split with the rows

    @classmethod
    def of(
        cls,
        models: Sequence[Any],
        views: Any,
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
    ) -> "_Problem":
        require_count("seed", seed, 0)
        require_choice("missing", missing, ("error", "drop", "mean"))
        views, models = in_order(views), [for_given(model, given is not None) for model in models]
        for model in models:
            model.validate()
            is_view = given is not None and model.traits.given_as == "view"
            require_inputs(model, len(views) + is_view, given is not None and not is_view)
        source = Source(views, given, options.get("text"), sample_weight, groups, missing, dependence=dependence)
        # No fit of all these rows is kept, and the folds tell of any that a rare level keeps from being scored.
        source = source._replace(blocks=blocks, coordinates=coordinates, prepare=prepare, keeps_rare=True)
        inputs = source.read(models[0])
        parts = paired({f"view {i}": x for i, x in enumerate(views)} | ({} if given is None else {"Z": given}))
        if inputs.kept is not None:
            parts = [cells.take(x, inputs.kept) for x in parts]
        for i, schema in enumerate(inputs.schemas.flat):
            parts[i] = categories.declared(parts[i], schema.levels) if schema.levels else parts[i]
        options |= {"missing": missing} if missing == "mean" else {}
        options |= {"prepare": prepare} if prepare else {}
        options |= {"seed": seed, "dependence": dependence}
        by_row = {"sample_weight": inputs.rows.weights, "blocks": inputs.blocks, "coordinates": inputs.coordinates}
        by_row["groups"] = None if groups is None else inputs.units
        models = [for_labels(model, [schema.is_labels for schema in inputs.schemas.views]) for model in models]
        return cls(models, inputs, parts, len(views), folds, progress, options, by_row)

    def split(self, dependence: Dependence) -> Folds:
        split = _folds(self.folds, self.inputs, dependence, self.options["seed"]).scorable(self.inputs.label_codes())
        if split.unscored:
            warn(f"{split.unscored} row(s) were not scored, since their label in Z is rare, and in no other fold")
        return split

    def run(self, each: Iterable[Any], count: int) -> list[Any]:
        done = []
        with blas.threads_for(self.inputs.rows), counter(self.progress, count, "folds") as advance:
            for fold in each:
                done.append(fold)
                advance(len(done))
        return done

    def describe(self, dependence: Dependence) -> str:
        return dependence.describe() if isinstance(self.folds, str | Integral) else "the folds are yours"


def _searched(problem: _Problem) -> tuple[_Problem, Fitted | None, Dependence]:
    """Search Z once for all the folds of a linear model. Return its fit too, if there was one, and how rows depend."""
    models, inputs = problem.models, problem.inputs
    if inputs.rows.given is None or not all(isinstance(model, PenalizedModel) for model in models):
        return problem, None, Dependence.of(inputs)
    study = Study.of_inputs(models[-1], inputs)  # the most regularised scores show best what Z still predicts
    return (
        problem._replace(models=[with_terms_of(study.fitted, model) for model in models]),
        study.fitted,
        study.dependence,
    )


def _tables(problem: _Problem) -> list[pd.DataFrame]:
    problem, fitted, dependence = _searched(problem)
    models, inputs, parts, n_views, _, _, options, by_row = problem
    split, rows = problem.split(dependence), with_features(fitted, inputs.rows)
    at_once = options.keys() == {"seed", "dependence"} and _share_moments(models, inputs)
    if at_once and not any(lacks_ridge(model, inputs, rows) for model in models):
        each = held_out_scores(models, fitted, inputs, split)
    else:
        each = one_by_one(models, parts, n_views, split, by_row, **options)
    rho = Held.stack(problem.run(each, split.size)).by_fold(split)
    index = pd.Index(["pooled"] if split.are_small else range(split.size), name="fold")
    tables = [pd.DataFrame(x, index, pd.RangeIndex(1, x.shape[1] + 1, name="component")) for x in rho.swapaxes(0, 1)]
    tables[0].attrs["method"] = problem.describe(dependence)
    return tables


def _by_correlation(problem: _Problem) -> pd.DataFrame:
    tables = _tables(problem)
    table = pd.DataFrame([by_fold.mean() for by_fold in tables])
    if (count := len(tables[0])) > 1:  # folds train on each other's rows, which about doubles the variance
        reach = np.array([by_fold.std() for by_fold in tables]) * stdtrit(count - 1, 0.975) * (2 / count) ** 0.5
    else:
        reach = 1.96 * (1 - table.to_numpy() ** 2) * (2 / problem.inputs.rows.size) ** 0.5
    table.attrs = tables[0].attrs | {"reach": reach.tolist()}
    return table


def _by_error(problem: _Problem) -> pd.DataFrame:
    problem, _, dependence = _searched(problem)
    models, inputs, parts, n_views, _, _, options, by_row = problem
    levels = inputs.schemas.views[label_view(inputs.schemas)].names
    split = problem.split(dependence)
    each = confusions(models, parts, n_views, split, by_row, levels, **options)
    errors, spreads = np.transpose(list(map(balanced_error, np.sum(problem.run(each, split.size), 0))))
    table = pd.DataFrame({ERROR: errors})
    table.attrs = {"method": problem.describe(dependence), "reach": (1.96 * spreads[:, None]).tolist()}
    return table


def _share_moments(models: Sequence[Any], inputs: Inputs) -> bool:
    """Whether all the folds and models can be fitted at once."""
    is_text = inputs.schemas.given and inputs.schemas.given.vocabulary
    if not isinstance(models[0], PenalizedModel) or not inputs.is_dense or inputs.rows.present is not None or is_text:
        return False
    return all(unpenalized(model) == unpenalized(models[0]) for model in models)


def _folds(folds: Any, inputs: Inputs, dependence: Dependence, seed: int) -> Folds:
    size = inputs.rows.size
    if hasattr(folds, "get_n_splits"):  # one that stratifies gets a view of labels, or else the blocks or Z's labels
        each = [*inputs.view_labels(), inputs.blocks, *inputs.label_codes()]
        labels = next((own for own in each if own is not None), None)
        try:
            return Folds.listed(folds.split(np.zeros((size, 1)), labels, inputs.units), size)
        except (TypeError, ValueError) as error:
            way_out = "pass groups= if it needs them, or list(splitter.split(...))"
            raise InputError(f"{type(folds).__name__} cannot split these rows ({error}); {way_out}") from error
    if isinstance(folds, Iterable) and not isinstance(folds, str):
        return Folds.listed(folds, size, inputs.kept)
    return Folds.of(dependence, folds, seed, inputs.label_codes(), inputs.view_labels())
