"""Sparse weights: the soft threshold, and the ascent that alternates it between views."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxcca._core.arrays import iterate, namespace
from jaxcca.stats.sums import nonzero

MOST_STEPS = 1000

# What each scheme maximises of a covariance, and a multiple of that function's slope.
SCHEMES: dict[str, Any] = {
    "horst": (lambda c: c, lambda c: 1),
    "factorial": (lambda c: c * c, lambda c: c),
    "centroid": (abs, lambda c: 1 - 2 * (c < 0).astype(c.dtype)),
}


def unit(weights: Any) -> Any:
    return weights / namespace(weights).sqrt(nonzero((weights * weights).sum(0)))


def shrunk(pull: Any, limit: Any, keep: Any, most: int) -> Any:
    """Each column of `pull`, soft-thresholded and scaled to length 1.

    Its L1 norm is then at most `limit`. Or, if `most` is not 0, it has `keep` entries, all of them if that is 0;
    `most` is the largest `keep`. Entries that tie with the largest are never cut.
    """
    xp, size = namespace(pull), abs(pull)
    threshold = _to_count(size, keep, most) if most else _to_norm(size, limit)
    threshold = xp.minimum(threshold, size.max(0) * (1 - 1e-5))
    return unit(pull - xp.clip(pull, -threshold, threshold))


def _to_count(size: Any, keep: Any, most: int) -> Any:
    xp, count = namespace(size), min(most + 1, len(size))
    if xp is np:
        largest = -np.sort(np.partition(-size, count - 1, axis=0)[:count], axis=0)
    else:  # only float32 has a fast top_k
        largest = xp.take_along_axis(size, jax.lax.top_k(size.T.astype(np.float32), count)[1].T, 0)
    return ((largest.T * (np.arange(count) == xp.asarray(keep)[..., None])).sum(-1) * (keep > 0)).astype(size.dtype)


def _to_norm(size: Any, limit: Any) -> Any:
    """Given which entries pass, the threshold has a closed form. Starting from all, it rises to the true one."""
    xp = namespace(size)

    def step(state: tuple[Any, Any]) -> tuple[Any, Any]:
        excess = xp.maximum(size - (threshold := state[1]), 0)
        count = nonzero((excess > 0).sum(0, dtype=size.dtype))
        mean = excess.sum(0) / count
        spread = xp.maximum((excess * excess).sum(0) / count - mean * mean, 0)
        rise = mean - limit * xp.sqrt(spread / xp.maximum(count - limit * limit, 1e-6))
        return threshold, (threshold + xp.maximum(rise, 0) * (count > limit * limit)).astype(size.dtype)

    zero = 0 * size[0]
    return iterate(lambda state: (state[1] - state[0] > 1e-4 * state[1]).any(), step, (zero - 1, zero))[1]


class View(NamedTuple):
    """A view's part in the ascent: from weights to centred scores, and from a target to the best weights for it."""

    scores: Callable[[Any], Any]
    weights: Callable[[Any], Any]


def sweep(views: Sequence[View], scores: Sequence[Any], links: Any, scheme: str) -> tuple[list[Any], list[Any], Any]:
    """Each view in turn fits the scores that it is linked to. The new weights and scores, and the objective."""
    (value, slope), scores, weights = SCHEMES[scheme], list(scores), []
    for i, view in enumerate(views):
        pulls = (link * slope((scores[i] * t).sum(0)) * t for link, t in zip(links[i], scores, strict=True) if link)
        weights.append(view.weights(sum(pulls)))
        scores[i] = view.scores(weights[i])
    each = (links[i][j] * value((f * scores[j]).sum(0)) for i, f in enumerate(scores) for j in range(i) if links[i][j])
    return weights, scores, sum(each)


def settle(step: Callable[[Any], tuple[Any, Any]], state: Any, tolerance: float) -> tuple[Any, Any]:
    """Repeat a step, which also gives objectives, until they stop changing. The state, and how many had not."""

    def moving(loop: Any) -> Any:
        return abs(loop[1] - loop[2]) > tolerance * abs(loop[1])

    state, objective = step(state)
    loop = iterate(
        lambda loop: moving(loop).any() & (loop[3] < MOST_STEPS),
        lambda loop: (*step(loop[0]), loop[1], loop[3] + 1),
        (state, objective, 0 * objective, 1),
    )
    return loop[0], moving(loop).sum()
