"""Judging a run: the encoders' outputs on many rows, their score on held-out rows, and the record of those scores.

The record says which weights are best, and when to stop. All of this works both on the host and inside the program
that trains.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array
from scipy import sparse

from jaxcca import selection
from jaxcca._core.arrays import is_traced, namespace, on_device
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import in_blocks
from jaxcca._core.platforms import compiled
from jaxcca._core.types import Matrix, Params, Scalar
from jaxcca.deep.base import DeepModel
from jaxcca.encoders.sparse_rows import pack
from jaxcca.selection import Monitor

ViewsAndZ = tuple[tuple[Matrix, ...], Matrix]  # any may be None

NO_SCORE = -1.0  # of outputs that have collapsed or overflowed

# Rows are encoded in blocks of only a few sizes, so that a new number of rows needs no new compilation.
_SMALL_BLOCK = 64
_IMAGE_BLOCK = 256  # images have large activations
_MEDIUM_BLOCK = 512
_LARGE_BLOCK = 2048
_MOST_MEDIUM_ROWS = 4096  # with more, a large block's padding costs less than the further calls would
_BLOCKS_PER_TURN = 8  # of a loop inside a program, where no block is copied from the host

# The head that scores an epoch is fitted to this many training rows, which is enough for its columns.
_LEAST_HEAD_ROWS = 2048
_HEAD_ROWS_PER_COLUMN = 32


def encode(model: DeepModel, params: Params, rows: Batch) -> Batch:
    """Return the outputs of each view that is not None, and the features of Z. They are where the rows are."""
    return _encode_each(model, params, [rows])[0]


def _encode_each(model: DeepModel, params: Params, parts: Sequence[Batch]) -> list[Batch]:
    """Encode several sets of rows. On a device, that is one program."""
    inputs = [(rows.views, rows.given) for rows in parts]
    if is_traced(model, params, inputs):
        outputs = _encode_in_program(model, params, inputs)
    elif on_device(inputs):
        outputs = compiled(_encode_in_program)(model, params, inputs)
    else:
        encode_block = functools.partial(compiled(_encode_block), model, params)
        outputs = [in_blocks(lambda block: encode_block(_for_jit(block)), _block_size(part), part) for part in inputs]
    return [rows._replace(views=views, given=given) for rows, (views, given) in zip(parts, outputs, strict=True)]


def _encode_in_program(model: DeepModel, params: Params, parts: list[ViewsAndZ]) -> list[ViewsAndZ]:
    """Encode under jit. Traced rows go a block at a time, and rows that are constants of the program go at once."""
    encode_block = functools.partial(_encode_block, model, params)
    outputs = []
    for part in parts:
        if is_traced(part):
            outputs.append(in_blocks(encode_block, _BLOCKS_PER_TURN * _block_size(part), part))
        else:
            outputs.append(encode_block(_for_jit(part)))
    return outputs


def _encode_block(model: DeepModel, params: Params, inputs: ViewsAndZ) -> ViewsAndZ:
    """Encode at full precision. The head would magnify a rounding to TF32 or bfloat16, differently in each block."""
    views, given = inputs
    model = model.replace(dtype=None)
    with jax.default_matmul_precision("highest"):
        outputs = tuple(None if x is None else model.encode(params, x, view) for view, x in enumerate(views))
        features = None if given is None else model.condition(params, given)
    return outputs, features


def _for_jit(inputs: ViewsAndZ) -> ViewsAndZ:
    return pack(inputs) if any(map(sparse.issparse, jax.tree.leaves(inputs))) else inputs


def _block_size(inputs: ViewsAndZ) -> int:
    """Return how many rows to encode at once. There are few choices, so that few programs are compiled."""
    arrays = jax.tree.leaves(inputs)
    rows = arrays[0].shape[0]
    if not isinstance(rows, int) or rows <= _SMALL_BLOCK:  # in an export, it is a symbol
        return _SMALL_BLOCK
    if any(x.ndim > 2 for x in arrays):
        return _IMAGE_BLOCK
    return _MEDIUM_BLOCK if rows <= _MOST_MEDIUM_ROWS else _LARGE_BLOCK


class Tally(NamedTuple):
    """What early stopping remembers from one epoch to the next."""

    best_score: Scalar = 0.0
    level: Scalar = 0.0  # the score that a gain is measured from
    waited: int | Array = 0  # the epochs since there was a gain

    def for_program(self) -> "Tally":
        """Return it in the types that the compiled loop carries."""
        return Tally._make((np.float32(self.best_score), np.float32(self.level), np.int32(self.waited)))


class Validation(struct.PyTreeNode):
    """The rows and the rule by which each epoch is scored.

    Attributes:
        seen: Some training rows, to whose outputs a head is fitted.
        held: The held-out rows, which are scored under that head.
        min_gain: The least rise in the score that is a gain. None stands for the standard error of a mean correlation.
        n_products: How many products of two scores that mean averages.
        monitor: Which score it is.
    """

    seen: Batch
    held: Batch
    min_gain: float | None
    n_products: int = struct.field(pytree_node=False)
    monitor: Monitor = struct.field(pytree_node=False)

    @classmethod
    def of(cls, model: DeepModel, rows: Batch, held: Batch, min_gain: float | None, monitor: Monitor) -> "Validation":
        """Sample the training rows for the head. Retrieval needs many, since they are its distractors too."""
        head_rows = selection.HEAD_ROWS
        if monitor == "correlation" and rows.present is None:
            z_columns = 0 if rows.given is None else rows.given.shape[1]
            enough = max(_LEAST_HEAD_ROWS, _HEAD_ROWS_PER_COLUMN * (2 * model.n_components + z_columns))
            head_rows = min(enough, head_rows)
        return cls(rows.sample(head_rows), held, min_gain, held.size * model.n_components, monitor)

    def outputs(self, model: DeepModel, params: Params) -> list[Batch]:
        """Return the outputs of the seen rows, and those of the held-out rows."""
        return _encode_each(model, params, [self.seen, self.held])

    def scores(self, model: DeepModel, params: Params, best: Params) -> tuple[Scalar, Scalar]:
        """Return the score of these parameters, and that of the `best` ones given the same features of Z.

        An early epoch can score well on a confound that the model had yet to learn to remove. Other models have no
        need of the second score, and get infinity.
        """
        if not model.needs_given or self.monitor == "retrieval":
            return self._score(model, *self.outputs(model, params)), np.inf
        seen_z, held_z = _encode_each(model, params, [rows._replace(views=()) for rows in (self.seen, self.held)])
        without_z = [rows._replace(given=None) for rows in (self.seen, self.held)]

        def score(candidate: Params) -> Scalar:
            seen, held = _encode_each(model, candidate, without_z)
            return self._score(model, seen._replace(given=seen_z.given), held._replace(given=held_z.given))

        if not is_traced(params):
            return score(params), score(best)
        candidates = jax.tree.map(lambda *leaves: jnp.stack(leaves), params, best)
        scores = jax.lax.map(score, candidates)  # so that the score is compiled once
        return scores[0], scores[1]

    def _score(self, model: DeepModel, seen: Batch, held: Batch) -> Scalar:
        """Return the score of the held-out outputs, with `NO_SCORE` in place of NaN."""
        score = selection.unchecked_score(model, seen, held, self.monitor)
        if is_traced(score):
            return jnp.nan_to_num(score, nan=NO_SCORE)
        return np.nan_to_num(float(score), nan=NO_SCORE)

    def tallied(self, tally: Tally, score: Scalar, best_rescored: Scalar) -> tuple[Tally, Array | bool]:
        """Return the tally after an epoch that has these two `scores`, and whether that epoch is the best so far."""
        xp = namespace(tally, score)
        best_score = xp.minimum(tally.best_score, best_rescored)
        level = xp.minimum(tally.level, best_score)
        standard_error = (1 - score**2) / self.n_products**0.5
        min_gain = standard_error if self.min_gain is None else self.min_gain
        has_gained = score > level + min_gain
        waited = xp.where(has_gained, 0, tally.waited + 1)
        tally = Tally(xp.maximum(score, best_score), xp.where(has_gained, score, level), waited)
        return tally, score > best_score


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


def describe(history: History, epoch: int) -> str:
    """Return the line that shows a run's progress as it was after this epoch."""
    parts = [f"epoch {epoch}"]
    if epoch:
        parts.append(f"loss {history.loss[epoch - 1]:.4f}")
    if history.score:
        scores = history.score[: epoch + 1]
        best_epoch = history.best_epoch if history.best_epoch <= epoch else scores.index(max(scores))
        parts.append(f"validation {scores[-1]:.4f} (best: epoch {best_epoch})")
    return "  ".join(parts)
