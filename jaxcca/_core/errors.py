"""The errors and warnings that jaxcca raises on purpose, and the checks of settings."""

import dataclasses
import importlib
import math
import numbers
import re
import warnings
from collections.abc import Collection
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

_CONTROL_CHARACTERS = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
_LINE_WIDTH = 80  # of a terminal
_LARGEST_INT64 = 2**63 - 1


class InputError(ValueError):
    """Data, a setting or a file that cannot be used. The message names the cause and the fix."""

    def __str__(self) -> str:
        return printable(super().__str__())


class RankError(InputError):
    """More components were asked for than the `limit` that the data has."""

    def __init__(self, message: str, limit: int = 0) -> None:
        super().__init__(message)
        self.limit = limit


class LeakError(InputError):
    """Z is still in the scores of both views. The model is kept as `fitted`, since it may have taken long to train."""

    def __init__(self, message: str, fitted: Any = None) -> None:
        super().__init__(message)
        self.fitted = fitted


class DivergenceError(FloatingPointError):
    """Training met a non-finite value.

    Attributes:
        step: The step that failed, from 1.
        state: The last finite training state.
        fitted: The model that the earlier epochs gave, or None if they gave none.
    """

    def __init__(self, message: str, step: int = 0, state: Any = None, fitted: Any = None) -> None:
        super().__init__(message)
        self.step, self.state, self.fitted = step, state, fitted


class JaxccaWarning(UserWarning):
    """The result is defined, but may not mean what it seems to."""


def warn(message: str) -> None:
    """Give a `JaxccaWarning` that is safe to print."""
    warnings.warn(printable(message), JaxccaWarning, stacklevel=3)


def printable(text: str, keep: str = "\n") -> str:
    """Return the text with its control characters spelled out, except those to `keep`. A terminal would obey them."""

    def spelled_out(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else ascii(character)[1:-1]

    return re.sub(_CONTROL_CHARACTERS, spelled_out, text)


def brief(value: Any) -> str:
    """Return a value as text for a message, or only its type if it would fill more than a line."""
    text = repr(value)
    return text if len(text) <= _LINE_WIDTH and "\n" not in text else f"<{type(value).__name__}>"


def require_count(name: str, value: Any, least: int = 1, most: int = _LARGEST_INT64) -> None:
    """Require a whole number from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name}={brief(value)} is not valid; use a whole number of at least {least}")
    if int(value) > most:
        raise InputError(f"{name}={brief(value)} is over the limit; use at most {most:,}")


def require_range(name: str, value: Any, low: float, high: float = math.inf) -> None:
    """Require low <= value < high, which NaN fails."""
    try:
        valid = not isinstance(value, str) and low <= float(value) < high
    except (TypeError, ValueError):
        valid = hasattr(value, "aval") and not value.shape  # a traced number has no value to check
    if not valid:
        limit = f" and below {high:g}" if high < math.inf else ""
        other = ", or inference.choose_ridge" if name == "ridge" and isinstance(value, str) else ""
        raise InputError(f"{name}={value!r} is not valid; use a number of at least {low:g}{limit}{other}")


def require_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Require one of the choices. An array is never one."""
    if getattr(value, "ndim", 0) or value not in list(choices):
        raise InputError(f"{name}={brief(value)} is not known; use one of {', '.join(map(repr, choices))}")


class Within(NamedTuple):
    """The values that a setting may have, from `low` and below `high`."""

    low: float
    high: float = math.inf


NonNegative = Annotated[float, Within(0)]
Positive = Annotated[float, Within(1e-6)]
Share = Annotated[float, Within(0, 1)]
Count = Annotated[int, Within(1)]
Whole = Annotated[int, Within(0)]


def require_fields(settings: Any) -> None:
    """Check each field of a dataclass whose type is a `Literal`, a bool, or a number `Within` limits."""
    for field in dataclasses.fields(settings):
        value = vars(settings)[field.name]
        if value is not field.default:
            _require_annotated(field.name, value, field.type)


def _require_annotated(name: str, value: Any, annotation: Any) -> None:
    """Check a value against the first type of its annotation, which may also allow None."""
    is_union = get_origin(annotation) in (Union, UnionType)
    kind, *alternatives = get_args(annotation) if is_union else [annotation]
    is_optional = alternatives == [NoneType]
    if value is None and is_optional:
        return
    is_choice = kind is bool or get_origin(kind) is Literal
    if is_choice and (is_optional or not alternatives):
        choices: tuple = (True, False) if kind is bool else get_args(kind)
        require_choice(name, value, (None, *choices) if is_optional else choices)
    match get_args(kind):
        case (number, Within(low, high)) if number is int:
            require_count(name, value, int(low), int(min(high - 1, _LARGEST_INT64)))
        case (_, Within(low, high)):
            require_range(name, value, low, high)


def optional(module: str, extra: str) -> Any:
    """Import a library that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f'this needs {module.split(".")[0]}; install it with pip install ".[{extra}]"') from error
