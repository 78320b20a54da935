"""Refitting linear models under many weightings of the same rows: folds, bootstrap draws or halves.

A row that is left out has a weight of 0. Every refit then has the same shapes, so on a device one compiled program
solves a whole batch of them, for every penalty at once.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence

import jax
import numpy as np
from jaxtyping import Float, PyTree

from jaxcca._core import devices, platforms
from jaxcca._core.arrays import formula, on_device
from jaxcca._core.batch import Batch
from jaxcca._core.types import AnyArray, Vector
from jaxcca.linear._base import PenalizedModel, Penalty, Solution, unpenalized
from jaxcca.linear._spectral import SpectralModel, joint_of

Weighting = tuple[Vector, Vector]  # each row's weight in the fit, and in the scoring
# From a model, its solution, the rows as it weighed them and their weights in the scoring, to the arrays to keep.
Collect = Callable[[PenalizedModel, Solution, Batch, Vector], PyTree]

# A rough model of the host's time, which only has to tell a second from a minute.
_COMPILING = 4.0  # seconds. Less work than this stays on the host
_SECONDS_PER_FIT = 1e-3
_PRODUCTS_PER_SECOND = 5e9  # in a covariance
_SECONDS_PER_SPARSE_VIEW = 3e-3  # for each component
_SPARSE_CELLS_PER_SECOND = 5e7

# A batch of refits, against a batch of the permutation test's draws, for which the platform states its sizes.
_MORE_NUMBERS = 8
_FEWER_DRAWS = 4


def refit_weighted(
    models: Sequence[PenalizedModel], rows: Batch, weightings: Iterable[Weighting], count: int, collect: Collect
) -> Iterator[PyTree]:
    """Yield what `collect` keeps of each of `count` weightings, with a first axis for the models.

    The models may differ only in their penalties.
    """
    widths = [x.shape[1] for x in rows.views]
    model = unpenalized(models[0])
    penalties = Penalty.stack([candidate.penalty(widths) for candidate in models])
    if devices.wanted(rows) or _is_worth_compiling(model, rows, count * len(models)):
        rows = devices.put(rows, devices.home(rows))
    if not on_device(rows):
        for weighting in weightings:
            yield _refit(model, collect, rows, penalties, np.array(weighting, float))
        return

    size = _batch_size(models, rows, count)
    weightings = iter(weightings)
    for _ in range(0, count, size):
        batch = list(itertools.islice(weightings, size))
        padding = batch[-1:] * (size - len(batch))  # so that the last batch needs no program of its own
        results = jax.device_get(_refit_batch(model, collect, rows, penalties, np.array(batch + padding, float)))
        yield from _unstack(results, len(batch))


def stack(trees: Iterable[PyTree]) -> PyTree:
    """Join trees of host arrays on a new first axis."""
    return jax.tree.map(lambda *parts: np.stack(parts), *trees)


def _unstack(tree: PyTree, count: int) -> Iterator[PyTree]:
    """Yield the first `count` entries along the first axis of a tree of arrays."""
    for index in range(count):
        yield jax.tree.map(operator.itemgetter(index), tree)


def _is_worth_compiling(model: PenalizedModel, rows: Batch, n_fits: int) -> bool:
    """Say whether the host would take longer over an iterative model's fits than a device takes to compile them."""
    if isinstance(model, SpectralModel) or not platforms.current().has_float64:
        return False
    width = sum(x.shape[1] for x in rows.views)
    cells = rows.size * width
    seconds = _SECONDS_PER_FIT + cells * min(width, rows.size) / _PRODUCTS_PER_SECOND
    if model.selects:
        seconds += model.n_components * (_SECONDS_PER_SPARSE_VIEW * len(rows.views) + cells / _SPARSE_CELLS_PER_SECOND)
    return n_fits * seconds > _COMPILING


def _batch_size(models: Sequence[PenalizedModel], rows: Batch, count: int) -> int:
    """Return how many of `count` weightings a device should refit at once."""
    platform = platforms.current()
    width = sum(x.shape[1] for x in rows.views)
    numbers_per_model = min(width, rows.size) ** 2 + (width + rows.size) * models[0].n_components
    numbers = rows.size * width + len(models) * numbers_per_model
    most = np.clip(_MORE_NUMBERS * platform.batched_numbers // numbers, 1, platform.batched_draws // _FEWER_DRAWS)
    n_batches = math.ceil(count / most)
    return math.ceil(count / n_batches)  # so that the last batch is nearly full


@formula("model", "collect")
def _refit_batch(
    model: PenalizedModel, collect: Collect, rows: Batch, penalties: Penalty, batch: Float[AnyArray, "batch 2 rows"]
) -> PyTree:
    """Return what `collect` keeps, with first axes for the weightings and the penalties. It is one program."""
    return _map(functools.partial(_refit, model, collect, rows, penalties), batch)


def _refit(
    model: PenalizedModel, collect: Collect, rows: Batch, penalties: Penalty, weighting: Float[AnyArray, "2 rows"]
) -> PyTree:
    """Return what `collect` keeps of one weighting, with a first axis for the penalties."""
    seen = rows._replace(weights=weighting[0])
    problem: PyTree = seen
    if isinstance(model, SpectralModel) and not on_device(seen):
        problem = seen.take(np.flatnonzero(seen.weights))  # a third of a bootstrap's rows have no weight
        if len(penalties.ridge) > 1:  # the covariance and its axes serve all the penalties
            problem = joint_of(model, problem).with_axes()

    def solve(penalty: Penalty) -> PyTree:
        return collect(model, model.components(problem, penalty), seen, weighting[1])

    return _map(solve, penalties)


def _map(function: Callable[[PyTree], PyTree], items: PyTree) -> PyTree:
    """Apply a function along the first axis of a tree: by vmap on a device, and by a loop on the host."""
    if on_device(items):
        return jax.vmap(function)(items)
    count = len(jax.tree.leaves(items)[0])
    return stack(map(function, _unstack(items, count)))
