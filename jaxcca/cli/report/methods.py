"""The report's paragraph of methods, in the words of a paper."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, settings
from jaxcca.data.tables.schema import Schema
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.zoo import registry

_NOTATION = {
    r"\bs\(": "s(x) is a natural cubic spline of x, with any degrees of freedom after the comma",
    r"\bstep\(": "step(x, c) indicates that x is above c",
    r"\bC\(": "C(x) treats x as categorical",
    r":": "a colon marks an interaction",
    r"^\. ": "the dot stands for every covariate",
}
_SAID_APART = ("tuned", "terms", "partial", "n_components")  # settings that other sentences give

_PREPARATIONS = {
    "counts": "scaled to the median total of a row, and transformed by log(1 + x)",
    "log": "transformed by log(1 + x)",
    "ranks": "replaced by their ranks in each column",
}


def describe_methods(fitted: Fitted, rows: int, design: dict[str, Any]) -> Iterator[str]:
    """Yield sentences on the data, the model, the adjustment for Z, the sampling and the held-out correlations."""
    yield from _describe_model(fitted, rows)
    for name, schema in zip(fitted.summary().views, fitted.schemas.views, strict=True):
        if schema.preparation:
            yield f"The values of {name} were {_PREPARATIONS[schema.preparation.kind]}."
    if fitted.schemas.given:
        yield from _describe_adjustment(fitted, fitted.schemas.given)
    if design["sample_weight"] is not None:
        yield "Observations were weighted."
    summary = fitted.summary()
    with contextlib.suppress(InputError):
        if len(summary.held_out):
            yield from _describe_held_out(*summary.held_out_method.split("; ", 1))
    with contextlib.suppress(InputError):
        if len(summary.leak):
            yield "Extremely randomised trees measured how well the covariates and earlier scores predict each score."
        if "p" in summary.leak:
            yield "Held-out p-values are those of the generalised covariance measure (Shah and Peters 2020)."


def _describe_model(fitted: Fitted, rows: int) -> Iterator[str]:
    """Yield sentences on the views, the model, its settings and its training."""
    model = fitted.model
    titled = zip(fitted.summary().views, fitted.schemas.views, strict=True)
    views = [f"{title} ({_describe_view(schema)})" for title, schema in titled]
    components = _counted(len(fitted.correlations), "component")
    yield (
        f"We related {_listed(views)} in {rows:,} observations with the {type(model).__name__} model of jaxcca "
        f"{metadata.version('jaxcca')} ({_method_name(model)}), and kept {components}."
    )
    defaults = settings(type(model)(model.n_components))
    changed = [
        f"{name}={value}"
        for name, value in settings(model).items()
        if value != defaults[name] and name not in _SAID_APART
    ]
    exceptions = f", except {_listed(changed)}" if changed else ""
    yield f"The settings were the defaults{exceptions}."
    diagnostics = fitted.diagnostics
    history = fitted.history
    if diagnostics.chose_ridge:
        yield "There were too few observations for an unregularised fit, so the ridge was chosen by cross-validation."
    if diagnostics.fallback:
        yield f"The encoders were linear, since {diagnostics.fallback}."
    elif history and history.score:
        yield f"We trained for {len(history.loss)} epochs, and kept epoch {history.best_epoch} by its validation score."


def _describe_adjustment(fitted: Fitted, schema: Schema) -> Iterator[str]:
    """Yield sentences on the terms of Z that were removed, and on how they were found."""
    if not fitted.terms:
        covariates = schema.describe().replace("column(s)", "covariates" if schema.width > 1 else "covariate")
        yield f"The views were adjusted for {covariates}."
    else:
        notation = [words for pattern, words in _NOTATION.items() if re.search(pattern, fitted.terms)]
        explanation = f", where {_listed(notation)}" if notation else ""
        yield f"The views were adjusted by regression on {fitted.terms}{explanation}."
    if fitted.diagnostics.added:
        yield (
            "The nonlinear terms came from a forward search, which kept a term only if it passed an F test, corrected "
            "for the number of candidates, and improved the prediction of held-out observations."
        )
    if fitted.diagnostics.caveat:
        yield re.sub(r"^Z\b", "The set of covariates", fitted.diagnostics.caveat) + "."


def _describe_held_out(where: str, dependence: str) -> Iterator[str]:
    """Turn the two parts of the summary's `held_out_method` into sentences."""
    dependence = re.sub(r" \(.*?\)", "", dependence)  # the advice on how to state another
    dependence = dependence.replace("the rows are in ", "falling in ").removeprefix("the rows are ")
    yield f"We treated the observations as {dependence}."
    where = re.sub(r"in (\d+) folds", r"by \1-fold cross-validation", where)
    where = re.sub(r"rows(, of a fit to the others| that fit held out)", "held-out observations", where)
    where = where.replace("and chose the epoch by", "which also chose the epoch")
    yield f"Out-of-sample correlations were estimated {where}, with 95% jackknife intervals on Fisher's scale."


def _method_name(model: Model) -> str:
    """Return the description of the zoo's closest entry, to go inside a sentence."""
    chosen = settings(model).items()
    entries = [entry for entry in registry().values() if entry.cls is type(model) and entry.settings.items() <= chosen]
    closest = max(entries, key=lambda entry: len(entry.settings))
    name = closest.description.partition(";")[0]
    is_acronym = name[1].isupper()
    return name if is_acronym else name[0].lower() + name[1:]


def _describe_view(schema: Schema) -> str:
    """Return what a view is, such as "12 variables"."""
    if schema.vocabulary:
        return "text"
    return f"{schema.width} categories" if schema.is_labels else _counted(len(schema.spans), "variable")


def _counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def _listed(items: Sequence[str]) -> str:
    """Return "a, b and c"."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
