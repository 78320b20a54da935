"""`jaxcca fit`."""

import ast
import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import jaxcca
from jaxcca._core import memory
from jaxcca._core.errors import DivergenceError, InputError, LeakError, RankError, optional, require_choice
from jaxcca.cli import findings, printing
from jaxcca.cli import report as reports
from jaxcca.cli.options import (
    Columns,
    Decimal,
    Delimiter,
    DropRows,
    Encoder,
    Encoding,
    Header,
    Key,
    Missing,
    Na,
    Transpose,
)


def fit(
    context: Context,
    a: Annotated[
        Path, Argument(metavar="A", help="View 0: a table, a folder of photographs, or sentences with --text.")
    ],
    b: Annotated[
        Path, Argument(metavar="B", help="View 1, with the same rows. For two sets of columns, name one file twice.")
    ],
    more: Annotated[
        list[Path] | None, Argument(metavar="[C ...]", help="More views, for models that take them.")
    ] = None,
    given: Annotated[
        list[Path] | None, Option(metavar="Z", help="The view whose effect is removed; or the pivot. It may repeat.")
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="See `jaxcca models`.", show_default="cca; pcca with --given; gcca for more views"),
    ] = None,
    components: Annotated[
        int | None,
        Option(metavar="K", help="Number of components.", show_default="up to 10, or 256 for text"),
    ] = None,
    text: Annotated[
        bool,
        Option("--text", help="One sentence a line, plain or gzip. A .npy, .csv or .tsv file stays a table."),
    ] = False,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save the model here.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False,
    columns_a: Columns = None,
    columns_b: Columns = None,
    columns_z: Columns = None,
    categorical: Annotated[list[str] | None, Option(metavar="NAMES", help="Columns whose numbers are labels.")] = None,
    splines: Annotated[
        str | None, Option(metavar="NAMES", help="Columns of Z whose curved effect is removed too.")
    ] = None,
    terms: Annotated[
        str | None, Option(metavar="FORMULA", help='The terms of Z to remove, and no others: "s(age) + sex*age".')
    ] = None,
    partial: Annotated[
        bool | None,
        Option(
            "--partial/--no-partial", help="For gcca: Z is a confound, or one more view.", show_default="a confound"
        ),
    ] = None,
    groups: Annotated[
        str | None,
        Option(metavar="FILE", help="A label for each row, or a column's name. Rows with one label stay together."),
    ] = None,
    blocks: Annotated[
        str | None,
        Option(metavar="FILE", help="The same, for strata. Several columns nest, outermost first."),
    ] = None,
    exchange: Annotated[
        str | None,
        Option(
            metavar="HOW", help="Rows are independent within blocks, or whole ones are groups.", show_default="within"
        ),
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="A weight for each row, such as a survey's; or a column's name.")
    ] = None,
    coordinates: Annotated[
        str | None, Option(metavar="FILE", help="The place of each row on a map; or columns' names, as in x,y.")
    ] = None,
    dependence: Annotated[
        str | None, Option(metavar="HOW", help="The rows are independent, or a series.", show_default="as they show")
    ] = None,
    prepare: Annotated[
        str | None, Option(metavar="HOW", help="First take counts, log or ranks; or one for each view: counts,none.")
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
    ridge: Annotated[
        str | None, Option(metavar="R", help="Regularise the covariances: R, or R,R by view; cv chooses how much.")
    ] = None,
    tune: Annotated[
        list[str] | None,
        Option(metavar="NAME=V,V", help="Choose a setting by cross-validation; keep alone tries the usual counts."),
    ] = None,
    score: Annotated[
        str | None, Option(metavar="NAME", help="What tuning judges by: correlation, or balanced-error for labels.")
    ] = None,
    folds: Annotated[str | None, Option(metavar="N", help="Cross-validate in N folds, or loo.")] = None,
    permutations: Annotated[
        str | None, Option(metavar="N", help="Add p-values from this many sign flips, or from a file of permutations.")
    ] = None,
    early_stop: Annotated[
        bool, Option("--early-stop", help="End a permutation test once its p-value is plainly large.")
    ] = False,
    intervals: Annotated[int | None, Option(metavar="N", help="Add intervals from this many bootstrap draws.")] = None,
    stability: Annotated[
        int | None, Option(metavar="N", help="Count how often each column is selected in N half-samples.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="DIR", help="Write report.html, and the tables as CSV.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the first component's loadings here.")] = None,
    hidden: Annotated[str | None, Option(metavar="W,W", help="Widths of the hidden layers.")] = None,
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A setting of the model or the text, as in bound=0.2 or words=900."),
    ] = None,
    epochs: Annotated[int | None, Option(help="Train this long, rather than stop on held-out rows.")] = None,
    batch_size: Annotated[int | None, Option(help="Rows in a step.", show_default="256, or up to 2,048")] = None,
    learning_rate: Annotated[float | None, Option(help="Of the default optimiser.")] = None,
    seed: Annotated[int, Option(help="Fixes every random choice.")] = 0,
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Save here after each epoch, and resume from here.")
    ] = None,
) -> None:
    """Fit a model to paired views, and print its summary."""
    text = text or any(path.is_dir() for path in (a, b, *(more or []), *(given or [])))  # photographs have captions
    if text:
        memory.share_between_threads()
    from jaxcca._core import model as models
    from jaxcca.cli import reading
    from jaxcca.data.cells import count_rows
    from jaxcca.data.files import writing
    from jaxcca.linear._penalized import for_given
    from jaxcca.storage import folder as store

    name = model or ("gcca" if more else "pcca" if given else "cca")
    own = {"ridge": _ridge(ridge), "hidden": None if hidden is None else _widths(hidden), "partial": partial}
    changed, of_text = _settings(changes or [])
    settings = for_given(_model(name, **own | changed), bool(given))
    files = [a, b, *(more or [])]
    paths = [*files, *(given or [])[:1]]
    # A model with a pivot treats Z as one more view.
    n_views = len(paths) - (bool(given) and (settings.needs_given or not settings.traits.many_views))
    models.require_inputs(settings, n_views, n_views < len(paths))
    if out:
        store.require_writable(out, "model")
    if plot:
        _require_plot(plot, settings, text)
    inputs = [
        *files,
        *(given or []),
        *(Path(name) for name in (groups, blocks, weights, coordinates, permutations) if name),
    ]
    if plot:
        writing.require_harmless("--plot", [plot], inputs)
    if report:
        reports.require_folder(report, inputs)
    if (columns_z or splines or terms) and not given:
        raise InputError("--columns-z, --splines and --terms describe Z; pass its file as --given")
    if (splines or terms) and not settings.needs_given:
        option = "--splines" if splines else "--terms"
        raise InputError(f"{option} does not apply to {name}; use a partial model, such as pcca")
    if encoder and not any(path.is_dir() for path in paths):
        raise InputError("--encoder is for a folder of photographs; pass one, or leave it out")
    if exchange and not blocks:
        raise InputError("--exchange says how blocks are permuted; pass --blocks too")
    request = findings.Request(
        _grid(tune or [], ridge == "cv"),
        None if folds is None else _whole(folds, folds.lower()),
        None if permutations is None else reading.read_permutations(permutations),
        intervals,
        stability,
        seed,
        early_stop,
        (score or "correlation").lower().replace("-", "_"),
    )
    if score and request.grid is None:
        raise InputError("--score says how settings are chosen; pass --tune or --ridge cv too")
    features = _text_features(settings, of_text, text and not request.refits) if of_text else None
    reader = reading.Reader(key, missing, header, delimiter, decimal, transpose, encoding, na, drop_rows, encoder)
    sources = {"groups": groups, "blocks": blocks, "sample_weight": weights, "coordinates": coordinates}
    study = reading.Study(
        views=files,
        columns=[columns_a, columns_b, *[None] * len(more or [])],
        given=given or [],
        columns_z=columns_z,
        is_confound=settings.needs_given,
        has_text=text,
        categorical=categorical or [],
        splines=splines,
        design={argument: source for argument, source in sources.items() if source},
    )
    parts, design, curved = reader.for_fit(study)
    design = dict.fromkeys(sources) | design
    design = findings.with_exchange(design, exchange) | {"dependence": dependence and dependence.lower()}
    design |= {"prepare": _prepare(prepare)} if prepare else {}
    settings = settings.replace(splines=curved) if splines else settings
    settings = settings if terms is None else settings.replace(terms=terms)
    views, z, rows = parts[:n_views], parts[-1] if n_views < len(parts) else None, count_rows(parts[0])
    stems = [path.name.removesuffix(".gz").rsplit(".", 1)[0] for path in paths[:n_views]]
    named = dict(zip(stems, views, strict=True)) if len(set(stems)) == n_views and not text else views

    if isinstance(settings, jaxcca.DeepModel):  # before the wait
        reader.tell()

    def run(count: int) -> tuple["jaxcca.Fitted", findings.Findings]:
        found = findings.find(settings.replace(n_components=count), named, z, design, request)
        options: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
        options |= {"text": features, "seed": seed, "checkpoint": checkpoint, "progress": True}
        return jaxcca.fit(found.model, named, z, **options, **design), found

    try:
        fitted, found = (
            run(components) if components is not None else _as_many_as_fit(run, _default_count(views, rows, text))
        )
    except (DivergenceError, LeakError) as error:
        if out and error.fitted:
            folder = out / ("confounded" if isinstance(error, LeakError) else "last-good")
            jaxcca.save(folder, error.fitted)
            error.add_note(f"The {folder.name.replace('-', ' ')} model is in {folder}")
        raise
    reader.tell()
    if out:
        jaxcca.save(out, _with_encoder(fitted, paths, encoder))
    heading = ", ".join(f"view {view} is {path}" for view, path in enumerate(paths[:n_views]))
    tables = found.tables | findings.interval_tables(found.pictures.get("loadings", ()), fitted)
    print(
        printing.as_json(name, rows, fitted, tables)
        if as_json
        else printing.as_text(heading, rows, fitted, tables, out)
    )
    if plot:
        with writing.replacing(plot) as draft:
            jaxcca.plot.loadings(fitted).figure.savefig(draft, dpi=150, format=plot.suffix[1:] or "png")
    if report:
        from jaxcca.cli.page import Report

        reports.write(report, Report(fitted, views, z, found, request, context.obj, heading).files(), inputs)


def _with_encoder(fitted: "jaxcca.Fitted", paths: list[Path], encoder: str | None) -> "jaxcca.Fitted":
    """Have the model remember the encoder of any folder of photographs."""
    from jaxcca.cli.photographs import encoder_name

    each = zip(fitted.schemas.flat, paths, strict=True)
    schemas = [schema._replace(encoder=encoder_name(encoder)) if path.is_dir() else schema for schema, path in each]
    return fitted.replace(schemas=fitted.schemas.split(schemas, fitted.n_views))


def _require_plot(file: Path, model: Any, text: bool) -> None:
    """Refuse now, rather than after a long fit."""
    kinds = optional("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
    require_choice("the type of --plot", file.suffix[1:].lower() or "png", kinds)
    if text or isinstance(model, jaxcca.KCCA | jaxcca.NCCA):
        raise InputError("--plot draws loadings, which need a linear or deep model of tables; leave it out")
    if not file.parent.is_dir():
        raise InputError(f"there is no folder {file.parent} for --plot; create it")


def _model(name: str, **options: Any) -> Any:
    from jaxcca._core.model import settings
    from jaxcca.fitting.zoo import lookup

    cls, _, fixed = lookup(name)
    options = {key: value for key, value in options.items() if value is not None}
    if unused := sorted(options.keys() - settings(cls(1))):
        raise InputError(f"{unused[0]} does not apply to {name}; leave it out, or choose another --model")
    return cls(**{"n_components": 1, **fixed, **options})


def _settings(changes: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of the model, and those of its text."""
    settings: dict[str, Any] = {}
    of_text: dict[str, Any] = {}
    for name, equals, value in (change.partition("=") for change in changes):
        if not equals or name in ("ridge", "hidden", "n_components"):
            raise InputError(f"--set {name} is not valid; write NAME=VALUE, for a setting with no option of its own")
        (of_text if hasattr(jaxcca.TextFeatures, name) else settings)[name] = _value(value)
    return settings, of_text


def _text_features(model: Any, changes: dict[str, Any], apply: bool) -> "jaxcca.TextFeatures":
    from jaxcca.data.text import FOR_TABLES

    if not apply:
        raise InputError(f"--set {min(changes)} is for a plain fit with --text; leave it, or any tests and tuning, out")
    return dataclasses.replace(FOR_TABLES if model.traits.embeds_sparse else jaxcca.TextFeatures(), **changes)


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False, "none": None}.get(text, text)


def _grid(choices: list[str], ridge: bool) -> dict[str, Any] | None:
    if choices == ["keep"] and not ridge:
        return {}
    grid: dict[str, Any] = {}
    for name, _, values in (choice.partition("=") for choice in ["ridge"] * ridge + choices):
        if not values and name != "ridge":
            raise InputError(f"--tune {name} has no values; list them, as in --tune {name}=5,20")
        listed = _value(f"[{values}]") if values else jaxcca.inference.validation.RIDGES
        grid[name] = values.split(",") if isinstance(listed, str) else listed
    return grid or None


def _whole(text: str, otherwise: Any) -> Any:
    try:
        return int(text)
    except ValueError:
        return otherwise


def _widths(text: str) -> tuple[int, ...]:
    try:
        return tuple(int(width) for width in text.split(",") if width.strip())
    except ValueError:
        raise InputError(f"--hidden {text} is not valid; give widths with commas, as in 256,256") from None


def _ridge(text: str | None) -> Any:
    try:
        values = [None] if text is None else [1.0] if text == "cv" else list(map(float, text.split(",")))
    except ValueError:
        raise InputError(f"--ridge {text} is not valid; give a number, one for each view, or cv") from None
    return values[0] if len(values) == 1 else tuple(values)


def _prepare(text: str) -> Any:
    kinds = [None if kind == "none" else kind for kind in map(str.strip, text.lower().split(","))]
    return kinds[0] if len(kinds) == 1 else tuple(kinds)


def _default_count(views: list[Any], rows: int, text: bool) -> int:
    most = max(1, min(256, rows // 4)) if text else 10
    tables = [table for table in views if not isinstance(table, list)]
    # Labels take a column for each level, and their rank is found by trying.
    numeric = [table for table in tables if all(dtype.kind != "O" for dtype in getattr(table, "dtypes", ()))]
    return min([most, *(table.shape[1] if table.ndim > 1 else 1 for table in numeric)])


def _as_many_as_fit(run: Any, count: int) -> Any:
    try:
        return run(count)
    except RankError as error:
        if not error.limit:
            raise
        return _as_many_as_fit(run, error.limit)
