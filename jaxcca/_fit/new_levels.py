"""Levels of Z that a fit has not seen, such as a new site. Each gets an offset from its own rows."""

from typing import Any

import numpy as np

from jaxcca._core.batch import MIN_NEW_ROWS
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Matrix
from jaxcca._formulas.affine import Affine, dense
from jaxcca._inputs.schema import Schema
from jaxcca._runtime.arrays import formula, is_traced, to_host
from jaxcca.transforms._splines import Terms
from jaxcca.transforms._transform import Transform, step_of


def read_given(schema: Schema, given: Any, first: Affine | None, curves: Transform | None) -> tuple[Matrix, np.ndarray]:
    """Z as a matrix, and rows × indicators of its new levels. `first` is the first map that Z meets."""
    z, named = schema.read(given, allows_new=True), schema.new_levels(given)
    is_known = not is_traced(z, first, curves)
    named |= _new_numbers(schema, z, to_host(curves)) if is_known else {}
    for name, rows in named.items():
        if rows.sum() < MIN_NEW_ROWS:
            raise InputError(
                f"Z holds {name}, which was not seen in fit, in {rows.sum()} row(s), first in row {rows.argmax()}; "
                f"its offset takes at least {MIN_NEW_ROWS}. Pass more of its rows together, or correct the label"
            )
    unused = list(unused_indicators(z, first).T) if is_known else []
    return z, np.array([*named.values(), *unused], float).T


def unused_indicators(z: Matrix, first: Affine | None) -> np.ndarray:
    """The columns that were 0 in all the rows of the fit, and now mark enough rows."""
    if first is not None and len(first.mean) >= z.shape[1]:
        mean, weights = (np.asarray(part)[: z.shape[1]] for part in first[:2])
        if len(unused := np.flatnonzero((abs(mean) < 1e-9) & ~weights.reshape(len(mean), -1).any(1))):
            columns = dense(to_host(z)[:, unused])
            return columns[:, np.isin(columns, (0, 1)).all(0) & (columns.sum(0) >= MIN_NEW_ROWS)]
    return np.zeros((0, 0))


def _new_numbers(schema: Schema, z: Matrix, curves: Transform | None) -> dict[str, np.ndarray]:
    """In the columns of whole numbers whose levels `fit` gave offsets. Those are splines that are not cubic."""
    terms, scaling, named = step_of(curves, Terms), step_of(curves, Affine), {}
    if terms is None or scaling is None:
        return {}
    for factor, *others in terms.terms:
        if not others and factor.spline and factor.spline.bends is None and len(factor.spline.knots) > 2:
            column = int(np.argmax(factor.weights))
            values = np.ravel(dense(to_host(z)[:, [column]]))
            known = (factor.spline.knots / scaling.weights[column] + scaling.mean[column]).round(3)
            for value in [] if (known % 1).any() else np.setdiff1d(values, known):
                named[f"{value:g} in column {schema.names[column]!r}"] = values == value
    return named


def without_offsets(scores: Dense, indicators: np.ndarray) -> Dense:
    """The scores of each known level have a mean of 0, and so then do those of each new one."""
    return _less_fit(scores, indicators, np.linalg.pinv(indicators)) if indicators.size else scores


@formula()
def _less_fit(scores: Dense, indicators: Dense, inverse: Dense) -> Dense:
    return (scores - indicators @ (inverse @ scores)).astype(scores.dtype)
