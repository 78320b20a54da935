"""The search for the terms of Z, as a stage that users can call. The search itself is in `confounds.search`."""

from collections.abc import Sequence
from typing import Any

from jaxcca._core.arrays import is_traced
from jaxcca._core.batch import Batch
from jaxcca._core.errors import InputError
from jaxcca._core.types import Vector
from jaxcca.confounds.search import searched_features
from jaxcca.data.tables.schema import Schema
from jaxcca.transforms.transform import Transform, as_matrix


def given_features(
    given: Any, views: Sequence[Any], *, labels: Sequence[range] = (), weights: Vector | None = None
) -> Transform:
    """Standardise Z, and add the curves and interactions of it that predict either view.

    The search is that of `fit`. It runs on the host, on at most 5,000 rows.

    Args:
        given: Z, as rows × columns of numbers.
        views: (x, y) for the same rows.
        labels: For each label in Z, the range of its indicator columns.
        weights: A frequency for each row, for the standardising.

    Returns:
        The transform from Z to its columns, followed by the leading predictions of the views.
    """
    if is_traced(given, views):
        raise InputError(
            "the number of features depends on the values, so fit them outside jit; the result can be traced"
        )
    rows = Batch(tuple(as_matrix(x, "a view") for x in views), as_matrix(given, "Z"), weights=weights)
    if len(views) != 2 or len({x.shape[0] for x in rows.matrices}) > 1:
        raise InputError("pass Z and two views with the same rows, as in given_features(z, (x, y))")
    return searched_features(rows, _schema(rows.given.shape[1], labels))


def _schema(width: int, labels: Sequence[range]) -> Schema:
    """Describe a matrix in which each range of indicators is one column of labels, and the rest are numbers."""
    levels_by_start = {span.start: [str(position) for position in span] for span in labels}
    later_indicators = {position for span in labels for position in span[1:]}
    starts = [position for position in range(width) if position not in later_indicators]
    return Schema("Z", width, levels=[levels_by_start.get(start) for start in starts])
