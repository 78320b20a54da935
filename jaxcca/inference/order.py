"""The one question that is asked of the data about their rows: does their order matter?"""

import itertools
from collections.abc import Callable

import numpy as np

from jaxcca._core.devices import peek
from jaxcca._core.types import Dense, Matrix
from jaxcca.data.copies import spaced
from jaxcca.data.inputs import Inputs, renumbered
from jaxcca.stats.bases import beside, indicators, orthonormal, principal_scores, regressors, standard

Features = Callable[[Matrix], Dense]  # from Z to what a model regresses on

_SHUFFLES, _REACHED = 199, 2  # if fewer shuffles reach the statistic, p ≤ 0.01
_RUNS, _RUN_LENGTH, _SHORTEST_RUN = 16, 1024, 128  # of a longer series, these rows are read
_NUMBERS = 2**21  # the runs of wide views are shorter, so that they hold about these many
_AXES = 32
_LEAST_ROWS = 10


def order_matters(inputs: Inputs, groups: np.ndarray | None, features: Features | None) -> bool:
    """Test whether two views vary at the same frequencies along the rows, or along the groups.

    The statistic is the inner product of their periodograms. It is the sum of their squared cross-correlations at
    every lag, and so measures how far the order inflates a chance correlation. It must stand out against shuffles
    of whole rows, which makes the test exact. It must also stand out against shuffles of either view alone, since one
    exchangeable view is enough for valid sign flips, as when the rows are sorted by a column of the other.
    """
    views, basis = _axes(inputs, groups, features)
    size = len(basis)
    if size - basis.shape[1] < _LEAST_ROWS:
        return False
    # Regression takes power from the same frequencies in every view, as when the rows are sorted by a label of Z.
    left = 1 - _periodogram(basis) / size
    observed = []
    for x, is_residual in views:
        expected = left if is_residual else np.ones(len(left))
        power = _periodogram(x)
        observed.append(power - expected * power.sum() / expected.sum())

    periodograms = np.array(observed)
    statistics = periodograms @ periodograms.T
    first, second = np.triu_indices(len(views), 1)
    reached, rng = np.zeros((3, len(first)), int), np.random.default_rng(0)
    for _ in range(_SHUFFLES):
        order = rng.permutation(size)
        shuffled = np.array([_periodogram(x[order]) for x, _ in views])
        shuffled -= shuffled.mean(1, keepdims=True)
        both, one = shuffled @ shuffled.T, shuffled @ periodograms.T
        reached += (np.array([both, one, one.T]) >= statistics - 1e-6 * abs(statistics))[:, first, second]
        if reached.max(0).min() >= _REACHED:
            return False
    return True


def _axes(
    inputs: Inputs, groups: np.ndarray | None, features: Features | None
) -> tuple[list[tuple[np.ndarray, bool]], np.ndarray]:
    """Return each view's whitened axes, with whether they are residuals; and the basis that they are residuals of.

    Whatever the user has stated comes off first: Z, the blocks, and any view of labels.
    """
    size = inputs.rows.size
    rows = np.arange(size)
    width = sum(x.shape[1] for x in inputs.rows.views)
    length = min(max(_NUMBERS // _RUNS // width, _SHORTEST_RUN), _RUN_LENGTH)
    if size > _RUNS * length:
        rows = (spaced(size - length + 1, _RUNS)[:, None] + np.arange(length)).ravel()

    def by_unit(x: np.ndarray) -> np.ndarray:
        if groups is None:
            return x
        members = indicators(renumbered(groups[rows]))
        return members.T @ standard(x) / np.sqrt(members.sum(0))[:, None]

    views = [by_unit(peek(x, rows)) for x in inputs.rows.views]
    are_labels = [schema.is_labels for schema in inputs.schemas.views]
    stated = list(itertools.compress(views, are_labels))
    if inputs.has_table_z:
        z = peek(inputs.rows.given, rows)
        stated.append(by_unit(np.asarray(features(z)) if features else z))
    if inputs.blocks is not None:
        stated.append(by_unit(indicators(renumbered(inputs.blocks[rows])).toarray()))
    basis = regressors(np.hstack(stated) if stated else None, len(views[0]))
    count = int(np.clip((len(basis) - basis.shape[1]) // 4, 1, _AXES))

    def whitened(x: np.ndarray, is_labels: bool) -> tuple[np.ndarray, bool]:
        x = standard(x) if is_labels else beside(principal_scores(x, basis, count), basis)
        return orthonormal(x)[:, -_AXES:].astype(np.float32), not is_labels

    return list(map(whitened, views, are_labels)), basis


def _periodogram(x: np.ndarray) -> np.ndarray:
    """Return the power at each frequency above 0, summed over the columns."""
    transform = np.fft.rfft(x, axis=0)[1:]
    return (transform.real**2 + transform.imag**2).sum(1, dtype=float)
