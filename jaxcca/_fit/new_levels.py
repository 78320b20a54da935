"""Levels of Z that a fit has not seen, such as a new site. Each gets an offset from its own rows."""

from typing import Any

import numpy as np

from jaxcca._core.batch import MIN_NEW_ROWS, Rows
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Matrix
from jaxcca._formulas.affine import Affine, dense
from jaxcca._formulas.moments import standardizer
from jaxcca._inputs.schema import Schema
from jaxcca._runtime.arrays import formula, is_traced, to_host

_MOST_COLUMNS = 64


def read_given(schema: Schema, given: Any, first: Affine | None, codes: Dense | None) -> tuple[Matrix, np.ndarray]:
    """Z as a matrix, and rows × indicators of its new levels. `first` is the first map that Z meets."""
    z, named = schema.read(given, allows_new=True), schema.new_levels(given)
    is_known = not is_traced(z, first, codes)
    named |= _new_numbers(schema, z, np.asarray(codes)) if is_known and codes is not None else {}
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


def find_codes(rows: Rows, schema: Schema) -> np.ndarray | None:
    """The (column, value) of each whole number in Z that is a code: the views' means jump from one to the next.

    Such a number, like a site's, says nothing about its neighbours. An age in years does.
    """
    z, codes = dense(rows.given), []
    for column in [j for j in schema.numbers() if not (z[:, j] % 1).any()][:_MOST_COLUMNS]:
        values, levels, sizes = np.unique(z[:, column], return_inverse=True, return_counts=True)
        if 2 < len(values) <= len(z) / 2 and all(_jumps(x, levels, sizes) for x in rows.views[:2]):
            codes += [(column, value) for value in values]
    return np.array(codes, float) if codes else None


def _jumps(view: Dense, levels: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether the second differences of the levels' means are far beyond chance, and a fair part of the variance."""
    x = np.asarray(view[:, :: -(-view.shape[1] // _MOST_COLUMNS)], float)
    x = standardizer(x)(x)
    means = np.array([np.bincount(levels, column) for column in x.T]).T / sizes[:, None]
    precision = 1 / np.convolve(1 / sizes, [1, 4, 1], "valid")  # of each second difference
    bends = np.average(np.square(np.diff(means, 2, 0)), 0, precision)
    chance = np.square(x - means[levels]).sum(0) / (len(x) - len(sizes)) / precision.mean()
    is_sure = bends > chance * (1.5 + 16 / np.sqrt(len(precision)))
    return bool((is_sure & (bends - chance > 0.3) & (bends > 2 * np.average(means**2, 0, sizes))).any())


def _new_numbers(schema: Schema, z: Matrix, codes: np.ndarray) -> dict[str, np.ndarray]:
    named = {}
    for column in np.unique(codes[:, 0]).astype(int):
        values = np.ravel(dense(to_host(z)[:, [column]]))
        for value in np.setdiff1d(values, codes[codes[:, 0] == column, 1].astype(values.dtype)):
            named[f"{value:g} in column {schema.names[column]!r}"] = rows = values == value
            if rows.sum() < MIN_NEW_ROWS:  # it is refused, so the rest can wait
                return named
    return named


def without_offsets(scores: Dense, indicators: np.ndarray) -> Dense:
    """The scores of each known level have a mean of 0, and so then do those of each new one."""
    return _less_fit(scores, indicators, np.linalg.pinv(indicators)) if indicators.size else scores


@formula()
def _less_fit(scores: Dense, indicators: Dense, inverse: Dense) -> Dense:
    return (scores - indicators @ (inverse @ scores)).astype(scores.dtype)
