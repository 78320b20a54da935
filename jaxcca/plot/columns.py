"""Plots of the columns that make up the components."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from jaxcca._core.blocks import dense
from jaxcca._core.errors import InputError, optional, require_choice, require_count
from jaxcca.data.inputs import Views
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import features_of, read_given
from jaxcca.plot.axes import N_COLOURS, axes, legend, require, short
from jaxcca.stats.covariances import standardizer
from jaxcca.stats.whitening import residuals

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Bbox

_MOST_ROWS = 2000  # of a heat map. More would be narrower than a pixel, and slow to cluster
_SMALL_VIEW = 5  # columns. Such a view is likely one of labels, whose names matter most


def loadings(
    fitted: Fitted,
    *,
    component: int = 1,
    top: int = 8,
    intervals: Sequence[pd.DataFrame] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the largest loadings of each view on one component. A sparse model shows only the columns that it selects.

    Args:
        fitted: A linear or deep model of tables.
        component: From 1.
        top: How many columns of each view.
        intervals: The `loadings` of `inference.bootstrap`, to draw as lines.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    values = {name: table[component] for name, table in _largest_loadings(fitted, [component]).items()}
    names = [schema.names for schema in fitted.schemas.views]
    ends = [table.xs(component, level=1)[["low", "high"]].to_numpy() for table in intervals or ()]
    ax = _bars(values, names, ends, top, ax)
    ax.set(xlabel="loading", xlim=(-1, 1), xticks=[-1, -0.5, 0, 0.5, 1], title=f"Component {component}")
    return ax


def stability(shares: Sequence[pd.DataFrame], *, component: int = 1, top: int = 15, ax: "Axes | None" = None) -> "Axes":
    """Draw the columns that are selected most often.

    Args:
        shares: From `inference.stability`.
        component: From 1.
        top: How many columns of each view. A view that keeps all its columns is left out.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require(shares, list, "inference.stability")
    require_choice("component", component, shares[0].columns)
    shown = [table for table in shares if table[component].min() < 1]
    if not shown:
        shown = list(shares)
    values = {table.index.name: table[component].reset_index(drop=True) for table in shown}
    ax = _bars(values, [table.index for table in shown], [], top, ax)
    ax.set(xlabel="share of half-samples that select it", xlim=(0, 1), title=f"Component {component}")
    return ax


def _bars(
    values: dict[str, pd.Series],
    names: Sequence[Sequence[str]],
    ends: Sequence[np.ndarray],
    top: int,
    ax: "Axes | None",
) -> "Axes":
    """Draw a bar for each of the `top` largest values of each view.

    Args:
        values: By the view's name. Each is indexed by the positions of the view's columns.
        names: The names of all the columns of each view.
        ends: For each view, columns × the two ends of an interval. If it is empty, none are drawn.
        top: How many columns of each view.
        ax: The axes to draw on, if there are any yet.
    """
    require_count("top", top)
    n_bars = sum(min(top, len(view_values)) for view_values in values.values())
    ax = axes(ax, (6.4, max(4.8, 1 + n_bars / 6)))
    ticks: list[str] = []
    handles = {}
    for view, (view_name, view_values) in enumerate(values.items()):
        largest = np.argsort(-view_values.abs().to_numpy(), kind="stable")[:top]
        shown = view_values.iloc[largest].sort_values(ascending=False, kind="stable")
        label = short(view_name, 24)
        if len(view_values) > top:
            label += f", top {top} of {len(view_values):,}"
        places = range(len(ticks), len(ticks) + len(shown))
        handles[label] = ax.barh(places, shown)
        if ends:
            low, high = ends[view][shown.index].T
            ax.hlines(places, low, high, color="0.15", linewidth=1)
        ticks += [short(names[view][column]) for column in shown.index]
    ax.set_yticks(range(len(ticks)), ticks, size="small", parse_math=False)
    ax.set_ylim(len(ticks) - 0.3, -0.7)
    ax.axvline(0, color="0.3", linewidth=0.8)
    legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def circle(fitted: Fitted, *, components: Sequence[int] = (1, 2), top: int = 50, ax: "Axes | None" = None) -> "Axes":
    """Draw the correlation circle: each column's loadings on two components. Names are drawn where there is room.

    Args:
        fitted: A linear or deep model of tables. A sparse one shows the columns that it selects.
        components: Two of them, from 1.
        top: At most this many columns of each view, those furthest from the centre.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    if np.shape(components) != (2,):
        raise InputError(f"components={components} is not a pair; give two, as in (1, 2)")
    tables = {name: table.head(top) for name, table in _largest_loadings(fitted, components).items()}
    ax = axes(ax, (7.6, 6.4), xlim=(-1.2, 1.2), ylim=(-1.1, 1.1), aspect=1)
    ax.set(xlabel=f"loading on component {components[0]}", ylabel=f"loading on component {components[1]}")
    angles = np.linspace(0, 2 * np.pi, 200)
    for radius in (0.5, 1):
        ax.plot(radius * np.cos(angles), radius * np.sin(angles), color="0.75", linewidth=0.8)
    ax.plot([-1, 1, np.nan, 0, 0], [0, 0, np.nan, -1, 1], color="0.85", linewidth=0.8)  # the two axes
    handles = {}
    for view, (name, table) in enumerate(tables.items()):
        x, y = table.to_numpy().T
        handles[name] = ax.scatter(x, y, s=14, color=f"C{view}", zorder=3)
    legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1))
    _name_points(ax, list(tables.values()), [schema.names for schema in fitted.schemas.views])
    return ax


def _name_points(ax: "Axes", tables: Sequence[pd.DataFrame], names: Sequence[Sequence[str]]) -> None:
    """Write each column's name above its point, unless it would cover a name that is there already."""
    ax.figure.figure.draw_without_rendering()  # the names' extents are not known until the layout is
    # Small views come first. The others take turns by rank, so that each has its leading columns named.
    turns = [(len(table) > _SMALL_VIEW, rank, view) for view, table in enumerate(tables) for rank in range(len(table))]
    taken: list[Bbox] = []
    for _, rank, view in sorted(turns):
        x, y = tables[view].iloc[rank]
        name = short(names[view][tables[view].index[rank]], 24)
        text = ax.annotate(name, (x, y), (0, 4), textcoords="offset points", ha="center", zorder=4)
        text.set(color=f"C{view}", size="x-small", parse_math=False, in_layout=False)
        box = text.get_window_extent()
        if box.count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)


def heatmap(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    components: Sequence[int] | None = None,
    top: int = 20,
    groups: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the standardised values of the selected columns, with the rows and columns clustered by Ward's method.

    Args:
        fitted: A linear or deep model of tables. Unless it is sparse, the columns shown have the largest loadings.
        views: The rows to draw; at most 2,000 are. A dict may leave out views.
        given: Their Z, to remove its part.
        components: Whose columns to show, from 1. By default the first two.
        top: At most this many columns of each view.
        groups: A label for each row, for a strip of colour. By default, any view of labels.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require(fitted, Fitted)
    if not components:
        components = range(1, min(2, len(fitted.correlations)) + 1)
    largest = _largest_loadings(fitted, components)
    inputs = fitted.schemas.matched(views, Z=given, groups=groups)
    groups = inputs.get("groups")
    by_view = {}
    for view, (name, view_loadings) in enumerate(largest.items()):
        if view not in inputs:
            continue
        if not fitted.schemas.views[view].is_labels:
            columns = view_loadings.index[:top].to_numpy()
            by_view[name] = _standardized_columns(fitted, view, inputs[view], inputs.get("Z"), columns)
        elif groups is None:
            groups = inputs[view]
    table = pd.concat(by_view, axis=1) if by_view else pd.DataFrame()
    if min(table.shape) < 2:
        raise InputError("a heat map needs at least two rows and two columns of numbers; pass more")
    table = table.sample(min(len(table), _MOST_ROWS), random_state=0)

    # The rows of the table go across the picture, and its columns go down.
    ax = axes(ax, (9, max(4.8, 1.5 + table.shape[1] / 7.5)))
    across = _dendrogram(ax.inset_axes((0, 1.04, 1, 0.08)), table.to_numpy(), "top")
    down = _dendrogram(ax.inset_axes((-0.12, 0, 0.09, 1)), table.to_numpy().T, "left")
    table = table.iloc[across, down]
    image = ax.imshow(table.T, "RdBu_r", vmin=-3, vmax=3, aspect="auto", interpolation="nearest")
    ax.set(xticks=[], xlabel=f"{len(table):,} rows", frame_on=False)
    ax.set_yticks(range(len(down)), [short(name, 24) for _, name in table.columns], size="x-small", parse_math=False)
    ax.tick_params(left=False, labelleft=False, labelright=True)
    ax.figure.colorbar(image, ax=ax, label="standard deviations", shrink=0.4, anchor=(0, 0), panchor=False)

    view_names = pd.Categorical(table.columns.get_level_values(0), list(by_view))
    handles = _strip(ax.inset_axes((-0.025, 0, 0.02, 1)), view_names, (-1, 1), first_colour=0)
    if groups is not None:
        row_labels = np.ravel(groups)[table.index]
        handles |= _strip(ax.inset_axes((0, 1.008, 1, 0.025)), row_labels, (1, -1), first_colour=len(handles))
    legend(ax, handles, loc="upper center", bbox_to_anchor=(0.5, -0.04), ncols=6)
    return ax


def _standardized_columns(fitted: Fitted, view: int, rows: Any, given: Any, columns: np.ndarray) -> pd.DataFrame:
    """Return some columns of a view with their names, standardised once the part that any Z explains is removed."""
    schema = fitted.schemas.views[view]
    rows, given, _ = fitted.schemas.as_rows(rows, view, given)
    x = np.asarray(dense(schema.read(rows)[:, columns]), float)
    if given is not None:
        z, new_levels = read_given(fitted, given)
        x = residuals(x - x.mean(0), np.column_stack([features_of(fitted, z), *new_levels.T]))
    return pd.DataFrame(standardizer(x)(x), columns=np.take(schema.names, columns))


def _strip(ax: "Axes", labels: Any, shape: tuple[int, int], first_colour: int) -> dict[Any, Any]:
    """Fill the axes with a colour for each label, as a column or a row of this shape. Return a legend's handles."""
    codes, levels = pd.factorize(labels, sort=True, use_na_sentinel=False)
    colours = [f"C{first_colour + code}" for code in range(len(levels))]
    pixels = optional("matplotlib.colors", "plot").to_rgba_array(colours)[codes]
    ax.imshow(pixels.reshape(*shape, 4), aspect="auto", interpolation="nearest")
    ax.set_axis_off()
    patch = optional("matplotlib.patches", "plot").Patch
    return {level: patch(color=colours[code]) for code, level in enumerate(levels[:N_COLOURS])}


def _dendrogram(ax: "Axes", points: np.ndarray, side: Literal["top", "left"]) -> list[int]:
    """Draw Ward's tree of the points on one side of a picture. Return their order, from the left or from the top."""
    tree = hierarchy.linkage(points, "ward")
    drawn = hierarchy.dendrogram(tree, ax=ax, orientation=side, no_labels=True, link_color_func=lambda _: "0.4")
    ax.collections[0].set_linewidth(0.6)
    ax.set_axis_off()
    return drawn["leaves"] if side == "top" else drawn["leaves"][::-1]


def _largest_loadings(fitted: Fitted, components: Sequence[int]) -> dict[str, pd.DataFrame]:
    """Return each view's loadings on these components, the largest first, without any column that they do not select.

    The index holds the columns' positions, since their names may repeat.
    """
    require(fitted, Fitted)
    summary = fitted.summary()
    for component in components:
        require_choice("component", component, summary.correlations.index)
    selected = fitted.diagnostics.structure.selected
    tables = {}
    for view, name in enumerate(summary.views):
        table = summary.loadings(view)[list(components)].reset_index(drop=True)
        if selected:
            is_selected = np.asarray(selected[view])[:, np.subtract(components, 1)].any(1)
            table = table[is_selected]
        squares = np.square(table).sum(axis=1).to_numpy()
        tables[name] = table.iloc[np.argsort(-squares, kind="stable")]
    return tables
