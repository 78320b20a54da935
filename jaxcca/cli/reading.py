"""The files and options that several commands read rows from."""

import contextlib
import dataclasses
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import jaxcca
from jaxcca._core.errors import InputError, warn

Columns = Annotated[
    str | None, Option(metavar="NAMES", help="Its columns, as in age,sex or Read:Science or 1:3 or !notes.")
]
Key = Annotated[str | None, Option("--id", metavar="NAME", help="Join the tables on this column.")]
Missing = Annotated[str, Option(metavar="HOW", help="For missing values: error, drop (the row) or mean.")]
Header = Annotated[bool | None, Option("--header/--no-header", help="Whether a first row of numbers is headings.")]
Delimiter = Annotated[str | None, Option(metavar="MARK", help="Between cells, such as ; or tab.")]
Decimal = Annotated[str | None, Option(metavar="MARK", help=". or , for a file that does not show which.")]
Transpose = Annotated[bool, Option("--transpose", help="Samples are in the columns of some or all of the tables.")]


@dataclasses.dataclass
class Reader:
    """The options above. Those of the format apply to the files that need them."""

    key: str | None = None
    missing: Any = "error"
    header: bool | None = None
    delimiter: str | None = None
    decimal: str | None = None
    transpose: bool = False
    notes: list[str] = dataclasses.field(default_factory=list, repr=False, compare=False)

    def tell(self) -> None:
        """How each table was read."""
        while self.notes:
            print(self.notes.pop(0), file=sys.stderr)

    def open(self, paths: Sequence[Any], turns: bool = True) -> list[Any]:
        from jaxcca.data.delimited import Dialect
        from jaxcca.data.frames import lie_across
        from jaxcca.data.tables import open_table

        dialect = Dialect(self.header, self.delimiter, self.decimal)
        tables = {path: open_table(path, self.key, dialect) for path in dict.fromkeys(paths)}
        if self.transpose and turns:  # a table stays if its rows are another's columns
            sure = {path: max(lie_across(other, own) for other in tables.values()) for path, own in tables.items()}
            stay = [path for path, own in sure.items() if own == max(sure.values()) > min(sure.values())]
            tables = {path: own if path in stay else own.transposed() for path, own in tables.items()}
        self.notes.extend(map(str, tables.values()))
        return [tables[path] for path in paths]

    def for_fit(
        self,
        paths: Sequence[Path],
        selections: Sequence[str | None],
        text: bool,
        has_given: bool,
        categorical: str | None,
        splines: str | None,
        labels: Sequence[str | None],
    ) -> tuple[list[Any], list[Any], tuple[str, ...]]:
        """Each file as sentences or a table, with any Z last; each source of `labels` for the rows; and the splines."""
        from jaxcca.data.frames import Choice, assemble, expand
        from jaxcca.data.lines import read_parallel
        from jaxcca.data.tables import is_table

        files = [i for i, path in enumerate(paths) if not text or is_table(path)]
        if len(files) < len(paths) and (self.key or self.missing == "drop"):
            raise InputError("sentences are paired by line; leave out --id and --missing drop")
        tables, rest = self.open([paths[i] for i in files]), [path for i, path in enumerate(paths) if i not in files]
        sentences = read_parallel(rest) if rest else []
        size = len(sentences[0]) if rest else len(tables[0].frame)
        marks = [self._labels(source, tables, size) for source in labels if source]
        declared = categorical and _find(tables, categorical)
        choices = []
        for i, table in zip(files, tables, strict=True):
            is_z, selection = has_given and i == len(paths) - 1, selections[i]
            taken = [name for mark in marks if mark.table is table for name in mark.categorical]
            columns = expand(table, selection) if selection else [n for n in table.columns if is_z or n not in taken]
            known = declared.categorical if declared and declared.table is table else ()
            # Otherwise words are sentences.
            words = "any" if is_z else "repeated" if table.named or len(columns) == 1 else None
            choices.append(Choice(table, columns, words, known, is_given=is_z))
        frames = iter(assemble(choices + marks, self.key, self.missing) if choices + marks else ())
        lines = iter(sentences)
        parts = [next(frames if i in files else lines) for i in range(len(paths))]
        codes = [next(frames).apply(lambda own: own.cat.codes).to_numpy() if own else None for own in labels]
        curved = tuple(expand(tables[-1], splines)) if splines and tables else ()
        return parts, [own[:, 0] if own is not None and own.shape[1] == 1 else own for own in codes], curved

    def _labels(self, source: str, tables: list[Any], size: int) -> Any:
        """From columns of one of the `tables`, from a table of their own, or from a label a line."""
        import pandas as pd

        from jaxcca.data.frames import Choice
        from jaxcca.data.lines import read_lines
        from jaxcca.data.tables import Table, is_table

        if not Path(source).exists() and not is_table(source) and tables:
            return _find(tables, source, f"there is no file {source}, and ")
        if self.key or is_table(source):
            (table,) = self.open([source], turns=False)
            # A first label that never comes again looks like a heading.
            if not self.key and table.named and len(table.frame) == size - 1:
                (table,) = dataclasses.replace(self, header=False, notes=[]).open([source], turns=False)
            return Choice(table, categorical=list(table.columns))
        labels = [line.strip() for line in read_lines(source)]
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
        from jaxcca.data.frames import Choice, assemble
        from jaxcca.data.lines import read_lines

        views, choices = [view for view in paths if not fitted.is_text(view)], []
        for view, table in zip(views, self.open([paths[view] for view in views]), strict=True):
            schema = fitted.schemas.flat[view]
            columns = schema.columns if table.named or set(schema.columns or "?") <= set(table.columns) else None
            names = columns or [name for name in table.columns if table.ids is None or name != table.ids.name]
            if absent := [name for name in names if name not in table.columns]:
                option = "--given" if view < 0 else f"--transpose, and which view it is; it was read as view {view}"
                raise InputError(f"{table.path} has no column {absent[0]!r}, which it had in fit; check {option}")
            labels = [name for name, levels in zip(names, schema.levels or (), strict=False) if levels]
            each = zip(names, schema.spans, column_means(fitted, view), strict=False)
            means = {name: mean for name, span, mean in each if span.start not in (schema.empty or ())}
            choices.append(Choice(table, names, None, labels, means, is_given=view < 0))
        tables = iter(assemble(choices, self.key, self.missing) if choices else ())
        self.tell()
        return [next(tables) if view in views else read_lines(path) for view, path in paths.items()]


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
