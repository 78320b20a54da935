"""The search for the terms of Z that a linear regression leaves in the views.

It goes forward a term at a time. In each round it takes the views' canonical variates given the terms so far, tests
what `candidates` proposes against them, and keeps the best term that also predicts held-out rows. `find_terms` is that
search. `adjusting` runs it after a fit, and `searched_features` runs it before a model is trained.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import special

from jaxcca._core.batch import Batch
from jaxcca._core.blocks import dense
from jaxcca.confounds.candidates import Candidates
from jaxcca.confounds.terms import (
    Basis,
    Columns,
    Covariates,
    Part,
    Term,
    Units,
    is_linear,
    null_squares,
    products,
    with_margins,
)
from jaxcca.data.tables.schema import Schema
from jaxcca.stats.covariances import indicators, nonzero, unit_columns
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

    def __init__(self, candidates: Candidates, basis: Basis, chosen: list[Term], units: Units, needed: int) -> None:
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
