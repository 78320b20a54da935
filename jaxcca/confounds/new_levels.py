"""New rows whose Z the fit has not seen: a new level, such as a site, or a number past the end of a curve.

A new level gets an offset from its own rows. A row past the end of a curve stops the call if Z shows in its scores.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from jaxcca._core.arrays import formula, is_traced, to_host
from jaxcca._core.batch import MIN_NEW_ROWS
from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError, brief, warn
from jaxcca._core.types import Dense, Matrix
from jaxcca.confounds.terms import Columns, Spline, terms_of
from jaxcca.data.tables.schema import Schema
from jaxcca.transforms.transform import Transform

RowMask = Bool[np.ndarray, " rows"]

_MOST_LEVELS = 1000  # with more new numbers in a column, they are no codes, and listing the rest would be slow
_OUTLYING = 5.0  # standard deviations of a score, which normal noise all but never reaches


def new_levels(schema: Schema, given: Any, z: Matrix, used: np.ndarray, codes: Dense | None) -> dict[str, RowMask]:
    """Return the rows of each label, and of each coded number, that the fit has not seen, by its description.

    Args:
        schema: How the fit read Z.
        given: The new rows' Z, as the user passed it.
        z: The same as a matrix.
        used: A mask of the matrix's columns that the model regresses on. A new label in another does not matter.
        codes: From `terms.codes_of`.
    """
    used_schema = schema
    if schema.levels:
        columns = zip(schema.levels, schema.spans, strict=True)
        used_schema = schema._replace(levels=[levels if used[span].any() else None for levels, span in columns])
    unseen = used_schema.new_levels(given)
    if codes is None or is_traced(z, codes):
        return unseen

    names = schema.names
    code_columns, code_values = np.asarray(codes).T
    for column in np.unique(code_columns).astype(int):
        values = np.ravel(dense(to_host(z)[:, [column]]))
        known = code_values[code_columns == column].astype(values.dtype)
        for value in np.setdiff1d(values, known):
            mask = values == value
            unseen[f"{value:g} in column {names[column]!r}"] = mask
            if mask.sum() < MIN_NEW_ROWS and len(unseen) > _MOST_LEVELS:  # the call will stop at this one
                return unseen
    return unseen


def offset_masks(unseen: dict[str, RowMask]) -> list[RowMask]:
    """Return the rows of each of the `new_levels`. Raise `InputError` if one has too few to estimate its offset."""
    for name, mask in unseen.items():
        if mask.sum() < MIN_NEW_ROWS:
            raise InputError(
                f"Z holds {name}, which was not seen in fit, in {mask.sum()} row(s), first in row {mask.argmax()}; "
                f"its offset takes at least {MIN_NEW_ROWS}. Pass more of its rows together, or correct the label"
            )
    return list(unseen.values())


def without_offsets(scores: Dense, indicators: Float[np.ndarray, "rows levels"]) -> Dense:
    """Return the scores with a mean of 0 in each new level, as those of each known level have."""
    if not indicators.size:
        return scores
    return _residuals(scores, indicators, np.linalg.pinv(indicators))


@formula()
def _residuals(scores: Dense, indicators: Dense, pseudoinverse: Dense) -> Dense:
    return (scores - indicators @ (pseudoinverse @ scores)).astype(scores.dtype)


def unpredictable(unseen: dict[str, RowMask]) -> Float[np.ndarray, "rows 1"] | None:
    """Return a factor for predictions that is NaN in the rows of the `new_levels` and 1 elsewhere, and warn of them.

    A new level's offset in the other view cannot be known. The result is None if there is no new level.
    """
    if not unseen:
        return None
    is_new = np.any(list(unseen.values()), 0)
    cause = f"Z holds {next(iter(unseen))}, which was not seen in fit, so its offset in the other view is not known"
    if is_new.all():
        raise InputError(f"{cause}; correct the label, or predict without Z")
    warn(f"{cause}: {is_new.sum()} row(s) are NaN, first row {is_new.argmax()}; predict those without Z")
    return np.where(is_new, np.nan, 1.0)[:, None]


def first_lone_code(z: Columns, codes: Float[np.ndarray, "codes 2"], names: Sequence[str]) -> str | None:
    """Return the name of a column of Z in which a single row has some code. Its offset would give that row away."""
    for column in np.unique(codes[:, 0]).astype(int):
        _, counts = np.unique(z[:, column], return_counts=True)
        if counts.min() == 1:
            return names[column]
    return None


def require_within_curves(
    z: Matrix, scores: Columns, raw_scores: Callable[[], Dense], *transforms: Transform | None
) -> None:
    """Raise `InputError` for a row that lies past the end of a curve of Z, and whose scores are outlying.

    The curve stays level there. If the view has gone on changing with Z, the rest of that effect is in the scores.
    `raw_scores` gives the scores before Z was removed, which must then be larger still.
    """
    is_outlying = abs(scores) > _OUTLYING
    if not is_outlying.any():
        return
    is_past = np.zeros(len(scores), bool)
    for scaling, terms in terms_of(*transforms):
        for factor in terms.factors:
            spline = factor.spline
            if isinstance(spline, Spline) and spline.bends is not None and not spline.runs_on:
                x = scaling(to_host(z)) @ factor.weights[:, 0]
                is_past |= (x < spline.knots[0]) | (x > spline.knots[-1])
    if not is_past.any():
        return
    was_larger = abs(scores) < abs(np.asarray(raw_scores()))
    rows = np.flatnonzero(is_past & (is_outlying & was_larger).any(1))
    if len(rows):
        raise InputError(
            f"Z lies past the training rows in row(s) {brief(rows.tolist())}, where its curved effect is not known "
            "and stays in the scores; leave those rows out, or fit on rows that reach as far"
        )
