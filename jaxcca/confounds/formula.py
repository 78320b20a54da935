"""Terms of Z as text, in both directions. The text is parsed, and never evaluated."""

import ast
import keyword
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxcca._core.errors import InputError, brief
from jaxcca.confounds.terms import Part, Term
from jaxcca.data.schema import Schema

_LONGEST_LIST = 8  # columns. More are written as a dot
_MOST_DOF, _MOST_CROSSED = 100, 10
_QUOTED, _CALL = re.compile(r"`([^`]*)`"), re.compile(r"\w\([^()]*\)")
_FORMS = "write columns, s(age), s(age, 4), step(age, 65) or C(site), joined by +, * or :; put odd names in `backticks`"


def parse(text: str, schema: Schema, dof: int) -> list[Term]:
    """Read a formula such as "s(age) + sex*age + site". A spline has `dof` degrees of freedom unless it says."""
    from formulaic import Formula, SimpleFormula  # slow to import
    from formulaic.errors import FormulaicError

    operators = _CALL.sub("x", _QUOTED.sub("x", text))
    if re.search(r"\^|\*\*", operators) or operators.count("*") > _MOST_CROSSED + operators.count("+"):
        raise InputError(f"terms={brief(text)} has a power or too many products; for a curve write s(age)")
    try:
        formula = Formula(text, _context={"__formulaic_variables_available__": _names(schema)})
        if not isinstance(formula, SimpleFormula):
            raise SyntaxError("it has two sides")
        products = [term.factors for term in formula if str(term) != "1"]
        terms = [tuple(_part(factor, schema, dof) for factor in factors) for factors in products]
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, RecursionError) as error:
        raise InputError(f"terms={brief(text)} cannot be read; {_FORMS}") from error
    if not terms:
        raise InputError(f"terms={brief(text)} names no column of Z; name one, or use a model that is not partial")
    return terms


def _part(factor: Any, schema: Schema, dof: int) -> Part:
    if factor.eval_method.name == "LOOKUP":
        return Part("plain", (_column(factor.expr, schema),))
    quoted = _QUOTED.findall(factor.expr)
    numbers = iter(range(len(quoted)))
    call = ast.parse(_QUOTED.sub(lambda _: f"_quoted_{next(numbers)}", factor.expr), mode="eval").body

    def summands(node: ast.expr, weight: float) -> Iterator[tuple[int, float]]:
        match node:
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
                yield from summands(left, weight)
                yield from summands(right, weight if isinstance(operator, ast.Add) else -weight)
            case ast.BinOp(left, ast.Mult(), right):
                yield from summands(right, weight * _number(left))
            case ast.Name(name) if name.startswith("_quoted_"):
                yield _column(quoted[int(name.removeprefix("_quoted_"))], schema), weight
            case ast.Name() | ast.Attribute():
                yield _column(ast.unparse(node), schema), weight
            case _:
                raise SyntaxError("this is no column or sum of columns")

    match call:
        case ast.Call(ast.Name("s"), [x], []):
            part = Part("s", (), dof)
        case ast.Call(ast.Name("s"), [x, size], []) | ast.Call(ast.Name("s"), [x], [ast.keyword("df", size)]):
            part = Part("s", (), _number(size))
        case ast.Call(ast.Name("step"), [x, place], []):
            part = Part("step", (), _number(place))
        case ast.Call(ast.Name("C"), [ast.Name() | ast.Attribute() as x], []):
            part = Part("C", ())
        case _:
            raise SyntaxError("this is no known function")
    columns, weights = zip(*summands(x, 1.0), strict=True)
    if len(set(columns)) < len(columns) or (part.kind == "s" and part.size not in range(1, _MOST_DOF + 1)):
        raise InputError(
            f"terms has {brief(factor.expr)}; name a column once, with 1 to {_MOST_DOF} degrees of freedom"
        )
    if any(schema.levels and schema.levels[column] for column in columns):
        if part.kind != "C":
            raise InputError(f"terms has {brief(factor.expr)}, of a column of labels; name that column as it is")
        return Part("plain", columns)
    return part._replace(columns=columns, weights=weights)


def _number(node: ast.expr) -> float:
    if not isinstance(value := ast.literal_eval(node), int | float) or not math.isfinite(value):
        raise SyntaxError("this is no number")
    return float(value)


def _column(name: str, schema: Schema) -> int:
    for names in (_names(schema), _names(schema._replace(columns=None))):
        if name in names:
            return names.index(name)
    known = ", ".join(map(_quoted, _names(schema)[:10]))
    raise InputError(f"terms names {name!r}, which is not a column of Z; use some of {known}")


def _names(schema: Schema) -> list[str]:
    """A column goes by its position if a formula cannot hold its name."""
    names = schema.columns or [""] * len(schema.spans)
    return [name if re.fullmatch(r"[^`\\]+", name) else f"column {j}" for j, name in enumerate(names, 1)]


def _quoted(name: str) -> str:
    return name if name.isascii() and name.isidentifier() and not keyword.iskeyword(name) else f"`{name}`"


def written(term: Term, schema: Schema) -> str:
    names = _names(schema)

    def of_part(part: Part) -> str:
        x = _quoted(names[part.columns[0]])
        if part.weights != (1.0,):
            each = zip(part.weights, part.columns, strict=True)
            x = " + ".join(f"{weight!r}*{_quoted(names[column])}" for weight, column in each).replace("+ -", "- ")
        forms = {"plain": x, "C": f"C({x})", "step": f"step({x}, {part.size!r})"}
        return forms.get(part.kind, f"s({x}, {part.size:.0f})")

    return ":".join(map(of_part, term))


def with_every_column(added: Sequence[str], schema: Schema) -> str:
    """Return the whole formula, of which these terms were added to Z's columns."""
    names = _names(schema)
    return " + ".join([*(map(_quoted, names) if len(names) <= _LONGEST_LIST else "."), *added])
