"""Whether rows are a series: each is like the one before it in two views, and not because they were sorted."""

import functools
from typing import NamedTuple

import numpy as np
from scipy import sparse, special

from jaxcca._formulas.moments import nonzero
from jaxcca._resampling.sample import Sample, principal
from jaxcca._runtime.devices import peek
from jaxcca.transforms._splines import Spline

_MOST_CLASSES = 10  # with more runs, each is more likely a subject with an offset of its own
_CHANCE = 0.01  # that a view of independent rows seems to be a series


class Series(NamedTuple):
    persistence: float  # the largest autocorrelation at one row that two views reach
    inflation: float  # of the variance of a correlation between them


class _Lagged(NamedTuple):
    """A view's autocorrelations at one row."""

    largest: float
    total: float  # over its principal components, divided by the root of their number
    p: float


def find(sample: Sample, is_stated: bool, spread: np.ndarray | None) -> Series | None:
    """A `spread` that jumps from row to row would hide a series, so each row is divided by its own."""
    if len(sample.views) < 2 or len(sample.rows) < 10:
        return Series(0.0, 1.0) if is_stated else None
    most_serial = functools.partial(_most_serial, spread=1.0 if spread is None else spread[sample.rows, None])
    first, second = most_serial(sample)
    if not is_stated and _matter(first, second) and (order := _sorted_columns(sample)).size:
        first, second = most_serial(sample := sample.given(order))
    if not is_stated and not (_matter(first, second) and _matter(*most_serial(_less_classes(sample)))):
        return None
    both = np.clip(first.largest * second.largest, 0, 0.98)
    return Series(min(first.largest, second.largest, key=abs), float((1 + both) / (1 - both)))


def _matter(first: _Lagged, second: _Lagged) -> bool:
    """One slow direction in each view misleads a test, and so do many that are a little slow."""
    return second.p < _CHANCE and (first.largest * second.largest > 0.1 or first.total * second.total > 0.1)


def _most_serial(sample: Sample, spread: np.ndarray | float) -> list[_Lagged]:
    size, free = len(sample.rows), max(len(sample.rows) - sample.basis.shape[1], 1)
    expected = -(sample.basis[1:] * sample.basis[:-1]).sum() / free  # residuals of a slow regressor alternate

    def lagged(x: np.ndarray) -> _Lagged:
        axes = principal(x, min(size // 5, 16))
        both = np.hstack([axes, x]).clip(-3, 3)
        both -= both.mean(0)
        each = np.where(both.any(0), (both[1:] * both[:-1]).sum(0) / nonzero(np.square(both).sum(0)) - expected, 0)
        # The spread under shuffling. It is wider for a column that is seldom far from 0.
        largest, total = each[abs(each).argmax()], each[: axes.shape[1]].sum() / axes.shape[1] ** 0.5
        is_broad = np.square(np.square(both).sum(0)) > 10 * nonzero((both**4).sum(0))
        tails = special.ndtr(-(free**0.5) * np.array([abs(each * is_broad).max(), abs(total)])) * [len(each), 1]
        return _Lagged(float(np.clip(largest * (1 + 3 / size), -1, 1)), float(total), float(4 * tails.min()))

    return sorted(
        (lagged(x / spread / (x / spread).std().clip(1e-9)) for x in sample.residuals()), key=lambda view: view.p
    )[:2]


def _sorted_columns(sample: Sample) -> np.ndarray:
    """Functions of the columns that the rows are in the order of, perhaps within a few blocks."""
    parts, room = [np.zeros((len(sample.rows), 0))], len(sample.rows) // 4
    for x in (peek(matrix, sample.rows) for matrix in sample.whole if not sparse.issparse(matrix)):
        turns = np.sort([(x[1:] > x[:-1]).sum(0), (x[1:] < x[:-1]).sum(0)], axis=0)
        is_sorted = (turns[1] > 0) & (turns[0] <= np.maximum(turns[1] / 10, 1))
        for column in x[:, is_sorted].T[np.argsort(-x[:, is_sorted].std(0))].astype(float):
            functions = Spline.at_quantiles(column, int(np.clip(len(x) // 20, 2, 12)))
            if 1 < len(functions.knots) <= room + 1:
                parts.append(np.asarray(functions(column)))
                room -= len(functions.knots) - 1
    return np.hstack(parts)


def _less_classes(sample: Sample) -> Sample:
    """Rows in the order of a few classes, such as cases and then controls, have steps that all the views share.

    Those come off, if they fit the views better than their autocorrelations do by the Bayesian information criterion.
    """
    size, best = len(sample.rows), sample
    axes = np.hstack([principal(x, min(size // 5, 16)) for x in sample.residuals()])

    def criterion(shares: np.ndarray, count: int) -> float:
        return float((-size * np.log1p(-shares.clip(max=1 - 1e-9)) - count * np.log(size)).clip(0).sum())

    score, rest = criterion(np.square((axes[1:] * axes[:-1]).mean(0)), 1), axes
    for count in range(1, min(_MOST_CLASSES, size // 10)):
        # The sum of squares that a step after each row would explain.
        unspanned = np.arange(1, size + 1) - np.square(np.cumsum(sample.basis, 0)).sum(1)
        place = (np.square(np.cumsum(rest, 0)).sum(1) / np.maximum(unspanned, 1)).argmax()
        sample = sample.given(1.0 * (np.arange(size) > place)[:, None])
        rest = axes - sample.basis @ (sample.basis.T @ axes)
        shares = np.square(axes - rest).mean(0)
        if (stepped := criterion(shares, count) - 2 * count * np.log(size)) > score:
            best, score = sample, stepped
    return best
