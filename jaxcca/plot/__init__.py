"""Plots. They need the extra `plot`."""

from jaxcca.plot.columns import circle, heatmap, loadings, stability
from jaxcca.plot.curves import effects
from jaxcca.plot.findings import correlations, leak, scores, tuning
from jaxcca.plot.layers import similarity
from jaxcca.plot.training import annealing, history, sweep

__all__ = [
    "annealing",
    "circle",
    "correlations",
    "effects",
    "heatmap",
    "history",
    "leak",
    "loadings",
    "scores",
    "similarity",
    "stability",
    "sweep",
    "tuning",
]
