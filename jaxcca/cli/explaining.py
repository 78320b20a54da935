"""What a report adds to any fit: intervals on the loadings, the columns' importance, and the methods in words."""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca import inference
from jaxcca._core.errors import InputError
from jaxcca._core.model import settings
from jaxcca._fit.diagnostics import Assessment
from jaxcca._fit.reading import Source
from jaxcca._fit.recipe import held_rows
from jaxcca._fit.result import Fitted
from jaxcca._fit.zoo import registry
from jaxcca._inputs import cells
from jaxcca._inputs.inputs import Inputs
from jaxcca._resampling.dependence import Dependence
from jaxcca.cli.findings import Findings, Request
from jaxcca.deep.base import DeepModel
from jaxcca.inference.columns import Tables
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
        inputs = Source(views, given, groups=findings.groups, dependence=request.dependence).read(fitted.model)
        if intervals is None:
            intervals, method = _intervals(fitted, views, given, inputs, findings.groups, request)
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
    fitted: Fitted, views: list[Any], given: Any, inputs: Inputs, groups: Any, request: Request
) -> tuple[list[pd.DataFrame], str]:
    size, width = inputs.rows.size, sum(schema.width for schema in inputs.schemas.flat)
    if size * width * min(size, width) < _QUICK:
        with contextlib.suppress(InputError):  # not every model has one
            options: dict[str, Any] = {"groups": groups, "dependence": request.dependence, "seed": request.seed}
            draws = inference.bootstrap(fitted.model, views, given, draws=_DRAWS, **options)
            return draws.loadings, f"Intervals of the loadings are percentiles of {_DRAWS} bootstrap draws."
    worth = Dependence.of(inputs).effective_size - (inputs.schemas.given.width if inputs.schemas.given else 0)
    each = (fitted.summary().loadings(view).stack() for view in range(fitted.n_views))
    columns = ["estimate", "low", "high"]
    intervals = [
        pd.DataFrame(np.array(Assessment.of(x.to_numpy(), worth, "").figures).T, x.index, columns) for x in each
    ]
    return intervals, "Intervals of the loadings are Fisher's, for these scores; another fit could differ by more."


def _rows_to_judge(fitted: Fitted, views: list[Any], given: Any, inputs: Inputs, seed: int) -> tuple[Tables, str]:
    if not (fitted.history and fitted.history.score):
        return Tables(fitted, views, given), "training rows"
    held = held_rows(fitted.model, inputs, Options(seed=seed))[0][1]
    rows = Tables(fitted, [cells.take(x, held) for x in views], None if given is None else cells.take(given, held))
    return rows, "the rows that were held out of training"


def _colours(fitted: Fitted, given: Any) -> Any:
    """Z's first column of a few labels."""
    schema = fitted.schemas.given
    if not schema or not schema.levels or any(view.is_labels for view in fitted.schemas.views):
        return None
    columns = (j for j, levels in enumerate(schema.levels) if levels and len(levels) <= _FEW_LABELS)
    return next((pd.DataFrame(given).iloc[:, j] for j in columns), None)


def methods(fitted: Fitted, rows: int) -> list[str]:
    """Sentences on the data, the model, and the held-out correlations."""
    summary, model, schemas = fitted.summary(), fitted.model, fitted.schemas
    kinds = (
        "text" if x.vocabulary else f"{x.width} labels" if x.is_labels else f"{len(x.spans):,} columns"
        for x in schemas.views
    )
    views = [f"{name} ({kind})" for name, kind in zip(summary.views, kinds, strict=True)]
    defaults = settings(type(model)(model.n_components))
    changed = [
        f"{name}={value}" for name, value in settings(model).items() if value != defaults[name] and name != "tuned"
    ]
    entries = (
        entry
        for entry in registry().values()
        if entry.cls is type(model) and entry.settings.items() <= settings(model).items()
    )
    kind = max(entries, key=lambda entry: len(entry.settings)).description
    title, *events = summary.title.split("; ")
    sentences = [
        f"We related {', '.join(views[:-1])} and {views[-1]}, in {rows:,} rows, by {title}. The model: {kind}."
    ]
    sentences += [
        f"It had {', '.join([*changed, 'and otherwise '])}the default settings."
        if changed
        else "It had the default settings."
    ]
    sentences += [f"{event[0].upper()}{event[1:]}." for event in events]
    with contextlib.suppress(InputError):
        if len(summary.held_out):
            sentences.append(f"Held-out correlations and Fisher's intervals were taken {summary.held_out_method}.")
    if fitted.diagnostics.evidence:
        sentences.append(
            "Extra trees measured what Z and the earlier scores predict of each score. Any p-values beside those are "
            "of the generalised covariance measure (Shah and Peters 2020)."
        )
    return sentences
