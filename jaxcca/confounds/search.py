"""The search for the terms of Z that a linear regression leaves in the views.

It goes forward a term at a time, over curves, steps and levels of one column, products of two, and curves of a sum.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from jaxcca.confounds.candidates import Candidates, refines
from jaxcca.confounds.splines import products
from jaxcca.confounds.terms import Covariates, Part, Term, least_squares_of, with_margins
from jaxcca.stats.bases import beside, indicators, principal_scores, unit_columns
from jaxcca.stats.sums import inverse_sqrt

# The chance that noise passes the F test: for the first term, and for later ones, when Z is known not to be linear.
_FIRST, _LATER = 0.004, 0.05
_MOST_TERMS, _MOST_FUNCTIONS, _MOST_TRIED = 30, 800, 5
_MOST_SHARE = 0.6  # of the rows, that the functions of Z may use up
_AXES, _TARGETS, _FOLDS = 32, 16, 10
_OUTLYING = 4.0  # standard deviations. Residuals are clipped there, or one row would pick the terms
_RIDGE = 0.01  # on a held-out fit, so that a function that only the held-out rows have predicts nothing


class _Targets(NamedTuple):
    """The views' canonical variates, given the terms so far. A confound that is left is among them."""

    shared: np.ndarray  # rows × components: their sum over the views, with length 1
    by_view: list[np.ndarray]
    unadjusted: np.ndarray  # `shared`, with Z's effect still in it


class _Trial(NamedTuple):
    """How well a term predicts the component that it predicts best."""

    term: Term
    weights: np.ndarray  # from its functions' residuals to an orthonormal basis of them
    component: int
    share: float  # of that component's variance
    dof: int
    free: int  # the degrees of freedom that are left
    level: float  # of its test, once its rivals have had their part

    def is_significant(self, inflation: float = 1.0) -> bool:
        ratio = (self.share / self.dof) / ((1 - self.share) / self.free)
        return special.fdtrc(self.dof, self.free, ratio / inflation) < self.level

    @property
    def gain(self) -> float:
        """By the Bayesian information criterion."""
        return -self.free * np.log1p(-self.share) - self.dof * np.log(self.free)


def find_terms(
    covariates: Covariates,
    views: Sequence[np.ndarray],
    basis: np.ndarray,
    units: np.ndarray,
    known: Sequence[Term] = (),
    needed: int = 2,
) -> Iterator[Term]:
    """Yield each term that passes an F test among its rivals, and predicts held-out rows better.

    Args:
        covariates: Z.
        views: A few columns for each view, from `leading_axes`.
        basis: Orthonormal columns that span a constant and the features of Z so far.
        units: A number for each row. Those with one number are held out together, and count as one in the test.
        known: The terms that the basis has already, beyond Z's columns.
        needed: How many of the views a term must predict better.
    """
    search = _Search(Candidates(covariates), basis, list(known))
    while len(search.chosen) < _MOST_TERMS and (targets := _targets(views, search.basis, needed)).shared.size:
        each = search.candidates.likely(targets.shared, targets.unadjusted, search.basis, search.chosen)
        trials = filter(None, (search.trial(term, rivals, targets) for term, rivals in each))
        ranked = sorted(filter(_Trial.is_significant, trials), key=lambda trial: -trial.gain)[:_MOST_TRIED]
        best = next((own for own in ranked if _holds_up(own, search, targets, units, needed)), None)
        if best is None:
            return
        if search.candidates.fitted_weights(best.term, search.chosen):
            turned = search.candidates.turned(best.term, targets.shared[:, best.component], search.basis)
            best = search.trial(turned, 1, targets) or best
        search.basis = np.hstack([search.basis, search.added(best)])
        search.chosen.append(best.term)
        yield best.term


class _Search:
    """The terms so far, and an orthonormal basis of them and of Z."""

    def __init__(self, candidates: Candidates, basis: np.ndarray, chosen: list[Term]) -> None:
        self.candidates, self.basis, self.chosen = candidates, basis, chosen
        self._most = min(_MOST_SHARE * len(basis), basis.shape[1] + _MOST_FUNCTIONS)
        self._spent: set[Term] = set()  # those with nothing more to add, or no room
        self._values: dict[Part, np.ndarray] = {}
        self._grams: dict[Term, tuple[np.ndarray, int]] = {}  # of a term's residuals from this much of the basis

    def functions(self, term: Term) -> np.ndarray:
        for part in set(term) - self._values.keys():
            self._values[part] = self.candidates.covariates.factor(part)(self.candidates.standardized)
        return np.hstack([products(self._values[part] for part in own) for own in with_margins(term)])

    def trial(self, term: Term, rivals: float, targets: _Targets) -> _Trial | None:
        if term in self._spent:
            return None
        functions = self.functions(term)
        gram, done = self._grams.get(term) or (functions.T @ functions, 0)
        spanned = self.basis[:, done:].T @ functions
        self._grams[term] = gram - spanned.T @ spanned, self.basis.shape[1]
        values, vectors = np.linalg.eigh(self._grams[term][0])
        is_new = values > least_squares_of(term)
        if not is_new.any() or self.basis.shape[1] + is_new.sum() > self._most:
            self._spent.add(term)
            return None
        weights = vectors[:, is_new] / np.sqrt(values[is_new])
        shares = np.square(weights.T @ (functions.T @ targets.shared)).sum(0).clip(max=1 - 1e-12)
        dof = int(is_new.sum()) + self.candidates.fitted_weights(term, self.chosen)
        free = max(len(functions) - self.basis.shape[1] - dof, 1)
        level = (_LATER if self.chosen else _FIRST) / rivals / len(shares)
        return _Trial(term, weights, int(shares.argmax()), shares.max(), dof, free, level)

    def added(self, trial: _Trial) -> np.ndarray:
        """Return an orthonormal basis of what the term adds."""
        return beside(self.functions(trial.term) @ trial.weights, self.basis)


def leading_axes(x: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return as many of a view's principal components as the rows can support."""
    return principal_scores(x, basis, int(np.clip((len(basis) - basis.shape[1]) // 8, 1, _AXES)))


def simplified(found: Sequence[Term]) -> list[Term]:
    """Return the terms with their margins, and without Z's own columns or what a finer term holds."""
    terms = list(dict.fromkeys(part for term in found for part in with_margins(term)))
    terms = [term for term in terms if len(term) > 1 or term[0].kind != "plain"]
    return [term for term in terms if not any(other != term and refines(other, term) for other in terms)]


def _targets(views: Sequence[np.ndarray], basis: np.ndarray, needed: int) -> _Targets:
    """Find them by Carroll's (1968) generalised CCA, which takes any number of views."""
    white, unadjusted = [], []
    for x in map(unit_columns, views):
        rest = beside(x, basis)
        values, vectors = np.linalg.eigh(rest.T @ rest)
        whitener = (vectors * inverse_sqrt(values, 1e-9))[:, values > 1e-9]
        white.append(rest @ whitener)
        unadjusted.append(x @ whitener)
    widths, both = [x.shape[1] for x in white], np.hstack(white)
    count = min(sorted(widths)[-2], _TARGETS) if needed > 1 else _AXES
    # The wider view's spare directions tie. Their principal axes order them, or rounding would.
    values, vectors = np.linalg.eigh(both.T @ both + np.diag(np.linspace(0, 1e-7, both.shape[1])))
    weights = vectors[:, values > 1e-6][:, ::-1][:, :count]

    def clipped(x: np.ndarray) -> np.ndarray:
        limit = _OUTLYING / np.sqrt(len(x))
        return unit_columns(beside(unit_columns(x).clip(-limit, limit), basis))

    by_view = [clipped(x @ own) for x, own in zip(white, np.vsplit(weights, np.cumsum(widths)[:-1]), strict=True)]
    return _Targets(clipped(both @ weights), by_view, np.hstack(unadjusted) @ weights)


def _holds_up(trial: _Trial, search: _Search, targets: _Targets, units: np.ndarray, needed: int) -> bool:
    """Whether the term predicts the views better where it was not fitted, and is significant by its errors there."""
    variates = np.column_stack([x[:, trial.component] for x in (targets.shared, *targets.by_view)])
    folds = np.random.default_rng(0).permutation(units.max() + 1)[units] % _FOLDS
    are_groups, added = units.max() + 1 < len(units), search.added(trial)
    # The earlier terms have seen the held-out rows. That tells little of one row, but much of a whole group.
    earlier = search.basis if are_groups else search.basis[:, :0]
    before, after = (_held_out_errors(x, variates, folds) for x in (earlier, np.hstack([earlier, added])))
    is_better = np.square(after).sum(0) < np.square(before).sum(0)
    # Groups and unequal spread make the slopes vary more than the F test supposes (Rao and Scott 1984).
    variance = np.square(indicators(units).T @ (added * after[:, :1])).sum() / added.shape[1]
    supposed = (1 - trial.share) / trial.free if are_groups else np.square(after[:, 0]).mean()
    return is_better[1:].sum() >= needed and trial.is_significant(max(variance / supposed, 1))


def _held_out_errors(basis: np.ndarray, y: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return the errors of a regression on an orthonormal basis, with each fold fitted to the others."""
    errors, slopes = y.copy(), basis.T @ y
    for fold in np.unique(folds):
        held, x = folds == fold, basis[folds == fold]
        errors[held] -= x @ np.linalg.solve((1 + _RIDGE) * np.eye(x.shape[1]) - x.T @ x, slopes - x.T @ y[held])
    return errors
