"""Permutation inference for CCA (Winkler, Renaud, Smith and Nichols 2020), and for its regularised forms."""

import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, JaxccaWarning, require_choice, require_count, warn
from jaxcca._core.model import Model, settings
from jaxcca._fit.reading import Source
from jaxcca._fit.result import Fitted
from jaxcca._formulas.moments import correlation, inverse_sqrt, nonzero, standardizer
from jaxcca._formulas.selection import unit
from jaxcca._formulas.whitening import NULL, leading
from jaxcca._inputs.cells import Missing
from jaxcca._inputs.inputs import Stated, Views, in_order
from jaxcca._resampling.dependence import Dependence, indicators
from jaxcca._resampling.innovations import refitted
from jaxcca._runtime.arrays import to_host
from jaxcca._runtime.memory import require_memory
from jaxcca.inference import statistics
from jaxcca.inference.exchange import Design, centred
from jaxcca.inference.study import Study, levels
from jaxcca.linear._dense import forced
from jaxcca.linear._penalized import PenalizedModel, Penalty, candidates
from jaxcca.train.reporting import counter

MOST_PERMUTATIONS = 1_000_000
_SURE = 2.5  # standard errors
_ENOUGH = 20  # permutations that reach the statistic. A p-value of 0.05 is then known to within a fifth

Orders = Callable[[Design, int], np.ndarray]  # permutations × sides × rows, with the rows as they are first


class _Result(NamedTuple):
    table: pd.DataFrame
    null: np.ndarray


class Permutations(_Result):
    """The result of `permutation_test`. It unpacks as `table, null`.

    Attributes:
        table: Each component's correlation and p-value.
        null: The first correlation of each permutation.
        needed: The correlation that each component's own test needs for p ≤ 0.05, other things being equal.
        method: How the rows were permuted, and what was allowed for.
        fitted: The model that was tested. The table's correlations are of its training rows.
    """

    needed: np.ndarray | None = None
    method: str = ""
    fitted: Fitted | None = None

    def __repr__(self) -> str:
        return f"{self.table}\nfrom {len(self.null):,} permutations{self.method}; correlations are of training rows"


def permutation_test(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    permutations: int | Any = 1000,
    blocks: Any = None,
    exchange: str | Sequence[str] = "within",
    groups: Any = None,
    dependence: Stated = None,
    early_stop: bool = False,
    seed: int = 0,
    missing: Missing = "error",
    progress: bool | None = None,
) -> Permutations:
    """For each component of a linear model, test that it and all later ones are zero.

    Earlier components are removed before each test, and a later one never has a lower p-value, which controls the
    chance of any false finding. The statistic is Wilks's for plain CCA, and otherwise the model's own objective.
    A model from `tune`, `choose_ridge` or `sweep` is tested by the best of all the settings that it was chosen from,
    in every permutation. If a view is a column of labels, the test is of the labels against the other views.

    Args:
        model: CCA, PCCA, PLS, SparseCCA, GCCA or SGCCA.
        views: Dense, with no missing rows.
        given: As in `fit`.
        permutations: How many; the least p-value is 1 / (this + 1). Or your own, as permutations × row numbers.
        blocks: A label for each row; or several columns, outermost first, for blocks within blocks. The means of
            blocks that no row leaves come off the views, as if they were labels in Z. By default Z's labels are blocks.
        exchange: Rows are exchanged "within" the innermost blocks, or "whole" blocks with others of their size. Or
            one of those for each column of `blocks`.
        groups: As in `fit`. Groups move whole.
        dependence: As in `fit`. A series is shifted, not shuffled.
        early_stop: End a component's test once 20 permutations have reached its statistic. The p-value stays valid
            (Besag and Clifford 1991); a large one is only less exact.
        seed: Fixes the permutations.
        missing: As in `fit`.
        progress: As in `fit`.

    Returns:
        The p-values, and the null distribution of the first correlation.
    """
    require_count("seed", seed, 0)
    require_choice("early_stop", early_stop, (False, True))
    source = Source(views, given, groups=groups, missing=missing, dependence=dependence)
    study = Study.of(model, source, "the permutation test")
    model, are_own, enough = study.model, np.ndim(permutations) > 0, _ENOUGH if early_stop else None
    design, units = _design(study, in_order(views)[0], blocks, exchange, are_own)
    orders = _own(permutations, study.rows, blocks, groups) if are_own else _random(permutations, units.size, seed)
    rows = _exchangeable(to_host(study.rows), design, units)
    z = np.zeros((rows.size, 0)) if rows.given is None else rows.given
    if design.without(z, [z])[0].dof < 2:
        raise InputError(
            f"no valid test exists: {units.describe()}, and once Z is removed none can be exchanged; check blocks=, "
            "groups= and dependence=, since whole blocks move only among those of their size, and each column of Z "
            "uses up one block of each size"
        )
    rests = [_less(x, z) for x in rows.views]

    is_plain = len(rests) == 2 and len(candidates(model)) == 1 and not model.penalty([1, 1]).ridge.any()
    steps = 1 if are_own and not is_plain else model.n_components
    if steps < model.n_components:
        warn("only the first component is tested: removing it would mix the rows, so use blocks= for the others")
    labels = [schema.is_labels and len(rests) > 2 for schema in study.inputs.schemas.views]
    if is_plain:
        nulls = _plain(model, rests, z, design, orders, enough)
    else:
        with warnings.catch_warnings(action="ignore", category=JaxccaWarning):  # the study has given them
            projections = model.solve(rows).projections
        scores = [unit(project(x)) for project, x in zip(projections, rests, strict=True)]
        nulls = _stepwise(model, rests, z, scores, design, orders, _sides(candidates(model), labels), enough)
    (p, needed), rho, first = np.ones((2, steps)), np.asarray(study.fitted.correlations, float)[:steps], np.zeros(0)
    with counter(progress, steps, "components tested") as advance:
        for step, (values, correlations) in zip(range(steps), nulls, strict=False):
            first = first if step else np.asarray(correlations[1:])
            p[step] = max([statistics.p_value(values, enough), *p[:step]])
            needed[step] = _needed(rho[step], values, is_plain)
            advance(step + 1)
            if p[step] == 1 and not is_plain:
                break
    test = Permutations(
        pd.DataFrame({"correlation": rho, "p": p}, pd.RangeIndex(1, steps + 1, name="component")), first
    )
    test.needed, test.fitted = needed, study.fitted
    test.method = " of the labels" * any(labels) + _method(model, design)
    test.method += f"; {study.describe(units)}" * (not are_own and "whole" not in np.ravel(exchange))
    return test


def _design(study: Study, first_view: Any, blocks: Any, exchange: Any, are_own: bool) -> tuple[Design, Dependence]:
    """What the user states comes before what the rows show."""
    n_given = 0 if study.rows.given is None else study.rows.given.shape[1]
    if blocks is None:
        if exchange == "whole":
            raise InputError('exchange="whole" needs blocks=; give a label for each row')
        dependence = Dependence(study.rows.size) if are_own else study.dependence()
        return Design.of_dependence(dependence, n_given), dependence
    if study.inputs.dependence == "series":
        raise InputError('dependence="series" cannot go with blocks; for a series within each, pass them as groups')
    design = Design.of(levels(blocks, "blocks", first_view, study.inputs.kept), exchange)
    dependence = study.dependence(design.fixed)
    return design if "whole" in np.ravel(exchange) else Design.of_dependence(dependence, n_given), dependence


def _exchangeable(rows: Rows, design: Design, dependence: Dependence) -> Rows:
    """Less the blocks' means, of one spread, and less what a row of a series repeats. Columns have length 1."""
    rows = rows.map(lambda x: _rescaled(centred(standardizer(x)(x) / np.sqrt(len(x) - 1), design.fixed)))
    if dependence.spread is None and not dependence.series:
        return rows
    means = indicators(design.fixed * (design.fixed.max() < 50)).toarray()  # once evened, they are not constant
    z = _rescaled(means if rows.given is None else np.hstack([rows.given, means]))

    def evened(x: np.ndarray, by: Dependence = dependence) -> np.ndarray:
        x = by.evened(x)
        return _rescaled(centred(x * inverse_sqrt(np.square(x).sum(0)), design.fixed))

    if not dependence.series:
        return rows._replace(given=z).map(evened)
    each = [dependence if rows.given is None else refitted(dependence, x, z) for x in rows.views]
    innovations = [_less(evened(x, own), evened(z, own)) for x, own in zip(rows.views, each, strict=True)]
    return Rows(_of_one_size(innovations, dependence.spread is not None), evened(z))


def _of_one_size(views: list[np.ndarray], is_due: bool) -> tuple[np.ndarray, ...]:
    """Rows of like size, if calm and wild times coincide in two views. Those would stand out against every shift."""
    squares = [np.square(_rescaled(x)).sum(1, keepdims=True) for x in views]
    sizes = [np.sqrt(nonzero(s + 0.05 * s.mean() / x.shape[1])) for s, x in zip(squares, views, strict=True)]
    together = max(correlation(*pair)[0] for pair in itertools.combinations(np.log(sizes), 2))
    if is_due or together * len(sizes[0]) ** 0.5 > _SURE:
        return tuple(_rescaled(x / size) for x, size in zip(views, sizes, strict=True))
    return tuple(views)


def _random(count: Any, size: int, seed: int) -> Orders:
    require_count("permutations", count, most=MOST_PERMUTATIONS)
    require_memory(16 * count * size, f"{count:,} permutations of {size:,} rows", "ask for fewer")
    checked: list[bool] = []

    def orders(design: Design, sides: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        each = [design.orders(count, rng) for _ in range(1, sides)]
        if not checked and (each[0][1:] == each[0][0]).all(1).mean() > 0.05:
            warn("the blocks allow so few permutations that no p-value can be small; check blocks= and groups=")
        checked.append(True)
        return np.stack([np.broadcast_to(each[0][0], each[0].shape), *each], 1)

    return orders


def _own(permutations: Any, rows: Rows, blocks: Any, groups: Any) -> Orders:
    if blocks is not None or groups is not None:
        raise InputError("your own permutations already say which rows move; leave out blocks= and groups=")
    if rows.given is not None:
        raise InputError(
            "no valid test exists for arbitrary permutations with a Z, since removing it mixes the rows; "
            "describe the design with blocks= and exchange="
        )
    own, identity = np.asarray(permutations), np.arange(rows.size)
    own = own.T if own.ndim == 2 and own.shape[1] != rows.size else own
    own = own - own.min() if own.dtype.kind in "iuf" and own.size and own.min() == 1 else own  # as R and MATLAB count
    if own.ndim != 2 or own.shape[1] != rows.size or not len(own) or (np.sort(own) != identity).any():
        raise InputError(f"each of the permutations must hold every row number once, from 0 to {rows.size - 1}")
    own = own[int(len(own) > 1 and (own[0] == identity).all()) :].astype(np.int32)

    def orders(_: Design, sides: int) -> np.ndarray:
        each = [np.broadcast_to(identity, own.shape), *(np.roll(own, side, 0) for side in range(sides - 1))]
        return np.concatenate([np.tile(identity, (1, sides, 1)), np.stack(each, 1)], dtype=np.int32)

    return orders


def _plain(
    model: PenalizedModel, views: list[Any], z: Any, design: Design, orders: Orders, enough: int | None
) -> Iterator[Any]:
    """Every step at once: step k leaves out each view's earlier canonical variates."""
    most = model.penalty([1, 1]).pca
    f, g = (_whitened(*_principal(_rescaled(x)), 0, own) for x, own in zip(views, most, strict=True))
    f, g = f[:, f.any(0)], g[:, g.any(0)]
    u, _, vt = np.linalg.svd(f.T @ g)
    design, pair = design.without(z, [f @ u, g @ vt.T])
    _require_free([f.shape[1], g.shape[1]], design, 0)
    pair = [np.linalg.qr(x[:, ::-1])[0][:, ::-1] for x in pair]
    measure = statistics.measurer(statistics.wilks, max(f.size, g.size) // 16 + 1, pair)
    # No later component can have a lower p-value, so the first says when to stop.
    values, first = statistics.until(measure, orders(design, 2), enough, lambda values: values[:, 0])
    return ((column, first) for column in values.T)


def _stepwise(
    model: PenalizedModel,
    views: list[Any],
    z: Any,
    scores: list[Any],
    whole: Design,
    orders: Orders,
    sides: tuple[int, ...],
    enough: int | None,
) -> Iterator[Any]:
    """Later scores are not orthogonal to earlier ones here, so all views' earlier scores come off, as if in Z."""
    family, widths = candidates(model), [x.shape[1] for x in views]
    penalties = [candidate.penalty(widths) for candidate in family]
    most = Penalty.stack(penalties).most
    for step in range(model.n_components):
        design, rests = whole.without(np.hstack([z, *(own[:, :step] for own in scores)]), views)
        if design.dof < 2:
            return
        rests, moves = list(map(_rescaled, rests)), orders(design, max(sides) + 1)
        principal = list(map(_principal, rests))
        measures: list[Any] = []
        for candidate, penalty in zip(family, penalties, strict=True):
            axes = [
                _whitened(*own, *limits) for own, *limits in zip(principal, penalty.ridge, penalty.pca, strict=True)
            ]
            if not step and not measures:
                _require_free([x.any(0).sum() for x in axes], design, penalty.ridge)
            selection = (rests, penalty.limit, penalty.keep[:, step]) if model.selects else None
            links = np.multiply(candidate.links(len(views)), np.not_equal.outer(sides, sides))
            static = {"links": tuple(map(tuple, links.tolist())), "scheme": settings(candidate).get("scheme", "horst")}
            cost = len(z) + max(widths) * model.selects
            measures.append(
                statistics.measurer(statistics.strength, cost, (axes, selection), sides=sides, most=most, **static)
            )
        yield statistics.best_of(measures, moves, enough)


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


def _require_free(ranks: Sequence[int], design: Design, ridges: Any) -> None:
    if forced(ranks, design.dof, ridges):
        raise InputError(
            f"with {len(design.fixed)} rows, and {design.dof} degrees of freedom, correlations of 1 are forced in "
            "every permutation; set a ridge"
        )


def _less(x: np.ndarray, z: np.ndarray) -> np.ndarray:
    basis = _whitened(*_principal(z), 0, np.inf)
    return x - basis @ (basis.T @ x)


def _rescaled(x: np.ndarray) -> np.ndarray:
    """Columns of length 1. They had that once, so what is far shorter is rounding error."""
    return x * inverse_sqrt(np.einsum("ij,ij->j", x, x), NULL)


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


def _method(model: PenalizedModel, design: Design) -> str:
    text = " of whole blocks" * (max(own.members.shape[1] for own in design.shapes) > 1)
    text = " by shifts in time" if design.is_series else text
    text += f" within {design.fixed.max() + 1:,} blocks, whose means are removed" * bool(design.fixed.any())
    return text + f", allowing for the choice among {len(candidates(model))} settings" * (len(candidates(model)) > 1)
