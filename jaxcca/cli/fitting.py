"""The work of `jaxcca fit`: check the options, read the files, fit, and write the results.

All that can be refused without the data is refused first, so that a long fit is not wasted.
"""

import ast
import dataclasses
from pathlib import Path
from typing import Any

import jaxcca
from jaxcca._core.errors import DivergenceError, InputError, LeakError, RankError, optional, require_choice
from jaxcca._core.model import Model, require_inputs, settings
from jaxcca.cli import printing
from jaxcca.cli.analysis import Analysis, Request, analyse, interval_tables
from jaxcca.cli.fit_options import FitOptions
from jaxcca.cli.options import convert_each, one_or_all, stated
from jaxcca.cli.photographs import encoder_name
from jaxcca.cli.reading import Reader
from jaxcca.cli.report.folder import require_folder, write_report
from jaxcca.cli.study import read_study
from jaxcca.data.files.frames import read_table
from jaxcca.data.files.writing import replacing, require_harmless
from jaxcca.data.inputs import count_rows
from jaxcca.data.text.vocabulary import FOR_TABLES, TextFeatures
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.zoo import lookup
from jaxcca.linear._base import for_given
from jaxcca.storage.folder import require_writable

_TABLE_COMPONENTS = 10  # by default, as many as a summary can usefully show
_TEXT_COMPONENTS = 256  # by default, since sentences share many more factors than tables do
_SENTENCES_PER_COMPONENT = 4  # with fewer, the later components are noise
_WORDS = {"true": True, "false": False, "none": None}


def run_fit(options: FitOptions) -> None:
    """Do all that the options ask for."""
    name = _model_name(options)
    model_changes, text_changes = _parse_changes(options.changes if options.changes else [])
    model = _build_model(name, options, model_changes)
    paths = options.view_files + options.z_files[:1]  # one for each input of the model
    z_is_a_view = model.traits.many_views and not model.needs_given  # as the pivot is
    n_views = len(paths) if z_is_a_view else len(options.view_files)
    require_inputs(model, n_views, has_given=n_views < len(paths))
    _require_outputs(options, model)
    _require_consistent(options, model, name)
    request = _parse_request(options)
    text = _text_features(model, text_changes, options.has_text and not request.refits)

    reader = _reader(options)
    study = read_study(reader, options, z_is_confound=model.needs_given)
    views = study.inputs[:n_views]
    z = study.inputs[-1] if n_views < len(paths) else None
    design = _design(study.design, options)
    if options.splines:
        model = model.replace(splines=study.splines)
    if options.terms is not None:
        model = model.replace(terms=options.terms)

    if isinstance(model, DeepModel):  # before the wait
        reader.print_notes()
    named_views = views if options.has_text else _named_after_files(views, paths[:n_views])
    count = _default_components(views, options.has_text) if options.components is None else options.components
    fitted, analysis = _fit(model.replace(n_components=count), named_views, z, design, text, request, options)
    reader.print_notes()

    if options.out:
        jaxcca.save(options.out, _with_encoder(fitted, paths, options.encoder))
    heading = ", ".join(f"view {view} is {path}" for view, path in enumerate(paths[:n_views]))
    tables = analysis.tables | interval_tables(analysis.loading_intervals, fitted)
    if options.as_json:
        print(printing.as_json(name, count_rows(views[0]), fitted, tables))
    else:
        print(printing.as_text(heading, count_rows(views[0]), fitted, tables, options.out))
    if options.plot:
        figure = jaxcca.plot.loadings(fitted).figure.figure  # the whole figure, where the first may be a part
        with replacing(options.plot) as draft:
            figure.savefig(draft, dpi=150, format=_picture_format(options.plot))
    if options.report:
        from jaxcca.cli.report.page import Report  # it imports Matplotlib

        report = Report(fitted, views, z, analysis, options.seed, options.context.obj, heading)
        write_report(options.report, report.files(), _input_files(options))


def _fit(
    model: Model,
    views: Any,
    z: Any,
    design: dict[str, Any],
    text: TextFeatures | None,
    request: Request,
    options: FitOptions,
) -> tuple[Fitted, Analysis]:
    """Run any tuning and tests, and then the fit. A default number of components falls to what the data allow."""
    try:
        analysis = analyse(model, views, z, design, request)
        fitted = jaxcca.fit(
            analysis.model,
            views,
            z,
            epochs=options.epochs,
            batch_size=options.batch_size,
            learning_rate=options.learning_rate,
            text=text,
            seed=options.seed,
            checkpoint=options.checkpoint,
            progress=True,
            **design,
        )
    except RankError as error:
        if options.components is not None or not error.limit:
            raise
        return _fit(model.replace(n_components=error.limit), views, z, design, text, request, options)
    except (DivergenceError, LeakError) as error:
        if options.out and error.fitted:  # it may have taken long to train
            folder = options.out / ("confounded" if isinstance(error, LeakError) else "last-good")
            jaxcca.save(folder, error.fitted)
            error.add_note(f"The {folder.name.replace('-', ' ')} model is in {folder}")
        raise
    return fitted, analysis


# The model.


def _model_name(options: FitOptions) -> str:
    """Return the name of the model that the user chose, or of the default for these files."""
    if options.model:
        return options.model
    if options.more:
        return "gcca"
    return "pcca" if options.given else "cca"


def _build_model(name: str, options: FitOptions, changes: dict[str, Any]) -> Model:
    """Return the model with its settings from their own options and from --set. It has one component so far."""
    chosen: dict[str, Any] = {"partial": options.partial}
    if options.ridge == "cv":
        chosen["ridge"] = 1.0  # until tuning replaces it
    elif options.ridge is not None:
        message = f"--ridge {options.ridge} is not valid; give a number, one for each view, or cv"
        chosen["ridge"] = one_or_all(convert_each(options.ridge.split(","), float, message))
    if options.hidden is not None:
        message = f"--hidden {options.hidden} is not valid; give widths with commas, as in 256,256"
        chosen["hidden"] = convert_each(filter(str.strip, options.hidden.split(",")), int, message)
    chosen = stated(**chosen | changes)

    cls, _, fixed = lookup(name)
    unknown = chosen.keys() - settings(cls(1))
    if unknown:
        raise InputError(f"{min(unknown)} does not apply to {name}; leave it out, or choose another --model")
    return for_given(cls(1, **fixed | chosen), bool(options.given))


def _parse_changes(changes: list[str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the settings that --set gives the model, and those that it gives the features of text."""
    of_model = {}
    of_text = {}
    for change in changes:
        name, equals, value = change.partition("=")
        if not equals or name in ("ridge", "hidden", "n_components"):
            raise InputError(f"--set {name} is not valid; write NAME=VALUE, for a setting with no option of its own")
        if hasattr(TextFeatures, name):
            of_text[name] = _parse_value(value)
        else:
            of_model[name] = _parse_value(value)
    return of_model, of_text


def _parse_value(text: str) -> Any:
    """Return the Python literal that a text spells, or else the text."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return _WORDS.get(text, text)


def _text_features(model: Model, changes: dict[str, Any], is_plain_fit_of_text: bool) -> TextFeatures | None:
    """Return the model's default features of text with these changes, or None if there are none."""
    if not changes:
        return None
    if not is_plain_fit_of_text:
        raise InputError(f"--set {min(changes)} is for a plain fit with --text; leave it, or any tests and tuning, out")
    return dataclasses.replace(FOR_TABLES if model.traits.embeds_sparse else TextFeatures(), **changes)


def _default_components(views: list[Any], has_text: bool) -> int:
    """Return a number of components that no view of numbers is too narrow for."""
    count = _TABLE_COMPONENTS
    if has_text:
        count = max(1, min(_TEXT_COMPONENTS, count_rows(views[0]) // _SENTENCES_PER_COMPONENT))
    for view in views:
        # Labels take a column for each level, and their rank is found by trying.
        has_labels = any(dtype.kind == "O" for dtype in getattr(view, "dtypes", ()))
        if not isinstance(view, list) and not has_labels:
            count = min(count, view.shape[1] if view.ndim > 1 else 1)
    return count


def _with_encoder(fitted: Fitted, paths: list[Path], encoder: str | None) -> Fitted:
    """Have the model remember the encoder of any folder of photographs."""
    schemas = [
        schema._replace(encoder=encoder_name(encoder)) if path.is_dir() else schema
        for schema, path in zip(fitted.schemas.flat, paths, strict=True)
    ]
    return fitted.replace(schemas=fitted.schemas.split(schemas, fitted.n_views))


# Checks of the options.


def _require_outputs(options: FitOptions, model: Model) -> None:
    """Check that each output can be made, and replaces nothing that it must not."""
    if options.out:
        require_writable(options.out, "model")
    if options.plot:
        formats = optional("matplotlib.backend_bases", "plot").FigureCanvasBase.get_supported_filetypes()
        require_choice("the type of --plot", _picture_format(options.plot), formats)
        if options.has_text or isinstance(model, jaxcca.KCCA | jaxcca.NCCA):
            raise InputError("--plot draws loadings, which need a linear or deep model of tables; leave it out")
        if not options.plot.parent.is_dir():
            raise InputError(f"there is no folder {options.plot.parent} for --plot; create it")
        require_harmless("--plot", [options.plot], _input_files(options))
    if options.report:
        require_folder(options.report, _input_files(options))


def _picture_format(file: Path) -> str:
    return file.suffix[1:].lower() if file.suffix else "png"


def _input_files(options: FitOptions) -> list[Path]:
    """Return all that the options name and that could be a file to read."""
    others = [*options.design_sources.values(), options.permutations]
    return options.files + [Path(name) for name in others if name]


def _require_consistent(options: FitOptions, model: Model, name: str) -> None:
    """Refuse an option that would have no effect."""
    if (options.columns_z or options.splines or options.terms) and not options.given:
        raise InputError("--columns-z, --splines and --terms describe Z; pass its file as --given")
    if (options.splines or options.terms) and not model.needs_given:
        option = "--splines" if options.splines else "--terms"
        raise InputError(f"{option} does not apply to {name}; use a partial model, such as pcca")
    if options.encoder and not options.has_photographs:
        raise InputError("--encoder is for a folder of photographs; pass one, or leave it out")
    if options.exchange and not options.blocks:
        raise InputError("--exchange says how blocks are permuted; pass --blocks too")


# Tuning and tests.


def _parse_request(options: FitOptions) -> Request:
    """Return what the options ask for beside the fit."""
    grid = _parse_grid(options.tune if options.tune else [], options.ridge == "cv")
    folds = None if options.folds is None else _whole_or_text(options.folds.lower())
    permutations = None if options.permutations is None else _read_permutations(options.permutations)
    if options.score and grid is None:
        raise InputError("--score says how settings are chosen; pass --tune or --ridge cv too")
    score = options.score.lower().replace("-", "_") if options.score else "correlation"
    return Request(
        grid, score, folds, permutations, options.early_stop, options.intervals, options.stability, options.seed
    )


def _parse_grid(choices: list[str], tunes_ridge: bool) -> dict[str, Any] | None:
    """Return the values to try for each setting. An empty grid is the model's default one, and None is no tuning."""
    if tunes_ridge:
        choices = ["ridge", *choices]
    if not choices:
        return None
    if choices == ["keep"]:
        return {}
    grid: dict[str, Any] = {}
    for choice in choices:
        name, _, text = choice.partition("=")
        if text:
            values = _parse_value(f"[{text}]")
            grid[name] = text.split(",") if isinstance(values, str) else values
        elif name == "ridge":
            from jaxcca.inference.validation import RIDGES

            grid[name] = RIDGES
        else:
            raise InputError(f"--tune {name} has no values; list them, as in --tune {name}=5,20")
    return grid


def _whole_or_text(text: str) -> int | str:
    """Return the text as an integer if it is one, and otherwise as it is."""
    try:
        return int(text)
    except ValueError:
        return text


def _read_permutations(source: str) -> Any:
    """Return a count of permutations, or those in a file."""
    count = _whole_or_text(source)
    if isinstance(count, int):
        return count
    if not Path(source).exists():
        raise InputError(f"--permutations {source} is not valid; give a whole number, or a file of permutations")
    return read_table(source, header=False).to_numpy()


# The study.


def _reader(options: FitOptions) -> Reader:
    """Return the reader that the options of the files' format describe."""
    return Reader(
        options.key,
        options.missing,
        options.header,
        options.delimiter,
        options.decimal,
        options.transpose,
        options.encoding,
        options.na,
        options.drop_rows,
        options.encoder,
    )


def _design(arrays: dict[str, Any], options: FitOptions) -> dict[str, Any]:
    """Return the arguments that describe the study to `fit` and to every test, from the `arrays` that were read."""
    design = dict.fromkeys(options.design_sources) | arrays
    if options.exchange is not None:  # blocks that move whole are groups, in every part of the analysis
        from jaxcca.inference.study import blocks_and_groups

        exchange = one_or_all(_split_words(options.exchange))
        blocks, groups = design["blocks"], design["groups"]
        design["blocks"], design["groups"] = blocks_and_groups(blocks, exchange, groups, blocks)
    design["dependence"] = None if options.dependence is None else options.dependence.lower()
    if options.prepare:
        kinds = tuple(None if word == "none" else word for word in _split_words(options.prepare))
        design["prepare"] = one_or_all(kinds)
    return design


def _split_words(text: str) -> tuple[str, ...]:
    return tuple(word.strip() for word in text.lower().split(","))


def _named_after_files(views: list[Any], paths: list[Path]) -> dict[str, Any] | list[Any]:
    """Return the views by the stems of their files, if those differ."""
    stems = [path.name.removesuffix(".gz").rsplit(".", 1)[0] for path in paths]
    return dict(zip(stems, views, strict=True)) if len(set(stems)) == len(views) else views
