"""Making a `Fitted` from a solution, and adding to its diagnostics."""

from typing import Any

import jax
import numpy as np

from jaxcca._core.arrays import (
    widest_float,
)
from jaxcca._core.batch import PerInput
from jaxcca._core.model import Model
from jaxcca.data.schemas import Schemas
from jaxcca.deep.base import DeepModel
from jaxcca.fitting.diagnostics import Diagnostics
from jaxcca.fitting.heads import Head
from jaxcca.fitting.result import Fitted
from jaxcca.linear._base import Solution
from jaxcca.stats.affine import Affine, rounds_away
from jaxcca.train.history import History
from jaxcca.transforms.transform import Transform, Transforms, step_of


def assemble(
    model: Model,
    solution: Solution,
    schemas: Schemas,
    transforms: Transforms,
    heads: tuple[Head, ...],
    curves: Transform | None = None,
    history: History | None = None,
) -> Fitted:
    """Every number is a float, so that grad can pass through the result."""
    model = jax.tree.map(lambda setting: float(setting) if type(setting) is int else setting, model)
    correlations, heads = np.asarray(solution.correlations, widest_float()), jax.device_get(heads)
    diagnostics = Diagnostics(solution.structure, is_free=bool(model.traits.invariance)).updated(history=history)
    rounding = needs_float64(model, transforms, heads)
    return Fitted(
        model, correlations, solution.ranks, schemas, transforms, curves, solution.params, heads, diagnostics, rounding
    )


def needs_float64(model: Model, transforms: Transforms, heads: tuple[Head, ...]) -> PerInput[bool]:
    """Of the first map that each input meets. A network that takes its input unchanged has none."""

    def first(transform: Transform | None, of_head: Affine | None) -> bool:
        return rounds_away(step_of(transform, Affine) or (None if isinstance(model, DeepModel) else of_head))

    views = tuple(map(first, transforms.views, (head.scores for head in heads)))
    return PerInput(views, first(transforms.given, heads[0].explained))


def with_diagnostics(fitted: Fitted, **parts: Any) -> Fitted:
    return fitted.replace(diagnostics=fitted.diagnostics.updated(**parts))


def without_tests(fitted: Fitted) -> Fitted:
    return with_diagnostics(fitted, structure=fitted.diagnostics.structure._replace(spectrum=None, sizes=None))
