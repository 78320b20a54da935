"""What the plots share. Users' names are drawn as text, never as mathematics.

Matplotlib is an extra, so it is imported only when something is drawn.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from jaxcca._core.errors import InputError, optional, require_choice
from jaxcca.fitting.result import Fitted

if TYPE_CHECKING:
    from matplotlib.axes import Axes

N_COLOURS = 10  # in Matplotlib's cycle, after which they repeat
_MOST_SHAPES = 2000  # points. More are drawn as one picture, since a vector file would hold a shape for each


def axes(ax: "Axes | None", size: tuple[float, float] | None = None, **settings: Any) -> "Axes":
    """Return these axes, or those of a new figure of this size in inches, in our style and with these settings."""
    if ax is None:
        return axes(optional("matplotlib.pyplot", "plot").subplots(layout="constrained", figsize=size)[1], **settings)
    ax.spines[["top", "right"]].set_visible(False)
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label):
        text.set_parse_math(False)
    ax.set(**settings)
    return ax


def scatter(ax: "Axes", x: ArrayLike, y: ArrayLike, total: int, areas: tuple[int, int], **options: Any) -> None:
    """Draw some of `total` points. The more there are, the smaller they get, within these `areas`."""
    area = np.clip(_MOST_SHAPES / total, *areas)
    ax.scatter(x, y, s=area, rasterized=total > _MOST_SHAPES, **options)


def legend(ax: "Axes", handles: Mapping[Any, Any], **options: Any) -> None:
    """Draw a legend, from each label and the artist that it names."""
    # Matplotlib would hide a label that starts with _, so the labels are written in afterwards.
    drawn = ax.legend(handles.values(), [" "] * len(handles), frameon=False, fontsize="small", **options)
    for text, label in zip(drawn.texts, handles, strict=True):
        text.set(text=short(label), parse_math=False)
    drawn.get_title().set_parse_math(False)


def short(name: object, most: int = 48) -> str:
    """Return a name as printable text of at most this length. A very long one would leave no room for the plot."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= most else f"{text[: most - 1]}…"


def require(value: object, kind: type, source: str = "jaxcca.fit") -> None:
    """Raise `InputError` unless the value is of the kind that the function `source` returns."""
    if not isinstance(value, kind):
        raise InputError(f"cannot plot a {type(value).__name__} here; pass the result of {source}")


def require_component(fitted: Fitted, component: int) -> None:
    """Raise `InputError` unless this is a fitted model that has the component, counting from 1."""
    require(fitted, Fitted)
    require_choice("component", component, range(1, len(fitted.correlations) + 1))
