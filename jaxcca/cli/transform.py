"""`jaxcca transform`."""

import csv
import re
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxcca
from jaxcca._core.errors import InputError, require_choice
from jaxcca.cli.reading import Key, Missing, like_training


def transform(
    folder: Annotated[Path, Argument(metavar="DIR", help="A model that `jaxcca fit --out` saved.")],
    file: Annotated[Path, Argument(metavar="FILE", help="A table or sentences, as in training.")],
    view: Annotated[int, Option(min=0, help="Its view: 0 for A, 1 for B.")] = 0,
    given: Annotated[Path | None, Option(metavar="Z", help="Remove the part that Z explains.")] = None,
    key: Key = None,
    missing: Missing = "error",
    out: Annotated[Path | None, Option(metavar="CSV", help="Write here.", show_default="standard output")] = None,
) -> None:
    """Write each row's scores as CSV. They follow its id, its sentence or its number."""
    fitted = jaxcca.load(folder)
    require_choice("view", view, range(fitted.n_views))
    if given:
        fitted.model.require_inputs(fitted.n_views, has_given=True)
    if out and out.exists() and any(path and path.exists() and out.samefile(path) for path in (file, given)):
        raise InputError(f"{out} is one of the inputs; choose another --out")
    rows, *z = like_training(fitted, {view: file} | ({-1: given} if given else {}), key, missing)
    scores = fitted.transform(rows, view, *z)
    labels = rows if isinstance(rows, list) else getattr(rows, "index", range(len(rows)))
    header = [_inert(key or "row"), *(f"component {k + 1}" for k in range(scores.shape[1]))]
    lines = [header, *([_inert(label), *map(str, own)] for label, own in zip(labels, scores, strict=True))]
    if out is None:
        csv.writer(sys.stdout, lineterminator="\n").writerows(lines)
        return
    with out.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows(lines)


def _inert(label: Any) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe, as does any after a semicolon."""
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠])", r"\1'", str(label))
