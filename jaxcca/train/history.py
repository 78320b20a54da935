"""The record of a training run."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxcca.train.step import State


class History(NamedTuple):
    """How a run went, epoch by epoch.

    Attributes:
        loss: `loss[e]` is the mean loss of epoch e + 1.
        score: `score[e]` is the validation score after e epochs. It is empty without validation.
        best_epoch: The one whose parameters were kept.
    """

    loss: tuple[float, ...] = ()
    score: tuple[float, ...] = ()
    best_epoch: int = 0


@dataclasses.dataclass(frozen=True)
class Epoch:
    """What `fit` passes to its callback. `score` is the validation score, or None without validation."""

    epoch: int
    loss: float
    score: float | None
    best_epoch: int
    state: State = dataclasses.field(repr=False, compare=False)
    _measure: Callable[[], dict[str, Any]] = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def metrics(self) -> dict[str, Any]:
        """Those of `step`, at this state and on one fixed batch of training rows. They are measured when first read."""
        return self._measure()

    @classmethod
    def last_of(cls, history: History, state: State, measure: Callable[[], dict[str, Any]]) -> "Epoch":
        loss, score, best = history
        return cls(len(loss), loss[-1], score[-1] if score else None, best, state, measure)


def describe(history: History, epoch: int) -> str:
    parts = [f"epoch {epoch}"]
    if epoch:
        parts.append(f"loss {history.loss[epoch - 1]:.4f}")
    if history.score:
        scores = history.score[: epoch + 1]
        best = history.best_epoch if history.best_epoch <= epoch else scores.index(max(scores))
        parts.append(f"validation {scores[-1]:.4f} (best: epoch {best})")
    return "  ".join(parts)
