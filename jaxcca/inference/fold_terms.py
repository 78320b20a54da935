"""Held-out scores of a partial model, with the terms of Z that its one search found."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxcca._core.arrays import to_host
from jaxcca._core.batch import MIN_NEW_ROWS
from jaxcca.confounds.formula import parse
from jaxcca.confounds.terms import Covariates
from jaxcca.data.inputs import Inputs
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import with_features
from jaxcca.inference.folds import Folds, Held
from jaxcca.inference.held import held_out
from jaxcca.linear._penalized import PenalizedModel
from jaxcca.stats.bases import indicators


def held_out_scores(
    models: Sequence[PenalizedModel], fitted: Fitted | None, inputs: Inputs, folds: Folds
) -> Iterator[Held]:
    """Yield each fold's held-out sums, with Z as `fitted` regresses on it."""
    if fitted is None or not fitted.terms or not leaves_out_a_level(fitted, inputs, folds):
        yield from held_out(models, with_features(fitted, inputs.rows), folds)
        return
    # A level that is left out must get the others' common slope. So each fold builds the terms from its own rows.
    rows, schema = to_host(inputs.rows), inputs.schemas.flat[-1]
    terms = parse(fitted.terms, schema, fitted.model.traits.spline_dof)
    offsets = [indicators(levels).toarray() for levels in _coded_levels(fitted, inputs)]
    for (is_seen, _), left_out, scored in zip(folds.masks(), folds.left_out, folds.scored, strict=True):
        scaling, own = Covariates(rows.given[is_seen], schema).features(terms).steps
        added = own.replace(kept=())(scaling(rows.given))
        features = np.hstack([rows.given[:, list(own.kept)], *offsets, added])
        yield from held_out(models, rows._replace(given=features), Folds(folds.n_rows, [left_out], [scored]))


def leaves_out_a_level(fitted: Fitted, inputs: Inputs, folds: Folds) -> bool:
    """Whether some fold holds all the rows of a level of Z, and enough of them to be scored."""
    for levels in (*inputs.label_codes(), *_coded_levels(fitted, inputs)):
        counts = np.bincount(levels)
        absent = (np.bincount(levels[rows], minlength=len(counts)) for rows in folds.left_out)
        if any(((own == counts) & (counts >= MIN_NEW_ROWS)).any() for own in absent):
            return True
    return False


def _coded_levels(fitted: Fitted, inputs: Inputs) -> list[np.ndarray]:
    """Return each row's level, for each column of numbers that a term takes for labels."""
    if (codes := fitted.diagnostics.codes) is None:
        return []
    z = to_host(inputs.rows.given)
    return [np.unique(z[:, column], return_inverse=True)[1] for column in np.unique(codes[:, 0]).astype(int)]
