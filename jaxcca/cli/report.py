"""`jaxcca fit --report`: one page that needs no other file, and each table as CSV."""

import base64
import contextlib
import functools
import hashlib
import html
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import jaxcca
from jaxcca._core.errors import InputError, optional
from jaxcca.cli.findings import Findings, Table

_RECORD = ".jaxcca-report"  # the digest and name of each file that a report wrote, a line each
_FILES = re.compile(
    r"report\.html|(held_out|correlations|pairs|variance|tests|leak|cross_validation|folds|permutation_test|intervals"
    r"|(selected|loadings|weights|scores|loading_intervals|stability)_\d+)\.csv"
)
_LEADING = ("held_out", "correlations", "permutation_test")
_SHOWN = 25  # rows of a table on the page
_STYLE = """body { font: 15px/1.4 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.1em; margin-top: 2em } img { max-width: 100% } p { color: #555 }
table { border-collapse: collapse } th, td { padding: 2px 10px; text-align: right; border-bottom: 1px solid #ddd }"""


def require_folder(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse now, rather than after a long fit."""
    from jaxcca.data.writing import require_local

    optional("matplotlib", "plot")
    require_local(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder} for --report: {error.strerror}; choose another") from error
    _earlier_report(folder, inputs)


def write(
    folder: Path, heading: str, fitted: Any, views: list[Any], given: Any, findings: Findings, inputs: Iterable[Path]
) -> None:
    from jaxcca.data.writing import as_csv, replacing, write_text

    tables = dict(_summary_tables(fitted, views, given))
    tables = {name: tables[name] for name in _LEADING if name in tables} | findings.tables | tables
    parts = [f"<h1>{html.escape(fitted.summary().title)}</h1><p>{html.escape(heading)}</p>"]
    parts += [_table(name, table) for name, table in tables.items() if name in _LEADING]
    parts += _pictures(fitted, views, given, findings)
    parts += [_table(name, table) for name, table in tables.items() if name not in _LEADING]
    head = f'<meta charset="utf-8"><title>jaxcca report</title><style>{_STYLE}</style>'
    texts = {f"{name}.csv": as_csv(table.frame) for name, table in tables.items()}
    texts["report.html"] = f'<!doctype html>\n<html lang="en">{head}\n' + "\n".join(parts) + "\n</html>\n"
    files = {name: text.encode("utf-8", "backslashreplace") for name, text in texts.items()}
    assert all(map(_FILES.fullmatch, files))

    earlier = _earlier_report(folder, inputs)
    # Both reports are on record first, so that a stopped run leaves no file that seems to be the user's.
    write_text(folder / _RECORD, "".join([*earlier.values(), *map(_entry, files, files.values())]))
    for name, contents in files.items():
        with replacing(folder / name) as draft:
            draft.write_bytes(contents)
    for name in earlier.keys() - files.keys():  # they would pass for this report's
        (folder / name).unlink()


def _earlier_report(folder: Path, inputs: Iterable[Path]) -> dict[str, str]:
    """The record of each file that has a report's name. Any that is not as a report left it belongs to the user."""
    record = (folder / _RECORD).read_text("utf-8", "replace") if (folder / _RECORD).is_file() else ""
    entries, inputs = {}, [path for path in inputs if path.exists()]
    for file in sorted(path for path in folder.iterdir() if _FILES.fullmatch(path.name.lower())):
        if file.exists() and any(map(file.samefile, inputs)):
            raise InputError(f"{file} is one of the inputs; choose another folder for --report")
        if not file.is_file() or (entry := _entry(file.name, file.read_bytes())) not in record:
            raise InputError(
                f"--report may replace {file}, which is not as an earlier report left it; "
                "move it, or choose another folder"
            )
        entries[file.name] = entry
    return entries


def _entry(name: str, contents: bytes) -> str:
    return f"{hashlib.sha256(contents).hexdigest()}  {name}\n"


def _summary_tables(fitted: Any, views: list[Any], given: Any) -> Iterator[tuple[str, Table]]:
    import pandas as pd

    summary = fitted.summary()
    with contextlib.suppress(InputError):
        heading = f"Held-out correlations and 95% intervals, {summary.held_out_method}"
        yield "held_out", Table(heading, summary.held_out_interval)
    yield "correlations", Table("Correlations on the training rows", summary.correlations.to_frame("correlation"))
    headings = {
        "pairs": "Correlations of each pair of views, on the training rows",
        "variance": "Shares of variance",
        "tests": "Tests that this correlation and all later ones are zero",
        "leak": "The share of each score that Z predicts",
    }
    for name, heading in headings.items():
        with contextlib.suppress(InputError):
            yield name, Table(heading, getattr(summary, name))
    for view, title in enumerate(summary.views):
        for name, heading in (("selected", "Selected columns"), ("loadings", "Loadings"), ("weights", "Weights")):
            with contextlib.suppress(InputError):
                frame = getattr(summary, name)(view).rename_axis(index="column")
                frame = frame.sort_values(1, key=abs, ascending=False) if name == "loadings" else frame
                yield f"{name}_{view}", Table(f"{heading} of {title}", frame, name != "weights")
        index = views[view].index if hasattr(views[view], "iloc") else None
        scores = pd.DataFrame(fitted.transform(views[view], view, given), index, summary.correlations.index)
        yield f"scores_{view}", Table(f"Scores of {title}", scores.rename_axis(index=scores.index.name or "row"), False)


def _table(name: str, table: Table) -> str:
    rows, shown = len(table.frame), table.frame.iloc[:_SHOWN, :10]
    note = f"The first {_SHOWN} of {rows:,} rows. " * (table.printed and rows > _SHOWN)
    body = shown.to_html(float_format="{:.4g}".format, border=0) * table.printed
    return f"<h2>{html.escape(table.heading)}</h2>{body}<p>{note}In full: <code>{name}.csv</code></p>"


def _pictures(fitted: Any, views: list[Any], given: Any, findings: Findings) -> Iterator[str]:
    plot, matplotlib = jaxcca.plot, optional("matplotlib.pyplot", "plot")
    headings = {"correlations": "Each component", "tuning": "Tuning", "stability": "Stability of the selection"}
    results = {"correlations": fitted} | findings.pictures
    drawings: dict[str, Callable[[], Any]] = {
        **{headings[name]: functools.partial(getattr(plot, name), result) for name, result in results.items()},
        "Scores": lambda: plot.scores(fitted, views, given),
        "Loadings": lambda: plot.loadings(fitted),
        "Correlation circle": lambda: plot.circle(fitted),
        "Clustered heat map": lambda: plot.heatmap(fitted, views, given),
        "Training": lambda: plot.history(fitted),
    }
    for heading, draw in drawings.items():
        # A model need not have every picture. The browser draws the text, so a glyph that Matplotlib lacks is no loss.
        with (
            contextlib.suppress(InputError),
            warnings.catch_warnings(),
            matplotlib.rc_context({"svg.fonttype": "none"}),
        ):
            warnings.filterwarnings("ignore", "Glyph")
            (figure := draw().figure).savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
            matplotlib.close(figure)
            source = f"data:image/svg+xml;base64,{base64.b64encode(svg.getvalue()).decode()}"
            yield f'<h2>{heading}</h2><img alt="{heading}" src="{source}">'
