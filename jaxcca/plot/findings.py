"""Plots of the components: their tests, their tuning and their scores."""

import contextlib
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from jaxcca._core.errors import InputError, require_choice
from jaxcca.data.inputs import Views
from jaxcca.fitting.result import Fitted
from jaxcca.inference import Permutations
from jaxcca.inference.validation import ERROR, best_row
from jaxcca.plot.axes import axes, legend, require, scatter, short

_MOST_POINTS = 5000


def correlations(test: Permutations | Fitted, ax: Any = None) -> Any:
    """Each held-out correlation with its 95% interval, beside that of the training rows.

    A test adds its p-value, and what the training correlation would need to pass at 5%. A component also needs every
    earlier one to pass.

    Args:
        test: From `inference.permutation_test`, or a fitted model.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    if isinstance(test, Fitted):
        fitted, table, needed = test, test.summary().correlations.to_frame("correlation"), None
    else:
        require(test, Permutations, "inference.permutation_test or fit")
        fitted, table, needed = cast(Fitted, test.fitted), test.table, test.needed
    training, handles = table["correlation"], {}
    ax = axes(ax, xlabel="component", ylabel="correlation", ylim=(0, 1.1), xlim=(0.5, len(training) + 0.5))
    with contextlib.suppress(InputError):
        if fitted:
            rho, low, high = fitted.summary().held_out_interval[: len(training)].to_numpy().T
            reach = np.nan_to_num([rho - low, high - rho]).clip(0)
            handles["held out, with its 95% interval"] = ax.errorbar(
                training.index - 0.12, rho, reach, fmt="o", capsize=3
            )
            ax.set_ylim(min(0, np.nanmin(low) - 0.05), 1.1)
    (handles["training rows"],) = ax.plot(training.index + 0.12, training, "o", color="0.4", mfc="w")
    if needed is not None:
        handles["training rows, by chance"] = ax.bar(training.index + 0.12, needed, 0.2, color="0.88")
    for component, rho, p in table.head(10).itertuples() if "p" in table else ():
        text, weight = f"{'p = ' * (len(training) < 8)}{p:.2g}", "bold" if p <= 0.05 else "normal"
        ax.annotate(
            text, (component + 0.12, rho), (0, 7), textcoords="offset points", ha="center", size="small", weight=weight
        )
    ax.locator_params(axis="x", integer=True, min_n_ticks=1)
    legend(ax, handles, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax


def tuning(table: pd.DataFrame, ax: Any = None) -> Any:
    """The first held-out correlations or the error under each setting, with 95% intervals, and the chosen one.

    Args:
        table: From `inference.tune` or `inference.choose_ridge`.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require(table, pd.DataFrame, "inference.tune, which is the second of the two")
    ax = axes(
        ax,
        xlabel=", ".join(map(str, table.index.names)),
        ylabel=f"held-out {ERROR if ERROR in table else 'correlation'}",
    )
    reach, handles = np.array(table.attrs.get("reach", [])), {}
    reach = reach if reach.shape == table.shape else np.zeros(table.shape)
    for j, (name, values) in enumerate(table.iloc[:, :5].items()):
        reaches = [reach[:, j].clip(max=values + (name != ERROR)), reach[:, j].clip(max=1 - values)]
        line = ax.errorbar(np.arange(len(table)) + 0.04 * j, values, reaches, fmt="o-", ms=4, elinewidth=0.8, capsize=2)
        handles[name if name == ERROR else f"component {name}"] = line
    handles["chosen"] = ax.axvline(best_row(table), color="0.6", linestyle=":", zorder=0)
    labels, step = list(map(short, table.index.tolist())), -(-len(table) // 30)
    slant = {"rotation": 45, "ha": "right"} if sum(map(len, labels)) > 50 else {}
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
    ax: Any = None,
) -> Any:
    """One view's score against another's.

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
    require(fitted, Fitted)
    require_choice("component", component, range(1, len(fitted.correlations) + 1))
    inputs, numbers = fitted.schemas.matched(views, Z=given, groups=groups), list(map(fitted.schemas.number, pair))
    fitted.schemas.matched(views, numbers)
    labels = (inputs[view] for view, schema in enumerate(fitted.schemas.views) if schema.is_labels and view in inputs)
    groups = inputs["groups"] if "groups" in inputs else next(labels, None)
    f, g = (fitted.transform(inputs[i], i, inputs.get("Z"))[:, component - 1] for i in numbers)
    x, y = (f"score of {short(fitted.summary().views[fitted.schemas.number(view)])}" for view in pair)
    title = f"r = {np.corrcoef(f, g)[0, 1]:.2f} on these rows"
    with contextlib.suppress(InputError):
        rho, low, high = fitted.summary().held_out_interval.loc[component]
        title = f"held-out r = {rho:.2f} ({low:.2f} to {high:.2f}){' over all pairs' * (fitted.n_views > 2)}\n{title}"
    ax = axes(ax, xlabel=x, ylabel=y, title=f"Component {component}: {title}")
    codes, kinds = pd.factorize(np.ravel(0 * f if groups is None else groups), sort=True, use_na_sentinel=False)
    shown = np.random.default_rng(0).permutation(len(f))[:_MOST_POINTS]  # in no order, so that no colour is on top
    colours = np.array([f"C{i % 10}" for i in range(len(kinds))])
    scatter(ax, f[shown], g[shown], len(f), s=np.clip(2000 / len(f), 5, 36), alpha=0.75, c=colours[codes[shown]])
    if groups is not None and len(kinds) <= 10:
        handles = {kind: ax.plot([], [], "o", color=colour)[0] for kind, colour in zip(kinds, colours, strict=True)}
        legend(ax, handles, ncols=1 + len(kinds) // 6, title=short(getattr(groups, "name", None) or ""))
    return ax


def leak(fitted: Fitted, views: Views, given: Any, *, component: int = 1, column: Any = None, ax: Any = None) -> Any:
    """Each view's score, taken without Z, against a column of Z. Their means are level if nothing leaks.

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
    require(fitted, Fitted)
    require_choice("component", component, range(1, len(fitted.correlations) + 1))
    x, y, z = fitted.schemas.matched(views, (0, 1), Z=given).values()
    z = pd.DataFrame(z).reset_index(drop=True)
    found = pd.DataFrame(
        {view: fitted.transform(rows, view, raw=True)[:, component - 1] for view, rows in enumerate((x, y))}
    )
    bins = [_bins(z.iloc[:, j]) for j in range(z.shape[1])]
    if column is None:
        column = int(np.argmin([found.sub(found.groupby(own).transform("mean")).var().sum() for own in bins]))
    else:
        require_choice("column", column, [*z.columns, *range(z.shape[1])])
        column = list(z.columns).index(column) if column in z.columns else column

    values, ax = z.iloc[:, column], axes(ax, ylabel="score", title=f"Component {component}")
    places, handles = values if is_numeric_dtype(values) else bins[column], {}
    for view, own in found.items():
        scatter(
            ax, places, own, len(own), s=np.clip(2000 / len(own), 3, 20), alpha=0.25, color=f"C{view}", linewidths=0
        )
        means = (part.groupby(bins[column]).mean() for part in (places, own))
        style = "o-" if places is values else "o"
        (handles[fitted.summary().views[view]],) = ax.plot(*means, style, color=f"C{view}", mec="white")
    if places is not values:
        labels = values.groupby(places).first()
        ax.set_xticks(labels.index, list(map(str, labels)), rotation=90 * (len(labels) > 8), parse_math=False)
    name = z.columns[column]
    ax.set_xlabel(name if isinstance(name, str) else f"column {name} of Z")
    legend(ax, handles)
    return ax


def _bins(values: pd.Series) -> pd.Series:
    """A number for each label, or for each twelfth of the values."""
    if is_numeric_dtype(values) and values.nunique() > 12:
        return pd.qcut(values, 12, labels=False, duplicates="drop")
    return pd.Series(pd.factorize(values, sort=True)[0])
