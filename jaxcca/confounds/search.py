"""The search for the terms of Z that a linear regression leaves in the views.

It goes forward a term at a time. In each round it takes the views' canonical variates given the terms so far, tests
what `Candidates` proposes against them, and keeps the best term that also predicts held-out rows. `find_terms` is that
search. `adjusting` runs it after a fit, and `searched_features` runs it before a model is trained.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse, special

from jaxcca._core.batch import Batch
from jaxcca._core.blocks import dense
from jaxcca.confounds.terms import (
    Basis,
    Column,
    Columns,
    Covariates,
    Part,
    Spline,
    Term,
    Units,
    is_linear,
    null_squares,
    products,
    with_margins,
)
from jaxcca.data.tables.schema import Schema
from jaxcca.stats.covariances import centred_unit_columns, indicators, nonzero, unit_columns
from jaxcca.stats.whitening import orthonormal, principal_scores, project_out, regressors, white_axes
from jaxcca.transforms.scaling import MAX_RANGE, SAMPLE, standardize_all
from jaxcca.transforms.transform import Transform

# The chance that noise passes the F test: for the first term, and for later ones, when Z is known not to be linear.
_FIRST_LEVEL = 0.004
_LATER_LEVEL = 0.05

# These bound the time of a search.
_MOST_TERMS = 30
_MOST_FUNCTIONS = 800  # of all the terms together
_MOST_VALIDATED = 5  # terms in a round that are tried on held-out rows
_MOST_AXES = 32  # of a view
_MOST_TARGETS = 16  # canonical variates
_MOST_PREDICTIONS = 32  # features that a search before training adds

_MOST_SHARE = 0.6  # of the rows, that the functions of Z may use up
_ROWS_AN_AXIS = 8  # with fewer, the canonical variates would be mostly chance
_OUTLYING = 4.0  # standard deviations. Residuals are clipped there, or one row would pick the terms
_FOLDS = 10
_FOLD_RIDGE = 0.01  # so that a function that only the held-out rows have predicts nothing
_PREDICTION_RIDGE = 0.5  # rows, at a function's own scale. It tames one that few rows reach, and a new row may
_NULL_IN_VIEW = 1e-9  # a direction with less of a column's sum of squares is rounding error
_NULL_VARIATE = 1e-6  # an eigenvalue that belongs to no variate. It is above `_TIE_BREAK`
_TIE_BREAK = 1e-7  # far above rounding error, and far below any real difference between eigenvalues
_LARGEST_SHARE = 1 - 1e-12  # an exact fit must still have a finite F ratio

Proposal = tuple[Term, int]  # a term, and the number of rivals that it was picked from

# The ranking of candidates.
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


class _Targets(NamedTuple):
    """The views' canonical variates given the terms so far, as rows × components. Any confound left is among them."""

    shared: Columns  # their sum over the views, with length 1
    by_view: list[Columns]
    unadjusted: Columns  # that sum with Z's effect still in it


class _Test(NamedTuple):
    """The F test of a term, on the target that it predicts best."""

    term: Term
    weights: Float[np.ndarray, "functions rank"]  # from its functions' residuals to an orthonormal basis of them
    component: int
    share: float  # of that target's variance
    dof: int
    residual_dof: int
    level: float  # once its rivals have had their part

    def is_significant(self, inflation: float = 1.0) -> bool:
        """Return whether it passes, if the slopes vary `inflation` times as much as the F test supposes."""
        ratio = (self.share / self.dof) / ((1 - self.share) / self.residual_dof)
        return special.fdtrc(self.dof, self.residual_dof, ratio / inflation) < self.level

    @property
    def gain(self) -> float:
        """How far the term lowers the Bayesian information criterion."""
        return -self.residual_dof * np.log1p(-self.share) - self.dof * np.log(self.residual_dof)


def find_terms(
    covariates: Covariates,
    views: Sequence[Columns],
    basis: Basis,
    units: Units,
    known: Sequence[Term] = (),
    needed: int = 2,
) -> Iterator[Term]:
    """Yield each term that passes an F test among its rivals, and predicts held-out rows better.

    Args:
        covariates: Z.
        views: A few columns for each view, such as its `leading_axes`.
        basis: Orthonormal columns that span a constant and the features of Z so far.
        units: A number for each row. Rows with the same one are held out together, and count as one in the test.
        known: The terms that the basis has already, beyond Z's columns.
        needed: How many of the views a term must predict better.
    """
    search = _Search(Candidates(covariates), basis, list(known), units, needed)
    while len(search.chosen) < _MOST_TERMS:
        targets = _canonical_variates(views, search.basis, needed)
        if not targets.shared.size:
            return
        best = search.best_test(targets)
        if best is None:
            return
        search.add(best)
        yield best.term


class _Search:
    """The state of a search: the terms `chosen` so far, and an orthonormal `basis` of them and of Z."""

    def __init__(self, candidates: "Candidates", basis: Basis, chosen: list[Term], units: Units, needed: int) -> None:
        self.candidates = candidates
        self.basis = basis
        self.chosen = chosen
        self._units = units
        self._needed = needed
        self._most_columns = min(_MOST_SHARE * len(basis), basis.shape[1] + _MOST_FUNCTIONS)
        # Many terms are proposed in every round, so the work on them is kept.
        self._spent: set[Term] = set()  # those with nothing more to add, or no room
        self._part_functions: dict[Part, Columns] = {}
        self._grams: dict[Term, tuple[np.ndarray, int]] = {}  # of the residuals from this many columns of the basis

    def best_test(self, targets: _Targets) -> _Test | None:
        """Return the test of the best term that is significant and holds up on held-out rows, if there is one."""
        significant = []
        for term, rivals in self.candidates.propose(targets.shared, targets.unadjusted, self.basis, self.chosen):
            test = self._test(term, rivals, targets)
            if test is not None and test.is_significant():
                significant.append(test)
        significant.sort(key=lambda test: -test.gain)
        for test in significant[:_MOST_VALIDATED]:
            if self._holds_up(test, targets):
                return self._refined(test, targets)
        return None

    def add(self, test: _Test) -> None:
        self.basis = np.hstack([self.basis, self._new_columns(test)])
        self.chosen.append(test.term)

    def _functions(self, term: Term) -> Columns:
        """Return the values of the functions of a term and of its margins."""
        for part in term:
            if part not in self._part_functions:
                factor = self.candidates.covariates.factor(part)
                self._part_functions[part] = factor(self.candidates.standardized)
        return np.hstack([products(self._part_functions[part] for part in margin) for margin in with_margins(term)])

    def _new_columns(self, test: _Test) -> Basis:
        """Return an orthonormal basis of what the term adds."""
        return project_out(self._functions(test.term) @ test.weights, self.basis)

    def _residual_gram(self, term: Term, functions: Columns) -> np.ndarray:
        """Return the Gram matrix of the functions' residuals. Only the basis's newest columns need taking off."""
        if term not in self._grams:
            self._grams[term] = functions.T @ functions, 0
        gram, n_removed = self._grams[term]
        spanned = self.basis[:, n_removed:].T @ functions
        gram = gram - spanned.T @ spanned
        self._grams[term] = gram, self.basis.shape[1]
        return gram

    def _is_new_sum(self, term: Term) -> bool:
        """Return whether the term is of a sum whose weights were fitted in this round."""
        return term[0].is_sum and all(term[0].weights != other[0].weights for other in self.chosen)

    def _test(self, term: Term, rivals: int, targets: _Targets) -> _Test | None:
        """Return the term's F test; or None if it adds nothing to the basis, or more than there is room for."""
        if term in self._spent:
            return None
        functions = self._functions(term)
        weights = white_axes(self._residual_gram(term, functions), null_squares(term))
        dof = weights.shape[1]
        if not dof or self.basis.shape[1] + dof > self._most_columns:
            self._spent.add(term)
            return None
        if self._is_new_sum(term):
            dof += 2 * len(term[0].columns)  # one for each weight, and as much again for choosing among the sums
        residual_dof = max(len(functions) - self.basis.shape[1] - dof, 1)
        shares = np.square(weights.T @ (functions.T @ targets.shared)).sum(0).clip(max=_LARGEST_SHARE)
        level = _LATER_LEVEL if self.chosen else _FIRST_LEVEL
        return _Test(term, weights, int(shares.argmax()), shares.max(), dof, residual_dof, level / rivals / len(shares))

    def _holds_up(self, test: _Test, targets: _Targets) -> bool:
        """Return whether the term predicts the views better on held-out rows, and is significant by its errors."""
        variates = np.column_stack([x[:, test.component] for x in (targets.shared, *targets.by_view)])
        n_units = self._units.max() + 1
        has_groups = n_units < len(self._units)
        folds = np.random.default_rng(0).permutation(n_units)[self._units] % _FOLDS
        added = self._new_columns(test)
        # The earlier terms have seen the held-out rows. That tells little of one row, but much of a whole group.
        refitted = self.basis if has_groups else self.basis[:, :0]
        errors_before = _held_out_errors(refitted, variates, folds)
        errors = _held_out_errors(np.hstack([refitted, added]), variates, folds)
        is_better = np.square(errors).sum(0) < np.square(errors_before).sum(0)
        if is_better[1:].sum() < self._needed:
            return False

        # Groups and unequal spread make the slopes vary more than the F test supposes (Rao and Scott 1984).
        shared_errors = errors[:, :1]
        variance = np.square(indicators(self._units).T @ (added * shared_errors)).sum() / added.shape[1]
        supposed = (1 - test.share) / test.residual_dof if has_groups else np.square(shared_errors).mean()
        return test.is_significant(inflation=max(variance / supposed, 1))

    def _refined(self, test: _Test, targets: _Targets) -> _Test:
        """Return the test of a new sum with better weights. Any other test is returned as it is."""
        if not self._is_new_sum(test.term):
            return test
        term = self.candidates.refined_sum(test.term[0], targets.shared[:, test.component], self.basis)
        refined = self._test(term, 1, targets)
        return test if refined is None else refined


def _canonical_variates(views: Sequence[Columns], basis: Basis, needed: int) -> _Targets:
    """Return the variates of Carroll's (1968) generalised CCA of the views' residuals. It takes any number of views."""
    white_views = []
    unadjusted = []
    for x in map(unit_columns, views):
        residuals = project_out(x, basis)
        whitener = white_axes(residuals.T @ residuals, _NULL_IN_VIEW)
        white_views.append(residuals @ whitener)
        unadjusted.append(x @ whitener)
    widths = [x.shape[1] for x in white_views]
    # Two views can share only as many directions as the second widest has.
    count = min(sorted(widths)[-2], _MOST_TARGETS) if needed > 1 else _MOST_AXES
    white = np.hstack(white_views)
    # The wider view's spare directions tie. Their principal axes order them, or rounding would.
    tie_break = np.diag(np.linspace(0, _TIE_BREAK, white.shape[1]))
    values, vectors = np.linalg.eigh(white.T @ white + tie_break)
    weights = vectors[:, values > _NULL_VARIATE][:, ::-1][:, :count]

    def clipped(variates: Columns) -> Columns:
        limit = _OUTLYING / np.sqrt(len(variates))
        return unit_columns(project_out(unit_columns(variates).clip(-limit, limit), basis))

    view_weights = np.vsplit(weights, np.cumsum(widths)[:-1])
    by_view = [clipped(x @ block) for x, block in zip(white_views, view_weights, strict=True)]
    return _Targets(clipped(white @ weights), by_view, np.hstack(unadjusted) @ weights)


def _held_out_errors(basis: Basis, y: Columns, folds: Int[np.ndarray, " rows"]) -> Columns:
    """Return the errors of a regression of y on an orthonormal basis, with each fold predicted from the others."""
    errors = y.copy()
    gram = (1 + _FOLD_RIDGE) * np.eye(basis.shape[1])
    cross = basis.T @ y
    for fold in np.unique(folds):
        is_held = folds == fold
        x = basis[is_held]
        errors[is_held] -= x @ np.linalg.solve(gram - x.T @ x, cross - x.T @ y[is_held])
    return errors


def leading_axes(x: Columns, basis: Basis) -> Columns:
    """Return as many of a view's principal components as the rows can support."""
    supported = (len(basis) - basis.shape[1]) // _ROWS_AN_AXIS
    return principal_scores(x, basis, int(np.clip(supported, 1, _MOST_AXES)))


def simplified(terms: Sequence[Term]) -> list[Term]:
    """Return the terms with their margins, and without Z's own columns or what a finer term holds."""
    margins = dict.fromkeys(margin for term in terms for margin in with_margins(term))
    added = [term for term in margins if not is_linear(term)]
    return [term for term in added if not any(_refines(other, term) for other in added)]


def _refines(fine: Term, coarse: Term) -> bool:
    """Return whether one term holds every function of a different one."""
    return fine != coarse and len(fine) == len(coarse) and all(map(_holds, fine, coarse))


def _holds(fine: Part, coarse: Part) -> bool:
    """Return whether one part holds every function of another. The knots of the search's splines are nested."""
    if (fine.columns, fine.weights) != (coarse.columns, coarse.weights):
        return False
    if fine.kind == coarse.kind == "s":
        return fine.size >= coarse.size
    return fine == coarse or (fine.kind == "C" and coarse.kind != "plain")


def searched_features(rows: Batch, schema: Schema) -> Transform:
    """Return the map from Z to its columns, and to the leading predictions of the views by the terms that it needs.

    This is the search before a model is trained. A network that gets fifty columns seldom finds the two that matter.
    """
    sample = rows.host_sample(SAMPLE).map(dense)
    basis = regressors(sample.given, sample.size)
    views = [leading_axes(x, basis) for x in sample.views]
    units = np.arange(sample.size) if sample.groups is None else np.unique(sample.groups, return_inverse=True)[1]
    added = simplified(list(find_terms(Covariates(sample.given, schema), views, basis, units, needed=1)))
    if not added:
        return standardize_all(rows.given, rows.weights, MAX_RANGE)
    scaling, terms = Covariates(rows.given, schema, rows.weights).features_with(added)
    functions = Transform((scaling, terms))(sample.given)[:, schema.width :]
    weights = _leading_predictions(functions, basis, np.hstack(views))
    values = tuple(block @ weights for block in terms.values)
    return Transform((scaling, dataclasses.replace(terms, values=values, mean=functions.mean(0) @ weights)))


def _leading_predictions(functions: Columns, basis: Basis, views: Columns) -> Float[np.ndarray, "functions features"]:
    """Return the weights of the functions' canonical variates with the views, given Z, that stand above noise."""
    residuals = project_out(functions, basis)
    white_views = orthonormal(project_out(views, basis))
    whitener = white_axes(residuals.T @ residuals, -np.inf, ridge=_PREDICTION_RIDGE)
    axes, correlations, _ = np.linalg.svd((residuals @ whitener).T @ white_views, full_matrices=False)
    # Noise alone gives correlations up to the edge of Wachter's law, which depends on each side's columns per row.
    residual_dof = max(len(basis) - basis.shape[1], 1)
    p = min(residuals.shape[1] / residual_dof, 0.5)
    q = min(white_views.shape[1] / residual_dof, 0.5)
    edge = np.sqrt(p * (1 - q)) + np.sqrt(q * (1 - p))
    count = np.clip((correlations > edge).sum(), 1, _MOST_PREDICTIONS)
    weights = whitener @ axes[:, :count]
    return weights / nonzero((functions @ weights).std(0))


class Candidates:
    """Proposes the terms of Z that are worth a test. What is the same in every round is worked out once, here.

    A test of every curve and every product would be slow for a wide Z. So a few matrix products first rank all the
    columns and all their pairs, and only the best are proposed. Each proposal comes with the number of rivals that it
    was picked from, by which the search divides the level of its test.

    Throughout, `targets` are rows × components: the views' canonical variates given the terms so far, each of length 1.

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
