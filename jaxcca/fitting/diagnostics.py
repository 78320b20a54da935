"""What a fit found out beside the model."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxcca.confounds.evidence import Evidence
from jaxcca.inference.influence import fisher
from jaxcca.linear._base import Structure
from jaxcca.train.history import History


class Assessment(struct.PyTreeNode):
    """Each component's held-out correlation over the ends of its 95% interval, and how; or None, and why not."""

    figures: np.ndarray | None
    method: str = struct.field(pytree_node=False)
    withheld: str | None = struct.field(pytree_node=False, default=None)  # why the classical tests do not hold
    repeated: np.ndarray | None = None  # the share of each held-out score that the earlier ones predict
    # A component that rests on a few rows: its number, its correlation without them, and their numbers.
    influential: tuple[tuple[int, float, tuple[int, ...]], ...] = struct.field(pytree_node=False, default=())
    labels: tuple[tuple[int, str], ...] = struct.field(pytree_node=False, default=())  # of those rows; never saved

    @classmethod
    def of(cls, correlations: Any, reach: float | np.ndarray, method: str) -> Self:
        """The intervals `reach` this far to each side, on Fisher's scale."""
        centre = fisher(correlations)
        return cls(np.array([correlations, np.tanh(centre - reach), np.tanh(centre + reach)], float), method)


class Findings:
    """What takes refits or forests to find. Each part is worked out when it is first read, and its rows then let go.

    It is a static part of a `Fitted`, so that a copy keeps it. All are equal, so that jit need not compile for each.
    A tree may then get another's, and so each knows the `correlations` of its own model.
    """

    def __init__(
        self,
        assessment: Assessment | Callable[[], Assessment] | None,
        evidence: Evidence | Callable[[], Evidence] | None,
        correlations: np.ndarray | None = None,
    ) -> None:
        self._assessment, self._evidence, self.correlations = assessment, evidence, correlations

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Findings)

    def __hash__(self) -> int:
        return 0

    @property
    def assessment(self) -> Assessment | None:
        if callable(self._assessment):
            self._assessment = self._assessment()
        return self._assessment

    @property
    def evidence(self) -> Evidence | None:
        if callable(self._evidence):
            self._evidence = self._evidence()
        return self._evidence

    @property
    def has_evidence(self) -> bool:
        """Whether it is at hand, with no forests to grow."""
        return isinstance(self._evidence, Evidence)


class Diagnostics(struct.PyTreeNode):
    """All its leaves are float arrays, so that grad can pass, and jit need not compile for each fitted model."""

    structure: Structure
    evidence: Evidence | None = None  # of a leak of Z, in a saved model
    epochs: tuple[np.ndarray, ...] | None = None  # the fields of `History`
    assessment: Assessment | None = None  # in a saved model; `fit` leaves it until it is asked for
    sketch: np.ndarray | None = None  # by which to know the training rows again
    total_weight: np.ndarray | None = None  # of the training rows
    codes: np.ndarray | None = None  # the column and value of each number in Z that is a label
    fallback: str | None = struct.field(pytree_node=False, default=None)  # why a deep model has linear encoders
    added: tuple[str, ...] = struct.field(pytree_node=False, default=())  # the terms of Z that a search added
    terms: str | None = struct.field(pytree_node=False, default=None)  # the whole formula, with those
    caveat: str | None = struct.field(pytree_node=False, default=None)  # that Z may still be in the scores
    lone_code: str | None = struct.field(pytree_node=False, default=None)  # a column with a code that one row has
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
