"""What the plots share. Users' names are drawn as text, never as mathematics."""

from collections.abc import Mapping
from typing import Any

from jaxcca._core.errors import InputError, optional


def axes(ax: Any, size: tuple[float, float] | None = None, **labels: Any) -> Any:
    ax = ax or optional("matplotlib.pyplot", "plot").subplots(layout="constrained", figsize=size)[1]
    ax.spines[["top", "right"]].set_visible(False)
    for text in (ax.title, ax.xaxis.label, ax.yaxis.label):
        text.set_parse_math(False)
    ax.set(**labels)
    return ax


def scatter(ax: Any, x: Any, y: Any, total: int, **options: Any) -> Any:
    """Many points are drawn as one picture, since a vector file would hold a shape for each."""
    return ax.scatter(x, y, rasterized=total > 2000, **options)


def legend(ax: Any, handles: Mapping[Any, Any], **options: Any) -> None:
    drawn = ax.legend(handles.values(), [" "] * len(handles), **{"frameon": False, "fontsize": "small"} | options)
    for text, label in zip(drawn.texts, handles, strict=True):  # Matplotlib would hide a label that starts with _
        text.set(text=short(label), parse_math=False)
    drawn.get_title().set_parse_math(False)


def short(name: Any, most: int = 48) -> str:
    """A very long name would leave no room for the plot."""
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= most else f"{text[: most - 1]}…"


def require(value: Any, kind: Any, source: str = "jaxcca.fit") -> None:
    if not isinstance(value, kind):
        raise InputError(f"cannot plot a {type(value).__name__} here; pass the result of {source}")
