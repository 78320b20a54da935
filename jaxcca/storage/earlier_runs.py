"""Runs that began in format 3 go on with the rows that they held out. A checkpoint has only a digest of those."""

import contextlib
from collections.abc import Iterator

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca._core.types import StrPath
from jaxcca.data.copies import joint_patterns, patterns
from jaxcca.data.inputs import Inputs
from jaxcca.fitting.recipe import Recipe, plan, split_by
from jaxcca.inference.dependence import Dependence
from jaxcca.storage.checkpoint import data_digest, earlier_digests

_LONGEST_RUN = 396


def with_split_as_begun(recipe: Recipe, checkpoint: StrPath | None) -> Recipe:
    """Try each way in which that format held rows out, until one has the checkpoint's digest."""
    (inputs, seen, held, _), digests = recipe.split, earlier_digests(checkpoint)
    if not digests or held is None or seen is inputs or data_digest(seen, held) in digests:
        return recipe
    for units in _earlier_units(inputs):
        with contextlib.suppress(InputError):
            split = split_by(recipe.model, inputs, recipe.options, Dependence(inputs.rows.size, units))
            if data_digest(split.seen, split.held) in digests:
                return plan(recipe.model, inputs, recipe.options, recipe.start, split)
    return recipe


def _earlier_units(inputs: Inputs) -> Iterator[np.ndarray | None]:
    """Yield single rows, the stated groups, equal rows, and runs of each length."""
    size = inputs.rows.size
    yield None
    yield inputs.units
    if inputs.is_dense:
        yield joint_patterns(*map(patterns, inputs.rows.views[:2]))
        yield from (np.arange(size) // length for length in range(2, min(max(size // 8, 2), _LONGEST_RUN) + 1))
