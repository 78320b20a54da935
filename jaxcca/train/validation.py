"""Held-out rows, and the score on them that picks the best epoch. It is worked out where the rows are."""

from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxcca import retrieval
from jaxcca._core.batch import MIN_PAIRED, Pair, Rows
from jaxcca._core.errors import InputError
from jaxcca._core.model import Model, Params
from jaxcca._formulas.moments import mean_correlations
from jaxcca._formulas.whitening import regression
from jaxcca._runtime.arrays import astype, formula, namespace, pure
from jaxcca.deep.base import DeepModel
from jaxcca.linear._base import Solution
from jaxcca.train import outputs

Monitor = Literal["correlation", "retrieval"]
# The validation score of the first parameters, with the second conditioning on Z.
Validate = Callable[[Params, Params], float]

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


def validator(model: DeepModel, train: Rows, held: Rows, monitor: Monitor) -> Validate:
    """It fits a head on `train`, and scores it on `held`. Two numbers come back from the device."""
    parts = [Rows(rows.views, rows.given) for rows in (train, held)]
    both = jax.tree.map(lambda a, b: namespace(a, b).concatenate([a, b]), *parts)
    sides = [(slice(train.size), train[2:]), (slice(train.size, None), held[2:])]

    def validate(params: Params, given_params: Params) -> float:
        encoded = outputs.encode(model, params, both, given_params)
        seen, new = (Rows(*encoded.take(own)[:2], *rest) for own, rest in sides)
        solution = outputs.solve(model, seen)
        outputs.require_rank(model, _least(solution.ranks), seen)
        return float(agreement(model, solution, seen, new, monitor))

    return validate


def agreement(model: Model, solution: Solution, seen: Rows, new: Rows, monitor: Monitor) -> Any:
    """How well the views of the `new` rows agree, over the pairs that the model ties together.

    "correlation" is the mean correlation of the scores given Z. "retrieval" is the mean reciprocal rank
    in both directions, with `seen` rows as distractors, since a small set alone is too easy.
    """
    pairs = tuple(pair for pair in model.pairs(len(new.views)) if new.n_paired(*pair) >= MIN_PAIRED)
    if not pairs:
        raise InputError("no validation rows have two views that the model ties together; hold out more rows")
    if monitor == "correlation":
        return _correlation(solution, seen, new, pairs)
    seen = seen.sample(HEAD_ROWS) if seen.size > HEAD_ROWS else seen
    if model.metric(0, 1) is None:
        seen, new = (rows._replace(views=_embedded(solution, rows.views)) for rows in (seen, new))
    found = []
    for a, b in (way for pair in pairs for way in (pair, pair[::-1])):
        own, others = new.take(new.paired(a, b)), seen.views[b][seen.paired(b, b)]
        found.append(_reciprocal_rank(own.views[a], own.views[b], others, own.weights, model.metric(a, b) or "cosine"))
    return sum(found) / len(found)


@formula()
def _least(ranks: Any) -> Any:
    return namespace(ranks).array(ranks).min()


@formula("pairs")
def _correlation(solution: Solution, seen: Rows, new: Rows, pairs: tuple[Pair, ...]) -> Any:
    def scores(rows: Rows) -> Any:
        return namespace(rows).hstack([project(x) for project, x in zip(solution.projections, rows.views, strict=True)])

    found = scores(new)
    if seen.given is not None:
        found = found - regression(scores(seen), seen.given, seen.weights)(new.given)
    return mean_correlations(new._replace(views=tuple(namespace(found).hsplit(found, len(new.views)))), pairs).mean()


@formula()
def _embedded(solution: Solution, views: tuple[Any, ...]) -> tuple[Any, ...]:
    weights = retrieval.component_weights(solution.correlations)
    return tuple(astype(p(x) * weights, np.float32) for p, x in zip(solution.projections, views, strict=True))


@pure("method")
def _reciprocal_rank(queries: Any, matches: Any, distractors: Any, weights: Any, method: Any) -> Any:
    return jnp.average(
        1 / retrieval.match_ranks(queries, jnp.vstack([matches, distractors]), None, method), weights=weights
    )
