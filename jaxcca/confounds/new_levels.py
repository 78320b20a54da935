"""Levels of Z that a fit has not seen, such as a new site. Each gets an offset from its own rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxcca._core.arrays import formula, is_traced, to_host
from jaxcca._core.batch import MIN_NEW_ROWS
from jaxcca._core.errors import InputError, brief, warn
from jaxcca._core.types import Dense, Matrix
from jaxcca.confounds.splines import Levels, Spline, Terms
from jaxcca.data.inputs import Inputs
from jaxcca.data.schema import Schema
from jaxcca.stats.affine import Affine, dense
from jaxcca.transforms.transform import Transform, step_of

_MOST_NAMED = 1000
_OUTLYING = 5.0  # standard deviations of a score


def terms_of(*transforms: Transform | None) -> Iterator[tuple[Affine, Terms]]:
    """Yield the scaling and the terms of each transform of Z that has any."""
    for transform in transforms:
        if (terms := step_of(transform, Terms)) and (scaling := step_of(transform, Affine)):
            yield to_host((scaling, terms))


def used_columns(transform: Transform | None, width: int) -> np.ndarray:
    """Mark the columns of Z's matrix that the model regresses on. Stated terms may leave some out."""
    if (terms := step_of(transform, Terms)) is None or is_traced(terms):
        return np.ones(width, bool)
    in_terms = (np.asarray(factor.weights).any(1) for term in terms.terms for factor in term)
    return np.any([np.isin(np.arange(width), terms.kept), *in_terms], 0)


def require_within_curves(
    z: Matrix, scores: np.ndarray, raw_scores: Callable[[], Dense], *transforms: Transform | None
) -> None:
    """Stop at a row past the end of a curve whose view has gone on. The curve stays level, so Z is in its scores."""
    if not (is_outlying := abs(scores) > _OUTLYING).any():
        return
    is_past = np.zeros(len(scores), bool)
    for scaling, terms in terms_of(*transforms):
        for factor in (factor for term in terms.terms for factor in term):
            if isinstance(factor.spline, Spline) and factor.spline.bends is not None and not factor.spline.runs_on:
                x = scaling(to_host(z)) @ factor.weights[:, 0]
                is_past |= (x < factor.spline.knots[0]) | (x > factor.spline.knots[-1])
    if not is_past.any():
        return
    has_gone_on = (is_outlying & (abs(scores) < abs(np.asarray(raw_scores())))).any(1)
    if len(rows := np.flatnonzero(is_past & has_gone_on)):
        raise InputError(
            f"Z lies past the training rows in row(s) {brief(rows.tolist())}, where its curved effect is not known "
            "and stays in the scores; leave those rows out, or fit on rows that reach as far"
        )


def codes_of(each: Sequence[Terms]) -> np.ndarray | None:
    """Return the (column, value) of each number in Z that some term takes for a label."""
    factors = (factor for terms in each for term in terms.terms for factor in term)
    coded = {int(np.abs(f.weights).argmax()): f.spline.codes for f in factors if isinstance(f.spline, Levels)}
    return np.array([(column, code) for column, codes in coded.items() for code in codes], float) if coded else None


def first_lone_code(inputs: Inputs, codes: np.ndarray) -> str | None:
    """Name a column of Z in which a single row has some code, and so an offset that gives that row away."""
    z = to_host(inputs.rows.given)
    for column in np.unique(codes[:, 0]).astype(int):
        if np.unique(z[:, column], return_counts=True)[1].min() == 1:
            return inputs.schemas.flat[-1].names[column]
    return None


def new_levels(schema: Schema, given: Any, z: Matrix, used: np.ndarray, codes: Dense | None) -> dict[str, np.ndarray]:
    """Return a mask of the rows of each label, and each coded number, that the fit has not seen."""
    names = schema.names if codes is not None else []
    if schema.levels:
        each = zip(schema.levels, schema.spans, strict=True)
        schema = schema._replace(levels=[levels if used[span].any() else None for levels, span in each])
    named = schema.new_levels(given)
    if codes is None or is_traced(z, codes):
        return named
    codes = np.asarray(codes)
    for column in np.unique(codes[:, 0]).astype(int):
        values = np.ravel(dense(to_host(z)[:, [column]]))
        for value in np.setdiff1d(values, codes[codes[:, 0] == column, 1].astype(values.dtype)):
            named[f"{value:g} in column {names[column]!r}"] = rows = values == value
            if rows.sum() < MIN_NEW_ROWS and len(named) > _MOST_NAMED:  # these are no codes, and the call will stop
                return named
    return named


def indicators_of(named: dict[str, np.ndarray], z: Matrix, first: Affine | None) -> np.ndarray:
    """Return rows × indicators of the levels that need an offset. `first` is the first map that Z meets."""
    for name, rows in named.items():
        if rows.sum() < MIN_NEW_ROWS:
            raise InputError(
                f"Z holds {name}, which was not seen in fit, in {rows.sum()} row(s), first in row {rows.argmax()}; "
                f"its offset takes at least {MIN_NEW_ROWS}. Pass more of its rows together, or correct the label"
            )
    unused = [] if is_traced(z, first) else list(unused_indicators(z, first).T)
    return np.array([*named.values(), *unused], float).T


def unused_indicators(z: Matrix, first: Affine | None) -> np.ndarray:
    """Return the columns that were 0 in all the rows of the fit, and now mark some rows."""
    if first is not None and len(first.mean) >= z.shape[1]:
        mean, weights = (np.asarray(part)[: z.shape[1]] for part in first[:2])
        if len(unused := np.flatnonzero((abs(mean) < 1e-9) & ~weights.reshape(len(mean), -1).any(1))):
            columns = dense(to_host(z)[:, unused])
            return columns[:, np.isin(columns, (0, 1)).all(0) & columns.any(0)]
    return np.zeros((0, 0))


def without_lone_rows(inputs: Inputs) -> Inputs:
    """Leave out each row that is alone in a level of Z. It has no residual, and its offset would give it away."""
    if not inputs.has_table_z:
        return inputs
    while (found := _lone_rows(inputs.rows.given))[0]:
        is_lone = np.asarray(found[1])
        if inputs.rows.size - is_lone.sum() < 2:
            raise InputError("each row has a level of Z to itself, so nothing is left of it; leave any id out of Z")
        inputs = inputs.take(np.flatnonzero(~is_lone))
    return inputs


@formula()
def _lone_rows(z: Dense) -> tuple[Dense, Dense]:
    """Return whether some row is the only one that an indicator marks, and a mask of those rows."""
    is_lone = ((z == 1) & ((z != 0).sum(0) == 1)).any(1)
    return is_lone.any(), is_lone


def without_offsets(scores: Dense, indicators: np.ndarray) -> Dense:
    """The scores of each known level have a mean of 0, and so then do those of each new one."""
    return _less_fit(scores, indicators, np.linalg.pinv(indicators)) if indicators.size else scores


@formula()
def _less_fit(scores: Dense, indicators: Dense, inverse: Dense) -> Dense:
    return (scores - indicators @ (inverse @ scores)).astype(scores.dtype)


def unpredictable(named: dict[str, np.ndarray]) -> np.ndarray | None:
    """Return a column that is NaN for the rows of a new level, whose offset in another view cannot be known; else 1."""
    if not named:
        return None
    is_new = np.any(list(named.values()), 0)
    cause = f"Z holds {next(iter(named))}, which was not seen in fit, so its offset in the other view is not known"
    if is_new.all():
        raise InputError(f"{cause}; correct the label, or predict without Z")
    warn(f"{cause}: {is_new.sum()} row(s) are NaN, first row {is_new.argmax()}; predict those without Z")
    return np.where(is_new, np.nan, 1.0)[:, None]
