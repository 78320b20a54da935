"""Held-out scores of any model, by a whole `fit` in each fold. Vocabularies and fillings are then learned there too."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.model import Model
from jaxcca._core.types import RowNumbers
from jaxcca.data import cells, missing
from jaxcca.fitting.fit import fit
from jaxcca.fitting.result import Fitted
from jaxcca.inference.folds import MARKED, Folds, Held, sums_of
from jaxcca.inference.held import MOST_REFITS, require_fold_count
from jaxcca.inference.labels import counted


class Refit(NamedTuple):
    """A model that was fitted to the other rows, and those of the fold as the user passed them."""

    fitted: Fitted
    views: Sequence[Any]
    given: Any
    rows: RowNumbers
    weights: np.ndarray | None


def _refits(
    models: Sequence[Model], parts: list[Any], n_views: int, folds: Folds, by_row: dict[str, Any], **options: Any
) -> Iterator[Iterator[Refit]]:
    """For each fold, and in it for each model. `parts` are the views and any Z."""
    require_fold_count(folds.size, MOST_REFITS)

    def of_fold(seen_rows: RowNumbers, new_rows: RowNumbers) -> Iterator[Refit]:
        each = ([cells.take(x, rows) for x in parts] for rows in (seen_rows, new_rows))
        seen, new = (PerInput[Any].split(part, n_views) for part in each)
        design = {name: values[seen_rows] for name, values in by_row.items() if values is not None}
        weights = None if by_row["sample_weight"] is None else by_row["sample_weight"][new_rows]
        for model in models:
            views, given = (new.views, new.given) if model.needs_given else (new.flat, None)
            yield Refit(fit(model, seen.views, seen.given, **design, **options), views, given, new_rows, weights)

    return (of_fold(*map(np.flatnonzero, masks)) for masks in folds.masks())


def one_by_one(
    models: Sequence[Model], parts: list[Any], n_views: int, folds: Folds, by_row: dict[str, Any], **options: Any
) -> Iterator[Held]:
    marked = cells.take(parts[0], np.flatnonzero(_present(models[0], parts[0]))[:MARKED])

    def held(fitted: Fitted, views: Sequence[Any], given: Any, numbers: RowNumbers, weights: Any) -> Held:
        rows = _scores(fitted, views, given)._replace(weights=weights) if len(numbers) else None
        pairs, count = fitted.model.pairs(fitted.n_views), len(fitted.correlations)
        marks = np.asarray(fitted.transform(marked, raw=True)) if folds.are_small else np.zeros((0, count))
        return Held(sums_of(rows, pairs) if rows else np.zeros((len(pairs), 6, count)), marks, 0)

    return (
        Held.stack(itertools.starmap(held, fold)) for fold in _refits(models, parts, n_views, folds, by_row, **options)
    )


def confusions(
    models: Sequence[Model],
    parts: list[Any],
    n_views: int,
    folds: Folds,
    by_row: dict[str, Any],
    levels: list[str],
    **options: Any,
) -> Iterator[np.ndarray]:
    """For each fold, models × true × predicted `levels`."""

    def counts(fitted: Fitted, views: Sequence[Any], given: Any, numbers: RowNumbers, weights: Any) -> np.ndarray:
        if not len(numbers):
            return np.zeros((len(levels),) * 2)
        if weights is not None:  # so that they add up to what they are worth in equal rows (Kish 1965)
            weights = weights * by_row["sample_weight"].sum() / np.square(by_row["sample_weight"]).sum()
        return (
            counted(fitted, views, given, None, weights).reindex(index=levels, columns=levels, fill_value=0).to_numpy()
        )

    return (
        np.stack([counts(*refit) for refit in fold])
        for fold in _refits(models, parts, n_views, folds, by_row, **options)
    )


def _scores(fitted: Fitted, views: Sequence[Any], given: Any) -> Rows:
    """A row that lacks a view has zeros there."""
    present = np.column_stack([_present(fitted.model, x) for x in views])
    scores = np.zeros((len(views), len(present), len(fitted.correlations)))
    for i, x in enumerate(views):
        if len(rows := np.flatnonzero(present[:, i])):
            z = None if given is None else cells.take(given, rows)
            scores[i, rows] = fitted.transform(cells.take(x, rows), i, z)
    return Rows(tuple(scores), present=present)


def _present(model: Model, x: Any) -> np.ndarray:
    return missing.has_rows(x) if model.traits.allows_missing else np.ones(cells.count_rows(x), bool)
