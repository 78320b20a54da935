"""Held-out scores of linear models that differ only in their penalties. Each fold refits Z and any reduction."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxcca._core.arrays import formula, namespace, on_device, to_host
from jaxcca._core.batch import MIN_NEW_ROWS, Rows
from jaxcca._core.blas import one_thread_a_task
from jaxcca._core.devices import peek
from jaxcca._core.errors import InputError
from jaxcca._core.types import Dense, Pair, Vector
from jaxcca.inference.folds import MARKED, Folds, Held, sums_of
from jaxcca.inference.refits import is_solved_from_moments, refits
from jaxcca.linear._base import Solution
from jaxcca.linear._dense import require_ranks
from jaxcca.linear._joint import Joint
from jaxcca.linear._penalized import PenalizedModel, Penalty, unpenalized
from jaxcca.linear._spectral import SpectralModel
from jaxcca.stats.affine import dense
from jaxcca.stats.levels import ManyLevels
from jaxcca.stats.scatter import Columns, Scatter, Standardized
from jaxcca.stats.sums import Sums, weighted
from jaxcca.stats.whitening import least_squares, regression

MOST_FOLDS, MOST_REFITS = 20_000, 1000  # from moments, and otherwise
_AT_ONCE, _WIDE = 10, 2048  # folds whose moments are in memory together, if they have no more columns


def require_fold_count(count: int, most: int) -> None:
    if count > most:
        raise InputError(f"{count:,} folds are over the limit of {most:,} for this model and these rows; use folds=10")


def held_out(
    models: Sequence[PenalizedModel], rows: Rows, folds: Folds, whole: Scatter | None = None
) -> Iterator[Held]:
    """For each fold, with a first axis for the models. The rows may be a sample of a `whole` to fit."""
    from_moments = whole is not None or _has_quick_sums(models[0], rows, folds)
    require_fold_count(folds.size, MOST_FOLDS if from_moments else MOST_REFITS)
    weights = 1.0 if rows.weights is None else rows.weights
    draws = ((seen * weights, new * weights) for seen, new in folds.masks())
    each = (
        _from_moments(models, rows, folds, whole) if from_moments else refits(models, rows, draws, folds.size, _of_rows)
    )
    for held in each:
        require_ranks(held.ranks.min(0).tolist(), models[0].n_components, rows.given is not None)
        yield held


def _has_quick_sums(model: PenalizedModel, rows: Rows, folds: Folds) -> bool:
    """The sums of products of many levels would cost more than a few refits by their means."""
    has_many_levels = folds.size <= _AT_ONCE and ManyLevels.of(rows.given)
    return is_solved_from_moments(model, rows) and not has_many_levels and not _has_new_levels(rows, folds)


def _has_new_levels(rows: Rows, folds: Folds) -> bool:
    """Whether some fold holds all the rows, and enough, that a column of Z marks. Sums cannot then be scored."""
    if rows.given is None or not (large := [left for left in folds.left_out if len(left) >= MIN_NEW_ROWS]):
        return False
    z = dense(to_host(rows.given))
    marks = z > z.min(0)
    counts = marks.sum(0)
    return any(((marks[left].sum(0) == counts) & (counts >= MIN_NEW_ROWS)).any() for left in large)


def _of_rows(model: PenalizedModel, solution: Solution, rows: Rows, held: Any) -> Held:
    scores = [project(x) for project, x in zip(solution.projections, rows.views, strict=True)]
    if rows.given is not None:
        both = (xp := namespace(scores)).hstack(scores)
        both -= regression(both, rows.given, rows.weights)(rows.given)
        scores = xp.split(_less_new_levels(both, rows, held), len(scores), axis=1)
    sums = sums_of(Rows(tuple(scores), weights=held), model.pairs(len(scores)))
    return Held(sums, scores[0][:MARKED], namespace(sums).asarray(solution.ranks))


def _less_new_levels(scores: Dense, rows: Rows, held: Vector) -> Dense:
    """A column of Z that was constant in the fit gets an offset, if it marks enough of the `held` rows."""
    xp, marks = namespace(scores, rows), 1.0 * (rows.given != rows.given[rows.weights.argmax()])
    marks *= (rows.weights @ marks == 0) & ((held > 0) @ marks >= MIN_NEW_ROWS)
    if xp is np:
        marks = marks[:, marks.any(0)]
    if not marks.size:
        return scores
    shares = weighted(marks, held / held.sum())
    return scores - marks @ least_squares(shares.T @ marks, shares.T @ scores)


def _from_moments(models: Sequence[Any], rows: Rows, folds: Folds, whole: Scatter | None) -> Iterator[Held]:
    """A fold's fit needs the sums of all the rows, less those that it leaves out. Its scores need only their sums."""
    parts: list[Sums] = []
    if whole is not None:
        scatter = whole
    elif (
        folds.size <= _AT_ONCE
        and sum(x.shape[1] for x in rows.matrices) <= _WIDE
        and np.array_equal(np.sort(np.concatenate(folds.left_out)), np.arange(rows.size))
    ):
        scatter, parts = Scatter.of_parts(rows, folds.left_out)
    else:
        (scatter := Scatter(rows)).add(rows)
    widths, marked = [x.shape[1] for x in rows.views], peek(rows.views[0], slice(MARKED))
    model, penalties = cast(SpectralModel, unpenalized(models[0])), [candidate.penalty(widths) for candidate in models]

    frame, pairs = (scatter.origin, scatter.per_unit), tuple(model.pairs(len(widths)))

    def of_fold(fold: int) -> tuple[Joint, Standardized, Sums]:
        left_out, scored = folds.left_out[fold], folds.scored[fold]
        absent = parts[fold] if parts else scatter.sums_of(rows, left_out)
        held = absent if len(scored) == len(left_out) else scatter.sums_of(rows, scored)
        joint = Joint.from_moments(moments := scatter.without(absent), scatter.columns, scatter.size - len(left_out))
        return joint.with_axes() if len(penalties) > 1 else joint, moments, held  # on the axes, a ridge only rescales

    def of_penalty(task: tuple[tuple[Joint, Standardized, Sums], Penalty]) -> Held:
        (joint, moments, held), penalty = task
        solution = Solution(*model.components(joint, penalty)[:3])
        return jax.device_get(_scored(solution, moments, held, frame, marked, scatter.columns, pairs))

    is_small = sum(widths) <= _WIDE
    at_once, count = _AT_ONCE if is_small else 1, len(penalties)
    for first in range(0, folds.size, at_once):
        with one_thread_a_task(is_small and sum(widths) > 100 and not on_device(scatter.sums)) as run:
            each = list(
                run(of_penalty, itertools.product(run(of_fold, range(folds.size)[first : first + at_once]), penalties))
            )
        yield from (Held.stack(each[start : start + count]) for start in range(0, len(each), count))


@formula("columns", "pairs")
def _scored(
    solution: Solution,
    moments: Standardized,
    held: Sums,
    frame: tuple[Any, Any],
    marked: Any,
    columns: Columns,
    pairs: tuple[Pair, ...],
) -> Held:
    """Each score is linear in the columns of the views and Z, which `held` measures from an origin in some units."""
    xp, (origin, per_unit) = namespace(solution, held), frame
    per_unit, views = 1.0 if per_unit is None else per_unit, [slice(span.start, span.stop) for span in columns.views]
    slopes = moments.regression(columns.given.start).weights if columns.given else xp.zeros((0, views[-1].stop))

    def of_view(view: int) -> Any:
        weights = solution.projections[view].weights
        before, after = views[view].start, views[-1].stop - views[view].stop
        return xp.vstack([xp.pad(weights, ((before, after), (0, 0))), -slopes[:, views[view]] @ weights])

    maps = list(map(of_view, range(len(views))))
    offsets, maps = [(origin - moments.mean) @ w for w in maps], [(w.T / per_unit).T for w in maps]
    totals, products = [held.rows @ w for w in maps], [held.products @ w for w in maps]

    def product(i: int, j: int) -> Any:
        shifts = offsets[i] * totals[j] + offsets[j] * totals[i] + held.weight * offsets[i] * offsets[j]
        return (maps[i] * products[j]).sum(0) + shifts

    sums = [held.weight * offset + total for offset, total in zip(offsets, totals, strict=True)]
    size = held.weight + 0 * sums[0]
    each = [xp.stack([size, sums[i], sums[j], product(i, i), product(j, j), product(i, j)]) for i, j in pairs]
    return Held(xp.stack(each), solution.projections[0](marked), xp.asarray(solution.ranks))
