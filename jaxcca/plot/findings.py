"""Plots of the components: their tests, their tuning, their scores and their leaks."""

import contextlib
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jaxcca._core.errors import InputError, require_choice
from jaxcca.data.inputs import Views
from jaxcca.fitting.result import Fitted
from jaxcca.inference import Permutations
from jaxcca.inference.validation import ERROR, best_row
from jaxcca.plot.axes import N_COLOURS, axes, legend, require, require_component, scatter, short

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# These keep a plot readable.
_MOST_POINTS = 5000
_MOST_P_VALUES = 10
_MOST_TUNED = 5  # components
_MOST_TICKS = 30
_BINS = 12  # of a column of Z

_SHIFT = 0.12  # the held-out figures are this far left of their component's number, and the training ones right
_LEVEL = 0.05  # of the tests


def correlations(test: Permutations | Fitted, ax: "Axes | None" = None) -> "Axes":
    """Draw each held-out correlation with its 95% interval, beside that of the training rows.

    A test adds its p-value, and what the training correlation would need to pass at 5%. A component also needs every
    earlier one to pass.

    Args:
        test: From `inference.permutation_test`, or a fitted model.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    fitted: Fitted | None
    if isinstance(test, Fitted):
        fitted = test
        training = test.summary().correlations
    else:
        require(test, Permutations, "inference.permutation_test or fit")
        fitted = test.fitted
        training = test.table["correlation"]
    ax = axes(ax, xlabel="component", ylabel="correlation", ylim=(0, 1.1), xlim=(0.5, len(training) + 0.5))
    handles: dict[str, Any] = {}
    if fitted is not None:
        with contextlib.suppress(InputError):  # the model may have no held-out figures
            held_out, low, high = fitted.summary().held_out_interval[: len(training)].to_numpy().T
            reach = np.nan_to_num([held_out - low, high - held_out]).clip(0)
            bars = ax.errorbar(training.index - _SHIFT, held_out, reach, fmt="o", capsize=3)
            handles["held out, with its 95% interval"] = bars
            ax.set_ylim(min(0, np.nanmin(low) - 0.05), 1.1)
    handles["training rows"] = ax.plot(training.index + _SHIFT, training, "o", color="0.4", mfc="w")[0]
    if isinstance(test, Permutations):
        if test.needed is not None:
            handles["training rows, by chance"] = ax.bar(training.index + _SHIFT, test.needed, 0.2, color="0.88")
        _write_p_values(ax, test.table)
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    legend(ax, handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def _write_p_values(ax: "Axes", table: pd.DataFrame) -> None:
    """Write each leading component's p-value above its training correlation, in bold if it passes."""
    prefix = "p = " if len(table) < 8 else ""  # among more components there is no room for it
    for component, correlation, p in table.head(_MOST_P_VALUES).itertuples():
        text = ax.annotate(f"{prefix}{p:.2g}", (component + _SHIFT, correlation), (0, 7), textcoords="offset points")
        text.set(ha="center", size="small", weight="bold" if p <= _LEVEL else "normal")


def tuning(table: pd.DataFrame, ax: "Axes | None" = None) -> "Axes":
    """Draw the first held-out correlations or the error under each setting, with 95% intervals, and the chosen one.

    Args:
        table: From `inference.tune` or `inference.choose_ridge`.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require(table, pd.DataFrame, "inference.tune, which is the second of the two")
    measure = ERROR if ERROR in table else "correlation"
    ax = axes(ax, xlabel=", ".join(map(str, table.index.names)), ylabel=f"held-out {measure}")
    reach = np.array(table.attrs.get("reach", []))  # of each interval, to either side
    if reach.shape != table.shape:  # the user has cut the table down
        reach = np.zeros(table.shape)
    handles: dict[str, Any] = {}
    for column, (name, values) in enumerate(table.iloc[:, :_MOST_TUNED].items()):
        least = 0 if name == ERROR else -1
        below = np.minimum(reach[:, column], values - least)
        above = np.minimum(reach[:, column], 1 - values)
        places = np.arange(len(table)) + 0.04 * column  # so that the intervals do not hide each other
        label = name if name == ERROR else f"component {name}"
        handles[label] = ax.errorbar(places, values, [below, above], fmt="o-", ms=4, elinewidth=0.8, capsize=2)
    handles["chosen"] = ax.axvline(best_row(table), color="0.6", linestyle=":", zorder=0)

    labels = [short(setting) for setting in table.index.tolist()]
    step = math.ceil(len(table) / _MOST_TICKS)
    is_crowded = sum(map(len, labels)) > 50
    slant: dict[str, Any] = {"rotation": 45, "ha": "right"} if is_crowded else {}
    ax.set_xticks(range(0, len(table), step), labels[::step], size="small", parse_math=False, **slant)
    legend(ax, handles)
    return ax


def scores(
    fitted: Fitted,
    views: Views,
    given: Any = None,
    *,
    component: int = 1,
    groups: Any = None,
    pair: Sequence[int | str] = (0, 1),
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw one view's score against another's.

    Args:
        fitted: Any fitted model.
        views: The rows to draw; at most 5,000 are.
        given: Their Z, as in `transform`.
        component: From 1.
        groups: A label for each row, which colours it. By default, any view of labels.
        pair: The two views, by number or name.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require_component(fitted, component)
    schemas = fitted.schemas
    inputs = schemas.matched(views, Z=given, groups=groups)
    numbers = [schemas.number(view) for view in pair]
    schemas.matched(views, numbers)  # it raises if either view is missing
    label_views = (inputs[view] for view, schema in enumerate(schemas.views) if schema.is_labels and view in inputs)
    groups = inputs.get("groups", next(label_views, None))
    f, g = (fitted.transform(inputs[view], view, inputs.get("Z"))[:, component - 1] for view in numbers)

    summary = fitted.summary()
    title = f"r = {np.corrcoef(f, g)[0, 1]:.2f} on these rows"
    with contextlib.suppress(InputError):  # the model may have no held-out figures
        held_out, low, high = summary.held_out_interval.loc[component]
        scope = " over all pairs" if fitted.n_views > 2 else ""
        title = f"held-out r = {held_out:.2f} ({low:.2f} to {high:.2f}){scope}\n{title}"
    xlabel, ylabel = (f"score of {short(summary.views[view])}" for view in numbers)
    ax = axes(ax, xlabel=xlabel, ylabel=ylabel, title=f"Component {component}: {title}")

    labels = np.zeros(len(f)) if groups is None else np.ravel(groups)
    codes, levels = pd.factorize(labels, sort=True, use_na_sentinel=False)
    colours = np.array([f"C{code % N_COLOURS}" for code in range(len(levels))])
    shown = np.random.default_rng(0).permutation(len(f))[:_MOST_POINTS]  # in no order, so that no colour is on top
    scatter(ax, f[shown], g[shown], len(f), areas=(5, 36), alpha=0.75, c=colours[codes[shown]])
    if groups is not None and len(levels) <= N_COLOURS:
        handles = {level: ax.plot([], [], "o", color=colours[code])[0] for code, level in enumerate(levels)}
        legend(ax, handles, ncols=1 + len(levels) // 6, title=short(getattr(groups, "name", None) or ""))
    return ax


def leak(
    fitted: Fitted, views: Views, given: Any, *, component: int = 1, column: Any = None, ax: "Axes | None" = None
) -> "Axes":
    """Draw each view's score, taken without Z, against a column of Z. Their means are level if nothing leaks.

    Args:
        fitted: Any fitted model.
        views: The rows to draw, best if the model has not seen them.
        given: Their Z, as a table or an array.
        component: From 1.
        column: Its name, or its position from 0. By default the one along which the means vary most.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require_component(fitted, component)
    x, y, z = fitted.schemas.matched(views, (0, 1), Z=given).values()
    z = pd.DataFrame(z).reset_index(drop=True)
    raw_scores = pd.DataFrame(
        {view: fitted.transform(rows, view, raw=True)[:, component - 1] for view, rows in enumerate((x, y))}
    )
    position = _leakiest(z, raw_scores) if column is None else _position(z, column)
    values = z.iloc[:, position]
    bins = _bins(values)
    is_numeric = is_numeric_dtype(values)
    places = values if is_numeric else bins

    name = z.columns[position]
    xlabel = name if isinstance(name, str) else f"column {name} of Z"
    ax = axes(ax, xlabel=xlabel, ylabel="score", title=f"Component {component}")
    handles = {}
    for view, score in raw_scores.items():
        scatter(ax, places, score, len(score), areas=(3, 20), alpha=0.25, color=f"C{view}", linewidths=0)
        centres = places.groupby(bins).mean()
        means = score.groupby(bins).mean()
        (line,) = ax.plot(centres, means, "o-" if is_numeric else "o", color=f"C{view}", mec="white")
        handles[fitted.summary().views[view]] = line
    if not is_numeric:
        levels = values.groupby(bins).first()
        rotation = 90 if len(levels) > 8 else 0
        ax.set_xticks(levels.index, list(map(str, levels)), rotation=rotation, parse_math=False)
    legend(ax, handles)
    return ax


def _position(z: pd.DataFrame, column: Any) -> int:
    """Return the position of a column that is given by its name, or else by its position."""
    require_choice("column", column, [*z.columns, *range(z.shape[1])])
    return list(z.columns).index(column) if column in z.columns else column


def _leakiest(z: pd.DataFrame, scores: pd.DataFrame) -> int:
    """Return the position of the column of Z within whose bins the scores vary least."""
    variances = []
    for _, values in z.items():
        bin_means = scores.groupby(_bins(values)).transform("mean")
        variances.append((scores - bin_means).var().sum())
    return int(np.argmin(variances))


def _bins(values: pd.Series) -> pd.Series:
    """Number the rows by their label, or by bins of equal size if there are many different numbers."""
    if is_numeric_dtype(values) and values.nunique() > _BINS:
        return pd.qcut(values, _BINS, labels=False, duplicates="drop")
    return pd.Series(pd.factorize(values, sort=True)[0])
