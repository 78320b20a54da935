"""The files and options that several commands read rows from."""

import contextlib
import dataclasses
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jaxcca
from jaxcca._core.errors import InputError, printable, warn

Columns = Annotated[
    str | None, Option(metavar="NAMES", help="Its columns, as in age,sex or Read:Science or 1:3 or !notes.")
]
Key = Annotated[str | None, Option("--id", metavar="NAME", help="Join the tables on this column.")]
Missing = Annotated[str, Option(metavar="HOW", help="For missing values: error, drop (the row) or mean.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a first row of numbers is headings.")]
Delimiter = Annotated[str | None, Option(metavar="MARK", help="Between cells, such as ; or tab.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help=". or , for a file that does not show which.")]
Transpose = Annotated[bool, Option("--transpose", help="Samples are in the columns of some or all of the tables.")]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help="Of text that is not Unicode, as in cp1251; FILE=NAME,... for some files.")
]
Na = Annotated[
    list[str] | None, Option(metavar="CODES", help="What stands for a missing value, as in -999,n.d.; or none.")
]
DropRows = Annotated[str | None, Option(metavar="IDS", help="Rows to leave out, as in Total,Mean.")]


@dataclasses.dataclass
class Reader:
    """The options above. Those of the format apply to the files that need them."""

    key: str | None = None
    missing: Any = "error"
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    transpose: bool = False
    encoding: str | None = None
    na: Sequence[str] | None = None
    drop_rows: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list, repr=False, compare=False)

    def tell(self) -> None:
        """How each table was read."""
        while self.notes:
            print(printable(self.notes.pop(0)), file=sys.stderr)

    def lines(self, path: Any) -> list[str]:
        from jaxcca.data.lines import read_lines

        return read_lines(path, self._encoding_of(path))

    def _encoding_of(self, path: Any) -> str | None:
        stated = [item.strip().rpartition("=") for item in (self.encoding or "").split(",")]
        names = [name for file, _, name in stated if file and Path(file).resolve() == Path(path).resolve()]
        return next(iter(names + [name for file, _, name in stated if not file]), None) or None

    def open(self, paths: Sequence[Any], selections: Sequence[str | None] = ()) -> tuple[list[Any], list[Any]]:
        """Each file's table, with its samples in rows and any ids that it shares; and its chosen columns, or None."""
        from jaxcca.cli.pairing import joined, lie_across
        from jaxcca.data.frames import selected

        files, turned = {path: self._table(path) for path in dict.fromkeys(paths)}, set()
        if self.transpose:  # a table stays if its rows are another's columns
            sure = {path: max(lie_across(other, own) for other in files.values()) for path, own in files.items()}
            turned = {path for path, own in sure.items() if not own == max(sure.values()) > min(sure.values())}
        wanted = list(zip(paths, selections or [None] * len(paths), strict=True))
        chosen = {(path, own): selected(files[path], [own] if own else [], path in turned) for path, own in wanted}
        tables = {table.path + f" {own}" * (path in turned): table for (path, own), (table, _) in chosen.items()}
        tables = joined(tables, self.key)
        self.notes.extend(dict.fromkeys(map(str, tables.values())))
        return [tables[chosen[path, own][0].path + f" {own}" * (path in turned)] for path, own in wanted], [
            chosen[own][1] for own in wanted
        ]

    def _table(self, path: Any) -> Any:
        from jaxcca.data.delimited import Format
        from jaxcca.data.tables import open_table

        codes = [code for codes in self.na or () for code in codes.split(",")]
        dropped = self.drop_rows.split(",") if self.drop_rows else ()
        said = Format(self.header, self.delimiter, self.decimal, self._encoding_of(path), codes, dropped)
        return open_table(path, self.key, said)

    def for_fit(
        self,
        paths: Sequence[Path],
        selections: Sequence[str | None],
        text: bool,
        has_given: bool,
        categorical: str | None,
        splines: str | None,
        labels: Mapping[str, str | None],
        numbers: Mapping[str, str | None] | None = None,
    ) -> tuple[list[Any], dict[str, Any], tuple[str, ...]]:
        """Return each file as sentences or a table, with any Z last; the `labels` and `numbers`; and the splines."""
        import numpy as np

        from jaxcca.cli.pairing import assemble
        from jaxcca.data.frames import Choice, expand
        from jaxcca.data.lines import parallel
        from jaxcca.data.tables import is_table

        files = [i for i, path in enumerate(paths) if not text or is_table(path)]
        if len(files) < len(paths) and (self.key or self.missing == "drop"):
            raise InputError("sentences are paired by line; leave out --id and --missing drop")
        tables, chosen = self.open([paths[i] for i in files], [selections[i] for i in files])
        rest = [path for i, path in enumerate(paths) if i not in files]
        sentences = parallel(rest, list(map(self.lines, rest))) if rest else []
        size = len(sentences[0]) if rest else len(tables[0].frame)
        labels, numbers = dict(labels), numbers or {}
        marks = {name: self._labels(source, tables, size) for name, source in labels.items() if source}
        marks |= {name: self._numbers(source, tables) for name, source in numbers.items() if source}
        declared = categorical and _find(tables, categorical)
        choices = []
        for i, table, columns in zip(files, tables, chosen, strict=True):
            is_z = has_given and i == len(paths) - 1
            # A column that describes the sampling is no variable, though a label may be a confound too.
            own = (mark for mark in marks.values() if mark.table is table and not (is_z and mark.categorical))
            taken = [name for mark in own for name in mark.columns or ()]
            columns = columns or [name for name in table.columns if name not in taken]
            known = declared.categorical if declared and declared.table is table else ()
            # Otherwise words are sentences.
            words = "any" if is_z else "repeated" if table.named or len(columns) == 1 else None
            choices.append(Choice(table, columns, words, known, is_given=is_z))
        choices += marks.values()
        frames = iter(assemble(choices, self.key, self.missing) if choices else ())
        lines = iter(sentences)
        parts = [next(frames if i in files else lines) for i in range(len(paths))]
        design = dict.fromkeys([*labels, *numbers])
        for name, frame in zip(marks, frames, strict=True):
            values = np.asarray(frame.apply(lambda column: column.cat.codes) if name in labels else frame)
            design[name] = values[:, 0] if values.shape[1] == 1 else values
        curved = tuple(expand(tables[-1], splines)) if splines and tables else ()
        return parts, design, curved

    def _numbers(self, source: str, tables: list[Any]) -> Any:
        """From columns of one of the `tables`, or from a table of their own. No mean may fill a gap in them."""
        from jaxcca.cli.pairing import joined
        from jaxcca.data.frames import Choice
        from jaxcca.data.tables import is_table

        if not Path(source).exists() and not is_table(source) and tables:
            return _find(tables, source, f"there is no file {source}, and ")._replace(categorical=(), is_given=True)
        table = joined(dict(enumerate([self._table(source), *tables])), self.key)[0]
        self.notes.append(str(table))
        return Choice(table, is_given=True)

    def _labels(self, source: str, tables: list[Any], size: int) -> Any:
        """From columns of one of the `tables`, from a table of their own, or from a label a line."""
        import pandas as pd

        from jaxcca.cli.pairing import joined
        from jaxcca.data.frames import Choice
        from jaxcca.data.tables import Table, is_table

        if not Path(source).exists() and not is_table(source) and tables:
            return _find(tables, source, f"there is no file {source}, and ")
        if self.key or is_table(source):
            table = self._table(source)
            # A first label that never comes again looks like a heading.
            if not self.key and table.named and len(table.frame) == size - 1:
                table = dataclasses.replace(self, header=False)._table(source)
            table = joined(dict(enumerate([table, *tables])), self.key)[0]
            self.notes.append(str(table))
            return Choice(table, categorical=table.variables)
        labels = [line.strip() for line in self.lines(source)]
        while labels and not labels[-1]:
            labels.pop()
        if len(labels) != size:
            fix = "remove any heading" if len(labels) == size + 1 else "give a label for each row"
            raise InputError(f"{source} has {len(labels)} lines, and the views have {size} rows; {fix}")
        if "" in labels:
            line = labels.index("") + 1
            raise InputError(f"{source}, line {line}: there is no label; give a row that stands alone its own")
        # Ids can differ in case alone, and so can typing.
        if len(set(labels)) > len({label.casefold() for label in labels}):
            warn(f"some labels in {source} differ only in case, and count as different; respell any that are the same")
        return Choice(Table.of(source, pd.DataFrame(pd.factorize(pd.Series(labels))[0]), ()), categorical=["1"])

    def like_training(self, fitted: "jaxcca.Fitted", paths: dict[int, Path]) -> list[Any]:
        """Files by view, with -1 for Z. A table gives the columns that it had in `fit`."""
        from jaxcca._fit.result import column_means
        from jaxcca.cli.pairing import assemble
        from jaxcca.data.frames import Choice

        views, choices = [view for view in paths if not fitted.is_text(view)], []
        for view, table in zip(views, self.open([paths[view] for view in views])[0], strict=True):
            schema = fitted.schemas.flat[view]
            columns = schema.columns if table.named or set(schema.columns or "?") <= set(table.columns) else None
            names = columns or table.variables
            if absent := [name for name in names if name not in table.columns]:
                option = "--given" if view < 0 else f"--transpose, and which view it is; it was read as view {view}"
                raise InputError(f"{table.path} has no column {absent[0]!r}, which it had in fit; check {option}")
            labels = [name for name, levels in zip(names, schema.levels or (), strict=False) if levels]
            each = zip(names, schema.spans, column_means(fitted, view), strict=False)
            means = {name: mean for name, span, mean in each if span.start not in (schema.empty or ())}
            choices.append(Choice(table, names, None, labels, means, is_given=view < 0))
        tables = iter(assemble(choices, self.key, self.missing) if choices else ())
        self.tell()
        return [next(tables) if view in views else self.lines(path) for view, path in paths.items()]


def _find(tables: list[Any], selection: str, cause: str = "") -> Any:
    """Columns of labels, from the last of the tables that has them."""
    from jaxcca.data.frames import Choice, expand

    for table in tables[::-1]:
        with contextlib.suppress(InputError):
            return Choice(table, names := expand(table, selection), categorical=names)
    raise InputError(f"{cause}no table has the columns {selection}; check the spelling")


def read_permutations(source: str) -> Any:
    """A count, or the file's permutations."""
    with contextlib.suppress(ValueError):
        return int(source)
    if not Path(source).exists():
        raise InputError(f"--permutations {source} is not valid; give a whole number, or a file of permutations")
    return jaxcca.data.read_table(source, header=False).to_numpy()
