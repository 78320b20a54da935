"""What a fit found out beside the model."""

from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxcca._fit.evidence import Evidence
from jaxcca.linear._base import Structure
from jaxcca.train.history import History


class Diagnostics(struct.PyTreeNode):
    """All its leaves are float arrays, so that grad can pass, and jit need not compile for each fitted model."""

    structure: Structure
    evidence: Evidence | None = None  # of a leak of Z
    epochs: tuple[np.ndarray, ...] | None = None  # the fields of `History`
    fallback: str | None = struct.field(pytree_node=False, default=None)  # why a deep model has linear encoders

    def updated(self, history: History | None = None, **parts: Any) -> Self:
        epochs = self.epochs if history is None else tuple(map(np.array, history))
        return jax.tree.map(lambda x: np.asarray(x, float), self.replace(epochs=epochs, **parts))

    @property
    def history(self) -> History | None:
        if self.epochs is None:
            return None
        loss, score, best_epoch = map(np.asarray, self.epochs)
        return History(tuple(loss.tolist()), tuple(score.tolist()), best_epoch.astype(int).tolist())
