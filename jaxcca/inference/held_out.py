"""Checks of any fitted model on rows that it has not seen: whether its scores correlate, and whether Z leaks into them.

This scores the user's rows. `confounds/evidence.py` grows the forests and does the test.
"""

from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.arrays import outside_any_mesh, to_host
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError, brief, require_count, warn
from jaxcca._core.model import require_inputs
from jaxcca.confounds.evidence import Evidence
from jaxcca.confounds.leaks import MIN_ROWS, leak_predictors
from jaxcca.data.inputs import Inputs, Schemas, Stated, Views, in_order, paired, read_weights
from jaxcca.data.tables.schema import Schema, learn_schema
from jaxcca.data.tables.screening import share_seen
from jaxcca.data.text.vocabulary import TextFeatures
from jaxcca.fitting.planning import given_transform
from jaxcca.fitting.reading import Source, read_design
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import read_given
from jaxcca.inference.dependence import Codes, Dependence
from jaxcca.stats.covariances import indicators, nonzero, weighted

_MOST_ROWS = 20_000  # bounds the time that the forests take
_SEEN_SHARE = 0.05  # a few new rows may equal training rows by chance
_ROWS_PER_Z_COLUMN = 4  # with fewer, a regression on Z would leave too little to judge the rows' order by


@outside_any_mesh
def leak(
    fitted: Fitted,
    views: Views,
    given: Any,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure how much of each score Z still predicts, and how much correlation survives its removal.

    The learner is 100 extra trees, and each row is predicted by those that did not see it. It has nothing in common
    with the model's own regression on Z. A leak that it cannot find with these rows goes unreported.

    Args:
        fitted: Any model of two views, partial or not.
        views: Rows that the model has not seen. At most 20,000 are used.
        given: Their Z.
        sample_weight: As in `fit`. The correlations and the test are weighted.
        groups: As in `fit`. In the test a group counts as one row, and so does a run of a series.
        blocks: As in `fit`. Their means come off the scores.
        coordinates: As in `fit`. In the test a region of the map counts as one row.
        dependence: As in `fit`.
        seed: Fixes the trees.

    Returns:
        A row for each component. `leak 0` and `leak 1` are the R² from Z of each view's `transform` without Z, and
        `leak given Z` is the larger of those with it. `correlation` is that of the scores, given Z for a partial
        model, and `surviving` is what is left once the trees' predictions come off too. `p` tests that this and
        all later ones add nothing to the earlier ones. It is left out where it would be too small: for the training
        rows, and if Z leaks into both views even given Z. `repeated` is the R² of the score from its view's earlier
        ones. `recovered` is the largest R² of a column of Z from a view's scores up to this one, taken without Z.

    >>> import jaxcca
    >>> left, right, digit = jaxcca.data.digit_halves()
    >>> fitted = jaxcca.fit(jaxcca.CCA(n_components=1), (left[:1000], right[:1000]))
    >>> bool(leak(fitted, (left[1000:], right[1000:]), digit[1000:])["leak 0"][1] > 0.5)
    True
    """
    if given is None:
        raise InputError("a leak is of Z; pass given=, or use held_out_test")
    source = Source(
        views,
        given,
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
    )
    evidence, method = _gather_evidence(fitted, source, seed)
    table = evidence.table()
    if are_seen(fitted, views):
        table = table.drop(columns="p", errors="ignore")
    table.attrs["method"] = method
    return table


@outside_any_mesh
def held_out_test(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
    dependence: Stated = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Test that each component's scores correlate, for any model and given any Z (Shah and Peters 2020).

    Only what the earlier scores do not predict counts. A later component never has a lower p-value, which controls
    the chance of any false finding.

    Args:
        fitted: Any model of two views.
        views: Rows that had no part in fitting or choosing it. The training rows are refused.
        given: Their Z. A partial model needs it.
        sample_weight: As in `leak`.
        groups: As in `leak`.
        blocks: As in `leak`.
        coordinates: As in `leak`.
        dependence: As in `fit`.
        seed: Fixes the learner that removes Z.

    Returns:
        Each component's `correlation` and `p`. If Z leaks into both views there is no valid `p`, and a warning.
    """
    source = Source(
        views,
        given,
        weights=sample_weight,
        groups=groups,
        blocks=blocks,
        coordinates=coordinates,
        dependence=dependence,
    )
    evidence, method = _gather_evidence(fitted, source, seed)
    if are_seen(fitted, views):
        raise InputError(
            "the model was fitted to some of these rows, and on those even noise correlates; "
            "pass other rows, or use permutation_test or summary().held_out"
        )
    if evidence.confounded:
        warn("Z leaks into the scores of both views, so no p-value is valid; see inference.leak, and try DPCCA")
    table = evidence.table().filter(["surviving", "p"]).rename(columns={"surviving": "correlation"})
    table.attrs["method"] = method
    return table


def require_fitted(fitted: Any, rows: str = "rows that it has not seen") -> None:
    """Refuse anything but the result of `fit`. The message says which `rows` to pass with it."""
    if not isinstance(fitted, Fitted):
        raise InputError(f"{brief(fitted)} is not fitted; pass the result of fit, and then {rows}")


def are_seen(fitted: Fitted, views: Views) -> bool:
    """Say whether the model was fitted to some of these rows, as far as its sketch of its training rows can tell."""
    sketch = fitted.diagnostics.sketch
    if sketch is None:
        return False
    matched = fitted.schemas.matched(in_order(views))
    matrices = [fitted.schemas.views[view].read(matched[view]) for view in (0, 1)]
    return share_seen(np.asarray(sketch), matrices) > _SEEN_SHARE


def _gather_evidence(fitted: Fitted, source: Source, seed: int) -> tuple[Evidence, str]:
    """Score the user's rows and test them. Return the evidence, and in words how the rows depend on each other."""
    require_fitted(fitted)
    views = in_order(source.views)
    if len(views) != 2:
        raise InputError("pass the first two views together, as in leak(fitted, (x, y), z)")
    require_count("seed", seed, 0)
    is_partial = fitted.model.needs_given
    if is_partial:
        require_inputs(fitted.model, fitted.n_views, source.given is not None)
    named = {"view 0": views[0], "view 1": views[1]}
    if source.given is not None:
        named["Z"] = source.given
    parts = paired(named)

    def scores_with(given: Any) -> tuple[np.ndarray, ...]:
        return tuple(
            np.asarray(fitted.transform(parts[view], view, given, raw=given is None), float) for view in (0, 1)
        )

    raw = scores_with(None)
    adjusted = scores_with(parts[2]) if is_partial else raw
    if raw[0].ndim < 2 or len(raw[0]) < MIN_ROWS:
        raise InputError(f"there are too few rows to check; pass at least {MIN_ROWS}, and hundreds if you can")
    z = None if source.given is None else _predictors(fitted, parts[2])
    weights = None if source.weights is None else read_weights(source.weights, parts[0])
    dependence = _dependence_of_scores(adjusted, z, read_design(source, parts))

    scores = (*raw, *adjusted)
    if dependence.blocks is not None:
        scores = tuple(_without_block_means(x, dependence.blocks, weights) for x in scores)
    rows = Batch(scores, z, weights=weights, groups=None if dependence.is_by_row else dependence.units)
    rows = rows.sample(_MOST_ROWS)
    z_width = fitted.schemas.given.width if fitted.schemas.given else None
    evidence = Evidence.of(
        rows.views[:2], rows.views[2:] if is_partial else None, rows.given, 0, rows.groups, seed, z_width, rows.weights
    )
    return evidence, dependence.describe()


def _dependence_of_scores(scores: tuple[np.ndarray, ...], z: np.ndarray | None, design: dict[str, Any]) -> Dependence:
    """Return how the rows depend on each other, judged by the scores as if they were the views."""
    schemas = Schemas((Schema("scores", scores[0].shape[1]),) * 2)
    rows = Batch(scores)
    if z is not None and _ROWS_PER_Z_COLUMN * z.shape[1] < len(z):  # rows that are only sorted by Z are no series
        schemas = schemas._replace(given=Schema("Z", z.shape[1]))
        rows = Batch(scores, z)
    return Dependence.of(Inputs(schemas, rows, **design))


def _without_block_means(scores: np.ndarray, blocks: Codes, weights: np.ndarray | None) -> np.ndarray:
    """Return the scores less the weighted mean of their block."""
    members = weighted(indicators(blocks), weights)
    means = members.T @ scores / nonzero(members.sum(0))[:, None]
    return scores - means[blocks]


def _predictors(fitted: Fitted, given: Any) -> np.ndarray:
    """Return Z as the forest takes it. A model that is not partial has never read a Z, so it is read afresh."""
    if fitted.schemas.given:
        z, new_levels = read_given(fitted, given)
        return np.column_stack([leak_predictors(to_host(fitted.transforms.given), to_host(z)), *new_levels.T])
    schema, z = learn_schema(given, "Z", TextFeatures())
    transform = given_transform(None, Inputs(fitted.schemas._replace(given=schema), Batch((z,), z)))
    assert transform
    return transform(to_host(z))
