"""The contents of a report: one page that needs no other file, and each table as CSV."""

import base64
import contextlib
import html
import io
import platform
import shlex
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd

from jaxcca import plot
from jaxcca._core.errors import InputError, printable
from jaxcca.cli.analysis import Analysis, ResultTable, interval_tables
from jaxcca.cli.options import Invocation
from jaxcca.cli.report.explaining import explain
from jaxcca.cli.report.methods import describe_methods
from jaxcca.data.files.writing import as_csv
from jaxcca.fitting.result import Fitted
from jaxcca.plot.curves import draw_effects

_SHOWN_ROWS, _SHOWN_COLUMNS = 25, 100  # of a table on the page. Its file has all
_DRAWN_COMPONENTS = 20  # each takes time to draw, and adds to the page's size
_DRAWN_EFFECTS = 4  # of the most important columns, which fill one row of the page
_MOST_COLOURS = 10  # that a reader can tell apart
_SUMMARY_TABLES = {
    "held_out_interval": "Held-out correlations and 95% intervals",
    "pairs": "Correlations of each pair of views, on the training rows",
    "variance": "Shares of variance",
    "tests": "Tests that this correlation and all later ones are zero",
    "leak": "The share of each score that Z predicts (leak) and that the earlier ones do (repeated); and the "
    "share of Z that the scores give away (recovered)",
}
_PACKAGES = ("jaxcca", "jax", "flax", "optax", "numpy", "scipy", "pandas", "scikit-learn")
_STYLE = """body { font: 15px/1.5 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.25em; margin-top: 2em; border-bottom: 1px solid #ccc }
h3 { font-size: 1em; margin: 1.5em 0 .3em } small { color: #555 } pre { white-space: pre-wrap; overflow-wrap: anywhere }
.row { display: flex; flex-wrap: wrap; gap: 1em; align-items: center } .row > * { flex: 1 1 24em; min-width: 0 }
img { max-width: 100% } .row img { max-width: min(100%, 40em) } .table { overflow-x: auto }
.warnings { background: #fff6e0; padding: .7em 2em } table { border-collapse: collapse }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }"""
_HEAD = (
    '<!doctype html>\n<html lang="en"><title>jaxcca report</title>'
    f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
)


class Report:
    """The tables and the page of one fit. The private methods that return text return HTML.

    The summary and `plot` raise `InputError` for a result that the model does not have, which is then left out.
    """

    def __init__(
        self,
        fitted: Fitted,
        views: list[Any],
        given: Any,
        analysis: Analysis,
        seed: int,
        invocation: Invocation,
        sources: str,
    ) -> None:
        self.fitted = fitted
        self.views = views
        self.given = given
        self.analysis = analysis
        self.seed = seed
        self.invocation = invocation
        self.sources = sources  # words that say which file is which view
        self.summary = fitted.summary()
        self.explanation = explain(fitted, views, given, analysis, seed)
        self.colours = _labels_to_colour_by(fitted, given)
        self.tables = dict(self._summary_tables()) | analysis.tables
        self.tables |= interval_tables(self.explanation.loading_intervals, fitted)

    def files(self) -> dict[str, str]:
        """Return the text of each file, by its name."""
        tables = {f"{name}.csv": as_csv(table.frame) for name, table in self.tables.items()}
        return tables | {"report.html": self._page()}

    def _page(self) -> str:
        """Return the whole page. What a reader must not miss comes first."""
        title = self.summary.title.partition(";")[0]
        leading = [name for name in ("permutation_test", "leak") if name in self.tables]
        others = [name for name in self.tables if name not in ("held_out", "correlations", *leading)]
        # Drawing may warn, so it comes before the warnings are listed.
        result = self._held_out_result()
        pictures = [*self._component_pictures(), *self._other_pictures()]
        parts = [
            _HEAD,
            f"<h1>{_escape(title)}</h1>",
            result,
            *map(self._table, leading),
            self._warnings(),
            self._methods(),
            self._provenance(),
            *pictures,
            "<h2>Tables</h2>",
            *map(self._table, others),
            "</html>\n",
        ]
        return "\n".join(parts)

    def _held_out_result(self) -> str:
        """Return the main finding as a sentence, a table and a picture."""
        frame = self.summary.correlations.to_frame("training rows")
        try:
            held_out = self.summary.held_out_interval
        except InputError:
            lead = f"There is none: {self.summary.held_out_method}. Correlations on the training rows may be chance."
        else:
            correlation, low, high = held_out.iloc[0]
            lead = (
                f"On rows that the fit has not seen, the first component has a correlation of {correlation:.2f} "
                f"(95% interval {low:.2f} to {high:.2f}). "
                f"The interval is above 0 for {(held_out['low'] > 0).sum()} of {len(held_out)} component(s)."
            )
            frame = held_out.rename(columns={"correlation": "held out"}).join(frame)
        test = self.analysis.permutation_test
        picture = _picture("Correlations", plot.correlations, self.fitted if test is None else test)
        body = _as_html(frame if len(frame) <= _SHOWN_ROWS else frame.T)
        return f'<h2>Held-out result</h2><p>{_escape(lead)}</p><div class="row">{body}{picture}</div>'

    def _warnings(self) -> str:
        """Return the command's warnings and the summary's notes, each once."""
        lines = dict.fromkeys([*self.invocation.warnings, *self.summary.notes])
        if not lines:
            return "<h2>Warnings</h2><p>There were none.</p>"
        items = "".join(f"<li>{_escape(line)}</li>" for line in lines)
        return f'<h2>Warnings</h2><ul class="warnings">{items}</ul>'

    def _methods(self) -> str:
        """Return a paragraph for the methods of a paper."""
        rows = len(self.tables["scores_0"].frame)
        of_fit = describe_methods(self.fitted, rows, self.analysis.design)
        paragraph = " ".join([*of_fit, *self.analysis.methods, *self.explanation.methods])
        return f"<h2>Methods</h2><p>{_escape(paragraph)}</p>"

    def _provenance(self) -> str:
        """Return the command, the seed and the versions, with which the report can be made again."""
        command = shlex.join(["jaxcca", *self.invocation.words])
        packages = ", ".join(f"{name} {metadata.version(name)}" for name in _PACKAGES)
        versions = f"Python {platform.python_version()}, {packages}"
        facts = f"Here {self.sources}. The seed was {self.seed}. Versions: {versions}."
        return f"<pre>{_escape(command)}</pre><p><small>{_escape(facts)}</small></p>"

    def _component_pictures(self) -> Iterator[str]:
        """Yield each component's scores and loadings, and for a deep model the effects of its columns."""
        fitted = self.fitted
        count = len(self.summary.correlations)
        intervals = self.explanation.loading_intervals if self.explanation.loading_intervals else None
        # The scores of a view of labels take only a few values, so two others are drawn if there are two.
        pair = sorted(range(fitted.n_views), key=lambda view: fitted.schemas.views[view].is_labels)[:2]
        for k in range(1, min(count, _DRAWN_COMPONENTS) + 1):
            options = {"component": k, "groups": self.colours, "pair": pair}
            scores = _picture(f"Scores of component {k}", plot.scores, fitted, self.views, self.given, **options)
            loadings = _picture(f"Loadings of component {k}", plot.loadings, fitted, component=k, intervals=intervals)
            yield f'<h2>Component {k}</h2><div class="row">{scores}{loadings}</div>'
            for view, importance in enumerate(self.explanation.importances):
                rows = self.explanation.judged_rows
                yield _picture(
                    f"Effects on component {k}", draw_effects, rows, view, importance[k], _DRAWN_EFFECTS, None
                )
        if count > _DRAWN_COMPONENTS:
            yield f"<p>The other {count - _DRAWN_COMPONENTS} components are in the tables.</p>"

    def _other_pictures(self) -> Iterator[str]:
        """Yield the pictures of the whole fit that apply to it."""
        fitted = self.fitted
        if self.analysis.tuning is not None:
            yield from _section("Tuning", plot.tuning, self.analysis.tuning)
        if self.analysis.stability:
            yield from _section("Stability of the selection", plot.stability, self.analysis.stability)
        yield from _section("Correlation circle", plot.circle, fitted)
        yield from _section("Clustered heat map", plot.heatmap, fitted, self.views, self.given, groups=self.colours)
        if fitted.history and fitted.history.loss:
            yield from _section("Training", plot.history, fitted)

    def _summary_tables(self) -> Iterator[tuple[str, ResultTable]]:
        """Yield the tables of the summary and of each view, by the stems of their files."""
        for name, heading in _SUMMARY_TABLES.items():
            with contextlib.suppress(InputError):
                yield name.removesuffix("_interval"), ResultTable(heading, getattr(self.summary, name))
        correlations = self.summary.correlations.to_frame("correlation")
        yield "correlations", ResultTable("Correlations on the training rows", correlations)
        for view in range(self.fitted.n_views):
            for name, table in self._view_tables(view):
                yield f"{name}_{view}", table

    def _view_tables(self, view: int) -> Iterator[tuple[str, ResultTable]]:
        """Yield one view's tables. Importances and loadings are sorted by the first component."""
        summary = self.summary
        title = summary.views[view]
        if self.explanation.importances:
            importance = self.explanation.importances[view].sort_values(1, ascending=False)
            yield "importance", ResultTable(f"Importance in {title}", importance)
        for name, heading in (("selected", "Selected columns"), ("loadings", "Loadings"), ("weights", "Weights")):
            with contextlib.suppress(InputError):
                frame = getattr(summary, name)(view).rename_axis(index="column")
                if name == "loadings":
                    frame = frame.sort_values(1, key=abs, ascending=False)
                yield name, ResultTable(f"{heading} of {title}", frame, is_shown=name != "weights")

        rows = self.views[view]
        scores = self.fitted.transform(rows, view, self.given)
        index = rows.index if isinstance(rows, pd.DataFrame) else pd.RangeIndex(len(scores), name="row")
        frame = pd.DataFrame(scores, index, summary.correlations.index)
        yield "scores", ResultTable(f"Scores of {title}", frame, is_shown=False)

    def _table(self, name: str) -> str:
        """Return a table's heading, its first rows if it is shown, and the name of its file."""
        heading, frame, is_shown = self.tables[name]
        body = _as_html(frame.iloc[:_SHOWN_ROWS, :_SHOWN_COLUMNS]) if is_shown else ""
        is_cut = is_shown and len(frame) > _SHOWN_ROWS
        note = f"The first {_SHOWN_ROWS} of {len(frame):,} rows. " if is_cut else ""
        return f"<h3>{_escape(heading)}</h3>{body}<small>{note}In full: <code>{name}.csv</code></small>"


def _labels_to_colour_by(fitted: Fitted, given: Any) -> pd.Series | None:
    """Return Z's first column of a few labels. A view of labels comes before that, and `plot` finds it unaided."""
    schema = fitted.schemas.given
    if not schema or not schema.levels or any(view.is_labels for view in fitted.schemas.views):
        return None
    for column, levels in enumerate(schema.levels):
        if levels and len(levels) <= _MOST_COLOURS:
            return pd.DataFrame(given).iloc[:, column]
    return None


def _escape(text: str) -> str:
    return html.escape(printable(text))


def _as_html(frame: pd.DataFrame) -> str:
    table = frame.to_html(float_format="{:.3f}".format, formatters={"p": "{:.2g}".format}, border=0)
    return f'<div class="table">{table}</div>'


def _section(name: str, draw: Callable[..., Any], *arguments: Any, **options: Any) -> Iterator[str]:
    """Yield a picture under a heading of its own, if the model has such a picture."""
    picture = _picture(name, draw, *arguments, **options)
    if picture:
        yield f"<h2>{name}</h2>{picture}"


def _picture(name: str, draw: Callable[..., Any], *arguments: Any, **options: Any) -> str:
    """Return what a function of `plot` draws as an inline image, or nothing if the model has no such picture."""
    svg = io.BytesIO()
    # The browser draws the text, so it does not matter if Matplotlib lacks a glyph.
    with plt.rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        try:
            figure = draw(*arguments, **options).figure
        except InputError:
            return ""
        figure.savefig(svg, format="svg", metadata={"Date": None}, dpi=80)
    plt.close(figure)
    return f'<img alt="{name}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
