"""How well a model tells the levels of a view of labels apart."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxcca._core.errors import InputError, brief
from jaxcca._core.meshes import outside_any_mesh
from jaxcca.data.categories import as_levels
from jaxcca.data.inputs import Views, read_weights
from jaxcca.data.schemas import Schemas
from jaxcca.fitting.reading import Source
from jaxcca.fitting.result import Fitted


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
    if not isinstance(fitted, Fitted):
        raise InputError(f"{brief(fitted)} is not fitted; pass the result of fit, and then rows that it has not seen")
    first = next(iter(fitted.schemas.matched(views, Z=given).values()))
    Source(views, groups=groups, blocks=blocks, coordinates=coordinates).design([first])
    return counted(fitted, views, given, to, None if sample_weight is None else read_weights(sample_weight, first))


def counted(fitted: Fitted, views: Any, given: Any, to: int | str | None, weights: np.ndarray | None) -> pd.DataFrame:
    """Return the table of `confusion`, for weights that have been read."""
    parts, to = fitted.schemas.matched(views, Z=given), label_view(fitted.schemas, to)
    if to not in parts:
        raise InputError(f"views lacks view {to}, which has the true labels; pass it too")
    truth, z = pd.DataFrame(parts.pop(to)), parts.pop("Z", None)
    if truth.shape[1] != 1 or truth.isna().any(axis=None):
        raise InputError("the true labels are not one for each row; give one column with no missing values")
    levels = fitted.schemas.views[to].names
    truth, predicted = as_levels(truth.iloc[:, 0], levels, "the truth"), fitted.classify(parts, given=z, to=to)
    cells = pd.DataFrame({"true": truth, "predicted": predicted, "weight": 1 if weights is None else weights})
    table = cells.groupby(["true", "predicted"])["weight"].sum().unstack(fill_value=0)
    table = table.reindex(index=[*levels, *table.index.difference(levels)], columns=levels, fill_value=0)
    table.attrs["balanced error"] = balanced_error(table.to_numpy())[0]
    return table


def label_view(schemas: Schemas, to: int | str | None = None) -> int:
    labels = [view for view, schema in enumerate(schemas.views) if schema.is_labels]
    if to is None and len(labels) != 1:
        raise InputError(
            f"this needs one view of labels, and there are {len(labels)}; pass a categorical series as one"
        )
    return labels[0] if to is None else schemas.number(to, "to")


def balanced_error(counts: np.ndarray) -> tuple[float, float]:
    """Of a confusion matrix; and its standard error, with one more row of each kind so that it is never 0."""
    sizes, right = counts.sum(1), np.pad(counts.diagonal(), (0, len(counts) - counts.shape[1]))
    wrong, sizes = (sizes - right)[sizes > 0], sizes[sizes > 0]
    smoothed = (wrong + 1) / (sizes + 2)
    return float((wrong / sizes).mean()), float(np.sqrt((smoothed * (1 - smoothed) / sizes).sum()) / len(sizes))
