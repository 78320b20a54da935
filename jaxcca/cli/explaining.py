"""What a report adds to any fit: intervals on the loadings, and the columns' importance."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca import inference
from jaxcca._core.errors import InputError
from jaxcca.cli.findings import Findings, Request
from jaxcca.data import cells
from jaxcca.data.inputs import Inputs
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.diagnostics import Assessment
from jaxcca.fitting.reading import Source
from jaxcca.fitting.recipe import held_out
from jaxcca.fitting.result import Fitted
from jaxcca.inference.columns import Tables
from jaxcca.inference.dependence import Dependence
from jaxcca.train.schedule import Options

_DRAWS, _QUICK = 200, 2e9  # the bootstrap is the default up to this many rows × columns × the fewer of the two
_FEW_LABELS = 10


class Explained(NamedTuple):
    intervals: list[pd.DataFrame] | None  # of each view's loadings
    rows: Tables | None  # that the importances are of
    importances: list[pd.DataFrame]
    colours: Any  # a label for each row, unless a view has them
    methods: list[str]


def explain(fitted: Fitted, views: list[Any], given: Any, findings: Findings, request: Request) -> Explained:
    intervals, rows, importances, methods = findings.pictures.get("loadings"), None, [], []
    if fitted.diagnostics.structure.loadings:
        design = dict(findings.design)
        inputs = Source(views, given, weights=design.pop("sample_weight"), **design).read(fitted.model)
        if intervals is None:
            intervals, method = _intervals(fitted, views, given, inputs, findings.design, request)
            methods.append(method)
        if isinstance(fitted.model, DeepModel):
            with contextlib.suppress(InputError):  # the tables may be too wide
                rows, which = _rows_to_judge(fitted, views, given, inputs, request.seed)
                importances = [rows.importance(view, request.seed) for view in range(fitted.n_views)]
                methods.append(
                    f"A column's importance is the fall in correlation when it is shuffled, on {which}; the curves are "
                    "accumulated local effects (Apley and Zhu 2020)."
                )
    return Explained(intervals, rows, importances, _colours(fitted, given), methods)


def _intervals(
    fitted: Fitted, views: list[Any], given: Any, inputs: Inputs, design: dict[str, Any], request: Request
) -> tuple[list[pd.DataFrame], str]:
    size, width = inputs.rows.size, sum(schema.width for schema in inputs.schemas.flat)
    if size * width * min(size, width) < _QUICK:
        with contextlib.suppress(InputError):  # not every model has one
            draws = inference.bootstrap(fitted.model, views, given, draws=_DRAWS, seed=request.seed, **design)
            return draws.loadings, f"Intervals for the loadings are percentiles of {_DRAWS} bootstrap draws."
    weights = np.bincount(Dependence.of(inputs).units, inputs.rows.weights)
    worth = weights.sum() ** 2 / np.square(weights).sum() - (inputs.schemas.given.width if inputs.schemas.given else 0)
    reach = 1.96 / np.sqrt(max(worth - 3, 1))
    each = (fitted.summary().loadings(view).stack() for view in range(fitted.n_views))
    columns = ["estimate", "low", "high"]
    intervals = [
        pd.DataFrame(np.array(Assessment.of(x.to_numpy(), reach, "").figures).T, x.index, columns) for x in each
    ]
    return intervals, "Intervals for the loadings are Fisher's, for these scores; another fit could differ by more."


def _rows_to_judge(fitted: Fitted, views: list[Any], given: Any, inputs: Inputs, seed: int) -> tuple[Tables, str]:
    if not (fitted.history and fitted.history.score):
        return Tables(fitted, views, given), "training rows"
    held = held_out(fitted.model, inputs, Options(seed=seed)).held
    assert held and held.kept is not None  # noqa: PT018
    z = None if given is None else cells.take(given, held.kept)
    rows = Tables(fitted, [cells.take(x, held.kept) for x in views], z, held.rows.weights)
    return rows, "the rows that were held out of training"


def _colours(fitted: Fitted, given: Any) -> Any:
    """Z's first column of a few labels."""
    schema = fitted.schemas.given
    if not schema or not schema.levels or any(view.is_labels for view in fitted.schemas.views):
        return None
    columns = (j for j, levels in enumerate(schema.levels) if levels and len(levels) <= _FEW_LABELS)
    return next((pd.DataFrame(given).iloc[:, j] for j in columns), None)
