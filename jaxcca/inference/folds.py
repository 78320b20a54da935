"""Held-out correlations in each fold. Z and every reduction are refitted on the other folds."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxcca._core.batch import MIN_PAIRED, PerInput, Rows
from jaxcca._core.errors import InputError, require_choice, require_count, warn
from jaxcca._core.types import Pair
from jaxcca._fit.fit import fit
from jaxcca._formulas.moments import inverse_sqrt, nonzero
from jaxcca._formulas.whitening import regression
from jaxcca._inputs import categories, cells, missing
from jaxcca._runtime.arrays import namespace
from jaxcca.inference.refits import refits
from jaxcca.linear._base import Solution
from jaxcca.linear._dense import require_ranks
from jaxcca.linear._penalized import PenalizedModel

_MARKED = 64  # rows whose scores tell a component's sign


class Held(NamedTuple):
    """Sums over held-out rows, with first axes for the folds and the models where there are several."""

    sums: Any  # pairs × (1, f, g, f², g², fg) × components
    marks: Any  # some rows × components
    ranks: Any

    def correlations(self) -> np.ndarray:
        """Means over the pairs of views that have rows enough."""
        size, *rest = np.moveaxis(self.sums, -2, 0)
        f, g, ff, gg, fg = (own / nonzero(size) for own in rest)
        rho = (fg - f * g) * inverse_sqrt(ff - f * f, 1e-12 * ff) * inverse_sqrt(gg - g * g, 1e-12 * gg)
        return (rho.clip(-1, 1) * (size > 0)).sum(-2) / nonzero((size > 0).sum(-2))

    def pooled(self) -> "Held":
        """Of all the folds' rows together, with each component turned to agree with the first fold's."""
        signs = np.where((self.marks * self.marks[0]).sum(-2) < 0, -1, 1)[..., None, None, :]
        return Held((self.sums * signs ** np.array([0, 1, 1, 0, 0, 0])[:, None]).sum(0), self.marks[0], self.ranks[0])


class Folds(NamedTuple):
    """Each row's fold, and whether it can be scored there."""

    fold: np.ndarray
    known: np.ndarray

    @classmethod
    def of(cls, units: np.ndarray, count: Any, seed: int, codes: Sequence[np.ndarray], quiet: bool = False) -> "Folds":
        """`codes` are Z's labels. Their effect is not known for a level that the other folds lack."""
        if isinstance(count, str):
            require_choice("folds", count, ["loo"])
        else:
            require_count("folds", count, 2)
        if not units.max():
            raise InputError("groups has one group only, so nothing can be held out; give each thing its own label")
        count = units.max() + 1 if isinstance(count, str) else min(count, units.max() + 1)
        fold, known = np.random.default_rng(seed).permutation(units.max() + 1)[units] % count, np.ones(len(units), bool)
        for own in codes:
            known &= np.bincount(np.unique(np.c_[own + 1, fold], axis=0)[:, 0])[own + 1] > 1
        if len(fold) - np.bincount(fold).max() < MIN_PAIRED:
            raise InputError(f"{len(fold)} rows are too few to hold some out and fit the rest; use more rows or folds")
        if 2 * known.sum() < len(known) or known.sum() < MIN_PAIRED:
            raise InputError(
                "the rows of a fold have labels in Z that no other fold has, so their effect cannot be removed; "
                "leave the labels that you group by out of Z"
            )
        if not known.all() and not quiet:
            warn(f"{(~known).sum()} row(s) were not scored, since no other fold has their label in Z")
        return cls(fold, known)

    @property
    def size(self) -> int:
        return int(self.fold.max()) + 1

    @property
    def are_small(self) -> bool:
        """Then only the pooled rows have a correlation."""
        return np.bincount(self.fold[self.known], minlength=self.size).min() < MIN_PAIRED

    def masks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return ((self.fold != held, (self.fold == held) & self.known) for held in range(self.size))


def at_once(models: Sequence[PenalizedModel], rows: Rows, folds: Folds) -> Iterator[Held]:
    """For models that differ only in their penalties."""
    weights = 1.0 if rows.weights is None else rows.weights
    draws = ((seen * weights, new * weights) for seen, new in folds.masks())
    for found in refits(models, rows, draws, folds.size, _held):
        require_ranks(found.ranks.min(0).tolist(), models[0].n_components, rows.given is not None)
        yield found


def one_by_one(models: Sequence[Any], parts: list[Any], n_views: int, folds: Folds, **options: Any) -> Iterator[Held]:
    """For any model, from the inputs as the user passed them."""
    weights = options.pop("sample_weight")
    marked = cells.take(parts[0], np.flatnonzero(_present(models[0], parts[0]))[:_MARKED])
    for masks in folds.masks():
        indices, each = [np.flatnonzero(own) for own in masks], []
        seen, new = (PerInput[Any].split([cells.take(x, own) for x in parts], n_views) for own in indices)
        for model in models:
            fitted = fit(model, *seen, sample_weight=None if weights is None else weights[indices[0]], **options)
            views, given = (new.views, new.given) if model.needs_given else (new.flat, None)
            rows = _scores(fitted, views, given) if len(indices[1]) else None
            if rows and weights is not None:
                rows = rows._replace(weights=weights[indices[1]])
            pairs, count = fitted.model.pairs(fitted.n_views), len(fitted.correlations)
            marks = np.asarray(fitted.transform(marked)) if folds.are_small else np.zeros((0, count))
            each.append(Held(_sums(rows, pairs) if rows else np.zeros((len(pairs), 6, count)), marks, 0))
        yield Held(*map(np.stack, zip(*each, strict=True)))


def label_codes(given: Any, rows: int, model: Any) -> tuple[Any, np.ndarray]:
    return categories.declared(given, rows) if model.needs_given else (given, np.zeros((0, rows), int))


def _scores(fitted: Any, views: Sequence[Any], given: Any) -> Rows:
    """A row that lacks a view has zeros there."""
    present = np.column_stack([_present(fitted.model, x) for x in views])
    scores = np.zeros((len(views), len(present), len(fitted.correlations)))
    for i, x in enumerate(views):
        if len(own := np.flatnonzero(present[:, i])):
            scores[i, own] = fitted.transform(cells.take(x, own), i, None if given is None else cells.take(given, own))
    return Rows(tuple(scores), present=present)


def _present(model: Any, x: Any) -> np.ndarray:
    return missing.has_rows(x) if model.traits.allows_missing else np.ones(cells.count_rows(x), bool)


def _held(model: PenalizedModel, found: Solution, rows: Rows, held: Any) -> Held:
    scores = [project(x) for project, x in zip(found.projections, rows.views, strict=True)]
    if rows.given is not None:
        both = (xp := namespace(scores)).hstack(scores)
        scores = xp.split(both - regression(both, rows.given, rows.weights)(rows.given), len(scores), axis=1)
    sums = _sums(Rows(tuple(scores), weights=held), model.pairs(len(scores)))
    return Held(sums, scores[0][:_MARKED], namespace(sums).asarray(found.ranks))


def _sums(scores: Rows, pairs: Sequence[Pair]) -> Any:
    xp = namespace(scores)

    def of_pair(i: int, j: int) -> Any:
        f, g, weights = scores.views[i], scores.views[j], scores.pair_weights(i, j)
        return weights @ xp.stack([xp.ones_like(f), f, g, f * f, g * g, f * g])

    return xp.stack([of_pair(i, j) for i, j in pairs])
