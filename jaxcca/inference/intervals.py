"""How far a linear model's results would move with other rows: intervals, and the stability of a selection."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd
import scipy  # its parts load on first use

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, require_count, require_range, warn
from jaxcca._core.model import Model
from jaxcca._fit.reading import Source
from jaxcca._fit.result import Fitted
from jaxcca._fit.ridges import folds_of
from jaxcca._fit.scoring import scores_of
from jaxcca._inputs.cells import Missing
from jaxcca._inputs.inputs import Stated, Views
from jaxcca._resampling.dependence import Dependence
from jaxcca._resampling.folds import Held
from jaxcca._resampling.held import held_out
from jaxcca._resampling.refits import refits
from jaxcca._runtime.arrays import namespace
from jaxcca._runtime.memory import require_memory
from jaxcca.inference.study import Study
from jaxcca.linear._base import Solution, Structure
from jaxcca.linear._penalized import PenalizedModel
from jaxcca.train.reporting import counter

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


def bootstrap(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    draws: int = 1000,
    level: float = 0.95,
    groups: Any = None,
    dependence: Stated = None,
    seed: int = 0,
    missing: Missing = "error",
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
        groups: As in `fit`. Groups are drawn whole, and so are runs of a series.
        dependence: As in `fit`.
        seed: Fixes the draws.
        missing: As in `fit`.
        progress: As in `fit`.

    Returns:
        Intervals for the correlations, loadings and weights.
    """
    require_range("level", level, 1e-6, 1)
    source = Source(views, given, groups=groups, missing=missing, dependence=dependence)
    study = Study.of(model, source, "the bootstrap")
    whole, units = study.fitted, study.dependence()
    matched = _matched(study, units, units.drawn, draws, seed, progress)
    count = sum(x.size for x in whole.diagnostics.structure.loadings or ())
    require_memory(24 * draws * count, f"{draws:,} draws of {count:,} loadings", "use fewer draws or components")
    drawn, summary, span = list(matched), whole.summary(), [(1 - level) / 2, (1 + level) / 2]

    def percentiles(estimate: pd.DataFrame, draws: list[np.ndarray]) -> pd.DataFrame:
        return _table(estimate.stack(), np.quantile(draws, span, axis=0).reshape(2, -1))

    numbers = range(whole.n_views)
    loadings = [percentiles(summary.loadings(i), [draw.loadings[i] for draw in drawn]) for i in numbers]
    weights = [percentiles(summary.weights(i, True), [draw.standardized[i] for draw in drawn]) for i in numbers]
    correlations = _table(summary.correlations, _correlation_bounds(study, units, level, seed))
    correlations.attrs["method"] = study.describe(units)
    return Intervals(correlations, loadings, weights)


def stability(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    draws: int = 200,
    groups: Any = None,
    dependence: Stated = None,
    seed: int = 0,
    missing: Missing = "error",
    progress: bool | None = None,
) -> list[pd.DataFrame]:
    """How often each column is selected when the model sees half of the rows (Meinshausen and Bühlmann 2010).

    Args:
        model: SparseCCA or SGCCA.
        views: Dense, with no missing rows.
        given: As in `fit`.
        draws: How many random halves.
        groups: As in `fit`. Groups are drawn whole, and so are runs of a series.
        dependence: As in `fit`.
        seed: Fixes the halves.
        missing: As in `fit`.
        progress: As in `fit`.

    Returns:
        For each view, the share of the halves as columns × components. Their components are matched to those of all
        the rows.
    """
    study = Study.of(model, Source(views, given, groups=groups, missing=missing, dependence=dependence), "stability")
    if not study.model.selects:
        raise InputError(
            f"{type(model).__name__} keeps every column; use SparseCCA or SGCCA, or bootstrap for intervals"
        )
    whole, units = study.fitted, study.dependence()
    summary, done = whole.summary(), 0
    counts = [0 * summary.loadings(view).abs() for view in range(whole.n_views)]
    for draw in _matched(study, units, units.half, draws, seed, progress):
        counts, done = [count + (draw.selected[view] != 0) for view, count in enumerate(counts)], done + 1
    return [(count / done).rename_axis(index=name) for count, name in zip(counts, summary.views, strict=True)]


def _matched(
    study: Study, dependence: Dependence, draw: Callable[..., Any], draws: int, seed: int, progress: Any
) -> Iterator[Any]:
    """Each draw's weights and loadings, with the order and signs of the whole fit's."""
    whole, units = study.fitted, dependence.units
    require_count("draws", draws, 2, MOST_DRAWS)
    require_count("seed", seed, 0)
    if units.max() < 3:
        raise InputError(f"there are {units.max() + 1} rows or groups, which is too few to draw from; give more")

    def each() -> Iterator[Any]:
        rng, lost, views = np.random.default_rng(seed), 0, range(whole.n_views)
        loadings: Any = whole.diagnostics.structure.loadings
        weights = ([draw(rng)] * 2 for _ in range(draws))
        with counter(progress, draws, "draws") as advance:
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


def _correlation_bounds(study: Study, dependence: Dependence, level: float, seed: int) -> np.ndarray:
    """On Fisher's scale the estimate is too high by about as much as the held-out correlation is too low.

    So the centre is half-way, and the width allows for an error as large as that bias. Where the held-out
    correlation could be chance, the true one could be zero; its chance spread is wider, as the folds share rows.
    """
    whole, units = study.fitted, dependence.units
    folds = Held.stack(held_out([study.model], study.rows, folds_of(study.inputs, dependence, seed, _FOLDS)))
    seen, held = (
        np.arctanh(np.clip(own, -1 + 1e-9, 1 - 1e-9))
        for own in (whole.correlations.astype(float), folds.pooled().correlations()[0])
    )
    reach = scipy.special.stdtrit(units.max(), (1 + level) / 2) * _standard_error(study, whole, units)
    bias = np.maximum(seen - held, 0) / 2
    shown = np.minimum(bias, reach)  # a larger bias is not split evenly, and the held-out figure is the nearer
    low = np.minimum(held, seen) + shown - np.hypot(reach, shown)
    high = seen - bias + np.hypot(reach, bias)
    return np.tanh([np.where(held > 1.5 * reach, low.clip(0), np.minimum(seen, 0)), high])


def _standard_error(study: Study, whole: Fitted, units: np.ndarray) -> np.ndarray:
    """Of a correlation on Fisher's scale, from each group's influence; and no less than that of normal rows."""
    rows: Rows = study.inputs.rows
    scores, pairs = scores_of(whole, rows)[1], study.model.pairs(whole.n_views)

    def influence(f: np.ndarray, g: np.ndarray) -> np.ndarray:
        return f * g - (f * g).sum(0) / (len(f) - 1) * (f * f + g * g) / 2

    each = pd.DataFrame(sum(influence(scores[i], scores[j]) for i, j in pairs) / len(pairs)).groupby(units).sum()
    dof = max(rows.size - 3 - (0 if rows.given is None else study.rows.given.shape[1]), 1)
    measured = np.sqrt(each.var().to_numpy() * len(each) / rows.size / dof)
    return np.maximum(measured / np.maximum(1 - whole.correlations.astype(float) ** 2, 1e-6), dof**-0.5)


def _table(estimate: pd.Series, ends: np.ndarray) -> pd.DataFrame:
    return pd.DataFrame(np.c_[estimate, ends.T], estimate.index, ["estimate", "low", "high"])
