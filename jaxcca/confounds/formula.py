"""The terms of Z that the user states, by `terms=` or `splines=`. A formula is parsed, and never evaluated.

Formulaic splits the text into terms and factors. Each factor that is a call is then matched against the few known
functions, since formulaic's own evaluator would run it as Python.
"""

import ast
import itertools
import math
import re
from collections.abc import Iterator, Sequence

from jaxcca._core.errors import InputError, brief
from jaxcca.confounds.terms import Covariates, Part, Term, column_names, quoted
from jaxcca.data.tables.schema import Schema
from jaxcca.transforms.transform import Transform

_MOST_DOF = 100  # of a spline. More is surely a slip
_MOST_CROSSED = 10  # uses of * in one product. Each doubles the number of terms that it expands to
_NAMES_SHOWN = 10  # columns that an error lists
_QUOTED = re.compile(r"`([^`]*)`")
_CALL = re.compile(r"\w\([^()]*\)")
_OUTER_PLUS = re.compile(r"\+(?![^()]*\))")  # one that is not in brackets
_PLACEHOLDER = "_quoted_"  # with a number, it stands for a name in backticks, which Python's parser cannot read
_FORMS = "write columns, s(age), s(age, 4), step(age, 65) or C(site), joined by +, * or :; put odd names in `backticks`"


def stated_features(covariates: Covariates, terms: str | None, splines: Sequence[str | int], dof: int) -> Transform:
    """Return the map from Z to the features that the user asked for.

    Those are the `terms`, if there are any. Otherwise they are all the columns, and a curve of each that `splines`
    names.
    """
    if terms is not None:
        return covariates.features(parse(terms, covariates.schema, dof))
    columns = sorted(set(spline_columns(splines, covariates.schema)))
    curves = [(Part("ns", (column,), dof),) for column in columns]  # natural splines, as R's ns() makes
    return covariates.features([*covariates.linear, *curves])


def spline_columns(splines: Sequence[str | int], schema: Schema) -> list[int]:
    """Return the positions, among the user's columns, of those that the setting `splines` names."""
    starts = [span.start for span in schema.spans]
    return [starts.index(schema.position(name, "splines")) for name in splines]


def parse(text: str, schema: Schema, dof: int) -> list[Term]:
    """Read a formula such as "s(age) + sex*age + site". A spline has `dof` degrees of freedom unless it says."""
    from formulaic import Formula, SimpleFormula  # slow to import
    from formulaic.errors import FormulaicError
    from formulaic.parser.types import Factor

    operators = _CALL.sub("x", _QUOTED.sub("x", text))
    has_power = "^" in operators or "**" in operators
    # A plus in a product's brackets may separate two short products, so each excuses one star.
    n_crossed = max(product.count("*") - product.count("+") for product in _OUTER_PLUS.split(operators))
    if has_power or n_crossed > _MOST_CROSSED:
        raise InputError(f"terms={brief(text)} has a power or too many products; for a curve write s(age)")

    def read(factor: Factor) -> Part:
        if factor.eval_method.name == "LOOKUP":
            return Part("plain", (_column(factor.expr, schema),))
        return _read_call(factor.expr, schema, dof)

    try:
        formula = Formula(text, _context={"__formulaic_variables_available__": column_names(schema)})
        if not isinstance(formula, SimpleFormula):
            raise SyntaxError("it has two sides")
        terms = [tuple(map(read, term.factors)) for term in formula if str(term) != "1"]
    except InputError:
        raise
    except (FormulaicError, SyntaxError, ValueError, OverflowError, RecursionError) as error:
        raise InputError(f"terms={brief(text)} cannot be read; {_FORMS}") from error
    if not terms:
        raise InputError(f"terms={brief(text)} names no column of Z; name one, or use a model that is not partial")
    return terms


def _read_call(text: str, schema: Schema, dof: int) -> Part:
    """Read a factor such as "s(age, 4)". Raise `SyntaxError` if it is no known function of columns."""
    numbers = itertools.count()
    python = _QUOTED.sub(lambda _: f"{_PLACEHOLDER}{next(numbers)}", text)
    match ast.parse(python, mode="eval").body:
        case ast.Call(ast.Name("s"), [argument], []):
            part = Part("s", (), dof)
        case ast.Call(ast.Name("s"), [argument, size], []):
            part = Part("s", (), _number(size))
        case ast.Call(ast.Name("s"), [argument], [ast.keyword("df", size)]):
            part = Part("s", (), _number(size))
        case ast.Call(ast.Name("step"), [argument, place], []):
            part = Part("step", (), _number(place))
        case ast.Call(ast.Name("C"), [ast.Name() | ast.Attribute() as argument], []):
            part = Part("C", ())
        case _:
            raise SyntaxError("this is no known function")

    summands = [(_column(name, schema), weight) for name, weight in _summands(argument, 1.0, _QUOTED.findall(text))]
    columns, weights = zip(*summands, strict=True)
    has_bad_dof = part.kind == "s" and part.size not in range(1, _MOST_DOF + 1)
    if has_bad_dof or len(set(columns)) < len(columns):
        raise InputError(f"terms has {brief(text)}; name a column once, with 1 to {_MOST_DOF} degrees of freedom")
    if schema.levels and any(schema.levels[column] for column in columns):
        if part.kind != "C":
            raise InputError(f"terms has {brief(text)}, of a column of labels; name that column as it is")
        return Part("plain", columns)  # labels have their indicators already
    return part._replace(columns=columns, weights=weights)


def _summands(node: ast.expr, weight: float, quoted_names: Sequence[str]) -> Iterator[tuple[str, float]]:
    """Yield the name and the weight of each column in a sum such as `0.5*a - b`, which is multiplied by `weight`."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
            sign = 1 if isinstance(operator, ast.Add) else -1
            yield from _summands(left, weight, quoted_names)
            yield from _summands(right, sign * weight, quoted_names)
        case ast.BinOp(left, ast.Mult(), right):
            yield from _summands(right, weight * _number(left), quoted_names)
        case ast.Name(name) if name.startswith(_PLACEHOLDER):
            yield quoted_names[int(name.removeprefix(_PLACEHOLDER))], weight
        case ast.Name() | ast.Attribute():
            yield ast.unparse(node), weight
        case _:
            raise SyntaxError("this is no column or sum of columns")


def _number(node: ast.expr) -> float:
    """Return the value of a literal. Raise `SyntaxError` or `ValueError` unless it is a finite number."""
    value = ast.literal_eval(node)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise SyntaxError("this is no number")
    return float(value)


def _column(name: str, schema: Schema) -> int:
    """Return the position of a column that is named by its heading, or else as "column 1"."""
    headings = column_names(schema)
    numbered = column_names(schema._replace(columns=None))
    for names in (headings, numbered):
        if name in names:
            return names.index(name)
    known = ", ".join(map(quoted, headings[:_NAMES_SHOWN]))
    raise InputError(f"terms names {name!r}, which is not a column of Z; use some of {known}")
