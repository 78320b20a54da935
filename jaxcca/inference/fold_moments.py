"""The fast path of cross-validation: every fold of a linear model from one pass over the rows.

A fold's fit needs only the sums of products of all the rows, less those of the rows that it leaves out. Its scores are
linear in the columns, so their correlations follow from the sums of products of the rows that it scores.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import jax
import numpy as np
from jaxtyping import Int

from jaxcca._core.arrays import formula, namespace, on_device, to_host
from jaxcca._core.batch import MIN_NEW_ROWS, Batch
from jaxcca._core.blocks import dense, one_thread_a_task
from jaxcca._core.devices import peek
from jaxcca._core.types import AnyArray, Dense, Pair, Vector
from jaxcca.inference.correlations import MARKED_ROWS, HeldOut
from jaxcca.inference.folds import Folds
from jaxcca.inference.reweighting import stack
from jaxcca.linear._base import PenalizedModel, Penalty, Solution, unpenalized
from jaxcca.linear._joint import Joint
from jaxcca.linear._spectral import SpectralModel
from jaxcca.stats.scatter import Columns, Scatter, Standardized, Sums
from jaxcca.stats.whitening import ManyLevels

Solved = tuple[HeldOut, Int[AnyArray, "*models views"]]  # a fold's held-out sums, and each view's rank in its fit

_FOLDS_AT_ONCE = 10  # whose moments are in memory together
_WIDE = 2048  # with more columns, the moments of one fold are enough to hold
_NARROW = 100  # with no more columns, a fold is solved too quickly for threads to pay


class _Fold(NamedTuple):
    """The moments of the rows that a fold is fitted to, in two forms, and the sums of those that it scores."""

    joint: Joint
    seen: Standardized
    scored: Sums


def suits(model: PenalizedModel, rows: Batch, folds: Folds) -> bool:
    """Say whether this path can solve these folds, and sooner than refits would."""
    if not isinstance(model, SpectralModel) or any(x.shape[1] > rows.size for x in rows.views):
        return False
    # The sums of products of many levels' indicators would cost more than a few refits, which use the levels' means.
    if folds.size <= _FOLDS_AT_ONCE and ManyLevels.of(rows.given):
        return False
    return not _scores_a_new_level(rows, folds)


def _scores_a_new_level(rows: Batch, folds: Folds) -> bool:
    """Say whether a fold holds all the rows that a column of Z marks, and enough to need an offset from those rows."""
    large_folds = [left_out for left_out in folds.left_out if len(left_out) >= MIN_NEW_ROWS]
    if rows.given is None or not large_folds:
        return False
    z = dense(to_host(rows.given))
    marks = z > z.min(0)
    counts = marks.sum(0)
    is_common = counts >= MIN_NEW_ROWS
    return any((is_common & (marks[left_out].sum(0) == counts)).any() for left_out in large_folds)


def solve_folds(models: Sequence[PenalizedModel], rows: Batch, folds: Folds, whole: Scatter | None) -> Iterator[Solved]:
    """Yield each fold's results, with a first axis for the models. The rows may be a sample of the `whole` to fit."""
    scatter, fold_sums = _gather_sums(rows, folds) if whole is None else (whole, None)
    widths = [x.shape[1] for x in rows.views]
    model = cast(SpectralModel, unpenalized(models[0]))
    penalties = [candidate.penalty(widths) for candidate in models]
    pairs = tuple(model.pairs(len(widths)))
    marked = peek(rows.views[0], slice(MARKED_ROWS))

    def moments_of(fold: int) -> _Fold:
        left_out = folds.left_out[fold]
        scored = folds.scored[fold]
        left_out_sums = fold_sums[fold] if fold_sums else scatter.sums_of(rows, left_out)
        scored_sums = left_out_sums if len(scored) == len(left_out) else scatter.sums_of(rows, scored)
        seen = scatter.without(left_out_sums)
        joint = Joint.from_moments(seen, scatter.columns, scatter.size - len(left_out))
        if len(penalties) > 1:  # on the principal axes, a ridge only rescales
            joint = joint.with_axes()
        return _Fold(joint, seen, scored_sums)

    def solve(task: tuple[_Fold, Penalty]) -> Solved:
        fold, penalty = task
        full = model.components(fold.joint, penalty)
        solution = Solution(full.projections, full.correlations, full.ranks)
        frame = scatter.origin, scatter.per_unit
        return jax.device_get(_score(solution, fold.seen, fold.scored, frame, marked, scatter.columns, pairs))

    at_once = _FOLDS_AT_ONCE if sum(widths) <= _WIDE else 1
    uses_threads = _NARROW < sum(widths) <= _WIDE and not on_device(scatter.sums)
    for first in range(0, folds.size, at_once):
        with one_thread_a_task(uses_threads) as run:
            batch = run(moments_of, range(first, min(first + at_once, folds.size)))
            results = list(run(solve, itertools.product(batch, penalties)))
        for start in range(0, len(results), len(penalties)):
            yield stack(results[start : start + len(penalties)])


def _gather_sums(rows: Batch, folds: Folds) -> tuple[Scatter, list[Sums] | None]:
    """Return the sums of all the rows. Also return each fold's, if they can be kept and the same pass gives them."""
    are_few = folds.size <= _FOLDS_AT_ONCE and sum(x.shape[1] for x in rows.matrices) <= _WIDE
    if are_few and np.array_equal(np.sort(np.concatenate(folds.left_out)), np.arange(rows.size)):
        return Scatter.of_parts(rows, folds.left_out)
    scatter = Scatter(rows)
    scatter.add(rows)
    return scatter, None


@formula("columns", "pairs")
def _score(
    solution: Solution,
    seen: Standardized,
    scored: Sums,
    frame: tuple[Vector, Vector | None],
    marked: Dense,
    columns: Columns,
    pairs: tuple[Pair, ...],
) -> Solved:
    """Return the sums of the held-out scores given Z, from the sums of the `scored` rows' columns.

    Those are of (row - origin) × per_unit, where the `frame` is the origin and per_unit. So each view's score is
    written as such a row times a map, plus an offset.
    """
    xp = namespace(solution, scored)
    origin, per_unit = frame
    width = columns.views[-1].stop
    slopes = seen.regression(columns.given.start).weights if columns.given else xp.zeros((0, width))

    maps = []
    offsets = []
    for projection, span in zip(solution.projections, columns.views, strict=True):
        on_views = xp.pad(projection.weights, ((span.start, width - span.stop), (0, 0)))
        on_given = -slopes[:, span.start : span.stop] @ projection.weights
        weights = xp.vstack([on_views, on_given])
        offsets.append((origin - seen.mean) @ weights)
        maps.append(weights if per_unit is None else weights / per_unit[:, None])
    totals = [scored.rows @ weights for weights in maps]
    products = [scored.products @ weights for weights in maps]

    def sum_of(i: int) -> Vector:
        return totals[i] + scored.weight * offsets[i]

    def sum_of_products(i: int, j: int) -> Vector:
        of_offsets = offsets[i] * totals[j] + offsets[j] * totals[i] + scored.weight * offsets[i] * offsets[j]
        return (maps[i] * products[j]).sum(0) + of_offsets

    weight = xp.full_like(offsets[0], scored.weight)
    sums = [
        xp.stack([weight, sum_of(i), sum_of(j), sum_of_products(i, i), sum_of_products(j, j), sum_of_products(i, j)])
        for i, j in pairs
    ]
    return HeldOut(xp.stack(sums), solution.projections[0](marked)), xp.asarray(solution.ranks)
