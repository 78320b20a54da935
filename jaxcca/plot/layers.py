"""The plot of how alike the layers of two networks are."""

import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca.plot.axes import axes, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

_MOST_TICKS = 30  # more names would overlap


def similarity(
    matrix: Any,
    names: Iterable[Any] | None = None,
    other_names: Iterable[Any] | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a map of every pair of layers, on a scale from 0 to 1. The first layers are at the bottom left.

    Args:
        matrix: From `metrics.similarity`.
        names: The names of its rows, such as the dict of layers. By default they are numbered from 0.
        other_names: The names of its columns.
        ax: Matplotlib axes; by default, a new figure's.

    Returns:
        The axes.
    """
    values = np.asarray(matrix)
    if values.ndim != 2 or values.dtype.kind != "f" or not values.size:
        raise InputError("this is not a matrix of similarities; pass the result of metrics.similarity")
    ax = axes(ax, ylabel="layer", xlabel="other layer")
    image = ax.imshow(values, vmin=0, vmax=1, cmap="magma", origin="lower")
    ax.figure.colorbar(image, ax=ax, label="similarity")
    _name_layers(ax.yaxis, names, values.shape[0], rotation=0)
    _name_layers(ax.xaxis, other_names, values.shape[1], rotation=0 if other_names is None else 90)
    return ax


def _name_layers(axis: "Axis", names: Iterable[Any] | None, count: int, rotation: int) -> None:
    """Label an axis of `count` layers with their names, or else their numbers."""
    labels = list(range(count) if names is None else names)
    if len(labels) != count:
        raise InputError(f"there are {len(labels)} names for {count} layers; give one for each")
    step = math.ceil(count / _MOST_TICKS)
    axis.set_ticks(range(0, count, step), list(map(short, labels[::step])), parse_math=False, rotation=rotation)
