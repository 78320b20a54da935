"""Terms of Z, such as `s(age, 4)` or `sex:age`: what they are, how they are written, and the features that they give.

A `Term` only describes a function of Z. `Covariates` fixes its knots and levels from the training rows. The result is
a `Terms`, the step of a transform that a fitted model holds, traces and saves.
"""

import itertools
import keyword
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from flax import struct
from jaxtyping import Float, Int

from jaxcca._core.arrays import is_traced, namespace, to_host
from jaxcca._core.blocks import dense, row_chunks
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Dense, Matrix, Vector
from jaxcca.data.tables.schema import Schema
from jaxcca.linalg import Affine
from jaxcca.stats.covariances import inverse_sqrt, nonzero
from jaxcca.stats.whitening import white_axes
from jaxcca.transforms.scaling import MAX_RANGE, standardize_all
from jaxcca.transforms.transform import Transform, step_of

# The search and the checks work in NumPy.
Column = Float[np.ndarray, " rows"]
Columns = Float[np.ndarray, "rows columns"]
Basis = Float[np.ndarray, "rows rank"]  # orthonormal columns that span a constant and the features of Z so far
Units = Int[np.ndarray, " rows"]  # numbers from 0. Rows that share one depend on each other, as a subject's do

# A function counts if its sum of squares is over this, once the earlier ones are removed. A product must be worth a
# row, or it would go wild on new ones. So a level with too few rows for a slope of its own has the common one.
_NULL_ALONE = 1e-6
_NULL_IN_PRODUCT = 1.0
_STEP_WIDTH = 1e-3  # standard deviations. A step is a steep ramp, which ends within this distance of its place
_CHUNK_ROWS = 8192  # whose functions are in memory at once
_BYTES_AN_ENTRY = 40  # five float64 copies of a chunk's functions, and of their Gram matrix
_LONGEST_LIST = 8  # columns that a formula names one by one. More are written as a dot


class Part(NamedTuple):
    """A function of one of Z's columns, or of a weighted sum of some.

    Attributes:
        kind: "plain" is the column as it is. "s" is a spline that stays level past its ends, and "ns" one that runs on
            in a straight line. "step" is 0 up to a value and 1 after it. "C" is an indicator for each value.
        columns: Their positions among the user's columns.
        size: A spline's degrees of freedom, or the value that a step comes after.
        weights: The weight of each column in the sum.
    """

    kind: Literal["plain", "s", "ns", "step", "C"]
    columns: tuple[int, ...]
    size: float = 0
    weights: tuple[float, ...] = (1.0,)

    @property
    def is_sum(self) -> bool:
        return len(self.columns) > 1


Term = tuple[Part, ...]  # the product of its parts


def is_linear(term: Term) -> bool:
    """Return whether the term is one of Z's columns as it is."""
    return len(term) == 1 and term[0].kind == "plain"


def null_squares(term: Term) -> float:
    """Return the sum of squares up to which a function of the term counts as adding nothing."""
    return _NULL_IN_PRODUCT if len(term) > 1 else _NULL_ALONE


def with_margins(term: Term) -> list[Term]:
    """Return what `a * b` stands for: a, b and a:b."""
    return [parts for size in range(1, len(term) + 1) for parts in itertools.combinations(term, size)]


def column_names(schema: Schema) -> list[str]:
    """Return the names of Z's columns. A column goes by its position if a formula cannot hold its name."""
    names = schema.columns or [""] * len(schema.spans)
    return [name if re.fullmatch(r"[^`\\]+", name) else f"column {j}" for j, name in enumerate(names, 1)]


def quoted(name: str) -> str:
    """Return a column's name as a formula has it, in backticks unless it is a plain word."""
    is_word = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return name if is_word else f"`{name}`"


def write_term(term: Term, schema: Schema) -> str:
    """Return the term as text that `formula.parse` reads back."""
    names = column_names(schema)
    return ":".join(_write_part(part, names) for part in term)


def _write_part(part: Part, names: Sequence[str]) -> str:
    """Return one factor of a term as a formula spells it, such as "s(age, 4)"."""
    argument = quoted(names[part.columns[0]])
    if part.weights != (1.0,):
        summands = zip(part.weights, part.columns, strict=True)
        argument = " + ".join(f"{weight!r}*{quoted(names[column])}" for weight, column in summands)
        argument = argument.replace("+ -", "- ")
    if part.kind == "plain":
        return argument
    if part.kind == "C":
        return f"C({argument})"
    if part.kind == "step":
        return f"step({argument}, {part.size!r})"
    return f"s({argument}, {part.size:.0f})"


def write_formula(added: Sequence[str], schema: Schema) -> str:
    """Return the formula that has every column of Z, and the terms that were `added` to them."""
    names = column_names(schema)
    columns = [quoted(name) for name in names] if len(names) <= _LONGEST_LIST else ["."]
    return " + ".join([*columns, *added])


@struct.dataclass
class Spline:
    """A function for each knot, which is 1 there and 0 at the other knots.

    Attributes:
        knots: In ascending order.
        bends: Knots × functions, the second derivatives of natural cubic splines. If it is None, the functions are
            straight between the knots, and level past them.
        runs_on: Whether a cubic spline goes on in a straight line past its ends. Otherwise it stays level.
    """

    knots: Vector
    bends: Dense | None = None
    runs_on: bool = struct.field(pytree_node=False, default=True)

    @classmethod
    def at_quantiles(cls, x: Column, dof: int, runs_on: bool = False) -> "Spline":
        """Return a natural cubic spline, as R's ns(x, df) does. A column with few values gets a knot at each."""
        knots = np.unique(x)
        if len(knots) > dof + 1:
            knots = np.unique(np.quantile(x, np.linspace(0, 1, dof + 1)))
        if len(knots) == 1:
            return cls(knots + np.array([0.0, 1.0]))
        # The slopes must agree at each inner knot (Green and Silverman 1994, theorem 2.1).
        gaps = np.diff(knots)
        slopes = np.diff(np.eye(len(knots)), axis=0) / gaps[:, None]
        coupling = np.diag(gaps[:-1] + gaps[1:]) / 3
        if len(knots) > 3:
            coupling += (np.diag(gaps[1:-1], 1) + np.diag(gaps[1:-1], -1)) / 6
        inner_bends = np.linalg.solve(coupling, np.diff(slopes, axis=0))
        return cls(knots, np.pad(inner_bends, ((1, 1), (0, 0))), runs_on)

    def __call__(self, x: Vector) -> Dense:
        """Return the functions' values, as rows × knots."""
        xp = namespace(self, x)
        knots = xp.asarray(self.knots)
        # This numbers the knot to the left of each value. Under JAX, comparisons need no loop.
        left = np.searchsorted(knots[1:-1], x) if xp is np else (x[:, None] > knots[1:-1]).sum(1)
        gap = (knots[left + 1] - knots[left])[:, None]
        along = (x - knots[left])[:, None] / gap
        t = along.clip(0, 1)
        if self.bends is None or not self.runs_on:
            along = t
        identity = xp.eye(len(knots), dtype=x.dtype)
        line = (1 - along) * identity[left] + along * identity[left + 1]
        if self.bends is None:
            return line
        # The bend at either end of the interval adds this much. Past the last knot its slope carries on.
        beyond = along - t
        of_left = (1 - t) ** 3 - (1 - t) + beyond * (1 - 3 * (1 - t) ** 2)
        of_right = t**3 - t + beyond * (3 * t**2 - 1)
        bends = xp.asarray(self.bends)
        return line + bends[left] * (of_left * gap**2 / 6) + bends[left + 1] * (of_right * gap**2 / 6)


@struct.dataclass
class Levels:
    """An indicator for each of a column's standardised `values`. The `codes` are those values in Z's own units."""

    values: Vector
    codes: Vector

    def __call__(self, x: Vector) -> Dense:
        xp = namespace(self, x)
        tolerance = xp.min(xp.diff(self.values), initial=1.0) / 4  # standardising has rounded the values
        return (abs(x[:, None] - self.values) < tolerance).astype(x.dtype)


@struct.dataclass
class Factor:
    """A fitted `Part`. It gives the `spline`'s functions of z @ `weights` + `offset`, or else those columns alone."""

    weights: Dense
    offset: Vector
    spline: Spline | Levels | None = None

    def __call__(self, z: Dense) -> Matrix:
        x = z @ self.weights + self.offset
        return x if self.spline is None else self.spline(x[:, 0])


def products(factors: Iterable[Matrix]) -> Matrix:
    """Return every product of one column from each matrix. Those are a term's functions, given those of its parts."""
    result, *others = factors
    for other in others:
        result = (result[:, :, None] * other[:, None]).reshape(len(result), -1)
    return result


def _functions(term: tuple[Factor, ...], z: Dense) -> Matrix:
    return products(factor(z) for factor in term)


@struct.dataclass
class Terms:
    """The map from the standardised Z to its features: some of its columns, and then combinations of its terms.

    Attributes:
        kept: The columns that pass through as they are.
        terms: The factors of each other term.
        values: For each term, its functions × the features that they add to.
        mean: It is subtracted from those features.
        names: The terms as text, if a search found them.
    """

    kept: tuple[int, ...] = struct.field(pytree_node=False)
    terms: tuple[tuple[Factor, ...], ...]
    values: tuple[Dense, ...]
    mean: Vector
    names: tuple[str, ...] = struct.field(pytree_node=False, default=())

    @property
    def factors(self) -> list[Factor]:
        return [factor for term in self.terms for factor in term]

    def __call__(self, z: Dense) -> Dense:
        if namespace(self, z) is not np:
            return self._features(z)
        return np.vstack([self._features(z[start : start + _CHUNK_ROWS]) for start in range(0, len(z), _CHUNK_ROWS)])

    def _features(self, z: Dense) -> Dense:
        """Return the kept columns of Z, followed by the centred features of the terms."""
        linear = z[:, np.array(self.kept, int)]
        if not self.terms:
            return linear
        added = sum(_functions(term, z) @ values for term, values in zip(self.terms, self.values, strict=True))
        return namespace(self, z).hstack([linear, added - self.mean])


def terms_of(*transforms: Transform | None) -> Iterator[tuple[Affine, Terms]]:
    """Yield the scaling and the terms, on the host, of each transform of Z that has terms."""
    for transform in transforms:
        scaling = step_of(transform, Affine)
        terms = step_of(transform, Terms)
        if scaling and terms:
            yield to_host((scaling, terms))


def used_columns(transform: Transform | None, width: int) -> np.ndarray:
    """Return a mask of the columns of Z's matrix that the model regresses on. Stated terms may leave some out."""
    terms = step_of(transform, Terms)
    if terms is None or is_traced(terms):
        return np.ones(width, bool)
    is_used = np.isin(np.arange(width), terms.kept)
    for factor in terms.factors:
        is_used |= np.asarray(factor.weights).any(1)
    return is_used


def codes_of(factors: Iterable[Factor]) -> Float[np.ndarray, "codes 2"] | None:
    """Return the column and the value of each number in Z that some factor takes for a label."""
    by_column = {}
    for factor in factors:
        if isinstance(factor.spline, Levels):
            by_column[int(np.abs(factor.weights).argmax())] = factor.spline.codes
    if not by_column:
        return None
    return np.array([(column, code) for column, codes in by_column.items() for code in codes], float)


class Covariates:
    """Z's rows on the host, from which any term gets its knots and levels.

    Attributes:
        z: The matrix, in which a column of labels has an indicator for each level.
        spans: The columns of the matrix for each of the user's columns.
        scaling: The transform that standardises the matrix.
    """

    def __init__(self, given: Matrix, schema: Schema, weights: Vector | None = None) -> None:
        self.z = np.asarray(dense(to_host(given)))
        self.schema = schema
        self.spans = schema.spans
        self.scaling = standardize_all(self.z, to_host(weights), MAX_RANGE)

    def is_label(self, column: int) -> bool:
        return bool(self.schema.levels and self.schema.levels[column])

    def positions(self, columns: Iterable[int]) -> list[int]:
        """Return the places in the matrix of some of the user's columns of numbers."""
        return [self.spans[column].start for column in columns]

    @property
    def linear(self) -> list[Term]:
        """A term for each column as it is."""
        return [(Part("plain", (column,)),) for column in range(len(self.spans))]

    def values(self, part: Part) -> Column:
        """Return the part's column or sum, in Z's own units."""
        return self.z[:, self.positions(part.columns)] @ np.array(part.weights)

    def factor(self, part: Part, is_centred: bool = True) -> Factor:
        """Return the part as a function of the standardised Z. Only a plain number can be left uncentred."""
        mean, scale, _ = self.scaling.steps[0]
        deviation = np.where(scale > 0, 1 / nonzero(scale), 0)
        if self.is_label(part.columns[0]):
            # Undo the scaling, since an indicator must be exactly 0 for other levels, and for a new one.
            span = self.spans[part.columns[0]]
            selector = np.eye(len(mean), len(span), -span.start)
            return Factor(selector * deviation[:, None], mean[span])

        raw_weights = np.zeros(len(mean))
        raw_weights[self.positions(part.columns)] = part.weights
        values = self.values(part)
        centre = mean @ raw_weights
        spread = nonzero(values.std())
        weights = (raw_weights * deviation / spread)[:, None]
        if part.kind == "plain":
            offset = 0.0 if is_centred else centre / spread
            return Factor(weights, np.array([offset]))
        if part.kind == "C":
            codes = np.unique(values)
            return Factor(weights, np.zeros(1), Levels((codes - centre) / spread, codes))
        standardized = (values - centre) / spread
        if part.kind == "step":
            # The ramp is the middle third of a gap that holds no row, so that rounding carries no row across it.
            place = (part.size - centre) / spread
            gap = np.min(standardized[values > part.size] - place, initial=_STEP_WIDTH)
            return Factor(weights, np.zeros(1), Spline(place + gap * np.array([1 / 3, 2 / 3])))
        spline = Spline.at_quantiles(standardized, int(part.size), runs_on=part.kind == "ns")
        return Factor(weights, np.zeros(1), spline)

    def features(self, terms: Sequence[Term]) -> Transform:
        """Return the map from Z to the columns that the terms name as they are, and then to what the others add."""

        def complexity(term: Term) -> tuple[int, int]:
            return sum(part.kind != "plain" for part in term), len(term)

        # Lines go first, so that a curve adds only what they lack, and they alone run on past the training rows.
        terms = sorted(dict.fromkeys(terms), key=complexity)
        named = {frozenset(term) for term in terms}
        kept: list[int] = []
        fitted_terms = []
        for term in terms:
            if is_linear(term):
                kept += self.spans[term[0].columns[0]]
            else:
                # Centring a number changes a product only by the term that lacks that number, so that must be named.
                factors = [self.factor(part, is_centred=frozenset(term) - {part} in named) for part in term]
                fitted_terms.append(tuple(factors))
        kept.sort()
        nulls = [null_squares(term) for term in terms if not is_linear(term)]
        values = self._new_features(kept, fitted_terms, nulls) if fitted_terms else ()
        return self.scaling.then(Terms(tuple(kept), tuple(fitted_terms), values, np.zeros(1)))

    def features_with(self, added: Sequence[Term]) -> tuple[Affine, Terms]:
        """Return the two steps of `features` for every column and the terms that a search `added`, with their names."""
        scaling, terms = self.features([*self.linear, *added]).steps
        return scaling, terms.replace(names=tuple(write_term(term, self.schema) for term in added))

    def _new_features(
        self, kept: list[int], terms: Sequence[tuple[Factor, ...]], nulls: list[float]
    ) -> tuple[np.ndarray, ...]:
        """Return `Terms.values`, which turn each term's functions into the features that earlier terms lack.

        This is Gram-Schmidt by blocks. The first block is a constant and the `kept` columns, and each term is another.
        A function of Z is held as its weights on the functions of all the blocks.
        """
        gram, edges = self._gram(kept, terms)
        basis = np.zeros((len(gram), 0))  # orthonormal over the rows
        features = []
        for block, null in zip(np.hsplit(np.eye(len(gram)), edges), [_NULL_ALONE, *nulls], strict=True):
            residuals = block - basis @ (basis.T @ gram @ block)
            residual_gram = residuals.T @ gram @ residuals
            block_gram = block.T @ gram @ block
            # Keep the features clear of the earlier functions that the term can mimic. Then a line stays the common
            # one, for a new level and past the ends of a curve.
            weights = np.linalg.solve(block_gram + null * np.eye(len(block_gram)), white_axes(residual_gram, null))
            weights = np.linalg.qr(weights)[0]
            weights = weights @ white_axes(weights.T @ residual_gram @ weights, 0.0)
            basis = np.hstack([basis, residuals @ weights])
            mean_squares = (weights * (block_gram @ weights)).sum(0) / len(self.z)
            features.append(block @ weights * inverse_sqrt(mean_squares))
        return tuple(np.vsplit(np.hstack(features[1:]), edges)[1:])

    def _gram(self, kept: list[int], terms: Sequence[tuple[Factor, ...]]) -> tuple[np.ndarray, np.ndarray]:
        """Return the Gram matrix of a constant, the `kept` columns and the terms' functions; and each term's start."""
        first_row = self.scaling(self.z[:1])
        widths = [1 + len(kept)]
        for term in terms:
            widths.append(math.prod(factor(first_row).shape[1] for factor in term))
        width = sum(widths)
        needed = _BYTES_AN_ENTRY * width * (width + _CHUNK_ROWS)
        require_memory(needed, f"the {width:,} functions of Z", "use fewer terms")
        gram = np.zeros((width, width))
        for rows in row_chunks(self.z):
            z = self.scaling(self.z[rows])
            functions = np.hstack([np.ones((len(z), 1)), z[:, kept], *(_functions(term, z) for term in terms)])
            gram += functions.T @ functions
        return gram, np.cumsum(widths)[:-1]
