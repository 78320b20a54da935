"""What the commands share: options, the parsing of their values, and a record of the invocation."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand

from jaxcca._core.errors import InputError, printable

ModelFolder = Annotated[Path, Argument(metavar="DIR", help="A model that `jaxcca fit --out` saved.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]

# How to read the files. `reading.Reader` takes these.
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
        """Look for a repeated option, and then parse as usual."""
        _, _, passed = self.make_parser(ctx).parse_args(list(args))
        for option in passed:
            if passed.count(option) > 1 and not option.multiple:
                raise InputError(f"{option.opts[0]} is given twice; give it once, with commas between several values")
        return super().parse_args(ctx, args)


@dataclasses.dataclass
class Invocation:
    """The command's words, and the warnings that it has given so far. A report quotes both."""

    words: list[str]
    warnings: list[str] = dataclasses.field(default_factory=list)

    def warn(self, message: Warning | str, *_: Any, **__: Any) -> None:
        """Print a warning and keep it. This stands in for `warnings.showwarning`."""
        self.warnings.append(str(message))
        print(printable(f"warning: {message}"), file=sys.stderr)


def stated(**options: Any) -> dict[str, Any]:
    """Return the options that the user has given, which are those that are not None."""
    return {name: value for name, value in options.items() if value is not None}


def convert_each(items: Iterable[str], convert: Callable[[str], Any], message: str) -> tuple[Any, ...]:
    """Convert the items of an option's list, and stop with the message if one is not valid."""
    try:
        return tuple(map(convert, items))
    except ValueError:
        raise InputError(message) from None


def one_or_all(values: tuple[Any, ...]) -> Any:
    """Return a lone value by itself, since it then stands for every view."""
    return values[0] if len(values) == 1 else values
