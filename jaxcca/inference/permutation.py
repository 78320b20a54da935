"""Permutation inference for CCA (Winkler, Renaud, Smith and Nichols 2020), and for its regularised forms."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from jaxcca._core.batch import Rows
from jaxcca._core.errors import InputError, JaxccaWarning, require_count, warn
from jaxcca._core.model import Model, settings
from jaxcca._formulas.moments import inverse_sqrt, standardizer
from jaxcca._formulas.selection import unit
from jaxcca._formulas.whitening import NULL
from jaxcca._inputs.cells import Missing
from jaxcca._inputs.inputs import Views
from jaxcca._runtime.arrays import to_host
from jaxcca._runtime.memory import require_memory
from jaxcca.inference import statistics
from jaxcca.inference.exchange import Design, centred
from jaxcca.inference.study import Study, levels
from jaxcca.linear._dense import forced
from jaxcca.linear._penalized import PenalizedModel, Penalty, candidates
from jaxcca.train.reporting import counter

MOST_PERMUTATIONS = 1_000_000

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
    """

    needed: np.ndarray | None = None
    method: str = ""

    def __repr__(self) -> str:
        return f"{self.table}\nfrom {len(self.null):,} permutations{self.method}"


def permutation_test(
    model: Model,
    views: Views,
    given: Any = None,
    *,
    permutations: int | Any = 1000,
    blocks: Any = None,
    exchange: str | Sequence[str] = "within",
    seed: int = 0,
    missing: Missing = "error",
    progress: bool | None = None,
) -> Permutations:
    """For each component of a linear model, test that it and all later ones are zero.

    Earlier components are removed before each test, and a later one never has a lower p-value, which controls the
    chance of any false finding. The statistic is Wilks's for plain CCA, and otherwise the model's own objective.
    A model from `tune`, `choose_ridge` or `sweep` is tested by the best of all the settings that it was chosen from,
    in every permutation.

    Args:
        model: CCA, PCCA, PLS, SparseCCA, GCCA or SGCCA.
        views: Dense, with no missing rows.
        given: As in `fit`.
        permutations: How many; the least p-value is 1 / (this + 1). Or your own, as permutations × row numbers.
        blocks: A label for each row; or several columns, outermost first, for blocks within blocks. The means of
            blocks that no row leaves come off the views, as if they were labels in Z.
        exchange: Rows are exchanged "within" the innermost blocks, or "whole" blocks with others of their size. Or
            one of those for each column of `blocks`.
        seed: Fixes the permutations.
        missing: As in `fit`.
        progress: As in `fit`.

    Returns:
        The p-values, and the null distribution of the first correlation.
    """
    require_count("seed", seed, 0)
    study = Study.of(model, views, given, missing, "the permutation test")
    model, rows = study.model, to_host(study.rows)
    if blocks is None and exchange == "whole":
        raise InputError('exchange="whole" needs blocks=; give a label for each row')
    codes = np.zeros((rows.size, 1), int)
    if blocks is not None:
        codes = levels(blocks, "blocks", study.first_view, study.inputs.kept)
    design, are_own = Design.of(codes, exchange), np.ndim(permutations) > 0
    orders = _own(permutations, rows, blocks) if are_own else _random(permutations, rows.size, seed)

    rows = rows.map(lambda x: _rescaled(centred(standardizer(x)(x) / np.sqrt(len(x) - 1), design.fixed)))
    z = np.zeros((rows.size, 0)) if rows.given is None else rows.given
    if design.without(z, [z])[0].dof < 2:
        raise InputError(
            "no valid test exists: once Z is removed, no rows can be exchanged; check blocks= and exchange=, since "
            "whole blocks move only among those of their size, and each column of Z uses up one block of each size"
        )
    with warnings.catch_warnings():  # forced correlations are an error here
        warnings.filterwarnings("ignore", ".*are forced", JaxccaWarning)
        found = model.solve(rows)
    rests = [_less(x, z) for x in rows.views]
    scores = [unit(project(x)) for project, x in zip(found.projections, rests, strict=True)]

    is_plain = len(rests) == 2 and len(candidates(model)) == 1 and not model.penalty([1, 1]).ridge.any()
    steps = 1 if are_own and not is_plain else model.n_components
    if steps < model.n_components:
        warn("only the first component is tested: removing it would mix the rows, so use blocks= for the others")
    nulls = _plain(model, rests, z, design, orders) if is_plain else _stepwise(model, rests, z, scores, design, orders)
    (p, needed), rho, first = np.ones((2, steps)), np.asarray(found.correlations, float)[:steps], np.zeros(0)
    with counter(progress, steps, "components tested") as advance:
        for step, (values, correlations) in zip(range(steps), nulls, strict=False):
            first = first if step else np.asarray(correlations[1:])
            p[step] = max([(values >= values[0] - 1e-5 * abs(values[0])).mean(), *p[:step]])
            needed[step] = _needed(rho[step], values, is_plain)
            advance(step + 1)
            if p[step] == 1 and not is_plain:
                break
    test = Permutations(
        pd.DataFrame({"correlation": rho, "p": p}, pd.RangeIndex(1, steps + 1, name="component")), first
    )
    test.needed, test.method = needed, _method(model, design)
    return test


def _random(count: Any, size: int, seed: int) -> Orders:
    require_count("permutations", count, most=MOST_PERMUTATIONS)
    require_memory(16 * count * size, f"{count:,} permutations of {size:,} rows", "ask for fewer")
    checked: list[bool] = []

    def orders(design: Design, sides: int) -> np.ndarray:
        rng = np.random.default_rng(seed)
        each = [design.orders(count, rng) for _ in range(1, sides)]
        if not checked and (each[0][1:] == each[0][0]).all(1).mean() > 0.05:
            warn("the blocks allow so few permutations that no p-value can be small; check blocks= and exchange=")
        checked.append(True)
        return np.stack([np.broadcast_to(each[0][0], each[0].shape), *each], 1)

    return orders


def _own(permutations: Any, rows: Rows, blocks: Any) -> Orders:
    if blocks is not None:
        raise InputError("your own permutations already say which rows move; leave out blocks=")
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


def _plain(model: PenalizedModel, views: list[Any], z: Any, design: Design, orders: Orders) -> Iterator[Any]:
    """Every step at once: step k leaves out each view's earlier canonical variates."""
    most = model.penalty([1, 1]).pca
    f, g = (_whitened(*_principal(_rescaled(x)), 0, own) for x, own in zip(views, most, strict=True))
    f, g = f[:, f.any(0)], g[:, g.any(0)]
    u, _, vt = np.linalg.svd(f.T @ g)
    design, pair = design.without(z, [f @ u, g @ vt.T])
    _require_free([f.shape[1], g.shape[1]], design, 0)
    pair = [np.linalg.qr(x[:, ::-1])[0][:, ::-1] for x in pair]
    values, first = statistics.for_each(statistics.wilks, orders(design, 2), max(f.size, g.size) // 16 + 1, pair)
    return ((own, first) for own in values.T)


def _stepwise(
    model: PenalizedModel, views: list[Any], z: Any, scores: list[Any], whole: Design, orders: Orders
) -> Iterator[Any]:
    """Later scores are not orthogonal to earlier ones here, so all views' earlier scores come off, as if in Z."""
    family, widths = candidates(model), [x.shape[1] for x in views]
    penalties, sides = [own.penalty(widths) for own in family], _sides(family, len(views))
    most = Penalty.stack(penalties).most
    for step in range(model.n_components):
        design, rests = whole.without(np.hstack([z, *(own[:, :step] for own in scores)]), views)
        if design.dof < 2:
            return
        rests, moves = list(map(_rescaled, rests)), orders(design, max(sides) + 1)
        principal = list(map(_principal, rests))
        found: list[Any] = []
        for candidate, penalty in zip(family, penalties, strict=True):
            axes = [
                _whitened(*own, *limits) for own, *limits in zip(principal, penalty.ridge, penalty.pca, strict=True)
            ]
            if not step and not found:
                _require_free([x.any(0).sum() for x in axes], design, penalty.ridge)
            selection = (rests, penalty.limit, penalty.keep[:, step]) if model.selects else None
            links = np.multiply(candidate.links(len(views)), np.not_equal.outer(sides, sides))
            static = {"links": tuple(map(tuple, links.tolist())), "scheme": settings(candidate).get("scheme", "horst")}
            cost = len(z) + max(widths) * model.selects
            arrays = axes, selection
            found.append(
                statistics.for_each(statistics.strength, moves, cost, arrays, sides=sides, most=most, **static)
            )
        # The best of the settings, each measured against its own null, in the units of the chosen one.
        values = np.array([own[0] for own in found], float)
        mean = values.mean(1, keepdims=True)
        spread = np.maximum(values.std(1, keepdims=True), 1e-4 * abs(mean) + 1e-30)
        yield mean[0] + spread[0] * ((values - mean) / spread).max(0), found[0][1]


def _sides(family: Sequence[PenalizedModel], n_views: int) -> tuple[int, ...]:
    """Views that are not linked may still depend on each other, so they move together."""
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
    kept = (variances > NULL) & (np.arange(len(variances)) < most)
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
    text += f" within {design.fixed.max() + 1:,} blocks, whose means are removed" * bool(design.fixed.any())
    return text + f", allowing for the choice among {len(candidates(model))} settings" * (len(candidates(model)) > 1)
