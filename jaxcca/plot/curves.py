"""Plots of the shape of each column's effect on a score."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jaxcca._core.errors import require_count
from jaxcca.data.inputs import Views
from jaxcca.fitting.result import Fitted
from jaxcca.inference.importances import ColumnProbe
from jaxcca.plot.axes import axes, require_component, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS_ACROSS = 4
_MOST_PANELS = 24  # more would not fit on a page


def effects(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    view: int | str = 0,
    component: int = 1,
    top: int = 4,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw how a score changes with each of its most important columns, the others being as they are in real rows.

    The curves are accumulated local effects (Apley and Zhu 2020), from the 1st to the 99th percentile.

    Args:
        fitted: Any model of tables, as in `inference.importance`.
        views: The rows to judge by, best if the model has not seen them.
        given: Their Z, for a partial model.
        view: Whose columns to draw, by number or name.
        component: From 1.
        top: How many columns.
        ax: Matplotlib axes to divide into panels; by default, a new figure's.

    Returns:
        The axes. Their `child_axes` are the panels.
    """
    require_component(fitted, component)
    require_count("top", top, most=_MOST_PANELS)
    probe = ColumnProbe(fitted, views, given)
    number = fitted.schemas.number(view)
    return draw_effects(probe, number, probe.importance(number)[component], top, ax)


def draw_effects(probe: ColumnProbe, view: int, importances: pd.Series, top: int, ax: "Axes | None") -> "Axes":
    """Draw a panel for each of a view's `top` columns, by their `importances`. That series' name is the component."""
    component = importances.name
    leading = np.argsort(-importances.to_numpy(), kind="stable")[:top]
    across = min(len(leading), _PANELS_ACROSS)
    down = math.ceil(len(leading) / _PANELS_ACROSS)
    view_name = probe.fitted.schemas.views[view].title or f"view {view}"
    ax = axes(ax, (1 + 2.2 * across, 0.6 + 2.2 * down), title=f"Component {component}, score of {short(view_name)}")
    ax.set_axis_off()
    first_panel = None
    for number, column in enumerate(leading):
        row, position = divmod(number, _PANELS_ACROSS)
        left = (position + 0.12) / across
        bottom = 1 - (row + 0.78) / down
        panel = axes(ax.inset_axes((left, bottom, 0.82 / across, 0.74 / down), sharey=first_panel))
        if first_panel is None:
            first_panel = panel
        _draw_effect(panel, probe.effect(view, column)[component - 1])
        name = short(importances.index[column], 24)
        panel.set_xlabel(f"{name}\nimportance {importances.iloc[column]:.2f}", size="small")
        panel.tick_params(labelsize="x-small", labelleft=position == 0)
        if position == 0:
            panel.set_ylabel("effect on the score", size="small")
    return ax


def _draw_effect(panel: "Axes", effect: pd.Series) -> None:
    """Draw a curve for a column of numbers, or a bar for each level of a label."""
    if is_numeric_dtype(effect.index):
        panel.plot(effect, ".-", ms=3)
    else:
        panel.bar(range(len(effect)), effect)
        panel.set_xticks(range(len(effect)), [short(level, 10) for level in effect.index], parse_math=False)
    panel.axhline(0, color="0.8", linewidth=0.8, zorder=0)
