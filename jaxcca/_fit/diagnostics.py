"""What a fit found out beside the model."""

from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxcca._fit.evidence import Evidence
from jaxcca.linear._base import Structure
from jaxcca.train.history import History


class Assessment(struct.PyTreeNode):
    """Each component's held-out correlation over the ends of its 95% interval, and how; or None, and why not."""

    figures: np.ndarray | None
    method: str = struct.field(pytree_node=False)
    withheld: str | None = struct.field(pytree_node=False, default=None)  # why the classical tests do not hold

    @classmethod
    def of(cls, correlations: Any, size: float | np.ndarray, method: str) -> Self:
        """By Fisher's transformation, for rows that are worth `size` independent ones."""
        centre, reach = np.arctanh(np.clip(correlations, -1 + 1e-12, 1 - 1e-12)), 1.96 / np.maximum(size - 3, 1) ** 0.5
        return cls(np.array([correlations, np.tanh(centre - reach), np.tanh(centre + reach)], float), method)


class Diagnostics(struct.PyTreeNode):
    """All its leaves are float arrays, so that grad can pass, and jit need not compile for each fitted model."""

    structure: Structure
    evidence: Evidence | None = None  # of a leak of Z
    epochs: tuple[np.ndarray, ...] | None = None  # the fields of `History`
    assessment: Assessment | None = None  # in a saved model; `fit` leaves it until it is asked for
    sketch: np.ndarray | None = None  # by which to know the training rows again
    total_weight: np.ndarray | None = None  # of the training rows
    codes: np.ndarray | None = None  # the column and value of each number in Z that is a label
    fallback: str | None = struct.field(pytree_node=False, default=None)  # why a deep model has linear encoders
    added: tuple[str, ...] = struct.field(pytree_node=False, default=())  # the names of the curves of Z
    chose_ridge: bool = struct.field(pytree_node=False, default=False)
    is_free: bool = struct.field(pytree_node=False, default=False)  # of Z, are the scores that are taken without it

    def updated(self, history: History | None = None, **parts: Any) -> Self:
        epochs = self.epochs if history is None else tuple(map(np.array, history))
        return jax.tree.map(lambda x: np.asarray(x, float), self.replace(epochs=epochs, **parts))

    @property
    def history(self) -> History | None:
        if self.epochs is None:
            return None
        loss, score, best_epoch = map(np.asarray, self.epochs)
        return History(tuple(loss.tolist()), tuple(score.tolist()), best_epoch.astype(int).tolist())
