"""Choosing among candidates: the rows to hold out, the score on them, and when a rival is really better."""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcca import linalg, retrieval
from jaxcca._core.arrays import astype, formula, namespace, pure
from jaxcca._core.batch import MIN_PAIRED, Batch, Rows
from jaxcca._core.errors import InputError, RankError, require_choice, require_count, require_range
from jaxcca._core.model import Model
from jaxcca._core.types import Dense, Pair, RowNumbers, Scalar, Vector
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._outputs import of_outputs, require_rank
from jaxcca.linear.invariant import WORTHWHILE
from jaxcca.stats.repeats import unrepeated
from jaxcca.stats.sums import center, correlation, inverse_sqrt, mean_correlations, standardizer, weighted
from jaxcca.stats.whitening import NULL, regression, residuals, whitener
from jaxcca.transforms.transform import Rescale, Transform, Transforms, apply, as_matrix
from jaxcca.transforms.whitening import SAMPLE, WIDTH, default_ridge, whiten

__all__ = ["beats", "best_whitening", "hold_out", "score"]

Monitor = Literal["correlation", "retrieval"]

MIN_ROWS = 5
HEAD_ROWS = 8192  # enough to fit a trial head


def hold_out(
    rows: int, share: float | None = None, *, one_in: int = 10, most: int = 1000, groups: Any = None, seed: int = 0
) -> tuple[RowNumbers, RowNumbers]:
    """Split rows at random, as `fit` does.

    Args:
        rows: How many there are.
        share: Of them to hold out.
        one_in: With no `share`, hold out one row in this many.
        most: And at most this many rows or groups.
        groups: A label for each row. Rows with one label stay together.
        seed: Fixes the split.

    Returns:
        The numbers of the training rows, and of the held-out rows, each in order.

    >>> [len(part) for part in hold_out(200)]
    [180, 20]
    """
    require_count("rows", rows)
    require_count("one_in", one_in, 2)
    require_count("most", most)
    require_count("seed", seed, 0)
    if share is not None:
        require_range("validation", share, 0, 1)
    rng = np.random.default_rng(seed)
    if groups is None:
        count = max(MIN_ROWS, min(rows // one_in, most)) if share is None else round(share * rows)
        order = rng.permutation(rows)
    else:
        groups = _group_numbers(groups, rows)
        places = rng.permutation(groups.max() + 1)[groups]
        order, ends = np.argsort(places, kind="stable"), np.cumsum(np.bincount(places))
        wanted = max(MIN_ROWS, min(rows // one_in, ends[:most][-1], 5000)) if share is None else round(share * rows)
        last = np.searchsorted(ends, wanted).clip(1, max(len(ends) - 3, 1))  # two groups a side, if it can be
        count = int(ends[min(last, len(ends) - 1)])
    way_out = "set epochs= (--epochs) without validation=, to train on all of them"
    if not MIN_ROWS <= count <= rows - MIN_ROWS:
        raise InputError(f"holding out {count} of {rows} rows leaves fewer than {MIN_ROWS} on one side; {way_out}")
    if groups is not None and min(np.ptp(groups[order[:count]]), np.ptp(groups[order[count:]])) == 0:
        raise InputError(
            f"holding out whole groups leaves only one on one side; {way_out}, or dependence='independent'"
        )
    return np.sort(order[count:]), np.sort(order[:count])


def _group_numbers(labels: Any, rows: int) -> np.ndarray:
    if (labels := np.asarray(labels)).shape != (rows,):
        raise InputError(f"groups has shape {labels.shape}; give one label for each of the {rows} rows")
    are_numbers = labels.dtype.kind == "i" and 0 <= labels.min() <= labels.max() < 10 * rows
    return labels if are_numbers else np.unique(labels, return_inverse=True)[1]


def score(model: Model, seen: Batch | Rows, held: Batch | Rows, monitor: Monitor = "correlation") -> float:
    """The validation score of `fit`: fit a head to some outputs, and see how well others agree under it.

    It is worked out where the arrays are.

    Args:
        model: It says how many components there are, and which views are tied together.
        seen: The encoders' outputs on training rows, with any features of Z as `given`.
        held: The same on held-out rows.
        monitor: "correlation" is the mean correlation of the scores given Z; for a `distinct` model, the root mean
            square of what is new in each. "retrieval" is the mean reciprocal rank in both directions, with the `seen`
            rows as distractors, since a small set alone is too easy.

    Returns:
        The mean over the pairs of views.
    """
    require_choice("monitor", monitor, ("correlation", "retrieval"))
    seen, held = Rows.of(seen), Rows.of(held)
    if monitor == "correlation" or not model.traits.similarity:
        checked_head(model, seen)
    return float(unchecked_score(model, seen, held, monitor))


def unchecked_score(model: Model, seen: Rows, held: Rows, monitor: Monitor) -> Scalar:
    """Return `score`, without checking the outputs' rank. It can be traced if no row lacks a view."""
    count, pairs, distinct = model.n_components, tuple(model.pairs(len(seen.views))), model.traits.distinct
    if monitor == "retrieval" and model.traits.similarity:  # the outputs themselves are searched
        return _retrieval(model, seen, held)
    if monitor == "correlation" and len(seen.views) == 2 and seen.present is None and held.present is None:
        return _of_two_views(seen, held, count, distinct)
    return _score_of(_head(seen, count, pairs, distinct)[0], model, seen, held, monitor)


def checked_head(model: Model, outputs: Rows) -> Solution:
    """It stays where the outputs are."""
    solution, rank = _head(outputs, model.n_components, tuple(model.pairs(len(outputs.views))), model.traits.distinct)
    require_rank(model.n_components, rank, outputs)
    return solution


@formula("count", "pairs", "distinct")
def _head(outputs: Rows, count: int, pairs: tuple[Pair, ...], distinct: bool = False) -> tuple[Solution, Scalar]:
    solution = of_outputs(outputs, count, pairs, distinct)
    return solution, namespace(solution).array(solution.ranks).min()


@formula("count", "distinct")
def _of_two_views(seen: Rows, held: Rows, count: int, distinct: bool) -> Scalar:
    """It takes few operations, since a training program must compile each, and it is accurate in float32."""
    xp, size, width = namespace(seen, held), seen.size, seen.views[0].shape[1]
    outputs = width + seen.views[1].shape[1]
    rows = xp.vstack([xp.hstack(part.matrices, dtype=float) for part in (seen, held)])
    shares = xp.ones((size, 1)) / size if seen.weights is None else seen.weights[:, None] / seen.weights.sum()
    rows -= rows[0].copy()  # which makes a constant column exactly 0
    rows -= (shares * rows[:size]).sum(0)
    rows *= inverse_sqrt((shares * xp.square(rows[:size])).sum(0))
    rest, given = rows[:, :outputs], rows[:, outputs:]
    if seen.given is not None:  # an SVD of the rows resolves features of Z that their covariance would not
        basis, spreads, axes = linalg.thin_svd(xp.sqrt(shares) * given[:size])
        slopes = (axes * inverse_sqrt(spreads**2, NULL)) @ (basis.T @ (xp.sqrt(shares) * rest[:size]))
        rest = rest - given @ slopes

    covariance = rest[:size].T @ (shares * rest[:size])
    a, b = whitener(covariance[:width, :width]).matrix, whitener(covariance[width:, width:]).matrix
    u, _, v = linalg.thin_svd(a.T @ covariance[:width, width:] @ b)
    scores = rest[:, :width] @ (a @ u[:, :count]), rest[:, width:] @ (b @ v[:, :count])
    if distinct:
        return _what_is_new([x[:size] for x in scores], [x[size:] for x in scores], held.weights)
    f, g = (center(x[size:], held.weights)[1] for x in scores)
    return _cosines(f, g, held.weights).mean()


def _what_is_new(seen: Sequence[Dense], held: Sequence[Dense], weights: Vector | None) -> Scalar:
    """Return the root mean square of two views' correlations, each counted for as much as is new in its component."""
    xp = namespace(seen, held)
    f, g = (center(x, weights)[1] for x in map(unrepeated, seen, held))
    rho = _cosines(f, g, weights) * xp.sqrt(xp.square(f).mean(0) * xp.square(g).mean(0)).clip(max=1)
    square = (rho * abs(rho)).mean()  # or a component of noise would pick the epoch
    return xp.sign(square) * xp.sqrt(abs(square))


def _cosines(f: Dense, g: Dense, weights: Vector | None) -> Vector:
    ff, fg, gg = (weighted(product, weights).sum(0) for product in (f * f, f * g, g * g))
    return fg * inverse_sqrt(ff * gg)


def score_of(solution: Solution, model: Model, seen: Rows, held: Rows, monitor: Monitor) -> float:
    """`score`, for a linear solution that is at hand."""
    return float(_score_of(solution, model, seen, held, monitor))


def _score_of(solution: Solution, model: Model, seen: Rows, held: Rows, monitor: Monitor) -> Scalar:
    if monitor == "correlation":
        return _correlation(solution, seen, held, _scored_pairs(model, held), model.traits.distinct)
    seen = seen.sample(HEAD_ROWS)
    return _retrieval(model, *(rows._replace(views=_embedded(solution, rows.views)) for rows in (seen, held)))


def _scored_pairs(model: Model, held: Rows) -> tuple[Pair, ...]:
    if not (pairs := tuple(pair for pair in model.pairs(len(held.views)) if held.n_paired(*pair) >= MIN_PAIRED)):
        raise InputError("no validation rows have two views that the model ties together; hold out more rows")
    return pairs


@formula("pairs", "distinct")
def _correlation(solution: Solution, seen: Rows, held: Rows, pairs: tuple[Pair, ...], distinct: bool = False) -> Scalar:
    xp = namespace(solution, held)

    def scores_of(rows: Rows) -> Dense:
        return xp.hstack([project(x) for project, x in zip(solution.projections, rows.views, strict=True)])

    scores, known = scores_of(held), scores_of(seen) if distinct or seen.given is not None else None
    if seen.given is not None:
        explained = regression(known, seen.given, seen.weights)
        scores, known = scores - explained(held.given), known - explained(seen.given) if distinct else None
    views = xp.hsplit(scores, len(held.views))
    if not distinct:
        return mean_correlations(held._replace(views=tuple(views)), pairs).mean()
    return _what_is_new(xp.hsplit(known, 2), views, held.weights)


@formula()
def _embedded(solution: Solution, views: tuple[Dense, ...]) -> tuple[Dense, ...]:
    weights = retrieval.component_weights(solution.correlations)
    return tuple(astype(p(x) * weights, np.float32) for p, x in zip(solution.projections, views, strict=True))


def _retrieval(model: Model, seen: Rows, held: Rows) -> Scalar:
    if model.traits.similarity and model.traits.centres_outputs:
        means = [x.mean(0, keepdims=True) for x in seen.views]
        seen = seen._replace(views=tuple(x - mean for x, mean in zip(seen.views, means, strict=True)))
        held = held._replace(views=tuple(x - mean for x, mean in zip(held.views, means, strict=True)))
    each = []
    for view, to in (way for pair in _scored_pairs(model, held) for way in (pair, pair[::-1])):
        rows, distractors = held.take(held.paired(view, to)), seen.views[to][seen.paired(to, to)]
        method = retrieval_method(model, len(held.views), view, to)
        each.append(_reciprocal_rank(rows.views[view], rows.views[to], distractors, rows.weights, rows.groups, method))
    return sum(each) / len(each)


def retrieval_method(model: Model, n_views: int, view: int, to: int) -> retrieval.Method:
    """Under "order", the pivot is the most specific view, and the others follow by number."""
    if model.traits.similarity != "order":
        return "cosine"
    pivot = model.pairs(n_views)[0][0]
    return "order" if view == pivot or (to != pivot and view <= to) else "reverse-order"


@pure("method")
def _reciprocal_rank(
    queries: Array, matches: Array, distractors: Array, weights: Vector | None, groups: Any, method: retrieval.Method
) -> Array:
    groups = None if groups is None else jnp.pad(groups, (0, len(distractors)), constant_values=-1)
    ranks = retrieval.match_ranks(queries, jnp.vstack([matches, distractors]), None, method, groups)
    return jnp.average(1 / ranks, weights=weights)


def beats(rival: Sequence[Any], baseline: Sequence[Any]) -> bool:
    """Whether a rival's mean correlation is higher by 0.01 and three standard errors; or its first, at no such loss.

    `DPCCA` asks that much of its networks: they were chosen on the same rows, and can encode a confound that linear
    encoders cannot.

    Args:
        rival: Both views' scores on held-out rows, each rows × components.
        baseline: Another model's, on the same rows.

    Returns:
        Whether the rival should be kept.
    """

    def agreement(scores: Sequence[Any]) -> np.ndarray:
        """Of each row. Their means are the correlations, less the pull of outliers."""
        f, g = (standardizer(x)(x) for x in map(np.asarray, map(as_matrix, scores)))
        return 1 - np.square(f - g).clip(max=25) / 2

    if len(rival) != 2 or len(baseline) != 2 or len({np.shape(x)[:1] for x in (*rival, *baseline)}) > 1:
        raise InputError("pass two views' scores for each model, all of the same rows, as in beats((f, g), (a, b))")

    def is_clear(gain: np.ndarray) -> bool:
        return bool(gain.mean() > max(3 * gain.std() / len(gain) ** 0.5, 0.01))

    ours, theirs = agreement(rival), agreement(baseline)
    gain = ours.mean(1) - theirs.mean(1)
    return is_clear(gain) or (is_clear(ours[:, 0] - theirs[:, 0]) and not is_clear(-gain))


def best_whitening(model: LinearModel, views: Sequence[Any], given: Any, features: Transform) -> tuple[Transform, ...]:
    """Whiten the views in the way that suits a partial model: clipped, not clipped, or with rows of one length.

    It keeps the plain `transforms.whiten` unless the model's scores then correlate clearly better, by ranks, which no
    outlier can raise. It runs on the host, on at most 5,000 rows.

    Args:
        model: Such as `InvariantCCA`.
        views: (x, y).
        given: Z.
        features: Its transform, from `transforms.given_features`.

    Returns:
        A transform for each view.
    """
    rows = Rows(tuple(as_matrix(x, "a view") for x in views), as_matrix(given, "Z"))
    sample = rows.host_sample(SAMPLE)
    sample = sample._replace(given=features(sample.given))

    def whitening(clip: bool) -> tuple[Transform, ...]:
        width = max(WIDTH, 2 * model.n_components)
        return tuple(
            whiten(x.astype(float), ridge=default_ridge(rows.size, x.shape[1]), clip=clip, width=width)
            for x in sample.views
        )

    def agreement(transforms: tuple[Transform, ...]) -> float:
        white = apply(Transforms(transforms), sample)
        try:
            projections = model.solve(white).projections
        except RankError:
            return 0
        scores = [project(x) for project, x in zip(projections, white.views, strict=True)]
        ranks = [x.argsort(0).argsort(0) - (len(x) - 1) / 2 for x in scores]
        return correlation(*(residuals(x, white.given) for x in ranks)).mean()

    # Clipping bends a signal that lies in small differences between columns whose long tails are real.
    best = agreement(chosen := whitening(clip=True))
    if (rival := agreement(unclipped := whitening(clip=False))) > best + WORTHWHILE / 4:
        chosen, best = unclipped, rival
    # Where rows differ mainly in size, as faces do under lights, their directions correlate better.
    white = apply(Transforms(chosen), sample).views
    lengths = [Rescale(float(np.square(x).sum(1).mean() ** 0.5), 1e-3) for x in white]
    spherical = tuple(map(Transform.then, chosen, lengths))
    return spherical if min(x.shape[1] for x in white) >= 16 and agreement(spherical) > best + WORTHWHILE else chosen
