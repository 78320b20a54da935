"""What a report computes for any fit: intervals on the loadings, and for a deep model the columns' importance."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca import inference
from jaxcca._core.errors import InputError
from jaxcca.cli.analysis import Analysis
from jaxcca.data.inputs import Inputs
from jaxcca.data.tables.missing import take_rows
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.diagnostics import Assessment
from jaxcca.fitting.planning import held_out
from jaxcca.fitting.reading import Source, read_inputs
from jaxcca.fitting.result import Fitted
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.importances import ColumnProbe
from jaxcca.train.optimizer import Options

_DRAWS = 200  # of the bootstrap, which is enough for a picture
_QUICK_FIT = 2e9  # rows × columns × the fewer of the two, up to which those draws take little time
_NORMAL_QUANTILE = 1.96  # for a 95% interval
_FISHER_LOSS = 3  # the variance of Fisher's z is 1 / (rows - 3)


class Explanation(NamedTuple):
    """The results for each view, and a sentence on each method. A list is empty if the model has no such result."""

    loading_intervals: list[pd.DataFrame]
    importances: list[pd.DataFrame]
    judged_rows: ColumnProbe | None  # that the importances are of
    methods: list[str]


def explain(fitted: Fitted, views: list[Any], given: Any, analysis: Analysis, seed: int) -> Explanation:
    """Compute what the analysis has not, if the model has loadings."""
    intervals = analysis.loading_intervals
    if not fitted.diagnostics.structure.loadings:
        return Explanation(intervals, [], None, [])
    design = dict(analysis.design)
    weights = design.pop("sample_weight")
    inputs = read_inputs(Source(views, given, weights=weights, **design), fitted.model)

    methods = []
    if not intervals and _is_quick_to_fit(inputs):
        with contextlib.suppress(InputError):  # not every model has a bootstrap
            draws = inference.bootstrap(fitted.model, views, given, draws=_DRAWS, seed=seed, **analysis.design)
            intervals = draws.loadings
            methods.append(f"Intervals for the loadings are percentiles of {_DRAWS} bootstrap draws.")
    if not intervals:
        intervals = _fisher_intervals(fitted, inputs)
        methods.append("Intervals for the loadings are Fisher's, for these scores; another fit could differ by more.")

    rows = None
    importances = []
    if isinstance(fitted.model, DeepModel):
        with contextlib.suppress(InputError):  # the tables may be too wide
            rows, description = _rows_to_judge(fitted, views, given, inputs, seed)
            importances = [rows.importance(view, seed) for view in range(fitted.n_views)]
            methods.append(
                f"A column's importance is the fall in correlation when it is shuffled, on {description}; the curves "
                "are accumulated local effects (Apley and Zhu 2020)."
            )
    return Explanation(intervals, importances, rows, methods)


def _is_quick_to_fit(inputs: Inputs) -> bool:
    rows = inputs.rows.size
    columns = sum(schema.width for schema in inputs.schemas.flat)
    return rows * columns * min(rows, columns) < _QUICK_FIT


def _fisher_intervals(fitted: Fitted, inputs: Inputs) -> list[pd.DataFrame]:
    """Return each view's intervals for its loadings, as correlations of columns with scores that are taken as fixed."""
    unit_weights = np.bincount(Dependence.of(inputs).units, inputs.rows.weights)
    effective_rows = unit_weights.sum() ** 2 / np.square(unit_weights).sum()  # Kish's
    if inputs.schemas.given:
        effective_rows -= inputs.schemas.given.width
    half_width = _NORMAL_QUANTILE / np.sqrt(max(effective_rows - _FISHER_LOSS, 1))
    intervals = []
    for view in range(fitted.n_views):
        loadings = fitted.summary().loadings(view).stack()
        figures = np.array(Assessment.of(loadings.to_numpy(), half_width, "").figures)
        intervals.append(pd.DataFrame(figures.T, loadings.index, ["estimate", "low", "high"]))
    return intervals


def _rows_to_judge(fitted: Fitted, views: list[Any], given: Any, inputs: Inputs, seed: int) -> tuple[ColumnProbe, str]:
    """Return the rows that training held out, or all if it held out none; and words that say which."""
    if not (fitted.history and fitted.history.score):
        return ColumnProbe(fitted, views, given), "training rows"
    held = held_out(fitted.model, inputs, Options(seed=seed)).held
    assert held is not None
    assert held.kept is not None
    z = None if given is None else take_rows(given, held.kept)
    rows = ColumnProbe(fitted, [take_rows(x, held.kept) for x in views], z, held.rows.weights)
    return rows, "the rows that were held out of training"
