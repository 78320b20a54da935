"""Reading folders of photographs, and tables of their file names and captions, as the inputs of a command."""

import collections
import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcca._core.errors import InputError
from jaxcca.data.files.frames import select_columns
from jaxcca.data.files.layout import FileOptions
from jaxcca.data.files.tables import Table, open_table
from jaxcca.data.photographs import ENCODER, image_features, photographs_in
from jaxcca.data.tables.schema import Schema


class Captions(NamedTuple):
    """A caption in each row, and the path of its photograph."""

    files: list[Path]
    texts: list[str]


def encoder_name(encoder: str | None) -> str:
    """Return the name for a model to remember. A folder is then found from any working directory."""
    if not encoder:
        return ENCODER
    return str(Path(encoder).resolve()) if Path(encoder).is_dir() else encoder


def encoder_of(schema: Schema, encoder: str | None, folder: Path) -> str:
    """Return the encoder that the user names, or else the one that an input had in training."""
    name = encoder if encoder else schema.encoder
    if schema.vocabulary or not name:
        raise InputError(
            f"{folder} is a folder, and {schema.name} of this model was not fitted on photographs; check which view it "
            "is, or if it was fitted on their features, name the encoder with --encoder"
        )
    return name


def read_folder(folder: Path, schema: Schema, encoder: str | None) -> pd.DataFrame:
    """Return the features of all the photographs, by their file names."""
    name = encoder_of(schema, encoder, folder)
    files = photographs_in(folder)
    features = image_features(files.values(), name)
    if features.shape[1] != schema.width:
        raise InputError(f"{name} gives {features.shape[1]} features, and training had {schema.width}; check --encoder")
    return pd.DataFrame(features, pd.Index(files, name="photograph"), schema.columns)


def encode(
    files: Sequence[Path], encoder: str
) -> tuple[Float[np.ndarray, "photographs features"], Int[np.ndarray, " rows"]]:
    """Return the features of the distinct files, and each row's place among those."""
    places, distinct = pd.factorize(pd.Series(files))
    return image_features(distinct, encoder), places


def read_captions(path: Path, folder: Path, column: str | None, options: FileOptions) -> Captions:
    """Read a table that has a column of file names and a column of captions, with or without a header."""
    photographs = photographs_in(folder)
    find = functools.partial(_find_photograph, _by_spelling(photographs), folder)
    if not options.delimiter:  # captions have commas and spaces, so any tabs are the delimiter
        options = options._replace(delimiter="tab")
    # The first row is a header unless it names a photograph.
    for header in (False, True):
        table = open_table(path, options._replace(header=header)).without_blanks()
        cells = _text_of(table)
        files = cells.map(find)
        key = files.count().idxmax()
        if files[key].iloc[0] is not None:
            break
    if not files[key].count():
        raise InputError(f"no column of {path} names the photographs in {folder}, such as {next(iter(photographs))!r}")

    if column is None:
        chosen = [name for name in table.columns if name != key and table.is_words(name)]
    else:
        chosen = select_columns(list(cells), column, str(path))
    if len(chosen) != 1:
        raise InputError(
            f"{path} has {len(chosen)} columns of text beside the file names; choose the captions from {list(cells)} "
            "with --columns-a or -b, or for a captioner --column"
        )
    texts = cells[chosen[0]]
    is_unknown = files[key].isna()
    if is_unknown.any():
        row = is_unknown.argmax()
        raise table.row_error(row, f"{cells[key].iloc[row]!r} is not in {folder}; correct or remove the row")
    is_broken = texts.isna() | texts.str.contains("\n.*\t")  # a stray quote swallows the next rows
    if is_broken.any():
        raise table.row_error(is_broken.argmax(), "the caption is missing, or has a stray quote; correct the row")
    return Captions(files[key].tolist(), texts.tolist())


def _text_of(table: Table) -> pd.DataFrame:
    """Return every column as text. Any row labels are one more, with no name."""
    cells = pd.DataFrame({name: table.labels(name) for name in table.columns})
    if table.has_ids:
        cells[""] = cells.index
    return cells


def _by_spelling(photographs: dict[str, Path]) -> dict[str, Path]:
    """Add the names in lower case, and without their folder or suffix, where that still names one photograph."""
    matches = collections.defaultdict(set)
    for name, file in photographs.items():
        for spelling in (name, Path(name).name, Path(name).stem):
            matches[spelling.casefold()].add(file)
    return {spelling: files.pop() for spelling, files in matches.items() if len(files) == 1} | photographs


def _find_photograph(by_spelling: dict[str, Path], folder: Path, cell: object) -> Path | None:
    """Return the photograph that a cell names, if it names one."""
    name = re.sub(r"#\d+$", "", str(cell).replace("\\", "/"))  # Flickr8k numbers the captions of a file so
    for spelling in (name, name.casefold(), name.removeprefix(f"{folder.name}/")):
        if spelling in by_spelling:
            return by_spelling[spelling]
    return None
