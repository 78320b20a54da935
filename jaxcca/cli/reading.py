"""The files of a command, read as its options say."""

import contextlib
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxcca
from jaxcca._core.errors import InputError, printable, require_choice, warn
from jaxcca.cli import photographs
from jaxcca.cli.pairing import Choice, assemble, joined, lie_across
from jaxcca.data.files.delimited import Format
from jaxcca.data.files.frames import Words, expand, listed, selected
from jaxcca.data.files.lines import parallel, read_lines
from jaxcca.data.files.tables import Table, is_table, of_array, open_table
from jaxcca.fitting.result import column_means

_LABELS = ("groups", "blocks")


class Study(NamedTuple):
    """The files of a fit, and what its options say of their columns."""

    views: Sequence[Path]
    columns: Sequence[str | None]  # a selection for each view
    given: Sequence[Path] = ()
    columns_z: str | None = None
    is_confound: bool = True  # or else Z is read as one more view
    has_text: bool = False
    categorical: Sequence[str] = ()
    splines: str | None = None
    design: Mapping[str, str] = {}  # a file or a selection of columns, for arguments of `fit` such as `groups`


@dataclasses.dataclass
class Reader:
    """The options of `cli.options`. Those of the format apply to the files that need them."""

    key: Sequence[str] | None = None
    missing: Any = "error"
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    transpose: bool = False
    encoding: str | None = None
    na: Sequence[str] | None = None
    drop_rows: Sequence[str] | None = None
    encoder: str | None = dataclasses.field(default=None, repr=False)
    notes: list[str] = dataclasses.field(default_factory=list, repr=False, compare=False)

    def tell(self) -> None:
        """Print how each table was read."""
        while self.notes:
            print(printable(self.notes.pop(0)), file=sys.stderr)

    def lines(self, path: Any) -> list[str]:
        return read_lines(path, self.format_of(path).encoding)

    def format_of(self, path: Any) -> Format:
        ids = [] if self.key == ["none"] else _for_file(listed(self.key), path)
        encoding = next(iter(_for_file(listed(self.encoding), path)), None)
        return Format(ids, self.header, self.delimiter, self.decimal, encoding, listed(self.na), listed(self.drop_rows))

    def _open(self, paths: Sequence[Any], selections: Iterable[str | None] = ()) -> list[Choice]:
        """Return each file's table with its samples in rows, and its chosen columns."""
        files = {path: open_table(path, self.format_of(path)) for path in dict.fromkeys(paths)}
        turned = set(files) if self.transpose else set()
        # A table stays as it is if its rows are most surely another's columns.
        sureness = {path: max(lie_across(other, files[path]) for other in files.values()) for path in turned}
        if len(set(sureness.values())) > 1:
            turned = {path for path in files if sureness[path] < max(sureness.values())}
        each = itertools.zip_longest(paths, selections)
        return [Choice(*selected(files[path], names, path in turned)) for path, names in each]

    def _assemble(self, choices: list[Choice]) -> list[Any]:
        require_choice("missing", self.missing, ("error", "drop", "mean"))
        if not choices:
            return []
        by_position = self.key == ["none"]
        tables = joined([choice.table for choice in choices], by_position)
        self.notes.extend(dict.fromkeys(map(str, tables)))
        choices = [choice._replace(table=table) for choice, table in zip(choices, tables, strict=True)]
        try:
            return assemble(choices, self.missing, by_position)
        except InputError as error:
            for table in [table for table in tables if any(lie_across(table, other) for other in tables)][:1]:
                error.add_note(f"If the samples of {table.path} are in its columns, pass --transpose.")
            raise

    def for_fit(self, study: Study) -> tuple[list[Any], dict[str, Any], tuple[str, ...]]:
        """Return each view and then any Z, as sentences or a table; the arguments of the design; and the splines."""
        paths, n_views = [*study.views, *study.given], len(study.views)
        if any(path.is_dir() for path in paths):
            return self._with_photographs(study)
        texts = [path for path in paths if study.has_text and not is_table(path)]
        if texts and (self.key or self.missing == "drop"):
            raise InputError("sentences are paired by line; leave out --id and --missing drop")
        sentences = dict(zip(texts, parallel(texts, list(map(self.lines, texts))), strict=True)) if texts else {}
        # The columns of several files of Z are chosen together, once all are open.
        selections = dict(enumerate([*study.columns, *[study.columns_z] * (len(study.given) == 1)]))
        files = [i for i, path in enumerate(paths) if path not in texts]
        choices = dict(zip(files, self._open([paths[i] for i in files], map(selections.get, files)), strict=True))
        tables = [choice.table for choice in choices.values()]
        of_z = [name for i in files if i >= n_views for name in choices[i].table.frame.columns]
        wanted = expand(of_z, study.columns_z if len(study.given) > 1 else None, "--given") or of_z

        size = len(sentences[texts[0]]) if texts else len(tables[0].rows)
        design = {name: self._design(source, name in _LABELS, tables, size) for name, source in study.design.items()}
        declared = [_find(tables, selection) for selection in study.categorical]
        for i, (table, columns, *_) in choices.items():
            is_z = study.is_confound and i >= n_views
            # A column that describes the sampling is no variable, though a label may be a confound too.
            marks = [mark for mark in design.values() if not (is_z and mark.categorical) and not selections.get(i)]
            unused = {*_columns_of(table, marks), *(set(of_z) - set(wanted) if i >= n_views else ())}
            columns = [name for name in columns if name not in unused]
            # With no header, a row of words is more likely a sentence.
            words: Words = "any" if is_z else "repeated" if table.has_header or len(columns) == 1 else None
            choices[i] = Choice(table, columns, words, _columns_of(table, declared), can_fill=not is_z)

        frames = iter(self._assemble([*choices.values(), *design.values()]))
        parts = [next(frames) if i in choices else sentences[path] for i, path in enumerate(paths)]
        arguments: dict[str, Any] = {}
        for name, frame in zip(design, frames, strict=True):
            values = np.asarray(frame.apply(lambda column: column.cat.codes) if name in _LABELS else frame)
            arguments[name] = values[:, 0] if values.shape[1] == 1 else values
        return _with_one_z(parts, n_views), arguments, tuple(expand(of_z, study.splines, "--given"))

    def _with_photographs(self, study: Study) -> tuple[list[Any], dict[str, Any], tuple[str, ...]]:
        if study.design or study.splines or self.key or len(study.given) > 1:
            raise InputError(
                "photographs are paired with captions by their file names, and each is a group; leave out --id, "
                "--groups, --blocks, --weights, --coordinates, --splines and any second --given"
            )
        paths, selections = [*study.views, *study.given], [*study.columns, *[study.columns_z] * len(study.given)]
        formats, encoder = list(map(self.format_of, paths)), photographs.encoder_name(self.encoder)
        parts, owners = photographs.for_fit(paths, selections, formats, encoder)
        count = owners.max() + 1
        self.notes.append(f"{len(owners):,} captions of {count:,} photographs, encoded by {encoder}")
        return parts, {"groups": owners} if count < len(owners) else {}, ()

    def _design(self, source: str, is_labels: bool, tables: list[Table], size: int) -> Choice:
        """Take columns of one of the `tables`, a table of its own, or a file with a label on each line."""
        if not Path(source).exists() and not is_table(source) and tables:
            table, columns, *_ = _find(tables, source, f"there is no file {source}, and ")
        elif self.key or is_table(source) or not is_labels:
            table = open_table(source, said := self.format_of(source))
            # A first label that never comes again looks like a heading.
            if is_labels and not self.key and table.has_header and len(table.rows) == size - 1:
                table = open_table(source, said._replace(header=False))
            table = joined([table, *tables], self.key == ["none"])[0] if table.has_header else table
            columns = table.variables
        else:
            table, columns = of_array(source, self._labels(source, size), Format()), ["1"]
        return Choice(table, columns, None, columns if is_labels else ())

    def _labels(self, path: str, size: int) -> np.ndarray:
        labels = [line.strip() for line in parallel([path], [self.lines(path)])[0]]
        if len(labels) != size:
            fix = "remove any heading" if len(labels) == size + 1 else "give a label for each row"
            raise InputError(f"{path} has {len(labels)} lines, and the views have {size} rows; {fix}")
        if "" in labels:
            line = labels.index("") + 1
            raise InputError(f"{path}, line {line}: there is no label; give a row that stands alone its own")
        # Ids can differ in case alone, and so can typing.
        if len(set(labels)) > len(set(map(str.casefold, labels))):
            warn(f"some labels in {path} differ only in case, and count as different; respell any that are the same")
        return pd.factorize(pd.Series(labels))[0]

    def like_training(
        self, fitted: "jaxcca.Fitted", views: Mapping[int, Path], given: Sequence[Path] = ()
    ) -> list[Any]:
        """Return those views and then any Z. A table gives the columns and the ids that it had in `fit`."""
        inputs = [*views.items(), *((-1, path) for path in given)]
        files = [(view, path) for view, path in inputs if not fitted.is_text(view) and not path.is_dir()]
        if files and any(path.is_dir() for _, path in inputs):
            raise InputError("a folder of photographs cannot be paired with a table here; pass their features")
        choices = []
        for (view, _), (table, *_) in zip(files, self._open([path for _, path in files]), strict=True):
            schema = fitted.schemas.flat[view]
            present, names = set(table.frame.columns), schema.columns or []
            if schema.ids and not self.key and present.difference(names).issuperset(schema.ids):
                table = table.keyed(schema.ids)
            if view < 0 and len(given) > 1:
                names = [name for name in names if name in present]
            elif not names or not (table.has_header or present.issuperset(names)):
                names = table.variables
            if absent := [name for name in names if name not in present]:
                option = "--given" if view < 0 else f"--transpose, and which view it is; it was read as view {view}"
                raise InputError(f"{table.path} has no column {absent[0]!r}, which it had in fit; check {option}")
            known = schema.columns if schema.columns and set(names) <= set(schema.columns) else names
            labels = [name for name, levels in zip(known, schema.levels or (), strict=False) if levels]
            each = zip(known, schema.spans, column_means(fitted, view), strict=False)
            means = {name: mean for name, span, mean in each if span.start not in (schema.empty or ())}
            choices.append(Choice(table, names, None, labels, view >= 0, means))
        frames = iter(self._assemble(choices))
        self.tell()

        def read(view: int, path: Path) -> Any:
            if path.is_dir():
                return photographs.read_folder(path, fitted.schemas.flat[view], self.encoder)
            return self.lines(path) if fitted.is_text(view) else next(frames)

        return _with_one_z(list(itertools.starmap(read, inputs)), len(views))


def _for_file(items: list[str], path: Any) -> list[str]:
    """Return the values that are given as FILE=VALUE for this file, or else those that are for every file."""
    split = [item.rpartition("=") for item in items]
    own = [value for file, _, value in split if file and Path(file).resolve() == Path(path).resolve()]
    return own or [value for file, _, value in split if not file]


def _find(tables: list[Table], selection: str, cause: str = "") -> Choice:
    """Choose columns from the last of the tables that has them."""
    for table in tables[::-1]:
        with contextlib.suppress(InputError):
            return Choice(table, expand(table.frame.columns.tolist(), selection, table.path))
    raise InputError(f"{cause}no table has the columns {selection}; check the spelling")


def _columns_of(table: Table, choices: list[Choice]) -> list[str]:
    return [name for choice in choices if choice.table is table for name in choice.columns]


def _with_one_z(parts: list[Any], n_views: int) -> list[Any]:
    """Put the files of Z side by side. A name that an earlier one has taken gets its file's number."""
    if len(parts) <= n_views + 1:
        return parts
    z = pd.DataFrame()
    for number, x in enumerate(parts[n_views:], 1):
        if not isinstance(x, pd.DataFrame | np.ndarray):
            raise InputError("only dense tables can be joined into one Z; give --given once")
        frame = x if isinstance(x, pd.DataFrame) else pd.DataFrame(x).rename(columns=lambda j: str(j + 1))
        z = (
            frame
            if z.empty
            else pd.concat([z, frame.rename(columns={name: f"{name} ({number})" for name in z})], axis=1)
        )
    return [*parts[:n_views], z]


def read_permutations(source: str) -> Any:
    """Return a count, or the file's permutations."""
    with contextlib.suppress(ValueError):
        return int(source)
    if not Path(source).exists():
        raise InputError(f"--permutations {source} is not valid; give a whole number, or a file of permutations")
    return jaxcca.data.read_table(source, header=False).to_numpy()
