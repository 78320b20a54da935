"""How alike the layers of two networks are."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from jaxcca._core.errors import InputError
from jaxcca.plot.axes import axes, short

_MOST_TICKS = 30


def similarity(
    matrix: Any, names: Iterable[Any] | None = None, other_names: Iterable[Any] | None = None, *, ax: Any = None
) -> Any:
    """A map of every pair of layers, on a scale from 0 to 1. The first layers are at the bottom left.

    Args:
        matrix: From `metrics.similarity`.
        names: Of its rows, such as the dict of layers. By default they are numbered from 0.
        other_names: Of its columns.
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
    for axis, given, count in zip((ax.yaxis, ax.xaxis), (names, other_names), values.shape, strict=True):
        labels, step = list(range(count) if given is None else given), -(-count // _MOST_TICKS)
        if len(labels) != count:
            raise InputError(f"there are {len(labels)} names for {count} layers; give one for each")
        turned = {"rotation": 90} if axis is ax.xaxis and given is not None else {}
        axis.set_ticks(range(0, count, step), list(map(short, labels[::step])), parse_math=False, **turned)
    return ax
