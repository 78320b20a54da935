"""Folders of photographs, and tables of their file names and captions, as the inputs of a command."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError
from jaxcca.data.files.delimited import Format
from jaxcca.data.files.frames import expand
from jaxcca.data.files.tables import open_table
from jaxcca.data.photographs import ENCODER, image_features, photographs_in
from jaxcca.data.schema import Schema


class Captions(NamedTuple):
    """A caption in each row, and the path of its photograph."""

    files: list[Path]
    texts: list[str]


def encoder_name(encoder: str | None) -> str:
    """Return the name for a model to remember. A folder is then found from any working directory."""
    return str(Path(encoder).resolve()) if encoder and Path(encoder).is_dir() else encoder or ENCODER


def encoder_of(schema: Schema, encoder: str | None, folder: Path) -> str:
    """Return the encoder that an input had in training, or else the one that the user names."""
    if schema.vocabulary or not (encoder or schema.encoder):
        raise InputError(
            f"{folder} is a folder, and {schema.name} of this model was not fitted on photographs; check which view it "
            "is, or if it was fitted on their features, name the encoder with --encoder"
        )
    return encoder or str(schema.encoder)


def read_folder(folder: Path, schema: Schema, encoder: str | None) -> pd.DataFrame:
    """Return the features of all the photographs, by their file names."""
    name, files = encoder_of(schema, encoder, folder), photographs_in(folder)
    features = image_features(files.values(), name)
    if features.shape[1] != schema.width:
        raise InputError(f"{name} gives {features.shape[1]} features, and training had {schema.width}; check --encoder")
    return pd.DataFrame(features, pd.Index(files, name="photograph"), schema.columns)


def encode(files: Sequence[Path], encoder: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of the distinct files, and each row's place among those."""
    owners, distinct = pd.factorize(pd.Series(files))
    return image_features(distinct, encoder), owners


def read_captions(path: Path, folder: Path, column: str | None, said: Format) -> Captions:
    """Read a table that has a column of file names and a column of captions, with or without a header."""
    by_path = photographs_in(folder)
    # A table may leave out the folder or the suffix, if that names one photograph alone.
    spellings = pd.Series({(spelling, file): file for name, file in by_path.items() for spelling in _spellings(name)})
    known = spellings.droplevel(1).loc[lambda files: ~files.index.duplicated(keep=False)].to_dict() | by_path

    def find(cell: Any) -> Path | None:
        name = re.sub(r"#\d+$", "", str(cell).replace("\\", "/"))  # Flickr8k numbers the captions of a file so
        return known.get(name) or known.get(name.casefold()) or known.get(name.removeprefix(f"{folder.name}/"))

    for header in (False, True):
        table = open_table(path, said._replace(header=header, delimiter=said.delimiter or "tab"))  # if it has tabs
        cells = pd.DataFrame({name: table.labels(name) for name in table.frame.columns})
        cells = cells.assign(**{"": cells.index}) if table.has_ids else cells
        files = cells.map(find)
        key = files.count().idxmax()
        if files[key].iloc[table.filled[0]] is not None:
            break
    if not files[key].count():
        raise InputError(f"no column of {path} names the photographs in {folder}, such as {next(iter(by_path))!r}")
    words = [name for name in table.frame.columns if name != key and table.is_words(name)]
    chosen = expand(list(cells), column, str(path)) or words
    if len(chosen) != 1:
        raise InputError(
            f"{path} has {len(chosen)} columns of text beside the file names; choose the captions from {list(cells)} "
            "with --columns-a or -b, or for a captioner --column"
        )
    rows, texts = table.filled, cells[chosen[0]]
    for row in rows[files[key].isna().to_numpy()[rows]][:1]:
        raise InputError(
            f"{table.place(row)[0]}: {cells[key].iloc[row]!r} is not in {folder}; correct or remove the row"
        )
    for row in rows[(texts.isna() | texts.str.contains("\n.*\t")).to_numpy(bool)[rows]][:1]:
        raise InputError(f"{table.place(row)[0]}: the caption is missing, or has a stray quote; correct the row")
    return Captions(files[key].iloc[rows].tolist(), texts.iloc[rows].tolist())


def _spellings(name: str) -> set[str]:
    return {spelling.casefold() for spelling in (name, Path(name).name, Path(name).stem)}


def for_fit(
    paths: Sequence[Path], selections: Sequence[str | None], formats: Sequence[Format], encoder: str
) -> tuple[list[Any], np.ndarray]:
    """Return features for the folder and sentences for each table, with a row for each caption; and its photograph."""
    folders = {path for path in paths if path.is_dir()}
    each = zip(paths, selections, formats, strict=True)
    tables = [read_captions(path, min(folders), column, said) for path, column, said in each if path not in folders]
    if len(folders) > 1 or not tables:
        raise InputError("give one folder of photographs, and a table of their file names and captions")
    if any(table.files != tables[0].files for table in tables):
        raise InputError("the tables of captions must list the same photographs in the same order; sort them alike")
    features, owners = encode(tables[0].files, encoder)
    texts = (table.texts for table in tables)
    return [features[owners] if path in folders else next(texts) for path in paths], owners
