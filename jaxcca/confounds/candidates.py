"""The terms of Z that are worth a trial. A few products over all the columns rank them, so any width costs little."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse, special

from jaxcca.confounds.splines import Spline
from jaxcca.confounds.terms import Covariates, Part, Term
from jaxcca.stats.bases import beside, indicators, standard
from jaxcca.stats.sums import inverse_sqrt, nonzero

_LIKELY = 3  # columns, and pairs, that get a trial in each round
_BINS = 16
_FEW_ROWS = 300  # with no more, every likely term gets a trial
_PROMISING = 0.5  # how many of the rivals would look as good by chance
_FIRST_CURVES, _FINER_CURVES = (2, 4, 16), (2, 4, 8, 16, 32, 64)  # degrees of freedom; 1 is a line
_FIRST_OF_SUMS = (6,)
_PRODUCTS = (1, 2, 4, 8, 16)
_STEP_PLACES = 50  # the best place for a step is worth about this many independent tries
_LEAST_BEYOND = 5  # rows on each side of a step
_ROWS_A_FUNCTION, _MOST_LEVELS, _MOST_IN_PRODUCT = 3, 500, 300
_MOST_SUMS, _MOST_SUMMED, _TURNS = 3, 64, 8
_PAIR_WORK = 5e7  # multiplications, for ranking the pairs of columns


class Candidates:
    def __init__(self, covariates: Covariates) -> None:
        self.covariates, self.standardized = covariates, covariates.scaling(covariates.z)
        self.size, spans = len(covariates.z), covariates.spans
        numbers = [column for column in range(len(spans)) if not covariates.is_label(column)]
        columns = np.ascontiguousarray(covariates.z[:, [spans[j].start for j in numbers]].T)
        ordered = np.sort(columns)
        distinct = 1 + (ordered[:, 1:] > ordered[:, :-1]).sum(1)
        can_bend = distinct > 2  # a line goes through any two values
        self.n_values = dict(itertools.compress(zip(numbers, distinct.tolist(), strict=True), can_bend))
        self._columns, self._bins = columns[can_bend], np.zeros((can_bend.sum(), self.size), np.int8)
        for edge in ordered[can_bend][:, np.arange(1, _BINS) * self.size // _BINS].T:
            self._bins += self._columns > edge[:, None]
        self.paired = [j for j, span in enumerate(spans) if len(span) <= _MOST_SUMMED]
        self.whitener = np.zeros((0, 0))
        if 2 < len(self.n_values) <= min(_MOST_SUMMED, self.size / 8):
            numbers = covariates.z[:, [spans[j].start for j in self.n_values]]
            scaled = standard(numbers)
            values, vectors = np.linalg.eigh(scaled.T @ scaled)
            self.whitener = (vectors * inverse_sqrt(values, 1e-6)) / numbers.std(0, dtype=float)[:, None]
            self.white = (numbers - numbers.mean(0, dtype=float)) @ self.whitener

    def likely(
        self, targets: np.ndarray, unadjusted: np.ndarray, basis: np.ndarray, chosen: Sequence[Term]
    ) -> Iterator[tuple[Term, float]]:
        """Yield terms, each with the number of rivals that it was picked from. A finer form of one has none."""
        used = dict.fromkeys(part._replace(kind="plain", size=0) for term in chosen for part in term)
        columns = (Part("plain", (column,)) for column in self._bent_columns(targets))
        sums = self._sums(targets, unadjusted) if sum(len(x.columns) > 1 for x in used) < _MOST_SUMS else ()
        for x in dict.fromkeys([*used, *columns, *sums]):
            rivals = 1 if x in used else len(self.n_values)
            first = _FIRST_CURVES if len(x.columns) == 1 else _FIRST_OF_SUMS
            yield from self._of_one(x, _FINER_CURVES if x in used else first, rivals, targets, basis)
        coded = {part.columns[0] for term in chosen for part in term if part.kind == "C"}
        leading = [x.columns[0] for x in used if len(x.columns) == 1 and x.columns[0] in self.paired]
        among_used = list(itertools.combinations(sorted(leading[:4]), 2))
        for pair in dict.fromkeys([*among_used, *self._interacting_pairs(targets)]):
            rivals = len(among_used) if pair in among_used else len(self.paired) ** 2
            sizes = [part.size for term in chosen if tuple(x.columns[0] for x in term) == pair for part in term]
            finest = 4 * max([1, *sizes])  # a large product is slow to try, so it must be reached in steps
            for dof in (own for own in _PRODUCTS if own <= finest and (own != 2 or chosen)):
                parts, widths = zip(*(self._in_product(column, dof, column in coded) for column in pair), strict=True)
                is_new = dof == 1 or any(part.kind == "s" for part in parts)
                if is_new and np.prod(widths) <= min(self.size / _ROWS_A_FUNCTION, _MOST_IN_PRODUCT):
                    yield parts, rivals

    def _of_one(
        self, x: Part, sizes: Sequence[int], rivals: int, targets: np.ndarray, basis: np.ndarray
    ) -> Iterator[tuple[Term, float]]:
        is_sum = len(x.columns) > 1
        if not is_sum and x.columns[0] not in self.n_values:
            return
        values, ranks = np.unique(self.covariates.values(x), return_inverse=True)
        for dof in sizes:
            if dof < min(len(values) - 1, self.size / 5):
                yield (x._replace(kind="s", size=dof),), rivals * len(sizes)
        if is_sum:
            return
        if len(values) <= min(self.size / 2, _MOST_LEVELS):
            yield (x._replace(kind="C"),), rivals
        # A step after each value would explain this much, beside what the basis has.
        below = indicators(ranks).T
        spanned = np.square(np.cumsum(below @ basis, 0)).sum(1)
        counts = np.cumsum(below.sum(1))
        explained = np.square(np.cumsum(below @ targets, 0)).max(1) / np.maximum(counts - spanned, 1)
        explained *= np.minimum(counts, self.size - counts) >= _LEAST_BEYOND
        place = explained[:-1].argmax()
        yield (x._replace(kind="step", size=_between(*values[place : place + 2])),), rivals * _STEP_PLACES

    def _in_product(self, column: int, dof: int, is_coded: bool) -> tuple[Part, int]:
        """Return the column's part in a product, and its number of functions."""
        if is_coded:
            return Part("C", (column,)), self.n_values[column]
        if dof == 1 or column not in self.n_values:
            return Part("plain", (column,)), len(self.covariates.spans[column])
        return Part("s", (column,), dof), min(dof + 1, self.n_values[column])

    def _worth_trying(self, log_p: np.ndarray, rivals: int) -> np.ndarray:
        """Return the places of the least p-values. With many rows, a trial that has no promise is spared."""
        best = np.argpartition(log_p, min(_LIKELY, len(log_p) - 1))[:_LIKELY]
        return best if self.size <= _FEW_ROWS else best[log_p[best] < np.log(_PROMISING / rivals)]

    def _bent_columns(self, targets: np.ndarray) -> list[int]:
        """Rank the columns by how far the targets' means differ between their bins, or between their values."""

        def p_values(bins: np.ndarray, count: int) -> np.ndarray:
            cells = (bins + count * np.arange(len(bins))[:, None]).T.ravel()
            rows = np.arange(0, bins.size + 1, len(bins))
            members = sparse.csc_array((np.ones(bins.size), cells, rows), (count * len(bins), self.size))
            sizes = np.bincount(cells, minlength=members.shape[0]).reshape(len(bins), count, 1)
            squares = np.square(members @ targets).reshape(len(bins), count, -1) * self.size / nonzero(sizes)
            return _log_tail(squares.sum(1).max(1), (sizes > 0).sum((1, 2)) - 1)

        if not self.n_values:
            return []
        p = p_values(self._bins, _BINS)
        for place, count in enumerate(self.n_values.values()):
            if count <= self.size / 2:
                ranks = np.unique(self._columns[place], return_inverse=True)[1]
                p[place] = min(p[place], p_values(ranks[None], count)[0])
        return [list(self.n_values)[place] for place in self._worth_trying(p, len(p) * targets.shape[1])]

    def _interacting_pairs(self, targets: np.ndarray) -> list[tuple[int, int]]:
        """Rank the pairs of columns by how far the targets go with products of them, or of their sizes."""
        if len(self.paired) < 2:
            return []
        spans = self.covariates.spans
        owners = [number for number, column in enumerate(self.paired) for _ in spans[column]]
        x = self.standardized[:, [j for column in self.paired for j in spans[column]]]
        x = x.astype(np.float32)
        x = (x / nonzero(x.std(0))).clip(-3, 3)
        if len(owners) <= _MOST_SUMMED:
            can_bend = [self.paired[owner] in self.n_values for owner in owners]
            x = np.hstack([x, abs(x[:, can_bend]) - abs(x[:, can_bend]).mean(0)])
            owners += itertools.compress(owners.copy(), can_bend)
        members = indicators(np.array(owners))
        first, second = np.triu_indices(len(self.paired), 1)
        chance = np.square(x).T @ np.square(x) / self.size + 1e-3
        leading = targets.T[: max(int(_PAIR_WORK / self.size / len(owners) ** 2), 2)].astype(np.float32)
        squares = (members.T @ (np.square((x * target[:, None]).T @ x) / chance) @ members for target in leading)
        dof = members.sum(0)[first] * members.sum(0)[second]
        p = _log_tail(np.max([own[first, second] for own in squares], 0), dof)
        return [(self.paired[first[i]], self.paired[second[i]]) for i in self._worth_trying(p, len(p) * len(leading))]

    def _sums(self, targets: np.ndarray, unadjusted: np.ndarray) -> Iterator[Part]:
        """Yield the directions of Z in which the leading targets slope most, and bend most (Li 1992)."""
        if not self.whitener.size:
            return
        white = self.white.clip(-4, 4)
        for target, whole in zip(targets.T[:2], unadjusted.T, strict=False):
            values, vectors = np.linalg.eigh((white * target[:, None]).T @ white)
            yield self._sum(white.T @ whole)
            yield self._sum(vectors[:, abs(values).argmax()])

    def _sum(self, direction: np.ndarray) -> Part:
        weights = self.whitener @ direction / nonzero(np.linalg.norm(direction))
        return Part("plain", tuple(self.n_values), 0, tuple(float(f"{weight:.4g}") for weight in weights))

    def fitted_weights(self, term: Term, chosen: Sequence[Term]) -> int:
        """Return the degrees of freedom that a new sum has spent on its weights. Choosing them costs as much again."""
        is_new = all(term[0].weights != other[0].weights for other in chosen)
        return 2 * len(term[0].columns) * (is_new and len(term[0].columns) > 1)

    def turned(self, term: Term, target: np.ndarray, basis: np.ndarray) -> Term:
        """Refine a sum's weights by projection pursuit, since their error would stay in both views."""
        direction = np.linalg.lstsq(self.whitener, term[0].weights)[0]

        def slopes(x: np.ndarray) -> np.ndarray:
            return np.linalg.lstsq(beside(x, basis), target, rcond=1e-6)[0]

        for _ in range(_TURNS):
            total = self.white @ direction
            spline = Spline.at_quantiles(total, 8)
            gradient = (spline(total + 0.01) - spline(total - 0.01)) @ slopes(np.asarray(spline(total))) / 0.02
            step = slopes(np.hstack([gradient[:, None] * self.white, spline(total)]))[: len(direction)]
            direction = direction + step - direction * (direction @ step)
            direction /= np.linalg.norm(direction)
        return (self._sum(direction)._replace(kind="s", size=8),)


def refines(fine: Term, coarse: Term) -> bool:
    """Whether one term holds every function of another. The knots of the search's splines are nested."""

    def holds(a: Part, b: Part) -> bool:
        is_finer = a == b or (a.kind == "C" and b.kind != "plain") or (a.kind == b.kind == "s" and a.size > b.size)
        return is_finer and (a.columns, a.weights) == (b.columns, b.weights)

    return len(fine) == len(coarse) and all(map(holds, fine, coarse))


def _log_tail(squares: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Return the logarithm of χ²'s upper tail, by Wilson and Hilferty's cube root. It ranks strong effects too."""
    variance = 2 / (9 * np.maximum(dof, 1))
    return special.log_ndtr((1 - variance - np.cbrt(squares / np.maximum(dof, 1))) / np.sqrt(variance))


def _between(low: float, high: float) -> float:
    """Return a number with few digits that parts the two."""
    each = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 18))
    return next((place for place in each if low < place < high), float(low))
