"""The search and the check, applied to a fitted partial model.

`adjusted` adds the terms of Z that a fit lacks, fits again, and stops if Z is still in the scores. A `Trial` keeps a
sample of a model's scores, by which `fit` compares the leaks of its candidates and later makes the table of leaks.
The statistics themselves are in `search`, `leaks` and `evidence`, which take only arrays.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Batch
from jaxcca._core.devices import peek
from jaxcca._core.errors import LeakError, warn
from jaxcca._core.model import M
from jaxcca._core.types import Dense
from jaxcca.confounds import leaks
from jaxcca.confounds.evidence import Evidence
from jaxcca.confounds.formula import spline_columns
from jaxcca.confounds.new_levels import first_lone_code
from jaxcca.confounds.search import find_terms, leading_axes, simplified
from jaxcca.confounds.terms import (
    Basis,
    Columns,
    Covariates,
    Part,
    Term,
    Units,
    codes_of,
    terms_of,
    write_formula,
    write_term,
)
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.fitting.result import Fitted, with_diagnostics
from jaxcca.fitting.scoring import features_of, head_inputs, score_rows, scores_of
from jaxcca.inference.dependence import Dependence
from jaxcca.linear._solution import repeated_shares
from jaxcca.stats.whitening import regressors
from jaxcca.transforms.transform import Transform

Refit = Callable[[Transform], Fitted]  # it takes further features of Z, and regresses on those too

# The search and the check read a sample of the rows. It is small until Z is known not to be linear.
_FIRST_LOOK = 1024  # rows, at least
_LOOK_PER_ROOT = 16  # a leak matters from about 1/√n of the variance, and this many times √n rows show one that size
_LOOK_PER_COLUMN = 4  # rows for each column of Z, so that its linear effect leaves most of them free
_LOOKS_IN_SEARCH = 10  # the search takes this many times the rows of the look that found a first term
_CHECKED_ROWS = 8192  # for the check of a fit with added terms
_WIDE = 32  # columns of Z. Among more, further rows bring hardly any nearer neighbour
_COMPONENTS = 16  # leading scores that are searched and checked. A confound that matters is among them

_MOST_REFITS = 3  # new scores may show terms that the first did not
_EDGE_LEAK = 0.1  # the correlation that may come of guessing at the edges of Z
_TERMS_SHOWN = 5  # in an error
_TRIAL_ROWS = 3000  # of the training rows, and as many held-out ones. These two bound the time of the forests
_TRIAL_COMPONENTS = 32


def adjusted(fitted: Fitted, refit: Refit, inputs: Inputs, had_search: bool = False) -> Fitted:
    """Return the model with the terms of Z that it lacked, unless the user stated them, and check that Z has gone.

    If Z has not, a searched model raises `LeakError`, and any other gets a caveat. Networks that `had_search` before
    their training get another only if they fail the check.
    """
    traits = fitted.model.traits
    if inputs.schemas.given is None:
        return fitted
    reason = _why_unchecked(inputs)
    if reason:
        caveat = f"Z was not searched or checked, since {reason}"
        return with_diagnostics(_with_terms_recorded(fitted, inputs), caveat=caveat)
    if inputs.schemas.given.is_labels:  # each level has its offset, and there is no other shape
        return fitted
    if had_search:
        fitted = _with_terms_recorded(fitted, inputs)
        if not _leak_by_neighbours(fitted, inputs):
            return fitted

    if traits.is_searched and _lacks_a_term(fitted, inputs):
        fitted = _searched(fitted, refit, inputs)
    fitted = _with_terms_recorded(fitted, inputs)
    finding = _leak_by_neighbours(fitted, inputs)
    if finding is None:
        finding = _leak_at_the_edges(fitted, inputs)
    if finding is None:
        return fitted
    if traits.is_searched:
        raise _leak_error(fitted, finding)
    if traits.terms is None:
        warn(f"Z may still be in both views, and the correlations may be its own: {finding}")
    return with_diagnostics(fitted, caveat=f"Z still predicts both views: {finding}")


def dependence_of(fitted: Fitted, inputs: Inputs) -> Dependence:
    """Return how the rows depend on each other, given the model's features of Z.

    Z's columns alone would not do, since a curve that was left in could pass for a series.
    """
    return Dependence.of(inputs, functools.partial(features_of, fitted))


def with_terms_of(fitted: Fitted, model: M) -> M:
    """Return a model that regresses on what this fit did, so that its refits need no search of their own."""
    new = model.traits
    old = fitted.model.traits
    is_alike = (new.splines, new.spline_dof, new.terms) == (old.splines, old.spline_dof, old.terms)
    if not new.is_searched or not is_alike or new.closed_form or fitted.schemas.given is None:
        return model
    if fitted.diagnostics.added:
        return model.replace(splines=None, terms=fitted.terms)
    return model if new.splines else model.replace(splines=())


def _why_unchecked(inputs: Inputs) -> str | None:
    """Return the reason that Z can be neither searched nor checked, if there is one."""
    if not inputs.has_table_z:
        return "it is text or images"
    if any(schema.vocabulary for schema in inputs.schemas.views):
        return "the views are text"
    if inputs.on_disk:
        return "the rows are on disk"
    if inputs.rows.size < leaks.MIN_ROWS:
        return f"that takes {leaks.MIN_ROWS} rows"
    return None


def _rows_for_a_look(inputs: Inputs) -> int:
    """Return how many rows it takes to see whether any term is missing."""
    n_rows, n_columns = inputs.rows.given.shape
    return max(_FIRST_LOOK, int(_LOOK_PER_ROOT * n_rows**0.5), _LOOK_PER_COLUMN * n_columns)


def _rows_to_search(inputs: Inputs) -> int:
    return _LOOKS_IN_SEARCH * _rows_for_a_look(inputs)


def _lacks_a_term(fitted: Fitted, inputs: Inputs) -> bool:
    """Return whether a search of a few rows finds a first term."""
    terms = _missing_terms(fitted, inputs, Dependence.stated(inputs).units, _rows_for_a_look(inputs))
    return next(terms, None) is not None


def _searched(linear: Fitted, refit: Refit, inputs: Inputs) -> Fitted:
    """Return the model fitted again with all the terms that it lacked."""
    covariates = Covariates(inputs.rows.given, inputs.schemas.flat[-1])

    def search(units: Units) -> Fitted:
        fitted = linear
        terms: list[Term] = []
        for _ in range(_MOST_REFITS):
            missing = list(_missing_terms(fitted, inputs, units, _rows_to_search(inputs), terms))
            if not missing:
                break
            terms += missing
            scaling, curves = covariates.features_with(simplified(terms))
            curves = dataclasses.replace(curves, kept=())  # the model has Z's columns already
            fitted = refit(Transform((scaling, curves)))
        return fitted

    # A confound can pass for a series, and a series for a confound. So ask how the rows depend once the terms are off.
    assumed_units = Dependence.unordered(inputs).units
    fitted = search(assumed_units)
    units = dependence_of(fitted, inputs).units
    return fitted if np.array_equal(units, assumed_units) else search(units)


def _missing_terms(
    fitted: Fitted, inputs: Inputs, units: Units, size: int, known: Sequence[Term] = ()
) -> Iterator[Term]:
    """Yield the terms that the model lacks, from a search of `size` rows. It has the `known` ones already."""
    rows, units = _sample(inputs.rows, units, size)
    views, basis = _views_and_basis(fitted, rows)
    return find_terms(Covariates(rows.given, inputs.schemas.flat[-1]), views, basis, units, known)


def _views_and_basis(fitted: Fitted, rows: Batch) -> tuple[list[Columns], Basis]:
    """Return a few columns for each view, in which to look for Z; and a basis of the model's features of Z.

    The columns are the view's scores. Those of few rows are partly chance, so a dense view adds its leading axes.
    """
    outputs = to_host(head_inputs(fitted, rows))
    basis = regressors(outputs.given, rows.size)
    scores = [head.scores(x) for head, x in zip(fitted.heads, outputs.views, strict=True)]
    views = _leading_scores(scores, rows.present)
    for view, x in enumerate(rows.views):
        if not sparse.issparse(x) and rows.present is None:
            views[view] = np.hstack([views[view], leading_axes(x, basis)])
    return views, basis


def _leak_by_neighbours(fitted: Fitted, inputs: Inputs) -> str | None:
    """Say what correlation Z still gives a component, if it gives any."""
    if fitted.diagnostics.added:
        size = _CHECKED_ROWS
    elif inputs.rows.given.shape[1] <= _WIDE:
        size = 2 * _FIRST_LOOK
    else:
        size = _FIRST_LOOK
    curves = fitted.curves or _curves_declined(fitted, inputs)

    def correlations(dependence: Dependence) -> Float[np.ndarray, " components"]:
        rows, units = _sample(inputs.rows, dependence.units, size)
        scores = _leading_scores(score_rows(fitted, rows).views, rows.present)
        spaces = leaks.neighbour_spaces(rows.given, fitted.transforms.given, curves)
        return leaks.neighbour_leaks(scores, fitted.model.pairs(fitted.n_views), spaces, units).max(0)

    # Rows may be alike for another reason. Only if they seem to leak is it worth asking how they depend.
    if not correlations(Dependence.stated(inputs)).any():
        return None
    leak = correlations(dependence_of(fitted, inputs))
    if not leak.any():
        return None
    return f"it gives component {leak.argmax() + 1} a correlation of about {leak.max():.2f}"


def _curves_declined(fitted: Fitted, inputs: Inputs) -> Transform | None:
    """Return the first terms that a search would add to a model that has asked for lines alone.

    The model does not get them. They only tell the check in which few columns of Z to seek neighbours.
    """
    traits = fitted.model.traits
    if traits.is_searched or traits.terms is not None:
        return None
    missing = _missing_terms(fitted, inputs, Dependence.stated(inputs).units, _rows_for_a_look(inputs))
    terms = list(itertools.islice(missing, leaks.LEADING_TERMS))
    if not terms:
        return None
    covariates = Covariates(inputs.rows.given, inputs.schemas.flat[-1])
    return Transform(covariates.features_with(terms))


def _leak_at_the_edges(fitted: Fitted, inputs: Inputs) -> str | None:
    """Say so if the added terms cannot predict the outermost rows. Scores that are free of Z do not need that."""
    if not fitted.diagnostics.added or fitted.model.traits.invariance:
        return None
    rows, _ = _sample(inputs.rows, Dependence.stated(inputs).units, _rows_to_search(inputs))
    spaces = []
    for z in leaks.term_spaces(rows.given, fitted.transforms.given, fitted.curves):
        has_edges = [len(np.unique(column)) > 2 for column in z.T]  # a rare level is no edge
        if any(has_edges):
            spaces.append(z[:, has_edges])
    if not spaces:
        return None
    views, basis = _views_and_basis(fitted, rows)
    leak = leaks.leak_at_the_edges(views, basis, spaces)
    if leak <= _EDGE_LEAK:
        return None
    return f"its effect where it is most extreme is a guess, and could give new rows a correlation of {leak:.2f}"


def _sample(rows: Batch, units: Units, size: int) -> tuple[Batch, Units]:
    """Return at most `size` random rows on the host, in their order, and their units."""
    if rows.size <= size:
        return to_host(rows), units
    picked = np.sort(np.random.default_rng(0).choice(rows.size, size, replace=False))
    # `peek` copies a small array to the host whole, which spares a device a program for each size of sample.
    sample = jax.tree.map(lambda x: peek(x, picked) if isinstance(x, jax.Array) else x[picked], rows)
    return sample, renumbered(units[picked])


def _leading_scores(scores: Sequence[Dense], present: np.ndarray | None) -> list[Columns]:
    """Return each view's leading scores in float64, with 0 where a row lacks the view."""
    leading = [np.asarray(x[:, :_COMPONENTS], float) for x in scores]
    if present is None:
        return leading
    return [np.where(present[:, [view]], x, 0) for view, x in enumerate(leading)]


def _with_terms_recorded(fitted: Fitted, inputs: Inputs) -> Fitted:
    """Record the terms that a search added, their whole formula, and the numbers that any term takes for labels."""
    steps = [terms for _, terms in terms_of(fitted.transforms.given, fitted.curves)]
    if not steps:
        return fitted
    schema = fitted.schemas.flat[-1]
    traits = fitted.model.traits
    added = tuple(dict.fromkeys(name for terms in steps for name in terms.names))
    formula = None
    if added:
        columns = spline_columns(traits.splines, schema) if traits.splines else []
        stated = [write_term((Part("s", (column,), traits.spline_dof),), schema) for column in columns]
        formula = write_formula([*stated, *added], schema)
    codes = codes_of(factor for terms in steps for factor in terms.factors)
    lone_code = None if codes is None else first_lone_code(to_host(inputs.rows.given), codes, schema.names)
    return with_diagnostics(fitted, added=added, terms=formula, codes=codes, lone_code=lone_code)


def _leak_error(fitted: Fitted, finding: str) -> LeakError:
    """Return the error for a fit that leaves Z in both views, with the ways out."""
    added = fitted.diagnostics.added[:_TERMS_SHOWN]
    with_added = f", with {' + '.join(added)}" if added else ""
    or_dpcca = "" if fitted.model.traits.closed_form else ", or the default DPCCA"
    return LeakError(
        f"Z still predicts both views once its effect is removed{with_added}: {finding}; use a Z of only the columns "
        f"that matter, the logarithm or ranks of any with a long tail, or more rows{or_dpcca}. To accept that, state "
        "the terms to remove (terms=, --terms), or for lines alone set splines=() (--set 'splines=()')",
        fitted,
    )


class Trial:
    """A sample of a partial model's scores, on rows that it has `seen` and then on any `held` out. It keeps no view.

    Attributes:
        plain: Each view's scores, taken without Z.
        given: Each view's scores, taken with Z.
        first: The first held-out row, or 0 if there is none.
        level: The share of a test's usual level that this model gets, since the same rows chose it among others.
    """

    def __init__(self, fitted: Fitted, seen: Inputs, held: Inputs | None = None, level: float = 1.0) -> None:
        parts = [seen] if held is None else [seen, held]
        samples = [part.rows._replace(groups=part.units).host_sample(_TRIAL_ROWS) for part in parts]
        scores = [scores_of(fitted, rows) for rows in samples]
        self.plain, self.given = jax.tree.map(lambda *blocks: np.vstack(blocks)[:, :_TRIAL_COMPONENTS], *scores)
        self.first = 0 if held is None else samples[0].size
        self.level = level

        z = np.vstack([rows.given for rows in samples])
        self._width = z.shape[1]
        self._spaces = leaks.neighbour_spaces(z, fitted.transforms.given, fitted.curves)
        self._predictors = leaks.leak_predictors(fitted.transforms.given, z)

        # These two are of the rows that are judged, which are the held-out ones if there are any.
        self._groups = samples[-1].groups
        self._weights = samples[-1].weights
        # Each part numbers its units from 0, so those of the first become even and those of the second odd.
        units = [np.arange(rows.size) if rows.groups is None else rows.groups for rows in samples]
        self._units = np.concatenate([2 * numbers + part for part, numbers in enumerate(units)])

    @property
    def held(self) -> Batch:
        """The scores of the held-out rows, given Z."""
        return Batch(tuple(x[self.first :] for x in self.given), weights=self._weights, groups=self._groups)

    @property
    def repeated(self) -> Float[np.ndarray, " components"]:
        """The share of each score that the earlier ones predict, in the view where it is largest."""
        if self.given[0].shape[1] == 1:
            return np.zeros(1)
        return np.max([repeated_shares(x) for x in self.given], 0)

    @functools.cached_property
    def leaks(self) -> Float[np.ndarray, "2 views components"]:
        """The share of each score that its neighbours in Z predict: first of `plain`, and then of `given`."""
        all_scores = [*self.plain, *self.given]
        with_itself = [(number, number) for number in range(len(all_scores))]
        shares = []
        # The rows that the model was fitted to can only hide a leak, so the others are also judged apart.
        for start in {0, self.first}:
            scores = [x[start:] for x in all_scores]
            spaces = [z[start:] for z in self._spaces]
            shares.append(leaks.neighbour_leaks(scores, with_itself, spaces, renumbered(self._units[start:])))
        return np.max(shares, 0).reshape(2, len(self.plain), -1)

    def evidence(self) -> Evidence:
        """Grow the forests, and return what they find. There are p-values only if rows were held out."""
        evidence = Evidence.of(
            self.plain, self.given, self._predictors, self.first, self._groups, width=self._width, weights=self._weights
        )
        if not self.first or evidence.p is None:
            return evidence._replace(p=None)
        return evidence._replace(p=np.minimum(evidence.p / self.level, 1))
