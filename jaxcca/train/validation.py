"""Scoring an epoch on held-out rows, and what follows from the score: which weights are best, and when to stop.

Each function works on the host, and inside the program that trains.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxcca import selection
from jaxcca._core.arrays import is_traced, namespace
from jaxcca._core.batch import Rows
from jaxcca._core.types import Params, Scalar
from jaxcca.deep.base import DeepModel
from jaxcca.selection import Monitor
from jaxcca.train.outputs import encode_each

NO_SCORE = -1.0  # of outputs that have collapsed or overflowed
_LEAST_HEAD_ROWS, _HEAD_ROWS_A_COLUMN = 2048, 32


class Tally(NamedTuple):
    """The best score so far, the score that a gain is measured from, and the epochs since there was a gain."""

    best_score: Any = 0.0
    level: Any = 0.0
    waited: Any = 0

    def for_program(self) -> "Tally":
        return Tally(np.float32(self.best_score), np.float32(self.level), np.int32(self.waited))


class Validation(struct.PyTreeNode):
    """Some training rows to fit a head to, and the held-out rows that are scored under it.

    A gain counts if it is over `min_gain`, or if that is None, over the standard error of a mean correlation, which
    averages `n_products` products of two scores.
    """

    seen: Rows
    held: Rows
    min_gain: float | None
    n_products: int = struct.field(pytree_node=False)
    monitor: Monitor = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: DeepModel, rows: Rows, held: Rows, min_gain: float | None, monitor: Monitor) -> "Validation":
        """A head of few columns needs few rows. Retrieval needs many, since they are its distractors too."""
        columns = 2 * model.n_components + (0 if rows.given is None else rows.given.shape[1])
        enough = max(_LEAST_HEAD_ROWS, _HEAD_ROWS_A_COLUMN * columns)
        is_enough = monitor == "correlation" and rows.present is None and enough < selection.HEAD_ROWS
        seen = rows.sample(enough if is_enough else selection.HEAD_ROWS)
        return cls(seen, held, min_gain, held.size * model.n_components, monitor)

    def outputs(self, model: DeepModel, params: Params) -> list[Rows]:
        return encode_each(model, params, [self.seen, self.held])

    def scores(self, model: DeepModel, params: Params, best: Params) -> tuple[Scalar, Scalar]:
        """Return the score of these parameters, and that of the `best` ones given the same features of Z.

        An early epoch can score well on a confound that the model had yet to learn to remove. Other models have no
        need of the second score, and get infinity.
        """
        if not model.needs_given or self.monitor == "retrieval":
            return self._score(model, self.outputs(model, params)), np.inf
        features = encode_each(model, params, [rows._replace(views=()) for rows in (self.seen, self.held)])

        def score(candidate: Params) -> Scalar:
            outputs = encode_each(model, candidate, [rows._replace(given=None) for rows in (self.seen, self.held)])
            each = zip(outputs, features, strict=True)
            return self._score(model, [rows._replace(given=of_z.given) for rows, of_z in each])

        if not is_traced(params):
            return score(params), score(best)
        both = jax.lax.map(score, jax.tree.map(lambda *leaves: jnp.stack(leaves), params, best))  # compiled once
        return both[0], both[1]

    def _score(self, model: DeepModel, outputs: list[Rows]) -> Scalar:
        score = selection.unchecked_score(model, outputs[0], outputs[1], self.monitor)
        return jnp.nan_to_num(score, nan=NO_SCORE) if is_traced(score) else np.nan_to_num(float(score), nan=NO_SCORE)

    def tallied(self, tally: Tally, score: Scalar, best_again: Scalar) -> tuple[Tally, Array | bool]:
        """Return the tally after an epoch with these `scores`, and whether that epoch is the best so far."""
        xp = namespace(tally, score)
        best_score = xp.minimum(tally.best_score, best_again)
        level = xp.minimum(tally.level, best_score)
        noise = (1 - score**2) / self.n_products**0.5
        has_gained = score > level + (noise if self.min_gain is None else self.min_gain)
        waited = xp.where(has_gained, 0, tally.waited + 1)
        return Tally(xp.maximum(score, best_score), xp.where(has_gained, score, level), waited), score > best_score
