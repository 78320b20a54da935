"""`jaxcca transform` and `jaxcca predict`, which apply a saved model to new rows and write CSV."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import jaxcca
from jaxcca._core.errors import InputError, printable, require_choice
from jaxcca.cli.options import (
    Decimal,
    Delimiter,
    DropRows,
    Encoder,
    Encoding,
    Header,
    Key,
    Missing,
    ModelFolder,
    Na,
    Transpose,
)

Out = Annotated[Path | None, Option(metavar="CSV", help="Write here.", show_default="standard output")]


def transform(
    folder: ModelFolder,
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
    from jaxcca.cli.reading import Reader

    z_files = given if given else []
    _require_out(out, [file, *z_files])
    fitted = jaxcca.load(folder)
    require_choice("view", view, range(fitted.n_views))
    reader = Reader(key, missing, header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder)
    inputs, z = reader.read_like_training(fitted, {view: file}, z_files)
    scores = fitted.transform(inputs[view], view, z, raw=raw)
    _write(scores, [f"component {k + 1}" for k in range(scores.shape[1])], inputs[view], out)


def predict(
    folder: ModelFolder,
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
    from jaxcca.cli.reading import Reader

    z_files = given if given else []
    _require_out(out, [*files, *z_files, truth])
    fitted = jaxcca.load(folder)
    paths = _paths_by_view(fitted, files, views)
    wanted = fitted.schemas.number(_number_or_name(to), "to") if to else None
    labels = _view_of_true_labels(fitted, list(paths), wanted)
    if labels is not None and not truth:
        truth = paths.pop(labels)
    target = fitted.schemas.target(wanted, list(paths), labels_first=True)
    schema = fitted.schemas.views[target]
    if truth and not schema.is_labels:
        raise InputError(f"--truth is for labels, and view {target} has none; leave it out, or check --to")
    if schema.vocabulary:
        raise InputError(f"view {target} is text; find its sentences with jaxcca retrieve")

    reader = Reader(key, missing, header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder)
    inputs, z = reader.read_like_training(fitted, paths | {target: truth} if truth else paths, z_files)
    known = {view: inputs[view] for view in paths}
    first = next(iter(known))
    if schema.is_labels:
        probabilities = fitted.predict(known, given=z, to=target)
        values = [[schema.names[row.argmax()], *row] for row in probabilities]
        heading = schema.columns[0] if schema.columns else "label"
        _write(values, [heading, *(f"P({level})" for level in schema.names)], known[first], out)
    else:
        predicted = fitted.predict(known if len(known) > 1 else known[first], first, z, to=target)
        _write(predicted.reshape(len(predicted), -1), schema.names, known[first], out)
    if truth:
        confusion = jaxcca.inference.confusion(fitted, inputs, z, to=target)
        error = confusion.attrs["balanced error"]
        print(printable(f"{confusion.to_string()}\nbalanced error: {error:.4f}"), file=sys.stderr)


def _paths_by_view(fitted: "jaxcca.Fitted", files: list[Path], views: str | None) -> dict[int, Path]:
    """Return each file by the number of its view, which --views gives or else its position does."""
    names = map(_number_or_name, views.split(",")) if views else range(len(files))
    numbers = [fitted.schemas.number(name) for name in names]
    if len(set(numbers)) != len(files):
        raise InputError(f"there are {len(files)} file(s) and {len(set(numbers))} in --views; name a view for each")
    return dict(zip(numbers, files, strict=True))


def _number_or_name(text: str) -> int | str:
    text = text.strip()
    return int(text) if text.isdecimal() else text


def _view_of_true_labels(fitted: "jaxcca.Fitted", at_hand: list[int], wanted: int | None) -> int | None:
    """Return the view of labels, if its file is at hand only to check the predictions against."""
    labels = [view for view, schema in enumerate(fitted.schemas.views) if schema.is_labels]
    if len(labels) != 1 or labels[0] not in at_hand or len(at_hand) == 1:
        return None
    is_one_view_left = len(at_hand) == fitted.n_views - 1  # which the labels then help to predict
    if wanted == labels[0] or (wanted is None and not is_one_view_left):
        return labels[0]
    return None


def _require_out(out: Path | None, inputs: list[Path | None]) -> None:
    """Refuse an output that would replace an input or a model."""
    from jaxcca.data.files.writing import require_harmless

    if out:
        require_harmless("--out", [out], inputs)


def _write(values: Any, columns: list[str], rows: Any, out: Path | None) -> None:
    """Write rows × columns of values as CSV, each row after the sentence, id or number that it has in `rows`."""
    import pandas as pd

    from jaxcca.data.files.writing import as_csv, write_text

    index = pd.Index(rows) if isinstance(rows, list) else getattr(rows, "index", None)
    frame = pd.DataFrame(values, index, columns)
    if frame.index.nlevels == 1 and not frame.index.name:
        frame = frame.rename_axis("row")
    if out is None:
        sys.stdout.write(printable(as_csv(frame, "\n")))
    else:
        write_text(out, as_csv(frame))
