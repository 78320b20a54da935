"""A stepwise test for CCA (Winkler, Renaud, Smith and Nichols 2020) and its regularised forms, by sign flips."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core import blas
from jaxcca._core.arrays import to_host
from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, JaxccaWarning, require_choice, require_count, warn
from jaxcca._core.memory import require_memory
from jaxcca._core.meshes import outside_any_mesh
from jaxcca._core.model import Model, settings
from jaxcca._core.progress import counter
from jaxcca.data.cells import Missing
from jaxcca.data.inputs import Stated, Views, in_order
from jaxcca.data.preparation import Prepare
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted
from jaxcca.inference import flips, statistics
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.flips import Null
from jaxcca.inference.statistics import Draws
from jaxcca.inference.study import Study, blocks_and_groups
from jaxcca.linear._dense import forced
from jaxcca.linear._penalized import PenalizedModel, Penalty, candidates
from jaxcca.linear._spectral import standardizes
from jaxcca.stats.bases import beside, orthonormal, unit_columns
from jaxcca.stats.sums import inverse_sqrt
from jaxcca.stats.whitening import NULL, leading

MOST_PERMUTATIONS = 1_000_000
_FEW_GROUPS = 5  # their signs have too few patterns for p ≤ 0.05
_ENOUGH = 20  # permutations that reach the statistic. A p-value of 0.05 is then known to within a fifth

Step = tuple[np.ndarray, np.ndarray]  # one component's statistic and correlation in each draw, with the observed first


class _Result(NamedTuple):
    table: pd.DataFrame
    null: np.ndarray


class Permutations(_Result):
    """The result of `permutation_test`. It unpacks as `table, null`.

    Attributes:
        table: Each component's correlation and p-value.
        null: The first correlation of each draw.
        needed: The correlation that each component's own test needs for p ≤ 0.05, other things being equal.
        method: How the draws were made, and what was allowed for.
        fitted: The model that was tested. The table's correlations are of its training rows.
    """

    needed: np.ndarray | None = None
    method: str = ""
    fitted: Fitted | None = None

    def __repr__(self) -> str:
        return f"{self.table}\nfrom {len(self.null):,} {self.method}; correlations are of training rows"


@outside_any_mesh
def permutation_test(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    permutations: int | Any = 1000,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    exchange: str | Sequence[str] = "within",
    dependence: Stated = None,
    early_stop: bool = False,
    seed: int = 0,
    missing: Missing = "error",
    prepare: Prepare = None,
    progress: bool | None = None,
) -> Permutations:
    """For each component of a linear model, test that it and all later ones are zero.

    Each draw flips the signs of one view's residuals: of rows, of whole groups, of a series' frequencies, or of a
    map's modes. Earlier components are removed before each test, and a later one never has a lower p-value, which
    controls the chance of any false finding. The statistic is Wilks's for plain CCA, and otherwise the model's own
    objective. A model from `tune`, `choose_ridge` or `sweep` is tested by the best of all the settings that it was
    chosen from, in every draw. If a view is a column of labels, the test is of the labels against the other views.

    Args:
        model: CCA, PCCA, PLS, SparseCCA, GCCA or SGCCA.
        views: Dense, with no missing rows.
        given: As in `fit`.
        permutations: How many draws; the least p-value is 1 / (this + 1). Or your own permutations, as permutations ×
            row numbers.
        sample_weight: As in `fit`. Each row is one observation, whatever its weight.
        groups: As in `fit`. A group flips whole, whatever its size.
        blocks: As in `fit`. Their means come off the views, as if they were labels in Z.
        coordinates: As in `fit`, for at most 5,000 rows or groups.
        exchange: With "whole", the innermost blocks are groups. Or "within" or "whole" for each column of `blocks`.
        dependence: As in `fit`.
        early_stop: End a component's test once 20 draws have reached its statistic. The p-value stays valid
            (Besag and Clifford 1991); a large one is only less exact.
        seed: Fixes the draws.
        missing: As in `fit`.
        prepare: As in `fit`.
        progress: As in `fit`.

    Returns:
        The p-values, and the null distribution of the first correlation.
    """
    require_count("seed", seed, 0)
    require_choice("early_stop", early_stop, (False, True))
    blocks, groups = blocks_and_groups(blocks, exchange, groups, in_order(views)[0])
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
    study, are_own = Study.of(model, source, "the permutation test"), np.ndim(permutations) > 0
    model, rows, enough = study.model, to_host(study.rows), _ENOUGH if early_stop else None
    labels = [schema.is_labels and len(rows.views) > 2 for schema in study.inputs.schemas.views]
    sides = _sides(candidates(model), labels)
    if are_own:
        nulls, draws = (
            [flips.unflipped("permutations", flips.prepared(rows)[0])],
            [Draws(_own(permutations, source, rows, max(sides)))],
        )
    else:
        require_count("permutations", permutations, most=MOST_PERMUTATIONS)
        bits = permutations * rows.size * max(sides)
        require_memory(bits / 4, f"{permutations:,} draws of {rows.size:,} rows", "ask for fewer")
        _check_groups(study.dependence)
        nulls, rng = flips.nulls(rows, study.dependence), np.random.default_rng(seed)
        draws = [null.draws(permutations, max(sides), rng) for null in nulls]

    is_plain = len(rows.views) == 2 and len(candidates(model)) == 1 and not model.penalty([1, 1]).ridge.any()
    count = 1 if are_own and not is_plain else model.n_components
    if count < model.n_components:
        warn("only the first component is tested: removing it would mix the rows, so use blocks= for the others")
    units = None if standardizes(model) else [x.std(0) / x.std(0).max() for x in rows.views]
    tests = (
        _plain(model, null, own, enough) if is_plain else _stepwise(model, null, own, sides, enough, units)
        for null, own in zip(nulls, draws, strict=True)
    )
    (p, needed), rho, first = np.ones((2, count)), np.asarray(study.fitted.correlations, float)[:count], np.zeros(0)
    with blas.threads_for(rows), counter(progress, count, "components tested") as advance:
        for step, *under_each in zip(range(count), *tests, strict=False):
            values, correlations = max(under_each, key=lambda own: statistics.p_value(own[0], enough))
            first = first if step else np.asarray(correlations[1:])
            p[step] = max([statistics.p_value(values, enough), *p[:step]])
            needed[step] = _needed(rho[step], values, is_plain)
            advance(step + 1)
            if p[step] == 1 and not is_plain:
                break
    test = Permutations(
        pd.DataFrame({"correlation": rho, "p": p}, pd.RangeIndex(1, count + 1, name="component")), first
    )
    test.needed, test.fitted = needed, study.fitted
    test.method = _method(model, nulls, any(labels)) + f"; {study.describe()}" * (not are_own)
    return test


def _check_groups(dependence: Dependence) -> None:
    if dependence.groups is not None and (count := dependence.groups.max() + 1) <= _FEW_GROUPS:
        hint = "; if their labels start again in each block, give each group its own" * (dependence.blocks is not None)
        warn(f"{count} groups allow so few sign flips that no p-value can be small; check groups= (--groups){hint}")


def _own(permutations: Any, source: Source, rows: Rows, sides: int) -> np.ndarray:
    """Return the user's permutations as draws."""
    if any(part is not None for part in (source.weights, source.groups, source.blocks, source.coordinates)):
        raise InputError(
            "your own permutations already say which rows move; "
            "leave out sample_weight=, groups=, blocks= and coordinates="
        )
    if rows.given is not None:
        raise InputError(
            "no valid test exists for arbitrary permutations with a Z, since removing it mixes the rows; "
            "describe the design with groups= and blocks="
        )
    own, identity = np.asarray(permutations), np.arange(rows.size)
    own = own.T if own.ndim == 2 and own.shape[1] != rows.size else own
    own = own - own.min() if own.dtype.kind in "iuf" and own.size and own.min() == 1 else own  # as R and MATLAB count
    if own.ndim != 2 or own.shape[1] != rows.size or not len(own) or (np.sort(own) != identity).any():
        raise InputError(f"each of the permutations must hold every row number once, from 0 to {rows.size - 1}")
    own = own[int(len(own) > 1 and (own[0] == identity).all()) :].astype(np.int32)
    draws = np.stack([np.roll(own, side, 0) for side in range(sides)], 1)
    return np.concatenate([np.tile(identity, (1, sides, 1)), draws], dtype=np.int32)


def _plain(model: PenalizedModel, null: Null, draws: Draws, enough: int | None) -> Iterator[Step]:
    """Test every step at once. Step k leaves out each view's earlier canonical variates."""
    views, dof = null.residuals(null.rows.views)
    axes = (
        _whitened(*_principal(unit_columns(x, NULL)), 0, most)
        for x, most in zip(views, model.penalty([1, 1]).pca, strict=True)
    )
    f, g = (x[:, x.any(0)] for x in axes)
    _require_free([f.shape[1], g.shape[1]], null, dof, 0)
    u, _, vt = np.linalg.svd(f.T @ g)
    # No later component can have a lower p-value, so the first says when to stop.
    values, first = statistics.until(statistics.wilks(f @ u, g @ vt.T), draws, enough, lambda values: values[:, 0])
    return ((column, first) for column in values.T)


def _stepwise(
    model: PenalizedModel, null: Null, draws: Draws, sides: tuple[int, ...], enough: int | None, units: Any
) -> Iterator[Step]:
    """Later scores are not orthogonal to earlier ones here, so all views' earlier scores come off, as if in Z.

    A model that does not standardise has the `units` of each view's columns put back.
    """
    if units:
        null = null._replace(rows=null.rows._replace(views=tuple(map(np.multiply, null.rows.views, units))))
    views = null.rows.views
    family, widths = candidates(model), [x.shape[1] for x in views]
    penalties = [candidate.penalty(widths) for candidate in family]
    most = Penalty.stack(penalties).most
    scores: list[np.ndarray] = []
    for step in range(model.n_components):
        scores = _scores(model, null) if step == 1 else scores
        rests, dof = null.residuals(views, [own[:, :step] for own in scores])
        if step and dof < 2:
            return
        rests = rests if units else [unit_columns(x, NULL) for x in rests]
        principal = list(map(_principal, rests))
        measures: list[Any] = []
        for candidate, penalty in zip(family, penalties, strict=True):
            axes = [
                _whitened(*own, *limits) for own, *limits in zip(principal, penalty.ridge, penalty.pca, strict=True)
            ]
            if not step and not measures:
                _require_free([x.any(0).sum() for x in axes], null, dof, penalty.ridge)
            selection = (rests, penalty.limit, penalty.keep[:, step]) if model.selects else None
            links = np.multiply(candidate.links(len(views)), np.not_equal.outer(sides, sides))
            static = {"links": tuple(map(tuple, links.tolist())), "scheme": settings(candidate).get("scheme", "horst")}
            measures.append(statistics.strengths(axes, selection, sides=sides, most=most, **static))
        yield statistics.best_of(measures, draws, enough)


def _scores(model: PenalizedModel, null: Null) -> list[np.ndarray]:
    """Return each view's scores on the rows of this null."""
    rows = null.rows
    counts = np.isin(np.arange(rows.size), np.concatenate(null.parts))[:, None]
    basis = orthonormal(rows.given * counts)
    rests = [beside(x * counts, basis) for x in rows.views]
    # The model centres its rows, and these are centred already, in another basis. With their negatives they are in any.
    mirrored = Rows(tuple(np.vstack([x, -x]) for x in rests))
    with warnings.catch_warnings(action="ignore", category=JaxccaWarning):  # the study has given them
        projections = model.solve(mirrored).projections
    return [unit_columns(project(x)) for project, x in zip(projections, rests, strict=True)]


def _sides(family: Sequence[PenalizedModel], labels: Sequence[bool]) -> tuple[int, ...]:
    """Views that are not linked may still depend on each other, so they move together. So do all beside labels."""
    if any(labels) and not all(labels):
        return tuple(map(int, labels))
    n_views = len(labels)
    count, sides = sparse.csgraph.connected_components(
        np.any([np.equal(own.links(n_views), 0) for own in family], axis=0)
    )
    if count < 2:
        raise InputError(
            "no valid test exists for this design: views that are not linked must be permuted together, and that "
            "takes in them all; link every view to one of them, or test the pairs one at a time"
        )
    return tuple(sides.tolist())


def _require_free(ranks: Sequence[int], null: Null, dof: int, ridges: Any) -> None:
    if dof < 2 or not min(ranks):
        raise InputError(
            "no valid test exists: once Z and the blocks' means are removed, nothing of a view is left to flip; "
            "check groups= and blocks=, since each column of Z uses up one group's mean"
        )
    if forced(ranks, dof, ridges):
        raise InputError(
            f"with {null.rows.size} rows, and {dof} degrees of freedom, correlations of 1 are forced in every draw; "
            "set a ridge"
        )


def _principal(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The scores of the principal components, and their variances."""
    is_wide = x.shape[1] > len(x)
    values, vectors = (part[..., ::-1] for part in np.linalg.eigh(x @ x.T if is_wide else x.T @ x))
    return vectors * np.sqrt(values.clip(0)) if is_wide else x @ vectors, values


def _whitened(scores: np.ndarray, variances: np.ndarray, ridge: float, most: float) -> np.ndarray:
    kept = (variances > NULL) & leading(variances, most)
    return scores * kept * (1 if np.isinf(ridge) else inverse_sqrt(variances + ridge))


def _needed(rho: float, values: np.ndarray, is_wilks: bool) -> float:
    """The correlation at which the statistic would pass all but the allowed share of the null."""
    allowed = len(values) // 20
    if not allowed or values[0] <= 0:
        return 1.0
    ratio = float(np.sort(values[1:])[-allowed] / values[0])
    return np.sqrt(1 - max(1 - rho**2, 1e-12) ** ratio) if is_wilks else min(1, rho * ratio)


def _method(model: PenalizedModel, nulls: Sequence[Null], has_labels: bool) -> str:
    text = nulls[0].name + " of the labels" * has_labels
    if len(nulls) > 1:
        text += f", and as many {' and '.join(null.name for null in nulls[1:])}, whichever gave the largest p-value"
    if len(candidates(model)) > 1:
        text += f", allowing for the choice among {len(candidates(model))} settings"
    return text
