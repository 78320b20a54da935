"""The arguments and options of `jaxcca fit`, in the order of its help."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from jaxcca.cli.options import (
    AsJson,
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


@dataclasses.dataclass(frozen=True)
class FitOptions:
    """The command's arguments, as the user typed them. Typer makes a parameter of each field."""

    context: Context
    a: Annotated[
        Path, Argument(metavar="A", help="View 0: a table, a folder of photographs, or sentences with --text.")
    ]
    b: Annotated[
        Path, Argument(metavar="B", help="View 1, with the same rows. For two sets of columns, name one file twice.")
    ]
    more: Annotated[list[Path] | None, Argument(metavar="[C ...]", help="More views, for models that take them.")] = (
        None
    )
    given: Annotated[
        list[Path] | None, Option(metavar="Z", help="The view whose effect is removed; or the pivot. It may repeat.")
    ] = None
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="See `jaxcca models`.", show_default="cca; pcca with --given; gcca for more views"),
    ] = None
    components: Annotated[
        int | None,
        Option(metavar="K", help="Number of components.", show_default="up to 10, or 256 for text"),
    ] = None
    text: Annotated[
        bool,
        Option("--text", help="One sentence a line, plain or gzip. A .npy, .csv or .tsv file stays a table."),
    ] = False
    out: Annotated[Path | None, Option(metavar="DIR", help="Save the model here.")] = None
    as_json: AsJson = False
    columns_a: Columns = None
    columns_b: Columns = None
    columns_z: Columns = None
    categorical: Annotated[list[str] | None, Option(metavar="NAMES", help="Columns whose numbers are labels.")] = None
    splines: Annotated[str | None, Option(metavar="NAMES", help="Columns of Z whose curved effect is removed too.")] = (
        None
    )
    terms: Annotated[
        str | None, Option(metavar="FORMULA", help='The terms of Z to remove, and no others: "s(age) + sex*age".')
    ] = None
    partial: Annotated[
        bool | None,
        Option(
            "--partial/--no-partial", help="For gcca: Z is a confound, or one more view.", show_default="a confound"
        ),
    ] = None
    groups: Annotated[
        str | None,
        Option(metavar="FILE", help="A label for each row, or a column's name. Rows with one label stay together."),
    ] = None
    blocks: Annotated[
        str | None,
        Option(metavar="FILE", help="The same, for strata. Several columns nest, outermost first."),
    ] = None
    exchange: Annotated[
        str | None,
        Option(
            metavar="HOW", help="Rows are independent within blocks, or whole ones are groups.", show_default="within"
        ),
    ] = None
    weights: Annotated[
        str | None, Option(metavar="FILE", help="A weight for each row, such as a survey's; or a column's name.")
    ] = None
    coordinates: Annotated[
        str | None, Option(metavar="FILE", help="The place of each row on a map; or columns' names, as in x,y.")
    ] = None
    dependence: Annotated[
        str | None, Option(metavar="HOW", help="The rows are independent, or a series.", show_default="as they show")
    ] = None
    prepare: Annotated[
        str | None, Option(metavar="HOW", help="First take counts, log or ranks; or one for each view: counts,none.")
    ] = None
    key: Key = None
    missing: Missing = "error"
    header: Header = None
    delimiter: Delimiter = None
    decimal: Decimal = None
    transpose: Transpose = False
    encoding: Encoding = None
    na: Na = None
    drop_rows: DropRows = None
    encoder: Encoder = None
    ridge: Annotated[
        str | None, Option(metavar="R", help="Regularise the covariances: R, or R,R by view; cv chooses how much.")
    ] = None
    tune: Annotated[
        list[str] | None,
        Option(metavar="NAME=V,V", help="Choose a setting by cross-validation; keep alone tries the usual counts."),
    ] = None
    score: Annotated[
        str | None, Option(metavar="NAME", help="What tuning judges by: correlation, or balanced-error for labels.")
    ] = None
    folds: Annotated[str | None, Option(metavar="N", help="Cross-validate in N folds, or loo.")] = None
    permutations: Annotated[
        str | None, Option(metavar="N", help="Add p-values from this many sign flips, or from a file of permutations.")
    ] = None
    early_stop: Annotated[
        bool, Option("--early-stop", help="End a permutation test once its p-value is plainly large.")
    ] = False
    intervals: Annotated[int | None, Option(metavar="N", help="Add intervals from this many bootstrap draws.")] = None
    stability: Annotated[
        int | None, Option(metavar="N", help="Count how often each column is selected in N half-samples.")
    ] = None
    report: Annotated[Path | None, Option(metavar="DIR", help="Write report.html, and the tables as CSV.")] = None
    plot: Annotated[Path | None, Option(metavar="FILE", help="Draw the first component's loadings here.")] = None
    hidden: Annotated[str | None, Option(metavar="W,W", help="Widths of the hidden layers.")] = None
    changes: Annotated[
        list[str] | None,
        Option("--set", metavar="NAME=VALUE", help="A setting of the model or the text, as in bound=0.2 or words=900."),
    ] = None
    epochs: Annotated[int | None, Option(help="Train this long, rather than stop on held-out rows.")] = None
    batch_size: Annotated[int | None, Option(help="Rows in a step.", show_default="256, or up to 2,048")] = None
    learning_rate: Annotated[float | None, Option(help="Of the default optimiser.")] = None
    seed: Annotated[int, Option(help="Fixes every random choice.")] = 0
    checkpoint: Annotated[
        Path | None, Option(metavar="DIR", help="Save here after each epoch, and resume from here.")
    ] = None

    @property
    def view_files(self) -> list[Path]:
        return [self.a, self.b, *self.more] if self.more else [self.a, self.b]

    @property
    def z_files(self) -> list[Path]:
        return self.given if self.given else []

    @property
    def files(self) -> list[Path]:
        return self.view_files + self.z_files

    @property
    def selections(self) -> list[str | None]:
        """The columns to take from each of the `files`. Several files of Z are chosen from together, once open."""
        selections = [self.columns_a, self.columns_b] + [None] * (len(self.files) - 2)
        if len(self.z_files) == 1:
            selections[-1] = self.columns_z
        return selections

    @property
    def design_sources(self) -> dict[str, str | None]:
        """The file or the columns that the user named for each of these arguments of `jaxcca.fit`."""
        return {
            "groups": self.groups,
            "blocks": self.blocks,
            "sample_weight": self.weights,
            "coordinates": self.coordinates,
        }

    @property
    def has_photographs(self) -> bool:
        return any(path.is_dir() for path in self.files)

    @property
    def has_text(self) -> bool:
        """Whether some view is sentences. Beside photographs, their captions are."""
        return self.text or self.has_photographs
