"""Reading the files of a fit: the views, Z, and the groups, blocks, weights and coordinates of the rows."""

import contextlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcca._core.errors import InputError, warn
from jaxcca.cli.fit_options import FitOptions
from jaxcca.cli.pairing import Selection, with_shared_ids
from jaxcca.cli.photographs import encode, encoder_name, read_captions
from jaxcca.cli.reading import Reader, join_z
from jaxcca.data.files.frames import Words, select_columns
from jaxcca.data.files.layout import FileOptions
from jaxcca.data.files.lines import parallel
from jaxcca.data.files.tables import Table, is_table, open_table, table_of_array

_LABEL_ARGUMENTS = ("groups", "blocks")  # the others of the design are numbers


class Study(NamedTuple):
    """What the files hold, with the rows matched."""

    inputs: list[Any]  # each view and then any Z, as sentences or a table
    design: dict[str, np.ndarray]  # arguments of `fit`, such as `groups`
    splines: tuple[str, ...] = ()  # columns of Z


def read_study(reader: Reader, options: FitOptions, z_is_confound: bool = True) -> Study:
    """Read all the files of a fit. A Z that is no confound is read as one more view."""
    if options.has_photographs:
        return _read_photographs(reader, options)
    paths = options.files
    n_views = len(options.view_files)
    sentences = _read_sentences(reader, [path for path in paths if options.text and not is_table(path)])

    # The tables are kept by their place among the paths, since one file may be several views.
    places = [place for place, path in enumerate(paths) if path not in sentences]
    opened = reader.open_tables([paths[place] for place in places], [options.selections[place] for place in places])
    selections = dict(zip(places, opened, strict=True))
    tables = [selection.table for selection in opened]
    z_columns = [name for place in places if place >= n_views for name in selections[place].table.columns]
    left_out_of_z = set()
    if len(options.z_files) > 1 and options.columns_z is not None:
        left_out_of_z = set(z_columns) - set(select_columns(z_columns, options.columns_z, "--given"))

    n_rows = len(next(iter(sentences.values()))) if sentences else tables[0].n_rows
    design = {
        argument: _select_design(reader, source, argument in _LABEL_ARGUMENTS, tables, n_rows)
        for argument, source in options.design_sources.items()
        if source
    }
    categorical = [_find_columns(tables, names) for names in options.categorical] if options.categorical else []
    for place, (table, columns, *_) in selections.items():
        if place >= n_views:
            columns = [name for name in columns if name not in left_out_of_z]
        is_confound = z_is_confound and place >= n_views
        # Unless the user has chosen it, a column of the design is no variable. Its labels may be confounds too.
        excluded = []
        if not options.selections[place]:
            excluded = [part for part in design.values() if not (is_confound and part.categorical)]
        selections[place] = _select_variables(table, columns, excluded, categorical, is_confound)

    frames = iter(reader.pair([*selections.values(), *design.values()]))
    inputs = [sentences[path] if path in sentences else next(frames) for path in paths]
    if options.given:
        inputs[n_views:] = [join_z(inputs[n_views:])]
    arrays = {argument: _as_argument(argument, frame) for argument, frame in zip(design, frames, strict=True)}
    return Study(inputs, arrays, tuple(select_columns(z_columns, options.splines, "--given")))


def _read_sentences(reader: Reader, paths: list[Path]) -> dict[Path, list[str]]:
    """Return the lines of each file, of which all must have as many."""
    if not paths:
        return {}
    if reader.key or reader.missing == "drop":
        raise InputError("sentences are paired by line; leave out --id and --missing drop")
    return dict(zip(paths, parallel(paths, list(map(reader.read_lines, paths))), strict=True))


def _select_variables(
    table: Table, columns: Sequence[str], excluded: list[Selection], categorical: list[Selection], is_confound: bool
) -> Selection:
    """Select the columns that are not `excluded`, and say which of them may be labels."""
    unused = set(_columns_in(table, excluded))
    columns = [name for name in columns if name not in unused]
    words: Words = None  # with no header, a row of words is more likely a sentence
    if is_confound:
        words = "any"
    elif table.has_header or len(columns) == 1:
        words = "repeated"
    return Selection(table, columns, words, _columns_in(table, categorical), can_fill=not is_confound)


def _columns_in(table: Table, selections: Iterable[Selection]) -> list[str]:
    """Return the columns that the selections take from this table."""
    return [name for selection in selections if selection.table is table for name in selection.columns]


def _find_columns(tables: list[Table], names: str, preface: str = "") -> Selection:
    """Select columns from the last of the tables that has them. If none has, the error starts with the `preface`."""
    for table in reversed(tables):
        with contextlib.suppress(InputError):
            return Selection(table, select_columns(table.columns, names, table.path))
    raise InputError(f"{preface}no table has the columns {names}; check the spelling")


def _select_design(reader: Reader, source: str, is_labels: bool, tables: list[Table], n_rows: int) -> Selection:
    """Select what an option such as --groups names: columns of the `tables`, another table, or a label on each line."""
    if tables and not Path(source).exists() and not is_table(source):
        table, columns, *_ = _find_columns(tables, source, f"there is no file {source}, and ")
    elif reader.key or is_table(source) or not is_labels:
        options = reader.options_for(source)
        table = open_table(source, options)
        # A first label that never comes again looks like a heading.
        if is_labels and not reader.key and table.has_header and table.n_rows == n_rows - 1:
            table = open_table(source, options._replace(header=False))
        if table.has_header:
            table = with_shared_ids([table, *tables], reader.pairs_by_position)[0]
        columns = table.variables
    else:
        table = table_of_array(source, _read_labels(reader, source, n_rows), FileOptions())
        columns = table.variables
    return Selection(table, columns, categorical=columns if is_labels else ())


def _read_labels(reader: Reader, path: str, n_rows: int) -> Int[np.ndarray, " rows"]:
    """Return a number for the label on each line of a file."""
    (lines,) = parallel([path], [reader.read_lines(path)])
    labels = [line.strip() for line in lines]
    if len(labels) != n_rows:
        fix = "remove any heading" if len(labels) == n_rows + 1 else "give a label for each row"
        raise InputError(f"{path} has {len(labels)} lines, and the views have {n_rows} rows; {fix}")
    if "" in labels:
        raise InputError(
            f"{path}, line {labels.index('') + 1}: there is no label; give a row that stands alone its own"
        )
    # Ids can differ in case alone, and so can typing.
    if len(set(labels)) > len(set(map(str.casefold, labels))):
        warn(f"some labels in {path} differ only in case, and count as different; respell any that are the same")
    numbers, _ = pd.factorize(pd.Series(labels))
    return numbers


def _as_argument(argument: str, frame: pd.DataFrame) -> np.ndarray:
    """Return the columns of the design as `fit` takes that argument: labels as numbers, and one column as a vector."""
    if argument in _LABEL_ARGUMENTS:
        frame = frame.apply(lambda column: column.cat.codes)
    values = np.asarray(frame)
    return values[:, 0] if values.shape[1] == 1 else values


def _read_photographs(reader: Reader, options: FitOptions) -> Study:
    """Read a folder of photographs and tables of their captions. Each caption is a row, and each photograph a group."""
    if any(options.design_sources.values()) or options.splines or options.key or len(options.z_files) > 1:
        raise InputError(
            "photographs are paired with captions by their file names, and each is a group; leave out --id, "
            "--groups, --blocks, --weights, --coordinates, --splines and any second --given"
        )
    folders = {path for path in options.files if path.is_dir()}
    tables = [
        read_captions(path, min(folders), column, reader.options_for(path))
        for path, column in zip(options.files, options.selections, strict=True)
        if path not in folders
    ]
    if len(folders) > 1 or not tables:
        raise InputError("give one folder of photographs, and a table of their file names and captions")
    if any(table.files != tables[0].files for table in tables):
        raise InputError("the tables of captions must list the same photographs in the same order; sort them alike")

    encoder = encoder_name(reader.encoder)
    features, groups = encode(tables[0].files, encoder)
    reader.notes.append(f"{len(groups):,} captions of {len(features):,} photographs, encoded by {encoder}")
    captions = (table.texts for table in tables)
    inputs = [features[groups] if path in folders else next(captions) for path in options.files]
    return Study(inputs, {"groups": groups} if len(features) < len(groups) else {})
