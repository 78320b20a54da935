"""What `jaxcca fit` can run beside the fit: tuning, cross-validation, a permutation test, intervals and stability."""

import dataclasses
from typing import Any, NamedTuple

import pandas as pd

from jaxcca import inference
from jaxcca._core.model import Model, settings
from jaxcca.fitting.result import Fitted

_DEFAULT_FOLDS = 5  # as in `inference.cross_validate`


class Request(NamedTuple):
    """The parts that the user asked for. None leaves a part out."""

    grid: dict[str, Any] | None  # an empty one is the model's default
    score: Any  # the name of what tuning judges by
    folds: int | str | None
    permutations: Any  # a count, or an array of them
    early_stop: bool
    intervals: int | None  # the number of bootstrap draws
    stability: int | None  # the number of half-samples
    seed: int

    @property
    def refits(self) -> bool:
        """Whether any part is asked for."""
        parts = self.grid, self.folds, self.permutations, self.intervals, self.stability
        return any(part is not None for part in parts)


class ResultTable(NamedTuple):
    """A table of results with its heading."""

    heading: str
    frame: pd.DataFrame
    is_shown: bool = True  # one with a row for each column or sample is too long for that, and only goes to a file


@dataclasses.dataclass
class Analysis:
    """The results of the parts that ran: as tables to print, as sentences of methods, and as `plot` takes them."""

    model: Model  # with any tuned settings
    design: dict[str, Any]  # the arguments that say how the rows were sampled
    tables: dict[str, ResultTable] = dataclasses.field(default_factory=dict)
    methods: list[str] = dataclasses.field(default_factory=list)
    tuning: pd.DataFrame | None = None
    permutation_test: Any = None
    loading_intervals: list[pd.DataFrame] = dataclasses.field(default_factory=list)
    stability: list[pd.DataFrame] = dataclasses.field(default_factory=list)


def analyse(model: Model, views: Any, given: Any, design: dict[str, Any], request: Request) -> Analysis:
    """Run the parts of the request. Tuning comes first, and the others use the model that it chooses."""
    analysis = Analysis(model, design)
    study = {"views": views, "given": given, "seed": request.seed, **design}
    folds = _DEFAULT_FOLDS if request.folds is None else request.folds
    if request.grid is not None:
        _tune(analysis, study, request.grid, request.score, folds)
    if request.grid is not None or request.folds is not None:
        _cross_validate(analysis, study, folds)
    if request.permutations is not None:
        _permute(analysis, study, request.permutations, request.early_stop)
    if request.intervals is not None:
        _bootstrap(analysis, study, request.intervals)
    if request.stability is not None:
        _count_selections(analysis, study, request.stability)
    return analysis


def _tune(analysis: Analysis, study: dict[str, Any], grid: dict[str, Any], score: Any, folds: Any) -> None:
    """Replace the model with the best of the grid, and add the scores of all."""
    analysis.model, tried = inference.tune(
        analysis.model, grid=grid if grid else None, score=score, folds=folds, **study
    )
    chosen = ", ".join(f"{name}={settings(analysis.model)[name]}" for name in tried.index.names)
    measure = "correlations" if score == "correlation" else "balanced error"
    scheme = "leave-one-out" if folds == "loo" else f"{folds}-fold"
    analysis.tuning = tried
    analysis.tables["cross_validation"] = ResultTable(f"Held-out {measure} by setting; {chosen} was chosen", tried)
    analysis.methods.append(
        f"We chose {chosen} from {len(tried)} settings, by their {measure} in {scheme} cross-validation."
    )


def _cross_validate(analysis: Analysis, study: dict[str, Any], folds: Any) -> None:
    """Add the held-out correlations of each fold."""
    by_fold = inference.cross_validate(analysis.model, folds=folds, **study)
    caveat = "" if analysis.tuning is None else ", a little high for the choice"
    heading = f"Held-out correlations by fold{caveat}; {by_fold.attrs['method']}"
    analysis.tables["folds"] = ResultTable(heading, by_fold)


def _permute(analysis: Analysis, study: dict[str, Any], permutations: Any, early_stop: bool) -> None:
    """Add each component's p-value."""
    test = inference.permutation_test(analysis.model, permutations=permutations, early_stop=early_stop, **study)
    heading = f"Permutation test that this component and all later ones are zero,\n{str(test).splitlines()[-1]}"
    analysis.permutation_test = test
    analysis.tables["permutation_test"] = ResultTable(heading, test.table)
    analysis.methods.append(
        "Each component was tested together with all later ones (Winkler et al. 2020), against "
        f"{len(test.null):,} {test.method.partition(';')[0]}."
    )


def _bootstrap(analysis: Analysis, study: dict[str, Any], draws: int) -> None:
    """Add intervals for the correlations and the loadings."""
    intervals = inference.bootstrap(analysis.model, draws=draws, **study)
    heading = f"95% intervals for the correlations; {intervals.correlations.attrs['method']}"
    analysis.loading_intervals = intervals.loadings
    analysis.tables["intervals"] = ResultTable(heading, intervals.correlations)
    analysis.methods.append(f"Intervals for the loadings are percentiles of {draws:,} bootstrap draws.")


def _count_selections(analysis: Analysis, study: dict[str, Any], draws: int) -> None:
    """Add how often a sparse model selects each column, for the columns that it ever does."""
    analysis.stability = inference.stability(analysis.model, draws=draws, **study)
    views = study["views"]
    for view, shares in enumerate(analysis.stability):
        name = list(views)[view] if isinstance(views, dict) else f"view {view}"
        shares = shares.sort_values(list(shares.columns), ascending=False).rename_axis(index="column")
        heading = f"Share of half-samples that select each column of {name}"
        analysis.tables[f"stability_{view}"] = ResultTable(heading, shares[shares.any(axis=1)])
    analysis.methods.append(f"To judge its stability, the selection was repeated on {draws:,} half-samples.")


def interval_tables(intervals: list[pd.DataFrame], fitted: Fitted) -> dict[str, ResultTable]:
    """Return a table for each view's intervals of loadings, if there are any."""
    tables = {}
    for view, (name, frame) in enumerate(zip(fitted.summary().views, intervals, strict=False)):
        heading = f"95% intervals for the loadings of {name}"
        frame = frame.rename_axis(index=["column", "component"])
        tables[f"loading_intervals_{view}"] = ResultTable(heading, frame, is_shown=False)
    return tables
