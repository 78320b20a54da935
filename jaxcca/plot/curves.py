"""The shape of each column's effect on a score."""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jaxcca._core.errors import require_choice, require_count
from jaxcca.data.inputs import Views
from jaxcca.fitting.result import Fitted
from jaxcca.inference.columns import Tables
from jaxcca.plot.axes import axes, require, short


def effects(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    view: int | str = 0,
    component: int = 1,
    top: int = 4,
    ax: Any = None,
) -> Any:
    """How a score changes with each of its most important columns, the others being as they are in real rows.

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
    require(fitted, Fitted)
    require_count("top", top, most=24)
    require_choice("component", component, range(1, len(fitted.correlations) + 1))
    tables, view = Tables(fitted, views, given), fitted.schemas.number(view)
    return draw_effects(tables, view, tables.importance(view)[component], top, ax)


def draw_effects(tables: Tables, view: int, importances: pd.Series, top: int, ax: Any) -> Any:
    leading = np.argsort(-importances.to_numpy(), kind="stable")[:top]
    across, down = min(len(leading), 4), -(-len(leading) // 4)
    title = f"Component {importances.name}, score of {short(tables.fitted.schemas.views[view].title or f'view {view}')}"
    (ax := axes(ax, (1 + 2.2 * across, 0.6 + 2.2 * down), title=title)).set_axis_off()
    for place, column in enumerate(leading):
        row, position = divmod(place, 4)
        box = (position + 0.12) / across, 1 - (row + 0.78) / down, 0.82 / across, 0.74 / down
        panel = axes(ax.inset_axes(box, sharey=ax.child_axes[0] if place else None))
        curve = tables.effect(view, column)[importances.name - 1]
        if is_numeric_dtype(curve.index):
            panel.plot(curve, ".-", ms=3)
        else:
            panel.bar(range(len(curve)), curve)
            panel.set_xticks(range(len(curve)), [short(level, 10) for level in curve.index], parse_math=False)
        panel.axhline(0, color="0.8", linewidth=0.8, zorder=0)
        panel.tick_params(labelsize="x-small", labelleft=not position)
        panel.set_xlabel(
            f"{short(importances.index[column], 24)}\nimportance {importances.iloc[column]:.2f}", size="small"
        )
        panel.set_ylabel("" if position else "effect on the score", size="small")
    return ax
