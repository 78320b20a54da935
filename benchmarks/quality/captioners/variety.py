"""BLEU against the number of distinct captions, so that systems can be compared at equal variety."""

import os
import sys

import numpy as np
from matplotlib.figure import Figure

from benchmarks import results
from benchmarks.common import print_table
from benchmarks.manual import ROOT

COUNTS = (250, 300, 350, 450, 600, 800)
PICTURE = ROOT / "docs" / "caption-variety.png"


def report(curves: dict[str, list[dict]]) -> None:
    """Each system has the measures of its settings. The picture changes only along with the manual's table."""
    points = {
        name: np.unique([[own["distinct"], own["BLEU"]] for own in each], axis=0) for name, each in curves.items()
    }
    print({name: own.round(1).tolist() for name, own in points.items()}, file=sys.stderr)
    between = {name: np.interp(COUNTS, *own.T, left=np.nan, right=np.nan) for name, own in points.items()}
    rows = [[name, *("" if np.isnan(bleu) else f"{bleu:.1f}" for bleu in own)] for name, own in between.items()]
    print_table(["system", *(f"{count:,}" for count in COUNTS)], [row for row in rows if any(row[1:])], part="variety")
    if os.environ.get(results.FILE) == str(results.OURS.resolve()):
        draw(points).savefig(PICTURE, dpi=110)


def draw(points: dict[str, np.ndarray]) -> Figure:
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    ax = figure.subplots()
    for (name, own), marker in zip(points.items(), "osD^v<>PX*", strict=True):
        ax.plot(*own.T, marker=marker, markersize=5, linewidth=2.5 if name == "default" else 1.2, label=name)
    ax.set(xlabel="distinct captions for the 2,000 test scenes", ylabel="BLEU")
    ax.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    return figure
