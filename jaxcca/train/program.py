"""Many epochs as one program, with validation, the choice of the best weights and early stopping inside it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxcca._core.batch import Batch
from jaxcca._core.compiling import compiled
from jaxcca._core.types import Params
from jaxcca.deep.base import DeepModel
from jaxcca.train.epoch import run_epoch
from jaxcca.train.optimizer import Optimizer
from jaxcca.train.step import State, final_params
from jaxcca.train.validation import Tally, Validation


class Stretch(NamedTuple):
    """Where a stretch of epochs has got to. Epochs count from its first, and a `best_epoch` of 0 is an earlier one."""

    state: State
    best: Params
    tally: Tally
    epochs: Array
    best_epoch: Array
    losses: Array
    scores: Array


def run_epochs(
    model: DeepModel,
    optimizer: Optimizer,
    start: tuple[State, Params, Tally],
    data: Batch,
    validation: Validation | None,
    batches: Array,
    most: Array,
    patience: Array,
) -> Stretch:
    """Train until `most` epochs are done, the patience runs out, or the loss is not finite.

    Args:
        model: A deep model.
        optimizer: That of the state.
        start: The state, the best parameters so far, and their tally.
        data: All the training rows.
        validation: Without it, the last epoch is the best.
        batches: The numbers of the rows, as epochs × steps × rows. There may be more epochs than `most`, so that one
            program serves a stretch of any length, and gives the same result however a run is cut into stretches.
        most: Epochs.
        patience: The epochs with no gain after which to stop.
    """

    def is_going(now: Stretch) -> Array:
        return (now.epochs < most) & (now.tally.waited < patience) & jnp.isfinite(now.losses).all()

    def epoch(now: Stretch) -> Stretch:
        state, loss = run_epoch(model, optimizer, now.state, data, batches[now.epochs])
        params, number = final_params(state), now.epochs + 1
        now = now._replace(state=state, epochs=number, losses=now.losses.at[now.epochs].set(loss))
        if validation is None:
            return now._replace(best=params, best_epoch=number)
        score, best_again = map(jnp.float32, validation.scores(model, params, now.best))
        tally, is_best = validation.tallied(now.tally, score, best_again)
        best, best_epoch = jax.lax.cond(is_best, lambda: (params, number), lambda: (now.best, now.best_epoch))
        scores = now.scores.at[number - 1].set(score.astype(now.scores.dtype))
        return now._replace(best=best, best_epoch=best_epoch, tally=tally, scores=scores)

    zero, unset = jnp.int32(0), jnp.zeros(len(batches))
    return jax.lax.while_loop(is_going, epoch, Stretch(*start, zero, zero, unset, unset))


def compiled_epochs() -> Any:
    return compiled(run_epochs, "optimizer", use="steps")
