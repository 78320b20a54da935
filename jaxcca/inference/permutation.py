"""The permutation test of a linear model: for each component, could it and all later ones be chance?

This reads the study and reports the p-values. `flips.py` says how the rows may be flipped, `stepwise.py` takes the
components in turn, and `statistics.py` measures the draws.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import sparse

from jaxcca._core.arrays import outside_any_mesh, to_host
from jaxcca._core.batch import Batch
from jaxcca._core.blocks import blas_threads_for
from jaxcca._core.errors import InputError, require_choice, require_count, warn
from jaxcca._core.memory import require_memory
from jaxcca._core.model import Model
from jaxcca._core.progress import counter
from jaxcca.data.inputs import Stated, Views, in_order
from jaxcca.data.tables.missing import Missing
from jaxcca.data.tables.preparation import Prepare
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted
from jaxcca.inference import flips
from jaxcca.inference.dependence import Dependence
from jaxcca.inference.flips import Null
from jaxcca.inference.statistics import Draws, Measured, p_value
from jaxcca.inference.stepwise import objective_steps, wilks_steps
from jaxcca.inference.study import Study, blocks_and_groups
from jaxcca.linear._base import PenalizedModel, candidates
from jaxcca.linear._spectral import standardizes

MOST_PERMUTATIONS = 1_000_000  # more would change no conclusion, and are more likely a slip
_BYTES_PER_SIGN = 1 / 4  # one bit, held twice while the draws are joined
_FEW_GROUPS = 5  # their signs have too few patterns for p ≤ 0.05
_ENOUGH = 20  # permutations that reach the statistic. A p-value of 0.05 is then known to within a fifth
_ONE_IN = 20  # draws may pass a statistic that has p ≤ 0.05
_LEAST_LAMBDA = 1e-12  # keeps a correlation of 1 from making every bar 1


class _Result(NamedTuple):
    """The two parts that a `Permutations` unpacks as."""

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
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
        missing=missing,
        prepare=prepare,
    )
    study = Study.of(model, source, "the permutation test")
    model = study.model
    rows = to_host(study.rows)
    # Of two views, either may move. Among more, labels are tested against all the others.
    are_labels = [schema.is_labels and len(rows.views) > 2 for schema in study.inputs.schemas.views]
    sides = _sides(candidates(model), are_labels)

    are_listed = np.ndim(permutations) > 0
    if are_listed:
        _require_no_design(source, rows)
        nulls = [(flips.permutation_null(rows), _listed_draws(permutations, rows.size, max(sides)))]
    else:
        nulls = _random_draws(permutations, rows, study.dependence, max(sides), seed)
    if are_listed and model.n_components > 1 and not _is_plain(model, rows):
        warn("only the first component is tested: removing it would mix the rows, so use blocks= for the others")
        rho = study.fitted.correlations[:1]
    else:
        rho = study.fitted.correlations

    with blas_threads_for(rows):
        test = _test(model, rows, np.asarray(rho, float), nulls, sides, _ENOUGH if early_stop else None, progress)
    test.fitted = study.fitted
    test.method = _describe_draws(model, [null.name for null, _ in nulls], any(are_labels))
    if not are_listed:
        test.method += f"; {study.describe()}"
    return test


def _test(
    model: PenalizedModel,
    rows: Batch,
    rho: np.ndarray,
    nulls: Sequence[tuple[Null, Draws]],
    sides: tuple[int, ...],
    enough: int | None,
    progress: bool | None,
) -> Permutations:
    """Test the components that have the correlations `rho`, in turn. Each gets its largest p-value under any null."""
    is_plain = _is_plain(model, rows)
    column_scales = None if standardizes(model) else [x.std(0) / x.std(0).max() for x in rows.views]

    def steps_under(null: Null, draws: Draws) -> Iterator[Measured]:
        if is_plain:
            return wilks_steps(model, null, draws, enough)
        return objective_steps(model, null, draws, enough, sides, column_scales)

    count = len(rho)
    p = np.ones(count)
    needed = np.ones(count)
    steps = zip(range(count), *(steps_under(null, draws) for null, draws in nulls), strict=False)
    with counter(progress, count, "components tested") as advance:
        for step, *under_each_null in steps:
            values, correlations = max(under_each_null, key=lambda measured: p_value(measured.values, enough))
            if step == 0:
                first_correlations = np.asarray(correlations[1:])
            p[step] = max([p_value(values, enough), *p[:step]])
            needed[step] = _needed_correlation(rho[step], values, is_plain)
            advance(step + 1)
            if p[step] == 1 and not is_plain:  # so are all the later ones, which would each take new draws
                break
    table = pd.DataFrame({"correlation": rho, "p": p}, pd.RangeIndex(1, count + 1, name="component"))
    test = Permutations(table, first_correlations)
    test.needed = needed
    return test


def _is_plain(model: PenalizedModel, rows: Batch) -> bool:
    """Say whether this is CCA of two views with no ridge and no tuning, for which Wilks's statistic serves."""
    return len(rows.views) == 2 and len(candidates(model)) == 1 and not model.penalty([1, 1]).ridge.any()


def _sides(family: Sequence[PenalizedModel], are_labels: Sequence[bool]) -> tuple[int, ...]:
    """Return a number for each view, which those that must move together share. Those of number 0 stay still.

    Views that no setting links may still depend on each other, so they move together. So do all beside labels.
    """
    if any(are_labels) and not all(are_labels):
        return tuple(map(int, are_labels))
    are_unlinked = np.any([np.equal(model.links(len(are_labels)), 0) for model in family], axis=0)
    count, sides = sparse.csgraph.connected_components(are_unlinked)
    if count < 2:
        raise InputError(
            "no valid test exists for this design: views that are not linked must be permuted together, and that "
            "takes in them all; link every view to one of them, or test the pairs one at a time"
        )
    return tuple(sides.tolist())


def _random_draws(
    count: int, rows: Batch, dependence: Dependence, n_moving: int, seed: int
) -> list[tuple[Null, Draws]]:
    """Return each null that suits these rows, with `count` draws from it for each of the sides that move."""
    require_count("permutations", count, most=MOST_PERMUTATIONS)
    n_signs = count * rows.size * n_moving
    require_memory(_BYTES_PER_SIGN * n_signs, f"{count:,} draws of {rows.size:,} rows", "ask for fewer")
    if dependence.groups is not None and dependence.groups.max() < _FEW_GROUPS:
        n_groups = dependence.groups.max() + 1
        message = f"{n_groups} groups allow so few sign flips that no p-value can be small; check groups= (--groups)"
        if dependence.blocks is not None:
            message += "; if their labels start again in each block, give each group its own"
        warn(message)
    rng = np.random.default_rng(seed)
    return [(null, null.draws(count, n_moving, rng)) for null in flips.nulls(rows, dependence)]


def _require_no_design(source: Source, rows: Batch) -> None:
    """Refuse what the user's own permutations cannot allow for."""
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


def _listed_draws(permutations: ArrayLike, size: int, n_moving: int) -> Draws:
    """Return the user's permutations of `size` rows as draws. Each side that moves takes them in another order."""
    orders = np.asarray(permutations)
    if orders.ndim == 2 and orders.shape[1] != size:  # PALM writes one in each column
        orders = orders.T
    if orders.dtype.kind in "iuf" and orders.size and orders.min() == 1:  # R and MATLAB count from 1
        orders = orders - 1
    identity = np.arange(size)
    if orders.ndim != 2 or orders.shape[1] != size or not len(orders) or (np.sort(orders) != identity).any():
        raise InputError(f"each of the permutations must hold every row number once, from 0 to {size - 1}")
    if len(orders) > 1 and (orders[0] == identity).all():  # it is put first in any case
        orders = orders[1:]
    orders = orders.astype(np.int32)
    draws = np.stack([np.roll(orders, side, 0) for side in range(n_moving)], 1)
    return Draws(np.concatenate([np.tile(identity, (1, n_moving, 1)), draws], dtype=np.int32))


def _needed_correlation(rho: float, values: np.ndarray, is_wilks: bool) -> float:
    """Return the correlation at which the observed statistic, the first of the `values`, would have p ≤ 0.05."""
    n_allowed = len(values) // _ONE_IN
    if not n_allowed or values[0] <= 0:
        return 1.0
    critical = np.sort(values[1:])[-n_allowed]
    ratio = float(critical / values[0])
    if is_wilks:  # the statistic grows as -log(1 - ρ²)
        return np.sqrt(1 - max(1 - rho**2, _LEAST_LAMBDA) ** ratio)
    return min(1, rho * ratio)


def _describe_draws(model: PenalizedModel, null_names: Sequence[str], has_labels: bool) -> str:
    """Say how the draws were made."""
    text, *others = null_names
    if has_labels:
        text += " of the labels"
    if others:
        text += f", and as many {' and '.join(others)}, whichever gave the largest p-value"
    if len(candidates(model)) > 1:
        text += f", allowing for the choice among {len(candidates(model))} settings"
    return text
