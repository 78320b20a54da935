"""Choosing among candidates: the rows to hold out, the score on them, the winner, and when a rival is really better.

`hold_out` splits the rows, and `score` measures a model on the held-out ones. `choose` picks the winner from such
scores, for every search in the library. `beats` is the stricter rule, for a rival that must be clearly better.
"""

from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Int
from numpy.typing import ArrayLike

from jaxcca import linalg, retrieval
from jaxcca._core.arrays import astype, formula, namespace, pure
from jaxcca._core.batch import MIN_PAIRED, Batch
from jaxcca._core.errors import InputError, RankError, require_choice, require_count, require_range
from jaxcca._core.model import Model
from jaxcca._core.types import Dense, Pair, RowNumbers, Scalar, Vector
from jaxcca.linear._base import LinearModel, Solution
from jaxcca.linear._joint import cca_of_outputs, require_output_rank
from jaxcca.linear._solution import unrepeated
from jaxcca.linear.invariant import WORTHWHILE
from jaxcca.stats.covariances import (
    column_correlations,
    inverse_sqrt,
    mean_and_centred,
    mean_correlations,
    standardizer,
    weighted,
)
from jaxcca.stats.whitening import NULL, regression, residuals, whitener
from jaxcca.transforms.scaling import SAMPLE, WIDTH, default_ridge, whiten
from jaxcca.transforms.transform import Rescale, Transform, Transforms, apply, as_matrix

__all__ = ["beats", "best_whitening", "hold_out", "score"]

Monitor = Literal["correlation", "retrieval"]

MIN_ROWS = 5  # on each side of a split. A correlation of fewer says nothing
HEAD_ROWS = 8192  # are enough to fit a trial head
_MOST_GROUPED_ROWS = 5000  # that are held out by default, so that large groups do not make each validation slow
_LABELS_PER_ROW = 10  # integer labels in a range this much larger than the rows are still cheap to use as they are

_LEAST_GAIN = 0.01  # in correlation. A rival that gains less is not worth having, however sure the gain is
_STANDARD_ERRORS = 3  # more than the usual two, since the rival was itself chosen on the same rows
_LARGEST_DISAGREEMENT = 5  # between a row's standardised scores. One outlier may count for no more

_LEAST_SPHERE_WIDTH = 16  # with fewer columns, a row's length is part of its signal
_SHORTEST_ROW = 1e-3  # a shorter row is scaled as if it had this length, so that none is divided by 0


def choose(scores: ArrayLike) -> int:
    """Return the number of the candidate with the highest score.

    The first wins a tie, so callers list the plainest candidate first. A score of NaN marks a candidate that failed,
    and loses to any other.
    """
    scores = np.asarray(scores, float)
    return int(np.where(np.isnan(scores), -np.inf, scores).argmax())


def tuning_scores(correlations: ArrayLike) -> Float[np.ndarray, " candidates"]:
    """Return a score for each candidate from its held-out correlations, which are candidates × components.

    It is the sum of their squares, with their signs, so that components of noise count for little.
    """
    correlations = np.asarray(correlations)
    return (correlations * np.abs(correlations)).sum(1)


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
    row_counts = {np.shape(x)[:1] for x in (*rival, *baseline)}
    if len(rival) != 2 or len(baseline) != 2 or len(row_counts) > 1:
        raise InputError("pass two views' scores for each model, all of the same rows, as in beats((f, g), (a, b))")
    of_rival = _agreement(rival)
    of_baseline = _agreement(baseline)
    mean_gain = of_rival.mean(1) - of_baseline.mean(1)
    first_gain = of_rival[:, 0] - of_baseline[:, 0]
    if _is_clear(mean_gain):
        return True
    return _is_clear(first_gain) and not _is_clear(-mean_gain)


def _agreement(scores: Sequence[Any]) -> Float[np.ndarray, "rows components"]:
    """Return how well two views' scores agree in each row. The means are correlations, less the pull of outliers."""
    matrices = [np.asarray(as_matrix(x)) for x in scores]
    f, g = (standardizer(x)(x) for x in matrices)
    return 1 - np.square(f - g).clip(max=_LARGEST_DISAGREEMENT**2) / 2


def _is_clear(gain: Float[np.ndarray, " rows"]) -> bool:
    """Say whether the mean of the rows' gains is both large enough and sure enough."""
    standard_error = gain.std() / len(gain) ** 0.5
    return bool(gain.mean() > max(_STANDARD_ERRORS * standard_error, _LEAST_GAIN))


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

    def wanted(limit: int) -> int:
        if share is not None:
            return round(share * rows)
        return max(MIN_ROWS, min(rows // one_in, limit))

    rng = np.random.default_rng(seed)
    if groups is None:
        order = rng.permutation(rows)
        count = wanted(most)
    else:
        groups = _group_numbers(groups, rows)
        shuffled = rng.permutation(groups.max() + 1)[groups]
        order = np.argsort(shuffled, kind="stable")
        ends = np.cumsum(np.bincount(shuffled))  # of each group, along that order
        last_group = int(np.searchsorted(ends, wanted(min(ends[:most][-1], _MOST_GROUPED_ROWS))))
        last_group = max(min(last_group, len(ends) - 3), 1)  # two groups on each side, if there are four
        count = int(ends[min(last_group, len(ends) - 1)])

    way_out = "set epochs= (--epochs) without validation=, to train on all of them"
    if not MIN_ROWS <= count <= rows - MIN_ROWS:
        raise InputError(f"holding out {count} of {rows} rows leaves fewer than {MIN_ROWS} on one side; {way_out}")
    held, seen = np.split(order, [count])
    if groups is not None and min(np.ptp(groups[held]), np.ptp(groups[seen])) == 0:
        raise InputError(
            f"holding out whole groups leaves only one on one side; {way_out}, or dependence='independent'"
        )
    return np.sort(seen), np.sort(held)


def _group_numbers(labels: ArrayLike, rows: int) -> Int[np.ndarray, " rows"]:
    """Return a small number for each row's label. Labels that are such numbers already are kept."""
    labels = np.asarray(labels)
    if labels.shape != (rows,):
        raise InputError(f"groups has shape {labels.shape}; give one label for each of the {rows} rows")
    if labels.dtype.kind == "i" and labels.min() >= 0 and labels.max() < _LABELS_PER_ROW * rows:
        return labels
    return np.unique(labels, return_inverse=True)[1]


def score(model: Model, seen: Batch, held: Batch, monitor: Monitor = "correlation") -> float:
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
    if monitor == "correlation" or not model.traits.similarity:
        checked_head(model, seen)
    return float(unchecked_score(model, seen, held, monitor))


def unchecked_score(model: Model, seen: Batch, held: Batch, monitor: Monitor) -> Scalar:
    """Return `score`, without checking the outputs' rank. It can be traced if no row lacks a view."""
    if monitor == "retrieval" and model.traits.similarity:  # such a model searches its outputs, with no head
        return _mean_reciprocal_rank(model, seen, held)
    are_whole = seen.present is None and held.present is None
    if monitor == "correlation" and len(seen.views) == 2 and are_whole:
        return _score_two_views(seen, held, model.n_components, model.traits.distinct)
    head, _ = _fit_head(model, seen)
    return _score_head(head, model, seen, held, monitor)


def score_of(solution: Solution, model: Model, seen: Batch, held: Batch, monitor: Monitor) -> float:
    """Return `score`, with a linear solution that is already fitted to the `seen` rows as the head."""
    return float(_score_head(solution, model, seen, held, monitor))


def checked_head(model: Model, outputs: Batch) -> Solution:
    """Fit a linear head to the encoders' outputs, on their device. Raise `RankError` if their rank is too low."""
    head, rank = _fit_head(model, outputs)
    require_output_rank(model.n_components, rank, outputs)
    return head


def _fit_head(model: Model, outputs: Batch) -> tuple[Solution, Scalar]:
    """Return the linear head of these outputs, and the lowest rank of any view."""
    pairs = tuple(model.pairs(len(outputs.views)))
    return _head_and_rank(outputs, model.n_components, pairs, model.traits.distinct)


@formula("count", "pairs", "distinct")
def _head_and_rank(outputs: Batch, count: int, pairs: tuple[Pair, ...], distinct: bool) -> tuple[Solution, Scalar]:
    """Do the work of `_fit_head`. On a device it is one program, which models of one shape share."""
    head = cca_of_outputs(outputs, count, pairs, distinct)
    return head, namespace(head).array(head.ranks).min()


def _score_head(head: Solution, model: Model, seen: Batch, held: Batch, monitor: Monitor) -> Scalar:
    """Return the validation score of the held-out rows under a fitted head."""
    if monitor == "correlation":
        return _mean_correlation(head, seen, held, _scored_pairs(model, held), model.traits.distinct)
    seen = seen.sample(HEAD_ROWS)
    seen = seen._replace(views=_embed(head, seen.views))
    held = held._replace(views=_embed(head, held.views))
    return _mean_reciprocal_rank(model, seen, held)


def _scored_pairs(model: Model, held: Batch) -> tuple[Pair, ...]:
    """Return the pairs of views that the model ties together, and that enough held-out rows have."""
    pairs = tuple(pair for pair in model.pairs(len(held.views)) if held.n_paired(*pair) >= MIN_PAIRED)
    if not pairs:
        raise InputError("no validation rows have two views that the model ties together; hold out more rows")
    return pairs


@formula("pairs", "distinct")
def _mean_correlation(head: Solution, seen: Batch, held: Batch, pairs: tuple[Pair, ...], distinct: bool) -> Scalar:
    """Return the mean correlation of the held-out scores, once the effect of Z on the `seen` ones is taken off."""
    xp = namespace(head, held)

    def side_by_side(rows: Batch) -> Dense:
        return xp.hstack([project(x) for project, x in zip(head.projections, rows.views, strict=True)])

    held_scores = side_by_side(held)
    if distinct or seen.given is not None:
        seen_scores = side_by_side(seen)
    if seen.given is not None:
        explained = regression(seen_scores, seen.given, seen.weights)
        held_scores = held_scores - explained(held.given)
        if distinct:
            seen_scores = seen_scores - explained(seen.given)
    views = xp.hsplit(held_scores, len(held.views))
    if distinct:
        return _new_correlation(xp.hsplit(seen_scores, 2), views, held.weights)
    return mean_correlations(held._replace(views=tuple(views)), pairs).mean()


@formula("count", "distinct")
def _score_two_views(seen: Batch, held: Batch, count: int, distinct: bool) -> Scalar:
    """Fit a head to two whole views and return its `_mean_correlation`, in one short program.

    The general route gives the same score. This one compiles in 40% of the time, which every training program pays,
    and it is accurate in float32.
    """
    xp = namespace(seen, held)
    size = seen.size
    width = seen.views[0].shape[1]
    n_outputs = width + seen.views[1].shape[1]
    shares = xp.ones((size, 1)) / size if seen.weights is None else seen.weights[:, None] / seen.weights.sum()

    # The held-out rows go below the others, so that each map is fitted to the first `size` and applied to all.
    rows = xp.vstack([xp.hstack(part.matrices, dtype=float) for part in (seen, held)])
    rows -= rows[0].copy()  # which makes a constant column exactly 0
    rows -= (shares * rows[:size]).sum(0)
    rows *= inverse_sqrt((shares * xp.square(rows[:size])).sum(0))
    outputs = rows[:, :n_outputs]
    if seen.given is not None:  # an SVD of the rows resolves features of Z that their covariance would not
        given = rows[:, n_outputs:]
        basis, spreads, axes = linalg.thin_svd(xp.sqrt(shares) * given[:size])
        slopes = (axes * inverse_sqrt(spreads**2, NULL)) @ (basis.T @ (xp.sqrt(shares) * outputs[:size]))
        outputs = outputs - given @ slopes

    covariance = outputs[:size].T @ (shares * outputs[:size])
    white_x = whitener(covariance[:width, :width]).matrix
    white_y = whitener(covariance[width:, width:]).matrix
    u, _, v = linalg.thin_svd(white_x.T @ covariance[:width, width:] @ white_y)
    f = outputs[:, :width] @ (white_x @ u[:, :count])
    g = outputs[:, width:] @ (white_y @ v[:, :count])
    if distinct:
        return _new_correlation([f[:size], g[:size]], [f[size:], g[size:]], held.weights)
    _, f = mean_and_centred(f[size:], held.weights)
    _, g = mean_and_centred(g[size:], held.weights)
    return _cosines(f, g, held.weights).mean()


def _new_correlation(seen: Sequence[Dense], held: Sequence[Dense], weights: Vector | None) -> Scalar:
    """Return the root mean square of two views' correlations, each counted for as much as is new in its component."""
    xp = namespace(seen, held)
    _, f = mean_and_centred(unrepeated(seen[0], held[0]), weights)
    _, g = mean_and_centred(unrepeated(seen[1], held[1]), weights)
    new_share = xp.sqrt(xp.square(f).mean(0) * xp.square(g).mean(0)).clip(max=1)
    rho = _cosines(f, g, weights) * new_share
    signed_square = (rho * abs(rho)).mean()  # with a plain mean, a component of noise would pick the epoch
    return xp.sign(signed_square) * xp.sqrt(abs(signed_square))


def _cosines(f: Dense, g: Dense, weights: Vector | None) -> Vector:
    """Return the cosine of each column of f with the same column of g."""
    ff, fg, gg = (weighted(product, weights).sum(0) for product in (f * f, f * g, g * g))
    return fg * inverse_sqrt(ff * gg)


@formula()
def _embed(head: Solution, views: tuple[Dense, ...]) -> tuple[Dense, ...]:
    """Return each view's scores as retrieval searches them, with more weight on the stronger components."""
    weights = retrieval.component_weights(head.correlations)
    return tuple(astype(project(x) * weights, np.float32) for project, x in zip(head.projections, views, strict=True))


def _mean_reciprocal_rank(model: Model, seen: Batch, held: Batch) -> Scalar:
    """Return how well each held-out row finds its match, over all pairs of views and in both directions."""
    if model.traits.similarity == "centred cosine":
        means = [x.mean(0, keepdims=True) for x in seen.views]
        seen = seen._replace(views=tuple(x - mean for x, mean in zip(seen.views, means, strict=True)))
        held = held._replace(views=tuple(x - mean for x, mean in zip(held.views, means, strict=True)))
    scores = []
    for pair in _scored_pairs(model, held):
        for view, to in (pair, pair[::-1]):
            rows = held.take(held.paired(view, to))
            distractors = seen.views[to][seen.paired(to, to)]
            method = retrieval_method(model, len(held.views), view, to)
            scores.append(
                _reciprocal_rank(rows.views[view], rows.views[to], distractors, rows.weights, rows.groups, method)
            )
    return sum(scores) / len(scores)


def retrieval_method(model: Model, n_views: int, view: int, to: int) -> retrieval.Method:
    """Return the similarity by which a row of `view` searches the view `to`.

    Under "order", the pivot is the most specific view, and the others follow by number.
    """
    if model.traits.similarity != "order":
        return "cosine"
    pivot = model.pairs(n_views)[0][0]
    is_more_specific = view == pivot or (to != pivot and view <= to)
    return "order" if is_more_specific else "reverse-order"


@pure("method")
def _reciprocal_rank(
    queries: Array,
    matches: Array,
    distractors: Array,
    weights: Vector | None,
    groups: Array | None,
    method: retrieval.Method,
) -> Array:
    """Return the mean of 1 / rank of each query's match, among all the matches and the distractors."""
    if groups is not None:
        groups = jnp.pad(groups, (0, len(distractors)), constant_values=-1)
    ranks = retrieval.match_ranks(queries, jnp.vstack([matches, distractors]), None, method, groups)
    return jnp.average(1 / ranks, weights=weights)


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
    rows = Batch(tuple(as_matrix(x, "a view") for x in views), as_matrix(given, "Z"))
    sample = rows.host_sample(SAMPLE)
    sample = sample._replace(given=features(sample.given))
    width = max(WIDTH, 2 * model.n_components)

    def whitening(clip: bool) -> tuple[Transform, ...]:
        return tuple(
            whiten(x.astype(float), ridge=default_ridge(rows.size, x.shape[1]), clip=clip, width=width)
            for x in sample.views
        )

    best = whitening(clip=True)
    best_score = _rank_correlation(model, best, sample)

    # Clipping bends a signal that lies in small differences between columns whose long tails are real.
    unclipped = whitening(clip=False)
    unclipped_score = _rank_correlation(model, unclipped, sample)
    if unclipped_score > best_score + WORTHWHILE / 4:
        best = unclipped
        best_score = unclipped_score

    # Where rows differ mainly in size, as faces do under lights, their directions correlate better.
    white = apply(Transforms(best), sample).views
    if min(x.shape[1] for x in white) < _LEAST_SPHERE_WIDTH:
        return best
    lengths = [float(np.square(x).sum(1).mean() ** 0.5) for x in white]
    rescalings = [Rescale(length, _SHORTEST_ROW) for length in lengths]
    spherical = tuple(map(Transform.then, best, rescalings))
    return spherical if _rank_correlation(model, spherical, sample) > best_score + WORTHWHILE else best


def _rank_correlation(model: LinearModel, transforms: tuple[Transform, ...], rows: Batch) -> float:
    """Fit the model to the transformed rows, and return the mean correlation of its scores' ranks given Z."""
    white = apply(Transforms(transforms), rows)
    try:
        projections = model.solve(white).projections
    except RankError:
        return 0
    scores = [project(x) for project, x in zip(projections, white.views, strict=True)]
    centred_ranks = [x.argsort(0).argsort(0) - (len(x) - 1) / 2 for x in scores]
    f, g = (residuals(x, white.given) for x in centred_ranks)
    return column_correlations(f, g).mean()
