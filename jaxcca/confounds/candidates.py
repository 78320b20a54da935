"""The terms of Z that are worth a test in one round of the search.

A test of every curve and every product would be slow for a wide Z. So a few matrix products first rank all the
columns and all their pairs, and only the best are proposed. Each proposal comes with the number of rivals that it was
picked from, by which the search divides the level of its test.

Throughout, `targets` are rows × components: the views' canonical variates given the terms so far, each of length 1.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special

from jaxcca.confounds.terms import Basis, Column, Columns, Covariates, Part, Spline, Term
from jaxcca.stats.covariances import centred_unit_columns, indicators, nonzero
from jaxcca.stats.whitening import project_out, white_axes

Proposal = tuple[Term, int]  # a term, and the number of rivals that it was picked from

# Ranking.
_PROPOSED = 3  # columns, and pairs, in each round
_FEW_ROWS = 300  # with no more, tests are cheap, and the best are proposed however little promise they have
_PROMISING = 0.5  # otherwise fewer than this many of the rivals must look as good by chance
_BINS = 16  # of equal size, among which a column's means are compared
_PAIR_WORK = 5e7  # multiplications for ranking the pairs. Past that, only the leading two targets are used
_PAIR_CLIP = 3  # standard deviations. Without clipping, one row would decide the mean of a product
_PAIR_FLOOR = 1e-3  # added to a product's mean square, which is near 0 for two levels that never meet

# The degrees of freedom to try, where 1 is a line. Few are tried at first, since each is one more rival.
_FIRST_CURVES = (2, 4, 16)
_FIRST_CURVES_OF_SUMS = (6,)
_FINER_CURVES = (2, 4, 8, 16, 32, 64)  # of a column or sum that is in a term already
_CURVES_IN_PRODUCTS = (1, 2, 4, 8, 16)
_PRODUCT_GROWTH = 4  # a large product is slow to test, so it may be only this much finer than one that was chosen
_PAIRED_CHOSEN = 4  # the first columns to be chosen, whose products are proposed without any ranking

# A term may not have more functions than the rows can support, or than can be tested quickly.
_ROWS_A_KNOT = 5
_ROWS_A_LEVEL = 2
_ROWS_A_PRODUCT = 3
_MOST_LEVELS = 500
_MOST_PRODUCTS = 300
_ROWS_BESIDE_STEP = 5  # on each side
_STEP_PLACES = 50  # the best place for a step is worth about this many independent tries

# Weighted sums of columns.
_MOST_MIXED = 64  # columns in a sum, or indicators of a label in a pair. The work grows with their square
_ROWS_A_WEIGHT = 8  # with fewer, a sum's weights would be mostly noise
_MOST_SUMS = 3  # in one search
_SUM_CLIP = 4  # standard deviations, so that no row decides the direction
_NULL = 1e-6  # a direction of Z with less of a column's variance gets no weight
_PURSUIT_STEPS = 8  # of Gauss and Newton's method
_PURSUIT_DOF = 8  # of the curve along the sum
_DIFFERENCE = 0.01  # the step of that curve's numerical derivative


class Candidates:
    """Proposes terms of some rows of Z. What is the same in every round is worked out once, here.

    Attributes:
        n_values: The number of distinct values of each column that can bend. Those are the columns of numbers with
            over two, since a line goes through any two.
    """

    def __init__(self, covariates: Covariates) -> None:
        self.covariates = covariates
        self.standardized = covariates.scaling(covariates.z)
        self.size = len(covariates.z)
        self._pairable = [column for column, span in enumerate(covariates.spans) if len(span) <= _MOST_MIXED]

        numeric = [column for column in range(len(covariates.spans)) if not covariates.is_label(column)]
        values = np.ascontiguousarray(covariates.z[:, covariates.positions(numeric)].T)
        ordered = np.sort(values)
        n_values = 1 + (ordered[:, 1:] > ordered[:, :-1]).sum(1)
        can_bend = n_values > 2
        self.n_values = {numeric[place]: int(n_values[place]) for place in np.flatnonzero(can_bend)}

        # These two are columns × rows, for the columns that can bend.
        self._values = values[can_bend]
        self._bins = np.zeros(self._values.shape, np.int8)
        edges = ordered[can_bend][:, np.arange(1, _BINS) * self.size // _BINS]
        for edge in edges.T:
            self._bins += self._values > edge[:, None]

        # The direction of a sum is sought among the whitened columns.
        self._has_sums = 2 < len(self.n_values) <= min(_MOST_MIXED, self.size / _ROWS_A_WEIGHT)
        if self._has_sums:
            numbers = covariates.z[:, covariates.positions(self.n_values)]
            scaled = centred_unit_columns(numbers)
            self._whitener = white_axes(scaled.T @ scaled, _NULL) / numbers.std(0, dtype=float)[:, None]
            self._white = (numbers - numbers.mean(0, dtype=float)) @ self._whitener

    def propose(
        self, targets: Columns, unadjusted: Columns, basis: Basis, chosen: Sequence[Term]
    ) -> Iterator[Proposal]:
        """Yield the terms that are worth a test, given those `chosen` so far.

        `unadjusted` are the targets with Z's effect still in them. A finer form of a chosen term has no rivals.
        """
        used = list(dict.fromkeys(part._replace(kind="plain", size=0) for term in chosen for part in term))
        new = [Part("plain", (column,)) for column in self._bent_columns(targets)]
        if self._has_sums and sum(part.is_sum for part in used) < _MOST_SUMS:
            new += self._sums(targets, unadjusted)
        for part in dict.fromkeys([*used, *new]):
            if part.is_sum or part.columns[0] in self.n_values:
                yield from self._functions_of(part, part in used, targets, basis)

        used_columns = [part.columns[0] for part in used if not part.is_sum and part.columns[0] in self._pairable]
        used_pairs = list(itertools.combinations(sorted(used_columns[:_PAIRED_CHOSEN]), 2))
        for pair in dict.fromkeys([*used_pairs, *self._interacting_pairs(targets)]):
            rivals = len(used_pairs) if pair in used_pairs else len(self._pairable) ** 2
            for term in self._products_of(pair, chosen):
                yield term, rivals

    def _functions_of(self, part: Part, is_used: bool, targets: Columns, basis: Basis) -> Iterator[Proposal]:
        """Yield splines of a column or a sum. For a column, also yield its levels and its best step."""
        if is_used:
            rivals = 1
            dofs: Sequence[int] = _FINER_CURVES
        else:
            rivals = len(self.n_values)
            dofs = _FIRST_CURVES_OF_SUMS if part.is_sum else _FIRST_CURVES
        values, ranks = np.unique(self.covariates.values(part), return_inverse=True)
        for dof in dofs:
            if dof < min(len(values) - 1, self.size / _ROWS_A_KNOT):
                yield (part._replace(kind="s", size=dof),), rivals * len(dofs)
        if part.is_sum:
            return
        if len(values) <= min(self.size / _ROWS_A_LEVEL, _MOST_LEVELS):
            yield (part._replace(kind="C"),), rivals
        rank = _best_step(ranks, targets, basis)
        place = _round_number_between(values[rank], values[rank + 1])
        yield (part._replace(kind="step", size=place),), rivals * _STEP_PLACES

    def _products_of(self, pair: tuple[int, int], chosen: Sequence[Term]) -> Iterator[Term]:
        """Yield the product of two columns, and then products of ever finer splines of them."""
        coded = {part.columns[0] for term in chosen for part in term if part.kind == "C"}
        finest_chosen = 1.0
        for term in chosen:
            if tuple(part.columns[0] for part in term) == pair:
                finest_chosen = max(finest_chosen, *(part.size for part in term))
        for dof in _CURVES_IN_PRODUCTS:
            if dof > _PRODUCT_GROWTH * finest_chosen or (dof == 2 and not chosen):
                continue
            first, first_width = self._part_of_product(pair[0], dof, pair[0] in coded)
            second, second_width = self._part_of_product(pair[1], dof, pair[1] in coded)
            is_new = dof == 1 or "s" in (first.kind, second.kind)
            if is_new and first_width * second_width <= min(self.size / _ROWS_A_PRODUCT, _MOST_PRODUCTS):
                yield first, second

    def _part_of_product(self, column: int, dof: int, is_coded: bool) -> tuple[Part, int]:
        """Return the column's part in a product, and its number of functions. A coded column's numbers are labels."""
        if is_coded:
            return Part("C", (column,)), self.n_values[column]
        if dof == 1 or column not in self.n_values:
            return Part("plain", (column,)), len(self.covariates.spans[column])
        return Part("s", (column,), dof), min(dof + 1, self.n_values[column])

    def _most_promising(self, log_p: np.ndarray, n_targets: int) -> np.ndarray:
        """Return the places of the least p-values, each of which is the best among this many targets."""
        best = np.argpartition(log_p, min(_PROPOSED, len(log_p) - 1))[:_PROPOSED]
        if self.size <= _FEW_ROWS:
            return best
        return best[log_p[best] < np.log(_PROMISING / (len(log_p) * n_targets))]

    def _bent_columns(self, targets: Columns) -> list[int]:
        """Return the columns between whose bins, or between whose values, the targets' means differ most."""
        if not self.n_values:
            return []
        log_p = _log_p_of_means(self._bins, _BINS, targets)
        for place, count in enumerate(self.n_values.values()):
            if count <= self.size / _ROWS_A_LEVEL:
                ranks = np.unique(self._values[place], return_inverse=True)[1]
                log_p[place] = min(log_p[place], _log_p_of_means(ranks[None], count, targets)[0])
        columns = list(self.n_values)
        return [columns[place] for place in self._most_promising(log_p, targets.shape[1])]

    def _interacting_pairs(self, targets: Columns) -> list[tuple[int, int]]:
        """Return the pairs of columns whose products go best with some target."""
        if len(self._pairable) < 2:
            return []
        features, owners = self._features_for_pairs()
        n_targets = max(int(_PAIR_WORK / self.size / len(owners) ** 2), 2)
        leading = targets.T[:n_targets].astype(np.float32)
        by_chance = np.square(features).T @ np.square(features) / self.size + _PAIR_FLOOR
        membership = indicators(owners)
        first, second = np.triu_indices(len(self._pairable), 1)
        chi_squares = []
        for target in leading:
            of_features = np.square((features * target[:, None]).T @ features) / by_chance
            of_columns = membership.T @ of_features @ membership
            chi_squares.append(of_columns[first, second])
        widths = membership.sum(0)
        log_p = _log_tail(np.max(chi_squares, 0), widths[first] * widths[second])
        best = self._most_promising(log_p, len(leading))
        return [(self._pairable[first[place]], self._pairable[second[place]]) for place in best]

    def _features_for_pairs(self) -> tuple[Float[np.ndarray, "rows features"], Int[np.ndarray, " features"]]:
        """Return the features whose products rank the pairs, and the place of each one's column among the pairable.

        They are the columns of the matrix. A narrow Z adds their absolute values, to show a product of even curves.
        """
        spans = [self.covariates.spans[column] for column in self._pairable]
        owners = np.repeat(np.arange(len(spans)), [len(span) for span in spans])
        features = self.standardized[:, [position for span in spans for position in span]].astype(np.float32)
        features = (features / nonzero(features.std(0))).clip(-_PAIR_CLIP, _PAIR_CLIP)
        if len(owners) > _MOST_MIXED:
            return features, owners
        can_bend = [self._pairable[owner] in self.n_values for owner in owners]
        sizes = abs(features[:, can_bend])
        return np.hstack([features, sizes - sizes.mean(0)]), np.concatenate([owners, owners[can_bend]])

    def _sums(self, targets: Columns, unadjusted: Columns) -> Iterator[Part]:
        """Yield the directions of Z in which the two leading targets slope most, and bend most (Li 1992)."""
        white = self._white.clip(-_SUM_CLIP, _SUM_CLIP)
        for target, with_effect in zip(targets.T[:2], unadjusted.T[:2], strict=True):
            yield self._sum(white.T @ with_effect)
            curvatures, directions = np.linalg.eigh((white * target[:, None]).T @ white)
            yield self._sum(directions[:, abs(curvatures).argmax()])

    def _sum(self, direction: np.ndarray) -> Part:
        """Return the sum along a direction of the whitened columns. Its weights are rounded, to suit a formula."""
        weights = self._whitener @ direction / nonzero(np.linalg.norm(direction))
        return Part("plain", tuple(self.n_values), weights=tuple(float(f"{weight:.4g}") for weight in weights))

    def refined_sum(self, part: Part, target: Column, basis: Basis) -> Term:
        """Return a spline of the sum with its weights refined by projection pursuit.

        The error of the first weights would otherwise stay in both views.
        """

        def slopes(predictors: Columns) -> np.ndarray:
            return np.linalg.lstsq(project_out(predictors, basis), target, rcond=_NULL)[0]

        direction = np.linalg.lstsq(self._whitener, part.weights)[0]
        for _ in range(_PURSUIT_STEPS):
            index = self._white @ direction
            spline = Spline.at_quantiles(index, _PURSUIT_DOF)
            functions = np.asarray(spline(index))
            differences = spline(index + _DIFFERENCE) - spline(index - _DIFFERENCE)
            derivative = differences @ slopes(functions) / (2 * _DIFFERENCE)
            step = slopes(np.hstack([derivative[:, None] * self._white, functions]))[: len(direction)]
            direction = direction + step - direction * (direction @ step)
            direction /= np.linalg.norm(direction)
        return (self._sum(direction)._replace(kind="s", size=_PURSUIT_DOF),)


def _best_step(ranks: Int[np.ndarray, " rows"], targets: Columns, basis: Basis) -> int:
    """Return the rank of the value after which a step would explain most of some target, beside the basis."""
    by_value = indicators(ranks).T
    # Row r of each running sum belongs to the step that marks the rows of rank r or less.
    counts = np.cumsum(by_value.sum(1))
    spanned = np.square(np.cumsum(by_value @ basis, 0)).sum(1)
    explained = np.square(np.cumsum(by_value @ targets, 0)).max(1) / np.maximum(counts - spanned, 1)
    explained[np.minimum(counts, len(ranks) - counts) < _ROWS_BESIDE_STEP] = 0
    return int(explained[:-1].argmax())


def _log_p_of_means(bins: Int[np.ndarray, "columns rows"], n_bins: int, targets: Columns) -> np.ndarray:
    """Return, for each column, the log p-value that the best target has one mean in all the column's bins."""
    n_columns, n_rows = bins.shape
    # One sparse product sums the targets in every cell, which is a bin of a column.
    cells = (bins + n_bins * np.arange(n_columns)[:, None]).T.ravel()
    row_starts = np.arange(0, bins.size + 1, n_columns)
    membership = sparse.csc_array((np.ones(bins.size), cells, row_starts), (n_columns * n_bins, n_rows))
    sums = (membership @ targets).reshape(n_columns, n_bins, -1)
    counts = np.bincount(cells, minlength=n_columns * n_bins).reshape(n_columns, n_bins)
    chi_squares = (np.square(sums) * n_rows / nonzero(counts)[:, :, None]).sum(1)
    return _log_tail(chi_squares.max(1), (counts > 0).sum(1) - 1)


def _log_tail(chi_square: np.ndarray, dof: np.ndarray) -> np.ndarray:
    """Return the logarithm of χ²'s upper tail, by Wilson and Hilferty's cube root.

    The exact tail would underflow, and so could not rank strong effects.
    """
    dof = np.maximum(dof, 1)
    variance = 2 / (9 * dof)
    return special.log_ndtr((1 - variance - np.cbrt(chi_square / dof)) / np.sqrt(variance))


def _round_number_between(low: float, high: float) -> float:
    """Return the number with the fewest digits that parts the two."""
    for digits in range(1, 18):  # 17 digits hold any float
        middle = float(f"{(low + high) / 2:.{digits}g}")
        if low < middle < high:
            return middle
    return float(low)
