"""What a linear regression on Z leaves in two views: curves, steps, interactions and the offsets of numbered levels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from jaxcca._core.types import Dense
from jaxcca._formulas.moments import nonzero
from jaxcca._inputs.schema import Schema
from jaxcca.transforms._scaling import standardize_all
from jaxcca.transforms._splines import Factor, Spline, Term, Terms, design
from jaxcca.transforms._transform import Transform

MOST_COLUMNS = 256  # a wider Z is seldom a table of confounds, and its pairs are too many

# The p-values for the first term and for later ones, among all their rivals; and for a finer form of a term.
_FIRST, _LATER, _REFINED = 0.01, 0.3, 0.02
_MOST_LEVELS, _MOST_FUNCTIONS, _MOST_TERMS, _FEW = 500, 800, 40, 6
_LEAST_ROWS = 1.0
_MOST_SUMS, _MOST_SUMMED = 3, 64  # weighted sums, and the columns in one


class Errors(NamedTuple):
    """How the rows' errors depart from being independent and alike."""

    evened: Callable[[np.ndarray], np.ndarray]  # a linear map of the rows that undoes most of it
    inflation: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the share of some scores that a basis explains


class _Variable(NamedTuple):
    """Z @ `weights`: a column of numbers, a label's indicators, or a sum whose weights were `fitted` to these rows."""

    name: str
    weights: np.ndarray
    values: np.ndarray  # the distinct ones, of a column or a sum
    is_whole: bool = False
    fitted: int = 0

    @property
    def can_bend(self) -> bool:
        return len(self.values) > 2


class _Candidate(NamedTuple):
    """Of some variables, by their numbers. A spline has `size` intervals."""

    kind: str
    variables: tuple[int, ...]
    size: float = 0


class CurveSearch:
    """A forward search. A term goes in whole, so that a test can count its degrees of freedom."""

    def __init__(self, given: np.ndarray, schema: Schema) -> None:
        self.scaling = standardize_all(given)
        self.z = self.scaling(given)
        self.chosen: dict[_Candidate, tuple[Term, np.ndarray]] = {}
        self.variables: list[_Variable] = []
        self._axes = np.zeros((given.shape[1], 0))  # which whiten the columns that a weighted sum may hold
        names = schema.columns or [f"column {j + 1}" for j in range(len(schema.spans))]
        for name, span in zip(names, schema.spans, strict=True):
            weights = np.eye(given.shape[1], len(span), -span.start)
            values = np.unique(self.z[:, span.start]) if len(span) == 1 else np.zeros(2)
            if len(values) > 1 and len(span) <= 64:
                self.variables.append(_Variable(name, weights, values, not (given[:, span.start] % 1).any()))

    @property
    def transform(self) -> Transform:
        """From Z to the functions that were added."""
        terms, picked = zip(*self.chosen.values(), strict=True)
        values = np.split(linalg.block_diag(*picked), np.cumsum(list(map(len, picked)))[:-1])
        return self.scaling.then(Terms((), terms, tuple(values), np.zeros(1)))

    @property
    def names(self) -> list[str]:
        each = (f"{term.kind} {' and '.join(self.variables[v].name for v in term.variables)}" for term in self.chosen)
        return list(dict.fromkeys(each))

    @property
    def spaces(self) -> list[np.ndarray]:
        """Z, and the variables of each leading term. Among many columns no row is near another in those that matter."""
        leading = list(dict.fromkeys(term.variables for term in self.chosen))[:4]
        return [self.z, *(self.z @ np.hstack([self.variables[v].weights for v in each]) for each in leading)]

    def extend(self, views: Sequence[np.ndarray], shared: np.ndarray, basis: np.ndarray, errors: Errors) -> bool:
        """Add the terms that predict `shared` scores, and some column of each of two `views`. Were there any?

        `basis` spans a constant and the features of Z so far.
        """
        self.errors, self.basis = errors, np.linalg.qr(errors.evened(basis))[0]
        self.most = min(0.6 * len(basis), basis.shape[1] + _MOST_FUNCTIONS)
        self._rests: dict[_Candidate, tuple[Term, np.ndarray, int]] = {}
        before, targets = len(self.chosen), errors.evened(np.hstack([shared, *views]))
        edges = np.cumsum([shared.shape[1], *(x.shape[1] for x in views)])[:-1]
        self._add_sums(shared)
        while len(self.chosen) < _MOST_TERMS:
            rest = self._less_basis(_unit(self._less_basis(targets)).clip(-4, 4))  # or an outlier would pick the terms
            candidates = [term for term in dict.fromkeys(self._candidates(_unit(rest))) if term not in self.chosen]
            gains = {term: self._gain(term, rest, edges, len(candidates)) for term in candidates}
            if not gains or max(gains.values()) == -np.inf:
                break
            best = max(gains, key=gains.__getitem__)
            self._add(self._turned(best, rest) if self._is_new_sum(best.variables[0]) else best)
        if len(self.chosen) == before:
            return False
        # What is too slight to find in either view still adds to their covariance, so go one step finer.
        for term in list(self.chosen)[before:]:
            is_curve = term.kind == "a curve of"
            finer = _Candidate("a curve of", term.variables, max(2 * term.size * is_curve, 4))
            has_room = 3 * (self.basis.shape[1] + finer.size) <= len(self.z)
            if (is_curve or term.kind == "a step in") and has_room and finer not in self.chosen:
                self._add(finer)
        return True

    def _less_basis(self, x: np.ndarray) -> np.ndarray:
        return x - self.basis @ (self.basis.T @ x)

    def _new_functions(self, candidate: _Candidate) -> tuple[Term, np.ndarray, np.ndarray]:
        """The term, what the basis leaves of its functions, and an orthonormal basis of that."""
        if candidate not in self._rests:
            self._rests[candidate] = (
                (term := self._term(candidate)),
                self.errors.evened(np.asarray(design(term, self.z))),
                0,
            )
        term, rest, done = self._rests[candidate]
        rest = rest - self.basis[:, done:] @ (self.basis[:, done:].T @ rest)
        self._rests[candidate] = term, rest, self.basis.shape[1]
        if any(factor.weights.shape[1] > 1 for factor in term):
            # A label's own curve keeps only what a few of its rows determine, or it would go wild on new rows.
            triangle, order = linalg.qr(rest, mode="r", pivoting=True)
            rest = rest * np.isin(np.arange(rest.shape[1]), order[: (triangle.diagonal() ** 2 > _LEAST_ROWS).sum()])
        values, vectors = np.linalg.eigh(rest.T @ rest)
        return term, rest, rest @ (vectors[:, values > 1e-3] / np.sqrt(values[values > 1e-3]))

    def _add(self, candidate: _Candidate) -> None:
        term, rest, new = self._new_functions(candidate)
        picked = linalg.qr(new.T @ rest, mode="r", pivoting=True)[1][: new.shape[1]] if new.size else []
        self.chosen[candidate] = term, np.eye(rest.shape[1])[:, picked]
        self.basis = np.hstack([self.basis, new])

    def _gain(self, candidate: _Candidate, rest: np.ndarray, edges: np.ndarray, rivals: int) -> float:
        """By the Bayesian information criterion, or -∞ if F tests say that it could be chance."""
        new = self._new_functions(candidate)[2]
        if not new.size or self.basis.shape[1] + new.shape[1] > self.most:
            return -np.inf
        is_refinement = any(set(candidate.variables) <= set(term.variables) for term in self.chosen)
        dof = new.shape[1] + (not is_refinement) * 2 * sum(self.variables[v].fitted for v in candidate.variables)
        free = max(len(new) - self.basis.shape[1] - dof, 1)
        share = (np.square(new.T @ rest).sum(0) / nonzero(np.square(rest).sum(0))).clip(max=1 - 1e-12)
        share /= self.errors.inflation(new, rest)
        p = special.fdtrc(dof, free, share / (1 - share) * free / dof)
        p *= 50 if candidate.kind == "a step in" else 1  # it was the best of many places
        least = p.min() * len(p)
        if self.chosen:  # Z is known not to be linear, so less proof will do
            passes = least < _REFINED if is_refinement else least * rivals < _LATER
        else:
            passes = least * rivals < _FIRST and sorted(view.min() for view in np.split(p, edges)[1:])[1] < _REFINED
        return -free * np.log1p(-share.max()) - dof * np.log(len(new)) if passes else -np.inf

    def _term(self, candidate: _Candidate) -> Term:
        def factor(variable: _Variable) -> Factor:
            if variable.weights.shape[1] > 1:  # its indicators, which must be exactly 0 for other levels
                weights = variable.weights / nonzero(self.scaling.steps[0].weights)[:, None]
                return Factor(weights, -(self.scaling(np.zeros((1, len(weights)))) @ weights)[0])
            if not variable.can_bend or (len(candidate.variables) > 1 and candidate.size == 1):
                return Factor(variable.weights, np.zeros(variable.weights.shape[1]))
            if candidate.kind == "a step in":
                spline = Spline(variable.values[int(candidate.size) :][:2])
            elif candidate.kind == "offsets for the levels of":
                spline = Spline(variable.values)
            else:
                spline = Spline.at_quantiles((self.z @ variable.weights)[:, 0], int(candidate.size), cubic=True)
            return Factor(variable.weights, np.zeros(1), spline if len(spline.knots) > 1 else None)

        return tuple(factor(self.variables[v]) for v in candidate.variables)

    def _candidates(self, rest: np.ndarray) -> Iterator[_Candidate]:
        """Of many variables, those that a rough look ranks first. Finer ones come once a variable has been chosen."""
        used, size = {v for term in self.chosen for v in term.variables}, len(rest)
        curved = [v for v, variable in enumerate(self.variables) if variable.can_bend]
        if sum(bool(self.variables[v].fitted) for v in used) >= _MOST_SUMS:
            curved = [v for v in curved if not self._is_new_sum(v)]
        if len(curved) > _FEW:
            curved = sorted(curved, key=lambda v: (v not in used, -self._between_bins(v, rest)))[: len(used) + _FEW]
        for v in curved:
            variable = self.variables[v]
            sizes: tuple[int, ...] = (2, 4, 8, 16, 32, 64) if v in used else (2, 4, 16)
            yield from (_Candidate("a curve of", (v,), n) for n in sizes if n < min(len(variable.values) - 1, size / 5))
            if len(variable.values) <= (min(size / 2, _MOST_LEVELS) if variable.is_whole else min(size / 4, 64)):
                yield _Candidate("offsets for the levels of", (v,))
            yield _Candidate("a step in", (v,), self._best_step(variable, rest))
        for pair in self._pairs(rest, sorted(used) or curved[:2]):
            bends = sum(self.variables[v].can_bend for v in pair)
            sizes = (1,) if not bends else (1, 2, 4, 8, 16)[: 6 - bends] if set(pair) & used else (1, 3)
            width = np.prod([self.variables[v].weights.shape[1] for v in pair])
            yield from (
                _Candidate("the interaction of", pair, n) for n in sizes if width * n**bends <= min(size / 3, 300)
            )

    def _levels(self, variable: _Variable) -> np.ndarray:
        return np.searchsorted(variable.values, (self.z @ variable.weights)[:, 0]).clip(max=len(variable.values) - 1)

    def _between_bins(self, v: int, rest: np.ndarray) -> float:
        variable = self.variables[v]
        count = len(variable.values) if variable.is_whole and 2 * len(variable.values) <= len(rest) else 8
        bins = self._levels(variable) * count // len(variable.values)
        squares = [(np.bincount(bins, x) ** 2 / nonzero(np.bincount(bins))).sum() for x in rest.T]
        return (max(squares) - count) / count**0.5

    def _best_step(self, variable: _Variable, rest: np.ndarray) -> int:
        """The level after which a jump fits best, beside what the basis has already."""
        levels = self._levels(variable)
        order, ends = np.argsort(levels), np.cumsum(np.bincount(levels))[:-1]
        spanned = np.square(np.cumsum(self.basis[order], 0)[ends - 1]).sum(1)
        return int((np.square(np.cumsum(rest[order], 0)[ends - 1]).max(1) / np.maximum(ends - spanned, 1)).argmax())

    def _pairs(self, rest: np.ndarray, leading: list[int]) -> list[tuple[int, ...]]:
        columns = [v for v, variable in enumerate(self.variables) if not variable.fitted]
        if len(columns) <= 4:
            return list(itertools.combinations(columns, 2))
        owners = np.concatenate([[v] * self.variables[v].weights.shape[1] for v in columns])
        x = (self.z @ np.hstack([self.variables[v].weights for v in columns])).clip(-3, 3).astype(np.float32)
        products = sum(np.square((x * target[:, None]).T @ x) for target in rest.T[:4].astype(np.float32))
        scores = np.triu(products / ((x * x).T @ (x * x) + 1), 1) * (owners[:, None] != owners)
        ranked = np.transpose(np.unravel_index(np.argsort(-scores, None)[:_FEW], scores.shape))
        pairs = [
            *map(tuple, owners[ranked].tolist()),
            *itertools.combinations(sorted(set(leading[:4]) & set(columns)), 2),
        ]
        return [pair for pair in pairs if pair[0] != pair[1]]

    def _add_sums(self, shared: np.ndarray) -> None:
        """The directions of Z in which the leading scores slope most, and bend most (Li 1992)."""
        numbers = [variable.weights for variable in self.variables if variable.can_bend and not variable.fitted]
        if not 2 < len(numbers) <= min(_MOST_SUMMED, len(self.z) / 8):
            return
        root = linalg.sqrtm(np.cov((self.z @ np.hstack(numbers)).T)).real
        self._axes = np.hstack(numbers) @ np.linalg.pinv(root, 1e-4)
        white = (self.z @ self._axes).clip(-4, 4)
        for score in shared.T[:2]:
            values, vectors = np.linalg.eigh((white * self._less_basis(self.errors.evened(score[:, None]))).T @ white)
            self.variables += map(self._sum, (white.T @ score, vectors[:, abs(values).argmax()]))

    def _sum(self, direction: np.ndarray) -> _Variable:
        weights = self._axes @ direction[:, None] / nonzero(np.linalg.norm(direction))
        return _Variable("a weighted sum of columns", weights, np.unique(self.z @ weights), fitted=len(direction))

    def _is_new_sum(self, v: int) -> bool:
        return bool(self.variables[v].fitted) and not any(v in term.variables for term in self.chosen)

    def _turned(self, candidate: _Candidate, rest: np.ndarray) -> _Candidate:
        """A curve of the sum, with weights refined by projection pursuit. Their error would stay in both views."""
        score = rest[:, np.square(self._new_functions(candidate)[2].T @ rest).sum(0).argmax()]
        white, weights = self.z @ self._axes, self.variables[candidate.variables[0]].weights
        direction = np.linalg.lstsq(self._axes, weights[:, 0], rcond=None)[0]

        def regression(x: Dense) -> np.ndarray:
            return np.linalg.lstsq(self._less_basis(self.errors.evened(np.asarray(x))), score, rcond=1e-6)[0]

        for _ in range(8):
            total = white @ direction
            spline = Spline.at_quantiles(total, 8, cubic=True)
            slope = (spline(total + 0.01) - spline(total - 0.01)) @ regression(spline(total)) / 0.02
            step = regression(np.hstack([slope[:, None] * white, spline(total)]))[: len(direction)]
            direction = direction + step - direction * (direction @ step)
            direction /= np.linalg.norm(direction)
        self.variables.append(self._sum(direction))
        return _Candidate("a curve of", (len(self.variables) - 1,), 8)


def _unit(x: np.ndarray) -> np.ndarray:
    return x / nonzero(x.std(0)) * (x.std(0) > 1e-6)
