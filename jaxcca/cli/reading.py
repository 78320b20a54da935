"""Reading the files of a command as its options say. `study` adds what only a fit needs."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, printable, require_choice
from jaxcca._core.model import require_inputs
from jaxcca._core.types import StrPath
from jaxcca.cli.pairing import Selection, evidence_of_transpose, paired_inputs, with_shared_ids
from jaxcca.cli.photographs import read_folder
from jaxcca.data.files.frames import orient_and_select, split_names
from jaxcca.data.files.layout import FileOptions
from jaxcca.data.files.lines import read_lines
from jaxcca.data.files.tables import Table, open_table
from jaxcca.fitting.result import Fitted, column_means

_Z = -1  # the place of Z among a model's inputs, after the views


@dataclasses.dataclass
class Reader:
    """The options that say how to read files. Those of the format apply to the files that need them.

    An index saves this class's `repr`, to tell whether its candidates would still be read in the same way. It adds the
    encoder only if there is one, so that the indexes of earlier releases still match.

    Attributes:
        key: The columns of ids, from `--id`. Each is for every file, or is written FILE=NAME for one. "none" pairs
            the rows by their position.
        missing: What to do about a missing cell, as in `fit`.
        encoding: That of every file, or FILE=ENCODING for one.
        encoder: The model that turns a folder of photographs into features.
        notes: How each table was read, until `print_notes` prints that.
    """

    key: Sequence[str] | None = None
    missing: str = "error"
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    transpose: bool = False
    encoding: str | None = None
    na: Sequence[str] | None = None
    drop_rows: Sequence[str] | None = None
    encoder: str | None = dataclasses.field(default=None, repr=False)
    notes: list[str] = dataclasses.field(default_factory=list, init=False, repr=False, compare=False)

    @property
    def pairs_by_position(self) -> bool:
        return self.key == ["none"]

    def print_notes(self) -> None:
        """Print how each table was read, if that has not been said yet."""
        while self.notes:
            print(printable(self.notes.pop(0)), file=sys.stderr)

    def options_for(self, path: StrPath) -> FileOptions:
        """Return the options that apply to one file."""
        ids = [] if self.pairs_by_position else _values_for_file(split_names(self.key), path)
        encodings = _values_for_file(split_names(self.encoding), path)
        encoding = encodings[0] if encodings else None
        na = split_names(self.na)
        return FileOptions(ids, self.header, self.delimiter, self.decimal, encoding, na, split_names(self.drop_rows))

    def read_lines(self, path: StrPath) -> list[str]:
        return read_lines(path, self.options_for(path).encoding)

    def open_tables(self, paths: Sequence[Path], columns: Sequence[str | None]) -> list[Selection]:
        """Return each file's table with its samples in rows, and the `columns` that are chosen from it."""
        tables = {path: open_table(path, self.options_for(path)) for path in dict.fromkeys(paths)}
        turned = _tables_to_transpose(tables) if self.transpose else set()
        return [
            Selection(*orient_and_select(tables[path], names, path in turned))
            for path, names in zip(paths, columns, strict=True)
        ]

    def pair(self, selections: list[Selection]) -> list[Any]:
        """Return the selected columns of each table with their rows matched, and note how each was read."""
        require_choice("missing", self.missing, ("error", "drop", "mean"))
        if not selections:
            return []
        tables = with_shared_ids([selection.table for selection in selections], self.pairs_by_position)
        self.notes.extend(dict.fromkeys(map(str, tables)))
        selections = [selection._replace(table=table) for selection, table in zip(selections, tables, strict=True)]
        try:
            return paired_inputs(selections, self.missing, self.pairs_by_position)
        except InputError as error:
            for table in tables:
                if any(evidence_of_transpose(table, other) for other in tables):
                    error.add_note(f"If the samples of {table.path} are in its columns, pass --transpose.")
                    break
            raise

    def read_like_training(
        self, fitted: Fitted, views: Mapping[int, Path], given: Sequence[Path] = ()
    ) -> tuple[dict[int, Any], Any]:
        """Read new files as `fit` read its own, with the same columns and ids.

        `views` has a path for each view's number. Return the data under the same numbers, and Z or None.
        """
        if given:
            require_inputs(fitted.model, fitted.n_views, has_given=True)
        files = [*views.items(), *((_Z, path) for path in given)]
        table_files = [(view, path) for view, path in files if not fitted.is_text(view) and not path.is_dir()]
        if table_files and any(path.is_dir() for _, path in files):
            raise InputError("a folder of photographs cannot be paired with a table here; pass their features")

        opened = self.open_tables([path for _, path in table_files], [None] * len(table_files))
        selections = [
            self._select_like_training(fitted, view, selection.table, is_part=view == _Z and len(given) > 1)
            for (view, _), selection in zip(table_files, opened, strict=True)
        ]
        frames = iter(self.pair(selections))
        self.print_notes()

        inputs = []
        for view, path in files:
            if path.is_dir():
                inputs.append(read_folder(path, fitted.schemas.flat[view], self.encoder))
            elif fitted.is_text(view):
                inputs.append(self.read_lines(path))
            else:
                inputs.append(next(frames))
        by_view = dict(zip(views, inputs, strict=False))
        z = join_z(inputs[len(views) :]) if given else None
        return by_view, z

    def _select_like_training(self, fitted: Fitted, view: int, table: Table, is_part: bool) -> Selection:
        """Select the columns that a view had in training, with the same ids, labels and means for its gaps.

        A table that `is_part` of Z has only some of those columns.
        """
        schema = fitted.schemas.flat[view]
        trained = schema.columns if schema.columns else []
        present = set(table.columns)
        if schema.ids and not self.key and present.difference(trained).issuperset(schema.ids):
            table = table.with_ids(schema.ids)

        if is_part:
            names = [name for name in trained if name in present]
        elif trained and (table.has_header or present.issuperset(trained)):
            names = trained
        else:  # there are no names to go by
            names = table.variables
        absent = [name for name in names if name not in present]
        if absent:
            option = "--given" if view == _Z else f"--transpose, and which view it is; it was read as view {view}"
            raise InputError(f"{table.path} has no column {absent[0]!r}, which it had in fit; check {option}")

        # What the file calls each of the schema's columns.
        headings = trained if trained and set(names) <= set(trained) else names
        labels = []
        if schema.levels:
            labels = [name for name, levels in zip(headings, schema.levels, strict=False) if levels]
        # A column that had no values in training has no mean to fill its gaps with.
        means = {
            name: mean
            for name, span, mean in zip(headings, schema.spans, column_means(fitted, view), strict=False)
            if not schema.empty or span.start not in schema.empty
        }
        return Selection(table, names, categorical=labels, can_fill=view != _Z, means=means)


def _values_for_file(items: list[str], path: StrPath) -> list[str]:
    """Return the values that are given as FILE=VALUE for this file, or else those that are for every file."""
    for_this_file = []
    for_every_file = []
    for item in items:
        file, _, value = item.rpartition("=")
        if not file:
            for_every_file.append(value)
        elif Path(file).resolve() == Path(path).resolve():
            for_this_file.append(value)
    return for_this_file if for_this_file else for_every_file


def _tables_to_transpose(tables: dict[Path, Table]) -> set[Path]:
    """Return the files that --transpose applies to.

    A file whose rows best match the columns of another already has its samples in rows, and is left alone. If no file
    matches better than the rest, all are transposed.
    """
    evidence = {
        path: max(evidence_of_transpose(other, table) for other in tables.values()) for path, table in tables.items()
    }
    if len(set(evidence.values())) <= 1:
        return set(tables)
    return {path for path in tables if evidence[path] < max(evidence.values())}


def join_z(parts: list[Any]) -> Any:
    """Put the files of Z side by side. A name that an earlier one has taken gets its file's number."""
    if len(parts) == 1:
        return parts[0]
    frames: list[pd.DataFrame] = []
    for number, part in enumerate(parts, 1):
        if isinstance(part, np.ndarray):
            part = pd.DataFrame(part).rename(columns=lambda j: str(j + 1))
        if not isinstance(part, pd.DataFrame):
            raise InputError("only dense tables can be joined into one Z; give --given once")
        frames.append(part.rename(columns={name: f"{name} ({number})" for earlier in frames for name in earlier}))
    return pd.concat(frames, axis=1)
