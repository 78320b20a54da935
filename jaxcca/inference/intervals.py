"""How far a linear model's results would move with other rows: intervals, and the stability of a selection."""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy  # its parts load on first use

from jaxcca._core.arrays import namespace, outside_any_mesh
from jaxcca._core.blocks import blas_threads_for
from jaxcca._core.errors import InputError, require_count, require_range, warn
from jaxcca._core.memory import require_memory
from jaxcca._core.model import Model
from jaxcca._core.progress import counter
from jaxcca._core.types import Scalar
from jaxcca.data.inputs import Stated, Views
from jaxcca.data.tables.missing import Missing
from jaxcca.data.tables.preparation import Prepare
from jaxcca.fitting.reading import Source
from jaxcca.fitting.scoring import score_rows
from jaxcca.inference.correlations import HeldOut, fisher, jackknife_reach
from jaxcca.inference.cross_fitting import features_by_fold, run_folds
from jaxcca.inference.folds import make_folds
from jaxcca.inference.reweighting import refit_weighted
from jaxcca.inference.study import Study
from jaxcca.linear._base import PenalizedModel, Solution
from jaxcca.linear._solution import Structure

MOST_DRAWS = 100_000  # more would change no digit that matters, and are more likely a slip
_LEAST_UNITS = 4  # with fewer, a half has nothing to correlate
_BYTES_PER_LOADING = 24  # in each draw: it and its weight in float32, and the copies that percentiles need
_FOLDS = 10  # more than the usual five, so that each fit has nearly all the rows
# This is in half-widths of the interval. Folds share rows, so a held-out correlation varies more than a plain one.
_BEYOND_CHANCE = 1.5

# A unit is what is drawn whole: a row, or one of the user's groups. A stratum is one of the user's blocks.
Draw = Callable[[np.ndarray, np.random.Generator], np.ndarray]  # from each unit's stratum to its weight in one draw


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
    """Return intervals for a linear model's correlations, loadings and weights.

    Those of loadings and weights are percentiles, with each draw's components matched to the original ones in order
    and sign. For a correlation, percentiles would double its upward bias. So its interval is built round both the
    estimate, which is too high, and the cross-validated correlation, which is too low.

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
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        missing=missing,
        prepare=prepare,
    )
    study = Study.of(model, source, "the bootstrap")
    _require_drawable(study, draws, seed)
    count = sum(x.size for x in study.fitted.diagnostics.structure.loadings or ())
    work = f"{draws:,} draws of {count:,} loadings"
    require_memory(_BYTES_PER_LOADING * draws * count, work, "use fewer draws or components")
    structures: list[Any] = list(_refit_draws(study, _draw_with_replacement, draws, seed, progress))

    # Percentiles of few units are too narrow, so they are moved out to those of Student's t (Hesterberg 2015).
    tail = scipy.special.ndtr(scipy.special.stdtrit(study.dependence.dof, (1 - level) / 2))

    def percentiles(estimate: pd.DataFrame, drawn: list[np.ndarray]) -> pd.DataFrame:
        return _interval_table(estimate.stack(), np.quantile(drawn, [tail, 1 - tail], axis=0).reshape(2, -1))

    summary = study.fitted.summary()
    views = range(study.fitted.n_views)
    loadings = [percentiles(summary.loadings(i), [draw.loadings[i] for draw in structures]) for i in views]
    weights = [percentiles(summary.weights(i, True), [draw.standardized[i] for draw in structures]) for i in views]
    correlations = _interval_table(summary.correlations, _correlation_bounds(study, level, seed))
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
    """Return how often each column is selected when the model sees half the rows (Meinshausen and Bühlmann 2010).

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
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        missing=missing,
        prepare=prepare,
    )
    study = Study.of(model, source, "stability")
    if not study.model.selects:
        raise InputError(
            f"{type(model).__name__} keeps every column; use SparseCCA or SGCCA, or bootstrap for intervals"
        )
    _require_drawable(study, draws, seed)
    summary = study.fitted.summary()
    counts = [0 * summary.loadings(view).abs() for view in range(study.fitted.n_views)]  # zeros, with their names
    n_halves = 0
    for structure in _refit_draws(study, _draw_half, draws, seed, progress):
        counts = [count + (weights != 0) for count, weights in zip(counts, structure.selected, strict=True)]
        n_halves += 1
    return [(count / n_halves).rename_axis(index=name) for count, name in zip(counts, summary.views, strict=True)]


def _require_drawable(study: Study, draws: int, seed: int) -> None:
    """Check the arguments of the draws, and that there are enough rows or groups to draw from."""
    require_count("draws", draws, 2, MOST_DRAWS)
    require_count("seed", seed, 0)
    n_units = study.dependence.units.max() + 1
    if n_units < _LEAST_UNITS:
        raise InputError(f"there are {n_units} rows or groups, which is too few to draw from; give more")


def _draw_with_replacement(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each unit's weight in a bootstrap draw. One fewer is drawn than its stratum has (Rao and Wu 1988)."""
    sizes = np.bincount(strata)
    n_picks = np.maximum(sizes - 1, 1)
    by_stratum = np.argsort(strata, kind="stable")
    starts = np.cumsum(sizes) - sizes  # of each stratum, in that order
    picks = by_stratum[np.repeat(starts, n_picks) + rng.integers(np.repeat(sizes, n_picks))]
    return np.bincount(picks, minlength=len(strata)) * (sizes / n_picks)[strata]


def _draw_half(strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a weight of 1 for a random half of the units of each stratum, and 0 for the others."""
    # Every other unit is taken. The strata's order and the first side are random too, or an odd stratum would always
    # round the same way, and a lone unit would be in every half or in none.
    stratum_places = rng.permutation(strata.max() + 1)[strata]
    shuffled_by_stratum = np.lexsort((rng.random(len(strata)), stratum_places))
    return (np.argsort(shuffled_by_stratum) + rng.integers(2)) % 2


def _refit_draws(study: Study, draw: Draw, count: int, seed: int, progress: bool | None) -> Iterator[Any]:
    """Yield the `Structure` of each of `count` draws, with its components matched to those of the whole fit."""
    units = study.dependence.units
    strata = study.dependence.strata
    stated_weights = 1.0 if study.rows.weights is None else study.rows.weights
    rng = np.random.default_rng(seed)
    drawn_weights = (draw(strata, rng)[units] * stated_weights for _ in range(count))
    weightings = ((weights, weights) for weights in drawn_weights)

    n_lost = 0
    with blas_threads_for(study.rows), counter(progress, count, "draws") as advance:
        results = refit_weighted([study.model], study.rows, weightings, count, _rank_and_structure)
        for done, by_model in enumerate(results, 1):
            advance(done)
            rank, structure = jax.tree.map(operator.itemgetter(0), by_model)
            if rank < study.model.n_components:
                n_lost += 1
            else:
                yield _match_components(structure, study.fitted.diagnostics.structure)
    if n_lost > count / 2:
        raise InputError("most draws have too low a rank for these components; use fewer")
    if n_lost:
        warn(f"{n_lost} of {count} draws had too low a rank for these components, and were left out")


def _rank_and_structure(_: PenalizedModel, solution: Solution, *__: Any) -> tuple[Scalar, Structure]:
    """Return a draw's lowest rank, and its weights and loadings in float32, since thousands of them are kept."""
    structure = solution.structure._replace(scores=None, cross_loadings=None, spectrum=None)
    rank = namespace(structure).asarray(solution.ranks).min()
    return rank, jax.tree.map(lambda x: x.astype(np.float32), structure)


def _match_components(drawn: Any, whole: Any) -> Structure:
    """Return a draw's `Structure`, with its components in the order and with the signs of the whole fit's."""
    # These are the covariances of the drawn scores with the whole fit's, summed over the views.
    covariances: Any = sum(a.T @ b for a, b in zip(whole.loadings, drawn.standardized, strict=True))
    originals, order = scipy.optimize.linear_sum_assignment(np.abs(covariances), maximize=True)
    signs = np.where(covariances[originals, order] < 0, -1, 1).astype(np.float32)
    return jax.tree.map(lambda x: x[:, order] * signs, drawn)


def _correlation_bounds(study: Study, level: float, seed: int) -> np.ndarray:
    """Return the low and high ends of each correlation's interval, as 2 × components.

    On Fisher's scale the estimate is too high by about as much as the held-out correlation is too low. So the centre
    is half-way, and the width allows for an error as large as that bias. The `reach` is the half-width that sampling
    alone would give. The low end goes down to 0 unless the held-out correlation is beyond chance.
    """
    fitted = study.fitted
    folds = make_folds(study.inputs, study.dependence, seed, _FOLDS)
    features = features_by_fold(fitted, study.inputs, folds)
    held_out = HeldOut.stack(run_folds([study.model], study.rows, folds, features=features))
    held = fisher(held_out.pooled_correlations()[0])
    seen = fisher(fitted.correlations.astype(float))

    scores = score_rows(fitted, study.inputs.rows)
    reach = jackknife_reach(scores, study.model.pairs(fitted.n_views), study.dependence, level)
    z_width = 0 if study.rows.given is None else study.rows.given.shape[1]
    reach *= np.sqrt(scores.size / max(scores.size - z_width, 1))  # each column of Z uses up one row

    bias = np.maximum(seen - held, 0) / 2
    high = seen - bias + np.hypot(reach, bias)
    low_bias = np.minimum(bias, reach)  # a larger bias is not split evenly, and the held-out figure is the nearer
    low = np.minimum(held, seen) + low_bias - np.hypot(reach, low_bias)
    could_be_zero = held <= _BEYOND_CHANCE * reach
    low = np.where(could_be_zero, np.minimum(seen, 0), low.clip(0))
    return np.tanh([low, high])


def _interval_table(estimate: pd.Series, ends: np.ndarray) -> pd.DataFrame:
    """Return the estimates beside their `ends`, which are 2 × estimates."""
    return pd.DataFrame(np.column_stack([estimate, *ends]), estimate.index, ["estimate", "low", "high"])
