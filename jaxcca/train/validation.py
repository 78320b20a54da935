"""Held-out rows, and the score on them that picks the best epoch."""

from collections.abc import Callable
from typing import Literal

import jax
import numpy as np

from jaxcca import retrieval
from jaxcca.affine import regression
from jaxcca.errors import InputError
from jaxcca.front import Front
from jaxcca.linear.dense import MIN_PAIRED, mean_correlations
from jaxcca.metrics import mean_reciprocal_rank
from jaxcca.protocol import Batch, DeepModel, Model, Params, Solution
from jaxcca.train.head import network_outputs, solve_outputs
from jaxcca.train.update import take

Monitor = Literal["correlation", "retrieval"]
# The validation score of the first parameters, with the second conditioning on Z.
Scorer = Callable[[Params, Params], float]

MIN_ROWS = 5
HEAD_ROWS = 8192  # enough to fit a trial head


def hold_out(rows: int, share: float | None, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Indices for training and for validation: by default a tenth of the rows, and at most 1,000."""
    count = max(MIN_ROWS, min(rows // 10, 1000)) if share is None else round(share * rows)
    if not MIN_ROWS <= count <= rows - MIN_ROWS:
        raise InputError(
            f"holding out {count} of {rows} rows leaves fewer than {MIN_ROWS} on one side; "
            "set epochs= (--epochs) without validation=, to train on all of them"
        )
    order = np.random.default_rng(seed).permutation(rows)
    return np.sort(order[count:]), np.sort(order[:count])


def sample(data: Batch, count: int) -> Batch:
    """At most `count` rows, the same ones each time."""
    return take(data, np.random.default_rng(0).permutation(data.views[0].shape[0])[:count])


def scorer(model: DeepModel, train: Batch, held: Batch, monitor: Monitor) -> Scorer:
    """It fits a head on `train`, and scores it on `held`."""
    both = jax.tree.map(lambda a, b: np.concatenate([a, b]), train._replace(present=None), held._replace(present=None))
    sides = [(slice(len(train.views[0])), train.present), (slice(len(train.views[0]), None), held.present)]

    def score(params: Params, judge: Params) -> float:
        outputs = network_outputs(model, params, both, judge)
        seen, new = (take(outputs, rows)._replace(present=present) for rows, present in sides)
        return score_solution(model, solve_outputs(model, seen), seen, new, monitor)

    return score


def score_solution(model: Model, solution: Solution, seen: Batch, new: Batch, monitor: Monitor) -> float:
    """How well the views of the `new` rows agree, over the pairs that the model ties together.

    "correlation" is the mean correlation of the scores given Z. "retrieval" is the mean reciprocal rank
    in both directions, with `seen` rows as distractors, since a small set alone is too easy.
    """
    pairs = [pair for pair in model.pairs(len(new.views)) if new.views[0][new.paired(*pair)].shape[0] >= MIN_PAIRED]
    if not pairs:
        raise InputError("no validation rows have two views that the model ties together; hold out more rows")
    if monitor == "retrieval":
        seen = sample(seen, HEAD_ROWS)
        if model.metric(0, 1) is None:
            weights = retrieval.component_weights(solution.correlations)
            weighted = [Front(p._replace(weights=p.weights * weights)) for p in solution.projections]
            seen, new = seen.through(weighted), new.through(weighted)
        return float(np.mean([_rank(model, seen, new, *way) for pair in pairs for way in (pair, pair[::-1])]))
    fronts = list(map(Front, solution.projections))
    new = new.through(fronts, np.float64)
    if seen.given is not None:
        explained = regression(np.hstack(seen.through(fronts).views), np.asarray(seen.given))(new.given)
        new = Batch(tuple(np.hsplit(np.hstack(new.views) - explained, 2)))
    return float(mean_correlations(new, pairs).mean())


def _rank(model: Model, seen: Batch, new: Batch, a: int, b: int) -> float:
    rows, method = new.paired(a, b), model.metric(a, b) or "cosine"
    candidates = np.vstack([new.views[b][rows], seen.views[b][seen.paired(b, b)]])
    return mean_reciprocal_rank(retrieval.ranks(new.views[a][rows], candidates, method=method))
