"""What `jaxcca fit` prints: its result as text, or as JSON."""

import contextlib
import json
from pathlib import Path
from typing import Any

from jaxcca._core.errors import InputError, printable
from jaxcca._core.model import settings
from jaxcca.cli.analysis import ResultTable
from jaxcca.fitting.result import Fitted

_SHOWN_ROWS, _SHOWN_COLUMNS = 30, 6  # of a table, to fit a terminal


def as_json(name: str, rows: int, fitted: Fitted, tables: dict[str, ResultTable]) -> str:
    """Return all the results. The summary raises `InputError` for any that this model lacks, and those are left out."""
    summary = fitted.summary()
    chosen = settings(fitted.model)
    result: dict[str, Any] = {"model": name, "rows": rows, "held_out": None, "held_out_interval": None}
    with contextlib.suppress(InputError):
        held_out = summary.held_out_interval
        held_out = held_out.astype(object).where(held_out.notna(), None)  # JSON has no NaN
        result["held_out"] = list(held_out["correlation"])
        result["held_out_interval"] = held_out[["low", "high"]].to_numpy().tolist()
    result |= {
        "held_out_method": summary.held_out_method,
        "correlations": fitted.correlations.tolist(),
        "notes": summary.notes,
        "added": fitted.diagnostics.added,
        "terms": fitted.terms,
        "ranks": fitted.ranks,
        "ridge": chosen.get("ridge"),
        "history": fitted.history._asdict() if fitted.history else None,
    }
    result |= {key: chosen[key] for key in ("keep", "bound", "pca") if key in chosen}
    with contextlib.suppress(InputError):
        result["loadings"] = [summary.loadings(view).T.to_dict("list") for view in range(fitted.n_views)]
        result["selected"] = [summary.selected(view).T.to_dict("list") for view in range(fitted.n_views)]

    frames = {key: table.frame for key, table in tables.items()}
    for key in ("tests", "leak", "pairs"):
        with contextlib.suppress(InputError):
            frames[key] = getattr(summary, key)
    return json.dumps(result | {key: frame.reset_index().to_dict("records") for key, frame in frames.items()})


def as_text(heading: str, rows: int, fitted: Fitted, tables: dict[str, ResultTable], out: Path | None) -> str:
    """Return the summary, the tables that are short enough, and where the model was saved."""
    sections = [f"{heading}\n{rows:,} rows: {fitted.summary()}"]
    for table in tables.values():
        if table.is_shown:
            body = table.frame.iloc[:, :_SHOWN_COLUMNS].round(4).to_string(max_rows=_SHOWN_ROWS)
            sections.append(f"{table.heading}\n{body}")
    if out:
        sections.append(f"saved to {out}")
    return printable("\n\n".join(sections))
