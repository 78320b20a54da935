"""What `jaxcca fit --report` writes: one page that needs no other file, and each table as CSV."""

import base64
import contextlib
import functools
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
from jaxcca.cli import explaining
from jaxcca.cli.findings import Call, Findings, Request, Table, interval_tables
from jaxcca.cli.methods import methods
from jaxcca.data.files.writing import as_csv
from jaxcca.fitting.result import Fitted
from jaxcca.plot.curves import draw_effects

_ROWS, _DRAWN = 25, 20  # of a table on the page; and the components that get pictures
_PACKAGES = ("jaxcca", "jax", "flax", "optax", "numpy", "scipy", "pandas", "scikit-learn")
_STYLE = """body { font: 15px/1.5 system-ui, sans-serif; max-width: 68em; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.5em } h2 { font-size: 1.25em; margin-top: 2em; border-bottom: 1px solid #ccc }
h3 { font-size: 1em; margin: 1.5em 0 .3em } small { color: #555 } pre { white-space: pre-wrap; overflow-wrap: anywhere }
.row { display: flex; flex-wrap: wrap; gap: 1em; align-items: center } .row > * { flex: 1 1 24em; min-width: 0 }
img { max-width: 100% } .row img { max-width: min(100%, 40em) } .table { overflow-x: auto }
.warnings { background: #fff6e0; padding: .7em 2em } table { border-collapse: collapse }
th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd; white-space: nowrap }"""


class Report:
    def __init__(
        self, fitted: Fitted, views: list[Any], given: Any, findings: Findings, request: Request, call: Call, files: str
    ) -> None:
        self.fitted, self.views, self.given, self.findings, self.call = fitted, views, given, findings, call
        self.summary, self.seed, self.sources = fitted.summary(), request.seed, files
        self.explained = explaining.explain(fitted, views, given, findings, request)
        self.tables = dict(self._tables()) | findings.tables | interval_tables(self.explained.intervals or (), fitted)

    def files(self) -> dict[str, str]:
        first = [name for name in ("permutation_test", "leak") if name in self.tables]
        rest = [name for name in self.tables if name not in ("held_out", "correlations", *first)]
        result, components, pictures = self._result(), list(self._components()), list(self._pictures())
        parts = [f"<h1>{_text(self.summary.title.partition(';')[0])}</h1>", *result, *map(self._table, first)]
        parts += [self._warnings(), f"<h2>Methods</h2><p>{_text(self._methods())}</p>", self._provenance()]
        parts += [*components, *pictures, "<h2>Tables</h2>", *map(self._table, rest)]
        head = f'<meta charset="utf-8"><meta name="viewport" content="width=device-width"><style>{_STYLE}</style>'
        page = "\n".join([f'<!doctype html>\n<html lang="en"><title>jaxcca report</title>{head}', *parts, "</html>\n"])
        return {f"{name}.csv": as_csv(table.frame) for name, table in self.tables.items()} | {"report.html": page}

    def _result(self) -> list[str]:
        table = self.summary.correlations.to_frame("training rows")
        try:
            held = self.summary.held_out_interval
            lead = "On rows that the fit has not seen, the first component has a correlation of "
            lead += "{:.2f} (95% interval {:.2f} to {:.2f})".format(*held.iloc[0])
            lead += f". The interval is above 0 for {(held['low'] > 0).sum()} of {len(held)} component(s)."
            table = held.rename(columns={"correlation": "held out"}).join(table)
        except InputError:
            lead = f"There is none: {self.summary.held_out_method}. Correlations on the training rows may be chance."
        test = self.findings.pictures.get("correlations", self.fitted)
        picture = _picture("Correlations", functools.partial(plot.correlations, test))
        body = _html(table if len(table) <= _ROWS else table.T)
        return [f'<h2>Held-out result</h2><p>{_text(lead)}</p><div class="row">{body}{picture}</div>']

    def _warnings(self) -> str:
        items = "".join(f"<li>{_text(line)}</li>" for line in dict.fromkeys([*self.call.warnings, *self.summary.notes]))
        return "<h2>Warnings</h2>" + (f'<ul class="warnings">{items}</ul>' if items else "<p>There were none.</p>")

    def _methods(self) -> str:
        sentences = methods(self.fitted, len(self.tables["scores_0"].frame), self.findings.design)
        return " ".join([*sentences, *self.findings.methods, *self.explained.methods])

    def _provenance(self) -> str:
        versions = [f"Python {platform.python_version()}", *(f"{name} {metadata.version(name)}" for name in _PACKAGES)]
        facts = f"Here {self.sources}. The seed was {self.seed}. Versions: {', '.join(versions)}."
        return f"<pre>{_text(shlex.join(['jaxcca', *self.call.words]))}</pre><p><small>{_text(facts)}</small></p>"

    def _components(self) -> Iterator[str]:
        fitted, explained, count = self.fitted, self.explained, len(self.summary.correlations)
        # The scores of a view of labels take only a few values, so two others are drawn if there are two.
        pair = sorted(range(fitted.n_views), key=lambda view: fitted.schemas.views[view].is_labels)[:2]
        scores = functools.partial(plot.scores, fitted, self.views, self.given, groups=explained.colours, pair=pair)
        loadings = functools.partial(plot.loadings, fitted, intervals=explained.intervals)
        for k in range(1, min(count, _DRAWN) + 1):
            each = {"Scores": scores, "Loadings": loadings}.items()
            drawn = (_picture(f"{name} of component {k}", functools.partial(draw, component=k)) for name, draw in each)
            yield f'<h2>Component {k}</h2><div class="row">{"".join(drawn)}</div>'
            for view, table in enumerate(explained.importances):
                assert explained.rows
                draw = functools.partial(draw_effects, explained.rows, view, table[k], 4, None)
                yield _picture(f"Effects on component {k}", draw)
        if count > _DRAWN:
            yield f"<p>The other {count - _DRAWN} components are in the tables.</p>"

    def _pictures(self) -> Iterator[str]:
        fitted, results = self.fitted, self.findings.pictures
        drawings: dict[str, Callable[[], Any]] = {
            "Tuning": lambda: plot.tuning(results.get("tuning")),
            "Stability of the selection": lambda: plot.stability(results.get("stability", ())),
            "Correlation circle": lambda: plot.circle(fitted),
            "Clustered heat map": lambda: plot.heatmap(fitted, self.views, self.given, groups=self.explained.colours),
            "Training": lambda: plot.history(fitted),
        }
        if fitted.history and not fitted.history.loss:
            del drawings["Training"]
        yield from (f"<h2>{name}</h2>{drawn}" for name, draw in drawings.items() if (drawn := _picture(name, draw)))

    def _tables(self) -> Iterator[tuple[str, Table]]:
        summary = self.summary
        headings = {
            "held_out_interval": "Held-out correlations and 95% intervals",
            "pairs": "Correlations of each pair of views, on the training rows",
            "variance": "Shares of variance",
            "tests": "Tests that this correlation and all later ones are zero",
            "leak": "The share of each score that Z predicts (leak) and that the earlier ones do (repeated); and the "
            "share of Z that the scores give away (recovered)",
        }
        for name, heading in headings.items():
            with contextlib.suppress(InputError):
                yield name.removesuffix("_interval"), Table(heading, getattr(summary, name))
        yield "correlations", Table("Correlations on the training rows", summary.correlations.to_frame("correlation"))
        for view, (title, rows) in enumerate(zip(summary.views, self.views, strict=False)):
            for table in self.explained.importances[view : view + 1]:
                yield f"importance_{view}", Table(f"Importance in {title}", table.sort_values(1, ascending=False))
            for name, heading in (("selected", "Selected columns"), ("loadings", "Loadings"), ("weights", "Weights")):
                with contextlib.suppress(InputError):
                    frame = getattr(summary, name)(view).rename_axis(index="column")
                    frame = frame.sort_values(1, key=abs, ascending=False) if name == "loadings" else frame
                    yield f"{name}_{view}", Table(f"{heading} of {title}", frame, name != "weights")
            index = rows.index if hasattr(rows, "iloc") else None
            scores = pd.DataFrame(self.fitted.transform(rows, view, self.given), index, summary.correlations.index)
            scores = scores.rename_axis(index=scores.index.name or "row") if scores.index.nlevels == 1 else scores
            yield f"scores_{view}", Table(f"Scores of {title}", scores, False)

    def _table(self, name: str) -> str:
        heading, frame, is_shown = self.tables[name]
        note = f"The first {_ROWS} of {len(frame):,} rows. " * (is_shown and len(frame) > _ROWS)
        body = _html(frame[:_ROWS].iloc[:, :100]) if is_shown else ""
        return f"<h3>{_text(heading)}</h3>{body}<small>{note}In full: <code>{name}.csv</code></small>"


def _text(text: str) -> str:
    return html.escape(printable(text))


def _html(frame: pd.DataFrame) -> str:
    table = frame.to_html(float_format="{:.3f}".format, formatters={"p": "{:.2g}".format}, border=0)
    return f'<div class="table">{table}</div>'


def _picture(name: str, draw: Callable[[], Any]) -> str:
    """Empty if the model has no such picture. The browser draws the text, so Matplotlib may lack a glyph."""
    with contextlib.suppress(InputError), warnings.catch_warnings(), plt.rc_context({"svg.fonttype": "none"}):
        warnings.filterwarnings("ignore", "Glyph")
        (figure := draw().figure).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None}, dpi=80)
        plt.close(figure)
        return f'<img alt="{name}" src="data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}">'
    return ""
