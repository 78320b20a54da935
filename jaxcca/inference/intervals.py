"""How far a linear model's results would move with other rows: intervals, and the stability of a selection."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy  # its parts load on first use

from jaxcca._core import blas
from jaxcca._core.arrays import namespace
from jaxcca._core.errors import InputError, require_count, require_range, warn
from jaxcca._core.memory import require_memory
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import Model
from jaxcca._core.progress import counter
from jaxcca.data.cells import Missing
from jaxcca.data.inputs import Stated, Views
from jaxcca.data.preparation import Prepare
from jaxcca.fitting.reading import Source
from jaxcca.fitting.scoring import score_rows
from jaxcca.inference import influence
from jaxcca.inference.fold_terms import held_out_scores
from jaxcca.inference.folds import Held
from jaxcca.inference.refits import refits
from jaxcca.inference.ridges import folds_of
from jaxcca.inference.study import Study
from jaxcca.linear._base import Solution, Structure
from jaxcca.linear._penalized import PenalizedModel

MOST_DRAWS = 100_000
_FOLDS = 10


class Intervals(NamedTuple):
    """The result of `bootstrap`. Each data frame has the columns estimate, low and high.

    Attributes:
        correlations: A row for each component. Its `attrs["method"]` says how the rows depend on each other.
        loadings: For each view, a row for each column and component.
        weights: The same, for the standardised weights.
    """

    correlations: pd.DataFrame
    loadings: list[pd.DataFrame]
    weights: list[pd.DataFrame]


@outside_any_mesh
def bootstrap(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    draws: int = 1000,
    level: float = 0.95,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    seed: int = 0,
    missing: Missing = "error",
    prepare: Prepare = None,
    progress: bool | None = None,
) -> Intervals:
    """Intervals for a linear model.

    Those of loadings and weights are percentiles, with each draw's components matched to the original ones in order
    and sign. Percentiles would double a correlation's upward bias. Its interval is built round both the estimate,
    which is too high, and the cross-validated correlation, which is too low.

    Args:
        model: CCA, PCCA, PLS, SparseCCA, GCCA or SGCCA.
        views: Dense, with no missing rows.
        given: As in `fit`.
        draws: How many times the rows are drawn again.
        level: How often an interval should hold the true value.
        sample_weight: As in `fit`. Each row is one observation, whatever its weight.
        groups: As in `fit`. Groups are drawn whole, and so are runs of a series.
        blocks: As in `fit`. Rows or groups are drawn within them.
        coordinates: As in `fit`. Regions of the map are drawn whole.
        dependence: As in `fit`.
        seed: Fixes the draws.
        missing: As in `fit`.
        prepare: As in `fit`.
        progress: As in `fit`.

    Returns:
        Intervals for the correlations, loadings and weights.
    """
    require_range("level", level, 1e-6, 1)
    source = Source(
        views,
        given,
        None,
        sample_weight,
        groups,
        missing,
        dependence=dependence,
        blocks=blocks,
        coordinates=coordinates,
        prepare=prepare,
    )
    study = Study.of(model, source, "the bootstrap")
    whole, matched = study.fitted, _matched(study, _drawn, draws, seed, progress)
    count = sum(x.size for x in whole.diagnostics.structure.loadings or ())
    require_memory(24 * draws * count, f"{draws:,} draws of {count:,} loadings", "use fewer draws or components")
    drawn, summary = list(matched), whole.summary()
    # Percentiles of few units are too narrow, so they are moved out to those of Student's t (Hesterberg 2015).
    tail = scipy.special.ndtr(scipy.special.stdtrit(study.dependence.dof, (1 - level) / 2))
    span = [tail, 1 - tail]

    def percentiles(estimate: pd.DataFrame, draws: list[np.ndarray]) -> pd.DataFrame:
        return _table(estimate.stack(), np.quantile(draws, span, axis=0).reshape(2, -1))

    numbers = range(whole.n_views)
    loadings = [percentiles(summary.loadings(i), [draw.loadings[i] for draw in drawn]) for i in numbers]
    weights = [percentiles(summary.weights(i, True), [draw.standardized[i] for draw in drawn]) for i in numbers]
    correlations = _table(summary.correlations, _correlation_bounds(study, level, seed))
    correlations.attrs["method"] = study.describe()
    return Intervals(correlations, loadings, weights)


@outside_any_mesh
def stability(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    draws: int = 200,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    seed: int = 0,
    missing: Missing = "error",
    prepare: Prepare = None,
    progress: bool | None = None,
) -> list[pd.DataFrame]:
    """How often each column is selected when the model sees half of the rows (Meinshausen and Bühlmann 2010).

    Args:
        model: SparseCCA or SGCCA.
        views: Dense, with no missing rows.
        given: As in `fit`.
        draws: How many random halves.
        sample_weight: As in `fit`. Each row is one observation, whatever its weight.
        groups: As in `fit`. Groups are drawn whole, and so are runs of a series.
        blocks: As in `fit`. Rows or groups are drawn within them.
        coordinates: As in `fit`. Regions of the map are drawn whole.
        dependence: As in `fit`.
        seed: Fixes the halves.
        missing: As in `fit`.
        prepare: As in `fit`.
        progress: As in `fit`.

    Returns:
        For each view, the share of the halves as columns × components. Their components are matched to those of all
        the rows.
    """
    source = Source(
        views,
        given,
        None,
        sample_weight,
        groups,
        missing,
        dependence=dependence,
        blocks=blocks,
        coordinates=coordinates,
        prepare=prepare,
    )
    study = Study.of(model, source, "stability")
    if not study.model.selects:
        raise InputError(
            f"{type(model).__name__} keeps every column; use SparseCCA or SGCCA, or bootstrap for intervals"
        )
    whole = study.fitted
    summary, done = whole.summary(), 0
    counts = [0 * summary.loadings(view).abs() for view in range(whole.n_views)]
    for draw in _matched(study, _half, draws, seed, progress):
        counts, done = [count + (draw.selected[view] != 0) for view, count in enumerate(counts)], done + 1
    return [(count / done).rename_axis(index=name) for count, name in zip(counts, summary.views, strict=True)]


def _drawn(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each unit's weight in a draw. One fewer is drawn than its stratum has (Rao and Wu 1988)."""
    order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
    of_pick = np.repeat(np.arange(len(sizes)), np.maximum(sizes - 1, 1))
    picks = order[(np.cumsum(sizes) - sizes)[of_pick] + rng.integers(sizes[of_pick])]
    return np.bincount(picks, minlength=len(strata)) * (sizes / np.maximum(sizes - 1, 1))[strata]


def _half(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mark half of the units of each stratum."""
    return np.argsort(np.lexsort((rng.random(len(strata)), strata))) % 2


def _matched(study: Study, draw: Callable[..., np.ndarray], draws: int, seed: int, progress: Any) -> Iterator[Any]:
    """Each draw's weights and loadings, with the order and signs of the whole fit's."""
    whole, units, strata = study.fitted, study.dependence.units, study.dependence.strata
    require_count("draws", draws, 2, MOST_DRAWS)
    require_count("seed", seed, 0)
    if units.max() < 3:
        raise InputError(f"there are {units.max() + 1} rows or groups, which is too few to draw from; give more")

    def each() -> Iterator[Any]:
        rng, lost, views = np.random.default_rng(seed), 0, range(whole.n_views)
        loadings: Any = whole.diagnostics.structure.loadings
        stated = 1.0 if study.rows.weights is None else study.rows.weights
        weights = ([draw(strata, rng)[units] * stated] * 2 for _ in range(draws))
        with blas.threads_for(study.rows), counter(progress, draws, "draws") as advance:
            for done, (rank, drawn) in enumerate(refits([study.model], study.rows, weights, draws, _structure), 1):
                advance(done)
                if rank[0] < study.model.n_components:
                    lost += 1
                    continue
                # The drawn scores' covariances with the original ones, summed over the views.
                match: Any = sum(loadings[i].T @ drawn.standardized[i][0] for i in views)
                first, order = scipy.optimize.linear_sum_assignment(np.abs(match), maximize=True)
                signs = np.where(match[first, order] < 0, -1, 1).astype(np.float32)
                yield jax.tree.map(lambda x, order=order, signs=signs: x[0][:, order] * signs, drawn)
        if lost > draws / 2:
            raise InputError("most draws have too low a rank for these components; use fewer")
        if lost:
            warn(f"{lost} of {draws} draws had too low a rank for these components, and were left out")

    return each()


def _structure(_: PenalizedModel, solution: Solution, *__: Any) -> tuple[Any, Structure]:
    wanted = solution.structure._replace(scores=None, cross_loadings=None, spectrum=None)
    return namespace(wanted).asarray(solution.ranks).min(), jax.tree.map(lambda x: x.astype(np.float32), wanted)


def _correlation_bounds(study: Study, level: float, seed: int) -> np.ndarray:
    """On Fisher's scale the estimate is too high by about as much as the held-out correlation is too low.

    So the centre is half-way, and the width allows for an error as large as that bias. Where the held-out
    correlation could be chance, the true one could be zero; its chance spread is wider, as the folds share rows.
    """
    whole, dependence, inputs = study.fitted, study.dependence, study.inputs
    folds = Held.stack(held_out_scores([study.model], whole, inputs, folds_of(inputs, dependence, seed, _FOLDS)))
    seen, held = map(influence.fisher, (whole.correlations.astype(float), folds.pooled().correlations()[0]))
    reach = influence.reach(score_rows(whole, inputs.rows), study.model.pairs(whole.n_views), dependence, level)
    in_z = 0 if study.rows.given is None else study.rows.given.shape[1]
    reach *= np.sqrt(inputs.rows.size / max(inputs.rows.size - in_z, 1))
    bias = np.maximum(seen - held, 0) / 2
    shown = np.minimum(bias, reach)  # a larger bias is not split evenly, and the held-out figure is the nearer
    low = np.minimum(held, seen) + shown - np.hypot(reach, shown)
    high = seen - bias + np.hypot(reach, bias)
    return np.tanh([np.where(held > 1.5 * reach, low.clip(0), np.minimum(seen, 0)), high])


def _table(estimate: pd.Series, ends: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(np.c_[estimate, ends.T], estimate.index, ["estimate", "low", "high"])
