"""How well a model tells the levels of a view of labels apart: the confusion matrix and the balanced error."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcca._core.arrays import outside_any_mesh
from jaxcca._core.errors import InputError
from jaxcca.data.inputs import Schemas, Views, read_weights
from jaxcca.data.tables.labels import as_levels
from jaxcca.fitting.reading import Source, read_design
from jaxcca.fitting.result import Fitted
from jaxcca.inference.held_out import require_fitted


@outside_any_mesh
def confusion(
    fitted: Fitted,
    views: Views | Mapping[Any, Any],
    given: Any = None,
    *,
    to: int | str | None = None,
    sample_weight: Any = None,
    groups: Any = None,
    blocks: Any = None,
    coordinates: Any = None,
) -> pd.DataFrame:
    """Count the rows by their true label, and by that which `fitted.classify` gives them.

    Args:
        fitted: A model with a view of labels.
        views: Rows that it has not seen: the labels, and any of the other views. A dict may leave some out.
        given: Their Z, for a partial model.
        to: The view of labels. By default, the only one.
        sample_weight: As in `fit`. The counts are sums of these.
        groups: As in `fit`. No count depends on them.
        blocks: As in `fit`. No count depends on them.
        coordinates: As in `fit`. No count depends on them.

    Returns:
        True × predicted labels. Its `attrs["balanced error"]` is the mean of the true labels' shares of errors.
    """
    require_fitted(fitted)
    first_view = next(iter(fitted.schemas.matched(views, Z=given).values()))
    design = Source(views, groups=groups, blocks=blocks, coordinates=coordinates)
    read_design(design, [first_view])  # only to check it
    weights = None if sample_weight is None else read_weights(sample_weight, first_view)
    return count_labels(fitted, views, given, to, weights)


def count_labels(
    fitted: Fitted, views: Views | Mapping[Any, Any], given: Any, to: int | str | None, weights: np.ndarray | None
) -> pd.DataFrame:
    """Return the table of `confusion`, for weights that have been read."""
    parts = fitted.schemas.matched(views, Z=given)
    to = label_view(fitted.schemas, to)
    if to not in parts:
        raise InputError(f"views lacks view {to}, which has the true labels; pass it too")
    labels = pd.DataFrame(parts.pop(to))
    z = parts.pop("Z", None)
    if labels.shape[1] != 1 or labels.isna().any(axis=None):
        raise InputError("the true labels are not one for each row; give one column with no missing values")

    levels = fitted.schemas.views[to].names
    truth = as_levels(labels.iloc[:, 0], levels, "the truth")
    predicted = fitted.classify(parts, given=z, to=to)
    rows = pd.DataFrame({"true": truth, "predicted": predicted, "weight": 1 if weights is None else weights})
    table = rows.groupby(["true", "predicted"])["weight"].sum().unstack(fill_value=0)
    unseen_levels = table.index.difference(levels)
    table = table.reindex(index=[*levels, *unseen_levels], columns=levels, fill_value=0)
    table.attrs["balanced error"], _ = balanced_error(table.to_numpy())
    return table


def label_view(schemas: Schemas, to: int | str | None = None) -> int:
    """Return the number of the view `to`, or by default of the only view of labels."""
    if to is not None:
        return schemas.number(to, "to")
    numbers = [view for view, schema in enumerate(schemas.views) if schema.is_labels]
    if len(numbers) != 1:
        raise InputError(
            f"this needs one view of labels, and there are {len(numbers)}; pass a categorical series as one"
        )
    return numbers[0]


def balanced_error(counts: Float[np.ndarray, "true predicted"]) -> tuple[float, float]:
    """Return the mean of the true labels' shares of errors in a confusion matrix, and its standard error.

    Any extra rows are labels that the model has not seen, and so never predicts.
    """
    sizes = counts.sum(1)
    right = np.pad(counts.diagonal(), (0, len(counts) - counts.shape[1]))
    occurs = sizes > 0
    wrong = (sizes - right)[occurs]
    sizes = sizes[occurs]
    smoothed = (wrong + 1) / (sizes + 2)  # with one more row of each kind, the standard error is never 0
    variance = (smoothed * (1 - smoothed) / sizes).sum() / len(sizes) ** 2
    return float((wrong / sizes).mean()), float(np.sqrt(variance))
