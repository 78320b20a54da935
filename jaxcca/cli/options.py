"""The options that several commands read their files with."""

from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from jaxcca._core.errors import InputError

Columns = Annotated[
    str | None, Option(metavar="NAMES", help="Its columns, as in age,sex or Read:Science or 1:3 or !notes.")
]
Key = Annotated[
    list[str] | None,
    Option("--id", metavar="NAMES", help="Join the tables on those of these columns that each has; or none."),
]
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
DropRows = Annotated[list[str] | None, Option(metavar="IDS", help="Rows to leave out, as in Total,Mean.")]
Encoder = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The pretrained network that encodes a folder of photographs, by name or as a folder.",
        show_default="the saved one, or microsoft/resnet-50",
    ),
]


class Command(TyperCommand):
    """A command that refuses an option given twice, unless both count. The parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        given = self.make_parser(ctx).parse_args(list(args))[2]
        for option in given:
            if given.count(option) > 1 and not option.multiple:
                raise InputError(f"{option.opts[0]} is given twice; give it once, with commas between several values")
        return super().parse_args(ctx, args)
