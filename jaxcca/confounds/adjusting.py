"""Is Z gone? After a partial fit, add the terms of Z that are missing and fit again; then check, or stop."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from scipy import sparse

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.devices import peek
from jaxcca._core.errors import LeakError, warn
from jaxcca._core.model import M
from jaxcca.confounds import leaks
from jaxcca.confounds.formula import with_every_column, written
from jaxcca.confounds.new_levels import codes_of, first_lone_code, terms_of, used_columns
from jaxcca.confounds.search import find_terms, leading_axes, simplified
from jaxcca.confounds.terms import Covariates, Part, Term
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.fitting.assembling import with_diagnostics
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import features_of, head_inputs, score_rows
from jaxcca.inference.dependence import Dependence
from jaxcca.stats.affine import dense
from jaxcca.stats.bases import regressors
from jaxcca.transforms.given import with_terms
from jaxcca.transforms.transform import Transform

Refit = Callable[[Transform], Fitted]  # it takes further features of Z, and regresses on those too

_FIRST_LOOK, _CHECKED = 1024, 8192  # rows
_WIDE = 32  # columns of Z. Among more, further rows bring hardly any nearer neighbour
_AT_THE_EDGES = 0.1  # the correlation that may come of guessing there
_COMPONENTS, _REFITS, _SPACES = 16, 3, 4


def adjusted(fitted: Fitted, refit: Refit, inputs: Inputs, had_search: bool = False) -> Fitted:
    """Search Z unless the user stated its terms, and check that it has gone.

    Networks that `had_search` before their training get another only if they fail the check.
    """
    traits = fitted.model.traits
    if inputs.schemas.given is None:
        return fitted
    if reason := _why_unchecked(inputs):
        return with_diagnostics(_with_names(fitted, inputs), caveat=f"Z was not searched or checked, since {reason}")
    if inputs.schemas.given.is_labels:  # each level has its offset, and there is no other shape
        return fitted
    if had_search and not _leak(fitted := _with_names(fitted, inputs), inputs):
        return fitted
    if traits.is_searched and any(_found(fitted, inputs, Dependence.stated(inputs), _rows_for_a_look(inputs))):
        fitted = _searched(fitted, refit, inputs)
    fitted = _with_names(fitted, inputs)
    if not (finding := _leak(fitted, inputs) or _guess_at_the_edges(fitted, inputs)):
        return fitted
    if traits.is_searched:
        raise _leak_error(fitted, finding)
    if traits.terms is None:
        warn(f"Z may still be in both views, and the correlations may be its own: {finding}")
    return with_diagnostics(fitted, caveat=f"Z still predicts both views: {finding}")


def dependence_of(fitted: Fitted, inputs: Inputs) -> Dependence:
    """Judge by what the model's features of Z leave, since a curve that was left in could pass for a series."""
    return Dependence.of(inputs, functools.partial(features_of, fitted))


def with_terms_of(fitted: Fitted, model: M) -> M:
    """Return a model that regresses on what this fit did, so that its refits need no search of their own."""
    ours, theirs = model.traits, fitted.model.traits
    is_alike = (ours.splines, ours.spline_dof, ours.terms) == (theirs.splines, theirs.spline_dof, theirs.terms)
    if not ours.is_searched or not is_alike or ours.closed_form or fitted.schemas.given is None:
        return model
    if not fitted.diagnostics.added:
        return model if model.traits.splines else model.replace(splines=())
    return model.replace(splines=None, terms=fitted.terms)


def spaces_of(fitted: Fitted, given: np.ndarray) -> list[np.ndarray]:
    """Return the columns of Z that the model uses, and then those of each leading term alone."""
    spaces = {}
    for scaling, terms in terms_of(fitted.transforms.given, fitted.curves):
        for term in terms.terms:
            weights = np.hstack([factor.weights for factor in term])
            spaces[weights.tobytes()] = scaling(given) @ weights
    return [
        given[:, used_columns(fitted.transforms.given, given.shape[1])],
        *itertools.islice(spaces.values(), _SPACES),
    ]


def _why_unchecked(inputs: Inputs) -> str | None:
    if not inputs.has_table_z:
        return "it is text or images"
    if any(schema.vocabulary for schema in inputs.schemas.views):
        return "the views are text"
    if inputs.on_disk:
        return "the rows are on disk"
    return f"that takes {leaks.MIN_ROWS} rows" if inputs.rows.size < leaks.MIN_ROWS else None


def _rows_for_a_look(inputs: Inputs) -> int:
    """A leak matters from about 1/√n of the variance, and these many rows show one of that size."""
    return max(_FIRST_LOOK, int(16 * inputs.rows.size**0.5), 4 * inputs.rows.given.shape[1])


def _rows_to_search(inputs: Inputs) -> int:
    return 10 * _rows_for_a_look(inputs)


def _searched(plain: Fitted, refit: Refit, inputs: Inputs) -> Fitted:
    covariates, size = Covariates(inputs.rows.given, inputs.schemas.flat[-1]), _rows_to_search(inputs)

    def search(dependence: Dependence) -> Fitted:
        fitted, terms = plain, list[Term]()
        for _ in range(_REFITS):  # new scores may show what the first did not
            if not (new := list(_found(fitted, inputs, dependence, size, terms))):
                break
            terms += new
            scaling, added = with_terms(covariates, simplified(terms)).steps
            fitted = refit(Transform((scaling, added.replace(kept=()))))
        return fitted

    # A confound can pass for a series, and a series for a confound. So ask how the rows depend once the terms are off.
    first = Dependence.unordered(inputs)
    fitted = search(first)
    dependence = dependence_of(fitted, inputs)
    return fitted if np.array_equal(dependence.units, first.units) else search(dependence)


def _found(
    fitted: Fitted, inputs: Inputs, dependence: Dependence, size: int, known: list[Term] | None = None
) -> Iterator[Term]:
    rows, units = _sample(inputs, dependence, size)
    views, basis = _views_and_basis(fitted, rows)
    return find_terms(Covariates(rows.given, inputs.schemas.flat[-1]), views, basis, units, known or ())


def _views_and_basis(fitted: Fitted, rows: Rows) -> tuple[list[np.ndarray], np.ndarray]:
    """The scores of few rows are partly chance, so each dense view's leading axes go beside them."""
    outputs = to_host(head_inputs(fitted, rows))
    basis = regressors(outputs.given, rows.size)
    views = _where_present(rows, [head.scores(x) for head, x in zip(fitted.heads, outputs.views, strict=True)])
    for view, x in enumerate(rows.views):
        if not sparse.issparse(x) and rows.present is None:
            views[view] = np.hstack([views[view], leading_axes(x, basis)])
    return views, basis


def _leak(fitted: Fitted, inputs: Inputs) -> str | None:
    """Say what correlation Z still gives a component, if it gives any."""
    size = 2 * _FIRST_LOOK if inputs.rows.given.shape[1] <= _WIDE else _FIRST_LOOK
    size = _CHECKED if fitted.diagnostics.added else size

    def shares(dependence: Dependence) -> np.ndarray:
        rows, units = _sample(inputs, dependence, size)
        scores = _where_present(rows, list(score_rows(fitted, rows).views))
        return leaks.leaks(scores, fitted.model.pairs(fitted.n_views), spaces_of(fitted, dense(rows.given)), units).max(
            0
        )

    # Rows may be alike for another reason. Only if they seem to leak is it worth asking how they depend.
    if not shares(Dependence.stated(inputs)).any() or not (found := shares(dependence_of(fitted, inputs))).any():
        return None
    return f"it gives component {found.argmax() + 1} a correlation of about {found.max():.2f}"


def _guess_at_the_edges(fitted: Fitted, inputs: Inputs) -> str | None:
    """Say so if the added terms cannot predict the outermost rows. Scores that are free of Z do not need that."""
    if not fitted.diagnostics.added or fitted.model.traits.invariance:
        return None
    rows = _sample(inputs, Dependence.stated(inputs), _rows_to_search(inputs))[0]
    # A rare level is no edge.
    spaces = [x[:, [len(np.unique(column)) > 2 for column in x.T]] for x in spaces_of(fitted, dense(rows.given))[1:]]
    spaces = [x for x in spaces if x.size]
    if not spaces or (share := leaks.at_the_edges(*_views_and_basis(fitted, rows), spaces)) <= _AT_THE_EDGES:
        return None
    return f"its effect where it is most extreme is a guess, and could give new rows a correlation of {share:.2f}"


def _sample(inputs: Inputs, dependence: Dependence, size: int) -> tuple[Rows, np.ndarray]:
    if inputs.rows.size <= size:
        return to_host(inputs.rows), dependence.units
    picked = np.sort(np.random.default_rng(0).choice(inputs.rows.size, size, replace=False))
    # A small array goes to the host whole, which spares a device a program for each size of sample.
    rows = jax.tree.map(lambda x: peek(x, picked) if isinstance(x, jax.Array) else x[picked], inputs.rows)
    return rows, renumbered(dependence.units[picked])


def _where_present(rows: Rows, scores: list[np.ndarray]) -> list[np.ndarray]:
    """Return the leading scores, with 0 where a row lacks the view."""
    present = np.ones((rows.size, len(scores))) if rows.present is None else rows.present
    return [x[:, :_COMPONENTS] * present[:, [view]] for view, x in enumerate(scores)]


def _with_names(fitted: Fitted, inputs: Inputs) -> Fitted:
    """Record the terms that a search added, their whole formula, and the numbers that they take for labels."""
    each = [terms for _, terms in terms_of(fitted.transforms.given, fitted.curves)]
    if not each:
        return fitted
    schema, traits = fitted.schemas.flat[-1], fitted.model.traits
    added = tuple(dict.fromkeys(name for terms in each for name in terms.names))
    starts = [span.start for span in schema.spans]
    stated = [
        (Part("s", (starts.index(schema.position(name, "splines")),), traits.spline_dof),)
        for name in traits.splines or ()
    ]
    formula = with_every_column([*(written(term, schema) for term in stated), *added], schema) if added else None
    codes = codes_of(each)
    lone_code = None if codes is None else first_lone_code(inputs, codes)
    return with_diagnostics(fitted, added=added, terms=formula, codes=codes, lone_code=lone_code)


def _leak_error(fitted: Fitted, finding: str) -> LeakError:
    added = f", with {' + '.join(fitted.diagnostics.added[:5])}" * bool(fitted.diagnostics.added)
    other = "" if fitted.model.traits.closed_form else ", or the default DPCCA"
    return LeakError(
        f"Z still predicts both views once its effect is removed{added}: {finding}; use a Z of only the columns that "
        f"matter, the logarithm or ranks of any with a long tail, or more rows{other}. To accept that, state the terms "
        "to remove (terms=, --terms), or for lines alone set splines=() (--set 'splines=()')",
        fitted,
    )
