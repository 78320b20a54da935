"""Held-out scores of any model, by a whole `fit` in each fold. Vocabularies and fillings are then learned there too."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxcca._core.batch import PerInput, Rows
from jaxcca._core.model import Model
from jaxcca._fit.fit import fit
from jaxcca._fit.result import Fitted
from jaxcca._inputs import cells, missing
from jaxcca._resampling.folds import MARKED, Folds, Held, sums_of
from jaxcca._resampling.held import MOST_REFITS, require_fold_count


def one_by_one(models: Sequence[Model], parts: list[Any], n_views: int, folds: Folds, **options: Any) -> Iterator[Held]:
    """`parts` are the views and any Z as the user passed them."""
    require_fold_count(folds.size, MOST_REFITS)
    weights = options.pop("sample_weight")
    marked = cells.take(parts[0], np.flatnonzero(_present(models[0], parts[0]))[:MARKED])
    for masks in folds.masks():
        indices, each = list(map(np.flatnonzero, masks)), []
        seen, new = (PerInput[Any].split([cells.take(x, rows) for x in parts], n_views) for rows in indices)
        for model in models:
            fitted = fit(model, *seen, sample_weight=None if weights is None else weights[indices[0]], **options)
            views, given = (new.views, new.given) if model.needs_given else (new.flat, None)
            rows = _scores(fitted, views, given) if len(indices[1]) else None
            if rows and weights is not None:
                rows = rows._replace(weights=weights[indices[1]])
            pairs, count = fitted.model.pairs(fitted.n_views), len(fitted.correlations)
            marks = np.asarray(fitted.transform(marked, raw=True)) if folds.are_small else np.zeros((0, count))
            each.append(Held(sums_of(rows, pairs) if rows else np.zeros((len(pairs), 6, count)), marks, 0))
        yield Held.stack(each)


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
