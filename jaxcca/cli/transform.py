"""`jaxcca transform` and `jaxcca predict`."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxcca
from jaxcca._core.errors import InputError, printable, require_choice
from jaxcca.cli.options import Decimal, Delimiter, DropRows, Encoder, Encoding, Header, Key, Missing, Na, Transpose

Folder = Annotated[Path, Argument(metavar="DIR", help="A model that `jaxcca fit --out` saved.")]
Out = Annotated[Path | None, Option(metavar="CSV", help="Write here.", show_default="standard output")]


def transform(
    folder: Folder,
    file: Annotated[Path, Argument(metavar="FILE", help="A table, sentences or photographs, as in training.")],
    view: Annotated[int, Option(min=0, help="Its view: 0 for A, 1 for B.")] = 0,
    given: Annotated[list[Path] | None, Option(metavar="Z", help="Remove the part that Z explains.")] = None,
    raw: Annotated[bool, Option("--raw", help="Keep that part in the scores of a partial model.")] = False,
    key: Key = None,
    missing: Missing = "error",
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    encoding: Encoding = None,
    na: Na = None,
    drop_rows: DropRows = None,
    encoder: Encoder = None,
    out: Out = None,
) -> None:
    """Write each row's scores as CSV. They follow its id, its sentence or its number."""
    _require_out(out, [file, *(given or [])])
    fitted = jaxcca.load(folder)
    require_choice("view", view, range(fitted.n_views))
    options = key, missing, header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder
    rows, *z = _read(fitted, {view: file}, given or [], options)
    scores = fitted.transform(rows, view, *z, raw=raw)
    _write(scores, [f"component {k + 1}" for k in range(scores.shape[1])], rows, out)


def predict(
    folder: Folder,
    files: Annotated[list[Path], Argument(metavar="FILE ...", help="The views that are at hand.")],
    views: Annotated[
        str | None, Option(metavar="V,V", help="Their numbers from 0, or names.", show_default="0, 1 and so on")
    ] = None,
    to: Annotated[
        str | None, Option(metavar="V", help="The view to predict.", show_default="the labels, or the only one left")
    ] = None,
    given: Annotated[list[Path] | None, Option(metavar="Z", help="Z for these rows.")] = None,
    truth: Annotated[
        Path | None, Option(metavar="FILE", help="The true labels, for a confusion matrix on standard error.")
    ] = None,
    key: Key = None,
    missing: Missing = "error",
    header: Header = None,
    delimiter: Delimiter = None,
    decimal: Decimal = None,
    transpose: Transpose = False,
    encoding: Encoding = None,
    na: Na = None,
    drop_rows: DropRows = None,
    encoder: Encoder = None,
    out: Out = None,
) -> None:
    """Write each row's predicted label and the probability of each, or its values of another view, as CSV."""
    _require_out(out, [*files, *(given or []), truth])
    fitted = jaxcca.load(folder)
    named = views.split(",") if views else list(map(str, range(len(files))))
    numbers = [fitted.schemas.number(_view(own)) for own in named]
    if len(set(numbers)) != len(files):
        raise InputError(f"there are {len(files)} file(s) and {len(set(numbers))} in --views; name a view for each")
    paths, wanted = dict(zip(numbers, files, strict=True)), fitted.schemas.number(_view(to), "to") if to else None
    labels = [view for view, schema in enumerate(fitted.schemas.views) if schema.is_labels]
    # The labels' own file is the truth, unless it is there to predict one other view.
    are_wanted = [wanted] == labels or (wanted is None and len(paths) != fitted.n_views - 1)
    if len(labels) == 1 and labels[0] in paths and len(paths) > 1 and are_wanted and not truth:
        truth = paths.pop(labels[0])
    target = fitted.schemas.target(wanted, numbers := list(paths), labels_first=True)
    schema = fitted.schemas.views[target]
    if truth and not schema.is_labels:
        raise InputError(f"--truth is for labels, and view {target} has none; leave it out, or check --to")
    if schema.vocabulary:
        raise InputError(f"view {target} is text; find its sentences with jaxcca retrieve")
    options = key, missing, header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder
    parts = _read(fitted, paths | ({target: truth} if truth else {}), given or [], options)
    known, z = dict(zip(numbers, parts, strict=False)), parts[-1] if given else None
    if schema.is_labels:
        probabilities = fitted.predict(known, given=z, to=target)
        rows = [[schema.names[row.argmax()], *row] for row in probabilities]
        _write(rows, [*(schema.columns or ["label"]), *(f"P({level})" for level in schema.names)], parts[0], out)
        if truth:
            table = jaxcca.inference.confusion(fitted, known | {target: parts[len(known)]}, z, to=target)
            print(
                printable(f"{table.to_string()}\nbalanced error: {table.attrs['balanced error']:.4f}"), file=sys.stderr
            )
    else:
        found = fitted.predict(known if len(known) > 1 else parts[0], numbers[0], z, to=target)
        _write(found.reshape(len(found), -1), schema.names, parts[0], out)


def _view(text: str) -> int | str:
    return int(text) if text.strip().isdecimal() else text.strip()


def _require_out(out: Path | None, inputs: list[Path | None]) -> None:
    from jaxcca.data.files.writing import require_harmless

    if out:
        require_harmless("--out", [out], inputs)


def _read(fitted: Any, files: dict[int, Path], given: list[Path], options: tuple[Any, ...]) -> list[Any]:
    from jaxcca._core.model import require_inputs
    from jaxcca.cli.reading import Reader

    if given:
        require_inputs(fitted.model, fitted.n_views, has_given=True)
    return Reader(*options).like_training(fitted, files, given)


def _write(values: Any, columns: list[str], rows: Any, out: Path | None) -> None:
    import pandas as pd

    from jaxcca.data.files.writing import as_csv, write_text

    labels = rows if isinstance(rows, list) else getattr(rows, "index", range(len(values)))
    index = (
        labels if isinstance(labels, pd.MultiIndex) else pd.Index(labels, name=getattr(labels, "name", None) or "row")
    )
    table = pd.DataFrame(values, index, columns)
    if out is None:
        sys.stdout.write(printable(as_csv(table, "\n")))
    else:
        write_text(out, as_csv(table))
