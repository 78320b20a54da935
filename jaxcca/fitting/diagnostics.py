"""What a fit found out beside the model, from which its summary is made."""

from collections.abc import Callable
from typing import Any, Self

import jax
import numpy as np
from flax import struct

from jaxcca.confounds.evidence import Evidence
from jaxcca.inference.correlations import fisher
from jaxcca.inference.dependence import Dependence
from jaxcca.linear._solution import Structure
from jaxcca.train.validation import History


class Assessment(struct.PyTreeNode):
    """How well a model's components hold on rows that it has not seen."""

    # Three rows: each component's held-out correlation, and the low and high ends of its 95% interval.
    figures: np.ndarray | None
    method: str = struct.field(pytree_node=False)  # how the figures were found, or why there are none
    withheld: str | None = struct.field(pytree_node=False, default=None)  # why the classical tests do not hold
    repeated: np.ndarray | None = None  # the share of each held-out score that the earlier ones predict
    # A component that rests on a few rows: its number, its correlation without them, and their numbers.
    influential: tuple[tuple[int, float, tuple[int, ...]], ...] = struct.field(pytree_node=False, default=())
    labels: tuple[tuple[int, str], ...] = struct.field(pytree_node=False, default=())  # of those rows; never saved

    @classmethod
    def of(cls, correlations: Any, reach: float | np.ndarray, method: str) -> Self:
        """Return an assessment whose intervals `reach` this far to each side, on Fisher's scale."""
        centre = fisher(correlations)
        low = np.tanh(centre - reach)
        high = np.tanh(centre + reach)
        return cls(np.array([correlations, low, high], float), method)


class Findings:
    """The figures that take refits or forests to find.

    Each may be a function that holds training rows. It is called when the figure is first read, and then let go.

    This is a static field of a `Fitted`, so that a copy of the model keeps it. Any two compare equal, so that jit need
    not compile again for each model. A model that jit returns may therefore carry another's, and the `correlations`
    tell whose they are.
    """

    def __init__(
        self,
        assessment: Assessment | Callable[[], Assessment] | None,
        evidence: Evidence | Callable[[], Evidence] | None,
        correlations: np.ndarray | None = None,
        dependence: Dependence | Callable[[], Dependence] | None = None,
    ) -> None:
        self._assessment = assessment
        self._evidence = evidence
        self._dependence = dependence
        self.correlations = correlations

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Findings)

    def __hash__(self) -> int:
        return 0

    @property
    def assessment(self) -> Assessment | None:
        """The held-out correlations. The first reading may run the refits."""
        if callable(self._assessment):
            self._assessment = self._assessment()
            _ = self.dependence  # its function holds the rows too
        return self._assessment

    @property
    def dependence(self) -> Dependence | None:
        """How the training rows depend on each other. The first reading may ask the data. It is never saved."""
        if callable(self._dependence):
            self._dependence = self._dependence()
        return self._dependence

    @property
    def evidence(self) -> Evidence | None:
        """The table of leaks of Z. The first reading may grow the forests."""
        if callable(self._evidence):
            self._evidence = self._evidence()
        return self._evidence

    @property
    def has_evidence(self) -> bool:
        """Whether the evidence is at hand, with no forests to grow."""
        return isinstance(self._evidence, Evidence)


class Diagnostics(struct.PyTreeNode):
    """The record of one fit.

    All its leaves are float arrays, so that grad can pass, and jit need not compile for each fitted model.
    """

    structure: Structure
    evidence: Evidence | None = None  # of a leak of Z, in a saved model
    epochs: tuple[np.ndarray, ...] | None = None  # the fields of `History`
    assessment: Assessment | None = None  # in a saved model; `fit` leaves it until it is asked for
    sketch: np.ndarray | None = None  # digests, by which to know the training rows again
    total_weight: np.ndarray | None = None  # of the training rows
    codes: np.ndarray | None = None  # the column and value of each number in Z that is a label
    fallback: str | None = struct.field(pytree_node=False, default=None)  # why a deep model has linear encoders
    added: tuple[str, ...] = struct.field(pytree_node=False, default=())  # the terms of Z that a search added
    terms: str | None = struct.field(pytree_node=False, default=None)  # the whole formula, with those
    caveat: str | None = struct.field(pytree_node=False, default=None)  # that Z may still be in the scores
    lone_code: str | None = struct.field(pytree_node=False, default=None)  # a column with a code that one row has
    chose_ridge: bool = struct.field(pytree_node=False, default=False)
    is_free: bool = struct.field(pytree_node=False, default=False)  # `transform` needs no Z, for its scores hold none

    def updated(self, history: History | None = None, **parts: Any) -> Self:
        """Return a copy with this history and these fields, as float arrays."""
        epochs = self.epochs if history is None else tuple(map(np.array, history))
        return jax.tree.map(lambda x: np.asarray(x, float), self.replace(epochs=epochs, **parts))

    @property
    def history(self) -> History | None:
        """The record of training, or None if there was none."""
        if self.epochs is None:
            return None
        loss, score, best_epoch = map(np.asarray, self.epochs)
        return History(tuple(loss.tolist()), tuple(score.tolist()), best_epoch.astype(int).tolist())
