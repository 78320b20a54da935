"""What `jaxcca fit` prints: its result as text, or as JSON."""

import contextlib
import json
from pathlib import Path
from typing import Any

import jaxcca
from jaxcca._core.errors import InputError, printable
from jaxcca.cli.findings import Table


def as_json(name: str, rows: int, fitted: "jaxcca.Fitted", found: dict[str, Table]) -> str:
    from jaxcca._core.model import settings

    chosen, summary, tables = (
        settings(fitted.model),
        fitted.summary(),
        {key: table.frame for key, table in found.items()},
    )
    result: dict[str, Any] = {"model": name, "rows": rows, "held_out": None, "held_out_interval": None}
    with contextlib.suppress(InputError):
        figures = summary.held_out_interval.astype(object).where(summary.held_out_interval.notna(), None)
        result |= {
            "held_out": list(figures["correlation"]),
            "held_out_interval": figures[["low", "high"]].to_numpy().tolist(),
        }
    result |= {"held_out_method": summary.held_out_method, "correlations": fitted.correlations.tolist()}
    result |= {"notes": summary.notes, "added": fitted.diagnostics.added, "terms": fitted.terms, "ranks": fitted.ranks}
    result |= {"ridge": chosen.get("ridge"), "history": fitted.history and fitted.history._asdict()}
    result |= {key: chosen[key] for key in ("keep", "bound", "pca") if key in chosen}
    with contextlib.suppress(InputError):
        result["loadings"] = [summary.loadings(view).T.to_dict("list") for view in range(fitted.n_views)]
        result["selected"] = [summary.selected(view).T.to_dict("list") for view in range(fitted.n_views)]
    for key in ("tests", "leak", "pairs"):
        with contextlib.suppress(InputError):
            tables[key] = getattr(summary, key)
    return json.dumps(result | {key: table.reset_index().to_dict("records") for key, table in tables.items()})


def as_text(heading: str, rows: int, fitted: "jaxcca.Fitted", tables: dict[str, Table], out: Path | None) -> str:
    shown = [table for table in tables.values() if table.printed]
    sections = [f"{own.heading}\n{own.frame.iloc[:, :6].round(4).to_string(max_rows=30)}" for own in shown]
    ending = [f"saved to {out}"] if out else []
    return printable("\n\n".join([f"{heading}\n{rows:,} rows: {fitted.summary()}", *sections, *ending]))
