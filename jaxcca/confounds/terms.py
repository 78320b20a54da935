"""Terms of Z, such as `s(age, 4)` or `sex:age`, and the features that they stand for."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from jaxcca._core.arrays import to_host
from jaxcca._core.memory import require_memory
from jaxcca._core.types import Matrix
from jaxcca.confounds.splines import Factor, Levels, Spline, Terms, design
from jaxcca.data.schema import Schema
from jaxcca.stats.affine import dense, row_chunks
from jaxcca.stats.sums import inverse_sqrt, nonzero
from jaxcca.transforms.scaling import MAX_RANGE, standardize_all
from jaxcca.transforms.transform import Transform

# A function counts if its sum of squares is over this, once the earlier ones are removed. A product must be worth a
# row, or it would go wild on new ones. So a level with too few rows for a slope of its own has the common one.
_LEAST_ALONE, _LEAST_IN_PRODUCT = 1e-6, 1.0


class Part(NamedTuple):
    """A function of one of Z's columns, or of a weighted sum of some.

    Attributes:
        kind: The column as it is; a spline "s" that is level past its ends, or "ns" that runs on; a "step"; or "C",
            an indicator for each value.
        columns: Their positions among the user's.
        size: A spline's degrees of freedom, or the value that a step comes after.
    """

    kind: Literal["plain", "s", "ns", "step", "C"]
    columns: tuple[int, ...]
    size: float = 0
    weights: tuple[float, ...] = (1.0,)


Term = tuple[Part, ...]  # their product


def least_squares_of(term: Term) -> float:
    return _LEAST_IN_PRODUCT if len(term) > 1 else _LEAST_ALONE


def with_margins(term: Term) -> list[Term]:
    """Return what `a * b` stands for: a, b and a:b."""
    return [part for size in range(1, len(term) + 1) for part in itertools.combinations(term, size)]


class Covariates:
    """Z's rows on the host. They fix the knots and levels of any term."""

    def __init__(self, given: Matrix, schema: Schema, weights: np.ndarray | None = None) -> None:
        self.z, self.schema, self.spans = dense(to_host(given)), schema, schema.spans
        self.scaling = standardize_all(self.z, to_host(weights), MAX_RANGE)

    def is_label(self, column: int) -> bool:
        return bool(self.schema.levels and self.schema.levels[column])

    @property
    def linear(self) -> list[Term]:
        """A term for each column."""
        return [(Part("plain", (column,)),) for column in range(len(self.spans))]

    def values(self, part: Part) -> np.ndarray:
        """Return the column or the sum, in Z's own units."""
        return self.z[:, [self.spans[column].start for column in part.columns]] @ np.array(part.weights)

    def factor(self, part: Part, is_centred: bool = True) -> Factor:
        """Return the part as a function of the standardised Z."""
        mean, scale, _ = self.scaling.steps[0]
        deviation = (scale > 0) / nonzero(scale)
        if self.is_label(part.columns[0]):  # the indicators must be exactly 0 for other levels, and for a new one
            span = self.spans[part.columns[0]]
            return Factor(np.eye(len(mean), len(span), -span.start) * deviation[:, None], mean[span])
        weights = np.zeros(len(mean))
        weights[[self.spans[column].start for column in part.columns]] = part.weights
        values, centre = self.values(part), mean @ weights
        spread = nonzero(values.std())
        x, weights = (values - centre) / spread, (weights * deviation / spread)[:, None]
        if part.kind == "plain":
            return Factor(weights, np.array([0.0 if is_centred else centre / spread]))
        if part.kind == "C":
            codes = np.unique(values)
            return Factor(weights, np.zeros(1), Levels((codes - centre) / spread, codes))
        if part.kind == "step":
            place = (part.size - centre) / spread
            gap = np.min(x[values > part.size] - place, initial=1e-3)  # rounding must not carry a row across
            return Factor(weights, np.zeros(1), Spline(place + gap * np.array([1 / 3, 2 / 3])))
        spline = Spline.at_quantiles(x, int(part.size), runs_on=part.kind == "ns")
        return Factor(weights, np.zeros(1), spline)

    def features(self, terms: Sequence[Term]) -> Transform:
        """Return the map from Z to the columns that the terms name as they are, and then to what the others add."""
        # Lines go first, so that a curve adds only what they lack, and they alone run on past the training rows.
        terms = sorted(dict.fromkeys(terms), key=lambda term: (sum(part.kind != "plain" for part in term), len(term)))
        are_linear = [len(term) == 1 and term[0].kind == "plain" for term in terms]
        kept = sorted(j for (part,) in itertools.compress(terms, are_linear) for j in self.spans[part.columns[0]])
        others = [term for term, is_linear in zip(terms, are_linear, strict=True) if not is_linear]
        named = set(map(frozenset, terms))
        # Centring a number changes a product only by the term that lacks that number.
        factors = tuple(tuple(self.factor(part, frozenset(term) - {part} in named) for part in term) for term in others)
        values = self._new_functions(kept, factors, list(map(least_squares_of, others))) if others else ()
        return self.scaling.then(Terms(tuple(kept), factors, values, np.zeros(1)))

    def _new_functions(
        self, kept: list[int], terms: Sequence[tuple[Factor, ...]], limits: list[float]
    ) -> tuple[np.ndarray, ...]:
        """For each term, return the weights that turn its functions into the features that earlier terms lack."""
        first = self.scaling(self.z[:1])
        widths = [1 + len(kept), *(np.prod([factor(first).shape[1] for factor in term]) for term in terms)]
        require_memory(
            40 * sum(widths) * (sum(widths) + 8192), f"the {sum(widths):,} functions of Z", "use fewer terms"
        )
        gram = np.zeros((sum(widths),) * 2)
        for rows in row_chunks(self.z):
            z = self.scaling(self.z[rows])
            functions = np.hstack([np.ones((len(z), 1)), z[:, kept], *(design(term, z) for term in terms)])
            gram += functions.T @ functions

        basis, each = np.zeros((len(gram), 0)), []  # as weights on all the functions, and orthonormal over the rows
        for own, limit in zip(
            np.hsplit(np.eye(len(gram)), np.cumsum(widths)[:-1]), [_LEAST_ALONE, *limits], strict=True
        ):
            rest = own - basis @ (basis.T @ gram @ own)
            values, vectors = np.linalg.eigh(rest.T @ gram @ rest)
            weights = vectors[:, values > limit]
            # Keep the features clear of the earlier functions that the term can mimic. Then a line stays the common
            # one, for a new level and past the ends of a curve.
            weights = np.linalg.solve(own.T @ gram @ own + limit * np.eye(len(weights)), weights)
            weights = np.linalg.qr(weights)[0]
            values, vectors = np.linalg.eigh(weights.T @ rest.T @ gram @ rest @ weights)
            weights = weights @ vectors * inverse_sqrt(values)
            basis = np.hstack([basis, rest @ weights])
            each.append(own @ weights * inverse_sqrt((own @ weights * (gram @ own @ weights)).sum(0) / len(self.z)))
        return tuple(np.vsplit(np.hstack(each[1:]), np.cumsum(widths)[:-1])[1:])
