"""Plots of the columns that make up the components."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from jaxcca._core.errors import InputError, optional, require_choice, require_count
from jaxcca.data.inputs import Views
from jaxcca.fitting.result import Fitted
from jaxcca.fitting.scoring import features_of, read_given
from jaxcca.plot.axes import axes, legend, require, short
from jaxcca.stats.affine import dense
from jaxcca.stats.sums import standardizer
from jaxcca.stats.whitening import residuals

_MOST_ROWS = 2000  # of a heat map


def loadings(
    fitted: Fitted, *, component: int = 1, top: int = 8, intervals: Sequence[pd.DataFrame] | None = None, ax: Any = None
) -> Any:
    """The largest loadings of each view on one component; for a sparse model, among the columns that it selects.

    Args:
        fitted: A linear or deep model of tables.
        component: From 1.
        top: How many columns of each view.
        intervals: The `loadings` of `inference.bootstrap`, to draw as lines.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    leading = _leading(fitted, [component], by_position=True)
    values = {name: table[component] for name, table in leading.items()}
    names = [schema.names for schema in fitted.schemas.views]
    spans = intervals and [table.xs(component, level=1)[["low", "high"]].to_numpy() for table in intervals]
    return _bars(
        values,
        names,
        spans,
        top,
        ax,
        xlabel="loading",
        xlim=(-1, 1),
        xticks=np.arange(-2, 3) / 2,
        title=f"Component {component}",
    )


def stability(shares: Sequence[pd.DataFrame], *, component: int = 1, top: int = 15, ax: Any = None) -> Any:
    """The columns that are selected most often.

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
    shown = [own for own in shares if own[component].min() < 1] or shares
    values = {table.index.name: table[component].reset_index(drop=True) for table in shown}
    return _bars(
        values,
        [table.index for table in shown],
        None,
        top,
        ax,
        xlabel="share of half-samples that select it",
        xlim=(0, 1),
        title=f"Component {component}",
    )


def _bars(values: dict[str, pd.Series], columns: Sequence[Any], spans: Any, top: int, ax: Any, **labels: Any) -> Any:
    """Each view's `values` are indexed by position among its `columns`, and its `spans` have their intervals."""
    require_count("top", top)
    count = sum(min(top, len(own)) for own in values.values())
    ax, names, handles = axes(ax, (6.4, max(4.8, 1 + count / 6)), **labels), list[str](), {}
    for i, (view, column) in enumerate(values.items()):
        shown = column.iloc[np.argsort(-column.abs().to_numpy(), kind="stable")[:top]]
        label = short(view, 24) + f", top {top} of {len(column):,}" * (len(column) > top)
        shown = shown.sort_values(ascending=False, kind="stable")
        handles[label] = ax.barh(places := range(len(names), len(names) + len(shown)), shown)
        if spans:
            ax.hlines(places, *spans[i][shown.index].T, color="0.15", linewidth=1)
        names += (short(columns[i][j]) for j in shown.index)
    ax.set_yticks(range(len(names)), names, size="small", parse_math=False)
    ax.set_ylim(len(names) - 0.3, -0.7)
    ax.axvline(0, color="0.3", linewidth=0.8)
    legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def circle(fitted: Fitted, *, components: Sequence[int] = (1, 2), top: int = 50, ax: Any = None) -> Any:
    """The correlation circle: each column's loadings on two components. Names are drawn where there is room.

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
    found = {name: own.head(top) for name, own in _leading(fitted, components).items()}
    names = {f"{axis}label": f"loading on component {k}" for axis, k in zip("xy", components, strict=True)}
    ax = axes(ax, (7.6, 6.4), xlim=(-1.2, 1.2), ylim=(-1.1, 1.1), aspect=1, **names)
    turn = np.linspace(0, 2 * np.pi, 200)
    for radius in (0.5, 1):
        ax.plot(radius * np.cos(turn), radius * np.sin(turn), color="0.75", linewidth=0.8)
    ax.plot([-1, 1, np.nan, 0, 0], [0, 0, np.nan, -1, 1], color="0.85", linewidth=0.8)
    handles = {
        name: ax.scatter(*own.to_numpy().T, s=14, color=f"C{i}", zorder=3)
        for i, (name, own) in enumerate(found.items())
    }
    legend(ax, handles, loc="upper left", bbox_to_anchor=(1, 1))
    ax.figure.draw_without_rendering()
    taken: list[Any] = []
    # Small views, such as labels, come first. The others take turns, so that each has its leading columns named.
    each = [
        (rank, len(own), i, *row) for i, own in enumerate(found.values()) for rank, row in enumerate(own.itertuples())
    ]
    for _, _, i, name, x, y in sorted(each, key=lambda row: (row[1] > 5, row[0])):
        style = {"color": f"C{i}", "size": "x-small", "ha": "center", "parse_math": False, "in_layout": False}
        text = ax.annotate(short(name, 24), (x, y), (0, 4), textcoords="offset points", zorder=4, **style)
        if (box := text.get_window_extent()).count_overlaps(taken):
            text.remove()
        else:
            taken.append(box)
    return ax


def heatmap(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    components: Sequence[int] | None = None,
    top: int = 20,
    groups: Any = None,
    ax: Any = None,
) -> Any:
    """The standardised values of the selected columns, with the rows and the columns clustered by Ward's method.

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
    components = components or range(1, min(2, len(fitted.correlations)) + 1)
    leading = _leading(fitted, components, by_position=True).items()
    inputs, columns = fitted.schemas.matched(views, Z=given, groups=groups), {}
    groups = inputs.get("groups")
    for view, (title, own) in enumerate(leading):
        if view in inputs and (schema := fitted.schemas.views[view]).is_labels:
            groups = inputs[view] if groups is None else groups
        elif view in inputs:
            x, z, _ = fitted.schemas.as_rows(inputs[view], view, inputs.get("Z"))
            x = np.asarray(dense(schema.read(x)[:, own.index[:top].to_numpy()]), float)
            if z is not None:
                z, new = read_given(fitted, z)
                x = residuals(x - x.mean(0), np.column_stack([features_of(fitted, z), *new.T]))
            columns[title] = pd.DataFrame(standardizer(x)(x), columns=np.take(schema.names, own.index[:top]))
    if not columns or min((table := pd.concat(columns, axis=1)).shape) < 2:
        raise InputError("a heat map needs at least two rows and two columns of numbers; pass more")
    table = table.sample(min(len(table), _MOST_ROWS), random_state=0)

    ax, colours = axes(ax, (9, max(4.8, 1.5 + table.shape[1] / 7.5))), optional("matplotlib.colors", "plot")
    across = _dendrogram(ax.inset_axes((0, 1.04, 1, 0.08)), table.to_numpy(), "top")
    down = _dendrogram(ax.inset_axes((-0.12, 0, 0.09, 1)), table.to_numpy().T, "left")
    image = ax.imshow(table.iloc[across, down].T, "RdBu_r", vmin=-3, vmax=3, aspect="auto", interpolation="nearest")
    ax.set(xticks=[], xlabel=f"{len(table):,} rows", frame_on=False)
    ax.set_yticks(range(len(down)), [short(table.columns[j][1], 24) for j in down], size="x-small", parse_math=False)
    ax.tick_params(left=False, labelleft=False, labelright=True)
    ax.figure.colorbar(image, ax=ax, label="standard deviations", shrink=0.4, anchor=(0, 0), panchor=False)
    owners = pd.Categorical(table.columns.get_level_values(0)[down], list(columns))
    strips: list[Any] = [((-0.025, 0, 0.02, 1), owners, (-1, 1))]
    if groups is not None:
        strips.append(((0, 1.008, 1, 0.025), np.ravel(groups)[table.index[across]], (1, -1)))
    handles: dict[Any, Any] = {}
    for place, labels, shape in strips:
        codes, kinds = pd.factorize(labels, sort=True, use_na_sentinel=False)
        palette = [f"C{len(handles) + i}" for i in range(len(kinds))]
        strip = ax.inset_axes(place)
        strip.imshow(colours.to_rgba_array(palette)[codes].reshape(*shape, 4), aspect="auto", interpolation="nearest")
        strip.set_axis_off()
        handles |= {kind: ax.fill([], [], color=own)[0] for kind, own in zip(kinds[:10], palette, strict=False)}
    legend(ax, handles, loc="upper center", bbox_to_anchor=(0.5, -0.04), ncols=6)
    return ax


def _dendrogram(ax: Any, points: np.ndarray, side: str) -> list[int]:
    tree = hierarchy.linkage(points, "ward")
    drawn = hierarchy.dendrogram(tree, ax=ax, orientation=side, no_labels=True, link_color_func=lambda _: "0.4")
    ax.collections[0].set_linewidth(0.6)
    ax.set_axis_off()
    return drawn["leaves"] if side == "top" else drawn["leaves"][::-1]


def _leading(fitted: Fitted, components: Sequence[int], by_position: bool = False) -> dict[str, pd.DataFrame]:
    """Each view's loadings on these components, the largest first, less any columns that they do not select."""
    require(fitted, Fitted)
    summary, found = fitted.summary(), {}
    for component in components:
        require_choice("component", component, summary.correlations.index)
    for view, name in enumerate(summary.views):
        table = summary.loadings(view)[list(components)]
        table = table.reset_index(drop=True) if by_position else table
        if selected := fitted.diagnostics.structure.selected:
            table = table[np.asarray(selected[view])[:, np.subtract(components, 1)].any(1)]
        found[name] = table.iloc[np.argsort(-np.square(table).sum(axis=1).to_numpy(), kind="stable")]
    return found
