"""Plots of training, of a sweep and of the decoder."""

from typing import TYPE_CHECKING

import numpy as np

from jaxcca._core.errors import InputError, require_choice
from jaxcca.decode import Trace
from jaxcca.fitting.result import Fitted
from jaxcca.plot.axes import axes, legend, require
from jaxcca.train.sweep import Sweep

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STAGES = 20  # of the cooling, within each of which the share of accepted proposals is averaged


def history(fitted: Fitted, ax: "Axes | None" = None) -> "Axes":
    """Draw a deep model's loss, and its validation score with the epoch that was kept.

    Args:
        fitted: A deep model from `fit`.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require(fitted, Fitted)
    if fitted.history is None:
        raise InputError(f"{type(fitted.model).__name__} is solved in closed form, and has no history")
    loss, score, best = fitted.history
    ax = axes(ax, xlabel="epoch")
    ax.plot(range(1, len(loss) + 1), loss, color="C0")
    ax.set_ylabel("training loss", color="C0")
    if score:
        right = ax.twinx()
        right.plot(score, color="C1", marker="o", markevery=[best])
        right.set_ylabel("validation score", color="C1")
    return ax


def sweep(result: Sweep, x: str, by: str | None = None, ax: "Axes | None" = None) -> "Axes":
    """Draw the validation score against one setting. Lines join the best over the other settings.

    Args:
        result: From `jaxcca.sweep`.
        x: The setting's name.
        by: Another's, with a line for each of its values.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    require(result, Sweep, "jaxcca.sweep")
    table = result.table
    for name in (x, by):
        if name:
            require_choice("a setting", name, table.columns)
    ax = axes(ax, xlabel=x, ylabel="validation score")
    # A setting may be of any type, so its values are spaced evenly, in the order that they were tried.
    places, values = table[x].map(str).factorize()
    table = table.assign(place=places)
    groups = table.groupby(table[by].map(str), sort=False) if by else [(None, table)]
    lines = {}
    for label, rows in groups:
        (line,) = ax.plot(rows.groupby("place")["score"].max())
        ax.plot(rows["place"], rows["score"], "o", color=line.get_color())
        lines[label] = line
    ax.set_xticks(range(len(values)), values, parse_math=False)
    if by:
        legend(ax, lines, title=by)
    return ax


def annealing(trace: Trace | None, row: int = 0, ax: "Axes | None" = None) -> "Axes":
    """Draw the score of each chain of one input as it cools, and the share of proposals accepted.

    Args:
        trace: From `captioner.search(inputs, trace=True)`, or from `decode.anneal`, under any vmaps.
        row: The input's position.
        ax: Matplotlib axes to draw on; by default, a new figure's.

    Returns:
        The axes.
    """
    if trace is None:
        raise InputError("there is no trace; call captioner.search(inputs, trace=True)")
    temperature, score, accepted = (np.array(part, ndmin=3)[row] for part in trace)  # each is chains × steps
    ax = axes(ax, xlabel="temperature", xscale="log", xlim=temperature[0, [0, -1]])
    ax.plot(temperature.T, score.T, color="C0", alpha=0.6, linewidth=1)
    ax.set_ylabel("score", color="C0")
    n_steps = score.shape[1]
    stages = np.array_split(np.arange(n_steps), min(_STAGES, n_steps))
    mean_temperatures = [temperature[0, steps].mean() for steps in stages]
    shares_accepted = [accepted[:, steps].mean() for steps in stages]
    right = ax.twinx()
    right.plot(mean_temperatures, shares_accepted, color="C1")
    right.set_ylabel("share accepted", color="C1")
    right.set_ylim(0, 1)
    return ax
